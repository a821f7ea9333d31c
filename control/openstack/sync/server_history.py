"""Reconstructs a server's state changes between two syncs from Nova's instance actions.

Actions give times and their events give hosts; both outlive the server until it is archived.
Neither gives a flavor, and `launched_at` is reset by every rebuild, resize and unshelve.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import dropwhile

from corepair.control.db.tables import from_ms, to_ms
from corepair.control.inventory.backdating import UsageChange
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient, CloudError
from corepair.control.openstack.nova.records import (
    Action,
    ActionDetail,
    ActionEvent,
    Flavor,
    Migration,
    Server,
    assume_utc,
)
from corepair.control.openstack.sync.flavor_keys import FlavorResolver, FlavorSize
from corepair.control.state.ledger import LedgerEntry
from corepair.control.state.records import VMSpec, VMState

TIMESTAMP_TOLERANCE = timedelta(seconds=5)
"""Timestamps that Nova writes for one operation differ by at most this much."""
MAX_EXACT_GAP = timedelta(minutes=1)
"""An undated change at most this long after the previous sync is not marked as estimated."""

_STATE_AFTER: Mapping[str, VMState] = {
    **dict.fromkeys(("start", "reboot", "unpause", "resume", "unshelve"), "running"),
    **dict.fromkeys(("rescue", "unrescue", "restore"), "running"),
    **dict.fromkeys(("stop", "shelve", "delete"), "stopped"),  # A soft delete keeps the host.
    "shelveOffload": "shelved",
    "pause": "paused",
    "suspend": "suspended",
}
_RELAUNCHES = ("rebuild", "evacuate", "resize", "migrate", "revertResize", "unshelve")
_RELOCATIONS = ("live-migration", "evacuate", "resize", "migrate", "revertResize", "unshelve")
_MAY_END_IN_ERROR = ("reboot", "rebuild", "evacuate", "resume")
_ARRIVAL_EVENTS = {
    f"compute_{method}"
    for method in (
        *("_do_build_and_run_instance", "post_live_migration_at_destination", "rebuild_instance"),
        *("finish_resize", "finish_revert_resize", "unshelve_instance", "start_instance"),
        *("finish_snapshot_based_resize_at_dest", "finish_revert_snapshot_based_resize_at_source"),
    )
}


@dataclass(eq=False, slots=True)
class _SizeVariable:
    """The size that a server had between two resizes, until it is solved."""

    flavor: Flavor | None = None
    key: int | None = None
    held_flavor: tuple[int, int] | None = None
    """The vCPUs and memory that the service held for it."""
    estimated: bool = False


@dataclass(frozen=True, slots=True)
class _Step:
    at: datetime
    state: VMState
    host: str | None
    size: _SizeVariable
    estimated: bool = False


def find_baseline(timeline: Sequence[LedgerEntry]) -> LedgerEntry | None:
    """The entry up to which Nova's events are recorded. Later ones are the service's own."""
    placed = [entry for entry in timeline if entry["state"] not in ("held", "unplaced", "deleted")]
    observed = [entry for entry in placed if entry["event"] == "observe"]
    if observed:
        return observed[-1]
    # A hold is confirmed some time after the launch, so its entry does not date the launch.
    return placed[0] if placed and placed[0]["event"] != "confirm" else None


def _get_end_time(action: Action) -> datetime:
    return assume_utc(action.updated_at) or assume_utc(action.start_time) or action.start_time


def _get_start_time(action: Action) -> datetime:
    return assume_utc(action.start_time) or action.start_time


@dataclass(frozen=True, slots=True)
class ServerHistory:
    cloud: CloudClient
    flavors: FlavorResolver
    server: Server
    current: UsageChange
    """The listed state, as of the server's last update or its deletion."""
    last_host: str | None
    """The host that Nova shows, also for a deleted server."""
    timeline: Sequence[LedgerEntry]
    last_sync_at: datetime | None
    translate_host: Callable[[str | None], str | None]
    translate_flavor: Callable[[Flavor], VMSpec]
    fallback_host: str | None
    """Used for intervals for which Nova names no host."""

    def reconstruct_changes(self, read_actions: bool) -> list[UsageChange]:
        """The changes since the baseline or the launch. The last one is the current state."""
        baseline = find_baseline(self.timeline)
        launched_at = assume_utc(self.server.launched_at)
        since = from_ms(baseline["effective_ms"]) if baseline else launched_at
        if since is None:
            return []
        actions = self._read_actions(since if baseline else None) if read_actions else None
        if baseline is None:
            first = self._get_launch(since, actions or [])
        else:
            size = _SizeVariable(
                Flavor(baseline["vcpus"], baseline["memory_mb"], baseline["flavor"])
            )
            first = _Step(since, baseline["state"], baseline["host"], size)
        steps = self._replay_actions(
            first, [a for a in actions or () if _get_end_time(a) > first.at]
        )
        changes = [self._build_change(step) for step in steps]
        changes = self._append_current(changes, complete=actions is not None)
        return self._drop_synced_changes(changes[0], changes[1:]) if baseline else changes

    def _drop_synced_changes(
        self, baseline: UsageChange, changes: list[UsageChange]
    ) -> list[UsageChange]:
        """Drop leading changes that repeat `baseline`, so that synced time is not priced again."""

        def is_synced(change: UsageChange) -> bool:
            return (
                self.last_sync_at is not None
                and change.effective_at < self.last_sync_at
                and replace(change, effective_at=baseline.effective_at) == baseline
            )

        return list(dropwhile(is_synced, changes))

    def _read_actions(self, since: datetime | None) -> list[Action] | None:
        """The actions that had finished when the server was listed, or None after a 403 or 404."""
        try:
            actions = queries.read_actions(self.cloud, self.server.id, to_ms(since) if since else 0)
        except CloudError as error:
            if error.status not in (403, 404):
                raise
            return None
        # The server's `updated` is rounded down to a second.
        listed_at = self.current.effective_at + timedelta(seconds=1)
        if self.current.state == "deleted":
            deleting_from = listed_at - TIMESTAMP_TOLERANCE
            actions = [
                a for a in actions if a.action != "delete" or _get_end_time(a) < deleting_from
            ]
        actions = [
            action
            for action in actions
            if _get_start_time(action) <= listed_at and action.action not in ("lock", "unlock")
        ]
        in_progress = self.server.task_state is not None and self.current.state != "deleted"
        # A task that Nova starts by itself, such as an offload, has no action.
        if in_progress and actions and self.server.task_state != "shelving_offloading":
            actions.pop()
        return actions

    def _read_events(self, action: Action) -> list[ActionEvent]:
        path = f"/servers/{self.server.id}/os-instance-actions/{action.request_id}"
        try:
            return self.cloud.get_resource(path, "instanceAction", ActionDetail).events
        except CloudError as error:
            if error.status not in (403, 404):
                raise
            return []

    def _find_host(self, action: Action | None, later_actions: Sequence[Action]) -> str | None:
        """The host on which `action` left the server."""
        moved_later = any(
            other.action in _RELOCATIONS and not other.message for other in later_actions
        )
        if not moved_later and self.last_host and not self.server.may_be_moving:
            return self.last_host
        events = self._read_events(action) if action else []
        # Events are listed newest first, and a rescheduled build has one for each attempt.
        names = (event.host for event in events if event.event in _ARRIVAL_EVENTS)
        return self.translate_host(next(names, None)) or self.last_host or self.fallback_host

    def _get_launch(self, launched_at: datetime, actions: Sequence[Action]) -> _Step:
        create = next((action for action in actions if action.action == "create"), None)
        relaunched = any(action.action in _RELAUNCHES for action in actions)
        if relaunched:
            created_at = assume_utc(self.server.created) or launched_at
            launched_at = _get_end_time(create) if create else created_at
        host = self._find_host(create, actions)
        return _Step(launched_at, "running", host, _SizeVariable(), relaunched and create is None)

    def _replay_actions(self, first: _Step, actions: Sequence[Action]) -> list[_Step]:
        steps, size_before_resize = [first], None
        resizes: list[tuple[Action, _SizeVariable, _SizeVariable]] = []
        for index, action in enumerate(actions):
            step, name, later_actions = steps[-1], action.action, actions[index + 1 :]
            at = max(_get_end_time(action), step.at)
            if name == "resetState" or (action.message and name in _MAY_END_IN_ERROR):
                steps.append(replace(step, at=at, estimated=True))
            if action.message or name not in (*_STATE_AFTER, *_RELAUNCHES, *_RELOCATIONS):
                continue
            host, size = step.host, step.size
            state = self._get_state_after(action, step.state)
            if name in _RELOCATIONS:
                host = self._find_host(action, later_actions)
            if name in ("resize", "migrate"):
                size_before_resize = size
                if name == "resize":
                    size = _SizeVariable()
                    resizes.append((action, step.size, size))
            elif name == "revertResize":
                size = size_before_resize or _SizeVariable()
                if size_before_resize is None:
                    resizes.append((action, size, step.size))
            if state == "shelved":
                host = None
            elif host is None:
                host = self.last_host or self.fallback_host
            estimated = step.estimated and name not in (*_STATE_AFTER, "rebuild", "evacuate")
            steps.append(_Step(at, state, host, size, estimated))
            if name == "shelve" and (
                offloaded_at := self._find_offload_time(action, later_actions)
            ):
                steps.append(_Step(max(offloaded_at, at), "shelved", None, size))
        self._solve_sizes(steps, resizes)
        return steps

    def _get_state_after(self, action: Action, state: VMState) -> VMState:
        if action.action in ("rebuild", "evacuate"):
            # From API 2.95 an evacuation stops the server, and only its events show that.
            events = self._read_events(action) if action.action == "evacuate" else []
            if events:
                stopped = any(event.event == "compute_stop_instance" for event in events)
                return "stopped" if stopped else "running"
            return "stopped" if state == "stopped" else "running"
        return _STATE_AFTER.get(action.action, state)

    def _find_offload_time(
        self, shelve: Action, later_actions: Sequence[Action]
    ) -> datetime | None:
        """None if the server stayed on its host, or a `shelveOffload` action follows."""
        following = next(
            (a for a in later_actions if a.action in ("shelveOffload", "unshelve")), None
        )
        if following is not None and following.action == "shelveOffload":
            return None
        if following is None and self.last_host is not None:
            return None
        # Nova's periodic offload adds its event to the last action.
        for event in self._read_events(shelve):
            if event.event == "compute_shelve_offload_instance" and event.finish_time:
                return assume_utc(event.finish_time)
        unshelve_events = self._read_events(following) if following else []
        restarted = any(event.event == "compute_start_instance" for event in unshelve_events)
        return None if restarted else _get_end_time(shelve)

    def _solve_sizes(
        self, steps: list[_Step], resizes: list[tuple[Action, _SizeVariable, _SizeVariable]]
    ) -> None:
        spec, last = self.current.spec, steps[-1].size
        if last.flavor is None:
            last.flavor = Flavor(spec.vcpus, spec.memory_mb, spec.flavor)
        if all(step.size.flavor for step in steps):
            return
        # Nova lists no migrations of a deleted server.
        migrations = queries.read_migrations(self.cloud, self.server.id)
        for action, old_size, new_size in resizes:
            if migration := _find_resize(migrations, action):
                old_size.key = migration.old_instance_type_id
                new_size.key = migration.new_instance_type_id
            if action.action == "resize":
                new_size.held_flavor = self._find_held_size(action)
        variables = list(dict.fromkeys(step.size for step in steps))
        known: dict[int, FlavorSize] = {
            item.key: (item.flavor.vcpus, item.flavor.ram, item.flavor.original_name)
            for item in variables
            if item.key and item.flavor
        }
        solved = [item.flavor for item in variables if item.flavor]
        for variable in variables:
            if variable.flavor is not None:
                continue
            flavor, certain = None, False
            if variable.key:
                flavor, certain = self.flavors.resolve_key(variable.key, known)
            if not certain and variable.held_flavor:
                flavor, certain = self.flavors.find_by_size(*variable.held_flavor), True
            variable.flavor = flavor or min(solved, key=lambda item: (item.vcpus, item.ram))
            variable.estimated = not certain

    def _find_held_size(self, resize: Action) -> tuple[int, int] | None:
        """The size that the filter requested during `resize`."""
        start_ms = to_ms(_get_start_time(resize) - TIMESTAMP_TOLERANCE)
        sizes = [
            (entry["target_vcpus"], entry["target_memory_mb"])
            for entry in self.timeline
            if entry["event"] == "resize"
            and start_ms <= entry["effective_ms"] <= to_ms(_get_end_time(resize))
        ]
        return sizes[-1] if sizes else None

    def _build_change(self, step: _Step) -> UsageChange:
        flavor, spec = step.size.flavor, self.current.spec
        assert flavor is not None
        if (flavor.vcpus, flavor.ram, flavor.original_name) != get_size(spec):
            spec = self.translate_flavor(flavor)
        estimated = step.estimated or step.size.estimated
        return UsageChange(step.at, step.state, step.host, spec, estimated)

    def _append_current(self, changes: list[UsageChange], complete: bool) -> list[UsageChange]:
        """If `complete`, `changes` reflect all of the server's actions."""
        last, current = changes[-1], self.current
        current = replace(current, effective_at=max(current.effective_at, last.effective_at))
        same_usage = (last.state, get_size(last.spec)) == (current.state, get_size(current.spec))
        unchanged = same_usage and last.host == current.host
        if unchanged and complete:
            return [*changes[:-1], replace(last, estimated=False)]
        # Deletions, offloads and holds are dated by the server record itself.
        explained = complete and (
            same_usage
            or current.state == "deleted"
            or last.state == "shelved"
            or (last.state, current.state) == ("stopped", "shelved")
        )
        unknown_from = max(last.effective_at, self.last_sync_at or last.effective_at)
        if not explained and current.effective_at - unknown_from > MAX_EXACT_GAP:
            return [*changes, replace(last, effective_at=unknown_from, estimated=True), current]
        return changes if unchanged else [*changes, current]


def _find_resize(newest_first: Sequence[Migration], action: Action) -> Migration | None:
    """The migration that a `resize` action made, or that a `revertResize` action undid."""
    for migration in newest_first:
        created_at = assume_utc(migration.created_at) or migration.created_at
        if migration.new_instance_type_id and created_at <= _get_end_time(action):
            during = created_at >= _get_start_time(action) - TIMESTAMP_TOLERANCE
            return migration if during or action.action == "revertResize" else None
    return None


def get_size(spec: VMSpec) -> FlavorSize:
    return spec.vcpus, spec.memory_mb, spec.flavor
