from datetime import UTC, datetime

import pytest

from corepair.control.openstack.scheduling.operations import (
    Operation,
    OperationKind,
    determine_operation,
)
from corepair.control.state.records import EffectivePolicy, PendingMove, VMRecord, VMSpec, replace

NOW = datetime(2026, 1, 1, tzinfo=UTC)
SPEC, POLICY = VMSpec("web", "acme", 1, 1024), EffectivePolicy("vm", "vm")
RUNNING = VMRecord("web", "web", SPEC, POLICY, "running", "nova", NOW, NOW, host="a")
HELD = replace(RUNNING, state="held", expires_at=NOW)
RECORDS = {
    "unknown": None,
    "held": HELD,
    "running": RUNNING,
    "in zone": replace(RUNNING, spec=replace(SPEC, zone="east")),
    "shelved": replace(RUNNING, state="shelved", host=None),
    "unshelving": replace(HELD, state_before_hold="shelved"),
    "migrating": replace(RUNNING, move=PendingMove("b", SPEC, POLICY, NOW)),
    "planned": replace(RUNNING, move=PendingMove("b", SPEC, POLICY, None)),
}


@pytest.mark.parametrize(
    ("record", "vcpus", "candidates", "server_exists", "kind", "is_retry"),
    [
        ("unknown", 1, "ab", False, "BOOT", False),
        ("held", 1, "ab", False, "BOOT", True),
        ("held", 1, "b", False, "BOOT", False),
        ("held", 1, "b", True, "MIGRATION", False),
        ("running", 1, "ab", False, "DELAYED_BOOT", False),
        ("running", 1, "bc", True, "MIGRATION", False),
        ("in zone", 1, "bc", True, "MIGRATION", False),
        ("running", 2, "ab", True, "RESIZE", False),
        ("running", 1, "a", True, "RESIZE", False),
        ("shelved", 1, "ab", True, "UNSHELVE", False),
        ("unshelving", 1, "ab", True, "UNSHELVE", True),
        ("migrating", 1, "bc", True, "MIGRATION", True),
        ("migrating", 1, "c", True, "MIGRATION", False),
        ("planned", 1, "b", True, "PLANNED_MIGRATION", False),
        ("planned", 1, "bc", True, "MIGRATION", False),
        ("planned", 2, "b", True, "RESIZE", False),
    ],
)
def test_determine_operation_classifies_request(
    record, vcpus, candidates, server_exists, kind, is_retry
):
    spec = replace(SPEC, vcpus=vcpus)
    operation = determine_operation(RECORDS[record], spec, list(candidates), server_exists)
    assert operation == Operation(OperationKind[kind], is_retry)
