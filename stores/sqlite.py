"""The embedded store: one SQLite file in WAL mode, synced at every commit, shared by the processes of one machine."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Dialect, Double, Engine, QueuePool, Table, bindparam, event
from sqlalchemy.dialects.sqlite import insert

from . import file_modes, forks, if_free, migrate
from .clock import Clock, VirtualMachine
from .errors import StoreError
from .fenced_write import COLUMNS, ON_CONFLICT, Write
from .store import STORED_VERSION, Store
from .wal import WriteAheadLog

_UPSERT = f"INSERT INTO saga_sagas AS s ({COLUMNS}) VALUES ({', '.join('?' * 11)}) {ON_CONFLICT} RETURNING mail"
_APPEND = "INSERT INTO saga_history (uid, seq, events) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_REPLACE = "INSERT OR REPLACE INTO saga_history (uid, seq, events) VALUES (?, ?, ?)"
_LOOK = "SELECT 1 FROM saga_places p WHERE p.queue = ?2 AND {} LIMIT 1"
_READER = _LOOK.format(if_free.READER.format(uid="?1"))
_RIVAL = _LOOK.format(if_free.RIVAL.format(uid="?1", mode="?3"))
_ROWS = f"SELECT queue, mode, {if_free.MARK} FROM saga_places p WHERE uid = ?"
_ADD = f"""INSERT OR IGNORE INTO saga_places (uid, queue, mode, ticket, waiting)
    VALUES (?1, ?2, ?3, {if_free.TICKET.format(places="saga_places", queue="?2", mode="?3")}, false)"""
_LEAVE = "DELETE FROM saga_places WHERE uid = ? AND queue = ? AND mode = ?"
_TAKE_KEY = """INSERT INTO saga_keys AS k (uid, digest, operation) VALUES (?, ?, ?)
    ON CONFLICT (digest) DO UPDATE SET uid = k.uid WHERE k.operation = excluded.operation"""
_TRANSIENT = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


_inherited_files: set[str] = set()  # those that were open when this process was forked


def require_recent_sqlite(dialect: Dialect) -> None:
    found = dialect.loaded_dbapi.sqlite_version_info
    if found < (3, 35):  # the first with RETURNING and MATERIALIZED
        raise StoreError(
            f"this Python uses SQLite {'.'.join(map(str, found))}, and 3.35 or later is needed. Upgrade the system's"
            " SQLite library, use a Python that brings its own (as those of uv and conda-forge do), or use PostgreSQL"
        )


def _is_open(path: str) -> bool:
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), os.stat(path)):
                return True
    return False


def _driver(connection: Connection) -> Any:
    return connection.connection.driver_connection


def _configure(path: str, connection: sqlite3.Connection, _: object) -> None:
    if path in _inherited_files:
        raise StoreError(
            f"the journal at {path} cannot be used: this process was forked while a connection to it was open, and"
            " SQLite would lose writes. Before forking, end transactions on that file and dispose of your own engine"
        )
    connection.isolation_level = None
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA secure_delete = ON")


def _write(connection: sqlite3.Connection, write: Write) -> int | None:
    """Returns the size of the saga's inbox, or None if the write is refused."""
    work, uid = write.if_free, write.uid
    if not (write.begins or connection.execute("SELECT 1 FROM saga_sagas WHERE id = ?", (write.id,)).fetchall()):
        return None
    leaving = connection.execute(_ROWS, (uid,)).fetchall() if work and work.keep is not None else None
    free = work is not None and (leaving == [] or not any(_is_hindered(connection, uid, *it) for it in work.looks))
    if not free:
        write, work = write.hindered(), None
    if not (kept := connection.execute(_UPSERT, write[:11]).fetchall()):
        return None
    mail: int = kept[0][0]
    if write.events is not None:
        connection.execute(_REPLACE if write.replaces else _APPEND, (uid, write.seq, write.events))
    if work:
        work.done = all(connection.execute(_TAKE_KEY, (uid, *key)).rowcount for key in work.keys.items())
    if work and work.done:
        keep = work.keep or ()
        gone = [
            (uid, queue, mode) for queue, mode, mark in leaving or () if not ((queue, mode) in keep or (keep and mark))
        ]
        connection.executemany(_LEAVE, gone + [(uid, *row) for row in work.drop])
        connection.executemany(_ADD, [(uid, *row) for row in work.add])
        if work.row is not None and mail == write.mail:
            connection.execute(_APPEND, (uid, write.seq + 1, work.row))
    return mail


def _is_hindered(connection: sqlite3.Connection, uid: str, queue: str, mode: str) -> bool:
    look = (_READER, (uid, queue)) if mode == if_free.READERS else (_RIVAL, (uid, queue, mode))
    return bool(connection.execute(*look).fetchall())


class SqliteStore(Store):
    driver_error = sqlite3.Error

    def __init__(self, engine: Engine, *, migrate: bool = True, clock: Callable[[], float] | None = None) -> None:
        require_recent_sqlite(engine.dialect)
        self._path = path = str(engine.url.database)
        event.listen(engine, "connect", partial(_configure, self._path))
        event.listen(engine, "do_connect", lambda *_: file_modes.create(path))
        self._log = WriteAheadLog(engine)
        super().__init__(engine, migrate=migrate)
        self.clock = Clock(VirtualMachine(clock) if clock else None)
        self._writer: sqlite3.Connection | None = None
        self._version = f"SELECT ({self.compile(STORED_VERSION)[0]})"
        forks.before[self] = SqliteStore._before_fork

    def now(self) -> float:
        return self.clock.now()

    def run_on(self, virtual_time: Callable[[], float]) -> None:
        self.clock = Clock(VirtualMachine(virtual_time))

    def write(self, writes: Sequence[Write]) -> dict[str, int]:
        kept = {}
        forks.begin(self, self._path)
        try:
            with self._writer or self._open() as connection:
                self._log.checkpoint_if_due(connection)
                connection.execute("BEGIN IMMEDIATE")
                migrate.require_current(*connection.execute(self._version).fetchall()[0])
                for write in writes:
                    if (mail := _write(connection, write)) is not None:
                        kept[write.uid] = mail
        except sqlite3.Error as error:
            raise self.translate(error) from None
        finally:
            forks.end(self)
        return kept

    def _open(self) -> sqlite3.Connection:
        self.prepare()
        with self._translated():
            self._pooled = self.engine.raw_connection()
        connection: Any = self._pooled.driver_connection
        self._pooled.detach()
        self._writer = connection
        return connection  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._writer:
            self._writer = None
            self._pooled.close()
        for engine in self.engines:
            engine.pool.dispose()

    def purge(self, *, changed: bool = True) -> None:
        """Only `VACUUM` clears the gaps in pages, and what a connection without `secure_delete` has freed."""
        try:
            with self.connection() as connection:
                if changed or connection.exec_driver_sql("PRAGMA freelist_count").scalar():
                    connection.exec_driver_sql("VACUUM")
                if not self._log.clear(_driver(connection)):
                    raise StoreError("another connection is in a transaction on it")
        except StoreError as error:
            raise StoreError(
                f"the old bytes may still be in {self._path} and its -wal file ({error}). Run this again once no"
                " transaction is open on that file, and the disk has room for two more copies of it"
            ) from None

    def _before_fork(self) -> None:
        if not forks.busy(self._path):
            SqliteStore.close(self)

    def _after_fork(self) -> None:
        super()._after_fork()
        if _is_open(self._path):
            _inherited_files.add(self._path)
        if self._writer:
            forks.inherited.append(self._pooled)
            self._writer = None

    def _user_pool(self) -> type[QueuePool]:
        return forks.pool_on(self._path)

    def _lend(self, connection: Any) -> None:
        """It is fit as it is."""

    def insert(self, table: Table) -> Any:
        return insert(table)

    def _read_clock(self) -> None:
        """The file and its users are on one machine, with one clock."""

    def _exact_now(self) -> ColumnElement[float]:
        return bindparam("now", callable_=self.now, type_=Double)

    def _connect(self) -> Connection:
        return self.engine.connect()

    def _begin(self, connection: Connection, idle: float = 10.0) -> None:
        self._log.checkpoint_if_due(_driver(connection))
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def serialize(self, connection: Connection, stripes: list[int]) -> None:
        """The transaction already holds the file's one write lock."""

    def _lock_schema(self, connection: Connection) -> None:
        """The transaction already holds the file's one write lock."""

    def _is_transient(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT

    def _after_error(self, error: BaseException) -> None:
        """A new connection would do no better."""
