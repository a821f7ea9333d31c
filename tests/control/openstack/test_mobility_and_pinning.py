"""Which synced servers can move, and how dedicated servers are counted."""

import pytest

from corepair.control.agents.reports import record_report
from corepair.control.openstack.connection import get_cloud_client
from corepair.control.openstack.export import export_fleet
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.state.records import replace
from corepair.placement.checker import check_fleet
from corepair.placement.mobility import can_leave_host
from support.agent_reports import build_report
from support.api_requests import get_status_and_code, post_fleet
from support.stored_plans import complete_plan, propose_plan, store_plan

VTPM, DEDICATED = {"hw:tpm_version": "2.0"}, {"hw:cpu_policy": "dedicated"}
SERVERS = {
    **{state: (state, {}) for state in ("active", "paused", "suspended", "stopped", "error")},
    "rescued": ("rescued", {}),
    "vtpm": ("active", VTPM),
    "vtpm-host": ("active", VTPM | {"hw:tpm_secret_security": "host"}),
    "encrypted": ("active", {"hw:mem_encryption": "True"}),
    "plain": ("active", {"hw:mem_encryption": "false"}),
}


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


def adopt_hosts(simulated, service, api, **overrides):
    sync_cloud(service)
    for name in simulated.hosts:
        record_report(service, name, build_report(**overrides))
    sync_cloud(service)
    assert api.post("/v1/adoptions", json={"hosts": [*simulated.hosts]}).is_success


@pytest.mark.parametrize(
    ("service_state", "expected"),
    [
        ("up", {"active", "paused", "vtpm-host", "plain"}),
        ("down", {"active", "stopped", "error", "encrypted", "plain"}),
    ],
)
def test_plans_exports_and_move_route_follow_nova_mobility(
    simulated, service, api, service_state, expected
):
    source, _ = (simulated.add_host(name, 32) for name in ("a", "b"))
    for name, (vm_state, specs) in SERVERS.items():
        simulated.update_server(
            simulated.add_server("a", specs=specs, name=name), vm_state=vm_state
        )
    adopt_hosts(simulated, service, api, cores=16)
    source["service"] |= {"state": service_state, "status": "disabled"}
    sync_cloud(service)
    plan = propose_plan(api, service, goal="repair", evacuate=True)
    assert {move["vm"] for wave in plan["waves"] for move in wave} == expected
    for fleet in (
        service.store.read_fleet(),
        export_fleet(get_cloud_client(service), "vm", "vm").fleet,
    ):
        assert {
            n for n, vm in fleet.vms.items() if can_leave_host(vm, fleet.hosts["a"])
        } == expected
    assert {name for name in SERVERS if api.post(f"/v1/vms/{name}/move").is_success} == expected


def test_image_properties_restrict_moves_as_extra_specs_do(simulated, service):
    simulated.add_host("a")
    for name, image in ("vtpm", {"properties": {"hw_tpm_version": "2.0"}}), ("volume", ""):
        simulated.servers[simulated.add_server("a", name=name)]["image"] = image
    simulated.add_server("a", specs=DEDICATED, name="pinned")
    sync_cloud(service)
    fleet = service.store.read_fleet()
    assert [n for n, vm in fleet.vms.items() if not (vm.live_migratable or vm.evacuable)] == [
        "vtpm"
    ]
    assert fleet.hosts["a"].dedicated_cores == 1


def test_vm_stopped_through_the_api_gets_no_live_move(simulated, service, api):
    for name in "ab":
        simulated.add_host(name)
    simulated.add_server("a", name="v")
    adopt_hosts(simulated, service, api)
    plan_id, exported = store_plan(service, [("v", "a", "b")]), api.get("/v1/fleet").json()
    api.put("/v1/vms/v/state", json={"state": "stopped"}).raise_for_status()
    assert "in state stopped" in api.get(f"/v1/plans/{plan_id}/stale-moves").text
    assert (
        "in state stopped" in propose_plan(api, service, goal="drain", hosts=["a"])["blocked"]["v"]
    )
    assert get_status_and_code(api.post("/v1/vms/v/move")) == (409, "not_movable")
    post_fleet(api, vms=exported["vms"])
    assert api.get("/v1/fleet").json()["vms"][0]["state"] == "stopped"


def test_full_sync_corrects_a_stopped_server_stored_as_not_movable(simulated, service):
    simulated.add_host("a")
    simulated.update_server(simulated.add_server("a", name="v"), vm_state="stopped")
    sync_cloud(service)
    with service.store.open_transaction("test") as transaction:
        record = transaction.cache.vms["v"]
        transaction.put_vm(replace(record, spec=replace(record.spec, movable=False)), "observe")
    sync_cloud(service, full=True)
    assert service.store.read_fleet().vms["v"].movable


def test_dedicated_servers_take_whole_cores_of_a_host_without_pcpu(simulated, service, api):
    simulated.add_host("a", ratio=2.0)
    simulated.add_server("a", 2, specs=DEDICATED)
    adopt_hosts(simulated, service, api)
    for fleet in (
        service.store.read_fleet(),
        export_fleet(get_cloud_client(service), "vm", "vm").fleet,
    ):
        assert (fleet.hosts["a"].dedicated_cores, list(check_fleet(fleet))) == (4, [])

    def try_boot(name, vcpus, dedicated):
        body = {"server": name, "project": "acme", "vcpus": vcpus, "memory_mb": 1024}
        body |= {"dedicated": dedicated, "boundary": "vm", "candidates": {"cell": ["a"]}}
        return api.post("/v1/openstack/decisions", json=body).json()["hosts"] == ["a"]

    # Two of four cores are pinned, which leaves two cores at ratio 2.
    assert [try_boot("shared-1", 4, False), try_boot("pinned", 2, True)] == [True, True]
    assert [try_boot("shared-2", 4, False), try_boot("shared-3", 2, False)] == [True, False]
    assert not try_boot("one-too-many", 2, True)
    for name, vcpus, specs in ("shared-1", 4, {}), ("shared-2", 4, {}), ("pinned", 2, DEDICATED):
        simulated.add_server("a", vcpus, specs=specs, name=name)
    sync_cloud(service, full=True)
    fleet = service.store.read_fleet()
    assert (fleet.hosts["a"].dedicated_cores, list(check_fleet(fleet))) == (2, [])


def test_offline_dedicated_cpus_do_not_shrink_a_host(simulated, service, api):
    simulated.add_host("a", 4, pcpus=12)
    adopt_hosts(simulated, service, api, cores=2)
    for cores, single_cores in (2, 0), (4, 1), (8, 0):
        record_report(service, "a", build_report(cores=cores, single_cores=single_cores))
        sync_cloud(service, full=True)
        host = service.store.read_fleet().hosts["a"]
        assert (host.cores, host.reserved_cores, host.dedicated_cores) == (8, 0, 6)


@pytest.mark.parametrize("shared_count", [0, 1])
def test_pinned_servers_are_drained_to_an_empty_host_without_pcpu(
    simulated, service, api, shared_count
):
    for name in "ab":
        simulated.add_host(name)
    for specs in [DEDICATED] * 2 + [{}] * shared_count:
        simulated.add_server("a", 2, specs=specs)
    adopt_hosts(simulated, service, api)
    plan = propose_plan(api, service, goal="drain", hosts=["a"])
    assert (plan["moves"], plan["blocked"]) == (2 + shared_count, {})
    assert api.get(f"/v1/plans/{plan['id']}/stale-moves").json()["moves"] == []
    assert service.store.read_fleet().hosts["b"].dedicated_cores == 0
    assert complete_plan(api, plan["id"])["state"] == "done"
    assert list(check_fleet(service.store.read_fleet())) == []


def test_vm_api_shows_which_moves_are_possible(simulated, service, api):
    simulated.add_host("a")
    simulated.add_server("a", specs={"hw:mem_encryption": "true"}, name="v")
    sync_cloud(service)
    response = api.get("/v1/vms/v").json()
    assert (response["live_migratable"], response["evacuable"]) == (False, True)


def test_sync_keeps_restrictions_that_only_the_filter_saw(simulated, service, api):
    simulated.add_host("a")
    adopt_hosts(simulated, service, api)
    server = simulated.servers[simulated.add_server("a", name="v")]
    server["image"] = ""
    body = {"server": "v", "project": server["tenant_id"], "vcpus": 1, "memory_mb": 1024}
    body |= {"flavor": server["flavor"]["original_name"], "candidates": {"cell": ["a"]}}
    body |= {"live_migratable": False, "evacuable": False}
    assert api.post("/v1/openstack/decisions", json=body).json()["held"]
    sync_cloud(service, full=True)
    response = api.get("/v1/vms/v").json()
    assert (response["state"], response["live_migratable"], response["evacuable"]) == (
        "running",
        False,
        False,
    )
