"""Simulates host failures: whether their VMs can restart elsewhere with no other migration.

Every restart satisfies the placement constraints and stays inside its migration domain. Three
searches run in order, each only if the previous one left VMs unplaced: first fit on the hosts with
the most free capacity, best fit, and CP-SAT. The verdict is `unknown` if CP-SAT reaches its limits.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from corepair.placement.constraints import AgentAvailability
from corepair.placement.mobility import can_evacuate
from corepair.placement.model import VM, Fleet
from corepair.placement.plan import FailoverResult
from corepair.placement.rejections import Cause, RejectionSummary
from corepair.solver import filters
from corepair.solver.bounds.free_capacity import exceeds_free_capacity
from corepair.solver.failover.restart_search import RestartSearch
from corepair.solver.host_selector import rank_hosts, select_host, verify_host
from corepair.solver.state import ClusterState, Mask

_FIRST_FIT_MAX_ATTEMPTS = 16
"""The number of hosts that first fit tries for one VM."""

FailoverImpact = Literal["none", "lost", "lacking", "unknown"]
"""The effect of a plan on one host's N+1. It is `lacking` if N+1 fails both before and after."""


@dataclass(frozen=True, slots=True)
class Outage:
    hosts: tuple[str, ...]
    restarts: Mapping[str, str]
    """The target host of each VM that restarts."""
    unplaced: Mapping[str, RejectionSummary]
    """Evacuable VMs that no host accepts."""
    immovable: tuple[str, ...]
    """VMs that cannot be evacuated, regardless of capacity."""
    proven: bool = True
    """False if some VMs are `unplaced`, but a longer search might have placed them all."""

    @property
    def capacity_verdict(self) -> FailoverResult:
        """Ignores the `immovable` VMs."""
        if not self.unplaced:
            return "survives"
        return "fails" if self.proven else "unknown"

    @property
    def verdict(self) -> FailoverResult:
        return "fails" if self.immovable else self.capacity_verdict

    @property
    def survives(self) -> bool:
        return self.verdict == "survives"


def combine_verdicts(verdicts: Iterable[FailoverResult]) -> FailoverResult:
    """Return `fails` if any verdict is, else `unknown` if any is. Stops at the first `fails`."""
    combined: FailoverResult = "survives"
    for verdict in verdicts:
        if verdict == "fails":
            return verdict
        if verdict == "unknown":
            combined = verdict
    return combined


def check_n_plus_one(fleet: Fleet) -> FailoverResult:
    """Whether there is capacity to restart the evacuable VMs of any one host."""
    simulator = FailoverSimulator(fleet)
    outages = (simulator.simulate_failure([host]) for host in simulator.occupied_hosts)
    return combine_verdicts(outage.capacity_verdict for outage in outages)


def classify_impact(before: FailoverResult, after: FailoverResult) -> FailoverImpact:
    if after == "survives":
        return "none"
    if before == "fails":
        return "lacking" if after == "fails" else "none"
    return "lost" if (before, after) == ("survives", "fails") else "unknown"


def find_affected_domains(
    fleet: Fleet, moves: Mapping[str, str], removed_hosts: Iterable[str]
) -> set[str | None]:
    """The migration domains in which `moves` (VM to target) and `removed_hosts` can change N+1."""
    groups = {group for name in moves for group in fleet.vms[name].groups}
    hosts = {*moves.values(), *removed_hosts}
    hosts.update(
        vm.host
        for vm in fleet.vms.values()
        if vm.host is not None and (vm.name in moves or not groups.isdisjoint(vm.groups))
    )
    return {fleet.hosts[host].migration_domain for host in hosts if host in fleet.hosts}


class FailoverSimulator:
    """Simulates independent outages of one fleet, and rolls `state` back after each.

    Only `targets`, if given, receive VMs, and `unobserved` hosts receive only `host` VMs.
    Not thread-safe.
    """

    def __init__(
        self, fleet: Fleet, targets: Collection[str] | None = None, unobserved: Collection[str] = ()
    ) -> None:
        self.state = state = ClusterState(fleet)
        self.occupied_hosts = [name for name, vms in state.occupancy.residents.items() if vms]
        self._availability = AgentAvailability(frozenset(unobserved))
        for name in fleet.hosts.keys() & unobserved:
            state.set_flag("unobserved", name, True)
        self._exact_search = RestartSearch(state)

        vms = [vm for vm in fleet.vms.values() if vm.host is not None]
        total_vcpus = max(sum(vm.vcpus for vm in vms), 1)
        self._mb_per_thread = sum(vm.memory_mb for vm in vms) / total_vcpus or 1
        self._targets = state.build_mask(
            name
            for name in (fleet.hosts.keys() if targets is None else fleet.hosts.keys() & targets)
            if fleet.hosts[name].state == "active"
        )
        self.targets_by_domain: dict[str | None, list[str]] = defaultdict(list)
        """The hosts that may receive VMs in each migration domain, by descending free capacity."""
        free_threads = np.minimum(
            state.free_cores * state.width, state.free_memory_mb / self._mb_per_thread
        )
        order = np.argsort(-free_threads, kind="stable")
        for host_index in order[self._targets[order]].tolist():
            host = state.hosts[host_index]
            self.targets_by_domain[host.migration_domain].append(host.name)

    def simulate_failure(
        self, hosts: Iterable[str], target_hosts: Collection[str] | None = None
    ) -> Outage:
        """Restart the VMs of `hosts`, which fail together. `target_hosts` narrows the targets."""
        state, failed_hosts = self.state, dict.fromkeys(hosts)
        allocations = [
            (vm, host) for host in failed_hosts for vm in state.occupancy.residents[host].values()
        ]
        # A migrating VM needs a restart only if both its source and its target fail.
        lost_vms = [
            vm
            for vm, host in allocations
            if host == vm.host and (vm.migrating_to is None or vm.migrating_to in failed_hosts)
        ]
        vms = sorted(filter(can_evacuate, lost_vms), key=self._compute_size, reverse=True)
        immovable: tuple[str, ...] = ()
        if len(vms) < len(lost_vms):
            immovable = tuple(vm.name for vm in lost_vms if not can_evacuate(vm))
        with state.temporary_changes():
            for vm, host in allocations:
                # A VM on a failed host affects the other hosts only through its groups.
                if vm.groups:
                    state.unassign_vm(vm, host)
            restarts = self._place_first_fit(vms, failed_hosts, target_hosts)
            if restarts is not None:
                return Outage(tuple(failed_hosts), restarts, {}, immovable)
            candidates = self._targets & ~state.build_mask(failed_hosts)
            if target_hosts is not None:
                candidates &= state.build_mask(target_hosts)
            outage = self._place_by_priority(vms, candidates)
        return replace(outage, hosts=tuple(failed_hosts), immovable=immovable)

    def _compute_size(self, vm: VM) -> float:
        """The larger of the VM's CPU and memory requests, in threads."""
        return max(vm.vcpus * (1 + (vm.boundary == "process")), vm.memory_mb / self._mb_per_thread)

    def _get_migration_domain(self, vm: VM) -> str | None:
        return self.state.occupancy.hosts[vm.host or ""].migration_domain

    def _get_exclusions(self, vm: VM) -> dict[Cause, Mask]:
        return {
            **filters.get_migration_exclusions(self.state, self._get_migration_domain(vm)),
            **filters.get_agent_exclusions(self.state, vm),
        }

    def _place_first_fit(
        self, vms: Sequence[VM], failed_hosts: Collection[str], target_hosts: Collection[str] | None
    ) -> dict[str, str] | None:
        """Return a host for every VM, or None. Its cost does not depend on the number of hosts."""
        state, restarts = self.state, {}
        start_positions: dict[str | None, int] = {}
        with state.temporary_changes():
            for vm in vms:
                domain = self._get_migration_domain(vm)
                hosts, remaining_attempts = self.targets_by_domain[domain], _FIRST_FIT_MAX_ATTEMPTS
                for position in range(start_positions.get(domain, 0), len(hosts)):
                    host = hosts[position]
                    if host in failed_hosts or (
                        target_hosts is not None and host not in target_hosts
                    ):
                        continue
                    if not (
                        self._availability.get_rejection(vm, host)
                        or state.occupancy.get_rejection(vm, host)
                    ):
                        state.assign_vm(vm, host)
                        restarts[vm.name], start_positions[domain] = host, position
                        break
                    if not (remaining_attempts := remaining_attempts - 1):
                        break
                if vm.name not in restarts:
                    return None
        return restarts

    def _place_by_priority(self, vms: Sequence[VM], candidates: Mask) -> Outage:
        """If not all `vms` fit, the running ones get the capacity before the others."""
        outage = self._place_all(vms, candidates)
        running_vms = [vm for vm in vms if vm.state == "running"]
        if len(running_vms) == len(vms) or not any(
            vm.name in outage.unplaced for vm in running_vms
        ):
            return outage
        restarts = self._place_all(running_vms, candidates).restarts
        ordered_vms = sorted(vms, key=lambda vm: (vm.name not in restarts, vm.state != "running"))
        return replace(
            self._place_best_fit(ordered_vms, candidates, restarts), proven=outage.proven
        )

    def _place_all(self, vms: Sequence[VM], candidates: Mask) -> Outage:
        """Try best fit, then best fit with its unplaced VMs first, then the exact search."""

        def find_hosts(vm: VM, limit: int) -> list[str]:
            return rank_hosts(self.state, vm, "spread", limit, candidates, self._get_exclusions(vm))

        best = self._place_best_fit(vms, candidates, {})
        if not best.unplaced or exceeds_free_capacity(
            self.state, [(vm, 1) for vm in vms], candidates
        ):
            return best
        if not all(find_hosts(vm, 1) for vm in vms if vm.name in best.unplaced):
            return best
        unplaced_first = sorted(vms, key=lambda vm: vm.name not in best.unplaced)
        retry = self._place_best_fit(unplaced_first, candidates, {})
        if not retry.unplaced:
            return retry
        result = self._exact_search.place_all(vms, find_hosts)
        if result.placements is None:
            best = min(best, retry, key=lambda outage: len(outage.unplaced))
            return replace(best, proven=result.proven)
        return self._place_best_fit(vms, candidates, result.placements)

    def _place_best_fit(
        self, vms: Sequence[VM], candidates: Mask, fixed_hosts: Mapping[str, str]
    ) -> Outage:
        """Place each VM on its host in `fixed_hosts`, or else on the best-fitting candidate."""
        state, restarts, unplaced = self.state, {}, {}
        with state.temporary_changes():
            for vm in vms:
                excluded = self._get_exclusions(vm)
                if (host := fixed_hosts.get(vm.name)) is None:
                    host = select_host(state, vm, "pack", candidates, excluded)
                else:
                    verify_host(state, vm, host)
                if host is None:
                    unplaced[vm.name] = filters.summarize_rejections(
                        state, vm, candidates, excluded
                    )
                else:
                    state.assign_vm(vm, host)
                    restarts[vm.name] = host
        return Outage((), restarts, unplaced, ())
