"""Metrics of hosts, VMs and capacity."""

from collections.abc import Iterator

from prometheus_client import Metric

from corepair.control.runtime.metrics import build_gauge, build_labeled_gauge
from corepair.control.service import Service
from corepair.control.state.summary import summarize_fleet


def collect_fleet_metrics(service: Service) -> Iterator[Metric]:
    summary = summarize_fleet(service.store)
    yield build_labeled_gauge("hosts", "Hosts", "state", summary.hosts)
    yield build_labeled_gauge("vms", "VMs", "state", summary.vms)
    yield build_labeled_gauge("vm_isolation", "VMs that have a host", "status", summary.isolation)
    for name, description, value in (
        ("hosts_adopted", "Hosts that corepair controls", summary.hosts_adopted),
        ("hosts_overfull", "Hosts whose VMs exceed their capacity", summary.hosts_overfull),
        ("cores", "Core capacity, after cpu_ratio", summary.cores),
        ("cores_used", "Cores allocated to VMs", summary.cores_used),
        ("memory_mb", "Memory capacity, after memory_ratio", summary.memory_mb),
        ("memory_used_mb", "Memory allocated to VMs", summary.memory_used_mb),
        ("stranded_threads", "Threads that no vCPU may use", summary.stranded_threads),
        ("placements_paused", "Whether placements are paused", summary.paused is not None),
        ("fleet_revision", "Transactions committed to the fleet", summary.revision),
    ):
        yield build_gauge(name, description, value)
