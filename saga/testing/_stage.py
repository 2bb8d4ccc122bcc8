"""What outlives a crash: the journal's file, the clock, the requests on their way and the trace."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Callable, Collection
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

from sqlalchemy import event, select

from .._engine.steps import Invoke
from ..effects.outcomes import printable
from ..stores.connect import open_store
from ..stores.schema import VERSION_TABLE, metadata, sagas
from ..stores.sqlite import SqliteStore
from ._clock import Clock, Waiting
from ._faults import Fault, Script

before_statement: ContextVar[Callable[[str], None] | None] = ContextVar("before_statement", default=None)

_DUE = select(sagas.c.uid, sagas.c.due, sagas.c.needs).where(sagas.c.due.is_not(None))


def _on_statement(connection: object, cursor: object, statement: str, *rest: object) -> None:
    if listener := before_statement.get():
        listener(statement)


def _skip_syncing(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous = OFF")


class Scratch:
    """The real SQLite store in a temporary folder. Emptying it is much quicker than making another."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="saga-test-", ignore_cleanup_errors=True)
        self._path = os.path.join(self._folder.name, "saga.db")
        self.url = f"sqlite:///{self._path}"
        store = open_store(self.url)
        assert isinstance(store, SqliteStore)
        self.store = store
        event.listen(store.engine, "connect", _skip_syncing)
        for engine in (store.engine, store.user_engine):
            event.listen(engine, "before_cursor_execute", _on_statement)
        store.prepare()

    def empty(self) -> None:
        """Clear the journal, and drop the tables that a test put beside it."""
        with closing(sqlite3.connect(self._path, isolation_level=None)) as connection:
            _skip_syncing(connection, None)
            listed = "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
            for kind, name in connection.execute(listed).fetchall():
                quoted = '"' + name.replace('"', '""') + '"'
                if name != VERSION_TABLE:
                    connection.execute(
                        f"DELETE FROM {quoted}" if name in metadata.tables else f"DROP {kind} IF EXISTS {quoted}"
                    )

    def close(self) -> None:
        self.store.close()
        self._folder.cleanup()


@dataclass
class Delayed:
    """A request whose sender has given up on it."""

    arrives: float
    name: str
    step: Invoke


class Stage:
    def __init__(self, scratch: Scratch, clock: Clock, script: Script, *, repeatable: bool = False) -> None:
        self.scratch, self.store, self.clock, self.script = scratch, scratch.store, clock, script
        self.store._clock = clock
        self.repeatable = repeatable
        prefix = "0" * 24 if repeatable else os.urandom(12).hex()  # keys decide the jitter of retries
        self.uids = map(f"{prefix}{{:08x}}".format, count(1))  # in order of age, though the clock stands still
        self.late_by: float | None = None
        self.waiting = Waiting()
        self.delayed: list[Delayed] = []
        self.refused: list[str] = []  # the keys of the calls that a fault failed
        self.crash: Fault | None = None
        self._began = clock()
        self._trace: list[tuple[float, str]] = []

    def log(self, text: str) -> None:
        self._trace.append((self.clock(), text))

    @property
    def trace(self) -> list[str]:
        return [f"{at - self._began:9.2f} s  {printable(text)}" for at, text in self._trace]

    def rows(self, query: Any) -> list[Any]:
        with self.store.connection() as connection:
            return list(connection.execute(query))

    def next_due(self, names: Collection[str], owned: Collection[str]) -> float | None:
        """When a worker that has these names is next needed."""
        rows = self.rows(_DUE)
        return min((due for uid, due, needs in rows if uid not in owned and needs in (None, *names)), default=None)
