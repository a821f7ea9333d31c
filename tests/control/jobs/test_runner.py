from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Event

import pytest

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import jobs
from corepair.control.errors import Problem
from corepair.control.jobs import leases, queue
from corepair.control.jobs.handler import JobHandler, Partitioner
from corepair.control.jobs.records import read_job
from corepair.control.jobs.runner import run_job, run_queued_jobs
from corepair.control.jobs.settings import JobSettings
from corepair.placement.errors import InputError
from support.servers import wait_until

KIND = "test_kind"

SIX_PARTS = Partitioner(
    split=lambda job: [{"n": n} for n in range(6)],
    merge=lambda job, results: {"all": [result["n"] for result in results]},
)


@pytest.fixture
def area_settings():
    return [JobSettings(job_lease_seconds=1, max_queued_jobs=30)]


def build_handlers(run, **options):
    return {KIND: JobHandler(run, **options)}


def submit_test_job(service, **parameters):
    return queue.submit_job(service, KIND, parameters, "test").id


def get_job(service, job_id):
    with service.database.read() as connection:
        return read_job(connection, job_id)


def acquire_and_expire_lease(service, job_id):
    lease = leases.acquire_lease(service, job_id)
    with service.database.write() as connection:
        connection.execute(jobs.update(), {"leased_until": get_utc_now() - timedelta(seconds=1)})
    leases.requeue_expired_leases(service)
    return lease


def build_failing_handlers(error, **options):
    def raise_error(job):
        raise error

    return build_handlers(raise_error, **options)


def test_concurrent_workers_run_each_job_once_and_store_its_result(service):
    run_ids = []
    handlers = build_handlers(
        lambda job: run_ids.append(job.id) or {"twice": 2 * job.parameters["n"]}
    )
    job_ids = [submit_test_job(service, n=n) for n in range(20)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_queued_jobs(service, handlers), range(4)))
    assert sorted(run_ids) == job_ids
    results = [get_job(service, job_id).result for job_id in job_ids]
    assert results == [{"twice": 2 * n} for n in range(20)]


def test_failed_job_shows_input_error_message_and_hides_other_exceptions(service):
    errors = []
    for error in (InputError("no host h\0"), KeyError("secret")):
        job_id = submit_test_job(service)
        run_queued_jobs(service, build_failing_handlers(error))
        assert get_job(service, job_id).state == "failed"
        errors.append(get_job(service, job_id).error)
    assert errors == ["no host h ", "corepair failed with KeyError; see job-2 in the worker's log"]


def test_running_job_reports_progress_renews_its_lease_and_stops_when_cancelled(service):
    def report_progress_forever(job):
        while True:
            job.report_progress(0.25, "solving")
            Event().wait(0.01)

    def read_lease_expiry():
        with service.database.read() as connection:
            return connection.execute(jobs.select()).one().leased_until

    job_id = submit_test_job(service)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_job, service, build_handlers(report_progress_forever), job_id)
        try:
            wait_until(lambda: get_job(service, job_id).message == "solving")
            assert get_job(service, job_id).progress == 0.25
            first_expiry = read_lease_expiry()
            wait_until(lambda: read_lease_expiry() > first_expiry)
        finally:
            queue.cancel_job(service, job_id, "test")
        future.result()
    job = get_job(service, job_id)
    assert (job.state, job.result) == ("cancelled", None)


def test_job_cancelled_just_before_completion_commits_nothing(service):
    def cancel_self(job):
        queue.cancel_job(service, job.id, "test")
        return {}

    commits = []
    job_id = submit_test_job(service)
    run_queued_jobs(service, build_handlers(cancel_self, commit=lambda *args: commits.append(args)))
    assert (get_job(service, job_id).state, commits) == ("cancelled", [])


def test_expired_lease_requeues_the_job_and_cannot_store_an_outcome(service):
    job_id = submit_test_job(service)
    expired_lease = acquire_and_expire_lease(service, job_id)
    leases.complete_job(service, expired_lease, lambda _: {"by": "first"})
    assert get_job(service, job_id).state == "queued"
    run_queued_jobs(service, build_handlers(lambda job: {"by": "second"}))
    leases.fail_job(service, expired_lease, "too late")
    job = get_job(service, job_id)
    assert (job.state, job.result, job.losses) == ("succeeded", {"by": "second"}, 1)


def test_job_fails_with_the_cause_after_max_attempts(service):
    job_id = submit_test_job(service)
    for _ in range(leases.MAX_ATTEMPTS):
        acquire_and_expire_lease(service, job_id)
    job = get_job(service, job_id)
    assert job.state == "failed"
    assert "after 3 attempts" in job.error and "lease expired" in job.error


def test_job_is_retried_after_a_database_outage(service):
    outcomes = [{"ok": True}, Problem("database_unavailable", "connection refused")]

    def pop_outcome(job):
        if isinstance(outcome := outcomes.pop(), Problem):
            raise outcome
        return outcome

    job_id = submit_test_job(service)
    run_queued_jobs(service, build_handlers(pop_outcome))
    assert get_job(service, job_id).result == {"ok": True}


def test_parts_run_on_any_worker_and_are_merged_once_in_order(service):
    handlers = build_handlers(lambda job: job.parameters, partitioner=SIX_PARTS)
    job_id = submit_test_job(service)
    part_ids = run_job(service, handlers, job_id)
    run_job(service, handlers, part_ids[-1])
    assert run_job(service, handlers, job_id) == []
    job = get_job(service, job_id)
    assert (job.state, job.message, job.progress) == ("running", "1 of 6 parts are solved", 1 / 6)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda part_id: run_job(service, handlers, part_id), part_ids))
    assert run_queued_jobs(service, handlers) == 1
    assert get_job(service, job_id).result == {"all": [0, 1, 2, 3, 4, 5]}


def test_failed_part_fails_the_job_and_cancelled_job_runs_no_more_parts(service):
    handlers = build_failing_handlers(InputError("zone east is broken"), partitioner=SIX_PARTS)
    failing_id = submit_test_job(service)
    assert run_queued_jobs(service, handlers) == 2
    assert get_job(service, failing_id).error == "zone east is broken"
    cancelled_id = submit_test_job(service)
    run_job(service, handlers, cancelled_id)
    queue.cancel_job(service, cancelled_id, "test")
    assert run_queued_jobs(service, handlers) == 0


def test_input_parameter_reaches_the_handler_and_is_neither_shown_nor_retained(service):
    job_id = submit_test_job(service, n=1, input={"a": 2})
    assert get_job(service, job_id).parameters == {"n": 1}
    run_queued_jobs(service, build_handlers(lambda job: job.parameters["input"]))
    with service.database.read() as connection:
        assert connection.execute(jobs.select()).one().input is None
    assert get_job(service, job_id).result == {"a": 2}


def test_submit_to_a_full_queue_is_rejected(service):
    for _ in range(30):
        submit_test_job(service)
    with pytest.raises(Problem, match="queue is full with 30 jobs"):
        submit_test_job(service)


def test_prune_deletes_only_jobs_that_finished_before_the_retention_period(service):
    old_id, recent_id = submit_test_job(service), submit_test_job(service)
    run_queued_jobs(service, build_handlers(lambda job: {}))
    queued_id = submit_test_job(service)
    with service.database.write() as connection:
        connection.execute(jobs.update(), {"created_at": get_utc_now() - timedelta(days=9)})
        connection.execute(
            jobs.update().filter_by(id=old_id), {"finished_at": get_utc_now() - timedelta(days=8)}
        )
    queue.prune_jobs(service)
    with service.database.read() as connection:
        assert {row.id for row in connection.execute(jobs.select())} == {recent_id, queued_id}
