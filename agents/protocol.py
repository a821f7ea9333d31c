"""The JSON messages between a node agent and the service.

Agents and the service are upgraded separately. Each side therefore ignores fields that it does not
know, and a field that is added later has a default. Times are Unix timestamps in seconds.
"""

from dataclasses import dataclass
from typing import Literal

from corepair.placement.leaks import AcceptedLeak, Leak
from corepair.placement.model import Boundary, HostBoundary

Isolation = Literal["enforced", "violated", "unprotected"]
"""The states that an agent can observe. The service derives `pending` and `unobserved`."""

CoreScheduling = Literal["available", "smt_off", "unsupported", "denied"]

REPORT_INTERVAL_S = 20
SAMPLE_INTERVAL_S = 300
MAX_VMS_PER_HOST = 5_000
MAX_BATCHES_PER_DELIVERY = 50


@dataclass(frozen=True, slots=True)
class VMPolicy:
    name: str
    """The VM's id in the service. It matches the libvirt domain with this UUID."""
    tenant: str
    boundary: Boundary
    paired: bool = False
    dedicated: bool = False
    domain: str | None = None
    """If no UUID matches, the name of the matching libvirt domain. Never matches Nova's domains."""
    promised: bool = True
    """If False, a leak that is `promised_only` neither stops its start nor violates it."""


@dataclass(frozen=True, slots=True)
class HostPolicy:
    """The policy that one host enforces."""

    lineage: str
    """Random id, assigned when the agent's row is created. It differs between databases."""
    serial: int
    """Incremented for each different policy that the service sends to this host."""
    adopted: bool
    vms: tuple[VMPolicy, ...] = ()
    """The VMs that run on the host, are held on it or are migrating to it."""
    supersedes: str | None = None
    """A lineage that an admin confirmed this policy may replace."""
    report_interval_s: float = REPORT_INTERVAL_S
    sample_interval_s: float = SAMPLE_INTERVAL_S
    tag: str = ""
    """Digest of the other fields. The agent sends it back to long-poll for the next policy."""
    accepted_leaks: tuple[AcceptedLeak, ...] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    """An exposure or missing capability of a host, and the steps that fix it."""

    code: str
    summary: str
    fix: str


@dataclass(frozen=True, slots=True)
class HostReport:
    cores: int
    threads_per_core: int
    single_cores: int
    memory_mb: int
    boundary: HostBoundary
    """What the scheduler provides once the host is adopted; `host` on a released host with SMT."""
    smt_leaks: bool
    mitigated: bool
    core_scheduling: CoreScheduling
    released: bool = False
    findings: tuple[Finding, ...] = ()
    conflicts: tuple[str, ...] = ()
    """Pinned VMs, shared CPUs and polling threads that contend for siblings under isolation."""
    leaks: tuple[Leak, ...] | None = None
    """Includes accepted leaks, as do `smt_leaks` and `mitigated`.

    None if the agent is too old to list leaks or apply acceptances.
    """


@dataclass(frozen=True, slots=True)
class VMReport:
    name: str
    """As in the policy. Otherwise libvirt's UUID if it is Nova's, or else libvirt's name."""
    isolation: Isolation
    since: float
    boundary: Boundary | None = None
    """The boundary that `isolation` refers to. None: the policy does not name this VM."""
    paired: bool = False
    reason: str | None = None
    repairs: int = 0
    """The number of cookie drift repairs since the agent started."""
    tenant: str | None = None
    """From the policy, or else from Nova's metadata."""
    vcpus: int = 0
    memory_mb: int = 0


@dataclass(frozen=True, slots=True)
class AgentReport:
    """The complete current state of a host. Sent on every change, and at the report interval."""

    sent_at: float
    """The agent's clock, which is also the time base of `since`."""
    host: HostReport
    vms: tuple[VMReport, ...] = ()
    version: str = ""
    adopted: bool = False
    policy_tag: str = ""
    """`adopted` and `policy_tag` describe the policy under which the VMs were evaluated."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One VM over a span in which its isolation did not change.

    A VM's spans never overlap, and time that none covers was not observed. Counters are what was
    added during the span, summed over the vCPU threads, so a reset never shows in them. None means
    unknown: the kernel's counter is off, or the VM ended before it could be read.
    """

    vm: str
    start: float
    end: float
    """On the stream's clock, which is set from the wall clock once and then never steps."""
    isolation: Isolation
    boundary: Boundary | None = None
    """The boundary that `isolation` refers to. None: the policy did not name this VM."""
    paired: bool = False
    cpu_ns: int | None = None
    wait_ns: int | None = None
    """Runnable but not running, which includes waiting for a core that another trust domain holds.
    """
    forced_idle_ns: int | None = None
    """Forced idle time of siblings while this VM ran. The kernel charges the running VM."""


@dataclass(frozen=True, slots=True)
class SampleBatch:
    """Sent until acknowledged, and never changed. Host, stream and sequence identify it."""

    stream: str
    """Random, and new each time the agent starts."""
    sequence: int
    """From 1 within a stream. Batches are sent in order; a gap is one that a full spool dropped."""
    samples: tuple[Sample, ...]


@dataclass(frozen=True, slots=True)
class SampleDelivery:
    sent_at: float
    """The stream's clock when this was sent, or the wall clock if the stream has ended."""
    batches: tuple[SampleBatch, ...]
    """All from the same stream."""
