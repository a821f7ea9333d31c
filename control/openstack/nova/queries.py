"""Read-only queries of Nova and Placement, with pagination."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import attrgetter
from typing import TypeVar

from corepair.control.openstack.nova.client import CloudClient, CloudError
from corepair.control.openstack.nova.records import (
    Action,
    Aggregate,
    Allocation,
    ComputeService,
    Hypervisor,
    Inventory,
    Migration,
    Server,
    ServerGroupRecord,
    ServerUsage,
    TenantUsage,
)
from corepair.placement.formatting import format_truncated_list

T = TypeVar("T")

MAX_CONCURRENT_PLACEMENT_REQUESTS = 4


@dataclass(frozen=True, slots=True)
class ComputeNode:
    """A hypervisor with its Placement inventories and traits, and its aggregates."""

    hypervisor: Hypervisor
    inventories: dict[str, Inventory]
    traits: frozenset[str] = frozenset()
    aggregates: tuple[Aggregate, ...] = ()
    pinned_server_ids: frozenset[str] = frozenset()
    """The servers with a PCPU allocation on this node."""


@dataclass(slots=True)
class ComputeNodes:
    by_host: dict[str, ComputeNode] = field(default_factory=dict)
    bare_metal_hosts: set[str] = field(default_factory=set)
    """The hosts whose nodes are Ironic's."""
    notes: list[str] = field(default_factory=list)


def read_services(cloud: CloudClient) -> dict[str, ComputeService]:
    query = {"binary": "nova-compute"}
    services = cloud.get_resource("/os-services", "services", list[ComputeService], query)
    return {service.host: service for service in services}


def read_aggregates(cloud: CloudClient) -> list[Aggregate]:
    return cloud.get_resource("/os-aggregates", "aggregates", list[Aggregate])


def read_compute_nodes(cloud: CloudClient) -> ComputeNodes:
    aggregates = defaultdict(list)
    for aggregate in read_aggregates(cloud):
        for host in aggregate.hosts or ():
            aggregates[host].append(aggregate)
    nodes = ComputeNodes()
    hypervisors, unlisted_hosts = _read_hypervisors(cloud)
    if unlisted_hosts:
        nodes.notes.append(
            f"Nova lists no hypervisor for {format_truncated_list(unlisted_hosts)}: "
            "run nova-manage cell_v2 discover_hosts, or delete the compute service"
        )
    hypervisor_counts = Counter(hypervisor.service.host for hypervisor in hypervisors)

    def add_skip_note(hypervisor: Hypervisor, reason: str) -> None:
        name, host = hypervisor.hypervisor_hostname, hypervisor.service.host
        nodes.notes.append(f"hypervisor {name} of {host} is left out: {reason}")

    supported = []
    for hypervisor in hypervisors:
        if hypervisor.hypervisor_type == "ironic":
            nodes.bare_metal_hosts.add(hypervisor.service.host)
        elif hypervisor_counts[hypervisor.service.host] > 1:
            add_skip_note(hypervisor, "that host has several")
        else:
            supported.append(hypervisor)
    with ThreadPoolExecutor(MAX_CONCURRENT_PLACEMENT_REQUESTS) as pool:
        results = pool.map(
            lambda h: _read_compute_node(cloud, h, tuple(aggregates[h.service.host])), supported
        )
        for hypervisor, node in zip(supported, results, strict=True):
            if node is None:
                add_skip_note(hypervisor, "Placement has no inventory of it")
            else:
                nodes.by_host[hypervisor.service.host] = node
    return nodes


def _read_hypervisors(cloud: CloudClient) -> tuple[list[Hypervisor], list[str]]:
    """Returns the hypervisors, and the compute hosts that have none."""
    path, key = "/os-hypervisors/detail", "hypervisors"
    by_id = {
        hypervisor.id: hypervisor
        for hypervisor in cloud.list_resources(path, key, Hypervisor, get_marker=attrgetter("id"))
    }
    hosts = read_services(cloud).keys()

    def list_missing_hosts() -> list[str]:
        return sorted(hosts - {hypervisor.service.host for hypervisor in by_id.values()})

    # A page of only unmapped hypervisors is empty and gives no marker. A search is not paged.
    for host in list_missing_hosts():
        query = {"hypervisor_hostname_pattern": host.partition(".")[0]}
        try:
            matches = cloud.get_resource(path, key, list[Hypervisor], query)
        except CloudError as error:
            if error.status not in (400, 404):
                raise
        else:
            by_id.update((hypervisor.id, hypervisor) for hypervisor in matches)
    return list(by_id.values()), list_missing_hosts()


def _read_compute_node(
    cloud: CloudClient, hypervisor: Hypervisor, aggregates: tuple[Aggregate, ...]
) -> ComputeNode | None:
    def read_provider_data(name: str, body_type: type[T]) -> T:
        path = f"/resource_providers/{hypervisor.id}/{name}"
        return cloud.get_resource(path, name, body_type, service="placement")

    try:
        inventories = read_provider_data("inventories", dict[str, Inventory])
    except CloudError as error:
        if error.status != 404:
            raise
        return None
    if "MEMORY_MB" not in inventories:
        return None
    # An image can request dedicated CPUs too, and only the allocation shows that.
    allocations = (
        read_provider_data("allocations", dict[str, Allocation]) if "PCPU" in inventories else {}
    )
    pinned = frozenset(
        name for name, allocation in allocations.items() if "PCPU" in allocation.resources
    )
    return ComputeNode(
        hypervisor,
        inventories,
        frozenset(read_provider_data("traits", list[str])),
        aggregates,
        pinned,
    )


def read_servers(cloud: CloudClient, since_ms: int | None = None) -> Iterator[Server]:
    """Yield every server or, with `since_ms`, those updated or deleted since that time."""
    # The default list omits soft-deleted servers, which still consume capacity.
    queries = [{}, {"deleted": "true", "status": "SOFT_DELETED"}]
    if since_ms is not None:
        queries = [{"changes-since": _format_timestamp(since_ms) + "Z"}]
    for query in queries:
        yield from cloud.list_resources(
            "/servers/detail", "servers", Server, {"all_tenants": "1", **query}, _get_server_marker
        )


def _get_server_marker(server: Server) -> str | None:
    """Nova cannot resolve a marker in a cell that is down, and lists such servers first."""
    return None if server.status == "UNKNOWN" else server.id


def read_server(cloud: CloudClient, name: str) -> Server:
    """Nova's itemNotFound fault yields a server with the status DELETED."""
    try:
        return cloud.get_resource(f"/servers/{name}", "server", Server)
    except CloudError as error:
        if error.fault != "itemNotFound":
            raise
        return Server(name, "DELETED")


def read_groups(cloud: CloudClient, known_ids: Iterable[str] = ()) -> list[ServerGroupRecord]:
    """Paginates by offset, because Nova truncates this list without a `next` link.

    A deletion between two pages skips a group, so `known_ids` that are missing are read by id.
    """
    groups: dict[str, ServerGroupRecord] = {}
    offset = 0
    while page := cloud.get_resource(
        "/os-server-groups",
        "server_groups",
        list[ServerGroupRecord],
        {"all_projects": "true", "offset": offset},
    ):
        groups.update((group.id, group) for group in page)
        offset += len(page)
    for group_id in set(known_ids) - groups.keys():
        try:
            path = f"/os-server-groups/{group_id}"
            groups[group_id] = cloud.get_resource(path, "server_group", ServerGroupRecord)
        except CloudError as error:
            if error.status != 404:
                raise
    return list(groups.values())


def read_migrations(cloud: CloudClient, server: str) -> list[Migration]:
    """Newest first."""
    query = {"instance_uuid": server}
    migrations = cloud.list_resources(
        "/os-migrations", "migrations", Migration, query, attrgetter("uuid")
    )
    return sorted(
        migrations, key=lambda migration: (migration.created_at, migration.id), reverse=True
    )


def read_actions(cloud: CloudClient, server: str, since_ms: int) -> list[Action]:
    """Oldest first."""
    path, query = (
        f"/servers/{server}/os-instance-actions",
        {"changes-since": _format_timestamp(since_ms)},
    )
    return list(cloud.list_resources(path, "instanceActions", Action, query))[::-1]


def read_usage(cloud: CloudClient, start_ms: int, end_ms: int) -> Iterator[ServerUsage]:
    """Each server's hours as Nova counts them: from launch to deletion, at its current flavor."""
    query = {
        "start": _format_timestamp(start_ms),
        "end": _format_timestamp(end_ms),
        "detailed": "1",
    }
    tenants = cloud.list_resources(
        "/os-simple-tenant-usage",
        "tenant_usages",
        TenantUsage,
        query,
        lambda tenant: tenant.server_usages[-1].vm,
    )
    # Pages are grouped by tenant, so that marker may precede servers that were already listed.
    yield from {usage.vm: usage for tenant in tenants for usage in tenant.server_usages}.values()


def _format_timestamp(timestamp_ms: int) -> str:
    return datetime.fromtimestamp(timestamp_ms / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")
