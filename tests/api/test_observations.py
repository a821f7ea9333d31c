from datetime import timedelta

import pytest

from corepair.control.db.tables import get_utc_now
from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
)

PAST = "2020-05-01T00:00:00Z"


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture(autouse=True)
def _load_hosts(api, service):
    post_fleet(api, hosts=[build_host_entry(name, boundary="process") for name in "ab"])
    yield
    assert_ledger_matches_fleet(service)


def post_observations(api, *vms, **body):
    return api.post("/v1/observations", json={"vms": list(vms), **body})


def list_vms(api):
    return api.get("/v1/vms").json()["items"]


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize(
    ("tenant", "name", "expected_code"),
    [("zeta", "v", "conflict"), ("zeta", "new", "conflict"), ("acme", "db", "name_taken")],
)
def test_id_cannot_change_tenant_or_replace_another_vm(api, tenant, name, expected_code, deleted):
    vm_id = place_vm(api, "v", boundary="process")["id"]
    place_vm(api, "v", tenant="zeta")
    place_vm(api, "db")
    if deleted:
        api.delete(f"/v1/vms/{vm_id}").raise_for_status()
    before = list_vms(api)
    entry = build_vm_entry(name, tenant=tenant, id=vm_id, host="a")
    response = post_observations(api, build_vm_entry("other", host="a"), entry)
    assert get_status_and_code(response) == (409, expected_code)
    assert response.json()["detail"].startswith("vms[1]: ")
    assert list_vms(api) == before


def test_rename_and_a_new_id_are_audited_and_keep_the_boundary(api):
    vm_id = place_vm(api, boundary="process", candidates=["a"])["id"]
    post_observations(api, build_vm_entry("renamed", id=vm_id, host="a"))
    post_observations(api, build_vm_entry("renamed", id="new-id", host="a", boundary="host"))
    assert [(vm["id"], vm["boundary"]) for vm in list_vms(api)] == [("new-id", "process")]
    actions = {entry["action"] for entry in api.get("/v1/audit").json()["items"]}
    assert {"vm.rename", "vm.supersede"} <= actions


def test_backdated_entries_do_not_undo_a_move_or_a_deletion(api):
    place_vm(api, "moved", candidates=["a"])
    api.post("/v1/vms/moved/move").raise_for_status()
    api.post("/v1/vms/moved/confirm").raise_for_status()
    vm_ids = [place_vm(api, name)["id"] for name in ("by-id", "by-name")]
    for vm_id in vm_ids:
        api.delete(f"/v1/vms/{vm_id}")
    entries = [
        build_vm_entry("new"),
        build_vm_entry("moved"),
        build_vm_entry("by-id", id=vm_ids[0]),
    ]
    entries = [
        e | {"host": "a", "effective_at": PAST} for e in (*entries, build_vm_entry("by-name"))
    ]
    result = post_observations(api, *entries).json()
    assert [(entry["index"], entry["name"], entry["reason"]) for entry in result["ignored"]] == [
        (1, "moved", "changed_since"),
        (2, "by-id", "deleted_since"),
        (3, "by-name", "deleted_since"),
    ]
    assert {vm["name"]: vm["host"] for vm in list_vms(api)} == {"moved": "b", "new": "a"}
    result = post_observations(api, *entries, seen_at=get_utc_now().isoformat()).json()
    assert (len(result["changed"]), result["ignored"]) == (3, [])


@pytest.mark.parametrize(
    ("state", "host", "expected_state"),
    [
        ("stopped", "b", "stopped"),
        ("paused", "a", "paused"),
        ("shelved", None, "shelved"),
        ("shelved", "a", "running"),
    ],
)
def test_omitted_state_is_kept(api, state, host, expected_state):
    place_vm(api, candidates=["a"])
    api.put("/v1/vms/v/state", json={"state": state}).raise_for_status()
    post_observations(api, build_vm_entry(host=host)).raise_for_status()
    assert [(vm["state"], vm["host"]) for vm in list_vms(api)] == [(expected_state, host)]


@pytest.mark.parametrize(
    "identities",
    [
        [("x", "new"), ("y", "new")],
        [("x", "known"), ("v", None)],
        [("v", "new"), ("x", "known")],
    ],
)
def test_one_vm_under_two_names_is_refused(api, identities):
    place_vm(api, id="known")
    entries = [build_vm_entry(name, id=vm_id, host="a") for name, vm_id in identities]
    response = post_observations(api, *entries)
    assert get_status_and_code(response) == (422, "invalid_request")
    assert "is also vms[0]" in response.json()["detail"]


def test_future_time_is_refused_beyond_clock_skew(api):
    future = "2099-01-01T00:00:00Z"
    for response in (
        post_observations(api, build_vm_entry(host="a", effective_at=future)),
        post_observations(api, build_vm_entry(host="a"), seen_at=future),
    ):
        assert get_status_and_code(response) == (422, "invalid_request")
        assert "is in the future" in response.json()["detail"]
    skewed = (get_utc_now() + timedelta(seconds=30)).isoformat()
    post_observations(api, build_vm_entry(host="a", effective_at=skewed)).raise_for_status()
    assert len(post_observations(api, build_vm_entry(host="b")).json()["changed"]) == 1
