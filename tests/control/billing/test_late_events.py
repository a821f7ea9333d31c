"""What is billed for the time in which the service or its sync was not running."""

from datetime import timedelta

import pytest

from corepair.control.billing.report import build_statement
from corepair.control.billing.times import Period
from corepair.control.db.tables import from_ms, get_utc_now, to_ms
from corepair.control.inventory.observations import record_deletions
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.scheduling.hold_expiry import expire_holds
from support.billing_driver import get_time_at_hour
from support.simulated_cloud import format_timestamp

HOUR = 3600


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture
def nova(simulated, service):
    simulated.add_host("cmp1")
    return simulated


def set_instance_actions(nova, name, **hours_ago):
    nova.actions[name] = [
        {"action": action, "request_id": action, "start_time": format_timestamp(ago * HOUR)}
        for action, ago in reversed(hours_ago.items())
    ]


def get_hours_by_flavor(service):
    sync_cloud(service)
    report = build_statement(
        service, Period(0, to_ms(get_utc_now() + timedelta(1))), for_operator=True
    )
    return {name: round(figures.hours, 1) for name, figures in report.flavors.items()}


@pytest.mark.parametrize("end", ["stop", "delete"])
def test_resize_is_billed_from_event_time_despite_later_events(nova, service, end):
    name = nova.add_server("cmp1", age=10 * HOUR)
    sync_cloud(service)
    nova.servers[name]["flavor"] |= {"vcpus": 4, "original_name": "m4"}
    set_instance_actions(nova, name, resize=8, **{end: 0})
    nova.update_server(name, vm_state={"stop": "stopped", "delete": "deleted"}[end])
    assert get_hours_by_flavor(service) == {"m1": 2, "m4": 8}


def test_time_between_unshelve_and_stop_is_billed(nova, service):
    name = nova.add_server(None, age=10 * HOUR)
    nova.servers[name]["OS-EXT-STS:vm_state"] = "shelved_offloaded"
    sync_cloud(service)
    set_instance_actions(nova, name, unshelve=8, stop=3)
    nova.update_server(name, vm_state="stopped", host="cmp1")
    assert get_hours_by_flavor(service) == {"m1": 5}


def test_stop_before_first_sync_is_not_billed(nova, service):
    sync_cloud(service)
    name = nova.add_server("cmp1", age=10 * HOUR)
    set_instance_actions(nova, name, stop=8, start=1)
    nova.update_server(name)
    assert get_hours_by_flavor(service) == {"m1": 3}


def test_late_hold_release_does_not_hide_later_usage(billing_driver):
    billing_driver.start_vm("web", hold=True, hold_seconds=HOUR)
    billing_driver.start_vm("db")
    billing_driver.call_api(
        "POST", "/v1/vms/db/resize", {"vcpus": 2, "hold": True, "hold_seconds": HOUR}
    )
    web, db = (billing_driver.call_api("GET", f"/v1/vms/{name}")["id"] for name in ("web", "db"))
    expire_holds(billing_driver.set_clock(10).service)
    billing_driver.observe_vm("web", since=1, vm_id=web)
    with billing_driver.service.store.open_transaction("test") as change:
        record_deletions(change, [(db, from_ms(get_time_at_hour(2)))], change.now)
    assert {name: figures.hours for name, figures in billing_driver.get_vm_figures().items()} == {
        "web": 9,
        "db": 2,
    }
