"""Verdicts and findings on hosts that cannot enforce a boundary."""

import errno

import pytest

from corepair.agents.node.doctor import build_host_report
from corepair.agents.node.install import HOOK_PATH, install_hook_and_unit
from support.hypervisor import MDS_LEAK, build_policy, write_cpus, write_files

BOUNDARIES = ("host", "tenant", "vm", "process")
SMT, NO_SMT = [(0, 1), (2, 3)], [(0,), (2,)]


@pytest.mark.parametrize(
    ("cores", "error", "leaks", "expected"),
    [
        (SMT, 0, {}, "enforced enforced enforced enforced"),
        (SMT, 0, {"mds": MDS_LEAK}, "enforced enforced enforced violated"),
        (SMT, errno.EINVAL, {}, "unprotected violated violated violated"),
        (SMT, errno.EPERM, {}, "unprotected violated violated violated"),
        (SMT, errno.ENODEV, {}, "unprotected violated violated violated"),
        (NO_SMT, errno.ENODEV, {"mds": MDS_LEAK}, "enforced enforced enforced enforced"),
        (NO_SMT, errno.EINVAL, {"mds": "Vulnerable"}, "enforced violated violated violated"),
    ],
)
def test_boundary_is_enforced_only_if_served(hypervisor, node, cores, error, leaks, expected):
    write_cpus(hypervisor.root, cores, **leaks)
    hypervisor.kernel.error = error
    host_policy = build_policy(
        *(hypervisor.start_vm(item).build_policy_entry(item) for item in BOUNDARIES)
    )
    verdicts = node.run_pass(host_policy, repair=True)
    assert [verdicts[item].isolation for item in BOUNDARIES] == expected.split()
    assert all(bool(item.reason) == (item.isolation != "enforced") for item in verdicts.values())


def test_denied_release_reports_failure(hypervisor, node):
    hypervisor.start_vm("a")
    hypervisor.kernel.error = errno.EPERM
    assert node.release_cookies(keep_one_each=False) == {"a": errno.EPERM}


def test_offline_cpu_is_detected_in_next_pass(hypervisor, node):
    node.discover_guests(None)
    write_cpus(hypervisor.root, [(0, 1), (2,)])
    node.discover_guests(None)
    assert build_host_report(node, released=False).single_cores == 1


def test_process_vm_without_vcpu_threads_is_violated(hypervisor, node):
    vm = hypervisor.start_vm("a")
    vm.status_file.write_text(vm.status_file.read_text().replace("vcpus>", "other>"))
    verdict = node.run_pass(build_policy(vm.build_policy_entry("process")), repair=True)["a"]
    assert (verdict.isolation, verdict.reason) == (
        "violated",
        "libvirt does not name a thread for each vCPU",
    )


def test_missing_or_broken_hook_and_sched_core_stay_findings_until_fixed(hypervisor, node):
    def get_finding_codes():
        return {finding.code for finding in build_host_report(node, released=False).findings} - {
            "schedstats_off"
        }

    root = hypervisor.root
    assert get_finding_codes() == {"hook_missing", "sched_core_unset"}
    install_hook_and_unit(root, root, hypervisor.state_directory)
    write_files(root, {"etc/libvirt/qemu.conf": 'sched_core = "full"\n'})
    assert get_finding_codes() == set()
    (root / HOOK_PATH).write_text(
        (root / HOOK_PATH).read_text().replace("\npython=", "\npython=/missing")
    )
    assert get_finding_codes() == {"hook_missing"}


def test_doctor_lists_served_boundaries_and_fixes(hypervisor, command, monkeypatch):
    hypervisor.kernel.error = errno.EINVAL
    monkeypatch.setattr("corepair.agents.node.enforcer.CoreScheduler", lambda: hypervisor.kernel)
    write_cpus(hypervisor.root, SMT, mds=MDS_LEAK)
    arguments = (
        "agent",
        "doctor",
        "--sysroot",
        hypervisor.root,
        "--state-dir",
        hypervisor.state_directory,
    )
    result = command(*arguments, "--json")
    assert (result.status, result.json["serves"]) == (1, ["host"])
    fixes = {finding["code"]: finding["fix"] for finding in result.json["findings"]}
    assert list(fixes) == ["no_core_scheduling", "smt_leaks", "hook_missing", "not_enrolled"]
    assert "CONFIG_SCHED_CORE" in command(*arguments).out


def test_paired_host_vm_without_core_scheduling_is_unprotected(hypervisor, node):
    hypervisor.kernel.error = errno.EINVAL
    host_policy = build_policy(hypervisor.start_vm("a").build_policy_entry("host", paired=True))
    assert node.run_pass(host_policy, repair=True)["a"].isolation == "unprotected"
