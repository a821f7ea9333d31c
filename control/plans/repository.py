"""Database access for plans and their moves."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any, Literal

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, func, select

from corepair.control.db.database import insert_rows
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import plan_moves, plans
from corepair.control.errors import build_not_found_error
from corepair.control.jobs.records import to_json
from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service
from corepair.placement.plan import Goal, Move, MoveKind, Plan, serialize_plan

PlanState = Literal[
    "proposed", "running", "paused", "done", "partial", "failed", "cancelled", "superseded"
]
"""A `partial` plan has ended, but skipped moves or left VMs that had to migrate."""
OPEN_STATES: tuple[PlanState, ...] = ("running", "paused")
"""Approved and not ended."""
MoveState = Literal["waiting", "running", "done", "failed", "skipped", "needless"]
"""A `skipped` move failed revalidation. A `needless` move's VM was deleted or already on the
target.
"""
PlanOrigin = Literal["request", "audit", "tier"]
Executor = Literal["manual", "openstack"]


@dataclass(frozen=True, slots=True)
class StoredPlan:
    id: int
    state: PlanState
    detail: str | None
    goal: Goal
    origin: PlanOrigin
    actor: str
    executor: Executor | None
    approved_by: str | None
    created_at: datetime
    approved_at: datetime | None
    finished_at: datetime | None
    request: dict[str, Any]
    summary: dict[str, Any]


@dataclass(frozen=True, slots=True)
class StoredMove:
    plan: int
    position: int
    """The 1-based index across all waves of the plan."""
    wave: int
    vm: str
    """The VM's key, which is its name in a `Fleet`."""
    vm_id: str
    source: str
    target: str
    reason: str
    kind: MoveKind
    state: MoveState
    detail: str | None
    reference: str | None
    """The executor's identifier for the migration."""
    started_at: datetime | None
    ended_at: datetime | None
    plan_state: PlanState
    goal: Goal
    hosts: tuple[str, ...]
    """The hosts that the plan drains."""

    @property
    def move(self) -> Move:
        return Move(self.vm, self.source, self.target, self.reason, self.kind)


def decode_plan_row(row: Row[Any]) -> StoredPlan:
    documents = {key: msgspec.json.decode(getattr(row, key)) for key in ("request", "summary")}
    return StoredPlan(**row._asdict() | documents)


def find_plans(
    connection: Connection, *conditions: ColumnElement[bool], lock: bool = False
) -> list[StoredPlan]:
    query = select(plans).where(*conditions).order_by(plans.c.id)
    return list(
        map(decode_plan_row, connection.execute(query.with_for_update() if lock else query))
    )


def read_plan(connection: Connection, plan_id: int, *, lock: bool = False) -> StoredPlan:
    for plan in find_plans(connection, plans.c.id == plan_id, lock=lock):
        return plan
    raise build_not_found_error("plan", str(plan_id))


def read_moves(
    connection: Connection, plan: StoredPlan, *conditions: ColumnElement[bool]
) -> list[StoredMove]:
    query = select(plan_moves).filter_by(plan=plan.id).where(*conditions)
    hosts = tuple(plan.request["hosts"])
    rows = connection.execute(query.order_by(plan_moves.c.position))
    return [StoredMove(*row, plan.state, plan.goal, hosts) for row in rows]  # type: ignore[call-arg]


def group_by_wave(moves: Iterable[StoredMove]) -> list[list[StoredMove]]:
    return [list(wave) for _, wave in groupby(moves, lambda move: move.wave)]


def count_moves(connection: Connection, plan_id: int) -> Counter[MoveState]:
    query = select(plan_moves.c.state, func.count()).filter_by(plan=plan_id)
    return Counter(dict(connection.execute(query.group_by("state")).all()))


def insert_plan(
    connection: Connection,
    plan: Plan,
    vm_ids: Mapping[str, str],
    request: Mapping[str, Any],
    origin: PlanOrigin,
    actor: str,
    needs_cordon: bool = False,
) -> int:
    """Return the new plan's id. A plan without moves is stored as ended, unless `needs_cordon`.

    A cordon requires approval.
    """
    summary = serialize_plan(plan)
    del summary["waves"]
    row: dict[str, Any] = {"state": "proposed", "created_at": get_utc_now()}
    if not plan.waves and not needs_cordon:
        state, detail = _get_empty_plan_outcome(plan)
        row |= {"state": state, "detail": detail}
        row["finished_at"] = row["created_at"]
    row |= {"goal": plan.goal, "origin": origin, "actor": actor}
    row |= {"request": to_json(request), "summary": to_json(summary)}
    plan_id: int = connection.execute(plans.insert().returning(plans.c.id), row).scalar_one()
    numbered = ((wave, move) for wave, moves in enumerate(plan.waves, 1) for move in moves)
    rows = [
        {"plan": plan_id, "position": position, "wave": wave, "state": "waiting"}
        | {"vm_id": vm_ids[move.vm], **msgspec.to_builtins(move)}
        for position, (wave, move) in enumerate(numbered, 1)
    ]
    insert_rows(connection, plan_moves, rows)
    return plan_id


def has_timed_out_without_moves(plan: Plan) -> bool:
    return not plan.waves and plan.status in ("time_limit", "interrupted")


def _get_empty_plan_outcome(plan: Plan) -> tuple[PlanState, str]:
    if has_timed_out_without_moves(plan):
        return "partial", "the search ran out of time before it found a move"
    return ("done", "no move is needed") if plan.complete else ("partial", "no move is possible")


def update_plan(connection: Connection, plan_id: int, **values: Any) -> None:
    connection.execute(plans.update().filter_by(id=plan_id), values)


def update_move(connection: Connection, move: StoredMove, **values: Any) -> None:
    connection.execute(
        plan_moves.update().filter_by(plan=move.plan, position=move.position), values
    )


def end_plan(connection: Connection, plan_id: int, state: PlanState, detail: str | None) -> None:
    """Set the final `state` and skip the waiting moves. Running moves keep their holds."""
    update_plan(connection, plan_id, state=state, detail=detail, finished_at=get_utc_now())
    waiting = plan_moves.update().filter_by(plan=plan_id, state="waiting")
    connection.execute(waiting, {"state": "skipped", "detail": f"the plan ended as {state}"})


def prune_plans(service: Service) -> None:
    """Delete plans after `keep_plans_days`, and superseded ones after `keep_jobs_days`."""
    settings = service.get_settings(JobSettings)
    last_modified = func.coalesce(plans.c.finished_at, plans.c.created_at)
    is_past_plan_retention = last_modified < get_utc_now() - timedelta(
        days=settings.keep_plans_days
    )
    is_past_job_retention = last_modified < get_utc_now() - timedelta(days=settings.keep_jobs_days)
    plans_with_running_moves = select(plan_moves.c.plan).filter_by(state="running")
    with service.database.write() as connection:
        connection.execute(
            plans.delete().where(
                is_past_plan_retention | (is_past_job_retention & (plans.c.state == "superseded")),
                plans.c.state.not_in(OPEN_STATES),
                plans.c.id.not_in(plans_with_running_moves),
            )
        )
