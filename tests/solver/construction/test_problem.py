import pytest

from corepair.solver.construction.context import PackingContext
from corepair.solver.construction.problem import build_problem
from support.counted_resources import add_random_resources
from support.fleets import generate_random_fleet


@pytest.mark.parametrize("seed", range(60))
def test_item_feasibility_equals_the_scalar_rule_unless_a_core_is_shared(seed):
    fleet = generate_random_fleet(seed, hosts=8, vms=30, placed=0.5, legal=seed % 2 == 0)
    context = PackingContext(add_random_resources(fleet, seed) if seed >= 40 else fleet)
    state = context.state
    problem, bundles = build_problem(context, [(vm,) for vm in state.vms if not vm.groups])
    for item, item_bundles in enumerate(bundles):
        for host, fits in enumerate(problem.find_feasible_hosts(item)):
            assert fits == problem.find_feasible_items(host)[item]
            for (vm,) in item_bundles:
                is_allowed = state.occupancy.get_rejection(vm, state.host_names[host]) is None
                shares_core = state.loads[host].compute_added_cost(vm)[1] < 0
                assert fits == is_allowed or (is_allowed and shares_core)
