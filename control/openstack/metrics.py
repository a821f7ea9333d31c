"""Metrics of the OpenStack integration."""

from collections.abc import Iterator

from prometheus_client import Metric

from corepair.control.openstack.scheduling.filter_auth import is_filter_auth_failing
from corepair.control.runtime.metrics import build_gauge
from corepair.control.service import Service


def collect_openstack_metrics(service: Service) -> Iterator[Metric]:
    yield build_gauge(
        "filter_auth_failing",
        "Whether the Nova filter got a 401 or 403 in the last five minutes",
        is_filter_auth_failing(service),
    )
