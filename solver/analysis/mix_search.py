"""Searches for the most sets of a mix of VMs that fit: greedy admission, then bisection."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

from corepair.placement.checker import verify_placements
from corepair.placement.model import VM, Fleet, replace_vm
from corepair.solver.analysis.fit import FitResult, VMMix
from corepair.solver.analysis.host_fit import build_host_fit, compute_host_fits, copy_host_loads
from corepair.solver.analysis.placement import MAX_ADDED_VMS, admit_vms, make_synthetic_name
from corepair.solver.analysis.restrictions import HostRestrictions
from corepair.solver.bounds.free_capacity import exceeds_free_capacity
from corepair.solver.budget import TimeBudget
from corepair.solver.planners.pack.planner import pack_fleet
from corepair.solver.state import ClusterState

_RELATIVE_TOLERANCE = 0.005


def search_mix_fit(
    fleet: Fleet, mix: VMMix, restrictions: HostRestrictions, time_limit: float
) -> FitResult:
    placed_vms = {name: vm for name, vm in fleet.vms.items() if vm.host is not None}
    fleet = restrictions.apply_to_fleet(replace(fleet, vms=placed_vms))
    state = ClusterState(fleet)
    upper_bound = _compute_upper_bound(state, mix, restrictions)
    budget = TimeBudget(time_limit)
    largest_first = sorted(mix, key=lambda item: (-item[0].vcpus, -item[0].memory_mb))
    vm_set = [vm for vm, count in largest_first for _ in range(count)]

    def generate_sets(set_count: int) -> Iterator[VM]:
        vms = islice(cycle(vm_set), set_count * len(vm_set))
        return (replace_vm(vm, name=make_synthetic_name(index)) for index, vm in enumerate(vms))

    def add_sets(set_count: int) -> Fleet:
        return replace(fleet, vms={**fleet.vms, **{vm.name: vm for vm in generate_sets(set_count)}})

    admitted = admit_vms(state, generate_sets(upper_bound)).added
    set_count = len(admitted) // len(vm_set)
    placements = {vm.name: host for vm, host in admitted[: set_count * len(vm_set)]}
    high = min(upper_bound, MAX_ADDED_VMS // len(vm_set))
    while high - set_count > _RELATIVE_TOLERANCE * set_count and not budget.is_exhausted():
        middle = (set_count + high + 1) // 2
        packing = pack_fleet(add_sets(middle), "pack", max(budget.remaining_seconds / 3, 0.05))
        if packing.unplaced:
            high = middle - 1
            upper_bound = high if packing.status == "optimal" else upper_bound
        else:
            set_count, placements = middle, dict(packing.placements)

    occupancy = verify_placements(add_sets(set_count), placements)
    vm_counts, availability = Counter(placements.values()), restrictions.availability
    host_fits = {}
    for name, load in occupancy.loads.items():
        rejections = (
            availability.get_rejection(vm, name) or occupancy.get_rejection(vm, name)
            for vm, _ in largest_first
        )
        host_fits[name] = build_host_fit(
            load, vm_counts[name], next(filter(None, rejections), None)
        )
    return FitResult(set_count, None if len(admitted) == MAX_ADDED_VMS else upper_bound, host_fits)


def _compute_upper_bound(state: ClusterState, mix: VMMix, restrictions: HostRestrictions) -> int:
    """Each VM of `mix` must fit on its own, and all together in the total free capacity."""
    bounds, usable_hosts = [], state.build_mask(())
    for vm, count in mix:
        host_fits = compute_host_fits(copy_host_loads(state.occupancy), vm, restrictions)
        bounds.append(sum(host_fit.vm_count for host_fit in host_fits.values()) // count)
        usable_hosts |= state.build_mask(name for name, fit in host_fits.items() if fit.vm_count)

    def is_infeasible(set_count: int) -> bool:
        vm_counts = [(vm, count * set_count) for vm, count in mix]
        return exceeds_free_capacity(state, vm_counts, usable_hosts)

    return bisect_left(range(1, min(bounds) + 1), True, key=is_infeasible)
