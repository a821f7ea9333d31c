"""Decides whether a fleet survives the loss of any k hosts, or of any k racks.

A *unit* is a host or a rack, and a *case* is a set of k units that fail together.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, combinations, islice
from typing import Literal

from corepair.placement.errors import InputError
from corepair.placement.model import Fleet, Scope
from corepair.placement.plan import FailoverResult
from corepair.solver.budget import TimeBudget
from corepair.solver.failover.failure_case_pruning import Case, Units, generate_unproven_cases
from corepair.solver.failover.simulator import FailoverSimulator, Outage, combine_verdicts

_MAX_EXHAUSTIVE_RESTARTS = 300_000
_MAX_FAILED_CASES = 1_000
"""Applies only for k > 1. Failures of single hosts and racks are all listed."""

Method = Literal["all", "counting", "reserves", "sample"]


@dataclass(frozen=True, slots=True)
class FailureAnalysis:
    verdict: FailoverResult
    """`unknown` if no case is proven to fail, but some are undecided or were not simulated."""
    method: Method
    case_count: int
    tested_count: int
    failed_cases: list[tuple[Case, Outage]]
    """Each case that fails or is unknown, by descending severity."""

    @property
    def survives(self) -> bool | None:
        return None if self.verdict == "unknown" else self.verdict == "survives"


def analyze_failures(
    fleet: Fleet, k: int, scope: Scope, time_limit: float, unobserved: Collection[str] = ()
) -> FailureAnalysis:
    units = group_hosts_by_unit(fleet, scope)
    k = min(k, len(units))
    simulator, budget = FailoverSimulator(fleet, unobserved=unobserved), TimeBudget(time_limit)
    case_count = math.comb(len(units), k)
    vms_per_unit = max(len(fleet.vms) / max(len(units), 1), 1)
    max_case_count = int(_MAX_EXHAUSTIVE_RESTARTS / (max(k, 1) * vms_per_unit))
    method: Method = "all" if k <= 1 or case_count <= max_case_count else "counting"
    cases: Iterator[Case] = combinations(units, k)
    if method == "counting":
        unproven_cases = generate_unproven_cases(fleet, simulator.state, units, k)
        first_cases = list(islice(unproven_cases, max_case_count + 1))
        if len(first_cases) > max_case_count and _has_reserves(fleet, simulator, units, k, budget):
            return FailureAnalysis("survives", "reserves", case_count, 0, [])
        likely_failures = _generate_n_plus_one_failures(simulator, units, k) if first_cases else ()
        cases = chain(likely_failures, first_cases, unproven_cases)
    tested_cases: set[Case] = set()
    failed_cases: list[tuple[Case, Outage]] = []
    for case in (case for case in cases if case not in tested_cases):
        timed_out = method != "all" and tested_cases and budget.is_exhausted()
        if timed_out or (k > 1 and len(failed_cases) >= _MAX_FAILED_CASES):
            method = "sample"
            break
        tested_cases.add(case)
        outage = simulator.simulate_failure(host for unit in case for host in units[unit])
        if not outage.survives:
            failed_cases.append((case, outage))
    failed_cases.sort(key=lambda item: _get_severity(item[1]), reverse=True)
    verdicts = [outage.verdict for _, outage in failed_cases]
    if method == "sample":
        verdicts.append("unknown")
    return FailureAnalysis(
        combine_verdicts(verdicts), method, case_count, len(tested_cases), failed_cases
    )


def group_hosts_by_unit(fleet: Fleet, scope: Scope) -> Units:
    """Omits hosts that are already down."""
    units = defaultdict(list)
    for name, host in fleet.hosts.items():
        if host.state == "down":
            continue
        if scope == "rack" and host.rack is None:
            raise InputError(f'host "{name}" names no rack; give every host one to fail racks')
        units[name if scope == "host" else host.rack or ""].append(name)
    return units


def _get_severity(outage: Outage) -> tuple[bool, int]:
    return outage.verdict == "fails", len(outage.unplaced) + len(outage.immovable)


def _has_reserves(
    fleet: Fleet, simulator: FailoverSimulator, units: Units, k: int, budget: TimeBudget
) -> bool:
    """Whether the fleet splits into 2k partitions that can each absorb the failure of any unit.

    That proves every case: k failures affect at most k partitions, so each failed unit has an
    intact partition to itself. Restarts in different partitions interact only through groups.
    """
    unit_by_host = {host: unit for unit, hosts in units.items() for host in hosts}
    units_by_group = defaultdict(set)
    for vm in fleet.vms.values():
        if vm.migrating_to is not None:
            return False
        for name in vm.groups:
            group = fleet.groups[name]
            if not group.soft and (group.policy, group.scope) != ("anti-affinity", "host"):
                units_by_group[name].add(unit_by_host.get(vm.host or ""))
    if any(len(group_units) > 1 for group_units in units_by_group.values()):
        return False
    targets = chain(*simulator.targets_by_domain.values())
    ranked_units = list(dict.fromkeys(unit_by_host[host] for host in targets))
    for offset in range(2 * k):
        partition = {host for unit in ranked_units[offset :: 2 * k] for host in units[unit]}
        for hosts in units.values():
            if hosts[0] not in partition and (
                budget.elapsed_seconds > budget.seconds / 2
                or not simulator.simulate_failure(hosts, partition).survives
            ):
                return False
    return True


def _generate_n_plus_one_failures(
    simulator: FailoverSimulator, units: Units, k: int
) -> Iterator[Case]:
    """Yield one case for each unit whose failure alone is not survived."""
    unit_indexes = {unit: index for index, unit in enumerate(units)}
    for unit, hosts in units.items():
        if not simulator.simulate_failure(hosts).survives:
            other_units = islice((other for other in units if other != unit), k - 1)
            yield tuple(sorted((unit, *other_units), key=unit_indexes.__getitem__))
