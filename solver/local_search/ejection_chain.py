"""Assigns unassigned VMs, evicting others where no host has free capacity.

See Glover, "Ejection chains, reference structures and alternating path methods for traveling
salesman problems", Discrete Applied Mathematics 65, 1996.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np

from corepair.solver.local_search.driver import Outcome, stop_after_failures, stop_when
from corepair.solver.local_search.eviction import Evictor
from corepair.solver.local_search.relocate import revert_redundant_migrations
from corepair.solver.local_search.weights import list_additive_columns
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.state import CORES, DEDICATED_CORES

HostChooser = Callable[[int], int | None]
"""Returns the best host on which an unassigned VM fits, or None."""


class EjectionChain:
    def __init__(self, context: RebalanceContext) -> None:
        self.context = context

    @cached_property
    def evictor(self) -> Evictor:
        return Evictor(self.context)

    def assign_vms(
        self, vm_indexes: Iterable[int], choose_host: HostChooser, max_failures: int = 0
    ) -> list[int]:
        """Assign VMs in order of decreasing size. Returns the VMs that end up unassigned.

        Stops after `max_failures` consecutive evictions that do not reduce the unassigned size.
        """
        context, state, sizes = self.context, self.context.state, self.context.weights.sizes
        queue: list[int] = []
        infeasible_vms: list[int] = []

        def try_assign(vm_index: int) -> bool:
            if (host_index := choose_host(vm_index)) is not None:
                state.move_vm(vm_index, host_index)
            return host_index is not None

        def assign_or_enqueue(indexes: Iterable[int]) -> float:
            for vm_index in sorted(indexes, key=lambda index: (-sizes.item(index), index)):
                if context.budget.is_exhausted() or not try_assign(vm_index):
                    queue.append(vm_index)
            return sum(map(sizes.item, queue))

        min_queue_size = assign_or_enqueue(vm_indexes)

        def evict_for_next_vm() -> Outcome:
            nonlocal min_queue_size
            vm_index = queue.pop(0)
            evicted_vms = [] if try_assign(vm_index) else self.evictor.insert_vm(vm_index)
            if evicted_vms is None:
                infeasible_vms.append(vm_index)
            if (queue_size := assign_or_enqueue(evicted_vms or ())) >= min_queue_size - 1e-9:
                return Outcome.REJECTED
            min_queue_size = queue_size
            return Outcome.IMPROVED

        context.search.run(
            {"evict": evict_for_next_vm},
            stop_when(lambda: not queue),
            stop_after_failures(min(max_failures, len(state.vms) // 2 + 4)),
            lambda progress: not progress.consecutive_failures and self._exceeds_capacity(queue),
        )
        return infeasible_vms + queue

    def _exceeds_capacity(self, vm_indexes: list[int]) -> bool:
        """Whether the VMs request more than the sum of the open hosts' free capacity."""
        context, state = self.context, self.context.state

        sum_available = partial(context.sum_available, hosts=context.open_hosts)
        stranded_cores = -np.minimum(state.get_free_single_cores(False), 0) / state.width
        cores = sum_available(CORES) + sum_available(DEDICATED_CORES)
        cores += stranded_cores[context.open_hosts].sum()
        return np.floor(context.weights.min_cores[vm_indexes]).sum() > cores or any(
            state.requests[vm_indexes, column].sum() > sum_available(column)
            for column in list_additive_columns(state)
        )

    def try_reassign(
        self, vm_indexes: list[int], choose_host: HostChooser, max_failures: int
    ) -> bool:
        """Reassign all of the VMs within the move limit, or change nothing."""
        context, state = self.context, self.context.state
        checkpoint = state.create_checkpoint()
        context.unassign_vms(vm_indexes)
        if context.check_move_limit() and not self.assign_vms(
            vm_indexes, choose_host, max_failures
        ):
            changed_vms = state.list_changed_vms(checkpoint)
            if len(changed_vms) > len(vm_indexes):
                self.evictor.reset_penalties()
                revert_redundant_migrations(context, changed_vms)
            if context.check_move_limit():
                return True
        state.restore_checkpoint(checkpoint)
        return False
