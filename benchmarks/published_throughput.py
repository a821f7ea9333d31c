"""Published costs of isolation, each rebuilt as a fleet and run through the throughput model.

Where a source gives no core or VM count, `assumed` says what stands in for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from corepair.placement.model import VM, Fleet, Host, HostBoundary, Scheduler
from corepair.placement.throughput import (
    WORKLOADS,
    ThroughputEstimate,
    Workload,
    estimate_fleet_throughput,
)

Guests = Sequence[tuple[int, int, float]]
"""How many VMs, the vCPUs of each, and their utilization."""

HYPER_V: Mapping[int, tuple[int, int, int]] = {
    1: (304, 202, 153),
    2: (603, 402, 302),
    4: (776, 782, 602),
    6: (764, 766, 543),
    16: (646, 674, 473),
}
"""Cinebench summed over this many VMs: classic scheduler, core scheduler and SMT off."""


@dataclass(frozen=True)
class Row:
    source: str
    name: str
    workload: str
    cores: int
    guests: Guests
    smt_off: float
    core_scheduling: float
    scheduler: Scheduler = "linux"
    guests_with_smt_off: Guests | None = None
    assumed: str = ""


_REDUCED = 0.76
_SQL = [(1, 8, 1.0), (1, 4, 1.0)]
_TPCX = [(7, 6), (5, 5)]
_VMMARK = "32 cores, 16 VMs of 4 vCPUs"
_GRUZA = "24 cores, VMs of 8 vCPUs"

# fmt: off
ROWS = [
    Row("VMware", "SQL Server, 8+4", "database", 8, _SQL, 0.65, 0.99, "esxi"),
    Row("VMware", "SQL Server, 8+4+4", "database", 8, [*_SQL, (1, 4, 1)], 0.65, 1.01, "esxi"),
    Row("VMware", "SQL Server, 8+8+4", "database", 8, [*_SQL, (1, 8, 1)], 0.64, 0.85, "esxi"),
    Row("VMware", "TPCx-V, 76% load", "database", 40, [(*guest, _REDUCED) for guest in _TPCX],
        0.81, 0.94, "esxi", assumed="VMs of 5 and 6 vCPUs"),
    Row("VMware", "TPCx-V, peak", "database", 40, [(*guest, 1) for guest in _TPCX],
        0.65, 0.84, "esxi", assumed="VMs of 5 and 6 vCPUs"),
    Row("VMware", "VMmark, reduced load", "compute", 32, [(16, 4, _REDUCED)],
        0.94, 0.94, "esxi", assumed=_VMMARK + ", 76% load"),
    Row("VMware", "VMmark, peak", "compute", 32, [(16, 4, 1)], 0.80, 0.91, "esxi", assumed=_VMMARK),
    Row("VMware", "one VM on 96 cores, reduced load", "database", 96, [(1, 192, _REDUCED)],
        0.94, 0.89, "esxi", [(1, 96, 1)], "76% load"),
    Row("VMware", "one VM on 96 cores, peak", "database", 96, [(1, 192, 1)],
        0.81, 0.75, "esxi", [(1, 96, 1)]),
    Row("Gruza", "Cassandra", "database", 24, [(12, 8, 1)], 0.53, 0.92, assumed=_GRUZA),
    Row("Gruza", "HammerDB", "database", 24, [(12, 8, 1)], 0.74, 0.80, assumed=_GRUZA),
    Row("Gruza", "SPECvirt", "compute", 24, [(10, 8, 1)], 0.68, 0.82, assumed=_GRUZA),
    Row("Pillai", "linpack", "compute", 18, [(3, 12, 1)], 0.75, 0.90),
    Row("Pillai", "TPC-C beside 192 idle VMs", "wakeful", 36, [(2, 12, 1), (192, 1, 0.1)],
        0.33, 0.52, assumed="36 cores, 2 VMs of 12 vCPUs, the rest of 1 vCPU at 10%"),
    Row("Faggioli", "Xen, kernel build", "compute", 4, [(2, 8, 1)], 0.67, 0.83, "xen"),
]
# fmt: on


def estimate_throughput(
    cores: int,
    boundary: HostBoundary,
    guests: Guests,
    workload: Workload,
    scheduler: Scheduler = "linux",
    paired: bool = False,
) -> ThroughputEstimate:
    sizes = [(vcpus, utilization) for count, vcpus, utilization in guests for _ in range(count)]
    vms = [
        VM(f"v{at}", f"t{at}", vcpus, 1, boundary, "h", paired=paired, utilization=utilization)
        for at, (vcpus, utilization) in enumerate(sizes)
    ]
    host = Host("h", cores, 2**20, boundary, scheduler=scheduler)
    return estimate_fleet_throughput(Fleet({"h": host}, {vm.name: vm for vm in vms}), workload)["h"]


def compute_hyper_v_scores(workload: Workload = WORKLOADS["compute"]) -> list[tuple[float, int]]:
    """Modelled and published scores, row by row, under the one scale factor that suits best."""
    pairs = []
    for count, scores in HYPER_V.items():
        modelled = (
            estimate_throughput(8, "host", [(count, 4, 1)], workload),
            estimate_throughput(8, "vm", [(count, 4, 1)], workload, paired=True),
            estimate_throughput(8, "process", [(count, 2, 1)], workload),
        )
        pairs += [
            (estimate.throughput, score) for estimate, score in zip(modelled, scores, strict=True)
        ]
    scale = min(
        (score / units for units, score in pairs),
        key=lambda scale: sum(abs(scale * units / score - 1) for units, score in pairs),
    )
    return [(scale * units, score) for units, score in pairs]


def compute_hyper_v_error(workload: Workload = WORKLOADS["compute"]) -> float:
    scores = compute_hyper_v_scores(workload)
    return sum(abs(modelled / score - 1) for modelled, score in scores) / len(scores)


def compute_shares(row: Row, workload: Workload) -> list[tuple[tuple[float, float, float], float]]:
    """The modelled range and the published share, with SMT off and with core scheduling."""
    unprotected = estimate_throughput(row.cores, "host", row.guests, workload, row.scheduler)
    off = estimate_throughput(row.cores, "process", row.guests_with_smt_off or row.guests, workload)
    scheduled = estimate_throughput(row.cores, "vm", row.guests, workload, row.scheduler)
    return [
        (off.compute_ratio_to(unprotected), row.smt_off),
        (scheduled.compute_ratio_to(unprotected), row.core_scheduling),
    ]


def compute_errors(
    rows: Sequence[Row], workloads: Mapping[str, Workload] = WORKLOADS
) -> list[float]:
    return [
        abs(expected - published)
        for row in rows
        for (_, expected, _), published in compute_shares(row, workloads[row.workload])
    ]
