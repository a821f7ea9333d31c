"""`corepair database`: operates on the database directly, and needs no running service."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from corepair.cli.database_errors import translate_database_errors
from corepair.cli.options import database_option, export_settings, json_option
from corepair.cli.output import print_result
from corepair.cli.parsing import Group
from corepair.placement.errors import InputError

if TYPE_CHECKING:
    from corepair.control.service import Service

_AUDIT_ACTOR = "corepair database"
_PAUSED_MESSAGE = (
    "Placements are paused until a full sync with OpenStack, or until you have brought the fleet "
    "up to date and run `corepair fleet resume`. Tokens other than $COREPAIR_ADMIN_TOKEN are "
    "suspended: revoke those that were revoked since the backup, then run "
    "`corepair tokens confirm --all`."
)

command = Group("database")


@command.command("migrate")
@database_option
@json_option
def migrate_database(database: str | None, json_output: bool) -> None:
    """upgrade the schema to this release's revision"""
    from corepair.control.db import schema

    with _open_service(database) as service:
        before = schema.read_database_revision(service.database)
        schema.migrate_database(service.database)
        after = schema.read_database_revision(service.database)
    message = f"The schema is {after}" + (" already." if after == before else " now.")
    print_result(json_output, {"before": before, "after": after}, message)


@command.command("backup")
@click.argument("file", type=Path)
@database_option
@json_option
def back_up_database(file: Path, database: str | None, json_output: bool) -> None:
    """write a consistent copy to a new file, while the service runs"""
    from corepair.control import backup

    with _open_service(database, must_exist=True) as service:
        row_count = backup.write_backup(service.database, file)
    message = f"Wrote {row_count:,} rows to {file}."
    print_result(json_output, {"rows": row_count, "file": file}, message)


@command.command("restore")
@click.argument("file", type=Path)
@database_option
@json_option
def restore_database(file: Path, database: str | None, json_output: bool) -> None:
    """fill an empty database from a backup, pause placements and suspend tokens"""
    from corepair.control import backup

    with _open_service(database) as service:
        row_count = backup.restore_backup(service, file)
    message = f"Restored {row_count:,} rows. {_PAUSED_MESSAGE}"
    print_result(json_output, {"rows": row_count, "paused": True}, message)


@command.command("pause")
@database_option
@json_option
def pause_service(database: str | None, json_output: bool) -> None:
    """pause placements and plans and suspend tokens, after a restore by other means"""
    from corepair.control import backup
    from corepair.control.db import schema

    with _open_service(database, must_exist=True) as service:
        schema.require_current_schema(service.database)
        backup.pause_after_restore(service, _AUDIT_ACTOR)
    print_result(json_output, {"paused": True}, _PAUSED_MESSAGE)


@contextmanager
def _open_service(database_url: str | None, *, must_exist: bool = False) -> Iterator["Service"]:
    """Does not migrate. `must_exist` stops SQLite from creating a missing file."""
    from corepair.control.service import Service
    from corepair.control.settings import Settings, read_settings

    export_settings(database=database_url)
    with translate_database_errors(), closing(Service(read_settings(Settings))) as service:
        path = service.database.url.database or ""
        if must_exist and service.database.is_sqlite and not Path(path).exists():
            raise InputError(f"there is no database {path}; name one with --database")
        yield service
