import json
import re
import signal
import socket

import httpx
import psutil
import pytest

from support.api_requests import build_host_entry, place_vm, post_fleet
from support.servers import Server, wait_until

QUIET = {"COREPAIR_EMBEDDED_SCHEDULER": "false"}


def read_log_entries(server):
    return [json.loads(line) for line in server.log.read_text().splitlines() if line[:1] == "{"]


def test_first_start_creates_database_and_prints_token_once(serve, tmp_path):
    server = serve(f"sqlite:///{tmp_path}/new.db", COREPAIR_ADMIN_TOKEN="", **QUIET)
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if not c.raddr]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    (token,) = re.findall(r"cpt_\S+", server.log.read_text())
    server.client.headers["Authorization"] = f"Bearer {token}"
    post_fleet(server.client, hosts=[build_host_entry()])
    place_vm(server.client, "kept", hold_seconds=3600)
    place_vm(server.client, "dropped", hold_seconds=0.1)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0

    server.start()
    assert server.log.read_text().count("cpt_") == 1
    wait_until(
        lambda: server.client.get("/v1/vms/dropped").status_code == 404, "the hold to expire"
    )
    answer = server.client.get("/v1/vms/kept")
    assert answer.json()["host"] == "h1"
    request_id = answer.headers["x-request-id"]
    (entry,) = wait_until(
        lambda: [e for e in read_log_entries(server) if e.get("request_id") == request_id]
    )
    assert (entry["path"], entry["status"]) == ("/v1/vms/kept", 200)


def test_metrics_count_requests_of_every_worker(serve, sqlite_url):
    server = serve(sqlite_url, "--workers", "2", **QUIET)
    pids, sent = set(), 0

    def ask_until_both_have_answered():
        nonlocal sent
        with httpx.Client(headers=server.client.headers, trust_env=False, timeout=120) as client:
            answer = client.get(f"{server.url}/v1/whoami")
            port = answer.extensions["network_stream"].get_extra_info("client_addr")[1]
            for child in psutil.Process(server.process.pid).children():
                if any(c.raddr and c.raddr.port == port for c in child.net_connections()):
                    pids.add(child.pid)
        sent += 1
        return len(pids) == 2

    wait_until(ask_until_both_have_answered, "both workers")
    line = f'corepair_http_requests_total{{method="GET",route="/v1/whoami",status="200"}} {sent}.0'
    wait_until(lambda: line in server.client.get("/metrics").text, "the sum over workers")


@pytest.mark.parametrize(
    ("environment", "database", "args"),
    [
        ({"COREPAIR_HOLD_SECONDS": "soon"}, "sqlite:///x.db", "COREPAIR_HOLD_SECONDS"),
        ({"COREPAIR_DEFAULT_TIER": "tenent"}, "sqlite:///x.db", 'did you mean "tenant"'),
        ({"COREPAIR_TLS_CERTIFICATE": "none.pem"}, "sqlite:///x.db", "COREPAIR_TLS_CERTIFICATE"),
        ({}, "mysql://db/x", "not supported"),
        ({}, "sqlite:///no/such/folder.db", "unable to open"),
        ({}, "postgresql://u:hunter2@127.0.0.1:{closed}/x", "Connection refused"),
    ],
)
def test_invalid_setting_exits_with_cause_and_no_traceback(tmp_path, environment, database, args):
    with socket.socket() as bound_socket:  # Bound but not listening, so it refuses.
        bound_socket.bind(("127.0.0.1", 0))
        server = Server(
            database.format(closed=bound_socket.getsockname()[1]), tmp_path, **environment
        )
        assert server.start(wait=False).process.wait(120) == 2
    log = server.log.read_text()
    assert args in log
    assert "Traceback" not in log
    assert "hunter2" not in log


def test_port_in_use_does_not_consume_admin_token(tmp_path):
    server = Server("sqlite:///x.db", tmp_path, COREPAIR_ADMIN_TOKEN="")
    with socket.create_server(("127.0.0.1", server.port)):
        assert server.start(wait=False).process.wait(120) == 2
    assert "cannot listen" in server.log.read_text()
    assert not (tmp_path / "x.db").exists()
