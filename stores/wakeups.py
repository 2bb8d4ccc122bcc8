"""Tells workers that a saga has become due. A wake-up carries nothing, and may be lost: polling finds everything."""

from __future__ import annotations

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, bindparam, null, select

from .errors import StoreError
from .schema import sagas

if TYPE_CHECKING:
    from .store import Store
    from .their_connections import Theirs

log = logging.getLogger("saga")

STOP_WITHIN = 1.0  # seconds. A thread that waits for a silent database is left to end by itself
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds before a listener that has failed tries again
_LOOK_EVERY = 0.02
_RECENT = 1.0  # seconds. A commit shows some time after its write to the log, since the disk is synced in between
_NEWEST_DUE = select(sagas.c.due).where(sagas.c.due <= bindparam("now"), ~sagas.c.held)
_NEWEST_DUE = _NEWEST_DUE.order_by(sagas.c.due.desc()).limit(1)


def try_thread(name: str, target: Callable[[], None]) -> threading.Thread | None:
    """None if the process can start no more."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    with suppress(RuntimeError, MemoryError):
        thread.start()
        return thread
    return None


class Listener(ABC):
    """Calls `wake` on a thread of its own, whenever a saga may have become due."""

    def __init__(self, store: Store, wake: Callable[[], object]) -> None:
        self._store, self.wake = store, wake
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Call this once the store is prepared. Calling it again does nothing, unless it got no thread."""
        self._thread = self._thread or try_thread("saga-listener", self._serve)

    def stop(self, within: float = STOP_WITHIN) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join(within)

    def _serve(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                return self._listen()
            except (StoreError, OSError) as error:
                log.debug("workers only poll, until they can listen again: %s", error)
            pause = _FIRST_PAUSE if time.monotonic() - began > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            if self._stopped.wait(pause):
                return None

    @abstractmethod
    def _listen(self) -> None:
        """Returns once it is stopped, or if it can never listen here."""


class _FileListener(Listener):
    """While SQLite's log is being written, it reads the end of the index of due rows. It takes no write lock."""

    def _listen(self) -> None:
        with self._store.connection() as connection:
            path = connection.exec_driver_sql("PRAGMA database_list").all()[0][2] + "-wal"  # with links resolved
        seen = None
        while not self._stopped.wait(_LOOK_EVERY):
            if time.time() - _written_at(path) < _RECENT:
                with self._store.connection() as connection:
                    newest = connection.scalar(_NEWEST_DUE, {"now": self._store.now()})
                if newest not in (None, seen):
                    self.wake()
                seen = newest


def _written_at(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:  # the last connection to close has removed it
        return 0.0


class Wakeups:
    """On SQLite nothing is sent, since a listener sees each commit in the file. `Notifications` is for PostgreSQL."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def listener(self, wake: Callable[[], object]) -> Listener:
        return _FileListener(self._store, wake)

    def send(self) -> None:
        """Wake the workers, for a change that has been committed. It neither waits nor fails."""

    def on_commit(self) -> ColumnElement[Any]:
        """For the `RETURNING` of a statement in the application's transaction, to wake the workers if that commits.

        The statement takes `parameters`, and what it returns here is for `returned`.
        """
        return null()

    def parameters(self, theirs: Theirs, *, is_due: bool) -> dict[str, Any]:
        return {}

    def returned(self, value: Any) -> None:
        """Take what `on_commit` came to."""

    def flush(self) -> None:
        """Before disconnecting: send what is waiting."""
