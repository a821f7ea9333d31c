"""Ranks hosts for one VM, excluding unadopted hosts and those whose agent timed out."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from corepair.control.errors import Problem
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import EffectivePolicy, VMRecord, remove_isolation
from corepair.placement.model import VM
from corepair.placement.rejections import Cause, RejectionSummary
from corepair.solver.filters import Exclusions, get_agent_exclusions, summarize_rejections
from corepair.solver.host_selector import (
    PlacementExplanation,
    explain_placement,
    rank_hosts,
    verify_host,
)
from corepair.solver.strategy import Strategy


@dataclass(frozen=True, slots=True)
class SelectionOptions:
    """The caller's options for host selection. Names of unknown hosts are ignored."""

    candidates: Collection[str] | None = None
    avoid: Collection[str] = ()
    """Selected only if no other host fits."""
    alternate_count: int = 0
    strategy: Strategy | None = None
    allow_unprotected: bool = False
    """Whether a VM without promised isolation may fall back to unadopted hosts."""


@dataclass(frozen=True, slots=True)
class HostSelection:
    host: str
    alternates: tuple[str, ...]
    """Other hosts that currently fit, best first. No capacity is held on them."""
    reasons: PlacementExplanation


class NoHostFitsError(Problem):
    def __init__(self, refusal: RejectionSummary) -> None:
        super().__init__("no_host_fits", str(refusal), causes=dict(refusal.causes))
        self.refusal = refusal


def require_unpaused(cache: FleetCache) -> None:
    if cache.paused is not None:
        raise Problem("awaiting_sync", f"placements are paused: {cache.paused}")


def select_host(
    cache: FleetCache,
    vm: VM,
    policy: EffectivePolicy,
    options: SelectionOptions,
    default_strategy: Strategy,
    excluded: Exclusions | None = None,
) -> HostSelection:
    """Does not modify the fleet. Raises `NoHostFitsError`."""
    state, strategy = cache.cluster_state, options.strategy or default_strategy
    candidates = None if options.candidates is None else state.build_mask(options.candidates)
    avoided = state.build_mask(options.avoid) if options.avoid else None
    all_excluded: Exclusions = {**(excluded or {}), **get_agent_exclusions(state, vm)}
    attempts = [(vm, candidates, all_excluded)]
    if options.allow_unprotected and not policy.promised:
        unadopted = state.get_flag_mask("not_adopted")
        candidates = state.present if candidates is None else candidates
        attempts = [
            (vm, candidates & ~unadopted, all_excluded),
            (remove_isolation(vm), candidates & unadopted, excluded or {}),
        ]
    limit = 1 + options.alternate_count
    for variant, hosts, exclusions in attempts:
        if ranked := rank_hosts(state, variant, strategy, limit, hosts, exclusions, avoided):
            for host in ranked:
                verify_host(state, variant, host)
            explanation = explain_placement(state, variant, ranked[0], strategy)
            return HostSelection(ranked[0], tuple(ranked[1:]), explanation)
    causes: Counter[Cause] = Counter()
    for variant, hosts, exclusions in attempts:
        causes.update(summarize_rejections(state, variant, hosts, exclusions).causes)
    raise NoHostFitsError(RejectionSummary(dict(causes)))


@contextmanager
def exclude_vm_from_state(cache: FleetCache, record: VMRecord) -> Iterator[None]:
    """Temporarily unassign a VM, so that it does not compete with itself for its own host."""
    state = cache.cluster_state
    with state.temporary_changes():
        for host in record.hosts:
            state.unassign_vm(state.occupancy.residents[host][record.key], host)
        yield
