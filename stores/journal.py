"""An owner's end of one saga's history: the events not yet written, its fencing token and its lease."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence

from .clock import Clock
from .codec import dumps
from .fenced_write import InboxRow, Write
from .if_free import IfFree
from .store import Event

RENEW_AT = 2 / 3  # of the lease still left. Until then a write leaves `due`, and so its index, alone
_FORESEEN_WITHIN = 0.25  # seconds, after which an intent that was written ahead and not acted on is taken back


class Journal:
    __slots__ = (
        "_ahead",
        "_applied",
        "_buffer",
        "_clock",
        "_met",
        "_offset",
        "_resent",
        "_sealed",
        "_sealed_events",
        "_sealed_to",
        "appended",
        "attached",
        "due",
        "durable",
        "epoch",
        "fenced",
        "foreseen",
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
        self.appended = self.durable = 0  # counts of the changes to write
        self.inbox_size = self.inbox_read = 0  # rows known to be in the inbox, and rows taken in
        self.inbox_checked = 0.0  # how recent the last word on the inbox is
        self.state, self.needs_attention = "open", False
        self.due: float | None = None
        self.needs: str | None = None
        self._applied: dict[int, str] = {}
        self._buffer: list[Event] = []
        self._sealed: Write | None = None
        self._sealed_events: list[Event] = []
        self._sealed_to, self._resent = 0, False
        self.attached: tuple[IfFree, ...] = ()  # each needs a write
        self._ahead: Sequence[Event] = ()  # may have been written as the next row, and have not all been recorded
        self.foreseen: Sequence[Event] = ()  # those, if they were, and nothing else has been recorded since
        self._met = 0  # how many of them have been

    def append(self, event: Event) -> None:
        """The caller holds `lock`."""
        if self.foreseen:
            if event == self.foreseen[self._met]:
                self._met += 1
                if self._met == len(self.foreseen):
                    self.seq, self._ahead, self.foreseen, self._met = self.seq + 1, (), (), 0
                return
            self._take_back()
        self._buffer.append(event)
        self.appended += 1

    def stamp_as_foreseen(self, event: Event) -> None:
        """If this is the event that was written ahead, give it the time that it has there."""
        written = self.foreseen[self._met]
        if {**event, **{name: written[name] for name in ("t", "clock") if name in written}} == written:
            event.update(written)

    def _take_back(self) -> None:
        """Have the next write replace the row that was written ahead."""
        self._buffer += self.foreseen[: self._met]
        self.foreseen, self._met = (), 0
        self.appended += 1

    def attach(self, work: IfFree) -> IfFree:
        """Send this with the next write that has room. Returns what will have the answer. The caller holds `lock`."""
        if self.foreseen:
            self._take_back()
        self.appended += 1
        if not (self.attached and self.attached[-1].absorb(work)):
            work.after = self.appended
            self.attached += (work,)
        return self.attached[-1]

    @property
    def has_attached(self) -> bool:
        return bool(self.attached or (self._sealed and self._sealed.if_free))

    def applied(self, seq: int, row: list[Event]) -> None:
        """Have the next write refused unless this inbox row is still there. The caller holds `lock`."""
        if isinstance(row, InboxRow):  # otherwise it came with the claim, which would be lost with it
            self._applied[seq] = row.text

    def release_lease(self, due: float | None, needs: str | None) -> None:
        """Give up the lease with the next write. The caller holds `lock`."""
        if self.foreseen:
            self._take_back()
        self.held, self.due, self.needs = False, due, needs
        self.appended += 1

    def unwritten(self) -> list[Event]:
        return self._sealed_events + self._buffer

    def unfulfilled(self) -> list[Event]:
        """What the history may have, though it was never acted on."""
        work = self._sealed and self._sealed.if_free
        return [*self._ahead, *(work.foreseen if work and work.row else ())]

    def wants_write(self, now: float) -> bool:
        if self.foreseen and now > self.inbox_checked + _FORESEEN_WITHIN:
            with self.lock:
                if self.foreseen:
                    self._take_back()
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
            self._resent = self._sealed is not None
            if self._sealed is None and self.wants_write(now):
                work, self.attached = self.attached[0] if self.attached else None, self.attached[1:]
                events, held, due, needs = self._buffer, self.held or bool(self.attached), self.due, self.needs
                if held:
                    due = self.lease_time(now) + self.lease if self._ageing(now) else self.until
                if work and work.release and self.held and not self.attached:
                    held, work.lease_end, (due, needs) = False, due, work.release
                if work and work.foreseen and work.after == self.appended:
                    work.row = pack(work.foreseen)
                replaces = bool(self._ahead) and self.durable < self.appended
                row = pack(events) if events or replaces else None
                self.write_no += 1
                self._sealed = Write(
                    self.id, self.uid, self.epoch, self.state, self.needs_attention, held, due, needs, self.inbox_read,
                    now, self.write_no, self.seq + (row is not None), row, self._applied or None, replaces, work,
                )  # fmt: skip
                self._sealed_events, self._buffer, self._applied = events, [], {}
                self._sealed_to = self.appended - len(self.attached)
            return None if self.fenced else self._sealed

    @property
    def is_released(self) -> bool:
        """Whether its last acknowledged write gave up the lease."""
        return bool(self.seq) and not self.until

    @property
    def in_doubt(self) -> bool:
        return self._sealed is not None

    @property
    def needs_another_write(self) -> bool:
        """Before the next write is sealed: whether that one cannot have all that was appended."""
        return self._sealed is not None or len(self.attached) > 1

    def acknowledge(self, inbox_size: int | None) -> None:
        """Take the database's answer to the sealed write: the size of the inbox, or None if it was fenced out."""
        with self.lock:
            write = self._sealed
            if inbox_size is None or write is None:
                self.fenced = True
                return
            self.seq, self.inbox_checked = max(write.seq, self.seq), write.updated
            self.inbox_size = max(inbox_size, self.inbox_size)
            self.until = (write.due or 0.0) if write.held else 0.0
            self.durable, self._sealed, self._sealed_events = self._sealed_to, None, []
            if write.replaces:
                self._ahead = ()
            if write.if_free:
                self._answered(write.if_free, was_read=inbox_size == write.mail)

    def _answered(self, work: IfFree, *, was_read: bool) -> None:
        if work.release and work.lease_end is not None:
            if work.done:
                self.held, (self.due, self.needs) = False, work.release
            else:
                self.until = work.lease_end
        if work.row and work.done and was_read:
            self._ahead = work.foreseen
            self.foreseen = work.foreseen if work.after == self.appended else ()
        elif work.row and self._resent:  # an earlier try may have written it, or may yet
            self._ahead = work.foreseen
            self._take_back()
