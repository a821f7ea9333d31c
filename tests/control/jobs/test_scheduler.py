from contextlib import contextmanager
from threading import Event, Thread

import pytest

from corepair.control.jobs.scheduler import PeriodicTask, Scheduler
from corepair.control.jobs.settings import JobSettings
from corepair.control.registry import PERIODIC_TASKS
from corepair.control.settings import read_settings
from corepair.placement.errors import InputError
from support.servers import wait_until


@pytest.fixture
def area_settings():
    return [JobSettings(scheduler_lease_seconds=5, audit_seconds=0)]


@contextmanager
def run_scheduler(service, tasks):
    """Enters after the scheduler's first heartbeat."""
    stop, heartbeat = Event(), Event()
    thread = Thread(target=Scheduler(service, tasks).run_until_stopped, args=(stop, heartbeat.set))
    thread.start()
    try:
        wait_until(heartbeat.is_set)
        yield
    finally:
        stop.set()
        thread.join()


def list_task_states(api):
    return {item["name"]: item for item in api.get("/v1/periodic-work").json()["items"]}


def test_standby_scheduler_takes_over_the_due_times_of_the_leader(service):
    runs = []

    def build_tasks(scheduler_name):
        return [
            PeriodicTask("frequent", lambda _: runs.append(scheduler_name), 0.01),
            PeriodicTask("daily", lambda _: runs.append("daily"), 86_400),
        ]

    leader = run_scheduler(service, build_tasks("first"))
    leader.__enter__()
    with run_scheduler(service, build_tasks("second")):
        wait_until(lambda: runs.count("first") > 30 and "daily" in runs)
        assert "second" not in runs
        leader.__exit__(None, None, None)
        wait_until(lambda: runs.count("second") > 30)
    assert runs.count("daily") == 1


def test_failing_task_is_retried_and_reported_and_blocks_no_other(service, api):
    def raise_error(_):
        failures.append(1)
        raise InputError("Nova is unreachable")

    failures, successes, unblock = [], [], Event()
    tasks = [
        PeriodicTask("blocked", lambda _: unblock.wait(), 0.01),
        PeriodicTask("failing", raise_error, 0.01),
        PeriodicTask("healthy", successes.append, 0.01),
    ]
    with run_scheduler(service, tasks):
        wait_until(lambda: len(failures) > 2 and len(successes) > 2)
        assert "corepair_scheduler_up 1.0" in api.get("/metrics").text
        unblock.set()
    states = list_task_states(api)
    assert states["failing"]["error"] == "Nova is unreachable"
    assert states["failing"]["succeeded_at"] is None
    assert states["healthy"]["succeeded_at"] and not states["healthy"]["failures"]
    metrics = api.get("/metrics").text
    assert f'corepair_periodic_failures{{work="failing"}} {len(failures)}.0' in metrics
    assert "corepair_scheduler_up 0.0" in metrics


def test_tasks_disabled_by_settings_are_not_scheduled(service, api):
    with run_scheduler(service, PERIODIC_TASKS):
        names = list_task_states(api).keys()
    assert "recover_jobs" in names and not names & {"audit_fleet", "send_jobs"}


@pytest.mark.parametrize("text", ["repair,pair", " repair, pair ", '["repair", "pair"]'])
def test_goals_setting_accepts_commas_or_json(monkeypatch, text):
    monkeypatch.setenv("COREPAIR_AUTO_APPROVE_GOALS", text)
    assert read_settings(JobSettings).auto_approve_goals == ("repair", "pair")


def test_non_redis_broker_is_rejected_without_showing_its_password(monkeypatch):
    monkeypatch.setenv("COREPAIR_BROKER", "amqp://user:hunter2@host")
    with pytest.raises(InputError, match=r"COREPAIR_BROKER.*redis://") as error:
        read_settings(JobSettings)
    assert "hunter2" not in str(error.value)
