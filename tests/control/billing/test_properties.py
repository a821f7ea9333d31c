"""The arithmetic on seeded random histories, against the capacity rule applied moment by moment."""

import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from corepair.control.billing import records as r
from corepair.control.billing.charges import compute_charges
from corepair.control.billing.costs import compute_costs, find_cost_sharing_hosts
from corepair.control.billing.delivery import compute_delivery
from corepair.control.billing.histories import HostVersion
from corepair.control.billing.intervals import sum_by_key
from corepair.control.billing.lines import (
    LABELS,
    PARTS_PER_CORE,
    PARTS_PER_THREAD,
    LineTable,
    concatenate_lines,
    decode_lines,
    encode_lines,
)
from corepair.control.billing.money import BillingTerms, millionths_to_decimal, round_amount
from corepair.control.billing.rates import Rate
from corepair.control.billing.sample_matching import SampleRecords
from corepair.control.billing.times import HOUR_MS, Period
from corepair.control.billing.usage import Span, build_usage_segments
from corepair.control.state.records import remove_isolation
from corepair.placement.capacity import HostLoad, get_host_capacity
from support.billing_driver import MARCH
from support.fleets import generate_host, generate_vm

FULL_PERIOD = Period(MARCH, MARCH + HOUR_MS)
TERMS = BillingTerms(violated_credit=Decimal("0.7"), unobserved_credit=Decimal("0.13"))
SEEDS = range(40)


class History:
    """Also an archive of samples, none of them rolled up."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.host_versions = {
            name: [
                (timestamp, HostVersion(generate_host(rng, name), rng.random() < 0.8))
                for timestamp in self.sample_times(2)
            ]
            for name in ("h0", "h1")
        }
        self.prices = {
            "t": [
                (timestamp, Decimal(rng.randrange(10**9)) / 10**9)
                for timestamp in self.sample_times(3)
            ]
        }
        self.vms, self.spans, self.records = {}, [], []
        for index in range(rng.choice([3, 30, 150])):
            vm = self.vms[str(index)] = generate_vm(rng, str(index))
            state = rng.choice(["running"] * 4 + ["held", "stopped"])
            identity_fields = (
                vm.name,
                vm.name,
                vm.tenant,
                rng.choice(["h0", "h1"]),
                state,
                "t",
                None,
            )
            size = (vm.vcpus, vm.vcpus, vm.memory_mb, vm.boundary, True, vm.paired, vm.dedicated)
            self.spans.append(
                Span(index, *identity_fields, *size, vm.emulator_thread, *self.sample_times(2))
            )
            for _ in range(3):
                counts = [rng.randrange(10**9) for _ in range(3)]
                self.records.append((*self.sample_times(2), rng.randrange(64), *counts))

    def sample_times(self, count):
        return sorted(
            self.rng.sample(range(FULL_PERIOD.start - 99_999, FULL_PERIOD.end + 99_999), count)
        )

    def read_recent(self, *_):
        keys = [(span.host, span.vm_id) for span in self.spans]
        return SampleRecords(keys, np.array(self.records), np.arange(len(self.records)) // 3)

    def read_daily(self, *_):
        return SampleRecords([], *r.unpack_records([], []))

    def read_hourly(self, days):
        return self.read_daily()

    def build_usage(self, period=FULL_PERIOD, spans=None):
        rates = [(since, Rate("t", price)) for since, price in [(0, None), *self.prices["t"]]]
        spans = self.spans if spans is None else spans
        return build_usage_segments(spans, period, lambda *_: rates, self.host_versions)

    def build_lines(self, period=FULL_PERIOD, spans=None):
        usage = self.build_usage(period, spans)
        amounts = (
            compute_charges(usage, TERMS)
            | compute_costs(usage)
            | compute_delivery(usage, self, TERMS)
        )
        return LineTable({key: usage.labels[key] for key in LABELS}, amounts)

    def iter_steps(self):
        """Yield the start, duration and spans of each interval in which nothing changes."""
        changes = {
            timestamp for span in self.spans for timestamp in (span.started_at, span.ended_at)
        } | {
            FULL_PERIOD.start,
            FULL_PERIOD.end,
        }
        changes |= {
            timestamp
            for versions in (*self.host_versions.values(), self.prices["t"])
            for timestamp, _ in versions
        }
        for start, end in pairwise(
            sorted(t for t in changes if FULL_PERIOD.start <= t <= FULL_PERIOD.end)
        ):
            yield start, end - start, [s for s in self.spans if s.started_at <= start < s.ended_at]


def get_value_at(history, time, before):
    return next((value for since, value in reversed(history) if since <= time), before)


@pytest.mark.parametrize("seed", SEEDS)
def test_cost_shares_sum_exactly_to_host_totals(seed):
    history, cores, stranded = History(seed), Counter(), Counter()
    for start, length, spans in history.iter_steps():
        for name, host_versions in history.host_versions.items():
            host, adopted = get_value_at(host_versions, start, host_versions[0][1])
            load = HostLoad(get_host_capacity(host))
            for vm in (history.vms[span.vm] for span in spans if span.host == name):
                load.add_vm(vm if adopted else remove_isolation(vm))
            cores[name] += (load.shared.cores + load.dedicated.cores) * length * PARTS_PER_CORE
            stranded[name] += load.stranded_threads * length * PARTS_PER_THREAD
    lines = history.build_lines()
    hosts = lines.group_by("host").to_sorted_rows()
    assert Counter({name: totals.core_parts_ms for (name,), totals in hosts}) == cores
    assert Counter({name: totals.stranded_parts_ms for (name,), totals in hosts}) == stranded
    assert all((amounts >= 0).all() for amounts in lines.amounts.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_adjacent_periods_sum_exactly_to_their_union(seed):
    history = History(seed)
    cut = history.rng.randrange(FULL_PERIOD.start, FULL_PERIOD.end)
    halves = [
        history.build_lines(Period(FULL_PERIOD.start, cut)),
        history.build_lines(Period(cut, FULL_PERIOD.end)),
    ]
    assert (
        concatenate_lines(halves).group_by("vm").to_sorted_rows()
        == history.build_lines().group_by("vm").to_sorted_rows()
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_tenant_costs_depend_only_on_loaded_colocated_spans(seed):
    history = History(seed)
    own = [span for span in history.spans if span.tenant == "a"]
    every, unbounded = find_cost_sharing_hosts(history.build_usage(spans=own))
    others = [
        span
        for span in history.spans
        if span.tenant != "a"
        and (span.host in every or (span.host in unbounded and span.boundary == "host"))
    ]
    alone, among_all = (
        [
            row
            for row in history.build_lines(spans=spans).group_by("tenant", "vm").to_sorted_rows()
            if row[0][0] == "a"
        ]
        for spans in (own + others, None)
    )
    assert alone == among_all


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_charge_error_is_at_most_one_millionth_per_price(seed):
    history, exact = History(seed), Counter()
    for start, length, spans in history.iter_steps():
        price = Fraction(get_value_at(history.prices["t"], start, 0))
        for span in (span for span in spans if span.state == "running"):
            exact[span.vm] += price * span.vcpus * length / HOUR_MS * 10**6
    for (vm,), totals in history.build_lines().group_by("vm").to_sorted_rows():
        assert abs(totals.charged - exact[vm]) < 3


def test_splitting_span_preserves_charge():
    history = History(1)
    halves = []
    for span in history.spans:
        middle = (span.started_at + span.ended_at) // 2
        halves += [span._replace(ended_at=middle), span._replace(started_at=middle, host="h0")]
    assert (
        history.build_lines(spans=halves).compute_totals().charged
        == history.build_lines().compute_totals().charged
        > 0
    )


def test_encode_then_decode_preserves_lines():
    lines = History(5).build_lines().group_by(*LABELS)
    assert lines.compute_totals().physical_parts_ms > 2**64
    assert decode_lines([encode_lines(lines)]).to_sorted_rows() == lines.to_sorted_rows()


def test_largest_vm_at_highest_price_does_not_overflow():
    history, decade = History(0), Period(MARCH, MARCH + 87_600 * HOUR_MS)
    host = replace(
        history.host_versions["h0"][0][1].host, threads_per_core=8, single_cores=0, boundary="vm"
    )
    history.host_versions["h0"], history.prices["t"] = (
        [(0, HostVersion(host))],
        [(0, Decimal(10**9))],
    )
    identity_fields = ("v", "v", "a", "h0", "running", "t", None)
    span = Span(
        0, *identity_fields, 16_377, 16_377, 1, "tenant", True, False, False, False, 0, 2**62
    )
    total = history.build_lines(decade, [span]).compute_totals()
    assert millionths_to_decimal(total.charged) == 16_377 * 87_600 * 10**9
    assert total.stranded_parts_ms == 7 * PARTS_PER_THREAD * 87_600 * HOUR_MS
    assert sum_by_key(np.zeros(4, np.int64), np.full(4, 2**62), 1).tolist() == [2**64]


@pytest.mark.parametrize(
    ("millionths", "shown"), [(4_999, "0.00"), (5_000, "0.01"), (-25_000, "-0.03")]
)
def test_halves_round_away_from_zero(millionths, shown):
    assert str(round_amount(millionths, 2)) == shown
