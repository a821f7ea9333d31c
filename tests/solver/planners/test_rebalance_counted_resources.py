"""The heuristics and bounds of rebalancing, when only a counted resource class is short."""

import pytest

from corepair.placement.resources import Inventory
from corepair.solver.cp_sat import rebalancing
from support.fleets import make_fleet, make_host, make_vm
from support.plans import list_move_routes, make_plan


@pytest.fixture(autouse=True)
def disable_cp_sat(monkeypatch):
    monkeypatch.setattr(rebalancing, "MAX_VM_HOST_PAIRS", -1)


def make_fpga_host(name, total):
    return make_host(name, cores=64, resources=(("CUSTOM_FPGA", Inventory(total)),))


def make_fpga_vm(name, host, amount):
    return make_vm(name, 2, host=host, resources=(("CUSTOM_FPGA", amount),))


def test_drain_evicts_only_vm_that_releases_short_class():
    hosts = make_fpga_host("a", 4), make_fpga_host("b", 4), make_fpga_host("c", 2)
    other_vms = [make_vm(f"other{index}", 2, host="b", memory_mb=512) for index in range(20)]
    vms = make_fpga_vm("large", "a", 4), make_fpga_vm("small", "b", 2)
    plan = make_plan(make_fleet(*hosts, *other_vms, *vms), "drain", hosts=("a",))
    assert list_move_routes(plan) == [("small", "b", "c"), ("large", "a", "b")]


def test_repair_of_overfull_class_takes_fewest_moves_and_proves_it():
    hosts = make_fpga_host("a", 3), make_fpga_host("b", 8)
    vms = [make_fpga_vm(f"v{index}", "a", amount) for index, amount in enumerate([1, 2, 1, 2, 1])]
    plan = make_plan(make_fleet(*hosts, make_vm("other", 8, host="a"), *vms), "repair")
    assert sorted(move.vm for move in plan.moves) == ["v1", "v3"]
    assert (plan.bound, plan.status) == (2, "optimal")


def test_blocked_repair_names_short_class():
    vms = make_fpga_vm("v", "a", 1), make_fpga_vm("w", "a", 1), make_fpga_vm("x", "b", 1)
    plan = make_plan(make_fleet(make_fpga_host("a", 1), make_fpga_host("b", 1), *vms), "repair")
    assert (plan.moves, list(plan.blocked)) == ([], ["v"])
    assert plan.blocked["v"].endswith("0 of 1 hosts fit: 1 lacks CUSTOM_FPGA")


def test_consolidate_bound_includes_short_class():
    hosts = [make_fpga_host(f"h{index}", 4) for index in range(12)]
    vms = [make_fpga_vm(f"v{index}", f"h{index}", 1 + index % 2) for index in range(12)]
    plan = make_plan(make_fleet(*hosts, *vms), "consolidate")
    assert (plan.value, plan.bound, plan.status) == (5, 5, "optimal")


def test_drain_bound_counts_hosts_whose_free_amount_is_needed():
    hosts = [make_fpga_host(f"h{index}", 4) for index in range(8)]
    vms = [make_fpga_vm(f"v{index}", f"h{index // 3}", 1) for index in range(24)]
    fleet = make_fleet(*hosts, *vms, make_fpga_host("old", 4), make_fpga_vm("large", "old", 4))
    plan = make_plan(fleet, "drain", hosts=("old",))
    assert (len(plan.moves), plan.bound, plan.status) == (4, 4, "optimal")
