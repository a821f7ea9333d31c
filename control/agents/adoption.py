"""Host adoption, with a preview of the effect of isolation on each host's VMs."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from dataclasses import replace as replace_fields

from sqlalchemy import Connection

from corepair.agents.protocol import AgentReport, VMReport
from corepair.control.agents.repository import read_agents
from corepair.control.errors import Problem
from corepair.control.inventory.hosts import get_host_record
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import AgentState, remove_isolation, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.capacity import HostLoad, get_host_capacity
from corepair.placement.constraints import is_best_effort
from corepair.placement.model import VM, Host, HostBoundary
from corepair.placement.resources import get_unit_name
from corepair.placement.throughput import estimate_host_throughput


@dataclass(frozen=True, slots=True)
class AdoptionPreview:
    host: str
    adopted: bool
    """Whether the host was adopted before this request."""
    agent: AgentState
    boundary: HostBoundary
    vms: int
    unknown_vms: int
    """The number of `vms` that only the agent reports. Each would get its own cookie."""
    cores: int
    """Allocatable cores, after `cpu_ratio`."""
    cores_before: int
    cores_after: int
    stranded_threads: int
    throughput: tuple[float, float, float]
    """Modelled low, expected and high throughput, relative to that without isolation."""
    refusals: tuple[str, ...]


def find_unknown_vms(cache: FleetCache, host: str, report: AgentReport | None) -> list[VMReport]:
    """The VMs in `report` that the service has no record of on `host`."""
    known_vms = cache.vms_by_host.get(host, {})
    keys = {vm.key for vm in known_vms.values()}
    return (
        [vm for vm in report.vms if vm.name not in known_vms and vm.name not in keys]
        if report
        else []
    )


def _compute_load(host: Host, vms: Iterable[VM]) -> HostLoad:
    load = HostLoad(get_host_capacity(host))
    for vm in vms:
        load.add_vm(vm)
    return load


def _preview_host(cache: FleetCache, name: str, report: AgentReport | None) -> AdoptionPreview:
    record, host = get_host_record(cache, name), cache.get_host(name)
    known_vms = [vm.get_vm_on_host(name) for vm in cache.vms_by_host[name].values()]
    unknown_vms = [
        VM(vm.name, vm.tenant or "", max(vm.vcpus, 1), vm.memory_mb, "vm")
        for vm in find_unknown_vms(cache, name, report)
    ]
    vms = known_vms + unknown_vms
    unprotected_vms = [remove_isolation(vm) for vm in vms]
    before, after = _compute_load(host, unprotected_vms), _compute_load(host, vms)
    refusals = [
        f"it would be overfull: {shortage.used:,} of {shortage.capacity:,} "
        + get_unit_name(shortage.resource_class)
        for shortage in after.list_exceeded_limits()
    ]
    unserved = [
        vm
        for vm in known_vms
        if vm.boundary not in after.capacity.boundaries
        and not is_best_effort(host, vm.boundary, vm.promised)
    ]
    if unserved:
        refusals.append(
            f"it cannot keep the boundary of {len(unserved)} of its VMs, such as "
            f"{unserved[0].name} ({unserved[0].boundary})"
            + ("; it has no agent" if record.agent == "none" else "")
        )
    if cache.lacks_measurement(record):
        refusals.append("no agent has measured it, so it would serve no promised VM")
    if record.agent == "silent":
        refusals.append("its agent is silent, so what runs on it is not known")
    if report is not None and host.boundary == "vm":
        refusals += report.host.conflicts
        refusals += [
            finding.summary for finding in report.host.findings if finding.code == "sched_ext"
        ]
    throughput = (1.0, 1.0, 1.0)
    if host.boundary == "vm" and vms:
        baseline = estimate_host_throughput(replace_fields(host, boundary="host"), unprotected_vms)
        throughput = estimate_host_throughput(host, vms).compute_ratio_to(baseline)
    return AdoptionPreview(
        host=name,
        adopted=record.adopted,
        agent=record.agent,
        boundary=host.boundary,
        vms=len(vms),
        unknown_vms=len(unknown_vms),
        cores=after.capacity.shared.cores + after.capacity.dedicated.cores,
        cores_before=before.shared.cores + before.dedicated.cores,
        cores_after=after.shared.cores + after.dedicated.cores,
        stranded_threads=after.stranded_threads,
        throughput=throughput,
        refusals=tuple(refusals),
    )


def preview_adoption(
    connection: Connection, cache: FleetCache, hosts: Sequence[str]
) -> list[AdoptionPreview]:
    agents = read_agents(connection, hosts)
    return [
        _preview_host(cache, name, agents[name].report if name in agents else None)
        for name in dict.fromkeys(hosts)
    ]


def adopt_hosts(
    transaction: FleetTransaction, hosts: Sequence[str], *, override: bool = False
) -> list[AdoptionPreview]:
    """Atomic over `hosts`. Refusals of a host that is already adopted are ignored."""
    previews = preview_adoption(transaction.connection, transaction.cache, hosts)
    unadopted = [preview for preview in previews if not preview.adopted]
    if not override and (refused := [preview for preview in unadopted if preview.refusals]):
        suffix = f" (and {len(refused) - 1} more hosts)" if len(refused) > 1 else ""
        raise Problem(
            "adoption_refused",
            f'"{refused[0].host}"{suffix}: {refused[0].refusals[0]}. Fix that, or override.',
            previews=[asdict(preview) for preview in previews],
        )
    for preview in unadopted:
        transaction.put_host(replace(transaction.cache.hosts[preview.host], adopted=True))
        transaction.add_audit_entry("host.adopt", preview.host, overridden=preview.refusals)
    return previews


def disown_hosts(transaction: FleetTransaction, hosts: Sequence[str]) -> None:
    """The agents stop enforcing. Cookies remain until `corepair-agent release`."""
    for name in hosts:
        if (record := get_host_record(transaction.cache, name)).adopted:
            transaction.put_host(replace(record, adopted=False))
            transaction.add_audit_entry("host.disown", name)
