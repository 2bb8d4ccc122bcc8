"""Puts one response's calls in line. LangGraph runs them side by side, and does not say which it will leave out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from ..._agents.line import Line
from ..._engine.core.steps import Procedure, WouldBlock

T = TypeVar("T")

# Seconds. An earlier call that has not come by then was answered before a pause, or by middleware outside ours.
ARRIVES_WITHIN = 3.0


class Arrivals:
    def __init__(self, expect: Callable[[list[tuple[str, str]]], None], passed: Callable[[str], None]) -> None:
        self._expect, self._passed, self._lock = expect, passed, threading.Lock()
        self._order: list[str] = []
        self._arrived: set[str] = set()

    @contextmanager
    def arrive(self, call_id: str, response: list[tuple[str, str]]) -> Iterator[None]:
        """The call is under way. `response` has the id and the effect of each call that is still to be answered."""
        with self._lock:
            is_new = call_id not in self._arrived
            if is_new and call_id not in self._order and call_id in dict(response):
                waiting = [(id, effect) for id, effect in response if id not in self._arrived]
                self._order = [id for id, _ in waiting]
                self._expect(waiting)
            self._arrived.add(call_id)
            ahead = self._order[: self._order.index(call_id)] if is_new and call_id in self._order else []
            missing = [id for id in ahead if id not in self._arrived]
        timer = threading.Timer(ARRIVES_WITHIN, self._give_up, [missing])
        if missing:
            timer.daemon = True
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._passed(call_id)

    def _give_up(self, missing: list[str]) -> None:
        for call_id in missing:
            if call_id not in self._arrived:
                self._passed(call_id)


class Ungated:
    """The writes of one response in a sub-agent that has no middleware, and so no run to keep their order."""

    def __init__(self, writes: list[tuple[str, str]]) -> None:
        self._writes, self._line = writes, Line()
        self._arrivals = Arrivals(self._expect, self._line.leave)

    def _expect(self, writes: list[tuple[str, str]]) -> None:
        for call_id, _ in writes:
            self._line.join(call_id)

    def in_order(self, call_id: str, call: Procedure[T]) -> Procedure[T]:
        with self._arrivals.arrive(call_id, self._writes):
            with suppress(WouldBlock):
                yield from self._line.wait(call_id)
            return (yield from call)
