"""A coordinator's threads and connections in one process, and the heartbeat that keeps its leases."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ._drivers import Drivers
from ._engine.core import loading
from ._engine.core.base_runtime import BaseRuntime
from ._engine.core.overdue import Overdue
from ._engine.core.steps import Flush, Procedure, Query
from ._engine.core.waiters import Waiters
from ._rules.state import SagaState
from ._threads import NoThread, start_thread
from ._worker import Worker
from .effects.contract import Contract
from .effects.signatures import Function
from .stores import forks
from .stores.errors import StoreError
from .stores.heads import Ask, Head
from .stores.journal import Journal
from .stores.shared_reads import SharedReads
from .stores.store import Store
from .stores.writer import Writer

log = logging.getLogger("saga")

_TICK = 0.05  # seconds between heartbeats: the longest that an outcome waits to be batched with another write
_IDLE_TICKS = 40


class Runtime(BaseRuntime):
    release_after = _TICK
    shares_its_loop = True  # the awaited calls of all the workflows that it runs are made on one event loop

    def __init__(
        self,
        store: Store,
        contracts: Mapping[str, Contract],
        lease: float,
        deps: Function | None,
        on_event: Function | None,
    ) -> None:
        super().__init__(store, contracts, lease, deps, on_event)
        self.background = False
        self._start_afresh()
        forks.in_child[self] = Runtime._after_fork

    def _start_afresh(self) -> None:
        self.writer = Writer(self.store)
        self.drivers = Drivers(self.writer, self)
        self._shared_reads = SharedReads(self.store, self._on_a_thread)
        self.worker: Worker | None = None
        self._lock = threading.Lock()
        self._beating = False
        self._delivery: Future[None] | None = None

    def _after_fork(self) -> None:
        """The parent's sagas stay the parent's. Its threads are gone, and may have left any lock held."""
        forks.inherited.append(dict(vars(self)))
        for execution in self.live.values():
            forks.inherited.append(execution.transactions)
            execution.disown_after_fork()
        self.live, self.kept, self.late, self.draining = {}, {}, deque(), False
        self.running, self.overdue, self.waiters = {}, Overdue(self.store.now), Waiters()
        self._start_afresh()

    def ensure_worker(self) -> None:
        """Start the background worker, if there should be one and this process has none."""
        if self.background and self.worker is None:
            with self._lock:
                self.worker = self.worker or Worker(self, self.drivers)

    def wake_worker(self, due: float) -> None:
        if self.worker and not self.draining:
            self.worker.wake_at(due)
        elif due <= self.store.now():
            self.store.wakeups.send()

    def read_heads(self, ask: Ask) -> Procedure[list[Head]]:
        shared = self._shared_reads
        found: list[Head] | None = yield Query(partial(shared.read, ask), start=partial(shared.start, ask))
        return (yield from super().read_heads(ask)) if found is None else found

    def _on_a_thread(self, work: Callable[[], None]) -> bool:
        with suppress(NoThread):
            self.drivers.threads.submit(work)
            return True
        return False

    def start_flush(self, journal: Journal) -> None:
        self.writer.submit(journal)

    def latest(self, id: str) -> Procedure[SagaState]:
        """Read a saga from the journal, after writing what this process has recorded of it."""
        for execution in [it for it in list(self.live.values()) if it.saga.id == id]:
            yield Flush(execution.journal)
        return (yield from loading.read_saga(self, id))

    def read_saga(self, id: str) -> SagaState:
        return self.drivers.run(self.latest(id))

    def ensure_heartbeat(self) -> None:
        """If it cannot be started, no call is sent, and each attempt at one tries again."""
        with self._lock:
            if not self._beating:
                with suppress(NoThread):
                    start_thread("saga-heartbeat", self._heartbeat)
                    self._beating = True
                self.lacks_heartbeat = not self._beating

    def _heartbeat(self) -> None:
        idle = 0
        while True:
            time.sleep(min(_TICK, self.lease / 6))
            with self._lock:
                idle = 0 if self.live or self.late or self.running or self.drivers.threads.has_kept else idle + 1
                if idle > _IDLE_TICKS:
                    self._beating = False
                    return
            try:
                self._renew()
            except Exception:
                log.exception("a heartbeat failed, and the next will try again")

    def _renew(self) -> None:
        now = self.store.now()
        for attempt in list(self.running):
            attempt.tick(now)
        for execution in self.tick(now):
            self.writer.submit(execution.journal)
        for execution in list(self.live.values()):
            for tx in execution.transactions.copy():
                if tx.wants_ping():
                    self.drivers.threads.submit_or_keep(tx.ping)
        self.drivers.threads.retry()
        if self.late and (self._delivery is None or self._delivery.done()):
            self._delivery = self._start_delivery()

    def _start_delivery(self) -> Future[None] | None:
        """With no thread to be had, this one does it: late evidence is what stops a second attempt."""
        with suppress(NoThread):
            return self.drivers.threads.submit(self._deliver_or_log)
        self._deliver_or_log()
        return None

    def _deliver_or_log(self) -> None:
        try:
            self.drivers.run(self.deliver_late())
        except Exception as error:
            log.warning("work in the background stopped: %s", error, exc_info=not isinstance(error, StoreError))

    def close(self, within: float) -> None:
        """Finish what workers have under way, write what is waiting, and disconnect."""
        self.drivers.finish_detached(within)
        if self.worker:
            self.worker.stop(within)
        for kept in self.kept.copy().values():
            kept.release()
        with suppress(StoreError):
            for execution in list(self.live.values()):
                self.writer.flush(execution.journal)
        for execution in list(self.live.values()):
            execution.abandon(StoreError("its coordinator was closed"))
            for tx in execution.transactions.copy():
                tx.close()
        try:
            if self._delivery:
                self._delivery.exception()
            self.drivers.run(self.deliver_late())
        except StoreError as error:
            log.error("outcomes of %d sagas could not be journaled, and must be found again: %s", len(self.late), error)
            self.late.clear()
        self.drivers.threads.close()
        self.writer.close()
