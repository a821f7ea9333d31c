import random
from decimal import Decimal
from functools import cache
from math import ceil

import pytest

from corepair.placement.capacity import HostLoad, get_host_capacity
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.rejections import InsufficientResource
from corepair.placement.resources import Inventory
from support.counted_resources import with_random_resources
from support.fleets import generate_host, generate_vm, make_host, make_vm


def build_load(host, *vms):
    load = HostLoad(get_host_capacity(host))
    for vm in vms:
        load.add_vm(vm)
    return load


@pytest.mark.parametrize(
    ("threads", "cores", "stranded"), [(1, 5, 0), (2, 3, 1), (4, 2, 3), (8, 1, 3)]
)
def test_core_cost_rounds_up_to_whole_cores(threads, cores, stranded):
    load = build_load(make_host(cores=8, threads_per_core=threads), make_vm(vcpus=5))
    assert (load.shared.cores, load.stranded_threads) == (cores, stranded)


@pytest.mark.parametrize(
    ("boundary", "tenants", "cores", "stranded"),
    [
        ("host", "ab", 1, 0),
        ("tenant", "aa", 1, 0),
        ("tenant", "ab", 2, 2),
        ("vm", "aa", 2, 2),
        ("process", "aa", 2, 0),
    ],
)
def test_single_vcpus_share_core_only_within_trust_domain(boundary, tenants, cores, stranded):
    load = build_load(
        make_host(), *(make_vm(f"v{n}", 1, boundary, t) for n, t in enumerate(tenants))
    )
    assert (load.shared.cores, load.stranded_threads) == (cores, stranded)


def test_tenant_named_host_does_not_join_host_domain():
    assert (
        build_load(
            make_host(), make_vm("a", 1, "host"), make_vm("b", 1, "tenant", "host")
        ).shared.cores
        == 2
    )


@pytest.mark.parametrize("scheduler", ["esxi", "hyperv", "xen"])
def test_other_hypervisors_isolate_every_vm_and_reject_process_boundary(scheduler):
    other = make_host(scheduler=scheduler, smt_leaks=False)
    assert build_load(other, make_vm("a", 1, "host"), make_vm("b", 1, "host")).shared.cores == 2
    assert get_ineligibility_cause(other, make_vm(boundary="process")) == "isolation"


@pytest.mark.parametrize(("threads", "cores"), [(1, 4), (2, 3), (4, 3)])
def test_paired_vm_uses_one_core_per_virtual_core(threads, cores):
    vms = make_vm("a", 3, "tenant", paired=True), make_vm("b", 1, "tenant")
    assert build_load(make_host(threads_per_core=threads), *vms).shared.cores == cores


def test_emulator_thread_uses_dedicated_core():
    pinned = make_vm(vcpus=8, dedicated=True, emulator_thread=True)
    load = build_load(make_host(cores=8, dedicated_cores=5), pinned)
    assert (load.dedicated.cores, load.shared.cores, load.list_exceeded_limits()) == (5, 0, [])
    small = make_host(cores=8, dedicated_cores=4, cpu_ratio=4)
    assert get_ineligibility_cause(small, pinned) == "too_few_dedicated_cores"


def test_overcommit_does_not_admit_vm_larger_than_host():
    overcommitted = make_host(cores=4, memory_mb=4096, cpu_ratio=4, memory_ratio=2)
    assert get_ineligibility_cause(overcommitted, make_vm(vcpus=16)) == "too_few_cores"
    assert get_ineligibility_cause(overcommitted, make_vm(memory_mb=4097)) == "too_little_memory"
    assert get_ineligibility_cause(overcommitted, make_vm(vcpus=8, memory_mb=4096)) is None


def test_host_without_cores_is_ineligible():
    assert get_ineligibility_cause(make_host(cores=0), make_vm()) == "too_few_cores"


def test_ratios_apply_without_rounding_error():
    capacity = get_host_capacity(
        make_host(cores=100, memory_mb=100, cpu_ratio="1.15", memory_ratio="0.29")
    )
    assert (capacity.shared.cores, capacity.memory_mb) == (115, 29)


def test_reserved_and_dedicated_cores_are_taken_widest_first():
    capacity = get_host_capacity(
        make_host(cores=14, single_cores=8, reserved_cores=2, dedicated_cores=5)
    )
    assert (capacity.dedicated.cores, capacity.dedicated.threads) == (5, 9)
    assert (capacity.shared.cores, capacity.shared.threads) == (7, 7)


def test_unsupported_mix_of_widths_counts_as_width_one():
    assert (
        get_host_capacity(make_host(cores=4, threads_per_core=4, single_cores=1)).shared.threads
        == 4
    )


@pytest.mark.parametrize(
    ("host_fields", "expected"),
    [
        ({"boundary": "host"}, "host"),
        ({"boundary": "host", "threads_per_core": 1}, "host tenant vm process"),
        ({"boundary": "host", "single_cores": 4}, "host tenant vm process"),
        ({"boundary": "vm"}, "host tenant vm"),
        ({"boundary": "vm", "smt_leaks": False}, "host tenant vm process"),
        ({"boundary": "process"}, "host tenant vm process"),
        ({"boundary": "process", "mitigated": False}, "host"),
        ({"boundary": "vm", "threads_per_core": 1, "mitigated": False}, "host"),
    ],
)
def test_host_capacity_lists_enforceable_boundaries(host_fields, expected):
    assert get_host_capacity(make_host(**host_fields)).boundaries == set(expected.split())


def compute_domain_sizes(vms):
    """The vCPUs of vm trust domain, computed independently of the code under test."""
    sizes = {}
    for vm in vms:
        for vcpu in range(vm.vcpus):
            if vm.boundary == "process":
                key = vm.name, vcpu
            elif vm.paired:
                key = vm.name, vcpu // 2
            else:
                key = {"host": (), "tenant": (vm.tenant,), "vm": (vm.name, -1)}[vm.boundary]
            sizes[key] = sizes.get(key, 0) + 1
    return tuple(sorted(sizes.values()))


@cache
def can_assign_cores(sizes, widths):
    """Whether some assignment of vm core to one trust domain covers every vCPU."""
    if not sizes or not widths:
        return not sizes
    remainders = ((*sizes[:n], size - widths[0], *sizes[n + 1 :]) for n, size in enumerate(sizes))
    return any(
        can_assign_cores(tuple(sorted(n for n in remainder if n > 0)), widths[1:])
        for remainder in remainders
    )


@pytest.mark.parametrize("seed", range(10))
def test_hybrid_host_fit_matches_brute_force_core_assignment(seed):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(60):
        wide, single = rng.randint(1, 4), rng.randint(0, 4)
        vms = [generate_vm(rng, f"v{n}") for n in range(rng.randint(1, 4))]
        vms = [vm for vm in vms if not vm.dedicated]
        load = build_load(make_host(cores=wide + single, single_cores=single), *vms)
        fits = can_assign_cores(compute_domain_sizes(vms), (2,) * wide + (1,) * single)
        assert (not load.list_exceeded_limits()) == fits
        outcomes.add(fits)
    assert outcomes == {True, False}


@pytest.mark.parametrize("seed", range(20))
def test_load_is_independent_of_add_and_remove_order(seed):
    rng = random.Random(seed)
    host = make_host(cores=8, threads_per_core=rng.randint(1, 8))
    vms = [generate_vm(rng, f"v{n}") for n in range(16)]
    load = build_load(host, *vms)
    rng.shuffle(vms)
    for vm in vms[8:]:
        load.remove_vm(vm)
    sizes = compute_domain_sizes(vm for vm in vms[:8] if not vm.dedicated)
    assert load.shared.cores == sum(ceil(size / host.threads_per_core) for size in sizes)
    expected = build_load(host, *vms[:8])
    assert (load.shared, load.dedicated, load.domains) == (
        expected.shared,
        expected.dedicated,
        expected.domains,
    )


@pytest.mark.parametrize("seed", range(20))
def test_find_shortage_matches_exceeded_limits_after_add(seed):
    rng = random.Random(seed)
    load = build_load(with_random_resources(rng, generate_host(rng, "h")))
    for index in range(12):
        vm = with_random_resources(rng, generate_vm(rng, f"v{index}"))
        cause = load.get_fit_failure_cause(vm)
        load.add_vm(vm)
        assert cause == next((limit.cause for limit in load.list_exceeded_limits()), None)
        if cause and rng.random() < 0.8:
            load.remove_vm(vm)


@pytest.mark.parametrize("seed", range(40))
def test_bulk_copies_match_adding_one_copy_at_a_time(seed):
    rng = random.Random(seed)
    host = with_random_resources(rng, generate_host(rng, "h"))
    vm = with_random_resources(rng, generate_vm(rng, "v"))
    load = build_load(host, generate_vm(rng, "resident"))
    expected, count = load.copy(), 0
    while expected.find_shortage(vm) is None:
        expected.add_vm(vm)
        count += 1
    assert load.count_fitting_copies(vm) == count
    load.add_copies(vm, count)
    for name in HostLoad.__slots__:
        assert getattr(load, name) == getattr(expected, name)


def test_inventory_applies_reserved_ratio_and_max_unit():
    inventory = Inventory(total=10, reserved=2, allocation_ratio=Decimal("1.5"), max_unit=7)
    host = make_host(resources=(("DISK_GB", inventory),))
    small, large = (make_vm(resources=(("DISK_GB", amount),)) for amount in (7, 8))
    assert get_ineligibility_cause(host, small) is None
    assert get_ineligibility_cause(host, large) == "DISK_GB"
    assert get_ineligibility_cause(make_host(), small) == "DISK_GB"
    assert build_load(host, small).find_shortage(small) == InsufficientResource("DISK_GB", 7, 7, 12)
