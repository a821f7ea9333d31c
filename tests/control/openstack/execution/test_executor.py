"""The executor against a simulated Nova that hangs, breaks and refuses."""

from dataclasses import asdict
from datetime import timedelta

import pytest

from corepair.agents.nova.protocol import DECISIONS_PATH, SchedulingRequest
from corepair.control.agents.reports import record_report
from corepair.control.db.tables import get_utc_now
from corepair.control.openstack.execution.executor import execute_plans
from corepair.control.openstack.nova.client import CloudError
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.plans.refused_moves import read_refused_moves
from corepair.control.settings import OpenStackSettings
from support.agent_reports import build_report
from support.api_requests import build_vm_entry, post_fleet
from support.job_fixtures import run_queued_jobs


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


@pytest.fixture
def area_settings(simulated):
    return [OpenStackSettings(openstack_max_migrations=2, openstack_max_migrations_per_host=9)]


@pytest.fixture
def drain(simulated, service, api):
    """An approved drain of five VMs. Returns a function that gives its present state."""
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host, vcpus=16)
        record_report(service, host, build_report(cores=8))
    for _ in range(5):
        simulated.add_server("cmp1")
    sync_cloud(service)
    assert api.post("/v1/adoptions", json={"hosts": ["cmp1", "cmp2"]}).is_success
    request = {"goal": "drain", "hosts": ["cmp1"], "n_plus_one": False, "limits": {"per_host": 9}}
    api.post("/v1/plans", json=request)
    run_queued_jobs(service)
    assert api.post("/v1/plans/1/approve").is_success

    def accept_migration(name, body):
        if "os-migrateLive" in (body or {}):
            simulated.update_server(name, task_state="migrating")
            simulated.add_migration(name, body["os-migrateLive"]["host"])
        return 202, {}

    simulated.on_action = accept_migration
    return lambda: api.get("/v1/plans/1/progress").json()


def count_vms_on_target(service):
    with service.store.open_view() as cache:
        return len(cache.vms_by_host["cmp2"])


def finish_migrations(simulated, status):
    for migration in simulated.migrations:
        if migration["status"] == "running":
            migration["status"] = status
            simulated.update_server(migration["instance_uuid"], task_state=None)


def test_drain_disables_host_first_and_respects_limit(simulated, service, drain):
    for _ in range(3):
        execute_plans(service)
    writes = [line.split()[0] for line in simulated.requests if not line.startswith("GET")]
    assert (writes[0], writes.count("POST")) == ("PUT", 2)
    assert drain()["progress"]["running"] == count_vms_on_target(service) == 2


def test_several_failures_stop_the_plan(simulated, service, drain):
    for _ in range(5):
        execute_plans(service)
        finish_migrations(simulated, "error")
    assert (drain()["state"], drain()["detail"]) == (
        "failed",
        "stopped after 3 of its moves failed",
    )
    assert (len(simulated.migrations), count_vms_on_target(service)) == (4, 0)


def test_timed_out_migration_is_aborted_and_keeps_hold_until_terminal(simulated, service, drain):
    execute_plans(service)
    service.store.clock = lambda: get_utc_now() + timedelta(hours=2)
    execute_plans(service)
    assert sum(line.startswith("DELETE") for line in simulated.requests) == 2
    assert count_vms_on_target(service) == drain()["progress"]["running"] == 2
    finish_migrations(simulated, "cancelled")
    execute_plans(service)
    assert drain()["progress"]["failed"] == 2


def test_nova_outage_fails_no_move_and_keeps_holds(simulated, service, drain):
    accept_migration = simulated.on_action
    simulated.on_action = lambda name, body: (200 if "status" in body else 503, {})
    for _ in range(2):
        with pytest.raises(CloudError, match="503"):
            execute_plans(service)
    sync_cloud(service, full=True)
    assert count_vms_on_target(service) == drain()["progress"]["running"] == 2
    simulated.on_action = accept_migration
    execute_plans(service)
    assert (len(simulated.migrations), drain()["progress"]["failed"]) == (2, 0)


def test_server_stopped_since_planning_is_not_migrated(simulated, service, drain):
    for name in simulated.servers:
        simulated.update_server(name, vm_state="stopped")
    execute_plans(service)
    assert (drain()["progress"]["failed"], simulated.migrations) == (2, [])


def test_failure_after_arrival_records_server_on_target(simulated, service, drain):
    execute_plans(service)
    for migration in simulated.migrations:
        simulated.update_server(migration["instance_uuid"], host="cmp2", task_state=None)
    execute_plans(service)
    assert drain()["progress"]["running"] == 2, "Nova has not cleaned up yet"
    finish_migrations(simulated, "error")
    execute_plans(service)
    assert drain()["progress"]["failed"] == 2
    hosts = {vm.name: vm.host for vm in service.store.read_fleet().vms.values()}
    assert [hosts[migration["instance_uuid"]] for migration in simulated.migrations[:2]] == [
        "cmp2"
    ] * 2


@pytest.mark.parametrize("by_the_filter", [False, True])
def test_only_nova_refusals_are_recorded(simulated, service, api, drain, by_the_filter):
    def refuse_migration(name, body):
        if "os-migrateLive" not in body:
            return 200, {}
        if by_the_filter:
            request_body = SchedulingRequest(
                name, "acme", 1, 1024, {"c": []}, boundary="vm", exists=True
            )
            assert api.post(DECISIONS_PATH, json=asdict(request_body)).json()["hosts"] == []
        return 400, {"badRequest": {"message": "No valid host was found."}}

    simulated.on_action = refuse_migration
    execute_plans(service)
    assert drain()["progress"]["failed"] == 2
    with service.database.read() as connection:
        assert len(read_refused_moves(connection)) == (0 if by_the_filter else 2)


def test_non_nova_vms_require_manual_executor(simulated, service, api):
    def propose_drain():
        api.post("/v1/plans", json={"goal": "drain", "hosts": ["cmp1"], "n_plus_one": False})
        run_queued_jobs(service)

    def migrate_server(name, body):
        if "os-migrateLive" in body:
            simulated.update_server(name, host=body["os-migrateLive"]["host"])
        return 202, {}

    for host in ("cmp1", "cmp2"):
        simulated.add_host(host, vcpus=16)
        record_report(service, host, build_report(cores=8))
    simulated.add_server("cmp1")
    simulated.on_action = migrate_server
    sync_cloud(service)
    assert api.post("/v1/adoptions", json={"hosts": ["cmp1", "cmp2"]}).is_success
    post_fleet(api, vms=[build_vm_entry(f"appliance-{index}", host="cmp1") for index in range(3)])
    propose_drain()
    assert api.post("/v1/plans/1/approve").json()["executor"] == "openstack"
    for _ in range(2):
        execute_plans(service)
    plan = api.get("/v1/plans/1").json()
    moves = [move for wave in plan["waves"] for move in wave]
    assert plan["state"] == "partial"
    assert sorted(move["state"] for move in moves) == ["done", "skipped", "skipped", "skipped"]
    assert sum("is not a Nova server" in (move["detail"] or "") for move in moves) == 3

    propose_drain()
    refusal = api.post("/v1/plans/2/approve", json={"executor": "openstack"})
    assert (refusal.status_code, "needs the manual executor" in refusal.text) == (409, True)
    assert api.post("/v1/plans/2/approve").json()["executor"] == "manual"


def test_sync_sets_nova_origin_of_observed_server(simulated, service, api):
    simulated.add_host("cmp1")
    sync_cloud(service)
    name = simulated.add_server("cmp1")
    entry = {"id": name, "name": name, "tenant": "acme", "vcpus": 1, "memory_mb": 1024}
    response = api.post("/v1/observations", json={"vms": [entry | {"host": "cmp1"}]})
    assert response.is_success, response.text
    sync_cloud(service)
    with service.store.open_view() as cache:
        assert cache.vms[name].origin == "nova"
