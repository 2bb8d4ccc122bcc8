"""A clock that moves only when it is told to, and the callers who wait on it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._engine.core.execution import Execution
from .._engine.core.steps import Pause, Signal
from ..effects.durations import Duration, seconds


class Clock:
    """Call it for the time, in seconds since the epoch. Give it to a fake service that has delays of its own."""

    def __init__(self, now: float | None = None) -> None:
        self._now = float(int(time.time())) if now is None else now

    def __call__(self) -> float:
        return self._now

    def sleep(self, duration: Duration) -> None:
        """Move on at once. No worker runs meanwhile, as one does in `TestCoordinator.advance`."""
        self._now += seconds(duration, "duration")

    def _reach(self, when: float) -> None:
        self._now = max(self._now, when)


_callers: ContextVar[tuple[object, ...]] = ContextVar("callers", default=())  # the procedures that this code is under
_blocks: ContextVar[tuple[Execution, ...]] = ContextVar("blocks", default=())  # and the sagas that it has entered


class Owned(dict[str, Execution]):
    """A process's live sagas. It notes in whose context each was taken."""

    def __setitem__(self, uid: str, execution: Execution) -> None:
        super().__setitem__(uid, execution)
        _blocks.set((*(it for it in _blocks.get() if it.owned), execution))


@dataclass(eq=False)
class Sleeper:
    step: Pause
    until: float
    holds_up: tuple[Any, ...]

    def is_due(self, now: float) -> bool:
        return now >= self.until or self.step.signal.count != self.step.seen


class Waiting:
    """Time may jump only while everyone waits: each procedure under way, and the block of each open saga."""

    def __init__(self) -> None:
        self.changed = Signal()
        self._lock = threading.Lock()
        self._working: set[object] = set()
        self._sleepers: set[Sleeper] = set()

    @contextmanager
    def working(self) -> Iterator[None]:
        token = _callers.set((*_callers.get(), caller := object()))
        with self._lock:
            self._working.add(caller)
        try:
            yield
        finally:
            with self._lock:
                self._working.discard(caller)
            self.changed.fire()
            if _callers.get()[-1:] == (caller,):  # a coroutine that is collected unfinished ends in another context
                _callers.reset(token)

    @contextmanager
    def sleeping(self, step: Pause, until: float) -> Iterator[Sleeper]:
        sleeper = Sleeper(step, until, (*_callers.get(), *_blocks.get(), step.signal))
        with self._lock:
            self._sleepers.add(sleeper)
        step.signal.waiters.append(self.changed.fire)
        self.changed.fire()
        try:
            yield sleeper
        finally:
            step.signal.waiters.remove(self.changed.fire)
            with self._lock:
                self._sleepers.discard(sleeper)

    def next_stop(
        self, sleeper: Sleeper, executions: Collection[Execution], now: float, *, regardless: bool
    ) -> float | None:
        """If everyone waits: until when. The sleeper then counts as working, so nobody else moves the clock."""
        with self._lock:
            waiting = {held for it in self._sleepers for held in it.holds_up}
            blocks = all(
                not execution.owned or execution in waiting or execution.changed in waiting for execution in executions
            )
            until = min(it.until for it in self._sleepers)
            idle = blocks and self._working <= waiting and until < math.inf
            if any(it.is_due(now) for it in self._sleepers) or not (idle or regardless):
                return None
            self._sleepers.discard(sleeper)
            return until
