import pytest

from corepair.control.state.records import replace
from support.api_requests import build_host_entry, build_vm_entry, post_fleet
from support.stored_plans import complete_plan, propose_plan, run_requested_job


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


def load_group(api, service, policy, racks):
    """VM `a` on h0 and VM `b` on the unadopted host `legacy` share a rack-scoped group."""
    hosts = [build_host_entry(name, rack=rack) for name, rack in racks.items()]
    vms = [build_vm_entry("a", host="h0", group="g"), build_vm_entry("b", host="legacy", group="g")]
    post_fleet(api, hosts=hosts, groups=[{"name": "g", "policy": policy, "scope": "rack"}], vms=vms)
    with service.store.open_transaction("test") as change:
        change.put_host(replace(change.cache.hosts["legacy"], adopted=False))


@pytest.mark.parametrize("legacy_rack", ["r1", "r2"])
def test_drain_avoids_the_rack_of_an_unadopted_anti_affinity_member(api, service, legacy_rack):
    racks = {"h0": "r0", "h1": "r1", "h2": "r2", "legacy": legacy_rack}
    load_group(api, service, "anti-affinity", racks)
    plan = propose_plan(api, service, goal="drain", hosts=["h0"])
    assert racks[plan["waves"][0][0]["target"]] != legacy_rack
    assert (plan["before"]["hosts_used"], plan["after"]["violations"]) == (1, 0)
    assert complete_plan(api, plan["id"])["state"] == "done"


def test_drain_is_blocked_by_an_unadopted_affinity_member(api, service):
    load_group(api, service, "affinity", {"h0": "r0", "h1": "r1", "legacy": "r0"})
    plan = propose_plan(api, service, goal="drain", hosts=["h0"])
    assert (plan["moves"], list(plan["blocked"])) == (0, ["a"])


@pytest.mark.parametrize("goal", ["repair", "pair", "consolidate", "balance"])
def test_violation_with_an_unadopted_member_moves_only_the_adopted_vm(api, service, goal):
    load_group(api, service, "anti-affinity", {"h0": "r0", "h1": "r1", "legacy": "r0"})
    plan = propose_plan(api, service, goal=goal)
    assert [(move["vm"], move["target"]) for move in plan["waves"][0]] == [("a", "h1")]
    assert (plan["blocked"], plan["after"]["hosts_used"]) == ({}, 1)
    assert plan["bound"] <= plan["value"]


@pytest.mark.parametrize("strategy", ["pack", "spread"])
@pytest.mark.parametrize(("legacy_rack", "expected"), [("r1", "h2"), ("r2", "h1")])
def test_packing_avoids_the_rack_of_an_unadopted_member(
    api, service, strategy, legacy_rack, expected
):
    racks = {"h0": "r0", "h1": "r1", "h2": "r2", "legacy": legacy_rack}
    load_group(api, service, "anti-affinity", racks)
    post_fleet(api, vms=[build_vm_entry("c", group="g")])
    result = run_requested_job(api, service, "/v1/packings", strategy=strategy, apply=True)[
        "result"
    ]
    assert result["placements"] == {"c": expected}
    assert (result["hosts_used"], result["hosts_bound"]) == (2, 2)


@pytest.mark.parametrize(("legacy_rack", "expected"), [("r1", "h2"), ("r2", "h1")])
def test_member_migrating_to_an_adopted_host_counts_on_both(api, service, legacy_rack, expected):
    racks = {"h0": "r0", "h1": "r1", "h2": "r2", "h3": "r3", "legacy": legacy_rack}
    load_group(api, service, "anti-affinity", racks)
    with service.store.open_view() as live:
        vm_id = live.vms_by_key["b"].id
    api.post(f"/v1/vms/{vm_id}/move", json={"candidates": ["h3"]}).raise_for_status()
    plan = propose_plan(api, service, goal="drain", hosts=["h0"])
    assert (plan["waves"][0][0]["target"], plan["after"]["violations"]) == (expected, 0)
