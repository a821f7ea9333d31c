"""The filter's retry and cached fallback, against the service and a simulated cloud."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import timedelta

import pytest

from corepair.agents.nova.protocol import SchedulingRequest, decode_policy
from corepair.control.agents.reports import record_report
from corepair.control.auth.tokens import issue_token
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.core import audit_log
from corepair.control.openstack.diagnostics.doctor import check_service
from corepair.control.openstack.scheduling.filter_auth import ACTION, REPORT_WINDOW
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.state.records import replace as replace_record
from support.agent_reports import build_report
from support.api_requests import assert_ledger_matches_fleet, build_host_entry, post_fleet

HOSTS = ["cmp1", "cmp2", "cmp3"]
BOOT = SchedulingRequest("server", "acme", 1, 1024, {"cell": HOSTS}, flavor="m1", limit=3)


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


@pytest.fixture(autouse=True)
def adopted_hosts(simulated, service, api):
    for host in HOSTS:
        simulated.add_host(host)
    sync_cloud(service)
    for host in HOSTS:
        record_report(service, host, build_report())
    api.post("/v1/adoptions", json={"hosts": HOSTS}).raise_for_status()


def post_decision(api, request):
    return api.post("/v1/openstack/decisions", json=asdict(request)).raise_for_status().json()


def fetch_policy(api):
    return decode_policy(json.loads(api.get("/v1/openstack/policy").content))


def get_allocation(service, server="server"):
    with service.store.open_view() as cache:
        record = cache.vms.get(server)
        return record and (record.state, record.hosts)


@pytest.mark.parametrize("operation", ["boot", "migrate", "resize", "evacuate unknown server"])
def test_concurrent_retries_return_same_response_and_hold(simulated, service, api, operation):
    request = replace(BOOT, exists=operation != "boot")
    if operation in ("migrate", "resize"):
        simulated.add_server("cmp1", name="server")
        sync_cloud(service)
        request = replace(request, candidates={"cell": HOSTS[1:]})
    if operation == "resize":
        request = replace(request, vcpus=2, flavor="m2")
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(post_decision, [api] * 4, [request] * 4))
    assert responses == [responses[0]] * 4
    assert sorted(responses[0]["hosts"]) == request.hosts
    target = responses[0]["hosts"][0]
    is_move = operation in ("migrate", "resize")
    expected = ("running", ("cmp1", target)) if is_move else ("held", (target,))
    assert get_allocation(service) == expected


def test_repeated_move_keeps_its_target_after_the_ranking_changes(simulated, service, api):
    simulated.add_server("cmp1", name="server")
    sync_cloud(service)
    request = replace(BOOT, exists=True, candidates={"cell": HOSTS[1:]})
    target = post_decision(api, request)["hosts"][0]
    (other,) = set(HOSTS[1:]) - {target}
    post_decision(api, replace(BOOT, server="next", vcpus=2, candidates={"cell": [other]}))
    assert post_decision(api, request)["hosts"][0] == target


def test_delayed_boot_call_holds_nothing_for_a_running_server(simulated, service, api):
    simulated.add_server("cmp2", name="server")
    sync_cloud(service)
    assert post_decision(api, BOOT)["hosts"] == ["cmp2"]
    assert get_allocation(service) == ("running", ("cmp2",))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("running", ("cmp2",))),
        ({"vm_state": "building", "task_state": "spawning"}, ("held", ("cmp2",))),
        ({"vm_state": "error", "status": "ERROR", "host": None}, None),
        ({"vm_state": "deleted", "status": "DELETED"}, None),
    ],
)
def test_next_sync_releases_a_boot_hold_that_nova_did_not_use(
    simulated, service, api, changes, expected
):
    post_decision(api, replace(BOOT, candidates={"cell": ["cmp1"]}))
    simulated.add_server("cmp2", name="server")
    simulated.update_server("server", **changes)
    sync_cloud(service)
    assert get_allocation(service) == expected
    assert_ledger_matches_fleet(service)


@pytest.mark.parametrize(
    ("status", "changes", "expected"),
    [
        ("running", {"task_state": "migrating", "status": "MIGRATING"}, ("cmp1", "cmp3")),
        ("completed", {"host": "cmp3"}, ("cmp3",)),
        ("error", {}, ("cmp1",)),
    ],
)
def test_next_sync_releases_a_move_hold_that_nova_did_not_use(
    simulated, service, api, status, changes, expected
):
    simulated.add_server("cmp1", name="server")
    sync_cloud(service)
    post_decision(api, replace(BOOT, exists=True, candidates={"cell": ["cmp2"]}))
    simulated.add_migration("server", "cmp3", status)
    simulated.update_server("server", **changes)
    sync_cloud(service)
    assert get_allocation(service) == ("running", expected)


def test_next_sync_releases_an_unshelve_hold_that_nova_did_not_use(simulated, service, api):
    simulated.add_server("cmp1", name="server")
    simulated.update_server("server", vm_state="shelved_offloaded", host=None)
    sync_cloud(service)
    post_decision(api, replace(BOOT, exists=True))
    simulated.update_server("server", task_state=None)
    sync_cloud(service)
    assert get_allocation(service) == ("shelved", ())


def test_cache_refuses_a_boundary_that_the_tier_does_not_offer(simulated, service, api):
    simulated.add_server("cmp1", name="existing", specs={"corepair:boundary": "vm"})
    sync_cloud(service)
    api.put("/v1/tiers/basic", json={"boundary": "tenant", "upgrades": []}).raise_for_status()
    api.put("/v1/tenants/acme", json={"tier": "basic"}).raise_for_status()
    request, policy = replace(BOOT, boundary="vm"), fetch_policy(api)
    assert asdict(policy.select_hosts(request)) == post_decision(api, request)
    assert policy.select_hosts(request).reason == 'tier "basic" offers tenant, not vm'
    assert policy.select_hosts(replace(request, server="existing", exists=True)).hosts == HOSTS


@pytest.mark.parametrize("boundary", [None, "host", "vm"])
@pytest.mark.parametrize("host", ["cmp1", "cmp2", "unmeasured", "not-adopted"])
def test_cache_and_service_agree_on_agents_and_adoption(service, api, host, boundary):
    post_fleet(api, hosts=[build_host_entry("unmeasured")])
    with service.store.open_transaction("test") as transaction:
        transaction.put_host(replace_record(transaction.cache.hosts["cmp2"], agent="silent"))
    request = replace(BOOT, boundary=boundary, candidates={"cell": [host]})
    is_admitted = host == "cmp1" or (boundary is None and host != "cmp2")
    cached, decided = fetch_policy(api).select_hosts(request), post_decision(api, request)
    assert cached.hosts == decided["hosts"] == ([host] if is_admitted else [])
    if not is_admitted:
        assert cached.reason == decided["reason"]


def test_cache_refuses_boots_and_passes_evacuations_during_a_pause(api):
    api.put("/v1/fleet/pause", json={"reason": "audit"}).raise_for_status()
    policy = fetch_policy(api)
    assert asdict(policy.select_hosts(BOOT)) == post_decision(api, BOOT)
    assert policy.select_hosts(replace(BOOT, exists=True)).hosts == HOSTS


def test_cache_passes_the_hosts_that_the_service_ranks_until_all_are_full(api):
    generator, host_counts = random.Random(1), set()
    for tenant, tier in (("a", "tenant"), ("b", "tenant"), ("c", "vm")):
        api.put(f"/v1/tenants/{tenant}", json={"tier": tier}).raise_for_status()
    for index in range(25):
        tenant, vcpus = generator.choice("abc"), generator.randint(1, 3)
        request = replace(BOOT, server=f"s{index}", project=tenant, vcpus=vcpus)
        cached = fetch_policy(api).select_hosts(request).hosts
        ranked = post_decision(api, request)["hosts"]
        assert cached == (sorted(ranked) or HOSTS)
        host_counts.add(len(ranked))
    assert host_counts == {0, 1, 2, 3}


@pytest.mark.parametrize(("role", "status"), [(None, 401), ("reader", 403)])
def test_rejected_filter_token_shows_in_doctor_and_metrics(service, api, role, status):
    def get_reports():
        checks = check_service(api.get("/v1/openstack/status").json())
        (level,) = (check.level for check in checks if check.name == "token")
        return level, "corepair_filter_auth_failing 1.0" in api.get("/metrics").text

    token = "cpt_revoked"
    if role:
        with service.database.write() as connection:
            token = issue_token(connection, "test", "filter", role)[1]
    headers = {"Authorization": f"Bearer {token}"}
    assert api.post("/v1/openstack/decisions", headers=headers).status_code == status
    headers["User-Agent"] = "corepair/0.1.0"
    assert api.post("/v1/openstack/syncs", headers=headers).status_code == status
    assert get_reports() == ("ok", False)
    for _ in range(2):
        assert api.post("/v1/openstack/decisions", headers=headers).status_code == status
    assert get_reports() == ("error", True)
    with service.database.read() as connection:
        assert len(connection.execute(audit_log.select().filter_by(action=ACTION)).all()) == 1
    service.store.clock = lambda: get_utc_now() + REPORT_WINDOW
    assert get_reports() == ("ok", False)


@pytest.mark.parametrize(("boundary", "expected"), [(None, ["unmeasured"]), ("vm", [])])
def test_version_1_policy_keys_keep_promised_vms_off_unmeasured_hosts(api, boundary, expected):
    post_fleet(api, hosts=[build_host_entry("unmeasured")])
    document = api.get("/v1/openstack/policy").json()
    for key in ("unmeasured", "usage"):
        del document[key]
    for entry in document["adopted"]:
        del entry["awaits_measurement"]
    request = replace(BOOT, boundary=boundary, candidates={"cell": ["unmeasured"]})
    assert decode_policy(document).select_hosts(request).hosts == expected


@pytest.mark.parametrize("vcpus", [1, 2])
@pytest.mark.parametrize("is_synced_first", [True, False])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("running", ("cmp2",))),
        ({"vm_state": "building", "task_state": "spawning"}, ("held", ("cmp2",))),
        ({"vm_state": "error", "status": "ERROR", "host": None}, None),
        ({"vm_state": "deleted", "status": "DELETED"}, None),
    ],
)
def test_next_sync_releases_a_hold_that_commits_after_the_build(
    simulated, service, api, changes, expected, is_synced_first, vcpus
):
    simulated.add_server("cmp2", name="server")
    simulated.update_server("server", **changes)
    if is_synced_first:
        sync_cloud(service)
    post_decision(api, replace(BOOT, vcpus=vcpus, candidates={"cell": ["cmp1"]}))
    sync_cloud(service)
    assert get_allocation(service) == expected
    assert_ledger_matches_fleet(service)


def test_next_sync_releases_a_hold_that_commits_during_a_sync(simulated, service, api):
    simulated.add_server("cmp2", name="server")
    clock = service.store.clock
    service.store.clock = lambda: get_utc_now() + timedelta(seconds=1)
    post_decision(api, replace(BOOT, candidates={"cell": ["cmp1"]}))
    service.store.clock = clock
    sync_cloud(service)
    service.store.clock = lambda: get_utc_now() + timedelta(seconds=2)
    sync_cloud(service)
    assert get_allocation(service) == ("running", ("cmp2",))
