"""The job handler and the periodic tasks of the OpenStack integration."""

from corepair.control.jobs.context import JobContext
from corepair.control.jobs.handler import JobResult
from corepair.control.openstack.sync.cloud_sync import is_full_sync_due, read_sync_state, sync_cloud
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings


def get_poll_interval(service: Service) -> float | None:
    settings = service.get_settings(OpenStackSettings)
    return settings.openstack_poll_seconds if settings.openstack_cloud else None


def get_sync_interval(service: Service) -> float | None:
    settings = service.get_settings(OpenStackSettings)
    return settings.openstack_sync_seconds if settings.openstack_cloud else None


def run_incremental_sync(service: Service) -> None:
    """Read Nova's changes since the last sync, which confirms holds before they expire."""
    if read_sync_state(service) is not None:
        sync_cloud(service)


def run_full_sync(service: Service) -> None:
    """Runs if due. It is a separate task so that its latency or failure delays no other sync."""
    if is_full_sync_due(service):
        sync_cloud(service, full=True)


def run_sync_job(job: JobContext) -> JobResult:
    job.report_progress(0, "reading Nova")
    return sync_cloud(job.service, full=job.parameters["full"]).to_document()
