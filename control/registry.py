"""Every job handler, periodic task, lifespan hook and metric collector of the service.

Job kinds and task names are stored in the database and shown by the API, so they never change.
Importing this module must not load OR-Tools, openstacksdk or Celery.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from prometheus_client import Metric

from corepair.control.agents.metrics import collect_agent_metrics
from corepair.control.agents.tasks import monitor_heartbeats
from corepair.control.background_tasks import run_background_tasks
from corepair.control.billing import tasks as billing_tasks
from corepair.control.inventory.metrics import collect_fleet_metrics
from corepair.control.jobs import tasks as job_tasks
from corepair.control.jobs.embedded import supervise_child_processes
from corepair.control.jobs.handler import JobHandler, JobHandlers, Partitioner
from corepair.control.jobs.leases import requeue_expired_leases
from corepair.control.jobs.metrics import collect_job_metrics
from corepair.control.jobs.scheduler import PeriodicTask
from corepair.control.openstack import tasks as openstack_tasks
from corepair.control.openstack.execution.executor import execute_plans
from corepair.control.openstack.metrics import collect_openstack_metrics
from corepair.control.plans import plan_job
from corepair.control.plans import tasks as plan_tasks
from corepair.control.plans.metrics import collect_plan_metrics
from corepair.control.plans.pack_job import run_pack_job
from corepair.control.plans.proposals import request_audits
from corepair.control.plans.whatif_job import run_whatif_job
from corepair.control.service import Service

LifespanHook = Callable[[Service], AbstractContextManager[None]]
"""Entered in list order at startup, and exited in reverse order at shutdown."""

MetricCollector = Callable[[Service], Iterable[Metric]]
"""Computes metrics from the database at each scrape, so every process reports the same values.

`/metrics` may be public: no label may hold a host, tenant or VM name.
"""

JOB_HANDLERS: JobHandlers = {
    "openstack_sync": JobHandler(openstack_tasks.run_sync_job),
    "pack": JobHandler(run_pack_job),
    "plan": JobHandler(
        plan_job.run_plan_job,
        commit=plan_job.commit_plan_job,
        partitioner=Partitioner(plan_job.split_plan_job, plan_job.merge_plan_results),
    ),
    "whatif": JobHandler(run_whatif_job),
}

PERIODIC_TASKS = (
    PeriodicTask("audit_fleet", request_audits, plan_tasks.get_audit_interval),
    PeriodicTask("execute_plans", execute_plans, openstack_tasks.get_poll_interval),
    PeriodicTask("follow_ledger", billing_tasks.apply_new_ledger_entries, 60),
    PeriodicTask(
        "openstack_full_sync", openstack_tasks.run_full_sync, openstack_tasks.get_sync_interval
    ),
    PeriodicTask(
        "openstack_sync", openstack_tasks.run_incremental_sync, openstack_tasks.get_sync_interval
    ),
    PeriodicTask("prune_jobs_and_plans", plan_tasks.prune_jobs_and_plans, 3600),
    PeriodicTask("recover_jobs", requeue_expired_leases, 2),
    PeriodicTask("roll_up_samples", billing_tasks.compact_samples, 300),
    PeriodicTask("send_jobs", job_tasks.republish_jobs, job_tasks.get_republish_interval),
    PeriodicTask("tend_plans", plan_tasks.reconcile_plans, 5),
)


def run_embedded_processes(service: Service) -> AbstractContextManager[None]:
    return supervise_child_processes(service, JOB_HANDLERS, PERIODIC_TASKS)


SERVER_HOOKS: tuple[LifespanHook, ...] = (
    billing_tasks.validate_billing_settings,
    run_embedded_processes,
)
"""Run once for each `corepair serve`, whatever its number of API processes."""

API_PROCESS_HOOKS: tuple[LifespanHook, ...] = (
    monitor_heartbeats,
    billing_tasks.open_report_pool,
    run_background_tasks,
)
"""Run in each API process."""

METRIC_COLLECTORS: tuple[MetricCollector, ...] = (
    collect_agent_metrics,
    collect_fleet_metrics,
    collect_job_metrics,
    collect_plan_metrics,
    collect_openstack_metrics,
)
