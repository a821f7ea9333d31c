"""Token validation against a fake Keystone. The `openstack` suite uses the real one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from corepair.control.settings import Settings
from support.api_requests import get_status_and_code

TOKEN = "gAAAAA" + "x" * 100


class FakeKeystoneHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.validated_tokens.append(self.headers["X-Subject-Token"])
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"token": self.server.token}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def keystone():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeKeystoneHandler) as server:
        server.validated_tokens, server.status = [], 200
        server.token = {"user": {"id": "u1", "name": "ann"}, "expires_at": "2999-01-01T00:00:00Z"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def settings(sqlite_url, keystone):
    url = f"http://127.0.0.1:{keystone.server_port}/v3/"
    return Settings(database=sqlite_url, keystone_url=url, keystone_admin_projects=["ops"])


def request_whoami(client_as, token=TOKEN):
    return client_as(None).get("/v1/whoami", headers={"X-Auth-Token": token})


@pytest.mark.parametrize(
    ("scope", "roles", "role", "tenant"),
    [
        ({"system": {"all": True}}, ["admin", "member", "reader"], "admin", None),
        ({"system": {"all": True}}, ["reader"], "reader", None),
        ({"project": {"id": "ops"}}, ["service"], "scheduler", None),
        ({"project": {"id": "p1"}}, ["member", "reader"], "tenant", "p1"),
        ({"project": {"id": "p1"}}, ["admin", "member", "reader"], "tenant", "p1"),
        ({"project": {"id": "p1"}}, ["reader"], None, None),
        ({"domain": {"id": "d1"}}, ["admin", "member"], None, None),
    ],
)
def test_operator_roles_require_system_or_admin_project_scope(
    keystone, client_as, scope, roles, role, tenant
):
    keystone.token |= {**scope, "roles": [{"name": name} for name in roles]}
    response = request_whoami(client_as)
    assert response.status_code == (200 if role else 403)
    assert (response.json().get("role"), response.json().get("tenant")) == (role, tenant)


def test_keystone_result_is_cached_and_corepair_tokens_are_not_sent(keystone, client_as):
    keystone.token |= {"project": {"id": "p1"}, "roles": [{"name": "member"}]}
    assert [request_whoami(client_as).status_code for _ in range(3)] == [200] * 3
    assert request_whoami(client_as, "cpt_" + "x" * 43).status_code == 401
    assert keystone.validated_tokens == [TOKEN]


@pytest.mark.parametrize(
    ("status", "expected"), [(404, (401, "unauthenticated")), (500, (503, "keystone_unavailable"))]
)
def test_invalid_token_and_keystone_outage_return_different_codes(
    keystone, client_as, status, expected
):
    keystone.status = status
    assert get_status_and_code(request_whoami(client_as)) == expected
