"""Sync, adoption, boots, a drain and billing on real Nova, with a real `corepair serve`."""

import contextlib
import threading
import time
from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pytest

from corepair.agents.node.daemon import Daemon
from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.state import StateDirectory
from support.cloud import HOSTS
from support.cloud_lab import wait_for_nova
from support.hypervisor import FakeKernel, Hypervisor, write_cpus
from support.servers import ADMIN_TOKEN

pytestmark = pytest.mark.openstack

PRICE_PER_VCPU_HOUR = 3600
"""A charge then equals the vCPU-seconds."""
TOLERANCE_SECONDS = 1
OUTAGE_SECONDS = 3
"""Between the last event of the outage and the restart, so that a late entry would be detected."""


@pytest.fixture
def run_command(lab, command, monkeypatch):
    """Returns the JSON output, after checking the exit status."""
    monkeypatch.setenv("COREPAIR_SERVER", lab.url)
    monkeypatch.setenv("COREPAIR_TOKEN", ADMIN_TOKEN)

    def run_command(*arguments, expected_status=0):
        result = command(*arguments, "--json")
        assert result.status == expected_status, result
        return result.json

    return run_command


@pytest.fixture
def server(lab, serve):
    """Replaces the lab's in-process service, and runs its own sync, jobs and executor."""
    lab.stop_service()
    server = serve(
        lab.database_url,
        "--port",
        str(lab.site.ports["corepair"]),
        wait=False,
        COREPAIR_OPENSTACK_CLOUD="lab",
        COREPAIR_OPENSTACK_SYNC_SECONDS="2",
        COREPAIR_OPENSTACK_POLL_SECONDS="0.5",
        COREPAIR_SCHEDULER_LEASE_SECONDS="5",
    )
    server.client.base_url = lab.url
    return server.wait_until_ready()


@pytest.fixture
def start_agent(server, run_command, tmp_path):
    """Runs the real agent on a generated sysfs tree, with the cookies in a table."""
    with contextlib.ExitStack() as stack:

        def start_agent(host, token_file):
            hypervisor = Hypervisor(tmp_path / host, FakeKernel())
            stack.callback(hypervisor.close)
            write_cpus(hypervisor.root, [(0, 1), (2, 3), (4, 5), (6, 7)])
            options = ("--token-file", token_file, "--state-dir", hypervisor.state_directory)
            run_command("agent", "enrol", "--host", f"{host.upper()}.example.org", *options)
            node = Enforcer(hypervisor.root, hypervisor.kernel)
            daemon = Daemon(node, StateDirectory(hypervisor.state_directory))
            (thread := threading.Thread(target=daemon.run)).start()
            stack.callback(thread.join)
            stack.callback(daemon.stop)
            return hypervisor

        yield start_agent


def get_lifetime(lab, server_id):
    """The launch and termination times in Nova's own record."""
    listing = lab.call_nova("GET", f"/servers/detail?changes-since=2000-01-01&uuid={server_id}")
    (server,) = listing["servers"]
    timestamps = (server[f"OS-SRV-USG:{key}"] for key in ("launched_at", "terminated_at"))
    return [text and datetime.fromisoformat(text).replace(tzinfo=UTC) for text in timestamps]


def delete_server(lab, server_id):
    lab.call_nova("DELETE", f"/servers/{server_id}")
    wait_for_nova(lambda: server_id not in {server["id"] for server in lab.list_servers()})


def test_sync_adopt_boot_drain_and_bill_across_an_outage(
    lab, server, run_command, start_agent, tmp_path
):
    def list_vms(host):
        return {vm["name"]: vm for vm in run_command("hosts", "vms", host)["items"]}

    def run_doctor():
        options = ("--os-cloud", "lab", "--nova-conf", lab.site.directory / "nova.conf")
        checks = run_command("openstack", "doctor", *options)["checks"]
        return {check["name"] for check in checks if check["level"] != "ok"}

    assert "date" not in httpx.get(lab.site.urls["nova"], trust_env=False).headers
    period_start, small, large = datetime.now(UTC), lab.create_flavor(1), lab.create_flavor(2)
    adopted_hosts = HOSTS[:3]

    # A cloud that already runs a server is synced, measured and adopted.
    lab.create_aggregate("isolated", *adopted_hosts)
    existing = lab.boot_server(large, host="cmp1")
    assert run_doctor() == {"adoption"}
    report = run_command("openstack", "sync")
    assert (report["complete"], report["hosts"], report["notes"]) == (True, 4, [])
    assert list_vms("cmp1").keys() == {existing}
    token_file = tmp_path / "enrolment.token"
    token_file.write_text(run_command("agents", "enrolment", "--hosts", 3)["token"])
    hypervisors = {host: start_agent(host, token_file) for host in adopted_hosts}
    for host in adopted_hosts:
        wait_for_nova(lambda host=host: run_command("hosts", "show", host)["boundary"] == "vm")
    assert run_command("openstack", "adopt", "isolated")["adopted"]

    # The tenant buys a tier. Its servers then boot only on adopted hosts, where agents enforce it.
    run_command("tiers", "create", "gold", "--boundary", "vm", "--price", PRICE_PER_VCPU_HOUR)
    before_tier = datetime.now(UTC)
    run_command("tenants", "set", lab.project, "--tier", "gold")
    tier_start = before_tier + (datetime.now(UTC) - before_tier) / 2
    kept, deleted = lab.boot_server(small), lab.boot_server(large)
    assert {lab.get_server_host(kept), lab.get_server_host(deleted)} <= {*adopted_hosts}
    drained_host = lab.get_server_host(kept)
    hypervisors[drained_host].start_vm("instance-1", 1, project=lab.project, id=kept)
    wait_for_nova(lambda: list_vms(drained_host)[kept]["isolation"] == "enforced", "enforcement")
    assert run_doctor() == set()

    # While the service and its sync are down, the filter decides from its cached policy.
    server.kill()
    delete_server(lab, deleted)
    transient, late = lab.boot_server(large), lab.boot_server(small)
    assert {lab.get_server_host(transient), lab.get_server_host(late)} <= {*adopted_hosts}
    time.sleep(OUTAGE_SECONDS)
    delete_server(lab, transient)
    time.sleep(OUTAGE_SECONDS)
    server.start()
    late_host = lab.get_server_host(late)
    wait_for_nova(lambda: late in list_vms(late_host), "the periodic sync")

    # A drain leaves the host empty and disabled, and every server running.
    plan = run_command("hosts", "drain", drained_host)
    run_command("plans", "approve", plan["id"])
    assert run_command("plans", "follow", plan["id"])["state"] == "done"
    servers = lab.list_servers()
    assert {item["id"]: item["status"] for item in servers} == dict.fromkeys(
        (existing, kept, late), "ACTIVE"
    )
    assert {lab.get_server_host(item["id"]) for item in servers} <= {*adopted_hosts} - {
        drained_host
    }
    assert list_vms(drained_host) == {}
    assert lab.get_compute_service(drained_host)["status"] == "disabled"

    # The bill matches Nova's record of each server.
    period_end = datetime.now(UTC)
    period = ("--start", period_start.isoformat(), "--end", period_end.isoformat())
    lines = run_command("billing", "--vms", *period)["vms"]
    vcpu_counts = {existing: 2, kept: 1, deleted: 2, transient: 2, late: 1}
    assert {line["vm"] for line in lines} == vcpu_counts.keys()
    for server_id, vcpu_count in vcpu_counts.items():
        launched_at, terminated_at = get_lifetime(lab, server_id)
        ended_at = terminated_at or period_end
        figures = [line["figures"] for line in lines if line["vm"] == server_id]
        billed_seconds = sum(item["vcpu_hours"] for item in figures) * 3600 / vcpu_count
        charged_seconds = float(sum(Decimal(item["charged"]) for item in figures)) / vcpu_count
        expected = [
            (ended_at - start).total_seconds()
            for start in (launched_at, max(launched_at, tier_start))
        ]
        assert [billed_seconds, charged_seconds] == pytest.approx(expected, abs=TOLERANCE_SECONDS)
    tolerance = ("--tolerance-hours", TOLERANCE_SECONDS / 3600)
    reconciliation = run_command("billing", "reconcile", "--nova", *period, *tolerance)
    assert (reconciliation["matched"], reconciliation["discrepancies"]) == (5, [])
