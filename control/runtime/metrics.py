"""Builders for the service's Prometheus gauges. Each name gets the prefix `corepair_`."""

from collections.abc import Mapping
from datetime import UTC, datetime

from prometheus_client.core import GaugeMetricFamily


def build_gauge(name: str, description: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"corepair_{name}", description, float(value))


def build_labeled_gauge(
    name: str, description: str, label: str, values: Mapping[str, float]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"corepair_{name}", description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge


def compute_age_seconds(timestamp: datetime | None) -> float:
    """0 if `timestamp` is None or in the future."""
    return max((datetime.now(UTC) - timestamp).total_seconds(), 0) if timestamp else 0
