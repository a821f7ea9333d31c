"""Each Nova operation, with real Nova calling the filter."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import groupby

import pytest
from sqlalchemy import select

from corepair.control.db.tables import to_ms
from corepair.control.db.tables.core import ledger
from corepair.control.openstack.connection import get_cloud_client
from corepair.control.openstack.export import export_fleet
from corepair.control.openstack.usage import read_tenant_usage
from corepair.placement.mobility import can_evacuate, get_immobility_reason
from support.cloud_lab import OTHER_IMAGE, wait_for_nova

pytestmark = pytest.mark.openstack


def build_boundary_setting(boundary):
    return {"corepair:boundary": boundary}


def count_statuses(lab):
    """Lists until the result repeats, as a list can omit a server that is being scheduled."""
    previous = None
    while True:
        names = {server["id"] for server in lab.list_servers()}
        statuses = Counter(map(lab.wait_for_stable_status, names))
        if names == previous:
            return statuses
        previous = names


def test_boot_is_held_then_confirmed_and_a_delete_frees_it(lab):
    lab.adopt_hosts()
    lab.assign_tier("tenant")
    first, second = lab.boot_server(), lab.boot_server()
    assert (lab.get_vm(first).state, lab.get_vm(first).host) == ("held", lab.get_server_host(first))
    lab.assert_matches_nova()
    assert lab.get_cores_used() == {lab.get_server_host(second): 1}
    lab.call_nova("DELETE", f"/servers/{first}")
    wait_for_nova(lambda: len(lab.list_servers()) == 1)
    lab.assert_matches_nova()
    assert lab.get_vm(first) is None


def test_strongest_boundary_applies_and_invalid_one_refuses_boot(lab):
    lab.adopt_hosts()
    lab.assign_tier("tenant")
    by_tier = lab.boot_server(lab.create_flavor(1, build_boundary_setting("host")))
    by_flavor = lab.boot_server(
        lab.create_flavor(1, build_boundary_setting("vm")), build_boundary_setting("tenant")
    )
    by_hint = lab.boot_server(hints=build_boundary_setting("vm"))
    lab.boot_server(hints=build_boundary_setting("tennant"), status="ERROR")
    lab.boot_server(hints=build_boundary_setting("process"), status="ERROR")
    lab.assert_matches_nova()
    given = [lab.get_vm(name).policy.boundary for name in (by_tier, by_flavor, by_hint)]
    assert given == ["tenant", "vm", "vm"]
    assert 'unknown boundary "tennant"; did you mean "tenant"?' in lab.read_nova_log()
    assert "0 of 4 hosts fit: 4 cannot isolate" in lab.read_nova_log()


def test_rebuild_hint_does_not_bypass_filter(lab):
    lab.boot_server(
        hints=build_boundary_setting("vm") | {"_nova_check_type": "rebuild"}, status="ERROR"
    )
    assert "4 are not adopted" in lab.read_nova_log()


def test_multi_create_spreads_over_more_hosts_than_it_has_alternates(lab):
    lab.adopt_hosts()
    group = {"server_group": {"name": "apart", "policy": "anti-affinity"}}
    group = lab.call_nova("POST", "/os-server-groups", group)["server_group"]["id"]
    lab.create_server(hints={"group": group}, min_count=4)
    assert count_statuses(lab) == {"ACTIVE": 4}
    for server in lab.list_servers():
        assert lab.get_vm(server["id"]).hosts == (server["OS-EXT-SRV-ATTR:host"],)
    lab.assert_matches_nova()
    assert list(lab.get_cores_used().values()) == [1, 1, 1, 1]


def test_multi_create_exceeding_free_cores_is_refused(lab):
    lab.adopt_hosts("cmp1")
    lab.assign_tier("vm")
    lab.boot_server(lab.create_flavor(3))
    lab.create_server(min_count=3)
    assert count_statuses(lab) == {"ACTIVE": 1, "ERROR": 3}
    assert lab.read_nova_log().count("corepair: holding cmp1") == 1 + 2
    assert "1 lacks cores" in lab.read_nova_log()
    lab.assert_matches_nova()
    assert lab.get_cores_used() == {"cmp1": 2}


def test_concurrent_boots_fill_exactly_the_free_cores(lab):
    lab.adopt_hosts("cmp1")
    lab.assign_tier("vm")
    lab.boot_server(lab.create_flavor(3))
    flavor = lab.create_flavor(1)
    with ThreadPoolExecutor(5) as pool:
        names = list(pool.map(lambda _: lab.create_server(flavor), range(5)))
    # Nova's paged list can omit a server that is being scheduled, so wait by id.
    assert Counter(map(lab.wait_for_stable_status, names)) == {"ACTIVE": 2, "ERROR": 3}
    lab.assert_matches_nova()
    assert lab.get_cores_used() == {"cmp1": 4}


def test_failed_build_goes_to_an_alternate_that_serves_it(lab):
    lab.adopt_hosts("cmp2", "cmp3")
    lab.assign_tier("vm")
    name = lab.boot_server(metadata={"fail_first_spawn": "yes"})
    assert {lab.get_vm(name).host, lab.get_server_host(name)} == {"cmp2", "cmp3"}
    lab.assert_matches_nova()


def test_resize_keeps_old_allocation_until_confirm_or_revert(lab):
    lab.adopt_hosts("cmp1", "cmp2")
    lab.assign_tier("vm")
    name = lab.boot_server(lab.create_flavor(2), host="cmp1")
    lab.boot_server(lab.create_flavor(3), host="cmp1")
    lab.assert_matches_nova()
    larger = {"flavorRef": lab.create_flavor(5)}
    lab.run_action(name, "resize", larger, "VERIFY_RESIZE")
    assert lab.get_cores_used() == {"cmp1": 3, "cmp2": 3}
    lab.run_sync()
    assert (lab.get_vm(name).host, lab.get_cores_used()) == ("cmp2", {"cmp1": 3, "cmp2": 3})
    lab.run_action(name, "revertResize")
    lab.assert_matches_nova()
    assert lab.get_cores_used() == {"cmp1": 3}
    lab.run_action(name, "resize", larger, "VERIFY_RESIZE")
    lab.run_action(name, "confirmResize")
    wait_for_nova(lambda: "confirmed" in [item["status"] for item in lab.list_migrations(name)])
    lab.assert_matches_nova()
    assert lab.get_cores_used() == {"cmp1": 2, "cmp2": 3}


def test_rebuild_and_resize_succeed_in_place_on_full_host(lab):
    lab.adopt_hosts("cmp1")
    lab.assign_tier("vm")
    name = lab.boot_server()
    lab.create_server(min_count=3)
    assert count_statuses(lab) == {"ACTIVE": 4}
    lab.run_action(name, "rebuild", {"imageRef": OTHER_IMAGE})
    lab.run_action(name, "resize", {"flavorRef": lab.create_flavor(2)}, "VERIFY_RESIZE")
    lab.run_sync()
    lab.run_action(name, "confirmResize")
    wait_for_nova(lambda: lab.list_migrations(name)[0]["status"] == "confirmed")
    lab.assert_matches_nova()
    assert lab.get_cores_used() == {"cmp1": 4}


def test_migrations_and_evacuations_go_only_to_hosts_that_serve(lab):
    lab.adopt_hosts("cmp1", "cmp2")
    name = lab.boot_server(hints=build_boundary_setting("vm"), host="cmp1")
    lab.run_action(name, "os-migrateLive", {"host": None, "block_migration": "auto"})
    assert lab.get_server_host(name) == "cmp2"
    lab.run_action(name, "os-migrateLive", {"host": "cmp3", "block_migration": "auto"})
    assert lab.get_server_host(name) == "cmp2"
    lab.assert_matches_nova()
    lab.evacuate_server(name)
    assert lab.get_vm(name).hosts == ("cmp2", "cmp1")
    lab.assert_matches_nova()
    assert (lab.get_server_host(name), lab.api.get("/v1/hosts/cmp2").json()["state"]) == (
        "cmp1",
        "down",
    )


def test_stopped_server_consumes_capacity_and_shelved_does_not(lab):
    lab.adopt_hosts()
    name = lab.boot_server(hints=build_boundary_setting("vm"))
    lab.run_action(name, "os-stop", status="SHUTOFF")
    lab.assert_matches_nova()
    assert (lab.get_vm(name).state, sum(lab.get_cores_used().values())) == ("stopped", 1)
    assert get_immobility_reason(lab.get_vm(name).vm, "live") is not None
    assert can_evacuate(lab.get_vm(name).vm)
    lab.run_action(name, "shelve", status="SHELVED_OFFLOADED")
    lab.assert_matches_nova()
    assert (lab.get_vm(name).state, lab.get_cores_used()) == ("shelved", {})
    lab.run_action(name, "unshelve")
    assert (lab.get_vm(name).state, lab.get_vm(name).host) == ("held", lab.get_server_host(name))
    lab.assert_matches_nova()


def test_soft_deleted_server_consumes_capacity(lab):
    name = lab.boot_server()
    lab.site.set_vm_state(name, "soft-delete")
    try:
        assert lab.list_servers() == []
        assert export_fleet(get_cloud_client(lab.service), "vm", "vm").fleet.vms.keys() == {name}
    finally:
        lab.site.set_vm_state(name, "active")


def test_sync_records_forced_boot_and_migration(lab):
    lab.adopt_hosts("cmp1")
    name = lab.boot_server(hints=build_boundary_setting("vm"), availability_zone="nova:cmp3")
    assert lab.get_vm(name) is None
    lab.assert_matches_nova()
    assert (lab.get_vm(name).policy.promised, lab.get_vm(name).isolation) == (True, "unprotected")
    assert lab.api.get("/v1/openstack/status").json()["broken_promises"] == 1
    forced = {"os-migrateLive": {"host": "cmp4", "block_migration": "auto", "force": True}}
    lab.call_nova("POST", f"/servers/{name}/action", forced, version="2.67")
    wait_for_nova(lambda: lab.wait_for_stable_status(name) and lab.get_server_host(name) == "cmp4")
    lab.assert_matches_nova()


def test_outage_allows_evacuation_and_keeps_isolation(lab):
    lab.adopt_hosts("cmp1", "cmp4")
    lab.assign_tier("vm")
    name = lab.boot_server(host="cmp1")
    lab.assert_matches_nova()
    changed_at = datetime.now(UTC).timestamp()
    for _ in range(2):  # The first refresh may have begun before the change.
        wait_for_nova(lambda after=changed_at: lab.site.cache_file.stat().st_mtime > after)
        changed_at = lab.site.cache_file.stat().st_mtime
    lab.stop_service()
    lab.evacuate_server(name)
    assert lab.get_server_host(name) == "cmp4"
    assert "By the cached policy 1 hosts serve it" in lab.read_nova_log()

    lab.site.cache_file.write_text("{")
    lab.boot_server(status="ERROR")
    assert "policy.json cannot be used" in lab.read_nova_log()
    assert "corepair/agents" not in lab.read_nova_log(), "a traceback passed through the plugin"
    lab.site.break_glass_file.touch()
    lab.boot_server()
    assert "BREAK GLASS" in lab.read_nova_log()
    lab.start_service()
    lab.assert_matches_nova()


def test_ledger_uses_nova_timestamps_after_delayed_sync(lab):
    started = datetime.now(UTC)
    lab.adopt_hosts()
    name, brief = (
        lab.boot_server(lab.create_flavor(2)),
        lab.boot_server(availability_zone="nova:cmp1"),
    )
    lab.call_nova("DELETE", f"/servers/{brief}")
    wait_for_nova(lambda: len(lab.list_servers()) == 1)
    lab.assert_matches_nova()
    lab.run_action(name, "os-stop", status="SHUTOFF")
    stopped_by = to_ms(datetime.now(UTC))
    lab.run_action(name, "os-start")
    lab.assert_matches_nova()
    lab.assert_matches_nova()

    def read_entries(vm):
        query = select(ledger.c.state, ledger.c.effective_ms).filter_by(vm_id=vm)
        with lab.service.database.read() as connection:
            return connection.execute(query.order_by(ledger.c.id)).all()

    launched = datetime.fromisoformat(lab.get_server(name)["OS-SRV-USG:launched_at"] + "Z")
    _, running, stopped, restarted = read_entries(name)
    assert (running.state, stopped.state, restarted.state) == ("running", "stopped", "running")
    assert abs(running.effective_ms - to_ms(launched)) < 1000
    assert running.effective_ms < stopped.effective_ms < restarted.effective_ms
    assert stopped.effective_ms < stopped_by + 500
    assert [entry.state for entry in read_entries(brief)] == ["running", "deleted"]
    usage = {u.vm: u for u in read_tenant_usage(lab.service, started, started + timedelta(hours=1))}
    assert (usage[name].vcpus, usage[name].tenant) == (2, lab.project)
    assert 0 < usage[name].hours < 0.2
    reconciled = lab.api.get("/v1/reports/billing/reconciliation/nova").json()
    assert reconciled["matched"] > 0
    assert name not in str(reconciled["discrepancies"])
    # Nova also counts the time that it was stopped.
    strict = lab.api.get("/v1/reports/billing/reconciliation/nova?tolerance_hours=0").json()
    (discrepancy,) = (item for item in strict["discrepancies"] if item["vm"] == name)
    extra_ms = (discrepancy["billed_hours"] - discrepancy["ledger_hours"]) * 3_600_000
    assert discrepancy["kind"] == "hours_differ"
    assert abs(extra_ms - (restarted.effective_ms - stopped.effective_ms)) < 2000


def test_ledger_records_both_resizes_of_an_outage(lab):
    lab.adopt_hosts()
    first, second, third = (lab.create_flavor(vcpus) for vcpus in (1, 4, 2))
    name = lab.boot_server(first)
    lab.assert_matches_nova()
    # With the filter bypassed, only Nova's migration records tell of the intermediate size.
    lab.site.break_glass_file.parent.mkdir(exist_ok=True)
    lab.site.break_glass_file.touch()
    for flavor in second, third:
        lab.run_action(name, "resize", {"flavorRef": flavor}, "VERIFY_RESIZE")
        lab.run_action(name, "confirmResize")
        wait_for_nova(
            lambda: {item["status"] for item in lab.list_migrations(name)} == {"confirmed"}
        )
    lab.assert_matches_nova()
    query = (
        select(ledger.c.vcpus).filter_by(vm_id=name).order_by(ledger.c.effective_ms, ledger.c.id)
    )
    with lab.service.database.read() as connection:
        assert [vcpus for vcpus, _ in groupby(connection.scalars(query))] == [1, 4, 2]
