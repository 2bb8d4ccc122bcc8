"""Calls that are made side by side, kept in the order in which a model asked for them."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from .._engine.core.execution import INBOX_POLL
from .._engine.core.steps import Pause, Procedure, Signal


class Line:
    """A write waits for all that is ahead of it, and a read for the writes."""

    def __init__(self) -> None:
        self._lock, self._changed = threading.Lock(), Signal()
        self._writes: dict[Hashable, bool] = {}  # by ticket, in order

    def join(self, ticket: Hashable, *, writes: bool = True) -> bool:
        """Returns whether others are in the line."""
        with self._lock:
            self._writes[ticket] = writes
            return len(self._writes) > 1

    def leave(self, ticket: Hashable) -> None:
        if ticket in self._writes:
            with self._lock:
                self._writes.pop(ticket, None)
                self._changed.fire()

    def wait(self, ticket: Hashable) -> Procedure[None]:
        """A ticket that is not in the line does not wait."""
        while True:
            with self._lock:
                if ticket not in self._writes:
                    return
                seen, tickets = self._changed.count, list(self._writes)
                if not any(self._writes[ticket] or self._writes[it] for it in tickets[: tickets.index(ticket)]):
                    return
            yield Pause(INBOX_POLL, self._changed, seen, on_others=True)
