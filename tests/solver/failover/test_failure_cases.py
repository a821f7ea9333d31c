from dataclasses import replace
from itertools import combinations

import pytest

from corepair.placement.errors import InputError
from corepair.placement.model import Group
from corepair.placement.resources import Inventory
from corepair.solver.failover import failure_cases
from corepair.solver.failover.failure_case_pruning import generate_unproven_cases
from corepair.solver.failover.failure_cases import analyze_failures
from corepair.solver.failover.simulator import FailoverSimulator
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm


def make_partly_full_fleet(host_count, full_host_count):
    hosts_in_racks = [make_host(f"h{index}", rack=f"r{index // 2}") for index in range(host_count)]
    return make_fleet(
        *hosts_in_racks,
        *(make_vm(f"v{index}", 8, host=f"h{index}") for index in range(full_host_count)),
    )


def test_two_spare_hosts_cover_two_failures_but_not_three():
    fleet = make_partly_full_fleet(6, 4)
    assert [analyze_failures(fleet, k, "host", 60).survives for k in (1, 2, 3)] == [
        True,
        True,
        False,
    ]


def test_rack_failure_lists_unplaced_vms():
    analysis = analyze_failures(make_partly_full_fleet(4, 3), 1, "rack", 60)
    assert [(case, len(outage.unplaced)) for case, outage in analysis.failed_cases] == [
        (("r0",), 1),
        (("r1",), 1),
    ]


def test_rack_scope_requires_rack_on_every_host():
    with pytest.raises(InputError, match='"b" names no rack'):
        analyze_failures(make_fleet(make_host("a", rack="r"), make_host("b")), 1, "rack", 60)


@pytest.mark.parametrize(("full_host_count", "survives"), [(100, True), (196, True), (197, False)])
def test_pruning_decides_large_case_counts_exactly(full_host_count, survives):
    assert (
        analyze_failures(make_partly_full_fleet(200, full_host_count), 4, "host", 60).survives
        is survives
    )


def make_affinity_fleet(host_count, full_host_count):
    fleet = make_partly_full_fleet(host_count, full_host_count)
    vms = (
        replace(entry, groups=("g",)) if entry.name == "v0" else entry
        for entry in fleet.vms.values()
    )
    return make_fleet(*fleet.hosts.values(), Group("g", "affinity"), *vms)


def test_unpruned_cases_are_proven_by_reserves_or_unknown():
    underloaded = analyze_failures(make_affinity_fleet(200, 100), 4, "host", 60)
    assert (underloaded.survives, underloaded.method) == (True, "reserves")
    tight = analyze_failures(make_affinity_fleet(200, 195), 4, "host", 0.1)
    assert (tight.survives, tight.method) == (None, "sample")


@pytest.mark.parametrize(("k", "scope"), [(2, "host"), (3, "host"), (2, "rack")])
def test_pruning_agrees_with_exhaustive_simulation(monkeypatch, k, scope):
    monkeypatch.setattr(failure_cases, "_MAX_EXHAUSTIVE_RESTARTS", 0)
    proven_count = 0
    for seed in range(30):
        fleet = generate_random_fleet(seed, hosts=9, vms=3 + seed % 12, placed=1, legal=seed % 3)
        racked_hosts = (
            replace(host, rack=f"r{index % 5}") for index, host in enumerate(fleet.hosts.values())
        )
        fleet = replace(fleet, hosts={entry.name: entry for entry in racked_hosts})
        unobserved = list(fleet.hosts)[: seed % 2]
        units, simulator = (
            failure_cases.group_hosts_by_unit(fleet, scope),
            FailoverSimulator(fleet, unobserved=unobserved),
        )
        unproven_cases, expected = (
            set(generate_unproven_cases(fleet, simulator.state, units, k)),
            True,
        )
        for case in combinations(units, k):
            outage = simulator.simulate_failure(host for unit in case for host in units[unit])
            expected &= outage.survives
            assert outage.survives or case in unproven_cases
            proven_count += bool(outage.restarts) and case not in unproven_cases
        assert analyze_failures(fleet, k, scope, 60, unobserved).survives == expected
    assert proven_count >= 10


@pytest.mark.parametrize(("spare_count", "survives"), [(4, True), (3, False)])
def test_pruning_counts_slots_of_counted_class(spare_count, survives):
    # Every host has cores and memory to spare, but only the empty ones have a free VGPU.
    gpus = (("VGPU", Inventory(3)),)
    hosts = [make_host(f"h{index}", 64, resources=gpus) for index in range(60 + spare_count)]
    vms = [make_vm(f"v{index}", host=f"h{index}", resources=(("VGPU", 3),)) for index in range(60)]
    analysis = analyze_failures(make_fleet(*hosts, *vms), 4, "host", 60)
    assert analysis.survives is survives
    assert analysis.tested_count < analysis.case_count
