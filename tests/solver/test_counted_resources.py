"""Every entry point enforces a counted resource class that no code in `solver/` names."""

from collections import Counter

import pytest

from corepair.placement.checker import InvalidSolutionError, check_fleet, verify_placements
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import GOALS, Move
from corepair.placement.plan_checker import check_plan
from corepair.placement.rejections import InsufficientResource
from corepair.placement.resources import Inventory
from corepair.solver.analysis.fit import compute_fit
from corepair.solver.analysis.restrictions import HostRestrictions
from corepair.solver.failover.failure_cases import analyze_failures
from corepair.solver.failover.simulator import FailoverSimulator, check_n_plus_one
from corepair.solver.filters import summarize_rejections
from corepair.solver.host_selector import rank_hosts
from corepair.solver.planners.pack.planner import pack_fleet
from corepair.solver.state import ClusterState
from corepair.solver.strategy import STRATEGIES
from support.counted_resources import add_random_resources
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm
from support.plans import make_plan

WIDGET = "CUSTOM_WIDGET"


def make_widget_host(name, widget_count, **overrides):
    resources = ((WIDGET, Inventory(widget_count)),) if widget_count else ()
    return make_host(name, cores=16, resources=resources, **overrides)


def make_widget_vm(name, host=None, widget_count=1, vcpus=2, **overrides):
    return make_vm(name, vcpus, host=host, resources=((WIDGET, widget_count),), **overrides)


def make_widget_fleet(widget_counts, vm_hosts, **vm_overrides):
    """Hosts a, b, c... with `widget_counts`, and a VM with one widget on each of `vm_hosts`."""
    hosts = [make_widget_host(chr(ord("a") + i), count) for i, count in enumerate(widget_counts)]
    vms = [make_widget_vm(f"v{i}", host, **vm_overrides) for i, host in enumerate(vm_hosts)]
    return make_fleet(*hosts, *vms)


def count_vms_after_plan(fleet, plan):
    assert check_plan(fleet, plan.waves) is None
    return Counter(vm.host for vm in plan.apply_to_fleet(fleet).vms.values())


def test_checkers_report_class_by_name():
    fleet = make_widget_fleet([1, 1], "aab")
    fleet = make_fleet(*fleet.hosts.values(), *fleet.vms.values(), make_vm("plain", host="a"))
    [violation] = check_fleet(fleet)
    assert (violation.rule, violation.vms, violation.excess) == (WIDGET, ("v0", "v1"), 1)
    assert violation.message == f"a is overfull: its VMs need 2 {WIDGET} and it offers 1"
    rejection = Occupancy(fleet).get_rejection(fleet.vms["v0"], "b")
    assert rejection == InsufficientResource(WIDGET, requested=1, used=1, capacity=1)
    assert f"which lacks {WIDGET}" in str(check_plan(fleet, [[Move("v0", "a", "b", "test")]]))
    with pytest.raises(InvalidSolutionError, match=f"which lacks {WIDGET}"):
        verify_placements(make_widget_fleet([1], ["a", None]), {"v1": "a"})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_host_selection_enforces_class(strategy):
    state, vm = ClusterState(make_widget_fleet([0, 1, 1], "b")), make_widget_vm("new")
    assert rank_hosts(state, vm, strategy, limit=3) == ["c"]
    state.assign_vm(vm, "c")
    summary = summarize_rejections(state, make_widget_vm("next"))
    assert str(summary) == f"0 of 3 hosts fit: 3 lack {WIDGET}"


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("host_count", [3, 24])
def test_pack_enforces_class(strategy, host_count):
    fleet = make_widget_fleet([0, *[2] * host_count], [None] * (2 * host_count + 1))
    result = pack_fleet(fleet, strategy, 500)
    assert Counter(result.placements.values()) == dict.fromkeys(list(fleet.hosts)[1:], 2)
    assert [summary.causes for summary in result.unplaced.values()] == [{WIDGET: host_count + 1}]


def test_repair_resolves_violation_of_class():
    fleet = make_widget_fleet([1, 0, 1, 1], "aaa")
    assert count_vms_after_plan(fleet, make_plan(fleet, "repair")) == {"a": 1, "c": 1, "d": 1}


def test_drain_names_class_that_blocks_vm():
    fleet = make_widget_fleet([2, 0, 1], "aa")
    plan = make_plan(fleet, "drain", hosts=("a",))
    assert count_vms_after_plan(fleet, plan) == {"a": 1, "c": 1}
    [reason] = plan.blocked.values()
    assert WIDGET in reason


@pytest.mark.parametrize("host_count", [4, 48])
def test_consolidate_stops_at_limit_of_class(host_count):
    fleet = make_widget_fleet([2] * host_count, [chr(ord("a") + i) for i in range(host_count)])
    vm_counts = count_vms_after_plan(fleet, make_plan(fleet, "consolidate"))
    assert list(vm_counts.values()) == [2] * (host_count // 2)


@pytest.mark.parametrize(("widget_counts", "expected"), [([1, 1], "ab"), ([1, 2], "bb")])
def test_pair_joins_vms_only_where_class_allows(widget_counts, expected):
    fleet = make_widget_fleet(widget_counts, "ab", vcpus=1, boundary="tenant")
    assert count_vms_after_plan(fleet, make_plan(fleet, "pair")) == Counter(expected)


def test_balance_moves_vms_only_where_class_allows():
    fleet = make_widget_fleet([6, 0, 1], "aaaaaa", vcpus=4)
    assert count_vms_after_plan(fleet, make_plan(fleet, "balance")) == {"a": 5, "c": 1}


@pytest.mark.parametrize(("spare_count", "expected"), [(2, "survives"), (1, "fails")])
def test_n_plus_one_enforces_class(spare_count, expected):
    fleet = make_widget_fleet([2, 0, spare_count], "aa")
    assert check_n_plus_one(fleet) == expected
    outage = FailoverSimulator(fleet).simulate_failure(["a"])
    assert [summary.causes for summary in outage.unplaced.values()] == [{WIDGET: 2}] * (
        2 - spare_count
    )


@pytest.mark.parametrize(("spare_count", "expected"), [(2, "survives"), (1, "fails")])
def test_multiple_failure_analysis_enforces_class(spare_count, expected):
    fleet = make_widget_fleet([1, 1, *[1] * spare_count, 0, 0], "ab")
    assert analyze_failures(fleet, 2, "host", 500).verdict == expected


@pytest.mark.parametrize(("vm_count", "expected"), [(1, 6), (2, 3)])
def test_fit_enforces_class(vm_count, expected):
    fleet = make_widget_fleet([0, 3, 4], "b")
    fit = compute_fit(fleet, [(make_widget_vm("new"), vm_count)], HostRestrictions(), 500)
    assert (fit.set_count, fit.bottleneck) == (expected, WIDGET)


@pytest.mark.parametrize("seed", range(4))
def test_pack_and_every_goal_are_valid_on_random_fleet(seed):
    fleet = add_random_resources(generate_random_fleet(seed, 5, 16, 0.8), seed)
    violation_count = len(check_fleet(fleet))
    result = pack_fleet(fleet, STRATEGIES[seed % 3], 500)
    occupancy = verify_placements(fleet, result.placements)
    for name, summary in result.unplaced.items():
        assert summary == occupancy.summarize_rejections(fleet.vms[name])
    for goal in GOALS:
        plan = make_plan(fleet, goal, hosts=("h0",) if goal == "drain" else ())
        assert check_plan(fleet, plan.waves) is None
        assert plan.after.violations <= violation_count
