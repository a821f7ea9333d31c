"""Loading a fleet file after the fleet changed through the service."""

import copy

import pytest

from corepair.control.db.tables.imports import import_baselines
from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    build_vm_entry,
    place_vm,
    post_fleet,
)

FLEET = {
    "tiers": [{"name": "gold", "boundary": "vm"}],
    "tenants": [{"name": "acme", "tier": "gold"}],
    "groups": [{"name": "db", "policy": "anti-affinity"}],
    "hosts": [build_host_entry(name) for name in "abc"],
    "vms": [build_vm_entry("v", host="a", state="running"), build_vm_entry("w", host="a")],
}
MOVE = [("POST", "vms/v/move", {"candidates": ["b"]}), ("POST", "vms/v/confirm", None)]
HOST_BODY = {"cores": 8, "memory_mb": 65536, "boundary": "vm"}
CHANGES = {
    "move": (MOVE, [("vms", "v", "host")]),
    "delete": ([("DELETE", "vms/v", None)], [("vms", "v", None)]),
    "resize": ([("POST", "vms/v/resize", {"vcpus": 2})], [("vms", "v", "vcpus")]),
    "stop": ([("PUT", "vms/v/state", {"state": "stopped"})], [("vms", "v", "state")]),
    "shelve": ([("PUT", "vms/w/state", {"state": "shelved"})], [("vms", "w", "host")]),
    "tenant": ([("PUT", "tenants/acme", {"tier": "vm"})], [("tenants", "acme", "tier")]),
    "price": (
        [("PUT", "tiers/gold", {"boundary": "vm", "price": 1})],
        [("tiers", "gold", "price")],
    ),
    "host": ([("PUT", "hosts/c", HOST_BODY)], [("hosts", "c", "cores")]),
    "delete host": ([("DELETE", "hosts/c", None)], [("hosts", "c", None)]),
    "group": ([("PUT", "groups/db", {"policy": "affinity"})], [("groups", "db", "policy")]),
    "delete group": ([("DELETE", "groups/db", None)], [("groups", "db", None)]),
}


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture(autouse=True)
def _load_fleet(api, service):
    post_fleet(api, **FLEET)
    yield
    assert_ledger_matches_fleet(service)


def send_requests(api, requests):
    for method, path, body in requests:
        api.request(method, f"/v1/{path}", json=body).raise_for_status()


def export_fleet(api):
    sections = api.get("/v1/fleet").json()
    return {key: sorted(entries, key=lambda e: e["name"]) for key, entries in sections.items()}


def list_conflicts(result):
    return [
        (conflict["section"], conflict["name"], conflict["key"]) for conflict in result["conflicts"]
    ]


def edit_fleet(section, index=0, **values):
    fleet = copy.deepcopy(FLEET)
    fleet[section][index].update(values)
    return fleet


def delete_baselines(service):
    """Schema 0006 has none."""
    with service.database.write() as connection:
        connection.execute(import_baselines.delete())


@pytest.mark.parametrize("has_baselines", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_only_overwrite_undoes_a_change(api, service, change, has_baselines):
    requests, expected_conflicts = CHANGES[change]
    original = export_fleet(api)
    send_requests(api, requests)
    if not has_baselines:
        delete_baselines(service)
    changed = export_fleet(api)
    for _ in range(2):
        assert list_conflicts(post_fleet(api, **FLEET)) == expected_conflicts
        assert post_fleet(api, **changed)["conflict_count"] == 0
    preview = api.post("/v1/fleet?overwrite=true&dry_run=true", json=FLEET).json()
    assert export_fleet(api) == changed
    result = api.post("/v1/fleet?overwrite=true", json=FLEET).json()
    assert result == preview | {"dry_run": False}
    assert list_conflicts(result) == expected_conflicts
    assert export_fleet(api) == original
    assert post_fleet(api, **FLEET)["conflict_count"] == 0


@pytest.mark.parametrize("has_baselines", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_loading_an_export_does_not_make_an_older_file_current(api, service, change, has_baselines):
    requests, expected_conflicts = CHANGES[change]
    send_requests(api, requests)
    if not has_baselines:
        delete_baselines(service)
    changed = export_fleet(api)
    post_fleet(api, **changed)
    assert list_conflicts(post_fleet(api, **FLEET)) == expected_conflicts
    assert export_fleet(api) == changed


def test_edit_applies_beside_a_conflict_in_the_same_entry(api):
    send_requests(api, MOVE)
    result = post_fleet(api, **edit_fleet("vms", vcpus=4))
    assert result["vms"] == {"added": 0, "updated": 1, "unchanged": 1, "skipped": 0}
    assert [(c["file_value"], c["service_value"]) for c in result["conflicts"]] == [("a", "b")]
    vm = api.get("/v1/vms/v").json()
    assert (vm["host"], vm["vcpus"]) == ("b", 4)


@pytest.mark.parametrize(
    ("section", "values"),
    [
        ("tiers", {"price": 0.5}),
        ("tenants", {"tier": "vm"}),
        ("groups", {"soft": True}),
        ("hosts", {"cores": 8}),
        ("vms", {"host": "b", "vcpus": 2, "state": "stopped"}),
    ],
)
def test_file_can_edit_a_value_and_revert_it(api, section, values):
    original = export_fleet(api)
    for fleet in (edit_fleet(section, **values), FLEET) * 2:
        result = post_fleet(api, **fleet)
        assert (result[section]["updated"], result["conflicts"]) == (1, [])
    assert export_fleet(api) == original


def test_file_with_service_value_can_edit_it_again(api):
    send_requests(api, MOVE)
    assert list_conflicts(post_fleet(api, **edit_fleet("vms", host="c"))) == [("vms", "v", "host")]
    post_fleet(api, **edit_fleet("vms", host="b"))
    assert post_fleet(api, **edit_fleet("vms", host="c"))["conflicts"] == []
    assert api.get("/v1/vms/v").json()["host"] == "c"


def test_old_export_does_not_undo_later_changes(api):
    place_vm(api, "v", tenant="zeta")
    send_requests(api, [("PUT", "vms/w/state", {"state": "stopped"})])
    send_requests(api, [("PUT", "hosts/c/maintenance", None)])
    old_export = export_fleet(api)
    send_requests(api, [("PUT", "vms/w/state", {"state": "running"})])
    send_requests(api, [("DELETE", "hosts/c/maintenance", None)])
    send_requests(api, [("DELETE", "vms/v?tenant=zeta", None)])
    expected = export_fleet(api)
    assert post_fleet(api, **old_export)["conflict_count"] == 3
    assert export_fleet(api) == expected


def test_edited_host_does_not_abort_a_migration(api):
    send_requests(api, MOVE[:1])
    assert list_conflicts(post_fleet(api, **edit_fleet("vms", host="c"))) == [("vms", "v", "host")]
    assert api.get("/v1/vms/v").json()["move"]["host"] == "b"


def test_new_vm_on_a_deleted_host_is_skipped_and_the_rest_applies(api):
    api.delete("/v1/hosts/c").raise_for_status()
    result = post_fleet(
        api, **FLEET | {"vms": [build_vm_entry("x", host="c"), build_vm_entry("y", host="b")]}
    )
    assert [conflict["reason"] for conflict in result["conflicts"]] == [
        "deleted",
        "missing_reference",
    ]
    assert [vm["name"] for vm in export_fleet(api)["vms"]] == ["v", "w", "y"]


def test_edit_that_contradicts_a_kept_value_is_a_conflict(api):
    api.put("/v1/hosts/c", json=HOST_BODY | {"cores": 2}).raise_for_status()
    result = post_fleet(api, **edit_fleet("hosts", 2, reserved_cores=3))
    assert [key for _, _, key in list_conflicts(result)] == ["cores", "reserved_cores"]


def test_overwrite_keeps_a_state_that_the_file_omits(api):
    send_requests(api, [("PUT", "vms/w/state", {"state": "stopped"})])
    assert api.post("/v1/fleet?overwrite=true", json=FLEET).json()["conflicts"] == []
    assert api.get("/v1/vms/w").json()["state"] == "stopped"


def test_unmodified_record_without_baseline_accepts_edit(api, service):
    delete_baselines(service)
    fleet = edit_fleet("vms", vcpus=2) | {"hosts": [build_host_entry("a", 8)]}
    result = post_fleet(api, **fleet)
    assert (result["vms"]["updated"], result["hosts"]["updated"], result["conflicts"]) == (1, 1, [])


def test_dry_run_stores_nothing(api):
    audit_entries = api.get("/v1/audit").json()
    fleet = {"vms": [build_vm_entry("x", host="a")]}
    assert api.post("/v1/fleet?dry_run=true", json=fleet).json()["vms"]["added"] == 1
    assert api.get("/v1/audit").json() == audit_entries
    assert post_fleet(api, **fleet)["vms"]["added"] == 1


@pytest.mark.parametrize("loads_export", [True, False])
@pytest.mark.parametrize("has_baselines", [True, False])
@pytest.mark.parametrize(
    ("key", "file_value", "observed_value"),
    [("zone", "z1", "z2"), ("zone", "z1", None), ("traits", ["ssd"], []), ("group", ["db"], [])],
)
def test_old_file_does_not_undo_an_observation(
    api, service, key, file_value, observed_value, has_baselines, loads_export
):
    entry = build_vm_entry("x", host="a", **{key: file_value})
    post_fleet(api, vms=[entry])
    send_requests(api, [("POST", "observations", {"vms": [entry | {key: observed_value}]})])
    if not has_baselines:
        delete_baselines(service)
    expected = export_fleet(api)
    if loads_export:
        post_fleet(api, **expected)
    assert list_conflicts(post_fleet(api, vms=[entry])) == [("vms", "x", key)]
    assert export_fleet(api) == expected


def test_overwriting_with_an_export_starts_a_stopped_vm(api):
    exported = export_fleet(api)
    send_requests(api, [("PUT", "vms/w/state", {"state": "stopped"})])
    assert list_conflicts(post_fleet(api, **exported)) == [("vms", "w", "state")]
    api.post("/v1/fleet?overwrite=true", json=exported).raise_for_status()
    assert api.get("/v1/vms/w").json()["state"] == "running"
