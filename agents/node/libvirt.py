"""Reads the running VMs from libvirt's status files, and libvirt's `sched_core` setting.

Identity comes only from those files, which only root can write; any user can forge a command line.
This module never calls libvirt, because that deadlocks inside a hook.
"""

import os
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

STATUS_DIRECTORY = "run/libvirt/qemu"
QEMU_CONF = "etc/libvirt/qemu.conf"

_NOVA_NAMESPACE = "{http://openstack.org/xmlns/libvirt/nova/"


@dataclass(frozen=True, slots=True)
class DomainStatus:
    name: str
    uuid: str
    pid: int
    vcpu_threads: Mapping[int, int]
    """The thread of each online vCPU."""
    vcpus: int
    guest_threads_per_core: int
    memory_mb: int
    from_nova: bool
    project: str | None
    starting: bool
    """libvirt is still launching it, and no vCPU has run."""


def _remove_element(text: bytes, opening: bytes, closing: bytes) -> bytes:
    start = text.find(opening)
    end = text.find(closing, start)
    return text if start < 0 or end < 0 else text[:start] + text[end + len(closing) :]


def _parse_xml(text: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(f"not XML: {error}") from None


def parse_domain(text: bytes) -> DomainStatus:
    """Parse the domain XML that libvirt passes to a hook. The result has no process."""
    return _build_status(_parse_xml(text), 0, {}, starting=True)


def parse_status(text: bytes) -> DomainStatus:
    """Raises ValueError if this is not the status of a QEMU domain."""
    # These two elements are 90% of the file, and the hook may read hundreds of files. libvirt's
    # indentation distinguishes them from elements of the same name inside metadata.
    text = _remove_element(text, b"\n  <qemuCaps>", b"\n  </qemuCaps>")
    root = _parse_xml(_remove_element(text, b"\n    <devices>", b"\n    </devices>"))
    domain, pid = root.find("domain"), int(root.get("pid", 0))
    if domain is None or not domain.findtext("name"):
        raise ValueError("the domain or its name element is missing")
    threads = {
        int(vcpu.get("id", index)): int(vcpu.get("pid", 0))
        for vcpus in root.findall("vcpus")
        for index, vcpu in enumerate(vcpus)
        if int(vcpu.get("pid", 0))
    }
    starting = pid <= 0 or (not threads and root.get("state") == "paused")
    return _build_status(domain, pid, threads, starting=starting)


def _build_status(
    domain: ElementTree.Element, pid: int, threads: dict[int, int], *, starting: bool
) -> DomainStatus:
    nova_elements = [
        element for metadata in domain.findall("metadata") for element in metadata.iter()
    ]
    nova_elements = [
        element for element in nova_elements if element.tag.startswith(_NOVA_NAMESPACE)
    ]
    vcpu = domain.find("vcpu")
    topologies = [topology for cpu in domain.findall("cpu") for topology in cpu.findall("topology")]
    return DomainStatus(
        name=domain.findtext("name", ""),
        uuid=domain.findtext("uuid", "").lower(),
        pid=pid,
        vcpu_threads=threads,
        vcpus=1 if vcpu is None else int(vcpu.get("current") or vcpu.text or 1),
        guest_threads_per_core=max(int(topologies[0].get("threads", 1)), 1) if topologies else 1,
        memory_mb=int(domain.findtext("memory") or 0) // 1024,  # libvirt always writes KiB
        from_nova=bool(nova_elements),
        project=next(
            (element.get("uuid") for element in nova_elements if element.tag.endswith("}project")),
            None,
        ),
        starting=starting,
    )


def _find_uuids(text: bytes) -> list[str]:
    return [uuid.decode() for uuid in re.findall(rb"<uuid>([-0-9a-f]+)<", text)]


class StatusDirectory:
    """Parses a file again only when it has changed."""

    def __init__(self, root: Path) -> None:
        self.path = root / STATUS_DIRECTORY
        self.domain_filter: Container[str] | None = None
        """If set, a domain is skipped unless this contains its name or its UUID."""
        self.statuses: dict[str, DomainStatus] = {}
        """Keyed by file name. A file that becomes unreadable keeps its last valid status."""
        self.unreadable: dict[str, str] = {}
        self.error: str | None = None
        """The error from listing the directory, if any."""
        self._file_versions: dict[str, tuple[int, int, int]] = {}

    def refresh_statuses(self) -> bool:
        """Reload the changed status files, and return whether there were any."""
        try:
            versions = self._stat_files()
        except OSError as error:
            self.error = f"{self.path}: {error.strerror}"
            return False
        self.error = None
        if versions == self._file_versions:
            return False
        for name in self._file_versions.keys() - versions.keys():
            self.statuses.pop(name, None)
            self.unreadable.pop(name, None)
        for name, version in versions.items():
            if version != self._file_versions.get(name):
                self._load_status(name)
        self._file_versions = versions
        return True

    def get_mtime(self, name: str) -> float:
        return self._file_versions[name][0] / 1e9

    def _stat_files(self) -> dict[str, tuple[int, int, int]]:
        versions = {}
        try:
            entries = [entry for entry in os.scandir(self.path) if entry.name.endswith(".xml")]
        except FileNotFoundError:
            entries = []
        for entry in entries:
            try:
                stat = entry.stat()
            except FileNotFoundError:
                continue
            versions[entry.name[:-4]] = (stat.st_mtime_ns, stat.st_ino, stat.st_size)
        return versions

    def _load_status(self, name: str) -> None:
        self.unreadable.pop(name, None)
        try:
            text = (self.path / f"{name}.xml").read_bytes()
            if self.domain_filter is None or any(
                key in self.domain_filter for key in (name, *_find_uuids(text))
            ):
                self.statuses[name] = parse_status(text)
        except FileNotFoundError:
            self.statuses.pop(name, None)
        except (OSError, ValueError) as error:
            self.unreadable[name] = f"libvirt's status file cannot be read: {error}"


def read_sched_core_setting(root: Path) -> str:
    try:
        text = (root / QEMU_CONF).read_text(errors="replace")
    except OSError:
        return "none"
    values: list[str] = re.findall(r"""^\s*sched_core\s*=\s*["'](\w+)["']""", text, re.MULTILINE)
    return values[0] if values else "none"
