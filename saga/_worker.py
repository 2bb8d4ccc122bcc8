"""Finds the sagas that are due, and works on many of them at once."""

from __future__ import annotations

import heapq
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from ._drivers import Drivers
from ._engine.core.base_runtime import BaseRuntime
from ._engine.core.execution import Execution
from ._engine.core.worker_slots import Slot, WorkerSlots
from ._engine.dispatch import settle
from ._threads import NoThread, start_thread
from .stores import due
from .stores.errors import LaterSchema, StoreError
from .stores.store import Stored
from .stores.writer import retry_transient

log = logging.getLogger("saga")
_random = random.Random()  # not the application's, which may be seeded

CONCURRENCY = 64
POLL = 1.0  # seconds between an idle worker's polls of the database
_LEAST_GAP, _BURST_GAP, _LONGEST_GAP = 0.01, 0.025, 0.25  # seconds between two claims that wake-ups ask for
_RECOVER_LINGER = 1.0
_MOST_SET_ASIDE = 100_000  # that are remembered. Others meet their deadlines only once their effect has room
_STUCK_AFTER = 120.0  # seconds: longer than a poll of a database that does not answer
_STALL_CHECK = 0.25  # seconds between looks at whether a full worker's passes have stalled

in_background = ContextVar("in_background", default=True)


@contextmanager
def no_background_workers() -> Iterator[None]:
    """Coordinators made here start no worker. A command that imports an application decides what runs."""
    token = in_background.set(False)
    try:
        yield
    finally:
        in_background.reset(token)


class _Passes:
    """Claims due sagas as there is room for them, and makes a pass over each on a thread of its own."""

    def __init__(self, runtime: BaseRuntime, drivers: Drivers, concurrency: int, linger: float) -> None:
        self._runtime, self._drivers, self._linger = runtime, drivers, linger
        self.slots = WorkerSlots(concurrency)
        self.ended: Callable[[Stored, Slot, BaseException | None], None] = lambda *_: None

    def claim(self, by: float) -> tuple[list[tuple[Stored, Slot]], bool]:
        """Also whether more may be due. A saga that was set aside for a crowded effect is taken only if it has room."""
        runtime, room, crowded = self._runtime, self.slots.room(), self.slots.crowded()
        others = [name for name in runtime.names if name not in crowded]
        for effect, most in [*_random.sample(list(crowded.items()), len(crowded)), (None, room)]:
            if limit := min(most, room):
                names = [*others, effect] if effect else others
                if claimed := runtime.claim_due(by, limit, names):
                    more = len(claimed) == limit or bool(crowded)
                    return [(stored, self.slots.take(by, effect)) for stored in claimed], more
        return [], False

    def start(self, stored: Stored, slot: Slot) -> bool:
        """False if there is no thread for it."""
        try:
            self._drivers.threads.submit(partial(self.run, stored, slot))
        except NoThread:
            return False
        return True

    def run(self, stored: Stored, slot: Slot, *, only_release: bool = False) -> None:
        error = None
        try:
            execution = Execution.take_over(self._runtime, stored)
            execution.slot = slot
            self._drivers.run(settle.release(execution) if only_release else settle.work(execution, self._linger))
            if (left := execution.journal).needs and left.due is not None and left.due <= execution.now():
                self._runtime.store.wakeups.send()  # another worker may have the code, or the room
        except BaseException as raised:
            error = raised
            if not isinstance(raised, Exception):
                raise
            log.warning("work in the background stopped: %s", raised, exc_info=not isinstance(raised, StoreError))
        finally:
            with self.slots.changed:
                self.ended(stored, slot, error)
                self.slots.give_back(slot)


def recover(runtime: BaseRuntime, drivers: Drivers) -> int:
    """Work on every saga that is due now, and return how many there were."""
    retry_transient(runtime.store.prepare)
    drivers.run(runtime.deliver_late())
    drivers.run(runtime.sweep_variables())
    passes, by, seen = _Passes(runtime, drivers, CONCURRENCY, _RECOVER_LINGER), runtime.store.now(), set[str]()
    slots, errors = passes.slots, list[BaseException]()

    def ended(stored: Stored, slot: Slot, error: BaseException | None) -> None:
        errors.extend([error] if isinstance(error, StoreError) else [])

    passes.ended = ended
    while True:
        with slots.changed:
            while not (errors or slots.room()):
                slots.changed.wait(_STALL_CHECK)
            under_way = len(slots)
        if errors:
            raise errors[0]
        claimed, _ = retry_transient(partial(passes.claim, by))
        seen.update(stored.uid for stored, _ in claimed)
        if len(claimed) == 1 and not under_way:  # alone, it can run in the caller's thread
            stored, slot = claimed[0]
            slots.give_back(slot)
            execution = Execution.take_over(runtime, stored)
            execution.slot = slot
            drivers.run(settle.work(execution, _RECOVER_LINGER))
            continue
        for stored, slot in claimed:
            if not passes.start(stored, slot):
                passes.run(stored, slot)
        if not (claimed or under_way):
            return len(seen)
        with slots.changed:
            if not claimed and len(slots) == under_way:
                slots.changed.wait(POLL)


class Worker:
    """Polling alone finds everything. An alarm from this process, or a wake-up from any, only makes it sooner.

    Wake-ups that come within a gap share one claim. The gap grows each time that one finds nothing, so of many idle
    workers one stays quick, and the others seldom race it.
    """

    def __init__(self, runtime: BaseRuntime, drivers: Drivers, concurrency: int = CONCURRENCY) -> None:
        self._runtime, self._drivers = runtime, drivers
        self._passes = _Passes(runtime, drivers, concurrency, settle.LINGER)
        self._passes.ended = self._ended
        self._slots = self._passes.slots
        self._changed = self._slots.changed
        self._alarms: list[float] = []
        self._set_aside: dict[str, float] = {}  # by uid: when to look at it again, though its effect has no room
        self._next_poll = self._next_look = 0.0
        self._gap, self._woken_round_at = _LEAST_GAP, -math.inf
        self._woken = self._stopping = False
        self._listener = runtime.store.wakeups.listener(self._wake)
        self._turned_at = time.monotonic()
        self.polled_at: float | None = None  # on the monotonic clock: when it last asked the journal for work
        self._thread = start_thread("saga-worker", self._serve)

    def wake_at(self, at: float) -> None:
        if at < self._runtime.store.now() + POLL:
            with self._changed:
                heapq.heappush(self._alarms, at)
                self._changed.notify_all()

    def _wake(self) -> None:
        if not self._woken:
            with self._changed:
                self._woken = True
                self._changed.notify_all()

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    def alive(self) -> bool:
        """Whether its loop has turned lately. It turns while the worker is full, and while the journal is down."""
        return not self.ended and time.monotonic() - self._turned_at < _STUCK_AFTER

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
        self._listener.stop(0.0)
        self._thread.join(within)
        with self._changed:
            return self._changed.wait_for(lambda: not self._slots, deadline - time.monotonic())

    def _serve(self) -> None:
        try:
            self._make_rounds()
        finally:
            self._listener.stop()

    def _make_rounds(self) -> None:
        last_error = None
        while self._await_round():
            try:
                self._round()
            except LaterSchema as error:
                log.error("the worker has stopped: %s", error)
                self._runtime.outdated = error
                return
            except Exception as error:
                if str(error) != last_error:
                    expected = isinstance(error, StoreError | NoThread)
                    log.warning("the worker keeps trying: %s", error, exc_info=not expected)
                if last_error is None:  # after a restart, the first try finds only that its connection is dead
                    self._wake()
                last_error = str(error)
                if isinstance(error, NoThread):
                    with self._changed:
                        self._changed.wait_for(lambda: self._stopping, POLL)
            else:
                last_error = None

    def _round(self) -> None:
        runtime, was_woken = self._runtime, self._woken
        if was_woken:
            self._woken, self._woken_round_at = False, time.monotonic()
        self._drivers.threads.retry()
        if runtime.live or runtime.late or runtime.running:
            runtime.ensure_heartbeat()
        if runtime.variables.sweep_is_due():
            self._drivers.start(runtime.sweep_variables())
        if self._set_aside:
            self._look_again()
        claimed, more = self._passes.claim(runtime.store.now())
        self.polled_at = time.monotonic()
        self._start(claimed)
        self._listener.start()
        if claimed:
            self._gap = _LEAST_GAP if len(claimed) == 1 else _BURST_GAP
        elif was_woken:
            self._gap = min(4 * self._gap, _LONGEST_GAP)
        if more:
            self.wake_at(0.0)
        elif self._set_aside and not self._slots:  # other workers have taken them
            with self._changed:
                self._set_aside.clear()

    def _start(self, claimed: list[tuple[Stored, Slot]]) -> None:
        """A saga that gets no thread is released at once, for a worker that has one."""
        unstarted = [it for it in claimed if not self._passes.start(*it)]
        for stored, slot in unstarted:
            self._passes.run(stored, slot, only_release=True)
        if unstarted:
            raise NoThread("this process cannot start a thread")

    def _look_again(self) -> None:
        """Claim the sagas that were set aside and have something else to do by now."""
        store, now = self._runtime.store, self._runtime.store.now()
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _STALL_CHECK
        with self._changed:
            uids = [uid for uid, at in self._set_aside.items() if at <= now][: self._slots.room()]
        for uid in uids:
            row = due.of(store, uid)
            stored = store.claim(row.id, self._runtime.lease) if row and row.needs and not row.held else None
            with self._changed:
                self._set_aside.pop(uid, None)
            if stored:
                self._start([(stored, self._slots.take(now, None))])

    def _ended(self, stored: Stored, slot: Slot, error: BaseException | None) -> None:
        self._set_aside.pop(stored.uid, None)
        if slot.waits_for and slot.look_again < math.inf and len(self._set_aside) < _MOST_SET_ASIDE:
            self._set_aside[stored.uid] = slot.look_again
        if time.monotonic() >= slot.stalls_at:  # others may have been set aside for its effect
            heapq.heappush(self._alarms, 0.0)

    def _await_round(self) -> bool:
        """Wait until there is room, and a poll or a wake-up is due. False once the worker is stopping."""
        now = self._runtime.store.now
        with self._changed:
            while not self._stopping:
                self._turned_at, room = time.monotonic(), self._slots.room()
                seconds = min(self._next_poll - time.monotonic(), self._alarms[0] - now() if self._alarms else POLL)
                if self._woken:
                    seconds = min(seconds, self._woken_round_at + self._gap - time.monotonic())
                if room and seconds <= 0:
                    while self._alarms and self._alarms[0] <= now():
                        heapq.heappop(self._alarms)
                    self._next_poll = time.monotonic() + min(POLL, self._runtime.lease / 2)
                    return True
                self._changed.wait(seconds if room else _STALL_CHECK)
            return False
