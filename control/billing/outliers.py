"""The distribution of delivered CPU share per offer, with its low outliers and their causes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corepair.control.billing.lines import LineTable, Totals, factorize_rows
from corepair.reports.statement import Outlier, OutlierCause, Spread

MIN_DEMAND_US = 1_000_000
"""Below this CPU demand, the delivered share is not significant."""
MIN_SHORTFALL = 0.05
OUTLIER_MAD_FACTOR = 3 * 1.4826
"""Three standard deviations, in median absolute deviations, which the outliers do not inflate."""
MAX_OUTLIERS = 200

_REQUIRED_AMOUNTS = (
    *("wanted_us", "wait_us", "running_ms"),
    *("overcommitted_ms", "shared_sibling_ms", "violated_ms"),
)
OfferName = tuple[str, str]


@dataclass(frozen=True, slots=True)
class DeliveryDistribution:
    spreads: Mapping[OfferName, Spread]
    outliers: list[Outlier]
    """At most `MAX_OUTLIERS`, by descending shortfall."""
    outlier_count: int


def compute_delivery_distribution(
    lines: LineTable, group_labels: tuple[str, ...], hosts: Mapping[str, Totals] | None
) -> DeliveryDistribution:
    """Compare the groups that `group_labels` define within each offer.

    A cause is named only with `hosts`, the totals of all VMs on each host.
    """
    lines = lines.select_amounts(*_REQUIRED_AMOUNTS)
    lines = lines.select_rows(lines.amounts["wanted_us"] > 0).group_by(
        "flavor", "tier", *group_labels
    )
    lines = lines.select_rows(lines.amounts["wanted_us"] >= MIN_DEMAND_US)
    share = 1 - lines.amounts["wait_us"].astype(float) / lines.amounts["wanted_us"].astype(float)
    flavors, tiers = lines.labels["flavor"], lines.labels["tier"]
    offer, representatives = factorize_rows(flavors.codes, tiers.codes)
    names = zip(
        flavors.select_rows(representatives).to_list(),
        tiers.select_rows(representatives).to_list(),
        strict=True,
    )
    median, threshold = np.empty_like(share), np.empty_like(share)
    spreads = {}
    # Grouping sorted the lines by offer.
    edges = np.searchsorted(offer, np.arange(len(representatives) + 1))
    for name, first, last in zip(names, edges[:-1], edges[1:], strict=True):
        spreads[name] = spread = _compute_spread(share[first:last])
        deviation = float(np.median(np.abs(share[first:last] - spread.median)))
        median[first:last] = spread.median
        threshold[first:last] = spread.median - max(OUTLIER_MAD_FACTOR * deviation, MIN_SHORTFALL)
    outlier_rows = np.flatnonzero(share < threshold)
    worst = outlier_rows[np.argsort((share - median)[outlier_rows], kind="stable")[:MAX_OUTLIERS]]
    outliers = []
    for labels, totals in lines.select_rows(worst).to_sorted_rows():
        label_values = dict(zip(lines.labels, labels, strict=True))
        outliers.append(
            Outlier(
                flavor=label_values["flavor"],
                tier=label_values["tier"],
                tenant=label_values.get("tenant"),
                vm=label_values.get("vm"),
                host=label_values.get("host"),
                delivered_share=1 - totals.wait_us / totals.wanted_us,
                usual_share=spreads[labels[:2]].median,
                cause=None if hosts is None else _infer_cause(totals, hosts[label_values["host"]]),
            )
        )
    return DeliveryDistribution(spreads, select_worst_outliers(outliers), len(outlier_rows))


def select_worst_outliers(outliers: list[Outlier]) -> list[Outlier]:
    return sorted(outliers, key=lambda outlier: outlier.delivered_share - outlier.usual_share)[
        :MAX_OUTLIERS
    ]


def _compute_spread(shares: NDArray[np.float64]) -> Spread:
    return Spread(len(shares), *np.percentile(shares, [0, 5, 50, 95, 100]).tolist())


def _infer_cause(group: Totals, host: Totals) -> OutlierCause | None:
    """The kernel charges forced idle to the VM that runs, so use the host's total."""
    if 2 * host.forced_idle_us >= host.wait_us:
        return "forced_idle"
    if 2 * group.overcommitted_ms >= group.running_ms:
        return "overcommit"
    if 2 * (group.shared_sibling_ms + group.violated_ms) >= group.running_ms:
        return "shared_sibling"
    return None
