"""Derives a host's measured facts from its agent's report and the findings accepted for it."""

from corepair.agents.protocol import AgentReport
from corepair.control.state.records import HostMeasurement, HostRecord
from corepair.placement.leaks import AcceptedLeak, assess_leaks
from corepair.placement.model import Host


def get_accepted_leaks(record: HostRecord | None) -> tuple[AcceptedLeak, ...]:
    return (
        tuple((finding.name, finding.status) for finding in record.accepted_findings)
        if record
        else ()
    )


def build_host(name: str, report: AgentReport) -> Host:
    host_report = report.host
    return Host(
        name,
        host_report.cores,
        host_report.memory_mb,
        host_report.boundary,
        host_report.threads_per_core,
        host_report.single_cores,
        smt_leaks=host_report.smt_leaks,
        mitigated=host_report.mitigated,
    )


def derive_measurement(record: HostRecord, report: AgentReport) -> HostMeasurement:
    """Memory stays as declared, since Nova's inventory, for example, is more accurate."""
    host = build_host(record.name, report)
    if report.host.leaks:
        host = assess_leaks(host, report.host.leaks, get_accepted_leaks(record))
    return HostMeasurement(
        cores=host.cores,
        threads_per_core=host.threads_per_core,
        single_cores=host.single_cores,
        boundary=host.boundary,
        smt_leaks=host.smt_leaks,
        mitigated=host.mitigated,
        best_effort_boundaries=host.best_effort_boundaries or None,
    )
