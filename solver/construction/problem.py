"""The batch as a vector bin-packing problem: equivalent bundles form one item with a count."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from corepair.placement.capacity import HostCapacity, HostLoad
from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import get_vm_key
from corepair.placement.resources import BUILT_IN_CLASSES
from corepair.solver.construction.bundles import Bundle, get_eligibility_key
from corepair.solver.construction.context import ALL, HostSelection, PackingContext
from corepair.solver.equivalence_classes import group_by_key
from corepair.solver.filters import find_eligible_hosts, fits_within
from corepair.solver.state import CORES, DEDICATED_CORES, MEMORY, ClusterState, Floats, Ints, Mask

Plan = dict[int, dict[int, int]]
"""For each host, the count of each item."""


@dataclass(frozen=True, slots=True)
class PackingProblem:
    """Items and free capacity, in the units of `PackingContext`. Groups are not modelled.

    Each bundle is charged as if it joined no domain on its host. Sizes are therefore additive, and
    a plan that fits here satisfies the capacity rule.
    """

    sizes: Ints
    """`[cost_model, item, resource]`."""
    counts: Ints
    vcpus: Ints
    eligibility_class: Ints
    """Each item's row of `eligible`."""
    eligible: Mask
    """`[eligibility_class, host]`: whether the host is open and eligible, regardless of size."""
    free: Ints
    max_request: Ints
    cost_model: Ints
    used: Mask
    boundary_count: Ints

    @property
    def vcpu_penalty(self) -> int:
        """The cost of one unplaced vCPU. It exceeds the cost of all hosts."""
        return 2 * len(self.free) + 1

    @property
    def item_count(self) -> int:
        return int(np.count_nonzero(self.counts))

    @property
    def usable_hosts(self) -> Mask:
        return np.asarray(self.eligible.any(axis=0))

    @property
    def eligible_host_counts(self) -> Ints:
        """By item."""
        return np.asarray(self.eligible.sum(axis=1)[self.eligibility_class])

    @property
    def ranking_columns(self) -> list[int]:
        """Cores, memory and the counted classes."""
        return [CORES, MEMORY, *range(len(BUILT_IN_CLASSES), self.free.shape[1])]

    def compute_weights(self, prices: Floats) -> Floats:
        """Return each item's priced size under its cheapest cost model."""
        return np.asarray((self.sizes @ prices).min(axis=0))

    def compute_size_limits(self, hosts: HostSelection = ALL) -> Ints:
        return np.minimum(self.free[hosts], self.max_request[hosts])

    def find_feasible_hosts(self, item: int, hosts: HostSelection = ALL) -> Mask:
        fits = fits_within(
            self.sizes[self.cost_model[hosts], item], self.compute_size_limits(hosts)
        )
        return np.asarray(fits & self.eligible[self.eligibility_class[item], hosts])

    def find_feasible_items(self, host: int, items: Ints | slice = ALL) -> Mask:
        fits = fits_within(self.sizes[self.cost_model[host], items], self.compute_size_limits(host))
        return np.asarray(fits & self.eligible[self.eligibility_class[items], host])

    def count_copies(self, item: int, hosts: HostSelection = ALL) -> Ints:
        """Return how many bundles of `item` the free capacity of each host holds."""
        columns = np.flatnonzero(self.sizes[0, item])
        sizes = self.sizes[:, item, columns][self.cost_model[hosts]]
        return np.asarray((self.free[hosts][:, columns] // sizes).min(axis=1))

    def group_equivalent_hosts(self) -> list[list[int]]:
        """Partition the usable hosts into classes, each sorted by boundary count."""
        eligibility, limits = np.packbits(self.eligible, axis=0).T, self.compute_size_limits()
        keys = np.column_stack([self.cost_model, self.used, self.free, limits, eligibility])
        classes = group_by_key(
            np.flatnonzero(self.usable_hosts).tolist(), lambda h: keys[h].tobytes()
        )
        return [sorted(hosts, key=self.boundary_count.__getitem__) for hosts in classes.values()]

    def subtract_plan(self, plan: Plan) -> "PackingProblem":
        """Return the residual problem."""
        counts, free, used = self.counts.copy(), self.free.copy(), self.used.copy()
        rows = [(host, *entry) for host, pattern in plan.items() for entry in pattern.items()]
        hosts, items, copies = np.array(rows, np.int64).reshape(-1, 3).T
        np.subtract.at(counts, items, copies)
        np.subtract.at(free, hosts, self.sizes[self.cost_model[hosts], items] * copies[:, None])
        used[hosts] = True
        return replace(self, counts=counts, free=free, used=used)

    def compute_cost(self, plan: Plan) -> int:
        """Return the hosts in use under `plan`, plus the penalties for unplaced vCPUs."""
        residual = self.subtract_plan(plan)
        return int(residual.counts @ self.vcpus) * self.vcpu_penalty + int(residual.used.sum())


def merge_plans(first: Plan, second: Plan) -> Plan:
    hosts = first.keys() & second.keys()
    sums = {host: dict(Counter(first[host]) + Counter(second[host])) for host in hosts}
    return first | second | sums


def build_problem(
    context: PackingContext, bundles: Iterable[Bundle], *, optimistic: bool = False
) -> tuple[PackingProblem, list[list[Bundle]]]:
    """Return the problem, and the bundles of each item.

    `optimistic` is for bounds: it charges a VM of a shared domain for its own threads only.
    """
    state = context.state
    class_by_key: dict[object, int] = {}
    class_by_mask: dict[bytes, int] = {}
    items: dict[tuple[object, int, int], list[Bundle]] = {}
    for members in group_by_key(bundles, _get_bundle_key).values():
        bundle = members[0]
        if (key := frozenset(map(get_eligibility_key, bundle))) not in class_by_key:
            mask = _find_eligible_hosts(context, bundle).tobytes()
            class_by_key[key] = class_by_mask.setdefault(mask, len(class_by_mask))
        size = tuple(_compute_size(state, bundle, m, optimistic) for m in context.cost_models)
        item = size, sum(vm.vcpus for vm in bundle), class_by_key[key]
        items.setdefault(item, []).extend(members)
    sizes = np.array([size for size, _, _ in items], np.int64)
    sizes = sizes.reshape(len(items), len(context.cost_models), len(state.resource_classes))
    eligible = np.frombuffer(b"".join(class_by_mask), np.bool_)
    return PackingProblem(
        sizes=sizes.swapaxes(0, 1).copy(),
        counts=np.array([len(members) for members in items.values()], np.int64),
        vcpus=np.array([vcpus for _, vcpus, _ in items], np.int64),
        eligibility_class=np.array([index for _, _, index in items], np.int64),
        eligible=eligible.reshape(len(class_by_mask), len(state.hosts)),
        free=context.get_free_capacity(),
        max_request=context.max_request,
        cost_model=context.cost_model,
        used=state.used,
        boundary_count=state.boundary_count.astype(np.int64),
    ), list(items.values())


def _get_bundle_key(bundle: Bundle) -> object:
    if len(bundle) == 1:
        return get_vm_key(bundle[0])
    tenants = [vm.tenant for vm in bundle]
    return tuple((get_vm_key(vm), tenants.index(vm.tenant)) for vm in bundle)


def _find_eligible_hosts(context: PackingContext, bundle: Bundle) -> Mask:
    """Eligibility is evaluated at the minimum size, so that all sizes share a class."""
    hosts = context.is_open.copy()
    for vm in bundle:
        resources = tuple(
            (resource_class, min(amount, 1)) for resource_class, amount in vm.resources
        )
        probe = replace(vm, vcpus=1, memory_mb=1, emulator_thread=False, resources=resources)
        hosts &= find_eligible_hosts(context.state, probe)
    return hosts


def _compute_size(
    state: ClusterState, bundle: Bundle, capacity: HostCapacity, optimistic: bool
) -> tuple[int, ...]:
    load = HostLoad(capacity)
    for vm in bundle:
        load.add_vm(vm)
    size = list(state.build_usage_row(load))
    size[CORES] *= capacity.width
    size[DEDICATED_CORES] *= capacity.width
    if optimistic and capacity.supports_shared_domains and get_shared_domain(bundle[0]):
        size[CORES] = load.shared.threads
    return tuple(size)
