"""Which online CPUs share a core, from sysfs.

Only sibling sets are trusted: `core_id` repeats within a package, and package ids can be -1.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from corepair.agents.node.files import read_kernel_file
from corepair.placement.errors import InputError

CPU_DIRECTORY = "sys/devices/system/cpu"
MAX_CPUS = 65_536


@dataclass(frozen=True, slots=True)
class Topology:
    siblings: tuple[tuple[int, ...], ...]
    """The online CPUs of each core."""

    @property
    def cores(self) -> int:
        return len(self.siblings)

    @property
    def threads(self) -> int:
        return sum(map(len, self.siblings))

    @property
    def smt(self) -> bool:
        return self.threads > self.cores

    @property
    def threads_per_core(self) -> int:
        """Of the narrowest core that has siblings, which is how the capacity rule counts a mix."""
        return min((len(core) for core in self.siblings if len(core) > 1), default=1)

    @property
    def single_cores(self) -> int:
        return sum(len(core) == 1 for core in self.siblings) if self.smt else 0


def parse_cpu_list(text: str) -> set[int]:
    cpus: set[int] = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), min(int(last or first), MAX_CPUS) + 1))
    return cpus


def _parse_mask(text: str) -> set[int]:
    mask = int(text.replace(",", ""), 16)
    return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}


def _read_online_cpus(directory: Path) -> set[int]:
    if listed := read_kernel_file(directory / "online"):
        return parse_cpu_list(listed)
    # A CPU that cannot be taken offline has no `online` file of its own.
    return {
        int(path.name[3:])
        for path in directory.glob("cpu*")
        if re.fullmatch(r"cpu\d+", path.name) and read_kernel_file(path / "online") != "0"
    }


def _read_siblings(directory: str) -> set[int] | None:
    for name, parse in (
        ("thread_siblings_list", parse_cpu_list),
        ("core_cpus_list", parse_cpu_list),
        ("thread_siblings", _parse_mask),
        ("core_cpus", _parse_mask),
    ):
        if text := read_kernel_file(f"{directory}/topology/{name}"):
            return parse(text)
    return None


def read_topology(root: Path) -> Topology:
    directory = root / CPU_DIRECTORY
    try:
        online = _read_online_cpus(directory)
        cores: dict[int, set[int]] = {}
        for cpu in online:
            if (siblings := _read_siblings(f"{directory}/cpu{cpu}")) is None:
                continue
            # Sets that overlap are one core, should two CPUs disagree while one comes online.
            core = siblings & online | {cpu}
            core = core.union(*(cores.get(other, ()) for other in core))
            cores.update(dict.fromkeys(core, core))
    except ValueError as error:
        raise InputError(f"{directory}: a list of CPUs is malformed: {error}") from None
    if not online:
        raise InputError(f"{directory}: no CPU is listed; the root directory must contain sys/")
    unknown = online - cores.keys()
    if unknown and not cores and read_kernel_file(directory / "smt/active") != "0":
        raise InputError(f"{directory}: no CPU has a topology, so its siblings are unknown")
    groups = {tuple(sorted(core)) for core in cores.values()} | {(cpu,) for cpu in unknown}
    return Topology(tuple(sorted(groups)))
