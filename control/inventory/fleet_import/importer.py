"""Imports a fleet file in one transaction. It deletes no record and lowers no boundary."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

from corepair.control.errors import Problem
from corepair.control.inventory.fleet_import.loader import Conflict, SectionLoader
from corepair.control.inventory.fleet_import.sections import (
    SOURCE,
    GroupSection,
    HostSection,
    Section,
    TenantEntry,
    TenantSection,
    TierSection,
    VMSection,
)
from corepair.control.inventory.host_aliases import reject_duplicate_hosts
from corepair.control.jobs.repair_requests import request_repair_if_needed
from corepair.control.state.store import INDEX_REBUILD_THRESHOLD, FleetStore
from corepair.control.state.transaction import FleetTransaction
from corepair.formats.documents import load_document
from corepair.formats.fleet_file import find_vms_with_key, parse_fleet_document
from corepair.formats.fleet_prefix import check_first_entries
from corepair.placement.model import Fleet
from corepair.placement.validation import MAX_VMS

MAX_REPORTED_CONFLICTS = 1000


@dataclass(frozen=True, slots=True)
class SectionCounts:
    added: int = 0
    updated: int = 0
    unchanged: int = 0
    skipped: int = 0
    """Entries that were not applied at all, because of conflicts."""


@dataclass(frozen=True, slots=True)
class ImportResult:
    tiers: SectionCounts
    tenants: SectionCounts
    groups: SectionCounts
    hosts: SectionCounts
    vms: SectionCounts
    boundaries_kept: int
    """VMs that keep a stronger boundary than the file gives them."""
    repair_job: int | None
    """Set if the file raised a tier and VMs must migrate as a result."""
    conflict_count: int
    conflicts: list[Conflict]
    """The first `MAX_REPORTED_CONFLICTS`. They were applied only with `overwrite`."""
    overwrite: bool
    dry_run: bool


def import_fleet(
    store: FleetStore, actor: str, data: bytes, *, overwrite: bool = False, dry_run: bool = False
) -> ImportResult:
    """Values that conflict with changes made through the service apply only with `overwrite`."""
    check_first_entries(data, SOURCE, store.read_fleet)
    document = load_document(data, SOURCE)
    with store.open_view() as cache:
        known, default_tier = cache.build_fleet(), cache.tiers[cache.default_tier].tier
    fleet = parse_fleet_document(document, SOURCE, known, default_tier, apply_tiers=False)
    with_boundary, with_state = (find_vms_with_key(document, key) for key in ("boundary", "state"))
    del document, known
    with store.open_transaction(actor) as transaction, transaction.open_savepoint(keep=not dry_run):
        result = _apply_fleet(transaction, fleet, with_boundary, with_state, overwrite, dry_run)
        transaction.add_audit_entry("fleet.import", "fleet", result=result)
    return result


def _apply_fleet(
    transaction: FleetTransaction,
    fleet: Fleet,
    with_boundary: Set[str],
    with_state: Set[str],
    overwrite: bool,
    dry_run: bool,
) -> ImportResult:
    cache = transaction.cache
    loaders: list[SectionLoader] = []

    def apply_section(section: Section, entries: Iterable[Any]) -> SectionLoader:
        loaders.append(loader := SectionLoader(section, list(entries), overwrite=overwrite))
        loader.apply_entries()
        return loader

    apply_section(TierSection(transaction), fleet.tiers.values())
    apply_section(
        TenantSection(transaction), (TenantEntry(*item) for item in fleet.tenants.items())
    )
    if len(fleet.vms) + 10 * len(fleet.hosts) > INDEX_REBUILD_THRESHOLD:
        cache.invalidate_cluster_state()
    apply_section(GroupSection(transaction), fleet.groups.values())
    reject_duplicate_hosts(cache, fleet.hosts)
    apply_section(HostSection(transaction), fleet.hosts.values())
    vm_section = VMSection(transaction, with_boundary, with_state)
    vm_loader = apply_section(vm_section, fleet.vms.values())
    if len(cache.vms) > MAX_VMS:
        raise Problem("conflict", f"the import would exceed the service's limit of {MAX_VMS:,} VMs")
    repair_job = None
    if not dry_run:
        for loader in loaders:
            loader.write_baselines()
        impacts = [impact for loader in loaders for impact in loader.section.impacts]
        repair_job = request_repair_if_needed(transaction, *impacts)
    conflicts = [conflict for loader in loaders for conflict in loader.conflicts]
    return ImportResult(
        **{loader.section.kind: SectionCounts(**loader.counts) for loader in loaders},
        boundaries_kept=vm_section.count_kept_boundaries(vm_loader.entries, vm_loader.records),
        repair_job=repair_job,
        conflict_count=len(conflicts),
        conflicts=conflicts[:MAX_REPORTED_CONFLICTS],
        overwrite=overwrite,
        dry_run=dry_run,
    )
