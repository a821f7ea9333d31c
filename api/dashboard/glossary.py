"""Short descriptions of boundaries, isolation statuses and goals, shown beside their names."""

from collections.abc import Mapping

from corepair.control.state.records import Isolation
from corepair.placement.model import Boundary
from corepair.placement.plan import Goal

BOUNDARY_DESCRIPTIONS: Mapping[Boundary, str] = {
    "host": "any other VM with the host boundary",
    "tenant": "only its tenant's VMs",
    "vm": "no other VM",
    "process": "no other vCPU, including its own",
}
ISOLATION_DESCRIPTIONS: Mapping[Isolation, str] = {
    "enforced": "verified by the host's agent",
    "pending": "not verified yet",
    "violated": "the boundary is not enforced",
    "unobserved": "no agent reports on it",
    "unprotected": "the host enforces nothing",
}
GOAL_DESCRIPTIONS: Mapping[Goal, str] = {
    "repair": "fix constraint violations",
    "pair": "free stranded threads",
    "consolidate": "use fewer hosts",
    "balance": "balance the load",
    "drain": "empty hosts",
}
