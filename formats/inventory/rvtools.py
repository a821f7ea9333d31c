"""Reads the vInfo and vHost tables of an RVTools export."""

import re
from collections import defaultdict
from collections.abc import Iterable

from corepair.formats.inventory.fleet_builder import FleetBuilder
from corepair.formats.tables import Row, Table, TableSchema

SHEETS = ("vinfo", "vhost", "tabvinfo", "tabvhost")
UNUSED_TAB_FILENAME = re.compile(r"rvtools_tab(?!vinfo\b|vhost\b)[a-z_+]+\.csv$", re.IGNORECASE)
"""Matches the CSV files of an export's other tabs, which are not read."""

VINFO = TableSchema(
    {
        "VM": ("vInfoVMName",),
        "Powerstate": ("vInfoPowerstate",),
        "Template": ("vInfoTemplate",),
        "SRM Placeholder": ("vInfoSRMPlaceHolder",),
        "CPUs": ("vInfoCPUs",),
        "Memory": ("vInfoMemory", "Memory MB", "Memory MiB"),
        "Host": ("vInfoHost",),
        "VM ID": ("vInfoObjectID",),
        "VM UUID": ("vInfoUUID",),
    },
    required=("VM", "Powerstate", "CPUs", "Memory", "Host"),
)
VHOST = TableSchema(
    {
        "Host": ("vHostName",),
        "Cluster": ("vHostCluster",),
        "Datacenter": ("vHostDatacenter",),
        "VI SDK Server": ("vHostVISDKServer",),
        "in Maintenance Mode": ("vHostinMaintenanceMode",),
        "vSAN Fault Domain Name": ("vHostvSANFaultDomainName",),
        "HT Available": ("vHostHTAvailable",),
        "HT Active": ("vHostHTActive",),
        "# Cores": ("vHostNumCpuCores",),
        "# Memory": ("vHostMemorySize",),
    },
    required=("Host", "# Cores", "# Memory"),
)


def read_vms(tables: Iterable[Table], builder: FleetBuilder) -> None:
    for table in tables:
        tenant_column = table.register_extra_column(builder.options.tenant_column, "vInfo")
        for row in table:
            name = row.get_string("VM")
            if reason := _get_skip_reason(row, builder):
                builder.skip_row(row, name, reason)
                continue
            builder.add_vm(
                row,
                unique_id=row.get_string("VM UUID")
                or row.get_string("VM ID")
                or f"row {len(builder.vms) + 1}",
                name=name,
                tenant=row.get_string(tenant_column) if tenant_column else None,
                vcpus=row.get_integer("CPUs"),
                memory_mb=row.get_integer("Memory"),
                host=row.get_string("Host"),
            )


def _get_skip_reason(row: Row, builder: FleetBuilder) -> str | None:
    if row.get_string("VM") is None:
        return "it has no name"
    if row.get_boolean("Template"):
        return "it is a template"
    if row.get_boolean("SRM Placeholder"):
        return "it is an SRM placeholder"
    state = (row.get_string("Powerstate") or "poweredOn").lower().replace(" ", "")
    if state not in ("poweredon", "poweredoff", "suspended"):
        raise row.make_error(
            f"Powerstate must be poweredOn, poweredOff or suspended, not {state!r}"
        )
    if state != "poweredon" and not builder.options.powered_off:
        return "it is powered off or suspended (--powered-off keeps it)"
    if not row.get_integer("CPUs") or not row.get_integer("Memory"):
        return "it has no CPUs or memory"
    return "it has no host" if row.get_string("Host") is None else None


def read_hosts(tables: Iterable[Table], builder: FleetBuilder) -> None:
    rows = [row for table in tables for row in table]
    paths: dict[str | None, set[str]] = defaultdict(set)
    for row in rows:
        paths[row.get_string("Cluster")].add(_get_cluster_path(row))
    for row in rows:
        name, cluster, has_siblings = (
            row.get_string("Host"),
            row.get_string("Cluster"),
            row.get_boolean("HT Active"),
        )
        if (
            name is None
            or row.get_integer("# Cores") is None
            or row.get_integer("# Memory") is None
        ):
            builder.skip_row(row, name, "the host has no name, cores or memory")
            continue
        if builder.skip_if_total_row(row, name):
            continue
        if cluster is not None and len(paths[cluster]) > 1:
            cluster = _get_cluster_path(row)
        builder.add_host(
            row,
            name=name,
            cores=row.get_integer("# Cores"),
            memory_mb=row.get_integer("# Memory"),
            threads_per_core=_get_threads_per_core(row, builder),
            boundary="process" if has_siblings is False else None,
            scheduler=builder.options.scheduler or "esxi",
            state="maintenance" if row.get_boolean("in Maintenance Mode") else None,
            rack=row.get_string("vSAN Fault Domain Name"),
            migration_domain=cluster or name,  # A standalone host is its own domain.
        )


def _get_threads_per_core(row: Row, builder: FleetBuilder) -> int | None:
    """Return the hardware's thread count, so that what-if queries can model enabling SMT."""
    active, available = row.get_boolean("HT Active"), row.get_boolean("HT Available")
    if active or available:
        return 2
    if available is None and active is not None:
        return builder.options.threads_per_core or 1
    return None if available is None else 1


def _get_cluster_path(row: Row) -> str:
    parts = (row.get_string(column) for column in ("VI SDK Server", "Datacenter", "Cluster"))
    return "/".join(filter(None, parts))
