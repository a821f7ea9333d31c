import time

import pytest
from pydantic import SecretStr
from sqlalchemy import select

from corepair.control.auth.tokens import compute_digest, ensure_first_admin, find_principal
from corepair.control.db.schema import get_metadata
from corepair.control.service import Service
from support.api_requests import get_status_and_code
from support.servers import ADMIN_TOKEN


def request_whoami(api, token):
    return api.get("/v1/whoami", headers={"Authorization": f"Bearer {token}"})


def test_token_works_until_revoked_and_secret_is_not_stored(api, service):
    issued = api.post("/v1/tokens", json={"role": "agent", "host": "h1"}).json()
    assert request_whoami(api, issued["token"]).json()["host"] == "h1"
    with service.database.read() as connection:
        stored = str([connection.execute(select(t)).all() for t in get_metadata().sorted_tables])
    assert issued["token"] not in stored + api.get("/v1/tokens").text
    assert ADMIN_TOKEN not in stored
    api.delete(f"/v1/tokens/{issued['id']}", headers={"X-Request-Id": "change-42"})
    assert get_status_and_code(request_whoami(api, issued["token"])) == (401, "unauthenticated")
    entries = api.get("/v1/audit", params={"subject": issued["id"]}).json()["items"]
    assert [entry["action"] for entry in entries] == ["token.revoke", "token.issue"]
    assert entries[0]["request_id"] == "change-42"
    assert entries[0]["actor"].startswith("first-admin")


def test_expired_token_is_refused(api):
    token = api.post("/v1/tokens", json={"role": "reader", "expires_in_seconds": 0.2}).json()[
        "token"
    ]
    request_whoami(api, token)
    time.sleep(0.2)
    assert get_status_and_code(request_whoami(api, token)) == (401, "unauthenticated")


@pytest.mark.parametrize("body", [{"role": "tenant"}, {"role": "reader", "tenant": "acme"}])
def test_token_binding_must_match_role(api, body):
    assert get_status_and_code(api.post("/v1/tokens", json=body)) == (422, "invalid_request")


def test_new_configured_admin_token_replaces_the_earlier_one(service, settings):
    restarted = Service(settings.model_copy(update={"admin_token": SecretStr("another")}))
    ensure_first_admin(restarted)
    restarted.close()
    with service.database.read() as connection:
        assert find_principal(connection, compute_digest(ADMIN_TOKEN)) is None
        assert find_principal(connection, compute_digest("another")).role == "admin"
