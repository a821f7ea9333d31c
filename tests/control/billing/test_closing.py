from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal as D

import pytest

from corepair.control.billing.closing import close_period
from corepair.control.billing.report import build_statement
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.times import Period
from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.placement.errors import InputError
from support.billing_driver import build_sample, get_time_at_hour


def close_hours(driver, start, end):
    return close_period(
        driver.service, Period(get_time_at_hour(start), get_time_at_hour(end)), "test"
    )[1]


@pytest.fixture
def closed(billing_driver):
    billing_driver.start_vm("web", 2)
    billing_driver.start_vm("db", 3, "zeta")
    billing_driver.set_clock(30).send_samples(build_sample("db", 0, 20, cpu=9, wait=1))
    close_hours(billing_driver, 0, 24)
    return billing_driver


def test_close_preserves_every_figure(billing_driver):
    billing_driver.start_vm("web", 3)
    billing_driver.start_vm("db", 1, "zeta")
    billing_driver.set_clock(30).send_samples(
        build_sample("web", 0, 9, cpu=5, wait=1, idle=2), build_sample("db", 1, 2, "violated")
    )
    before = billing_driver.get_report(0, 24)
    close_hours(billing_driver, 0, 24)
    after = billing_driver.get_report(0, 24)
    assert after.closed and not before.closed
    assert replace(after, closed=False, closed_periods=[]) == before


def test_late_data_appears_only_as_adjustment(closed):
    before = closed.get_report(0, 24)
    closed.observe_vm("late", since=14, tenant="newcomer")
    closed.send_samples(build_sample("web", 2, 4, "violated"))
    after = closed.get_report(0, 24)
    assert replace(after, adjustments=[]) == before
    changes = [
        (a.vm, a.vcpu_hours, a.charged, a.credit, a.unobserved_hours) for a in after.adjustments
    ]
    assert changes == [("web", 0, 0, D("0.12"), -2), ("late", 10, D("0.30"), 0, 10)]
    assert closed.get_report(0, 24, tenant="acme").adjustments == after.adjustments[:1]
    assert closed.get_report(0, 24, tenant="newcomer").adjustments == after.adjustments[1:]


def test_next_close_carries_each_adjustment_once(closed):
    def list_adjustments(start, end):
        return [(a.vm, a.carried_to, a.charged) for a in closed.get_report(start, end).adjustments]

    closed.observe_vm("late", since=14)
    close_hours(closed, 24, 25)
    carried = [("late", "2026-03-02T00:00:00Z", D("0.30"))]
    assert list_adjustments(0, 24) == list_adjustments(24, 25) == list_adjustments(0, 25) == carried
    closed.observe_vm("later", since=23)
    assert list_adjustments(0, 24) == [*carried, ("later", None, D("0.03"))]
    close_hours(closed, 25, 26)
    assert list_adjustments(25, 26) == [("later", "2026-03-02T01:00:00Z", D("0.03"))] * 2


def test_enclosing_period_uses_frozen_figures(closed):
    closed.observe_vm("late", since=14)
    parts = [closed.get_report(*ends).total.charged for ends in ((0, 24), (24, 744))]
    whole = closed.get_report()
    assert (whole.total.charged, whole.closed, len(whole.adjustments)) == (sum(parts), False, 1)


def test_closed_period_keeps_its_terms(closed, settings):
    before = closed.get_report(0, 24)
    changed = BillingSettings(billing_currency="EUR", billing_unobserved_credit=1)
    service = Service(settings, changed)
    try:
        options = {"for_operator": True, "with_vms": True}
        assert (
            build_statement(service, Period(get_time_at_hour(0), get_time_at_hour(24)), **options)
            == before
        )
        with pytest.raises(InputError, match="was closed in USD"):
            build_statement(service, Period(get_time_at_hour(0), get_time_at_hour(25)), **options)
    finally:
        service.close()


def test_close_rejects_unfinished_or_overlapping_period(closed):
    for ends, code in (((24, 31), "period_not_over"), ((23, 25), "period_overlaps")):
        with pytest.raises(Problem) as refusal:
            close_hours(closed, *ends)
        assert refusal.value.code == code
    assert (
        close_hours(closed, 0, 24),
        close_hours(closed, 24, 25),
        close_hours(closed, -9, 0),
    ) == (
        False,
        True,
        True,
    )
    assert closed.get_report(-9, 25).closed


def test_concurrent_closes_succeed_once(billing_driver):
    billing_driver.start_vm("web")
    billing_driver.set_clock(30)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: close_hours(billing_driver, 0, 24), range(4))) == 1
    assert billing_driver.get_report(0, 24).total.vcpu_hours == 24
