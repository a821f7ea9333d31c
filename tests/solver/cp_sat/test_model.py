from collections import Counter
from dataclasses import replace

import pytest
from ortools.sat.python import cp_model

from corepair.placement.occupancy import Occupancy
from corepair.solver.budget import TimeBudget
from corepair.solver.cp_sat.model import PlacementModel
from corepair.solver.cp_sat.variables import sum_terms
from support.brute_force import (
    count_soft_group_misses,
    count_vcpus,
    enumerate_legal_packings,
    generate_small_fleet,
)
from support.counted_resources import add_random_resources
from support.fleets import make_fleet, make_host, make_vm


@pytest.mark.parametrize("seed", range(90))
def test_model_solutions_and_terms_match_scalar_form(seed):
    fleet = generate_small_fleet(seed)
    if seed >= 60:
        fleet = add_random_resources(fleet, seed)
    unassigned_vms = [vm for vm in fleet.vms.values() if vm.host is None]
    model = PlacementModel(Occupancy(fleet), unassigned_vms, list(fleet.hosts))
    class_by_vm = {vm.name: index for index, (vms, _) in enumerate(model.classes) for vm in vms}
    constant_violations = sum(
        members.count_misplaced()
        for name, members in Occupancy(fleet).group_members.items()
        if members.group.soft and not any(name in vm.groups for vm in unassigned_vms)
    )
    expected = {
        (
            frozenset(
                Counter((class_by_vm[name], host) for name, host in placements.items()).items()
            ),
            tuple(
                (bool(load.memory_mb), load.shared.cores, load.memory_mb, load.stranded_threads)
                for load in occupancy.loads.values()
            ),
            sum(vm.vcpus for vm in unassigned_vms) - count_vcpus(fleet, placements),
            count_soft_group_misses(occupancy) - constant_violations,
        )
        for placements, occupancy in enumerate_legal_packings(fleet)
    }
    actual = set()

    class Collector(cp_model.CpSolverSolutionCallback):
        def on_solution_callback(self):
            counts = [
                ((class_index, host), self.value(count))
                for class_index, (_, by_host) in enumerate(model.classes)
                for host, count in by_host.items()
            ]
            terms = model.used, model.cores, model.memory_mb, model.stranded
            actual.add(
                (
                    frozenset((key, count) for key, count in counts if count),
                    tuple(tuple(self.value(term[host]) for term in terms) for host in fleet.hosts),
                    self.value(model.unplaced_vcpus),
                    self.value(model.soft_group_violations),
                )
            )

    solver = cp_model.CpSolver()
    solver.parameters.enumerate_all_solutions = True
    solver.parameters.num_workers = 1
    assert solver.solve(model.model, Collector()) == cp_model.OPTIMAL
    assert actual == expected


def test_infeasible_model_is_proven_infeasible():
    fleet = make_fleet(make_host(cores=1), make_vm("a"), make_vm("b"))
    unassigned_vms = [vm for vm in fleet.vms.values() if vm.host is None]
    model = PlacementModel(Occupancy(fleet), unassigned_vms, ["h"])
    model.require_all_placed()
    solution = model.minimize_objective(sum_terms(model.used.values()), 5, TimeBudget())
    assert (solution.placements, solution.proven) == (None, True)


def test_count_moves_counts_vms_that_is_allowed_forces_off_their_host():
    hosts = [make_host(name) for name in "abc"]
    vms = [replace(make_vm(f"v{n}"), host=host) for n, host in enumerate("aab")]
    model = PlacementModel(
        Occupancy(make_fleet(*hosts)), vms, list("abc"), lambda _, host: host != "a"
    )
    model.require_all_placed()
    solution = model.minimize_objective(
        10 * sum_terms(model.used.values()) + model.count_moves(), 5, TimeBudget()
    )
    assert (solution.objective, set(solution.placements.values())) == (12, {"b"})
