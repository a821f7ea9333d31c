"""Places VMs over HTTP, with durable commits on PostgreSQL, beside Nova's own filters and weighers.

python -m benchmarks.service [latency] [scale] [throughput] [--seed N]
"""

import argparse
import http.client
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import compute_percentile, print_table, read_peak_mb, run_process
from corepair.formats.fleet_file import parse_fleet, serialize_fleet
from corepair.placement.checker import check_fleet
from corepair.solver.sample_fleet import generate_fleet, generate_vms, place_randomly

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.servers import Postgres, Server

PARTS = ("latency", "scale", "throughput")
PLACEMENTS = 1000
WARM_UP = 50
TURN = 50
AUDIT_PLACEMENTS = 10_000
CLIENTS = 32
THROUGHPUT_PLACEMENTS = 4000
Row = tuple[str, str, str, bool | str]


class Caller:
    """One keep-alive connection, kept minimal because it shares the CPUs with the service."""

    def __init__(self, server: Server) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port)
        self._headers = {
            "Authorization": f"Bearer {server.token}",
            "Content-Type": "application/json",
        }

    def send_request(self, method: str, path: str, body: Any = None) -> tuple[int, float]:
        """Returns the status, and the milliseconds until the whole response was read."""
        data = None if body is None else json.dumps(body).encode()
        started = time.perf_counter()
        self._connection.request(method, path, data, self._headers)
        response = self._connection.getresponse()
        self.response_body = response.read()
        return response.status, (time.perf_counter() - started) * 1000

    def time_request(self, method: str, path: str, body: Any = None) -> float:
        status, milliseconds = self.send_request(method, path, body)
        if status >= 300:
            raise RuntimeError(f"{method} {path}: {status} {self.response_body[:500]!r}")
        return milliseconds


class Cloud:
    """A database that holds a generated fleet."""

    def __init__(
        self, stack: ExitStack, postgres: Postgres, hosts: int, vms: int, seed: int
    ) -> None:
        self._seed = seed
        self._directory = stack.enter_context(tempfile.TemporaryDirectory())
        self._url = postgres.create_database()
        fleet = generate_fleet(hosts, vms, seed)
        # At this ratio, hosts with 20 VMs still have free capacity.
        roomy = {
            name: replace(host, cpu_ratio=host.cpu_ratio * 2) for name, host in fleet.hosts.items()
        }
        fleet = place_randomly(replace(fleet, hosts=roomy), seed)
        assert len(fleet.vms) == vms
        tenants = {vm.tenant: vm.boundary for vm in fleet.vms.values()}
        document = serialize_fleet(replace(fleet, tenants=tenants))
        self._vms = vms
        with self.run_replica() as server:
            self.import_seconds = Caller(server).time_request("POST", "/v1/fleet", document) / 1000
            self.import_mb = read_peak_mb(server.process.pid)
        postgres.execute_sql("CHECKPOINT")

    @contextmanager
    def run_replica(self, **environment: str) -> Iterator[Server]:
        server = Server(self._url, self._directory, **environment)
        started = time.perf_counter()
        try:
            server.start()
            self.ready_seconds = time.perf_counter() - started
            yield server
        finally:
            server.stop()

    def generate_requests(self, count: int, prefix: str) -> list[dict[str, Any]]:
        """From the same tenants and sizes as the fleet's own VMs."""
        vms = generate_vms(count, self._seed + 1, tenants=self._vms // 8).values()
        return [
            {
                "name": prefix + vm.name,
                "tenant": vm.tenant,
                "vcpus": vm.vcpus,
                "memory_mb": vm.memory_mb,
            }
            for vm in vms
        ]


def measure_latencies(pairs: Sequence[tuple[Cloud, Server]]) -> list[list[float]]:
    """Alternates between the clouds, so that background load affects them equally."""
    callers = [Caller(server) for _, server in pairs]
    bodies = [cloud.generate_requests(WARM_UP + PLACEMENTS, "one-") for cloud, _ in pairs]
    times: list[list[float]] = [[] for _ in pairs]
    for start in range(0, WARM_UP + PLACEMENTS, TURN):
        for caller, batch, own in zip(callers, bodies, times, strict=True):
            own += [
                caller.time_request("POST", "/v1/vms", body) for body in batch[start : start + TURN]
            ]
    return [own[WARM_UP:] for own in times]


def measure_nova_median_ms() -> float:
    python = os.environ.get("COREPAIR_NOVA_PYTHON")
    if not python:
        sys.exit("set COREPAIR_NOVA_PYTHON to an interpreter that has Nova installed")
    script = Path(__file__).parent / "peers/nova_pipeline.py"
    return float(run_process(python, "-P", script, "--hosts", 1000).json["nova"]["median_ms"])


def build_latency_rows(times: Sequence[float]) -> Iterator[Row]:
    nova = measure_nova_median_ms()
    yield "Nova's filters and weighers, 1,000 hosts, median", f"{nova:.1f} ms", "", ""
    for name, value, share in (
        ("median", statistics.median(times), 10),
        ("p99", compute_percentile(times, 0.99), 3),
    ):
        measured = f"{value:.2f} ms, 1/{nova / value:.0f} of Nova's"
        yield (
            f"place and commit, 1,000 hosts, {name}",
            measured,
            f"1/{share}",
            value <= nova / share,
        )


def measure_scaling(
    cloud: Cloud, server: Server, times: Sequence[float], small_median: float
) -> Iterator[Row]:
    median, memory = statistics.median(times), read_peak_mb(server.process.pid)
    measured = f"{median:.2f} ms, {median / small_median:.2f}x"
    yield (
        "the same, 10,000 hosts and 200,000 VMs, median",
        measured,
        "1.5x",
        median <= 1.5 * small_median,
    )
    yield "the same, p99", f"{compute_percentile(times, 0.99):.2f} ms", "", ""
    yield "from start to ready", f"{cloud.ready_seconds:.1f} s", "15 s", cloud.ready_seconds <= 15
    yield "peak memory of the API process", f"{memory:.0f} MB", "1,024 MB", memory <= 1024
    measured = f"{cloud.import_seconds:.1f} s, {cloud.import_mb:.0f} MB"
    yield "importing that fleet in one request", measured, "", ""


def measure_audit(cloud: Cloud, server: Server) -> Iterator[Row]:
    """Places VMs while the server's own two workers make the plans of an hourly audit."""
    caller, bodies = Caller(server), iter(cloud.generate_requests(AUDIT_PLACEMENTS, "audit-"))
    times: list[float] = []
    started = time.perf_counter()
    for request in ({"goal": "repair"}, {"goal": "pair", "max_moves": 200}):
        caller.time_request("POST", "/v1/plans", request)
    while True:
        times += [caller.time_request("POST", "/v1/vms", body) for body in islice(bodies, TURN)]
        time.sleep(0.25)
        caller.time_request("GET", "/v1/jobs?limit=2")
        states = {job["state"] for job in json.loads(caller.response_body)["items"]}
        if not states & {"queued", "running"}:
            break
    if states != {"succeeded"}:
        raise RuntimeError(caller.response_body)
    yield (
        f"placing while two workers plan, for {time.perf_counter() - started:.0f} s",
        f"median {statistics.median(times):.2f} ms, p99 {compute_percentile(times, 0.99):.2f} ms",
        "",
        "",
    )
    memory = max(read_peak_mb(child.pid) for child in psutil.Process(server.process.pid).children())
    yield "peak memory of a worker", f"{memory:.0f} MB", "1,024 MB", memory <= 1024


def measure_throughput(cloud: Cloud, strategy: str) -> Iterator[Row]:
    with (
        cloud.run_replica(COREPAIR_STRATEGY=strategy) as first,
        cloud.run_replica(COREPAIR_STRATEGY=strategy) as second,
    ):
        bodies = cloud.generate_requests(THROUGHPUT_PLACEMENTS, f"{strategy}-")

        def run_client(index: int) -> list[tuple[int, float]]:
            caller = Caller((first, second)[index % 2])
            return [caller.send_request("POST", "/v1/vms", body) for body in bodies[index::CLIENTS]]

        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            responses = [
                response_record
                for batch in pool.map(run_client, range(CLIENTS))
                for response_record in batch
            ]
        seconds = time.perf_counter() - started
        caller = Caller(first)
        caller.time_request("GET", "/v1/fleet")
    broken = len(check_fleet(parse_fleet(caller.response_body, "export")))
    statuses = Counter(status for status, _ in responses)
    rate, failures = statuses[201] / seconds, sum(n for s, n in statuses.items() if s >= 500)
    p99 = compute_percentile([milliseconds for _, milliseconds in responses], 0.99)
    measured = f"{rate:.0f} a second, p99 {p99:.0f} ms, {failures} 5xx, {broken} violations"
    met = rate >= 250 and not failures and not broken
    yield f"{CLIENTS} clients on two replicas, `{strategy}`", measured, "250, no 5xx", met


def measure_parts(parts: Sequence[str], seed: int) -> Iterator[Row]:
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(durable=True))
        clouds = [Cloud(stack, postgres, 1000, 20_000, seed)]
        if "scale" in parts:
            clouds.append(Cloud(stack, postgres, 10_000, 200_000, seed))
        with ExitStack() as running:
            pairs = [(cloud, running.enter_context(cloud.run_replica())) for cloud in clouds]
            times = measure_latencies(pairs)
            if "latency" in parts:
                yield from build_latency_rows(times[0])
            if "scale" in parts:
                yield from measure_scaling(*pairs[1], times[1], statistics.median(times[0]))
                yield from measure_audit(*pairs[1])
        if "throughput" in parts:
            yield from measure_throughput(clouds[0], "pack")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}")
    headers = ("Work", "Measured", "Target", "Met")
    print_table(headers, measure_parts(arguments.parts or PARTS, arguments.seed))


if __name__ == "__main__":
    main()
