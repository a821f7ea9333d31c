"""Metrics of jobs, periodic tasks and the scheduler."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from sqlalchemy import func, select

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import jobs, periodic_work, scheduler_lease
from corepair.control.jobs.records import PUBLIC_STATE, JobState
from corepair.control.runtime.metrics import build_gauge, build_labeled_gauge, compute_age_seconds
from corepair.control.service import Service


def collect_job_metrics(service: Service) -> Iterator[Metric]:
    state = select(PUBLIC_STATE.label("state")).where(jobs.c.parent_id.is_(None)).subquery().c.state
    with service.database.read() as connection:
        state_counts = connection.execute(select(state, func.count()).group_by(state)).all()
        queued_at = connection.scalar(select(func.min(jobs.c.queued_at)).filter_by(state="queued"))
        leased_until = connection.scalar(select(scheduler_lease.c.leased_until))
        tasks = connection.execute(select(periodic_work)).all()
    job_counts = dict.fromkeys(get_args(JobState), 0) | dict(state_counts)
    yield build_labeled_gauge("jobs", "Stored jobs", "state", job_counts)
    failure_counts = {task.name: task.failures for task in tasks}
    yield build_labeled_gauge("periodic_failures", "Consecutive failures", "work", failure_counts)
    overdue_seconds = {task.name: compute_age_seconds(task.due_at) for task in tasks}
    yield build_labeled_gauge(
        "periodic_overdue_seconds", "Time since the task was due to start", "work", overdue_seconds
    )
    yield build_gauge(
        "job_wait_seconds", "Queue time of the oldest queued job", compute_age_seconds(queued_at)
    )
    has_leader = bool(leased_until and leased_until > get_utc_now())
    yield build_gauge("scheduler_up", "Whether a scheduler holds the leader lease", has_leader)
