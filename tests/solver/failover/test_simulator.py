from dataclasses import replace
from itertools import product

import pytest

from corepair.placement.checker import verify_placements
from corepair.placement.model import Group
from corepair.placement.occupancy import Occupancy
from corepair.placement.resources import Inventory
from corepair.solver.failover import restart_search
from corepair.solver.failover.failure_cases import analyze_failures
from corepair.solver.failover.simulator import FailoverSimulator, check_n_plus_one
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm
from support.survival import build_tight_fleet, find_unprotected_vms


def test_restart_does_not_combine_free_cores_of_two_hosts():
    parts = [make_host("a"), make_host("b", 3), make_host("c", 3), make_vm("big", 8, host="a")]
    assert find_unprotected_vms(make_fleet(*parts)) == {"a": ["big"]}
    assert find_unprotected_vms(make_fleet(*parts, make_host("d"))) == {}


def test_restart_stays_in_migration_domain_and_targets():
    parts = [make_host("a", migration_domain="x"), make_vm(host="a"), make_host("b")]
    assert find_unprotected_vms(make_fleet(*parts)) == {"a": ["v"]}
    fleet = make_fleet(*parts, make_host("c", migration_domain="x"))
    assert find_unprotected_vms(fleet) == {}
    assert find_unprotected_vms(fleet, targets={"a", "b"}) == {"a": ["v"]}
    assert find_unprotected_vms(fleet, unobserved={"c"}) == {"a": ["v"]}


def test_failed_member_releases_its_anti_affinity_scope():
    parts = [
        make_host("a", rack="r"),
        make_host("b", rack="r"),
        Group("g", "anti-affinity", "rack"),
    ]
    assert find_unprotected_vms(make_fleet(*parts, make_vm(host="a", groups=["g"]))) == {}


def test_immovable_vm_fails_outage_regardless_of_capacity():
    fleet = make_fleet(make_host("a"), make_host("b"), make_vm(host="a", movable=False))
    outage = FailoverSimulator(fleet).simulate_failure(["a"])
    assert (outage.survives, outage.immovable, find_unprotected_vms(fleet)) == (False, ("v",), {})


def test_migrating_vm_survives_loss_of_source_or_target_but_not_both():
    simulator = FailoverSimulator(
        make_fleet(make_host("a"), make_host("b"), make_vm(host="a", migrating_to="b"))
    )
    assert [simulator.simulate_failure(hosts).survives for hosts in ("a", "b", "ab")] == [
        True,
        True,
        False,
    ]


def test_exact_search_finds_restart_that_greedy_misses():
    sizes = [5, 5, 4, 4, 3, 3, 3, 3]
    vms = [make_vm(f"v{index}", 2 * cores, host="a") for index, cores in enumerate(sizes)]
    fleet = make_fleet(make_host("a", 30), *(make_host(name, 10) for name in "bcd"), *vms)
    assert find_unprotected_vms(fleet) == {}


def has_feasible_restart(emptied, vms, hosts):
    for choice in product(hosts, repeat=len(vms)):
        occupancy = Occupancy(emptied)
        for vm, target in zip(vms, choice, strict=True):
            if occupancy.get_rejection_cause(vm, target):
                break
            occupancy.add_vm(vm, target)
        else:
            return True
    return False


@pytest.mark.parametrize("seed", range(40))
def test_verdict_matches_exhaustive_search(seed):
    fleet = generate_random_fleet(seed, hosts=4, vms=11, placed=1)
    simulator = FailoverSimulator(fleet)
    for name in fleet.hosts:
        vms = [vm for vm in fleet.vms.values() if vm.host == name]
        emptied = fleet.with_placements(dict.fromkeys(vm.name for vm in vms))
        outage = simulator.simulate_failure([name])
        verify_placements(emptied, outage.restarts)
        assert name not in outage.restarts.values()
        assert {*outage.restarts, *outage.unplaced} == {vm.name for vm in vms}
        if outage.unplaced:
            assert outage.proven
            assert not has_feasible_restart(emptied, vms, fleet.hosts.keys() - {name})


def test_capacity_bound_excludes_stranded_threads():
    # Too many for an exact search. Each remaining host has a free core and 63 stranded threads.
    hosts = [make_host(f"h{index}", cores=64, memory_mb=2**20) for index in range(60)]
    vms = [make_vm(f"v{index}", host=f"h{index // 63}") for index in range(60 * 63)]
    outage = FailoverSimulator(make_fleet(*hosts, *vms)).simulate_failure(["h0"])
    assert (len(outage.unplaced), outage.proven) == (4, True)


@pytest.mark.parametrize("host_count", [25, 26, 300])
def test_equivalent_outages_share_one_exact_search(monkeypatch, host_count):
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 1e-9)
    assert analyze_failures(build_tight_fleet(host_count), 1, "host", 60).verdict == "survives"


def test_equivalent_outages_share_proof_of_failure(monkeypatch):
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 1e-9)
    result = analyze_failures(build_tight_fleet(26, spares_gib=(20, 10)), 1, "host", 60)
    assert [outage.verdict for _, outage in result.failed_cases] == ["fails"] * 26


@pytest.mark.parametrize("spares_gib", [(21, 8), (20, 10)])
def test_exhausted_work_budget_gives_unknown(monkeypatch, spares_gib):
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 0)
    fleet = build_tight_fleet(2, spares_gib=spares_gib)
    result = analyze_failures(fleet, 1, "host", 60)
    assert (result.verdict, result.survives, check_n_plus_one(fleet)) == (
        "unknown",
        None,
        "unknown",
    )


def test_proof_is_not_reused_for_other_group_constraints():
    fleet = build_tight_fleet(2)
    vms = {name: replace(fleet.vms[name], groups=("g",)) for name in ("h1-1", "h1-2")}
    groups = {"g": Group("g", "anti-affinity")}
    simulator = FailoverSimulator(replace(fleet, vms=fleet.vms | vms, groups=groups))
    assert [simulator.simulate_failure([name]).verdict for name in ("h0", "h1")] == [
        "survives",
        "fails",
    ]


def test_running_vms_restart_before_stopped_vms():
    running = [make_vm(name, 4, host="a") for name in ("web", "db")]
    fleet = make_fleet(
        make_host("a", 8), make_host("b"), make_vm("off", 8, host="a", state="stopped"), *running
    )
    outage = FailoverSimulator(fleet).simulate_failure(["a"])
    assert (outage.verdict, list(outage.unplaced)) == ("fails", ["off"])


def test_paused_vm_cannot_restart():
    fleet = make_fleet(make_host("a"), make_host("b"), make_vm(host="a", state="paused"))
    assert FailoverSimulator(fleet).simulate_failure(["a"]).immovable == ("v",)


def test_proof_is_not_reused_for_other_counted_requests():
    fleet = build_tight_fleet(2)
    gpu = (("VGPU", Inventory(1)),)
    hosts = {name: replace(host, resources=gpu) for name, host in fleet.hosts.items()}
    # The only packing of these sizes puts both VMs on one spare, which has one VGPU.
    vms = {name: replace(fleet.vms[name], resources=(("VGPU", 1),)) for name in ("h1-1", "h1-2")}
    hosts["h1"] = replace(hosts["h1"], resources=(("VGPU", Inventory(2)),))
    simulator = FailoverSimulator(replace(fleet, hosts=hosts, vms=fleet.vms | vms))
    verdicts = [simulator.simulate_failure([name]).verdict for name in ("h0", "h1")]
    assert verdicts == ["survives", "fails"]


def test_capacity_bound_proves_shortage_of_counted_class(monkeypatch):
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 0)
    source = make_host("a", resources=(("VGPU", Inventory(2)),))
    target = make_host("b", resources=(("VGPU", Inventory(1)),))
    vms = [make_vm(name, host="a", resources=(("VGPU", 1),)) for name in "xy"]
    outage = FailoverSimulator(make_fleet(source, target, *vms)).simulate_failure(["a"])
    assert (outage.verdict, outage.unplaced["y"].causes) == ("fails", {"VGPU": 1})
