"""`corepair jobs`: the service's jobs and periodic tasks."""

from itertools import islice

import click

from corepair.cli.options import drop_unset_options
from corepair.cli.service_group import ServiceContext, ServiceGroup

_MAX_LISTED_JOBS = 100

command = ServiceGroup("jobs", default_action="list")

_job_argument = click.argument("job_id", type=int, metavar="JOB")


@command.command("list")
@click.option("--state", help="queued, running, succeeded, failed or cancelled")
@click.option("--kind")
@click.pass_obj
def list_jobs(service: ServiceContext, /, **filters: str | None) -> None:
    """list the newest 100 jobs"""
    query = drop_unset_options(limit=_MAX_LISTED_JOBS, **filters)
    jobs = islice(service.client.iter_items("/v1/jobs", **query), _MAX_LISTED_JOBS)
    service.print_list(jobs, "id kind state actor created_at progress message error")


@command.command("show")
@_job_argument
@click.pass_obj
def show_job(service: ServiceContext, job_id: int) -> None:
    """show one job; --json adds its parameters and its result"""
    keys = "id kind state progress message error parts losses actor created_at finished_at"
    service.print_record(service.client.get(f"/v1/jobs/{job_id}"), keys)


@command.command("cancel")
@_job_argument
@click.pass_obj
def cancel_job(service: ServiceContext, job_id: int) -> None:
    """stop a job, and store no result"""
    job = service.client.post(f"/v1/jobs/{job_id}/cancel")
    service.print_result(job, f"Job {job['id']} is cancelled.")


@command.command("periodic")
@click.pass_obj
def list_periodic_tasks(service: ServiceContext) -> None:
    """list the periodic tasks, with their last outcome"""
    keys = "name seconds succeeded_at due_at failures error"
    service.print_list(service.client.iter_items("/v1/periodic-work"), keys)
