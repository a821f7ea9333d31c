"""What the real scheduler does with the agent's cookies. Runs only inside the guest."""

import json
import mmap
import operator
import os
import resource
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from corepair.agents.node.daemon import Daemon
from corepair.agents.node.doctor import build_host_report
from corepair.agents.node.leaks import read_leaks
from corepair.agents.node.state import StateDirectory
from support.guest import JOB
from support.hypervisor import CPU, build_policy
from support.servers import wait_until

SCHEDSTATS = Path("/proc/sys/kernel/sched_schedstats")


class ConcurrencyProbe:
    """Two counters in shared memory, each raised by one vCPU that also watches the other.

    A step that one sees the other take, between two context switches of its own, was taken while
    both held the core. No clock is read, so a loaded machine gives the same answer.
    """

    STEPS = 200_000

    def __init__(self):
        self._steps, self._seen = (memoryview(mmap.mmap(-1, 16)).cast("Q") for _ in range(2))

    def run_counter(self, own):
        def count_context_switches():
            usage = resource.getrusage(resource.RUSAGE_THREAD)
            return usage.ru_nvcsw + usage.ru_nivcsw

        steps = self._steps
        while True:
            before, first = count_context_switches(), steps[1 - own]
            for _ in range(500):
                steps[own] += 1
            last = steps[1 - own]
            if count_context_switches() == before:
                self._seen[own] += last - first

    def wait_for_steps(self, steps, seconds=120):
        goals = [taken + steps for taken in self._steps]
        wait_until(lambda: all(map(operator.gt, self._steps, goals)), "both vCPUs", seconds)

    def measure_concurrent_share(self):
        self.wait_for_steps(1000)
        seen, taken = sum(self._seen), sum(self._steps)
        self.wait_for_steps(self.STEPS)
        return (sum(self._seen) - seen) / (sum(self._steps) - taken)


@pytest.fixture
def probe():
    return ConcurrencyProbe()


@pytest.fixture
def sibling_vms(hypervisor, probe):
    """Two VMs that always have work, pinned to the siblings of the first core."""
    vms = [
        hypervisor.start_vm(name, 1, work=partial(probe.run_counter, n))
        for n, name in enumerate("ab")
    ]
    for cpu, vm in enumerate(vms):
        os.sched_setaffinity(vm.vcpus[0], {cpu})
    os.sched_setaffinity(0, {2, 3})
    yield vms
    os.sched_setaffinity(0, {0, 1, 2, 3})
    hypervisor.kernel.reschedule_cpus(range(4))


def test_real_kernel_support_and_leaks_are_detected(node, tmp_path):
    assert node.hardware.core_scheduling == "available"
    assert node.hardware.topology.siblings == ((0, 1), (2, 3))
    shutil.copytree("/run/real-vulnerabilities", tmp_path / CPU / "vulnerabilities")
    leaks = {leak.name: leak.mitigated for leak in read_leaks(tmp_path)}
    assert (leaks["mds"], leaks["l1tf"]) == (False, True)


def test_only_threads_of_one_domain_share_a_core(node, sibling_vms, probe):
    a, b = sibling_vms
    node.run_pass(
        build_policy(a.build_policy_entry("tenant"), b.build_policy_entry("tenant")), repair=True
    )
    together = probe.measure_concurrent_share()
    node.run_pass(
        build_policy(a.build_policy_entry("tenant"), b.build_policy_entry("tenant", "other")),
        repair=True,
    )
    apart = probe.measure_concurrent_share()
    node.release_cookies(keep_one_each=False)
    released = probe.measure_concurrent_share()
    figures = {"one domain": together, "two domains": apart, "released": released}
    (JOB / "sharing.json").write_text(json.dumps(figures))
    # The kernel hands a core over with an interrupt, and does not wait for it to arrive.
    assert apart < 0.01, figures
    assert min(together, released) > 0.3, figures


def test_release_leaves_pinned_vcpus_running(node, sibling_vms, probe):
    for _ in range(12):
        node.run_pass(
            build_policy(*(vm.build_policy_entry("vm") for vm in sibling_vms)), repair=True
        )
        time.sleep(0.05)
        node.release_cookies(keep_one_each=False)
        time.sleep(0.05)  # The kernel turns core scheduling off from a work queue.
        probe.wait_for_steps(1000, seconds=10)


def test_forced_idle_is_sampled_only_with_schedstats(hypervisor, node, sibling_vms, monkeypatch):
    monkeypatch.setattr("corepair.agents.node.sampler.MAX_GAP_S", 3600)
    daemon = Daemon(node, StateDirectory(hypervisor.state_directory))
    daemon.apply_policy(
        build_policy(*(vm.build_policy_entry("vm") for vm in sibling_vms), sample_interval_s=0)
    )
    for counted in "0011":
        SCHEDSTATS.write_text(counted)
        daemon.run_pass()
        time.sleep(1)
    SCHEDSTATS.write_text("0")
    _, delivery = daemon.spool.build_delivery()
    (JOB / "delivery.json").write_text(json.dumps(delivery))
    off, switched, on = (batch["samples"] for batch in delivery["batches"])
    assert [sample["forced_idle_ns"] for sample in off + switched] == [None] * 4
    for counter in ("cpu_ns", "wait_ns", "forced_idle_ns"):
        assert sum(sample[counter] for sample in on) > 1e6, on


def test_vhost_workers_and_cgroup_processes_get_vm_cookie(hypervisor, node):
    vm, helper = hypervisor.start_vm("a"), hypervisor.start_host_task()
    vm.start_vhost_worker(kernel_thread=False)
    vm.start_vhost_worker(kernel_thread=True)
    workers = [
        int(path.parent.name)
        for path in Path("/proc").glob("[0-9]*/task/*/comm")
        if path.read_text() == f"vhost-{vm.pid}\n"
    ]
    assert [worker in vm.threads for worker in sorted(workers)] == [True, False]
    cgroup = Path("/sys/fs/cgroup/test.slice/machine-qemu\\x2d1\\x2da.scope")
    cgroup.mkdir(parents=True)
    for process in (vm, helper):
        (cgroup / "cgroup.procs").write_text(str(process.pid))
    assert (
        node.run_pass(build_policy(vm.build_policy_entry("vm")), repair=True)["a"].isolation
        == "enforced"
    )
    assert hypervisor.read_cookies(vm, helper, *workers) == hypervisor.read_cookies(vm.pid) != {0}


def test_sibling_conflicts_name_pinned_vms_and_pollers(hypervisor, node):
    a, b, floating = (hypervisor.start_vm(name, 1) for name in ("a", "b", "floating"))
    poller = hypervisor.start_host_task().start_thread(busy=True)

    def find_conflicts(*cpus):
        threads = (a.vcpus[0], b.vcpus[0], floating.vcpus[0], poller)
        for thread, allowed in zip(threads, cpus, strict=True):
            os.sched_setaffinity(thread, allowed)
        node.discover_guests(None)
        return build_host_report(node, released=False).conflicts

    name = Path("/proc/self/comm").read_text().strip()
    time.sleep(1.5)
    assert find_conflicts({0}, {1}, {1, 2}, {3}) == (
        "different trust domains are pinned to the core of CPUs 0,1: a, b",
        "a, b is pinned to the core of CPUs 0,1, which floating may also use",
        f"{name} (thread {poller}) polls on the core of CPUs 2,3, which floating may use",
    )
    floating.kill()
    floating.vcpus[0] = poller
    assert find_conflicts({0}, {2}, {0, 2}, {0, 2}) == ()


def test_cap_sys_ptrace_is_necessary_and_sufficient(hypervisor, node):
    vm = hypervisor.start_vm("a", user=65534)
    host_policy = build_policy(vm.build_policy_entry("vm"))
    StateDirectory(hypervisor.state_directory).save_policy(host_policy)
    node.run_pass(host_policy, repair=True)

    def run_agent(capabilities, command):
        arguments = ["setpriv", f"--bounding-set={capabilities}", "--no-new-privs", sys.executable]
        arguments += [
            "-S",
            "-m",
            "corepair.agents.node",
            command,
            "--json",
            "--sysroot",
            hypervisor.root,
        ]
        result = subprocess.run(
            [*arguments, "--state-dir", hypervisor.state_directory], capture_output=True
        )
        return json.loads(result.stdout)

    denied = run_agent("-all", "status")["vms"]["a"]
    assert denied["isolation"] == "violated"
    assert "not permitted" in denied["reason"]
    assert run_agent("-all,+sys_ptrace", "release") == {"released": ["a"], "failed": {}}
    assert hypervisor.read_cookies(vm) == {0}
