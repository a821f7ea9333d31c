"""Detects a host's exposures and missing capabilities, each with the steps that fix it."""

from collections.abc import Iterator

from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.files import read_kernel_file
from corepair.agents.node.hardware import Hardware, is_schedstats_enabled
from corepair.agents.node.install import get_hook_error
from corepair.agents.node.libvirt import QEMU_CONF, read_sched_core_setting
from corepair.agents.node.pinning import find_conflicts
from corepair.agents.protocol import Finding, HostReport

_SMT_OFF = (
    "turn SMT off (`echo off > /sys/devices/system/cpu/smt/control`, and `nosmt` on the kernel's "
    "command line to keep it so)"
)
_RESTART_LIBVIRT = "restart libvirtd or virtqemud, which leaves VMs running"


def _check_hardware(hardware: Hardware) -> Iterator[Finding]:
    if hardware.boundary == "host" and hardware.core_scheduling == "denied":
        yield Finding(
            "core_scheduling_denied",
            f"{hardware.core_scheduling_error}, so any two VMs may share a core",
            "run the agent as root with CAP_SYS_PTRACE, and allow it prctl(PR_SCHED_CORE)",
        )
    elif hardware.boundary == "host":
        yield Finding(
            "no_core_scheduling",
            f"{hardware.core_scheduling_error}, so any two VMs may share a core",
            "boot a kernel built with CONFIG_SCHED_CORE (those of Ubuntu 22.04 and later, RHEL 9, "
            f"SUSE and Proxmox are; Debian 12's are not), or {_SMT_OFF}",
        )
    if hardware.unmitigated:
        yield Finding(
            "unmitigated",
            f"the kernel leaves {', '.join(hardware.unmitigated)} unmitigated, so a VM can read "
            "host memory or what ran on its core before it, with SMT or without",
            "install current CPU microcode and a current kernel, take `mitigations=off` and the "
            "like off the kernel's command line, and reboot",
        )
    if (leaks := hardware.unaccepted_leaks) and hardware.topology.smt:
        names = ", ".join(leak.name + ("" if leak.status else " (unknown)") for leak in leaks)
        yield Finding(
            "smt_leaks",
            f"siblings may leak ({names}): even with core scheduling, a guest can read what the "
            "host kernel touches on its sibling, and `process` VMs are not served",
            ("" if all(leak.status for leak in leaks) else "boot a current kernel, or ")
            + f"to protect the hypervisor, {_SMT_OFF}",
        )


def _check_setup(enforcer: Enforcer) -> Iterator[Finding]:
    hardware, root = enforcer.hardware, enforcer.root
    if reason := get_hook_error(root):
        yield Finding(
            "hook_missing",
            f"{reason}; a new VM waits for the agent's next pass, and none is refused",
            f"run `corepair-agent install`, then {_RESTART_LIBVIRT}",
        )
    setting = read_sched_core_setting(root)
    if hardware.boundary == "vm" and setting != "full":
        yield Finding(
            "sched_core_unset",
            f'sched_core is "{setting}" in /{QEMU_CONF}, so a new VM runs untagged until the hook '
            "or the agent reaches it",
            f'once the host is adopted, set sched_core = "full" there (libvirt 8.9 or later), '
            f"then {_RESTART_LIBVIRT}",
        )
    if hardware.core_scheduling in ("smt_off", "unsupported") and setting != "none":
        yield Finding(
            "sched_core_blocks_libvirt",
            f'sched_core is "{setting}" in /{QEMU_CONF} but core scheduling is not available, so '
            "libvirt will fail at its next start",
            'set sched_core = "none" there',
        )
    if hardware.boundary == "vm" and not is_schedstats_enabled(root):
        yield Finding(
            "schedstats_off",
            "the kernel does not count forced idle, so it is reported as unknown",
            "run `sysctl kernel.sched_schedstats=1`, and put that in /etc/sysctl.d/",
        )
    if (
        hardware.boundary == "vm"
        and read_kernel_file(root / "sys/kernel/sched_ext/state") == "enabled"
    ):
        yield Finding(
            "sched_ext",
            "a sched_ext scheduler is active, and hosts are reported to hang when cookies are set",
            "stop that scheduler before the host is adopted",
        )


def _check_vms(enforcer: Enforcer) -> Iterator[Finding]:
    status_directory = enforcer.status_directory
    if status_directory.error:
        yield Finding(
            "libvirt_unreadable", f"no VM can be seen: {status_directory.error}", "run as root"
        )
    if status_directory.unreadable:
        yield Finding(
            "status_unreadable",
            f"libvirt's status of {', '.join(sorted(status_directory.unreadable)[:10])} "
            "cannot be read",
            f"run as root; if a file is damaged, {_RESTART_LIBVIRT}",
        )
    missing_vms = [
        name
        for name, status in status_directory.statuses.items()
        if name not in enforcer.guests and not status.starting
    ]
    if missing_vms:
        yield Finding(
            "process_missing",
            f"libvirt lists {', '.join(sorted(missing_vms)[:10])} as running, "
            "but no such process is seen",
            "run the agent in the host's PID namespace, and check that libvirt is running",
        )


def build_host_report(enforcer: Enforcer, *, released: bool) -> HostReport:
    """Describe the host as of the last `discover_guests` call of `enforcer`."""
    hardware = enforcer.hardware
    findings = [*_check_hardware(hardware), *_check_setup(enforcer), *_check_vms(enforcer)]
    conflicts = find_conflicts(enforcer)
    if conflicts:
        findings.append(
            Finding(
                "sibling_conflict",
                "under isolation these contend for a core, and each may lose half its speed: "
                + "; ".join(conflicts[:5]),
                "give whole cores to each of cpu_dedicated_set, cpu_shared_set and the pollers' "
                "masks, and give dedicated flavors an even number of vCPUs",
            )
        )
    if released:
        findings.append(
            Finding(
                "released", "enforcement is stopped by a release", "run `corepair-agent resume`"
            )
        )
    return HostReport(
        cores=hardware.topology.cores,
        threads_per_core=hardware.topology.threads_per_core,
        single_cores=hardware.topology.single_cores,
        memory_mb=hardware.memory_mb,
        boundary="host" if released and hardware.topology.smt else hardware.boundary,
        smt_leaks=bool(hardware.leaks),
        mitigated=all(leak.mitigated for leak in hardware.leaks),
        core_scheduling=hardware.core_scheduling,
        released=released,
        findings=tuple(findings),
        conflicts=conflicts,
        leaks=hardware.leaks,
    )
