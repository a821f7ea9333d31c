from sqlalchemy import select

from corepair.control.db.tables.core import host_history
from corepair.control.inventory.hosts import declare_host
from corepair.control.state.records import HostMeasurement, replace
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_cores_used,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.fleets import make_host


def edit_host(service, name, **fields):
    with service.store.open_transaction("test") as change:
        change.put_host(replace(change.cache.hosts[name], **fields))


def test_maintenance_survives_import_and_blocks_placement(api):
    post_fleet(api, hosts=[build_host_entry()])
    assert api.put("/v1/hosts/h1/maintenance").json()["state"] == "maintenance"
    post_fleet(api, hosts=[build_host_entry(cores=8)])
    assert post_vm(api).json()["causes"] == {"inactive": 1}
    assert api.delete("/v1/hosts/h1/maintenance").json()["state"] == "active"
    place_vm(api)


def test_delete_host_with_vms_or_incoming_moves_requires_with_vms(api):
    post_fleet(
        api,
        hosts=[build_host_entry("a"), build_host_entry("b")],
        vms=[build_vm_entry(host="a", migrating_to="b")],
    )
    assert [get_status_and_code(api.delete(f"/v1/hosts/{name}")) for name in "ab"] == [
        (409, "in_use")
    ] * 2
    assert api.delete("/v1/hosts/b?with_vms=true").status_code == 204
    assert api.get("/v1/vms/v").json()["move"] is None
    assert get_cores_used(api) == {"a": 1}


def test_measurement_overrides_declaration_and_is_recorded_in_history(api, service):
    api.put("/v1/hosts/h1", json={"cores": 8, "memory_mb": 8192, "boundary": "vm"})
    place_vm(api)
    edit_host(service, "h1", measured=HostMeasurement(cores=2, boundary="host"), agent="live")
    post_fleet(api, hosts=[build_host_entry(cores=16, memory_mb=8192)])
    host_view = api.get("/v1/hosts/h1").json()
    assert (host_view["cores"], host_view["serves"]) == (2, ["host"])
    assert api.get("/v1/vms/v").json()["isolation"] == "violated"
    with service.database.read() as connection:
        assert len(connection.execute(select(host_history)).all()) == 2


def test_host_with_silent_agent_accepts_only_host_boundary(api, service):
    post_fleet(api, hosts=[build_host_entry()], tenants=[{"name": "open", "tier": "host"}])
    edit_host(service, "h1", agent="silent")
    assert post_vm(api).json()["causes"] == {"unobserved": 1}
    place_vm(api, tenant="open")


def test_unadopted_host_accepts_only_unpromised_vms(api, service):
    with service.store.open_transaction("test") as change:
        declare_host(change, make_host("found", boundary="host"), "nova")
    assert post_vm(api).json()["causes"] == {"not_adopted": 1}
    assert post_vm(api, boundary="vm", allow_unprotected=True).json()["causes"] == {
        "not_adopted": 1
    }
    vm = place_vm(api, allow_unprotected=True)
    assert (vm["boundary"], vm["isolation"], vm["promised"]) == ("vm", "unprotected", False)
    assert api.get("/v1/violations").json()["items"] == []
    edit_host(service, "found", adopted=True)
    assert api.get("/v1/vms/v").json()["isolation"] == "violated"


def test_verdict_resets_when_boundary_or_agent_changes(api, service):
    def record_enforced_verdict():
        with service.store.open_transaction("test") as change:
            change.put_vm(replace(change.cache.vms_by_key["v"], verdict="enforced"), "verdict")

    def get_isolation_status():
        vm = api.get("/v1/vms/v").json()
        return vm["isolation"], vm["isolation_since"]

    post_fleet(api, hosts=[build_host_entry(smt_leaks=False)], vms=[build_vm_entry(host="h1")])
    steps = [
        lambda: None,
        lambda: edit_host(service, "h1", agent="live"),
        record_enforced_verdict,
        lambda: api.put("/v1/tenants/acme", json={"tier": "process"}),
        record_enforced_verdict,
        lambda: edit_host(service, "h1", agent="silent"),
        lambda: edit_host(service, "h1", agent="live"),
    ]
    statuses = [(step(), get_isolation_status())[1] for step in steps]
    expected = ["unobserved", "pending", "enforced", "pending", "enforced", "unobserved", "pending"]
    assert [isolation for isolation, _ in statuses] == expected
    assert len({since for _, since in statuses}) == len(steps)
    api.post("/v1/vms/v/resize", json={"vcpus": 2})
    assert get_isolation_status() == statuses[-1]


def test_hosts_are_filtered_and_paged(api):
    post_fleet(
        api, hosts=[build_host_entry("e", count=3, zone="east"), build_host_entry("w", zone="west")]
    )
    first = api.get("/v1/hosts?zone=east&limit=2").json()
    second = api.get("/v1/hosts", params={"zone": "east", "after": first["next"]}).json()
    assert [h["name"] for h in first["items"] + second["items"]] == ["e-1", "e-2", "e-3"]
    assert second["next"] is None


def test_group_constrains_members_and_is_deletable_only_when_empty(api):
    post_fleet(api, hosts=[build_host_entry("h", count=2)])
    api.put("/v1/groups/db", json={"policy": "anti-affinity"})
    assert {place_vm(api, name, group="db")["host"] for name in "ab"} == {"h-1", "h-2"}
    assert post_vm(api, "c", group=["db"]).json()["causes"] == {"anti_affinity": 2}
    assert get_status_and_code(api.delete("/v1/groups/db")) == (409, "in_use")
    for name in "ab":
        api.delete(f"/v1/vms/{name}")
    assert api.delete("/v1/groups/db").status_code == 204
