import numpy as np

from corepair.solver.budget import TimeBudget
from corepair.solver.migration.cycle_removal import remove_cycles
from corepair.solver.migration.ordering import order_migrations
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.request import RebalanceRequest
from support.fleets import make_fleet, make_host, make_vm


def test_remove_cycles_swaps_target_with_equal_migrating_vm():
    vms = [make_vm(f"on-{name}", 8, host=name) for name in "abc"]
    context = RebalanceContext(
        make_fleet(*map(make_host, "abcd"), *vms), RebalanceRequest("consolidate"), TimeBudget()
    )
    context.load_solution(np.array([1, 0, 3]))
    steps, _ = order_migrations(context)
    assert len(steps) == 4
    assert len(remove_cycles(context, steps)) == 3
    assert sorted(context.state.assignment) == [0, 1, 3]
