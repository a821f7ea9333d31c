from datetime import datetime
from decimal import Decimal as D
from zoneinfo import ZoneInfo

import pytest

from corepair.control.billing import metering, spans
from corepair.control.billing.report import build_statement, resolve_period
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.times import HOUR_MS
from corepair.control.db.tables import to_ms
from support.api_requests import build_host_entry
from support.billing_driver import MARCH, build_sample


def test_running_vm_is_charged_per_vcpu(billing_driver):
    billing_driver.set_clock(1).start_vm("web", 3)
    billing_driver.set_clock(11).set_vm_state("web", "stopped")
    billing_driver.set_clock(15).set_vm_state("web", "running")
    billing_driver.set_clock(17).delete_vm("web")
    acme = billing_driver.set_clock(30).get_report().tenants["acme"]
    assert (acme.hours, acme.vcpu_hours, acme.charged, acme.due) == (12, 36, D("1.08"), D("1.08"))
    assert (acme.core_hours, acme.stranded_thread_hours) == (32, 16)


def test_hold_allocates_capacity_without_charge(billing_driver):
    billing_driver.start_vm("web", 2, hold=True, hold_seconds=86400)
    billing_driver.set_clock(2).call_api("POST", "/v1/vms/web/confirm")
    total = billing_driver.set_clock(5).get_report().total
    assert (total.vcpu_hours, total.core_hours) == (6, 5)


def test_future_time_is_not_charged(billing_driver):
    billing_driver.start_vm("web")
    assert billing_driver.set_clock(2).get_report().total.vcpu_hours == 2
    assert billing_driver.get_report(10, 20).tenants == {}


def test_later_price_or_flavor_does_not_change_past_reports(billing_driver):
    billing_driver.start_vm("web", 2, flavor="small")
    before = billing_driver.set_clock(10).get_report(0, 10)
    billing_driver.put_tier("vm", "vm", "0.10")
    billing_driver.set_clock(12).call_api(
        "POST", "/v1/vms/web/resize", {"vcpus": 4, "flavor": "large"}
    )
    assert billing_driver.set_clock(20).get_report(0, 10) == before
    flavors = billing_driver.get_report().flavors
    assert (flavors["small"].charged, flavors["large"].charged) == (D("1.00"), D("3.20"))


def test_migration_bills_once_and_allocates_twice(billing_driver):
    billing_driver.start_vm("web", 2)
    billing_driver.set_clock(4).call_api("POST", "/v1/vms/web/move", {"candidates": ["cmp-2"]})
    billing_driver.set_clock(5).call_api("POST", "/v1/vms/web/confirm")
    report = billing_driver.set_clock(10).get_report()
    assert (report.total.vcpu_hours, report.total.charged) == (20, D("0.60"))
    assert {
        name: (figures.hours, figures.core_hours) for name, figures in report.hosts.items()
    } == {
        "cmp-1": (5, 5),
        "cmp-2": (5, 6),
    }


def test_pending_resize_allocates_larger_size_and_bills_old_size(billing_driver):
    billing_driver.start_vm("web", 2)
    billing_driver.call_api(
        "POST", "/v1/vms/web/resize", {"vcpus": 8, "hold": True, "hold_seconds": 86400}
    )
    total = billing_driver.set_clock(1).get_report().total
    assert (total.vcpu_hours, total.core_hours) == (2, 4)


def test_stronger_boundary_is_billed_at_its_own_price(billing_driver):
    billing_driver.put_tier("bulk", "tenant", "0.015")
    billing_driver.put_tenant("acme", "bulk")
    billing_driver.start_vm("plain")
    billing_driver.start_vm("strict", boundary="process")
    billing_driver.set_clock(10).put_tenant("acme", "vm")
    charged = {
        (vm.vm, vm.tier): vm.figures.charged for vm in billing_driver.set_clock(20).get_report().vms
    }
    assert charged == {
        ("plain", "bulk"): D("0.15"),
        ("plain", "vm"): D("0.30"),
        ("strict", "process"): D("1.00"),
    }


def test_unpriced_stronger_boundary_is_still_charged(billing_driver):
    billing_driver.put_tier("process", "process", None)
    billing_driver.start_vm("strict", boundary="process")
    billing_driver.set_clock(10).put_tier("process", "process", "1")
    assert billing_driver.set_clock(11).get_report().tiers["process"].charged == D("1.30")


def test_migration_after_tier_boundary_change_keeps_price(billing_driver):
    billing_driver.put_tier("gold", "vm", "1")
    billing_driver.put_tenant("acme", "gold")
    billing_driver.start_vm("stays")
    billing_driver.start_vm("moves")
    billing_driver.set_clock(1).put_tier("gold", "tenant", "0.5")
    billing_driver.call_api("POST", "/v1/vms/moves/move", {"candidates": ["cmp-2"]})
    billing_driver.call_api("POST", "/v1/vms/moves/confirm")
    charged = {
        (vm.vm, vm.tier): vm.figures.charged for vm in billing_driver.set_clock(2).get_report().vms
    }
    assert charged == {
        (vm, tier): amount
        for vm in ("stays", "moves")
        for tier, amount in (("gold", 1), ("vm", D("0.03")))
    }


def test_report_is_independent_of_host_batch_size(billing_driver, monkeypatch):
    billing_driver.start_vm("web", 3)
    billing_driver.start_vm("db", 1, "zeta", on="cmp-2")
    billing_driver.set_clock(1).call_api("POST", "/v1/vms/web/move", {"candidates": ["cmp-2"]})
    billing_driver.set_clock(2).call_api("POST", "/v1/vms/web/confirm")
    billing_driver.set_clock(4).send_samples(
        build_sample("web", 2, 3, cpu=1), build_sample("db", 0, 3, "violated"), host="cmp-2"
    )
    billing_driver.roll_up()
    together = billing_driver.get_report()
    monkeypatch.setattr(metering, "HOST_BATCH_SIZE", 1)
    assert billing_driver.get_report() == together


def test_hours_without_price_are_reported_as_unpriced(billing_driver):
    billing_driver.put_tier("vm", "vm", None)
    billing_driver.start_vm("web")
    billing_driver.set_clock(3).put_tier("vm", "vm", "1")
    total = billing_driver.set_clock(5).get_report().total
    assert (total.vcpu_hours, total.unpriced_vcpu_hours, total.charged) == (5, 3, 2)


def test_colocated_vms_change_cost_but_not_charge(billing_driver):
    for tenant in ("acme", "zeta"):
        billing_driver.put_tenant(tenant, "host")
    billing_driver.start_vm("mine")
    billing_driver.set_clock(4).start_vm("theirs", tenant="zeta")
    billing_driver.start_vm("even", 2, tenant="zeta")
    vms = billing_driver.set_clock(10).get_vm_figures()
    assert (vms["mine"].charged, vms["mine"].core_hours) == (D("0.10"), 4 + 3)
    assert (vms["even"].core_hours, vms["even"].stranded_thread_hours) == (6, 0)
    assert (
        billing_driver.get_report(tenant="acme").tenants["acme"]
        == billing_driver.get_report().tenants["acme"]
    )


def test_cost_uses_host_version_in_effect(empty_billing_driver):
    driver = empty_billing_driver.load_hosts_and_tiers(build_host_entry("cmp-1"))
    driver.start_vm("web", 2)
    driver.set_clock(3).load_hosts_and_tiers(build_host_entry("cmp-1", boundary="process"))
    assert driver.set_clock(5).get_report().total.core_hours == 3 * 1 + 2 * 2


def test_unprofitable_offer_has_negative_margin(empty_billing_driver):
    driver = empty_billing_driver.load_hosts_and_tiers(
        build_host_entry("cmp-1"), build_host_entry("cmp-2", cpu_ratio=2)
    )
    driver.start_vm("odd", 1, flavor="tiny")
    driver.start_vm("even", 2, flavor="small")
    driver.start_vm("crowded", 1, on="cmp-2", flavor="cheap")
    offers = driver.set_clock(100).get_report(core_hour_cost=D("0.04")).offers
    assert {offer.flavor: offer.figures.margin for offer in offers} == {
        "tiny": -1,
        "small": 2,
        "cheap": 1,
    }


def test_vm_is_billed_from_event_time_not_observation_time(billing_driver):
    assert billing_driver.set_clock(10).get_report().tenants == {}
    billing_driver.observe_vm("web", since=2)
    assert billing_driver.get_report().total.vcpu_hours == 8


def test_tenants_with_same_vm_name_are_billed_separately(billing_driver):
    billing_driver.start_vm("web", 1, "acme")
    billing_driver.start_vm("web", 2, "zeta")
    billing_driver.set_clock(1).send_samples(build_sample("web", 0, 1, cpu=0.5))
    tenants = billing_driver.get_report().tenants
    assert (tenants["acme"].vcpu_hours, tenants["acme"].cpu_hours) == (1, 0.5)
    assert (tenants["zeta"].vcpu_hours, tenants["zeta"].cpu_hours) == (2, None)


def test_reports_are_additive_across_resize_and_dst_change(billing_driver):
    def to_paris_hours(*moment):
        return (to_ms(datetime(*moment, tzinfo=ZoneInfo("Europe/Paris"))) - MARCH) / HOUR_MS

    billing_driver.put_tier("vm", "vm", "0.0333333")
    billing_driver.start_vm("web", 3)
    billing_driver.set_clock(to_paris_hours(2026, 3, 29, 3, 30)).call_api(
        "POST", "/v1/vms/web/resize", {"vcpus": 5}
    )
    billing_driver.set_clock(800)
    a, b, c = "2026-03-29", "2026-03-29T03:07:11.123", "2026-03-30"
    first, second, whole = (
        build_statement(
            billing_driver.service,
            resolve_period(billing_driver.service, *ends, "Europe/Paris"),
            for_operator=True,
        ).total
        for ends in ((a, b), (b, c), (a, c))
    )
    assert (whole.hours, whole.vcpu_hours) == (23, 2.5 * 3 + 20.5 * 5)
    assert first.charged + second.charged == whole.charged
    assert first.core_hours + second.core_hours == pytest.approx(whole.core_hours, abs=1e-12)


def test_report_is_independent_of_ledger_batch_size(billing_driver, monkeypatch):
    monkeypatch.setattr(spans, "ENTRIES_PER_TRANSACTION", 2)
    billing_driver.start_vm("web", 2)
    billing_driver.start_vm("brief")
    billing_driver.delete_vm("brief")
    billing_driver.set_clock(1).call_api("POST", "/v1/vms/web/move", {"candidates": ["cmp-2"]})
    billing_driver.set_clock(2).call_api("POST", "/v1/vms/web/abort")
    billing_driver.set_clock(3).delete_vm("web")
    assert {
        vm: (f.hours, f.core_hours)
        for vm, f in billing_driver.set_clock(9).get_vm_figures().items()
    } == {"web": (3, 4)}


@pytest.mark.parametrize(
    "area_settings",
    [[BillingSettings(billing_also_billable=["stopped"], billing_currency_places=0)]],
)
def test_settings_control_billable_states_and_rounding(billing_driver):
    billing_driver.start_vm("web")
    billing_driver.set_clock(10).set_vm_state("web", "stopped")
    acme = billing_driver.set_clock(50).get_report().tenants["acme"]
    assert (acme.charged, str(acme.due), acme.unobserved_hours) == (D("1.5"), "2", 10)
