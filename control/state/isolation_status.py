"""Derives a VM's isolation status from its policy, its host and the agent's verdict."""

from corepair.control.state.records import HostRecord, Isolation, VMRecord
from corepair.placement.capacity import get_host_capacity
from corepair.placement.constraints import is_best_effort
from corepair.placement.model import Host


def compute_isolation_status(vm: VMRecord, record: HostRecord, host: Host) -> Isolation:
    """Only the verdict of a live agent yields `enforced`."""
    if not record.adopted:
        return "unprotected"
    if vm.policy.boundary not in get_host_capacity(host).boundaries:
        best_effort = is_best_effort(host, vm.policy.boundary, vm.policy.promised)
        return "unprotected" if best_effort else "violated"
    if record.agent != "live":
        return "unobserved"
    return vm.verdict or "pending"
