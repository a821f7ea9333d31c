import pytest

from corepair.control.jobs.settings import JobSettings
from corepair.control.plans.proposals import request_audits
from corepair.control.plans.tasks import reconcile_plans
from corepair.control.state.records import replace
from support.api_requests import build_host_entry, build_vm_entry, get_status_and_code, post_fleet
from support.job_fixtures import run_queued_jobs
from support.stored_plans import complete_plan, propose_plan, run_requested_job, store_plan
from support.survival import find_unprotected_vms


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


def list_plans(api, **filters):
    plans = api.get("/v1/plans", params=filters).json()["items"]
    return [(plan["id"], plan["goal"], plan["state"]) for plan in plans]


def run_audit(service):
    request_audits(service)
    return run_queued_jobs(service)


def load_unpaired(api, zones=("east",), **host):
    """Load two 1-vCPU VMs of one tenant per zone, each on its own host."""
    names = [(zone, f"{zone}{n}") for zone in zones for n in (1, 2)]
    hosts = [build_host_entry(name, zone=zone, **host) for zone, name in names]
    vms = [build_vm_entry(f"on-{h}", tenant=zone, boundary="tenant", host=h) for zone, h in names]
    post_fleet(api, hosts=hosts, vms=vms)


def test_requested_plan_achieves_predicted_summary(api, service):
    load_unpaired(api)
    plan = propose_plan(api, service, goal="pair")
    assert (plan["before"]["stranded_threads"], plan["after"]["stranded_threads"]) == (2, 0)
    assert complete_plan(api, plan["id"])["state"] == "done"
    assert api.get("/v1/fleet/summary").json()["stranded_threads"] == 0
    again = propose_plan(api, service, goal="pair")
    assert (again["state"], again["detail"]) == ("done", "no move is needed")


def test_plan_keeps_n_plus_one_unless_disabled(api, service):
    hosts = [build_host_entry(f"h{n}") for n in range(4)]
    post_fleet(
        api, hosts=hosts, vms=[build_vm_entry(f"v{n}", vcpus=4, host=f"h{n}") for n in range(4)]
    )
    n_plus_one_plan = propose_plan(api, service, goal="consolidate")
    tight_plan = propose_plan(api, service, goal="consolidate", n_plus_one=False)
    assert (len(n_plus_one_plan["emptied"]), len(tight_plan["emptied"])) == (1, 2)
    complete_plan(api, n_plus_one_plan["id"])
    remaining_hosts = {host["name"] for host in hosts} - set(n_plus_one_plan["emptied"])
    assert find_unprotected_vms(service.store.read_fleet(), remaining_hosts) == {}


def test_approval_after_losing_n_plus_one_requires_override(api, service):
    hosts = [build_host_entry(f"h{n}") for n in range(4)]
    post_fleet(
        api, hosts=hosts, vms=[build_vm_entry(f"v{n}", vcpus=4, host=f"h{n}") for n in range(4)]
    )
    plan = propose_plan(api, service, goal="consolidate")
    path = f"/v1/plans/{plan['id']}"
    targets = {move["target"] for wave in plan["waves"] for move in wave}
    assert api.get(path + "/stale-moves").json() == {
        "moves": [],
        "losing_n_plus_one": [],
        "unknown_n_plus_one": [],
    }
    uninvolved_host = min({host["name"] for host in hosts} - targets - set(plan["emptied"]))
    post_fleet(api, vms=[build_vm_entry("late", vcpus=4, host=uninvolved_host)])
    review = api.get(path + "/stale-moves").json()
    assert review["moves"] == []
    assert targets <= set(review["losing_n_plus_one"])
    assert get_status_and_code(api.post(path + "/approve")) == (409, "plan_costs_n_plus_one")
    assert api.post(path + "/approve", json={"n_plus_one": False}).json()["state"] == "running"


def test_timed_out_search_without_moves_ends_partial(api, service):
    vms = [build_vm_entry(f"v{n}", host=f"h-{n}", boundary="tenant") for n in (1, 2)]
    post_fleet(api, hosts=[build_host_entry("h", count=3)], vms=vms)
    plan = propose_plan(api, service, goal="pair", time_limit=1e-9)
    assert (plan["moves"], plan["status"], plan["state"]) == (0, "time_limit", "partial")


def test_misspelt_closed_host_is_refused(api):
    post_fleet(api, hosts=[build_host_entry("cmp-1")])
    response = api.post("/v1/plans", json={"goal": "pair", "closed_hosts": ["cmp1"]})
    assert get_status_and_code(response) == (422, "unknown_reference")


def test_plan_avoids_hosts_that_are_not_adopted_or_whose_agent_is_silent(api, service):
    post_fleet(
        api,
        hosts=[build_host_entry(f"h{n}") for n in range(3)],
        vms=[build_vm_entry("a", host="h0")],
    )
    with service.store.open_transaction("test") as change:
        change.put_host(replace(change.cache.hosts["h1"], adopted=False))
        change.put_host(replace(change.cache.hosts["h2"], agent="silent"))
    plan = propose_plan(api, service, goal="drain", hosts=["h0"])
    assert (plan["state"], list(plan["blocked"])) == ("partial", ["a"])
    for host, code in (("h1", (409, "conflict")), ("h9", (422, "unknown_reference"))):
        response = api.post("/v1/plans", json={"goal": "drain", "hosts": [host]})
        assert get_status_and_code(response) == code


def test_raising_a_tier_yields_a_repair_plan_that_waits_for_approval(api, service):
    vms = [build_vm_entry(name, host="h1") for name in "ab"]
    tenants = [{"name": "acme", "tier": "tenant"}]
    post_fleet(
        api,
        hosts=[build_host_entry("h1", cores=1), build_host_entry("h2")],
        tenants=tenants,
        vms=vms,
    )
    job_id = api.put("/v1/tenants/acme", json={"tier": "vm"}).json()["repair_job"]
    run_queued_jobs(service)
    reconcile_plans(service)
    plan = api.get(f"/v1/plans/{api.get(f'/v1/jobs/{job_id}').json()['result']['plan']}").json()
    assert (plan["origin"], plan["state"], plan["moves"]) == ("tier", "proposed", 1)
    complete_plan(api, plan["id"])
    assert api.get("/v1/fleet/summary").json()["hosts_overfull"] == 0


def test_audit_proposes_once_and_supersedes_outdated_plan(api, service):
    assert run_audit(service) == 0
    load_unpaired(api)
    request_audits(service)
    assert run_audit(service) == 2
    run_audit(service)
    reconcile_plans(service)
    assert list_plans(api) == [(1, "pair", "proposed")]
    load_unpaired(api, zones=["west"])
    run_audit(service)
    assert list_plans(api) == [(2, "pair", "proposed"), (1, "pair", "superseded")]
    api.post("/v1/plans/2/approve")
    assert run_audit(service) == 0


def test_audit_stores_unrepairable_result_once(api, service):
    post_fleet(
        api,
        hosts=[build_host_entry("h1", state="maintenance")],
        vms=[build_vm_entry("a", host="h1")],
    )
    run_audit(service), run_audit(service)
    assert list_plans(api, goal="repair") == [(1, "repair", "partial")]


@pytest.mark.parametrize("area_settings", [[JobSettings(auto_approve_goals="repair")]])
def test_auto_approval_covers_only_service_plans_with_enabled_goals(api, service):
    load_unpaired(api)
    move = [("on-east1", "east1", "east2")]
    store_plan(service, move, goal="repair")
    store_plan(service, move, goal="pair", origin="audit")
    reconcile_plans(service)
    assert list_plans(api, state="running") == []
    post_fleet(
        api,
        hosts=[build_host_entry("dead", state="down")],
        vms=[build_vm_entry("lost", host="dead")],
    )
    store_plan(service, [("lost", "dead", "east1", "evacuate")], goal="repair", origin="audit")
    reconcile_plans(service)
    assert list_plans(api, state="running") == []
    store_plan(service, move, goal="repair", origin="tier")
    reconcile_plans(service)
    assert list_plans(api, state="running") == [(4, "repair", "running")]


@pytest.mark.parametrize("area_settings", [[JobSettings(plan_split_hosts=2)]])
class TestLargeFleet:
    def test_is_planned_zone_by_zone(self, api, service):
        load_unpaired(api, zones=["east", "west", "north"])
        job = run_requested_job(api, service, "/v1/plans", goal="pair")
        plan = complete_plan(api, job["result"]["plan"])
        assert (job["parts"], plan["state"], plan["moves"], len(plan["waves"])) == (3, "done", 3, 1)
        assert (plan["before"]["stranded_threads"], plan["after"]["stranded_threads"]) == (6, 0)
        assert any("Zones were planned apart" in note for note in plan["notes"])
        assert len(api.get("/v1/jobs").json()["items"]) == 1

    def test_is_planned_unsplit_when_zone_lacks_capacity(self, api, service):
        load_unpaired(api, zones=["east", "west"])
        plan = propose_plan(api, service, goal="repair", hosts=["east1", "east2"])
        assert api.get("/v1/jobs/1").json()["parts"] == 2
        assert (plan["moves"], plan["blocked"]) == (2, {})

    def test_respects_max_moves(self, api, service):
        load_unpaired(api, zones=["east", "west", "north"])
        assert propose_plan(api, service, goal="pair", max_moves=2)["moves"] == 2
