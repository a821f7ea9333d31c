"""The fleet's security posture: what is enforced, what is exposed, and since when."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from corepair.agents.protocol import Finding
from corepair.control.agents.adoption import find_unknown_vms
from corepair.control.agents.heartbeat_monitor import read_mass_timeout_start
from corepair.control.agents.measurement import get_accepted_leaks
from corepair.control.agents.policy import build_vm_policy
from corepair.control.agents.reports import is_stricter
from corepair.control.agents.repository import AgentRecord, read_agents
from corepair.control.service import Service
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import AgentState, Isolation, VMRecord
from corepair.placement.capacity import get_host_capacity
from corepair.placement.leaks import Leak, assess_leaks, exclude_accepted
from corepair.placement.model import BOUNDARIES, Boundary, HostBoundary

MAX_NAMED_HOSTS = 20
_ISOLATION_BY_SEVERITY: tuple[Isolation, ...] = ("violated", "unobserved", "unprotected", "pending")

LIMITS = (
    '"Enforced" means that guests of different trust domains never run on one core together. '
    "Core scheduling does not keep the host kernel off a guest's sibling, so on a CPU that leaks "
    "between siblings, a guest can still read what the host kernel touches there. That is less "
    "than VMware's SCAv2 promises. Only SMT off protects the hypervisor on such a CPU."
)


@dataclass(frozen=True, slots=True)
class Acceptance:
    host: str
    finding: str
    status: str
    reason: str
    actor: str
    accepted_at: datetime
    in_effect: bool
    """False if the agent no longer reports the finding with this status."""


@dataclass(frozen=True, slots=True)
class HostPosture:
    host: str
    adopted: bool
    agent: AgentState
    agent_version: str | None
    enrolled_at: datetime | None
    seen_at: datetime | None
    boundary: HostBoundary | None
    """None for an enrolled host whose agent has not reported yet."""
    serves: list[Boundary]
    hypervisor_exposed: bool
    """A guest may be able to read what the host kernel touches on its core."""
    findings: list[Finding]
    cpu_findings: list[Leak] | None
    """The unaccepted findings. None if the agent is too old to list findings."""
    accepted_findings: list[Acceptance]
    unknown_vms: list[str]
    """Reported by the agent but not recorded on this host. Their usage is not counted."""
    repairs: int
    holds_newer_policy: bool
    would_loosen: list[str]
    """The VMs that the agent would loosen if an admin confirmed this database's policy."""


@dataclass(frozen=True, slots=True)
class IsolationSummary:
    vms: int
    by_boundary: dict[Boundary, int]
    oldest_since: datetime | None


@dataclass(frozen=True, slots=True)
class ExposedVM:
    id: str
    name: str
    tenant: str
    host: str
    boundary: Boundary
    isolation: Isolation
    since: datetime | None
    reason: str


@dataclass(frozen=True, slots=True)
class FleetFinding:
    code: str
    hosts: int
    some_hosts: list[str]
    since: datetime | None
    summary: str
    fix: str
    """`summary` and `fix` are those of the first host."""


@dataclass(frozen=True, slots=True)
class FleetPosture:
    at: datetime
    alerts: list[str]
    isolation: dict[Isolation, IsolationSummary]
    """Counts running and paused VMs. Stopped VMs and holds are not exposed."""
    hosts: int
    hosts_adopted: int
    hosts_with_hypervisor_exposed: int
    agents: dict[AgentState, int]
    unknown_vms: int
    findings: list[FleetFinding]
    accepted_findings: list[Acceptance]
    exposed_vms: list[ExposedVM]
    """Ordered by severity, then by duration, descending."""
    limits: str = LIMITS


def build_host_posture(cache: FleetCache, name: str, agent: AgentRecord | None) -> HostPosture:
    record, report = cache.hosts.get(name), agent.report if agent else None
    host = cache.get_host(name) if record else None
    capacity = get_host_capacity(host) if host else None
    reported_vms, known_vms = report.vms if report else (), cache.vms_by_host.get(name, {})
    waiting = agent is not None and agent.holds_newer_policy
    leaks = report.host.leaks if report else None
    reported = {(leak.name, leak.status) for leak in leaks or ()}
    acceptances = [
        Acceptance(
            name,
            item.name,
            item.status,
            item.reason,
            item.actor,
            item.accepted_at,
            (item.name, item.status) in reported,
        )
        for item in (record.accepted_findings if record else ())
    ]
    if host is not None and leaks:
        # An acceptance changes what the host serves, not what is exposed.
        host = assess_leaks(host, leaks, accepted=())
    return HostPosture(
        host=name,
        adopted=record is not None and record.adopted,
        agent=record.agent if record else "none",
        agent_version=report.version if report else None,
        enrolled_at=agent.enrolled_at if agent else None,
        seen_at=agent.seen_at if agent else None,
        boundary=host.boundary if host else None,
        serves=[item for item in BOUNDARIES if capacity and item in capacity.boundaries],
        hypervisor_exposed=host is not None
        and (
            not host.mitigated
            or (
                host.smt_leaks
                and host.boundary != "process"
                and host.threads_per_core > 1
                and (host.scheduler == "linux" or host.boundary == "host")
            )
        ),
        findings=list(report.host.findings) if report else [],
        cpu_findings=None if leaks is None else exclude_accepted(leaks, get_accepted_leaks(record)),
        accepted_findings=acceptances,
        unknown_vms=sorted(vm.name for vm in find_unknown_vms(cache, name, report)),
        repairs=sum(vm.repairs for vm in reported_vms),
        holds_newer_policy=waiting,
        would_loosen=[
            vm.name
            for vm in reported_vms
            if waiting
            and vm.name in known_vms
            and (
                not cache.hosts[name].adopted
                or is_stricter(vm, build_vm_policy(known_vms[vm.name], name))
            )
        ],
    )


def _get_exposure_reason(vm: VMRecord, host: HostPosture, agent: AgentRecord | None) -> str:
    if not host.adopted:
        return "its host is not adopted"
    reported = agent.report.vms if agent and agent.report and host.agent == "live" else ()
    vm_report = next((report for report in reported if report.name == vm.id), None)
    if vm_report is not None and vm_report.reason and vm.isolation != "pending":
        return vm_report.reason
    if vm.policy.boundary not in host.serves:
        return f"its host serves only {', '.join(host.serves)}"
    if host.agent != "live":
        return "its host has no agent" if host.agent == "none" else "its host's agent is silent"
    return (
        "the agent has yet to apply its policy"
        if vm_report
        else "the agent does not see it running"
    )


def _aggregate_findings(
    hosts: Mapping[str, HostPosture], agents: Mapping[str, AgentRecord]
) -> list[FleetFinding]:
    by_code: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
    for name, host in sorted(hosts.items()):
        for finding in host.findings:
            by_code[finding.code].append((name, finding))
    return [
        FleetFinding(
            code=code,
            hosts=len(occurrences),
            some_hosts=[name for name, _ in occurrences[:MAX_NAMED_HOSTS]],
            since=min(agents[name].findings_since[code] for name, _ in occurrences),
            summary=occurrences[0][1].summary,
            fix=occurrences[0][1].fix,
        )
        for code, occurrences in sorted(by_code.items(), key=lambda item: (-len(item[1]), item[0]))
    ]


def _summarize_isolation(vms: list[VMRecord], now: datetime) -> IsolationSummary:
    counts = Counter(vm.policy.boundary for vm in vms)
    oldest = min((vm.isolation_since or now for vm in vms), default=None)
    return IsolationSummary(
        len(vms), {boundary: counts[boundary] for boundary in BOUNDARIES}, oldest
    )


def build_fleet_posture(service: Service, max_exposed_vms: int = 100) -> FleetPosture:
    now = service.store.clock()
    with service.database.read() as connection:
        agents, mass_timeout_at = read_agents(connection), read_mass_timeout_start(connection)
    with service.store.open_view() as cache:
        hosts = {name: build_host_posture(cache, name, agents.get(name)) for name in cache.hosts}
        records = list(cache.vms.values())
    by_isolation: dict[Isolation | None, list[VMRecord]] = defaultdict(list)
    for vm in records:
        if vm.state in ("running", "paused"):
            by_isolation[vm.isolation].append(vm)
    exposed: list[ExposedVM] = []
    for isolation in _ISOLATION_BY_SEVERITY:
        for vm in heapq.nsmallest(
            max_exposed_vms - len(exposed),
            by_isolation[isolation],
            key=lambda vm: vm.isolation_since or now,
        ):
            host = hosts[vm.host or ""]
            reason = _get_exposure_reason(vm, host, agents.get(host.host))
            identity = (vm.id, vm.name, vm.tenant, host.host)
            exposed.append(
                ExposedVM(*identity, vm.policy.boundary, isolation, vm.isolation_since, reason)
            )
    states = Counter(host.agent for host in hosts.values())
    alerts = []
    if mass_timeout_at is not None and states["live"]:
        alerts.append(
            f"Most agents have been silent since {mass_timeout_at:%Y-%m-%d %H:%M} UTC. Their "
            "hosts and VMs are shown as last reported, until the grace period ends."
        )
    if waiting := sum(agent.holds_newer_policy for agent in agents.values()):
        alerts.append(
            f"Agents that hold newer policy than this database, as after a restore: {waiting}. "
            "They loosen nothing until an admin runs `corepair agents confirm`."
        )
    if outdated := [
        name
        for name, host in hosts.items()
        if host.agent_version is not None and host.cpu_findings is None
    ]:
        alerts.append(
            f"Agents that check only some of the kernel's CPU findings: {len(outdated)}, such as "
            f"that of {min(outdated)}. Their hosts may be less safe than shown; upgrade them."
        )
    return FleetPosture(
        at=now,
        alerts=alerts,
        isolation={
            item: _summarize_isolation(by_isolation[item], now) for item in get_args(Isolation)
        },
        hosts=len(hosts),
        hosts_adopted=sum(host.adopted for host in hosts.values()),
        hosts_with_hypervisor_exposed=sum(host.hypervisor_exposed for host in hosts.values()),
        agents={state: states[state] for state in get_args(AgentState)},
        unknown_vms=sum(len(host.unknown_vms) for host in hosts.values()),
        findings=_aggregate_findings(hosts, agents),
        accepted_findings=[
            item for name in sorted(hosts) for item in hosts[name].accepted_findings
        ],
        exposed_vms=exposed,
    )
