"""Builders for small fleets, and seeded random fleets that exercise every constraint."""

import random
from dataclasses import replace
from decimal import Decimal

from corepair.placement.model import BOUNDARIES, VM, Fleet, Group, Host
from corepair.placement.occupancy import Occupancy


def make_host(name="h", cores=4, memory_mb=65536, boundary="vm", **overrides):
    for key, convert in (("cpu_ratio", Decimal), ("memory_ratio", Decimal), ("traits", frozenset)):
        if key in overrides:
            overrides[key] = convert(overrides[key])
    return Host(name, cores, memory_mb, boundary, **overrides)


def make_vm(name="v", vcpus=1, boundary="vm", tenant="acme", memory_mb=1024, **overrides):
    for key, convert in (("groups", tuple), ("traits", frozenset)):
        if key in overrides:
            overrides[key] = convert(overrides[key])
    return VM(name, tenant, vcpus, memory_mb, boundary, **overrides)


def make_fleet(*parts):
    def index_by_name(kind):
        return {part.name: part for part in parts if isinstance(part, kind)}

    return Fleet(hosts=index_by_name(Host), vms=index_by_name(VM), groups=index_by_name(Group))


def _choose_with_probability(rng, chance, value, otherwise=None):
    return value if rng.random() < chance else otherwise


def generate_host(rng, name):
    cores = rng.randint(2, 8)
    reserved = _choose_with_probability(rng, 0.2, 1, 0)
    return make_host(
        name,
        cores,
        rng.choice([8192, 16384, 32768]),
        rng.choice(["vm"] * 6 + ["host", "process"]),
        threads_per_core=rng.choice([2] * 6 + [1, 3, 4, 8]),
        single_cores=_choose_with_probability(rng, 0.15, rng.randint(1, cores), 0),
        reserved_cores=reserved,
        dedicated_cores=_choose_with_probability(rng, 0.2, min(2, cores - reserved), 0),
        cpu_ratio=rng.choice(["1", "1", "1", "1.5", "2", "0.9"]),
        memory_ratio=rng.choice(["1", "1", "1.1"]),
        smt_leaks=rng.random() < 0.5,
        mitigated=rng.random() < 0.95,
        scheduler=_choose_with_probability(rng, 0.1, "esxi", "linux"),
        state=_choose_with_probability(rng, 0.05, "maintenance", "active"),
        rack=_choose_with_probability(rng, 0.9, rng.choice(["r1", "r2", "r3"])),
        zone=rng.choice(["east", "west"]),
        traits=_choose_with_probability(rng, 0.4, ["ssd"], []),
    )


def generate_vm(rng, name, groups=()):
    boundary = rng.choice([*BOUNDARIES, "tenant", "tenant"])
    dedicated = rng.random() < 0.07
    return make_vm(
        name,
        rng.choice([1, 1, 1, 2, 2, 3, 4, 5]),
        boundary,
        rng.choice(["a", "b", "c"]),
        rng.choice([512, 1024, 2048, 6144]),
        groups=[group for group in groups if rng.random() < 0.15],
        zone=_choose_with_probability(rng, 0.07, "east"),
        traits=_choose_with_probability(rng, 0.07, ["ssd"], []),
        dedicated=dedicated,
        emulator_thread=dedicated and rng.random() < 0.3,
        paired=boundary != "process" and rng.random() < 0.1,
    )


def generate_random_fleet(seed, hosts=4, vms=10, placed=0.0, legal=True):
    """About `placed` of the VMs get a host: one that the rule allows, unless `legal` is false."""
    rng = random.Random(seed)
    groups = [
        Group(f"g{number}", policy, rng.choice(["host", "rack"]), limit, rng.random() < 0.25)
        for number, (policy, limit) in enumerate(
            [("affinity", 1), ("anti-affinity", 1), ("anti-affinity", 2)]
        )
        if rng.random() < 0.5
    ]
    names = [group.name for group in groups]
    parts = [*groups, *(generate_host(rng, f"h{number}") for number in range(hosts))]
    occupancy = Occupancy(make_fleet(*parts))
    for number in range(vms):
        new = generate_vm(rng, f"v{number}", names)
        allowed = [
            name
            for name in occupancy.hosts
            if not (legal and occupancy.get_rejection_cause(new, name))
        ]
        if allowed and rng.random() < placed:
            new = replace(new, host=rng.choice(allowed))
            occupancy.add_vm(new, new.host)
        parts.append(new)
    return make_fleet(*parts)
