"""Derives the boundaries that a host serves from its topology, CPU leaks and kernel support."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from corepair.agents.node.files import read_kernel_file
from corepair.agents.node.leaks import read_leaks
from corepair.agents.node.topology import CPU_DIRECTORY, Topology, read_topology
from corepair.agents.protocol import CoreScheduling, VMPolicy
from corepair.placement.capacity import get_host_capacity
from corepair.placement.constraints import is_best_effort
from corepair.placement.leaks import AcceptedLeak, Leak, assess_leaks, exclude_accepted
from corepair.placement.model import Boundary, Host, HostBoundary


@dataclass(frozen=True)
class Hardware:
    topology: Topology
    leaks: tuple[Leak, ...]
    core_scheduling: CoreScheduling
    memory_mb: int
    smt_control: str
    accepted_leaks: tuple[AcceptedLeak, ...] = ()

    @property
    def unaccepted_leaks(self) -> list[Leak]:
        return exclude_accepted(self.leaks, self.accepted_leaks)

    @property
    def unmitigated(self) -> list[str]:
        return [leak.name for leak in self.unaccepted_leaks if not leak.mitigated]

    @cached_property
    def boundary(self) -> HostBoundary:
        if not self.topology.smt:
            return "process"
        return "vm" if self.core_scheduling == "available" else "host"

    @cached_property
    def _host(self) -> Host:
        host = Host(
            "",
            self.topology.cores,
            self.memory_mb,
            self.boundary,
            self.topology.threads_per_core,
            self.topology.single_cores,
        )
        return assess_leaks(host, self.leaks, self.accepted_leaks)

    @cached_property
    def served_boundaries(self) -> frozenset[Boundary]:
        return get_host_capacity(self._host).boundaries

    def is_best_effort(self, vm: VMPolicy) -> bool:
        return is_best_effort(self._host, vm.boundary, vm.promised)

    def get_boundary_error(self, boundary: Boundary) -> str | None:
        if boundary in self.served_boundaries:
            return None
        if self.unmitigated:
            return f"the kernel leaves {', '.join(self.unmitigated)} unmitigated"
        if self.boundary == "host":
            return self.core_scheduling_error
        return "SMT is on and this CPU may leak between siblings"

    @property
    def core_scheduling_error(self) -> str:
        if self.core_scheduling == "denied":
            return "SMT is on and the agent may not use core scheduling"
        return "SMT is on and the kernel has no core scheduling"


def read_hardware(
    root: Path, core_scheduling: CoreScheduling, accepted_leaks: tuple[AcceptedLeak, ...] = ()
) -> Hardware:
    memory = re.search(r"MemTotal:\s*(\d+)", read_kernel_file(root / "proc/meminfo"))
    return Hardware(
        read_topology(root),
        read_leaks(root),
        core_scheduling,
        int(memory[1]) // 1024 if memory else 0,
        read_kernel_file(root / CPU_DIRECTORY / "smt/control"),
        accepted_leaks,
    )


def is_schedstats_enabled(root: Path) -> bool:
    return read_kernel_file(root / "proc/sys/kernel/sched_schedstats") == "1"
