"""Replays a trace of VM requests on a fleet online: one at a time, without lookahead."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from typing import TYPE_CHECKING, NamedTuple

from corepair.placement.model import VM, Fleet, replace_vm
from corepair.placement.rejections import RejectionSummary
from corepair.solver.strategy import Strategy

if TYPE_CHECKING:
    from corepair.solver.state import ClusterState

_PROGRESS_INTERVAL_ROWS = 4096


class Arrival(NamedTuple):
    start: float
    end: float
    """Infinite for a VM that outlives the trace."""
    vm: VM


@dataclass(frozen=True, slots=True)
class FirstRejection:
    row_index: int
    vm: VM
    rejection: RejectionSummary
    vcpus: int
    """The vCPUs running at that time, including those of the fleet's own VMs."""
    stranded_threads: int


@dataclass(frozen=True, slots=True)
class ReplayResult:
    placements: list[str | None]
    """The host of each row, or None if the row was rejected or not reached."""
    request_count: int
    rejected_count: int
    peak_vcpus: int
    first_rejection: FirstRejection | None
    final_state: "ClusterState"


@dataclass(frozen=True, slots=True)
class BaselineResult:
    isolation: str
    strategy: Strategy
    vcpus_at_first_refusal: int | None


def replay_trace(
    fleet: Fleet,
    arrivals: Sequence[Arrival],
    strategy: Strategy = "balanced",
    *,
    stop_at_rejection: bool = False,
    progress: Callable[[float], None] | None = None,
    transform_vm: Callable[[VM], VM] | None = None,
) -> ReplayResult:
    """At equal timestamps, departures precede arrivals, and arrivals are in row order."""
    # Lazy, because the trace reader imports this module and must not load numpy.
    from corepair.solver.filters import summarize_rejections
    from corepair.solver.host_selector import select_host
    from corepair.solver.state import ClusterState

    state = ClusterState(fleet)
    placements: list[str | None] = [None] * len(arrivals)
    departures: list[tuple[float, int, VM, str]] = []
    vcpus = peak_vcpus = sum(vm.vcpus for vm in fleet.vms.values() if vm.host is not None)
    request_count = rejected_count = 0
    first_rejection = None
    starts = [arrival.start for arrival in arrivals]
    for row_index in sorted(range(len(arrivals)), key=starts.__getitem__):
        start, end, vm = arrivals[row_index]
        if transform_vm is not None:
            vm = transform_vm(vm)
        while departures and departures[0][0] <= start:
            _, _, departing_vm, source = heappop(departures)
            state.unassign_vm(departing_vm, source)
            vcpus -= departing_vm.vcpus
        request_count += 1
        if progress is not None and not request_count % _PROGRESS_INTERVAL_ROWS:
            progress(request_count / len(arrivals))
        if (host := select_host(state, vm, strategy)) is not None:
            placements[row_index] = host
            state.assign_vm(vm, host)
            heappush(departures, (end, row_index, vm, host))
            vcpus += vm.vcpus
            peak_vcpus = max(peak_vcpus, vcpus)
            continue
        rejected_count += 1
        if first_rejection is None:
            stranded = state.occupancy.stranded_threads
            first_rejection = FirstRejection(
                row_index, vm, summarize_rejections(state, vm), vcpus, stranded
            )
            if stop_at_rejection:
                break
    return ReplayResult(
        placements, request_count, rejected_count, peak_vcpus, first_rejection, state
    )


def replay_baselines(fleet: Fleet, arrivals: Sequence[Arrival]) -> Iterator[BaselineResult]:
    """Replay up to the first rejection under the two isolation modes that do not pair VMs."""
    hosts = {name: replace(host, boundary="process") for name, host in fleet.hosts.items()}
    isolated_vms = {name: _isolate_vm(vm) for name, vm in fleet.vms.items()}
    variants = (
        ("SMT off", replace(fleet, hosts=hosts), None),
        ("a cookie per VM", replace(fleet, vms=isolated_vms), _isolate_vm),
    )
    strategies: tuple[Strategy, ...] = ("spread", "pack")
    for isolation, variant, transform_vm in variants:
        for strategy in strategies:
            result = replay_trace(
                variant, arrivals, strategy, stop_at_rejection=True, transform_vm=transform_vm
            )
            rejection = result.first_rejection
            yield BaselineResult(isolation, strategy, rejection.vcpus if rejection else None)


def _isolate_vm(vm: VM) -> VM:
    return replace_vm(vm, boundary="vm") if vm.boundary in ("host", "tenant") else vm
