"""Placement on a small set of hosts as a CP-SAT model.

Importing this module loads CP-SAT and pandas, which takes 0.4 s: import it where it is used.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ortools.sat.python.cp_model import FEASIBLE, INFEASIBLE, OPTIMAL, LinearExpr, LinearExprT

from corepair.placement.model import VM
from corepair.placement.occupancy import Occupancy
from corepair.solver.budget import TimeBudget
from corepair.solver.cp_sat.constraints import add_group_policy, add_resource_fit
from corepair.solver.cp_sat.driver import solve_model
from corepair.solver.cp_sat.objective import add_misplaced_count, add_stranded_threads
from corepair.solver.cp_sat.variables import HostPredicate, PlacementVariables, sum_terms


@dataclass(frozen=True, slots=True)
class Solution:
    placements: dict[str, str] | None
    """None if no solution was found. Unplaced VMs have no entry."""
    objective: int
    bound: int
    proven: bool
    """Whether `placements` is optimal, or the model is infeasible."""
    work: float


class PlacementModel(PlacementVariables):
    """Every assignment of some of `vms` to `hosts` that `Occupancy.get_rejection` allows.

    `occupancy` holds the VMs that stay, on all hosts, and none of `vms`. It is never modified.
    `is_allowed` restricts the hosts further, and is called for one VM of each class. Callers add
    their own constraints to `model`, and minimize one expression at a time.
    """

    def __init__(
        self,
        occupancy: Occupancy,
        vms: Iterable[VM],
        hosts: Sequence[str],
        is_allowed: HostPredicate | None = None,
    ) -> None:
        super().__init__(occupancy, vms, hosts)
        self.cores: dict[str, LinearExpr] = {}
        """Each host's shared cores in use. Like the next two, it includes the VMs that stay."""
        self.memory_mb: dict[str, LinearExpr] = {}
        self.stranded: dict[str, LinearExpr] = {}
        for host in hosts:
            load, arrivals = occupancy.loads[host], self.add_host(host, is_allowed)
            usage = add_resource_fit(self.model, load, arrivals, self.used[host])
            self.cores[host], self.memory_mb[host] = usage.amounts["cores"], usage.amounts["memory"]
            self.stranded[host] = add_stranded_threads(self.model, load, usage)
        for vm_class, counts in self.classes:
            self.model.add(sum_terms(counts.values()) <= len(vm_class))
        self.unplaced_vcpus = sum_terms(
            vm_class[0].vcpus * (len(vm_class) - sum_terms(counts.values()))
            for vm_class, counts in self.classes
        )
        misplaced_counts = []
        for name, variables in self.collect_group_variables().items():
            if (members := occupancy.group_members[name]).group.soft:
                misplaced_counts.append(add_misplaced_count(self.model, members, variables))
            else:
                add_group_policy(self.model, members, variables)
        self.soft_group_violations = sum_terms(misplaced_counts)
        """`GroupMembers.count_misplaced`, summed over the soft groups of `vms`."""

    def require_all_placed(self) -> None:
        for vms, counts in self.classes:
            self.model.add(sum_terms(counts.values()) == len(vms))

    def count_moves(self) -> LinearExpr:
        """The number of VMs that have a `host` and are not placed on it."""
        return sum_terms(
            len(vms) - counts.get(vms[0].host, 0)
            for vms, counts in self.classes
            if vms[0].host is not None
        )

    def set_hint(self, placements: Mapping[str, str | None]) -> None:
        """Start the search from `placements`."""
        self.model.clear_hints()  # type: ignore[no-untyped-call]
        for vms, counts in self.classes:
            hinted_counts = Counter(placements.get(vm.name) for vm in vms)
            for host, count in counts.items():
                self.model.add_hint(count, hinted_counts[host])

    def minimize_objective(
        self, objective: LinearExprT, work: float, budget: TimeBudget, *, packing: bool = False
    ) -> Solution:
        """See `solve_model`, whose `tight_lp` is set by `packing`."""
        self.model.minimize(objective)
        solver, status = solve_model(self.model, work, budget, tight_lp=packing)
        proven = status in (OPTIMAL, INFEASIBLE)
        if status not in (OPTIMAL, FEASIBLE):
            return Solution(None, 0, 0, proven, solver.deterministic_time)
        placements: dict[str, str] = {}
        for vms, counts in self.classes:
            hosts = [host for host, count in counts.items() for _ in range(solver.value(count))]
            placements.update(zip((vm.name for vm in vms), hosts, strict=False))
        value, bound = solver.value(objective), round(solver.best_objective_bound)
        return Solution(placements, value, bound, proven, solver.deterministic_time)
