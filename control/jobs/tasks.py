"""The periodic task that publishes the queued jobs for which the broker has no message."""

from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service


def get_republish_interval(service: Service) -> float | None:
    return 1 if service.get_settings(JobSettings).broker else None


def republish_jobs(service: Service) -> None:
    from corepair.control.jobs.broker import Broker  # Loads Celery.

    service.get_singleton(Broker).republish_jobs()
