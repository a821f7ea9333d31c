import random
from dataclasses import replace

import pytest

from corepair.placement.model import Group
from corepair.placement.occupancy import Occupancy
from corepair.placement.resources import Inventory
from corepair.solver.analysis.fit import compute_fit, compute_fit_after_rebalancing
from corepair.solver.analysis.restrictions import HostRestrictions
from corepair.solver.filters import summarize_rejections
from corepair.solver.host_selector import select_host
from corepair.solver.state import ClusterState
from support.fleets import generate_random_fleet, generate_vm, make_fleet, make_host, make_vm


def fit_mix(fleet, *mix, restrictions=None):
    return compute_fit(fleet, mix, restrictions or HostRestrictions(), time_limit=60)


def admit_copies(fleet, template):
    state, counts = ClusterState(fleet), dict.fromkeys(fleet.hosts, 0)
    while host := select_host(state, vm := replace(template, name=f"new{sum(counts.values())}")):
        state.assign_vm(vm, host)
        counts[host] += 1
    return counts, summarize_rejections(state, vm).causes


@pytest.mark.parametrize("seed", range(25))
def test_fit_equals_sequential_admission(seed):
    fleet = generate_random_fleet(seed, hosts=6, vms=14, placed=0.8, legal=seed % 4 > 0)
    rng = random.Random(seed)
    for _ in range(12):
        vm = generate_vm(rng, "new")
        counts, causes = admit_copies(fleet, vm)
        result = fit_mix(fleet, (vm, 1))
        assert {name: fit.vm_count for name, fit in result.host_fits.items()} == counts
        assert dict(result.limit_counts) == causes
        assert result.set_count == result.upper_bound == sum(counts.values())


def test_fit_does_not_subtract_overfull_host_from_other_hosts():
    vms = [make_vm(f"v{index}", 4, host="full") for index in range(5)]
    fleet = make_fleet(make_host("full"), make_host("empty"), *vms)
    result = fit_mix(fleet, (make_vm(vcpus=2), 1))
    assert result.set_count == 4
    assert [name for name, fit in result.host_fits.items() if fit.overfull] == ["full"]


def test_fit_uses_stranded_thread_of_same_tenant():
    fleet = make_fleet(make_host(cores=2), make_vm(boundary="tenant", host="h"))
    vms = [make_vm("new", 1, "tenant", tenant) for tenant in ("acme", "other")]
    assert [fit_mix(fleet, (vm, 1)).set_count for vm in vms] == [3, 2]


def test_fit_respects_anti_affinity_group():
    hosts = [make_host(f"h{index}", rack=f"r{index % 2}") for index in range(5)]
    fleet = make_fleet(*hosts, Group("g", "anti-affinity", "rack"))
    result = fit_mix(fleet, (make_vm(groups=["g"]), 1))
    assert (result.set_count, result.limit_counts) == (2, [("anti_affinity", 5)])


def test_mix_search_beats_sequential_admission():
    # Small VMs, admitted in order, would fragment the only hosts that can hold the large ones.
    fleet = make_fleet(make_host("a", 4), make_host("b", 4), make_host("c", 5, memory_mb=2048))
    result = fit_mix(fleet, (make_vm("large", 8, memory_mb=4096), 1), (make_vm("small", 4), 1))
    assert (result.set_count, result.upper_bound) == (2, 2)


@pytest.mark.parametrize("seed", range(12))
def test_mix_of_one_flavor_matches_exact_count(seed):
    fleet = generate_random_fleet(seed, hosts=5, vms=8, placed=1)
    vm = generate_vm(random.Random(seed), "new")
    result = fit_mix(fleet, (vm, 2), (vm, 1))
    assert result.set_count == fit_mix(fleet, (vm, 1)).set_count // 3 <= result.upper_bound


@pytest.mark.parametrize("count", [1, 2])
def test_fit_applies_host_restrictions(count):
    fleet = make_fleet(make_host("a"), make_host("silent"), make_host("foreign"))
    restrictions = HostRestrictions(frozenset({"foreign"}), unobserved=frozenset({"silent"}))
    isolated = fit_mix(fleet, (make_vm(vcpus=2), count), restrictions=restrictions)
    assert dict(isolated.limit_counts) == {"cores": 1, "unobserved": 1, "not_adopted": 1}
    assert isolated.set_count * count == 4
    shared = fit_mix(fleet, (make_vm(vcpus=2, boundary="host"), count), restrictions=restrictions)
    assert shared.set_count * count == 8


def test_fit_is_limited_by_counted_resource_class():
    gpu_host = make_host("gpu", 32, resources=(("VGPU", Inventory(7)),))
    fleet = make_fleet(gpu_host, *(make_host(name, 32, state="maintenance") for name in "ab"))
    small, large = (make_vm(resources=(("VGPU", amount),)) for amount in (1, 2))
    single = fit_mix(fleet, (large, 1))
    assert (single.set_count, single.bottleneck) == (3, "VGPU")
    mixed = fit_mix(fleet, (small, 1), (large, 1))
    assert (mixed.set_count, mixed.upper_bound) == (2, 2)


def test_fit_after_rebalancing_defragments_without_modifying_fleet():
    hosts = [make_host(f"h{index}") for index in range(4)]
    vms = [make_vm(f"v{index}", 2, host=f"h{index}") for index in range(4)]
    fleet, mix = make_fleet(*hosts, *vms), [(make_vm("new", 8), 1)]
    current = fit_mix(fleet, *mix)
    result = compute_fit_after_rebalancing(fleet, mix, HostRestrictions(), current, 60)
    assert (current.set_count, result.fit.set_count) == (0, 3)
    assert (result.goal, result.move_count) == ("consolidate", 3)
    assert Occupancy(fleet).hosts_used == 4
