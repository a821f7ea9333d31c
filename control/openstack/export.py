"""Exports a cloud as a fleet. Needs only read access."""

from collections import defaultdict
from dataclasses import dataclass, replace

from corepair.control.openstack import translation
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient
from corepair.control.scheduling import cpu_pools
from corepair.control.state.records import EffectivePolicy, build_vm
from corepair.placement.model import Boundary, Fleet, HostBoundary


@dataclass(frozen=True, slots=True)
class FleetExport:
    fleet: Fleet
    notes: list[str]
    complete: bool
    """Whether every server that consumes capacity on a hypervisor is in the fleet."""


def export_fleet(
    cloud: CloudClient, host_boundary: HostBoundary, vm_boundary: Boundary
) -> FleetExport:
    """`host_boundary` applies to hosts with SMT, and `vm_boundary` to servers without one."""
    services, nodes = queries.read_services(cloud), queries.read_compute_nodes(cloud)
    hosts = {}
    for name in sorted(nodes.by_host.keys() & services.keys()):
        host = translation.translate_host(name, nodes.by_host[name], services[name])
        hosts[name] = replace(host, boundary=host_boundary) if host.boundary == "host" else host
    groups, membership = translation.translate_groups(queries.read_groups(cloud))
    vms, notes, skipped_count = {}, list(nodes.notes), 0
    residents = defaultdict(list)
    for server in queries.read_servers(cloud):
        if server.host in nodes.bare_metal_hosts or (
            server.is_known and not translation.consumes_capacity(server)
        ):
            continue
        if not server.is_known or server.host not in hosts:
            skipped_count += 1
            continue
        group_ids = (membership[server.id],) if server.id in membership else ()
        pinned = server.id in nodes.by_host[server.host].pinned_server_ids
        spec, boundary_warning = translation.translate_server(
            server, hosts[server.host], group_ids, pinned
        )
        boundary = spec.boundary or vm_boundary
        effective_policy = EffectivePolicy(boundary, boundary, traits=spec.traits)
        state = translation.translate_vm_state(server)
        vms[server.id] = build_vm(server.id, spec, effective_policy, server.host, state=state)
        residents[server.host].append(vms[server.id])
        if boundary_warning:
            notes.append(boundary_warning)
    for name, host in hosts.items():
        if not translation.count_allocatable_threads(nodes.by_host[name])[1]:
            cores = cpu_pools.count_dedicated_cores(host, residents[name])
            hosts[name] = replace(host, dedicated_cores=cores)
    unreachable_hosts = sorted(
        host for host, service in services.items() if service.status == "UNKNOWN"
    )
    if unreachable_hosts:
        notes.append(
            f"the cell of {len(unreachable_hosts)} hosts, such as {unreachable_hosts[0]}, "
            "did not respond"
        )
    if skipped_count:
        notes.append(
            f"{skipped_count} servers are left out: their cell or hypervisor could not be read"
        )
    return FleetExport(
        Fleet(hosts, vms, groups), notes, not skipped_count and not unreachable_hosts
    )
