"""Executes approved plans by live migration or evacuation, never forced.

The executor is stateless. Before it requests a migration, it stores the UUID of the server's latest
migration in the move's `reference`. After a crash, Nova's migration records then show whether the
request was received.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from corepair.control.db.tables import to_ms
from corepair.control.openstack.connection import ACTOR, get_cloud_client, get_nova_name
from corepair.control.openstack.execution.drains import reconcile_drained_hosts
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient, CloudError
from corepair.control.openstack.nova.records import ActionDetail, Migration, Server
from corepair.control.openstack.refusals import was_refused_by_filter
from corepair.control.plans import execution
from corepair.control.plans.refused_moves import record_refusal
from corepair.control.plans.repository import StoredMove
from corepair.control.scheduling.migrations import finish_move
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings

_AFTER_PREFIX = "after "
_DEFINITE_REFUSAL_STATUSES = (400, 403)


@dataclass(frozen=True, slots=True)
class _MoveOutcome:
    failure: str | None = None
    refused: bool = False
    """Nova rejected the target before the migration started."""
    reached_target: bool = False
    """The migration failed, but the server is on the target."""


def execute_plans(service: Service) -> None:
    """Poll the running moves, and start more within the concurrency limits. Does not block."""
    settings = service.get_settings(OpenStackSettings)
    errors = _advance_moves(service, execution.list_running_moves(service))
    if not errors:
        reconcile_drained_hosts(service)
    if not errors and execution.list_running_plans(service):
        running = execution.list_running_moves(service)
        migration_counts = Counter(host for move in running for host in (move.source, move.target))

        def reserve_migration_slots(move: StoredMove) -> bool:
            hosts = (move.source, move.target)
            if any(
                migration_counts[host] >= settings.openstack_max_migrations_per_host
                for host in hosts
            ):
                return False
            migration_counts.update(hosts)
            return True

        free_slots = settings.openstack_max_migrations - len(running)
        errors = _advance_moves(
            service, execution.start_moves(service, free_slots, reserve_migration_slots)
        )
    if errors:
        raise errors[0]


def _advance_moves(service: Service, moves: Iterable[StoredMove]) -> list[CloudError]:
    """Poll each move. After a CloudError the move keeps its hold and is polled in the next run."""
    settings, errors = service.get_settings(OpenStackSettings), []
    for move in moves:
        try:
            outcome = _poll_move(service, get_cloud_client(service), move)
        except CloudError as error:
            errors.append(error)
            continue
        if outcome is None:
            continue
        if outcome.refused and outcome.failure:
            with service.database.write() as connection:
                hours = settings.openstack_refusal_hours
                if not (
                    move.started_at
                    and was_refused_by_filter(connection, move.vm_id, move.started_at)
                ):
                    record_refusal(connection, move.vm, move.target, outcome.failure, hours)
        if outcome.reached_target:
            _record_arrival(service, move)
        execution.end_move(service, move, outcome.failure, ACTOR, settings.openstack_max_failures)
    return errors


def _record_arrival(service: Service, move: StoredMove) -> None:
    """Finish the move's hold, as failing it would free capacity that the server now uses."""
    with service.store.open_transaction(ACTOR) as transaction:
        record = transaction.cache.vms.get(move.vm_id)
        if record and record.move and record.move.host == move.target:
            finish_move(transaction, record)


def _poll_move(service: Service, cloud: CloudClient, move: StoredMove) -> _MoveOutcome | None:
    """The outcome of `move`, or None while it is in progress."""
    with service.store.open_view() as cache:
        source, target = (
            get_nova_name(cache.hosts[host]) if host in cache.hosts else host
            for host in (move.source, move.target)
        )
    # Read migrations before the server: an idle server has then finished any terminal migration.
    migrations = queries.read_migrations(cloud, move.vm_id)
    server = queries.read_server(cloud, move.vm_id)
    if server.is_deleted:
        return _MoveOutcome("Nova has no such server")
    if not server.is_known:
        return None
    assert move.started_at is not None
    timeout_seconds = service.get_settings(OpenStackSettings).openstack_migration_timeout_seconds
    timed_out = (service.store.clock() - move.started_at).total_seconds() > timeout_seconds

    migration = _find_requested_migration(move, migrations)
    if server.host == target and server.task_state is None:
        return _get_arrival_outcome(move, server, migration, timed_out)
    if migration is not None:
        if move.reference != migration.uuid:
            execution.set_move_reference(service, move, migration.uuid)
        if server.task_state is None and (migration.is_terminal or timed_out):
            return _get_failure_outcome(cloud, move, server, migration)
        has_unfit_target = move.kind == "live" and execution.has_unfit_target(service, move)
        if (timed_out or has_unfit_target) and not migration.is_terminal:
            # The target's capacity stays held until Nova has rolled the migration back.
            with suppress(CloudError):
                cloud.send_request("DELETE", f"/servers/{server.id}/migrations/{migration.id}")
        return None
    if server.task_state is not None:
        return (
            _MoveOutcome(f"the server stayed busy with {server.task_state}") if timed_out else None
        )
    if move.plan_state == "paused":
        return None
    if move.reference is not None and queries.read_migrations(cloud, server.id) != migrations:
        return None  # The request was received, and finished while the server was being read.
    if failure := _get_start_error(move, server, source, timed_out):
        return _MoveOutcome(failure)
    if execution.has_unfit_target(service, move):
        execution.skip_unfit_move(service, move, ACTOR)
        return None
    execution.set_move_reference(
        service, move, _AFTER_PREFIX + (migrations[0].uuid if migrations else "none")
    )
    return _request_migration(cloud, move, server, target)


def _find_requested_migration(move: StoredMove, newest_first: list[Migration]) -> Migration | None:
    if move.reference is None:
        return None
    if not move.reference.startswith(_AFTER_PREFIX):
        return next(
            (migration for migration in newest_first if migration.uuid == move.reference), None
        )
    requested = None
    for migration in newest_first:
        if move.reference == _AFTER_PREFIX + migration.uuid:
            break
        if migration.migration_type == ("live-migration" if move.kind == "live" else "evacuation"):
            requested = migration
    return requested


def _get_arrival_outcome(
    move: StoredMove, server: Server, migration: Migration | None, timed_out: bool
) -> _MoveOutcome | None:
    """Nova sets the new host before its cleanup, and also if the migration then fails."""
    if migration is not None and not (migration.is_terminal or timed_out):
        return None
    if server.vm_state == "error" or (
        migration and migration.is_terminal and not migration.succeeded
    ):
        return _MoveOutcome(
            f"the server reached {move.target}, but Nova then failed; check the server",
            reached_target=True,
        )
    return _MoveOutcome()


def _get_start_error(move: StoredMove, server: Server, source: str, timed_out: bool) -> str | None:
    if move.plan_state != "running":
        return f"the plan is {move.plan_state}, so Nova was not asked"
    if server.host != source:
        return f"the server is on {server.host}, not on {source}"
    if move.kind == "live" and server.vm_state not in ("active", "paused"):
        return f"a server that is {server.vm_state} cannot be live-migrated"
    return "Nova did not accept the request before the migration timeout" if timed_out else None


def _request_migration(
    cloud: CloudClient, move: StoredMove, server: Server, target: str
) -> _MoveOutcome | None:
    """Nova's scheduler validates `target`. This microversion has no `force` parameter."""
    body = {"os-migrateLive": {"host": target, "block_migration": "auto"}}
    if move.kind == "evacuate":
        # Nova rejects this unless it also considers the source down.
        body = {"evacuate": {"host": target}}
    try:
        cloud.send_request("POST", f"/servers/{server.id}/action", body=body)
    except CloudError as error:
        # A 409 is transient if a task has just started, possibly the one requested here.
        is_permanent_conflict = (
            error.status == 409 and queries.read_server(cloud, server.id).task_state is None
        )
        if error.fault is not None and (
            error.status in _DEFINITE_REFUSAL_STATUSES or is_permanent_conflict
        ):
            return _MoveOutcome(str(error), refused=error.status == 400 and move.kind == "live")
        if error.status != 409:
            raise
    return None


def _get_failure_outcome(
    cloud: CloudClient, move: StoredMove, server: Server, migration: Migration
) -> _MoveOutcome:
    if migration.succeeded:
        return _MoveOutcome(f"the server went to {server.host} instead")
    refused = migration.dest_node is None
    message = f"Nova refused {move.target}" if refused else f"the migration is {migration.status}"
    with suppress(CloudError):
        if details := _read_failure_details(cloud, move):
            message += f": {details}"
    return _MoveOutcome(message, refused)


def _read_failure_details(cloud: CloudClient, move: StoredMove) -> str | None:
    assert move.started_at is not None
    actions = queries.read_actions(cloud, move.vm_id, to_ms(move.started_at) - 60_000)
    for action in reversed(actions):
        if action.action in ("live-migration", "evacuate"):
            path = f"/servers/{move.vm_id}/os-instance-actions/{action.request_id}"
            events = cloud.get_resource(path, "instanceAction", ActionDetail).events
            return next((event.details[:300] for event in events if event.details), None)
    return None
