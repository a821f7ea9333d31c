"""The context that a job handler receives."""

from dataclasses import dataclass, field
from threading import Event
from typing import Any

from corepair.control.service import Service


class JobInterrupted(BaseException):
    """The job was cancelled, or leased to another worker. Handlers must not catch this."""


@dataclass(slots=True)
class JobContext:
    id: int
    parameters: dict[str, Any]
    service: Service
    actor: str = "system"
    status: tuple[float | None, str | None] = (None, None)
    interrupted: Event = field(default_factory=Event)

    def report_progress(self, fraction: float | None, message: str) -> None:
        """Cheap enough for a loop. Raises `JobInterrupted` if the lease was lost."""
        if self.interrupted.is_set():
            raise JobInterrupted
        self.status = fraction, message

    def should_stop(self) -> bool:
        return self.interrupted.is_set()
