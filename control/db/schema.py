"""Migrates the database schema to this release's revision, and rejects unknown revisions."""

from functools import cache
from importlib.resources import files

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, MetaData

from corepair.control.db.database import Database
from corepair.control.db.tables import (
    agents,
    billing,
    core,
    imports,
    jobs,
    metadata,
    openstack,
    sessions,
)
from corepair.placement.errors import InputError

TABLE_MODULES = (agents, billing, core, imports, jobs, openstack, sessions)
"""Importing each registers its tables on `metadata`."""


def get_metadata() -> MetaData:
    """With the tables of all `TABLE_MODULES`."""
    return metadata


def _build_alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(files("corepair.migrations")).replace("%", "%%"))
    return config


def read_revision(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def read_database_revision(database: Database) -> str | None:
    """None for an empty database."""
    with database.read() as connection:
        return read_revision(connection)


@cache
def get_known_revisions() -> tuple[str, ...]:
    """The schema revisions of this release, newest first."""
    return tuple(
        script.revision
        for script in ScriptDirectory.from_config(_build_alembic_config()).walk_revisions()
    )


def is_current_revision(revision: str | None) -> bool:
    """Raises InputError for a revision that this release does not know."""
    newest_first = get_known_revisions()
    if revision is not None and revision not in newest_first:
        raise InputError(
            f"the database has schema {revision}, which this release does not know "
            f"(its newest is {newest_first[0]}); run the release that migrated it, or a newer one"
        )
    return revision == newest_first[0]


def require_current_schema(database: Database) -> None:
    revision = read_database_revision(database)
    if not is_current_revision(revision):
        state = f"has the older schema {revision}" if revision else "has no schema"
        raise InputError(f"the database {state}; run `corepair database migrate`")


def migrate_database(database: Database) -> None:
    """Atomic, and safe to run in several processes at once."""
    if is_current_revision(read_database_revision(database)):
        return
    with database.write(is_migration=True) as connection:
        if not is_current_revision(read_revision(connection)):
            upgrade_schema(connection, "head")


def upgrade_schema(connection: Connection, revision: str) -> None:
    """Runs in the transaction of `connection`."""
    config = _build_alembic_config()
    config.attributes["connection"] = connection
    command.upgrade(config, revision)
