"""Reads traces: tables of VM requests, each with the seconds at which it starts and ends."""

from math import inf
from pathlib import Path

from corepair.formats import values
from corepair.formats.documents import read_file
from corepair.formats.tables import Row, TableSchema, read_table
from corepair.placement.errors import InputError
from corepair.placement.model import BOUNDARIES, DEFAULT_TIER, VM, Fleet, apply_tier, build_vm
from corepair.placement.validation import validate_vm
from corepair.solver.analysis.replay import Arrival

_SCHEMA = TableSchema(
    columns=dict.fromkeys(("start", "end", "name", "tenant", "vcpus", "memory_mb", "boundary"), ()),
    required=("start", "end", "name", "tenant", "vcpus", "memory_mb"),
    strict=True,
)
_parse_boundary = values.make_choice_parser(BOUNDARIES)


def read_trace(path: str | Path, fleet: Fleet | None = None) -> list[Arrival]:
    """Return the arrivals in file order, with the tiers of `fleet`'s tenants applied."""
    fleet = fleet or Fleet()
    arrivals: list[Arrival] = []
    line_by_name: dict[str, int] = {}
    for row in read_table(read_file(path), str(path), _SCHEMA):
        start, end, vm = (
            _read_seconds(row, "start"),
            _read_seconds(row, "end"),
            _read_vm(row, fleet),
        )
        if start is None:
            raise row.make_error("start is empty")
        if start < 0:
            raise row.make_error("start must not be negative")
        if end is not None and end < start:
            raise row.make_error(f"{vm.name} ends before it starts")
        if line_by_name.setdefault(vm.name, row.line) != row.line:
            raise row.make_error(f'the name "{vm.name}" is also on line {line_by_name[vm.name]}')
        if vm.name in fleet.vms:
            raise row.make_error(f'the name "{vm.name}" is also that of a VM in the fleet')
        arrivals.append(Arrival(start, inf if end is None else end, vm))
    return arrivals


def _read_seconds(row: Row, column: str) -> float | None:
    value = row.get_raw_value(column)
    if type(value) is str and value.isascii() and value.isdigit() and len(value) < 16:
        return int(value)
    number = row.get_decimal(column)
    return None if number is None else float(number)


def _read_vm(row: Row, fleet: Fleet) -> VM:
    name, tenant = (
        row.require_value(row.get_string, "name"),
        row.require_value(row.get_string, "tenant"),
    )
    vcpus, memory_mb = (
        row.require_value(row.get_integer, "vcpus"),
        row.require_value(row.get_integer, "memory_mb"),
    )
    raw_boundary = row.get_raw_value("boundary")
    tier = fleet.get_tier(fleet.tenants.get(tenant, DEFAULT_TIER))
    try:
        boundary = tier.boundary if raw_boundary is None else _parse_boundary(raw_boundary)
    except InputError as error:
        raise row.make_error(f"boundary {error}") from None
    vm = build_vm(
        {
            "name": name,
            "tenant": tenant,
            "vcpus": vcpus,
            "memory_mb": memory_mb,
            "boundary": boundary,
        }
    )
    try:
        validate_vm(vm)
    except InputError as error:
        raise row.make_error(str(error)) from None
    return apply_tier(vm, tier) if raw_boundary is None or tenant in fleet.tenants else vm
