"""The commands that administer the service, against a real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from corepair.cli import client
from corepair.cli.main import main
from corepair.formats.fleet_file import read_fleet
from support.prerequisites import find_free_port
from support.servers import Server, wait_until

FLEET = """
hosts:
  - {{name: {0}, count: 2, cores: 1, memory_mb: 8192, boundary: vm, migration_domain: {0}}}
tenants: [{{name: {0}, tier: tenant}}]
vms:
  - {{name: "{0}/[b]web", count: 2, tenant: {0}, vcpus: 1, memory_mb: 1024, host: {0}-1}}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("admin")
    server = Server(f"sqlite:///{directory}/corepair.db", directory, COREPAIR_AUDIT_SECONDS="0")
    yield server.start()
    server.stop()


@pytest.fixture
def corepair(server, monkeypatch, capsys):
    """What a command prints, once it has exited as expected; with --json, parsed."""
    monkeypatch.setenv("COREPAIR_SERVER", server.url)
    monkeypatch.setenv("COREPAIR_TOKEN", server.token)

    def corepair(line, *more, status=0):
        exited = main([*line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        assert exited == status, out + err
        return err if status == 2 else json.loads(out) if "--json" in line else out

    return corepair


@pytest.fixture
def load(corepair, tmp_path):
    """Hosts, a tenant and VMs that are all named after the argument."""

    def load(name):
        (tmp_path / "fleet.yaml").write_text(FLEET.format(name))
        return corepair("fleet load", tmp_path / "fleet.yaml")

    return load


def test_fleet_load_list_and_export_round_trip_across_pages(corepair, load, tmp_path, monkeypatch):
    assert "hosts: 2 added" in load("alpha") and "hosts: 2 unchanged" in load("alpha")
    monkeypatch.setattr(client, "_PAGE_SIZE", 1)
    assert {"alpha-1", "alpha-2"} <= {host["name"] for host in corepair("hosts --json")["items"]}
    assert "alpha/[b]web-1" in corepair("hosts vms alpha-1")
    assert "alpha-2" in corepair("hosts list --adopted") and "cores" in corepair(
        "hosts show alpha-2"
    )
    corepair("fleet export --output", tmp_path / "live.yaml")
    assert read_fleet(tmp_path / "live.yaml").vms["alpha/[b]web-2"].boundary == "tenant"
    assert corepair("fleet export --json")["hosts"] and "stranded threads" in corepair("fleet")
    assert "still has 2 VMs" in corepair("hosts delete alpha-1", status=2)
    corepair("hosts delete alpha-1 --with-vms")
    assert "None." in corepair("tenants vms alpha")


def test_fleet_reload_reports_conflicts_and_overwrites_only_on_request(corepair, load, tmp_path):
    load("reload")
    path = tmp_path / "fleet.yaml"
    corepair("tenants set reload --tier process")
    corepair("hosts delete reload-2")
    output = corepair("fleet load", path, status=1)
    assert 'tenants "reload": tier is "process" in the service, "tenant" in the file' in output
    assert 'hosts "reload-2": deleted in the service' in output
    assert "nothing was changed" in corepair("fleet load --overwrite --dry-run", path)
    assert corepair("fleet load --json", path, status=1)["conflict_count"] == 2
    assert "overwritten" in corepair("fleet load --overwrite", path)
    assert "conflict" not in corepair("fleet load", path)
    corepair("hosts delete reload-1 --with-vms")
    corepair("hosts delete reload-2")


def test_fleet_load_error_names_the_file(corepair, tmp_path):
    (path := tmp_path / "typo.yaml").write_text(FLEET.format("x").replace("boundary", "boundry"))
    error = corepair("fleet load", path, status=2)
    assert f"{path}: hosts[0]" in error and 'did you mean "boundary"' in error


def test_fleet_place_assigns_unplaced_vms_in_one_batch(corepair, tmp_path):
    text = (
        FLEET.format("batch")
        .replace("host: batch-1", "zone: z")
        .replace("count: 2, t", "count: 5, t")
    )
    (tmp_path / "batch.yaml").write_text(
        text.replace("migration_domain", "zone: z, migration_domain")
    )
    corepair("fleet load", tmp_path / "batch.yaml")
    assert "would place 4 of 5" in corepair("fleet place", status=1)
    assert len(corepair("fleet place --apply --json", status=1)["placements"]) == 4
    assert corepair("hosts show batch-2 --json")["usage"]["vms"] == 2


def test_tier_raise_is_previewed_saved_and_repaired_manually(corepair, load, server):
    load("beta")
    preview = corepair("tenants set beta --tier vm --preview")
    assert "+1 cores" in preview and "Overfull hosts: beta-1" in preview
    assert corepair("tenants show beta --json")["tier"] == "tenant"
    job = corepair("tenants set beta --tier vm --json")["repair_job"]
    plan = server.client.get(f"/v1/jobs/{job}", params={"wait": 30}).json()["result"]["plan"]
    assert "proposed" in corepair("plans") and "beta-2" in corepair("plans show", plan)
    checked = corepair("plans check", plan, status=1)  # The repair fills both hosts.
    assert "0 moves are stale" in checked and "costs N+1: the VMs of beta-2" in checked
    assert f"plans next {plan}" in corepair("plans approve", plan)
    assert "is paused" in corepair("plans pause", plan) + corepair("plans follow", plan, status=1)
    corepair("plans resume", plan)
    (move,) = corepair("plans next --json", plan)["moves"]
    assert "is under way" in corepair("plans done", plan, move["vm"], "typo", status=2)
    assert move["vm"] in corepair("plans next", plan)
    assert "is done" in corepair("plans done", plan, move["vm"])
    assert "is done" in corepair("plans follow", plan) and "done" in corepair("plans show", plan)
    assert "beta-2" in corepair("tenants vms beta") and "beta" in corepair("tenants list --tier vm")


def test_drain_proposal_becomes_stale_and_can_fail(corepair, load):
    load("gamma")
    assert "there is no host" in corepair("hosts maintain gamma-2 gamma-9", status=2)
    plan = corepair("hosts drain gamma-1 --json")["id"]
    assert "maintenance" in corepair("hosts maintain gamma-2")
    assert "gamma-2, which is not active" in corepair("plans check", plan, status=1)
    corepair("hosts activate gamma-2")
    corepair("plans approve", plan), corepair("plans next", plan)
    vms = [f"gamma/[b]web-{number}" for number in (1, 2)]
    assert "is failed" in corepair("plans failed --reason stuck", plan, *vms)
    assert "stuck" in corepair("plans show", plan)
    assert "it is failed" in corepair("plans cancel", plan, status=2)
    corepair("hosts activate gamma-1")


def test_hosts_drain_starts_maintenance_and_empty_host_needs_no_approval(corepair, load):
    load("drained")
    assert corepair("hosts drain drained-2 --json")["state"] == "done"
    assert corepair("hosts show drained-2 --json")["state"] == "maintenance"
    corepair("hosts activate drained-2")
    assert corepair("hosts show drained-2 --json")["state"] == "active"


@pytest.mark.parametrize("movable_count", [0, 1])
def test_plans_follow_with_blocked_vm_exits_with_1(corepair, tmp_path, movable_count):
    name = f"blocked{movable_count}"
    vm = {"tenant": name, "vcpus": 1, "memory_mb": 1024, "host": f"{name}-1"}
    vms = [vm | {"name": f"{name}-vm{n}", "movable": n > 0} for n in range(movable_count + 1)]
    host = {"name": name, "count": 2, "cores": 2, "memory_mb": 8192, "migration_domain": name}
    document = {"hosts": [host | {"boundary": "vm"}], "vms": vms}
    (tmp_path / "fleet.json").write_text(json.dumps(document))
    corepair("fleet load", tmp_path / "fleet.json")
    plan_id = corepair(f"hosts drain {name}-1 --json", status=1)["id"]
    if movable_count:
        corepair("plans approve", plan_id)
        (move,) = corepair("plans next --json", plan_id)["moves"]
        corepair("plans done", plan_id, move["vm"])
    assert "is partial" in corepair("plans follow", plan_id, status=1)
    assert corepair(f"hosts show {name}-1 --json")["state"] == "maintenance"
    corepair(f"hosts activate {name}-1")


def test_rebalance_with_server_stores_cancellable_proposal(corepair, load, server):
    load("kappa")
    plan = corepair(f"rebalance --server {server.url} --goal drain --host kappa-1 --json")
    assert (plan["state"], plan["request"]["n_plus_one"]) == ("proposed", True)
    assert "is cancelled" in corepair("plans cancel", plan["id"])
    assert corepair("jobs list --kind plan --json")["items"][0]["state"] == "succeeded"
    assert "already succeeded" in corepair("jobs cancel 1", status=2)
    assert "succeeded" in corepair("jobs show 1")
    wait_until(lambda: "recover_jobs" in corepair("jobs periodic"), "the scheduler to start")


def test_hosts_disown_and_adopt_toggle_adoption(corepair, load):
    load("omega")
    corepair("hosts disown omega-2")
    assert "is not adopted" in corepair("hosts drain omega-2", status=2)
    assert "omega-2" in corepair("hosts list --no-adopted")
    assert corepair("hosts show omega-2 --json")["state"] == "active"
    corepair("hosts adopt omega-2 --override")
    assert corepair("hosts show omega-2 --json")["adopted"]


def test_tiers_change_preserves_omitted_fields(corepair):
    corepair(
        "tiers create gold --boundary tenant --price 0.031 --traits ssd,gpu --upgrades vm,process"
    )
    assert "already a tier" in corepair("tiers create gold --boundary host", status=2)
    corepair("tiers change gold --boundary process --preview")
    corepair("tiers change gold --boundary vm --public")
    corepair("tiers retire gold")
    tier = corepair("tiers show gold --json")
    kept = [tier[key] for key in ("boundary", "price", "traits", "upgrades", "public", "retired")]
    assert kept == ["vm", "0.031", ["gpu", "ssd"], ["process"], True, True]
    assert corepair("tiers change gold --json --price", "")["price"] is None
    assert "gpu, ssd" in corepair("tiers")


def test_tenant_token_works_until_revoked(corepair, load, monkeypatch, server):
    load("delta")
    corepair("tenants set delta --offered vm")
    token = corepair("tokens issue --role tenant --tenant delta --expires-in 90d")
    (listed,) = corepair("tokens list --tenant delta --json")["items"]
    assert listed["expires_at"] and token.strip() not in corepair("tokens")
    monkeypatch.setenv("COREPAIR_TOKEN", token)
    assert corepair("tokens whoami --json")["tenant"] == "delta"
    assert "delta-1" not in corepair("tenants vms delta")
    assert corepair("tenants set delta --tier tenant") == "delta is on tier tenant.\n"
    assert "needs the role" in corepair("hosts", status=2)
    server.client.delete(f"/v1/tokens/{listed['id']}")
    assert "refused COREPAIR_TOKEN" in corepair("tiers", status=2)


def test_interrupt_during_job_wait_cancels_job(corepair, serve, sqlite_url, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    idle = serve(sqlite_url, COREPAIR_EMBEDDED_WORKERS="0", COREPAIR_EMBEDDED_SCHEDULER="false")
    monkeypatch.setattr(client.OperatorClient, "get_with_retry", raise_interrupt)
    corepair(f"fleet place --server {idle.url}", status=130)
    assert idle.client.get("/v1/jobs/1").json()["state"] == "cancelled"


def test_server_option_is_accepted_before_or_after_action(corepair, server, monkeypatch):
    monkeypatch.delenv("COREPAIR_SERVER")
    assert "set COREPAIR_SERVER" in corepair("tiers list", status=2)
    before = corepair(f"tiers --json --server {server.url} list")
    assert before == corepair(f"tiers list --json --server {server.url}/")


def test_unusable_service_produces_error_message(corepair, monkeypatch):
    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    assert "is not a URL" in corepair("tiers --server localhost:8000", status=2)
    assert "refused" in corepair(f"tiers --server http://127.0.0.1:{find_free_port()}", status=2)
    with HTTPServer(("127.0.0.1", 0), Stranger) as stranger:
        threading.Thread(target=stranger.handle_request).start()
        url = f"http://127.0.0.1:{stranger.server_port}"
        assert "not as corepair does" in corepair(f"tiers --server {url}", status=2)
    monkeypatch.delenv("COREPAIR_TOKEN")
    assert "needs a token: set COREPAIR_TOKEN" in corepair("tiers", status=2)
