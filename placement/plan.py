"""A migration plan as plain data, and its JSON form."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from corepair.placement.checker import Violation, find_violations
from corepair.placement.demand import compute_host_demand
from corepair.placement.errors import InputError
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy

PLAN_VERSION = 1

Goal = Literal["repair", "pair", "consolidate", "balance", "drain"]
GOALS: tuple[Goal, ...] = ("repair", "pair", "consolidate", "balance", "drain")

MoveKind = Literal["live", "evacuate"]
"""A VM on a host that is down cannot be live-migrated: evacuation restarts it on another host."""

PlanStatus = Literal["optimal", "feasible", "move_limit", "time_limit", "interrupted"]
"""`optimal` meets the bound and `feasible` stopped improving. The others name the stop reason."""

FailoverResult = Literal["survives", "fails", "unknown"]
"""The result of an N+1 check."""

Objective = Literal["moves", "stranded_threads", "hosts_used", "peak_demand"]
OBJECTIVES: Mapping[Goal, Objective] = {
    "repair": "moves",
    "drain": "moves",
    "pair": "stranded_threads",
    "consolidate": "hosts_used",
    "balance": "peak_demand",
}


@dataclass(frozen=True, slots=True)
class Move:
    vm: str
    source: str
    target: str
    reason: str
    kind: MoveKind = "live"


Wave = tuple[Move, ...]


@dataclass(frozen=True, slots=True)
class WaveLimits:
    """The maximum number of concurrent moves in one wave."""

    per_host: int = 2
    """Outgoing and incoming moves together."""
    total: int = 20


@dataclass(frozen=True, slots=True)
class FleetSummary:
    hosts_used: int
    stranded_threads: int
    violations: int
    peak_demand: float
    """The highest core demand per physical core of any host."""


def summarize_occupancy(
    occupancy: Occupancy, violations: Sequence[Violation] | None = None
) -> FleetSummary:
    """`violations` avoids a call of `find_violations`, for a caller that has its result."""
    demands = (
        compute_host_demand(residents.values(), occupancy.loads[host].capacity)
        for host, residents in occupancy.residents.items()
    )
    return FleetSummary(
        occupancy.hosts_used,
        occupancy.stranded_threads,
        len(find_violations(occupancy) if violations is None else violations),
        round(max(demands, default=0.0), 4),
    )


@dataclass(frozen=True, slots=True)
class Plan:
    """Waves run in order. The moves of one wave may start and finish in any order."""

    goal: Goal
    waves: tuple[Wave, ...]
    before: FleetSummary
    after: FleetSummary
    status: PlanStatus
    bound: float
    """A lower bound on the goal's objective, over all plans that make the same repairs."""
    blocked: Mapping[str, str] = field(default_factory=dict)
    """The VMs that should move and do not, each with its cause."""
    limits: WaveLimits = WaveLimits()
    emptied: tuple[str, ...] = ()
    """The hosts that the plan leaves without VMs, other than spares."""
    spares: tuple[str, ...] = ()
    """Empty hosts that must stay on, as failover capacity."""
    notes: tuple[str, ...] = ()
    """Information for the operator who approves the plan."""
    n_plus_one_result: FailoverResult | None = None
    """N+1 after the plan, for the VMs that can be evacuated. None if it was not checked."""

    @property
    def moves(self) -> list[Move]:
        return [move for wave in self.waves for move in wave]

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.goal]

    @property
    def value(self) -> float:
        """The objective value, in the unit of `bound`. Lower is better."""
        if self.objective == "moves":
            return sum(map(len, self.waves))
        value: float = getattr(self.after, self.objective)
        return value

    @property
    def gap(self) -> float:
        """The relative optimality gap between `value` and `bound`."""
        return round(max(1 - self.bound / self.value, 0.0), 4) if self.value else 0.0

    @property
    def complete(self) -> bool:
        """Whether no VM is blocked and no violation remains."""
        return not self.blocked and not self.after.violations

    def apply_to_fleet(self, fleet: Fleet) -> Fleet:
        """The fleet after every move has completed. Migrations in progress are unchanged.

        Moves of VMs that were deleted since the plan was created are ignored.
        """
        return fleet.with_placements({m.vm: m.target for m in self.moves if m.vm in fleet.vms})


def serialize_plan(plan: Plan) -> dict[str, Any]:
    keys = [move_field.name for move_field in fields(Move)]
    return {
        "version": PLAN_VERSION,
        "goal": plan.goal,
        "status": plan.status,
        "objective": plan.objective,
        "value": plan.value,
        "bound": plan.bound,
        "gap": plan.gap,
        "moves": len(plan.moves),
        "before": asdict(plan.before),
        "after": asdict(plan.after),
        "limits": asdict(plan.limits),
        "waves": [[{key: getattr(m, key) for key in keys} for m in wave] for wave in plan.waves],
        "blocked": dict(plan.blocked),
        "emptied": list(plan.emptied),
        "spares": list(plan.spares),
        "notes": list(plan.notes),
        "n_plus_one_result": plan.n_plus_one_result,
    }


def deserialize_plan(document: Mapping[str, Any]) -> Plan:
    """The inverse of `serialize_plan`. Does not validate the moves: `plan_checker` does."""
    if (version := document.get("version")) != PLAN_VERSION:
        raise InputError(f"the plan has version {version}; this corepair reads {PLAN_VERSION}")
    try:
        return Plan(
            goal=document["goal"],
            waves=tuple(tuple(Move(**move) for move in wave) for wave in document["waves"]),
            before=FleetSummary(**document["before"]),
            after=FleetSummary(**document["after"]),
            status=document["status"],
            bound=document["bound"],
            blocked=dict(document["blocked"]),
            limits=WaveLimits(**document["limits"]),
            emptied=tuple(document["emptied"]),
            spares=tuple(document["spares"]),
            notes=tuple(document["notes"]),
            n_plus_one_result=document.get("n_plus_one_result"),
        )
    except KeyError as error:
        raise InputError(f"the plan lacks the key {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"the plan is malformed: {error}") from error
