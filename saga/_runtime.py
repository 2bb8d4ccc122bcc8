"""A coordinator's threads and connections in one process, and the heartbeat that keeps its leases."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from ._drivers import Drivers
from ._engine.host import Host
from ._worker import Worker
from .effects.contract import Contract
from .effects.outcomes import SagaError
from .effects.signatures import Function
from .stores import forks
from .stores.errors import StoreError
from .stores.store import Store
from .stores.writer import Writer

log = logging.getLogger("saga")

_TICK = 0.05  # the longest that an outcome waits for a write to ride with
_IDLE_TICKS = 40


class Runtime(Host):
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
        self.drivers = Drivers(self.writer)
        self.worker: Worker | None = None
        self._lock = threading.Lock()
        self._keeping = False
        self._delivery: Future[None] | None = None

    def _after_fork(self) -> None:
        """The parent's sagas stay the parent's. Its threads are gone, and may have left any lock held."""
        forks.inherited.append(dict(vars(self)))
        for run in self.live.values():
            run.lock = run.journal.lock = threading.RLock()
            run.closed = run.lost = run.journal.fenced = True
            forks.inherited.append(run.transactions)
            run.physical, run.transactions = None, []
            run.failure = SagaError(
                f"saga {run.saga.id!r} belongs to the process that this one was forked from, so nothing was sent or"
                " decided here. Call its effects there, or open another saga"
            )
        self.live, self.late, self.draining = {}, deque(), False
        self._start_afresh()

    def wake(self) -> None:
        """Start the background worker, if there should be one and this process has none."""
        if self.background and self.worker is None:
            with self._lock:
                self.worker = self.worker or Worker(self, self.drivers)

    def nudge(self, due: float) -> None:
        if self.worker:
            self.worker.nudge(due)

    def keep(self) -> None:
        with self._lock:
            start, self._keeping = not self._keeping, True
        if start:
            threading.Thread(target=self._heartbeat, name="saga-heartbeat", daemon=True).start()

    def _heartbeat(self) -> None:
        idle = 0
        while True:
            time.sleep(min(_TICK, self.lease / 6))
            with self._lock:
                idle = 0 if self.live or self.late else idle + 1
                if idle > _IDLE_TICKS:
                    self._keeping = False
                    return
            now = self.store.now()
            for run in list(self.live.values()):
                if run.journal.fenced:
                    run.abandon()
                elif run.journal.wants_write(now):
                    self.writer.submit(run.journal)
                elif run.closed and not run.letting_go:
                    run.forget()
                for tx in run.transactions.copy():
                    if tx.wants_ping():
                        self.drivers.threads.submit(tx.ping)
            if self.late and (self._delivery is None or self._delivery.done()):
                self._delivery = self.drivers.start(self.deliver_late())

    def close(self, within: float) -> None:
        """Finish what workers have under way, write what is waiting, and disconnect."""
        if self.worker:
            self.worker.stop(within)
        with suppress(StoreError):
            for run in list(self.live.values()):
                self.writer.flush(run.journal)
        for run in list(self.live.values()):
            run.abandon(StoreError("its coordinator was closed"))
            for tx in run.transactions.copy():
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
