"""The goal and the options of a rebalancing plan."""

import math
from dataclasses import dataclass

from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import Fleet
from corepair.placement.plan import GOALS, Goal, WaveLimits

DEFAULT_TIME_LIMIT = 45.0
MAX_TIME_LIMIT = 86_400.0


@dataclass(frozen=True, slots=True)
class RebalanceRequest:
    goal: Goal
    hosts: tuple[str, ...] = ()
    """Hosts to drain under any goal. Hosts that are not active are always drained."""
    max_moves: int | None = None
    time_limit: float | None = None
    """In seconds. The search ends earlier if it reaches its bound or stops improving."""
    limits: WaveLimits = WaveLimits()  # noqa: RUF009 - frozen
    headroom: float = 0.0
    """The share of each host's cores and memory that moves other than repairs leave free."""
    n_plus_one: bool = False
    """Keep the fleet able to restart any one host's VMs, with spare hosts if it needs them."""
    spare_hosts: int = 0
    """The minimum number of empty hosts to select as spares."""
    evacuate: bool = True
    """Whether to plan restarts for the VMs of hosts that are down. If not, they are blocked."""
    closed_hosts: frozenset[str] = frozenset()
    """Hosts that no move may enter. Their VMs may leave."""
    frozen_hosts: frozenset[str] = frozenset()
    """Hosts that no move may enter or leave, such as those that are not adopted."""
    unobserved_hosts: frozenset[str] = frozenset()
    """Hosts whose isolation is unverified, which only VMs with the `host` boundary may enter."""
    forbidden: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a VM and a host that it may not enter. Unknown names are ignored."""


def validate_request(request: RebalanceRequest, fleet: Fleet) -> None:
    if request.goal not in GOALS:
        raise InputError(format_unknown_name("goal", request.goal, GOALS))
    for host in request.hosts:
        if host not in fleet.hosts:
            raise InputError(format_unknown_name("host", host, fleet.hosts))
    if request.max_moves is not None and request.max_moves < 0:
        raise InputError(f"max_moves must be 0 or more, not {request.max_moves}")
    if request.time_limit is not None and not 0 < request.time_limit <= MAX_TIME_LIMIT:
        raise InputError(
            f"the time limit must be above 0 and at most {MAX_TIME_LIMIT:.0f} seconds, "
            f"not {request.time_limit}"
        )
    if min(request.limits.per_host, request.limits.total) < 1:
        raise InputError(
            f"the limits on parallel moves must be 1 or more, not {request.limits.total} in total "
            f"and {request.limits.per_host} per host"
        )
    if not (math.isfinite(request.headroom) and 0 <= request.headroom < 1):
        raise InputError(
            f"headroom must be a share from 0 to below 1, such as 0.1, not {request.headroom}"
        )
    if request.spare_hosts < 0:
        raise InputError(f"spare hosts must be 0 or more, not {request.spare_hosts}")
