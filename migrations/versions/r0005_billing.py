"""Samples and billing periods."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "billing_state",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("ledger_id", sa.BigInteger(), nullable=False),
        sa.Column("expired_until", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_billing_state")),
    )
    op.create_table(
        "carried_lines",
        sa.Column("start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("carried_to", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("lines", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("start", "carried_to", "tenant", name=op.f("pk_carried_lines")),
    )
    op.create_table(
        "closed_lines",
        sa.Column("start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("lines", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("start", "tenant", name=op.f("pk_closed_lines")),
    )
    op.create_table(
        "closed_periods",
        sa.Column("start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("end", sa.BigInteger(), nullable=False),
        sa.Column("closed_at", sa.BigInteger(), nullable=False),
        sa.Column("terms", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("start", name=op.f("pk_closed_periods")),
    )
    op.create_table(
        "recent_samples",
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("streams", sa.LargeBinary(), nullable=False),
        sa.Column("records", sa.LargeBinary(), nullable=False),
        sa.Column("oldest", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("host", name=op.f("pk_recent_samples")),
    )
    op.create_table(
        "sample_days",
        sa.Column("start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("vm_id", sa.Text(), nullable=False),
        sa.Column("records", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("start", "host", "vm_id", name=op.f("pk_sample_days")),
    )
    op.create_table(
        "sample_months",
        sa.Column("start", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("vm_id", sa.Text(), nullable=False),
        sa.Column("records", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("start", "host", "vm_id", name=op.f("pk_sample_months")),
    )
    op.create_table(
        "usage_spans",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("vm_id", sa.Text(), nullable=False),
        sa.Column("vm", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("tier", sa.Text(), nullable=False),
        sa.Column("flavor", sa.Text(), nullable=True),
        sa.Column("vcpus", sa.Integer(), nullable=False),
        sa.Column("room_vcpus", sa.Integer(), nullable=False),
        sa.Column("memory_mb", sa.Integer(), nullable=False),
        sa.Column("boundary", sa.Text(), nullable=False),
        sa.Column("promised", sa.Boolean(), nullable=False),
        sa.Column("paired", sa.Boolean(), nullable=False),
        sa.Column("dedicated", sa.Boolean(), nullable=False),
        sa.Column("emulator_thread", sa.Boolean(), nullable=False),
        sa.Column("started_at", sa.BigInteger(), nullable=False),
        sa.Column("ended_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_usage_spans")),
    )
    op.create_index(
        op.f("ix_usage_spans_ended_at_vm_id"), "usage_spans", ["ended_at", "vm_id"], unique=False
    )
    op.create_index(
        op.f("ix_usage_spans_host_boundary_ended_at"),
        "usage_spans",
        ["host", "boundary", "ended_at"],
        unique=False,
    )
    op.create_index(
        op.f("ix_usage_spans_tenant_ended_at"), "usage_spans", ["tenant", "ended_at"], unique=False
    )
