"""Authorization of /metrics, which reveals host counts."""

import pytest
from fastapi.testclient import TestClient

from corepair.control.errors import Problem
from support.api_requests import get_status_and_code


def test_metrics_need_an_operator_token_by_default(client_as):
    assert get_status_and_code(client_as(None).get("/metrics")) == (401, "unauthenticated")
    assert get_status_and_code(client_as("tenant", tenant="acme").get("/metrics")) == (
        403,
        "forbidden",
    )
    assert "corepair_hosts" in client_as("reader").get("/metrics").text


@pytest.mark.parametrize(
    ("public_metrics", "headers", "expected_status"),
    [(None, {}, 200), (None, {"X-Forwarded-For": "192.0.2.7"}, 401), (False, {}, 401)],
)
def test_only_a_direct_local_scraper_needs_no_token(
    api, service, public_metrics, headers, expected_status
):
    service.settings = service.settings.model_copy(update={"public_metrics": public_metrics})
    client = TestClient(api.app, client=("127.0.0.1", 40000))
    client.portal = api.portal
    assert client.get("/metrics", headers=headers).status_code == expected_status


def test_public_metrics_need_no_token(client_as, service):
    service.settings = service.settings.model_copy(update={"public_metrics": True})
    assert "corepair_hosts" in client_as(None).get("/metrics").text


def test_token_that_cannot_be_checked_gets_only_the_database_gauge(client_as, service, monkeypatch):
    def raise_unavailable():
        raise Problem("database_unavailable", "the database did not response")

    client = client_as("tenant", tenant="acme")
    monkeypatch.setattr(service.database, "read", raise_unavailable)
    lines = client.get("/metrics").text.splitlines()
    assert [line for line in lines if not line.startswith("#")] == ["corepair_database_up 0.0"]
