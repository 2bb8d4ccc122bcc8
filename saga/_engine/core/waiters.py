"""The calls of one process that wait for each resource. Only the first looks at the queue, so its length is no cost."""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count

from .steps import Signal

_arrivals = count()


@dataclass(slots=True, eq=False)
class Waiter:
    queue: str
    ticket: int
    uid: str
    wake: Signal
    suspected: bool = False  # it may be in a deadlock, and is to look
    arrival: int = field(default_factory=_arrivals.__next__)


def _place(waiter: Waiter) -> tuple[int, int]:
    return waiter.ticket, waiter.arrival


class Waiters:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # the collector can end a wait anywhere
        self._by_queue: dict[str, list[Waiter]] = {}
        self._by_saga: dict[str, list[Waiter]] = {}

    def add(self, waiter: Waiter) -> None:
        with self._lock:
            insort(self._by_queue.setdefault(waiter.queue, []), waiter, key=_place)
            self._by_saga.setdefault(waiter.uid, []).append(waiter)

    def remove(self, waiter: Waiter) -> None:
        """If it was the first, wake the next."""
        with self._lock:
            if waiter not in (ours := self._by_saga.get(waiter.uid, [])):
                return
            ours.remove(waiter)
            if not ours:
                del self._by_saga[waiter.uid]
            line = self._by_queue[waiter.queue]
            del line[at := bisect_left(line, _place(waiter), key=_place)]
            if not line:
                del self._by_queue[waiter.queue]
            elif at == 0:
                line[0].wake.fire()

    def of(self, uids: Collection[str]) -> list[Waiter]:
        with self._lock:
            return [waiter for uid in uids for waiter in self._by_saga.get(uid, ())]

    def crowd_around(self, waiter: Waiter) -> int:
        """How many wait here with it, or 0 if it is the first."""
        with self._lock:
            line = self._by_queue.get(waiter.queue)
            return len(line) if line and line[0] is not waiter else 0
