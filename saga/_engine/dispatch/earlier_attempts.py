"""Works out `Earlier` for a call, from the journal and this machine's clocks."""

from __future__ import annotations

from ..._rules import elapsed
from ..._rules.resolution import rests_on_timer
from ..._rules.stamps import ClockReading, Stamp
from ..._rules.state import Leg
from ...effects.contract import Action
from ...effects.earlier import Earlier
from ..core import stamping
from ..core.execution import Execution


def of(execution: Execution, action: Action | None, leg: Leg) -> Earlier:
    """For a leg whose effect has been sent at least once."""
    now, stamp = execution.now(), Stamp()
    reading = stamping.add_reading(stamp, execution.runtime.store.clock)
    most = now - leg.first_sent if leg.attempts else 0.0
    if reading and leg.first_moment:
        most = max(most, elapsed.most_between(leg.first_moment, elapsed.Moment(now, reading)))
    attempts = leg.op.do.attempts
    landed = [it for it in attempts if not it.unsent] or attempts[:1]
    least = min(0.0 if it.ended is None else now - max(it.ended, it.runs_until) for it in landed)
    if reading and landed[-1].sent:
        least = min(least, _by_own_clocks(landed[-1].sent.clock, reading))
    on_timer = action is not None and rests_on_timer(execution.saga, leg, action, now)
    return Earlier(leg.in_doubt, max(most, 0.0), max(least, 0.0), on_timer)


def _by_own_clocks(then: ClockReading, now: ClockReading) -> float:
    """The time between two readings, which a step forward of the journal's clock does not lengthen."""
    return now["steady"] - then["steady"] if then["id"] == now["id"] else now["wall"] - then["wall"]
