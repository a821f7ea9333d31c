"""Runs what-if queries on the live fleet. The cache is locked only while it is copied."""

from collections.abc import Mapping
from typing import Any

from corepair.control.jobs.queue import submit_job
from corepair.control.jobs.records import JobRecord
from corepair.control.service import Service
from corepair.control.state.cache import FleetCache
from corepair.formats.planning import read_mix, read_models
from corepair.placement.model import Fleet
from corepair.reports.report import Report
from corepair.reports.whatif.fit import build_fit_report
from corepair.reports.whatif.queries import QUERY_TYPES, FitQuery, GrowQuery, QueryContext
from corepair.reports.whatif.shared_parts import format_subtitle
from corepair.solver.analysis.fit import is_single_ungrouped_vm, sum_host_fits
from corepair.solver.analysis.host_fit import compute_host_fits, copy_host_loads
from corepair.solver.analysis.restrictions import HostRestrictions

LIVE_FLEET_TITLE = "The live fleet"


def submit_whatif_query(
    service: Service,
    actor: str,
    name: str,
    parameters: Mapping[str, Any],
    fleet: Mapping[str, Any] | str | None = None,
) -> Report | JobRecord:
    """Return the report of a query that needs no search, and otherwise queue a job for it.

    `fleet`, a fleet file, replaces the live fleet.
    """
    query = QUERY_TYPES[name](**parameters)
    if isinstance(query, GrowQuery) and query.models is not None:
        read_models(query.models)
    if (
        isinstance(query, FitQuery)
        and fleet is None
        and (report := compute_fit_from_cache(service, query))
    ):
        return report
    return submit_job(service, "whatif", {"question": name, **parameters, "input": fleet}, actor)


def _get_host_exclusions(cache: FleetCache) -> HostRestrictions:
    return HostRestrictions(
        not_adopted=frozenset(cache.unadopted_hosts),
        unobserved=frozenset(cache.unobserved_hosts),
    )


def build_live_subject(service: Service) -> QueryContext:
    with service.store.open_view() as cache:
        return QueryContext(
            cache.build_fleet(),
            LIVE_FLEET_TITLE,
            cache.tiers[cache.default_tier].tier,
            _get_host_exclusions(cache),
        )


def compute_fit_from_cache(service: Service, query: FitQuery) -> Report | None:
    """Count from the cached state. Return None if `query` needs a search, and so a job."""
    if query.rebalance:
        return None
    with service.store.open_view() as cache:
        known_entries = Fleet(
            groups={name: record.group for name, record in cache.groups.items()},
            tiers={name: record.tier for name, record in cache.tiers.items()},
            tenants={name: record.tier for name, record in cache.tenants.items() if record.tier},
        )
        mix = read_mix(query.vms, known_entries, cache.tiers[cache.default_tier].tier)
        if not is_single_ungrouped_vm(mix) or cache.vm_state_counts["unplaced"]:
            return None
        ((vm, _),) = mix
        loads, vm_count = copy_host_loads(cache.cluster_state.occupancy), len(cache.vms)
        restrictions = _get_host_exclusions(cache)
    fit_result = sum_host_fits(compute_host_fits(loads, vm, restrictions))
    return build_fit_report(
        mix, fit_result, format_subtitle(LIVE_FLEET_TITLE, len(loads), vm_count)
    )
