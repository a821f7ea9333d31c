"""Metrics of stored plans and their running moves."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from sqlalchemy import func, select

from corepair.control.db.tables.jobs import plan_moves, plans
from corepair.control.plans.repository import PlanState
from corepair.control.runtime.metrics import build_gauge, build_labeled_gauge, compute_age_seconds
from corepair.control.service import Service


def collect_plan_metrics(service: Service) -> Iterator[Metric]:
    plan_query = select(plans.c.state, func.count()).group_by(plans.c.state)
    move_query = select(func.count(), func.min(plan_moves.c.started_at)).where(
        plan_moves.c.state == "running"
    )
    with service.database.read() as connection:
        state_counts = connection.execute(plan_query).all()
        move_count, started_at = connection.execute(move_query).one()
    plan_counts = dict.fromkeys(get_args(PlanState), 0) | dict(state_counts)
    yield build_labeled_gauge("plans", "Stored plans", "state", plan_counts)
    yield build_gauge("plan_moves_running", "Running moves of plans", move_count)
    yield build_gauge(
        "plan_move_seconds", "Age of the oldest running move", compute_age_seconds(started_at)
    )
