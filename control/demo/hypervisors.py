"""Simulates the demo's agents and hypervisors. All reports and samples are synthetic."""

import random
import time
from datetime import datetime, timedelta
from itertools import pairwise
from math import ceil

from corepair.agents.protocol import (
    AgentReport,
    Finding,
    HostReport,
    Sample,
    SampleBatch,
    SampleDelivery,
    VMReport,
)
from corepair.control.agents.reports import record_report
from corepair.control.billing.ingest import ingest_samples
from corepair.control.db.tables import to_ms
from corepair.control.plans import execution
from corepair.control.service import Service
from corepair.control.state.records import VMRecord

_MAX_SAMPLE_DURATION = timedelta(hours=6)
_HOST_WITHOUT_HOOK = "cmp-07"
_MISSING_HOOK_FINDING = Finding(
    "hook_missing", "libvirt's hook is missing", "run `corepair-agent install`"
)


def _get_vms_by_host(service: Service) -> dict[str, list[VMRecord]]:
    with service.store.open_view() as cache:
        return {
            host: [vm for vm in vms.values() if vm.host == host]
            for host, vms in cache.vms_by_host.items()
        }


def send_reports(service: Service) -> None:
    hosts = service.store.read_fleet().hosts
    for name, vms in _get_vms_by_host(service).items():
        host = hosts[name]
        host_report = HostReport(
            cores=host.cores,
            threads_per_core=host.threads_per_core,
            single_cores=host.single_cores,
            memory_mb=host.memory_mb,
            boundary=host.boundary,
            smt_leaks=host.smt_leaks,
            mitigated=host.mitigated,
            core_scheduling="available",
            findings=(_MISSING_HOOK_FINDING,) * (name == _HOST_WITHOUT_HOOK),
            leaks=(),
        )
        vm_reports = (
            VMReport(vm.id, "enforced", 0, vm.policy.boundary, vm.policy.paired, tenant=vm.tenant)
            for vm in vms
        )
        record_report(
            service,
            name,
            AgentReport(time.time(), host_report, tuple(vm_reports), "simulated", True),
        )


def send_samples(service: Service, start: datetime, end: datetime) -> None:
    steps = ceil((end - start) / _MAX_SAMPLE_DURATION)
    times = [(start + (end - start) * step / steps).timestamp() for step in range(steps + 1)]
    for host, vms in _get_vms_by_host(service).items():
        samples = tuple(_generate_sample(vm, *span) for vm in vms for span in pairwise(times))
        delivery = SampleDelivery(end.timestamp(), (SampleBatch(str(to_ms(start)), 1, samples),))
        with service.database.write() as connection:
            ingest_samples(connection, host, delivery, to_ms(end))


def _generate_sample(vm: VMRecord, start: float, end: float) -> Sample:
    rng = random.Random(vm.name)
    cpu_ns = (end - start) * 1e9 * vm.spec.vcpus * rng.uniform(0.1, 0.8)
    wait_ns = cpu_ns * rng.lognormvariate(-4, 0.8)
    forced_idle_ns = wait_ns * rng.uniform(0.2, 0.9) * (vm.spec.vcpus % 2)
    counters = map(round, (cpu_ns, wait_ns, forced_idle_ns))
    return Sample(vm.id, start, end, "enforced", vm.policy.boundary, vm.policy.paired, *counters)


def simulate_migrations(service: Service) -> None:
    """Complete the running moves of approved plans, and start up to three more per plan."""
    for move in execution.list_running_moves(service, "manual"):
        execution.end_move(service, move, None, "demo")
    for plan in execution.list_running_plans(service, "manual"):
        execution.start_manual_moves(service, plan.id, 3, "demo")
