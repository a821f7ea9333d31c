"""API request builders, and invariants that hold after any sequence of requests."""

from sqlalchemy import select


def post_fleet(api, **sections):
    response = api.post("/v1/fleet", json=sections)
    assert response.status_code == 200, response.text
    return response.json()


def build_host_entry(name="h1", cores=4, memory_mb=65536, boundary="vm", **overrides):
    return {"name": name, "cores": cores, "memory_mb": memory_mb, "boundary": boundary, **overrides}


def build_vm_entry(name="v", vcpus=1, tenant="acme", memory_mb=1024, **overrides):
    return {"name": name, "tenant": tenant, "vcpus": vcpus, "memory_mb": memory_mb, **overrides}


def post_vm(api, *arguments, **overrides):
    return api.post("/v1/vms", json=build_vm_entry(*arguments, **overrides))


def place_vm(api, *arguments, **overrides):
    response = post_vm(api, *arguments, **overrides)
    assert response.status_code == 201, response.text
    return response.json()


def get_status_and_code(response):
    """The response's HTTP status and error code."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    return response.status_code, response.json()["code"]


def get_cores_used(api):
    return {host["name"]: host["usage"]["cores"] for host in api.get("/v1/hosts").json()["items"]}


def assert_ledger_matches_fleet(service):
    """The last entry of each VM is that VM, and only a correction goes back in time."""
    from corepair.control.db.tables.core import ledger
    from corepair.control.state.ledger import get_usage_columns

    last = {}
    with service.store.open_view() as live, service.database.read() as connection:
        for row in connection.execute(select(ledger).order_by(ledger.c.id)).mappings():
            previous_ms = last.get(row["vm_id"], row)["effective_ms"]
            assert row["correction"] or row["effective_ms"] >= previous_ms
            last[row["vm_id"]] = row
        usage = {vm_id: get_usage_columns(record) for vm_id, record in live.vms.items()}
    alive = {vm_id: row for vm_id, row in last.items() if row["state"] != "deleted"}
    assert alive.keys() == usage.keys()
    for vm_id, expected in usage.items():
        assert {key: alive[vm_id][key] for key in expected} == expected
