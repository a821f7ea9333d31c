"""Replays the Azure trace, and variants of it with other tenants, sizes and hosts."""

import csv
import gzip
import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from benchmarks.harness import get_shared_path, print_table, run_corepair
from corepair.formats.fleet_file import read_fleet, write_fleet
from corepair.placement.capacity import get_host_capacity
from corepair.placement.model import Fleet, Host
from corepair.solver.sample_fleet import BOUNDARY_WEIGHTS, STANDARD_HOST, generate_hosts

TRACE = "data/traces/azure-2017.csv.gz"


def write_trace_variant(path: Path, seed: int, odd_kept: float = 1.0, copies: int = 1) -> Path:
    """Reassign tiers at random, and give all but `odd_kept` of the 1-vCPU VMs a second vCPU."""
    rng, tiers = random.Random(seed), {}
    with gzip.open(get_shared_path(TRACE), "rt") as source, path.open("w", newline="") as target:
        reader, writer = csv.reader(source), csv.writer(target)
        writer.writerow(next(reader))
        for start, end, name, tenant, vcpus, memory_mb, _ in reader:
            for copy in range(copies):
                owner = f"{tenant}-{copy}"
                if owner not in tiers:
                    [tiers[owner]] = rng.choices(
                        list(BOUNDARY_WEIGHTS), list(BOUNDARY_WEIGHTS.values())
                    )
                size = "2" if vcpus == "1" and rng.random() >= odd_kept else vcpus
                writer.writerow(
                    (start, end, f"{name}-{copy}", owner, size, memory_mb, tiers[owner])
                )
    return path


def compute_upper_bound(trace: Path, fleet: Path, directory: Path) -> int:
    """The result on one host as large as the fleet: perfect pairing, and no fragmentation."""
    capacities = [get_host_capacity(host) for host in read_fleet(fleet).hosts.values()]
    cores = sum(capacity.shared.cores for capacity in capacities)
    memory_mb = sum(capacity.memory_mb for capacity in capacities)
    # The core count exceeds the per-host limit, so `cpu_ratio` supplies the rest.
    vast = Host("h", cores // 10, memory_mb, "vm", cpu_ratio=Decimal(10), smt_leaks=False)
    write_fleet(Fleet({"h": vast}), path := directory / "vast.json")
    options = "--stop-at-refusal", "--no-baselines", "--json"
    return int(
        run_corepair("replay", trace, "--fleet", path, *options).json["vcpus_at_first_refusal"]
    )


def measure_replays(directory: Path) -> Iterator[tuple[object, ...]]:
    standard = get_shared_path("data/fleets/empty-500.json")
    mixed, large = directory / "mixed.json", directory / "large.json"
    shapes = [replace(STANDARD_HOST, cores=n, memory_mb=n * 8192) for n in (24, 48, 96)]
    write_fleet(Fleet(generate_hosts(270, shapes)), mixed)
    write_fleet(Fleet(generate_hosts(2000)), large)
    cases = (
        ("Azure trace, 500 hosts", get_shared_path(TRACE), standard),
        ("tiers dealt again", write_trace_variant(directory / "a.csv", 1), standard),
        ("dealt again, 270 unequal hosts", write_trace_variant(directory / "b.csv", 2), mixed),
        ("15% of VMs odd", write_trace_variant(directory / "c.csv", 3, odd_kept=0.24), standard),
        ("no VM odd", write_trace_variant(directory / "d.csv", 4, odd_kept=0), standard),
        (
            "four times the VMs and hosts",
            write_trace_variant(directory / "e.csv", 5, copies=4),
            large,
        ),
    )
    for label, trace, fleet in cases:
        run = run_corepair("replay", trace, "--fleet", fleet, "--json")
        result = run.json
        corepair_vcpus = result["vcpus_at_first_refusal"]
        baseline_vcpus = (baseline["vcpus_at_first_refusal"] for baseline in result["baselines"])
        gains = (f"{vcpus:,} ({corepair_vcpus / vcpus:.2f}x)" for vcpus in baseline_vcpus)
        most = compute_upper_bound(trace, fleet, directory)
        yield (
            label,
            corepair_vcpus,
            f"{most:,} ({corepair_vcpus / most:.1%})",
            *gains,
            round(run.seconds, 1),
            round(run.peak_mb),
        )


def main() -> None:
    rivals = ("SMT off, spread", "SMT off, pack", "Cookie per VM, spread", "Cookie per VM, pack")
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ("Input", "corepair", "One vast host", *rivals, "Seconds", "Peak MB"),
            measure_replays(Path(directory)),
        )


if __name__ == "__main__":
    main()
