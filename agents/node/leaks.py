"""Classifies the CPU vulnerabilities that the kernel reports in sysfs.

Only a status known to mean "safe with SMT on" clears a leak. A missing file or an unknown status
does not.
"""

import re
from pathlib import Path

from corepair.agents.node.files import read_kernel_file
from corepair.agents.node.topology import CPU_DIRECTORY
from corepair.placement.leaks import Leak

_CLEARED_BUFFERS = "Mitigation: Clear CPU buffers; SMT mitigated"
_SAFE_STATUSES: dict[str, tuple[str, ...]] = {
    "l1tf": ("Mitigation: PTE Inversion; VMX: EPT disabled",),
    "mds": (_CLEARED_BUFFERS,),
    "tsx_async_abort": ("Mitigation: TSX disabled",),
    "mmio_stale_data": (),
    "gather_data_sampling": (
        "Mitigation: Microcode",
        "Mitigation: Microcode (locked)",
        "Mitigation: AVX disabled, no microcode",
    ),
    "srbds": ("Mitigation: Microcode", "Mitigation: TSX disabled"),
    "vmscape": (),
    "tsa": ("Mitigation: Clear CPU buffers",),
}
_OPTIONAL_FILES = {"tsa"}
"""A missing file counts as a leak only on the CPUs that TSA affects."""
_TSA_FAMILY = 0x19
"""AMD's Zen 3 and Zen 4."""
_HOST_MEMORY_LEAKS = {"meltdown", "retbleed", "spectre_v2", "spec_rstack_overflow"}
"""Unmitigated, these expose the host kernel's memory, with SMT or without."""
_PARTIAL_SRSO_MITIGATIONS = {"Mitigation: microcode", "Mitigation: safe RET, no microcode"}
"""Kernels from 6.7 report these two states of spec_rstack_overflow as "Vulnerable"."""
_SINGLE_THREAD_LEAKS = {"spec_store_bypass"}


def _is_tsa_family(root: Path) -> bool:
    cpuinfo = read_kernel_file(root / "proc/cpuinfo")
    family = re.search(r"^cpu family\s*:\s*(\d+)", cpuinfo, re.MULTILINE)
    return "AuthenticAMD" in cpuinfo and family is not None and int(family[1]) == _TSA_FAMILY


def _classify_other_file(name: str, status: str) -> Leak | None:
    """For a file that is not in `_SAFE_STATUSES`.

    A suffix such as "BHI: Vulnerable" is not a leak.
    """
    vulnerable = status.startswith("Vulnerable")
    if name in _HOST_MEMORY_LEAKS and (vulnerable or status in _PARTIAL_SRSO_MITIGATIONS):
        return Leak(name, status, mitigated=False, promised_only=True)
    if "SMT vulnerable" in status:
        return Leak(name, status, mitigated=True)
    if vulnerable and name not in _SINGLE_THREAD_LEAKS:
        return Leak(name, status, mitigated=True, promised_only=True)
    return None


def _is_stibp_always_on(spectre_v2: str) -> bool:
    # The kernel omits STIBP when Intel's enhanced IBRS implies it.
    if "STIBP" not in spectre_v2:
        return spectre_v2.startswith("Mitigation: Enhanced")
    return "STIBP: always-on" in spectre_v2 or "STIBP: forced" in spectre_v2


def read_leaks(root: Path) -> tuple[Leak, ...]:
    directory = root / CPU_DIRECTORY / "vulnerabilities"
    statuses = dict.fromkeys(_SAFE_STATUSES.keys() - _OPTIONAL_FILES, "")
    statuses |= {path.name: read_kernel_file(path) for path in directory.glob("*")}
    leaks = []
    for name, status in sorted(statuses.items()):
        if name not in _SAFE_STATUSES:
            if leak := _classify_other_file(name, status):
                leaks.append(leak)
            continue
        if status == "Not affected" or status in _SAFE_STATUSES[name]:
            continue
        if (
            name == "vmscape"
            and status.startswith("Mitigation: IBPB")
            and _is_stibp_always_on(statuses.get("spectre_v2", ""))
        ):
            continue
        unmitigated = status.startswith("Vulnerable") or "VMX: vulnerable" in status
        leaks.append(Leak(name, status, mitigated=not unmitigated))
    if "tsa" not in statuses and _is_tsa_family(root):
        leaks.append(Leak("tsa", "", mitigated=True, promised_only=True))
    return tuple(leaks)
