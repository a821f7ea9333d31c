"""Bundles the VMs that belong on one host, so that later steps can ignore trust domains."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import le

import numpy as np

from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import build_vm_key_getter
from corepair.placement.model import VM
from corepair.solver.construction.context import PackingContext
from corepair.solver.state import CORES, THREADS, ClusterState

Bundle = tuple[VM, ...]

_MIN_THREAD_SHARE = 0.1
"""Bundles fill the widest cores among the cost models with this share of the free threads."""
_MAX_PARTNERS = 8
_get_unsized_key = build_vm_key_getter("vcpus", "memory_mb", "resources")


def get_eligibility_key(vm: VM) -> object:
    """VMs with equal keys are eligible for the same hosts, apart from their size."""
    classes = tuple(name for name, amount in vm.resources if amount) if vm.resources else ()
    return _get_unsized_key(vm), classes


def fill_stranded_threads(context: PackingContext) -> list[VM]:
    """Assign small VMs to their domain's idle threads. Returns the VMs that remain unassigned."""
    state, vms = context.state, context.list_unassigned_vms()
    if not vms or not (idle_threads := context.find_idle_threads()):
        return vms
    remaining_vms = []
    for vm in sorted(vms, key=lambda vm: (vm.vcpus, vm.memory_mb)):
        hosts = idle_threads.get(get_shared_domain(vm) or "", {})
        groups = [state.occupancy.group_members[name] for name in vm.groups]
        # One member must not choose the scope of a whole affinity group.
        is_first_member = any(m.group.policy == "affinity" and not m.scopes for m in groups)
        for host, threads in () if is_first_member else list(hosts.items())[:_MAX_PARTNERS]:
            filled_threads = vm.vcpus % state.loads[host].capacity.width
            if not 0 < filled_threads <= threads:
                continue
            del hosts[host]
            has_conflict = any(m.get_rejection_cause(vm, state.hosts[host]) for m in groups)
            if not has_conflict and context.try_assign((vm,), host):
                if filled_threads < threads:
                    hosts[host] = threads - filled_threads
                break
            if vm.groups or vm.zone or vm.traits or vm.resources:
                hosts[host] = threads  # Another VM may fit, so the host is requeued.
        else:
            remaining_vms.append(vm)
    return remaining_vms


def build_bundles(context: PackingContext, vms: Iterable[VM]) -> list[Bundle]:
    """Bundle the members of host affinity groups, and a domain's odd VMs into whole cores."""
    state, width = context.state, _select_core_width(context)
    groups = {name: members.group for name, members in state.occupancy.group_members.items()}
    bundles: list[Bundle] = []
    vms_by_group: dict[str, list[VM]] = defaultdict(list)
    odd_vms: dict[object, list[VM]] = defaultdict(list)
    for vm in vms:
        affinities = vm.groups and tuple(n for n in vm.groups if groups[n].policy == "affinity")
        if affinities and (names := [n for n in affinities if groups[n].scope == "host"]):
            vms_by_group[min(names, key=lambda name: groups[name].soft)].append(vm)
        elif vm.vcpus % width and (domain := get_shared_domain(vm)) is not None:
            odd_vms[domain, get_eligibility_key(vm), affinities].append(vm)
        else:
            bundles.append((vm,))
    # The limits are those of the median host among the hosts that offer each class.
    columns = context.max_request[context.is_open].T
    limits = [float(np.median(column[column > 0])) if column.any() else 0.0 for column in columns]
    limits[THREADS] = limits[CORES]
    for members in vms_by_group.values():
        has_one_group = len({name for vm in members for name in vm.groups}) == 1
        if has_one_group and _is_within_limits(state, members, limits):
            bundles.append(tuple(members))
        else:
            bundles.extend((vm,) for vm in members)
    limits = [limit / 2 for limit in limits]
    limits[THREADS] = max(limits[THREADS], width)
    anti_affinities = {name for name, group in groups.items() if group.policy == "anti-affinity"}
    for members in odd_vms.values():
        if len(members) == 1:
            bundles.append((members[0],))
        else:
            bundles.extend(_bundle_odd_vms(state, members, width, limits, anti_affinities))
    return bundles


def _select_core_width(context: PackingContext) -> int:
    free_threads = context.get_free_capacity()[:, CORES] * context.is_open
    totals = np.bincount(context.cost_model, free_threads, len(context.cost_models))
    widths = (
        capacity.width
        for capacity, threads in zip(context.cost_models, totals, strict=True)
        if capacity.supports_shared_domains and threads >= _MIN_THREAD_SHARE * totals.sum()
    )
    return max(widths, default=1)


def _is_within_limits(state: ClusterState, vms: list[VM], limits: list[float]) -> bool:
    totals = map(sum, zip(*map(state.build_request_row, vms), strict=True))
    return all(map(le, totals, limits))


def _bundle_odd_vms(
    state: ClusterState, vms: list[VM], width: int, limits: list[float], anti_affinities: set[str]
) -> Iterator[Bundle]:
    """Complete each VM's last core with the smallest VMs, preferring those that add no core."""
    vms.sort(key=lambda vm: (bool(vm.groups), vm.vcpus, vm.memory_mb), reverse=True)
    stacks: list[list[VM]] = [[] for _ in range(width)]
    for vm in vms:
        stacks[vm.vcpus % width].append(vm)
    bundled: set[str] = set()
    for first_vm in vms:
        partner: VM | None = first_vm if first_vm.name not in bundled else None
        members, vcpus, excluded_groups = [], 0, set[str]()
        while partner is not None:
            bundled.add(partner.name)
            members.append(partner)
            vcpus += partner.vcpus
            excluded_groups |= anti_affinities.intersection(partner.groups)
            if not (idle_threads := -vcpus % width):
                break
            partners = (
                vm
                for remainder in (*range(idle_threads, 0, -1), *range(width - 1, idle_threads, -1))
                for vm in _peek_unbundled(stacks[remainder], bundled)
                if excluded_groups.isdisjoint(vm.groups)
                and _is_within_limits(state, [*members, vm], limits)
            )
            partner = next(partners, None)
        if members:
            yield tuple(members)


def _peek_unbundled(stack: list[VM], bundled: set[str]) -> Iterator[VM]:
    while stack and stack[-1].name in bundled:
        stack.pop()
    return (vm for vm in stack[: -_MAX_PARTNERS - 1 : -1] if vm.name not in bundled)
