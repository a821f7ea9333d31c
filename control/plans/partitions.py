"""Splits a large fleet into independently plannable partitions, and merges their plans."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from corepair.placement.groups import get_scope
from corepair.placement.model import Fleet
from corepair.placement.plan import FleetSummary, Move, Plan, PlanStatus, Wave
from corepair.solver.failover.simulator import combine_verdicts

_Cell = tuple[str | None, str | None]
"""A migration domain and a zone."""

_STATUSES_WORST_FIRST: tuple[PlanStatus, ...] = (
    "interrupted",
    "time_limit",
    "move_limit",
    "feasible",
    "optimal",
)


def partition_fleet(fleet: Fleet, max_hosts: int) -> list[list[str]]:
    """Return the host names of each partition.

    No move within one partition can invalidate a move within another. A partition consists of whole
    (migration domain, zone) cells, as many as fit in `max_hosts`.
    """
    cell_by_host = {name: (host.migration_domain, host.zone) for name, host in fleet.hosts.items()}
    component_by_cell = {cell: frozenset([cell]) for cell in cell_by_host.values()}
    for cells in _find_coupled_cells(fleet, cell_by_host):
        union = frozenset().union(*(component_by_cell[cell] for cell in cells))
        component_by_cell.update(dict.fromkeys(union, union))
    hosts_by_component: dict[frozenset[_Cell], list[str]] = defaultdict(list)
    for name, cell in cell_by_host.items():
        hosts_by_component[component_by_cell[cell]].append(name)
    partitions: list[list[str]] = []
    for component_hosts in sorted(hosts_by_component.values(), key=len, reverse=True):
        if partition := next(
            (
                candidate
                for candidate in partitions
                if len(candidate) + len(component_hosts) <= max_hosts
            ),
            None,
        ):
            partition.extend(component_hosts)
        else:
            partitions.append(component_hosts)
    return partitions


def _find_coupled_cells(
    fleet: Fleet, cell_by_host: dict[str, _Cell]
) -> Iterator[Collection[_Cell]]:
    """Yield the sets of cells that a running migration or a hard group couples."""
    cells_by_group: dict[str, set[_Cell]] = defaultdict(set)
    for vm in fleet.vms.values():
        cells = {cell_by_host[host] for host in (vm.host, vm.migrating_to) if host is not None}
        if len(cells) > 1:
            yield cells
        for name in vm.groups:
            cells_by_group[name] |= cells
    racks_span_cells = None
    for name, cells in cells_by_group.items():
        group = fleet.groups[name]
        if group.soft or len(cells) < 2:
            continue
        if group.policy == "affinity":
            yield cells
        elif group.scope == "rack":
            # A member may move to any rack of its partition, so the planner must see all members in
            # that rack.
            if racks_span_cells is None:
                pairs = {
                    (get_scope(group, host), cell_by_host[host.name])
                    for host in fleet.hosts.values()
                }
                racks_span_cells = len(pairs) > len({rack for rack, _ in pairs})
            if racks_span_cells:
                yield cells


def extract_partition(fleet: Fleet, host_names: Collection[str]) -> Fleet:
    """Return the sub-fleet on `host_names`. A VM that migrates in or out becomes immovable."""
    hosts = {name: fleet.hosts[name] for name in host_names if name in fleet.hosts}
    vms = {}
    for name, vm in fleet.vms.items():
        included_hosts = [host for host in (vm.host, vm.migrating_to) if host in hosts]
        if vm.migrating_to is not None and len(included_hosts) == 1:
            vms[name] = replace(vm, host=included_hosts[0], migrating_to=None, movable=False)
        elif included_hosts:
            vms[name] = vm
    return replace(fleet, hosts=hosts, vms=vms)


def splits_migration_domain(fleet: Fleet, partitions: Iterable[Collection[str]]) -> bool:
    """Whether planning `partitions` separately excludes moves that the whole fleet allows."""
    domains = [
        domain
        for partition in partitions
        for domain in {
            fleet.hosts[name].migration_domain for name in partition if name in fleet.hosts
        }
    ]
    return len(domains) > len(set(domains))


def merge_plans(plans: Sequence[Plan]) -> Plan:
    """Merge the `plans` of all partitions into one whose waves run them concurrently."""
    first = plans[0]
    bounds = [plan.bound for plan in plans]
    statuses = {plan.status for plan in plans}
    verdicts = [plan.n_plus_one_result for plan in plans if plan.n_plus_one_result]
    return Plan(
        goal=first.goal,
        waves=tuple(_merge_waves(plans)),
        before=_merge_summaries([plan.before for plan in plans]),
        after=_merge_summaries([plan.after for plan in plans]),
        status=next(status for status in _STATUSES_WORST_FIRST if status in statuses),
        bound=max(bounds) if first.objective == "peak_demand" else sum(bounds),
        blocked={vm: cause for plan in plans for vm, cause in plan.blocked.items()},
        limits=first.limits,
        emptied=tuple(host for plan in plans for host in plan.emptied),
        spares=tuple(host for plan in plans for host in plan.spares),
        notes=tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
        n_plus_one_result=combine_verdicts(verdicts) if verdicts else None,
    )


def _merge_waves(plans: Sequence[Plan]) -> Iterator[Wave]:
    queues = [deque(plan.waves) for plan in plans]
    while queues := [queue for queue in queues if queue]:
        wave: list[Move] = []
        for queue in sorted(queues, key=len, reverse=True):
            if not wave or len(wave) + len(queue[0]) <= plans[0].limits.total:
                wave.extend(queue.popleft())
        yield tuple(wave)


def _merge_summaries(summaries: Sequence[FleetSummary]) -> FleetSummary:
    return FleetSummary(
        hosts_used=sum(summary.hosts_used for summary in summaries),
        stranded_threads=sum(summary.stranded_threads for summary in summaries),
        violations=sum(summary.violations for summary in summaries),
        peak_demand=max(summary.peak_demand for summary in summaries),
    )
