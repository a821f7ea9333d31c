"""Declares and deletes hosts, and sets their maintenance flag."""

from dataclasses import replace as replace_fields
from datetime import datetime
from typing import Any

from corepair.control.errors import Problem, build_not_found_error
from corepair.control.scheduling.claims import delete_vm
from corepair.control.scheduling.migrations import abort_move
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import HostRecord, Origin, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.model import Host
from corepair.placement.validation import MAX_HOSTS, validate_host


def get_host_record(cache: FleetCache, name: str) -> HostRecord:
    if name not in cache.hosts:
        raise build_not_found_error("host", name)
    return cache.hosts[name]


def declare_host(
    transaction: FleetTransaction,
    host: Host,
    origin: Origin,
    details: dict[str, Any] | None = None,
    at: datetime | None = None,
) -> HostRecord:
    """Add a host or replace its declared values. Measurements and maintenance are retained.

    A new host is adopted only if an operator declared it, in a file or through the API.
    """
    validate_host(host)
    old = transaction.cache.hosts.get(host.name)
    if old is None:
        if len(transaction.cache.hosts) >= MAX_HOSTS:
            raise Problem("conflict", f"the service has reached its limit of {MAX_HOSTS:,} hosts")
        record = HostRecord(host, origin, adopted=origin in ("file", "api"), details=details)
    else:
        record = replace(old, declared=host, details=details or old.details)
        if old.origin == "agent" or origin == "nova":
            record = replace(record, origin=origin)
    return transaction.put_host(record, at)


def set_maintenance(transaction: FleetTransaction, record: HostRecord, enabled: bool) -> HostRecord:
    """The host's VMs remain on it, and are reported, until a drain migrates them."""
    declared = record.declared
    if not enabled and declared.state == "maintenance" and record.origin != "nova":
        declared = replace_fields(declared, state="active")
    new = replace(record, maintenance=enabled, declared=declared)
    if new != record:
        transaction.add_audit_entry("host.maintenance", record.name, on=enabled)
    return transaction.put_host(new)


def delete_host(
    transaction: FleetTransaction, record: HostRecord, *, with_vms: bool = False
) -> None:
    """`with_vms` deletes the records of its VMs and aborts moves to it. No VM is stopped."""
    vms = list(transaction.cache.vms_by_host[record.name].values()) if with_vms else []
    for vm in vms:
        if vm.host != record.name:
            abort_move(transaction, vm)
        else:
            delete_vm(transaction, vm)
    transaction.remove_host(record.name)
    transaction.add_audit_entry("host.delete", record.name, vms=len(vms))
