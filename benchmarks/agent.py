"""The node agent on a full host, the service under many agents, and the emulated guest's figures.

python -m benchmarks.agent [host] [fleet] [guest] [--vms N] [--agents N] [--seed N]
"""

import argparse
import asyncio
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from benchmarks import agent_shim
from benchmarks.agent_fleet import Connection, SimulatedAgent
from benchmarks.harness import compute_percentile, print_table
from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.enrolment import enrol_host
from corepair.agents.node.install import HOOK_PATH, install_hook_and_unit
from corepair.agents.node.state import StateDirectory
from support.guest import run_checks
from support.hypervisor import FakeKernel, FakeVM, Hypervisor, build_policy, write_cpus
from support.servers import Postgres, Server

PARTS = ("host", "fleet", "guest")
THREADS, VCPUS = 20, 8
TIERS = ("host", "tenant", "tenant", "tenant", "vm", "process")
TENANTS = 24
STEADY_SECONDS = 60
VMS_PER_HOST = 20
Row = tuple[str, str, str, bool | str]


def build_limit_row(description: str, values: list[float], limit: float, unit: str) -> Row:
    text = f"{statistics.median(values):,.3g} {unit}"
    if len(values) > 1:
        text += f" (worst of {len(values)}: {max(values):,.3g})"
    return description, text, f"{limit:g} {unit}", max(values) <= limit


def measure_seconds_until(condition: Callable[[], bool]) -> float:
    started = time.monotonic()
    while not condition():
        if time.monotonic() > started + 60:
            raise RuntimeError("gave up waiting")
        time.sleep(0.01)
    return time.monotonic() - started


def read_cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def start_vm(hypervisor: Hypervisor, name: str) -> FakeVM:
    """With a status file as long as those of a real Nova host."""
    vm = hypervisor.start_vm(name, VCPUS, project="project")
    for _ in range(THREADS - VCPUS - 1):
        vm.start_thread()
    flags = "".join(f"\n    <flag name='capability-{n}'/>" for n in range(270))
    devices = "".join(f"\n      <device id='{n}'><alias name='d'/></device>" for n in range(90))
    padding_xml = "".join(f"<setting name='n{n}'>value</setting>" for n in range(60))
    text = vm.status_file.read_text()
    text = text.replace("<domain ", f"\n  <qemuCaps>{flags}\n  </qemuCaps><domain ")
    text = text.replace(
        "</domain>", f"{padding_xml}\n    <devices>{devices}\n    </devices></domain>"
    )
    vm.status_file.write_text(text)
    return vm


def measure_passes(
    hypervisor: Hypervisor, kernel: agent_shim.MappedKernel, vms: list[FakeVM]
) -> Iterator[Row]:
    host_policy = build_policy(
        *(
            vm.build_policy_entry(TIERS[n % len(TIERS)], f"t{n % TENANTS}")
            for n, vm in enumerate(vms)
        )
    )

    def measure_cpu_ms(node: Enforcer) -> float:
        started = time.process_time()
        verdicts = node.run_pass(host_policy, repair=True)
        elapsed = time.process_time() - started
        assert [verdict.isolation for verdict in verdicts.values()] == ["enforced"] * len(vms)
        return elapsed * 1000

    def measure_after(disturb: Callable[[], object]) -> list[float]:
        return [(disturb(), measure_cpu_ms(node))[1] for _ in range(10)]

    def clear_cookies() -> None:
        for thread in threads:
            kernel.table[thread] = 0

    def start_workers() -> None:
        """QEMU's worker threads are short-lived, and inherit their cookie."""
        for vm in vms:
            if vm in workers:
                vm.end_thread(workers.pop(vm))
            else:
                workers[vm] = vm.start_thread()
                kernel.table[workers[vm]] = kernel.table[vm.pid]

    workers: dict[FakeVM, int] = {}
    threads = [thread for vm in vms for thread in vm.threads]
    node = Enforcer(hypervisor.root, kernel)
    measure_cpu_ms(node)
    yield build_limit_row(
        "CPU of a pass with nothing to repair", measure_after(lambda: None), 100, "ms"
    )
    yield build_limit_row(
        "with a thread begun or ended in every VM", measure_after(start_workers), 100, "ms"
    )
    yield build_limit_row("with every thread to tag", measure_after(clear_cookies), 100, "ms")
    restarts = [measure_cpu_ms(Enforcer(hypervisor.root, kernel)) for _ in range(10)]
    yield build_limit_row("the first pass after a restart", restarts, 100, "ms")


def measure_host(count: int, rng: random.Random) -> Iterator[Row]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hypervisor = stack.enter_context(closing(Hypervisor(directory / "host", FakeKernel())))
        write_cpus(hypervisor.root, [(core, core + 128) for core in range(128)])
        vms = [start_vm(hypervisor, f"instance-{n}") for n in range(count)]
        agent_shim.MappedKernel.path = str(directory / "cookies")
        kernel = agent_shim.MappedKernel()
        yield from measure_passes(hypervisor, kernel, vms)

        server = Server(
            f"sqlite:///{directory}/db",
            directory,
            COREPAIR_EMBEDDED_SCHEDULER="false",
            COREPAIR_AGENT_SAMPLE_SECONDS=str(STEADY_SECONDS),
        )
        stack.callback(server.start().stop)
        api, state = server.client, StateDirectory(hypervisor.state_directory)
        entries = [
            {
                "name": vm.name,
                "tenant": f"t{n % TENANTS}",
                "vcpus": VCPUS,
                "memory_mb": 1,
                "host": "h",
            }
            for n, vm in enumerate(vms)
        ]
        fleet = {
            "hosts": [
                {"name": "h", "cores": 128, "memory_mb": 2**20, "boundary": "vm", "cpu_ratio": 99}
            ],
            "tenants": [{"name": f"t{n}", "tier": TIERS[n % len(TIERS)]} for n in range(TENANTS)],
            "vms": entries,
        }
        api.post("/v1/fleet", json=fleet).raise_for_status()
        for vm in vms:
            vm_id = api.get(f"/v1/vms/{vm.name}").json()["id"]
            vm.status_file.write_text(vm.status_file.read_text().replace(vm.id, vm_id))
            vm.id = vm_id
        secret = api.post("/v1/enrolments", json={}).json()["token"]
        enrol_host(state, server.url, "h", secret, ca_file=None, allow_http=False)
        shim = f'sys.path.append("{Path(__file__).parent}"); import agent_shim; '
        shim += f'agent_shim.install_shim("{kernel.path}")'
        program = f"import sys; {shim}; import corepair.agents.node.__main__"
        paths = ["--sysroot", hypervisor.root, "--state-dir", state.path]
        agent = subprocess.Popen(
            [sys.executable, "-P", "-c", program, "run", *paths], stderr=subprocess.DEVNULL
        )
        stack.callback(agent.kill)

        def is_enforced(vm: FakeVM) -> bool:
            return api.get(f"/v1/vms/{vm.name}").json()["isolation"] == "enforced"

        measure_seconds_until(lambda: is_enforced(vms[-1]))
        process = psutil.Process(agent.pid)
        before = read_cpu_seconds(process)
        time.sleep(STEADY_SECONDS + 2)
        share = (read_cpu_seconds(process) - before) / (STEADY_SECONDS + 2)
        yield build_limit_row("the running agent's share of a core", [100 * share], 1, "%")
        yield build_limit_row("its resident memory", [process.memory_info().rss / 2**20], 50, "MB")

        drifts, changes = [], []
        for _ in range(8):
            time.sleep(rng.uniform(0, 0.5))
            thread = rng.choice(rng.choice(vms).threads)
            kernel.table[thread] = 0
            drifts.append(measure_seconds_until(lambda thread=thread: kernel.table[thread] != 0))
        yield build_limit_row("drift repaired", drifts, 2, "s")
        for index in [n for n in range(TENANTS) if TIERS[n % len(TIERS)] != "process"][:8]:
            time.sleep(rng.uniform(0, 0.3))
            started, vm = time.monotonic(), vms[index]
            api.put(f"/v1/tenants/t{index}", json={"tier": "process"}).raise_for_status()
            measure_seconds_until(lambda vm=vm: is_enforced(vm))
            changes.append(time.monotonic() - started)
            assert len(set(kernel.read_cookies(vm.vcpus))) == VCPUS
        yield build_limit_row(
            "a tier change, from the request to `enforced` in the API", changes, 5, "s"
        )
        agent.terminate()
        agent.wait()

        install_hook_and_unit(hypervisor.root, hypervisor.root, state.path)
        hook = hypervisor.root / HOOK_PATH
        hook.write_text(hook.read_text().replace("gc.disable()", f"gc.disable(); {shim}"))
        mixed = state.load_policy()
        joined = replace(mixed, vms=tuple(replace(vm, boundary="host") for vm in mixed.vms))
        for operation, held, case in (
            ("prepare", mixed, ""),
            ("started", mixed, ""),
            ("started", joined, ", with all VMs in one domain"),
        ):
            state.save_policy(held)
            Enforcer(hypervisor.root, kernel).run_pass(held, repair=True)
            times = []
            for vm in rng.sample(vms, 10):
                for thread in vm.threads if operation == "started" else ():
                    kernel.table[thread] = 0
                command, xml = [hook, vm.name, operation, "begin", "-"], vm.domain_xml.encode()
                started = time.perf_counter()
                subprocess.run(command, input=xml, check=True, env={"PATH": os.environ["PATH"]})
                times.append((time.perf_counter() - started) * 1000)
                assert 0 not in kernel.read_cookies(vm.threads)
            yield build_limit_row(f"the hook at `{operation}`{case}", times, 150, "ms")


async def measure_steady_state(
    server: Server, database: psutil.Process, count: int, rng: random.Random
) -> list[Row]:
    statuses: Counter[int] = Counter()
    admin = Connection(server.port, server.token, statuses)
    hosts = [{"name": "h", "count": count, "cores": 64, "memory_mb": 2**18, "boundary": "vm"}]
    vms = [
        {"name": f"v{n}", "tenant": f"t{rng.randrange(count)}", "vcpus": 2, "memory_mb": 1024}
        | {"host": f"h-{n % count + 1}"}
        for n in range(count * VMS_PER_HOST)
    ]
    await admin.send_request("POST", "/v1/fleet", {"hosts": hosts, "vms": vms})
    secret = (await admin.send_request("POST", "/v1/enrolments", {"hosts": count}))["token"]
    enrolling, agents, started = Connection(server.port, secret, statuses), [], time.monotonic()
    for index in range(count):
        response = await enrolling.send_request(
            "POST", "/v1/agent/enrolment", {"host": f"h-{index + 1}"}
        )
        agents.append(SimulatedAgent(server.port, response["token"], 64, statuses))
    rows: list[Row] = [
        ("enrolling them all, one by one", f"{time.monotonic() - started:.1f} s", "", "")
    ]
    tasks = [asyncio.create_task(agent.run_loops(rng.uniform(0, 20), rng)) for agent in agents]

    async def wait_until_all_enforced() -> None:
        while (await admin.send_request("GET", "/v1/fleet/summary"))["isolation"].get(
            "enforced"
        ) != len(vms):
            await asyncio.sleep(0.05)

    await asyncio.sleep(20)
    await asyncio.wait_for(wait_until_all_enforced(), 120)
    api, backends = psutil.Process(server.process.pid), database.children()
    before = read_cpu_seconds(api), read_cpu_seconds(*backends)
    for agent in agents:
        agent.report_ms.clear()
    await asyncio.sleep(STEADY_SECONDS)
    backends_used = read_cpu_seconds(*filter(psutil.Process.is_running, backends)) - before[1]
    reports = [ms for agent in agents for ms in agent.report_ms]
    rows += [
        build_limit_row(
            "the API's share of a core",
            [100 * (read_cpu_seconds(api) - before[0]) / STEADY_SECONDS],
            100,
            "%",
        ),
        ("PostgreSQL's share of a core", f"{100 * backends_used / STEADY_SECONDS:.1f} %", "", ""),
        ("the API's resident memory", f"{api.memory_info().rss / 2**20:.0f} MB", "", ""),
        (
            "a report: median, p99",
            f"{compute_percentile(reports, 0.5):.1f}, {compute_percentile(reports, 0.99):.0f} ms",
            "",
            "",
        ),
    ]
    changes = []
    for tenant in rng.sample(sorted({vm["tenant"] for vm in vms}), 8):
        started = time.monotonic()
        await admin.send_request("PUT", f"/v1/tenants/{tenant}", {"tier": "process"})
        await asyncio.wait_for(wait_until_all_enforced(), 120)
        changes.append(time.monotonic() - started)
    rows.append(
        build_limit_row(
            f"a tier change on about {VMS_PER_HOST} hosts, to `enforced`", changes, 5, "s"
        )
    )
    started = time.monotonic()
    posture = await admin.send_request("GET", "/v1/reports/posture")
    rows.append(("the posture report", f"{time.monotonic() - started:.2f} s", "", ""))
    failed = sum(n for status, n in statuses.items() if status >= 300) + sum(
        t.done() for t in tasks
    )
    rows.append(
        (
            "agents live",
            f"{posture['agents']['live']:,}",
            f"{count:,}",
            posture["agents"]["live"] == count,
        )
    )
    rows.append(("failed requests", f"{failed} of {statuses.total():,}", "0", not failed))
    return rows


def measure_fleet(count: int, rng: random.Random) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, Postgres() as postgres:
        server = Server(postgres.create_database(), directory, COREPAIR_EMBEDDED_SCHEDULER="false")
        try:
            yield from asyncio.run(
                measure_steady_state(
                    server.start(), psutil.Process(postgres.process.pid), count, rng
                )
            )
        finally:
            server.kill()


def measure_guest() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        run_checks(Path(directory), only="one_domain_shares_a_core")
        for case, share in json.loads(Path(directory, "sharing.json").read_text()).items():
            yield case, f"{share:.2%}", "", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--vms", type=int, default=200)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rng = random.Random(arguments.seed)
    parts = {
        "host": (f"{arguments.vms:,} VMs of {THREADS} threads", measure_host(arguments.vms, rng)),
        "fleet": (f"{arguments.agents:,} agents", measure_fleet(arguments.agents, rng)),
        "guest": ("Work that two VMs did on one core together", measure_guest()),
    }
    for part in arguments.parts or PARTS:
        title, rows = parts[part]
        print_table((title, "Measured", "Target", "Met"), rows)


if __name__ == "__main__":
    main()
