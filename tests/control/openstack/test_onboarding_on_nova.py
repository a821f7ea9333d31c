"""Adoption and removal on a running cloud, through the operator's commands."""

import json
import threading
import uuid

import httpx
import pytest

from corepair.cli.main import main
from corepair.formats.fleet_file import read_fleet
from support.job_fixtures import run_queued_jobs
from support.servers import ADMIN_TOKEN

pytestmark = pytest.mark.openstack


@pytest.fixture
def command(lab, capsys, monkeypatch):
    """Runs `corepair openstack ... --json`, with a worker for its jobs."""
    monkeypatch.setenv("COREPAIR_SERVER", lab.url)
    monkeypatch.setenv("COREPAIR_TOKEN", ADMIN_TOKEN)
    finished = threading.Event()

    def run_worker():
        while not finished.wait(0.2):
            run_queued_jobs(lab.service)

    def run_command(*arguments):
        status = main(["openstack", *map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out or "null")

    (worker := threading.Thread(target=run_worker)).start()
    yield run_command
    finished.set()
    worker.join()


def test_aggregate_is_adopted_and_disowned(lab, command, capsys):
    lab.create_aggregate("first", "cmp1", "cmp2")
    lab.create_server(lab.create_flavor(), min_count=5, availability_zone="nova:cmp1")
    anywhere = lab.boot_server()
    assert "corepair would have chosen cmp" in lab.read_nova_log()
    lab.boot_server(hints={"corepair:boundary": "vm"}, status="ERROR")
    assert "4 are not adopted" in lab.read_nova_log()
    assert [lab.wait_for_stable_status(server["id"]) for server in lab.list_servers()].count(
        "ACTIVE"
    ) == 6
    lab.assert_matches_nova()
    assert lab.get_vm(anywhere).isolation == "unprotected"

    lab.report_measurements("cmp1", "cmp2")
    status, result = command("adopt", "first")
    assert (status, result["adopted"]) == (1, False)
    assert "it would be overfull" in result["previews"][0]["refusals"][0]
    lab.assign_tier("tenant")
    assert command("adopt", "first", "--dry-run")[1]["adopted"] is False
    assert command("adopt", "frist")[0] == 2
    assert command("adopt", "first", "--override")[0] == 0
    assert command("aggregates")[1]["items"][0]["adopted"] == ["cmp1", "cmp2"]
    for verb, shown in {"status": "adopted hosts", "aggregates": "cmp1, cmp2"}.items():
        assert main(["openstack", verb]) == 0
        assert shown in capsys.readouterr().out
    assert lab.get_server_host(lab.boot_server()) == "cmp2"
    lab.assert_matches_nova()

    running = {server["id"]: server["status"] for server in lab.list_servers()}
    lab.site.break_glass_file.parent.mkdir(exist_ok=True)
    lab.site.break_glass_file.touch()
    assert command("disown", "--all") == (0, {"disowned": ["cmp1", "cmp2"]})
    lab.assert_matches_nova()
    assert set(command("status")[1]["isolation"]) == {"unprotected"}
    lab.stop_service()
    assert {server["id"]: server["status"] for server in lab.list_servers()} == running
    lab.boot_server()


def test_export_and_doctor_read_the_cloud_and_change_nothing(lab, command, tmp_path):
    lab.adopt_hosts()
    lab.create_aggregate("fast", "cmp2")
    groups = [
        lab.call_nova(
            "POST", "/os-server-groups", {"server_group": {"name": "g", "policy": policy}}
        )
        for policy in ["affinity"] * 3 + ["soft-anti-affinity"]
    ]
    hints = {"group": groups[-1]["server_group"]["id"], "corepair:boundary": "vm"}
    lab.create_server(lab.create_flavor(3), hints, min_count=4)
    hosts = {
        s["id"]: lab.wait_for_stable_status(s["id"]) and lab.get_server_host(s["id"])
        for s in lab.list_servers()
    }
    assert len(set(hosts.values())) == 4
    log_start = len(lab.read_nova_log())

    path = tmp_path / "fleet.yaml"
    assert command("export", "--os-cloud", "lab", "--output", path, "--vm-boundary", "host")[0] == 0
    fleet = read_fleet(path)
    assert {vm.name: vm.host for vm in fleet.vms.values()} == hosts
    assert {(vm.vcpus, vm.boundary, vm.groups) for vm in fleet.vms.values()} == {
        (3, "vm", (hints["group"],))
    }
    host = fleet.hosts["cmp2"]
    assert (host.cores, host.threads_per_core, host.reserved_memory_mb) == (4, 2, 512)
    assert (host.zone, host.traits) == ("nova", {"aggregate:fast"})

    doctor = ("doctor", "--os-cloud", "lab", "--nova-conf", lab.site.directory / "nova.conf")
    status, result = command(*doctor)
    assert (status, {check["level"] for check in result["checks"]}) == (0, {"ok"}), result
    assert not [
        verb for verb in ("POST", "PUT", "DELETE") if f'"{verb} ' in lab.read_nova_log()[log_start:]
    ]
    lab.create_flavor(1, {"corepair:boundary": "proces"})
    status, result = command(*doctor)
    assert (status, 'did you mean "process"' in str(result).replace("\\", "")) == (1, True)
    assert command("sync")[1]["complete"]
    lab.assert_matches_nova()


def test_keystone_tokens_get_the_role_of_their_scope(lab):
    identity, name = lab.connection.identity, f"tenant-{uuid.uuid4().hex[:8]}"
    project = identity.create_project(name=name, domain_id="default")
    user = identity.create_user(name=name, password="lab", domain_id="default")
    role = identity.find_role("member", ignore_missing=False)
    identity.assign_project_role_to_user(project, user, role)
    member = lab.site.open_connection(name, name).auth_token
    operator = lab.site.open_connection(project=None, system_scope="all").auth_token

    def get_with_token(path, token):
        return httpx.get(lab.url + path, headers={"X-Auth-Token": token}, trust_env=False)

    identity_document = get_with_token("/v1/whoami", member).json()
    assert (identity_document["role"], identity_document["tenant"]) == ("tenant", project.id)
    assert get_with_token("/v1/hosts", member).status_code == 403
    assert get_with_token("/v1/whoami", operator).json()["role"] == "admin"
    assert get_with_token("/v1/whoami", lab.connection.auth_token).json()["role"] == "tenant"
    assert get_with_token("/v1/whoami", member[:-8] + "AAAAAAAA").status_code == 401
    identity.delete("/auth/tokens", headers={"X-Subject-Token": member})
    assert get_with_token("/v1/whoami", member).status_code == 401
    assert get_with_token("/v1/whoami", operator).status_code == 200
