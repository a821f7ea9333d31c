from datetime import timedelta

import pytest

from corepair.control.db.tables import get_utc_now
from corepair.control.scheduling.hold_expiry import expire_holds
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


@pytest.fixture(autouse=True)
def _check_ledger_after_test(service):
    yield
    assert_ledger_matches_fleet(service)


def advance_clock(service, seconds):
    service.store.clock = lambda: get_utc_now() + timedelta(seconds=seconds)
    expire_holds(service)


def post_observations(api, *vms, **body):
    response = api.post("/v1/observations", json={"vms": list(vms), **body})
    assert response.status_code == 200, response.text
    return response.json()


def test_hold_reserves_capacity_until_expiry(api, service):
    post_fleet(api, hosts=[build_host_entry(cores=1)])
    assert place_vm(api, "held", hold=True)["state"] == "held"
    advance_clock(service, 500)
    assert get_status_and_code(post_vm(api, "other")) == (409, "no_host_fits")
    advance_clock(service, 700)
    assert get_status_and_code(api.post("/v1/vms/held/confirm")) == (404, "not_found")
    place_vm(api, "other")


def test_confirmed_hold_never_expires(api, service):
    post_fleet(api, hosts=[build_host_entry()])
    place_vm(api, hold_seconds=300)
    assert [api.post("/v1/vms/v/confirm").json()["state"] for _ in range(2)] == ["running"] * 2
    advance_clock(service, 86_400)
    assert api.get("/v1/vms/v").json()["expires_at"] is None


def test_hold_is_recreated_when_its_host_is_not_a_candidate(api):
    post_fleet(api, hosts=[build_host_entry("a"), build_host_entry("b")])
    first = place_vm(api, hold=True, candidates=["a"])
    assert get_status_and_code(post_vm(api, hold=True, candidates=["gone"])) == (
        409,
        "no_host_fits",
    )
    assert get_cores_used(api) == {"a": 1, "b": 0}
    assert place_vm(api, hold=True, candidates=["b"])["id"] == first["id"]
    assert get_cores_used(api) == {"a": 0, "b": 1}


@pytest.mark.parametrize(("end", "used"), [("confirm", (0, 1)), ("abort", (1, 0))])
def test_moving_vm_counts_on_both_hosts_until_the_move_ends(api, service, end, used):
    post_fleet(
        api, hosts=[build_host_entry("a"), build_host_entry("b")], vms=[build_vm_entry(host="a")]
    )
    assert [api.post("/v1/vms/v/move").json()["move"]["host"] for _ in range(2)] == ["b", "b"]
    advance_clock(service, 86_400)
    assert get_cores_used(api) == {"a": 1, "b": 1}
    assert api.get("/v1/fleet").json()["vms"][0]["migrating_to"] == "b"
    assert api.post(f"/v1/vms/v/{end}").json()["move"] is None
    assert tuple(get_cores_used(api).values()) == used


def test_vm_deleted_while_it_migrates_frees_both_hosts(api):
    post_fleet(
        api, hosts=[build_host_entry("a"), build_host_entry("b")], vms=[build_vm_entry(host="a")]
    )
    assert api.post("/v1/vms/v/move").status_code == 200
    api.delete("/v1/vms/v")
    assert get_cores_used(api) == {"a": 0, "b": 0}


def test_only_cold_move_ignores_migration_domain_and_movable(api):
    hosts = [
        build_host_entry("a", migration_domain="x"),
        build_host_entry("b", migration_domain="y"),
    ]
    post_fleet(
        api,
        hosts=hosts,
        vms=[build_vm_entry(host="a"), build_vm_entry("pinned", host="a", movable=False)],
    )
    assert api.post("/v1/vms/v/move").json()["causes"] == {"migration_domain": 1}
    assert get_status_and_code(api.post("/v1/vms/pinned/move")) == (409, "not_movable")
    assert api.post("/v1/vms/pinned/move", json={"cold": True}).json()["move"]["host"] == "b"


def test_resize_on_full_host_excludes_own_allocation(api):
    post_fleet(api, hosts=[build_host_entry(cores=2)], vms=[build_vm_entry(vcpus=3, host="h1")])
    resized = api.post("/v1/vms/v/resize", json={"vcpus": 4}).json()
    assert (resized["vcpus"], resized["host"], resized["move"]) == (4, "h1", None)
    assert get_status_and_code(api.post("/v1/vms/v/resize", json={"vcpus": 5})) == (
        409,
        "no_host_fits",
    )
    assert api.get("/v1/vms/v").json()["vcpus"] == 4


def test_vm_may_shrink_on_an_overfull_host_but_not_grow(api):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry("v", 6, host="h1", count=2)])
    assert api.post("/v1/vms/v-1/resize", json={"vcpus": 4}).json()["vcpus"] == 4
    assert get_status_and_code(api.post("/v1/vms/v-1/resize", json={"vcpus": 6})) == (
        409,
        "no_host_fits",
    )
    assert get_cores_used(api) == {"h1": 5}


def test_held_shrink_keeps_original_allocation(api, service):
    post_fleet(api, hosts=[build_host_entry(cores=2)], vms=[build_vm_entry(vcpus=4, host="h1")])
    api.post("/v1/vms/v/resize", json={"vcpus": 2, "hold": True})
    assert get_cores_used(api) == {"h1": 2}
    advance_clock(service, 700)
    vm = api.get("/v1/vms/v").json()
    assert (vm["vcpus"], vm["move"]) == (4, None)


def test_resize_beyond_host_capacity_reserves_another_host(api):
    post_fleet(
        api,
        hosts=[build_host_entry("a", 1), build_host_entry("b", 4)],
        vms=[build_vm_entry(host="a")],
    )
    assert api.post("/v1/vms/v/resize", json={"vcpus": 6}).json()["move"]["vcpus"] == 6
    assert get_cores_used(api) == {"a": 1, "b": 3}
    confirmed_vm = api.post("/v1/vms/v/confirm").json()
    assert (confirmed_vm["host"], confirmed_vm["vcpus"]) == ("b", 6)


def test_stop_keeps_allocation_and_shelve_releases_it(api, service):
    post_fleet(api, hosts=[build_host_entry()])
    vm_id = place_vm(api)["id"]
    api.put("/v1/vms/v/state", json={"state": "stopped"})
    assert get_cores_used(api) == {"h1": 1}
    api.put("/v1/vms/v/state", json={"state": "shelved"})
    assert get_cores_used(api) == {"h1": 0}
    assert get_status_and_code(api.put("/v1/vms/v/state", json={"state": "running"})) == (
        409,
        "wrong_state",
    )
    place_vm(api, hold=True)
    advance_clock(service, 700)
    assert api.get("/v1/vms/v").json()["state"] == "shelved"
    assert place_vm(api)["id"] == vm_id


def test_observation_is_recorded_despite_violations(api):
    post_fleet(api, hosts=[build_host_entry(cores=1, boundary="host")])
    seen = post_observations(api, build_vm_entry("a", host="h1"), build_vm_entry("b", host="h1"))
    assert {violation["rule"] for violation in seen["violations"]} == {"isolation", "cores"}
    assert api.get("/v1/vms/a").json()["isolation"] == "violated"
    assert len(api.get("/v1/violations").json()["items"]) == 3


def test_older_observation_does_not_override_claim(api):
    post_fleet(api, hosts=[build_host_entry("a"), build_host_entry("b")])
    before = get_utc_now().isoformat()
    place_vm(api, "kept", candidates=["a"])
    gone = place_vm(api, "gone", candidates=["a"])
    api.delete("/v1/vms/gone")
    stale = [build_vm_entry("kept", host="b"), build_vm_entry("gone", host="b", id=gone["id"])]
    assert post_observations(api, *stale, seen_at=before)["changed"] == []
    assert post_observations(api, build_vm_entry("gone", host="b"), seen_at=before)["changed"] == []
    assert get_cores_used(api) == {"a": 1, "b": 0}
    assert len(post_observations(api, *stale)["changed"]) == 2
    assert get_cores_used(api) == {"a": 0, "b": 2}


def test_observation_confirms_hold_and_completes_move(api):
    post_fleet(api, hosts=[build_host_entry("a"), build_host_entry("b")])
    place_vm(api, hold=True, candidates=["a"])
    post_observations(api, build_vm_entry(host="a"))
    assert api.post("/v1/vms/v/move").json()["state"] == "running"
    post_observations(api, build_vm_entry(host="a"))
    assert get_cores_used(api) == {"a": 1, "b": 1}
    post_observations(api, build_vm_entry(host="b"))
    assert get_cores_used(api) == {"a": 0, "b": 1}


def test_ledger_uses_effective_at_of_observation(api):
    post_fleet(api, hosts=[build_host_entry()])
    post_observations(api, build_vm_entry(host="h1", effective_at="2020-05-01T12:00:00+02:00"))
    post_observations(
        api, build_vm_entry(host="h1", state="stopped", effective_at="2020-06-01T00:00:00Z")
    )
    entries = api.get("/v1/ledger").json()["items"]
    times = [entry["effective_at"] for entry in entries]
    assert times == ["2020-05-01T10:00:00Z", "2020-06-01T00:00:00Z"]
    assert all(entry["recorded_at"] > "2025" for entry in entries)


def test_observation_never_lowers_a_boundary(api):
    post_fleet(api, hosts=[build_host_entry(boundary="process")])
    place_vm(api, boundary="process")
    post_observations(api, build_vm_entry(host="h1", boundary="host"))
    assert api.get("/v1/vms/v").json()["boundary"] == "process"


@pytest.mark.parametrize(
    "raise_boundary", [post_observations, lambda api, vm: post_fleet(api, vms=[vm])]
)
def test_vm_that_is_raised_during_a_resize_stays_raised(api, raise_boundary):
    post_fleet(api, hosts=[build_host_entry(smt_leaks=False)])
    place_vm(api)
    api.post("/v1/vms/v/resize", json={"vcpus": 2, "hold": True})
    raise_boundary(api, build_vm_entry(host="h1", boundary="process"))
    confirmed_vm = api.post("/v1/vms/v/confirm").json()
    assert (confirmed_vm["vcpus"], confirmed_vm["boundary"]) == (2, "process")


def test_observation_keeps_omitted_fields(api):
    post_fleet(
        api,
        hosts=[build_host_entry("h", count=2)],
        groups=[{"name": "db", "policy": "anti-affinity"}],
    )
    first_host = place_vm(api, "a", group="db")["host"]
    before = place_vm(api, "b", group="db", boundary="vm", paired=True, movable=False)
    assert len(post_observations(api, build_vm_entry("b", host=first_host))["violations"]) == 1
    after, kept = api.get("/v1/vms/b").json(), ("groups", "promised", "paired", "movable")
    assert [after[key] for key in kept] == [before[key] for key in kept]
    post_observations(api, build_vm_entry("b", host=first_host, group=None))
    assert api.get("/v1/violations").json()["items"] == []


def test_edit_with_a_stale_etag_is_refused(api):
    post_fleet(api, hosts=[build_host_entry()])
    stale = {"If-Match": post_vm(api).headers["etag"]}
    fresh = api.post("/v1/vms/v/resize", json={"vcpus": 2}, headers=stale).headers["etag"]
    assert get_status_and_code(api.delete("/v1/vms/v", headers=stale)) == (412, "stale_etag")
    assert api.delete("/v1/vms/v", headers={"If-Match": fresh}).status_code == 204


def test_pagination_is_stable_under_deletions(api):
    vms = [build_vm_entry("v", count=9, host="h1"), build_vm_entry("z", tenant="zeta")]
    post_fleet(api, hosts=[build_host_entry(cores=64)], vms=vms)
    names, query = [], {"limit": 4, "tenant": "acme", "host": "h1"}
    while True:
        page = api.get("/v1/vms", params=query).json()
        names += [vm["name"] for vm in page["items"]]
        if page["next"] is None:
            break
        api.delete(f"/v1/vms/{names[-1]}")
        query["after"] = page["next"]
    assert names == [f"v-{index}" for index in range(1, 10)]
    assert [vm["name"] for vm in api.get("/v1/vms?state=unplaced").json()["items"]] == ["z"]
