"""The goals `repair` and `drain`."""

import pytest

from corepair.formats.fleet_file import read_fleet
from corepair.placement.errors import InputError
from corepair.placement.model import Group
from corepair.placement.plan import GOALS, WaveLimits
from corepair.solver.cp_sat import rebalancing
from corepair.solver.sample_fleet import generate_fleet, place_randomly
from support.fleets import make_fleet, make_host, make_vm
from support.plans import list_move_routes, make_plan
from support.prerequisites import get_shared_path


@pytest.fixture(autouse=True, params=["heuristics", "exact"])
def solver_mode(request, monkeypatch):
    if request.param == "heuristics":
        monkeypatch.setattr(rebalancing, "MAX_VM_HOST_PAIRS", -1)


@pytest.mark.parametrize("goal", ["repair", "pair", "balance", "drain"])
def test_single_violation_in_balanced_fleet_takes_one_move(goal):
    vms = [
        make_vm(f"v{index}", 2, host=f"h{index % 3}", groups="g" * (index in (0, 3)))
        for index in range(9)
    ]
    hosts = [make_host(f"h{index}", cores=40) for index in range(3)]
    plan = make_plan(make_fleet(Group("g", "anti-affinity"), *hosts, *vms), goal)
    assert (len(plan.moves), plan.before.violations, plan.after.violations) == (1, 1, 0)
    assert "anti-affinity group g" in plan.moves[0].reason


@pytest.mark.parametrize("goal", GOALS)
def test_every_goal_moves_vm_off_host_that_cannot_isolate_it(goal):
    plan = make_plan(
        make_fleet(make_host("a", boundary="host"), make_host("b"), make_vm(host="a")), goal
    )
    assert list_move_routes(plan) == [("v", "a", "b")]
    assert plan.moves[0].reason == "a does not serve v: it cannot keep the vm boundary"


def test_repair_of_overfull_host_minimizes_moves_then_memory():
    sizes = {"s1": (2, 512), "s2": (2, 512), "light": (4, 2048), "heavy": (4, 8192)}
    vms = [
        make_vm(name, vcpus, memory_mb=memory_mb, host="a")
        for name, (vcpus, memory_mb) in sizes.items()
    ]
    plan = make_plan(make_fleet(make_host("a"), make_host("b"), *vms), "repair")
    assert (list_move_routes(plan), plan.status) == ([("light", "a", "b")], "optimal")


def test_repair_joins_split_group_at_pinned_member():
    vms = [make_vm(f"v{index}", host="a", groups="g") for index in range(2)]
    pinned_vm = make_vm("anchor", host="b", groups="g", movable=False)
    plan = make_plan(
        make_fleet(Group("g", "affinity"), make_host("a"), make_host("b"), *vms, pinned_vm),
        "repair",
    )
    assert sorted(list_move_routes(plan)) == [("v0", "a", "b"), ("v1", "a", "b")]


def test_repair_uses_temporary_host_before_another_vm_fills_it():
    fleet = make_fleet(
        make_host("a", traits=["x"], cores=2),
        make_host("b", traits=["y"], cores=2),
        make_host("spare", traits=["x", "y"], cores=2),
        make_host("c", state="maintenance"),
        make_vm("v", 4, host="a", traits=["y"]),
        make_vm("w", 4, host="b", traits=["x"]),
        make_vm("last", 4, host="c", traits=["x", "y"]),
    )
    plan = make_plan(fleet, "repair")
    assert (plan.complete, len(plan.moves), list_move_routes(plan)[-1]) == (
        True,
        4,
        ("last", "c", "spare"),
    )
    assert "waits on a spare host" in plan.moves[0].reason


def test_cycle_without_temporary_host_is_blocked():
    fleet = make_fleet(
        make_host("a", traits=["x"], cores=2),
        make_host("b", traits=["y"], cores=2),
        make_vm("v", 4, host="a", traits=["y"]),
        make_vm("w", 4, host="b", traits=["x"]),
    )
    plan = make_plan(fleet, "repair")
    assert (plan.moves, sorted(plan.blocked)) == ([], ["v", "w"])


def test_drain_evicts_other_vm_only_to_free_capacity():
    vms = (
        make_vm("big", 6, host="a"),
        make_vm("x", 4, host="b"),
        make_vm("y", 4, memory_mb=4096, host="c"),
    )
    plan = make_plan(make_fleet(*map(make_host, "abc"), *vms), "drain", hosts=("a",))
    assert [[move.vm for move in wave] for wave in plan.waves] == [["x"], ["big"]]
    assert [move.reason for move in plan.moves] == ["frees capacity on b for big", "drains a"]
    assert plan.emptied == ("a",)


def test_drain_is_blocked_when_only_free_host_is_in_maintenance():
    hosts = make_host("a"), make_host("b"), make_host("c", state="maintenance")
    plan = make_plan(
        make_fleet(*hosts, make_vm("v", 8, host="a"), make_vm("w", 8, host="b")),
        "drain",
        hosts=("a",),
    )
    assert (plan.moves, plan.complete) == ([], False)
    assert plan.blocked == {
        "v": "a is to be drained, but 0 of 2 hosts fit: 1 lacks cores, 1 is not active"
    }


@pytest.mark.parametrize(
    ("parts", "options", "cause"),
    [
        ([make_vm(host="a", movable=False)], {}, "it is not movable"),
        ([make_vm(host="a", migrating_to="b")], {}, "plan again when that completes"),
        ([make_vm(host="b", migrating_to="a")], {}, "migrating from b to a"),
        ([make_host("b", migration_domain="x")], {}, "1 is in another migration domain"),
        ([], {"max_moves": 0}, "the limit of 0 moves is reached"),
        ([], {"frozen_hosts": frozenset("a")}, "a is not adopted"),
        ([], {"forbidden": frozenset([("v", "b")])}, "closed to it"),
        ([], {"unobserved_hosts": frozenset("b")}, "silent agent"),
        ([make_host("a", state="down")], {"evacuate": False}, "evacuation was not requested"),
        (
            [
                Group("g", "affinity"),
                make_vm(host="a", groups="g"),
                make_vm("w", host="a", groups="g"),
            ],
            {},
            "would break an affinity group",
        ),
    ],
)
def test_blocked_drain_reports_cause(parts, options, cause):
    fleet = make_fleet(make_host("a"), make_host("b"), make_vm(host="a"), *parts)
    plan = make_plan(fleet, "drain", hosts=("a",), **options)
    assert plan.moves == []
    assert cause in plan.blocked["v"]


def test_drain_with_pinned_vm_moves_other_vms():
    fleet = make_fleet(
        make_host("a", state="maintenance"),
        make_host("b"),
        make_vm(host="a"),
        make_vm("w", host="a", movable=False),
    )
    plan = make_plan(fleet, "drain")
    assert (list_move_routes(plan), list(plan.blocked), plan.emptied) == (
        [("v", "a", "b")],
        ["w"],
        (),
    )


def test_repair_evacuates_down_host_with_warning():
    plan = make_plan(
        make_fleet(make_host("a", state="down"), make_host("b"), make_vm(host="a")), "repair"
    )
    assert [move.kind for move in plan.moves] == ["evacuate"]
    assert "powered off" in plan.notes[0]


def test_repair_skips_host_that_running_migration_resolves():
    vms = make_vm("v", 8, host="a", migrating_to="b"), make_vm("w", 8, host="a")
    plan = make_plan(make_fleet(*map(make_host, "abc"), *vms), "repair")
    assert (plan.moves, list(plan.blocked)) == ([], ["v"])


def test_drain_violates_soft_group_only_without_alternative():
    parts = (
        Group("g", "anti-affinity", soft=True),
        make_vm(host="a", groups="g"),
        make_vm("w", host="b", groups="g"),
    )
    for hosts, target in ("abc", "c"), ("ab", "b"):
        plan = make_plan(make_fleet(*parts, *map(make_host, hosts)), "drain", hosts=("a",))
        assert list_move_routes(plan) == [("v", "a", target)]


def test_waves_fill_up_to_limits():
    vms = [make_vm(f"v{index}", host="ab"[index % 2]) for index in range(8)]
    fleet = make_fleet(
        *(make_host(name, cores=4 if name in "ab" else 1) for name in "abcdefghij"), *vms
    )
    for limits, sizes in (WaveLimits(2, 9), [4, 4]), (WaveLimits(9, 3), [3, 3, 2]):
        plan = make_plan(fleet, "drain", hosts=("a", "b"), limits=limits)
        assert [len(wave) for wave in plan.waves] == sizes


@pytest.mark.parametrize("goal", GOALS)
def test_fleet_without_placed_vms_needs_no_moves(goal):
    for fleet in (
        make_fleet(),
        make_fleet(make_host(cores=0), make_vm()),
        make_fleet(make_host(state="down")),
    ):
        plan = make_plan(fleet, goal, n_plus_one=True)
        assert (plan.moves, plan.status) == ([], "optimal")


def test_unknown_host_is_rejected_with_suggestion():
    with pytest.raises(InputError, match='did you mean "cmp-1"'):
        make_plan(make_fleet(make_host("cmp-1")), "drain", hosts=("cmp1",))


def test_drain_to_minimum_host_count_pairs_and_repacks_vms():
    """127 hosts is the lower bound for this fleet."""
    fleet = read_fleet(get_shared_path("data/fleets/spread-two-resources.json"))
    assert make_plan(fleet, "drain", hosts=tuple(fleet.hosts)[127:]).blocked == {}


def test_drain_with_move_limit_empties_whole_hosts():
    fleet = place_randomly(generate_fleet(40, 400))
    plan = make_plan(fleet, "drain", hosts=tuple(fleet.hosts)[:5], max_moves=25)
    assert (len(plan.emptied), plan.status) == (2, "move_limit")


def test_drain_bound_counts_hosts_whose_free_capacity_is_needed():
    """A VM of four cores needs the free core of four hosts, so a move must enter each."""
    hosts = [make_host(f"h{index}", cores=8) for index in range(20)]
    vms = [make_vm(f"v{index}", 2, host=f"h{index // 7}") for index in range(140)]
    fleet = make_fleet(*hosts, *vms, make_host("old"), make_vm("large", 8, host="old"))
    plan = make_plan(fleet, "drain", hosts=("old",))
    assert (len(plan.moves), plan.bound, plan.status) == (4, 4, "optimal")


def test_evacuation_places_running_vms_before_stopped_vms():
    vms = [make_vm("stopped", 8, host="a", state="stopped"), make_vm("running", 2, host="a")]
    plan = make_plan(make_fleet(make_host("a", 8, state="down"), make_host("b"), *vms), "repair")
    assert ([move.vm for move in plan.moves], list(plan.blocked)) == (["running"], ["stopped"])
