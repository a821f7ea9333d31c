"""`corepair demo`: a real service on a generated cloud, in a temporary directory."""

import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from corepair.agents.client import (
    ServiceClient,
    ServiceError,
    ServiceResponseError,
    quote_path_segment,
)
from corepair.cli.output import EXIT_SUCCESS, build_table, get_console, show_progress
from corepair.cli.parsing import Command
from corepair.placement.errors import InputError
from corepair.placement.model import VM

if TYPE_CHECKING:
    from corepair.control.service import Service

BANNER = "A generated fleet: its hosts, tenants, agents, usage and migrations are all simulated."
DEFAULT_PORT = 8000
BACKGROUND_MINUTES = 15
DELETED_FRACTION = 0.2


@click.command("demo", cls=Command)
@click.option("--port", type=int, metavar="N", help="default: 8000, or any free one")
@click.option("--seed", default=1, metavar="N", help="of the generated VMs")
@click.option(
    "--minutes",
    type=float,
    metavar="N",
    help="serve for this long. By default until Ctrl-C or, with no terminal, "
    f"for {BACKGROUND_MINUTES} minutes in the background",
)
def command(port: int | None, seed: int, minutes: float | None) -> int:
    on_ready: Callable[[], None] = partial(_print_stop_hint, minutes)
    if minutes is None and not sys.stdin.isatty():
        # Without a terminal there is no Ctrl-C, so the parent exits once the demo is ready.
        read_fd, write_fd = os.pipe()
        if os.fork():
            os.close(write_fd)
            return EXIT_SUCCESS if os.read(read_fd, 1) else os.waitstatus_to_exitcode(os.wait()[1])
        minutes, on_ready = BACKGROUND_MINUTES, partial(_detach_process, write_fd)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _run_demo(_find_free_port(port), seed, minutes, on_ready)
    return EXIT_SUCCESS


def _print_stop_hint(minutes: float | None) -> None:
    if minutes != 0:
        print("Press Ctrl-C to stop it. Nothing is kept.", flush=True)


def _detach_process(write_fd: int) -> None:
    print(f"It stops in {BACKGROUND_MINUTES} minutes, or at: kill {os.getpid()}", flush=True)
    os.setsid()
    null_fd = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(null_fd, descriptor)
    os.write(write_fd, b"+")


def _find_free_port(requested_port: int | None) -> int:
    for port in (DEFAULT_PORT, 0) if requested_port is None else (requested_port,):
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(f"cannot listen on port {requested_port}; choose another")


def _run_demo(port: int, seed: int, minutes: float | None, on_ready: Callable[[], None]) -> None:
    # Settings meant for a real service, such as its database or its cloud, must not reach this one.
    for name in [name for name in os.environ if name.upper().startswith("COREPAIR_")]:
        del os.environ[name]
    token, address = secrets.token_urlsafe(24), f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        with show_progress("generating a cloud") as update_progress:
            from corepair.control.auth.sessions import open_session
            from corepair.control.demo import cloud, hypervisors
            from corepair.control.service import Service

            directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="corepair-demo-"))
            )
            os.environ.update(
                COREPAIR_DATABASE=f"sqlite:///{directory / 'demo.db'}",
                COREPAIR_ADMIN_TOKEN=token,
                COREPAIR_DASHBOARD_BANNER=BANNER,
                COREPAIR_AUDIT_SECONDS="0",  # Its plan would be stale before anyone saw it.
                COREPAIR_BILLING_CORE_HOUR_COST="0.035",
            )
            service = stack.enter_context(closing(Service.open()))
            requests = cloud.generate_vm_requests(seed)
            initial_vms = list(islice(requests, cloud.INITIAL_VM_COUNT))
            cloud.create_demo_cloud(service, initial_vms, seed)
            update_progress("starting the service", None)
            client = ServiceClient(address, token)
            stack.enter_context(_run_server(client, port, directory))
            update_progress("placing VMs through the API", None)
            placed, rejected_vm, rejection_message = _place_until_rejection(client, requests)
        _print_comparison(service, initial_vms, placed, rejected_vm, rejection_message)
        _create_example_plans(client, placed, seed)
        hypervisors.send_reports(service)
        print(
            "\nA fifth of them have now been deleted, and a host is in maintenance, so there are "
            f"plans to review.\n\nDashboard, signed in: {address}/ui/enter?ticket="
            f"{open_session(service, token, as_ticket=True)}\n"
            f"For the command: export COREPAIR_SERVER={address} COREPAIR_TOKEN={token}"
        )
        on_ready()
        _run_simulation(service, minutes)


@contextmanager
def _run_server(client: ServiceClient, port: int, directory: Path) -> Iterator[None]:
    args = [sys.executable, "-m", "corepair.cli", "serve", "--port", str(port)]
    with (directory / "serve.log").open("w+") as log:
        server = subprocess.Popen(
            args, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    log.seek(0)
                    raise InputError(f"the service did not start:\n{log.read()}")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()
            server.wait()


def _is_ready(client: ServiceClient) -> bool:
    with suppress(ServiceError):
        client.request_json("GET", "/readyz")
        return True
    return False


def _place_until_rejection(
    client: ServiceClient, requests: Iterator[VM]
) -> tuple[list[VM], VM, str]:
    """Return the placed VMs, the first rejected VM and its rejection message."""
    placed: list[VM] = []
    while True:
        vm = next(requests)
        body = {key: getattr(vm, key) for key in ("name", "tenant", "vcpus", "memory_mb")}
        try:
            client.request_json("POST", "/v1/vms", body)
        except ServiceResponseError as problem:
            if problem.code != "no_host_fits":
                raise
            return placed, vm, str(problem)
        placed.append(vm)


def _print_comparison(
    service: "Service",
    initial_vms: list[VM],
    placed: list[VM],
    rejected_vm: VM,
    rejection_message: str,
) -> None:
    from corepair.placement.model import Fleet
    from corepair.placement.occupancy import Occupancy
    from corepair.reports.core_map_terminal import render_core_maps
    from corepair.solver.analysis.replay import Arrival, replay_baselines

    console, fleet = get_console(), service.store.read_fleet()
    console.print(BANNER, style="yellow")
    console.print(
        f"{len(fleet.hosts)} hosts ran {len(initial_vms)} VMs. POST /v1/vms placed "
        f"{len(placed)} more, and then refused {rejected_vm.name}: {rejection_message}.\n"
    )
    console.print(render_core_maps(Occupancy(fleet), console.width))
    vcpus = sum(vm.vcpus for vm in fleet.vms.values())
    arrivals = [Arrival(0, float("inf"), vm) for vm in (*initial_vms, *placed, rejected_vm)]
    rows: list[tuple[object, ...]] = [("corepair", vcpus, "")]
    for baseline in replay_baselines(Fleet(fleet.hosts), arrivals):
        if baseline.strategy == "pack" and (baseline_vcpus := baseline.vcpus_at_first_refusal):
            rows.append(
                (f"{baseline.isolation}, packed", baseline_vcpus, f"{vcpus / baseline_vcpus:.2f}x")
            )
    console.print("\nThe same requests on the same hosts:", style="bold")
    console.print(build_table(("Isolation", "vCPUs at the first refusal", "corepair runs"), rows))


def _create_example_plans(client: ServiceClient, placed: list[VM], seed: int) -> None:
    for vm in random.Random(seed).sample(placed, int(len(placed) * DELETED_FRACTION)):
        client.request_json("DELETE", f"/v1/vms/{quote_path_segment(vm.name)}")
    client.request_json("PUT", "/v1/hosts/cmp-18/maintenance")
    for goal in ("drain", "pair"):
        client.request_json("POST", "/v1/plans", {"goal": goal})


def _run_simulation(service: "Service", minutes: float | None) -> None:
    from corepair.control.demo import hypervisors
    from corepair.control.errors import Problem

    sampled_at = service.store.clock()
    for second in count():
        if minutes is not None and second >= minutes * 60:
            return
        time.sleep(1)
        with suppress(Problem):  # A dashboard user may pause a plan at any moment.
            hypervisors.simulate_migrations(service)
        if second % 3 == 0:
            hypervisors.send_reports(service)
        if second % 60 == 59:
            hypervisors.send_samples(service, sampled_at, sampled_at := service.store.clock())
