"""Translates Nova's hypervisors, servers and server groups into hosts, VMs and groups."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from corepair.agents.nova.flavors import parse_requirements
from corepair.agents.nova.protocol import ServerGroup
from corepair.control.openstack.nova.queries import ComputeNode
from corepair.control.openstack.nova.records import (
    ComputeService,
    Inventory,
    Server,
    ServerGroupRecord,
)
from corepair.control.state.records import VMSpec, VMState
from corepair.placement.model import Group, Host, HostState

AGGREGATE_TRAIT_PREFIX = "aggregate:"
"""Each host of an aggregate has this prefix plus the aggregate's name as a trait."""
DOMAIN_KEY = "corepair:migration_domain"
"""Aggregate metadata key that replaces the CPU model as the hosts' migration domain."""

_SYNCED_TRAIT_PREFIXES = ("CUSTOM_", "HW_CPU_")
"""Other traits describe Nova's driver or a device, and are left to Nova's scheduler."""
_MOVABLE_VM_STATES = ("active", "paused", "suspended", "stopped", "error")
"""`placement.mobility` decides for these. Nova moves no rescued, resized or shelved server."""
_POWER_STATE_RUNNING = 1
_STATES: Mapping[str | None, VMState] = {
    "building": "held",
    "active": "running",
    "rescued": "running",
    "paused": "paused",
    "suspended": "suspended",
    "error": "error",
}


def is_nova_trait(trait: str) -> bool:
    return trait.startswith((*_SYNCED_TRAIT_PREFIXES, AGGREGATE_TRAIT_PREFIX))


def translate_host_state(service: ComputeService) -> HostState:
    if service.state != "up":
        return "down"
    return "active" if service.status == "enabled" else "maintenance"


def count_allocatable_threads(node: ComputeNode) -> tuple[int, int]:
    """The shared (VCPU) and dedicated (PCPU) threads available to VMs, before overcommit."""
    shared, pinned = (
        node.inventories.get(resource_class, Inventory()) for resource_class in ("VCPU", "PCPU")
    )
    return max(shared.total - shared.reserved, 0), max(pinned.total - pinned.reserved, 0)


def apply_thread_inventory(host: Host, hardware: Host, shared: int, pinned: int) -> Host:
    """Convert Placement's thread counts to cores. Threads outside them become reserved cores."""
    cores, threads_per_core, single_cores = (
        hardware.cores,
        hardware.threads_per_core,
        hardware.single_cores,
    )
    reserved_threads = max(
        (cores - single_cores) * threads_per_core + single_cores - shared - pinned, 0
    )
    reserved = min(-(-reserved_threads // threads_per_core), cores)
    dedicated = min(pinned // threads_per_core, cores - reserved)
    if (host.cores, host.reserved_cores, host.dedicated_cores) == (cores, reserved, dedicated):
        return host
    return replace(host, cores=cores, reserved_cores=reserved, dedicated_cores=dedicated)


def translate_host(name: str, node: ComputeNode, service: ComputeService) -> Host:
    shared, pinned, memory = (
        node.inventories.get(resource_class, Inventory())
        for resource_class in ("VCPU", "PCPU", "MEMORY_MB")
    )
    topology = node.hypervisor.cpu_info.get("topology") or {}
    # Only a host that is known to lack siblings may count as isolating.
    threads_per_core = _parse_count(topology.get("threads")) or 2
    if "HW_CPU_HYPERTHREADING" in node.traits:
        threads_per_core = max(threads_per_core, 2)
    traits = {trait for trait in node.traits if trait.startswith(_SYNCED_TRAIT_PREFIXES)}
    host = Host(
        name,
        -(-(shared.total + pinned.total) // threads_per_core),
        memory.total,
        "process" if threads_per_core == 1 else "host",
        threads_per_core=threads_per_core,
        reserved_memory_mb=min(memory.reserved, memory.total),
        cpu_ratio=_round_allocation_ratio(shared),
        memory_ratio=_round_allocation_ratio(memory),
        state=translate_host_state(service),
        zone=service.zone,
        traits=frozenset(
            traits | {AGGREGATE_TRAIT_PREFIX + aggregate.name for aggregate in node.aggregates}
        ),
        migration_domain=_get_migration_domain(node),
    )
    return apply_thread_inventory(host, host, *count_allocatable_threads(node))


def _parse_count(value: Any) -> int:
    return int(value) if str(value).isdecimal() else 0


def _round_allocation_ratio(inventory: Inventory) -> Decimal:
    """Placement stores a float, which MySQL keeps to six digits."""
    rounded = Decimal(f"{inventory.allocation_ratio:.6g}").normalize()
    return rounded + 0  # Writes 1E+1 as 10.


def _get_migration_domain(node: ComputeNode) -> str | None:
    configured_domains = sorted(
        {a.metadata[DOMAIN_KEY] for a in node.aggregates if DOMAIN_KEY in a.metadata}
    )
    cpu = node.hypervisor.cpu_info
    return (
        " ".join(configured_domains or [str(cpu[key]) for key in ("arch", "model") if cpu.get(key)])
        or None
    )


def restrict_to_cell(host: Host, cell: str | None) -> Host:
    """Add `cell` to the migration domain, as a live migration cannot cross cells."""
    return replace(host, migration_domain=f"{host.migration_domain or 'hosts'} in cell {cell}")


def translate_group(group: ServerGroup) -> Group:
    soft = group.policy.startswith("soft-")
    if group.policy.endswith("anti-affinity"):
        return Group(group.id, "anti-affinity", max_per_scope=group.max_per_host, soft=soft)
    return Group(group.id, "affinity", soft=soft)


def translate_groups(
    records: Iterable[ServerGroupRecord],
) -> tuple[dict[str, Group], dict[str, str]]:
    """The groups that have members, and the group of each member."""
    groups, membership = {}, {}
    for record in records:
        if record.members:
            limit = record.rules.get("max_server_per_host", 1)
            groups[record.id] = translate_group(ServerGroup(record.id, record.policy, limit))
            membership.update(dict.fromkeys(record.members, record.id))
    return groups, membership


def consumes_capacity(server: Server) -> bool:
    """True also for stopped, suspended and soft-deleted servers, and shelved ones not offloaded."""
    offloaded = server.vm_state == "shelved_offloaded" and server.task_state != "spawning"
    return server.host is not None and not server.is_deleted and not offloaded


def translate_vm_state(server: Server) -> VMState:
    if server.vm_state == "shelved_offloaded":
        return "held" if consumes_capacity(server) else "shelved"
    if server.vm_state == "resized" and server.power_state == _POWER_STATE_RUNNING:
        return "running"
    return _STATES.get(server.vm_state, "stopped")


def translate_server(
    server: Server, host: Host | None, groups: tuple[str, ...], pinned: bool
) -> tuple[VMSpec, str | None]:
    """The spec of `server`, which must have a flavor, and a warning if its boundary is invalid."""
    flavor = server.flavor
    assert flavor is not None
    extra_specs = flavor.extra_specs or {}
    image_properties = getattr(server.image, "properties", None)
    requirements = parse_requirements(
        extra_specs, server.scheduler_hints or {}, pinned, image_properties
    )
    traits = frozenset(k.removeprefix("trait:") for k, v in extra_specs.items() if v == "required")
    zone = server.pinned_availability_zone
    spec = VMSpec(
        server.id,
        server.tenant_id,
        flavor.vcpus,
        flavor.ram,
        requirements.boundary,
        groups=groups,
        zone=(server.zone if zone == "" else zone) or None,
        # Other required traits belong to a device or a storage pool, not to a host.
        traits=traits & host.traits if host else frozenset(),
        movable=server.vm_state in _MOVABLE_VM_STATES and not requirements.passthrough,
        live_migratable=requirements.live_migratable,
        evacuable=requirements.evacuable,
        dedicated=requirements.dedicated,
        emulator_thread=requirements.emulator_thread,
        flavor=flavor.original_name,
    )
    warning = (
        requirements.boundary_error
        and f"server {server.id} counts as {requirements.boundary}: {requirements.boundary_error}"
    )
    return spec, warning
