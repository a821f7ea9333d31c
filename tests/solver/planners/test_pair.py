import pytest

from corepair.formats.fleet_file import read_fleet
from corepair.solver.cp_sat import rebalancing
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.sample_fleet import generate_fleet, place_randomly
from support.fleets import make_fleet, make_host, make_vm
from support.plans import list_move_routes, make_plan
from support.prerequisites import get_shared_path


@pytest.fixture(autouse=True)
def disable_cp_sat(monkeypatch):
    monkeypatch.setattr(rebalancing, "MAX_VM_HOST_PAIRS", -1)


def make_odd_vm(name, host_name, **overrides):
    return make_vm(name, boundary="tenant", host=host_name, **overrides)


def test_pair_moves_vm_with_less_memory():
    plan = make_plan(
        make_fleet(
            make_host("a"),
            make_host("b"),
            make_odd_vm("v", "a", memory_mb=4096),
            make_odd_vm("w", "b"),
        ),
        "pair",
    )
    assert (list_move_routes(plan), plan.after.stranded_threads) == ([("w", "b", "a")], 0)
    assert plan.moves[0].reason == "shares a core with a VM of acme"


def test_pair_keeps_different_tenants_apart():
    plan = make_plan(
        make_fleet(
            make_host("a"), make_host("b"), make_odd_vm("v", "a"), make_odd_vm("w", "b", tenant="z")
        ),
        "pair",
    )
    assert (plan.moves, plan.status) == ([], "optimal")


@pytest.mark.parametrize("host_options", [{"single_cores": 1}, {"boundary": "process"}])
def test_pair_moves_unpaired_thread_to_single_core(host_options):
    plan = make_plan(
        make_fleet(make_host("a"), make_host("b", **host_options), make_vm(host="a")), "pair"
    )
    assert (list_move_routes(plan), plan.after.stranded_threads) == ([("v", "a", "b")], 0)


def test_pair_uses_third_host_when_memory_is_full():
    hosts = make_host("a", memory_mb=1024), make_host("b", memory_mb=1024), make_host("c")
    plan = make_plan(make_fleet(*hosts, make_odd_vm("v", "a"), make_odd_vm("w", "b")), "pair")
    assert sorted(list_move_routes(plan)) == [("v", "a", "c"), ("w", "b", "c")]


def test_pair_fills_core_of_four_threads():
    hosts = [make_host(name, threads_per_core=4) for name in "ab"]
    plan = make_plan(
        make_fleet(*hosts, *(make_odd_vm(f"v{index}", "ab"[index % 2]) for index in range(4))),
        "pair",
    )
    assert (len(plan.moves), plan.after.stranded_threads) == (2, 0)


def test_pair_on_spread_fleet_reaches_bound_and_is_idempotent():
    fleet = read_fleet(get_shared_path("data/fleets/spread-cpu-bound.json"))
    plan = make_plan(fleet, "pair")
    assert (len(plan.moves), plan.after.stranded_threads, plan.status) == (524, 476, "optimal")
    assert make_plan(plan.apply_to_fleet(fleet), "pair").moves == []


def test_pair_stops_evaluating_vms_at_move_limit(monkeypatch):
    evaluated_vms, evaluate_fit = [], RebalanceContext.evaluate_fit
    monkeypatch.setattr(
        RebalanceContext,
        "evaluate_fit",
        lambda context, index: evaluated_vms.append(index) or evaluate_fit(context, index),
    )
    plan = make_plan(place_randomly(generate_fleet(60, 600)), "pair", max_moves=3)
    assert (len(plan.moves), plan.status) == (3, "move_limit")
    assert len(evaluated_vms) < 20
