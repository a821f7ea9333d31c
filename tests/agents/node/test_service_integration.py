"""The agent against a real `corepair serve`, over TLS."""

import shutil
import ssl
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from corepair.agents.client import ServiceClient, ServiceResponseError, ServiceUnreachableError
from corepair.agents.node.daemon import Daemon
from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.state import StateDirectory
from corepair.agents.protocol import Sample
from support.api_requests import build_host_entry, place_vm, post_fleet
from support.prerequisites import find_program
from support.servers import Server, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, migrated_sqlite_file):
    directory = tmp_path_factory.mktemp("service")
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run(
        [
            find_program("openssl", "openssl"),
            *options.split(),
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-keyout",
            key,
            "-out",
            certificate,
        ],
        check=True,
        capture_output=True,
    )
    server = Server(
        f"sqlite:///{shutil.copy(migrated_sqlite_file, directory / 'corepair.db')}",
        directory,
        COREPAIR_TLS_CERTIFICATE=str(certificate),
        COREPAIR_TLS_KEY=str(key),
        COREPAIR_EMBEDDED_SCHEDULER="false",
        COREPAIR_TOKEN_CACHE_SECONDS="0",
        COREPAIR_AGENT_TOKEN_OVERLAP_SECONDS="0",
    )
    server.url, server.certificate = server.url.replace("http", "https"), certificate
    trust = ssl.create_default_context(cafile=certificate)
    server.client = httpx.Client(
        base_url=server.url,
        headers=server.client.headers,
        verify=trust,
        timeout=120,
        trust_env=False,
    )
    yield server.start()
    server.kill()


@pytest.fixture
def enrol(server, hypervisor, command, monkeypatch):
    token = server.client.post("/v1/enrolments", json={}).json()["token"]
    monkeypatch.setenv("COREPAIR_ENROLMENT_TOKEN", token)

    def run_enrol(host, *options, url=server.url):
        state = ("--state-dir", hypervisor.state_directory)
        return command("agent", "enrol", "--server", url, "--host", host, *state, *options)

    return run_enrol


def create_daemon(hypervisor):
    return Daemon(
        Enforcer(hypervisor.root, hypervisor.kernel), StateDirectory(hypervisor.state_directory)
    )


def test_enrolment_verifies_tls_and_can_be_repeated(server, enrol, hypervisor):
    untrusted = enrol("tls")
    assert (untrusted.status, "certificate verify failed" in untrusted.err) == (2, True)
    post_fleet(server.client, hosts=[build_host_entry("tls", zone="tls")])
    for changed in (True, False):
        result = enrol("TLS.example.org", "--ca-file", server.certificate, "--json")
        assert result.json == {"host": "tls", "changed": changed}
    assert "already enrolled as tls" in enrol("other").err
    assert StateDirectory(hypervisor.state_directory).credentials_file.stat().st_mode & 0o077 == 0


def test_enrol_refuses_plain_http_to_remote_host(enrol, monkeypatch):
    monkeypatch.setattr(ServiceClient, "send_request", None)
    refused = enrol("plain", url="http://corepair.invalid")
    assert (refused.status, "--allow-http" in refused.err) == (2, True)


def test_rotation_expires_old_token_without_restart(server, enrol, hypervisor, command):
    enrol("rotating", "--ca-file", server.certificate)
    daemon = create_daemon(hypervisor)
    daemon.connection.fetch_policy(wait_s=0)
    old = daemon.state.load_credentials()
    assert command("agent", "rotate", "--state-dir", hypervisor.state_directory).status == 0
    daemon.connection.send_report(daemon.run_pass())
    with pytest.raises(ServiceResponseError, match="expired"):
        ServiceClient(old.server, old.token, ca_file=old.ca_file).request_json(
            "GET", "/v1/agent/policy"
        )


def test_tier_change_is_enforced_by_running_agent(server, enrol, hypervisor):
    api = server.client
    post_fleet(api, hosts=[build_host_entry("running", zone="running")])
    api.put("/v1/tenants/acme", json={"tier": "tenant"})
    a, b = (hypervisor.start_vm(n, id=place_vm(api, n, 2, zone="running")["id"]) for n in "ab")
    enrol("running", "--ca-file", server.certificate)
    daemon = create_daemon(hypervisor)
    # With no pass due for an hour, only the policy's arrival can cause one.
    thread = threading.Thread(target=daemon.run, args=(3600,), daemon=True)
    thread.start()

    def is_enforced():
        return all(api.get(f"/v1/vms/{name}").json()["isolation"] == "enforced" for name in "ab")

    try:
        wait_until(is_enforced)
        assert len(hypervisor.read_cookies(a, b)) == 1
        api.put("/v1/tenants/acme", json={"tier": "vm"})
        wait_until(is_enforced, seconds=30)
        assert len(hypervisor.read_cookies(a, b)) == 2
    finally:
        daemon.stop()
        daemon.apply_policy(daemon.policy)
        thread.join()


def test_outage_enforces_cache_and_delivers_samples_once(server, enrol, hypervisor, monkeypatch):
    post_fleet(server.client, hosts=[build_host_entry("cut-off", smt_leaks=False, zone="cut-off")])
    vm_id = place_vm(server.client, "c", 2, "bank", zone="cut-off", boundary="process")["id"]
    enrol("cut-off", "--ca-file", server.certificate)
    create_daemon(hypervisor).connection.fetch_policy(wait_s=0)
    vm, daemon = hypervisor.start_vm("c", id=vm_id), create_daemon(hypervisor)
    daemon.policy = replace(daemon.policy, sample_interval_s=0)
    call, stored = ServiceClient.request_json, []

    def drop_first_response(*arguments):
        stored.append(call(*arguments)["samples"])
        if len(stored) == 1:
            raise ServiceUnreachableError("the answer was lost")

    monkeypatch.setattr(ServiceClient, "request_json", drop_first_response)
    for _ in range(3):
        daemon.run_pass()
    assert len(hypervisor.read_cookies(vm) - {0}) == 3
    with pytest.raises(ServiceUnreachableError):
        daemon.connection.send_samples()
    for _ in range(2):
        create_daemon(hypervisor).connection.send_samples()
    assert stored == [2, 0]


def test_rejected_batch_does_not_block_spool(server, enrol, hypervisor):
    enrol("poisoned", "--ca-file", server.certificate)
    daemon = create_daemon(hypervisor)
    now = daemon.spool.read_clock()
    for cpu_ns in (-1, 1):
        daemon.spool.add_samples([Sample("x", now - 10, now, "enforced", cpu_ns=cpu_ns)])
    for remaining_count in (1, 0):
        daemon.connection.send_samples()
        assert len(daemon.spool.build_delivery()[0]) == remaining_count


def test_corrupt_cache_changes_no_cookie(hypervisor):
    vm = hypervisor.start_vm("a")
    hypervisor.set_cookie(vm.vcpus[0])
    before = hypervisor.kernel.read_cookies(vm.threads)
    StateDirectory(hypervisor.state_directory).policy_file.write_text("{")
    assert create_daemon(hypervisor).run_pass().vms[0].isolation == "unprotected"
    assert hypervisor.kernel.read_cookies(vm.threads) == before


def test_commands_enrol_adopt_and_show_posture(server, hypervisor, command, monkeypatch):
    monkeypatch.setenv("COREPAIR_SERVER", server.url)
    monkeypatch.setenv("COREPAIR_TOKEN", server.token)
    monkeypatch.setenv("COREPAIR_CA_FILE", str(server.certificate))
    # As an editor on Windows would save it.
    token = command("agents", "enrolment", "--expires-in", "1h").out.strip()
    Path("token").write_text(f"\ufeff{token}\r\n")
    options = ("--token-file", "token", "--ca-file", server.certificate, "--host", "[b]new")
    assert (
        command("agent", "enrol", *options, "--state-dir", hypervisor.state_directory).status == 0
    )
    for name in "abc":
        hypervisor.start_vm(name, 1)
    daemon = create_daemon(hypervisor)
    daemon.connection.send_report(daemon.run_pass())

    refused = command("hosts", "adopt", "[b]new")
    assert (refused.status, "[b]new: it would be overfull: 3 of 2 cores" in refused.out) == (
        1,
        True,
    )
    assert command("hosts", "adopt", "[b]new", "--override", "--json").json["adopted"]
    assert "hook_missing" in command("agents", "list").out
    assert "a, b, c" in command("agents", "show", "[b]new").out
    assert "corepair-agent install" in command("agents", "posture", "--html").out
    assert command("agents", "confirm", "--all", "--json").json == {"confirmed": []}
    assert command("agents", "revoke", "[b]new").status == 0
    with pytest.raises(ServiceResponseError, match="revoked"):
        daemon.connection.fetch_policy(wait_s=0)
