"""Finds the sagas that are due, and works on many of them at once."""

from __future__ import annotations

import heapq
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar

from ._drivers import Drivers
from ._engine.core.base_runtime import BaseRuntime
from ._engine.core.execution import Execution
from ._engine.core.steps import Procedure
from ._engine.dispatch import settle
from .stores.errors import LaterSchema, StoreError
from .stores.store import Stored
from .stores.writer import retry_transient

log = logging.getLogger("saga")

CONCURRENCY = 64
POLL = 1.0  # seconds between an idle worker's polls of the database
_RECOVER_LINGER = 1.0

in_background = ContextVar("in_background", default=True)


@contextmanager
def no_background_workers() -> Iterator[None]:
    """Coordinators made here start no worker. A command that imports an application decides what runs."""
    token = in_background.set(False)
    try:
        yield
    finally:
        in_background.reset(token)


def work_on(runtime: BaseRuntime, stored: Stored, linger: float) -> Procedure[None]:
    yield from settle.work(Execution.take_over(runtime, stored), linger)


def recover(runtime: BaseRuntime, drivers: Drivers) -> int:
    """Work on every saga that is due now, and return how many there were."""
    retry_transient(runtime.store.prepare)
    drivers.run(runtime.deliver_late())
    drivers.run(runtime.sweep_variables())
    by, count, more = runtime.store.now(), 0, True
    running: set[Future[None]] = set()
    while more or running:
        if more and (room := CONCURRENCY - len(running)):
            claimed = retry_transient(lambda: runtime.store.claim_due(by, runtime.lease, room, runtime.names))
            count, more = count + len(claimed), bool(claimed)
            if len(claimed) == 1 and not running:  # alone, it can run in the caller's thread
                drivers.run(work_on(runtime, claimed[0], _RECOVER_LINGER))
            else:
                running.update(drivers.start(work_on(runtime, stored, _RECOVER_LINGER)) for stored in claimed)
        if running and not (more and len(running) < CONCURRENCY):
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                if isinstance(error := future.exception(), StoreError):
                    raise error
    return count


class Worker:
    """Polling alone finds everything. A wake-up from this process only makes it sooner."""

    def __init__(self, runtime: BaseRuntime, drivers: Drivers, concurrency: int = CONCURRENCY) -> None:
        self._runtime, self._drivers, self._concurrency = runtime, drivers, concurrency
        self._changed = threading.Condition()
        self._alarms: list[float] = []
        self._running: set[Future[None]] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="saga-worker", daemon=True)
        self._thread.start()

    def wake_at(self, due: float) -> None:
        if due < self._runtime.store.now() + POLL:
            with self._changed:
                heapq.heappush(self._alarms, due)
                self._changed.notify_all()

    def drain(self) -> None:
        """Claim nothing and start no call. Each lease is released as soon as its saga's calls in flight have ended."""
        self._runtime.draining = True
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def stop(self, within: float) -> bool:
        """Take no more work, and wait for what is under way. Returns whether all of it ended."""
        deadline = time.monotonic() + within
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join(within)
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())

    def _serve(self) -> None:
        runtime, last_error = self._runtime, None
        for room in self._rounds():
            try:
                claimed = runtime.store.claim_due(runtime.store.now(), runtime.lease, room, runtime.names)
            except LaterSchema as error:
                log.error("the worker has stopped: %s", error)
                runtime.outdated = error
                return
            except Exception as error:
                if str(error) != last_error:
                    log.warning("the worker keeps trying: %s", error, exc_info=not isinstance(error, StoreError))
                last_error = str(error)
                continue
            last_error = None
            if runtime.variables.sweep_is_due():
                self._drivers.start(runtime.sweep_variables())
            for stored in claimed:
                future = self._drivers.start(work_on(runtime, stored, settle.LINGER))
                self._running.add(future)
                future.add_done_callback(self._finished)
            if len(claimed) == room:
                self.wake_at(0.0)

    def _finished(self, future: Future[None]) -> None:
        with self._changed:
            self._running.discard(future)
            self._changed.notify_all()

    def _rounds(self) -> Iterator[int]:
        """Yields how many sagas there is room for, each time that a poll or a wake-up is due."""
        now, next_poll = self._runtime.store.now, 0.0
        while True:
            with self._changed:
                while not self._stopping:
                    room = self._concurrency - len(self._running)
                    seconds = min(next_poll - time.monotonic(), self._alarms[0] - now() if self._alarms else POLL)
                    if room and seconds <= 0:
                        break
                    self._changed.wait(seconds if room else None)
                else:
                    return
                while self._alarms and self._alarms[0] <= now():
                    heapq.heappop(self._alarms)
            next_poll = time.monotonic() + min(POLL, self._runtime.lease / 2)
            yield room
