"""With a cloud set, promised VMs go only to hosts that an agent has measured."""

from dataclasses import asdict

import pytest

from corepair.agents.nova.protocol import SchedulingRequest, decode_policy
from corepair.control.agents.reports import record_report
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.solver.planners.pack.planner import pack_fleet
from corepair.solver.planners.rebalance import plan_rebalance
from corepair.solver.planners.request import RebalanceRequest
from support.agent_reports import build_report
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


@pytest.mark.parametrize("boundary", ["vm", "process"])
def test_declared_host_takes_a_promised_server_only_once_measured(api, service, boundary):
    post_fleet(api, hosts=[build_host_entry(boundary=boundary)])

    def get_hosts(server, **request):
        scheduling_request = SchedulingRequest(server, "acme", 1, 1024, {"cell": ["h1"]}, **request)
        cached = decode_policy(api.get("/v1/openstack/policy").json()).select_hosts(
            scheduling_request
        )
        response = api.post("/v1/openstack/decisions", json=asdict(scheduling_request)).json()
        assert cached.hosts == response["hosts"]
        return response["hosts"]

    assert get_hosts("promised", boundary=boundary) == []
    assert get_hosts("unpromised") == ["h1"]
    assert post_vm(api, boundary=boundary).json()["causes"] == {"unmeasured": 1}
    record_report(service, "h1", build_report(boundary=boundary))
    assert get_hosts("promised", boundary=boundary) == ["h1"]


def test_plans_and_packing_send_only_unpromised_vms_to_an_unmeasured_host(api, service):
    post_fleet(api, hosts=[build_host_entry("measured")])
    record_report(service, "measured", build_report())
    place_vm(api, "promised", boundary="vm")
    place_vm(api, "unpromised")
    post_fleet(api, hosts=[build_host_entry("declared")])
    plan = plan_rebalance(
        service.store.read_fleet(), RebalanceRequest("drain", hosts=("measured",))
    )
    assert [move.vm for move in plan.moves] == ["unpromised"]
    post_fleet(api, vms=[build_vm_entry("a", 6, boundary="vm"), build_vm_entry("b", 6)])
    assert pack_fleet(service.store.read_fleet(), "pack", 1).placements == {"b": "declared"}


def test_export_has_no_derived_keys_and_reloads_unchanged(api, service):
    post_fleet(api, hosts=[build_host_entry()])
    place_vm(api)
    exported = api.get("/v1/fleet")
    assert "awaits_measurement" not in exported.text
    post_fleet(api, **exported.json())
    assert not api.get("/v1/vms").json()["items"][0]["promised"]


def test_adoption_is_refused_until_the_host_is_measured(api, service, simulated):
    simulated.add_host("cmp1")
    sync_cloud(service)
    refused = api.post("/v1/adoptions", json={"hosts": ["cmp1"]})
    assert "no agent has measured it" in refused.json()["detail"]
    record_report(service, "cmp1", build_report())
    assert api.post("/v1/adoptions", json={"hosts": ["cmp1"]}).is_success


def enrol_agent(api, client_as, name):
    secret = api.post("/v1/enrolments", json={}).json()["token"]
    agent = client_as(None)
    headers = {"Authorization": f"Bearer {secret}"}
    token = agent.post("/v1/agent/enrolment", json={"host": name}, headers=headers).json()["token"]
    agent.headers["Authorization"] = f"Bearer {token}"
    return agent


def test_agent_enrolled_under_alias_before_sync_adds_no_host(api, client_as, service, simulated):
    agent = enrol_agent(api, client_as, "CMP1.example.org")
    duplicate = enrol_agent(api, client_as, "Cmp1")
    lineage = agent.get("/v1/agent/policy").json()["lineage"]
    simulated.add_host("cmp1")
    sync_cloud(service)
    for _ in range(2):
        assert agent.post("/v1/agent/report", json=asdict(build_report())).status_code == 204
    assert agent.get("/v1/agent/policy").json()["lineage"] == lineage
    refused = duplicate.post("/v1/agent/report", json=asdict(build_report()))
    assert get_status_and_code(refused) == (409, "already_enrolled")
    hosts = api.get("/v1/hosts").json()["items"]
    assert [(host["name"], host["agent"]) for host in hosts] == [("cmp1", "live")]
