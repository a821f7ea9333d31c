"""Records VMs where they were seen, whatever rule that breaks. The checker then reports it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from corepair.control.db.tables import from_ms, to_ms
from corepair.control.inventory.fleet_import.merge import normalize_value
from corepair.control.scheduling.claims import generate_unique_key
from corepair.control.state.cache import FleetCache
from corepair.control.state.ledger import read_deletions_since, read_last_entries
from corepair.control.state.records import (
    EffectivePolicy,
    Origin,
    PendingMove,
    VMRecord,
    VMSpec,
    VMState,
    replace,
)
from corepair.control.state.store import INDEX_REBUILD_THRESHOLD
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import resolve_policy
from corepair.placement.checker import Violation, find_group_violations, find_host_violations
from corepair.placement.model import BOUNDARY_STRENGTH

IgnoreReason = Literal["changed_since", "deleted_since"]

_AUDITED_FIELDS = (
    "zone",
    "traits",
    "groups",
    "movable",
    "emulator_thread",
    "live_migratable",
    "evacuable",
)
"""A fleet file load reads their earlier values from the audit log, and others' from the ledger."""


@dataclass(frozen=True, slots=True)
class VMObservation:
    id: str
    spec: VMSpec
    state: VMState
    host: str | None
    effective_at: datetime | None = None
    """When it came to be so, for the ledger. By default, when it was seen."""
    target_host: str | None = None
    """Where a migration or resize that is under way goes. Its room is held, with no expiry."""
    target_spec: VMSpec | None = None
    no_move_in_progress: bool = False
    """No move is under way, so any hold for one is released. Otherwise such a hold stays."""
    details: dict[str, Any] | None = None
    seen_at: datetime | None = None
    """Overrides the `seen_at` of the listing for this VM."""


@dataclass(frozen=True, slots=True)
class ObservationResult:
    changed: list[str] = field(default_factory=list)
    """VM ids."""
    ignored: dict[int, IgnoreReason] = field(default_factory=dict)
    """By index in `sightings`: those older than the last recorded change of their VM."""


def record_observations(
    change: FleetTransaction, sightings: Sequence[VMObservation], seen_at: datetime, origin: Origin
) -> ObservationResult:
    """Record `sightings` in order. `seen_at` is when the listing was started.

    A VM that was claimed, moved or deleted after that is left alone. A boundary is never lowered.
    Hosts and groups must exist.
    """
    live, result = change.cache, ObservationResult()
    seen_times = [min(sighting.seen_at or seen_at, change.now) for sighting in sightings]
    unknown = [sighting.id for sighting in sightings if sighting.id not in live.vms]
    history = read_last_entries(change.connection, unknown)
    deleted_ms = read_deletions_since(change.connection, min(seen_times)) if unknown else {}
    if len(unknown) > INDEX_REBUILD_THRESHOLD:
        live.invalidate_index()
    for index, (sighting, seen_time) in enumerate(zip(sightings, seen_times, strict=True)):
        spec, last = sighting.spec, history.get(sighting.id)
        old, namesake = live.vms.get(sighting.id), live.find_vm_by_name(spec.tenant, spec.name)
        if any(record and record.decided_at > seen_time for record in (old, namesake)):
            result.ignored[index] = "changed_since"
            continue
        at, floor = sighting.effective_at or seen_time, None
        if old is None:
            deletion_ms = deleted_ms.get((spec.tenant, spec.name), -1)
            if last is not None:
                at = max(at, from_ms(last.effective_ms))
                if last.event != "expire":
                    deletion_ms = max(deletion_ms, last.recorded_ms)
            if deletion_ms > to_ms(seen_time):
                result.ignored[index] = "deleted_since"
                continue
        if namesake is not None and namesake is not old:
            # The same VM, known until now by another id, as from a fleet file.
            at = max(at, namesake.effective_at or at)
            floor = max(
                (old or namesake).given, namesake.given, key=lambda g: BOUNDARY_STRENGTH[g.boundary]
            )
            change.add_audit_entry("vm.supersede", namesake.id, name=spec.name, new_id=sighting.id)
            change.remove_vm(namesake.id, "supersede", at)
        new = _build_observed_record(live, old, sighting, origin, at, floor)
        if new != old:
            _audit_observation(change, old, new)
            change.put_vm(replace(new, decided_at=seen_time), "observe", at)
            result.changed.append(new.id)
    return result


def _audit_observation(change: FleetTransaction, old: VMRecord | None, new: VMRecord) -> None:
    if old is None or (old.host != new.host and new.host not in old.hosts):
        change.add_audit_entry(
            "vm.observe", new.id, name=new.name, tenant=new.tenant, host=new.host
        )
    if old is not None and (old.tenant, old.name) != (new.tenant, new.name):
        previous = {"old_name": old.name, "old_tenant": old.tenant}
        change.add_audit_entry("vm.rename", new.id, name=new.name, tenant=new.tenant, **previous)
    if old is not None and old.state != "held" and old.spec != new.spec:
        old_values = {
            key: normalize_value(value)
            for key in _AUDITED_FIELDS
            if (value := getattr(old.spec, key)) != getattr(new.spec, key)
        }
        if old_values:
            change.add_audit_entry(
                "vm.update", new.id, name=new.name, tenant=new.tenant, old=old_values
            )


def _build_observed_record(
    live: FleetCache,
    old: VMRecord | None,
    seen: VMObservation,
    origin: Origin,
    at: datetime,
    floor: EffectivePolicy | None,
) -> VMRecord:
    spec, move, why = seen.spec, old.move if old else None, "it was found there"
    given = _resolve_observed_policy(live, old, spec, floor)
    if old is not None and seen.host == old.host:
        why = old.why or why
    if old is not None and move is not None:
        resized = (spec.vcpus, spec.memory_mb) == (move.spec.vcpus, move.spec.memory_mb)
        if seen.host == move.host and (move.host != old.host or (resized and spec != old.spec)):
            given, why, move = (
                _resolve_observed_policy(live, old, spec, move.given),
                move.why or why,
                None,
            )
        elif seen.no_move_in_progress or seen.host != old.host:
            move = None
    if seen.target_host is not None and seen.host is not None:
        target = seen.target_spec or (move.spec if move and move.host == seen.target_host else spec)
        target_given = (
            given if target == spec else _resolve_observed_policy(live, old, target, given)
        )
        move = PendingMove(seen.target_host, target, target_given, None, move.why if move else None)
    if old is None:
        old = VMRecord(
            seen.id,
            generate_unique_key(live, spec.name, seen.id),
            spec,
            given,
            seen.state,
            origin,
            at,
            at,
        )
    held = seen.state == "held"
    return replace(
        old,
        origin="nova" if origin == "nova" else old.origin,
        spec=spec,
        given=given,
        state=seen.state,
        host=seen.host,
        move=move,
        why=why if seen.host else None,
        expires_at=old.expires_at if held else None,
        lapses_to=old.lapses_to if held else None,
        details=seen.details or old.details,
    )


def _resolve_observed_policy(
    live: FleetCache, old: VMRecord | None, spec: VMSpec, floor: EffectivePolicy | None = None
) -> EffectivePolicy:
    if old is not None and old.spec == spec and floor is None:
        return old.given
    floor = floor or (old.given if old else None)
    stated = old is not None and old.origin == "file" and old.spec.boundary == spec.boundary
    return resolve_policy(live, spec, floor, stated=stated)


def find_related_violations(live: FleetCache, records: Sequence[VMRecord]) -> list[Violation]:
    """The rules that the hosts and the hard groups of these VMs break."""
    occupancy = live.index.occupancy
    hosts = sorted({host for record in records for host in record.hosts})
    found = [each for host in hosts for each in find_host_violations(occupancy, host)]
    for group in sorted({group for record in records for group in record.spec.groups}):
        if not live.groups[group].group.soft:
            found += find_group_violations(occupancy.group_members[group])
    return found


def record_deletions(
    change: FleetTransaction, gone: Iterable[tuple[str, datetime | None]], seen_at: datetime
) -> list[str]:
    """Release VMs that are known to be deleted, each id with when. Returns the ids released."""
    released = []
    for vm_id, deleted_at in gone:
        record = change.cache.vms.get(vm_id)
        if record is not None and record.decided_at <= seen_at:
            change.add_audit_entry("vm.vanish", vm_id, name=record.name, tenant=record.tenant)
            change.remove_vm(vm_id, "vanish", deleted_at or seen_at)
            released.append(vm_id)
    return released
