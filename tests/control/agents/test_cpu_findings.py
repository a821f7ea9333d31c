"""CPU findings and their acceptance, with the agent's own code on one side of the API."""

from dataclasses import asdict, replace

import pytest

from corepair.agents.node.doctor import build_host_report
from corepair.agents.node.policy import merge_policy, parse_policy
from corepair.agents.protocol import AgentReport
from corepair.control.openstack.scheduling.filter_policy import build_filter_policy
from corepair.placement.checker import check_fleet
from corepair.placement.leaks import Leak
from corepair.reports.posture import build_posture_report
from corepair.reports.terminal import render_text
from corepair.solver.planners.rebalance import plan_rebalance
from corepair.solver.planners.request import RebalanceRequest
from support.agent_reports import build_report
from support.api_requests import (
    build_host_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.hypervisor import build_policy, write_cpus

CORES = [(0, 1), (2, 3), (4, 5), (6, 7)]
RETBLEED = {"finding": "retbleed", "hosts": ["h1"]}


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture
def measure(api, client_as, hypervisor, node):
    """Reports these statuses from h1. Returns what it serves, on which both sides must agree."""
    post_fleet(api, hosts=[build_host_entry(smt_leaks=False)])
    agent = client_as("agent", host="h1")

    def report_statuses(**statuses):
        write_cpus(hypervisor.root, CORES, **statuses)
        node.rescanned_at = -float("inf")
        node.discover_guests(parse_policy(agent.get("/v1/agent/policy").json()))
        body = asdict(AgentReport(0, build_host_report(node, released=False)))
        assert agent.post("/v1/agent/report", json=body).status_code == 204
        serves = api.get("/v1/hosts/h1").json()["serves"]
        assert set(serves) == node.hardware.served_boundaries
        return serves

    return report_statuses


def accept_retbleed(api, **overrides):
    return api.post("/v1/finding-acceptances", json=RETBLEED | {"reason": "risk 7"} | overrides)


def test_demoted_host_keeps_and_takes_only_unpromised_vms(api, service, measure):
    place_vm(api, "unpromised")
    place_vm(api, "promised", boundary="vm")
    assert measure(retbleed="Vulnerable") == ["host"]
    assert place_vm(api, "new")["isolation"] == "unprotected"
    assert post_vm(api, "refused", boundary="vm").json()["causes"] == {"isolation": 1}
    statuses = {vm["name"]: vm["isolation"] for vm in api.get("/v1/vms").json()["items"]}
    assert statuses == {"unpromised": "unprotected", "new": "unprotected", "promised": "violated"}
    post_fleet(api, hosts=[build_host_entry("h2")])
    fleet = service.store.read_fleet()
    assert [violation.vms for violation in check_fleet(fleet)] == [("promised",)]
    assert [move.vm for move in plan_rebalance(fleet, RebalanceRequest("repair")).moves] == [
        "promised"
    ]
    with service.store.open_view() as cache:
        assert build_filter_policy(cache).adopted["h1"].best_effort_boundaries == (
            "tenant",
            "vm",
            "process",
        )


def test_unmitigated_mds_refuses_unpromised_vms_too(api, measure):
    measure(mds="Vulnerable")
    assert post_vm(api).json()["causes"] == {"isolation": 1}


def test_acceptance_is_applied_audited_reported_and_withdrawn(api, measure):
    measure(retbleed="Vulnerable")
    assert accept_retbleed(api).json() == {"changed": ["h1"]}
    assert accept_retbleed(api).json() == {"changed": []}
    place_vm(api, "promised", boundary="process")
    assert measure(retbleed="Vulnerable") == ["host", "tenant", "vm", "process"]
    posture = api.get("/v1/reports/posture").json()
    (accepted,) = posture["accepted_findings"]
    assert (accepted["host"], accepted["finding"], accepted["in_effect"]) == (
        "h1",
        "retbleed",
        True,
    )
    assert posture["hosts_with_hypervisor_exposed"] == 1
    assert "risk 7" in render_text(build_posture_report(posture))
    assert api.post("/v1/finding-withdrawals", json=RETBLEED).is_success
    assert api.get("/v1/vms").json()["items"][0]["isolation"] == "violated"
    assert measure(retbleed="Vulnerable") == ["host"]
    assert get_status_and_code(api.post("/v1/finding-withdrawals", json=RETBLEED)) == (
        409,
        "conflict",
    )
    actions = [entry["action"] for entry in api.get("/v1/audit").json()["items"]]
    assert (actions.count("finding.accept"), actions.count("finding.withdraw")) == (1, 1)


def test_acceptance_covers_no_other_finding_or_status(api, measure):
    measure(retbleed="Mitigation: untrained return thunk; SMT vulnerable")
    assert accept_retbleed(api).is_success
    assert measure(retbleed="Vulnerable") == ["host"]
    assert not api.get("/v1/agents/h1").json()["accepted_findings"][0]["in_effect"]
    assert accept_retbleed(api).is_success
    assert measure(retbleed="Vulnerable", meltdown="Vulnerable") == ["host"]


def test_invalid_acceptance_changes_no_host(api, client_as, measure):
    measure(retbleed="Vulnerable")
    assert "it has: retbleed" in accept_retbleed(api, finding="retbled").json()["detail"]
    assert accept_retbleed(api, hosts=["h1", "absent"]).status_code == 404
    outdated = asdict(build_report(mitigated=False, leaks=None))
    client_as("agent", host="h2").post("/v1/agent/report", json=outdated)
    assert "upgrade the agent" in accept_retbleed(api, hosts=["h1", "h2"]).json()["detail"]
    posture = api.get("/v1/reports/posture").json()
    assert posture["accepted_findings"] == []
    assert "that of h2" in posture["alerts"][0]


def test_older_policy_cannot_restore_an_acceptance():
    cached = build_policy(serial=2)
    restored = replace(cached, serial=1, accepted_leaks=(("retbleed", "Vulnerable"),))
    assert merge_policy(restored, cached).accepted_leaks == ()


def test_commands_accept_show_and_withdraw_a_finding(serve, sqlite_url, command, monkeypatch):
    server = serve(sqlite_url)
    monkeypatch.setenv("COREPAIR_SERVER", server.url)
    monkeypatch.setenv("COREPAIR_TOKEN", server.token)
    token = server.client.post("/v1/tokens", json={"role": "agent", "host": "h1"}).json()["token"]
    body = asdict(
        build_report(mitigated=False, leaks=(Leak("retbleed", "Vulnerable", False, True),))
    )
    server.client.post("/v1/agent/report", json=body, headers={"Authorization": f"Bearer {token}"})
    assert "retbleed" in command("agents", "show", "h1").out
    assert command("agents", "accept", "retbleed", "h1", "--reason", "risk 7").status == 0
    assert "risk 7" in command("agents", "posture", "--table", "accepted", "--csv").out
    assert command("agents", "withdraw", "retbleed", "h1").status == 0
    assert "is not accepted" in command("agents", "withdraw", "retbleed", "h1").err
