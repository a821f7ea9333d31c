"""Tokens that a restore suspended."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("tokens", sa.Column("suspended_at", sa.DateTime(timezone=True), nullable=True))
