"""The constraints of `placement.constraints` in numpy form: one VM against all hosts at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from corepair.placement.capacity import get_host_capacity
from corepair.placement.constraints import (
    MigrationDomain,
    get_ineligibility_cause,
    requires_live_agent,
)
from corepair.placement.cpu_cost import compute_core_cost, count_threads, get_shared_domain
from corepair.placement.equivalence import build_vm_key_getter
from corepair.placement.groups import GroupMembers
from corepair.placement.model import BOUNDARIES, VM
from corepair.placement.rejections import Cause, RejectionSummary
from corepair.placement.resources import BUILT_IN_CLASSES
from corepair.solver.state import (
    CORES,
    DEDICATED_CORES,
    DEDICATED_THREADS,
    MAX_CACHED_ELEMENTS,
    MEMORY,
    THREADS,
    ClusterState,
    Floats,
    Mask,
)

Exclusions = Mapping[Cause, Mask]
"""The hosts that are rejected, by cause."""
Filter = Callable[[ClusterState, VM], Iterable[tuple[Cause, Mask]]]
"""Returns each cause that it checks, with the hosts that it rejects for that cause."""

_UNREACHABLE_IDLE_THREADS = 127
_get_flavor_key = build_vm_key_getter("memory_mb")


@dataclass(frozen=True, slots=True)
class FlavorProfile:
    """The eligibility and cost of one flavor on each host, ignoring memory and usage."""

    ineligible: Exclusions
    cores: Floats
    """Infinite on ineligible hosts."""
    idle_threads: Floats
    min_reusable_threads: NDArray[np.int8] | None
    """The idle threads of its trust domain with which it costs one core less, if it ever does."""
    scarcity: Floats
    """How many more boundaries the host enforces than the least capable eligible host."""
    has_scarce_hosts: bool


def get_flavor_profile(state: ClusterState, vm: VM) -> FlavorProfile:
    key = _get_flavor_key(vm)
    profile: FlavorProfile | None = state.cache.get(key)
    if profile is None:
        if len(state.cache) * len(state.hosts) * 4 > MAX_CACHED_ELEMENTS:
            state.cache.clear()
        state.cache[key] = profile = _build_flavor_profile(state, replace(vm, memory_mb=0))
    return profile


def _build_flavor_profile(state: ClusterState, vm: VM) -> FlavorProfile:
    """Evaluates the scalar form once per host type. The extra last row is for vacant indexes."""
    causes, rows = [], []
    for host in state.host_types:
        capacity = get_host_capacity(host)
        causes.append(get_ineligibility_cause(host, vm, capacity))
        shares_cores = capacity.supports_shared_domains and get_shared_domain(vm) is not None
        remainder = vm.vcpus % capacity.width if shares_cores else 0
        rows.append(
            (*compute_core_cost(vm, capacity.width), remainder or _UNREACHABLE_IDLE_THREADS)
        )
    by_type = np.array([*rows, (0, 0, _UNREACHABLE_IDLE_THREADS)], np.float64).T
    cores, idle_threads, reusable = (column[state.host_type_indexes] for column in by_type)

    def find_hosts(cause: Cause | None) -> Mask:
        return np.array([*(other == cause for other in causes), False])[state.host_type_indexes]

    eligible, boundary_count = find_hosts(None), state.boundary_count
    min_boundary_count = boundary_count[eligible].min(initial=len(BOUNDARIES))
    scarcity = np.where(eligible, boundary_count - min_boundary_count, 0)
    can_reuse = (reusable < _UNREACHABLE_IDLE_THREADS).any()
    return FlavorProfile(
        ineligible={cause: find_hosts(cause) for cause in set(causes) if cause is not None},
        cores=np.where(eligible, cores, np.inf),
        idle_threads=idle_threads,
        min_reusable_threads=reusable.astype(np.int8) if can_reuse else None,
        scarcity=scarcity,
        has_scarce_hosts=bool(scarcity.any()),
    )


def compute_added_cost(
    state: ClusterState, vm: VM, profile: FlavorProfile | None = None
) -> tuple[Floats, Floats]:
    """`HostLoad.compute_added_cost` on every host. The cores are infinite on ineligible hosts."""
    profile = profile or get_flavor_profile(state, vm)
    if profile.min_reusable_threads is not None:
        idle_threads = state.get_idle_threads(get_shared_domain(vm) or "")
        if idle_threads is not None:
            saved = (idle_threads >= profile.min_reusable_threads).astype(np.float64)
            return profile.cores - saved, profile.idle_threads - saved * state.width
    return profile.cores, profile.idle_threads


def _get_requests(state: ClusterState, vm: VM, cores: Floats) -> dict[int, Floats | int]:
    """The amount that `vm` requests in each column that it uses."""
    requests: dict[int, Floats | int] = {
        DEDICATED_CORES if vm.dedicated else CORES: cores,
        DEDICATED_THREADS if vm.dedicated else THREADS: count_threads(vm),
        MEMORY: vm.memory_mb,
    }
    for resource_class, amount in vm.resources:
        # A class without a column is on no host, so that every host is ineligible.
        if amount and resource_class in state.columns:
            requests[state.columns[resource_class]] = amount
    return requests


def filter_eligibility(state: ClusterState, vm: VM) -> Iterator[tuple[Cause, Mask]]:
    yield from get_flavor_profile(state, vm).ineligible.items()
    yield "too_little_memory", state.max_request[:, MEMORY] < vm.memory_mb


def filter_resources(state: ClusterState, vm: VM) -> Iterator[tuple[Cause, Mask]]:
    requests = _get_requests(state, vm, compute_added_cost(state, vm)[0])
    for name in (*BUILT_IN_CLASSES, *sorted(state.resource_classes[len(BUILT_IN_CLASSES) :])):
        column = state.columns[name]
        yield name, state.get_free_column(column) < requests.get(column, 0)


def filter_groups(state: ClusterState, vm: VM) -> Iterable[tuple[Cause, Mask]]:
    if not vm.groups:
        return ()
    return [_filter_group(state, vm, members) for members in iterate_groups(state, vm, soft=False)]


def _filter_group(state: ClusterState, vm: VM, members: GroupMembers) -> tuple[Cause, Mask]:
    """Evaluates the scalar form on one host per occupied scope, and on one unoccupied host."""

    def is_rejected(host_indexes: list[int]) -> bool:
        return members.get_rejection_cause(vm, state.hosts[host_indexes[0]]) is not None

    scopes = state.get_scope_hosts(members.group)
    unoccupied = next((hosts for name, hosts in scopes.items() if name not in members.scopes), None)
    rejected = np.full(len(state.hosts), unoccupied is not None and is_rejected(unoccupied))
    for name in members.scopes:
        rejected[scopes[name]] = is_rejected(scopes[name])
    return ("affinity" if members.group.policy == "affinity" else "anti_affinity"), rejected


def iterate_groups(state: ClusterState, vm: VM, *, soft: bool) -> Iterator[GroupMembers]:
    for name in vm.groups:
        if (members := state.occupancy.group_members[name]).group.soft == soft:
            yield members


POLICY_FILTERS: tuple[Filter, ...] = (filter_groups,)
"""The constraints that neither eligibility nor free capacity decides. Add a new kind here."""
FILTERS: tuple[Filter, ...] = (filter_eligibility, filter_resources, *POLICY_FILTERS)
"""In the order of the constraints in `Occupancy`."""


def find_eligible_hosts(state: ClusterState, vm: VM) -> Mask:
    is_large_enough: Mask = state.max_request[:, MEMORY] >= vm.memory_mb
    return is_large_enough & np.isfinite(get_flavor_profile(state, vm).cores)


def find_fitting_hosts(
    state: ClusterState,
    vm: VM,
    cores: Floats | None = None,
    reserved: Mapping[int, Floats] | None = None,
) -> Mask:
    """The hosts that pass `filter_eligibility` and `filter_resources`, in fewer array operations.

    `cores` is the result of `compute_added_cost`, if the caller has it. `reserved` gives, by
    column, the capacity that must stay free; it applies to the columns that `vm` uses.
    """
    if cores is None:
        cores = compute_added_cost(state, vm)[0]
    # This also excludes overfull hosts. numpy compares with a float faster than with an int.
    hosts = state.max_memory_mb >= float(vm.memory_mb)
    if vm.resources or reserved or state.has_single_cores:
        for column, amount in _get_requests(state, vm, cores).items():
            free = state.get_free_column(column)
            hosts &= amount <= (
                free - reserved[column] if reserved and column in reserved else free
            )
    else:  # The common case: a VM whose cores fit has enough threads, so one column remains.
        hosts &= cores <= state.get_free_column(DEDICATED_CORES if vm.dedicated else CORES)
    return hosts


def apply_policy_filters(state: ClusterState, vm: VM, hosts: Mask) -> None:
    """Clear the entries of `hosts` that `POLICY_FILTERS` reject."""
    for policy_filter in POLICY_FILTERS:
        for _, rejected in policy_filter(state, vm):
            hosts &= ~rejected


def find_feasible_hosts(
    state: ClusterState,
    vm: VM,
    candidates: Mask | None = None,
    excluded: Exclusions | None = None,
    cores: Floats | None = None,
) -> Mask:
    """The `candidates`, by default all hosts, that pass all filters and do not hold `vm` yet."""
    hosts = find_fitting_hosts(state, vm, cores)
    if candidates is not None or vm.host is not None:
        _restrict_to_candidates(state, vm, hosts, candidates)
    for rejected in excluded.values() if excluded else ():
        hosts &= ~rejected
    apply_policy_filters(state, vm, hosts)
    return hosts


def _restrict_to_candidates(
    state: ClusterState, vm: VM, hosts: Mask, candidates: Mask | None
) -> None:
    if candidates is not None:
        hosts &= candidates
    for name in (vm.host, vm.migrating_to):
        if name is not None and vm.name in state.occupancy.residents.get(name, ()):
            hosts[state.host_indexes[name]] = False


def summarize_rejections(
    state: ClusterState, vm: VM, candidates: Mask | None = None, excluded: Exclusions | None = None
) -> RejectionSummary:
    """Count each rejected candidate under its first cause. `excluded` precedes `FILTERS`."""
    remaining = state.present
    _restrict_to_candidates(state, vm, remaining, candidates)
    causes: dict[Cause, int] = {}
    for results in ((excluded or {}).items(), *(stage(state, vm) for stage in FILTERS)):
        for cause, rejected in results:
            if count := int(np.count_nonzero(remaining & rejected)):
                causes[cause] = causes.get(cause, 0) + count
                remaining &= ~rejected
    return RejectionSummary(causes)


def count_fitting_copies(
    state: ClusterState, vm: VM, weights: Mapping[int, float] | None = None
) -> Floats:
    """How many copies of `vm` fit on each host if no two share a core. Ignores groups.

    `weights` gives, by column, a factor for the count that this column allows.
    """
    counts = np.where(state.max_memory_mb >= vm.memory_mb, np.inf, 0)
    for column, amount in _get_requests(state, vm, get_flavor_profile(state, vm).cores).items():
        column_counts = state.get_free_column(column).clip(0) // amount
        counts = np.minimum(counts, column_counts * (weights or {}).get(column, 1))
    return counts


def fits_within(requests: NDArray[Any], limits: NDArray[Any]) -> Mask:
    """For additive requests: whether each row is within `limits` in every resource column."""
    return cast(Mask, (requests <= limits).all(axis=-1))


def get_agent_exclusions(state: ClusterState, vm: VM) -> dict[Cause, Mask]:
    """`AgentAvailability` for the hosts with the flags `not_adopted` and `unobserved`."""
    causes = ("not_adopted", "unobserved") if requires_live_agent(vm) else ("not_adopted",)
    return {cause: state.get_flag_mask(cause) for cause in causes}


def get_migration_exclusions(state: ClusterState, domain: str | None) -> dict[Cause, Mask]:
    """`MigrationDomain` for a VM whose host is in `domain`."""
    key = "migration_domain", domain
    if key not in state.cache:
        includes_host = MigrationDomain(state.occupancy.hosts, domain).includes_host
        state.cache[key] = ~state.build_mask(filter(includes_host, state.host_indexes))
    return {"migration_domain": state.cache[key]}
