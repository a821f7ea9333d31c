"""Estimates the throughput of the current placement under each isolation mode."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from corepair.placement.model import VM, Fleet, Host
from corepair.placement.throughput import ThroughputEstimate, Workload, estimate_host_throughput
from corepair.solver.analysis.isolation_modes import ISOLATION_MODES
from corepair.solver.analysis.restrictions import HostRestrictions


def compare_throughput(
    fleet: Fleet,
    restrictions: HostRestrictions,
    workload: Workload,
    utilization: float,
    progress: Callable[[str, float], None],
) -> tuple[dict[str, ThroughputEstimate], dict[str, ThroughputEstimate]]:
    """Return each host's current estimate, and the totals for `current` and for each mode."""
    residents: dict[str | None, list[VM]] = defaultdict(list)
    for vm in fleet.vms.values():
        residents[vm.host].append(vm)

    def estimate_host(host: Host, vms: list[VM]) -> ThroughputEstimate:
        return estimate_host_throughput(host, vms, workload, utilization)

    by_host = {}
    for name, host in fleet.hosts.items():
        sets_no_cookies = name in restrictions.not_adopted and host.boundary == "vm"
        effective_host = replace(host, boundary="host") if sets_no_cookies else host
        by_host[name] = estimate_host(effective_host, residents[name])
    by_mode = {"current": sum(by_host.values(), ThroughputEstimate())}
    for key, mode in ISOLATION_MODES.items():
        progress(mode.title, len(by_mode) / (len(ISOLATION_MODES) + 1))
        estimates = (
            estimate_host(mode.convert_host(host), [*map(mode.convert_vm, residents[name])])
            for name, host in fleet.hosts.items()
        )
        by_mode[key] = sum(estimates, ThroughputEstimate())
    return by_host, by_mode
