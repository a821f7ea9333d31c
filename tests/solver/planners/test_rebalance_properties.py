"""Invariants of every plan, on seeded fleets that use every part of the rule."""

import itertools
import random
from collections import Counter

import pytest

from corepair.placement.checker import check_fleet, find_soft_group_violations
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import GOALS, WaveLimits
from corepair.solver.cp_sat import rebalancing
from support.counted_resources import add_random_resources
from support.fleets import generate_random_fleet
from support.plans import (
    execute_in_random_order,
    generate_irregular_fleet,
    generate_plan_options,
    make_plan,
    measure_violations,
)


@pytest.fixture
def disable_cp_sat(monkeypatch):
    """Runs small fleets on the code path of those that are too large for CP-SAT."""
    monkeypatch.setattr(rebalancing, "MAX_VM_HOST_PAIRS", -1)


def assert_plan_invariants(fleet, goal, options):
    plan = make_plan(fleet, goal, **options)
    before = Occupancy(fleet)
    for order in range(3):
        after = execute_in_random_order(fleet, plan, random.Random(order))

    initial_violations, final_violations = measure_violations(before), measure_violations(after)
    assert all(amount <= initial_violations.get(key, 0) for key, amount in final_violations.items())
    assert (plan.after.hosts_used, plan.after.stranded_threads) == (
        after.hosts_used,
        after.stranded_threads,
    )
    assert plan.bound <= plan.value
    undrained = {vm for host in options.get("hosts", ()) for vm in after.residents[host]}
    assert undrained <= plan.blocked.keys()
    assert bool(plan.blocked) == bool(final_violations or undrained)

    limits = options.get("limits", WaveLimits())
    assert len(plan.moves) <= options.get("max_moves", len(plan.moves))
    for wave in plan.waves:
        assert 0 < len(wave) <= limits.total
        move_counts = Counter(host for move in wave for host in (move.source, move.target))
        assert max(move_counts.values()) <= limits.per_host
    frozen = options.get("frozen_hosts", frozenset())
    for move in plan.moves:
        vm, source, target = fleet.vms[move.vm], fleet.hosts[move.source], fleet.hosts[move.target]
        assert move.reason and vm.movable and vm.migrating_to is None
        assert source.migration_domain == target.migration_domain
        assert move.source not in frozen
        assert move.target not in {
            *frozen,
            *options.get("closed_hosts", ()),
            *options.get("hosts", ()),
        }
        assert vm.boundary == "host" or move.target not in options.get("unobserved_hosts", ())
        assert (move.vm, move.target) not in options.get("forbidden", ())
        assert options.get("evacuate", True) or move.kind == "live"
    temporary_move_count = sum("spare host" in move.reason for move in plan.moves)
    assert len(plan.moves) - temporary_move_count == len({move.vm for move in plan.moves})

    if not initial_violations and "hosts" not in options:
        assert bool(plan.moves) <= (goal in ("pair", "consolidate", "balance"))
        if plan.moves and goal != "balance":
            assert plan.value < getattr(plan.before, plan.objective)
        if goal == "balance":
            assert plan.after.peak_demand <= plan.before.peak_demand
        soft_violations = [
            sum(violation.excess for violation in find_soft_group_violations(occupancy))
            for occupancy in (before, after)
        ]
        assert soft_violations[1] <= soft_violations[0]
    if plan.status == "optimal":
        second_plan = make_plan(plan.apply_to_fleet(fleet), goal, **options)
        assert second_plan.moves == []


@pytest.mark.parametrize("goal", GOALS)
def test_plan_is_legal_in_any_order_and_adds_no_violation(goal, disable_cp_sat):
    for seed in range(60):
        fleet = generate_irregular_fleet(seed, *[(6, 22), (14, 45), (3, 14)][seed % 3])
        assert_plan_invariants(fleet, goal, generate_plan_options(seed, fleet))


@pytest.mark.parametrize("goal", ["drain", "pair", "consolidate"])
def test_cp_sat_plan_satisfies_same_invariants(goal):
    for seed in range(100, 125):
        fleet = generate_irregular_fleet(seed, 5, 12)
        assert_plan_invariants(fleet, goal, generate_plan_options(seed, fleet))


@pytest.mark.parametrize("goal", GOALS)
def test_plan_with_counted_resources_satisfies_same_invariants(goal, disable_cp_sat):
    for seed in range(8):
        fleet = add_random_resources(generate_irregular_fleet(seed, 5, 12), seed)
        assert_plan_invariants(fleet, goal, generate_plan_options(seed, fleet))


def enumerate_legal_assignments(fleet):
    """Every legal fleet that moves could lead to, if hard affinity groups stay in their scope."""
    names = [vm.name for vm in fleet.vms.values() if vm.host]
    for hosts in itertools.product(fleet.hosts, repeat=len(names)):
        result = fleet.with_placements(dict(zip(names, hosts, strict=True)))
        if not check_fleet(result):
            yield (
                Occupancy(result),
                sum(result.vms[name].host != fleet.vms[name].host for name in names),
            )


@pytest.mark.parametrize("use_cp_sat", [True, False])
def test_bounds_hold_against_brute_force(use_cp_sat, monkeypatch):
    monkeypatch.setattr(rebalancing, "MAX_VM_HOST_PAIRS", 1000 if use_cp_sat else -1)
    comparison_count = 0
    for seed in range(100):
        fleet = generate_random_fleet(seed, hosts=3, vms=5, placed=1, legal=seed % 2 == 0)
        if seed >= 60:
            fleet = add_random_resources(fleet, seed)
        if any(group.soft or group.policy == "affinity" for group in fleet.groups.values()):
            continue
        if not (results := list(enumerate_legal_assignments(fleet))):
            continue
        best = {
            "repair": min(moves for _, moves in results),
            "pair": min(result.stranded_threads for result, _ in results),
            "consolidate": min(result.hosts_used for result, _ in results),
        }
        for goal, optimum in best.items():
            plan = make_plan(fleet, goal)
            if plan.complete:
                comparison_count += 1
                assert plan.bound <= optimum <= plan.value, (seed, goal)
                assert not use_cp_sat or plan.bound == optimum, (seed, goal)
    assert comparison_count > 40


def test_plan_is_deterministic():
    fleet = generate_irregular_fleet(4, 30, 150)
    assert make_plan(fleet, "consolidate") == make_plan(fleet, "consolidate")
