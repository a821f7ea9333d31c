"""The filter and the weigher. Nova creates one instance of each, shared by all threads."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from nova.conf import CONF
from nova.scheduler import filters, utils, weights

from corepair.agents.nova.flavors import FlavorRequirements, parse_requirements
from corepair.agents.nova.options import read_options
from corepair.agents.nova.protocol import SchedulingRequest, SchedulingResponse, ServerGroup
from corepair.agents.nova.scheduling_client import SchedulingClient

LOG = logging.getLogger(__name__)


class _Operation(Enum):
    """As far as the request spec shows. The service distinguishes the kinds of move."""

    BOOT = auto()
    MOVE = auto()
    """A migration, evacuation, resize or unshelve."""
    REBUILD = auto()


@dataclass(slots=True)
class _RequestState:
    """The decision for one request. It is stored on Nova's request spec, and has its lifetime."""

    server: str | None = None
    ranks: dict[str, int] = field(default_factory=dict)


def _get_request_state(spec: Any) -> _RequestState:
    state: _RequestState = vars(spec).setdefault("_corepair_progress", _RequestState())
    return state


class _UnclaimableCandidates(list[Any]):
    """Allocation candidates that filters still see, but that Nova will not claim.

    Each server of a multi-create chooses among the hosts that passed for the server before. So
    where no weigher can keep the held host first, the others pass with their candidates wrapped in
    this falsy list.
    """

    def __bool__(self) -> bool:
        return False


class CorepairFilter(filters.BaseHostFilter):  # type: ignore[misc]
    """Requests a host and a hold from corepair. Must be the last filter. Never raises."""

    def __init__(self) -> None:
        self.client = SchedulingClient(read_options(CONF))
        self.client.refresh_cache(self.client.options.timeout_seconds)
        self.client.start_cache_refresher()
        settings = CONF.filter_scheduler
        has_weigher = any(name.endswith(".CorepairWeigher") for name in settings.weight_classes)
        # With a larger subset Nova picks at random among the best hosts.
        self.keeps_order = has_weigher and settings.host_subset_size == 1
        if has_weigher and not self.keeps_order:
            LOG.warning("corepair: host_subset_size is above 1, so builds get no alternate hosts")
        if settings.enabled_filters[-1] != type(self).__name__:
            LOG.error("corepair: put CorepairFilter last, or other filters may drop the held host")

    def filter_all(self, filter_obj_list: Iterable[Any], spec_obj: Any) -> list[Any]:
        try:
            return self._filter_hosts(list(filter_obj_list), spec_obj)
        except Exception:
            LOG.exception("corepair: refused server %s after an exception", spec_obj.instance_uuid)
            return []

    def _filter_hosts(self, hosts: list[Any], spec: Any) -> list[Any]:
        operation = _determine_operation(spec)
        is_bare_metal = all(host.hypervisor_type == "ironic" for host in hosts)
        # A rebuild keeps its host and flavor, and a bare-metal node is not shared.
        if operation is _Operation.REBUILD or is_bare_metal:
            return hosts
        state = _get_request_state(spec)
        if state.server == spec.instance_uuid:
            return hosts  # After a multi-create's last server, Nova calls again to list alternates.
        state.server, state.ranks = spec.instance_uuid, {}
        for host in hosts:
            if isinstance(getattr(host, "allocation_candidates", None), _UnclaimableCandidates):
                host.allocation_candidates = list(host.allocation_candidates)
        if self.client.is_break_glass_active():
            LOG.warning(
                "corepair: BREAK GLASS: %s exists, so server %s is scheduled without isolation",
                self.client.options.break_glass_file,
                spec.instance_uuid,
            )
            return hosts

        response = self._select_hosts(hosts, spec, operation)
        if not response.hosts:
            LOG.warning("corepair: refused server %s: %s", spec.instance_uuid, response.reason)
            return []
        ranks = {name: rank for rank, name in enumerate(response.hosts)}
        passed = [host for host in hosts if host.host in ranks]
        if not response.held:
            if response.reason:
                LOG.info("corepair: Nova chooses for %s: %s", spec.instance_uuid, response.reason)
            return passed
        LOG.info("corepair: holding %s for server %s", response.hosts[0], spec.instance_uuid)
        state.ranks = ranks
        if not self.keeps_order:
            for host in passed:
                if ranks[host.host]:
                    host.allocation_candidates = _UnclaimableCandidates(host.allocation_candidates)
        return sorted(passed, key=lambda host: ranks[host.host])

    def _select_hosts(
        self, hosts: list[Any], spec: Any, operation: _Operation
    ) -> SchedulingResponse:
        self.client.start_cache_refresher()
        requirements = _get_requirements(spec)
        if requirements.boundary_error:
            if operation is _Operation.BOOT:
                return SchedulingResponse([], reason=requirements.boundary_error)
            # Its flavor and hints cannot be corrected now, and it may have to be evacuated.
            LOG.warning(
                "corepair: scheduling server %s with boundary %s: %s",
                spec.instance_uuid,
                requirements.boundary,
                requirements.boundary_error,
            )
        alternates = CONF.scheduler.max_attempts - 1 if self.keeps_order else 0
        alternates *= len({host.cell_uuid for host in hosts})  # Nova drops those of other cells.
        server_count = spec.num_instances if operation is _Operation.BOOT else 1
        # Each later server of a multi-create finds its best host among those ranked here.
        return self.client.select_hosts(
            _build_request(
                hosts, spec, operation, requirements, server_count, server_count + alternates
            )
        )


class CorepairWeigher(weights.BaseHostWeigher):  # type: ignore[misc]
    """Preserves the filter's order. If no host is held, the other weighers decide."""

    minval = 0.0
    maxval = 1.0

    def weight_multiplier(self, host_state: Any) -> float:
        return 1e15  # Nova's multipliers are at most 1e6.

    def _weigh_object(self, host_state: Any, spec: Any) -> float:
        rank = _get_request_state(spec).ranks.get(host_state.host)
        return 0.0 if rank is None else 1 / (1 + rank)


def _get_field(nova_object: Any, name: str) -> Any:
    """Reading a field that was never set would make Nova try to load it."""
    return getattr(nova_object, name) if nova_object is not None and name in nova_object else None


def _is_rebuild(spec: Any) -> bool:
    """Nova detects a rebuild by a hint that any user can send. A real one also sets force_hosts."""
    return bool(utils.request_is_rebuild(spec) and _get_field(spec, "force_hosts"))


def _get_current_cell(spec: Any) -> str | None:
    cell: str | None = _get_field(
        _get_field(_get_field(spec, "requested_destination"), "cell"), "uuid"
    )
    return cell


def _determine_operation(spec: Any) -> _Operation:
    if _is_rebuild(spec):
        return _Operation.REBUILD
    is_built = _get_field(spec, "ignore_hosts") or _get_current_cell(spec)
    return _Operation.MOVE if is_built else _Operation.BOOT


def _get_requirements(spec: Any) -> FlavorRequirements:
    cells = _get_field(_get_field(spec, "numa_topology"), "cells") or []
    pinned = any(_get_field(cell, "cpu_policy") in ("dedicated", "mixed") for cell in cells)
    extra_specs = _get_field(spec.flavor, "extra_specs") or {}
    properties = _get_field(_get_field(spec, "image"), "properties")
    image = {key: _get_field(properties, key) for key in ("hw_tpm_version", "hw_mem_encryption")}
    return parse_requirements(extra_specs, _get_field(spec, "scheduler_hints") or {}, pinned, image)


def _build_request(
    hosts: list[Any],
    spec: Any,
    operation: _Operation,
    requirements: FlavorRequirements,
    server_count: int,
    limit: int,
) -> SchedulingRequest:
    candidates = defaultdict(list)
    for host in hosts:
        candidates[host.cell_uuid].append(host.host)
    current_cell = _get_current_cell(spec)
    group = _get_field(spec, "instance_group")
    return SchedulingRequest(
        server=spec.instance_uuid,
        project=spec.project_id,
        vcpus=spec.flavor.vcpus,
        memory_mb=spec.flavor.memory_mb,
        candidates=candidates,
        flavor=_get_field(spec.flavor, "name"),
        boundary=requirements.boundary,
        dedicated=requirements.dedicated,
        emulator_thread=requirements.emulator_thread,
        group=ServerGroup(group.uuid, group.policy, group.rules.get("max_server_per_host", 1))
        if _get_field(group, "uuid")
        else None,
        exists=operation is _Operation.MOVE,
        # The ranking overrides Nova's weighers, so it replaces BuildFailureWeigher and
        # CrossCellWeigher.
        avoid=[h.host for h in hosts if h.failed_builds or current_cell not in (None, h.cell_uuid)],
        servers=server_count,
        limit=limit,
        live_migratable=requirements.live_migratable,
        evacuable=requirements.evacuable,
    )
