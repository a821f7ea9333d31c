"""A necessary condition for placing VMs: their total request fits the total free capacity."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from corepair.placement.cpu_cost import compute_min_threads, get_shared_domain
from corepair.placement.model import VM
from corepair.solver.filters import fits_within
from corepair.solver.state import ClusterState, Mask


def exceeds_free_capacity(
    state: ClusterState, vm_counts: Sequence[tuple[VM, int]], hosts: Mask
) -> bool:
    """Whether the VMs need more of some resource class than `hosts` have free in total."""
    hosts = hosts & (state.max_memory_mb > 0)
    if not hosts.any():
        return True
    request = sum(
        np.array(state.build_request_row(vm), np.float64) * count for vm, count in vm_counts
    )
    if not fits_within(np.asarray(request), state.free[hosts].sum(axis=0)):
        return True

    # The request rows omit cores, whose cost depends on the host. Bound them in threads.
    widths = [int(width) for width in set(state.width[hosts].tolist())]
    threads_by_domain = Counter[str | None]()
    for vm, count in vm_counts:
        if not vm.dedicated:
            threads_by_domain[get_shared_domain(vm)] += compute_min_threads(vm, widths) * count
    # A stranded thread is usable only by VMs of its own trust domain.
    for domain, threads in threads_by_domain.items():
        if domain is not None and (idle_threads := state.get_idle_threads(domain)) is not None:
            threads_by_domain[domain] = max(threads - int(idle_threads[hosts].sum()), 0)
    return bool(threads_by_domain.total() > (state.free_cores * state.width)[hosts].sum())
