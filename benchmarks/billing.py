"""Billing reports, ingest and storage, through a real `corepair serve` on PostgreSQL.

python -m benchmarks.billing [--vms N] [--replaced N] [--seed N]
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import psutil
from sqlalchemy import func, select, text

from benchmarks.billing_month import Month, replicate_cloud
from benchmarks.harness import compute_percentile, print_table, read_peak_mb
from corepair.agents.protocol import HostPolicy, Sample, SampleBatch, SampleDelivery
from corepair.control.auth.tokens import issue_token
from corepair.control.billing.metering import iter_usage_batches
from corepair.control.billing.queries import build_key_condition
from corepair.control.billing.roll_up import roll_up_samples
from corepair.control.billing.sample_matching import RollupKey, SampleMatcher
from corepair.control.billing.spans import update_spans
from corepair.control.billing.times import DAY_MS, HOUR_MS, Period, format_time
from corepair.control.db.tables import get_utc_now, to_ms
from corepair.control.db.tables.billing import OPEN_END_MS, closed_periods, sample_days, usage_spans
from corepair.control.service import Service
from corepair.control.settings import Settings

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.servers import Postgres, Server

REPORT = "/v1/reports/billing"
ROUNDS = 2
TIMES = 10
INTERVAL_SECONDS = HostPolicy("", 0, True).sample_interval_s
Row = tuple[str, str, str, bool | str]
_span = usage_spans.c


class Bench:
    def __init__(self, service: Service, server: Server, month: Period) -> None:
        self.service, self.client, self.month = service, server.client, month
        # It ends in samples that are not rolled up, and both of its ends cut through days.
        self.requested_period = Period(month.start + HOUR_MS, month.end + HOUR_MS)
        self.period = {
            "start": format_time(self.requested_period.start),
            "end": format_time(self.requested_period.end),
        }
        ((backend,),) = self.query_rows(select(func.pg_backend_pid()))
        self.processes = [psutil.Process(server.process.pid), psutil.Process(backend).parent()]

    def query_rows(self, query: Any) -> list[Any]:
        with self.service.database.read() as connection:
            return list(connection.execute(query))

    def read_cpu_seconds(self) -> float:
        """CPU time of the service and PostgreSQL, including running and exited children."""
        family = [process for root in self.processes for process in (root, *root.children(True))]
        seconds = 0.0
        for process in family:
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def time_request(self, method: str, path: str, repeats: int = 1, **options: Any) -> float:
        times = []
        for _ in range(repeats):
            started = time.perf_counter()
            self.response = self.client.request(method, path, **options).raise_for_status()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def time_report(self, repeats: int = 1, **query: Any) -> float:
        return self.time_request("GET", REPORT, repeats, params=self.period | query)

    def measure_ingest(self) -> float:
        """The cores that all hosts' deliveries take, at the agents' interval."""
        running = select(_span.host, _span.vm_id, _span.boundary).where(
            _span.ended_at == OPEN_END_MS
        )
        vms, stream = defaultdict(list), uuid.uuid4().hex
        for host, *vm in self.query_rows(running):
            vms[host].append(vm)
        with self.service.database.write() as connection:
            tokens = {h: issue_token(connection, "bench", h, "agent", host=h)[1] for h in vms}
        before = self.read_cpu_seconds()
        for round_index in range(ROUNDS):
            start = self.month.end / 1000 + round_index * INTERVAL_SECONDS
            counts = {"cpu_ns": 123_456_789_012, "wait_ns": 1_234_567_890, "forced_idle_ns": 10**8}
            for host, token in tokens.items():
                samples = tuple(
                    Sample(vm, start, start + INTERVAL_SECONDS, "enforced", boundary, **counts)
                    for vm, boundary in vms[host]
                )
                delivery = SampleDelivery(
                    time.time(), (SampleBatch(stream, round_index + 1, samples),)
                )
                headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
                body = msgspec.json.encode(delivery)
                self.time_request("POST", "/v1/agent/samples", content=body, headers=headers)
                assert self.response.json()["samples"] == len(samples)
        return (self.read_cpu_seconds() - before) / ROUNDS / INTERVAL_SECONDS

    def measure_roll_up(self) -> float:
        """The cores that rolling up once an hour takes."""
        before = self.read_cpu_seconds() + time.process_time()
        assert roll_up_samples(self.service.database, to_ms(get_utc_now()))
        return (self.read_cpu_seconds() + time.process_time() - before) / 3600

    def measure_tenant_reports(self) -> Iterator[Row]:
        sizes = select(_span.tenant, func.count(_span.vm_id.distinct())).group_by(_span.tenant)
        tenants = sorted(self.query_rows(sizes), key=lambda row: (row[1], row[0]))
        times = {name: self.time_report(tenant=name) * 1000 for name, _ in tenants[::-25]}
        for name, share in (("median", 0.5), ("95th percentile", 0.95)):
            time_ms = compute_percentile(list(times.values()), share)
            description = f"one tenant's, {name} of {len(times)} tenants"
            yield description, f"{time_ms:.0f} ms", "200 ms", time_ms <= 200
        unbounded = {row[0] for row in self.query_rows(sizes.where(_span.boundary == "host"))}
        largest_unbounded = next(row for row in reversed(tenants) if row[0] in unbounded)
        for which, (name, vms) in (("", tenants[-1]), (" on `host`", largest_unbounded)):
            time_ms = self.time_report(5, tenant=name) * 1000
            description = f"the largest tenant's{which}, {vms:,} VMs"
            yield description, f"{time_ms:.0f} ms", "200 ms", time_ms <= 200

    def measure_placements(self) -> Iterator[Row]:
        def time_placement() -> float:
            vm = {"name": uuid.uuid4().hex, "tenant": "new", "vcpus": 1, "memory_mb": 512}
            time.sleep(0.02)
            return self.time_request("POST", "/v1/vms", json=vm) * 1000

        alone, beside = [time_placement() for _ in range(50)], []
        with ThreadPoolExecutor(1) as thread:
            report = thread.submit(self.time_report)
            while not report.done():
                beside.append(time_placement())
            report.result()
        for description, times in (("alone", alone), ("while the month is reported", beside)):
            shown = f"{statistics.median(times):.0f} ms, {max(times):.0f} ms"
            yield f"a placement {description}: median and slowest", shown, "", ""

    def format_peak_memory(self) -> str:
        family = (self.processes[0], *self.processes[0].children())
        return f"{max(read_peak_mb(process.pid) for process in family):,.0f} MB"

    def cut_days(self, period: Period) -> list[RollupKey]:
        with self.service.database.read() as connection:
            batches = iter_usage_batches(connection, period)
            return [day for batch in batches for day in SampleMatcher(*batch).list_split_days()]

    def measure_storage(self) -> Iterator[tuple[str, str]]:
        def get_table_bytes(*tables: str) -> float:
            return sum(self.query_rows(select(*map(func.pg_total_relation_size, tables)))[0])

        length = func.least(_span.ended_at, self.month.end) - _span.started_at
        running = _span.state == "running", length > 0
        ((vm_ms,),) = self.query_rows(select(func.sum(length)).where(*running))
        stored = select(func.sum(func.pg_column_size(sample_days.table_valued())))
        with self.service.database.read() as connection:
            staying = build_key_condition(connection, sample_days, self.cut_days(self.month))
            share = connection.scalar(stored.where(staying)) / connection.scalar(stored)
        for description, size_bytes in (
            ("hourly counts, for 100 days", get_table_bytes("sample_days")),
            ("of these, what stays", get_table_bytes("sample_days") * share),
            ("daily counts", get_table_bytes("sample_months")),
            ("the ledger and spans of usage", get_table_bytes("ledger", "usage_spans")),
            ("a closed period", get_table_bytes("closed_lines")),
        ):
            yield description, f"{size_bytes * 30 * DAY_MS / int(vm_ms) / 1000:.1f} kB"

    def time_long_call(
        self, description: str, call: Callable[[], float], target: int | None = 5
    ) -> Row:
        before = self.read_cpu_seconds()
        seconds = call()
        shown = f"{seconds:.1f} s, with {self.read_cpu_seconds() - before:.1f} s of CPU"
        return (
            (description, shown, f"{target} s", seconds <= target)
            if target
            else (description, shown, "", "")
        )

    def measure_usual_size(self) -> Iterator[Row]:
        ingest = self.measure_ingest()
        yield self.time_long_call("the month, the first time", self.time_report)
        yield self.time_long_call("the month", self.time_report)
        yield "its peak memory", self.format_peak_memory(), "", ""
        yield self.time_long_call("the month, as HTML", partial(self.time_report, format="html"))
        yield self.time_long_call("the month, with each VM", partial(self.time_report, vms=True))
        lines = self.response.json()["vms"]
        bill = "vm,tier,hours\n" + "".join(
            f"{vm['vm']},{vm['tier']},{vm['figures']['hours']:.2f}\n" for vm in lines
        )
        path = REPORT + "/reconciliation"
        reconcile = partial(self.time_request, "POST", path, params=self.period, content=bill)
        yield self.time_long_call(f"reconciling a bill of {len(lines):,} rows", reconcile, None)
        assert not self.response.json()["discrepancies"]
        yield from self.measure_tenant_reports()
        yield from self.measure_placements()
        close = partial(self.time_request, "POST", "/v1/billing/periods", json=self.period)
        yield self.time_long_call("closing the month", close, None)
        yield self.time_long_call("the closed month, with adjustments", self.time_report)
        self.charged = Decimal(self.response.json()["total"]["charged"])
        total = ingest + self.measure_roll_up()
        yield "ingest and roll-up", f"{total:.3f} cores", "0.25 cores", total <= 0.25

    def measure_tenfold_size(self) -> Iterator[tuple[str, str]]:
        with self.service.database.write() as connection:
            connection.execute(closed_periods.delete())
        replicate_cloud(self.service, TIMES, self.cut_days(self.requested_period))
        _vacuum_database(self.service)
        yield self.time_long_call("the month", self.time_report)[:2]
        assert Decimal(self.response.json()["total"]["charged"]) == TIMES * self.charged
        yield "its peak memory", self.format_peak_memory()
        yield "the largest tenant's", f"{self.time_report(5, tenant='largest') * 1000:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vms", type=int, default=20_000, help="that run at any time")
    parser.add_argument("--replaced", type=int, default=60_000, help="VMs replaced in the month")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the servers are stopped.
    end = to_ms(get_utc_now()) // HOUR_MS * HOUR_MS - 2 * HOUR_MS
    month = Month(Period(end - 30 * DAY_MS, end), arguments.vms, arguments.replaced, arguments.seed)
    with ExitStack() as stack:
        url = stack.enter_context(Postgres(durable=False)).create_database()
        service = Service.open(Settings(database=url))
        stack.callback(service.close)
        month.write_database(service)
        update_spans(service.database)
        _vacuum_database(service)
        # Without its scheduler, the service rolls nothing up before it is timed.
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        server = Server(url, directory, COREPAIR_EMBEDDED_SCHEDULER="false").start()
        stack.callback(server.stop)
        bench = Bench(service, server, month.period)
        print_table((f"{month.vms:,} VMs", "Measured", "Target", "Met"), bench.measure_usual_size())
        print_table(("Storage per VM-month", "With indexes"), bench.measure_storage())
        print_table((f"{TIMES * month.vms:,} VMs", "Measured"), bench.measure_tenfold_size())


def _vacuum_database(service: Service) -> None:
    with service.database.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(text("VACUUM ANALYZE"))


if __name__ == "__main__":
    main()
