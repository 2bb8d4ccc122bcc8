"""Group commit: write inline when idle, else join the next batch. One batch is in flight at a time."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from . import losses
from .errors import StoreError
from .fenced_write import HELD_UP, Write
from .journal import Journal
from .store import Store
from .transaction import refuse_deadlock

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE = 10.0  # seconds for which a database that is down or busy is tried again
_BATCH_BYTES = 32 * 1024 * 1024
_LONGEST_PAUSE = 0.5  # seconds between tries of a write that is held up
_IDLE_LIFE = 5.0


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


def retried(work: Callable[P, T]) -> Callable[P, T]:
    """`retry_transient` as a decorator, for one step of a job that is too long to begin again."""
    return wraps(work)(lambda *args, **kwargs: retry_transient(partial(work, *args, **kwargs)))


def write_all(store: Store, journals: Iterable[Journal]) -> list[Journal]:
    """Try once to make everything appended so far durable, or to learn that it is fenced out.

    Returns the journals that another transaction holds up, for which that is still to do.
    """
    waiting, held_up = list(journals), []
    while waiting:
        now, room = store.now(), _BATCH_BYTES
        # One write a saga. The answer names sagas, so a former owner's write would pass for its successor's.
        batch: dict[str, tuple[Journal, Write]] = {}
        journals, waiting = waiting, []
        for journal in journals:
            fits = room >= 0 and journal.id not in batch
            if not fits or (journal.needs_another_write and not journal.fenced):
                waiting.append(journal)
            if fits and (write := journal.seal(now, store.rows.pack)):
                batch[journal.id] = journal, write
                room -= len(write.events or "")
        kept = store.write([write for _, write in batch.values()]) if batch else {}
        for journal, write in batch.values():
            answer = kept.get(write.uid)
            if answer is None and not journal.is_released:  # anything may have become of a saga since its release
                answer = losses.refused(store, write)
            if answer != HELD_UP:
                journal.acknowledge(answer)
            else:
                held_up.append(journal)
                waiting = [other for other in waiting if other is not journal]
    return held_up


class _Blocked:
    """A thread that waits for a batch."""

    __slots__ = ("done", "error")

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()


_Waiter = _Blocked | asyncio.Future[None] | None
_Batch = dict[Journal, list[_Waiter]]


@dataclass(slots=True)
class _HeldUp:
    since: float
    retry_at: float


class Writer:
    """A journal that another transaction holds up stays in the queue, and is tried again by itself, between batches."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: _Batch = {}
        self._held_up: dict[Journal, _HeldUp] = {}
        self._busy = False  # a thread is writing
        self._serving = False  # the writer's own thread exists

    def flush(self, journal: Journal) -> None:
        """Return once the journal is durable or fenced out."""
        if journal.durable < journal.appended:
            refuse_deadlock(self._store)
        inline = False
        try:  # an interruption can come between any two calls, and must not leave every later write waiting
            with self._lock:
                inline = not (self._busy or journal in self._held_up or len(self._queue) > len(self._held_up))
                self._busy |= inline
            if inline and not retry_transient(lambda: write_all(self._store, (journal,))):
                return
        finally:
            if inline:
                self._busy = False
                if self._queue:  # a journal that is queued later finds it not busy
                    with self._lock:
                        self._changed.notify()
                    self._attend()
        self.submit(journal, waiter := _Blocked())
        while not waiter.done.acquire(timeout=1):
            self._attend()  # there may be no thread to try it again
        if waiter.error:
            raise waiter.error

    def submit(self, journal: Journal, waiter: _Waiter = None) -> None:
        """Flush without blocking the calling thread."""
        with self._lock:
            waiters = self._queue.setdefault(journal, [])
            if waiter is not None:
                waiters.append(waiter)
        self._attend()

    def close(self) -> None:
        """Disconnect, between two batches."""
        while True:
            with self._lock:
                if not self._busy and not (self._serving and len(self._queue) > len(self._held_up)):
                    return self._store.close()
            time.sleep(0.005)

    def _attend(self) -> None:
        """Have the queue written, unless whoever is writing will see to that. With no thread to be had, write it."""
        if not self._queue:
            return
        with self._lock:
            if self._busy:
                return
            if self._serving:
                return self._changed.notify()
            with suppress(RuntimeError, MemoryError):
                threading.Thread(target=self._serve, name="saga-writer", daemon=True).start()
                self._serving = True
                return
        self._drain()

    def _serve(self) -> None:
        while self._await_work():
            self._drain()

    def _await_work(self) -> bool:
        """False when there has been none for a while, and the thread is to end."""
        retire_at = time.monotonic() + _IDLE_LIFE
        with self._lock:
            while self._busy or len(self._queue) == len(self._held_up):
                wake_at = min((it.retry_at for it in self._held_up.values()), default=retire_at)
                if (seconds := wake_at - time.monotonic()) > 0 or (self._busy and self._queue):
                    self._changed.wait(seconds if seconds > 0 else None)
                else:
                    self._serving = bool(self._queue)
                    return self._serving
            return True

    def _drain(self) -> None:
        """Write all that is queued, and with each batch one journal that was held up, if it is due."""
        while True:
            with self._lock:
                if self._busy:
                    return
                now, held_up = time.monotonic(), self._held_up
                fresh = [journal for journal in self._queue if journal not in held_up]
                due = [journal for journal, it in held_up.items() if it.retry_at <= now]
                groups = fresh, sorted(due, key=lambda journal: held_up[journal].retry_at)[:1]
                if not (batches := [{it: self._queue.pop(it) for it in group} for group in groups if group]):
                    return
                self._busy = True
            try:
                for batch in batches:
                    self._write_and_answer(batch)
            finally:
                with self._lock:
                    self._busy = False
                    self._changed.notify()

    def _write_and_answer(self, batch: _Batch) -> None:
        held_up: list[Journal] = []
        errors = self._write(list(batch), held_up)
        with self._lock:
            now = time.monotonic()
            for journal in held_up:
                since = self._held_up[journal].since if journal in self._held_up else now
                if now - since > max(journal.lease, PATIENCE):
                    errors[journal] = StoreError(
                        f"another transaction has held its row or its id for {now - since:.0f} s, as one does that"
                        " has enqueued the id. End that transaction",
                        transient=True,
                    )
                else:
                    self._held_up[journal] = _HeldUp(since, now + min((now - since) / 2, _LONGEST_PAUSE))
                    self._queue.setdefault(journal, []).extend(batch.pop(journal))
            if self._held_up:
                self._held_up = {journal: it for journal, it in self._held_up.items() if journal not in batch}
        self._answer(batch, errors)

    def _write(self, journals: list[Journal], held_up: list[Journal]) -> dict[Journal, Exception]:
        try:
            held_up += retry_transient(lambda: write_all(self._store, journals))
        except Exception as error:
            if len(journals) == 1 or (isinstance(error, StoreError) and error.transient):
                return dict.fromkeys(journals, error)
            # One bad row must not fail its batch.
            return {failed: why for journal in journals for failed, why in self._write([journal], held_up).items()}
        return {}

    def _answer(self, batch: _Batch, errors: dict[Journal, Exception]) -> None:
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
