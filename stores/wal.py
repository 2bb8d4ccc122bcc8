"""Checkpoints of SQLite's write-ahead log, each made while nobody can write.

Before 3.51.3, a checkpoint can miss that a writer has just reset the log, and mark the new frames as copied. Those
commits are then lost: see "The WAL-Reset Bug" at https://sqlite.org/wal.html. A reset needs the write lock. SQLite's
automatic checkpoints run without it, and so do FULL, RESTART and TRUNCATE ones that fail to get it. So the journal uses
none of them: one connection holds the lock while another makes a PASSIVE checkpoint. The checkpoint that SQLite makes
when the last connection closes has the whole file locked, and is safe.
"""

from __future__ import annotations

import os
import sqlite3
import time
from contextlib import closing
from typing import Any

from sqlalchemy import Engine, event

# In bytes. SQLite's default is 1,000 pages, or 4 MB, so the application's connections seldom come to checkpoint.
LIMIT = 3_000_000
LOOK_EVERY = 0.01  # seconds. Asking for the log's size before every write would add a tenth to a saga's CPU time
_CLEAR_WITHIN = 1.0  # seconds for which clearing the log is tried, beyond the URL's `timeout`
_HEADERS = 32 + 24  # bytes: the log's, and one frame's


class WriteAheadLog:
    """Each reset cuts the file back to `LIMIT`, so its size tells any process whether a checkpoint is due."""

    _path = ""
    _next_look = 0.0

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        event.listen(engine, "connect", self._configure)
        for name in ("do_execute", "do_executemany"):
            event.listen(engine, name, self._before_statement)

    def _configure(self, connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.execute(f"PRAGMA journal_size_limit = {LIMIT}")
        self._path = connection.execute("PRAGMA database_list").fetchall()[0][2] + "-wal"  # with links resolved

    def _before_statement(self, cursor: sqlite3.Cursor, statement: str, parameters: object, context: Any) -> None:
        if context and context.is_crud and not cursor.connection.in_transaction:
            self.checkpoint_if_due(cursor.connection)

    def checkpoint_if_due(self, connection: sqlite3.Connection) -> None:
        """Call this before each write transaction, which can then reset the log."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + LOOK_EVERY
        if self._size() <= LIMIT:
            return
        try:
            self._checkpoint(connection)
        except sqlite3.Error as error:
            # The write would wait for the same lock. After any other failure, such as a full disk, it may still fit.
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                raise

    def clear(self, connection: sqlite3.Connection) -> bool:
        """Copy the log into the database, and cut off all that it held. False if readers kept it in use."""
        deadline = time.monotonic() + _CLEAR_WITHIN + _pragma(connection, "busy_timeout") / 1000
        one_frame = _HEADERS + _pragma(connection, "page_size")
        connection.execute("PRAGMA journal_size_limit = 0")
        try:
            while time.monotonic() < deadline:
                if self._checkpoint(connection, grace=0.02):
                    with connection:  # a write that changes nothing resets the log
                        connection.execute("BEGIN IMMEDIATE")
                        connection.execute(f"PRAGMA user_version = {_pragma(connection, 'user_version')}")
                    if self._size() <= one_frame:
                        return True
                time.sleep(0.05)
            return False
        finally:
            connection.execute(f"PRAGMA journal_size_limit = {LIMIT}")

    def _checkpoint(self, connection: sqlite3.Connection, grace: float = 0.0) -> bool:
        """Whether it copied the whole log. Readers get `grace` seconds to end before the copy, and after it."""
        other: Any = self._engine.raw_connection()
        with closing(other), connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(grace)
            busy, frames, copied = other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0]
            time.sleep(grace)
        return bool(not busy and copied == frames)

    def _size(self) -> int:
        try:
            return os.stat(self._path).st_size
        except FileNotFoundError:
            return 0


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])
