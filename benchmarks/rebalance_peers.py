"""Gives a fleet to each peer in the best model that it can express, and judges its answer.

A peer reads a table with the columns of `Row`, hosts first, and prints `placed NAME HOST` for each
VM. Peers that cannot round a domain up to whole cores get bundles: two odd VMs that share a core
today are one item, and a lone one takes a whole core.
"""

import csv
import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields, replace
from math import ceil
from pathlib import Path

from corepair.placement.capacity import get_host_capacity
from corepair.placement.cpu_cost import compute_core_cost, get_shared_domain
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import Move
from corepair.placement.plan_checker import verify_plan
from corepair.solver.budget import TimeBudget
from corepair.solver.migration.ordering import order_migrations
from corepair.solver.planners.context import RebalanceContext
from corepair.solver.planners.request import RebalanceRequest

_PEERS = Path(__file__).parent / "peers"
_WIDTH = 2


@dataclass(frozen=True)
class Row:
    name: str
    host: str
    """Empty for a host."""
    cores: float
    memory_mb: int
    rack: str
    """A host's own, or the one that a VM's affinity group holds it to."""
    pinned: str = ""
    apart: str = ""
    """A VM's anti-affinity group."""
    domain: str = ""


def _build_rows(fleet: Fleet) -> Iterator[Row]:
    members = Occupancy(fleet).group_members
    for host in fleet.hosts.values():
        capacity = get_host_capacity(host)
        assert capacity.width == _WIDTH
        yield Row(host.name, "", capacity.shared.cores, capacity.memory_mb, host.rack or "")
    for vm in fleet.vms.values():
        host, domain = fleet.hosts[vm.host or ""], get_shared_domain(vm)
        groups = {
            members[name].group.policy: name
            for name in vm.groups
            if sum(map(len, members[name].scopes.values())) > 1
        }
        yield Row(
            vm.name,
            host.name,
            vm.vcpus / _WIDTH if domain else compute_core_cost(vm, _WIDTH)[0],
            vm.memory_mb,
            (host.rack or "") if "affinity" in groups else "",
            "" if vm.movable else "yes",
            groups.get("anti-affinity", ""),
            domain or vm.name,
        )


def _bundle_rows(rows: Iterator[Row]) -> Iterator[Row]:
    lone: dict[tuple[str, str], Row] = {}
    for row in rows:
        if not row.cores % 1:
            yield replace(row, cores=int(row.cores))
        elif other := lone.pop((row.host, row.domain), None):
            cores, memory_mb = int(row.cores + other.cores), row.memory_mb + other.memory_mb
            yield replace(row, name=f"{row.name}+{other.name}", cores=cores, memory_mb=memory_mb)
        else:
            lone[row.host, row.domain] = row
    yield from (replace(row, cores=ceil(row.cores)) for row in lone.values())


def are_peers_installed() -> bool:
    return "COREPAIR_PEERS" in os.environ


def build_peer_commands(
    fleet: Fleet, directory: Path, limits: list[int], btrplace_limit: int
) -> dict[str, list[list[object]]]:
    """Each peer's runs. Rebalancer gets one for each of `limits`."""
    exact, bundled = directory / "exact.tsv", directory / "bundled.tsv"
    for path, rows in (exact, _build_rows(fleet)), (bundled, _bundle_rows(_build_rows(fleet))):
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="\t", lineterminator="\n")
            writer.writerows([[column.name for column in fields(Row)], *map(astuple, rows)])
    peers_directory = Path(os.environ["COREPAIR_PEERS"])
    rebalancer = [
        peers_directory / "rebalancer/bin/python",
        "-I",
        _PEERS / "meta_rebalancer.py",
        exact,
    ]
    java = [
        "java",
        "-Xmx8g",
        "-Xss256m",
        "-XX:+UseSerialGC",
        "-cp",
        f"{peers_directory}/btrplace/*",
    ]
    watcher = [
        peers_directory / "watcher/bin/python",
        "-I",
        _PEERS / "watcher_consolidation.py",
        bundled,
    ]
    return {
        "Rebalancer": [[*rebalancer, limit] for limit in limits],
        "BtrPlace": [[*java, _PEERS / "BtrPlaceConsolidation.java", bundled, btrplace_limit]],
        "Watcher": [[*watcher]],
    }


def validate_peer_output(fleet: Fleet, output: str) -> tuple[int, int, int]:
    """The hosts in use, the moves made and the moves refused, once the plan checker has passed it.

    corepair puts a peer's moves in order for it, through spare hosts if need be.
    """
    context = RebalanceContext(fleet, RebalanceRequest("consolidate"), TimeBudget())
    state, pinned_vms = context.state, context.pinned_vms
    assignment = state.origin.copy()
    for keyword, *cells in (line.split("\t") for line in output.splitlines()):
        if keyword == "placed":
            vm_indexes = [state.vm_indexes[name] for name in cells[0].split("+")]
            assignment[vm_indexes] = state.host_indexes[cells[1]]
    pinned_count = int((assignment != state.origin)[pinned_vms].sum())
    assignment[pinned_vms] = state.origin[pinned_vms]
    context.load_solution(assignment)
    steps, deadlocked = order_migrations(context)
    names, occupancy = state.host_names, Occupancy(fleet)
    verify_plan(
        occupancy,
        [[Move(state.vms[s.vm_index].name, names[s.source], names[s.target], "")] for s in steps],
    )
    return occupancy.hosts_used, len(steps), len(deadlocked) + pinned_count
