import io
import random
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from corepair.control.billing.bills import BilledItem, read_bill
from corepair.control.billing.closing import close_period
from corepair.control.billing.reconcile import reconcile_bill
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.times import Period
from corepair.control.openstack.nova.records import ServerUsage
from corepair.control.service import Service
from corepair.placement.errors import InputError
from support.api_requests import build_host_entry
from support.billing_driver import get_time_at_hour

DAY = Period(get_time_at_hour(0), get_time_at_hour(24))


def list_discrepancies(driver, bill, **options):
    if isinstance(bill, str):
        bill = read_bill(bill.encode(), "bill.csv", DAY, UTC)
    result = reconcile_bill(driver.service, DAY, bill, "bill.csv", **options)
    return sorted((discrepancy.vm, discrepancy.kind) for discrepancy in result.discrepancies)


def test_reconcile_finds_every_injected_discrepancy_and_none_in_correct_bill(empty_billing_driver):
    driver, rng, clean = (
        empty_billing_driver.load_hosts_and_tiers(build_host_entry("cmp-1", 200)),
        random.Random(3),
        [],
    )
    for number, start in enumerate(sorted(rng.uniform(0, 20) for _ in range(30))):
        name, vcpus, tenant = f"vm-{number}", rng.randint(1, 4), rng.choice("abc")
        driver.set_clock(start).start_vm(name, vcpus, tenant, flavor=f"c{vcpus}")
        hours, amount = round(24 - start, 2), round(Decimal((24 - start) * vcpus * 0.03), 2)
        clean.append(BilledItem(name, hours, tenant, None, vcpus, 1024, f"c{vcpus}", "vm", amount))
    driver.set_clock(30)
    assert list_discrepancies(driver, clean) == []
    plants = [
        ("running_not_billed", lambda item: []),
        ("hours_differ", lambda item: [item, item]),
        ("hours_differ", lambda item: [replace(item, hours=item.hours - 0.2)]),
        ("wrong_size", lambda item: [replace(item, vcpus=item.vcpus + 1)]),
        ("wrong_size", lambda item: [replace(item, memory_mb=2048)]),
        ("wrong_size", lambda item: [replace(item, flavor="huge")]),
        ("wrong_tier", lambda item: [replace(item, tier="process")]),
        ("wrong_tenant", lambda item: [replace(item, tenant="z")]),
        ("amount_differs", lambda item: [replace(item, amount=item.amount + Decimal("0.05"))]),
    ]
    rng.shuffle(clean)
    bill, expected = (
        [BilledItem("ghost", 1), *clean[len(plants) :]],
        [("ghost", "billed_not_running")],
    )
    for (kind, plant), item in zip(plants, clean, strict=False):
        bill += plant(item)
        expected.append((item.vm, kind))
    assert list_discrepancies(driver, bill) == sorted(expected)


def test_resized_vm_must_be_billed_per_size(billing_driver):
    billing_driver.start_vm("web", 2)
    billing_driver.set_clock(10).call_api("POST", "/v1/vms/web/resize", {"vcpus": 4})
    billing_driver.set_clock(30)
    assert list_discrepancies(billing_driver, "vm,vcpus,hours\nweb,2,10\nWEB,4,14\nTotal,,24") == []
    assert list_discrepancies(billing_driver, "vm,vcpus,hours\nweb,4,24") == [("web", "wrong_size")]
    assert list_discrepancies(billing_driver, "vm,vcpu_hours\nweb,76") == []
    assert list_discrepancies(billing_driver, "vm,vcpu_hours\nweb,75") == [("web", "hours_differ")]
    assert list_discrepancies(billing_driver, "vm,vcpu_hours\nweb,75", tolerance_hours=0.5) == []


def test_shared_vm_name_is_matched_by_tenant(billing_driver):
    billing_driver.start_vm("web", tenant="acme")
    billing_driver.set_clock(4).start_vm("web", tenant="zeta")
    billing_driver.set_clock(30)
    assert list_discrepancies(billing_driver, "vm,tenant,hours\nweb,zeta,20\nweb,acme,24") == []
    assert (
        list_discrepancies(billing_driver, "vm,tenant,hours\nweb,zeta,24\nweb,acme,20")
        == [("web", "hours_differ")] * 2
    )


def test_name_matching_normalizes_spaces_and_accents(billing_driver):
    billing_driver.start_vm("web 1", tenant="M\u00fcller")
    assert (
        list_discrepancies(
            billing_driver.set_clock(30), "vm,tenant,hours\nweb\u00a01,Mu\u0308ller,24"
        )
        == []
    )


def test_stopped_vm_on_bill_is_billed_not_running(billing_driver):
    billing_driver.start_vm("web")
    billing_driver.set_vm_state("web", "stopped")
    (only,) = reconcile_bill(
        billing_driver.set_clock(30).service, DAY, [BilledItem("web", 24)], "x"
    ).discrepancies
    assert only.kind == "billed_not_running"
    assert "24.00 h in states that are not billed" in only.detail


def test_nova_usage_is_requested_until_now_and_reconciled(billing_driver, monkeypatch):
    def tenant_usage(service, start, end):
        hours = (end - start).total_seconds() / 3600
        sizes = {"plain": 1, "resized": 2}
        return [ServerUsage(vm, "acme", vcpus, 1024, "", hours) for vm, vcpus in sizes.items()]

    monkeypatch.setattr("corepair.control.billing.reconcile.read_tenant_usage", tenant_usage)
    billing_driver.start_vm("plain", flavor="gone")
    billing_driver.start_vm("resized")
    billing_driver.set_clock(4).call_api("POST", "/v1/vms/resized/resize", {"vcpus": 2})
    result = billing_driver.set_clock(10).call_api("GET", "/v1/reports/billing/reconciliation/nova")
    assert result["matched"] == 1
    assert [discrepancy["detail"] for discrepancy in result["discrepancies"]] == [
        "billed as 2 vCPU, ran as 1 vCPU for 4.00 h and 2 vCPU for 6.00 h"
    ]


def test_row_without_end_is_billed_until_now(billing_driver):
    billing_driver.start_vm("web")
    bill = "vm,start\nweb,1 Mar 2026"
    result = (
        billing_driver.set_clock(10)
        .api.post("/v1/reports/billing/reconciliation", content=bill)
        .json()
    )
    assert (result["matched"], result["discrepancies"]) == (1, [])


def test_closed_period_is_reconciled_with_frozen_terms(billing_driver, settings):
    billing_driver.start_vm("web")
    billing_driver.set_clock(10).set_vm_state("web", "stopped")
    close_period(billing_driver.set_clock(30).service, DAY, "test")
    with closing(Service(settings, BillingSettings(billing_also_billable=["stopped"]))) as later:
        assert reconcile_bill(later, DAY, [BilledItem("web", 10)], "x").matched == 1


def test_result_lists_compared_columns(billing_driver):
    bill = read_bill(b"name,state,hours,teir\nweb,active,1,vm", "bill.csv", DAY, UTC)
    assert reconcile_bill(billing_driver.service, DAY, bill, "bill.csv").compared == ["vm", "hours"]


def test_row_dates_yield_hours_within_period():
    text = "March\n\nInstance ID;From;To\na;2026-02-20;2026-03-01 06:30\n"
    text += "b;2026-03-01T20:00Z;\nc;2026-03-02;"
    bill = read_bill(text.encode("utf-8-sig"), "bill.csv", DAY, UTC)
    assert [(item.vm, item.hours) for item in bill] == [("a", 6.5), ("b", 4)]


def test_workbook_date_cells_are_parsed():
    from openpyxl import Workbook

    workbook, file = Workbook(), io.BytesIO()
    workbook.active.append(["VM", "Start"])
    workbook.active.append([101, datetime(2026, 3, 1, 21)])  # noqa: DTZ001
    workbook.save(file)
    assert read_bill(file.getvalue(), "bill.xlsx", DAY, UTC) == [BilledItem("101", 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vm,start\nweb,03/04/2026", "line 2: start '03/04/2026' is ambiguous"),
        ("vm,tier\nweb,vm", "no header row with vm, and hours, vcpu_hours or start"),
        ("vm,hours\nweb,", "line 2: gives no hours"),
        ("vm,hours\nweb,1e400", "line 2: hours"),
        ("vm,start,end\nweb,2026-03-02,2026-03-01", "line 2: end is before start"),
    ],
)
def test_invalid_bill_is_rejected_with_line(text, message):
    with pytest.raises(InputError, match=message):
        read_bill(text.encode(), "bill.csv", DAY, UTC)
