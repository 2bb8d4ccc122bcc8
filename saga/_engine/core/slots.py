"""The queue for database transactions. Each takes a slot before it takes a thread or a connection.

The oldest saga goes first, so a saga's second call or second attempt does not wait behind a burst. Two rules keep those
that have a slot from waiting for those that need one:

- A saga with physical backout keeps its slot until it is decided. Such sagas leave a quarter of the slots to others.
- A transaction that is begun inside another goes ahead of the queue, and has a few slots in reserve.

One effect leaves an eighth of the slots to the others, in case its calls hang.
"""

from __future__ import annotations

import heapq
import inspect
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol

from ...stores import forks
from ...stores.store import Store

DEFAULT_LIMIT = 16
_RESERVE = (0, 2, 3, 4)  # slots beyond the limit, by depth of nesting. Each level leaves one for the next

_inside: ContextVar[Slot | None] = ContextVar("saga.slot", default=None)


class Holder(Protocol):
    @property
    def orphaned(self) -> bool:
        """Whether its saga is no longer this process's, so that it can never commit."""

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Slot:
    """One transaction's place in the queue, and then its right to a connection."""

    def __init__(self, slots: Slots, holder: Holder, effect: str | None) -> None:
        outer = _inside.get()
        self.slots, self.thread = slots, threading.get_ident()
        self.holder: Holder | None = holder  # None once it is released
        self.depth: int = min(outer.depth + 1, len(_RESERVE) - 1) if outer and outer in slots.held else 0
        self.effect = effect  # None for a whole saga
        self.long = effect is None and not self.depth
        self.granted = self.reaped = False

    def enter(self) -> None:
        """From here on, and until it is released, the caller's transactions are nested in this one."""
        _inside.set(self)

    def around(self, fn: Callable[[], Any]) -> Any:
        """Call a function whose transactions are nested in this one."""
        token = _inside.set(self)
        try:
            value = fn()
        finally:
            _inside.reset(token)
        return self._awaiting(value) if inspect.iscoroutine(value) else value

    async def _awaiting(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        token = _inside.set(self)
        try:
            return await coroutine
        finally:
            with suppress(ValueError):  # a coroutine that is collected unfinished ends in another context
                _inside.reset(token)


class Slots:
    """One coordinator's, in one process. No method blocks or does I/O."""

    def __init__(self, store: Store, limit: int = DEFAULT_LIMIT) -> None:
        if type(limit) is not int or limit < 1:
            raise ValueError(f"max_transactions must be a whole number above zero, not {limit!r:.80}")
        self.limit = 1 if store.engine.dialect.name == "sqlite" else limit  # a file has one write lock
        self.long_limit = max(self.limit * 3 // 4, 1)
        self._effect_limit = self.limit - self.limit // 8
        self._start_afresh()
        forks.in_child[self] = Slots._start_afresh

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()  # the collector may close a transaction anywhere
        self.held: dict[Slot, None] = {}
        self._queues: dict[tuple[int, str | None], list[tuple[int, str, int, Slot]]] = {}  # heaps, by depth and effect
        self._arrivals = itertools.count()
        self._by_thread = Counter[int]()
        self._ended = Counter[str | None]()

    def request(self, holder: Holder, uid: str, effect: str | None) -> Slot:
        slot = Slot(self, holder, effect)
        with self._lock:
            self._by_thread[slot.thread] += 1
            queue = self._queues.setdefault((slot.depth, effect), [])
            heapq.heappush(queue, (-slot.depth, uid, next(self._arrivals), slot))
        self._grant(asking=slot)
        return slot

    def release(self, slot: Slot) -> None:
        """Give a slot back, or leave the queue. It may be repeated."""
        with self._lock:
            if slot.holder is None:
                return
            slot.holder = None
            self._by_thread[slot.thread] -= 1
            if self._by_thread[slot.thread] <= 0:
                del self._by_thread[slot.thread]
            if slot in self.held:
                del self.held[slot]
                self._ended[slot.effect] += 1
        self._grant()

    def _grant(self, asking: Slot | None = None) -> None:
        granted = []
        with self._lock:
            while ready := [queue for queue in list(self._queues.values()) if self._head_fits(queue)]:
                slot = heapq.heappop(min(ready, key=lambda queue: queue[0]))[-1]
                self.held[slot], slot.granted = None, True
                granted.append(slot)
        for slot in granted:
            if slot is not asking and (holder := slot.holder):
                holder.wake()

    def _head_fits(self, queue: list[tuple[int, str, int, Slot]]) -> bool:
        while queue and queue[0][-1].holder is None:
            heapq.heappop(queue)
        if queue and not queue[0][-1].long and all(slot.long for slot in list(self.held)):
            return True  # even with a limit of 1, as a physical saga may be waiting for this one's locks
        if not queue or len(self.held) >= self.limit + _RESERVE[queue[0][-1].depth]:
            return False
        return not self._has_its_share(queue[0][-1])

    def _has_its_share(self, waiter: Slot) -> bool:
        taken = sum(slot.effect == waiter.effect and not slot.depth for slot in list(self.held))
        return not waiter.depth and taken >= (self.long_limit if waiter.long else self._effect_limit)

    def progress(self, slot: Slot) -> int:
        """A number that changes whenever a transaction ends whose slot this one could have."""
        return self._ended[slot.effect] if self._has_its_share(slot) else self._ended.total()

    def shares_thread(self, slot: Slot) -> bool:
        """Whether blocking its thread would stop another that holds a slot or waits for one, as on an event loop."""
        return self._by_thread[slot.thread] > 1

    def orphan(self) -> Holder | None:
        """A holder to close, since its own caller may not notice for a long time. Each is given once."""
        with self._lock:
            for slot in list(self.held):
                if not slot.reaped and (holder := slot.holder) and holder.orphaned:
                    slot.reaped = True
                    return holder
        return None
