import random
import runpy
from dataclasses import replace
from statistics import mean
from types import SimpleNamespace

import pytest

from corepair.placement.throughput import (
    WORKLOADS,
    estimate_fleet_throughput,
    estimate_host_throughput,
)
from support.fleets import generate_random_fleet, make_host, make_vm
from support.prerequisites import REPOSITORY

published = SimpleNamespace(**runpy.run_path(REPOSITORY / "benchmarks/published_throughput.py"))


def get_throughput(host, *vms, **options):
    return estimate_host_throughput(host, vms, **options).throughput


def make_vms(count, **overrides):
    return [make_vm(f"v{n}", **overrides) for n in range(count)]


def test_error_on_published_measurements_is_within_targets():
    assert published.compute_hyper_v_error() <= 0.04
    assert mean(published.compute_errors(published.ROWS)) <= 0.06


def test_throughput_unit_is_one_core_running_one_thread():
    for boundary in ("host", "vm", "process"):
        assert get_throughput(make_host(boundary=boundary), make_vm(vcpus=3)) == pytest.approx(3)
    assert get_throughput(make_host(boundary="host"), make_vm(vcpus=8)) == pytest.approx(4 * 1.3)


@pytest.mark.parametrize("cores", [4, 32, 96])
@pytest.mark.parametrize("workload", WORKLOADS.values())
def test_smt_off_is_faster_for_host_sized_vm(cores, workload):
    scheduled = get_throughput(make_host(cores=cores), make_vm(vcpus=2 * cores), workload=workload)
    off = get_throughput(
        make_host(cores=cores, boundary="process"), make_vm(vcpus=cores), workload=workload
    )
    assert off > scheduled


def test_single_vcpus_gain_from_smt_only_within_one_domain():
    off = get_throughput(make_host(boundary="process"), *make_vms(8))
    assert get_throughput(make_host(), *make_vms(8)) == pytest.approx(off, rel=0.02)
    assert estimate_host_throughput(make_host(), make_vms(8)).forced_idle_threads == pytest.approx(
        4
    )
    assert get_throughput(make_host(), *make_vms(8, boundary="tenant")) == pytest.approx(4 * 1.3)
    assert get_throughput(make_host(scheduler="esxi"), *make_vms(8, boundary="tenant")) < 4


def test_vm_utilization_overrides_default():
    vms = [make_vm("a", 2, utilization=0.5), make_vm("b", 2)]
    assert get_throughput(make_host(cores=64), *vms, utilization=0.25) == pytest.approx(1.5)


def test_estimate_matches_simulation_of_independent_vcpus():
    rng, workload = random.Random(0), replace(WORKLOADS["compute"], switching=0)
    sizes = [1, 1, 1, 1, 2, 2, 3, 3, 4, 5]

    def sample_throughput():
        busy = [sum(rng.random() < 0.6 for _ in range(size)) for size in sizes]
        needed = sum((count + 1) // 2 for count in busy)
        running, cores = sum(busy) * min(8 / max(needed, 1), 1), min(sum(busy), 8)
        return cores + 0.3 * (running - cores)

    vms = [make_vm(f"v{n}", size, utilization=0.6) for n, size in enumerate(sizes)]
    simulated = mean(sample_throughput() for _ in range(3000))
    assert get_throughput(make_host(cores=8), *vms, workload=workload) == pytest.approx(
        simulated, rel=0.02
    )


@pytest.mark.parametrize("utilization", [1e-12, 0.001, 0.3, 1])
def test_estimate_is_bounded_by_demand_and_cores(utilization):
    for seed in range(60):
        fleet = generate_random_fleet(seed, vms=25, placed=1, legal=seed % 2)
        for name, estimate in estimate_fleet_throughput(fleet, utilization=utilization).items():
            assert (
                0
                <= estimate.low
                <= estimate.throughput
                <= estimate.high
                <= estimate.busy_vcpus * (1 + 1e-6)
            )
            assert estimate.throughput <= fleet.hosts[name].cores * 1.9 + 1e-9
            assert estimate.forced_idle_threads >= 0


@pytest.mark.parametrize("boundary", ["host", "vm", "process"])
def test_vcpus_with_own_cores_get_full_demand(boundary):
    host = make_host(cores=2, boundary=boundary)
    assert get_throughput(host, *make_vms(2), utilization=0.5) == pytest.approx(1)


@pytest.mark.parametrize("scheduler", ["linux", "esxi", "hyperv", "xen"])
def test_throughput_falls_with_isolation_and_rises_with_cores(scheduler):
    rng = random.Random(0)
    for _ in range(150):
        host = make_host(
            cores=rng.choice([1, 2, 8, 32]),
            threads_per_core=rng.choice([2, 4]),
            scheduler=scheduler,
        )
        vms = [
            make_vm(f"v{n}", rng.choice([1, 2, 3, 8]), utilization=rng.choice([0, 0.02, 0.5, 1]))
            for n in range(rng.choice([1, 2, 5, 40]))
        ]
        unprotected = get_throughput(replace(host, boundary="host"), *vms)
        for boundary in ("vm", "process"):
            isolated = replace(host, boundary=boundary)
            throughput = get_throughput(isolated, *vms)
            assert throughput <= unprotected * 1.001
            assert (
                throughput <= get_throughput(replace(isolated, cores=host.cores + 1), *vms) * 1.001
            )


def test_single_vm_has_no_switching_cost():
    assert get_throughput(make_host(boundary="process"), make_vm(vcpus=8)) == pytest.approx(4)


@pytest.mark.parametrize("boundary", ["host", "vm", "process"])
def test_mostly_idle_vms_reduce_throughput_only_without_free_core(boundary):
    idle_vms = make_vms(96, utilization=0.02)
    host = make_host(cores=32, boundary=boundary)
    assert get_throughput(host, make_vm("busy", 8), *idle_vms) == pytest.approx(8 + 1.92, rel=0.01)
    saturated = get_throughput(host, make_vm("busy", 32), *idle_vms)
    assert saturated > 32 if boundary == "host" else saturated < 30
