"""Keeps the journal told of attempts that run on with no owner waiting for them.

The end of a lease is otherwise taken for the end of its attempts. So the process in which one runs says for how long to
take it as running, and says so again in good time. If the process dies, that time runs out and the saga goes on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._rules.fold import outcome_event
from ..._rules.state import Leg
from ..._rules.transitions import NO_REPLY, SETTLED

if TYPE_CHECKING:
    from .execution import Execution

_OF_ITS_AGE = 0.25  # or one lease, if that is longer: so an attempt that hangs for a day adds about 100 events
SHORTEST = 3.0  # seconds. A post takes a transaction of its own, so it can be slower than the renewal of a lease


class RunningAttempt:
    """It is in `runtime.running` until its tool returns. Its saga's lock orders what is said of it."""

    __slots__ = ("_began", "_execution", "_leg", "_number", "_renew_at", "_renew_by", "_steady")

    def __init__(self, execution: Execution, leg: Leg, number: int) -> None:
        self._execution, self._leg, self._number = execution, leg, number
        self._steady = execution.runtime.store.clock.machine.steady
        self._began = self._steady()
        self._renew_at: float | None = None  # once it has been said to be running
        self._renew_by = 0.0  # the same on the steady clock, in case the journal's is set back
        execution.runtime.running[self] = None

    def end(self) -> None:
        with self._execution.lock:
            self._execution.runtime.running.pop(self, None)

    def span(self) -> float:
        """For how many more seconds to take it as running. The caller journals that."""
        steady = self._steady()
        seconds = round(max(self._execution.runtime.lease, SHORTEST, (steady - self._began) * _OF_ITS_AGE), 3)
        self._renew_at, self._renew_by = self._execution.now() + seconds / 3, steady + seconds / 3
        return seconds

    def tick(self, now: float) -> None:
        """One heartbeat. While its owner waits for it, the lease speaks for it."""
        execution = self._execution
        if self._renew_at is None:
            if execution.may_record:
                return
        elif now < self._renew_at and self._steady() < self._renew_by:
            return
        self._report()

    def hold_back(self, undo: Leg) -> None:
        """Another attempt has succeeded. If this one is at the same call, it could still land after the undo."""
        if self._leg is undo.op.do and self._renew_at is None:
            self._report()

    def _report(self) -> None:
        execution = self._execution
        with execution.lock:
            if execution.saga.state in SETTLED and not self._leg.is_open:
                self.end()
            elif self in execution.runtime.running:
                event = outcome_event(self._leg, {"attempt": self._number}, {"is": NO_REPLY})
                event["reason"], event["still_running"] = "it is still running", self.span()
                execution.record_outcome(self._leg, event, urgent=False)
