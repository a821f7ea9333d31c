"""Read access to the append-only audit log and usage ledger."""

import json
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel
from sqlalchemy import Row, select

from corepair.api.fields import Name, Time
from corepair.api.pagination import Page, Pagination, apply_filters
from corepair.api.routing import ServiceDependency, allow_roles, create_router
from corepair.control.auth.tokens import Principal
from corepair.control.db.tables import from_ms
from corepair.control.db.tables.core import audit_log, ledger
from corepair.placement.model import Boundary

router = create_router("History")

Auditor = Annotated[Principal, allow_roles("admin", "reader")]


class AuditEntry(BaseModel):
    id: int
    at: datetime
    actor: str
    action: str
    subject: str
    details: dict[str, Any]
    request_id: str | None


@router.get("/v1/audit")
def list_audit_entries(
    service: ServiceDependency,
    caller: Auditor,
    page: Pagination,
    action: Name | None = None,
    subject: Name | None = None,
    actor: Name | None = None,
    since: Time | None = None,
) -> Page[AuditEntry]:
    """Newest first. The subject of a `vm.` action is the VM's id."""

    def build_entry(row: Row[Any]) -> AuditEntry:
        return AuditEntry(**row._asdict() | {"details": json.loads(row.details)})

    query = apply_filters(select(audit_log), action=action, subject=subject, actor=actor)
    if since is not None:
        query = query.where(audit_log.c.at >= since)
    with service.database.read() as connection:
        return page.paginate_rows(connection, query, audit_log.c.id, build_entry, descending=True)


class LedgerEntry(BaseModel):
    """A VM's complete billable state, from `effective_at` until its next entry."""

    id: int
    effective_at: datetime
    recorded_at: datetime
    event: str
    vm_id: str
    name: str
    tenant: str
    state: str
    host: str | None
    target_host: str | None
    vcpus: int
    memory_mb: int
    flavor: str | None
    tier: str
    boundary: Boundary
    asked_boundary: Boundary | None
    billed_boundary: Boundary | None
    """Set if the VM is billed for a weaker boundary than it has."""
    estimated: bool
    """Nova's records did not establish this state or size."""
    correction: bool
    """This entry replaces the VM's earlier entries that take effect at or after it."""


@router.get("/v1/ledger")
def list_ledger_entries(
    service: ServiceDependency,
    caller: Auditor,
    page: Pagination,
    vm_id: Name | None = None,
    tenant: Name | None = None,
) -> Page[LedgerEntry]:
    """Oldest first. Ids are committed in order, so resuming after the last id skips no entry."""

    def build_entry(row: Row[Any]) -> LedgerEntry:
        times = {"effective_at": from_ms(row.effective_ms), "recorded_at": from_ms(row.recorded_ms)}
        return LedgerEntry.model_validate(row._asdict() | times)

    query = apply_filters(select(ledger), vm_id=vm_id, tenant=tenant)
    with service.database.read() as connection:
        return page.paginate_rows(connection, query, ledger.c.id, build_entry)
