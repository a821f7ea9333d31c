"""The service's side of node agents, tested over HTTP."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

import pytest

from corepair.agents.node.policy import merge_policy, parse_policy
from corepair.agents.protocol import Finding, VMReport
from corepair.api.host_change_notifier import HostChangeNotifier
from corepair.control.agents.heartbeat_monitor import check_heartbeats
from corepair.control.agents.settings import AgentSettings
from corepair.reports.posture import build_posture_report
from corepair.reports.terminal import render_text
from support.agent_reports import build_report
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.servers import wait_until

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def disable_heartbeat_monitor(monkeypatch):
    """Tests call `check_heartbeats` themselves, with a fake clock."""
    monkeypatch.setattr("corepair.control.agents.tasks.check_heartbeats", lambda _: None)


class FakeAgent:
    def __init__(self, client):
        self.client, self.policy = client, None

    def fetch_policy(self, wait_s=0):
        cached = self.policy
        query = (
            {"lineage": cached.lineage, "serial": cached.serial, "tag": cached.tag}
            if cached
            else {}
        )
        response = self.client.get("/v1/agent/policy", params={**query, "wait_s": wait_s})
        if response.status_code == 200:
            self.policy = merge_policy(parse_policy(response.json()), cached)
        return response.status_code

    def send_report(self, sent):
        response = self.client.post("/v1/agent/report", json=asdict(sent) | {"later": "field"})
        assert response.status_code == 204, response.text

    def run_cycle(self, **options):
        self.fetch_policy()
        self.send_report(build_report(self.policy, **options))
        return self

    @property
    def boundaries(self):
        return [vm.boundary for vm in self.policy.vms]


@pytest.fixture
def create_agent(client_as):
    return lambda host: FakeAgent(client_as("agent", host=host))


@pytest.fixture
def advance_clock(service):
    """`advance_clock(seconds)` advances time with the service up. Returns the timed-out hosts."""
    current_time = [datetime.now(UTC)]
    service.store.clock = lambda: current_time[0]

    def advance_time(seconds, step=15, each_step=lambda: None):
        timed_out_hosts = []
        for _ in range(seconds // step):
            current_time[0] += timedelta(seconds=step)
            each_step()
            timed_out_hosts += check_heartbeats(service)
        return sorted(timed_out_hosts)

    return advance_time


def get_isolation(api, name="v"):
    return api.get(f"/v1/vms/{name}").json()["isolation"]


def build_auth_headers(token):
    return {"Authorization": f"Bearer {token}"}


def post_enrolment(api, secret, host):
    return api.post("/v1/agent/enrolment", json={"host": host}, headers=build_auth_headers(secret))


def test_enrolment_token_is_limited_to_its_host_count(api):
    post_fleet(api, hosts=[build_host_entry("cmp1")])
    secret = api.post("/v1/enrolments", json={"hosts": 3}).json()["token"]
    assert post_enrolment(api, secret, "CMP1.example.org").json()["host"] == "cmp1"
    with ThreadPoolExecutor(6) as pool:
        statuses = list(
            pool.map(lambda n: post_enrolment(api, secret, f"new{n}").status_code, range(6))
        )
    assert sorted(statuses) == [201, 201, 401, 401, 401, 401]
    assert get_status_and_code(api.get("/v1/agent/policy", headers=build_auth_headers(secret))) == (
        401,
        "unauthenticated",
    )


@on_sqlite
def test_closed_enrolment_and_admin_token_cannot_enrol(api):
    issued = api.post("/v1/enrolments", json={}).json()
    assert [item["id"] for item in api.get("/v1/enrolments").json()["items"]] == [issued["id"]]
    assert api.delete(f"/v1/enrolments/{issued['id']}").status_code == 204
    assert get_status_and_code(post_enrolment(api, issued["token"], "h1")) == (
        401,
        "unauthenticated",
    )
    assert api.post("/v1/agent/enrolment", json={"host": "h1"}).status_code == 401


def test_enrolling_host_with_agent_requires_revocation(api):
    secret = api.post("/v1/enrolments", json={"hosts": 9}).json()["token"]
    lost, token = (post_enrolment(api, secret, "h1").json()["token"] for _ in range(2))
    assert api.get("/v1/agent/policy", headers=build_auth_headers(lost)).status_code == 401
    api.post("/v1/agent/report", json=asdict(build_report()), headers=build_auth_headers(token))
    assert get_status_and_code(post_enrolment(api, secret, "h1")) == (409, "already_enrolled")
    api.delete("/v1/agents/h1")
    assert api.get("/v1/agent/policy", headers=build_auth_headers(token)).status_code == 401
    assert api.get("/v1/agents/h1").json()["agent"] == "silent"
    assert post_enrolment(api, secret, "h1").status_code == 201


def test_both_tokens_work_during_a_rotation(api, create_agent):
    old = create_agent("h1")
    new = old.client.post("/v1/agent/tokens").json()["token"]
    assert api.delete("/v1/agent/tokens", headers=build_auth_headers(new)).status_code == 204
    assert (
        old.fetch_policy()
        == api.get("/v1/agent/policy", headers=build_auth_headers(new)).status_code
        == 200
    )
    tokens = api.get("/v1/tokens", params={"host": "h1"}).json()["items"]
    assert sorted(token["expires_at"] is None for token in tokens) == [False, True]


def test_measurement_overrides_declared_host(api, create_agent):
    post_fleet(api, hosts=[build_host_entry(cores=64)])
    place_vm(api)
    create_agent("h1").run_cycle(boundary="host", isolation="violated")
    post_fleet(api, hosts=[build_host_entry(cores=32)])
    host = api.get("/v1/hosts/h1").json()
    assert (host["cores"], host["boundary"], get_isolation(api)) == (4, "host", "violated")
    assert get_status_and_code(post_vm(api, "another")) == (409, "no_host_fits")
    api.delete("/v1/agents/h1", params={"forget": True})
    assert api.get("/v1/hosts/h1").json()["cores"] == 32


@on_sqlite
def test_with_smt_on_and_no_core_scheduling_nothing_shows_as_enforced(api, create_agent):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry(host="h1", boundary="host")])
    create_agent("h1").run_cycle(boundary="host", isolation="unprotected")
    assert get_isolation(api) == "unprotected"


def test_enforced_requires_report_for_current_boundary(api, create_agent):
    post_fleet(api, hosts=[build_host_entry()], tenants=[{"name": "acme", "tier": "tenant"}])
    place_vm(api)
    assert get_isolation(api) == "unobserved"
    agent = create_agent("h1").run_cycle()
    since = api.get("/v1/vms/v").json()["isolation_since"]
    agent.run_cycle()
    assert (get_isolation(api), api.get("/v1/vms/v").json()["isolation_since"]) == (
        "enforced",
        since,
    )
    api.put("/v1/tenants/acme", json={"tier": "vm"})
    agent.send_report(build_report(agent.policy))
    assert get_isolation(api) == "pending"
    agent.run_cycle()
    assert get_isolation(api) == "enforced"
    agent.run_cycle(isolation="violated")
    assert get_isolation(api) == "violated"
    agent.send_report(replace(build_report(agent.policy), vms=()))
    assert get_isolation(api) == "unobserved"


@on_sqlite
def test_agent_is_limited_to_vms_of_its_host(api, create_agent):
    post_fleet(
        api, hosts=[build_host_entry(), build_host_entry("h2")], vms=[build_vm_entry(host="h1")]
    )
    own = create_agent("h1").run_cycle(isolation="violated")
    other = create_agent("h2").run_cycle()
    other.send_report(build_report(own.policy))
    assert (other.policy.vms, get_isolation(api)) == ((), "violated")


@on_sqlite
def test_repair_resets_isolation_since(api, create_agent):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry(host="h1")])
    agent = create_agent("h1").run_cycle()
    sent, timestamps = build_report(agent.policy), []
    for repairs in (0, 1, 1):
        agent.send_report(replace(sent, vms=(replace(sent.vms[0], repairs=repairs),)))
        timestamps.append(api.get("/v1/vms/v").json()["isolation_since"])
    assert timestamps[0] < timestamps[1] == timestamps[2]
    assert get_isolation(api) == "enforced"


@on_sqlite
def test_migration_target_gets_policy_at_hold_and_at_completion(api, create_agent):
    post_fleet(
        api, hosts=[build_host_entry(), build_host_entry("h2")], vms=[build_vm_entry(host="h1")]
    )
    target = create_agent("h2").run_cycle()
    assert api.post("/v1/vms/v/move", json={}).is_success
    assert target.run_cycle().boundaries == ["vm"]
    assert get_isolation(api) == "unobserved"
    assert api.post("/v1/vms/v/confirm", json={}).is_success
    assert (get_isolation(api), target.fetch_policy()) == ("pending", 200)
    target.run_cycle()
    assert get_isolation(api) == "enforced"


def test_long_poll_returns_when_own_host_changes(api, service, create_agent):
    post_fleet(api, hosts=[build_host_entry(zone="a"), build_host_entry("h2", zone="b")])
    agent = create_agent("h1").run_cycle()
    assert agent.fetch_policy(wait_s=0.2) == 204
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(agent.fetch_policy, 60)
        wait_until(lambda: service.get_singleton(HostChangeNotifier)._waiters)
        place_vm(api, "elsewhere", zone="b")
        vm_id = place_vm(api, zone="a")["id"]
        assert result.result(30) == 200
    assert [vm.name for vm in agent.policy.vms] == [vm_id]


def test_long_poll_does_not_recreate_deleted_agent(api, service, create_agent):
    agent = create_agent("h1").run_cycle()
    agent.fetch_policy()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(agent.fetch_policy, 60)
        wait_until(lambda: service.get_singleton(HostChangeNotifier)._waiters)
        assert api.delete("/v1/agents/h1", params={"forget": True}).is_success
        assert result.result(30) == 401
    assert api.get("/v1/agents").json()["items"] == []


@on_sqlite
def test_tenant_chosen_name_matches_no_domain(api, client_as, create_agent):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry("declared", host="h1")])
    body = {"name": "firewall", "tenant": "acme", "vcpus": 1, "memory_mb": 1}
    assert client_as("tenant", tenant="acme").post("/v1/vms", json=body).status_code == 201
    assert {vm.domain for vm in create_agent("h1").run_cycle().policy.vms} == {"declared", None}


@on_sqlite
@pytest.mark.parametrize(
    "fault",
    [
        {"cores": -1},
        {"mitigated": 1},
        {"single_cores": 5},
        {"vms": [VMReport("x", "enforced", 0, vcpus=-1)]},
    ],
)
def test_invalid_report_changes_nothing(api, create_agent, fault):
    result = create_agent("h1").client.post("/v1/agent/report", json=asdict(build_report(**fault)))
    assert get_status_and_code(result) == (422, "invalid_request")
    assert api.get("/v1/hosts").json()["items"] == []


def test_heartbeat_timeout_marks_vms_unobserved_and_excludes_host(api, create_agent, advance_clock):
    post_fleet(
        api,
        hosts=[build_host_entry()],
        vms=[build_vm_entry(host="h1")],
        tenants=[{"name": "open", "tier": "host"}],
    )
    agent = create_agent("h1").run_cycle()
    assert (advance_clock(90), get_isolation(api)) == ([], "enforced")
    assert (advance_clock(30), get_isolation(api)) == (["h1"], "unobserved")
    assert post_vm(api, "isolated").json()["causes"] == {"unobserved": 1}
    place_vm(api, "plain", tenant="open")
    agent.run_cycle()
    assert get_isolation(api) == "enforced"
    place_vm(api, "isolated")


@on_sqlite
def test_service_downtime_is_excluded_from_heartbeat_timeout(api, create_agent, advance_clock):
    create_agent("h1").run_cycle()
    assert advance_clock(15) == advance_clock(3600, step=3600) == advance_clock(90) == []
    assert advance_clock(15) == ["h1"]


@pytest.mark.parametrize("area_settings", [[AgentSettings(agent_grace_seconds=150)]])
def test_mass_timeout_alerts_and_applies_grace_period(api, create_agent, advance_clock):
    agents = []
    for name in ("h1", "h2", "h3", "h4"):
        agents.append(create_agent(name).run_cycle())
        advance_clock(5, step=5)
    survivor = agents[-1].run_cycle
    assert advance_clock(180, each_step=survivor) == []
    assert "Most agents have been silent" in api.get("/v1/reports/posture").json()["alerts"][0]
    assert "corepair_agents_mass_silence 1.0" in api.get("/metrics").text
    assert advance_clock(60, each_step=survivor) == ["h1", "h2", "h3"]


@on_sqlite
def test_recovery_from_mass_timeout_restarts_timeout(api, create_agent, advance_clock):
    agents = [create_agent(name).run_cycle() for name in ("h1", "h2", "h3")]
    assert advance_clock(300) == []

    def run_two_agents():
        for agent in agents[:2]:
            agent.run_cycle()

    assert advance_clock(90, each_step=run_two_agents) == []
    assert api.get("/v1/reports/posture").json()["alerts"] == []
    assert advance_clock(30, each_step=run_two_agents) == ["h3"]


def build_unknown_vms(count):
    return [VMReport(f"found-{n}", "unprotected", 0, vcpus=1, memory_mb=1) for n in range(count)]


def test_discovered_host_is_only_observed_until_adopted(api, create_agent):
    agent = create_agent("h1").run_cycle(vms=build_unknown_vms(4))
    assert get_status_and_code(post_vm(api)) == (409, "no_host_fits")
    [preview] = api.post("/v1/adoptions", json={"hosts": ["h1"], "dry_run": True}).json()[
        "previews"
    ]
    assert [preview[key] for key in ("cores_before", "cores_after", "stranded_threads")] == [
        2,
        4,
        4,
    ]
    assert (agent.fetch_policy(), agent.policy.adopted) == (204, False)
    assert api.post("/v1/adoptions", json={"hosts": ["h1"]}).json()["adopted"]
    place_vm(api)
    assert (agent.run_cycle().policy.adopted, get_isolation(api)) == (True, "enforced")
    api.delete("/v1/hosts/h1/adoption")
    assert (agent.run_cycle().policy.adopted, get_isolation(api)) == (False, "unprotected")


@on_sqlite
@pytest.mark.parametrize(
    ("overrides", "refusal"),
    [
        ({"vms": build_unknown_vms(8)}, "it would be overfull: 8 of 4 cores"),
        ({"conflicts": ("pmd polls on a core that web may use",)}, "pmd polls"),
    ],
)
def test_unsafe_adoption_is_refused_atomically_unless_overridden(
    api, create_agent, overrides, refusal
):
    create_agent("fine").run_cycle()
    create_agent("tight").run_cycle(**overrides)
    refused = api.post("/v1/adoptions", json={"hosts": ["fine", "tight"]})
    assert get_status_and_code(refused) == (409, "adoption_refused")
    assert refusal in refused.json()["detail"]
    if "vms" in overrides:
        assert refused.json()["previews"][1]["throughput"][1] < 0.9
    assert not api.get("/v1/hosts/fine").json()["adopted"]
    api.post("/v1/adoptions", json={"hosts": ["fine", "tight"], "override": True})
    assert api.get("/v1/hosts/tight").json()["adopted"]
    assert refusal in api.get("/v1/audit", params={"subject": "tight"}).text


@on_sqlite
def test_after_a_restore_nothing_is_loosened_until_an_admin_confirms(
    api, create_agent, sqlite_url, tmp_path
):
    def copy_database(source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    post_fleet(api, hosts=[build_host_entry()], tenants=[{"name": "acme", "tier": "tenant"}])
    vm_id = place_vm(api)["id"]
    agent = create_agent("h1").run_cycle()
    database, backup = sqlite_url.removeprefix("sqlite:///"), tmp_path / "backup.db"
    copy_database(database, backup)
    api.put("/v1/tenants/acme", json={"tier": "process"})
    assert agent.run_cycle().boundaries == ["process"]
    copy_database(backup, database)
    # The restored database's serial must not pass the agent's, however many changes follow.
    for _ in range(3):
        place_vm(api, "passing")
        agent.run_cycle()
        api.delete("/v1/vms/passing")
    assert agent.run_cycle().boundaries[0] == "process"
    assert api.get("/v1/agents/h1").json()["would_loosen"] == [vm_id]
    assert (get_isolation(api), len(api.get("/v1/reports/posture").json()["alerts"])) == (
        "enforced",
        1,
    )
    confirmed = api.post("/v1/policy-confirmations", json={"hosts": None})
    assert confirmed.json() == {"confirmed": ["h1"]}
    assert agent.run_cycle().boundaries == ["tenant"]
    assert not api.get("/v1/agents/h1").json()["holds_newer_policy"]


def test_new_database_loosens_nothing_until_an_admin_confirms(api, create_agent):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry(host="h1", boundary="host")])
    agent = create_agent("h1").run_cycle()
    cached = replace(agent.policy.vms[0], boundary="vm")
    agent.policy = replace(agent.policy, lineage="another", serial=0, vms=(cached,), tag="")
    assert agent.run_cycle().boundaries == ["vm"]
    api.post("/v1/policy-confirmations", json={"hosts": ["h1"]})
    assert agent.run_cycle().boundaries == agent.run_cycle().boundaries == ["host"]


def test_posture_lists_exposures_with_reason_and_start_time(api, create_agent, advance_clock):
    names = ("good", "bad", "blind")
    post_fleet(
        api,
        hosts=[build_host_entry(n) for n in names],
        vms=[build_vm_entry(f"on-{n}", host=n) for n in names],
    )
    findings = (Finding("hook_missing", "no hook", "install it"),)
    good = create_agent("good").run_cycle(findings=findings, vms=build_unknown_vms(1))
    bad = create_agent("bad").run_cycle(boundary="host", isolation="violated", smt_leaks=True)
    started_at = api.get("/v1/reports/posture").json()["at"]
    advance_clock(30)
    good.run_cycle(findings=findings, vms=build_unknown_vms(2))
    bad.run_cycle(boundary="host", isolation="violated", smt_leaks=True, findings=findings)
    posture = api.get("/v1/reports/posture").json()
    counts = {name: item["vms"] for name, item in posture["isolation"].items() if item["vms"]}
    assert counts == {"enforced": 1, "violated": 1, "unobserved": 1}
    assert [(vm["name"], vm["reason"], vm["since"]) for vm in posture["exposed_vms"]] == [
        ("on-bad", "its host serves only host", started_at),
        ("on-blind", "its host has no agent", started_at),
    ]
    assert [(f["code"], f["hosts"], f["since"]) for f in posture["findings"]] == [
        ("hook_missing", 2, started_at)
    ]
    assert (posture["hosts_with_hypervisor_exposed"], posture["unknown_vms"]) == (2, 2)
    text = render_text(build_posture_report(posture), 200)
    assert "30 s" in text
    assert "SCAv2" in text
