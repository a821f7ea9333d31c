"""Why a host rejects a VM: records with stable cause codes, and the text of each code."""

from collections.abc import Mapping
from dataclasses import dataclass

from corepair.placement.resources import ResourceClass

Cause = str
"""A key of `_DESCRIPTIONS`, or the name of a counted resource class."""

_DESCRIPTIONS: Mapping[Cause, tuple[str, str]] = {
    "inactive": ("is not active", "are not active"),
    "zone": ("is in another zone", "are in another zone"),
    "traits": ("lacks a trait", "lack a trait"),
    "isolation": ("cannot isolate", "cannot isolate"),
    "too_few_cores": ("has fewer cores than the VM needs", "have fewer cores than the VM needs"),
    "too_few_dedicated_cores": ("has too few dedicated cores", "have too few dedicated cores"),
    "too_little_memory": (
        "has less memory than the VM needs",
        "have less memory than the VM needs",
    ),
    "cores": ("lacks cores", "lack cores"),
    "threads": ("lacks threads", "lack threads"),
    "memory": ("lacks memory", "lack memory"),
    "dedicated_cores": ("lacks dedicated cores", "lack dedicated cores"),
    "dedicated_threads": ("lacks dedicated threads", "lack dedicated threads"),
    "affinity": ("would break an affinity group", "would break an affinity group"),
    "anti_affinity": ("would break an anti-affinity group", "would break an anti-affinity group"),
    "migration_domain": ("is in another migration domain", "are in another migration domain"),
    "not_adopted": ("is not adopted", "are not adopted"),
    "unobserved": ("has a silent agent", "have a silent agent"),
    "unmeasured": ("has not been measured by an agent", "have not been measured by an agent"),
}


def describe_cause(cause: Cause, host_count: int = 1) -> str:
    """The predicate that follows a host's name or a count of hosts, such as "lacks cores"."""
    singular, plural = _DESCRIPTIONS.get(cause) or (f"lacks {cause}", f"lack {cause}")
    return singular if host_count == 1 else plural


# The records are not frozen: searches create one per rejected host, and freezing triples the cost.
@dataclass(slots=True)
class InsufficientResource:
    resource_class: ResourceClass
    requested: int
    used: int
    capacity: int

    @property
    def cause(self) -> Cause:
        return self.resource_class

    @property
    def excess(self) -> int:
        return self.used + self.requested - self.capacity


@dataclass(slots=True)
class HostRejection:
    """A rejection that does not depend on the host's other VMs."""

    cause: Cause


@dataclass(slots=True)
class GroupConflict:
    cause: Cause
    group: str


Rejection = InsufficientResource | HostRejection | GroupConflict


@dataclass(frozen=True, slots=True)
class RejectionSummary:
    """Why no host accepts a VM. Each host is counted once, under the first check that it fails."""

    causes: Mapping[Cause, int]

    @property
    def host_count(self) -> int:
        return sum(self.causes.values())

    def __str__(self) -> str:
        if not self.host_count:
            return "0 of 0 hosts fit: there is no host to choose from"
        by_count = sorted(self.causes.items(), key=lambda item: (-item[1], item[0]))
        parts = [f"{count} {describe_cause(cause, count)}" for cause, count in by_count if count]
        return f"0 of {self.host_count} hosts fit: {', '.join(parts)}"
