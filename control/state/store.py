"""Keeps a process's fleet cache consistent with the database, which is authoritative.

Every transaction locks the single row of `fleet_state` and refreshes the cache before it decides
anything. No decision therefore uses stale data, no retry or lock order is needed, and revisions
commit in order. `submit_write` provides throughput by group commit.
"""

import contextvars
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, bindparam, func, select

from corepair.control.db.database import (
    Database,
    acquire_lock,
    commit_or_invalidate,
    pipeline_writes,
)
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.core import fleet_state, journal
from corepair.control.settings import Settings
from corepair.control.state.cache import FleetCache, RecordKind
from corepair.control.state.repository import REPOSITORIES
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.model import Fleet

T = TypeVar("T")

JOURNAL_REVISIONS = 100_000
"""The journal's length. A process that lags by more revisions reloads the whole fleet."""
INDEX_REBUILD_THRESHOLD = 20_000
MAX_GROUP_COMMIT_SIZE = 256
STALLED_WRITER_SECONDS = 60
"""PostgreSQL ends a transaction that is idle for this long, which frees a hung process's lock."""

_state = fleet_state.c
_HEAD = select(_state.revision, _state.stamp, _state.paused)
_ADVANCE = (
    fleet_state.update()
    .values(revision=_state.revision + 1, previous_stamp=_state.stamp, stamp=bindparam("new"))
    .returning(_state.revision - 1, _state.previous_stamp, _state.paused)
)
_ADVANCE_POSTGRESQL = _ADVANCE.returning(
    func.set_config("idle_in_transaction_session_timeout", f"{STALLED_WRITER_SECONDS}s", True)
)
_SINCE = select(journal).where(journal.c.revision > bindparam("known")).order_by(journal.c.revision)
_APPEND = journal.insert()


@dataclass(frozen=True, slots=True)
class _QueuedWrite:
    actor: str
    operation: Callable[[FleetTransaction], Any]
    context: contextvars.Context
    future: Future[Any]


class FleetStore:
    """Thread-safe. It loads the fleet on first use."""

    def __init__(self, database: Database, settings: Settings, requires_measurement: bool) -> None:
        self._database = database
        self._settings = settings
        self.cache = FleetCache(settings.default_tier, requires_measurement)
        """Replaced on a full reload. Only its `host_revisions` may be read without a lock."""
        self.clock = get_utc_now
        """Supplies each transaction's `now`."""
        self._checked_at = -float("inf")
        self._write_lock = threading.Lock()
        self._cache_lock = threading.RLock()
        self._write_queue: queue.SimpleQueue[_QueuedWrite | None] = queue.SimpleQueue()
        self._committer: threading.Thread | None = None
        self._committer_start_lock = threading.Lock()

    @contextmanager
    def open_view(self, max_age: float = 0) -> Iterator[FleetCache]:
        """The cache, with every transaction committed until `max_age` seconds ago.

        The view blocks this process's writes, so copy the required data and exit promptly.
        """
        with ExitStack() as stack:
            lock = acquire_lock(self._cache_lock, self._settings.lock_timeout_seconds)
            if max_age and time.monotonic() - self._checked_at <= max_age:
                stack.enter_context(lock)
            else:
                # Connect before locking: threads that hold connections may await the lock.
                with self._database.read() as connection:
                    stack.enter_context(lock)
                    self._refresh_cache(connection, *connection.execute(_HEAD).one())
            yield self.cache

    def read_fleet(self) -> Fleet:
        with self.open_view() as cache:
            return cache.build_fleet()

    @contextmanager
    def open_transaction(self, actor: str) -> Iterator[FleetTransaction]:
        """A transaction with exclusive write access to the fleet. It must not be nested.

        It commits on exit, and rolls back on an exception. It blocks every placement, so it must
        contain no slow call.
        """
        timeout_seconds = self._settings.lock_timeout_seconds
        stamp = random.SystemRandom().getrandbits(62)
        advance = _ADVANCE if self._database.is_sqlite else _ADVANCE_POSTGRESQL
        with acquire_lock(self._write_lock, timeout_seconds), self._database.write() as connection:
            revision, previous_stamp, paused, *_ = connection.execute(advance, {"new": stamp}).one()
            with acquire_lock(self._cache_lock, timeout_seconds):
                self._refresh_cache(connection, revision, previous_stamp, paused)
                cache = self.cache
                transaction = FleetTransaction(
                    cache, connection, self._settings, actor, self.clock()
                )
                # If the commit's outcome is unknown, the next refresh reads it from the journal.
                try:
                    with transaction.open_savepoint():
                        yield transaction
                        entry = {"revision": revision + 1, "previous_stamp": previous_stamp}
                        with pipeline_writes(connection, transaction.max_row_count):
                            changed = msgspec.json.encode(transaction.flush_edits()).decode()
                            connection.execute(_APPEND, entry | {"changed": changed})
                        commit_or_invalidate(connection)
                except BaseException:
                    cache.roll_back_host_revisions()
                    raise
                cache.revision, cache.stamp, cache.paused = revision + 1, stamp, transaction.paused

    def submit_write(self, actor: str, operation: Callable[[FleetTransaction], T]) -> Future[T]:
        """Run `operation` in a transaction shared with the other queued writes.

        The future resolves after the commit. An exception rolls back only this operation's edits,
        so it must not write through `transaction.connection`.
        """
        with self._committer_start_lock:
            if self._committer is None:
                self._committer = threading.Thread(target=self._commit_groups, daemon=True)
                self._committer.start()
        future: Future[T] = Future()
        self._write_queue.put(_QueuedWrite(actor, operation, contextvars.copy_context(), future))
        return future

    def _commit_groups(self) -> None:
        while (first := self._write_queue.get()) is not None:
            self._commit_group(first)

    def _commit_group(self, first: _QueuedWrite) -> None:
        group = [first] if first.future.set_running_or_notify_cancel() else []
        outcomes: list[tuple[Any, Exception | None]] = []
        try:
            with self.open_transaction(first.actor) as transaction:
                # Include the writes that were queued during the wait for the lock.
                group += self._dequeue_writes()
                for write in group:
                    transaction.actor = write.actor
                    try:
                        with transaction.open_savepoint():
                            outcomes.append((write.context.run(write.operation, transaction), None))
                    except Exception as error:
                        outcomes.append((None, error))
        except Exception as error:
            group += self._dequeue_writes()
            outcomes = [(None, error)] * len(group)
        for write, (result, failure) in zip(group, outcomes, strict=True):
            if failure is None:
                write.future.set_result(result)
            else:
                write.future.set_exception(failure)

    def _dequeue_writes(self) -> list[_QueuedWrite]:
        writes: list[_QueuedWrite] = []
        while len(writes) < MAX_GROUP_COMMIT_SIZE and not self._write_queue.empty():
            if (write := self._write_queue.get()) is None:
                self._write_queue.put(None)
                break
            if write.future.set_running_or_notify_cancel():
                writes.append(write)
        return writes

    def _refresh_cache(
        self, connection: Connection, revision: int, stamp: int, paused: Any
    ) -> None:
        requested_at = time.monotonic()
        cache = self.cache
        if (revision, stamp) != (cache.revision, cache.stamp):
            changed = self._read_changed_keys(connection, cache)
            # A failure below forces a full reload before the next use.
            cache.revision, self._checked_at = -1, -float("inf")
            if changed is None:
                cache = FleetCache(cache.default_tier, cache.requires_measurement)
                for kind, repository in REPOSITORIES.items():
                    for key, record in repository.read_records(connection, None):
                        cache.put_record(kind, key, record, revision)
            else:
                _reload_changed_records(cache, connection, changed, revision)
            cache.revision, cache.stamp, cache.paused = revision, stamp, paused
            self.cache = cache
        self._checked_at = requested_at

    def _read_changed_keys(
        self, connection: Connection, cache: FleetCache
    ) -> dict[RecordKind, set[str]] | None:
        """None if the journal does not continue from `cache`, as after a restore."""
        if cache.revision < 0:
            return None
        entries = connection.execute(_SINCE, {"known": cache.revision}).all()
        if not entries or entries[0][:2] != (cache.revision + 1, cache.stamp):
            return None
        changed: dict[RecordKind, set[str]] = {}
        for entry in entries:
            for kind, keys in msgspec.json.decode(entry.changed).items():
                changed.setdefault(kind, set()).update(keys)
        return changed

    def prune_journal(self) -> None:
        with self._database.write() as connection:
            oldest = select(_state.revision - JOURNAL_REVISIONS).scalar_subquery()
            connection.execute(journal.delete().where(journal.c.revision < oldest))

    def close(self) -> None:
        if self._committer is not None:
            self._write_queue.put(None)
            self._committer.join(self._settings.lock_timeout_seconds)


def _reload_changed_records(
    cache: FleetCache, connection: Connection, changed: dict[RecordKind, set[str]], revision: int
) -> None:
    records = {
        kind: dict(REPOSITORIES[kind].read_records(connection, list(changed[kind])))
        for kind in changed
    }
    if len(changed.get("vms", ())) + 10 * len(changed.get("hosts", ())) > INDEX_REBUILD_THRESHOLD:
        cache.invalidate_cluster_state()
    # Remove VMs first: other VMs may have taken their names, and their hosts may be deleted.
    for vm_id in changed.get("vms", ()):
        cache.put_record("vms", vm_id, None, revision)
    for kind in REPOSITORIES:
        for key in sorted(changed.get(kind, ())):
            cache.put_record(kind, key, records[kind].get(key), revision)
