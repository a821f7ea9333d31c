"""Cordons, the end state of a drain, and moves whose held target stops fitting."""

import pytest

from corepair.control.plans.repository import update_plan
from corepair.control.plans.tasks import reconcile_plans
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    post_fleet,
    post_vm,
)
from support.stored_plans import complete_plan, propose_plan, store_plan


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture(autouse=True)
def fleet(api):
    post_fleet(
        api,
        hosts=[build_host_entry(f"h{n}") for n in range(3)],
        vms=[build_vm_entry("a", host="h0")],
    )


def get_host_state(api, name="h0"):
    return api.get(f"/v1/hosts/{name}").json()["state"]


def post_plan_actions(api, plan_id, *actions):
    for action in actions:
        api.post(f"/v1/plans/{plan_id}/{action}").raise_for_status()


def propose_drain(api, service, host="h0", goal="drain"):
    return propose_plan(api, service, goal=goal, hosts=[host])["id"]


@pytest.mark.parametrize("goal", ["drain", "pair"])
def test_approval_cordons_the_host_until_it_is_activated(api, service, goal):
    plan_id = propose_drain(api, service, goal=goal)
    assert get_host_state(api) == "active"
    assert complete_plan(api, plan_id)["state"] == "done"
    assert get_status_and_code(post_vm(api, "new", candidates=["h0"])) == (409, "no_host_fits")
    assert api.get("/v1/hosts/h0").json()["cordons"] == [plan_id]
    assert api.delete("/v1/hosts/h0/maintenance").json()["state"] == "active"


def test_refused_approval_cordons_nothing(api, service):
    plan_id = store_plan(service, [("a", "h0", "h1")], goal="drain", hosts=["h0"])
    api.put("/v1/hosts/h1/maintenance")
    assert get_status_and_code(api.post(f"/v1/plans/{plan_id}/approve")) == (409, "plan_stale")
    assert get_host_state(api) == "active"


def test_drain_of_an_empty_host_is_done_only_once_it_is_cordoned(api, service):
    assert complete_plan(api, propose_drain(api, service, "h1"))["state"] == "done"
    assert get_host_state(api, "h1") == "maintenance"
    assert propose_plan(api, service, goal="drain", hosts=["h1"])["state"] == "done"


@pytest.mark.parametrize("host", ["h0", "h1"])
def test_vm_that_arrives_before_approval_makes_the_drain_partial(api, service, host):
    plan_id = propose_drain(api, service, host)
    assert post_vm(api, "late", candidates=[host]).is_success
    plan = complete_plan(api, plan_id)
    assert plan["state"] == "partial"
    assert plan["detail"].endswith(f"1 VM still on {host}: late")


@pytest.mark.parametrize(("goal", "hosts"), [("drain", ["h0"]), ("drain", []), ("repair", [])])
def test_blocked_vm_makes_the_plan_partial(api, service, goal, hosts):
    post_fleet(api, vms=[build_vm_entry("pinned", host="h0", movable=False)])
    api.put("/v1/hosts/h0/maintenance")
    plan = complete_plan(api, propose_plan(api, service, goal=goal, hosts=hosts)["id"])
    assert (plan["state"], plan["progress"]["done"]) == ("partial", 1)


def test_overlapping_drains_each_remove_only_their_own_cordon(api, service):
    first, second = propose_drain(api, service), propose_drain(api, service)
    post_plan_actions(api, first, "approve", "pause")
    post_plan_actions(api, second, "approve")
    post_plan_actions(api, first, "cancel")
    assert get_host_state(api) == "maintenance"
    post_plan_actions(api, second, "cancel")
    assert get_host_state(api) == "active"


@pytest.mark.parametrize("actions_before", [(), ("approve",)])
def test_cancelling_keeps_the_operators_maintenance(api, service, actions_before):
    plan_id = propose_drain(api, service)
    post_plan_actions(api, plan_id, *actions_before)
    api.put("/v1/hosts/h0/maintenance")
    post_plan_actions(api, plan_id, *(["cancel"] if actions_before else ["approve", "cancel"]))
    assert get_host_state(api) == "maintenance"


def test_host_activated_during_its_drain_stays_active(api, service):
    plan_id = propose_drain(api, service)
    post_plan_actions(api, plan_id, "approve", "moves")
    assert api.delete("/v1/hosts/h0/maintenance").json()["state"] == "active"
    reconcile_plans(service)
    assert post_vm(api, "new", candidates=["h0"]).is_success
    api.put(f"/v1/plans/{plan_id}/moves/1", json={"state": "done"}).raise_for_status()
    assert api.get(f"/v1/plans/{plan_id}").json()["state"] == "partial"


def test_running_drain_stored_without_a_cordon_gets_one(api, service):
    plan_id = propose_drain(api, service)
    with service.database.write() as connection:
        update_plan(connection, plan_id, state="running", executor="manual")
    reconcile_plans(service)
    assert get_host_state(api) == "maintenance"
    post_plan_actions(api, plan_id, "cancel")
    assert get_host_state(api) == "active"


@pytest.fixture
def overfilled_plan(api, service):
    """The path of a plan whose running move shared the only core of its target before a raise."""
    vms = [
        build_vm_entry("b", tenant="t", host="h1"),
        build_vm_entry("c", tenant="t", host="small"),
    ]
    tenants = [{"name": "t", "tier": "tenant"}]
    post_fleet(api, hosts=[build_host_entry("small", cores=1)], tenants=tenants, vms=vms)
    plan_id = store_plan(service, [("b", "h1", "small")])
    post_plan_actions(api, plan_id, "approve", "moves")
    api.put("/v1/tenants/t", json={"tier": "vm"}).raise_for_status()
    return f"/v1/plans/{plan_id}"


def test_tier_raise_that_overfills_a_held_target_stops_the_move(api, overfilled_plan):
    assert api.post(overfilled_plan + "/moves").json() == {"moves": []}
    assert api.get(overfilled_plan).json()["state"] == "partial"
    assert api.get("/v1/fleet/summary").json()["hosts_overfull"] == 0


def test_skipped_move_reported_as_done_is_recorded(api, service, overfilled_plan):
    reconcile_plans(service)
    assert api.get(overfilled_plan).json()["progress"]["skipped"] == 1
    assert api.put(overfilled_plan + "/moves/1", json={"state": "done"}).json()["state"] == "done"
    assert api.get("/v1/hosts/small").json()["usage"]["vms"] == 2
