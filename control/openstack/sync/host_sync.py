"""Updates the service's hosts from Nova's hypervisors. Never deletes a host."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from corepair.control.inventory.hosts import declare_host
from corepair.control.openstack import translation
from corepair.control.openstack.connection import get_host_detail
from corepair.control.openstack.nova.queries import ComputeNode
from corepair.control.openstack.nova.records import ComputeService
from corepair.control.scheduling import cpu_pools
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import HostRecord
from corepair.control.state.records import replace as replace_record
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.errors import InputError
from corepair.placement.host_names import HostNameResolver
from corepair.placement.model import Host


def sync_host_states(transaction: FleetTransaction, services: Mapping[str, ComputeService]) -> None:
    for record, host in find_changed_hosts(transaction.cache, services):
        declare_host(transaction, host, record.origin)


def find_changed_hosts(
    cache: FleetCache, services: Mapping[str, ComputeService]
) -> list[tuple[HostRecord, Host]]:
    """Hosts whose service has changed state, or whose cores or dedicated pool have changed."""
    changed = []
    for record in cache.hosts.values():
        service, host = services.get(get_host_detail(record, "service") or ""), record.declared
        if service is None or service.status == "UNKNOWN" or record.details is None:
            continue
        if record.measured is not None:
            host = translation.apply_thread_inventory(
                host, cache.get_host(record.name), *record.details["threads"]
            )
        if cpu_pools.has_no_pcpu_inventory(record):
            host = _resize_dedicated_pool(cache, host)
        if host.state != (state := translation.translate_host_state(service)):
            host = replace(host, state=state)
        if host != record.declared:
            changed.append((record, host))
    return changed


def _resize_dedicated_pool(cache: FleetCache, declared: Host) -> Host:
    record = replace_record(cache.hosts[declared.name], declared=declared)
    cores = cpu_pools.count_dedicated_cores(
        record.host, cpu_pools.list_vms_if_any_dedicated(cache, record.name)
    )
    return replace(declared, dedicated_cores=cores)


def sync_compute_nodes(
    transaction: FleetTransaction,
    nodes: Mapping[str, ComputeNode],
    services: Mapping[str, ComputeService],
) -> list[str]:
    """Create or update a host for each of `nodes`, and return warnings for the operator."""
    cache, notes = transaction.cache, []
    several_cells = (
        len({get_host_detail(record, "cell") for record in cache.hosts.values()} - {None}) > 1
    )
    for nova_name, name in _match_host_names(cache, nodes).items():
        service, node, existing = services.get(nova_name), nodes[nova_name], cache.hosts.get(name)
        if service is None or service.status == "UNKNOWN":
            continue
        host, threads = (
            translation.translate_host(name, node, service),
            translation.count_allocatable_threads(node),
        )
        if existing is not None and existing.measured is not None:
            host = translation.apply_thread_inventory(host, existing.host, *threads)
        if existing is not None:
            host = _merge_operator_fields(host, existing)
        if existing is not None and not threads[1]:
            host = _resize_dedicated_pool(cache, host)
        if several_cells:
            host = translation.restrict_to_cell(
                host, (existing and get_host_detail(existing, "cell")) or "unknown"
            )
        hypervisor = node.hypervisor.hypervisor_hostname
        details = {"service": nova_name, "hypervisor": hypervisor, "threads": list(threads)}
        try:
            declare_host(
                transaction, host, "nova", ((existing and existing.details) or {}) | details
            )
        except InputError as error:
            notes.append(f"host {nova_name} was not updated: {error}")
    for record in list(cache.hosts.values()):
        if get_host_detail(record, "service") is None:
            notes.append(f"host {record.name} matches no hypervisor in Nova")
        elif get_host_detail(record, "service") not in services:
            notes.append(f"host {record.name} is no longer in Nova, and counts as down")
            declare_host(transaction, replace(record.declared, state="down"), "nova")
    return notes


def _match_host_names(cache: FleetCache, nodes: Mapping[str, ComputeNode]) -> dict[str, str]:
    """Map Nova's host names to the fleet's. An agent or a file may have used an alias first."""
    synced = {get_host_detail(record, "service"): name for name, record in cache.hosts.items()}
    unsynced_names = HostNameResolver(
        name for name, record in cache.hosts.items() if not get_host_detail(record, "service")
    )
    matches = {
        name: synced.get(name)
        or unsynced_names.resolve_name(name)
        or unsynced_names.resolve_name(node.hypervisor.hypervisor_hostname)
        for name, node in nodes.items()
    }
    match_counts = Counter(matches.values())
    return {
        name: fleet_name if fleet_name and match_counts[fleet_name] == 1 else name
        for name, fleet_name in matches.items()
    }


def _merge_operator_fields(host: Host, existing: HostRecord) -> Host:
    """Keep the fields that Nova has no data for: rack, CPU leaks and core scheduling."""
    if existing.origin == "agent":
        return host
    declared = existing.declared
    own_traits = {trait for trait in declared.traits if not translation.is_nova_trait(trait)}
    return replace(
        host,
        boundary="vm" if (declared.boundary, host.boundary) == ("vm", "host") else host.boundary,
        smt_leaks=declared.smt_leaks,
        mitigated=declared.mitigated,
        rack=declared.rack,
        traits=host.traits | own_traits,
    )


def resize_dedicated_pools(transaction: FleetTransaction) -> None:
    """Resize the dedicated pool of each host without PCPU inventory to fit its current VMs."""
    for record in list(filter(cpu_pools.has_no_pcpu_inventory, transaction.cache.hosts.values())):
        if (host := _resize_dedicated_pool(transaction.cache, record.declared)) != record.declared:
            declare_host(transaction, host, record.origin)
