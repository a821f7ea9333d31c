"""Counts how many more copies of a VM, or sets of a mix of VMs, fit in a fleet."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from corepair.placement.model import VM, Fleet
from corepair.placement.occupancy import Occupancy
from corepair.placement.rejections import HostRejection
from corepair.solver.analysis.host_fit import FitLimit, HostFit, compute_host_fits, copy_host_loads
from corepair.solver.analysis.restrictions import HostRestrictions

VMMix = Sequence[tuple[VM, int]]
"""The VMs of one set, each with its count."""

CapacityGoal = Literal["pair", "consolidate"]
"""The rebalancing goals that can free capacity."""


@dataclass(frozen=True, slots=True)
class FitResult:
    set_count: int
    upper_bound: int | None
    """No placement holds more sets. None if the search stopped at `MAX_ADDED_VMS`."""
    host_fits: Mapping[str, HostFit]

    @property
    def limit_counts(self) -> list[tuple[FitLimit, int]]:
        """The number of hosts that reach each limit, in descending order."""
        return Counter(host_fit.limit for host_fit in self.host_fits.values()).most_common()

    @property
    def bottleneck(self) -> FitLimit | None:
        """The most common limit of the eligible hosts or, if there are none, of all hosts."""
        eligible_limits = {
            host_fit.limit
            for host_fit in self.host_fits.values()
            if not isinstance(host_fit.rejection, HostRejection)
        }
        limits = [limit for limit, _ in self.limit_counts if limit != "nothing"]
        return min(limits, key=lambda limit: limit not in eligible_limits, default=None)


@dataclass(frozen=True, slots=True)
class RebalancedFit:
    fit: FitResult
    goal: CapacityGoal | None
    """None if no plan improves on the current fit."""
    move_count: int


def is_single_ungrouped_vm(mix: VMMix) -> bool:
    """Whether `compute_host_fits` gives the exact result for `mix`, without a search."""
    return len(mix) == 1 and mix[0][1] == 1 and not mix[0][0].groups


def sum_host_fits(host_fits: Mapping[str, HostFit]) -> FitResult:
    vm_count = sum(host_fit.vm_count for host_fit in host_fits.values())
    return FitResult(vm_count, vm_count, host_fits)


def compute_fit(
    fleet: Fleet, mix: VMMix, restrictions: HostRestrictions, time_limit: float
) -> FitResult:
    """Placed VMs stay on their hosts, and VMs without a host are ignored."""
    if is_single_ungrouped_vm(mix):
        loads = copy_host_loads(Occupancy(fleet))
        return sum_host_fits(compute_host_fits(loads, mix[0][0], restrictions))
    from corepair.solver.analysis.mix_search import search_mix_fit

    return search_mix_fit(fleet, mix, restrictions, time_limit)


def compute_fit_after_rebalancing(
    fleet: Fleet,
    mix: VMMix,
    restrictions: HostRestrictions,
    current_fit: FitResult,
    time_limit: float,
) -> RebalancedFit:
    """Plan each `CapacityGoal`, and return the best fit after a plan."""
    from corepair.solver.planners.rebalance import plan_rebalance
    from corepair.solver.planners.request import RebalanceRequest

    best = RebalancedFit(current_fit, None, 0)
    for goal in get_args(CapacityGoal):
        request = RebalanceRequest(
            goal,
            time_limit=time_limit,
            frozen_hosts=restrictions.not_adopted,
            unobserved_hosts=restrictions.unobserved,
        )
        plan = plan_rebalance(fleet, request)
        if plan.moves:
            fit = compute_fit(plan.apply_to_fleet(fleet), mix, restrictions, time_limit)
            if fit.set_count > best.fit.set_count:
                best = RebalancedFit(fit, goal, len(plan.moves))
    return best
