"""The Azure trace, played through the service, against totals computed straight from the file."""

import csv
import gzip
from collections import Counter, defaultdict
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import pytest

from corepair.control.db.tables import from_ms
from corepair.control.state.records import EffectivePolicy, VMRecord, VMSpec
from support.api_requests import build_host_entry
from support.billing_driver import MARCH, PRICES
from support.prerequisites import get_shared_path

HOSTS = 50
FIRST, LAST = 7 * 3600 + 900, 80 * 3600
"""The seconds that are reported on. VMs run across both."""


@pytest.fixture
def database_url(postgres_url):
    return postgres_url


def read_rows():
    with gzip.open(get_shared_path("data/traces/azure-2017.csv.gz"), "rt") as file:
        for number, row in enumerate(csv.DictReader(file)):
            times = {"start": int(row["start"]), "end": int(row["end"] or 10**9)}
            yield row | times | {"vcpus": int(row["vcpus"]), "host": f"h{number % HOSTS}"}


def replay_rows(driver, rows):
    def to_datetime(seconds):
        return from_ms(MARCH + seconds * 1000)

    events = [(row[key], key == "start", row) for row in rows for key in ("start", "end")]
    with driver.service.store.open_transaction("test") as change:
        change.cache.invalidate_cluster_state()
        for seconds, starts, row in sorted(events, key=lambda event: event[:2]):
            name, at = row["name"], to_datetime(seconds)
            if starts:
                spec = VMSpec(name, row["tenant"], row["vcpus"], int(row["memory_mb"]))
                given = EffectivePolicy(row["boundary"], row["boundary"])
                vm = VMRecord(name, name, spec, given, "running", "api", at, at, row["host"])
                change.put_vm(vm, "place", at)
            elif at < change.now:
                change.remove_vm(name, at=at)


def compute_core_seconds(rows):
    """For each host: a domain of n vCPUs takes ceil(n / 2) cores, and a `process` vCPU one."""
    changes, totals = defaultdict(Counter), Counter()
    for row in rows:
        owner = {"host": "", "tenant": row["tenant"]}.get(row["boundary"], row["name"])
        threads = row["vcpus"] * (2 if row["boundary"] == "process" else 1)
        for key, sign in (("start", 1), ("end", -1)):
            changes[row["host"], owner][min(max(row[key], FIRST), LAST)] += sign * threads
    for (host, _), steps in changes.items():
        threads = 0
        for start, end in pairwise(sorted(steps)):
            threads += steps[start]
            totals[host] += (threads + 1) // 2 * (end - start)
    return totals


def test_report_agrees_with_the_trace(empty_billing_driver):
    rows = [row for row in read_rows() if row["start"] < row["end"]]
    driver = empty_billing_driver.load_hosts_and_tiers(
        *(build_host_entry(f"h{n}", smt_leaks=False) for n in range(HOSTS))
    )
    replay_rows(driver.set_clock(100), rows)
    report = driver.get_report(FIRST / 3600, LAST / 3600, with_vms=False)

    vcpu_seconds, counts, prices = Counter(), Counter(), {}
    for row in rows:
        if (seconds := min(row["end"], LAST) - max(row["start"], FIRST)) > 0:
            vcpu_seconds[row["tenant"]] += row["vcpus"] * seconds
            counts[row["tenant"]] += 1
            prices[row["tenant"]] = Fraction(Decimal(PRICES[row["boundary"]]))
    assert {name: figures.vcpu_hours for name, figures in report.tenants.items()} == {
        name: seconds / 3600 for name, seconds in vcpu_seconds.items()
    }
    for name, figures in report.tenants.items():
        exact = prices[name] * vcpu_seconds[name] / 3600
        assert abs(Fraction(figures.charged) - exact) <= Fraction(counts[name], 10**6)
    assert {name: figures.core_hours for name, figures in report.hosts.items()} == {
        name: seconds / 3600 for name, seconds in compute_core_seconds(rows).items()
    }
