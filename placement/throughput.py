"""Estimates the throughput of a host's VMs, in units of one core running one thread.

`_compute_demand` derives the VMs' demand for cores and has no fitted parameter.
`_compute_throughput` applies the SMT gain, the cost of context switches, and the host's own work.
"""

import cmath
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from corepair.placement.capacity import CorePool, get_host_capacity
from corepair.placement.cpu_cost import PAIRED_THREADS, get_shared_domain
from corepair.placement.model import VM, Fleet, Host


@dataclass(frozen=True, slots=True)
class Workload:
    description: str
    switching: float
    """A thread that time-slices r vCPUs does useful work for r ** -switching of the time."""
    smt_gain: float = 0.3
    """The throughput that a second busy thread adds to a core."""
    host_stall: float = 0.26
    """The throughput share that a host-sized VM loses when host threads preempt a whole core."""


WORKLOADS: Mapping[str, Workload] = {
    "compute": Workload("rendering, builds and general consolidation", 0.22),
    "database": Workload("transactions, which suffer when a lock's holder waits for a core", 0.25),
    "wakeful": Workload("latency-bound work among many VMs that wake briefly and often", 0.6),
    "vector": Workload("numerical code that one thread per core nearly saturates", 0.22, 0.15),
}
DEFAULT_WORKLOAD = "compute"
DEFAULT_UTILIZATION = 1.0
"""A VM without `utilization` counts as fully busy, so the estimate is its peak throughput."""

_GAIN_SPREAD = 0.1
_COST_SPREAD = 2.0


@dataclass(frozen=True, slots=True)
class ThroughputEstimate:
    throughput: float = 0.0
    busy_vcpus: float = 0.0
    """The throughput with one core per vCPU."""
    forced_idle_threads: float = 0.0
    """Threads that idle while a vCPU waits, because it may not run beside their sibling."""
    variants: tuple[float, ...] = (0.0,) * 4
    """The throughput with a lower and a higher gain, each with lower and higher costs."""

    @property
    def low(self) -> float:
        return min(self.throughput, *self.variants)

    @property
    def high(self) -> float:
        return max(self.throughput, *self.variants)

    def __add__(self, other: "ThroughputEstimate") -> "ThroughputEstimate":
        return ThroughputEstimate(
            self.throughput + other.throughput,
            self.busy_vcpus + other.busy_vcpus,
            self.forced_idle_threads + other.forced_idle_threads,
            tuple(a + b for a, b in zip(self.variants, other.variants, strict=True)),
        )

    def compute_ratio_to(self, baseline: "ThroughputEstimate") -> tuple[float, float, float]:
        """Low, expected and high ratios. Each compares equal variants, as the workload is equal."""
        if not baseline.throughput:
            return 1.0, 1.0, 1.0
        expected = self.throughput / baseline.throughput
        shares = [a / b for a, b in zip(self.variants, baseline.variants, strict=True)]
        return min(expected, *shares), expected, max(expected, *shares)


def estimate_fleet_throughput(
    fleet: Fleet,
    workload: Workload = WORKLOADS[DEFAULT_WORKLOAD],
    utilization: float = DEFAULT_UTILIZATION,
) -> dict[str, ThroughputEstimate]:
    """An estimate for every host. A migrating VM runs on its source."""
    residents = defaultdict(list)
    for vm in fleet.vms.values():
        residents[vm.host].append(vm)
    return {
        name: estimate_host_throughput(host, residents[name], workload, utilization)
        for name, host in fleet.hosts.items()
    }


def estimate_host_throughput(
    host: Host,
    vms: Iterable[VM],
    workload: Workload = WORKLOADS[DEFAULT_WORKLOAD],
    utilization: float = DEFAULT_UTILIZATION,
) -> ThroughputEstimate:
    """`utilization` is the default for VMs without one. `vms` need not satisfy the constraints."""
    capacity = get_host_capacity(host)
    by_pool = defaultdict(list)
    for vm in vms:
        if share := utilization if vm.utilization is None else vm.utilization:
            pinned = vm.dedicated and capacity.dedicated.cores > 0
            by_pool[pinned].append((vm, share))
    total = ThroughputEstimate()
    for pinned, running in by_pool.items():
        pool = capacity.dedicated if pinned else capacity.physical
        if host.state == "down" or not pool.cores:
            total += ThroughputEstimate(busy_vcpus=sum(vm.vcpus * share for vm, share in running))
            continue
        demand = _compute_demand(host, pool, running, pinned)
        throughput, forced_idle = _compute_throughput(demand, workload)
        variants = tuple(
            _compute_throughput(demand, variant)[0] for variant in _list_variants(workload)
        )
        total += ThroughputEstimate(throughput, demand.busy, forced_idle, variants)
    return total


@lru_cache(maxsize=16)
def _list_variants(workload: Workload) -> list[Workload]:
    return [
        replace(
            workload,
            smt_gain=max(workload.smt_gain + gain, 0),
            switching=workload.switching * cost,
            host_stall=workload.host_stall * math.sqrt(cost),
        )
        for gain in (-_GAIN_SPREAD, _GAIN_SPREAD)
        for cost in (1 / _COST_SPREAD, _COST_SPREAD)
    ]


@dataclass(frozen=True, slots=True)
class _Demand:
    """Means over time, with each vCPU busy independently of the others."""

    busy: float
    cores: float
    """Cores with at least one thread running."""
    running: float
    """Threads that a perfect scheduler would keep running."""
    runnable: float
    """The same without isolation."""
    vcpus_per_thread: float
    """The vCPUs that are time-sliced on one thread."""
    core_sharing_factor: float
    """The factor by which `vcpus_per_thread` grows because other domains need the whole core."""
    cross_domain: float
    """The probability that a thread's next vCPU is in another trust domain than its sibling."""
    host_contention: float
    """From 0, when the host's threads can find a core that the largest VM is not on, to 1."""


def _compute_demand(
    host: Host, pool: CorePool, vms: Sequence[tuple[VM, float]], pinned: bool
) -> _Demand:
    capacity = get_host_capacity(host)
    width = capacity.width
    isolates = host.boundary == "vm" and width > 1
    total_vcpus = sum(vm.vcpus for vm, _ in vms)
    busy = variance = waking = largest = process_busy = 0.0
    # Virtual cores run as a whole, so they neither spread over idle cores nor look for a sibling.
    whole_cores = whole_busy = 0.0
    domains: dict[object, list[tuple[int, float]]] = defaultdict(list)
    for vm, share in vms:
        vm_busy = vm.vcpus * share
        busy += vm_busy
        variance += vm_busy * (1 - share)
        waking += vm.vcpus * _compute_preemption_probability(share)
        largest = max(largest, vm_busy)
        if not (isolates or pinned):
            continue
        if vm.boundary == "process":
            process_busy += vm_busy
        elif vm.paired or pinned or host.scheduler == "hyperv":
            size = min(width, PAIRED_THREADS) if vm.paired else width
            full, rest = divmod(vm.vcpus, size)
            whole_cores += full * (1 - (1 - share) ** size) + 1 - (1 - share) ** rest
            whole_busy += vm_busy
        else:
            domain = get_shared_domain(vm) if capacity.supports_shared_domains else None
            domains[domain or (vm.name,)].append((vm.vcpus, share))

    max_cores = busy - whole_busy + whole_cores
    min_cores, cross_domain = busy / width, 0.0
    if len(domains) > 1 or process_busy or whole_busy:
        min_cores, cross_domain = process_busy + whole_cores, 1.0
        for members in domains.values():
            cores, running, arriving = _compute_domain_demand(tuple(members), width)
            min_cores += cores
            cross_domain -= running / busy * arriving / (busy + waking)

    def compute_contention(requested: float, available: int) -> tuple[float, float]:
        """The share of `requested` that is met, and the probability of saturation."""
        if total_vcpus <= available:
            return 1.0, 0.0
        met, full = _compute_clipped_normal(
            requested, math.sqrt(variance) * requested / busy, available
        )
        return met / requested, full

    threads_met, threads_full = compute_contention(busy, pool.threads)
    cores_met, cores_full = compute_contention(max_cores, pool.cores)
    runnable, cores_in_use = busy * threads_met, max_cores * cores_met
    # A context switch costs the cache lines that another VM evicted, so each VM counts once.
    per_thread = min(max(busy / pool.threads, 1), len(vms)) + waking / pool.threads * threads_full
    per_core = max(max_cores / pool.cores, 1) + waking / pool.threads * cores_full
    host_contention = 0.0
    if isolates and not pinned and pool.threads > pool.cores:
        on_threads, cores = largest * min(pool.threads / busy, 1), pool.cores + host.reserved_cores
        host_contention = max(on_threads - cores, 0) / (
            pool.threads - pool.cores + host.reserved_cores
        )
    return _Demand(
        busy=busy,
        cores=cores_in_use,
        running=max(
            min(busy * compute_contention(min_cores, pool.cores)[0], runnable), cores_in_use
        ),
        runnable=runnable,
        vcpus_per_thread=per_thread,
        core_sharing_factor=max(per_core / per_thread, 1) ** cross_domain,
        cross_domain=cross_domain * (1 - whole_busy / busy),
        host_contention=host_contention,
    )


def _compute_preemption_probability(share: float) -> float:
    """To preempt, a vCPU must have been asleep and have run less than the running vCPU."""
    return (1 - share) ** 2


@lru_cache(maxsize=4096)
def _compute_domain_demand(
    members: tuple[tuple[int, float], ...], width: int
) -> tuple[float, float, float]:
    """The exact mean of ceil(busy vCPUs / width), the busy vCPUs, and those plus the waking."""
    # The roots of unity extract the remainders from the busy count's generating function.
    roots = [cmath.exp(2j * math.pi * index / width) for index in range(width)]
    values = [math.prod((1 - u + u * root) ** vcpus for vcpus, u in members) for root in roots]
    unfilled = sum(
        empty * sum(value * root**empty for value, root in zip(values, roots, strict=True)).real
        for empty in range(1, width)
    )
    busy = sum(vcpus * u for vcpus, u in members)
    waking = sum(vcpus * _compute_preemption_probability(u) for vcpus, u in members)
    return (busy + unfilled / width) / width, busy, busy + waking


def _compute_clipped_normal(mean: float, deviation: float, limit: float) -> tuple[float, float]:
    """For a normally distributed x, the mean of min(x, limit) and the probability of x > limit."""
    if deviation < 1e-9:
        return min(mean, limit), mean > limit
    z = (mean - limit) / deviation
    density, above = math.exp(-z * z / 2) / math.sqrt(2 * math.pi), math.erfc(-z / math.sqrt(2)) / 2
    return mean - deviation * (density + z * above), above


def _compute_throughput(demand: _Demand, workload: Workload) -> tuple[float, float]:
    """The throughput, and the threads in forced idle."""
    threads, gain = demand.running / demand.cores, workload.smt_gain
    working = math.pow(demand.vcpus_per_thread, -workload.switching)
    core_working = math.pow(demand.core_sharing_factor, -workload.switching)
    # While one thread switches, its sibling has the core. A cross-domain switch stops both.
    independent_speed, synchronized_speed = (
        _compute_core_speed(threads, working, gain),
        working * _compute_core_speed(threads, 1, gain),
    )
    speed = (
        independent_speed + demand.cross_domain * (synchronized_speed - independent_speed)
    ) * core_working
    stopped = (demand.running - demand.cores) * demand.cross_domain * (1 - working * core_working)
    return (
        demand.cores * speed * (1 - workload.host_stall * demand.host_contention),
        max(demand.runnable - demand.running, 0) + stopped,
    )


def _compute_core_speed(threads: float, working: float, gain: float) -> float:
    """For a core whose threads each work for the share `working`. Each doubling adds `gain`."""
    whole_threads, fraction = divmod(threads, 1)
    speed = 0.0
    for count, weight in ((int(whole_threads), 1 - fraction), (int(whole_threads) + 1, fraction)):
        for active_count in range(1, count + 1):
            probability = working**active_count * (1 - working) ** (count - active_count)
            speed += (
                weight
                * math.comb(count, active_count)
                * probability
                * (1 + gain * math.log2(active_count))
            )
    return speed
