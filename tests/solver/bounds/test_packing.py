import pytest

from corepair.formats.fleet_file import read_fleet
from corepair.placement.model import Group
from corepair.solver.bounds.packing import PackingBounds
from corepair.solver.budget import TimeBudget
from corepair.solver.construction.context import PackingContext
from corepair.solver.planners.pack.objective import FULL_LOAD, PackingObjective
from support.brute_force import (
    count_soft_group_misses,
    count_vcpus,
    enumerate_legal_packings,
    generate_small_fleet,
)
from support.counted_resources import add_random_resources
from support.fleets import make_fleet, make_host, make_vm
from support.prerequisites import get_shared_path


@pytest.mark.parametrize("seed", range(120))
def test_bounds_hold_for_every_legal_packing(seed):
    fleet = generate_small_fleet(seed)
    if seed >= 90:
        fleet = add_random_resources(fleet, seed)
    context = PackingContext(fleet)
    bounds, objective = PackingBounds(context), PackingObjective(context, "spread")
    bounds.tighten_with_lp(TimeBudget())
    initial_misses, peaks = count_soft_group_misses(context.state.occupancy), {}
    for placements, occupancy in enumerate_legal_packings(fleet):
        vcpus = count_vcpus(fleet, placements)
        assert vcpus <= bounds.max_vcpus
        assert occupancy.hosts_used >= bounds.compute_min_hosts(vcpus)
        if vcpus == bounds.placeable_vcpus:
            assert occupancy.stranded_threads >= bounds.min_stranded_threads
            assert (
                count_soft_group_misses(occupancy) >= initial_misses + bounds.min_soft_group_misses
            )
        if vcpus not in peaks or len(placements) == len(context.state.vms):
            peaks[vcpus] = peaks.get(vcpus) or bounds.compute_min_peak_load(
                objective.reference_capacity, FULL_LOAD, vcpus
            )
            loads = objective.compute_loads(PackingContext(fleet.with_placements(placements)))
            assert loads.max(initial=0) >= peaks[vcpus]


def make_hosts(count, **options):
    return [make_host(f"h{n}", **options) for n in range(count)]


def compute_hosts_bound(fleet, budget=None):
    bounds = PackingBounds(PackingContext(fleet))
    if budget:
        bounds.tighten_with_lp(budget)
    return bounds.compute_min_hosts(bounds.placeable_vcpus)


def test_each_odd_tenant_adds_one_stranded_thread_to_the_bound():
    vms = [make_vm(f"{tenant}{n}", 1, "tenant", tenant) for tenant in "abcd" for n in range(3)]
    fleet = make_fleet(*make_hosts(9, cores=2), *vms)
    assert (
        compute_hosts_bound(fleet),
        PackingBounds(PackingContext(fleet)).min_stranded_threads,
    ) == (4, 4)


def test_anti_affinity_needs_one_host_per_member():
    vms = [make_vm(f"v{n}", groups=["db"]) for n in range(3)]
    assert compute_hosts_bound(make_fleet(*make_hosts(5), Group("db", "anti-affinity"), *vms)) == 3


def test_unplaceable_vm_does_not_raise_the_bound():
    assert (
        compute_hosts_bound(make_fleet(*make_hosts(5), make_vm("small"), make_vm("huge", 64))) == 1
    )


def test_lp_reaches_the_published_bound_for_heterogeneous_hosts():
    fleet = read_fleet(get_shared_path("data/fleets/huawei-groups.json"))
    assert compute_hosts_bound(fleet) < compute_hosts_bound(fleet, TimeBudget()) == 697
