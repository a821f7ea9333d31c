"""Executes approved plans move by move, for the OpenStack executor or the manual one.

Writes run in a fleet transaction, so a move's row and its hold change atomically.
"""

from collections.abc import Callable
from dataclasses import replace

from sqlalchemy import Connection, func, select

from corepair.control.db.tables.jobs import plan_moves, plans
from corepair.control.errors import Problem, build_not_found_error
from corepair.control.inventory.observations import VMObservation, record_observations
from corepair.control.jobs.leases import sanitize_text
from corepair.control.plans.held_targets import check_held_target
from corepair.control.plans.pool_resizing import resize_target_pools
from corepair.control.plans.repository import (
    OPEN_STATES,
    Executor,
    MoveState,
    PlanState,
    StoredMove,
    StoredPlan,
    count_moves,
    end_plan,
    find_plans,
    read_moves,
    read_plan,
    update_move,
)
from corepair.control.plans.revalidation import MoveRejection, get_move_rejection
from corepair.control.scheduling import migrations as holds
from corepair.control.scheduling.host_selection import SelectionOptions, require_unpaused
from corepair.control.service import Service
from corepair.control.state.cache import FleetCache
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.formatting import format_count, format_truncated_list

MAX_FAILURES = 3

ReadinessCheck = Callable[[StoredMove], bool]


def _is_always_ready(move: StoredMove) -> bool:
    return True


def list_running_plans(service: Service, executor: Executor = "openstack") -> list[StoredPlan]:
    with service.database.read() as connection:
        return find_plans(connection, plans.c.state == "running", plans.c.executor == executor)


def list_running_moves(service: Service, executor: Executor = "openstack") -> list[StoredMove]:
    """Include the running moves of plans that are paused or have ended."""
    running = plan_moves.c.state == "running"
    has_running_move = plans.c.id.in_(select(plan_moves.c.plan).where(running))
    with service.database.read() as connection:
        matching_plans = find_plans(connection, has_running_move, plans.c.executor == executor)
        return [move for plan in matching_plans for move in read_moves(connection, plan, running)]


def _read_current_wave(connection: Connection, plan: StoredPlan) -> list[StoredMove]:
    """Return the waiting and running moves of the first unfinished wave."""
    is_open = plan_moves.c.state.in_(("waiting", "running"))
    first = select(func.min(plan_moves.c.wave)).filter_by(plan=plan.id).where(is_open)
    return read_moves(connection, plan, is_open, plan_moves.c.wave == connection.scalar(first))


def start_moves(
    service: Service, limit: int, is_ready: ReadinessCheck = _is_always_ready
) -> list[StoredMove]:
    """Start up to `limit` moves for OpenStack. `is_ready` is the last check before each start."""
    started: list[StoredMove] = []
    for plan in list_running_plans(service):
        with service.database.read() as connection:
            has_waiting_moves = any(
                move.state == "waiting" for move in _read_current_wave(connection, plan)
            )
        if has_waiting_moves and len(started) < limit:
            with service.store.open_transaction(plan.approved_by or "system") as transaction:
                current = read_plan(transaction.connection, plan.id)
                if current.state == "running" and transaction.cache.paused is None:
                    started += _start_wave(transaction, current, limit - len(started), is_ready)
    return started


def start_manual_moves(service: Service, plan_id: int, limit: int, actor: str) -> list[StoredMove]:
    """Start the moves that the current wave allows, and return all running moves. Idempotent."""
    with service.store.open_transaction(actor) as transaction:
        plan = _read_manual_plan(transaction.connection, plan_id)
        if plan.state in ("proposed", "paused"):
            verb = "approve" if plan.state == "proposed" else "resume"
            raise Problem("wrong_plan_state", f"plan {plan_id} is {plan.state}; {verb} it first")
        _skip_unfit_moves(transaction, plan)
        if plan.state == "running":
            require_unpaused(transaction.cache)
            running_count = count_moves(transaction.connection, plan_id)["running"]
            _start_wave(transaction, plan, limit - running_count, _is_always_ready)
        return read_moves(transaction.connection, plan, plan_moves.c.state == "running")


def _read_manual_plan(connection: Connection, plan_id: int) -> StoredPlan:
    plan = read_plan(connection, plan_id)
    if plan.executor == "openstack":
        raise Problem("wrong_plan_state", f"plan {plan_id} has executor openstack, not manual")
    return plan


def _start_wave(
    transaction: FleetTransaction, plan: StoredPlan, limit: int, is_ready: ReadinessCheck
) -> list[StoredMove]:
    """Start up to `limit` moves. Advance to the next wave if all moves of a wave were skipped."""
    connection = transaction.connection
    started: list[StoredMove] = []
    while wave := _read_current_wave(connection, plan):
        moving_vms, skipped_count = {move.vm for move in wave}, 0
        for move in wave:
            if move.state != "waiting" or len(started) >= limit:
                continue
            resize_target_pools(transaction, move)
            rejection = get_move_rejection(
                transaction.cache, transaction.cache.cluster_state.occupancy, move, moving_vms
            )
            if rejection is None and not is_ready(move):
                continue
            if rejection := rejection or _hold_target(transaction, move):
                skip_move(transaction, move, rejection)
                skipped_count += 1
            else:
                update_move(connection, move, state="running", started_at=transaction.now)
                started.append(replace(move, state="running", started_at=transaction.now))
        if skipped_count < len(wave):
            break
    finish_plan_if_complete(transaction, plan)
    return started


def _hold_target(transaction: FleetTransaction, move: StoredMove) -> MoveRejection | None:
    try:
        with transaction.open_savepoint():
            holds.start_move(
                transaction,
                transaction.cache.vms[move.vm_id],
                SelectionOptions(candidates=[move.target]),
            )
    except Problem as error:
        return MoveRejection("skipped", f"{move.vm} may not go to {move.target}: {error}")
    return None


def skip_move(transaction: FleetTransaction, move: StoredMove, rejection: MoveRejection) -> None:
    update_move(
        transaction.connection,
        move,
        state=rejection.state,
        detail=rejection.detail,
        ended_at=transaction.now,
    )


def _skip_unfit_moves(
    transaction: FleetTransaction, plan: StoredPlan, position: int | None = None
) -> None:
    """Skip running moves whose targets no longer fit, and release their holds.

    With `position`, check only that move.
    """
    for move in read_moves(transaction.connection, plan, plan_moves.c.state == "running"):
        if position in (None, move.position) and (
            rejection := check_held_target(transaction.cache, move)
        ):
            holds.abort_move(transaction, transaction.cache.vms[move.vm_id])
            skip_move(transaction, move, rejection)


def has_unfit_target(service: Service, move: StoredMove) -> bool:
    with service.store.open_view() as cache:
        return check_held_target(cache, move) is not None


def skip_unfit_move(service: Service, move: StoredMove, actor: str) -> None:
    """Skip a running move that no executor has begun, if its reserved target no longer fits."""
    with service.store.open_transaction(actor) as transaction:
        plan = read_plan(transaction.connection, move.plan)
        _skip_unfit_moves(transaction, plan, move.position)
        finish_plan_if_complete(transaction, plan)


def _describe_remaining_vms(cache: FleetCache, plan: StoredPlan) -> str | None:
    """Describe the VMs that `plan` had to migrate and that are still on their hosts, if any."""
    hosts = plan.request["hosts"]
    if plan.goal == "drain" and not hosts:
        adopted = (name for name, record in cache.hosts.items() if record.adopted)
        hosts = [name for name in adopted if cache.get_host(name).state != "active"]
    if occupied := [name for name in dict.fromkeys(hosts) if cache.vms_by_host.get(name)]:
        keys = sorted({vm.key for name in occupied for vm in cache.vms_by_host[name].values()})
        host_list, vm_list = format_truncated_list(occupied), format_truncated_list(keys)
        return f"{format_count(len(keys), 'VM')} still on {host_list}: {vm_list}"
    blocked = [key for key in plan.summary["blocked"] if key in cache.vms_by_key]
    if plan.goal == "repair" and blocked:
        return f"{format_count(len(blocked), 'VM')} blocked: {format_truncated_list(blocked)}"
    return None


def finish_plan_if_complete(
    transaction: FleetTransaction, plan: StoredPlan, max_failures: int | None = None
) -> None:
    """End `plan` if it has no waiting or running moves, or if `max_failures` moves have failed."""
    if plan.state not in OPEN_STATES:
        return
    counts = count_moves(transaction.connection, plan.id)
    has_too_many_failures = max_failures is not None and counts["failed"] >= max_failures
    if not has_too_many_failures and (counts["waiting"] or counts["running"]):
        return
    remaining = _describe_remaining_vms(transaction.cache, plan)
    state: PlanState = "partial" if counts["skipped"] or remaining else "done"
    if counts["failed"]:
        state = "failed"
    detail = (
        ", ".join(f"{counts[move_state]} {move_state}" for move_state in sorted(counts))
        or "no moves"
    )
    if has_too_many_failures:
        detail = f"stopped after {counts['failed']} of its moves failed"
    elif remaining:
        detail += f"; {remaining}"
    end_plan(transaction.connection, plan.id, state, detail)
    transaction.add_audit_entry("plan.end", str(plan.id), state=state, detail=detail)


def set_move_reference(service: Service, move: StoredMove, reference: str | None) -> None:
    with service.database.write() as connection:
        update_move(connection, move, reference=reference)


def end_move(
    service: Service,
    move: StoredMove,
    failure: str | None,
    actor: str,
    max_failures: int = MAX_FAILURES,
) -> None:
    """Record that `move` completed or, with a `failure` message, that it failed.

    A failure releases the hold, and dependent moves then fail their own revalidation. Does nothing
    if the move has already ended.
    """
    with service.store.open_transaction(actor) as transaction:
        plan = read_plan(transaction.connection, move.plan)
        current = _read_move(transaction.connection, plan, move.position)
        if current.state == "running":
            _record_move_outcome(transaction, current, failure)
            finish_plan_if_complete(transaction, plan, max_failures)


def report_move(
    service: Service, plan_id: int, position: int, failure: str | None, actor: str
) -> StoredMove:
    """`end_move` for the manual executor.

    Raises `wrong_move_state` if the move has not started or ended with another outcome.
    """
    with service.store.open_transaction(actor) as transaction:
        plan = _read_manual_plan(transaction.connection, plan_id)
        move = _read_move(transaction.connection, plan, position)
        # A move can be skipped after it was started, and its outcome must still be recorded.
        if move.state == "running" or (move.state == "skipped" and move.started_at):
            _record_move_outcome(transaction, move, failure)
            finish_plan_if_complete(transaction, plan, MAX_FAILURES)
        elif move.state not in ("needless", "done" if failure is None else "failed"):
            message = f"move {position} of plan {plan_id} is {move.state}, not running"
            raise Problem("wrong_move_state", message)
        return _read_move(transaction.connection, plan, position)


def _read_move(connection: Connection, plan: StoredPlan, position: int) -> StoredMove:
    for move in read_moves(connection, plan, plan_moves.c.position == position):
        return move
    raise build_not_found_error(f"move of plan {plan.id} numbered", str(position))


def _record_move_outcome(
    transaction: FleetTransaction, move: StoredMove, failure: str | None
) -> None:
    record = transaction.cache.vms.get(move.vm_id)
    state: MoveState = "done" if failure is None else "failed"
    if record is None:
        state, failure = "needless", f"{move.vm} was deleted"
    elif record.move is not None and record.move.host == move.target:
        (holds.finish_move if failure is None else holds.abort_move)(transaction, record)
    elif failure is None and record.host == move.source and move.target in transaction.cache.hosts:
        # The hold was released in the meantime, but the VM is on the target regardless.
        observation = VMObservation(record.id, record.spec, record.state, move.target)
        record_observations(transaction, [observation], transaction.now, record.origin)
    detail = failure and sanitize_text(failure)
    update_move(transaction.connection, move, state=state, detail=detail, ended_at=transaction.now)


def reconcile_manual_moves(service: Service) -> None:
    """End manual moves that were confirmed, aborted or deleted through the VM routes.

    Also skip those whose reserved target no longer fits.
    """

    def has_ended(cache: FleetCache, move: StoredMove) -> bool:
        record = cache.vms.get(move.vm_id)
        return record is None or record.move is None or record.move.host != move.target

    if not (moves := list_running_moves(service, "manual")):
        return
    with service.store.open_view() as cache:
        ended = [move for move in moves if has_ended(cache, move)]
        unfit = [move for move in moves if check_held_target(cache, move)]
    for move in unfit:
        skip_unfit_move(service, move, "system")
    for move in ended:
        with service.store.open_transaction("system") as transaction:
            plan = read_plan(transaction.connection, move.plan)
            if _read_move(transaction.connection, plan, move.position).state == "running":
                record = transaction.cache.vms.get(move.vm_id)
                is_on_target = record is not None and record.host == move.target
                _record_move_outcome(
                    transaction, move, None if is_on_target else "its hold was released"
                )
                finish_plan_if_complete(transaction, plan, MAX_FAILURES)
