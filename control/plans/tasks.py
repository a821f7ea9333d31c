"""The periodic tasks of stored plans."""

from corepair.control.jobs.queue import prune_jobs
from corepair.control.jobs.settings import JobSettings
from corepair.control.plans.approval import auto_approve_next_plan
from corepair.control.plans.cordons import restore_missing_cordons
from corepair.control.plans.execution import reconcile_manual_moves
from corepair.control.plans.repository import prune_plans
from corepair.control.service import Service


def get_audit_interval(service: Service) -> float | None:
    return service.get_settings(JobSettings).audit_seconds or None


def reconcile_plans(service: Service) -> None:
    """Update cordons and manual moves from the fleet, then apply `auto_approve_goals`."""
    restore_missing_cordons(service)
    reconcile_manual_moves(service)
    auto_approve_next_plan(service)


def prune_jobs_and_plans(service: Service) -> None:
    prune_jobs(service)
    prune_plans(service)
