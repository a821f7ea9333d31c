"""The dashboard's sessions."""

from sqlalchemy import Boolean, Column, LargeBinary, String, Table

from corepair.control.db.tables import UtcDateTime, metadata

sessions = Table(
    "sessions",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("sealed_token", LargeBinary, nullable=False),
    Column("is_ticket", Boolean, nullable=False),
    Column("expires_at", UtcDateTime, nullable=False, index=True),
)
