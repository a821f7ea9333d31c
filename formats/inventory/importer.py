"""Recognises each export by its columns, and merges all exports into one fleet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from corepair.formats.documents import load_document
from corepair.formats.inventory import generic_tables, openstack_lists, rvtools
from corepair.formats.inventory.fleet_builder import FleetBuilder, ImportOptions, SkippedRow
from corepair.formats.tables import Table, TableFile, TableSchema
from corepair.placement.checker import check_fleet
from corepair.placement.errors import InputError
from corepair.placement.model import Fleet

# A header gets the first schema that it satisfies, so the generic tables come last.
_SCHEMA_DESCRIPTIONS = {
    rvtools.VINFO: "RVTools VMs",
    rvtools.VHOST: "RVTools hosts",
    openstack_lists.SERVERS: "OpenStack servers",
    openstack_lists.FLAVORS: "OpenStack flavors",
    openstack_lists.HYPERVISORS: "OpenStack hypervisors",
    generic_tables.VMS: "VMs",
    generic_tables.HOSTS: "hosts",
    generic_tables.GROUPS: "groups",
}


@dataclass(frozen=True, slots=True)
class ImportResult:
    fleet: Fleet
    tables: list[tuple[str, str]]
    """The source of each table, and the description of its detected schema."""
    skipped_rows: list[SkippedRow]
    notes: list[str]


def import_files(files: Iterable[tuple[str, bytes]], options: ImportOptions) -> ImportResult:
    """`files` yields each file's name and content, in any order."""
    builder = FleetBuilder(options)
    detected_tables = [
        table for source, data in files for table in _detect_tables(data, source, builder)
    ]
    tables: dict[TableSchema, list[Table]] = defaultdict(list)
    for table in detected_tables:
        tables[table.schema].append(table)
    rvtools.read_hosts(tables[rvtools.VHOST], builder)
    rvtools.read_vms(tables[rvtools.VINFO], builder)
    openstack_lists.read_hypervisors(tables[openstack_lists.HYPERVISORS], builder)
    servers, flavors = tables[openstack_lists.SERVERS], tables[openstack_lists.FLAVORS]
    openstack_lists.read_servers(servers, flavors, builder)
    generic_tables.read_hosts(tables[generic_tables.HOSTS], builder)
    generic_tables.read_groups(tables[generic_tables.GROUPS], builder)
    generic_tables.read_vms(tables[generic_tables.VMS], builder)
    fleet = builder.build_fleet()
    notes = [*builder.notes, *_suggest_options(fleet, options)]
    return ImportResult(
        fleet,
        [(table.source, _SCHEMA_DESCRIPTIONS[table.schema]) for table in detected_tables],
        builder.skipped_rows,
        notes,
    )


def _detect_tables(data: bytes, source: str, builder: FleetBuilder) -> Iterator[Table]:
    if source.lower().endswith((".json", ".yaml", ".yml")):
        yield from _parse_object_list(load_document(data, source), source)
        return
    if rvtools.UNUSED_TAB_FILENAME.search(source):
        builder.add_note("Of RVTools' files, only those of the vInfo and vHost tabs are read.")
        return
    file = TableFile(data, source, builder.options.encoding)
    sheets = [name for name in file.sheet_names if name.lower() in rvtools.SHEETS]
    for sheet in sheets:
        yield file.require_table(rvtools.VINFO if "info" in sheet.lower() else rvtools.VHOST, sheet)
    if sheets:
        return
    searched_sheets: list[str | None] = [*file.sheet_names] or [None]
    table_by_sheet = {
        sheet: file.find_table(*_SCHEMA_DESCRIPTIONS, sheet=sheet) for sheet in searched_sheets
    }
    if not any(table_by_sheet.values()):
        reason = file.describe_missing_columns(list(_SCHEMA_DESCRIPTIONS)) or _UNRECOGNISED_FORMAT
        raise InputError(f"{source}: {reason}")
    for name, table in table_by_sheet.items():
        if table is None:
            builder.add_note(f"{source}: sheet {name} holds no table of hosts, VMs or groups.")
        else:
            yield table


_UNRECOGNISED_FORMAT = (
    "is not an RVTools or OpenStack export, or a table of hosts (name, cores, memory_mb) "
    "or of VMs (name, vcpus, memory_mb)"
)


def _parse_object_list(document: Any, source: str) -> Iterator[Table]:
    """Read a list of objects as a table with one row per object."""
    if isinstance(document, dict):
        document = document.get("hypervisors")
    if not isinstance(document, list) or not all(isinstance(entry, dict) for entry in document):
        raise InputError(f"{source}: {_UNRECOGNISED_FORMAT}")
    if not document:
        return
    header = list(dict.fromkeys(key for entry in document for key in entry))
    layout = next(
        (layout for layout in _SCHEMA_DESCRIPTIONS if not layout.find_missing_columns(header)), None
    )
    if layout is None:
        raise InputError(f"{source}: {_UNRECOGNISED_FORMAT}")
    rows = enumerate(([entry.get(key) for key in header] for entry in document), 1)
    yield Table(source, layout, header, 1, rows, separator=",", row_label="entry")


def _suggest_options(fleet: Fleet, options: ImportOptions) -> Iterator[str]:
    """Suggest options for violations that a value missing from the export probably caused."""
    rules = {violation.rule for violation in check_fleet(fleet)}
    if "isolation" in rules and options.vm_boundary is None:
        yield (
            "Some hosts cannot keep their VMs' boundary, which is vm unless stated. "
            "--vm-boundary host describes VMs that were promised no isolation."
        )
    if rules & {"cores", "threads"} and options.cpu_ratio is None:
        yield "Some hosts have more vCPUs than threads. --cpu-ratio allows overcommit."
    if "memory" in rules and options.memory_ratio is None:
        yield "Some hosts lack memory for their VMs. --memory-ratio allows overcommit."
