"""Sync against a simulated cloud: sizes, faults and races that the real one cannot reproduce."""

from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import pytest

from corepair.agents.nova.protocol import SchedulingRequest, decode_policy
from corepair.control.agents.reports import record_report
from corepair.control.backup import restore_backup, write_backup
from corepair.control.db.tables import get_utc_now
from corepair.control.errors import Problem
from corepair.control.openstack.export import export_fleet
from corepair.control.openstack.nova.client import CloudClient, CloudError, connect_to_cloud
from corepair.control.openstack.scheduling.decisions import schedule_server
from corepair.control.openstack.scheduling.filter_policy import build_filter_policy
from corepair.control.openstack.sync.cloud_sync import is_full_sync_due, sync_cloud
from corepair.control.openstack.tasks import run_full_sync, run_incremental_sync
from corepair.control.scheduling.hold_expiry import expire_holds
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.formats.fleet_file import serialize_fleet
from support.agent_reports import build_report
from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    post_fleet,
    post_vm,
)

DAY_SECONDS = 86_400


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


def get_hosts(service):
    return service.store.read_fleet().hosts


def get_vm_hosts(service):
    with service.store.open_view() as cache:
        return {vm.id: vm.hosts for vm in cache.vms.values()}


def get_vm_record(service, name):
    with service.store.open_view() as cache:
        return cache.vms[name]


def adopt_hosts(service, api, *names):
    for name in names:
        record_report(service, name, build_report())
    assert api.post("/v1/adoptions", json={"hosts": names}).is_success


def create_migratable_server(simulated, service, api):
    """The server runs on cmp1. Both cmp1 and cmp2 are adopted."""
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)
    name = simulated.add_server("cmp1")
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1", "cmp2")
    return name


def request_hosts(api, server, cells, **overrides):
    request = {"server": server, "project": "acme", "vcpus": 1, "memory_mb": 1024, "flavor": "m1"}
    response = api.post("/v1/openstack/decisions", json=request | {"candidates": cells} | overrides)
    assert response.is_success, response.text
    return response.json()


def test_first_sync_reads_all_pages_and_next_is_incremental(simulated, service):
    simulated.add_host("cmp1")
    names = [simulated.add_server("cmp1", age=DAY_SECONDS) for _ in range(1001)]
    assert sync_cloud(service).vms_changed == 1001
    simulated.delete_server(names[-1])
    simulated.requests.clear()
    changes = sync_cloud(service)
    assert (changes.full, changes.servers_read, changes.vms_released) == (False, 1, 1)
    assert not [line for line in simulated.requests if "hypervisors" in line or "placement" in line]
    assert sync_cloud(service, full=True).vms_changed == 0
    assert get_vm_hosts(service).keys() == set(names[:-1])
    assert_ledger_matches_fleet(service)


def test_server_missing_from_list_is_not_deleted(simulated, service):
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)
    skipped, purged = (simulated.add_server("cmp1", age=DAY_SECONDS) for _ in range(2))
    in_down_cell = simulated.add_server("cmp2", age=DAY_SECONDS)
    sync_cloud(service)
    simulated.silent, simulated.unlisted = {"cmp2"}, {skipped}
    del simulated.servers[purged]
    new = simulated.add_server("cmp1")
    result = sync_cloud(service, full=True)
    assert not result.complete
    assert "did not respond" in result.notes[0]
    assert get_vm_hosts(service).keys() == {skipped, in_down_cell, new}
    assert get_hosts(service)["cmp2"].state == "active"


def test_another_cloud_under_the_same_name_deletes_nothing(simulated, service):
    simulated.add_host("cmp1")
    name = simulated.add_server("cmp1")
    sync_cloud(service)
    simulated.hosts.clear(), simulated.servers.clear()
    simulated.add_host("elsewhere")
    assert "cmp1 is no longer in Nova" in sync_cloud(service, full=True).notes[0]
    assert (get_vm_hosts(service), get_hosts(service)["cmp1"].state) == ({name: ("cmp1",)}, "down")


def test_stale_listing_does_not_revert_newer_claim(simulated, service, api):
    moving = create_migratable_server(simulated, service, api)

    def claim_during_sync():
        simulated.after_listing = lambda: None
        request_hosts(api, "booting", {"c": ["cmp1"]})
        request_hosts(api, moving, {"c": ["cmp2"]}, exists=True)

    simulated.after_listing = claim_during_sync
    sync_cloud(service, full=True)
    assert get_vm_hosts(service) == {moving: ("cmp1", "cmp2"), "booting": ("cmp1",)}
    sync_cloud(service)
    assert get_vm_hosts(service) == {moving: ("cmp1",)}, "Nova never went on with either"


def test_server_deleted_while_it_migrates_frees_both_hosts(simulated, service):
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)
    name = simulated.add_server("cmp1")
    simulated.update_server(name, task_state="migrating")
    simulated.add_migration(name, "cmp2")
    sync_cloud(service)
    assert get_vm_hosts(service) == {name: ("cmp1", "cmp2")}
    simulated.delete_server(name)
    sync_cloud(service)
    assert get_vm_hosts(service) == {}


def test_slow_build_keeps_its_hold(simulated, service, api):
    simulated.add_host("cmp1")
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")
    request_hosts(api, "slow", {"c": ["cmp1"]})
    simulated.update_server(simulated.add_server(None, name="slow"), vm_state="building")
    sync_cloud(service)
    assert get_vm_record(service, "slow").expires_at is not None
    simulated.update_server("slow", host="cmp1")
    sync_cloud(service)
    assert (get_vm_record(service, "slow").state, get_vm_record(service, "slow").expires_at) == (
        "held",
        None,
    )


def test_novas_holds_outlast_an_outage_of_sync(simulated, service, api):
    simulated.add_host("cmp1")
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")
    for name in ("booted", "failed"):
        request_hosts(api, name, {"c": ["cmp1"]})
    simulated.add_server("cmp1", name="booted")
    service.store.clock = lambda: get_utc_now() + timedelta(hours=1)
    assert (expire_holds(service), get_vm_hosts(service).keys()) == (0, {"booted", "failed"})
    sync_cloud(service)
    expire_holds(service)
    assert get_vm_hosts(service) == {"booted": ("cmp1",)}


@pytest.mark.parametrize("agent_first", [False, True])
def test_host_aliases_resolve_to_one_host(simulated, service, api, agent_first):
    simulated.add_host("cmp1", node="CMP1.example.org")
    name = simulated.add_server("cmp1")
    orphan = simulated.add_server("cmp9")
    if not agent_first:
        sync_cloud(service)
    enrolled = {}
    for alias in ("CMP1.example.org", "lonely"):
        token = api.post("/v1/enrolments", json={}).json()["token"]
        headers = {"Authorization": f"Bearer {token}"}
        response = api.post("/v1/agent/enrolment", json={"host": alias}, headers=headers)
        enrolled[alias] = response.json()["host"]
        record_report(service, enrolled[alias], build_report())
    notes = sync_cloud(service, full=True).notes
    fleet_name = enrolled["CMP1.example.org"]
    assert get_hosts(service).keys() == {fleet_name, "lonely"}
    assert get_vm_hosts(service) == {name: (fleet_name,)}
    assert notes == [
        "host lonely matches no hypervisor in Nova",
        f"server {orphan} is on cmp9, which matches no host",
    ]
    adopt_hosts(service, api, fleet_name)
    assert request_hosts(api, "new", {"c": ["cmp1"]}, boundary="vm")["hosts"] == ["cmp1"]
    assert [host["name"] for host in api.get("/v1/openstack/policy").json()["adopted"]] == ["cmp1"]


def test_hosts_are_sized_from_placement_inventories(simulated, service):
    simulated.add_host("smt", vcpus=56, reserved=3, pcpus=8, ratio=1.100000023841858)
    simulated.add_host("plain", threads=1, ratio=10.0)
    simulated.add_host("unknown", threads=None)
    simulated.add_host("empty", vcpus=0)
    simulated.add_host("metal", kind="ironic")
    simulated.add_server("metal")
    simulated.hosts["plain"]["service"]["status"] = "disabled"
    assert sync_cloud(service).notes == []
    actual = get_hosts(service)
    smt = actual["smt"]
    assert (smt.cores, smt.reserved_cores, smt.dedicated_cores) == (32, 2, 4)
    assert (smt.cpu_ratio, str(actual["plain"].cpu_ratio)) == (Decimal("1.1"), "10")
    assert {name: host.boundary for name, host in actual.items()} == {
        "smt": "host",
        "plain": "process",
        "unknown": "host",
        "empty": "host",
    }
    assert (actual["plain"].state, get_vm_hosts(service)) == ("maintenance", {})
    simulated.hosts["plain"]["service"]["status"] = "enabled"
    sync_cloud(service)
    assert get_hosts(service)["plain"].state == "active"


def test_threads_missing_from_inventory_become_reserved_cores(simulated, service):
    simulated.add_host("cmp1", vcpus=12)
    sync_cloud(service)
    record_report(service, "cmp1", build_report(cores=8))
    sync_cloud(service)
    assert (get_hosts(service)["cmp1"].cores, get_hosts(service)["cmp1"].reserved_cores) == (8, 2)


def test_sync_keeps_operator_declared_fields(simulated, service, api):
    post_fleet(api, hosts=[build_host_entry("cmp1", rack="r1", traits=["ssd"])])
    simulated.add_host("cmp1")
    sync_cloud(service)
    host = get_hosts(service)["cmp1"]
    assert (host.rack, host.boundary, "ssd" in host.traits) == ("r1", "vm", True)


def test_migration_domains_follow_cpu_models_aggregates_and_cells(simulated, service, api):
    for name, model in {"a": "Skylake", "b": "Skylake", "c": "EPYC", "d": "Icelake"}.items():
        simulated.add_host(name, model=model)

    def list_domains():
        sync_cloud(service, full=True)
        actual = {}
        for name, host in get_hosts(service).items():
            actual[host.migration_domain] = actual.get(host.migration_domain, "") + name
        return sorted(actual.values())

    assert list_domains() == ["ab", "c", "d"]
    metadata = {"corepair:migration_domain": "intel"}
    simulated.aggregates = [{"name": "x", "hosts": ["a", "b", "d"], "metadata": metadata}]
    assert list_domains() == ["abd", "c"]
    request_hosts(api, "new", {"east": ["a", "c", "d"], "west": ["b"]})
    assert list_domains() == ["ad", "b", "c"]


def test_requirements_come_from_flavors_hints_and_allocations(simulated, service):
    host = simulated.add_host("cmp1", pcpus=32)
    pinned = {"hw:cpu_policy": "dedicated", "hw:emulator_threads_policy": "isolate"}
    simulated.add_server("cmp1", 8, specs=pinned, name="pinned")
    simulated.add_server("cmp1", 2, name="by-image")
    host["allocations"]["by-image"] = {"resources": {"PCPU": 2}}
    simulated.add_server("cmp1", specs={"pci_passthrough:alias": "gpu:1"}, name="gpu")
    simulated.add_server("cmp1", hints={"corepair:boundary": ["proces"]}, name="typo")
    (note,) = sync_cloud(service).notes
    assert note.startswith("server typo counts as process")
    vms = service.store.read_fleet().vms
    assert [name for name, vm in vms.items() if vm.dedicated] == ["pinned", "by-image"]
    assert [name for name, vm in vms.items() if not vm.movable] == ["gpu"]
    assert vms["pinned"].emulator_thread
    sync_cloud(service)
    assert get_vm_record(service, "by-image").spec.dedicated


def test_hint_that_an_older_nova_does_not_list_is_kept(simulated, service, api):
    simulated.version = "2.95"
    simulated.add_host("cmp1")
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")
    request_hosts(api, "hinted", {"c": ["cmp1"]}, boundary="process")
    simulated.add_server("cmp1", name="hinted")
    sync_cloud(service, full=True)
    actual = get_vm_record(service, "hinted")
    assert (actual.state, actual.spec.boundary, actual.policy.promised) == (
        "running",
        "process",
        True,
    )
    assert request_hosts(api, "hinted", {"c": ["unadopted"]}, exists=True)["hosts"] == []


def test_groups_are_created_and_deleted_with_members(simulated, service):
    simulated.add_host("cmp1")
    name = simulated.add_server("cmp1")
    rules = {"max_server_per_host": "2"}
    simulated.groups = [{"id": "g", "policy": "anti-affinity", "members": [name], "rules": rules}]
    sync_cloud(service)
    fleet = service.store.read_fleet()
    assert (fleet.vms[name].groups, fleet.groups["g"].max_per_scope) == (("g",), 2)
    simulated.groups = []
    sync_cloud(service, full=True)
    assert service.store.read_fleet().groups == {}


def test_group_that_offset_paging_skips_keeps_its_members(simulated, service, monkeypatch):
    monkeypatch.setattr("support.simulated_cloud.PAGE", 2)
    simulated.add_host("cmp1")
    name = simulated.add_server("cmp1")
    simulated.groups = [
        {"id": group_id, "policy": "anti-affinity", "members": members, "rules": {}}
        for group_id, members in (("a", []), ("b", []), ("c", [name]), ("d", []))
    ]
    sync_cloud(service)
    get = CloudClient.get_resource

    def delete_group_before_second_page(cloud, path, key, kind, query=None, **options):
        if query and query.get("offset") == 2:
            del simulated.groups[0]
        return get(cloud, path, key, kind, query, **options)

    monkeypatch.setattr(CloudClient, "get_resource", delete_group_before_second_page)
    sync_cloud(service, full=True)
    assert len(simulated.groups) == 3
    assert service.store.read_fleet().vms[name].groups == ("c",)


def test_restore_pauses_scheduling_until_complete_full_sync(simulated, service, api, tmp_path):
    simulated.add_host("cmp1")
    deleted = simulated.add_server("cmp1", age=DAY_SECONDS)
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")
    write_backup(service.database, tmp_path / "backup")
    simulated.delete_server(deleted)
    newer = simulated.add_server("cmp1", 8)

    def place_one():
        with restored.store.open_transaction("test") as transaction:
            return schedule_server(
                transaction, SchedulingRequest("new", "acme", 1, 1024, {"c": ["cmp1"]})
            )

    with closing(Service(Settings(database=f"sqlite:///{tmp_path}/restored"))) as restored:
        restore_backup(restored, tmp_path / "backup")
        run_incremental_sync(restored)
        simulated.silent = {"cmp1"}
        run_full_sync(restored)
        with pytest.raises(Problem, match="restored"):
            place_one()
        with pytest.raises(Problem, match="restored"), restored.store.open_view() as cache:
            build_filter_policy(cache)
        simulated.silent = set()
        run_full_sync(restored)
        assert get_vm_hosts(restored) == {newer: ("cmp1",)}
        assert "1 lacks cores" in place_one().reason


def test_no_sync_ends_an_operators_pause(simulated, service, api):
    simulated.add_host("cmp1")
    sync_cloud(service)
    api.put("/v1/fleet/pause", json={"reason": "an incident"}).raise_for_status()
    assert not is_full_sync_due(service)
    sync_cloud(service, full=True)
    assert get_status_and_code(post_vm(api))[1] == "awaiting_sync"


def test_pause_refuses_a_boot_and_leaves_an_evacuation_to_the_filters_cache(
    simulated, service, api
):
    name = create_migratable_server(simulated, service, api)
    api.put("/v1/fleet/pause", json={"reason": "an incident"}).raise_for_status()
    assert "an incident" in request_hosts(api, "new", {"c": ["cmp2"]})["reason"]
    with (
        pytest.raises(Problem, match="an incident"),
        service.store.open_transaction("test") as transaction,
    ):
        schedule_server(
            transaction,
            SchedulingRequest(name, "acme", 1, 1024, {"c": ["cmp2"]}, "m1", exists=True),
        )


def test_full_sync_is_due_after_its_period_or_for_a_new_host(simulated, service):
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)
        assert is_full_sync_due(service)
        run_full_sync(service)
        assert not is_full_sync_due(service)
    service.store.clock = lambda: get_utc_now() + timedelta(minutes=11)
    assert is_full_sync_due(service)


def test_changes_are_still_read_while_the_full_sync_fails(simulated, service):
    simulated.add_host("cmp1")
    sync_cloud(service)
    simulated.add_host("cmp2")["inventories"] = "broken"
    name = simulated.add_server("cmp1")
    with pytest.raises(CloudError):
        run_full_sync(service)
    run_incremental_sync(service)
    assert get_vm_hosts(service) == {name: ("cmp1",)}


def test_server_without_flavor_does_not_block_sync(simulated, service):
    simulated.add_host("cmp1")
    healthy, broken = simulated.add_server("cmp1"), simulated.add_server("cmp1")
    simulated.servers[broken]["flavor"] = {}
    assert sync_cloud(service).notes == ["Nova could not show 1 servers"]
    assert get_vm_hosts(service).keys() == {healthy}


def test_device_trait_does_not_block_evacuation(simulated, service, api):
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)["traits"] = ["CUSTOM_FAST"]
    specs = dict.fromkeys(["trait:CUSTOM_FAST", "trait:CUSTOM_NVIDIA_11"], "required")
    name = simulated.add_server("cmp1", specs=specs | {"resources:VGPU": "1"})
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1", "cmp2")
    assert get_vm_record(service, name).spec.traits == {"CUSTOM_FAST"}
    assert request_hosts(api, name, {"c": ["cmp2"]}, exists=True)["hosts"] == ["cmp2"]


def test_affinity_multi_create_starts_on_host_that_fits_all(simulated, service, api):
    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)
    api.put("/v1/tenants/acme", json={"tier": "tenant"})
    simulated.add_server("cmp1", 7)
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1", "cmp2")
    overrides = {"group": {"id": "g", "policy": "affinity"}, "servers": 3}
    assert [
        request_hosts(api, name, {"c": ["cmp1", "cmp2"]}, **overrides)["hosts"] for name in "abc"
    ] == [["cmp2"]] * 3


def test_unpromised_server_passes_through_on_claim_error(simulated, service, api):
    post_fleet(
        api,
        hosts=[build_host_entry("old")],
        vms=[build_vm_entry("twin", tenant="acme", host="old")],
    )
    assert request_hosts(api, "twin", {"c": ["cmp1"]})["hosts"] == ["cmp1"]
    assert request_hosts(api, "twin", {"c": ["cmp1"]}, boundary="vm")["hosts"] == []


def test_old_nova_microversion_raises_error(simulated, service):
    simulated.version = "2.79"
    with pytest.raises(CloudError, match=r"Nova offers API 2\.79, and corepair needs 2\.87"):
        sync_cloud(service)


def test_sync_does_not_duplicate_vms_of_loaded_export(simulated, service, api):
    simulated.add_host("cmp1")
    name = simulated.add_server("cmp1", age=DAY_SECONDS)
    exported = export_fleet(connect_to_cloud("simulated"), "vm", "vm").fleet
    post_fleet(api, **serialize_fleet(exported))
    sync_cloud(service)
    assert get_vm_hosts(service) == {name: ("cmp1",)}
    assert get_utc_now() - get_vm_record(service, name).effective_at < timedelta(hours=1)
    assert_ledger_matches_fleet(service)


def test_export_reports_skipped_servers(simulated):
    simulated.add_host("cmp1")
    simulated.add_server("cmp1"), simulated.add_server("cmp9"), simulated.add_server(None)
    export = export_fleet(connect_to_cloud("simulated"), "vm", "vm")
    assert (len(export.fleet.vms), export.complete) == (1, False)
    assert export.notes[0].startswith("1 servers are left out")


def test_admin_boundary_survives_sync_and_resize(simulated, service, api):
    simulated.add_host("cmp1")
    name = simulated.add_server("cmp1")
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")

    def raise_boundary_during_sync():
        simulated.after_listing = lambda: None
        api.put(f"/v1/vms/{name}/boundary", json={"boundary": "process"}).raise_for_status()

    simulated.after_listing = raise_boundary_during_sync
    sync_cloud(service)
    sync_cloud(service)
    for size in ({}, {"vcpus": 2, "flavor": "m2"}):
        assert request_hosts(api, name, {"c": ["unadopted"]}, exists=True, **size)["hosts"] == []


@pytest.mark.parametrize("event", ["stop", "resize", "unshelve"])
def test_server_stays_paired_after_its_tenant_leaves_the_tier(simulated, service, api, event):
    simulated.add_host("cmp1")
    api.put("/v1/tiers/pairs", json={"boundary": "vm", "paired": True}).raise_for_status()
    api.put("/v1/tenants/acme", json={"tier": "pairs"}).raise_for_status()
    name = simulated.add_server("cmp1")
    if event == "unshelve":
        simulated.update_server(name, vm_state="shelved_offloaded", host=None)
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")
    api.put("/v1/tenants/acme", json={"tier": "vm"}).raise_for_status()
    if event == "stop":
        simulated.update_server(name, vm_state="stopped")
        sync_cloud(service)
    else:
        assert request_hosts(api, name, {"c": ["cmp1"]}, exists=True, vcpus=2, flavor="m2")["held"]
        api.post(f"/v1/vms/{name}/confirm").raise_for_status()
    assert get_vm_record(service, name).policy.paired


def test_sync_keeps_boundary_of_imported_vm(simulated, service, api):
    simulated.add_host("cmp1")
    name = simulated.add_server("cmp1", age=DAY_SECONDS)
    post_fleet(
        api, **serialize_fleet(export_fleet(connect_to_cloud("simulated"), "vm", "process").fleet)
    )
    sync_cloud(service)
    assert get_vm_record(service, name).policy.boundary == "process"


def test_unshelve_keeps_boundary_that_is_no_longer_offered(simulated, service, api):
    simulated.add_host("cmp1")
    name = simulated.add_server(None, specs={"corepair:boundary": "process"})
    simulated.servers[name]["pinned_availability_zone"] = "nova"
    simulated.update_server(name, vm_state="shelved_offloaded")
    sync_cloud(service)
    adopt_hosts(service, api, "cmp1")
    api.put("/v1/tiers/vm", json={"boundary": "vm", "upgrades": []}).raise_for_status()
    assert request_hosts(api, name, {"c": ["cmp1"]}, exists=True, boundary="process")["hosts"] == [
        "cmp1"
    ]


def test_planned_target_with_silent_agent_is_refused(simulated, service, api):
    name = create_migratable_server(simulated, service, api)
    api.post(f"/v1/vms/{name}/move").raise_for_status()
    assert request_hosts(api, name, {"c": ["cmp2"]}, exists=True)["hosts"] == ["cmp2"]
    api.delete("/v1/agents/cmp2").raise_for_status()
    assert request_hosts(api, name, {"c": ["cmp2"]}, exists=True)["hosts"] == []


def test_agent_enrols_under_its_hypervisors_name(simulated, service, api):
    simulated.add_host("compute-1", node="node7.example.org")
    sync_cloud(service)
    headers = {"Authorization": f"Bearer {api.post('/v1/enrolments', json={}).json()['token']}"}
    response = api.post("/v1/agent/enrolment", json={"host": "node7"}, headers=headers)
    assert response.json()["host"] == "compute-1"


@pytest.mark.parametrize("alias", ["CMP1.example.org", "node7", "kvm2"])
def test_declaring_discovered_host_under_alias_conflicts(simulated, service, api, alias):
    simulated.add_host("cmp1", node="node7.example.org")
    sync_cloud(service)
    record_report(service, "kvm2.example.org", build_report())
    shape = {"cores": 4, "memory_mb": 4096, "boundary": "vm"}
    for response in (
        api.post("/v1/fleet", json={"hosts": [shape | {"name": alias}]}),
        api.put(f"/v1/hosts/{alias}", json=shape),
    ):
        assert response.status_code == 409
    assert get_hosts(service).keys() == {"cmp1", "kvm2.example.org"}


@pytest.mark.parametrize("source", ["admin", "earlier tier"])
def test_filters_cache_keeps_a_boundary_that_nova_does_not_know(simulated, service, api, source):
    for host in ("leaky", "sound"):
        simulated.add_host(host)
    name = simulated.add_server("sound")
    sync_cloud(service)
    adopt_hosts(service, api, "leaky", "sound")
    record_report(service, "leaky", build_report(smt_leaks=True))
    if source == "admin":
        api.put(f"/v1/vms/{name}/boundary", json={"boundary": "process"}).raise_for_status()
    else:
        for tier in ("process", "vm"):
            api.put("/v1/tenants/acme", json={"tier": tier}).raise_for_status()
    cached = decode_policy(api.get("/v1/openstack/policy").json())
    request = SchedulingRequest(
        name, "acme", 1, 1024, {"c": ["leaky", "sound", "unadopted"]}, exists=True
    )
    assert cached.select_hosts(request).hosts == ["sound"]
