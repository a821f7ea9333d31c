"""A restore must not revive a credential that was revoked after the backup."""

from contextlib import closing

import pytest
from fastapi.testclient import TestClient

from corepair.api.app import create_app
from corepair.cli.main import main
from corepair.control.auth import sessions
from corepair.control.auth.tokens import (
    compute_digest,
    ensure_first_admin,
    find_principal,
    revoke_token,
)
from corepair.control.backup import pause_after_restore, restore_backup, write_backup
from corepair.control.service import Service
from corepair.control.settings import Settings
from support.api_requests import get_status_and_code
from support.servers import ADMIN_TOKEN

UNAUTHENTICATED = (401, "unauthenticated")


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"token_cache_seconds": 0})


def create_headers(token):
    return {"Authorization": f"Bearer {token}"}


def issue_token(client, role, **binding):
    return client.post("/v1/tokens", json={"role": role, **binding}).json()


def get_whoami_status(client, token):
    return client.get("/v1/whoami", headers=create_headers(token["token"])).status_code


def confirm_tokens(client, ids, **keys):
    return client.post("/v1/token-confirmations", json={"ids": ids, **keys})


def test_restore_revives_no_token_session_or_enrolment(api, service, tmp_path):
    leaked = issue_token(api, "admin")
    enrolment = api.post("/v1/enrolments", json={"hosts": 1}).json()
    session = sessions.open_session(service, ADMIN_TOKEN)
    write_backup(service.database, tmp_path / "backup")
    api.delete(f"/v1/tokens/{leaked['id']}")
    settings = service.settings.model_copy(update={"database": f"sqlite:///{tmp_path}/restored"})
    with closing(Service(settings)) as restored:
        restore_backup(restored, tmp_path / "backup")
        client = TestClient(create_app(restored), headers=create_headers(leaked["token"]))
        for response in (client.delete("/v1/fleet/pause"), confirm_tokens(client, None)):
            assert get_status_and_code(response) == UNAUTHENTICATED
            assert f"corepair tokens confirm {leaked['id']}" in response.json()["detail"]
        headers = create_headers(enrolment["token"])
        response = client.post("/v1/agent/enrolment", json={"host": "h1"}, headers=headers)
        assert get_status_and_code(response) == UNAUTHENTICATED
        assert sessions.read_session_token(restored, session) is None
        assert get_whoami_status(client, {"token": ADMIN_TOKEN}) == 200


def test_tokens_are_confirmed_by_role_by_id_or_all_and_never_once_revoked(api, service):
    issued = agent, scheduler, reader, leaked = [
        issue_token(api, "agent", host="h1"),
        *(issue_token(api, role) for role in ("scheduler", "reader", "admin")),
    ]
    pause_after_restore(service, "test")
    assert all(token["suspended_at"] for token in api.get("/v1/tokens").json()["items"])
    api.delete(f"/v1/tokens/{leaked['id']}")
    assert get_status_and_code(confirm_tokens(api, [reader["id"], leaked["id"]])) == (
        409,
        "conflict",
    )
    assert get_status_and_code(confirm_tokens(api, [reader["id"], "typo"])) == (404, "not_found")
    assert confirm_tokens(api, []).json() == {"confirmed": []}
    assert confirm_tokens(api, None, role="agent").json() == {"confirmed": [agent["id"]]}
    for expected in ([scheduler["id"]], []):
        assert confirm_tokens(api, [scheduler["id"]]).json() == {"confirmed": expected}
    assert [get_whoami_status(api, token) for token in issued] == [200, 200, 401, 401]
    confirm_tokens(api, None)
    assert [get_whoami_status(api, token) for token in issued] == [200, 200, 200, 401]
    entries = api.get("/v1/audit", params={"subject": reader["id"]}).json()["items"]
    assert entries[0]["action"] == "token.confirm"


def test_a_generated_admin_token_is_replaced_once_after_a_restore(database_url):
    with closing(Service(Settings(database=database_url))) as service:
        first_token = ensure_first_admin(service)
        pause_after_restore(service, "test")
        second_token = ensure_first_admin(service)
        assert ensure_first_admin(service) is None
        assert get_whoami_status(TestClient(create_app(service)), {"token": first_token}) == 401
        with service.database.write() as connection:
            principal = find_principal(connection, compute_digest(second_token))
            revoke_token(connection, "test", principal.token_id)
        assert principal.role == "admin"
        assert ensure_first_admin(service) is None


def test_database_pause_suspends_and_tokens_confirm_resumes(serve, sqlite_url, monkeypatch):
    server = serve(
        sqlite_url, COREPAIR_TOKEN_CACHE_SECONDS="0", COREPAIR_EMBEDDED_SCHEDULER="false"
    )
    monkeypatch.setenv("COREPAIR_DATABASE", sqlite_url)
    monkeypatch.setenv("COREPAIR_SERVER", server.url)
    monkeypatch.setenv("COREPAIR_TOKEN", ADMIN_TOKEN)
    token = issue_token(server.client, "scheduler")
    assert main(["database", "pause"]) == 0
    assert main(["tokens", "confirm"]) == 2
    assert get_whoami_status(server.client, token) == 401
    assert main(["tokens", "confirm", "--all"]) == 0
    assert get_whoami_status(server.client, token) == 200
