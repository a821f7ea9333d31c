"""A generated fleet of one size, its files, and the services that it is loaded into."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.imports import generate_rvtools_tables, write_csv
from corepair.formats.fleet_file import write_fleet
from corepair.placement.model import Fleet
from corepair.solver.sample_fleet import STANDARD_HOST, generate_fleet, place_randomly

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
from support.servers import Postgres, Server
from support.simulated_cloud import SimulatedCloud

VMS_PER_HOST = 20
SHAPES = (
    replace(STANDARD_HOST, cores=48, memory_mb=393_216),
    replace(STANDARD_HOST, cores=64, memory_mb=524_288),
)
SCENARIOS = '[{"name": "denser", "changes": [{"set_hosts": {"cpu_ratio": 2}}]}]'
# Periodic work would otherwise run at its own times, in the middle of other measurements.
_NO_SCHEDULER = {"COREPAIR_EMBEDDED_SCHEDULER": "false"}


class _CloudWithUsage(SimulatedCloud):
    def handle_request(self, parts: list[str], query: dict[str, str]) -> tuple[int, object]:
        if parts[-1] != "os-simple-tenant-usage":
            return super().handle_request(parts, query)
        usages = [
            {"instance_id": name, "tenant_id": server["tenant_id"], "hours": 24.0}
            | {"vcpus": flavor["vcpus"], "memory_mb": flavor["ram"]}
            | {"flavor": flavor["original_name"]}
            for name, server in self.servers.items()
            for flavor in [server["flavor"]]
        ]
        return 200, {"tenant_usages": [{"server_usages": usages}]}


@dataclass(frozen=True)
class Environment:
    directory: Path
    postgres: Postgres
    fleet: Fleet

    @classmethod
    def generate_inputs(
        cls, directory: Path, postgres: Postgres, hosts: int, seed: int
    ) -> "Environment":
        unplaced_fleet = generate_fleet(hosts, hosts * VMS_PER_HOST, seed, shapes=SHAPES)
        fleet = place_randomly(unplaced_fleet, seed)
        write_fleet(unplaced_fleet, directory / "unplaced.json")
        write_fleet(fleet, directory / "fleet.json")
        write_fleet(fleet, directory / "fleet.yaml")
        write_fleet(replace(fleet, vms={}), directory / "hosts.json")
        write_csv(generate_rvtools_tables(len(fleet.vms), seed), directory)
        vms = list(fleet.vms.values())
        (directory / "scenarios.json").write_text(f'{{"scenarios": {SCENARIOS}}}')
        (directory / "bill.csv").write_text("vm,hours\n" + "".join(f"{vm.name},0\n" for vm in vms))
        (directory / "trace.csv").write_text(
            "start,end,name,tenant,vcpus,memory_mb,boundary\n"
            + "".join(
                f"{n},{n + len(vms) // 2},{vm.name},{vm.tenant},{vm.vcpus},{vm.memory_mb},"
                f"{vm.boundary}\n"
                for n, vm in enumerate(vms)
            )
        )
        return cls(directory, postgres, fleet)

    @contextmanager
    def run_service(self, database: str, **settings: str) -> Iterator[Server]:
        """Runs the service and points the commands at it."""
        server = Server(database, self.directory, **_NO_SCHEDULER, **settings).start()
        os.environ.update(COREPAIR_SERVER=server.url, COREPAIR_TOKEN=server.token)
        try:
            yield server
        finally:
            del os.environ["COREPAIR_SERVER"], os.environ["COREPAIR_TOKEN"]
            server.stop()

    @contextmanager
    def run_openstack_service(self) -> Iterator[Server]:
        """With a simulated Nova that holds the same VMs, and nothing synced yet."""
        with _CloudWithUsage() as cloud:
            os.environ["OS_CLIENT_CONFIG_FILE"] = cloud.write_clouds_file(self.directory / "clouds")
            for host in self.fleet.hosts.values():
                cloud.add_host(host.name, vcpus=host.cores * 2, threads=1)
            for vm in self.fleet.vms.values():
                cloud.add_server(vm.host, vm.vcpus, vm.tenant, age=86_400)
            cloud.aggregates = [{"id": 1, "name": "first", "hosts": list(self.fleet.hosts)[:20]}]
            gc.freeze()  # Otherwise the simulation's garbage collection would be timed too.
            database = self.postgres.create_database()
            with self.run_service(database, COREPAIR_OPENSTACK_CLOUD="simulated") as server:
                yield server
