"""The lifecycle of a stored plan with the manual executor, through the API."""

from datetime import timedelta

import pytest

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import plans
from corepair.control.plans.repository import prune_plans
from corepair.control.plans.tasks import reconcile_plans
from corepair.control.state.records import replace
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
from support.stored_plans import complete_plan, store_plan


@pytest.fixture
def plan(api, service):
    """The path of a plan in which b needs the capacity that a frees, and c is independent."""
    hosts = [build_host_entry(name, cores=1) for name in ("h1", "h2", "h3", "h4", "h5")]
    vms = [
        build_vm_entry("a", host="h2"),
        build_vm_entry("b", host="h1"),
        build_vm_entry("c", host="h4"),
    ]
    post_fleet(api, hosts=hosts, vms=vms)
    waves = [("a", "h2", "h3")], [("b", "h1", "h2"), ("c", "h4", "h5")]
    return f"/v1/plans/{store_plan(service, *waves)}"


def start_moves(api, plan, **body):
    response = api.post(plan + "/moves", json=body)
    assert response.status_code == 200, response.text
    return [move["vm"] for move in response.json()["moves"]]


def report_move(api, plan, position, state="done"):
    return api.put(f"{plan}/moves/{position}", json={"state": state})


def get_states(api, plan):
    document = api.get(plan).json()
    return document["state"], *(move["state"] for wave in document["waves"] for move in wave)


def list_stale_details(api, plan):
    return [move["detail"] for move in api.get(plan + "/stale-moves").json()["moves"]]


def format_used_hosts(api):
    return "".join(name[1] for name, cores in get_cores_used(api).items() if cores)


def test_nothing_moves_before_approval(api, service, plan):
    reconcile_plans(service)
    assert get_status_and_code(api.post(plan + "/moves")) == (409, "wrong_plan_state")
    assert get_status_and_code(report_move(api, plan, 1)) == (409, "wrong_move_state")
    assert (get_states(api, plan)[0], format_used_hosts(api)) == ("proposed", "124")


def test_waves_run_in_order_and_a_moving_vm_holds_both_hosts(api, service, plan):
    assert api.post(plan + "/approve").json()["executor"] == "manual"
    assert start_moves(api, plan) == start_moves(api, plan) == ["a"]
    assert (format_used_hosts(api), list_stale_details(api, plan)) == ("1234", [])
    assert get_status_and_code(post_vm(api, "late", candidates=["h3"])) == (409, "no_host_fits")
    assert report_move(api, plan, 1).json() == report_move(api, plan, 1).json()
    assert get_status_and_code(report_move(api, plan, 1, "failed")) == (409, "wrong_move_state")
    assert start_moves(api, plan, limit=1) == start_moves(api, plan, limit=1) == ["b"]
    assert start_moves(api, plan) == ["b", "c"]
    report_move(api, plan, 3), report_move(api, plan, 2)
    assert (get_states(api, plan), format_used_hosts(api), start_moves(api, plan)) == (
        ("done",) * 4,
        "235",
        [],
    )
    assert_ledger_matches_fleet(service)


def test_failed_move_skips_only_dependent_moves(api, plan):
    api.post(plan + "/approve")
    start_moves(api, plan)
    report_move(api, plan, 1, "failed")
    assert start_moves(api, plan) == ["c"]
    report_move(api, plan, 3)
    assert (get_states(api, plan), format_used_hosts(api)) == (
        ("failed", "failed", "skipped", "done"),
        "125",
    )


def test_three_failures_stop_a_plan(api, service):
    vms = [build_vm_entry(name, host="h1") for name in "abcd"]
    post_fleet(api, hosts=[build_host_entry("h1"), build_host_entry("h2")], vms=vms)
    plan = f"/v1/plans/{store_plan(service, *([(name, 'h1', 'h2')] for name in 'abcd'))}"
    api.post(plan + "/approve")
    for position in (1, 2, 3):
        start_moves(api, plan)
        report_move(api, plan, position, "failed")
    assert get_states(api, plan) == ("failed", "failed", "failed", "failed", "skipped")


def test_approval_skips_a_stale_move_and_the_moves_that_needed_it(api, plan):
    place_vm(api, "newcomer", candidates=["h3"])
    assert list_stale_details(api, plan) == [
        "a may not go to h3, which lacks cores",
        "b may not go to h2, which lacks cores",
    ]
    assert get_states(api, plan) == ("proposed", "waiting", "waiting", "waiting")
    assert api.post(plan + "/approve").json()["progress"]["skipped"] == 2
    assert start_moves(api, plan) == ["c"]
    report_move(api, plan, 3)
    assert get_states(api, plan)[0] == "partial"


def test_approval_rejects_fully_stale_plan(api, plan):
    for host in ("h3", "h5"):
        api.put(f"/v1/hosts/{host}/maintenance")
    assert get_status_and_code(api.post(plan + "/approve")) == (409, "plan_stale")


@pytest.mark.parametrize(
    ("host", "change", "cause"),
    [
        ("h3", {"adopted": False}, "is not adopted"),
        ("h2", {"adopted": False}, "is not adopted"),
        ("h3", {"agent": "silent"}, "has a silent agent"),
        ("h3", {"maintenance": True}, "is not active"),
    ],
)
def test_move_is_revalidated_at_start(api, service, plan, host, change, cause):
    api.post(plan + "/approve")
    with service.store.open_transaction("test") as transaction:
        transaction.put_host(replace(transaction.cache.hosts[host], **change))
    assert start_moves(api, plan) == ["c"]
    assert api.get(plan).json()["waves"][0][0]["detail"].endswith(cause)


def test_new_vm_under_the_name_of_a_planned_one_is_not_moved(api, plan):
    api.delete("/v1/vms/c")
    place_vm(api, "c", candidates=["h4"])
    complete_plan(api, plan.rpartition("/")[2])
    assert (get_states(api, plan), format_used_hosts(api)) == (
        ("done", "done", "done", "needless"),
        "234",
    )


def test_vm_may_move_twice_in_one_plan(api, service, plan):
    plan = f"/v1/plans/{store_plan(service, [('a', 'h2', 'h3')], [('a', 'h3', 'h5')])}"
    api.post(plan + "/approve")
    start_moves(api, plan)
    assert list_stale_details(api, plan) == []
    report_move(api, plan, 1), start_moves(api, plan), report_move(api, plan, 2)
    assert (get_states(api, plan), format_used_hosts(api)) == (("done", "done", "done"), "145")


def test_revalidation_includes_group_members_on_other_hosts(api, service):
    hosts = [
        build_host_entry("h1", rack="r1"),
        *(build_host_entry(h, rack="r2") for h in ("h2", "h3")),
    ]
    group = {"name": "db", "policy": "anti-affinity", "scope": "rack"}
    post_fleet(api, hosts=hosts, groups=[group], vms=[build_vm_entry("a", host="h1", group="db")])
    plan = f"/v1/plans/{store_plan(service, [('a', 'h1', 'h2')])}"
    post_fleet(api, vms=[build_vm_entry("b", host="h3", group="db")])
    assert list_stale_details(api, plan) == [
        "a may not go to h2, which would break an anti-affinity group"
    ]


def test_paused_plan_starts_nothing_and_lets_another_run(api, service, plan):
    other = f"/v1/plans/{store_plan(service, [('c', 'h4', 'h5')])}"
    api.post(plan + "/approve")
    start_moves(api, plan)
    assert get_status_and_code(api.post(other + "/approve")) == (409, "plan_running")
    api.post(plan + "/pause")
    assert report_move(api, plan, 1).is_success
    assert get_status_and_code(api.post(plan + "/moves")) == (409, "wrong_plan_state")
    api.post(other + "/approve")
    assert get_status_and_code(api.post(plan + "/resume")) == (409, "plan_running")
    api.post(other + "/cancel")
    api.post(plan + "/resume")
    assert start_moves(api, plan) == ["b", "c"]
    actions = [entry["action"] for entry in api.get("/v1/audit").json()["items"]]
    assert {"plan.approve", "plan.pause", "plan.resume", "plan.cancel"} <= set(actions)


def test_cancelled_plan_keeps_hold_of_running_move(api, service, plan):
    api.post(plan + "/approve")
    start_moves(api, plan)
    api.post(plan + "/cancel")
    with service.database.write() as connection:
        connection.execute(plans.update(), {"finished_at": get_utc_now() - timedelta(days=100)})
    prune_plans(service)
    assert (start_moves(api, plan), format_used_hosts(api)) == (["a"], "1234")
    report_move(api, plan, 1)
    assert (get_states(api, plan), format_used_hosts(api)) == (
        ("cancelled", "done", "skipped", "skipped"),
        "134",
    )
    assert get_status_and_code(api.post(plan + "/approve")) == (409, "wrong_plan_state")
    prune_plans(service)
    assert get_status_and_code(api.get(plan)) == (404, "not_found")


@pytest.mark.parametrize(
    ("method", "path", "state"),
    [("POST", "/confirm", "done"), ("POST", "/abort", "failed"), ("DELETE", "", "needless")],
)
def test_move_ended_through_vm_route_is_reconciled(api, service, plan, method, path, state):
    api.post(plan + "/approve")
    start_moves(api, plan)
    api.request(method, "/v1/vms/a" + path).raise_for_status()
    reconcile_plans(service)
    assert get_states(api, plan)[1] == state


def test_move_reported_done_after_abort_is_recorded_on_target(api, plan):
    api.post(plan + "/approve")
    start_moves(api, plan)
    api.post("/v1/vms/a/abort")
    report_move(api, plan, 1)
    assert api.get("/v1/vms/a").json()["host"] == "h3"


@pytest.mark.parametrize(("allowed", "started"), [(True, ["a", "c"]), (False, ["c"])])
def test_evacuation_requires_allow_restarts(api, service, plan, allowed, started):
    post_fleet(api, hosts=[build_host_entry("h2", cores=1, state="down")])
    plan = f"/v1/plans/{store_plan(service, [('a', 'h2', 'h3', 'evacuate'), ('c', 'h4', 'h5')])}"
    assert get_status_and_code(api.post(plan + "/approve")) == (409, "plan_restarts_vms")
    api.post(plan + "/approve", json={"allow_restarts": allowed})
    assert start_moves(api, plan) == started


def test_paused_placements_neither_start_nor_skip_moves(api, plan):
    api.post(plan + "/approve")
    api.put("/v1/fleet/pause", json={"reason": "restored"})
    assert get_status_and_code(api.post(plan + "/moves")) == (409, "awaiting_sync")
    api.delete("/v1/fleet/pause")
    assert start_moves(api, plan) == ["a"]
