"""Reads tables whose columns are a fleet file's keys, or their common aliases."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from corepair.formats import values
from corepair.formats.fleet_file import GROUP_KEYS, HOST_KEYS, VM_KEYS
from corepair.formats.inventory.fleet_builder import FleetBuilder, FleetEntry
from corepair.formats.tables import Row, Table, TableSchema

# Inventories have `state` columns with values of their own, such as "in use" or "Ohio".
_VM_COLUMNS = {key: convert for key, convert in VM_KEYS.items() if key != "state"}
_MEMORY_COLUMNS = {
    "memory_mb": ("memory_mib", "ram_mb", "ram_mib", "mem_mb"),
    "memory_gb": ("memory_gib", "ram_gb", "ram_gib", "mem_gb"),
}
HOSTS = TableSchema(
    dict.fromkeys(HOST_KEYS, ())
    | _MEMORY_COLUMNS
    | {
        "name": ("host", "hostname"),
        "cores": ("physical_cores",),
        "zone": ("availability_zone",),
        "migration_domain": ("cluster",),
    },
    required=("name", "cores"),
)
VMS = TableSchema(
    dict.fromkeys(_VM_COLUMNS, ())
    | _MEMORY_COLUMNS
    | {
        "name": ("vm", "vm_name"),
        "vcpus": ("vcpu", "cpus"),
        "tenant": ("project", "customer"),
        "host": ("hostname", "hypervisor"),
        "group": ("groups",),
    },
    required=("name", "vcpus"),
)
GROUPS = TableSchema(dict.fromkeys(GROUP_KEYS, ()), required=("name", "policy"))

_BOOLEAN_KEYS = ("smt_leaks",)
_DECIMAL_CONVERTERS = (values.parse_decimal, values.parse_optional_float)
_LIST_CONVERTERS = (values.parse_string_list, values.parse_string_set)


def read_hosts(tables: Iterable[Table], builder: FleetBuilder) -> None:
    for table in tables:
        for row, keys in _iter_entries(table, HOST_KEYS, builder):
            builder.add_host(row, **keys)


def read_vms(tables: Iterable[Table], builder: FleetBuilder) -> None:
    for table in tables:
        tenant_column = table.register_extra_column(builder.options.tenant_column)
        for row, keys in _iter_entries(table, _VM_COLUMNS, builder):
            builder.add_vm(
                row, **keys | ({"tenant": row.get_string(tenant_column)} if tenant_column else {})
            )


def read_groups(tables: Iterable[Table], builder: FleetBuilder) -> None:
    for table in tables:
        builder.groups += (
            FleetEntry(keys, row.location)
            for row, keys in _iter_entries(table, GROUP_KEYS, builder)
        )


def _iter_entries(
    table: Table, converters: Mapping[str, values.Converter], builder: FleetBuilder
) -> Iterator[tuple[Row, dict[str, Any]]]:
    table.reject_misspelled_columns()
    if "memory_mb" in converters and ("memory_mb" in table) == ("memory_gb" in table):
        raise table.make_error(
            "the header needs one column of memory, named memory_mb or memory_gb"
        )
    if unmapped := table.unmapped_columns:
        builder.add_note(f"{table.source}: these columns were not read: {', '.join(unmapped)}.")
    present_converters = {key: convert for key, convert in converters.items() if key in table}
    for row in table:
        if builder.skip_if_total_row(row, row.require_value(row.get_string, "name")):
            continue
        keys = {key: _read_cell(row, key, convert) for key, convert in present_converters.items()}
        if "memory_gb" in table:
            keys["memory_mb"] = round(row.require_value(row.get_decimal, "memory_gb") * 1024)
        yield row, {key: value for key, value in keys.items() if value is not None}


def _read_cell(row: Row, key: str, convert: values.Converter) -> Any:
    if convert is values.parse_integer:
        return row.get_integer(key)
    if convert in _DECIMAL_CONVERTERS:
        return row.get_decimal(key)
    if convert is values.parse_boolean or key in _BOOLEAN_KEYS:
        return row.get_boolean(key)
    if isinstance(raw_value := row.get_raw_value(key), list | dict):  # From JSON; validated later.
        return raw_value
    text = row.get_string(key)
    if text is not None and convert in _LIST_CONVERTERS:
        return [name.strip() for name in re.split(r"[,;|]", text) if name.strip()]
    return text
