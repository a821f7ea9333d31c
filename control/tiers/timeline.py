"""Reconstructs each tenant's tier over time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TypeVar

import msgspec
from sqlalchemy import Connection, select

from corepair.control.db.database import split_into_chunks
from corepair.control.db.tables.core import tier_assignments, tier_history
from corepair.placement.model import BUILT_IN_TIERS, Tier

T = TypeVar("T")

_assignment = tier_assignments.c


@dataclass(frozen=True, slots=True)
class TierChange:
    effective_ms: int
    tier: Tier
    """Without its price, which has its own history."""
    assigned: bool
    """False while the default tier applies because none is assigned."""
    lower_vms: bool


def _get_value_at(history: Sequence[tuple[int, T]], time_ms: int) -> T:
    return history[bisect_right(history, time_ms, key=itemgetter(0)) - 1][1]


def load_tier_histories(connection: Connection) -> dict[str, list[tuple[int, Tier]]]:
    """Each tier's definitions with their `effective_ms`, oldest first.

    Each history starts at time 0 with no price, since Nova's events can predate the tier.
    """
    columns = tier_history.c
    query = (
        select(columns.name, columns.effective_ms, columns.document)
        .where(columns.document.is_not(None))
        .order_by(columns.effective_ms, columns.id)
    )
    histories = {name: [(0, tier)] for name, tier in BUILT_IN_TIERS.items()}
    for name, effective_ms, document in connection.execute(query):
        tier = msgspec.json.decode(document, type=Tier)
        histories.setdefault(name, [(0, replace(tier, price=None))]).append((effective_ms, tier))
    return histories


def read_default_tier(connection: Connection) -> str | None:
    """The default tier that was recorded last."""
    query = select(_assignment.tier).where(_assignment.tenant.is_(None))
    name: str | None = connection.scalar(query.order_by(_assignment.id.desc()).limit(1))
    return name


def read_tier_timelines(
    connection: Connection, tenants: Iterable[str], default_tier: str
) -> dict[str, list[TierChange]]:
    """Each timeline starts at time 0. `default_tier` applies if no default was recorded."""
    tenant_names = sorted(set(tenants))
    assignments: dict[str | None, list[tuple[int, str | None]]] = defaultdict(list)
    tenant_lowerings = set()
    conditions = [_assignment.tenant.in_(chunk) for chunk in split_into_chunks(tenant_names)]
    for condition in (_assignment.tenant.is_(None), *conditions):
        query = select(tier_assignments).where(condition)
        for row in connection.execute(query.order_by(_assignment.effective_ms, _assignment.id)):
            assignments[row.tenant].append((row.effective_ms, row.tier))
            if row.lower_vms:
                tenant_lowerings.add((row.tenant, row.effective_ms))
    defaults = [(0, assignments[None][0][1] if assignments[None] else None), *assignments[None]]
    lowering_query = select(tier_history.c.name, tier_history.c.effective_ms)
    tier_lowerings = set(map(tuple, connection.execute(lowering_query.filter_by(lower_vms=True))))
    definitions = {
        name: [(since_ms, replace(tier, price=None)) for since_ms, tier in history]
        for name, history in load_tier_histories(connection).items()
    }

    def build_timeline(tenant: str) -> list[TierChange]:
        tenant_assignments = [(0, None), *assignments[tenant]]
        names = {name or default_tier for _, name in (*tenant_assignments, *defaults)}
        times = {time_ms for time_ms, _ in (*tenant_assignments, *defaults)}
        times.update(time_ms for name in names for time_ms, _ in definitions[name])
        timeline: list[TierChange] = []
        for time_ms in sorted(times):
            assigned = _get_value_at(tenant_assignments, time_ms)
            name = assigned or _get_value_at(defaults, time_ms) or default_tier
            tier = _get_value_at(definitions[name], time_ms)
            lower_vms = (tenant, time_ms) in tenant_lowerings or (name, time_ms) in tier_lowerings
            previous = (timeline[-1].tier, timeline[-1].assigned) if timeline else None
            if lower_vms or previous != (tier, assigned is not None):
                timeline.append(TierChange(time_ms, tier, assigned is not None, lower_vms))
        return timeline

    return {tenant: build_timeline(tenant) for tenant in tenant_names}
