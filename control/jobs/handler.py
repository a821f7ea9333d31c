"""The functions that implement one kind of job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from corepair.control.jobs.context import JobContext
from corepair.control.jobs.records import JobKind

JobResult = dict[str, Any]
"""Stored as JSON."""


@dataclass(frozen=True, slots=True)
class Partitioner:
    split: Callable[[JobContext], list[dict[str, Any]]]
    """Returns the parameters of each part. With fewer than two, the job runs unsplit."""
    merge: Callable[[JobContext, list[JobResult]], JobResult]
    """Combines the results of the parts, which may have run on any workers."""


@dataclass(frozen=True, slots=True)
class JobHandler:
    """An `InputError` fails the job with its message. The functions must be picklable."""

    run: Callable[[JobContext], JobResult]
    """Runs the job or one of its parts, and runs again if its worker dies."""
    commit: Callable[[JobContext, Connection, JobResult], JobResult] | None = None
    """Runs exactly once, in the transaction that completes the job. Returns the stored result."""
    partitioner: Partitioner | None = None


JobHandlers = Mapping[JobKind, JobHandler]
