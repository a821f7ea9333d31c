"""Allocates to each VM its share of the cores that its host's trust domains occupied.

A VM's cost is the threads that it uses plus a share of the stranded threads. A domain's stranded
threads are apportioned to its members by what each would strand alone, so a VM that fills whole
cores gets none. Shares are computed per time step, in integer parts of a thread, so they sum
exactly to the host's total over any period.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from corepair.control.billing.intervals import (
    AmountArray,
    IntArray,
    Intervals,
    Timeline,
    trim_overlaps,
)
from corepair.control.billing.lines import (
    OVERCOMMIT_SCALE,
    PARTS_PER_CORE,
    PARTS_PER_THREAD,
    factorize_rows,
)
from corepair.control.billing.usage import UsageSegments
from corepair.placement.capacity import HostCapacity, PoolLoad
from corepair.placement.cpu_cost import compute_core_cost, count_threads, get_shared_domain
from corepair.placement.model import VM

_TEMPLATE_VM = VM("", "", 1, 0, "host")


def compute_costs(usage: UsageSegments) -> dict[str, AmountArray]:
    allocation_classes, capacities = usage.allocation_classes, usage.capacities
    width = usage.expand_by_capacity([capacity.width for capacity in capacities])
    dedicated = usage.expand_by_allocation_class(
        [allocation_class.dedicated for allocation_class in allocation_classes]
    )
    cores = _map_distinct_rows(
        lambda allocation_class, width: compute_core_cost(
            allocation_classes[allocation_class], width
        )[0],
        usage.allocation_class,
        width,
    )
    solo_idle = _map_distinct_rows(
        lambda allocation_class, width: compute_core_cost(
            allocation_classes[allocation_class], width
        )[1],
        usage.allocation_class,
        width,
    )
    length = usage.end - usage.start

    # Only VMs that would strand threads alone affect their domain's idle threads.
    domain = _assign_domain_ids(usage)
    sharing = np.flatnonzero((solo_idle > 0) & (domain > 0))
    keys, representatives = factorize_rows(usage.host_version[sharing], domain[sharing])
    members = Intervals(keys, usage.start[sharing], usage.end[sharing])
    timeline = Timeline(members)
    threads = timeline.sum_per_step(
        usage.expand_by_allocation_class(
            [count_threads(allocation_class) for allocation_class in allocation_classes]
        )[sharing]
    )
    step_segment = sharing[representatives][timeline.steps.key]
    step_idle = _map_distinct_rows(_count_idle_threads, threads, width[step_segment])
    idle = solo_idle * length * PARTS_PER_THREAD
    weights = timeline.sum_per_step(solo_idle[sharing])
    idle[sharing] = _apportion_threads(
        timeline, step_idle, weights, members, solo_idle[sharing], usage, sharing
    )

    # Cores without siblings accept one thread of any domain, so apportion across the pool.
    stranded = idle.copy()
    single_cores = _map_distinct_rows(
        lambda capacity_index, is_dedicated: _get_pool_parameters(
            capacities[capacity_index], is_dedicated
        )[1],
        usage.capacity,
        dedicated,
    )
    if len(mixed := np.flatnonzero((solo_idle > 0) & (single_cores > 0))):
        steps = np.flatnonzero(single_cores[step_segment] > 0)
        segments = np.concatenate([mixed, step_segment[steps]])
        keys, representatives = factorize_rows(usage.host_version[segments], dedicated[segments])
        starts = np.concatenate([usage.start[mixed], timeline.steps.start[steps]])
        pool_intervals = Intervals(
            keys, starts, np.concatenate([usage.end[mixed], timeline.steps.end[steps]])
        )
        pools = Timeline(pool_intervals)
        pool_idle = pools.sum_per_step(
            np.concatenate([(solo_idle * (domain == 0))[mixed], step_idle[steps]])
        )
        segment = segments[representatives][pools.steps.key]
        pool_stranded = _map_distinct_rows(
            lambda thread_count, capacity_index, is_dedicated: _count_stranded_threads(
                thread_count, capacities[capacity_index], is_dedicated
            ),
            *(pool_idle, usage.capacity[segment], dedicated[segment]),
        )
        weights = pools.sum_per_step(np.concatenate([solo_idle[mixed], np.zeros_like(steps)]))
        members = pool_intervals.select_rows(np.arange(len(mixed)))
        stranded[mixed] = _apportion_threads(
            pools, pool_stranded, weights, members, solo_idle[mixed], usage, mixed
        )

    filled = ((cores * width - solo_idle) * length).astype(object) * PARTS_PER_THREAD
    core_parts = (filled + idle) * (PARTS_PER_CORE // PARTS_PER_THREAD // width)
    physical = _map_distinct_rows(
        lambda capacity_index, is_dedicated: _get_pool_parameters(
            capacities[capacity_index], is_dedicated
        )[0],
        usage.capacity,
        dedicated,
    )
    unbounded = usage.expand_by_allocation_class(
        [allocation_class.boundary == "host" for allocation_class in allocation_classes]
    ) * (width > 1)
    running = length * usage.running
    return {
        "core_parts_ms": core_parts,
        "physical_parts_ms": core_parts * physical,
        "stranded_parts_ms": stranded,
        "running_ms": running,
        "overcommitted_ms": running * (physical < OVERCOMMIT_SCALE),
        "shared_sibling_ms": running * unbounded,
    }


def find_cost_sharing_hosts(usage: UsageSegments) -> tuple[set[str], set[str]]:
    """Return the hosts where costs depend on all other VMs, and on unisolated VMs only."""
    width = usage.expand_by_capacity([capacity.width for capacity in usage.capacities])
    solo_idle = (
        _map_distinct_rows(
            lambda allocation_class, width: compute_core_cost(
                usage.allocation_classes[allocation_class], width
            )[1],
            usage.allocation_class,
            width,
        )
        > 0
    )
    mixed = [
        capacity_index.shared.single_cores + capacity_index.dedicated.single_cores
        for capacity_index in usage.capacities
    ]
    any_vm = (usage.expand_by_capacity(mixed) > 0) | (usage.allocation_class != usage.vm_class)
    unbounded = (
        usage.expand_by_allocation_class(
            [allocation_class.boundary == "host" for allocation_class in usage.allocation_classes]
        )
        > 0
    )
    hosts = usage.labels["host"]
    return set(hosts.select_rows(solo_idle & any_vm).to_list()), set(
        hosts.select_rows(solo_idle & unbounded).to_list()
    )


def _map_distinct_rows(function: Callable[..., int], *arguments: IntArray) -> IntArray:
    """Apply `function` to every row of `arguments`, with one call per distinct row."""
    keys, representatives = factorize_rows(*arguments)
    results = map(function, *(column[representatives].tolist() for column in arguments))
    return np.fromiter(results, np.int64, len(representatives))[keys]


def _count_idle_threads(threads: int, width: int) -> int:
    return compute_core_cost(replace(_TEMPLATE_VM, vcpus=threads), width)[1]


def _get_pool_parameters(capacity: HostCapacity, dedicated: int) -> tuple[int, int]:
    """Return the physical share of one pool core (in `OVERCOMMIT_SCALE`), and the single cores."""
    if dedicated:
        return OVERCOMMIT_SCALE, capacity.dedicated.single_cores
    shared = capacity.shared
    parts = (
        OVERCOMMIT_SCALE * capacity.physical.cores // shared.cores
        if shared.cores
        else OVERCOMMIT_SCALE
    )
    return parts, shared.single_cores


def _count_stranded_threads(idle_threads: int, capacity: HostCapacity, dedicated: int) -> int:
    pool = capacity.dedicated if dedicated else capacity.shared
    return PoolLoad(idle_threads=idle_threads).count_stranded_threads(pool)


def _assign_domain_ids(usage: UsageSegments) -> IntArray:
    """Return the id of each segment's shared trust domain, or 0 if it has none."""
    tenants = usage.labels["tenant"]
    id_by_domain: dict[str | None, int] = {None: 0}
    allocation_classes = usage.allocation_classes
    # Domains are independent of VM size, and ignoring it leaves far fewer classes.
    names = [get_shared_domain(allocation_class) for allocation_class in allocation_classes]
    domain_classes = usage.expand_by_allocation_class([names.index(name) for name in names])

    def get_domain_id(allocation_class: int, tenant: int) -> int:
        domain = get_shared_domain(
            replace(allocation_classes[allocation_class], tenant=tenants.values[tenant])
        )
        return id_by_domain.setdefault(domain, len(id_by_domain))

    joins = usage.expand_by_capacity(
        [capacity.supports_shared_domains for capacity in usage.capacities]
    )
    return _map_distinct_rows(get_domain_id, domain_classes, tenants.codes) * joins


def _apportion_threads(
    timeline: Timeline,
    threads: IntArray,
    weights: IntArray,
    members: Intervals,
    weight: IntArray,
    usage: UsageSegments,
    segments: IntArray,
) -> IntArray:
    """Apportion each step's `threads` by weight. The oldest member gets the remainder."""
    rate, remainder = np.divmod(threads * PARTS_PER_THREAD, np.maximum(weights, 1))
    oldest = trim_overlaps(
        members, np.lexsort((members.start, usage.start_rank[segments], members.key))
    )
    return weight * timeline.integrate_rates(rate, members) + timeline.integrate_rates(
        remainder, oldest
    )
