"""Repacks one fleet under each isolation mode, and compares the hosts needed and the capacity."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from corepair.placement.capacity import get_host_capacity
from corepair.placement.checker import verify_placements
from corepair.placement.cpu_cost import compute_min_threads
from corepair.placement.errors import InputError
from corepair.placement.model import BOUNDARY_STRENGTH, VM, Fleet, Host
from corepair.placement.throughput import ThroughputEstimate, Workload, estimate_host_throughput
from corepair.solver.analysis.isolation_modes import ISOLATION_MODES, IsolationMode
from corepair.solver.analysis.placement import (
    Repacking,
    admit_until_full,
    estimate_additional_vm_count,
    generate_similar_vms,
    get_host_shape,
    get_in_service_hosts,
    pack_all,
    pack_with_copies,
)
from corepair.solver.equivalence_classes import group_by_key
from corepair.solver.state import ClusterState

_MAX_TRIALS = 4
_MAX_VMS_IN_ALL_TRIALS = 45_000
_MIN_RELATIVE_TRIAL_GAIN = 0.05
_TRIAL_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class IsolationCost:
    hosts_needed: int
    hosts_bound: int
    hosts_to_buy: int
    """The part of `hosts_needed` that exceeds the fleet's hosts of the same shape."""
    vcpus: int
    """The total of the VMs that were placed."""
    vcpus_for_sale: int
    """The vCPUs of this mix of VMs that the fleet's own hosts hold."""
    stranded_threads: int
    unplaced: list[str]
    throughput: ThroughputEstimate
    """The total of the `hosts_needed`."""

    def compute_per_host_ratio(self, baseline: "IsolationCost") -> tuple[float, float, float]:
        """Return the low, expected and high throughput per host, relative to `baseline`."""
        scale = baseline.hosts_needed / max(self.hosts_needed, 1)
        low, expected, high = self.throughput.compute_ratio_to(baseline.throughput)
        return low * scale, expected * scale, high * scale


def compare_isolation_modes(
    fleet: Fleet,
    workload: Workload,
    utilization: float,
    time_limit: float,
    progress: Callable[[str, float], None],
) -> dict[str, IsolationCost]:
    """Return the cost of each mode in `ISOLATION_MODES`.

    A packing for a stricter mode is valid for a weaker one. The modes run from the strictest, and
    each reuses the previous packing if that is better, so search noise cannot invert their order.
    """
    hosts = get_in_service_hosts(fleet.hosts)
    if not fleet.vms or not hosts:
        raise InputError("there is nothing to compare without VMs and a host that is not down")
    results: dict[str, IsolationCost] = {}
    stricter: tuple[Repacking, IsolationCost] | None = None
    modes = sorted(
        ISOLATION_MODES.items(), key=lambda item: -BOUNDARY_STRENGTH[item[1].vm_boundary]
    )
    for key, mode in modes:
        progress(mode.title, len(results) / len(modes))
        converted = replace(
            fleet,
            hosts={name: mode.convert_host(host) for name, host in hosts.items()},
            vms={name: mode.convert_vm(vm) for name, vm in fleet.vms.items()},
        )
        models = list(converted.hosts.values())
        packing = pack_with_copies(converted, models, time_limit / (2 * len(modes)))
        if stricter is not None and _score_packing(stricter[0]) < _score_packing(packing):
            packing = _convert_packing(stricter[0], mode, converted, packing.hosts_bound)
        result = _evaluate_packing(converted, packing, workload, utilization)
        if stricter is not None and stricter[1].unplaced == result.unplaced:
            vcpus_for_sale = max(result.vcpus_for_sale, stricter[1].vcpus_for_sale)
            result = replace(result, vcpus_for_sale=vcpus_for_sale)
        results[key], stricter = result, (packing, result)
    return {key: results[key] for key in ISOLATION_MODES}


def _score_packing(packing: Repacking) -> tuple[int, int]:
    return len(packing.unplaced), packing.hosts_used


def _convert_packing(
    packing: Repacking, mode: IsolationMode, fleet: Fleet, hosts_bound: int
) -> Repacking:
    hosts = {name: mode.convert_host(host) for name, host in packing.hosts.items()}
    stranded = verify_placements(replace(fleet, hosts=hosts), packing.placements).stranded_threads
    return replace(packing, hosts=hosts, hosts_bound=hosts_bound, stranded_threads=stranded)


def _evaluate_packing(
    fleet: Fleet, packing: Repacking, workload: Workload, utilization: float
) -> IsolationCost:
    placed_vms = [fleet.vms[name] for name in packing.placements]
    residents = group_by_key(placed_vms, lambda vm: packing.placements[vm.name])
    estimates = (
        estimate_host_throughput(packing.hosts[host], vms, workload, utilization)
        for host, vms in residents.items()
    )
    used_shapes = Counter(get_host_shape(packing.hosts[name]) for name in residents)
    return IsolationCost(
        hosts_to_buy=(used_shapes - Counter(map(get_host_shape, fleet.hosts.values()))).total(),
        hosts_needed=len(residents),
        hosts_bound=min(packing.hosts_bound, len(residents)),
        vcpus=sum(vm.vcpus for vm in placed_vms),
        vcpus_for_sale=_count_vcpus_for_sale(fleet, packing, residents),
        stranded_threads=packing.stranded_threads,
        unplaced=packing.unplaced,
        throughput=sum(estimates, ThroughputEstimate()),
    )


def _count_vcpus_for_sale(
    fleet: Fleet, packing: Repacking, residents: Mapping[str, list[VM]]
) -> int:
    """Fill the fleet's own hosts from `packing`, and then with more VMs of the same mix."""
    vcpus = Counter({host: sum(vm.vcpus for vm in vms) for host, vms in residents.items()})
    hosts = _select_owned_hosts(fleet, packing, vcpus)
    placed_vms = [fleet.vms[name] for name in packing.placements]
    min_memory_mb = min((vm.memory_mb for vm in placed_vms), default=0)
    # Most hosts are full, and the time of each admission is linear in the number of hosts.
    open_hosts = {
        name: host
        for name, host in hosts.items()
        if _may_have_capacity(host, residents.get(name, ()), min_memory_mb)
    }
    state = ClusterState(Fleet(hosts=open_hosts, groups=fleet.groups))
    for name in open_hosts:
        for vm in residents.get(name, ()):
            state.assign_vm(vm, name)
    admission = admit_until_full(state, placed_vms)
    if not residents.keys() <= hosts.keys():
        return sum(vcpus[name] for name in hosts) + admission.vcpus
    added_count = _bisect_added_vm_count(
        replace(fleet, hosts=hosts), placed_vms, len(admission.added)
    )
    added_vms = islice(generate_similar_vms(placed_vms), added_count)
    return vcpus.total() + sum(vm.vcpus for vm in added_vms)


def _select_owned_hosts(
    fleet: Fleet, packing: Repacking, vcpus_by_host: Counter[str]
) -> dict[str, Host]:
    """Select as many hosts of each shape from `packing` as `fleet` has, preferring used ones."""
    owned_by_shape = group_by_key(fleet.hosts, lambda name: get_host_shape(fleet.hosts[name]))
    used_hosts = (name for name, _ in vcpus_by_host.most_common())
    used_by_shape = group_by_key(used_hosts, lambda name: get_host_shape(packing.hosts[name]))
    selected: list[str] = []
    for shape, owned in owned_by_shape.items():
        used, count = used_by_shape[shape], len(owned)
        if len(used) > count:
            # Hosts of one shape are interchangeable. An evenly spaced sample preserves the mix.
            selected += (used[(2 * index + 1) * len(used) // (2 * count)] for index in range(count))
        else:
            selected += [*used, *(name for name in owned if name not in vcpus_by_host)][:count]
    return {name: packing.hosts[name] for name in selected}


def _may_have_capacity(host: Host, vms: Sequence[VM], min_memory_mb: int) -> bool:
    """A pre-filter: False only if `host` cannot accept any further VM."""
    capacity = get_host_capacity(host)
    threads = (capacity.shared.cores + capacity.dedicated.cores) * capacity.width
    return (
        sum(compute_min_threads(vm, (capacity.width,)) for vm in vms) < threads
        and sum(vm.memory_mb for vm in vms) + min_memory_mb <= capacity.memory_mb
    )


def _bisect_added_vm_count(fleet: Fleet, vms: list[VM], low: int) -> int:
    """Raise `low`, the number of VMs known to fit in addition to `vms`, by repacking.

    On heterogeneous hosts, admission rejects a large VM early if small ones occupy the large hosts.
    The trials are limited by count and not by time, so that every mode gets the same number.
    """
    if len(set(map(get_host_shape, fleet.hosts.values()))) == 1:
        return low
    high = estimate_additional_vm_count(ClusterState(replace(fleet, vms={})), vms) - len(vms)
    for _ in range(min(_MAX_TRIALS, _MAX_VMS_IN_ALL_TRIALS // max(len(vms) + high, 1))):
        if high - low <= _MIN_RELATIVE_TRIAL_GAIN * (len(vms) + low) or high - low < 2:
            break
        middle = (low + high) // 2
        trial_vms = {vm.name: vm for vm in (*vms, *islice(generate_similar_vms(vms), middle))}
        fits = not pack_all(replace(fleet, vms=trial_vms), "pack", _TRIAL_SECONDS).unplaced
        low, high = (middle, high) if fits else (low, middle)
    return low
