"""Read and write transactions with the same guarantees on SQLite and PostgreSQL."""

import logging
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Insert,
    Table,
    create_engine,
    event,
    exc,
    inspect,
    make_url,
)

from corepair.control.errors import Problem
from corepair.control.settings import Settings
from corepair.placement.errors import InputError

log = logging.getLogger(__name__)

UNRESPONSIVE_SECONDS = 3
COPY_MIN_ROWS = 200
KEYS_PER_QUERY = 5000
"""Below both databases' limits on bound parameters per statement."""
MIGRATION_LOCK_ID = int.from_bytes(b"corepair")
"""PostgreSQL advisory lock: exclusive in a migration, and shared in every other write."""
SQLITE_FILE_MODE = 0o600

# Detect within seconds a server that became unreachable without closing its sockets.
_POSTGRESQL_DEFAULTS = {
    "application_name": "corepair",
    "connect_timeout": "2",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "5000",
}


def parse_database_url(text: str) -> URL:
    """Parse a SQLAlchemy or libpq URL, and set the driver that corepair uses."""
    examples = "write sqlite:///corepair.db or postgresql://user:password@host/name"
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise InputError(f"the database URL cannot be read; {examples}") from None
    backend = url.get_backend_name()
    if backend in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_DEFAULTS, **url.query})
    if backend != "sqlite":
        raise InputError(f'the database "{backend}" is not supported; {examples}')
    if url.database in (None, "", ":memory:"):
        raise InputError(f"a SQLite database must be a file; {examples}")
    return url.set(drivername="sqlite")


@contextmanager
def acquire_lock(
    lock: "threading.Lock | threading.RLock", timeout_seconds: float
) -> Iterator[None]:
    if not lock.acquire(timeout=timeout_seconds):
        raise Problem(
            "busy", f"timed out after {timeout_seconds:g} s waiting for a lock; try again"
        )
    try:
        yield
    finally:
        lock.release()


def split_into_chunks(keys: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(keys), KEYS_PER_QUERY):
        yield keys[start : start + KEYS_PER_QUERY]


@cache
def _get_insert_statement(table: Table) -> Insert:
    return table.insert().inline()


def pipeline_writes(connection: Connection, rows: int) -> AbstractContextManager[object]:
    """Send the enclosed writes, of at most `max_row_count` rows each, in one round trip."""
    if rows >= COPY_MIN_ROWS or connection.dialect.name != "postgresql":
        return nullcontext()
    driver_connection: Any = connection.connection.driver_connection
    return cast(AbstractContextManager[object], driver_connection.pipeline())


def insert_rows(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """All `rows` must have the same keys, and values that need no type conversion."""
    if len(rows) < COPY_MIN_ROWS or connection.dialect.name != "postgresql":
        if rows:
            connection.execute(_get_insert_statement(table), rows)
        return
    names = list(rows[0])
    columns = ", ".join(f'"{name}"' for name in names)
    with (
        connection.connection.cursor() as cursor,  # type: ignore[attr-defined]
        cursor.copy(f'COPY "{table.name}" ({columns}) FROM STDIN') as copy,
    ):
        for row in rows:
            copy.write_row([row[name] for name in names])


def commit_or_invalidate(connection: Connection) -> None:
    try:
        connection.commit()
    except BaseException:
        # The transaction may still be open, and would keep its locks in the connection pool.
        connection.invalidate()
        raise


def _fetch_last_result(connection: Connection, sql: str) -> Any:
    """The first row of the last statement in `sql`. SQLAlchemy reads only the first statement's."""
    if connection.dialect.name != "postgresql":
        return connection.exec_driver_sql(sql).one()
    if not connection.in_transaction():
        connection.begin()
    driver_connection: Any = connection.connection.driver_connection
    try:
        with driver_connection.execute(sql, prepare=False) as cursor:
            while cursor.nextset():
                pass
            return cursor.fetchone()
    except BaseException:
        connection.invalidate()
        raise


def _restrict_sqlite_files(database_path: str) -> None:
    """Set SQLITE_FILE_MODE on the files of an existing database that any user can access."""
    for suffix in ("", "-wal", "-shm", "-journal"):
        path = Path(database_path + suffix)
        try:
            if path.stat().st_mode & 0o007:
                path.chmod(SQLITE_FILE_MODE)
        except FileNotFoundError:
            continue
        except OSError as error:
            log.warning("every user can access %s, and chmod 600 failed: %s", path, error.strerror)


class Database:
    """`read` and `write` raise the problem `database_unavailable` during an outage.

    Behind a pooler no state outlives a transaction, so each may run on a different session.
    """

    def __init__(self, settings: Settings, known_revisions: Collection[str]) -> None:
        self._known_revisions = known_revisions
        self._has_version_table = False
        self.url = parse_database_url(settings.database)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._lock_timeout_seconds = settings.lock_timeout_seconds
        self._sqlite_write_lock = threading.Lock()
        self._checkout_times: dict[Any, float] = {}
        self.engine: Engine = create_engine(
            self.url,
            pool_size=settings.database_connections,
            max_overflow=settings.database_connections,
            pool_timeout=self._lock_timeout_seconds,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        if self.is_sqlite:
            event.listen(self.engine, "do_connect", self._create_sqlite_file)
            event.listen(self.engine, "connect", self._prepare_sqlite)
        else:
            event.listen(self.engine, "connect", self._prepare_postgresql)
        driver = self.engine.dialect.loaded_dbapi
        self._outage_errors = (
            *(exc.OperationalError, exc.InterfaceError, exc.TimeoutError),
            *(driver.OperationalError, driver.InterfaceError),
        )

    def _create_sqlite_file(self, *_: object) -> None:
        """SQLite gives its journal and WAL files the mode of the database file."""
        # An existing file is never opened: closing it would release this process's POSIX locks.
        # Any other OSError recurs in SQLite's own open, which reports it.
        if "uri" not in self.url.query:
            with suppress(OSError):
                Path(self.url.database or "").resolve().touch(SQLITE_FILE_MODE, exist_ok=False)

    def _prepare_sqlite(self, connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        _restrict_sqlite_files(connection.execute("PRAGMA database_list").fetchall()[0][2])
        connection.execute(f"PRAGMA busy_timeout = {int(self._lock_timeout_seconds * 1000)}")
        # Switching to WAL ignores the busy timeout when two processes try it at once.
        deadline = time.monotonic() + self._lock_timeout_seconds
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")

    def _prepare_postgresql(self, connection: Any, record: Any) -> None:
        """Keep no session state behind a pooler, which announces a process ID of its own."""
        (server_pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        if server_pid == connection.info.backend_pid:
            connection.execute(self._build_settings_sql("SESSION"))
            record.info["settings_sql"] = ""
        else:
            connection.prepare_threshold = None
            record.info["settings_sql"] = self._build_settings_sql("LOCAL")
        connection.commit()

    def _build_settings_sql(self, scope: str) -> str:
        timeout_ms = int(self._lock_timeout_seconds * 1000)
        return f"SET {scope} lock_timeout = {timeout_ms}; SET {scope} TIME ZONE 'UTC'; "

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                driver_connection = connection.connection.dbapi_connection
                self._checkout_times[driver_connection] = time.monotonic()
                try:
                    yield connection
                finally:
                    del self._checkout_times[driver_connection]
        except Exception as error:
            is_disconnect = isinstance(error, exc.DBAPIError) and error.connection_invalidated
            if not is_disconnect and not isinstance(error, self._outage_errors):
                raise
            log.warning("database unavailable: %s", getattr(error, "orig", error))
            raise Problem("database_unavailable", "the database did not answer") from error

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent snapshot, taken at the first statement. Nothing is committed."""
        with self._connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
                if settings_sql := connection.info["settings_sql"]:
                    connection.exec_driver_sql(settings_sql)
            yield connection

    @contextmanager
    def write(self, *, is_migration: bool = False) -> Iterator[Connection]:
        """One durable transaction. Never nest two: SQLite has a single writer.

        PostgreSQL runs it at READ COMMITTED. The fleet's tables are written only by `FleetStore`.
        A migration waits, with no timeout, for the writes in progress, and blocks new ones.
        """
        writer_lock: AbstractContextManager[None] = (
            acquire_lock(self._sqlite_write_lock, self._lock_timeout_seconds)
            if self.is_sqlite
            else nullcontext()
        )
        with writer_lock, self._connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                setup_sql = ""
            else:
                lock = (
                    f"SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock({MIGRATION_LOCK_ID})"
                    if is_migration
                    else f"SELECT pg_advisory_xact_lock_shared({MIGRATION_LOCK_ID})"
                )
                setup_sql = f"{connection.info['settings_sql']}{lock}; "
            self._check_writable(connection, setup_sql, is_migration=is_migration)
            yield connection
            commit_or_invalidate(connection)

    def require_writable(self) -> None:
        """Raise `database_unavailable` if `write` would. Takes no write lock."""
        with self.read() as connection:
            self._check_writable(connection)

    def _check_writable(
        self, connection: Connection, setup_sql: str = "", *, is_migration: bool = False
    ) -> None:
        """Refuse a read-only server, and a schema revision from a later release.

        `setup_sql` runs first, in the same round trip. The check is a statement of its own, so its
        snapshot is taken after any lock that `setup_sql` waits for.
        """
        if not self._has_version_table:
            if setup_sql:
                connection.exec_driver_sql(setup_sql)
            self._has_version_table = inspect(connection).has_table("alembic_version")
        read_only_sql = "'off'" if self.is_sqlite else "current_setting('transaction_read_only')"
        revision_sql = "NULL"
        if self._has_version_table and not is_migration:
            revision_sql = "(SELECT max(version_num) FROM alembic_version)"
        query = f"{setup_sql}SELECT {read_only_sql}, {revision_sql}"
        read_only, revision = _fetch_last_result(connection, query)
        if read_only == "on":
            connection.invalidate()  # After a failover, a new connection may reach the primary.
            detail = "the database is read-only; connect to the primary, not to a standby"
        elif revision is not None and revision not in self._known_revisions:
            detail = f"the database has schema {revision}, from a later release; upgrade corepair"
        else:
            return
        log.warning("database unavailable: %s", detail)
        raise Problem("database_unavailable", detail)

    def abort_unresponsive_connections(self) -> None:
        """Abort the calls that wait on a PostgreSQL that acknowledges packets but never responds.

        TCP timeouts do not detect such a server, and a valid statement may be slow. The server
        therefore counts as unresponsive only if a new connection times out too.
        """
        oldest_checkout = min(self._checkout_times.copy().values(), default=float("inf"))
        if self.is_sqlite or time.monotonic() - oldest_checkout < UNRESPONSIVE_SECONDS:
            return
        import psycopg

        _, options = self.engine.dialect.create_connect_args(self.url)
        options["connect_timeout"] = max(int(options["connect_timeout"]), UNRESPONSIVE_SECONDS)
        try:
            psycopg.connect(**options).close()
        except psycopg.errors.ConnectionTimeout:
            log.warning("the database is unresponsive; aborting the connections in use")
            for connection in self._checkout_times.copy():
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
                ):
                    duplicate.shutdown(socket.SHUT_RDWR)
        except psycopg.OperationalError:
            pass  # A refused connection shows that the host responds.

    def close(self) -> None:
        self.engine.dispose()
