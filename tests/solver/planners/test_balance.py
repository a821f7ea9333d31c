from collections import Counter

from corepair.solver.sample_fleet import generate_fleet, place_randomly
from support.fleets import make_fleet, make_host, make_vm
from support.plans import list_move_routes, make_plan


def test_balance_moves_equal_share_to_empty_host():
    vms = [make_vm(f"v{index}", 2, host="ab"[index % 2]) for index in range(12)]
    fleet = make_fleet(*(make_host(name, cores=8) for name in "abc"), *vms)
    plan = make_plan(fleet, "balance")
    assert Counter(vm.host for vm in plan.apply_to_fleet(fleet).vms.values()) == dict.fromkeys(
        "abc", 4
    )
    assert (len(plan.moves), plan.after.peak_demand, plan.status) == (4, 0.5, "optimal")


def test_balance_weighs_demand_by_utilization_per_physical_core():
    busy = [make_vm(f"busy{index}", 4, host="a", utilization=1) for index in range(2)]
    idle = [make_vm(f"idle{index}", 4, host="b", utilization=0.05) for index in range(3)]
    plan = make_plan(
        make_fleet(make_host("a"), make_host("b", cpu_ratio="4"), *busy, *idle), "balance"
    )
    assert list_move_routes(plan) == [("busy0", "a", "b")]


def test_balance_swaps_vms_of_full_hosts_through_temporary_host():
    vms = [
        make_vm(f"v{index}", 4, host="ab"[index // 2], utilization=[1, 0][index // 2])
        for index in range(4)
    ]
    hosts = make_host("a"), make_host("b"), make_host("spare")
    busy = make_vm("busy", 4, host="spare", movable=False)
    plan = make_plan(make_fleet(*hosts, *vms, busy), "balance")
    assert (plan.before.peak_demand, plan.after.peak_demand) == (1, 0.5)
    assert len(plan.moves) <= 3


def test_balance_within_tolerance_makes_no_moves():
    vms = [make_vm(f"v{index}", 2, host="a" if index < 12 else "b") for index in range(20)]
    assert (
        make_plan(
            make_fleet(make_host("a", cores=50), make_host("b", cores=50), *vms), "balance"
        ).moves
        == []
    )


def test_balance_is_idempotent():
    fleet = place_randomly(generate_fleet(40, 500, seed=3))
    plan = make_plan(fleet, "balance")
    assert plan.after.peak_demand < plan.before.peak_demand
    assert make_plan(plan.apply_to_fleet(fleet), "balance").moves == []
