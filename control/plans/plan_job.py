"""The `plan` job: plans migrations, in partitions on a large fleet, and stores the proposal."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import Connection

from corepair.control.jobs.context import JobContext
from corepair.control.jobs.settings import JobSettings
from corepair.control.plans.partitions import (
    extract_partition,
    merge_plans,
    partition_fleet,
    splits_migration_domain,
)
from corepair.control.plans.pool_resizing import resize_pools_for_blocked_vms
from corepair.control.plans.proposals import store_proposal
from corepair.control.plans.refused_moves import read_refused_moves
from corepair.control.plans.unadopted_members import add_unadopted_members, exclude_placeholders
from corepair.control.scheduling.cpu_pools import has_no_pcpu_inventory
from corepair.placement.model import Fleet
from corepair.placement.plan import Plan, deserialize_plan, serialize_plan
from corepair.solver.planners.rebalance import plan_rebalance
from corepair.solver.planners.request import RebalanceRequest

PARTITIONED_BOUND_NOTE = (
    "Zones were planned apart: the bound is that of plans that keep each VM in its zone."
)


def _parse_request(job: JobContext) -> RebalanceRequest:
    return msgspec.convert(job.parameters["request"], RebalanceRequest)


def _read_fleet(job: JobContext) -> Fleet:
    with job.service.store.open_view() as cache:
        return add_unadopted_members(cache, cache.build_controlled_fleet())


def split_plan_job(job: JobContext) -> list[dict[str, Any]]:
    """A drain involves few hosts, and `max_moves` and `spare_hosts` cannot be divided up front."""
    request = _parse_request(job)
    if request.goal == "drain" or request.max_moves is not None or request.spare_hosts:
        return []
    max_hosts = job.service.get_settings(JobSettings).plan_split_hosts
    with job.service.store.open_view() as cache:
        if len(cache.hosts) <= max_hosts:
            return []
    return [
        job.parameters | {"part": hosts} for hosts in partition_fleet(_read_fleet(job), max_hosts)
    ]


def run_plan_job(job: JobContext) -> dict[str, Any]:
    job.report_progress(None, "reading the fleet")
    request, part = _parse_request(job), job.parameters.get("part")
    with job.service.database.read() as connection:
        refused = read_refused_moves(connection)
    with job.service.store.open_view() as cache:
        fleet = add_unadopted_members(cache, cache.build_controlled_fleet())
        records = dict(cache.vms_by_key)
        unadopted = frozenset(cache.unadopted_hosts.intersection(fleet.hosts))
        timed_out = frozenset(cache.unobserved_hosts)
        resizable = {name for name, host in cache.hosts.items() if has_no_pcpu_inventory(host)}
    if part is not None:
        fleet = extract_partition(fleet, part)
        request = replace(request, hosts=tuple(h for h in request.hosts if h in fleet.hosts))
    forbidden = frozenset((vm, host) for vm, hosts in refused.items() for host in hosts)
    request = replace(
        request, frozen_hosts=unadopted, unobserved_hosts=timed_out, forbidden=forbidden
    )
    resizable -= {*unadopted, *request.hosts, *request.closed_hosts}
    plan = _find_plan(job, fleet, request, resizable & fleet.hosts.keys())
    plan = exclude_placeholders(plan, len(unadopted & fleet.hosts.keys()))
    is_blocked = any(fleet.vms[name].host in request.hosts for name in plan.blocked)
    is_active = any(fleet.hosts[name].state == "active" for name in request.hosts)
    needs_cordon = is_active and not is_blocked
    vm_ids = {move.vm: records[move.vm].id for move in plan.moves}
    return _build_result(plan, vm_ids, needs_cordon) | {"part": part}


def _find_plan(
    job: JobContext, fleet: Fleet, request: RebalanceRequest, resizable: set[str]
) -> Plan:
    """Plans again if resizing the pools of `resizable` hosts frees capacity for blocked VMs."""
    report_progress = partial(job.report_progress, None)
    plan = plan_rebalance(fleet, request, report_progress, job.should_stop)
    if not (plan.blocked and resizable):
        return plan
    if resized := resize_pools_for_blocked_vms(fleet, plan, resizable):
        fleet = replace(fleet, hosts={**fleet.hosts, **resized})
        second_plan = plan_rebalance(fleet, request, report_progress, job.should_stop)
        if len(second_plan.blocked) < len(plan.blocked):
            return replace(second_plan, before=plan.before)
    return plan


def merge_plan_results(job: JobContext, results: list[dict[str, Any]]) -> dict[str, Any]:
    """A VM blocked in its zone may fit in another, so the fleet is then planned unpartitioned."""
    plan = merge_plans([deserialize_plan(result["plan"]) for result in results])
    if splits_migration_domain(_read_fleet(job), [result["part"] for result in results]):
        if plan.blocked:
            return run_plan_job(job)
        plan = replace(plan, notes=(*plan.notes, PARTITIONED_BOUND_NOTE))
        if plan.n_plus_one_result == "fails":  # Another zone may have the missing capacity.
            plan = replace(plan, n_plus_one_result="unknown")
    vm_ids = {vm: vm_id for result in results for vm, vm_id in result["vm_ids"].items()}
    return _build_result(plan, vm_ids, any(result.get("needs_cordon") for result in results))


def _build_result(plan: Plan, vm_ids: Mapping[str, str], needs_cordon: bool) -> dict[str, Any]:
    return {"plan": serialize_plan(plan), "vm_ids": vm_ids, "needs_cordon": needs_cordon}


def commit_plan_job(
    job: JobContext, connection: Connection, result: dict[str, Any]
) -> dict[str, Any]:
    plan, parameters = deserialize_plan(result["plan"]), job.parameters
    plan_id = store_proposal(
        connection,
        plan,
        result["vm_ids"],
        parameters["request"],
        parameters["origin"],
        job.actor,
        result["needs_cordon"],
    )
    return {"plan": plan_id, "moves": len(plan.moves), "blocked": len(plan.blocked)}
