"""The `pack` job: selects hosts for all unplaced VMs together, and with `apply` places them."""

from dataclasses import replace
from typing import Any

from corepair.control.errors import Problem
from corepair.control.jobs.context import JobContext
from corepair.control.plans.unadopted_members import add_unadopted_members
from corepair.control.scheduling.claims import place_vm_on_host
from corepair.control.scheduling.host_selection import require_unpaused
from corepair.solver.planners.pack.planner import PackingResult, pack_fleet, serialize_packing

VMS_PER_TRANSACTION = 500
"""Bounds the time for which other placements wait for the fleet lock."""


def run_pack_job(job: JobContext) -> dict[str, Any]:
    parameters = job.parameters
    with job.service.store.open_view() as cache:
        fleet = add_unadopted_members(cache, cache.build_controlled_fleet())
        records = dict(cache.vms_by_key)
        unadopted = cache.unadopted_hosts.intersection(fleet.hosts)
        unavailable_hosts = unadopted | cache.unobserved_hosts.intersection(fleet.hosts)
    closed = {name: replace(fleet.hosts[name], state="maintenance") for name in unavailable_hosts}
    packing = pack_fleet(
        replace(fleet, hosts={**fleet.hosts, **closed}),
        parameters["strategy"] or job.service.settings.strategy,
        parameters["time_limit"],
        lambda stage: job.report_progress(None, stage),
        job.should_stop,
    )
    packing = _exclude_placeholders(packing, len(unadopted))
    result = serialize_packing(packing) | {"applied": parameters["apply"]}
    placements = list(packing.placements.items()) if parameters["apply"] else []
    for start in range(0, len(placements), VMS_PER_TRANSACTION):
        job.report_progress(start / len(placements), "committing placements")
        with job.service.store.open_transaction(job.actor) as transaction:
            require_unpaused(transaction.cache)
            for key, host in placements[start : start + VMS_PER_TRANSACTION]:
                try:
                    with transaction.open_savepoint():
                        if (record := transaction.cache.vms.get(records[key].id)) is None:
                            raise Problem("not_found", "it was deleted")
                        place_vm_on_host(transaction, record, host)
                except Problem as error:
                    del result["placements"][key]
                    result["unplaced"][key] = f"the fleet changed meanwhile: {error}"
    return result


def _exclude_placeholders(packing: PackingResult, host_count: int) -> PackingResult:
    """Remove `host_count` placeholder hosts from the figures of `packing` that count hosts."""
    packing = replace(
        packing,
        hosts_used=packing.hosts_used - host_count,
        hosts_bound=max(packing.hosts_bound - host_count, 0),
    )
    if not host_count or packing.objective != "hosts_used":
        return packing
    value, bound = packing.hosts_used, packing.hosts_bound
    return replace(packing, value=value, bound=bound, gap=(value - bound) / max(value, 1))
