"""SchedulingClient's retry and fallback, against a scripted HTTP server."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from corepair.agents.nova.protocol import SchedulingRequest, SchedulingResponse
from corepair.agents.nova.scheduling_client import PluginOptions, SchedulingClient

RELEASED_CACHE = {
    "version": 1,
    "default_tier": "vm",
    "tiers": [{"name": "vm", "boundary": "vm", "traits": [], "paired": False}],
    "tenants": {"acme": "vm"},
    "adopted": [
        {
            "name": "cmp1",
            "cores": 8,
            "memory_mb": 32768,
            "boundary": "vm",
            "threads_per_core": 2,
            "single_cores": 0,
            "reserved_cores": 0,
            "dedicated_cores": 0,
            "reserved_memory_mb": 0,
            "smt_leaks": True,
            "mitigated": True,
            "scheduler": "linux",
            "state": "active",
            "rack": None,
            "zone": None,
            "traits": [],
            "migration_domain": None,
        }
    ],
    "unobserved": [],
    "servers": {},
}
"""As release 0.1.0 wrote it."""
REQUEST = SchedulingRequest("server", "acme", 1, 1024, {"cell": ["cmp1", "not-adopted"]})
HELD, CACHED = SchedulingResponse(["cmp1"], held=True), SchedulingResponse(["cmp1"])
DISCONNECT = None


@pytest.fixture
def responses():
    """The (status, code) of each response to come. Every request removes the first."""
    return []


@pytest.fixture
def client(responses, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (response := responses.pop(0)) is not DISCONNECT:
                status, code = response
                self.send_response(status)
                self.end_headers()
                body = {"code": code} if code else {"hosts": ["cmp1"], "held": True}
                self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.do_POST()

    cache_file = tmp_path / "policy.json"
    cache_file.write_text(json.dumps(RELEASED_CACHE))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield SchedulingClient(
            PluginOptions(url, "token", None, None, 60, 60, str(cache_file), 0, 3600, "")
        )
        server.shutdown()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([DISCONNECT, (200, None)], HELD),
        ([(503, "busy"), (200, None)], HELD),
        ([(504, "proxy"), DISCONNECT], CACHED),
        ([(503, "awaiting_sync")], CACHED),
    ],
)
def test_transient_failure_is_retried_once_before_the_cache(client, responses, script, expected):
    responses += [*script, (200, None)]
    assert client.select_hosts(REQUEST) == expected
    assert len(responses) == 1


@pytest.mark.parametrize("status", [401, 403])
def test_rejected_token_logs_an_error_and_keeps_the_cache(client, responses, caplog, status):
    responses += [(status, "rejected")] * 2
    client.refresh_cache(60)
    assert client.select_hosts(REQUEST) == CACHED
    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert [f"rejected the token with HTTP {status}" in error for error in errors] == [True] * 2
