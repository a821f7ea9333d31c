"""Collects hosts and VMs from every export, and records each skipped row."""

import re
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from corepair.formats.fleet_file import EntryError, expand_names, parse_fleet_sections
from corepair.formats.tables import Row
from corepair.placement.errors import InputError
from corepair.placement.host_names import HostNameResolver
from corepair.placement.model import Boundary, Fleet, HostBoundary, Scheduler
from corepair.placement.validation import MAX_HOSTS

_TOTAL_ROW_NAME = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class ImportOptions:
    """Defaults for values that an export may lack. A value in the export takes precedence."""

    boundary: HostBoundary | None = None
    vm_boundary: Boundary | None = None
    threads_per_core: int | None = None
    scheduler: Scheduler | None = None
    cpu_ratio: Decimal | None = None
    memory_ratio: Decimal | None = None
    tenant_column: str | None = None
    powered_off: bool = False
    encoding: str | None = None


@dataclass(frozen=True, slots=True)
class SkippedRow:
    name: str
    reason: str
    place: str
    """The file and line. The field name is a key of `corepair import --json`."""


@dataclass(frozen=True, slots=True)
class FleetEntry:
    """A fleet-file entry, and the location of its source row."""

    keys: dict[str, Any]
    location: str
    unique_id: str | None = None
    """Disambiguates VMs with the same name. None if names must be unique."""


@dataclass(slots=True)
class FleetBuilder:
    options: ImportOptions
    hosts: list[FleetEntry] = field(default_factory=list)
    vms: list[FleetEntry] = field(default_factory=list)
    groups: list[FleetEntry] = field(default_factory=list)
    host_aliases: dict[str, str] = field(default_factory=dict)
    skipped_rows: list[SkippedRow] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)

    def add_note(self, text: str) -> None:
        self.notes[text] = None

    def skip_row(self, row: Row, name: str | None, reason: str) -> None:
        self.skipped_rows.append(SkippedRow(name or "", reason, row.location))

    def skip_if_total_row(self, row: Row, name: str) -> bool:
        if is_total := bool(_TOTAL_ROW_NAME.fullmatch(name)):
            self.skip_row(row, name, "it is a row of totals")
        return is_total

    def resolve_threads_per_core(self, row: Row, row_value: int | None) -> int:
        threads = self.options.threads_per_core if row_value is None else row_value
        if threads is None:
            boundary_hint = (
                "" if self.options.boundary else ", and what isolates VMs with --boundary"
            )
            raise row.make_error(
                f"does not say the threads per core; give --threads-per-core{boundary_hint}"
            )
        if threads < 1:
            raise row.make_error(f"the threads per core must be at least 1, not {threads}")
        return threads

    def add_host(self, row: Row, **keys: Any) -> None:
        """A value of None in `keys` means that the export lacks it."""
        options, keys = self.options, _drop_none_values(keys)
        keys["threads_per_core"] = self.resolve_threads_per_core(row, keys.get("threads_per_core"))
        implied_boundary: HostBoundary | None = "process" if keys["threads_per_core"] == 1 else None
        defaults = {
            "boundary": options.boundary or implied_boundary,
            "scheduler": options.scheduler,
            "cpu_ratio": options.cpu_ratio,
            "memory_ratio": options.memory_ratio,
        }
        keys = _drop_none_values(defaults) | keys
        if "boundary" not in keys:
            raise row.make_error(
                "does not say how the host's scheduler isolates VMs; give --boundary host "
                "(not at all), vm (core scheduling, SCAv2) or process (SMT off, SCAv1)"
            )
        self.hosts.append(FleetEntry(keys, row.location))

    def add_vm(self, row: Row, unique_id: str | None = None, **keys: Any) -> None:
        keys = _drop_none_values({"boundary": self.options.vm_boundary}) | _drop_none_values(keys)
        self.vms.append(FleetEntry(keys, row.location, unique_id))

    def build_fleet(self) -> Fleet:
        """Call once, after every table has been read."""
        if not self.hosts:
            raise InputError(
                "none of the files lists hosts; add RVTools' vHost, "
                "`openstack hypervisor list --long`, or a table of hosts"
            )
        self._drop_vms_of_unknown_hosts()
        self._assign_unique_names_and_tenants()
        sections = {"hosts": self.hosts, "groups": self.groups, "vms": self.vms}
        try:
            return parse_fleet_sections(
                {
                    section: [entry.keys for entry in entries]
                    for section, entries in sections.items()
                }
            )
        except EntryError as error:
            location = sections[error.section][error.index].location
            raise InputError(f"{location}: {error.reason}") from None

    def _drop_vms_of_unknown_hosts(self) -> None:
        names = dict(self.host_aliases)
        for entry in self.hosts:
            name, count = entry.keys["name"], entry.keys.get("count")
            if len(names) <= MAX_HOSTS:  # Above the limit, `parse_fleet_sections` raises.
                names |= {
                    host_name: host_name
                    for host_name in expand_names(name, count and min(count, MAX_HOSTS))
                }
        host_names, kept_vms = HostNameResolver(names), []
        for vm in self.vms:
            host = vm.keys.get("host")
            if host is not None and host not in names:
                host = host_names.resolve_name(host)
                if host is None:
                    name = f"{vm.keys['name']} (on {vm.keys['host']})"
                    self.skipped_rows.append(
                        SkippedRow(name, "its host is not listed", vm.location)
                    )
                    continue
            if host is not None:
                vm.keys["host"] = names[host]
            kept_vms.append(vm)
        self.vms = kept_vms

    def _assign_unique_names_and_tenants(self) -> None:
        name_counts = Counter(vm.keys["name"] for vm in self.vms)
        tenants = {vm.keys.get("tenant") for vm in self.vms}
        for vm in self.vms:
            if vm.unique_id is not None and name_counts[vm.keys["name"]] > 1:
                vm.keys["name"] += f" ({vm.unique_id})"
                self.add_note("VMs that share a name have their id added to it.")
            if "tenant" not in vm.keys:
                name = vm.keys["name"]
                vm.keys["tenant"] = f"{name} (no tenant)" if name in tenants else name
                self.add_note(
                    "A VM without a tenant is its own, so it pairs with no other VM. "
                    "--tenant-column names the column that holds tenants, such as Folder."
                )


def _drop_none_values(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
