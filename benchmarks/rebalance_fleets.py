"""The fleets that `benchmarks.rebalance` plans for. Each is a function of its seed."""

import random
from dataclasses import replace
from decimal import Decimal
from typing import Any

from benchmarks.harness import get_shared_path
from corepair.formats.fleet_file import read_fleet
from corepair.placement.cpu_cost import compute_core_cost
from corepair.placement.model import VM, Fleet
from corepair.solver.sample_fleet import (
    FEW_ODD_FLAVORS,
    MANY_ODD_FLAVORS,
    STANDARD_HOST,
    FlavorWeights,
    generate_fleet,
    generate_hosts,
    place_randomly,
)

_UNMOVABLE = 0.03
_LARGE_FLAVORS = [
    (vcpus, vcpus * gb_per_vcpu * 1024)
    for vcpus in (4, 6, 8, 12, 16, 24)
    for gb_per_vcpu in (2, 4, 4, 7)
]
SHAPES: dict[str, tuple[FlavorWeights, float, list[dict[str, Any]]]] = {
    "standard": (MANY_ODD_FLAVORS, 13.5, [{}]),
    "overcommitted": (MANY_ODD_FLAVORS, 20, [{"cpu_ratio": Decimal("1.5")}]),
    "two sizes": (
        FEW_ODD_FLAVORS,
        14,
        [{}, {"cores": 64, "reserved_cores": 4, "memory_mb": 393216}],
    ),
    "SMT4": (MANY_ODD_FLAVORS, 14, [{"cores": 24, "threads_per_core": 4}]),
    "128 GB": (MANY_ODD_FLAVORS, 13, [{"memory_mb": 131072}]),
    "24 cores, 88 GB": (MANY_ODD_FLAVORS, 9, [{"cores": 24, "memory_mb": 90112}]),
    "four migration domains": (
        MANY_ODD_FLAVORS,
        13.5,
        [{"migration_domain": name} for name in "abcd"],
    ),
    "SMT2, SMT4 and SMT off": (
        MANY_ODD_FLAVORS,
        11,
        [{}, {"cores": 20, "threads_per_core": 4}, {"boundary": "process"}],
    ),
    "isolating, plain, leaking and hybrid": (
        MANY_ODD_FLAVORS,
        10,
        [{}, {"boundary": "host"}, {"smt_leaks": True}, {"single_cores": 8}],
    ),
}
"""The flavors, the VMs for each host, and how each kind of host differs from the standard one."""


def read_shared_fleet(name: str) -> Fleet:
    return read_fleet(get_shared_path(f"data/fleets/{name}.json"))


def generate_huawei_spread(seed: int = 0) -> Fleet:
    """Unequal hosts and real groups, placed as a spreading scheduler would, with 3% unmovable."""
    fleet, rng = place_randomly(read_shared_fleet("huawei-groups"), seed), random.Random(seed)
    vms = {name: replace(vm, movable=rng.random() >= _UNMOVABLE) for name, vm in fleet.vms.items()}
    return replace(fleet, vms=vms)


def generate_nearly_full(hosts: int = 200, seed: int = 0) -> Fleet:
    """Large VMs fill 95% of cores and of memory. The gaps are too small for all but the least."""
    rng, fleet_hosts = random.Random(seed), generate_hosts(hosts)
    cores = STANDARD_HOST.cores - STANDARD_HOST.reserved_cores
    vms: dict[str, VM] = {}
    for host in fleet_hosts.values():
        while True:
            drawn: list[VM] = []
            while (used := sum(compute_core_cost(vm, 2)[0] for vm in drawn)) < cores - 2:
                name, tenant = f"vm{len(vms) + len(drawn)}", f"t{rng.randrange(hosts)}"
                drawn.append(VM(name, tenant, *rng.choice(_LARGE_FLAVORS), "vm", host.name))
            share = sum(vm.memory_mb for vm in drawn) / host.memory_mb
            if used < cores and 0.92 <= share <= 0.98:
                break
        vms.update((vm.name, vm) for vm in drawn)
    return Fleet(fleet_hosts, vms)


def generate_spread_fleet(vms: int, seed: int = 0, shape: str = "standard") -> Fleet:
    """Like `spread-cpu-bound`, about 70% full, on other hosts and with other VMs."""
    flavors, vms_per_host, changes = SHAPES[shape]
    shapes = [replace(STANDARD_HOST, **overrides) for overrides in changes]
    return place_randomly(
        generate_fleet(round(vms / vms_per_host), vms, seed, flavors, shapes), seed
    )
