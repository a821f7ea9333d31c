"""Derives a host's measurements and its VMs' verdicts from an agent's report."""

import dataclasses
import math
from collections.abc import Mapping

import msgspec

from corepair.agents.protocol import MAX_VMS_PER_HOST, AgentReport, VMPolicy, VMReport
from corepair.control.agents.measurement import build_host, derive_measurement
from corepair.control.agents.policy import build_vm_policy
from corepair.control.agents.repository import decode_agent_row, lock_agent_row, update_agent_row
from corepair.control.errors import Problem
from corepair.control.inventory.host_aliases import HostAliases
from corepair.control.inventory.hosts import declare_host
from corepair.control.service import Service
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import Verdict, VMRecord, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.errors import InputError
from corepair.placement.model import BOUNDARY_STRENGTH
from corepair.placement.validation import MAX_MEMORY_MB, MAX_VCPUS, validate_host

MAX_REPORT_BYTES = 2 * 2**20
MAX_FINDINGS = 100


def _encode_report(host: str, report: AgentReport) -> str:
    """Raises InputError for a report that is invalid or cannot be stored."""
    validate_host(build_host(host, report))
    finding_count = max(len(report.host.findings), len(report.host.leaks or ()))
    if len(report.vms) > MAX_VMS_PER_HOST or finding_count > MAX_FINDINGS:
        raise InputError(
            f"a report holds at most {MAX_VMS_PER_HOST} VMs and {MAX_FINDINGS} findings"
        )
    for vm in report.vms:
        sizes_fit = 0 <= vm.vcpus <= MAX_VCPUS and 0 <= vm.memory_mb <= MAX_MEMORY_MB
        if not (sizes_fit and 0 <= vm.repairs < 2**53 and math.isfinite(vm.since)):
            raise InputError(
                f"VM {vm.name[:100]!a}: vcpus, memory_mb, repairs or since is out of range"
            )
    try:
        text = msgspec.json.encode(dataclasses.replace(report, sent_at=0))
    except UnicodeEncodeError:
        raise InputError("the report holds text that is not Unicode") from None
    if len(text) > MAX_REPORT_BYTES:
        raise InputError(f"a report takes at most {MAX_REPORT_BYTES:,} bytes")
    return text.decode()


def is_stricter(vm_report: VMReport, expected: VMPolicy) -> bool:
    """Whether the agent enforces a stronger boundary than `expected` requires."""
    if vm_report.boundary is None or (
        expected.paired and not vm_report.paired and vm_report.boundary != "process"
    ):
        return False
    strength_difference = (
        BOUNDARY_STRENGTH[vm_report.boundary] - BOUNDARY_STRENGTH[expected.boundary]
    )
    return strength_difference > 0 or (
        strength_difference == 0 and vm_report.paired and not expected.paired
    )


def _derive_verdict(
    record: VMRecord, host: str, report: AgentReport, vm_report: VMReport | None
) -> Verdict | None:
    """None (shown as `pending`) until the agent has evaluated the VM under its current policy."""
    if vm_report is None:
        return "unobserved" if record.verdict else None
    expected = build_vm_policy(record, host)
    if not report.adopted or vm_report.tenant != expected.tenant:
        return None
    if (vm_report.boundary, vm_report.paired) == (expected.boundary, expected.paired):
        return vm_report.isolation
    return (
        "enforced"
        if vm_report.isolation == "enforced" and is_stricter(vm_report, expected)
        else None
    )


def _find_changed_verdicts(
    cache: FleetCache, host: str, report: AgentReport
) -> dict[str, Verdict | None]:
    if not cache.hosts[host].adopted:
        return {}
    vm_reports = {vm.name: vm for vm in report.vms}
    return {
        vm_id: verdict
        for vm_id, record in cache.vms_by_host[host].items()
        if record.host == host
        and (verdict := _derive_verdict(record, host, report, vm_reports.get(vm_id)))
        != record.verdict
    }


def _changes_fleet(cache: FleetCache, host: str, report: AgentReport) -> bool:
    record = cache.hosts.get(host)
    if record is None or record.agent != "live":
        return True
    return record.measured != derive_measurement(record, report) or bool(
        _find_changed_verdicts(cache, host, report)
    )


def _apply_report(
    transaction: FleetTransaction, host: str, report: AgentReport, drifted: list[str]
) -> None:
    cache = transaction.cache
    if host not in cache.hosts and (
        canonical_name := HostAliases(cache.hosts.values()).find_host_name(host)
    ):
        raise Problem(
            "conflict", f'host "{host}" was just added as "{canonical_name}"; report again'
        )
    record = cache.hosts.get(host) or declare_host(transaction, build_host(host, report), "agent")
    if record.origin == "agent" and record.declared.memory_mb != report.host.memory_mb:
        declared = dataclasses.replace(record.declared, memory_mb=report.host.memory_mb)
        record = replace(record, declared=declared)
    measured = derive_measurement(record, report)
    if record.measured != measured:
        transaction.add_audit_entry("host.measure", host, **msgspec.structs.asdict(measured))
    transaction.put_host(replace(record, measured=measured, agent="live"))
    # Repaired drift is a violation too brief to be reported. It still resets `isolation_since`.
    for vm_id in drifted:
        if (vm := cache.vms.get(vm_id)) and vm.host == host and vm.verdict == "enforced":
            transaction.put_vm(replace(vm, verdict="violated"), "verdict")
    for vm_id, verdict in _find_changed_verdicts(cache, host, report).items():
        transaction.put_vm(replace(cache.vms[vm_id], verdict=verdict), "verdict")


def _find_drifted_vms(report: AgentReport, previous_report: AgentReport | None) -> list[str]:
    repairs: Mapping[str, int] = (
        {vm.name: vm.repairs for vm in previous_report.vms} if previous_report else {}
    )
    return [vm.name for vm in report.vms if vm.repairs > repairs.get(vm.name, 0)]


def record_report(service: Service, host: str, report: AgentReport) -> None:
    """An unknown host is added but not adopted. Most reports do not take the fleet lock."""
    text, now, drifted = _encode_report(host, report), service.store.clock(), []
    with service.database.write() as connection:
        row = lock_agent_row(connection, host)
        values: dict[str, object] = {"seen_at": now}
        if text != row.report:
            agent = decode_agent_row(row)
            drifted = _find_drifted_vms(report, agent.report)
            since = {f.code: agent.findings_since.get(f.code, now) for f in report.host.findings}
            values |= {"report": text, "findings_since": msgspec.json.encode(since).decode()}
        update_agent_row(connection, host, **values)
    with service.store.open_view() as cache:
        if not drifted and not _changes_fleet(cache, host, report):
            return
    future = service.store.submit_write(
        f"agent ({host})", lambda c: _apply_report(c, host, report, drifted)
    )
    future.result()
