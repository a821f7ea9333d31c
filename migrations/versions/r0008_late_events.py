"""Corrections and estimates in the ledger, and the history of tenants' tiers."""

import json
from datetime import UTC

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table in ("ledger", "usage_spans"):
        op.add_column(table, sa.Column("billed_boundary", sa.Text()))
        _add_flag(table, "estimated")
    _add_flag("ledger", "correction")
    _add_flag("tier_history", "lower_vms")
    op.create_index(op.f("ix_usage_spans_vm_id"), "usage_spans", ["vm_id"], unique=False)
    assignments = op.create_table(
        "tier_assignments",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("effective_ms", sa.BigInteger(), nullable=False),
        sa.Column("tenant", sa.Text()),
        sa.Column("tier", sa.Text()),
        sa.Column("lower_vms", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tier_assignments")),
    )
    op.create_index(
        op.f("ix_tier_assignments_tenant"), "tier_assignments", ["tenant"], unique=False
    )
    _copy_assignments_from_audit_log(assignments)


def _add_flag(table: str, name: str) -> None:
    op.add_column(table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))


def _copy_assignments_from_audit_log(assignments: sa.Table) -> None:
    """A save that lowered VMs is followed directly by their `vm.lower` rows."""
    query = sa.text(
        "SELECT saved.at, saved.subject, saved.details, successor.action FROM audit_log saved"
        " LEFT JOIN audit_log successor ON successor.id = saved.id + 1"
        " AND COALESCE(successor.request_id, '') = COALESCE(saved.request_id, '')"
        " WHERE saved.action = 'tenant.save' ORDER BY saved.id"
    ).columns(at=sa.DateTime(timezone=True))
    tiers: dict[str, str | None] = {}
    rows = []
    for at, tenant, details, next_action in op.get_bind().execute(query):
        tier = json.loads(details)["tier"]
        if tier != tiers.get(tenant):
            tiers[tenant] = tier
            effective_ms = int((at if at.tzinfo else at.replace(tzinfo=UTC)).timestamp() * 1000)
            row = {"effective_ms": effective_ms, "tenant": tenant, "tier": tier}
            rows.append(row | {"lower_vms": next_action == "vm.lower"})
    op.bulk_insert(assignments, rows)
