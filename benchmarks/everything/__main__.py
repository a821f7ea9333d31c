"""Times every command, route and dashboard page. It fails if one of them has no measurement."""

import argparse
import contextlib
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.everything import commands, pages, routes
from benchmarks.everything.environment import Environment, Postgres
from benchmarks.everything.stopwatch import Stopwatch
from benchmarks.harness import print_table

PARTS = ("files", "service", "openstack")


def measure_environment(environment: Environment, parts: list[str]) -> Stopwatch:
    stopwatch = Stopwatch()
    if "files" in parts:
        commands.time_commands(stopwatch, commands.ON_FILES)
    if "service" in parts:
        database = environment.postgres.create_database()
        with environment.run_service(database) as server:
            stopwatch.time_command("fleet load fleet.json")
            routes.time_service_routes(stopwatch, environment, server)
            commands.time_service_commands(stopwatch, server)
            pages.time_pages(stopwatch, server, database)
        commands.time_database_commands(stopwatch, environment, database)
    if "openstack" in parts:
        with environment.run_openstack_service() as server:
            commands.time_commands(stopwatch, commands.ON_OPENSTACK)
            routes.time_openstack_routes(stopwatch, environment, server)
    return stopwatch


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.everything", description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[10, 1000, 10_000])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    print(f"Seed {arguments.seed}\n", flush=True)
    stopwatches = []
    for hosts in arguments.hosts:
        with (
            Postgres() as postgres,
            tempfile.TemporaryDirectory() as directory,
            contextlib.chdir(directory),
        ):
            environment = Environment.generate_inputs(
                Path(directory), postgres, hosts, arguments.seed
            )
            stopwatches.append(measure_environment(environment, arguments.only))
    for kind, lines in stopwatches[0].seconds.items():
        headers = [kind, *(f"{hosts:,} hosts, ms" for hosts in arguments.hosts)]
        rows = (
            [
                f"`{line}`",
                *(round(1000 * stopwatch.seconds[kind][line]) for stopwatch in stopwatches),
            ]
            for line in lines
        )
        print_table(headers, rows)
    if set(arguments.only) == set(PARTS) and (untimed := stopwatches[0].list_untimed()):
        sys.exit(f"not timed: {', '.join(untimed)}")


main()
