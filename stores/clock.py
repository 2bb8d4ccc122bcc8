"""The journal's clock, as one process knows it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_CLOCK_ERROR = 0.25  # the longest round trip from which the database's clock is still read
_CLOCK_AGE = 10.0


class ServerClock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._read = 0.0
        self._round_trip = 0.0  # of that reading, which is at most so far ahead
        self._not_before = 0.0
        self._lock = threading.RLock()  # a finalizer may ask the time

    def now(self) -> float:
        with self._lock:
            return max(self._not_before, time.monotonic() + self._offset)

    def refresh(self, ask: Callable[[], float]) -> None:
        """Ask the server for its time, if that was not done lately."""
        if abs(time.time() - self._read) > _CLOCK_AGE:
            asked = time.monotonic()
            self.set(ask(), asked)

    def set(self, theirs: float, asked: float) -> None:
        # Counting from when we asked errs ahead, so a lease never looks longer here than it is.
        with self._lock:
            answered = time.monotonic()
            if self._read and answered - asked >= _CLOCK_ERROR:
                return
            # A quicker round trip reads earlier. Time then stands still until it has caught up, so that events stay in
            # order. A longer step back is the database's own, and is followed.
            offset = theirs - asked
            set_back = self._offset - offset > self._round_trip + _CLOCK_ERROR
            self._not_before = 0.0 if set_back else max(self._not_before, answered + self._offset)
            self._offset, self._round_trip, self._read = offset, answered - asked, time.time()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
