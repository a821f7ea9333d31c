"""Routes to submit packing jobs, to list, poll and cancel jobs, and to list periodic tasks."""

import asyncio
import time
from datetime import datetime
from typing import Annotated, Any

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from corepair.api.fields import Name, RequestBody, StrictBool, build_examples_config
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Operator, ServiceDependency, allow_roles, create_router
from corepair.control.auth.tokens import Principal
from corepair.control.db.tables.jobs import jobs, periodic_work
from corepair.control.errors import Problem
from corepair.control.jobs import queue
from corepair.control.jobs.records import (
    PUBLIC_STATE,
    SELECT_JOBS,
    JobRecord,
    JobState,
    build_job_record,
    read_job,
)
from corepair.solver.planners.request import MAX_TIME_LIMIT
from corepair.solver.strategy import Strategy

router = create_router("Jobs")

RowId = Annotated[int, Path(ge=1, lt=2**31, examples=[1])]
TimeLimit = Annotated[float, Field(gt=0, le=MAX_TIME_LIMIT, strict=True)]
POLL_SECONDS = 0.05


class JobOut(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)

    id: int
    kind: str
    actor: str
    state: JobState
    progress: float | None
    """From 0 to 1, or null if unknown."""
    message: str | None
    """The current step."""
    parts: int
    """The number of subjobs, or 0 if the job was not split."""
    losses: int
    """The number of restarts after a worker was lost."""
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    parameters: dict[str, Any]
    result: dict[str, Any] | None
    """Null in list responses."""


class PeriodicWorkOut(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)

    name: str
    seconds: float
    due_at: datetime
    succeeded_at: datetime | None
    failures: int
    """The number of consecutive failures."""
    error: str | None


class PackingIn(RequestBody):
    model_config = build_examples_config({"strategy": "pack", "time_limit": 10})

    strategy: Strategy | None = None
    time_limit: TimeLimit | None = None
    """In seconds."""
    apply: StrictBool = False
    """Revalidate and commit the placements. Otherwise they are only returned."""


def build_job_view(record: JobRecord) -> JobOut:
    return JobOut.model_validate(record)


@router.get("/v1/jobs")
def list_jobs(
    service: ServiceDependency,
    caller: Operator,
    page: Pagination,
    state: JobState | None = None,
    kind: Name | None = None,
) -> Page[JobOut]:
    """List jobs, newest first."""
    query = SELECT_JOBS if state is None else SELECT_JOBS.where(PUBLIC_STATE.in_([state]))
    query = query if kind is None else query.where(jobs.c.kind == kind)
    with service.database.read() as connection:
        return page.paginate_rows(
            connection,
            query,
            jobs.c.id,
            lambda row: build_job_view(build_job_record(row)),
            descending=True,
        )


@router.get("/v1/jobs/{id}")
async def read_one_job(
    id: RowId,
    service: ServiceDependency,
    caller: Operator,
    wait: Annotated[float, Query(ge=0, le=30, description="Long-poll timeout in seconds.")] = 0,
) -> JobOut:
    def read_record() -> JobRecord:
        with service.database.read() as connection:
            return read_job(connection, id)

    deadline = time.monotonic() + wait
    while (
        not (record := await run_in_threadpool(read_record)).finished
        and time.monotonic() < deadline
    ):
        await asyncio.sleep(POLL_SECONDS)
    return build_job_view(record)


@router.post("/v1/jobs/{id}/cancel")
def cancel_job(
    id: RowId,
    service: ServiceDependency,
    caller: Annotated[Principal, allow_roles("admin", "reader", "scheduler")],
) -> JobOut:
    """An admin may cancel any job; other roles may cancel only their own."""
    with service.database.read() as connection:
        if caller.role != "admin" and read_job(connection, id).actor != caller.actor:
            raise Problem("forbidden", "only an admin may cancel another actor's job")
    return build_job_view(queue.cancel_job(service, id, caller.actor))


@router.post("/v1/packings", status_code=202)
def submit_packing(
    body: PackingIn,
    service: ServiceDependency,
    caller: Annotated[Principal, allow_roles("admin", "scheduler")],
) -> JobOut:
    """Choose hosts for all unplaced VMs together. The job's result is that of `corepair place`."""
    return build_job_view(queue.submit_job(service, "pack", body.model_dump(), caller.actor))


@router.get("/v1/periodic-work")
def list_periodic_work(
    service: ServiceDependency, caller: Operator, page: Pagination
) -> Page[PeriodicWorkOut]:
    """List the periodic tasks with the outcome of their last run."""
    with service.database.read() as connection:
        build_item = PeriodicWorkOut.model_validate
        return page.paginate_rows(
            connection, select(periodic_work), periodic_work.c.name, build_item
        )
