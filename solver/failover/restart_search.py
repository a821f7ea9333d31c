"""Exact search for the restarts of one outage, with a cache of proofs shared by equivalent outages.

Two outages are equivalent if their VMs and candidate hosts differ in nothing that the constraints
read. The names of VMs, hosts, tenants and groups are not part of the cache key.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import build_vm_key_getter
from corepair.placement.groups import get_scope
from corepair.placement.model import VM
from corepair.solver.budget import TimeBudget
from corepair.solver.state import ClusterState

WORK_BUDGET = 25.0
"""For all outages of one fleet, in searches of maximum cost. Deterministic, so results repeat."""
_MIN_SEARCH_COST = 0.1
_MAX_SEARCH_WORK = 0.05
"""In CP-SAT's deterministic seconds."""
_MAX_VM_HOST_PAIRS = 2_500

FindHosts = Callable[[VM, int], Sequence[str]]
"""Returns at most the given number of hosts that accept the VM."""

# The omitted fields affect only eligibility, and each host's key lists its eligible VMs.
_get_request_key = build_vm_key_getter("zone", "traits", "promised")


@dataclass(frozen=True, slots=True)
class SearchResult:
    placements: Mapping[str, str] | None
    proven: bool
    """If `placements` is None: whether it is certain that none exist."""


_UNKNOWN = SearchResult(None, proven=False)


class RestartSearch:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._remaining_work = WORK_BUDGET
        self._cache: dict[Hashable, dict[Hashable, tuple[list[int] | None, bool]]] = {}
        """By VM key, then by host key: the host index of each VM, and whether that is proven."""

    def place_all(self, vms: Sequence[VM], find_hosts: FindHosts) -> SearchResult:
        """Cached results stay available after the work budget is exhausted."""
        vms = sorted(vms, key=lambda vm: (vm.memory_mb, vm.vcpus, repr(_get_request_key(vm))))
        domains = list(dict.fromkeys(filter(None, map(get_shared_domain, vms))))
        members = self._state.occupancy.group_members
        all_groups = dict.fromkeys(name for vm in vms for name in vm.groups)
        groups = [name for name in all_groups if not members[name].group.soft]
        vm_key = self._build_vm_key(vms, domains, groups)
        if self._remaining_work <= 0 and vm_key not in self._cache:
            return _UNKNOWN

        max_host_count = _MAX_VM_HOST_PAIRS // len(vms)
        eligible_vms: dict[str, list[int]] = {}
        for vm_index, vm in enumerate(vms):
            for host in find_hosts(vm, max_host_count + 1):
                eligible_vms.setdefault(host, []).append(vm_index)
            if len(eligible_vms) > max_host_count:
                self._remaining_work -= _MIN_SEARCH_COST
                return _UNKNOWN
        host_keys = {
            host: (tuple(vm_indexes), *self._build_host_key(host, domains, groups))
            for host, vm_indexes in eligible_vms.items()
        }
        hosts = sorted(host_keys, key=host_keys.__getitem__)
        host_key = tuple(host_keys[host] for host in hosts)
        if host_key not in self._cache.get(vm_key, ()):
            if self._remaining_work <= 0:
                return _UNKNOWN
            solution = self._solve_model(vms, hosts, eligible_vms)
            self._cache.setdefault(vm_key, {})[host_key] = solution
        host_indexes, proven = self._cache[vm_key][host_key]
        if host_indexes is None:
            return SearchResult(None, proven)
        pairs = zip(vms, host_indexes, strict=True)
        return SearchResult({vm.name: hosts[host_index] for vm, host_index in pairs}, proven)

    def _solve_model(
        self, vms: Sequence[VM], hosts: Sequence[str], eligible_vms: Mapping[str, Sequence[int]]
    ) -> tuple[list[int] | None, bool]:
        from corepair.solver.cp_sat.model import PlacementModel

        allowed = {(vms[index].name, host) for host in hosts for index in eligible_vms[host]}
        model = PlacementModel(
            self._state.occupancy, vms, hosts, lambda vm, host: (vm.name, host) in allowed
        )
        model.require_all_placed()
        solution = model.minimize_objective(0, _MAX_SEARCH_WORK, TimeBudget())
        model_cost = len(vms) * len(hosts) / _MAX_VM_HOST_PAIRS
        search_cost = min(solution.work / _MAX_SEARCH_WORK, 1)
        self._remaining_work -= max(model_cost, search_cost, _MIN_SEARCH_COST)
        if solution.placements is None:
            return None, solution.proven
        return [hosts.index(solution.placements[vm.name]) for vm in vms], True

    def _build_vm_key(self, vms: Sequence[VM], domains: list[str], groups: list[str]) -> Hashable:
        vm_keys = tuple(
            (
                _get_request_key(vm),
                domains.index(domain) if (domain := get_shared_domain(vm)) else None,
                tuple(groups.index(name) for name in vm.groups if name in groups),
            )
            for vm in vms
        )
        group_keys = tuple(
            (members.group.policy, members.group.max_per_scope, bool(members.scopes))
            for members in (self._state.occupancy.group_members[name] for name in groups)
        )
        return vm_keys, group_keys

    def _build_host_key(
        self, name: str, domains: list[str], groups: list[str]
    ) -> tuple[tuple[float, ...], tuple[tuple[str, int], ...]]:
        """The host's free capacity, and for each hard group its scope and member count there."""
        state, host_index = self._state, self._state.host_indexes[name]
        load = state.loads[host_index]
        free_capacity = (
            load.capacity.width,
            load.capacity.supports_shared_domains,
            *state.free[host_index].tolist(),
            *(load.domains.get(domain, 0) % load.capacity.width for domain in domains),
        )
        scopes = []
        for members in (state.occupancy.group_members[group] for group in groups):
            scope = get_scope(members.group, state.hosts[host_index])
            shared_scope = "" if members.group.scope == "host" else scope
            scopes.append((shared_scope, len(members.scopes.get(scope, ()))))
        return free_capacity, tuple(scopes)
