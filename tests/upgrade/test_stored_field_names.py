"""Records are stored as JSON, so a Python rename must not change a stored field name."""

import pytest
from msgspec.inspect import type_info

from corepair.control.state.records import (
    GroupRecord,
    HostRecord,
    TenantRecord,
    TierRecord,
    VMRecord,
)

STORED_FIELDS = {
    GroupRecord: """
        group group.name group.policy group.scope group.max_per_scope group.soft tenant origin
        version
    """,
    HostRecord: """
        declared declared.name declared.cores declared.memory_mb declared.boundary
        declared.threads_per_core declared.single_cores declared.reserved_cores
        declared.dedicated_cores declared.reserved_memory_mb declared.cpu_ratio
        declared.memory_ratio declared.smt_leaks declared.mitigated declared.scheduler
        declared.state declared.rack declared.zone declared.traits declared.migration_domain
        declared.awaits_measurement declared.best_effort_boundaries origin adopted measured
        measured.cores measured.threads_per_core measured.single_cores measured.memory_mb
        measured.boundary measured.smt_leaks measured.mitigated measured.best_effort_boundaries
        agent accepted_findings maintenance cordons details version
    """,
    TenantRecord: """
        name tier offered version
    """,
    TierRecord: """
        tier tier.name tier.boundary tier.traits tier.paired tier.price upgrades public retired
        description version
    """,
    VMRecord: """
        id key spec spec.name spec.tenant spec.vcpus spec.memory_mb spec.boundary spec.groups
        spec.zone spec.traits spec.movable spec.dedicated spec.paired spec.emulator_thread
        spec.utilization spec.flavor spec.live_migratable spec.evacuable given given.tier
        given.boundary given.paired given.traits given.promised given.billed_boundary state
        origin created_at decided_at host expires_at lapses_to move move.host move.spec
        move.given move.expires_at move.why why verdict details isolation isolation_since
        effective_at version
    """,
}


def list_stored_fields(info, prefix=""):
    """Yields the dotted JSON path of every field under a `msgspec.inspect` type."""
    for member in getattr(info, "types", ()):
        yield from list_stored_fields(member, prefix)
    for field in getattr(info, "fields", ()):
        yield prefix + field.encode_name
        yield from list_stored_fields(field.type, f"{prefix}{field.encode_name}.")


@pytest.mark.parametrize("record_type", STORED_FIELDS)
def test_record_keeps_its_stored_field_names(record_type):
    actual = set(list_stored_fields(type_info(record_type)))
    assert set(STORED_FIELDS[record_type].split()) - actual == set()
