import itertools
import random
from dataclasses import replace

import pytest

from corepair.formats.fleet_file import read_fleet
from corepair.placement.model import Group
from corepair.placement.occupancy import Occupancy
from corepair.solver.planners import consolidate
from corepair.solver.planners.rebalance import plan_rebalance
from corepair.solver.planners.request import RebalanceRequest
from corepair.solver.sample_fleet import (
    FEW_ODD_FLAVORS,
    STANDARD_HOST,
    generate_fleet,
    place_randomly,
)
from support.fleets import make_fleet, make_host, make_vm
from support.plans import execute_in_random_order, list_move_routes, make_plan
from support.prerequisites import get_shared_path
from support.survival import find_unprotected_vms


@pytest.mark.parametrize(
    ("name", "hosts", "moves"),
    [("spread-cpu-bound", 254, 1380), ("spread-two-resources", 127, 1360)],
)
def test_consolidate_spread_fleet_reaches_bound_and_is_idempotent(name, hosts, moves):
    fleet = read_fleet(get_shared_path(f"data/fleets/{name}.json"))
    plan = make_plan(fleet, "consolidate")
    assert (plan.after.hosts_used, plan.status) == (hosts, "optimal")
    assert len({move.vm for move in plan.moves}) == len(plan.moves) <= moves
    assert make_plan(plan.apply_to_fleet(fleet), "consolidate").moves == []


def test_consolidate_with_move_limit_closes_cheapest_hosts():
    fleet = read_fleet(get_shared_path("data/fleets/spread-cpu-bound.json"))
    plan = make_plan(fleet, "consolidate", max_moves=1183)
    assert (plan.after.hosts_used <= 259, len(plan.moves) <= 1183) == (True, True)
    assert plan.status == "move_limit"


def test_consolidate_with_groups_and_pinned_vms_has_small_gap():
    fleet = read_fleet(get_shared_path("data/fleets/huawei-groups.json"))
    hosts, vms = (
        dict(itertools.islice(items, count))
        for items, count in [(fleet.hosts.items(), 340), (fleet.vms.items(), 900)]
    )
    fleet = place_randomly(replace(fleet, hosts=hosts, vms=vms))
    pinned = {name: replace(fleet.vms[name], movable=False) for name in list(fleet.vms)[::40]}
    fleet = replace(fleet, vms={**fleet.vms, **pinned})
    plan = make_plan(fleet, "consolidate")
    assert plan.gap <= 0.02
    execute_in_random_order(fleet, plan, random.Random(0))


def test_consolidate_defragments_cores_and_memory_between_host_types():
    host_types = [
        STANDARD_HOST,
        replace(STANDARD_HOST, cores=64, reserved_cores=4, memory_mb=393216),
    ]
    plan = make_plan(
        place_randomly(generate_fleet(100, 1400, 2, FEW_ODD_FLAVORS, host_types)), "consolidate"
    )
    assert plan.gap <= 0.02
    assert len(plan.moves) < 700


def test_consolidate_113_hosts_with_15769_vms_is_optimal():
    host_type = replace(
        STANDARD_HOST, cores=64, memory_mb=2**21, cpu_ratio=STANDARD_HOST.cpu_ratio * 5
    )
    fleet = place_randomly(generate_fleet(113, 15769, shapes=[host_type]))
    plan = make_plan(fleet, "consolidate")
    assert (len(fleet.vms), plan.status) == (15769, "optimal")


def test_consolidate_swaps_vms_when_no_single_move_fits():
    sizes = {"a": (6, 12), "b": (6, 8), "c": (8,)}
    vms = [
        make_vm(f"{host_name}{index}", vcpus, host=host_name)
        for host_name in sizes
        for index, vcpus in enumerate(sizes[host_name])
    ]
    plan = make_plan(
        make_fleet(*(make_host(name, cores=10) for name in sizes), *vms), "consolidate"
    )
    assert (plan.after.hosts_used, len(plan.moves), plan.status) == (2, 2, "optimal")


def test_consolidate_bound_includes_pinned_vms_domains_and_anti_affinity():
    def compute_bound(*parts):
        vms = [make_vm(name, host=name) for name in "abc"]
        plan = make_plan(make_fleet(*map(make_host, "abc"), *vms, *parts), "consolidate")
        assert plan.status == "optimal"
        return plan.bound

    anti_affinity_parts = [
        Group("g", "anti-affinity"),
        *(make_vm(name, host=name, groups="g") for name in "ab"),
    ]
    assert compute_bound() == 1
    assert compute_bound(*(make_vm(name, host=name, movable=False) for name in "ab")) == 2
    assert compute_bound(make_host("c", migration_domain="far")) == 2
    assert compute_bound(*anti_affinity_parts) == 2


def test_consolidate_respects_headroom():
    fleet = place_randomly(generate_fleet(30, 300))
    plan = make_plan(fleet, "consolidate", headroom=0.2)
    loads = Occupancy(plan.apply_to_fleet(fleet)).loads
    assert plan.after.hosts_used < plan.before.hosts_used
    assert max(loads[move.target].shared.cores for move in plan.moves) == 24


def test_consolidate_keeps_host_that_costs_too_many_moves(monkeypatch):
    vms = [make_vm(f"v{index}", host=f"h{index // 10}") for index in range(200)]
    fleet = make_fleet(*(make_host(f"h{index}", cores=20) for index in range(20)), *vms)
    assert make_plan(fleet, "consolidate").after.hosts_used == 10
    monkeypatch.setattr(consolidate, "compute_moves_per_host", lambda _: 9)
    assert make_plan(fleet, "consolidate").moves == []


def test_n_plus_one_selects_spare_that_covers_every_host():
    fleet = place_randomly(generate_fleet(30, 300))
    plan = make_plan(fleet, "consolidate", n_plus_one=True)
    after, running = plan.apply_to_fleet(fleet), fleet.hosts.keys() - plan.emptied
    assert (len(plan.spares), find_unprotected_vms(after, running)) == (1, {})
    assert find_unprotected_vms(after, running - {*plan.spares})


def test_n_plus_one_does_not_empty_host_only_to_make_it_spare():
    fleet = make_fleet(
        make_host("a"), make_host("b"), make_vm("v", host="a"), make_vm("w", host="b")
    )
    assert len(make_plan(fleet, "consolidate").moves) == 1
    plan = make_plan(fleet, "consolidate", n_plus_one=True)
    assert (plan.moves, plan.notes) == (
        [],
        ("The plan stops short of its goal in order to keep N+1.",),
    )


def test_drain_that_loses_n_plus_one_proceeds_with_note():
    fleet = make_fleet(
        make_host("a"), make_host("b"), make_vm("v", host="a"), make_vm("w", host="b")
    )
    plan = make_plan(fleet, "drain", hosts=("a",), n_plus_one=True)
    assert (list_move_routes(plan), "costs N+1" in plan.notes[0]) == ([("v", "a", "b")], True)


def test_spare_hosts_are_largest_empty_hosts():
    fleet = make_fleet(make_host("a"), make_host("b", cores=8), make_host("c"), make_vm(host="a"))
    assert make_plan(fleet, "consolidate", spare_hosts=1).spares == ("b",)
    assert "Only 2 of the 3" in make_plan(fleet, "consolidate", spare_hosts=3).notes[0]


def test_stop_request_returns_best_plan_so_far():
    fleet, progress_messages = place_randomly(generate_fleet(60, 700, flavors=FEW_ODD_FLAVORS)), []
    request = RebalanceRequest("consolidate", headroom=0.1, time_limit=500)
    assert plan_rebalance(fleet, request, should_stop=lambda: True).status == "interrupted"
    plan = plan_rebalance(fleet, request, progress_messages.append, lambda: bool(progress_messages))
    assert plan.after.hosts_used < plan.before.hosts_used


def test_expired_time_limit_returns_valid_plan():
    fleet = place_randomly(generate_fleet(60, 700))
    plan = make_plan(fleet, "consolidate", hosts=("h0",), time_limit=1e-6)
    assert (plan.status, plan.moves) == ("time_limit", [])
    assert all("time limit" in cause for cause in plan.blocked.values()) and plan.blocked


def test_consolidate_pairs_vms_within_each_migration_domain():
    host_types = [replace(STANDARD_HOST, migration_domain=name) for name in "abcd"]
    for seed in range(3):
        fleet = place_randomly(generate_fleet(120, 1600, seed, shapes=host_types), seed)
        assert make_plan(fleet, "consolidate").status == "optimal"


def test_consolidate_with_large_vms_reaches_bound():
    host_type = replace(STANDARD_HOST, memory_mb=131072)
    for seed in range(3):
        plan = make_plan(
            place_randomly(generate_fleet(100, 1300, seed, shapes=[host_type])), "consolidate"
        )
        assert plan.status == "optimal"


def test_move_limit_does_not_raise_cp_sat_bound():
    fleet = make_fleet(*map(make_host, "abc"), *(make_vm(name, host=name) for name in "abc"))
    plan = make_plan(fleet, "consolidate", max_moves=1)
    assert (plan.value, plan.bound, plan.status) == (2, 1, "move_limit")
