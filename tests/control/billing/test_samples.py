import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal as D
from itertools import pairwise

import pytest
from sqlalchemy import select

from corepair.control.billing.ingest import decode_recent_records
from corepair.control.billing.retention import expire_oldest_day
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.streams import MAX_GAPS, Stream
from corepair.control.billing.times import DAY_MS, parse_zone
from corepair.control.db.tables.billing import recent_samples, sample_days
from corepair.placement.errors import InputError
from support.api_requests import build_host_entry
from support.billing_driver import build_sample, get_time_at_hour


@pytest.fixture
def web(billing_driver):
    billing_driver.start_vm("web", 2)
    return billing_driver


def get_isolation_hours(figures):
    return figures.verified_hours, figures.violated_hours, figures.unobserved_hours


def test_missing_samples_are_reported_as_unobserved(web):
    total = web.set_clock(10).get_report().total
    assert get_isolation_hours(total) == (0, 0, 10)
    assert (total.cpu_hours, total.forced_idle_hours, total.delivered_share) == (None, None, None)
    web.send_samples(build_sample("web", 0, 4, cpu=3, wait=1))
    total = web.get_report().total
    assert get_isolation_hours(total) == (4, 0, 6)
    assert (total.delivered_share, total.measured_share) == (0.75, 0.4)
    assert total.forced_idle_hours is None


def test_violated_time_is_credited_at_historical_price(web):
    web.set_clock(3).put_tier("vm", "vm", "1")
    web.set_clock(10).send_samples(
        build_sample("web", 0, 2), build_sample("web", 2, 4, "violated"), build_sample("web", 4, 9)
    )
    total = web.get_report().total
    assert (get_isolation_hours(total), total.credit) == ((7, 2, 1), D("2.06"))
    assert total.due == total.charged - total.credit


@pytest.mark.parametrize(
    "area_settings",
    [[BillingSettings(billing_violated_credit="0.5", billing_unobserved_credit="0.1")]],
)
def test_settings_control_credits(web):
    web.set_clock(10).send_samples(build_sample("web", 0, 2), build_sample("web", 2, 4, "violated"))
    assert web.get_report().total.credit == D("0.06") * (2 * D("0.5") + 6 * D("0.1"))


def test_isolation_is_evaluated_against_billed_boundary(empty_billing_driver):
    sound = (build_host_entry(name, smt_leaks=False) for name in ("cmp-2", "cmp-3"))
    driver = empty_billing_driver.load_hosts_and_tiers(build_host_entry("cmp-1", 16), *sound)
    driver.put_tenant("open", "host")
    for name in ("weaker", "stronger", "unprotected"):
        driver.start_vm(name)
    driver.start_vm("unpaired", 2, paired=True)
    driver.start_vm("alone", 2, on="cmp-3", paired=True)
    driver.start_vm("no promise", tenant="open")
    driver.start_vm("leaking", on="cmp-2", boundary="process")
    driver.load_hosts_and_tiers(build_host_entry("cmp-2", smt_leaks=True))
    driver.set_clock(1).send_samples(
        build_sample("weaker", 0, 1, boundary="tenant"),
        build_sample("stronger", 0, 1, boundary="process"),
        build_sample("unprotected", 0, 1, "unprotected"),
        build_sample("unpaired", 0, 1),
        build_sample("no promise", 0, 1, "unprotected"),
    )
    driver.send_samples(build_sample("alone", 0, 1, boundary="process"), host="cmp-3")
    driver.send_samples(build_sample("leaking", 0, 1, boundary="process"), host="cmp-2")
    assert {
        name: get_isolation_hours(figures) for name, figures in driver.get_vm_figures().items()
    } == {
        **dict.fromkeys(("weaker", "unprotected", "unpaired", "leaking"), (0, 1, 0)),
        **dict.fromkeys(("stronger", "alone"), (1, 0, 0)),
        "no promise": (0, 0, 0),
    }


@pytest.mark.parametrize("area_settings", [[BillingSettings(billing_unobserved_credit=1)]])
def test_unadopted_host_credits_only_promised_vms(billing_driver):
    billing_driver.start_vm("default")
    billing_driver.start_vm("promised", boundary="vm")
    billing_driver.call_api("DELETE", "/v1/hosts/cmp-1/adoption")
    billing_driver.set_clock(4).call_api(
        "POST", "/v1/adoptions", {"hosts": ["cmp-1"], "override": True}
    )
    billing_driver.set_clock(5).send_samples(
        *(build_sample(vm, 1, 5, "unprotected") for vm in ("default", "promised"))
    )
    assert {
        vm: (entry.unprotected_hours, *get_isolation_hours(entry), entry.charged, entry.credit)
        for vm, entry in billing_driver.get_vm_figures().items()
    } == {
        "default": (3, 0, 1, 1, D("0.15"), D("0.03")),
        "promised": (0, 0, 4, 1, D("0.15"), D("0.15")),
    }


def test_sample_from_other_host_is_ignored(web):
    web.set_clock(1).send_samples(build_sample("web", 0, 1, cpu=1), host="cmp-2")
    assert get_isolation_hours(web.get_report().total) == (0, 0, 1)


def test_samples_count_only_while_vm_runs(web):
    web.set_clock(5).set_vm_state("web", "stopped")
    web.set_clock(30).send_samples(
        build_sample("web", 0, 5, cpu=5), build_sample("web", 5, 24, cpu=1)
    )
    web.roll_up()
    total = web.get_report().total
    assert (total.cpu_hours, get_isolation_hours(total)) == (5, (5, 0, 0))


def test_duplicate_late_and_out_of_order_batches_count_once(web):
    batches = [
        (n + 1, build_sample("web", n / 4, (n + 1) / 4, cpu=0.125, wait=0)) for n in range(12)
    ]
    arrivals = random.Random(1).sample(batches * 2, 24)
    stored = 0
    for step, (sequence, entry) in enumerate(arrivals):
        stored += web.set_clock(3 + step).send_samples(entry, sequence=sequence)
        web.roll_up()
    total = web.get_report(0, 3).total
    assert (stored, total.cpu_hours, get_isolation_hours(total)) == (12, 1.5, (3, 0, 0))


def test_concurrent_duplicate_batches_and_roll_ups_count_once(web):
    def send_batch(number):
        sequence = number // 3
        stored = web.send_samples(
            build_sample("web", sequence, sequence + 1, cpu=1), sequence=sequence + 1
        )
        web.roll_up()
        return stored

    web.set_clock(20)
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(send_batch, range(30))) == 10
    assert web.get_report().total.cpu_hours == 10


def test_counter_reset_leaves_interval_unmeasured(web):
    web.set_clock(3).send_samples(
        build_sample("web", 0, 1, cpu=1, wait=0),
        build_sample("web", 1, 2),
        build_sample("web", 2, 3, cpu=1, wait=2),
    )
    total = web.get_report().total
    assert (total.cpu_hours, total.delivered_share, total.measured_share) == (2, 0.5, 2 / 3)
    assert total.verified_hours == 3


def test_agent_restart_resets_sequence_and_overlap_counts_once(web):
    web.set_clock(2).send_samples(build_sample("web", 0, 2, cpu=1), stream="first", sequence=1)
    web.set_clock(4).send_samples(
        build_sample("web", 1.5, 4, "violated", cpu=1), stream="second", sequence=1
    )
    total = web.get_report().total
    assert (get_isolation_hours(total), total.cpu_hours) == ((1.5, 2.5, 0), 2)


@pytest.mark.parametrize("skew", [-5000, 7])
def test_clock_skew_is_corrected(web, skew):
    web.set_clock(5).send_samples(
        build_sample("web", 1 + skew, 2 + skew, "violated"), skew_hours=skew
    )
    assert get_isolation_hours(web.get_report(1, 2).total) == (0, 1, 0)


def test_clock_offset_ignores_one_slow_request_and_follows_drift():
    stream, offsets = Stream(), []
    for step, skew in enumerate([40, 900, 25_000, 300, -9_000, -9_100, -8_500]):
        stream.update_clock_offset(step * 60_000 - skew, step * 60_000)
        offsets.append(stream.offset_ms)
    assert offsets == [0, 0, 0, 0, 0, -9_100, -9_100]


def test_stream_with_many_gaps_stays_bounded_and_rejects_duplicates():
    stream, odd = Stream(), range(1, 2 * MAX_GAPS + 100, 2)
    assert all(map(stream.accept_sequence, odd))
    assert len(stream.taken) == MAX_GAPS
    assert not any(map(stream.accept_sequence, odd))


def test_roll_up_empties_recent_samples_and_preserves_reports(web):
    rng, periods = random.Random(2), [(0, 2000), (0.3, 30.7), (24, 48), (743.9, 744.2), (5.1, 5.2)]
    web.set_clock(30.4).call_api("POST", "/v1/vms/web/resize", {"vcpus": 3})
    times = sorted(rng.uniform(*ends) for ends in [(0, 50), (5, 6), (740, 750)] for _ in range(20))
    samples = [
        build_sample(
            "web", a, b, rng.choice(["enforced"] * 3 + ["violated"]), "vm", rng.random(), 0.1, 0
        )
        for a, b in pairwise(times)
        if b - a < 24
    ]
    rng.shuffle(samples)
    web.set_clock(800)
    for half in (samples[::2], samples[1::2]):
        web.send_samples(*half)
        before = [web.get_report(*period) for period in periods]
        assert web.roll_up()
        assert [web.get_report(*period) for period in periods] == before
    assert before[0].total.cpu_hours == pytest.approx(sum(s.cpu_ns for s in samples) / 3600e9)
    with web.service.database.read() as connection:
        assert decode_recent_records(connection.scalar(select(recent_samples.c.records))) == {}


def test_hourly_expiry_preserves_totals(web):
    def days_with_hours():
        with web.service.database.read() as connection:
            return sorted(
                (start - get_time_at_hour(0)) // DAY_MS for (start,) in connection.execute(starts)
            )

    rng, starts = random.Random(4), select(sample_days.c.start)
    web.set_clock(30.4).call_api("POST", "/v1/vms/web/resize", {"vcpus": 3})
    web.set_clock(80.5).put_tier("vm", "vm", "0.07")
    hours = [*range(120), *range(720, 792)]
    states = {n: "violated" if n % 17 == 0 else "enforced" for n in hours}
    web.set_clock(800).send_samples(
        *(build_sample("web", n, n + 1, states[n], "vm", rng.random(), 0.1) for n in hours)
    )
    web.roll_up()
    whole, inside = [(0, 800), (0, 742), (742, 800), (24, 72)], [(0, 5.5), (5.5, 24)]
    web.set_clock(24 * 132.5)
    before = [web.get_report(*period) for period in whole + inside]
    while expire_oldest_day(web.service.database, web.now, parse_zone("Europe/Paris")):
        pass
    # The resize, the new price, the end of March in Paris, and a day that is too young.
    assert days_with_hours() == [1, 3, 30, 32]
    assert [web.get_report(*period) for period in whole] == before[:4]
    parts = [web.get_report(*period).total for period in inside]
    assert [(entry.due, entry.credit, get_isolation_hours(entry)) for entry in parts] == [
        (entry.total.due, entry.total.credit, get_isolation_hours(entry.total))
        for entry in before[4:]
    ]
    cpu_hours = sum(entry.total.cpu_hours for entry in before[4:])
    assert sum(entry.cpu_hours for entry in parts) == pytest.approx(cpu_hours, abs=1e-12)


def test_invalid_sample_rejects_whole_delivery(web):
    good = build_sample("web", 0, 1)
    for change, words in [
        ({"cpu_ns": -1}, "counts -1 ns"),
        ({"wait_ns": 2**70}, "no VM can add"),
        ({"end": float("nan")}, "cannot run from"),
        ({"end": good.start - 1}, "cannot run from"),
        ({"end": good.start + 10**6}, "is longer than"),
        ({"vm": "a\0b"}, "cannot be printed"),
    ]:
        with pytest.raises(InputError, match=words):
            web.set_clock(1).send_samples(good, replace(good, **change), sequence=1)
    assert web.send_samples(good, sequence=1) == 1


def test_outliers_are_reported_with_likely_cause(empty_billing_driver):
    plain = [build_host_entry(name, 32) for name in ("calm", "idling", "shared")]
    driver = empty_billing_driver.load_hosts_and_tiers(
        *plain, build_host_entry("crowded", 32, cpu_ratio=4)
    )
    driver.put_tenant("acme", "host")
    for number in range(9):
        driver.set_clock(0).start_vm(f"fine-{number}", on="calm")
    for host in ("idling", "crowded", "shared"):
        driver.start_vm(host, on=host)
    driver.start_vm("hog", 2, "zeta", on="idling")
    fine = [build_sample(f"fine-{n}", 0, 1, cpu=0.9, wait=0.001 * n, idle=0) for n in range(9)]
    driver.set_clock(1).send_samples(*fine, host="calm")
    driver.send_samples(
        build_sample("idling", 0, 1, cpu=0.3, wait=0.7, idle=0),
        build_sample("hog", 0, 1, cpu=1, wait=0, idle=0.6),
        host="idling",
    )
    driver.send_samples(build_sample("crowded", 0, 1, cpu=0.5, wait=0.5, idle=0), host="crowded")
    driver.send_samples(build_sample("shared", 0, 1, cpu=0.7, wait=0.3), host="shared")
    report = driver.get_report()
    assert [(entry.vm, entry.cause) for entry in report.outliers if entry.vm] == [
        ("idling", "forced_idle"),
        ("crowded", "overcommit"),
        ("shared", "shared_sibling"),
    ]
    offer = next(offer for offer in report.offers if offer.tier == "host")
    assert (offer.between_vms.count, offer.between_hosts.count) == (12, 4)
    assert (offer.between_vms.lowest, offer.between_vms.highest) == (pytest.approx(0.3), 1)
