"""Gives each step the reason that the plan shows for it."""

from collections.abc import Sequence

from corepair.placement.checker import Violation
from corepair.placement.plan import Move
from corepair.solver.migration.ordering import MigrationStep
from corepair.solver.planners.context import RebalanceContext


class MoveExplainer:
    """The assignment must be the result of `steps`. `violations` are those before the plan."""

    def __init__(
        self,
        context: RebalanceContext,
        steps: Sequence[MigrationStep],
        violations: Sequence[Violation],
    ) -> None:
        self._context, self._state = context, context.state
        self._violation_messages = {
            name: violation.message for violation in reversed(violations) for name in violation.vms
        }
        self._used_hosts, self._drained_hosts = context.state.used, set(context.request.hosts)
        self._largest_arrivals = {
            step.target: context.state.vms[step.vm_index].name
            for step in sorted(steps, key=lambda step: context.vm_memory_mb.item(step.vm_index))
            if step.unblocked_vm is None
        }

    def build_move(self, step: MigrationStep) -> Move:
        source, target = self._state.hosts[step.source], self._state.hosts[step.target]
        vm_name = self._state.vms[step.vm_index].name
        if source.state == "down":
            reason = f"restarts there, because {source.name} is down"
            return Move(vm_name, source.name, target.name, reason, "evacuate")
        return Move(vm_name, source.name, target.name, self._describe_reason(step))

    def _describe_reason(self, step: MigrationStep) -> str:
        state, vm, goal = self._state, self._state.vms[step.vm_index], self._context.request.goal
        origin = state.origin.item(step.vm_index)
        if step.unblocked_vm is not None:
            return f"waits on a spare host, so that {state.vms[step.unblocked_vm].name} can move"
        if vm.host in self._drained_hosts:
            return f"drains {vm.host}"
        if vm.name in self._violation_messages:
            return self._violation_messages[vm.name]
        if goal == "consolidate" and not self._used_hosts[origin]:
            return f"empties {vm.host}"
        if goal == "balance":
            return f"balances the core demand of {vm.host} and {state.host_names[step.target]}"
        if goal in ("pair", "consolidate") and (pairing := self._describe_pairing(step)):
            return pairing + (f", which frees a core on {vm.host}" if goal != "pair" else "")
        if arrival := self._largest_arrivals.get(origin):
            return f"frees capacity on {vm.host} for {arrival}"
        return f"frees capacity on {vm.host}" if goal != "pair" else "recovers a stranded thread"

    def _describe_pairing(self, step: MigrationStep) -> str | None:
        vm, load = self._state.vms[step.vm_index], self._state.loads[step.target]
        domain, width = self._context.get_odd_domain(step.vm_index), load.capacity.width
        domain_vcpus = load.domains.get(domain or "", 0)
        if width > 1 and domain_vcpus > vm.vcpus and not domain_vcpus % width:
            partner = "another host-boundary VM" if domain == "host" else f"a VM of {vm.tenant}"
            return f"shares a core with {partner}"
        has_single_cores = width == 1 or self._state.hosts[step.target].single_cores
        if has_single_cores and vm.vcpus % 2 and self._context.request.goal == "pair":
            return "puts its unpaired thread on a core that has no sibling"
        return None
