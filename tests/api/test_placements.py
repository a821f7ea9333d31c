import pytest

from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    build_vm_entry,
    get_cores_used,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)


def test_vm_is_placed_read_and_released(api, service):
    post_fleet(api, hosts=[build_host_entry()])
    vm = place_vm(api, "web", 3)
    assert (vm["host"], vm["state"], vm["boundary"]) == ("h1", "running", "vm")
    assert vm["why"].startswith("on h1 it takes 2 cores, strands 1 thread")
    assert api.get("/v1/vms/web").json()["id"] == api.get(f"/v1/vms/{vm['id']}").json()["id"]
    assert get_cores_used(api) == {"h1": 2}
    assert api.delete("/v1/vms/web").status_code == 204
    assert get_cores_used(api) == {"h1": 0}
    assert get_status_and_code(api.delete("/v1/vms/web")) == (404, "not_found")
    assert [e["event"] for e in api.get("/v1/ledger").json()["items"]] == ["place", "delete"]
    assert_ledger_matches_fleet(service)


def test_repeated_request_returns_same_host_on_full_fleet(api):
    post_fleet(api, hosts=[build_host_entry(cores=1)])
    first, repeated = post_vm(api, "web", 2), post_vm(api, "web", 2)
    assert (first.status_code, repeated.status_code) == (201, 200)
    assert repeated.json() == first.json()
    assert get_status_and_code(post_vm(api, "web", 1)) == (409, "name_taken")
    assert len(api.get("/v1/ledger").json()["items"]) == 1


def test_rejection_counts_hosts_by_cause(api):
    post_fleet(
        api, hosts=[build_host_entry("a", 1), build_host_entry("b", boundary="host", count=2)]
    )
    place_vm(api, "first")
    response = post_vm(api, "second")
    assert get_status_and_code(response) == (409, "no_host_fits")
    assert response.json()["detail"] == "0 of 3 hosts fit: 2 cannot isolate, 1 lacks cores"
    assert response.json()["causes"] == {"isolation": 2, "cores": 1}


def test_odd_vms_share_core_only_within_tenant(api):
    post_fleet(api, hosts=[build_host_entry(cores=1)])
    for tenant in ("acme", "zeta"):
        assert api.put(f"/v1/tenants/{tenant}", json={"tier": "tenant"}).status_code == 200
    place_vm(api, "a")
    assert get_status_and_code(post_vm(api, "z", tenant="zeta")) == (409, "no_host_fits")
    place_vm(api, "b")


def test_request_may_be_stronger_than_its_tier_but_not_weaker(api):
    post_fleet(api, hosts=[build_host_entry(boundary="process")])
    assert place_vm(api, "strong", boundary="process")["boundary"] == "process"
    assert get_status_and_code(post_vm(api, "weak", boundary="tenant")) == (
        409,
        "boundary_too_weak",
    )


def test_selection_honours_candidates_avoid_and_alternates(api):
    post_fleet(api, hosts=[build_host_entry("h", count=4)])
    vm = place_vm(api, candidates=["h-2", "h-3", "gone"], avoid=["h-2"], alternates=5)
    assert (vm["host"], vm["alternates"]) == ("h-3", ["h-2"])
    assert get_status_and_code(post_vm(api, "none", candidates=[])) == (409, "no_host_fits")


def test_batch_is_atomic(api, service):
    post_fleet(api, hosts=[build_host_entry(cores=2)])
    entries = [build_vm_entry(name) for name in "abc"]
    response = api.post("/v1/batches", json={"vms": entries})
    assert (*get_status_and_code(response), response.json()["vm"]) == (409, "no_host_fits", "c")
    assert get_cores_used(api) == {"h1": 0}
    assert api.get("/v1/ledger").json()["items"] == []
    responses = [api.post("/v1/batches", json={"vms": entries[:2]}) for _ in range(2)]
    assert [response.status_code for response in responses] == [201, 200]
    assert [vm["name"] for vm in responses[0].json()["vms"]] == ["a", "b"]
    assert_ledger_matches_fleet(service)


def test_dry_run_explains_selection_and_reserves_nothing(api):
    post_fleet(api, hosts=[build_host_entry(cores=2)])
    fits = api.post("/v1/dry-runs", json=build_vm_entry(vcpus=3)).json()
    assert (fits["host"], fits["reasons"]["stranded_threads_added"]) == ("h1", 1)
    too_big = api.post("/v1/dry-runs", json=build_vm_entry(vcpus=5)).json()
    assert (too_big["host"], too_big["causes"]) == (None, {"too_few_cores": 1})
    assert get_cores_used(api) == {"h1": 0}


def test_name_shared_by_tenants_requires_tenant_parameter(api):
    post_fleet(api, hosts=[build_host_entry()])
    acme_vm, zeta_vm = place_vm(api, "web"), place_vm(api, "web", tenant="zeta")
    assert acme_vm["key"] == "web" != zeta_vm["key"]
    assert len({vm["name"] for vm in api.get("/v1/fleet").json()["vms"]}) == 2
    assert get_status_and_code(api.delete("/v1/vms/web")) == (409, "ambiguous_name")
    assert api.delete("/v1/vms/web", params={"tenant": "acme"}).status_code == 204
    assert api.get("/v1/vms/web").json()["id"] == zeta_vm["id"]


def test_name_accepts_any_printable_character(api):
    post_fleet(api, hosts=[build_host_entry()])
    place_vm(api, "a/b %2F?é")
    assert api.delete("/v1/vms/a%2Fb%20%252F%3F%C3%A9").status_code == 204


def test_pause_rejects_new_placements_but_not_repeats(api):
    post_fleet(api, hosts=[build_host_entry()])
    place_vm(api, "old")
    api.put("/v1/fleet/pause", json={"reason": "restored"})
    assert get_status_and_code(post_vm(api, "new")) == (409, "awaiting_sync")
    assert get_status_and_code(api.post("/v1/vms/old/move")) == (409, "awaiting_sync")
    assert post_vm(api, "old").status_code == 200
    api.delete("/v1/fleet/pause")
    place_vm(api, "new")


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("overrides", "expected_detail"),
    [
        ({"boundry": "vm"}, 'unknown key "boundry"; did you mean "boundary"?'),
        ({"vcpus": 0}, "body.vcpus"),
        ({"vcpus": True}, "body.vcpus"),
        ({"memory_mb": 10**30}, "body.memory_mb"),
        ({"name": "a\x00b"}, "cannot be printed"),
        ({"group": "nobody"}, 'no group "nobody"'),
        ({"paired": True, "boundary": "process"}, "paired contradicts"),
    ],
)
def test_invalid_request_error_names_cause(api, overrides, expected_detail):
    response = api.post("/v1/vms", json=build_vm_entry() | overrides)
    assert get_status_and_code(response)[0] == 422
    assert expected_detail in response.json()["detail"]
