"""Makes the event loop give an async workflow the same course each time.

Which task gets a result first decides what the function does next. So results are handed over one at a time, that
order is journaled, and a replay follows it. Identical calls are told apart by the task that makes them.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakSet

from ._engine.core.variables import setting
from ._engine.session.call import Place
from ._engine.session.workflows import Run, RunStopped
from ._rules.transitions import OPEN

_HOPS = 16  # turns of the loop after each result, for it to pass through nested gathers and task groups
_POLL = 0.01
_LONGEST_HOLD = 0.25  # seconds


class _Task(NamedTuple):
    path: str  # such as 0.2.1: the second task of the third task of the function
    children: Iterator[int]


_task: ContextVar[_Task | None] = ContextVar("saga.task", default=None)
_wrapped: WeakSet[Any] = WeakSet()


def numbering_tasks() -> AbstractContextManager[None]:
    """For the function's own code. asyncio has no hook for a new task, so the loop's `create_task` is wrapped."""
    loop: Any = asyncio.get_running_loop()
    if loop not in _wrapped:
        _wrapped.add(loop)
        loop.create_task = partial(_create_task, loop.create_task)
    return setting(_task, _Task("0", count()))


def unnumbered() -> AbstractContextManager[None]:
    """For the engine and the tools, whose tasks are not made again in a replay."""
    return setting(_task, None)


def this_task() -> str | None:
    return task.path if (task := _task.get()) else None


def _create_task(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (parent := _task.get()) is None:
        return original(*args, **kwargs)
    with setting(_task, _Task(f"{parent.path}.{next(parent.children)}", count())):
        return original(*args, **kwargs)


class Loop(asyncio.SelectorEventLoop):
    """A function's own loop. Its clock can be held, so that no timeout fires over a call that is only replayed."""

    _lost = _held_from = _held_until = 0.0

    def time(self) -> float:
        now = time.monotonic()
        return now - self._lost - (min(now, self._held_until) - self._held_from)

    def hold(self, seconds: float) -> None:
        now = time.monotonic()
        self._lost += min(now, self._held_until) - self._held_from
        self._held_from, self._held_until = now, now + seconds


class Results:
    """Hands the results of one run's awaited calls to its tasks. It is used on the function's loop alone."""

    def __init__(self, run: Run) -> None:
        self._run, saga = run, run.execution.saga
        self._due = deque(saga.workflow.returned if saga.workflow else ())
        self._to_replay = {op.n for op in saga.ops if not (op.discarded or op.state in OPEN)}
        self._ready: dict[int, deque[asyncio.Future[None]]] = {}
        self._asked = 0  # calls that the engine has not answered yet
        self._in_order, self._moved_at = True, time.monotonic()
        self._poll: asyncio.TimerHandle | None = None
        self.are_passing = False  # the tasks are acting on the last result

    @contextmanager
    def asking(self) -> Iterator[None]:
        self._asked += 1
        self._keep_time()
        try:
            yield
        finally:
            self._asked -= 1
            self._moved_at = time.monotonic()
            asyncio.get_running_loop().call_soon(self._next)

    async def turn_of(self, place: Place) -> None:
        if place.op is None or place.op.discarded:
            return
        turn = asyncio.get_running_loop().create_future()
        self._ready.setdefault(place.op.n, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if turn in self._ready.get(place.op.n, ()):
                self._take(place.op.n, turn)
            raise

    def replayed(self, place: Place) -> None:
        if place.op:
            self._to_replay.discard(place.op.n)

    def _take(self, n: int, turn: asyncio.Future[None]) -> None:
        self._ready[n].remove(turn)
        if not self._ready[n]:
            del self._ready[n]

    def _keep_time(self) -> None:
        if isinstance(loop := asyncio.get_running_loop(), Loop):
            loop.hold(_LONGEST_HOLD if self._to_replay and (self._asked or self.are_passing) else 0.0)

    def _next(self) -> None:
        if self.are_passing:
            return
        if self._poll:
            self._poll.cancel()
        if self._ready and (n := self._whose_turn()) is not None:
            self._hand_over(n)
        elif self._ready:
            self._poll = asyncio.get_running_loop().call_later(_POLL, self._next)
            if self._asked:
                return  # the clock is not held again, or one slow call would stop it for good
        self._keep_time()

    def _whose_turn(self) -> int | None:
        """A result waits for those that came before it, and for the writes that were made without knowing it."""
        tasks, first = self._run.tasks, next(iter(self._ready))
        if tasks.are_stopped or not self._in_order:
            return first
        n, made = self._due[0] if self._due else (first, len(self._run.execution.saga.ops))
        skipped = tasks.skipped()
        if n in self._ready and not (skipped and skipped.n < made):
            return n
        if tasks.are_at_work:
            self._moved_at = time.monotonic()
        awaited = skipped if n in self._ready and skipped else self._run.execution.saga.ops[n]
        self._in_order = time.monotonic() - self._moved_at < tasks.patience(awaited)  # or else it has diverged
        return None if self._in_order else first

    def _hand_over(self, n: int) -> None:
        self._take(n, turn := self._ready[n][0])
        self._moved_at, self.are_passing = time.monotonic(), True
        self._pass(_HOPS)
        if turn.cancelled():
            return
        try:
            is_recorded = bool(self._due) and self._due[0][0] == n
            self._run.returning(n, is_recorded=is_recorded or not self._in_order)
        except RunStopped as stopped:
            return turn.set_exception(stopped)
        if is_recorded:
            self._due.popleft()
        turn.set_result(None)

    def _pass(self, hops: int) -> None:
        if hops:
            asyncio.get_running_loop().call_soon(self._pass, hops - 1)
        else:
            self.are_passing = False
            self._next()
