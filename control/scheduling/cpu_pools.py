"""Sizes the dedicated pool of a host that has no `cpu_dedicated_set`.

Such a host has no PCPU inventory, and Nova pins dedicated servers on its VCPU. Pinned cores
cannot be overcommitted, so they are taken out of the shared pool for as long as they are in use.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from corepair.control.scheduling.host_selection import NoHostFitsError
from corepair.control.state import records
from corepair.control.state.cache import FleetCache
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.capacity import HostLoad, get_host_capacity
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.cpu_cost import compute_core_cost
from corepair.placement.model import VM, Host

Result = TypeVar("Result")


def has_no_pcpu_inventory(record: records.HostRecord) -> bool:
    threads = (record.details or {}).get("threads")
    return threads is not None and not threads[1]


def count_dedicated_cores(host: Host, vms: Iterable[VM]) -> int:
    """The cores that the dedicated `vms` take, or every offered core if all `vms` are dedicated."""
    vms, offered_cores = list(vms), host.cores - host.reserved_cores
    pinned_vms = [vm for vm in vms if vm.dedicated]
    if not pinned_vms:
        return 0
    if len(pinned_vms) == len(vms):
        return offered_cores
    threads_per_core = get_host_capacity(host).width
    return min(sum(compute_core_cost(vm, threads_per_core)[0] for vm in pinned_vms), offered_cores)


def list_vms_if_any_dedicated(cache: FleetCache, host_name: str) -> list[VM]:
    """The VMs that consume capacity on `host_name`, or an empty list if none is dedicated."""
    residents = cache.vms_by_host[host_name].values()
    if not any(vm.spec.dedicated or (vm.move and vm.move.spec.dedicated) for vm in residents):
        return []
    return [record.get_vm_on_host(host_name) for record in residents]


def hold_with_pool_resize(
    transaction: FleetTransaction, vm: VM, candidates: Iterable[str], hold: Callable[[], Result]
) -> Result:
    """Call `hold`. If no host fits `vm`, resize one candidate's pools for it and call it again."""
    try:
        with transaction.open_savepoint():
            return hold()
    except NoHostFitsError:
        for record in list_resized_hosts(transaction.cache, vm, candidates):
            try:
                with transaction.open_savepoint():
                    transaction.put_host(record)
                    return hold()
            except NoHostFitsError:
                continue
        raise


def resize_pools_to_fit(host: Host, residents: Sequence[VM], vm: VM) -> Host | None:
    """`host` with its pools sized for `residents` and `vm`, or None if `vm` does not fit then."""
    resized = replace(host, dedicated_cores=count_dedicated_cores(host, [*residents, vm]))
    if get_ineligibility_cause(resized, vm):
        return None
    load = HostLoad(get_host_capacity(resized))
    for resident in residents:
        load.add_vm(resident)
    return None if load.get_fit_failure_cause(vm) else resized


def list_resized_hosts(
    cache: FleetCache, vm: VM, candidates: Iterable[str]
) -> list[records.HostRecord]:
    """The candidates that fit `vm` after a resize, those with the fewest other-pool VMs first."""
    ranked = []
    for name in filter(lambda name: has_no_pcpu_inventory(cache.hosts[name]), candidates):
        record, host = cache.hosts[name], cache.get_host(name)
        if not (vm.dedicated or host.dedicated_cores):
            continue
        other_vms = [
            v for v in cache.cluster_state.occupancy.residents[name].values() if v.name != vm.name
        ]
        resized = resize_pools_to_fit(host, other_vms, vm)
        if resized is not None and resized != host:
            declared = replace(record.declared, dedicated_cores=resized.dedicated_cores)
            other_pool_vm_count = sum(other.dedicated != vm.dedicated for other in other_vms)
            ranked.append((other_pool_vm_count, name, records.replace(record, declared=declared)))
    return [record for _, _, record in sorted(ranked)]
