"""The final pass over unplaced VMs: assign those that still fit, and explain the rejections."""

from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import get_vm_key
from corepair.placement.model import VM
from corepair.placement.rejections import RejectionSummary
from corepair.solver.budget import TimeBudget
from corepair.solver.construction.context import PackingContext
from corepair.solver.filters import summarize_rejections
from corepair.solver.host_selector import select_host
from corepair.solver.strategy import Strategy


class NotEvaluated(RejectionSummary):
    """No host rejected the VM: the search ended before it was evaluated."""

    def __str__(self) -> str:
        return "the search was stopped before it came to this VM"


def place_or_reject_remaining_vms(
    context: PackingContext, strategy: Strategy, budget: TimeBudget
) -> dict[str, RejectionSummary]:
    state, vms, not_evaluated = context.state, context.list_unassigned_vms(), NotEvaluated({})

    def get_cache_key(vm: VM) -> object:
        domain = get_shared_domain(vm)
        return get_vm_key(vm), vm.groups, domain if domain in idle_threads else None

    while vms:
        # An assignment changes the rejection counts and the idle threads, so the pass repeats.
        idle_threads, vm_count = context.find_idle_threads(), len(vms)
        rejections: dict[object, RejectionSummary] = {}
        for vm in sorted(vms, key=lambda vm: -vm.vcpus):
            if (key := get_cache_key(vm)) in rejections or budget.is_exhausted():
                continue
            if (host_name := select_host(state, vm, strategy)) is None:
                rejections[key] = summarize_rejections(state, vm)
            else:
                state.assign_vm(vm, host_name)
        if len(vms := context.list_unassigned_vms()) == vm_count or budget.is_exhausted():
            break
    return {vm.name: rejections.get(get_cache_key(vm), not_evaluated) for vm in vms}
