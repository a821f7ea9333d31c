"""An admin's acceptance of a named CPU finding on chosen hosts, and its withdrawal."""

from collections.abc import Sequence

from corepair.agents.protocol import AgentReport
from corepair.control.agents.measurement import derive_measurement
from corepair.control.agents.repository import read_agents
from corepair.control.errors import Problem
from corepair.control.inventory.hosts import get_host_record
from corepair.control.state.records import AcceptedFinding, HostRecord, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.leaks import Leak


def accept_finding(
    transaction: FleetTransaction, name: str, hosts: Sequence[str], reason: str
) -> list[str]:
    """Atomic over `hosts`. Returns the hosts on which finding `name` was newly accepted."""
    reports, changed = _read_reports(transaction, hosts), []
    for host in dict.fromkeys(hosts):
        record = get_host_record(transaction.cache, host)
        status = _find_leak(host, reports.get(host), name).status
        if any(
            (finding.name, finding.status) == (name, status) for finding in record.accepted_findings
        ):
            continue
        other_findings = [finding for finding in record.accepted_findings if finding.name != name]
        accepted = AcceptedFinding(name, status, reason, transaction.actor, transaction.now)
        _save_acceptances(transaction, record, [*other_findings, accepted], reports.get(host))
        transaction.add_audit_entry(
            "finding.accept", host, finding=name, status=status, reason=reason
        )
        changed.append(host)
    return changed


def withdraw_acceptance(
    transaction: FleetTransaction, name: str, hosts: Sequence[str]
) -> list[str]:
    """Atomic over `hosts`. Raises if `name` is not accepted on one, so a typo is detected."""
    reports = _read_reports(transaction, hosts)
    for host in dict.fromkeys(hosts):
        record = get_host_record(transaction.cache, host)
        other_findings = [finding for finding in record.accepted_findings if finding.name != name]
        if len(other_findings) == len(record.accepted_findings):
            names = ", ".join(finding.name for finding in other_findings) or "none"
            raise Problem(
                "conflict", f'finding "{name}" is not accepted on host "{host}"; accepted: {names}'
            )
        _save_acceptances(transaction, record, other_findings, reports.get(host))
        transaction.add_audit_entry("finding.withdraw", host, finding=name)
    return list(dict.fromkeys(hosts))


def _read_reports(
    transaction: FleetTransaction, hosts: Sequence[str]
) -> dict[str, AgentReport | None]:
    return {
        host: agent.report for host, agent in read_agents(transaction.connection, hosts).items()
    }


def _find_leak(host: str, report: AgentReport | None, name: str) -> Leak:
    if report is None:
        raise Problem("conflict", f'host "{host}" has no findings: no agent has reported from it')
    if report.host.leaks is None:
        raise Problem(
            "conflict", f'the agent of host "{host}" cannot apply an acceptance; upgrade the agent'
        )
    for leak in report.host.leaks:
        if leak.name == name:
            return leak
    names = ", ".join(leak.name for leak in report.host.leaks) or "none"
    raise Problem("conflict", f'host "{host}" has no CPU finding "{name}"; it has: {names}')


def _save_acceptances(
    transaction: FleetTransaction,
    record: HostRecord,
    accepted: list[AcceptedFinding],
    report: AgentReport | None,
) -> None:
    record = replace(record, accepted_findings=tuple(accepted))
    if report is not None and record.measured is not None:
        record = replace(record, measured=derive_measurement(record, report))
    transaction.put_host(record)
