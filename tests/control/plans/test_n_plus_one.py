"""Approval's N+1 check when the exact search is needed or reaches its limit."""

import pytest

from corepair.solver.failover import restart_search
from support.api_requests import build_host_entry, build_vm_entry, get_status_and_code, post_fleet
from support.stored_plans import propose_plan
from support.survival import build_tight_fleet


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


def load_fleet(api, fleet):
    hosts = [
        build_host_entry(
            h.name, cores=h.cores, memory_mb=h.memory_mb, migration_domain=h.migration_domain
        )
        for h in fleet.hosts.values()
    ]
    vms = [
        build_vm_entry(vm.name, vcpus=vm.vcpus, memory_mb=vm.memory_mb, host=vm.host)
        for vm in fleet.vms.values()
    ]
    post_fleet(api, hosts=hosts, vms=vms)


@pytest.fixture
def plan_path(api, service):
    """A plan that empties the spare of 64 GiB, without which h0 fails over to 20 and 10 GiB."""
    load_fleet(api, build_tight_fleet(26, prefix="other-", migration_domain="other"))
    load_fleet(api, build_tight_fleet(1, spares_gib=(21, 10, 64), migration_domain="main"))
    post_fleet(api, vms=[build_vm_entry("small", memory_mb=1024, host="spare2")])
    plan = propose_plan(api, service, goal="pair", hosts=["spare2"])
    assert [move["vm"] for wave in plan["waves"] for move in wave] == ["small"]
    post_fleet(api, vms=[build_vm_entry("late", memory_mb=1024, host="spare0")])
    return f"/v1/plans/{plan['id']}"


def test_tight_hosts_in_another_migration_domain_do_not_hide_a_loss(api, plan_path):
    review = api.get(plan_path + "/stale-moves").json()
    assert (review["losing_n_plus_one"], review["unknown_n_plus_one"]) == (["h0"], [])
    assert get_status_and_code(api.post(plan_path + "/approve")) == (409, "plan_costs_n_plus_one")


def test_approval_refuses_an_unknown_result_unless_overridden(api, plan_path, monkeypatch):
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 0)
    review = api.get(plan_path + "/stale-moves").json()
    assert (review["losing_n_plus_one"], review["unknown_n_plus_one"]) == ([], ["h0"])
    response = api.post(plan_path + "/approve")
    assert get_status_and_code(response) == (409, "plan_costs_n_plus_one")
    assert response.json()["unknown_hosts"] == ["h0"]
    assert api.post(plan_path + "/approve", json={"n_plus_one": False}).is_success


def test_plan_reports_an_unknown_result(api, service, monkeypatch):
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 0)
    load_fleet(api, build_tight_fleet(1, migration_domain="main"))
    plan = propose_plan(api, service, goal="repair")
    assert plan["n_plus_one_result"] == "unknown"
    assert plan["notes"] == ["N+1 is unknown for h0: the search reached its limit."]


@pytest.mark.parametrize(
    ("spares_gib", "n_plus_one", "expected"),
    [((21, 8), True, "survives"), ((20,), True, "fails"), ((21, 8), False, None)],
)
def test_stored_plan_has_its_verdict(api, service, spares_gib, n_plus_one, expected):
    load_fleet(api, build_tight_fleet(1, spares_gib=spares_gib, migration_domain="main"))
    plan = propose_plan(api, service, goal="repair", n_plus_one=n_plus_one)
    assert plan["n_plus_one_result"] == expected


def test_host_that_fails_before_a_plan_and_is_unknown_after_it_is_noted(api, service, monkeypatch):
    """The repair frees both spares, on which the 8 GiB VM of h0 did not fit before."""
    monkeypatch.setattr(restart_search, "WORK_BUDGET", 0)
    load_fleet(api, build_tight_fleet(1, migration_domain="main"))
    fields = {"cores": 1, "threads_per_core": 1, "migration_domain": "main", "traits": ["gpu"]}
    vms = [
        build_vm_entry(f"gpu-vm{index}", memory_mb=gib * 1024, host=f"spare{index}", traits=["gpu"])
        for index, gib in enumerate((14, 1))
    ]
    post_fleet(
        api, hosts=[build_host_entry(f"gpu{index}", **fields) for index in range(2)], vms=vms
    )
    plan = propose_plan(api, service, goal="repair")
    assert "N+1 is unknown for h0: the search reached its limit." in plan["notes"]
