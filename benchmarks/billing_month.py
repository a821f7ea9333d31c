"""Writes 30 days of synthetic usage, ending now, into a database.

Hosts and prices go through the service. Ledger entries and rolled-up samples are written in bulk,
in their stored forms, since a month holds 170 million samples.
"""

import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, func, select, true

from corepair.control.billing import records as r
from corepair.control.billing.intervals import IntArray, Intervals, find_overlaps
from corepair.control.billing.queries import build_key_condition
from corepair.control.billing.sample_matching import RollupKey
from corepair.control.billing.times import DAY_MS, HOUR_MS, Period
from corepair.control.db.database import insert_rows
from corepair.control.db.tables import from_ms
from corepair.control.db.tables.billing import sample_days, sample_months, usage_spans
from corepair.control.db.tables.core import host_history, ledger
from corepair.control.service import Service
from corepair.control.state.records import HostRecord, TierRecord
from corepair.placement.model import BOUNDARY_STRENGTH, BUILT_IN_TIERS, VM
from corepair.solver.sample_fleet import generate_hosts, generate_vms

VMS_PER_HOST = 20
CHURNING_SHARE = 0.25
"""Of the VMs that run at any time, those that are replaced again and again."""
MIGRATED_SHARE, RESIZED_SHARE = 0.2, 0.05
VIOLATED_SHARE = 0.0001
"""Of the hours."""
STAYS_AT_A_TIME = 2_000
LARGEST_TENANT_SHARE = 0.03
PRICES = {"host": "0.012", "tenant": "0.017", "vm": "0.023", "process": "0.041"}

Stay = tuple[VM, int, int]
"""A VM on its host, from and until."""


@dataclass(frozen=True)
class Month:
    period: Period
    vms: int
    replaced: int
    seed: int

    def write_database(self, service: Service) -> None:
        hosts = generate_hosts(max(self.vms // VMS_PER_HOST, 2))
        with service.store.open_transaction("benchmark") as change:
            for host in hosts.values():
                change.put_host(HostRecord(host, "file", True), from_ms(self.period.start))
            for day, rise in ((0, 1), (17, Decimal("1.1"))):
                for name, price in PRICES.items():
                    tier = replace(BUILT_IN_TIERS[name], price=Decimal(price) * rise)
                    change.put_tier(TierRecord(tier), from_ms(self.period.start + day * DAY_MS))
        entries: list[dict[str, Any]] = []
        stays = [stay for life in self._generate_lifetimes(list(hosts), entries) for stay in life]
        entries.sort(key=lambda entry: entry["effective_ms"])
        with service.database.write() as connection:
            insert_rows(connection, ledger, entries)
        rng = np.random.default_rng(self.seed)
        stays.sort(key=lambda stay: (stay[0].host, stay[0].name))
        for first in range(0, len(stays), STAYS_AT_A_TIME):
            batch = stays[first : first + STAYS_AT_A_TIME]
            stay, hours = _generate_hourly_records(batch, self.period, rng)
            day = hours[:, r.START] // DAY_MS * DAY_MS
            with service.database.write() as connection:
                insert_rows(connection, sample_days, _build_sample_rows(batch, stay, day, hours))
                insert_rows(
                    connection,
                    sample_months,
                    _build_sample_rows(batch, *_aggregate_by_day(stay, day, hours)),
                )

    def _generate_lifetimes(
        self, hosts: list[str], entries: list[dict[str, Any]]
    ) -> Iterator[list[Stay]]:
        rng, first, last = random.Random(self.seed), self.period.start, self.period.end
        vms = iter(
            generate_vms(self.vms + self.replaced, self.seed, tenants=self.vms // 8).values()
        )
        changes: list[list[int]] = [[] for _ in range(self.vms)]
        for _ in range(self.replaced):
            changes[rng.randrange(int(self.vms * CHURNING_SHARE))].append(
                rng.randrange(first, last)
            )
        for slot, times in enumerate(changes):
            times = sorted(set(times))
            for start, end in zip([first, *times], [*times, last], strict=True):
                name = str(uuid.UUID(int=rng.getrandbits(128)))
                vm = replace(next(vms), name=name, host=hosts[slot % len(hosts)])
                if rng.random() < LARGEST_TENANT_SHARE:
                    vm = replace(vm, tenant="largest", boundary="tenant")
                entries.append(_build_ledger_entry(vm, start))
                stays, chance = [(vm, start, end)], 1 if times else rng.random()
                at = rng.randrange(start, end)
                if chance < MIGRATED_SHARE and start + 60_000 < at:
                    target = rng.choice([host for host in rng.sample(hosts, 2) if host != vm.host])
                    entries.append(_build_ledger_entry(vm, at - 60_000, target=target))
                    stays = [(vm, start, at), (vm := replace(vm, host=target), at, end)]
                    entries.append(_build_ledger_entry(vm, at))
                elif chance < MIGRATED_SHARE + RESIZED_SHARE:
                    entries.append(_build_ledger_entry(vm := replace(vm, vcpus=2 * vm.vcpus), at))
                if end < last:
                    entries.append(_build_ledger_entry(replace(vm, host=None), end))
                yield stays


def _build_ledger_entry(vm: VM, at: int, target: str | None = None) -> dict[str, Any]:
    return {
        **dict.fromkeys(("effective_ms", "recorded_ms"), at),
        **dict.fromkeys(("vm_id", "name"), vm.name),
        **dict.fromkeys(("tier", "boundary"), vm.boundary),
        **dict.fromkeys(("paired", "dedicated", "emulator_thread"), False),
        **dict.fromkeys(("vcpus", "target_vcpus"), vm.vcpus),
        **dict.fromkeys(("memory_mb", "target_memory_mb"), vm.memory_mb),
        "event": "generate",
        "tenant": vm.tenant,
        "state": "running" if vm.host else "deleted",
        "host": vm.host,
        "flavor": f"c{vm.vcpus}.m{vm.memory_mb}",
        "promised": True,
        "target_host": target,
    }


def _generate_hourly_records(
    stays: list[Stay], period: Period, rng: np.random.Generator
) -> tuple[IntArray, IntArray]:
    """Hourly records, and the position of each one's stay.

    An agent first sees a VM a few seconds after the ledger does, and may see it outlast it.
    """
    start, end, vcpus, boundary_strength = np.array(
        [(start, end, vm.vcpus, BOUNDARY_STRENGTH[vm.boundary]) for vm, start, end in stays]
    ).T
    start, end = start + 5_000, np.minimum(end + rng.integers(-3_000, 1_000, len(end)), period.end)
    edges = np.arange(period.start, period.end + 1, HOUR_MS)
    every_hour = Intervals(np.zeros_like(edges[1:]), edges[:-1], edges[1:])
    stay, _, start, end = find_overlaps(Intervals(np.zeros_like(start), start, end), every_hour)
    busy, wait_share = rng.random(len(stays)), rng.exponential(0.05, len(stays))
    cpu = (end - start) * 1000 * (vcpus * busy)[stay] * rng.random(len(stay))
    wait, idle = (cpu * share * rng.random(len(stay)) for share in (wait_share[stay], 0.02))
    state = boundary_strength[stay] * (rng.random(len(stay)) > VIOLATED_SHARE)
    state |= r.HAS_CPU | r.HAS_WAIT | r.HAS_FORCED_IDLE
    return stay, np.column_stack([start, end, state, cpu, wait, idle]).astype(np.int64)


def _find_group_starts(*columns: IntArray) -> IntArray:
    """The rows at which any of these changes."""
    return np.flatnonzero(np.any([np.diff(column, prepend=-1) for column in columns], axis=0))


def _aggregate_by_day(
    stay: IntArray, day: IntArray, hours: IntArray
) -> tuple[IntArray, IntArray, IntArray]:
    firsts = _find_group_starts(stay, day, hours[:, r.STATE])
    days = np.add.reduceat(hours, firsts)
    days[:, [r.START, r.STATE]] = hours[firsts][:, [r.START, r.STATE]]
    days[:, r.END] = np.maximum.reduceat(hours[:, r.END], firsts)
    month = day[firsts].astype("datetime64[ms]").astype("datetime64[M]").astype("datetime64[ms]")
    return stay[firsts], month.astype(np.int64), days


def _build_sample_rows(
    stays: list[Stay], stay: IntArray, since: IntArray, records: IntArray
) -> list[dict[str, Any]]:
    firsts, blob = _find_group_starts(stay, since), r.pack_records(since, records)
    edges = np.append(firsts, len(records)) * (len(blob) // len(records))
    vms = (stays[index][0] for index in stay[firsts].tolist())
    return [
        {"start": start, "host": vm.host, "vm_id": vm.name, "records": blob[first:last]}
        for vm, start, (first, last) in zip(
            vms, since[firsts].tolist(), pairwise(edges.tolist()), strict=True
        )
    ]


def replicate_cloud(service: Service, times: int, days_read: list[RollupKey]) -> None:
    """Add copies of the cloud, each with hosts, tenants and VMs of its own.

    Of the hourly counts, only those of `days_read` are copied. The ledger is left as it is.
    """
    copies = func.generate_series(1, times - 1).table_valued("copy").render_derived()

    def copy_column(column: ColumnElement[Any]) -> Any:
        if column.name in ("name", "host", "tenant", "vm", "vm_id"):
            return func.concat("z", copies.c.copy, column)
        return column + copies.c.copy * 10**7 if column.name == "id" else column

    with service.database.write() as connection:
        for table in (host_history, usage_spans, sample_months, sample_days):
            rows = select(table)
            if table is sample_days:
                rows = rows.where(build_key_condition(connection, table, days_read))
            original = rows.cte().prefix_with("MATERIALIZED")
            rows = select(*map(copy_column, original.c)).join_from(original, copies, true())
            for index in table.indexes:
                index.drop(connection)
            connection.execute(table.insert().from_select(list(table.c), rows))
            for index in table.indexes:
                index.create(connection)
