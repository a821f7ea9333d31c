import pytest

from corepair.placement.checker import verify_placements
from corepair.solver.budget import TimeBudget
from corepair.solver.column_generation.diving import plan_by_diving
from corepair.solver.construction.aggregate_lp import plan_from_quotas, solve_aggregate_lp
from corepair.solver.construction.context import PackingContext
from corepair.solver.construction.greedy_fill import plan_greedy_fill
from corepair.solver.construction.least_loaded_greedy import plan_least_loaded
from corepair.solver.construction.next_fit import plan_next_fit
from corepair.solver.construction.pipeline import construct_packing
from support.counted_resources import add_random_resources
from support.fleets import generate_random_fleet


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("name", ["greedy_fill", "diving", "least_loaded", "next_fit", "quotas"])
def test_each_heuristic_constructs_a_valid_packing(name, seed):
    fleet = generate_random_fleet(seed, hosts=12, vms=40, placed=0.2, legal=seed % 3 > 0)
    if seed >= 12:
        fleet = add_random_resources(fleet, seed)
    context = PackingContext(fleet)
    heuristic = {
        "greedy_fill": plan_greedy_fill,
        "diving": plan_by_diving,
        "next_fit": lambda problem, _: plan_next_fit(problem),
        "quotas": lambda problem, budget: plan_from_quotas(
            problem, solve_aggregate_lp(problem, budget).quotas, budget
        ),
        "least_loaded": lambda problem, budget: plan_least_loaded(
            problem, budget, context.capacity, context.capacity, minimize_waste=True
        ),
    }[name]
    construct_packing(context, heuristic, TimeBudget())
    placements = {
        vm.name: host_name
        for host, host_name in enumerate(fleet.hosts)
        for vm in context.list_batch_vms(host)
    }
    assert placements
    verify_placements(fleet, placements)
