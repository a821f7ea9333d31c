"""The swap operator: two VMs exchange their hosts."""

from corepair.solver.planners.context import RebalanceContext


def try_swap(context: RebalanceContext, first_index: int, second_index: int) -> bool:
    """Swap two assigned VMs if both then fit. Otherwise the assignment is unchanged."""
    state = context.state
    first_host, second_host = map(state.assignment.item, (first_index, second_index))
    first_vm, second_vm = state.vms[first_index], state.vms[second_index]
    # Memory, and then the scalar form, reject most swaps before the state changes.
    memory_delta, free_memory_mb = second_vm.memory_mb - first_vm.memory_mb, state.free_memory_mb
    if abs(memory_delta) > free_memory_mb.item(first_host if memory_delta > 0 else second_host):
        return False
    for host_index, departing_vm, arriving_vm in (
        (first_host, first_vm, second_vm),
        (second_host, second_vm, first_vm),
    ):
        load = state.loads[host_index]
        load.remove_vm(departing_vm)
        cause = load.get_fit_failure_cause(arriving_vm)
        load.add_vm(departing_vm)
        if cause is not None:
            return False
    checkpoint = state.create_checkpoint()
    context.unassign_vms([first_index, second_index])
    for vm_index, host_index in (first_index, second_host), (second_index, first_host):
        if not context.fits_on_host(vm_index, host_index):
            state.restore_checkpoint(checkpoint)
            return False
        state.move_vm(vm_index, host_index)
    return True
