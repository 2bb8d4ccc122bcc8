"""An owner's end of one saga's history: the events not yet written, its fencing token and its lease."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from .clock import Clock
from .codec import dumps
from .fenced_write import InboxRow, Write
from .store import Event

RENEW_AT = 2 / 3  # of the lease still left. Until then a write leaves `due`, and so its index, alone


class Journal:
    __slots__ = (
        "_applied",
        "_buffer",
        "_clock",
        "_offset",
        "_sealed",
        "_sealed_events",
        "appended",
        "due",
        "durable",
        "epoch",
        "fenced",
        "held",
        "id",
        "inbox_checked",
        "inbox_read",
        "inbox_size",
        "lease",
        "lock",
        "needs",
        "needs_attention",
        "seq",
        "state",
        "uid",
        "until",
        "write_no",
    )  # fmt: skip

    def __init__(
        self,
        id: str,
        uid: str,
        lease: float,
        epoch: int = 1,
        seq: int = 0,
        until: float = 0.0,
        clock: Clock | None = None,
    ) -> None:
        self.id, self.uid, self.lease, self.epoch, self.seq = id, uid, lease, epoch, seq
        self.lock = threading.RLock()
        self._clock = clock
        self._offset = -math.inf  # the furthest that the journal's clock has been ahead of the steady one
        # The end of the lease, as the database last acknowledged it. The clock may have been set back since a claim.
        self.until = min(until, self.lease_time(clock.now()) + lease) if until and clock else until
        self.held = True
        self.write_no = 0
        self.fenced = False  # someone else owns the saga
        self.appended = self.durable = 0  # counts of events
        self.inbox_size = self.inbox_read = 0  # rows known to be in the inbox, and rows taken in
        self.inbox_checked = 0.0  # how recent the last word on the inbox is
        self.state, self.needs_attention = "open", False
        self.due: float | None = None
        self.needs: str | None = None
        self._applied: dict[int, str] = {}
        self._buffer: list[Event] = []
        self._sealed: Write | None = None
        self._sealed_events: list[Event] = []

    def append(self, event: Event) -> None:
        """The caller holds `lock`."""
        self._buffer.append(event)
        self.appended += 1

    def applied(self, seq: int, row: list[Event]) -> None:
        """Have the next write refused unless this inbox row is still there. The caller holds `lock`."""
        if isinstance(row, InboxRow):  # otherwise it came with the claim, which would be lost with it
            self._applied[seq] = row.text

    def release_lease(self, due: float | None, needs: str | None) -> None:
        """Give up the lease with the next write. The caller holds `lock`."""
        self.held, self.due, self.needs = False, due, needs
        self.appended += 1

    def unwritten(self) -> list[Event]:
        return self._sealed_events + self._buffer

    def wants_write(self, now: float) -> bool:
        return not self.fenced and (self.durable < self.appended or (self.held and self._ageing(now)))

    def _ageing(self, now: float) -> bool:
        return self.lease_left(now) < self.lease * RENEW_AT

    def lease_left(self, now: float) -> float:
        return self.until - self.lease_time(now)

    def lease_time(self, now: float) -> float:
        """The journal's time, leaving out its steps back under this lease, which would stretch the lease."""
        if self._clock is None:
            return now
        steady = self._clock.machine.steady()
        if now - steady >= self._offset:
            self._offset = now - steady
            return now
        return steady + self._offset

    def seal(self, now: float, pack: Callable[[list[Event]], str] = dumps) -> Write | None:
        """The next write. One that was not acknowledged is sent again unchanged, since it may have committed."""
        with self.lock:
            if self._sealed is None and self.wants_write(now):
                events = self._buffer
                due = self.due
                if self.held:
                    due = self.lease_time(now) + self.lease if self._ageing(now) else self.until
                self.write_no += 1
                self._sealed = Write(
                    self.id, self.uid, self.epoch, self.state, self.needs_attention, self.held, due, self.needs,
                    self.inbox_read, now, self.write_no, self.seq + bool(events), pack(events) if events else None,
                    self._applied or None,
                )  # fmt: skip
                self._sealed_events, self._buffer, self._applied = events, [], {}
            return None if self.fenced else self._sealed

    @property
    def in_doubt(self) -> bool:
        return self._sealed is not None

    def acknowledge(self, inbox_size: int | None) -> None:
        """Take the database's answer to the sealed write: the size of the inbox, or None if it was fenced out."""
        with self.lock:
            write = self._sealed
            if inbox_size is None or write is None:
                self.fenced = True
                return
            self.seq, self.inbox_checked = write.seq, write.updated
            self.inbox_size = max(inbox_size, self.inbox_size)
            self.until = (write.due or 0.0) if write.held else 0.0
            self.durable += len(self._sealed_events) + (not write.held)
            self._sealed, self._sealed_events = None, []
