"""Backup and restore, in a format that is portable between SQLite and PostgreSQL.

A backup is gzipped JSON, one value per line: a header, then for each table its name and columns
followed by batches of rows, and finally the total row count.
"""

import gzip
import os
import tempfile
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import Connection, MetaData, Table, exc, func, inspect, select

from corepair.control.agents.enrolment import close_enrolment
from corepair.control.auth.tokens import suspend_tokens
from corepair.control.db import schema
from corepair.control.db.database import Database, insert_rows
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.agents import enrolments
from corepair.control.db.tables.core import fleet_state
from corepair.control.db.tables.jobs import plans, scheduler_lease
from corepair.control.db.tables.sessions import sessions
from corepair.control.plans.repository import find_plans, update_plan
from corepair.control.service import Service
from corepair.placement.errors import InputError

FORMAT = "corepair-backup"
VERSION = 1
ROWS_PER_LINE = 2000
RESTORE_PAUSE_REASON = "the database was restored, and may not know the newest VMs"


def _reflect_tables(connection: Connection) -> dict[str, Table]:
    """The tables as the database defines them, at any revision, in foreign key order."""
    reflected = MetaData()
    reflected.reflect(connection)
    known_tables = schema.get_metadata().tables
    return {table.name: table for table in reflected.sorted_tables if table.name in known_tables}


def write_backup(database: Database, path: Path) -> int:
    """Write one consistent snapshot while the service runs. Returns the row count.

    The file is created atomically, and only its owner may read it.
    """
    if path.exists():
        raise InputError(f"{path} exists, and a backup never overwrites a file")
    if not path.parent.is_dir():
        raise InputError(f"directory {path.parent} does not exist")
    row_count = 0
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".corepair-backup-") as file:
        with database.read() as connection, gzip.GzipFile("", "wb", 3, file) as gzip_file:
            for line in _generate_lines(connection):
                row_count += len(line) if isinstance(line, list) else 0
                gzip_file.write(msgspec.json.encode(line) + b"\n")
            gzip_file.write(msgspec.json.encode({"rows": row_count}) + b"\n")
        file.flush()
        os.fsync(file.fileno())
        os.link(file.name, path)
    return row_count


def _generate_lines(connection: Connection) -> Iterator[object]:
    if (revision := schema.read_revision(connection)) is None:
        raise InputError("the database has no schema, so there is nothing to back up")
    schema.is_current_revision(revision)
    yield {"format": FORMAT, "version": VERSION, "schema": revision, "created_at": get_utc_now()}
    for table in _reflect_tables(connection).values():
        yield {"table": str(table.name), "columns": [str(column.name) for column in table.columns]}
        query = (
            select(table).order_by(*table.primary_key).execution_options(yield_per=ROWS_PER_LINE)
        )
        for rows in connection.execute(query).partitions():
            yield [tuple(row) for row in rows]


def restore_backup(service: Service, path: Path) -> int:
    """Atomically load a backup into an empty database, and migrate it to the current schema.

    Placements stay paused afterwards: see `pause_after_restore`. Returns the row count.
    """
    with gzip.open(path) as gzip_file, service.database.write() as connection:
        if table_names := inspect(connection).get_table_names():
            raise InputError(
                f"restore needs an empty database, and this has {len(table_names)} tables"
            )
        try:
            row_count = _load_lines(connection, map(msgspec.json.decode, gzip_file))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.MsgspecError) as error:
            raise InputError(f"{path} is not a complete corepair backup: {error}") from None
        except (LookupError, TypeError, ValueError, exc.IntegrityError) as error:
            raise InputError(f"{path} is damaged: {type(error).__name__}: {error}") from None
        schema.upgrade_schema(connection, "head")
        connection.execute(fleet_state.update(), {"paused": RESTORE_PAUSE_REASON})
        connection.execute(scheduler_lease.update(), {"holder": None, "leased_until": None})
        _suspend_credentials(connection, "restore")
    pause_after_restore(service, "restore")
    return row_count


def _load_lines(connection: Connection, lines: Iterator[Any]) -> int:
    header = next(lines, None)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError("this is not a corepair backup")
    if header["version"] != VERSION:
        raise InputError(f"unsupported backup version {header['version']}; expected {VERSION}")
    schema.is_current_revision(header["schema"])
    schema.upgrade_schema(connection, header["schema"])
    tables, row_count = _reflect_tables(connection), 0
    table, columns = fleet_state, list[str]()
    for line in lines:
        if isinstance(line, list):
            insert_rows(connection, table, _convert_rows(table, columns, line))
            row_count += len(line)
        elif "table" in line:
            table, columns = tables[line["table"]], line["columns"]
            if connection.execute(select(table).limit(1)).first():  # Rows that a migration seeded.
                connection.execute(table.delete())
        elif line["rows"] == row_count and next(lines, None) is None:
            _advance_sequences(connection, tables)
            return row_count
    raise InputError(f"the backup is truncated: read {row_count} rows, and no matching total")


def _convert_rows(table: Table, columns: list[str], rows: list[list[Any]]) -> list[dict[str, Any]]:
    types = tuple(table.columns[name].type.python_type | None for name in columns)
    converted_rows: list[dict[str, Any]] = [
        dict(zip(columns, row, strict=True))
        for row in msgspec.convert(rows, list[tuple[types]])  # type: ignore[valid-type]
    ]
    # SQLite stores naive datetimes, which are always UTC.
    for name in (name for name in columns if table.columns[name].type.python_type is datetime):
        for row in converted_rows:
            if row[name] is not None and row[name].tzinfo is None:
                row[name] = row[name].replace(tzinfo=UTC)
    return converted_rows


def _advance_sequences(connection: Connection, tables: dict[str, Table]) -> None:
    if connection.dialect.name != "postgresql":
        return
    for table in tables.values():
        if (column := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, column.name)
            connection.execute(select(func.setval(sequence, func.max(column))))


def _suspend_credentials(connection: Connection, actor: str) -> None:
    """Any may have been revoked since the backup. Sessions and enrolments are easy to recreate."""
    suspend_tokens(connection, actor)
    connection.execute(sessions.delete())
    for enrolment_id in connection.scalars(select(enrolments.c.id)).all():
        close_enrolment(connection, actor, enrolment_id)


def pause_after_restore(service: Service, actor: str) -> None:
    """Pause placements until a full sync, pause running plans, and suspend all credentials."""
    with service.store.open_transaction(actor) as transaction:
        _suspend_credentials(transaction.connection, actor)
        transaction.paused = RESTORE_PAUSE_REASON
        for plan in find_plans(transaction.connection, plans.c.state == "running"):
            update_plan(transaction.connection, plan.id, state="paused")
        transaction.add_audit_entry("fleet.pause", "fleet", reason=RESTORE_PAUSE_REASON)
