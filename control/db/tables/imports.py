"""The values that fleet files last set: the base of the next import's three-way merge."""

from sqlalchemy import Column, Table, Text

from corepair.control.db.tables import metadata

# A row outlives its record, so that a later load can tell a deleted record from a new one.
import_baselines = Table(
    "import_baselines",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("document", Text, nullable=False),
)
