"""The journal's clock, as one process knows it, beside the machine's steady clock, which cannot jump."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

_SLOW = 0.25  # seconds: a longer round trip says little of the database's clock, and a smaller change is no step
_CLOCK_AGE = 10.0


@cache
def _steady_id() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        offsets = Path("/proc/self/timens_offsets")  # a container may shift its monotonic clock
        return hashlib.sha256(boot + (offsets.read_bytes() if offsets.exists() else b"")).hexdigest()[:12]
    except OSError:
        return os.urandom(6).hex()  # it is not known to be shared with any other process, but for forks of this one


class Machine:
    """The clocks of the host."""

    @property
    def id(self) -> str | None:
        """Readings of `steady` can be compared if they were made under one id. None if `wall` cannot jump either."""
        return _steady_id()

    def wall(self) -> float:
        return time.time()

    def steady(self) -> float:
        """It may stand still while the host is suspended, so it shows the least time that has passed."""
        return time.monotonic()

    def offset(self) -> float:
        return self.wall() - self.steady()


class VirtualMachine(Machine):
    """Time that a test moves, and so is true by definition."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now

    @property
    def id(self) -> None:
        return None

    def wall(self) -> float:
        return self._now()

    steady = wall

    def offset(self) -> float:
        return 0.0


class Clock:
    """The clock of a journal on this machine: its wall clock."""

    # Of `now` from the steady clock: before any step forward, and at the last look. Then when a step was last seen.
    _offsets: tuple[float, float, float]

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or Machine()
        self._trust(self.machine.offset())

    def now(self) -> float:
        return self.machine.wall()

    def error(self) -> float:
        """How far ahead of the journal's clock `now` may be. It is never behind."""
        return 0.0

    def lapsed_by(self, lease: float) -> float:
        """The latest end of a lease that has really run out.

        A step forward makes every lease look lapsed, so it is left out until live owners have had a `lease` to renew.
        """
        now, steady = self.now(), self.machine.steady()
        offset = now - steady
        trusted, latest, since = self._offsets
        if offset > latest + _SLOW:
            since = steady
        if offset <= trusted + _SLOW or steady - since >= lease:
            self._trust(offset)
            return now
        self._offsets = trusted, offset, since
        return steady + trusted

    def _trust(self, offset: float) -> None:
        self._offsets = offset, offset, 0.0


class Deadline:
    """When a caller's wait ends, on the journal's clock. It moves with a step of that clock, so the wait is as long."""

    __slots__ = ("_at", "_clock", "_offset")

    def __init__(self, clock: Clock, at: float) -> None:
        self._clock, self._at, self._offset = clock, at, clock.now() - clock.machine.steady()

    @property
    def at(self) -> float:
        step = self._clock.now() - self._clock.machine.steady() - self._offset
        return self._at + step if abs(step) > _SLOW else self._at


class ServerClock(Clock):
    """A database server's clock. Between two readings of it, time goes by on the steady clock."""

    def __init__(self, machine: Machine | None = None) -> None:
        super().__init__(machine)
        self._offset = self.machine.offset()
        self._read: float | None = None  # on the wall clock, which shows a suspend
        self._round_trip = 0.0  # of that reading, which is at most so far ahead
        self._not_before = 0.0
        self._lock = threading.RLock()  # a finalizer may ask the time

    def now(self) -> float:
        with self._lock:
            return max(self._not_before, self.machine.steady() + self._offset)

    def error(self) -> float:
        with self._lock:
            return self._round_trip + max(self._not_before - self.machine.steady() - self._offset, 0.0)

    def refresh(self, ask: Callable[[], float]) -> None:
        """Ask the server for its time, if that was not done lately. A slow answer is asked for once more."""
        if self._read is not None and abs(self.machine.wall() - self._read) <= _CLOCK_AGE:
            return
        asked, theirs = self.machine.steady(), ask()
        if self.machine.steady() - asked >= _SLOW:
            asked, theirs = self.machine.steady(), ask()
        self.set(theirs, asked)

    def set(self, theirs: float, asked: float) -> None:
        """Take a reading that the server made at some moment since `asked`, which is on the steady clock."""
        with self._lock:
            # Counting from when we asked errs ahead, so a lease never looks longer here than it is.
            answered = self.machine.steady()
            offset, round_trip = theirs - asked, answered - asked
            set_back = offset < self._offset - self._round_trip - _SLOW
            set_forward = offset - round_trip > self._offset
            first, self._read = self._read is None, self.machine.wall()
            if first:
                self._trust(offset)
            elif round_trip >= max(_SLOW, self._round_trip) and not (set_back or set_forward):
                return
            # A quicker round trip reads earlier. Time then stands still until it has caught up, so that events stay in
            # order. A longer step back is the database's own, and is followed.
            self._not_before = 0.0 if first or set_back else max(self._not_before, answered + self._offset)
            self._offset, self._round_trip = offset, round_trip

    def after_fork(self) -> None:
        self._lock = threading.RLock()
