"""How drains disable and enable compute services, and stop unfit moves, on a simulated Nova."""

import pytest

from corepair.control.agents.reports import record_report
from corepair.control.openstack.execution.executor import execute_plans
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.plans.execution import start_moves
from support.agent_reports import build_report
from support.stored_plans import propose_plan


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


@pytest.fixture
def compute(simulated, service, api):
    """The compute service of cmp1, whose one server fits on cmp2 only under the tenant tier."""
    for host, cores in (("cmp1", 8), ("cmp2", 2)):
        simulated.add_host(host, vcpus=2 * cores)
        record_report(service, host, build_report(cores=cores))
    api.put("/v1/tenants/acme", json={"tier": "tenant"}).raise_for_status()
    for host in ("cmp1", "cmp2", "cmp2"):
        simulated.add_server(host)
    sync_cloud(service)
    api.post("/v1/adoptions", json={"hosts": ["cmp1", "cmp2"]}).raise_for_status()
    compute = simulated.hosts["cmp1"]["service"]

    def handle_request(name, body):
        if name == compute["id"]:
            compute.update({"disabled_reason": None} | body)
        elif "os-migrateLive" in (body or {}):
            simulated.update_server(name, task_state="migrating")
            simulated.add_migration(name, body["os-migrateLive"]["host"])
        return 202, {}

    simulated.on_action = handle_request
    return compute


def approve_drain(api, service):
    path = f"/v1/plans/{propose_plan(api, service, goal='drain', hosts=['cmp1'])['id']}"
    api.post(path + "/approve").raise_for_status()
    return path


def get_host_state(api):
    return api.get("/v1/hosts/cmp1").json()["state"]


@pytest.mark.parametrize("activate", [False, True])
def test_cancelling_enables_the_service_that_the_drain_disabled(api, service, compute, activate):
    path = approve_drain(api, service)
    assert get_host_state(api) == "maintenance"
    execute_plans(service)
    assert compute["status"] == "disabled"
    api.post(path + "/cancel")
    if activate:
        api.delete("/v1/hosts/cmp1/maintenance").raise_for_status()
    execute_plans(service)
    assert (compute["status"], get_host_state(api)) == ("enabled", "active")


@pytest.mark.parametrize("drain_disables_first", [False, True])
def test_cancelling_keeps_a_service_that_an_operator_disabled(
    api, service, compute, drain_disables_first
):
    path = approve_drain(api, service)
    if drain_disables_first:
        execute_plans(service)
    compute.update(status="disabled", disabled_reason="bad DIMM")
    execute_plans(service)
    api.post(path + "/cancel")
    execute_plans(service)
    assert (compute["disabled_reason"], get_host_state(api)) == ("bad DIMM", "maintenance")


def test_the_service_stays_disabled_until_the_last_drain_is_cancelled(api, service, compute):
    first = approve_drain(api, service)
    api.post(first + "/pause")
    execute_plans(service)
    second = approve_drain(api, service)
    api.post(first + "/cancel")
    execute_plans(service)
    assert compute["disabled_reason"] == "drained by corepair plan 2"
    api.post(second + "/cancel")
    execute_plans(service)
    assert compute["status"] == "enabled"


def test_enabling_the_service_after_a_drain_activates_the_host(api, service, simulated, compute):
    path = approve_drain(api, service)
    execute_plans(service)
    (migration,) = simulated.migrations
    migration["status"] = "completed"
    simulated.update_server(migration["instance_uuid"], task_state=None)
    simulated.servers[migration["instance_uuid"]]["OS-EXT-SRV-ATTR:host"] = "cmp2"
    execute_plans(service)
    assert (api.get(path).json()["state"], get_host_state(api)) == ("done", "maintenance")
    compute.update(status="enabled", disabled_reason=None)
    sync_cloud(service)
    execute_plans(service)
    assert (compute["status"], get_host_state(api)) == ("enabled", "active")


def test_nova_is_not_asked_for_a_move_whose_held_target_is_overfull(
    api, service, simulated, compute
):
    path = approve_drain(api, service)
    start_moves(service, 1)
    api.put("/v1/tenants/acme", json={"tier": "vm"}).raise_for_status()
    execute_plans(service)
    assert (api.get(path).json()["progress"]["skipped"], simulated.migrations) == (1, [])


def test_a_live_migration_to_an_overfull_target_is_aborted(api, service, simulated, compute):
    approve_drain(api, service)
    execute_plans(service)
    api.put("/v1/tenants/acme", json={"tier": "vm"}).raise_for_status()
    execute_plans(service)
    assert sum(line.startswith("DELETE") for line in simulated.requests) == 1
