import json
from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from corepair.api.app import create_app, get_api_routes
from corepair.api.fields import RequestBody
from corepair.api.routes.placements import BatchIn
from corepair.control.auth.tokens import ensure_first_admin
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.placement import errors
from support.api_requests import build_host_entry, build_vm_entry, get_status_and_code, post_fleet
from support.servers import ADMIN_TOKEN

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def settings(sqlite_url, request):
    return Settings(
        database=sqlite_url,
        admin_token=ADMIN_TOKEN,
        max_body_mb=0.25,
        max_fleet_mb=1,
        tenant_requests_per_second=getattr(request, "param", 0.001),
        failed_logins_per_second=0.001,
    )


def test_oversized_body_returns_413_with_or_without_content_length(api):
    large_body = b"{}" + b" " * 2**19
    assert get_status_and_code(api.post("/v1/vms", content=large_body, headers=JSON)) == (
        413,
        "too_large",
    )
    assert get_status_and_code(api.post("/v1/vms", content=iter([large_body]), headers=JSON)) == (
        413,
        "too_large",
    )
    assert api.post("/v1/fleet", content=large_body).status_code == 200
    assert get_status_and_code(api.post("/v1/fleet", content=iter([large_body] * 3))) == (
        413,
        "too_large",
    )


def test_authentication_precedes_reading_body(client_as):
    response = client_as(None).post("/v1/vms", content=b"{" * 2**20, headers=JSON)
    assert get_status_and_code(response) == (401, "unauthenticated")
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    "body",
    [b"{", b"[" * 50_000, b"\xff\xfe\x00", b"", b'{"vcpus": NaN}', b'{"\\ud800": 1}'],
    ids=len,
)
def test_malformed_body_returns_client_error(api, body):
    for path in ("/v1/vms", "/v1/fleet"):
        assert get_status_and_code(api.post(path, content=body, headers=JSON))[0] in (400, 422)


def test_non_json_content_type_error_names_header(api):
    assert "Content-Type" in api.post("/v1/vms", data={"name": "v"}).json()["detail"]


def test_rate_limit_is_per_tenant_across_tokens(client_as):
    assert client_as("tenant", tenant="acme").get("/v1/vms").status_code == 200
    response = client_as("tenant", tenant="acme").get("/v1/vms")
    assert (*get_status_and_code(response), response.headers["retry-after"]) == (
        429,
        "rate_limited",
        "1",
    )
    assert client_as("tenant", tenant="zeta").get("/v1/vms").status_code == 200


def test_failed_logins_are_rate_limited_without_blocking_valid_token(api):
    invalid = {"Authorization": "Bearer invalid"}
    assert [api.get("/v1/vms", headers=invalid).status_code for _ in range(2)] == [401, 429]
    assert api.get("/v1/vms").status_code == 200


def test_unknown_route_or_method_gets_problem_details_with_the_request_id(api):
    response = api.get("/v1/nothing")
    assert get_status_and_code(response) == (404, "not_found")
    assert response.json()["request_id"] == response.headers["x-request-id"]
    response = api.patch("/v1/vms")
    assert (*get_status_and_code(response), response.headers["allow"]) == (
        405,
        "method_not_allowed",
        "GET, HEAD, POST",
    )


def test_internal_error_hides_exception_message(api, service):
    def raise_internal_error():
        raise RuntimeError("secret")

    service.store.read_fleet = raise_internal_error
    response = api.get("/v1/fleet")
    assert get_status_and_code(response) == (500, "internal_error")
    assert "secret" not in response.text


@pytest.mark.parametrize("settings", [10], indirect=True)
def test_tenant_batch_counts_one_request_per_vm(client_as):
    tenant = client_as("tenant", tenant="acme")
    batch = {"vms": [build_vm_entry(f"v{index}") for index in range(1000)]}
    assert [tenant.post("/v1/batches", json=batch).status_code for _ in range(2)] == [409, 429]


def test_unknown_query_parameter_is_rejected_before_delete(api):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry("web", host="h1")])
    response = api.delete("/v1/vms/web?tennant=zeta")
    assert get_status_and_code(response) == (422, "invalid_request")
    assert 'did you mean "tenant"' in response.json()["detail"]
    assert api.get("/v1/vms/web?tenant=acme").status_code == 200


def test_only_percent_encoded_slash_decodes_to_slash(api):
    assert api.get("/v1/tenants/a%2Fb").json()["name"] == "a/b"
    assert api.get("/v1/tenants/a%EE%80%80b").status_code == 422


def test_validation_stops_at_the_first_invalid_item():
    with pytest.raises(ValidationError) as raised:
        BatchIn.model_validate({"vms": [build_vm_entry(group=[1] * 900)] * 600})
    assert raised.value.error_count() == 2  # One for each type that `group` may have.


def iterate_collection_schemas(node):
    if isinstance(node, dict):
        if node.get("type") in ("list", "dict", "set", "frozenset", "tuple"):
            yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from iterate_collection_schemas(child)


def test_every_collection_in_every_request_model_fails_fast():
    get_api_routes()
    models = [RequestBody]
    for model in models:
        models += model.__subclasses__()
    schemas = list(iterate_collection_schemas([m.__pydantic_core_schema__ for m in models]))
    assert len(schemas) > 20
    assert [schema for schema in schemas if not schema.get("fail_fast")] == []


def test_body_with_too_many_values_is_refused_before_parsing(sqlite_url):
    settings = Settings(database=sqlite_url, admin_token=ADMIN_TOKEN)
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", **JSON}
    with closing(Service(settings)) as service:
        ensure_first_admin(service)
        client = TestClient(create_app(service), headers=headers)
        for path in ("/v1/batches", "/v1/agent/enrolment", "/v1/fleet", "/v1/whatif/fit"):
            for item, expected in ((b"1,", "values"), (b"{},", "arrays and objects")):
                item_count = 700_000 if expected == "values" else 100_000
                response = client.post(path, content=b"[" + item * item_count)
                assert get_status_and_code(response) == (413, "too_large")
                assert expected in response.json()["detail"]
        # A file may have more, in proportion to its size.
        fleet = json.dumps({"vms": [build_vm_entry(tenant="")] * 100_000})
        assert get_status_and_code(client.post("/v1/fleet", content=fleet)) == (
            422,
            "invalid_request",
        )


def test_form_with_too_many_fields_is_refused(api):
    assert api.post("/ui/sign-in", content=b"a&" * 10_001).status_code == 413


def test_suggestion_compares_a_bounded_number_of_names(monkeypatch):
    names = [f"cmp-{index:05}" for index in range(10_000)]
    assert 'did you mean "cmp-04321"' in errors.format_unknown_name("host", "cmp-04321x", names)
    candidates = []
    monkeypatch.setattr(errors, "get_close_matches", lambda _, known, n: candidates.extend(known))
    errors.format_unknown_name("host", "z", names)
    assert len(candidates) == errors.MAX_SUGGESTION_CANDIDATES
