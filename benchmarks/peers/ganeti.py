"""Writes a fleet for Ganeti's hspace and hcheck, which Debian ships as ganeti-htools.

Ganeti counts vCPUs, so each VM is given as the cores that it takes alone. For VMs with the `vm`
boundary that is the whole capacity rule. Disks are on shared storage, so any host can restart a VM.
"""

import re
import shutil
import sys
from pathlib import Path

from corepair.placement.cpu_cost import compute_core_cost
from corepair.placement.model import Fleet
from corepair.placement.occupancy import Occupancy

_GROUP = "00000000-0000-0000-0000-000000000001"
_PLENTY = 10**8


def find_program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"install ganeti-htools: {name} is not on PATH")


def write_cluster(fleet: Fleet, cores: int, memory_mb: int, path: Path) -> None:
    """`cores` and `memory_mb` are those of the VM that hspace adds, and the smallest it tries."""
    loads = Occupancy(fleet).loads
    nodes = [
        f"{name}|{load.capacity.memory_mb}|0|{load.capacity.memory_mb - load.memory_mb}|{_PLENTY}|"
        f"{_PLENTY}|{load.capacity.shared.cores}|{'N' if number else 'M'}|{_GROUP}|1||N|0|0|1.0"
        for number, (name, load) in enumerate(loads.items())
    ]
    instances = [
        f"{vm.name}|{vm.memory_mb}|1024|{compute_core_cost(vm, loads[vm.host].capacity.width)[0]}|"
        f"running|Y|{vm.host}||sharedfile||1|-|N"
        for vm in fleet.vms.values()
        if vm.host is not None
    ]
    standard = f"{memory_mb},{cores},1024,1,1,1"
    limits = f"{memory_mb},1,1,1,1,1;{_PLENTY},1024,{_PLENTY},8,8,8"
    policies = [f"{owner}|{standard}|{limits}|sharedfile|1.0|1000.0" for owner in ("", "default")]
    sections = [[f"default|{_GROUP}|preferred||"], nodes, instances, [], policies]
    path.write_text("\n".join("".join(f"{line}\n" for line in lines) for lines in sections))


def parse_value(output: str, key: str) -> int:
    """One value of an htool's machine-readable output."""
    found = re.search(rf"^{key}=(\d+)", output, re.MULTILINE)
    if found is None:
        raise RuntimeError(f"no {key} in:\n{output}")
    return int(found[1])
