"""Group commit: write inline when idle, else join the next batch. One batch is in flight at a time."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from .errors import StoreError
from .fenced_write import Write
from .journal import Journal
from .store import Store

T = TypeVar("T")

PATIENCE = 10.0  # seconds for which a database that is down or busy is tried again
_BATCH_BYTES = 32 * 1024 * 1024


def retry_transient(work: Callable[[], T]) -> T:
    """Do something that is safe to repeat, through a short outage. A first try that hung still gets a second."""
    began, pause, first = time.monotonic(), 0.02, True
    while True:
        try:
            return work()
        except StoreError as error:
            if not error.transient or (not first and time.monotonic() - began + pause > PATIENCE):
                raise
        time.sleep(pause)
        pause, first = min(2 * pause, 0.5), False


def write_all(store: Store, journals: Iterable[Journal]) -> None:
    """Try once to make everything appended so far durable, or to learn that it is fenced out."""
    waiting = list(journals)
    while waiting:
        now, room = store.now(), _BATCH_BYTES
        # One write a saga. The answer names sagas, so a former owner's write would pass for its successor's.
        batch: dict[str, tuple[Journal, Write]] = {}
        journals, waiting = waiting, []
        for journal in journals:
            fits = room >= 0 and journal.id not in batch
            if not fits or (journal.in_doubt and not journal.fenced):
                waiting.append(journal)
            if fits and (write := journal.seal(now, store.rows.pack)):
                batch[journal.id] = journal, write
                room -= len(write.events or "")
        kept = store.write([write for _, write in batch.values()]) if batch else {}
        for journal, write in batch.values():
            journal.acknowledge(kept.get(write.uid))


class _Blocked:
    """A thread that waits for a batch."""

    __slots__ = ("done", "error")

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()


_Waiter = _Blocked | asyncio.Future[None] | None


class Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._queue: dict[Journal, list[_Waiter]] = {}
        self._busy = False
        self._wakeups = threading.Semaphore(0)  # released to make the thread take the next batch
        self._thread: threading.Thread | None = None

    def flush(self, journal: Journal) -> None:
        """Return once the journal is durable or fenced out."""
        waiter = None
        with self._lock:
            if self._busy:
                waiter = _Blocked()
                self._queue.setdefault(journal, []).append(waiter)
            self._busy = True
        if waiter is None:
            try:
                retry_transient(lambda: write_all(self._store, (journal,)))
            finally:
                with self._lock:
                    self._busy = bool(self._queue)
                    if self._busy:
                        self._wake_thread()
            return
        waiter.done.acquire()
        if waiter.error:
            raise waiter.error

    def submit(self, journal: Journal, future: asyncio.Future[None] | None = None) -> None:
        """Flush without blocking the calling thread."""
        with self._lock:
            self._queue.setdefault(journal, []).append(future)
            if not self._busy:
                self._busy = True
                self._wake_thread()

    def close(self) -> None:
        """Disconnect, between two batches."""
        while True:
            with self._lock:
                if not self._busy:
                    return self._store.close()
            time.sleep(0.005)

    def _wake_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="saga-writer", daemon=True)
            self._thread.start()
        self._wakeups.release()

    def _serve(self) -> None:
        while self._wakeups.acquire(timeout=5) or not self._retire():
            while batch := self._next_batch():
                self._answer(batch, self._write(list(batch)))

    def _retire(self) -> bool:
        with self._lock:
            if self._wakeups.acquire(blocking=False):
                return False
            self._thread = None
            return True

    def _next_batch(self) -> dict[Journal, list[_Waiter]]:
        with self._lock:
            batch, self._queue = self._queue, {}
            self._busy = bool(batch)
            return batch

    def _write(self, journals: list[Journal]) -> dict[Journal, Exception]:
        try:
            retry_transient(lambda: write_all(self._store, journals))
        except Exception as error:
            if len(journals) == 1 or (isinstance(error, StoreError) and error.transient):
                return dict.fromkeys(journals, error)
            # One bad row must not fail its batch.
            return {failed: why for journal in journals for failed, why in self._write([journal]).items()}
        return {}

    def _answer(self, batch: dict[Journal, list[_Waiter]], errors: dict[Journal, Exception]) -> None:
        loops: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[None], Exception | None]]] = {}
        for journal, waiters in batch.items():
            error = errors.get(journal)
            for waiter in waiters:
                if isinstance(waiter, _Blocked):
                    waiter.error = error
                    waiter.done.release()
                elif waiter is not None:
                    loops.setdefault(waiter.get_loop(), []).append((waiter, error))
        for loop, futures in loops.items():
            with suppress(RuntimeError):  # the loop was closed meanwhile
                loop.call_soon_threadsafe(_finish, futures)


def _finish(futures: list[tuple[asyncio.Future[None], Exception | None]]) -> None:
    for future, error in futures:
        if future.done():
            continue
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)
