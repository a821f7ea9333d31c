"""The entry point for the Nova filter: selects among Nova's candidates, and holds the host."""

from collections import Counter

from corepair.agents.nova.protocol import (
    SchedulingRequest,
    SchedulingResponse,
)
from corepair.control.backup import RESTORE_PAUSE_REASON
from corepair.control.errors import Problem
from corepair.control.openstack.connection import (
    get_host_detail,
    get_nova_name,
    index_hosts_by_nova_name,
)
from corepair.control.openstack.nova.records import Server
from corepair.control.openstack.refusals import REFUSAL_ACTION
from corepair.control.openstack.scheduling.completed_moves import finish_completed_move
from corepair.control.openstack.scheduling.handlers import OperationContext, handle_operation
from corepair.control.openstack.scheduling.operations import determine_operation
from corepair.control.openstack.translation import translate_group
from corepair.control.scheduling.cpu_pools import hold_with_pool_resize
from corepair.control.scheduling.host_selection import (
    NoHostFitsError,
    SelectionOptions,
)
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import (
    GroupRecord,
    HostRecord,
    VMRecord,
    VMSpec,
    build_vm,
    remove_isolation,
    replace,
)
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import resolve_policy
from corepair.placement.model import get_strongest_boundary
from corepair.placement.rejections import RejectionSummary
from corepair.solver.filters import get_agent_exclusions
from corepair.solver.host_selector import rank_hosts

MAX_CELL_UPDATES_PER_REQUEST = 50


def schedule_server(
    transaction: FleetTransaction, request: SchedulingRequest, nova_server: Server | None = None
) -> SchedulingResponse:
    """Prefers adopted hosts. A VM without promised isolation may fall back on the others.

    `nova_server` is the result of `read_moving_server`.
    """
    finish_completed_move(transaction, request, nova_server)
    cache, hosts_by_name = transaction.cache, index_hosts_by_nova_name(transaction.cache)
    _record_cells(transaction, request, hosts_by_name)
    adopted, unadopted = [], []
    for name in request.hosts:
        if (host := hosts_by_name.get(name)) and host.adopted:
            adopted.append(host.name)
        else:
            unadopted.append(name)
    if request.group and request.group.id not in cache.groups:
        transaction.put_group(GroupRecord(translate_group(request.group), request.project, "nova"))
    record = cache.vms.get(request.server)
    spec = _build_spec(request, record)
    policy = resolve_policy(cache, spec)
    fallback = [] if policy.promised else unadopted
    avoided = [hosts_by_name[name].name for name in request.avoid if name in hosts_by_name]
    avoided += _find_hosts_too_small_for_group(cache, request, spec, adopted)

    operation = determine_operation(record, spec, adopted, request.exists)
    options = SelectionOptions(adopted, avoided, request.limit - 1)
    context = OperationContext(transaction, request.server, spec, options)
    vm = build_vm(record.key if record else spec.name, spec, policy)
    try:
        hosts = hold_with_pool_resize(
            transaction, vm, adopted, lambda: handle_operation(operation, context)
        )
    except Problem as problem:
        # An error response makes the filter use its cached policy, which is newer than a restored
        # database and allows evacuations during a pause.
        is_paused = problem.code == "awaiting_sync"
        if is_paused and (request.exists or cache.paused == RESTORE_PAUSE_REASON):
            raise
        if fallback:
            candidates = [hosts_by_name[name].name for name in fallback if name in hosts_by_name]
            reason = _audit_pass_through(transaction, spec, candidates)
            return SchedulingResponse(fallback, reason=reason)
        if not isinstance(problem, NoHostFitsError):
            return _refuse_request(transaction, spec, problem.detail)
        causes = Counter(problem.refusal.causes) + Counter(not_adopted=len(unadopted))
        summary = RejectionSummary(causes)
        return _refuse_request(transaction, spec, str(summary))
    ranked = [get_nova_name(cache.hosts[name]) for name in hosts]
    return SchedulingResponse(ranked + (fallback if len(ranked) < request.limit else []), held=True)


def _build_spec(request: SchedulingRequest, record: VMRecord | None) -> VMSpec:
    """Omits the zone and the traits, which Nova's own filters have already applied."""
    spec = VMSpec(
        request.server,
        request.project,
        request.vcpus,
        request.memory_mb,
        request.boundary,
        groups=(request.group.id,) if request.group else (),
        dedicated=request.dedicated,
        emulator_thread=request.emulator_thread,
        flavor=request.flavor,
        live_migratable=request.live_migratable,
        evacuable=request.evacuable,
    )
    if record is None:
        return spec
    spec = replace(spec, name=record.name, groups=record.spec.groups, movable=record.spec.movable)
    if spec.flavor == record.spec.flavor:
        spec = replace(
            spec, live_migratable=record.spec.live_migratable, evacuable=record.spec.evacuable
        )
    if record.spec.boundary:
        spec = replace(
            spec, boundary=get_strongest_boundary(spec.boundary or "host", record.spec.boundary)
        )
    recorded_spec = replace(record.spec, zone=None)
    return (
        recorded_spec
        if spec == replace(recorded_spec, traits=frozenset(), utilization=None)
        else spec
    )


def _find_hosts_too_small_for_group(
    cache: FleetCache, request: SchedulingRequest, spec: VMSpec, candidates: list[str]
) -> list[str]:
    """The best host for the first server of an affinity multi-create may not fit the others."""
    group, server_count = request.group, request.servers
    if server_count == 1 or group is None or translate_group(group).policy != "affinity":
        return []
    vcpus = server_count * (spec.vcpus + spec.vcpus % 2)
    combined_spec = replace(spec, vcpus=vcpus, memory_mb=server_count * spec.memory_mb)
    vm, state = build_vm(spec.name, combined_spec, resolve_policy(cache, spec)), cache.cluster_state
    if state.occupancy.group_members[group.id].scopes:
        return []  # The first member is already placed.
    fitting_hosts = rank_hosts(
        state,
        vm,
        "spread",
        request.limit,
        state.build_mask(candidates),
        get_agent_exclusions(state, vm),
    )
    return [name for name in candidates if name not in fitting_hosts] if fitting_hosts else []


def _audit_pass_through(transaction: FleetTransaction, spec: VMSpec, candidates: list[str]) -> str:
    """Record which unadopted host corepair would select, and return the reason for the filter."""
    state, strategy = transaction.cache.cluster_state, transaction.settings.strategy
    vm = build_vm(spec.name, spec, resolve_policy(transaction.cache, spec))
    mask = state.build_mask(candidates)
    ranked = rank_hosts(state, vm, strategy, 1, mask) or rank_hosts(
        state, remove_isolation(vm), strategy, 1, mask
    )
    host = ranked[0] if ranked else None
    transaction.add_audit_entry(
        "openstack.pass_through", spec.name, tenant=spec.tenant, would_choose=host
    )
    return f"no adopted host fits; corepair would have chosen {host or 'none of the others'}"


def _refuse_request(transaction: FleetTransaction, spec: VMSpec, reason: str) -> SchedulingResponse:
    transaction.add_audit_entry(REFUSAL_ACTION, spec.name, tenant=spec.tenant, reason=reason)
    return SchedulingResponse([], reason=reason)


def _record_cells(
    transaction: FleetTransaction, request: SchedulingRequest, hosts_by_name: dict[str, HostRecord]
) -> None:
    """Nova's API does not expose a host's cell, but the scheduler's candidates do."""
    updates = [
        (record, cell)
        for cell, names in request.candidates.items()
        for name in names
        if (record := hosts_by_name.get(name))
        and record.details
        and get_host_detail(record, "cell") != cell
    ]
    for record, cell in updates[:MAX_CELL_UPDATES_PER_REQUEST]:
        transaction.put_host(replace(record, details={**(record.details or {}), "cell": cell}))
