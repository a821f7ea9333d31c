"""Derives the boundaries that a host can enforce from its CPU vulnerabilities.

The node agent and the service both call `assess_leaks`, so that they reach the same result.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from corepair.placement.capacity import get_host_capacity
from corepair.placement.model import BOUNDARIES, Boundary, Host


@dataclass(frozen=True, slots=True)
class Leak:
    name: str
    """The name of the kernel's file in /sys/devices/system/cpu/vulnerabilities."""
    status: str
    """The content of the file. Empty if the kernel has no such file."""
    mitigated: bool
    """False if the leak also reaches what ran on the core before, so SMT off does not close it."""
    promised_only: bool = False
    """Whether it restricts only VMs that were promised isolation."""


AcceptedLeak = tuple[str, str]
"""The name and the status that an admin accepted. Another status is another finding."""


def exclude_accepted(leaks: Iterable[Leak], accepted: Collection[AcceptedLeak]) -> list[Leak]:
    return [leak for leak in leaks if (leak.name, leak.status) not in accepted]


def assess_leaks(host: Host, leaks: Iterable[Leak], accepted: Collection[AcceptedLeak]) -> Host:
    """`host` with `smt_leaks`, `mitigated` and `best_effort_boundaries` derived from `leaks`."""
    remaining = exclude_accepted(leaks, accepted)
    assessed = _apply_leaks(host, remaining)
    for_unpromised = _apply_leaks(host, [leak for leak in remaining if not leak.promised_only])
    surplus = get_host_capacity(for_unpromised).boundaries - get_host_capacity(assessed).boundaries
    best_effort: tuple[Boundary, ...] = tuple(name for name in BOUNDARIES if name in surplus)
    return replace(assessed, best_effort_boundaries=best_effort)


def _apply_leaks(host: Host, leaks: list[Leak]) -> Host:
    return replace(host, smt_leaks=bool(leaks), mitigated=all(leak.mitigated for leak in leaks))
