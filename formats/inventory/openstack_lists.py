"""Reads the OpenStack client's lists of servers, flavors and hypervisors, and Nova's JSON."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from corepair.agents.nova.flavors import parse_requirements
from corepair.formats.inventory.fleet_builder import FleetBuilder
from corepair.formats.tables import Row, Table, TableSchema
from corepair.placement.errors import InputError

SERVERS = TableSchema(
    {
        "ID": (),
        "Name": (),
        "Status": (),
        "Flavor": ("Flavor Name",),
        "Flavor ID": (),
        "Host": (),
        "Project ID": (),
        "Pinned Availability Zone": (),
        "Availability Zone": (),
        "Scheduler Hints": (),
    },
    required=("ID", "Status", "Flavor"),
)
FLAVORS = TableSchema(
    dict.fromkeys(("ID", "Name", "RAM", "Disk", "VCPUs", "Properties"), ()),
    required=("ID", "Name", "RAM", "Disk", "VCPUs"),
)
HYPERVISORS = TableSchema(
    dict.fromkeys(
        ("Hypervisor Hostname", "Hypervisor Type", "State", "Status", "vCPUs", "Memory MB"), ()
    )
    | {"cpu_info": (), "service": ()},
    required=("Hypervisor Hostname",),
)

_UNALLOCATED_STATUSES = ("SHELVED_OFFLOADED", "DELETED")
_MAX_MAPPING_LENGTH = 65_536


@dataclass(frozen=True, slots=True)
class _Flavor:
    vcpus: int
    memory_mb: int
    extra_specs: dict[str, str]


def read_hypervisors(tables: Iterable[Table], builder: FleetBuilder) -> None:
    for table in tables:
        if "vCPUs" not in table or "Memory MB" not in table:
            raise table.make_error(
                "has no vCPUs or memory; export it with "
                "`openstack --os-compute-api-version 2.87 hypervisor list --long`"
            )
        for row in table:
            name = row.require_value(row.get_string, "Hypervisor Hostname")
            if builder.skip_if_total_row(row, name):
                continue
            if (row.get_string("Hypervisor Type") or "").lower() == "ironic":
                builder.skip_row(row, name, "it is a bare-metal node")
                continue
            topology_threads = _parse_mapping_cell(row, "cpu_info").get("topology", {})
            topology_threads = (
                topology_threads.get("threads") if isinstance(topology_threads, dict) else None
            )
            threads = builder.resolve_threads_per_core(
                row, topology_threads if isinstance(topology_threads, int) else None
            )
            vcpus = row.require_value(row.get_integer, "vCPUs")
            if vcpus % threads:
                builder.add_note("vCPUs that do not make up a whole core are not counted.")
            state = (
                "maintenance" if (row.get_string("Status") or "").lower() == "disabled" else None
            )
            builder.add_host(
                row,
                name=name,
                cores=vcpus // threads,
                threads_per_core=threads,
                memory_mb=row.require_value(row.get_integer, "Memory MB"),
                state="down" if (row.get_string("State") or "").lower() == "down" else state,
            )
            if isinstance(service := _parse_mapping_cell(row, "service").get("host"), str):
                builder.host_aliases[service] = name


def read_servers(
    tables: Iterable[Table], flavor_tables: Iterable[Table], builder: FleetBuilder
) -> None:
    by_id, by_name = _read_flavors(flavor_tables, builder)
    for table in tables:
        if "Host" not in table:
            raise table.make_error("has no hosts; export it with `openstack server list --long`")
        if not by_id:
            raise InputError(
                f"{table.source}: a server list has no sizes; "
                "add the output of `openstack flavor list --all --long`"
            )
        tenant_column = table.register_extra_column(builder.options.tenant_column) or "Project ID"
        for row in table:
            server_id = row.require_value(row.get_string, "ID")
            name, status = (
                _get_optional_string(row, "Name") or server_id,
                (row.get_string("Status") or "").upper(),
            )
            flavor = by_id.get(row.get_string("Flavor ID")) or by_name.get(row.get_string("Flavor"))
            if status in _UNALLOCATED_STATUSES:
                builder.skip_row(row, name, "it is shelved or deleted")
            elif status == "UNKNOWN" and not _get_optional_string(row, "Host"):
                builder.skip_row(row, name, "its cell did not answer")
            elif not _get_optional_string(row, "Host"):
                builder.skip_row(row, name, "it has no host (only an admin's list shows hosts)")
            elif flavor is None:
                name += f" (flavor {row.get_string('Flavor')})"
                builder.skip_row(row, name, "its flavor is not listed exactly once")
            else:
                _add_server(
                    row, builder, server_id, name, _get_optional_string(row, tenant_column), flavor
                )


def _add_server(
    row: Row, builder: FleetBuilder, server_id: str, name: str, tenant: str | None, flavor: _Flavor
) -> None:
    hints = _parse_mapping_cell(row, "Scheduler Hints")
    requirements = parse_requirements(
        flavor.extra_specs,
        {key: hint if isinstance(hint, list) else [hint] for key, hint in hints.items()},
    )
    if requirements.boundary_error:
        raise row.make_error(requirements.boundary_error)
    if requirements.dedicated:
        builder.add_note(
            "No export says which cores are dedicated: set dedicated_cores on those hosts."
        )
    builder.add_vm(
        row,
        server_id,
        name=name,
        tenant=tenant,
        vcpus=flavor.vcpus,
        memory_mb=flavor.memory_mb,
        host=row.get_string("Host"),
        boundary=requirements.boundary,
        dedicated=requirements.dedicated,
        emulator_thread=requirements.emulator_thread,
    )


def _read_flavors(
    tables: Iterable[Table], builder: FleetBuilder
) -> tuple[dict[str | None, _Flavor], dict[str | None, _Flavor | None]]:
    """Return flavors by id and by name. A name that different flavors share maps to None."""
    by_id: dict[str | None, _Flavor] = {}
    by_name: dict[str | None, _Flavor | None] = {}
    for table in tables:
        if "Properties" not in table:
            builder.add_note(
                f"{table.source}: only `flavor list --long` shows boundaries and pinning."
            )
        for row in table:
            sizes = (
                row.require_value(row.get_integer, "VCPUs"),
                row.require_value(row.get_integer, "RAM"),
            )
            specs = {
                key: str(value) for key, value in _parse_mapping_cell(row, "Properties").items()
            }
            by_id[row.require_value(row.get_string, "ID")] = flavor = _Flavor(*sizes, specs)
            name = row.require_value(row.get_string, "Name")
            by_name[name] = flavor if by_name.get(name, flavor) == flavor else None
    return by_id, by_name


def _get_optional_string(row: Row, column: str) -> str | None:
    """The client's CSV writes a missing value as the string "None"."""
    text = row.get_string(column)
    return None if text == "None" else text


def _parse_mapping_cell(row: Row, column: str) -> dict[str, Any]:
    """The cell is a mapping in JSON, and a Python literal or key='value' pairs in CSV."""
    value = row.get_raw_value(column)
    if isinstance(value, str) and len(value) <= _MAX_MAPPING_LENGTH:
        if value == "None":
            return {}
        if not value.startswith("{"):
            return dict(re.findall(r"(?<![^\s,])([^\s=,]+)='([^']*)'", value))
        try:
            value = json.loads(value) if value.startswith('{"') else ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ()
    if value is not None and not isinstance(value, dict):
        raise row.make_error(f"{column} is not a mapping as the OpenStack client writes one")
    return {str(key): item for key, item in (value or {}).items()}
