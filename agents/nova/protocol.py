"""The JSON messages between the Nova plugin and the service.

They are upgraded separately. Each side therefore ignores fields that it does not know, and a field
that is added later has a default. Hosts are named as Nova's compute services are.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from decimal import Decimal
from typing import Any, Literal

from corepair.placement.admission import get_offer_error
from corepair.placement.capacity import HostLoad, PoolLoad, get_host_capacity
from corepair.placement.constraints import AgentAvailability, get_ineligibility_cause
from corepair.placement.model import (
    BOUNDARIES,
    VM,
    Boundary,
    Host,
    Tier,
    apply_tier,
    get_strongest_boundary,
)
from corepair.placement.rejections import Cause, RejectionSummary

DECISIONS_PATH = "/v1/openstack/decisions"
POLICY_PATH = "/v1/openstack/policy"
POLICY_VERSION = 1

GroupPolicy = Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]


@dataclass(frozen=True, slots=True)
class ServerGroup:
    id: str
    policy: GroupPolicy
    max_per_host: int = 1


@dataclass(frozen=True, slots=True)
class SchedulingRequest:
    """A request to select a host for one server, among those that passed Nova's other filters."""

    server: str
    project: str
    vcpus: int
    memory_mb: int
    candidates: dict[str, list[str]]
    """The hosts of each cell."""
    flavor: str | None = None
    boundary: Boundary | None = None
    """The boundary that the flavor or a scheduler hint requests."""
    dedicated: bool = False
    emulator_thread: bool = False
    group: ServerGroup | None = None
    exists: bool = False
    """The server was built before: this is a migration, resize, evacuation or unshelving."""
    avoid: list[str] = field(default_factory=list)
    """Candidates to choose only if no other fits."""
    servers: int = 1
    """The number of identical servers that the request creates."""
    limit: int = 1
    """The maximum number of hosts to rank, including the held host."""
    live_migratable: bool = True
    evacuable: bool = True
    """Both also reflect the image, whose properties Nova's API does not always list."""

    @property
    def hosts(self) -> list[str]:
        return [host for hosts in self.candidates.values() for host in hosts]

    def build_vm(self, tier: Tier) -> VM:
        vm = VM(
            self.server,
            self.project,
            self.vcpus,
            self.memory_mb,
            self.boundary or "host",
            groups=(self.group.id,) if self.group else (),
            dedicated=self.dedicated,
            emulator_thread=self.emulator_thread,
        )
        return apply_tier(vm, tier)


@dataclass(frozen=True, slots=True)
class SchedulingResponse:
    hosts: list[str]
    """The hosts that Nova may use. Empty if the server is refused."""
    held: bool = False
    """The first host is held, and the others follow in order. Otherwise Nova chooses."""
    reason: str = ""
    """The reason if no host is held."""


@dataclass(frozen=True, slots=True)
class HostUsage:
    """A snapshot of a host's `Load`, with the ratios that its capacity depends on."""

    cpu_ratio: str
    memory_ratio: str
    memory_mb: int
    cores: int
    threads: int
    dedicated_cores: int
    dedicated_threads: int
    domains: dict[str, int]
    """The vCPUs of each shared domain that has an idle thread."""

    @classmethod
    def from_load(cls, host: Host, load: HostLoad) -> "HostUsage":
        return cls(
            str(host.cpu_ratio),
            str(host.memory_ratio),
            load.memory_mb,
            load.shared.cores,
            load.shared.threads,
            load.dedicated.cores,
            load.dedicated.threads,
            {name: vcpus for name, vcpus in load.domains.items() if vcpus % load.capacity.width},
        )

    def to_load(self, host: Host) -> HostLoad:
        cpu_ratio, memory_ratio = Decimal(self.cpu_ratio), Decimal(self.memory_ratio)
        load = HostLoad(
            get_host_capacity(replace(host, cpu_ratio=cpu_ratio, memory_ratio=memory_ratio))
        )
        load.shared = PoolLoad(self.cores, self.threads)
        load.dedicated = PoolLoad(self.dedicated_cores, self.dedicated_threads)
        load.memory_mb, load.domains = self.memory_mb, dict(self.domains)
        return load


@dataclass(frozen=True, slots=True)
class FilterPolicy:
    """What the filter needs to apply the service's rules while the service is unavailable."""

    default_tier: str
    tiers: Mapping[str, Tier]
    tenants: Mapping[str, str]
    adopted: Mapping[str, Host]
    unobserved: frozenset[str] = frozenset()
    servers: Mapping[str, Boundary] = field(default_factory=dict)
    """Boundaries that differ from the project's tier, such as an admin's or an earlier tier's."""
    upgrades: Mapping[str, tuple[Boundary, ...]] = field(default_factory=dict)
    """The stronger boundaries that each tier offers. A tier that is absent offers all."""
    usage: Mapping[str, HostUsage] = field(default_factory=dict)
    paused: str | None = None
    """The reason for the pause, or None if placements are not paused."""

    def select_hosts(self, request: SchedulingRequest) -> SchedulingResponse:
        """The candidates that served the server at the last refresh. Full hosts are a fallback."""
        tier_name = self.tenants.get(request.project)
        tier = self.tiers[tier_name or self.default_tier]
        if recorded_boundary := self.servers.get(request.server):
            request = replace(
                request,
                boundary=get_strongest_boundary(recorded_boundary, request.boundary or "host"),
            )
        # A boundary that the server already has needs no offer from the tier.
        if request.boundary not in (None, recorded_boundary):
            upgrades = self.upgrades.get(tier.name, BOUNDARIES)
            if error := get_offer_error(tier, upgrades, request.boundary):
                return SchedulingResponse([], reason=error)
        promised = tier_name is not None or request.boundary is not None
        vm = replace(request.build_vm(tier), promised=promised)
        causes = {host: self._get_rejection_cause(vm, host) for host in request.hosts}
        passed = [host for host, cause in causes.items() if cause is None]
        if not passed:
            return SchedulingResponse(
                [], reason=str(RejectionSummary(Counter(filter(None, causes.values()))))
            )
        if self.paused is not None and not request.exists:
            passed = [host for host in passed if host not in self.adopted]
            return SchedulingResponse(passed, reason=f"placements are paused: {self.paused}")
        return SchedulingResponse(
            [host for host in passed if self._has_capacity(vm, host)] or passed
        )

    def _has_capacity(self, vm: VM, name: str) -> bool:
        usage = self.usage.get(name)
        return usage is None or usage.to_load(self.adopted[name]).get_fit_failure_cause(vm) is None

    def _get_rejection_cause(self, vm: VM, name: str) -> Cause | None:
        if name not in self.adopted:
            return "not_adopted" if vm.promised else None
        if rejection := AgentAvailability(self.unobserved).get_rejection(vm, name):
            return rejection.cause
        return get_ineligibility_cause(self.adopted[name], vm)


def encode_policy(policy: FilterPolicy) -> dict[str, Any]:
    tier_traits = frozenset().union(*(tier.traits for tier in policy.tiers.values()))

    def encode_entry(record: Host | Tier, *excluded_fields: str) -> dict[str, Any]:
        values = {
            f.name: getattr(record, f.name) for f in fields(record) if f.name not in excluded_fields
        }
        return values | {"traits": sorted(record.traits & tier_traits)}

    # A reader that ignores `unmeasured` treats those hosts as not adopted, which also
    # refuses promised VMs.
    hosts: dict[str, list[dict[str, Any]]] = {"adopted": [], "unmeasured": []}
    for host in policy.adopted.values():
        key = "unmeasured" if host.awaits_measurement and host.state == "active" else "adopted"
        hosts[key].append(encode_entry(host, "cpu_ratio", "memory_ratio", "resources"))
    return {
        "version": POLICY_VERSION,
        "default_tier": policy.default_tier,
        "tiers": [encode_entry(tier, "price") for tier in policy.tiers.values()],
        "tenants": dict(policy.tenants),
        **hosts,
        "unobserved": sorted(policy.unobserved),
        "servers": dict(policy.servers),
        "upgrades": dict(policy.upgrades),
        "usage": {name: asdict(usage) for name, usage in policy.usage.items()},
        "paused": policy.paused,
    }


def decode_policy(document: Any) -> FilterPolicy:
    """Raises ValueError for anything that is not a policy of this version."""

    def decode_entries(record_type: Any, entries: Iterable[dict[str, Any]]) -> dict[str, Any]:
        return {
            entry["name"]: decode_known_fields(
                record_type, entry | {"traits": frozenset(entry["traits"])}
            )
            for entry in entries
        }

    try:
        if document["version"] != POLICY_VERSION:
            raise ValueError(f"policy version is {document['version']}, expected {POLICY_VERSION}")
        return FilterPolicy(
            document["default_tier"],
            decode_entries(Tier, document["tiers"]),
            dict(document["tenants"]),
            decode_entries(Host, [*document["adopted"], *document.get("unmeasured", ())]),
            frozenset(document["unobserved"]),
            dict(document.get("servers", {})),
            {name: tuple(offered) for name, offered in document.get("upgrades", {}).items()},
            {
                name: decode_known_fields(HostUsage, usage)
                for name, usage in document.get("usage", {}).items()
            },
            document.get("paused"),
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"policy document is malformed ({error!r})") from error


def decode_known_fields(record_type: Any, document: Mapping[str, Any]) -> Any:
    """Build a dataclass from `document`, ignoring unknown keys."""
    return record_type(
        **{item.name: document[item.name] for item in fields(record_type) if item.name in document}
    )
