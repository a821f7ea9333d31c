"""Queues planning jobs and stores the plans that they produce."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
from sqlalchemy import Connection, func, select

from corepair.control.db.tables.jobs import plans
from corepair.control.errors import Problem
from corepair.control.jobs.queue import enqueue_once, submit_job
from corepair.control.jobs.records import JobRecord
from corepair.control.jobs.settings import JobSettings
from corepair.control.plans.repository import (
    PlanOrigin,
    end_plan,
    find_plans,
    has_timed_out_without_moves,
    insert_plan,
    read_moves,
)
from corepair.control.service import Service
from corepair.placement.errors import format_unknown_name
from corepair.placement.model import Fleet
from corepair.placement.plan import Plan
from corepair.solver.planners.request import RebalanceRequest, validate_request


def _build_job_parameters(request: RebalanceRequest, origin: PlanOrigin) -> dict[str, Any]:
    return {"request": msgspec.json.decode(msgspec.json.encode(request)), "origin": origin}


def request_plan(service: Service, request: RebalanceRequest, actor: str) -> JobRecord:
    validate_request(replace(request, hosts=()), Fleet())
    with service.store.open_view() as cache:
        for name in (*request.hosts, *sorted(request.closed_hosts)):
            if name not in cache.hosts:
                raise Problem("unknown_reference", format_unknown_name("host", name, cache.hosts))
        for name in request.hosts:
            if not cache.hosts[name].adopted:
                raise Problem("conflict", f'host "{name}" is not adopted, so no plan may touch it')
    return submit_job(service, "plan", _build_job_parameters(request, "request"), actor)


def request_audits(service: Service) -> None:
    """Queue a planning job per audit goal, unless a plan is running or placements are paused."""
    settings = service.get_settings(JobSettings)
    with service.store.open_view() as cache:
        if cache.paused or not cache.vms or not any(host.adopted for host in cache.hosts.values()):
            return
    with service.database.write() as connection:
        if find_plans(connection, plans.c.state == "running"):
            return
        for goal in settings.audit_goals:
            max_moves = None if goal == "repair" else settings.audit_max_moves
            request = RebalanceRequest(goal, max_moves=max_moves, n_plus_one=True)
            enqueue_once(connection, "plan", _build_job_parameters(request, "audit"), "audit")


def store_proposal(
    connection: Connection,
    plan: Plan,
    vm_ids: Mapping[str, str],
    request: Mapping[str, Any],
    origin: PlanOrigin,
    actor: str,
    needs_cordon: bool = False,
) -> int | None:
    """Store `plan` and return its id, or None for an `audit` or `tier` plan with nothing to do.

    Among `audit` and `tier` proposals, only the newest per goal stays open. An unchanged proposal
    keeps its id, so that a review in progress stays valid. A search that timed out without moves
    supersedes no proposal.
    """
    if origin == "request" or has_timed_out_without_moves(plan):
        return insert_plan(connection, plan, vm_ids, request, origin, actor, needs_cordon)
    conditions = plans.c.origin != "request", plans.c.goal == plan.goal
    unchanged_plan_id = None
    for earlier in find_plans(connection, *conditions, plans.c.state == "proposed", lock=True):
        moves = [
            (stored_move.vm_id, stored_move.move) for stored_move in read_moves(connection, earlier)
        ]
        if moves == [(vm_ids[move.vm], move) for move in plan.moves]:
            unchanged_plan_id = earlier.id
        else:
            end_plan(connection, earlier.id, "superseded", "the fleet was planned again")
    if unchanged_plan_id is not None or (plan.complete and not plan.waves):
        return unchanged_plan_id
    if not plan.waves:
        newest = select(func.max(plans.c.id)).where(*conditions).scalar_subquery()
        for last in find_plans(connection, plans.c.id == newest):
            if not last.summary["moves"] and last.summary["blocked"] == plan.blocked:
                return last.id
    return insert_plan(connection, plan, vm_ids, request, origin, actor)
