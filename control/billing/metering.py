"""Computes a period's lines from the current ledger and samples."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection

from corepair.control.billing.archive import DatabaseSampleArchive
from corepair.control.billing.charges import compute_charges
from corepair.control.billing.costs import compute_costs, find_cost_sharing_hosts
from corepair.control.billing.delivery import compute_delivery
from corepair.control.billing.histories import (
    History,
    HostVersion,
    list_historical_hosts,
    load_host_histories,
)
from corepair.control.billing.lines import LABELS, LineTable, concatenate_lines
from corepair.control.billing.money import BillingTerms
from corepair.control.billing.rates import compute_rate_history
from corepair.control.billing.spans import read_colocated_spans, read_host_spans, read_tenant_spans
from corepair.control.billing.times import Period
from corepair.control.billing.usage import Span, UsageSegments, build_usage_segments
from corepair.control.tiers.timeline import load_tier_histories

HOST_BATCH_SIZE = 250
"""Hosts are independent, so batching bounds the memory for samples on any fleet size."""

_HOST_INDEX = Span._fields.index("host")


def compute_period_lines(
    connection: Connection, period: Period, terms: BillingTerms, tenant: str | None
) -> LineTable:
    """With `tenant`, the result equals that tenant's rows of the result for all tenants."""
    if tenant is None:
        batches = iter_usage_batches(connection, period)
        return concatenate_lines(
            [_build_lines(usage, usage, archive, terms) for usage, archive in batches]
        )
    spans = read_tenant_spans(connection, period, tenant)
    rates, host_versions = (
        partial(compute_rate_history, load_tier_histories(connection)),
        _load_host_versions(connection, spans),
    )
    usage = all_usage = build_usage_segments(spans, period, rates, host_versions)
    if colocated_spans := read_colocated_spans(
        connection, period, tenant, *find_cost_sharing_hosts(usage)
    ):
        all_usage = build_usage_segments(spans + colocated_spans, period, rates, host_versions)
    return _build_lines(
        usage, all_usage, DatabaseSampleArchive(connection, read_all_host_vms=False), terms
    )


def iter_usage_batches(
    connection: Connection, period: Period
) -> Iterator[tuple[UsageSegments, DatabaseSampleArchive]]:
    """Yield all tenants' usage in one or more batches, each with the archive of its samples."""
    rates, hosts = (
        partial(compute_rate_history, load_tier_histories(connection)),
        list_historical_hosts(connection),
    )
    for offset in range(0, len(hosts) or 1, HOST_BATCH_SIZE):
        spans = read_host_spans(connection, period, hosts[offset : offset + HOST_BATCH_SIZE])
        if spans or not offset:
            usage = build_usage_segments(
                spans, period, rates, _load_host_versions(connection, spans)
            )
            yield usage, DatabaseSampleArchive(connection, read_all_host_vms=True)


def _load_host_versions(
    connection: Connection, spans: Sequence[Sequence[Any]]
) -> History[HostVersion]:
    return load_host_histories(connection, {span[_HOST_INDEX] for span in spans})


def _build_lines(
    usage: UsageSegments,
    all_usage: UsageSegments,
    archive: DatabaseSampleArchive,
    terms: BillingTerms,
) -> LineTable:
    # Segments keep the order of their spans, so `usage` is a prefix of `all_usage`.
    cost = {key: amounts[: len(usage)] for key, amounts in compute_costs(all_usage).items()}
    return LineTable(
        {key: usage.labels[key] for key in LABELS},
        compute_charges(usage, terms) | cost | compute_delivery(usage, archive, terms),
    )
