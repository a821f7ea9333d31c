"""Times the planning questions, and `fit` and N+1 beside Ganeti's hspace and hcheck.

python -m benchmarks.whatif [commands] [http] [ganeti] [--hosts N] [--seed N] [--peer-seconds S]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Run, compute_percentile, print_table, run_corepair
from benchmarks.peers.ganeti import find_program, parse_value, write_cluster
from benchmarks.service import Caller, Cloud, Postgres
from corepair.formats.fleet_file import write_fleet
from corepair.placement.model import Fleet
from corepair.solver.sample_fleet import (
    FEW_ODD_FLAVORS,
    MANY_ODD_FLAVORS,
    STANDARD_HOST,
    generate_fleet,
    place_randomly,
)

PARTS = ("commands", "http", "ganeti")
VMS_PER_HOST = 20
REQUESTS = 100
EQUAL = [replace(STANDARD_HOST, cores=40)]
UNEQUAL = [
    replace(STANDARD_HOST, cores=48, memory_mb=393216),
    replace(STANDARD_HOST, cores=64, memory_mb=524288, smt_leaks=True),
    replace(STANDARD_HOST, cores=32, memory_mb=524288, cpu_ratio=STANDARD_HOST.cpu_ratio * 2),
]
QUESTIONS = (
    "fit --vcpus 2 --memory-mb 4096",
    "fit --mix 3x1:2048,1x8:32768",
    "fit --vcpus 16 --memory-mb 65536 --rebalance",
    "compare",
    "failure",
    "failure --racks",
    "failure --hosts 50",
    "grow --percent 2",
    "modes",
    "advise",
    "throughput",
    "scenarios",
)
SCENARIOS = [
    {"name": "a rack less", "changes": [{"remove_hosts": {"rack": "r0"}}]},
    {"name": "all on vm", "changes": [{"set_tier": {"tier": "vm"}}]},
]


def generate_benchmark_fleet(hosts: int, seed: int, *, equal: bool) -> Fleet:
    flavors, shapes = (MANY_ODD_FLAVORS, EQUAL) if equal else (FEW_ODD_FLAVORS, UNEQUAL)
    return generate_fleet(hosts, hosts * VMS_PER_HOST, seed, flavors, shapes)


def measure_commands(directory: Path, hosts: int, seed: int) -> Iterator[list[object]]:
    paths = [directory / "equal.json", directory / "unequal.json"]
    for path in paths:
        fleet = place_randomly(generate_benchmark_fleet(hosts, seed, equal=path is paths[0]), seed)
        assert len(fleet.vms) == hosts * VMS_PER_HOST
        write_fleet(fleet, path)
    (directory / "scenarios.json").write_text(json.dumps(SCENARIOS))
    for command in QUESTIONS:
        question, *options = command.split()
        options += [directory / "scenarios.json"] * (question == "scenarios")
        runs = [run_corepair("whatif", question, path, *options, "--json") for path in paths]
        yield [f"`{command}`", *(run.seconds for run in runs), round(max(r.peak_mb for r in runs))]


def measure_http(hosts: int, seed: int) -> Iterator[list[object]]:
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(durable=True))
        cloud = Cloud(stack, postgres, hosts, hosts * VMS_PER_HOST, seed)
        caller = Caller(stack.enter_context(cloud.run_replica()))
        for vcpus, boundary in ((1, "tenant"), (8, "vm")):
            flavor = {"vcpus": vcpus, "memory_mb": 2048 * vcpus, "boundary": boundary}
            times = []
            # A placement between questions, so that no answer could be reused.
            for body in cloud.generate_requests(REQUESTS, boundary):
                caller.time_request("POST", "/v1/vms", body)
                times.append(caller.time_request("POST", "/v1/whatif/fit", {"vms": [flavor]}))
            fits = json.loads(caller.response_body)["fits"]
            yield [
                f"{vcpus} vCPU, `{boundary}`",
                fits,
                statistics.median(times),
                compute_percentile(times, 0.99),
            ]


def compare_with_peer(
    name: str, corepair_run: Run, count: int, command: list[object], key: str, limit: float
) -> list[object]:
    started = time.perf_counter()
    try:
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=limit
        )
    except subprocess.TimeoutExpired:
        return [
            name,
            count,
            "none",
            corepair_run.seconds,
            f"over {limit:g}",
            f"over {limit // corepair_run.seconds:.0f}x",
        ]
    seconds = time.perf_counter() - started
    ganeti_count = parse_value(done.stdout + done.stderr, key)
    return [
        name,
        count,
        ganeti_count,
        corepair_run.seconds,
        seconds,
        f"{seconds / corepair_run.seconds:.1f}x",
    ]


def compare_with_ganeti(
    directory: Path, sizes: list[int], seed: int, limit: float
) -> Iterator[list[object]]:
    fleet_path, cluster_path = directory / "fleet.json", directory / "cluster.txt"
    for hosts in sizes:
        fleet = generate_benchmark_fleet(hosts, seed, equal=True)
        vms = {name: replace(vm, boundary="vm") for name, vm in fleet.vms.items()}
        fleet = place_randomly(replace(fleet, vms=vms), seed)
        write_fleet(fleet, fleet_path)
        write_cluster(fleet, 2, 8192, cluster_path)
        common = ["-t", cluster_path, "--machine-readable"]

        fit = run_corepair(
            "whatif", "fit", fleet_path, "--vcpus", 4, "--memory-mb", 8192, "--json", repeats=3
        )
        # Like `fit`, it keeps no N+1 reserve; and its tiered allocation ends at the first try.
        hspace = [
            find_program("hspace"),
            *common,
            "--no-capacity-checks",
            "--tiered-alloc",
            "1024,1,1",
        ]
        hspace += ["--disk-template", "sharedfile", "--standard-alloc", "1024,8192,2"]
        name = f"fit, {hosts:,} hosts"
        yield compare_with_peer(name, fit, fit.json["fits"], hspace, "HTS_ALLOC_INSTANCES", limit)

        failure = run_corepair("whatif", "failure", fleet_path, "--json", repeats=3)
        hcheck = [find_program("hcheck"), *common, "--no-simulation"]
        name, failing = f"N+1, {hosts:,} hosts", len(failure.json["failures"])
        yield compare_with_peer(
            name, failure, failing, hcheck, "HCHECK_INIT_CLUSTER_GN1_FAIL", limit
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--peer-seconds", type=float, default=15)
    arguments = parser.parse_args()
    parts, hosts, seed = arguments.parts or PARTS, arguments.hosts, arguments.seed
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as directory:
        if "commands" in parts:
            headers = ("Question", "Equal hosts (s)", "Unequal hosts (s)", "Peak MB")
            print_table(headers, measure_commands(Path(directory), hosts, seed))
        if "http" in parts:
            print_table(("VM", "Fit", "Median (ms)", "99% (ms)"), measure_http(hosts, seed))
        if "ganeti" in parts:
            print_table(
                ("Question", "corepair's answer", "Ganeti's", "corepair (s)", "Ganeti (s)", "Gain"),
                compare_with_ganeti(
                    Path(directory), [30, 100, hosts], seed, arguments.peer_seconds
                ),
            )


if __name__ == "__main__":
    main()
