"""Placement routines that the analyses share: one-by-one admission, and batch packing."""

import math
import random
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice

from corepair.placement.capacity import get_host_capacity
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.cpu_cost import compute_min_threads
from corepair.placement.equivalence import VM_KEY_FIELDS, get_vm_key
from corepair.placement.errors import InputError
from corepair.placement.model import VM, Fleet, Host, build_vm
from corepair.placement.rejections import RejectionSummary
from corepair.placement.validation import MAX_HOSTS
from corepair.solver.filters import summarize_rejections
from corepair.solver.host_selector import select_host
from corepair.solver.planners.pack.planner import PackingResult, pack_fleet
from corepair.solver.state import DEDICATED_THREADS, THREADS, ClusterState
from corepair.solver.strategy import Strategy

MAX_ADDED_VMS = 1_000_000
_UNLIMITED_SECONDS = 1e6
_HOST_COUNT_MARGIN = 1.03


@dataclass(frozen=True, slots=True)
class AdmissionResult:
    added: list[tuple[VM, str]]
    rejected_vm: VM | None
    """None if all VMs were admitted, or `MAX_ADDED_VMS` of them."""
    rejection: RejectionSummary | None

    @property
    def vcpus(self) -> int:
        return sum(vm.vcpus for vm, _ in self.added)


def admit_vms(state: ClusterState, vms: Iterable[VM]) -> AdmissionResult:
    """Assign `vms` in `state` one by one, as the service would, until the first is rejected."""
    added: list[tuple[VM, str]] = []
    for vm in islice(vms, MAX_ADDED_VMS):
        if (host := select_host(state, vm, "pack")) is None:
            return AdmissionResult(added, vm, summarize_rejections(state, vm))
        state.assign_vm(vm, host)
        added.append((vm, host))
    return AdmissionResult(added, None, None)


def estimate_additional_vm_count(state: ClusterState, templates: Sequence[VM]) -> int:
    """How many VMs like `templates` the total free threads and memory hold. An overestimate."""
    if not templates:
        return 0
    by_memory = state.max_memory_mb.clip(0).sum() / sum(vm.memory_mb for vm in templates)
    free_threads = (state.free[:, THREADS] + state.free[:, DEDICATED_THREADS]).clip(0).sum()
    return int(min(by_memory, free_threads / sum(vm.vcpus for vm in templates)) * len(templates))


def admit_until_full(state: ClusterState, templates: Sequence[VM]) -> AdmissionResult:
    """Assign VMs like `templates` in `state` until one is rejected."""
    if estimate_additional_vm_count(state, templates) > MAX_ADDED_VMS:
        raise InputError(
            f"the hosts may have capacity for over {MAX_ADDED_VMS:,} more VMs, which is the limit "
            "of this analysis; run it on a part of the fleet"
        )
    return admit_vms(state, generate_similar_vms(templates))


def pack_all(fleet: Fleet, strategy: Strategy, time_limit: float) -> PackingResult:
    """Like `pack_fleet`, but evaluates every VM even if that exceeds `time_limit`.

    A VM that was not evaluated would be reported as not fitting.
    """
    return pack_fleet(fleet, strategy, _UNLIMITED_SECONDS, improvement_time_limit=time_limit)


def make_synthetic_name(index: int) -> str:
    """The trailing space prevents a collision: valid VM and host names never end in one."""
    return f"new-{index} "


def generate_similar_vms(templates: Sequence[VM]) -> Iterator[VM]:
    """Yield ungrouped copies of `templates` endlessly, in a seeded random order."""
    shuffled = random.Random(0).sample(templates, len(templates))
    field_names = (*VM_KEY_FIELDS, "tenant", "utilization")
    field_sets = ({name: getattr(vm, name) for name in field_names} for vm in shuffled)
    for index, fields in enumerate(cycle(field_sets)):
        yield build_vm({"name": make_synthetic_name(index), **fields})


def get_host_shape(host: Host) -> Host:
    """Equal for hosts that accept the same VMs, once an agent has measured them."""
    return replace(host, name="", rack=None, migration_domain=None, awaits_measurement=False)


def filter_servable_vms(vms: Iterable[VM], hosts: Iterable[Host]) -> list[VM]:
    """Return the `vms` for which at least one of `hosts` is eligible."""
    shapes = list(dict.fromkeys(map(get_host_shape, hosts)))
    is_servable: dict[Hashable, bool] = {}
    servable_vms = []
    for vm in vms:
        if (key := get_vm_key(vm)) not in is_servable:
            is_servable[key] = any(get_ineligibility_cause(shape, vm) is None for shape in shapes)
        if is_servable[key]:
            servable_vms.append(vm)
    return servable_vms


def get_in_service_hosts(hosts: Mapping[str, Host]) -> dict[str, Host]:
    """For long-term planning: hosts in maintenance count as active, and down hosts are omitted."""
    return {
        name: replace(host, state="active") for name, host in hosts.items() if host.state != "down"
    }


@dataclass(frozen=True, slots=True)
class Repacking:
    hosts: Mapping[str, Host]
    """The fleet's hosts, and the copies that were added."""
    placements: Mapping[str, str]
    unplaced: list[str]
    hosts_bound: int
    stranded_threads: int

    @property
    def hosts_used(self) -> int:
        return len(set(self.placements.values()))


def pack_with_copies(fleet: Fleet, models: Sequence[Host], time_limit: float) -> Repacking:
    """Pack unplaced VMs on the fewest hosts, adding copies of `models` if they need more."""
    vms = filter_servable_vms(fleet.vms.values(), [*fleet.hosts.values(), *models])
    unservable = list(fleet.vms.keys() - {vm.name for vm in vms})
    hosts = dict(fleet.hosts)
    copies = _generate_host_copies(models, fleet.hosts)
    fleet = replace(fleet, vms={vm.name: vm for vm in vms})

    def add_hosts(host_count: int) -> None:
        host_count = max(min(host_count, MAX_HOSTS - len(hosts)), 0)
        hosts.update((host.name, host) for host in islice(copies, host_count))

    add_hosts(_estimate_host_count(vms, models) - len(hosts))
    packing = pack_all(replace(fleet, hosts=dict(hosts)), "pack", time_limit)
    placements, bound = dict(packing.placements), packing.hosts_bound
    pending = filter_servable_vms((fleet.vms[name] for name in packing.unplaced), models)
    while pending:
        # A host per VM suffices where the estimate is low: for VMs that few models are eligible
        # for, that are in anti-affinity groups, or that request a counted resource class.
        add_hosts(
            max(2 * _estimate_host_count(pending, models), min(len(pending), 500), len(models))
        )
        fleet = replace(fleet.with_placements(packing.placements), hosts=dict(hosts))
        packing = pack_all(fleet, "pack", time_limit / 4)
        placements |= packing.placements
        pending = [vm for vm in pending if vm.name in packing.unplaced and packing.placements]
    unplaced = sorted([*unservable, *packing.unplaced])
    return Repacking(hosts, placements, unplaced, bound, packing.stranded_threads)


def _generate_host_copies(models: Sequence[Host], used_names: Collection[str]) -> Iterator[Host]:
    """Cycle through `models`, with new racks in each cycle."""
    names = (name for name in map(make_synthetic_name, count()) if name not in used_names)
    # Any slice of a shuffled list has the models in about their overall proportions.
    shuffled = random.Random(0).sample(models, len(models))
    for cycle_index in count() if models else ():
        for model in shuffled:
            rack = f"{model.rack or ''} {make_synthetic_name(cycle_index)}"
            yield replace(model, name=next(names), rack=rack)


def _estimate_host_count(vms: Sequence[VM], models: Sequence[Host]) -> int:
    """The number of hosts to offer to the packer, which determines how many are needed."""
    if not models:
        return 0
    capacities = [get_host_capacity(model) for model in models]
    width = max(capacity.width for capacity in capacities)
    threads = sum(capacity.shared.threads + capacity.dedicated.threads for capacity in capacities)
    memory_mb = sum(capacity.memory_mb for capacity in capacities)
    by_threads = sum(compute_min_threads(vm, [width]) for vm in vms) / max(threads, 1)
    by_memory = sum(vm.memory_mb for vm in vms) / max(memory_mb, 1)
    return math.ceil(max(by_threads, by_memory) * len(models) * _HOST_COUNT_MARGIN)
