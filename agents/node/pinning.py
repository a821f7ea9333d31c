"""Finds threads that would contend for the siblings of one core under isolation.

Two busy threads of different trust domains that are pinned to one core each get at most half of it.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from corepair.agents.node.cookie_planning import TrustDomain
from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.processes import TICKS_PER_SECOND, read_stat
from corepair.placement.formatting import format_truncated_list

MAX_CONFLICTS = 100
POLLING_SHARE = 0.5
"""A host thread polls if it is pinned to one core and has run for this share of its lifetime."""
POLLING_MIN_AGE_S = 1


class _Vcpu(NamedTuple):
    vm: str
    domain: TrustDomain


def _get_affinity(thread: int) -> frozenset[int]:
    try:
        return frozenset(os.sched_getaffinity(thread))
    except OSError:
        return frozenset()


def _format_vm_names(vcpus: Iterable[_Vcpu]) -> str:
    return format_truncated_list(sorted({vcpu.vm for vcpu in vcpus}), 3)


def _find_polling_threads(
    enforcer: Enforcer, cores: dict[int, tuple[int, ...]]
) -> Iterator[tuple[str, int]]:
    uptime_s = time.clock_gettime(time.CLOCK_BOOTTIME)
    for thread in enforcer.process_table.list_threads(enforcer.host_pids):
        cpus = _get_affinity(thread)
        if not cpus or not cpus.issubset(cores.get(min(cpus), ())):
            continue
        stat = read_stat(f"{enforcer.process_table.proc}/{thread}/task/{thread}/stat")
        if stat and stat.state == "R":
            age_s = uptime_s - stat.started / TICKS_PER_SECOND
            if POLLING_MIN_AGE_S < age_s < stat.cpu_ticks / TICKS_PER_SECOND / POLLING_SHARE:
                yield f"{stat.name} (thread {thread})", min(cpus)


def _describe_core(core: tuple[int, ...]) -> str:
    return f"the core of CPUs {','.join(map(str, core))}"


def _find_emulator_conflicts(
    enforcer: Enforcer, cores: dict[int, tuple[int, ...]], pinned: dict[tuple[int, ...], set[_Vcpu]]
) -> Iterator[str]:
    """Cores on which one VM's emulator thread is pinned beside a thread of another VM's domain."""
    emulators: dict[tuple[int, ...], set[_Vcpu]] = defaultdict(set)
    for guest in enforcer.guests.values():
        cpus = _get_affinity(guest.emulator.pid)
        if not cpus or not cpus.issubset(core := cores.get(min(cpus), ())):
            continue
        # An emulator that shares a core with its own vCPUs is covered by their conflicts.
        if all(vcpu.vm != guest.name for vcpu in pinned[core]):
            emulators[core].add(_Vcpu(guest.name, guest.get_thread_domain(guest.emulator.pid)))
    for core, threads in sorted(emulators.items()):
        domains = {thread.domain for thread in threads}
        if len(domains) > 1:
            yield (
                f"the emulator threads of {_format_vm_names(threads)} are "
                f"pinned to {_describe_core(core)}"
            )
        elif other_vcpus := [vcpu for vcpu in pinned[core] if vcpu.domain not in domains]:
            yield (
                f"the emulator thread of {_format_vm_names(threads)} and vCPUs of "
                f"{_format_vm_names(other_vcpus)} are pinned to {_describe_core(core)}"
            )


def find_conflicts(enforcer: Enforcer) -> tuple[str, ...]:
    cores = {
        cpu: core for core in enforcer.hardware.topology.siblings if len(core) > 1 for cpu in core
    }
    if not cores:
        return ()
    by_affinity: dict[frozenset[int], set[_Vcpu]] = defaultdict(set)
    for guest in enforcer.guests.values():
        for thread in guest.status.vcpu_threads.values():
            by_affinity[_get_affinity(thread)].add(
                _Vcpu(guest.name, guest.get_thread_domain(thread))
            )
    pinned: dict[tuple[int, ...], set[_Vcpu]] = defaultdict(set)
    floating: dict[tuple[int, ...], set[_Vcpu]] = defaultdict(set)
    for cpus, vcpus in by_affinity.items():
        for core in {cores[cpu] for cpu in cpus if cpu in cores}:
            (pinned if cpus.issubset(core) else floating)[core] |= vcpus

    conflicts = []
    for core, vcpus in sorted(pinned.items()):
        domains = {vcpu.domain for vcpu in vcpus}
        if len(domains) > 1 and len({vcpu.vm for vcpu in vcpus}) == 1:
            conflicts.append(
                f"vCPUs of {_format_vm_names(vcpus)} that its boundary keeps apart are pinned to "
                f"{_describe_core(core)}"
            )
        elif len(domains) > 1:
            conflicts.append(
                f"different trust domains are pinned to {_describe_core(core)}: "
                f"{_format_vm_names(vcpus)}"
            )
        if other_vcpus := [vcpu for vcpu in floating[core] if vcpu.domain not in domains]:
            conflicts.append(
                f"{_format_vm_names(vcpus)} is pinned to {_describe_core(core)}, "
                f"which {_format_vm_names(other_vcpus)} may also use"
            )
    conflicts += _find_emulator_conflicts(enforcer, cores, pinned)
    for poller, cpu in _find_polling_threads(enforcer, cores):
        if vcpus := pinned[cores[cpu]] | floating[cores[cpu]]:
            conflicts.append(
                f"{poller} polls on {_describe_core(cores[cpu])}, "
                f"which {_format_vm_names(vcpus)} may use"
            )
    return tuple(conflicts[:MAX_CONFLICTS])
