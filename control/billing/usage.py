"""Splits the ledger's spans into segments with a constant price and host version."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from corepair.control.billing.histories import History, HostVersion
from corepair.control.billing.intervals import (
    BoolArray,
    IntArray,
    Intervals,
    factorize_values,
    find_overlaps,
)
from corepair.control.billing.lines import LabelColumn
from corepair.control.billing.rates import Rate
from corepair.control.billing.times import Period
from corepair.control.state.records import remove_isolation
from corepair.placement.capacity import HostCapacity, get_host_capacity
from corepair.placement.model import BOUNDARIES, BOUNDARY_STRENGTH, VM, Boundary

T = TypeVar("T")
RateLookup = Callable[[str, Boundary], Sequence[tuple[int, Rate]]]


class Span(NamedTuple):
    """One VM on one host, for an interval in which no field changed."""

    id: int
    vm_id: str
    vm: str
    tenant: str
    host: str
    state: str
    tier: str
    """The tenant's, which need not be the one that is billed."""
    flavor: str | None
    vcpus: int
    room_vcpus: int
    """More than `vcpus` while capacity is reserved for an in-place resize."""
    memory_mb: int
    boundary: Boundary
    promised: bool
    paired: bool
    dedicated: bool
    emulator_thread: bool
    started_at: int
    ended_at: int
    billed_boundary: Boundary | None = None
    """Set if it differs from `boundary`."""
    estimated: bool = False


@dataclass(frozen=True, slots=True)
class UsageSegments:
    """Every array has one element per segment."""

    start: IntArray
    end: IntArray
    labels: Mapping[str, LabelColumn]
    state: LabelColumn
    running: BoolArray
    estimated: BoolArray
    isolation_owed: BoolArray
    """Whether isolation is owed: the VM was promised it, or its host is adopted and does not
    serve its boundary as best effort."""
    start_rank: IntArray
    """Orders the segments by the start of their spans, independently of the period."""
    vm_class: IntArray
    vm_classes: Sequence[VM]
    """One representative VM for each equivalence class of the capacity rule."""
    allocation_class: IntArray
    allocation_classes: Sequence[VM]
    """Likewise for allocations. On a host that is not adopted, no allocation is isolated."""
    price: IntArray
    prices: Sequence[Decimal | None]
    host_version: IntArray
    """Identifies one host between two changes of its configuration."""
    capacity: IntArray
    capacities: Sequence[HostCapacity]

    def __len__(self) -> int:
        return len(self.start)

    def expand_by_vm_class(self, values: Sequence[int]) -> IntArray:
        """Expand one value per VM class to one value per segment."""
        return np.array(values, np.int64)[self.vm_class]

    def expand_by_allocation_class(self, values: Sequence[int]) -> IntArray:
        return np.array(values, np.int64)[self.allocation_class]

    def expand_by_capacity(self, values: Sequence[int]) -> IntArray:
        return np.array(values, np.int64)[self.capacity]


def format_flavor_placeholder(vcpus: int, memory_mb: int) -> str:
    return f"{vcpus} vCPU, {memory_mb} MB"


def build_usage_segments(
    spans: Sequence[Sequence[Any]],
    period: Period,
    rates: RateLookup,
    host_versions: History[HostVersion],
) -> UsageSegments:
    """`spans` have the fields of `Span`. A host's first version also applies to earlier times,
    because Nova's events can predate the discovery of the host.
    """
    column = {key: list(map(itemgetter(index), spans)) for index, key in enumerate(Span._fields)}
    labels = {
        key: LabelColumn.from_values(column[key]) for key in ("vm_id", "tenant", "vm", "host")
    }
    sizes = LabelColumn.from_values(
        list(zip(column["flavor"], column["vcpus"], column["memory_mb"], strict=True))
    )
    labels["flavor"] = sizes.map_values(
        lambda size: size[0] or format_flavor_placeholder(*size[1:])
    )
    labels["size"] = sizes.map_values(lambda size: size[1:])
    class_keys = ("vcpus", "room_vcpus", "boundary", "paired", "dedicated", "emulator_thread")
    vm_class, distinct = factorize_values(
        list(zip(*(column[key] for key in class_keys), strict=True))
    )
    vm_classes = [
        VM("", "", vcpus, 0, boundary, paired=paired, dedicated=dedicated, emulator_thread=emulator)
        for vcpus, _, boundary, paired, dedicated, emulator in distinct
    ]
    allocation_classes = [
        replace(vm, vcpus=item[1]) for vm, item in zip(vm_classes, distinct, strict=True)
    ]
    span_start = np.array(column["started_at"], np.int64)
    start_rank = np.argsort(np.lexsort((np.array(column["id"], np.int64), span_start)))
    start = np.maximum(span_start, period.start)
    end = np.minimum(np.array(column["ended_at"], np.int64), period.end)

    hosts = labels["host"]
    boundaries = zip(column["billed_boundary"], column["boundary"], strict=True)
    billed_boundaries = [billed or enforced for billed, enforced in boundaries]
    offer, offers = factorize_values(list(zip(column["tier"], billed_boundaries, strict=True)))
    rate_intervals, all_rates = _build_validity_intervals([rates(*item) for item in offers], period)
    span, rate, start, end = find_overlaps(Intervals(offer, start, end), rate_intervals)
    version_intervals, all_versions = _build_validity_intervals(
        [host_versions[host] for host in hosts.values], period
    )
    part, host_version, start, end = find_overlaps(
        Intervals(hosts.codes[span], start, end), version_intervals
    )
    span, rate = span[part], rate[part]
    tiers = LabelColumn.from_values([item.tier for item in all_rates]).select_rows(rate)
    capacity, capacities = factorize_values([get_host_capacity(item.host) for item in all_versions])
    billed_strength = np.array([BOUNDARY_STRENGTH[vm.boundary] for vm in vm_classes], np.intp)[
        vm_class[span]
    ]
    observed_only = np.array([not item.adopted for item in all_versions], bool)[host_version]
    best_effort = np.array(
        [[b in item.host.best_effort_boundaries for b in BOUNDARIES] for item in all_versions], bool
    ).reshape(-1, len(BOUNDARIES))[host_version, billed_strength]
    state = LabelColumn.from_values(column["state"]).select_rows(span)
    return UsageSegments(
        start=start,
        end=end,
        labels={key: label.select_rows(span) for key, label in labels.items()} | {"tier": tiers},
        state=state,
        running=state.is_in(["running"]),
        estimated=np.array(column["estimated"], bool)[span],
        isolation_owed=np.array(column["promised"], bool)[span] | ~(observed_only | best_effort),
        start_rank=start_rank[span],
        vm_class=vm_class[span],
        vm_classes=vm_classes,
        allocation_class=vm_class[span] + len(allocation_classes) * observed_only,
        allocation_classes=[*allocation_classes, *map(remove_isolation, allocation_classes)],
        price=rate,
        prices=[item.price for item in all_rates],
        host_version=host_version,
        capacity=capacity[host_version],
        capacities=capacities,
    )


def _build_validity_intervals(
    histories: Sequence[Sequence[tuple[int, T]]], period: Period
) -> tuple[Intervals, list[T]]:
    """Return the intervals of `period` in which each value applied, keyed by history index."""
    rows, values = [], []
    for key, history in enumerate(histories):
        start = period.start
        ends = [since for since, _ in history[1:]] + [period.end]
        for (_, value), end in zip(history, ends, strict=True):
            if start < min(end, period.end):
                rows.append((key, start, min(end, period.end)))
                values.append(value)
                start = end
    return Intervals(*np.array(rows, np.int64).reshape(-1, 3).T), values
