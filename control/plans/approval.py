"""Plan state transitions: approve, pause, resume and cancel."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from corepair.control.db.tables.jobs import plans
from corepair.control.errors import Problem
from corepair.control.jobs.settings import JobSettings
from corepair.control.plans.cordons import add_cordons, cancel_cordons
from corepair.control.plans.execution import finish_plan_if_complete, skip_move
from corepair.control.plans.n_plus_one import NPlusOneImpact, get_n_plus_one_impact
from corepair.control.plans.repository import (
    OPEN_STATES,
    Executor,
    PlanState,
    StoredMove,
    StoredPlan,
    end_plan,
    find_plans,
    read_moves,
    read_plan,
    update_plan,
)
from corepair.control.plans.revalidation import MoveRejection, find_stale_moves
from corepair.control.scheduling.host_selection import require_unpaused
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.cache import FleetCache
from corepair.control.state.transaction import FleetTransaction

log = logging.getLogger(__name__)

AUTO_APPROVAL_ACTOR = "auto-approval"


def _has_cloud(service: Service) -> bool:
    return bool(service.get_settings(OpenStackSettings).openstack_cloud)


def _find_moves_outside_nova(
    cache: FleetCache, moves: Sequence[StoredMove]
) -> dict[StoredMove, MoveRejection]:
    """Return the `moves` that Nova cannot execute, because the VM or target is not in Nova."""
    rejections = {}
    for move in moves:
        vm, target = cache.vms.get(move.vm_id), cache.hosts.get(move.target)
        if vm is not None and vm.origin != "nova":
            cause = f"{move.vm} is not a Nova server"
        elif target is not None and target.origin != "nova":
            cause = f"{move.target} is not a Nova host"
        else:
            continue
        rejections[move] = MoveRejection(
            "skipped", f"{cause}, so this move needs the manual executor"
        )
    return rejections


def get_default_executor(service: Service, plan_id: int) -> Executor:
    """Return `openstack` if a cloud is configured, unless Nova can execute none of the moves."""
    if not _has_cloud(service):
        return "manual"
    with service.database.read() as connection:
        moves = read_moves(connection, read_plan(connection, plan_id))
    with service.store.open_view() as cache:
        outside_nova = _find_moves_outside_nova(cache, moves)
    return "manual" if moves and len(outside_nova) == len(moves) else "openstack"


@dataclass(frozen=True, slots=True)
class PlanReview:
    stale: dict[StoredMove, MoveRejection]
    n_plus_one: NPlusOneImpact


def review_plan(service: Service, plan_id: int) -> PlanReview:
    """Return the moves that would be skipped now, and the effect of the others on N+1."""
    with service.database.read() as connection:
        plan = read_plan(connection, plan_id)
        moves = read_moves(connection, plan)
    return _review_moves(service, plan, moves)


def _review_moves(service: Service, plan: StoredPlan, moves: Sequence[StoredMove]) -> PlanReview:
    with service.store.open_view() as cache:
        stale = find_stale_moves(cache, moves)
    remaining_moves = [
        move for move in moves if move.state in ("waiting", "running") and move not in stale
    ]
    impact = (
        get_n_plus_one_impact(service.store, plan, remaining_moves)
        if remaining_moves
        else NPlusOneImpact()
    )
    return PlanReview(stale, impact)


def _require_n_plus_one(service: Service, plan_id: int) -> None:
    """Reject a plan that loses N+1. Repairs and drains are exempt, as they are in planning."""
    with service.database.read() as connection:
        plan = read_plan(connection, plan_id)
        if plan.state != "proposed" or plan.goal in ("repair", "drain"):
            return
        moves = read_moves(connection, plan)
    impact = _review_moves(service, plan, moves).n_plus_one
    if hosts := impact.lost or impact.unknown:
        others = f" or of {len(hosts) - 1:,} other hosts" if len(hosts) > 1 else ""
        outcome = (
            "could not all restart elsewhere, as they can now"
            if impact.lost
            else "may be unable to restart elsewhere: N+1 is unknown (search limit reached)"
        )
        raise Problem(
            "plan_costs_n_plus_one",
            f"after plan {plan_id} the VMs of {hosts[0]}{others} {outcome}; "
            "plan again, or approve it without N+1",
            hosts=impact.lost,
            unknown_hosts=impact.unknown,
        )


@contextmanager
def _lock_plan_in_state(
    service: Service, plan_id: int, actor: str, verb: str, *states: PlanState
) -> Iterator[tuple[FleetTransaction, StoredPlan]]:
    with service.store.open_transaction(actor) as transaction:
        plan = read_plan(transaction.connection, plan_id, lock=True)
        if plan.state not in states:
            raise Problem("wrong_plan_state", f"cannot {verb} plan {plan_id}: it is {plan.state}")
        yield transaction, plan


def _require_no_running_plan(transaction: FleetTransaction) -> None:
    """Concurrent plans could revert each other's moves and consume the same N+1 capacity."""
    require_unpaused(transaction.cache)
    for running_plan in find_plans(transaction.connection, plans.c.state == "running"):
        message = f"plan {running_plan.id} is running; wait for it, or pause or cancel it"
        raise Problem("plan_running", message, plan=running_plan.id)


def approve_plan(
    service: Service,
    plan_id: int,
    actor: str,
    executor: Executor | None = None,
    allow_restarts: bool | None = None,
    n_plus_one: bool = True,
) -> None:
    """Cordon the plan's hosts, skip the moves that fail revalidation, and start the plan.

    If the plan evacuates a host that is down, `allow_restarts` must be True or False.
    """
    executor = executor or get_default_executor(service, plan_id)
    if executor == "openstack" and not _has_cloud(service):
        raise Problem("conflict", "executor openstack requires COREPAIR_OPENSTACK_CLOUD")
    if n_plus_one:
        _require_n_plus_one(service, plan_id)
    with _lock_plan_in_state(service, plan_id, actor, "approve", "proposed") as (transaction, plan):
        _require_no_running_plan(transaction)
        moves = read_moves(transaction.connection, plan)
        restarts = [move for move in moves if move.kind == "evacuate"]
        if restarts and allow_restarts is None:
            raise Problem(
                "plan_restarts_vms",
                f"plan {plan_id} restarts {len(restarts)} VMs of hosts that are down; "
                "verify that those hosts are powered off, and set allow_restarts to true or false",
            )
        add_cordons(transaction, plan)
        restart_rejection = MoveRejection("skipped", "restarts were not allowed")
        stale = {} if allow_restarts else dict.fromkeys(restarts, restart_rejection)
        if executor == "openstack":
            stale |= _find_moves_outside_nova(transaction.cache, moves)
        stale |= find_stale_moves(transaction.cache, [move for move in moves if move not in stale])
        if moves and len(stale) == len(moves):
            first_detail = stale[moves[0]].detail
            raise Problem(
                "plan_stale", f"no move of plan {plan_id} is possible now ({first_detail})"
            )
        for move, rejection in stale.items():
            skip_move(transaction, move, rejection)
        approval = {"executor": executor, "approved_by": actor}
        update_plan(
            transaction.connection,
            plan_id,
            state="running",
            approved_at=transaction.now,
            **approval,
        )
        counts = {"moves": len(moves), "stale": len(stale), "allow_restarts": bool(allow_restarts)}
        transaction.add_audit_entry(
            "plan.approve",
            str(plan_id),
            executor=executor,
            n_plus_one=n_plus_one,
            **counts,
        )
        if not moves:
            finish_plan_if_complete(transaction, read_plan(transaction.connection, plan_id))


def pause_plan(service: Service, plan_id: int, actor: str) -> None:
    """Start no further moves. Running moves continue."""
    with _lock_plan_in_state(service, plan_id, actor, "pause", "running", "paused") as (
        transaction,
        plan,
    ):
        if plan.state == "running":
            update_plan(transaction.connection, plan_id, state="paused")
            transaction.add_audit_entry("plan.pause", str(plan_id))


def resume_plan(service: Service, plan_id: int, actor: str) -> None:
    with _lock_plan_in_state(service, plan_id, actor, "resume", "paused", "running") as (
        transaction,
        plan,
    ):
        if plan.state == "paused":
            _require_no_running_plan(transaction)
            update_plan(transaction.connection, plan_id, state="running")
            transaction.add_audit_entry("plan.resume", str(plan_id))


def cancel_plan(service: Service, plan_id: int, actor: str) -> None:
    """Reject a proposal, or stop a plan and remove its cordons. Running moves continue."""
    states: tuple[PlanState, ...] = ("proposed", "running", "paused", "cancelled")
    with _lock_plan_in_state(service, plan_id, actor, "cancel", *states) as (transaction, plan):
        if plan.state != "cancelled":
            end_plan(transaction.connection, plan_id, "cancelled", f"cancelled by {actor}")
            transaction.add_audit_entry("plan.cancel", str(plan_id))
            cancel_cordons(transaction, plan)


def auto_approve_next_plan(service: Service) -> None:
    """Approve the next `audit` or `tier` proposal whose goal is in `auto_approve_goals`.

    Restarts are never allowed. Does nothing while any plan is running or paused.
    """
    if not (goals := service.get_settings(JobSettings).auto_approve_goals):
        return
    with service.database.read() as connection:
        if find_plans(connection, plans.c.state.in_(OPEN_STATES)):
            return
        conditions = (
            plans.c.state == "proposed",
            plans.c.origin != "request",
            plans.c.goal.in_(goals),
        )
        proposals = find_plans(connection, *conditions)
    rejected_plan_ids = service.get_singleton(_create_rejected_plan_ids)
    # With a cloud, nothing executes manual plans, and a running one would block all other plans.
    executor: Executor = "openstack" if _has_cloud(service) else "manual"
    for plan in sorted(proposals, key=lambda plan: plan.goal != "repair"):
        if plan.id in rejected_plan_ids:
            continue
        try:
            approve_plan(service, plan.id, AUTO_APPROVAL_ACTOR, executor, allow_restarts=False)
            return
        except Problem as error:
            if error.code not in ("plan_stale", "plan_costs_n_plus_one"):
                return
            log.info("not approved automatically: %s", error)
            rejected_plan_ids.add(plan.id)


def _create_rejected_plan_ids(service: Service) -> set[int]:
    """Plans whose auto-approval failed. Revalidation is expensive, so they are not retried."""
    return set()
