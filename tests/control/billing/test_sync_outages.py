"""The bill is the same whether or not sync was running."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from decimal import Decimal
from itertools import count

import pytest
from msgspec import structs

from corepair.control.agents.reports import record_report
from corepair.control.background_tasks import run_background_tasks
from corepair.control.backup import restore_backup, write_backup
from corepair.control.billing.closing import close_period
from corepair.control.billing.report import build_statement
from corepair.control.billing.spans import update_spans
from corepair.control.billing.times import Period
from corepair.control.db.schema import migrate_database
from corepair.control.db.tables import from_ms
from corepair.control.db.tables.core import tier_assignments
from corepair.control.openstack.nova.client import CloudError
from corepair.control.openstack.sync import cloud_sync as sync_module
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.control.state.records import TenantRecord, TierRecord
from corepair.control.tiers.updates import save_tenant, save_tier
from corepair.placement.model import BUILT_IN_TIERS
from support.agent_reports import build_report
from support.api_requests import assert_ledger_matches_fleet
from support.billing_driver import PRICES, get_time_at_hour
from support.server_lifecycle import FLAVOR_VCPUS, SimulatedServer

HOSTS = ("cmp1", "cmp2", "cmp3")
TENANTS = ("acme", "globex", "initech")


@pytest.fixture
def database_url(request, simulated):
    return request.getfixturevalue(getattr(request, "param", "sqlite_url"))


on_both_databases = pytest.mark.parametrize(
    "database_url", ["sqlite_url", "postgres_url"], indirect=True
)


def set_price(service, name, price):
    with service.store.open_transaction("test") as change:
        save_tier(change, TierRecord(replace(BUILT_IN_TIERS[name], price=Decimal(price))))


def set_tier(service, tenant, tier, lower=False):
    with service.store.open_transaction("test") as change:
        save_tenant(change, TenantRecord(tenant, tier), lower=lower)


@pytest.fixture
def nova(simulated, empty_billing_driver):
    """On the clock of `empty_billing_driver`, at hour 0, with a price on each built-in tier."""
    simulated.clock = lambda: from_ms(empty_billing_driver.now)
    for host in HOSTS:
        simulated.add_host(host, vcpus=256)
    for name, price in PRICES.items():
        set_price(empty_billing_driver.service, name, price)
    return simulated


@pytest.fixture
def run_outage(nova, empty_billing_driver):
    """Returns a function that runs operations by hour, with no sync between hours 0 and 10."""

    def run_operations(operations, first_sync=True):
        server = None
        for hours, operation in operations.items():
            empty_billing_driver.set_clock(hours)
            if operation == "create":
                server = SimulatedServer(nova, "web")
            elif isinstance(operation, str):
                getattr(server, operation)()
            else:
                operation(server)
            if first_sync and hours == 0:
                sync_cloud(empty_billing_driver.service)
        sync_cloud(empty_billing_driver.set_clock(10).service)
        assert_ledger_matches_fleet(empty_billing_driver.service)
        return empty_billing_driver.get_report(0, 10).total

    return run_operations


def resize_to(vcpus):
    def resize_server(server):
        server.resize(vcpus, "cmp2" if vcpus > 2 else "cmp3")
        server.confirm_resize()

    return resize_server


def do_nothing(_):
    pass


@pytest.mark.parametrize("first_sync", [True, False])
@pytest.mark.parametrize(
    ("operations", "expected_vcpu_hours"),
    [
        ({0: do_nothing, 1: "create", 8: "rebuild"}, 9),
        ({0: do_nothing, 1: "create", 4: "shelve_and_offload"}, 3),
        ({0: "create", 2: resize_to(8), 8: resize_to(2)}, 54),
        ({0: "create", 2: "stop", 3: "hard_reboot", 9: "stop"}, 8),
    ],
)
def test_outage_is_billed_as_it_ran(run_outage, operations, expected_vcpu_hours, first_sync):
    assert run_outage(operations, first_sync).vcpu_hours == expected_vcpu_hours


@pytest.mark.parametrize("operation", ["delete", "stop"])
def test_tier_change_does_not_postpone_an_earlier_event(run_outage, service, operation):
    total = run_outage(
        {0: "create", 2: operation, 9: lambda _: set_tier(service, "acme", "process")}
    )
    assert (total.vcpu_hours, total.charged, total.estimated_hours) == (2, Decimal("0.06"), 0)


def test_server_found_late_pays_the_tier_of_each_hour(run_outage, service):
    raise_tier = {6: lambda _: set_tier(service, "acme", "process")}
    total = run_outage({0: do_nothing, 1: "create"} | raise_tier)
    assert total.charged == 5 * Decimal("0.03") + 4 * Decimal("0.05")


@pytest.mark.parametrize("first_sync", [True, False])
def test_unpromised_vm_pays_its_tenants_cheaper_first_tier(run_outage, service, first_sync):
    total = run_outage({0: "create", 6: lambda _: set_tier(service, "acme", "host")}, first_sync)
    assert total.charged == 6 * Decimal("0.03") + 4 * Decimal("0.01")
    assert service.store.read_fleet().vms["web"].boundary == ("vm" if first_sync else "host")


@pytest.mark.parametrize(
    ("tiers", "expected_price"), [(["host"], "0.01"), (["vm", "host"], "0.03")]
)
def test_startup_applies_a_first_tier_from_before_the_upgrade(
    nova, empty_billing_driver, service, tiers, expected_price
):
    SimulatedServer(nova, "web")
    sync_cloud(service)
    for hours, tier in enumerate(tiers, start=1):
        set_tier(empty_billing_driver.set_clock(hours).service, "acme", tier)
    with service.store.open_transaction("test") as change:
        record = change.cache.vms["web"]
        policy = structs.replace(record.policy, billed_boundary=None)
        change.put_vm(structs.replace(record, policy=policy), "tier")
    with run_background_tasks(empty_billing_driver.set_clock(5).service):
        assert service.store.read_fleet().vms["web"].boundary == "vm"
    assert empty_billing_driver.set_clock(10).get_report(5, 10).total.charged == 5 * Decimal(
        expected_price
    )


def test_promised_vm_pays_for_the_boundary_that_it_keeps(run_outage, service):
    set_tier(service, "acme", "process")
    total = run_outage({0: do_nothing, 1: "create", 6: lambda _: set_tier(service, "acme", "host")})
    assert total.charged == 9 * Decimal("0.05")


def test_boundary_that_an_admin_set_is_not_backdated(run_outage, api):
    def raise_boundary(_):
        api.put("/v1/vms/web/boundary", json={"boundary": "process"}).raise_for_status()

    total = run_outage({0: "create", 2: "stop", 3: "start", 6: raise_boundary})
    assert total.charged == 5 * Decimal("0.03") + 4 * Decimal("0.05")


def test_size_that_nova_deleted_is_estimated_everywhere(run_outage, api):
    total = run_outage({0: "create", 2: resize_to(8), 5: resize_to(2), 8: "delete"})
    assert (total.vcpu_hours, total.estimated_hours) == (2 + 3 + 6, 3)
    entries = api.get("/v1/ledger").json()["items"]
    assert [entry["estimated"] for entry in entries] == [False, True, False, False]
    page = api.get("/v1/reports/billing?start=2026-03&format=html").text
    assert "3.00 VM-hours are estimated" in page


def test_filters_hold_gives_a_size_that_nova_deleted(run_outage, api, service):
    def resize_through_filter(server):
        record_report(service, "cmp2", build_report())
        api.post("/v1/adoptions", json={"hosts": ["cmp2"]}).raise_for_status()
        question = {"server": "web", "project": "acme", "vcpus": 4, "memory_mb": 4096}
        question |= {"flavor": "m4", "exists": True, "candidates": {"cell": ["cmp2"]}}
        assert api.post("/v1/openstack/decisions", json=question).json()["held"]
        resize_to(4)(server)

    total = run_outage({0: "create", 2: resize_through_filter, 5: resize_to(2), 8: "delete"})
    assert (total.vcpu_hours, total.estimated_hours) == (2 + 12 + 6, 0)


def test_time_of_an_archived_server_is_estimated(nova, empty_billing_driver, service):
    SimulatedServer(nova, "web")
    sync_cloud(service)
    sync_cloud(empty_billing_driver.set_clock(3).service)
    del nova.servers["web"]
    sync_cloud(empty_billing_driver.set_clock(10).service, full=True)
    total = empty_billing_driver.get_report(0, 12).total
    assert (total.hours, total.estimated_hours) == (10, 7)


@on_both_databases
def test_late_event_adjusts_a_closed_period_and_edits_no_entry(
    nova, empty_billing_driver, service, api
):
    server = SimulatedServer(nova, "web")
    sync_cloud(service)
    empty_billing_driver.set_clock(2)
    server.stop()
    set_tier(empty_billing_driver.set_clock(9).service, "acme", "process")
    close_period(
        empty_billing_driver.set_clock(10).service,
        Period(get_time_at_hour(0), get_time_at_hour(10)),
        "test",
    )
    entries = api.get("/v1/ledger").json()["items"]
    sync_cloud(service)
    sync_cloud(service, full=True)
    statement = empty_billing_driver.get_report(0, 10)
    assert statement.total.vcpu_hours == 10
    assert [(a.vcpu_hours, a.charged) for a in statement.adjustments] == [(-8, Decimal("-0.26"))]
    *unchanged, stop, tier = api.get("/v1/ledger").json()["items"]
    assert unchanged == entries
    assert (stop["correction"], tier["correction"], tier["state"]) == (True, False, "stopped")


@on_both_databases
def test_slow_sync_keeps_the_events_that_a_later_sync_recorded(
    nova, empty_billing_driver, service, monkeypatch
):
    server = SimulatedServer(nova, "web")
    sync_cloud(service)
    read_history = sync_module.ServerReconciler.reconcile_server

    def run_operations(operations):
        for hours, operation in operations.items():
            empty_billing_driver.set_clock(hours)
            operation()

    def read_history_then_sync_again(*arguments):
        monkeypatch.setattr(sync_module.ServerReconciler, "reconcile_server", read_history)
        history = read_history(*arguments)
        run_operations({5: server.stop, 7: server.start, 8: lambda: sync_cloud(service)})
        return history

    monkeypatch.setattr(
        sync_module.ServerReconciler, "reconcile_server", read_history_then_sync_again
    )
    run_operations({2: server.stop, 3: server.start, 4: lambda: sync_cloud(service)})
    sync_cloud(empty_billing_driver.set_clock(10).service)
    assert_ledger_matches_fleet(service)
    assert empty_billing_driver.get_report(0, 10).total.vcpu_hours == 7


@on_both_databases
def test_sync_that_fails_between_batches_is_completed_by_the_next(
    nova, empty_billing_driver, service, api, monkeypatch
):
    servers = [SimulatedServer(nova, name) for name in ("web", "db")]
    sync_cloud(service)
    for hours, operation in {2: "stop", 5: "start"}.items():
        empty_billing_driver.set_clock(hours)
        for server in servers:
            getattr(server, operation)()
    set_tier(empty_billing_driver.set_clock(6).service, "acme", "process")
    read_history, call_counter = sync_module.ServerReconciler.reconcile_server, count(1)

    def fail_second_call(*arguments):
        if next(call_counter) == 2:
            raise CloudError("connection reset")
        return read_history(*arguments)

    monkeypatch.setattr(sync_module, "SERVERS_PER_TRANSACTION", 1)
    monkeypatch.setattr(sync_module.ServerReconciler, "reconcile_server", fail_second_call)
    with pytest.raises(CloudError):
        sync_cloud(empty_billing_driver.set_clock(9).service)
    sync_cloud(empty_billing_driver.set_clock(10).service)
    entries = api.get("/v1/ledger").json()["items"]
    sync_cloud(service, full=True)
    assert api.get("/v1/ledger").json()["items"] == entries
    expected_charge = 2 * (3 * Decimal("0.03") + 4 * Decimal("0.05"))
    assert empty_billing_driver.get_report(0, 10).total.charged == expected_charge


def test_restored_database_bills_the_time_since_its_backup(
    nova, empty_billing_driver, service, postgres, tmp_path
):
    server = SimulatedServer(nova, "web")
    sync_cloud(service)
    empty_billing_driver.set_clock(1)
    server.stop()
    set_tier(empty_billing_driver.set_clock(2).service, "acme", "process")
    write_backup(service.database, tmp_path / "backup")
    empty_billing_driver.set_clock(4)
    server.start()
    sync_cloud(empty_billing_driver.set_clock(10).service)
    with closing(Service(Settings(database=postgres.create_database()))) as restored:
        restored.store.clock = nova.clock
        restore_backup(restored, tmp_path / "backup")
        sync_cloud(restored, full=True)
        assert_ledger_matches_fleet(restored)
        assert read_bill(restored, 10) == read_bill(service, 10)
    assert empty_billing_driver.get_report(0, 10).total.charged == Decimal("0.03") + 6 * Decimal(
        "0.05"
    )


def test_hold_that_a_migration_confirmed_is_billed_from_the_launch(run_outage, api, service):
    def request_decision(host, exists):
        record_report(service, host, build_report())
        api.post("/v1/adoptions", json={"hosts": [host]}).raise_for_status()
        question = {"server": "web", "project": "acme", "vcpus": 1, "memory_mb": 1024}
        question |= {"flavor": "m1", "exists": exists, "candidates": {"cell": [host]}}
        assert api.post("/v1/openstack/decisions", json=question).json()["held"]

    def migrate_through_filter(server):
        request_decision("cmp2", exists=True)
        server.live_migrate("cmp2")

    operations = {0: do_nothing, 0.99: lambda _: request_decision("cmp1", exists=False)}
    assert run_outage(operations | {1: "create", 1.05: migrate_through_filter}).vcpu_hours == 9


def test_old_reboot_does_not_reprice_time_that_was_synced(nova, empty_billing_driver, service, api):
    """The tier history lacks changes of the default tier from before schema 0008."""
    server = SimulatedServer(nova, "web")
    sync_cloud(service)
    empty_billing_driver.set_clock(1)
    server.hard_reboot()
    sync_cloud(empty_billing_driver.set_clock(5).service)
    with service.database.write() as connection:
        row = {"effective_ms": get_time_at_hour(5), "tier": "process", "lower_vms": False}
        connection.execute(tier_assignments.delete())
        connection.execute(tier_assignments.insert(), row)
    empty_billing_driver.set_clock(6)
    server.stop()
    sync_cloud(empty_billing_driver.set_clock(10).service)
    assert empty_billing_driver.get_report(0, 10).total.charged == 6 * Decimal("0.03")


def test_flavor_is_found_if_database_keys_increase_by_three(run_outage, nova):
    """As on a Galera cluster of three nodes."""

    def multiply_keys(_):
        for migration in nova.migrations:
            migration["old_instance_type_id"] *= 3
            migration["new_instance_type_id"] *= 3

    total = run_outage({0: "create", 2: resize_to(8), 8: resize_to(2), 9: multiply_keys})
    assert (total.vcpu_hours, total.estimated_hours) == (54, 6)


def test_backdated_observation_is_priced_by_the_tier_of_its_time(billing_driver):
    billing_driver.set_clock(6).put_tenant("acme", "process")
    vm = {"name": "web", "tenant": "acme", "vcpus": 1, "memory_mb": 1024, "host": "cmp-1"}
    observation = vm | {"effective_at": "2026-03-01T01:00:00Z"}
    billing_driver.set_clock(10).call_api("POST", "/v1/observations", {"vms": [observation]})
    assert billing_driver.get_report().total.charged == 5 * Decimal("0.03") + 4 * Decimal("0.05")


def test_full_sync_reads_no_history_if_nothing_changed(nova, empty_billing_driver, service):
    for index in range(5):
        SimulatedServer(nova, f"vm{index}").stop()
    for hours in (1, 2):
        nova.requests.clear()
        sync_cloud(empty_billing_driver.set_clock(hours).service, full=True)
    assert not [line for line in nova.requests if "actions" in line or "migrations" in line]


def run_random_operation(server, rng):
    host = rng.choice(HOSTS)
    common = [
        server.hard_reboot,
        server.rebuild,
        server.shelve,
        server.shelve_and_offload,
        lambda: server.evacuate(host, stop=rng.random() < 0.5),
        *[lambda: server.resize(rng.choice(FLAVOR_VCPUS), host)] * 4,
    ]
    operations = {
        "active": [*common, server.stop, server.pause, lambda: server.live_migrate(host)],
        "stopped": [*common, server.start, server.start],
        "paused": [server.unpause, server.hard_reboot, lambda: server.live_migrate(host)],
        "resized": [server.confirm_resize, server.confirm_resize, server.revert_resize],
        "shelved": [server.offload, server.offload_periodically, lambda: server.unshelve(host)],
        "shelved_offloaded": [lambda: server.unshelve(host)],
    }[server.vm_state]
    (server.delete if rng.random() < 0.04 else rng.choice(operations))()


def read_bill(service, hours):
    """For each VM, its vCPU-hours and charge by tier and flavor; its hours; those estimated."""
    period = Period(get_time_at_hour(0), get_time_at_hour(hours))
    bill, running_hours, estimated_hours = {}, Counter(), Counter()
    for line in build_statement(service, period, for_operator=True, with_vms=True).vms:
        if line.figures.estimated_hours:
            estimated_hours[line.vm] += line.figures.estimated_hours
        if line.figures.hours:
            running_hours[line.vm, line.tier] += line.figures.hours
            amounts = line.figures.vcpu_hours, line.figures.charged
            bill.setdefault(line.vm, {})[line.tier, line.flavor] = amounts
    return bill, running_hours, estimated_hours


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_bill_the_same_with_sync_outages(
    nova, empty_billing_driver, service, tmp_path, seed
):
    rng, hour_count = random.Random(seed), 24
    servers, expected_vcpu_hours, outage_end = [], Counter(), 0
    with closing(Service(Settings(database=f"sqlite:///{tmp_path}/outages"))) as interrupted:
        migrate_database(interrupted.database)
        interrupted.store.clock = nova.clock
        for name, price in PRICES.items():
            set_price(interrupted, name, price)
        sync_cloud(interrupted)
        for hours in range(hour_count):
            empty_billing_driver.set_clock(hours)
            for server in servers:
                if server.vm_state != "deleted" and rng.random() < 0.5:
                    run_random_operation(server, rng)
            host, tenant = rng.choice(HOSTS), rng.choice(TENANTS)
            servers.append(SimulatedServer(nova, f"vm{hours}", host, rng.choice((1, 2)), tenant))
            expected_vcpu_hours.update({s.name: s.vcpus for s in servers if s.is_running})
            sync_cloud(service)
            if hours >= outage_end:
                sync_cloud(interrupted, full=rng.random() < 0.2)
                update_spans(interrupted.database)
                outage_end = hours + rng.randint(1, 12)
            empty_billing_driver.set_clock(hours + 0.5)
            tier, lower, draw = rng.choice(list(PRICES)), rng.random() < 0.4, rng.random()
            for target_service in (service, interrupted):
                if draw < 0.4:
                    set_tier(target_service, tenant, tier if draw < 0.35 else None, lower)
                elif draw < 0.6:
                    set_price(target_service, tier, f"{draw / 10:.3f}")
        empty_billing_driver.set_clock(hour_count)
        sync_cloud(interrupted)
        assert_ledger_matches_fleet(interrupted)
        bill, running_hours, estimated_hours = read_bill(interrupted, hour_count)
    expected_bill, expected_running_hours, estimated_without_outage = read_bill(service, hour_count)
    assert not estimated_without_outage
    assert expected_vcpu_hours == {
        vm: sum(vcpu_hours for vcpu_hours, _ in lines.values())
        for vm, lines in expected_bill.items()
    }
    # Only a resize can lose a fact, and only with the deleted server's migration records.
    resized_vms = {m["instance_uuid"] for m in nova.migrations if m["migration_type"] == "resize"}
    assert estimated_hours.keys() <= resized_vms
    assert running_hours == expected_running_hours
    for server in servers:
        if server.name in estimated_hours and server.vm_state == "deleted":
            vcpu_hours = sum(vcpu_hours for vcpu_hours, _ in bill[server.name].values())
            max_error = estimated_hours[server.name] * (max(FLAVOR_VCPUS) - min(FLAVOR_VCPUS))
            assert abs(vcpu_hours - expected_vcpu_hours[server.name]) <= max_error, server.name
        else:
            assert bill[server.name] == expected_bill[server.name], server.name
