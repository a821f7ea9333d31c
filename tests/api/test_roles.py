"""Every route against every role. The route table drives it, so a new route cannot be missed."""

import re

import pytest

from corepair.api.app import get_api_routes
from corepair.api.routing import ROLES, create_router
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)

BOUND_TO = {"tenant": {"tenant": "acme"}, "agent": {"host": "hidden-host"}}
ROUTES = [(method, route) for route in get_api_routes() for method in sorted(route.methods)]

# Non-GET routes that each role other than admin may call.
_READ_ONLY_POSTS = r"/preview$|/v1/dry-runs|/v1/whatif/|/v1/reports/|/v1/jobs/.*/cancel"
WRITES = {
    "reader": _READ_ONLY_POSTS,
    "scheduler": _READ_ONLY_POSTS
    + r"|/v1/(vms|batches|observations|groups|packings|openstack/decisions|plans$|plans/.*/moves)",
    "tenant": r"/v1/vms$|/v1/vms/\{name\}(/confirm)?$|/v1/batches|/v1/tenants/\{name\}$",
    "agent": r"/v1/agent/",
}
PUBLIC_UNDER_V1 = {"/v1/agent/enrolment"}


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture
def cloud(api):
    """Every name that tenant acme must not see contains "hidden"."""
    post_fleet(
        api,
        hosts=[build_host_entry("hidden-host", 16), build_host_entry("hidden-spare", 16)],
        groups=[{"name": "hidden-group", "policy": "anti-affinity"}],
        tiers=[{"name": "hidden-tier", "boundary": "vm", "price": 1}],
        tenants=[{"name": "hidden-tenant", "tier": "hidden-tier"}],
        vms=[
            build_vm_entry(name, tenant="hidden-tenant", host="hidden-host")
            for name in ("acme", "hidden-vm")
        ],
    )
    place_vm(api, "acme", group="hidden-group")
    assert api.post("/v1/vms/acme/move?tenant=acme").status_code == 200


def call_route(client, method, route, name="acme"):
    """Send the route's example body, with every path parameter set to `name`."""
    document = client.app.openapi()
    operation = document["paths"].get(route.path_format, {}).get(method.lower(), {})
    schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
    model = schema.get("schema", {}).get("$ref", "").rpartition("/")[2]
    body = document["components"]["schemas"].get(model, {}).get("examples", [None])[0]
    required = {p["name"] for p in operation.get("parameters", ()) if p.get("required")}
    period = {"start": "2020-01-01T00:00:00Z", "end": "2100-01-01T00:00:00Z"}
    query = {key: value for key, value in period.items() if key in required}
    return client.request(method, re.sub(r"\{.*?\}", name, route.path), json=body, params=query)


@pytest.mark.parametrize("role", [None, *ROLES])
def test_each_route_admits_exactly_the_roles_that_it_declares(cloud, client_as, role):
    client = client_as(role, **BOUND_TO.get(role, {}))
    for method, route in ROUTES:
        if route.roles is None or not route.path.startswith("/v1/"):
            continue
        response = call_route(client, method, route)
        is_role_rejected = response.status_code == 403 and "needs the role" in response.text
        assert (response.status_code == 401) == (role is None), (method, route.path)
        assert is_role_rejected == (role is not None and role not in route.roles), (
            method,
            route.path,
        )
        assert response.status_code != 500, (method, route.path)


def test_no_role_may_write_more_than_is_listed():
    for method, route in ROUTES:
        if not route.path.startswith("/v1/"):
            continue
        assert (route.roles is None) == (route.path in PUBLIC_UNDER_V1), route.path
        for role in set(route.roles or ()) - {"admin"}:
            assert method == "GET" or re.search(WRITES[role], route.path), (
                role,
                method,
                route.path,
            )
        if "agent" in (route.roles or ()):
            assert re.match("/v1/(agent/|whoami)", route.path)
        if route.path.startswith("/v1/tokens"):
            assert route.roles == ("admin",)


def test_reader_routes_do_not_modify_fleet(cloud, api, client_as):
    reader, before = client_as("reader"), api.get("/v1/fleet").json()
    for method, route in ROUTES:
        call_route(reader, method, route)
    assert api.get("/v1/fleet").json() == before


def test_no_route_reveals_hosts_or_other_tenants_to_tenant(cloud, client_as):
    tenant = client_as("tenant", tenant="acme")
    responses = [call_route(tenant, method, route) for method, route in ROUTES for _ in range(2)]
    responses += [
        post_vm(tenant, "unplaceable", zone="none"),
        post_vm(tenant, "typo", group="hiden-group"),
    ]
    assert sum(response.is_success for response in responses) > 20
    for response in responses:
        assert "hidden" not in response.text, response.request.url
        assert "acme~" not in response.text, response.request.url
    assert not re.search(r"\d", responses[-2].json()["detail"])
    assert "causes" not in responses[-2].json()


@pytest.mark.parametrize("kind", ["host", "group", "tier", "tenant", "vm"])
def test_foreign_and_missing_records_give_tenant_identical_responses(cloud, client_as, kind):
    tenant = client_as("tenant", tenant="acme")

    def collect_responses(name):
        responses = [call_route(tenant, m, route, name) for m, route in ROUTES if "{" in route.path]
        responses += [post_vm(tenant, tenant=name), post_vm(tenant, group=name)]
        responses += [
            tenant.get("/v1/vms", params={key: name}) for key in ("tenant", "host", "tier")
        ]
        texts = [a.text.replace(a.headers["x-request-id"], "").replace(name, "") for a in responses]
        return [response.status_code for response in responses], texts

    assert collect_responses(f"hidden-{kind}") == collect_responses("nothing-here")


def test_tenant_can_reuse_vm_name_of_other_tenant(cloud, client_as):
    vm = place_vm(client_as("tenant", tenant="acme"), "hidden-vm")
    assert (vm["name"], vm["isolation"]) == ("hidden-vm", "unobserved")
    assert not {"host", "key", "why"} & vm.keys()


def test_tenant_releases_only_what_its_own_token_placed(cloud, client_as):
    tenant = client_as("tenant", tenant="acme")
    assert get_status_and_code(tenant.delete("/v1/vms/acme")) == (403, "forbidden")
    assert get_status_and_code(post_vm(tenant, candidates=["hidden-host"])) == (403, "forbidden")
    place_vm(tenant, "own", hold=True)
    assert tenant.post("/v1/vms/own/confirm").json()["state"] == "running"
    assert tenant.delete("/v1/vms/own").status_code == 204


def test_route_that_declares_no_roles_cannot_be_defined():
    with pytest.raises(TypeError, match="must have one allow"):
        create_router("Test").get("/v1/open")(lambda: None)
