"""Generates seeded, synthetic fleets for the demo and the benchmarks."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import accumulate
from typing import get_args

from corepair.placement.model import VM, Boundary, Fleet, Host, HostBoundary, replace_vm
from corepair.placement.occupancy import Occupancy

FlavorWeights = Mapping[tuple[int, int], float]
"""The weight of each (vCPUs, memory in MB)."""

MANY_ODD_FLAVORS: FlavorWeights = {
    (1, 768): 2,
    (1, 1792): 38,
    (2, 3584): 30,
    (4, 7168): 20,
    (8, 14336): 5,
    (8, 57344): 5,
}
"""Approximates the sizes of concurrently running VMs in the Azure trace of 2017."""
FEW_ODD_FLAVORS: FlavorWeights = {
    (1, 2048): 12,
    (2, 4096): 25,
    (2, 8192): 13,
    (4, 8192): 20,
    (4, 16384): 12,
    (8, 32768): 13,
    (16, 65536): 5,
}
BOUNDARY_WEIGHTS: Mapping[Boundary, float] = {"host": 10, "tenant": 60, "vm": 25, "process": 5}
STANDARD_HOST = Host("h", 32, 262144, "vm", reserved_cores=2, smt_leaks=False)
HOSTS_PER_RACK = 20


def generate_hosts(count: int, shapes: Sequence[Host] = (STANDARD_HOST,)) -> dict[str, Host]:
    """Return hosts h0, h1, ..., cycling through `shapes`."""
    return {
        f"h{index}": replace(
            shapes[index % len(shapes)], name=f"h{index}", rack=f"r{index // HOSTS_PER_RACK}"
        )
        for index in range(count)
    }


def generate_heterogeneous_hosts(count: int, seed: int = 0) -> list[Host]:
    """Return host shapes that vary in size, SMT, overcommit and isolation, so few are equal."""
    rng = random.Random(seed)
    return [
        Host(
            "h",
            cores,
            cores * 1024 * rng.choice([4, 6, 8, 12, 16]),
            rng.choices(get_args(HostBoundary), [1, 6, 1])[0],
            threads_per_core=rng.choices([1, 2, 4, 8], [1, 6, 1, 1])[0],
            reserved_cores=rng.choice([0, 1, 2, 4]),
            cpu_ratio=Decimal(rng.choice(["1", "1", "1.5", "2"])),
            smt_leaks=rng.random() < 0.5,
        )
        for cores in rng.choices([16, 20, 24, 28, 32, 40, 48, 56, 64, 96], k=count)
    ]


def generate_vms(
    count: int, seed: int = 0, flavors: FlavorWeights = MANY_ODD_FLAVORS, tenants: int | None = None
) -> dict[str, VM]:
    """Unplaced VMs of a few large tenants and many small ones, each tenant with one boundary."""
    rng = random.Random(seed)
    tenants = tenants or max(count // 8, 4)
    boundaries = rng.choices(list(BOUNDARY_WEIGHTS), list(BOUNDARY_WEIGHTS.values()), k=tenants)
    # Zipf weights, with a flattened head so that no one tenant's tier dominates the mix.
    weights = list(accumulate(1 / (rank + 1 + tenants / 100) for rank in range(tenants)))
    tenant_indexes = rng.choices(range(tenants), cum_weights=weights, k=count)
    sizes = rng.choices(list(flavors), list(flavors.values()), k=count)
    return {
        f"vm{index}": VM(
            f"vm{index}", f"t{tenant_index}", vcpus, memory_mb, boundaries[tenant_index]
        )
        for index, (tenant_index, (vcpus, memory_mb)) in enumerate(
            zip(tenant_indexes, sizes, strict=True)
        )
    }


def generate_fleet(
    hosts: int,
    vms: int,
    seed: int = 0,
    flavors: FlavorWeights = MANY_ODD_FLAVORS,
    shapes: Sequence[Host] = (STANDARD_HOST,),
) -> Fleet:
    return Fleet(generate_hosts(hosts, shapes), generate_vms(vms, seed, flavors))


def place_randomly(fleet: Fleet, seed: int = 0) -> Fleet:
    """Place VMs validly but without regard to pairing, as a spreading scheduler would.

    Each goes to the less loaded of two random hosts. VMs that fit nowhere are omitted.
    """
    rng, occupancy, names = random.Random(seed), Occupancy(fleet), list(fleet.hosts)

    def compute_load_share(name: str) -> float:
        load = occupancy.loads[name]
        return load.shared.cores / (load.capacity.shared.cores or 1)

    vms = {}
    for vm in fleet.vms.values():
        host = vm.host
        if host is None and names:
            start = rng.randrange(len(names))
            all_hosts = (names[(start + step) % len(names)] for step in range(len(names)))
            for candidates in (sorted(rng.choices(names, k=2), key=compute_load_share), all_hosts):
                host = next(
                    (name for name in candidates if not occupancy.get_rejection_cause(vm, name)),
                    None,
                )
                if host is not None:
                    occupancy.add_vm(vm, host)
                    break
        if host is not None:
            vms[vm.name] = replace_vm(vm, host=host)
    return replace(fleet, vms=vms)
