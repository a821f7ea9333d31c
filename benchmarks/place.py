"""`corepair place` as a whole process, against its targets and two classic heuristics.

python -m benchmarks.place [targets] [shapes] [strategies] [gain] [limits]
"""

import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from benchmarks.harness import Run, get_shared_path, print_table, run_corepair
from corepair.formats.fleet_file import read_fleet, write_fleet
from corepair.placement.checker import verify_placements
from corepair.placement.model import VM, Fleet, Host
from corepair.solver.bounds.packing import PackingBounds
from corepair.solver.construction.context import PackingContext
from corepair.solver.filters import find_feasible_hosts
from corepair.solver.sample_fleet import (
    FEW_ODD_FLAVORS,
    MANY_ODD_FLAVORS,
    STANDARD_HOST,
    FlavorWeights,
    generate_fleet,
    generate_heterogeneous_hosts,
    generate_hosts,
    generate_vms,
    place_randomly,
)
from corepair.solver.state import ClusterState

Row = Sequence[object]


def run_place(fleet: Fleet | Path, *options: str, repeats: int = 1) -> Run:
    """Run the command, and check what it printed against the rule."""
    with tempfile.TemporaryDirectory() as directory:
        if isinstance(fleet, Path):
            path, fleet = fleet, read_fleet(fleet)
        else:
            write_fleet(fleet, path := Path(directory, "fleet.json"))
        run = run_corepair("place", path, "--json", *options, repeats=repeats)
    result = run.json
    if verify_placements(fleet, result["placements"]).hosts_used != result["hosts_used"]:
        raise RuntimeError("the command miscounted its hosts")
    return run


def pack_greedily(fleet: Fleet, *, best_fit: bool) -> str:
    """First fit or best fit, largest VM first, under the whole rule."""
    state, unplaced_count = ClusterState(fleet), 0
    unassigned_vms = [vm for vm in fleet.vms.values() if vm.host is None]
    for vm in sorted(unassigned_vms, key=lambda vm: (-vm.vcpus, -vm.memory_mb)):
        hosts = np.flatnonzero(find_feasible_hosts(state, vm))
        if len(hosts):
            host_index = hosts[state.emptiness[hosts].argmin() if best_fit else 0]
            state.assign_vm(vm, state.host_names[host_index])
        else:
            unplaced_count += 1
    return _format_host_count(state.occupancy.hosts_used, unplaced_count)


def _format_host_count(used: int, left_out: int) -> str:
    return f"{used:,}" + f" ({left_out:,} left out)" * bool(left_out)


def compare_with_heuristics(name: str, fleet: Fleet | Path, repeats: int = 1) -> Row:
    run = run_place(fleet, "--strategy", "pack", repeats=repeats)
    result, fleet = run.json, read_fleet(fleet) if isinstance(fleet, Path) else fleet
    baselines = [pack_greedily(fleet, best_fit=best_fit) for best_fit in (False, True)]
    used = _format_host_count(result["hosts_used"], len(result["unplaced"]))
    gap = f"{result['gap']:.2%}"
    least = PackingBounds(PackingContext(fleet)).min_stranded_threads
    stranded = f"{result['stranded_threads']:,}" + f" ({least:,})" * (not result["unplaced"])
    costs = run.seconds, round(run.peak_mb)
    return name, used, result["hosts_bound"], gap, *baselines, stranded, *costs


HEADERS = ("Fleet", "Hosts", "Bound", "Gap", "First fit", "Best fit", "Stranded", "Seconds", "MB")


def resample_fleet(fleet: Fleet, count: int, seed: int) -> Fleet:
    """VMs drawn from a fleet's own, with tenants and equal hosts in the same proportion."""
    rng, vms = random.Random(seed), list(fleet.vms.values())
    drawn = (
        replace(vm, name=f"vm{n}", tenant=f"{vm.tenant}-{n // len(vms)}")
        for n, vm in enumerate(rng.choices(vms, k=count))
    )
    hosts = generate_hosts(len(fleet.hosts) * count // len(vms), [next(iter(fleet.hosts.values()))])
    return Fleet(hosts, {vm.name: vm for vm in drawn})


def generate_target_fleets() -> Iterator[tuple[str, Fleet | Path]]:
    azure = get_shared_path("data/fleets/unplaced-5k.json")
    yield "unplaced-5k.json", azure
    yield "huawei-groups.json", get_shared_path("data/fleets/huawei-groups.json")
    yield "100,000 VMs of the first", resample_fleet(read_fleet(azure), 100_000, 1)
    for vms in 30, 170, 250:
        yield f"{vms} VMs on 10 hosts", generate_fleet(10, vms, seed=vms)
    small = [
        replace(host, cores=host.cores // 4, memory_mb=host.memory_mb // 4, reserved_cores=0)
        for host in generate_heterogeneous_hosts(10)
    ]
    yield "80 VMs on 10 unlike hosts", generate_fleet(10, 80, shapes=small)


def measure_targets() -> Iterator[Row]:
    for name, fleet in generate_target_fleets():
        yield compare_with_heuristics(name, fleet, repeats=1 if name.startswith("100,000") else 3)


def generate_flavors(seed: int) -> FlavorWeights:
    rng = random.Random(seed)
    sizes = rng.choices([1, 1, 2, 2, 3, 4, 5, 6, 8, 12, 16, 24], k=400)
    return {(n, int(n * rng.choice([1, 2, 4, 8]) * rng.uniform(600, 1400))): 1 / n for n in sizes}


def shuffle_fleet(fleet: Fleet, seed: int) -> Fleet:
    """The same VMs in another order, with the hosts dealt to other racks."""
    rng = random.Random(seed)
    racks = rng.sample([host.rack for host in fleet.hosts.values()], len(fleet.hosts))
    hosts = {h.name: replace(h, rack=r) for h, r in zip(fleet.hosts.values(), racks, strict=True)}
    vms = dict(rng.sample(list(fleet.vms.items()), len(fleet.vms)))
    return replace(fleet, hosts=hosts, vms=vms)


def generate_shape_fleets() -> Iterator[tuple[str, Fleet]]:
    azure = read_fleet(get_shared_path("data/fleets/unplaced-5k.json"))
    huawei = read_fleet(get_shared_path("data/fleets/huawei-groups.json"))
    base = STANDARD_HOST
    wide = replace(base, cores=96, memory_mb=786_432)
    unequal = [base, wide, replace(base, cores=24, memory_mb=393_216, cpu_ratio=Decimal("1.5"))]
    mixed = [replace(base, boundary="host"), replace(base, boundary="process")]
    mixed += [replace(base, smt_leaks=True), replace(base, single_cores=16, smt_leaks=True)]
    hosts: dict[str, list[Host]] = {
        "16 cores, 96 GB": [replace(base, cores=16, memory_mb=98_304)],
        "SMT4": [replace(base, threads_per_core=4, memory_mb=393_216)],
        "SMT8": [replace(base, threads_per_core=8, memory_mb=786_432)],
        "three sizes of host": unequal,
        "plain, SMT-off, leaking and hybrid hosts": mixed,
    }
    yield "unplaced-5k.json, drawn anew", resample_fleet(azure, 5_000, 2)
    yield "huawei-groups.json, racks dealt anew", shuffle_fleet(huawei, 3)
    for seed, (name, kinds) in enumerate(hosts.items()):
        yield name, generate_fleet(900, 5_000, seed, shapes=kinds)
    yield "400 VM sizes", generate_fleet(900, 5_000, 5, generate_flavors(5))
    yield "400 VM sizes, unequal hosts", generate_fleet(450, 5_000, 6, generate_flavors(6), unequal)
    unlike = generate_fleet(400, 5_000, 7, shapes=generate_heterogeneous_hosts(400))
    yield "400 unlike hosts, SMT1 to SMT8", unlike
    running = place_randomly(generate_fleet(100, 1_200, 7))
    batch = {f"n{n}": replace(vm, name=f"n{n}") for n, vm in generate_vms(5_000, 8).items()}
    yield "1,200 VMs already placed", Fleet(generate_hosts(500), {**running.vms, **batch})
    yield "room for three VMs in four", generate_fleet(900, 25_000, 9)


def measure_shapes() -> Iterator[Row]:
    return (compare_with_heuristics(name, fleet) for name, fleet in generate_shape_fleets())


def measure_strategies() -> Iterator[Row]:
    azure = read_fleet(get_shared_path("data/fleets/unplaced-5k.json"))
    for name, fleet in ("5,000", azure), ("100,000", resample_fleet(azure, 100_000, 1)):
        for strategy in "balanced", "spread":
            result = (run := run_place(fleet, "--strategy", strategy)).json
            loads = f"{result['value']:.1%}", f"{result['bound']:.1%}"
            yield name, strategy, result["hosts_used"], *loads, run.seconds


def measure_gain() -> Iterator[Row]:
    """On hosts with memory to spare, so that only cores count."""
    host = replace(STANDARD_HOST, memory_mb=1_048_576)

    def isolate_vm(vm: VM) -> VM:
        return replace(vm, boundary="vm") if vm.boundary != "process" else vm

    for flavors in MANY_ODD_FLAVORS, FEW_ODD_FLAVORS:
        fleet = generate_fleet(1_000, 5_000, 1, flavors, [host])
        variants = (
            fleet,
            replace(fleet, vms={name: isolate_vm(vm) for name, vm in fleet.vms.items()}),
            replace(fleet, hosts=generate_hosts(1_000, [replace(host, boundary="process")])),
        )
        used, cookies, off = (
            run_place(v, "--strategy", "pack").json["hosts_used"] for v in variants
        )
        odd = sum(vm.vcpus % 2 for vm in fleet.vms.values()) / len(fleet.vms)
        yield f"{odd:.0%}", used, f"{cookies} ({cookies / used:.2f}x)", f"{off} ({off / used:.2f}x)"


def measure_time_limits() -> Iterator[Row]:
    fleet = generate_fleet(9_000, 100_000, 6, generate_flavors(6))
    for limit in "2", "4", "8":
        result = (run := run_place(fleet, "--strategy", "pack", "--time-limit", limit)).json
        placed = len(result["placements"])
        yield limit, result["seconds"], run.seconds, placed, result["hosts_used"], result["status"]


TABLES = {
    "targets": (HEADERS, measure_targets),
    "shapes": (HEADERS, measure_shapes),
    "strategies": (
        ("VMs", "Strategy", "Hosts", "Peak load", "Bound", "Seconds"),
        measure_strategies,
    ),
    "gain": (("Odd VMs", "Hosts", "A cookie per VM", "SMT off"), measure_gain),
    "limits": (
        ("Limit", "Solver seconds", "Process seconds", "VMs", "Hosts", "Status"),
        measure_time_limits,
    ),
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        headers, rows = TABLES[table]
        print_table(headers, rows())
