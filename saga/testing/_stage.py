"""What outlives a crash: the journal's file, the clock, the requests on their way and the trace."""

from __future__ import annotations

import os
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from sqlalchemy import event

from .._engine.core.steps import Invoke
from ..effects.outcomes import printable
from ..stores import needs
from ..stores.connect import open_store
from ..stores.schema import VERSION_TABLE, metadata
from ..stores.sqlite import SqliteStore
from ._clock import Clock, Waiting
from ._faults import Fault, Script

before_statement: ContextVar[Callable[[str], None] | None] = ContextVar("before_statement", default=None)


class Head(NamedTuple):
    id: str
    uid: str
    state: str
    needs_attention: bool
    due: float | None
    needs: str | None


_HEADS = f"SELECT {', '.join(Head._fields)} FROM saga_sagas WHERE NOT pruned ORDER BY uid"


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
        self._side = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        self._lock = threading.Lock()
        _skip_syncing(self._side, None)

    def empty(self) -> None:
        """Clear the journal, and drop the tables that a test put beside it."""
        listed = "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        for kind, name in self._side.execute(listed).fetchall():
            it = '"' + name.replace('"', '""') + '"'
            if name != VERSION_TABLE:
                self._side.execute(f"DELETE FROM {it}" if name in metadata.tables else f"DROP {kind} IF EXISTS {it}")

    def heads(self) -> list[Head]:
        """Oldest first."""
        with self._lock:
            return [Head(*row) for row in self._side.execute(_HEADS)]

    def close(self) -> None:
        self._side.close()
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
        self.store.run_on(clock)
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

    def next_due(self, names: Collection[str], token: str, owned: Collection[str]) -> float | None:
        """When a worker that has these names is next needed."""
        free = [it for it in self.scratch.heads() if it.uid not in owned and needs.met(it.needs, names, token)]
        return min((it.due for it in free if it.due is not None), default=None)
