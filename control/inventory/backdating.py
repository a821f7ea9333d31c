"""Writes late events to the ledger as it would have recorded them on time.

A VM's usage changes are replayed in time order together with its tenant's tier changes. Where the
result differs from the ledger, a correction and the entries after it are appended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter
from typing import Literal

from corepair.control.db.tables import from_ms, to_ms
from corepair.control.state.ledger import NO_TARGET, LedgerEntry, get_usage_columns, read_timelines
from corepair.control.state.records import EffectivePolicy, VMRecord, VMSpec, VMState, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import resolve_policy, resolve_policy_for_tier
from corepair.control.tiers.timeline import TierChange, read_tier_timelines
from corepair.placement.model import BOUNDARY_STRENGTH, Boundary, get_strongest_boundary

_METADATA_COLUMNS = ("id", "event", "effective_ms", "recorded_ms", "correction")


@dataclass(frozen=True, slots=True)
class UsageChange:
    effective_at: datetime
    state: VMState | Literal["deleted"]
    host: str | None
    spec: VMSpec
    estimated: bool = False


def backdate_usage(
    transaction: FleetTransaction, changes_by_vm: Mapping[str, Sequence[UsageChange]]
) -> None:
    """Call after `transaction` has recorded each VM's current state, which is its last change."""
    if not changes_by_vm:
        return
    cache = transaction.cache
    timelines = read_timelines(transaction.connection, list(changes_by_vm))
    tenants = (changes[0].spec.tenant for changes in changes_by_vm.values())
    tier_timelines = read_tier_timelines(transaction.connection, tenants, cache.default_tier)
    pending, now_ms = transaction.get_last_pending_entries(), to_ms(transaction.now)
    entries_by_vm = {}
    for vm_id, changes in changes_by_vm.items():
        stored, tiers = timelines.get(vm_id, []), tier_timelines[changes[0].spec.tenant]
        latest_ms = max(tiers[-1].effective_ms, stored[-1]["effective_ms"] if stored else 0)
        if len(changes) == 1 and vm_id in pending and to_ms(changes[0].effective_at) >= latest_ms:
            continue
        record = cache.vms.get(vm_id)
        replay = _TimelineReplay(
            vm_id, changes[0].spec, stored, record is not None and record.origin == "file"
        )
        replay.replay_events(changes, tiers, now_ms)
        if record is not None:
            if (
                replay.policy
                and BOUNDARY_STRENGTH[replay.policy.boundary]
                >= BOUNDARY_STRENGTH[record.policy.boundary]
            ):
                # A tier that the tenant had in the interim would have raised the VM's boundary.
                floor = replace(replay.policy, paired=replay.policy.paired or record.policy.paired)
                policy = resolve_policy(cache, record.spec, floor, is_explicit=replay.is_explicit)
                record = transaction.put_vm(replace(record, policy=policy), "observe")
            present_ms = pending[vm_id]["effective_ms"] if vm_id in pending else latest_ms
            replay.append_entry(
                get_usage_columns(record), min(present_ms, now_ms), "observe", False
            )
        entries_by_vm[vm_id] = _get_new_entries(stored, replay.entries)
    transaction.replace_pending_entries(entries_by_vm)


def backdate_observations(
    transaction: FleetTransaction, times_by_vm: Mapping[str, datetime]
) -> None:
    """Move each VM's new entry back to its time, past any tier changes but no other entry."""
    timelines = read_timelines(transaction.connection, list(times_by_vm))
    changes_by_vm = {}
    for vm_id in times_by_vm.keys() & transaction.get_last_pending_entries().keys():
        record, stored = transaction.cache.vms[vm_id], timelines.get(vm_id, [])
        floor_ms = max((e["effective_ms"] for e in stored if e["event"] != "tier"), default=0)
        effective_at = max(times_by_vm[vm_id], from_ms(floor_ms))
        changes_by_vm[vm_id] = [UsageChange(effective_at, record.state, record.host, record.spec)]
    backdate_usage(transaction, changes_by_vm)


def _get_usage(entry: LedgerEntry) -> LedgerEntry:
    return {key: value for key, value in entry.items() if key not in _METADATA_COLUMNS}


def _get_new_entries(stored: list[LedgerEntry], expected: list[LedgerEntry]) -> list[LedgerEntry]:
    """The entries to append so that the timeline `stored` becomes `expected`."""
    common_count = 0
    for old, new in zip(stored, expected, strict=False):
        if old["effective_ms"] != new["effective_ms"] or _get_usage(old) != _get_usage(new):
            break
        common_count += 1
    entries = expected[common_count:]
    correction = common_count < len(stored)
    if correction:
        start_ms = stored[common_count]["effective_ms"]
        if not entries or start_ms < entries[0]["effective_ms"]:
            # Cancel the stored entry: by extending the previous one, or else by a zero-usage one.
            absent = NO_TARGET | {"state": "unplaced", "host": None}
            previous = expected[common_count - 1] if common_count else entries[0] | absent
            entries = [previous | {"effective_ms": start_ms}, *entries]
    return [
        _get_usage(entry)
        | {"event": entry["event"], "effective_ms": entry["effective_ms"]}
        | {"correction": correction and index == 0}
        for index, entry in enumerate(entries)
    ]


class _TimelineReplay:
    """Builds one VM's timeline from its stored entries, late changes and tier changes."""

    def __init__(
        self, vm_id: str, spec: VMSpec, stored: list[LedgerEntry], is_explicit: bool
    ) -> None:
        self.entries: list[LedgerEntry] = []
        self.policy: EffectivePolicy | None = None
        self.is_explicit = is_explicit
        self._vm_id, self._stored = vm_id, stored
        self._requested_boundary: Boundary | None = None
        self._target = NO_TARGET
        self._held_host: str | None = None
        self._usage = UsageChange(from_ms(0), "unplaced", None, spec)

    def replay_events(
        self, changes: Sequence[UsageChange], tiers: list[TierChange], now_ms: int
    ) -> None:
        stored = self._stored
        # Time that ended with a recorded deletion is never billed again.
        deletions = (e for e in stored if e["state"] == "deleted" and e["event"] != "expire")
        floor_ms = max((entry["effective_ms"] for entry in deletions), default=0)
        times = [min(max(to_ms(item.effective_at), floor_ms), now_ms) for item in changes]
        start_ms = times[0]
        self.entries = [entry for entry in stored if entry["effective_ms"] <= start_ms]
        kept_count = len(self.entries)
        if self.entries and (base := self.entries[-1])["state"] != "deleted":
            self.policy = EffectivePolicy(
                base["tier"],
                base["boundary"],
                base["paired"],
                promised=base["promised"],
                billed_boundary=base["billed_boundary"],
            )
            self._target = {key: base[key] for key in NO_TARGET}
            spec = replace(self._usage.spec, vcpus=base["vcpus"], memory_mb=base["memory_mb"])
            self._usage = UsageChange(from_ms(start_ms), base["state"], base["host"], spec)
        if stored:
            self._requested_boundary = stored[max(kept_count - 1, 0)]["asked_boundary"]
        tier = [item for item in tiers if item.effective_ms <= start_ms][-1]
        events: list[tuple[int, UsageChange | TierChange | int]] = [
            *((item.effective_ms, item) for item in tiers if item.effective_ms > start_ms),
            *((stored[index]["effective_ms"], index) for index in range(kept_count, len(stored))),
            *zip(times, changes, strict=True),
        ]
        for time_ms, event in sorted(events, key=itemgetter(0)):
            if isinstance(event, UsageChange):
                self._apply_usage_change(event)
                label, lower = "vanish" if event.state == "deleted" else "observe", False
            elif isinstance(event, TierChange):
                tier, label, lower = event, "tier", event.lower_vms
            else:
                label, lower = self._apply_stored_entry(stored[event], stored[max(event - 1, 0)])
            self._append_current_usage(time_ms, label, tier, lower)
            if self._usage.state == "deleted":
                break

    def _apply_usage_change(self, usage: UsageChange) -> None:
        old, spec = self._usage, usage.spec
        if (old.host, old.spec.vcpus, old.spec.memory_mb) != (
            usage.host,
            spec.vcpus,
            spec.memory_mb,
        ):
            self._target = NO_TARGET
        if spec.boundary is not None:
            self._requested_boundary = get_strongest_boundary(
                spec.boundary, self._requested_boundary or "host"
            )
        self._usage, self._held_host = usage, None

    def _apply_stored_entry(self, entry: LedgerEntry, previous: LedgerEntry) -> tuple[str, bool]:
        """Preserve the service's own decisions: holds, and a boundary that an admin set.

        Returns the event label, and whether the entry lowered the boundary.
        """
        if any(entry[key] != previous[key] for key in NO_TARGET):
            self._target = {key: entry[key] for key in NO_TARGET}
        self._held_host = entry["host"] if entry["state"] == "held" else None
        if entry["asked_boundary"] != previous["asked_boundary"]:
            self._requested_boundary = entry["asked_boundary"]
        lowered = BOUNDARY_STRENGTH[entry["boundary"]] < BOUNDARY_STRENGTH[previous["boundary"]]
        return entry["event"], lowered and entry["event"] == "tier"

    def _append_current_usage(
        self, time_ms: int, event: str, tier: TierChange, lower: bool
    ) -> None:
        usage = self._usage
        spec = replace(usage.spec, boundary=self._requested_boundary)
        floor = None if lower else self.policy
        policy = resolve_policy_for_tier(
            tier.tier, tier.assigned, spec, floor, is_explicit=self.is_explicit
        )
        if policy.billed_boundary and not self._stored:
            # The service did not know the VM, so it has no enforced boundary to keep.
            policy = replace(policy, boundary=policy.billed_boundary, billed_boundary=None)
        self.policy, at = policy, usage.effective_at
        record = VMRecord(self._vm_id, "", spec, policy, "running", "nova", at, at, usage.host)
        columns = get_usage_columns(record) | {"state": usage.state}
        if usage.host is not None:
            columns |= self._target
        elif self._held_host is not None:
            columns |= {"state": "held", "host": self._held_host}
        self.append_entry(columns, time_ms, event, usage.estimated)

    def append_entry(self, usage: LedgerEntry, time_ms: int, event: str, estimated: bool) -> None:
        """Does nothing if `usage` repeats the last entry. Supersedes a new entry of that time."""
        usage, entries = usage | {"estimated": estimated}, self.entries
        if entries and _get_usage(entries[-1]) == usage:
            return
        time_ms = max(time_ms, entries[-1]["effective_ms"] if entries else 0)
        if entries and "id" not in entries[-1] and entries[-1]["effective_ms"] == time_ms:
            entries.pop()
        entries.append(usage | {"event": event, "effective_ms": time_ms})
