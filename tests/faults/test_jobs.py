"""SIGKILL of workers, schedulers, Redis and PostgreSQL during jobs and placements."""

import signal
import sys
from dataclasses import replace

import psutil
import pytest
from sqlalchemy import select

from corepair.control.db.tables.jobs import jobs
from corepair.control.jobs import queue
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.formats.fleet_file import serialize_fleet
from corepair.solver.sample_fleet import generate_fleet, place_randomly
from support.api_requests import post_fleet
from support.servers import Postgres, wait_until
from support.servers import _is_alive as is_alive
from support.traffic import Traffic

pytestmark = pytest.mark.faults


def load_three_zone_fleet(api):
    fleet = place_randomly(generate_fleet(60, 600, seed=1), seed=1)
    hosts = {name: replace(h, zone=f"z{n % 3}") for n, (name, h) in enumerate(fleet.hosts.items())}
    post_fleet(api, **serialize_fleet(replace(fleet, hosts=hosts)))


def submit_plan_job(api, **body):
    response = api.post("/v1/plans", json={"goal": "pair", "time_limit": 2, **body})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def wait_for_job(api, job_id):
    def get_finished_job():
        job = api.get(f"/v1/jobs/{job_id}", params={"wait": 5}).json()
        return job if job.get("finished_at") else None

    return wait_until(get_finished_job, f"job {job_id}")


@pytest.fixture
def open_service():
    """Opens an in-process `Service` on the database of the servers under test."""
    services = []
    yield lambda url: services.append(Service(Settings(database=url))) or services[-1]
    for service in services:
        service.close()


def list_running_leases(service):
    with service.database.read() as connection:
        return connection.scalars(select(jobs.c.lease).filter_by(state="running")).all()


def kill_while_running_job(service, submit_job, list_processes):
    """Suspends the processes first, to ensure that one holds a lease when it is killed."""

    def try_kill():
        with service.database.read() as connection:
            if not connection.scalars(select(jobs.c.id).filter_by(finished_at=None)).all():
                submit_job()
        targets = list_processes()
        for process in targets:
            process.suspend()
        holder_pids = {int(lease.split(":")[1]) for lease in list_running_leases(service)}
        busy_pids = holder_pids & {process.pid for process in targets}
        for process in targets:
            process.send_signal(signal.SIGKILL if busy_pids else signal.SIGCONT)
        return busy_pids

    wait_until(try_kill, "a worker to hold a lease")


@pytest.fixture
def private_postgres():
    with Postgres(durable=False) as server:
        yield server


def test_each_job_completes_once_despite_killed_processes(
    private_postgres, redis, serve, worker, open_service
):
    postgres_url = private_postgres.create_database()
    settings = {
        "COREPAIR_DATABASE": postgres_url,
        "COREPAIR_BROKER": redis.url,
        "COREPAIR_JOB_LEASE_SECONDS": "4",
        "COREPAIR_SCHEDULER_LEASE_SECONDS": "3",
        "COREPAIR_PLAN_SPLIT_HOSTS": "20",
        "COREPAIR_AUDIT_SECONDS": "0",
        "COREPAIR_EMBEDDED_SCHEDULER": "false",
    }
    celery = worker(**settings)
    server, service = serve(postgres_url, **settings), open_service(postgres_url)
    api = server.client
    load_three_zone_fleet(api)
    celery.wait_until_ready()
    # No scheduler runs yet, so only Celery's chord can dispatch the parts and their merge.
    job_ids = [submit_plan_job(api)]
    assert (wait_for_job(api, job_ids[0])["parts"], wait_for_job(api, job_ids[0])["state"]) == (
        3,
        "succeeded",
    )
    leader = worker("--periodic", **settings)
    leader.wait_until_ready()
    standby = worker("--periodic", **settings)

    def list_worker_processes():
        parent = psutil.Process(celery.process.pid)
        return [*parent.children(), parent]

    with Traffic([server], clients=1) as traffic:
        job_ids += [submit_plan_job(api), submit_plan_job(api, max_moves=50), submit_plan_job(api)]
        kill_while_running_job(
            service, lambda: job_ids.append(submit_plan_job(api)), list_worker_processes
        )
        job_ids.append(submit_plan_job(api))  # Its only message is lost with Redis.
        redis.kill(), leader.kill(), celery.kill()
        job_ids.append(submit_plan_job(api, max_moves=50))
        redis.start(), celery.start()
        wait_for_job(api, job_ids[-1])
        redis.kill(), redis.start()  # Also while the worker keeps running.
        job_ids.append(submit_plan_job(api))
        wait_for_job(api, job_ids[-1])
        job_ids += [submit_plan_job(api), submit_plan_job(api, max_moves=50)]
        private_postgres.kill(), private_postgres.start(), service.database.close()
        finished = [wait_for_job(api, job_id) for job_id in job_ids]

    assert [job["state"] for job in finished] == ["succeeded"] * len(job_ids)
    plans = [plan["id"] for plan in api.get("/v1/plans").json()["items"]]
    assert sorted(plans) == sorted(job["result"]["plan"] for job in finished)
    assert "was interrupted: its lease expired" in standby.log.read_text() + leader.log.read_text()
    assert traffic.placed
    # The traffic continues until the hosts are full, so no_host_fits is expected.
    traffic.surprises = [text for text in traffic.surprises if "no_host_fits" not in text]
    traffic.assert_nothing_was_lost(service)
    for process in (celery, standby):
        process.process.terminate()
    assert (celery.process.wait(60), standby.process.wait(60)) == (0, 0)


def test_killed_embedded_worker_is_replaced_and_children_exit_with_the_server(
    sqlite_url, serve, open_service
):
    settings = {"COREPAIR_JOB_LEASE_SECONDS": "3600", "COREPAIR_EMBEDDED_WORKERS": "1"}
    server, service = (
        serve(sqlite_url, COREPAIR_AUDIT_SECONDS="0", **settings),
        open_service(sqlite_url),
    )
    api, job_ids = server.client, []
    load_three_zone_fleet(api)

    def list_lease_holders():
        return [psutil.Process(int(lease.split(":")[1])) for lease in list_running_leases(service)]

    kill_while_running_job(
        service, lambda: job_ids.append(submit_plan_job(api)), list_lease_holders
    )
    job = wait_for_job(api, job_ids[-1])
    assert (job["state"], job["losses"]) == ("succeeded", 1)
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert len(children) >= 2
    server.process.kill()
    wait_until(lambda: not any(map(is_alive, children)), "the children to end")


UNINTERRUPTIBLE_WORKER = """
import time
from corepair.control.jobs import runner
from corepair.control.service import Service
from corepair.control.jobs.handler import JobHandler
handlers = {"uninterruptible": JobHandler(lambda job: time.sleep(600))}
runner.GRACE_SECONDS = 0.1
runner.run_queued_jobs(Service.open(), handlers, owns_process=True)
"""


def test_worker_exits_if_a_cancelled_job_does_not_return(sqlite_url, spawn, open_service):
    service = open_service(sqlite_url)
    job = queue.submit_job(service, "uninterruptible", {}, "test")
    worker = spawn(sys.executable, "-c", UNINTERRUPTIBLE_WORKER, COREPAIR_DATABASE=sqlite_url)
    worker.wait_until(lambda: list_running_leases(service))
    queue.cancel_job(service, job.id, "test")
    assert worker.process.wait(120) == 1
    assert "did not stop" in worker.log.read_text()
