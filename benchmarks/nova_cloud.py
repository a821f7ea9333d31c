"""Measures the filter's overhead in Nova's scheduler, and the CPU time of a sync.

python -m benchmarks.nova_cloud [scheduling] [sync] [--hosts 1000] [--servers 20000]
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import print_table, run_process

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.cloud import format_plugin_settings
from support.servers import Postgres, Server
from support.simulated_cloud import SimulatedCloud

PIPELINE = Path(__file__).parent / "peers/nova_pipeline.py"
NOVAS = {"34 (threads)": "COREPAIR_NOVA_PYTHON", "31 (eventlet)": "COREPAIR_EVENTLET_NOVA_PYTHON"}
Row = tuple[object, ...]


def measure_scheduling(url: str, directory: Path, hosts: int, servers: int) -> Iterator[Row]:
    """Alternates both pipelines in one process, on hosts that are about half full."""
    rng = random.Random(1)
    shape = {"cores": 32, "memory_mb": 262144, "boundary": "vm", "cpu_ratio": 2}
    vms = [
        {"name": f"v{index}", "tenant": f"tenant-{rng.randrange(50)}", "boundary": "tenant"}
        | {"vcpus": rng.choice([1, 1, 2, 4, 8]), "memory_mb": 4096, "host": f"h{index % hosts}"}
        for index in range(servers)
    ]
    fleet = {"hosts": [{"name": f"h{index}", **shape} for index in range(hosts)], "vms": vms}
    server = Server(url, directory, COREPAIR_EMBEDDED_SCHEDULER="false").start()
    try:
        server.client.post("/v1/fleet", json=fleet).raise_for_status()
        (config := directory / "nova.conf").write_text(
            f"[DEFAULT]\nstate_path = {directory}\n{format_plugin_settings()}"
            f"[corepair]\nurl = {server.url}\ntoken = {server.token}\ntimeout_seconds = 30\n"
        )

        def count_holds() -> int:
            return len(server.client.get("/v1/vms?state=held&limit=1000").json()["items"])

        for release, variable in NOVAS.items():
            before, options = count_holds(), ["--hosts", hosts, "--config-file", config]
            result = run_process(
                os.environ[variable], "-P", PIPELINE, *options, "--decisions", 50
            ).json
            without_filter, with_filter = result["nova"], result["configured"]
            if count_holds() - before < with_filter["decisions"]:
                sys.exit("the filter did not hold a host for every decision")
            share = with_filter["median_ms"] / without_filter["median_ms"]
            times = without_filter["median_ms"], with_filter["median_ms"], with_filter["p99_ms"]
            yield release, *times, f"{share:.0%}", share <= 0.6
    finally:
        server.stop()


def measure_sync(url: str, directory: Path, hosts: int, servers: int) -> Iterator[Row]:
    rng = random.Random(1)
    with SimulatedCloud() as cloud:
        os.environ["OS_CLIENT_CONFIG_FILE"] = cloud.write_clouds_file(directory / "clouds.yaml")
        for index in range(hosts):
            cloud.add_host(f"h{index}", vcpus=64, ratio=4.0)
        for _ in range(servers):
            specs = {"corepair:boundary": "tenant", "hw:watchdog_action": "reset"}
            size, project = rng.choice([1, 1, 2, 4, 8]), f"tenant-{rng.randrange(2000)}"
            cloud.add_server(f"h{rng.randrange(hosts)}", size, project, specs, age=86_400)
        members = rng.sample(list(cloud.servers), servers // 10)
        cloud.groups = [
            {"id": f"g{start}", "policy": "soft-anti-affinity", "members": members[start:][:4]}
            for start in range(0, len(members), 4)
        ]
        done = run_process(sys.executable, "-m", "benchmarks.nova_cloud", "--sync-into", url)
    for name, seconds, report in done.json:
        if report["hosts"] != hosts or (report["full"] and report["servers_read"] != servers):
            sys.exit(f"the sync missed something: {report}")
        yield name, report["vms_changed"], seconds, done.peak_mb, seconds < 10


def sync_into(url: str) -> None:
    """In a process of its own, so that the simulated cloud's CPU time is not counted."""
    from corepair.control.openstack.sync.cloud_sync import sync_cloud
    from corepair.control.service import Service
    from corepair.control.settings import OpenStackSettings, Settings

    service = Service.open(Settings(database=url), OpenStackSettings(openstack_cloud="simulated"))
    results = []
    for name, full in (("first", True), ("full, again", True), ("changes", False)):
        started = time.process_time()
        report = sync_cloud(service, full).to_document()
        results.append((name, time.process_time() - started, report))
    print(json.dumps(results))


def main() -> None:
    parts = {
        "scheduling": (
            measure_scheduling,
            ("Nova", "alone, ms", "with corepair, ms", "its p99", "share"),
        ),
        "sync": (measure_sync, ("sync", "VMs written", "CPU, s", "peak MB")),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--servers", type=int, default=20_000)
    parser.add_argument("--sync-into", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.sync_into:
        return sync_into(arguments.sync_into)
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1] / "src")
    for part in arguments.parts or parts:
        measure, headers = parts[part]
        rows = []
        with tempfile.TemporaryDirectory() as directory, Postgres() as postgres:
            urls = {"PostgreSQL": postgres.create_database(), "SQLite": f"sqlite:///{directory}/db"}
            for database, url in urls.items():
                measured = measure(url, Path(directory), arguments.hosts, arguments.servers)
                rows += [(database, *row) for row in measured]
        print_table(("database", *headers, "on target"), rows)
    return None


if __name__ == "__main__":
    main()
