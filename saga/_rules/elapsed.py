"""How much time has really passed, when the journal's clock can jump and each process reads it with an error.

An event whose time a guarantee rests on carries a `ClockReading` beside its `t`. Two bounds follow from those:

- The *least* time since an attempt ended decides whether `Absent` counts. One steady clock must have measured it.
- The *most* time since a first attempt or an approval decides whether a key or that approval is still good. It is the
  longest that any clock shows.

Events without a reading, from a virtual clock or an earlier release, are judged by `t` alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .events import JournalEvent, Outcome, Sent
from .stamps import ClockReading

if TYPE_CHECKING:
    from .evidence import Attempt
    from .state import Leg, SagaState

# Where no machine probes twice, as with a job that gets a new one for each run, no steady clock spans the wait. It is
# then made again on the journal's clock, this many times in all. A step forward can cut only one of them short.
WAITS = 3

TIMED = frozenset(("sent", "outcome", "claimed", "released", "commit_requested"))


class Moment(NamedTuple):
    t: float
    clock: ClockReading


def needs_reading(saga: SagaState, event: JournalEvent) -> bool:
    """Whether a later decision may rest on when an owner's event happened. Its kind is one of `TIMED`."""
    if event["e"] == "outcome":
        leg = None if event["is"] in ("done", "partial", "rejected") else saga.leg_of(event)
        return leg is not None and leg.first_moment is not None
    if event["e"] == "sent":
        op = saga.ops[event["op"]]
        expires = event.get("key_life", True) is not True or op.is_hold or op.approved_at is not None
        return expires or "settles_within" in event
    if event["e"] == "commit_requested":
        return bool(saga.holds)
    return bool(saga.open or saga.approvals or saga.holds)


def observe(saga: SagaState, event: JournalEvent) -> None:
    """Take in an event's reading, before the event itself is applied."""
    now = Moment(event["t"], event["clock"])
    if event["e"] == "claimed" or event["e"] == "released":
        lapsed = event.get("lapsed") if event["e"] == "claimed" else None
        for leg in saga.open:
            _restate(leg, now)
            for attempt in leg.attempts:
                if attempt.ended is None and attempt.sent and lapsed is not None:
                    _lapsed(attempt, attempt.sent, lapsed)
                _seen_ended(attempt, now.clock)
        for op in (*saga.approvals, *saga.holds):
            _restate(op.do, now)
    elif event["e"] == "commit_requested":
        for op in saga.holds:
            _restate(op.do, now)
    elif event["e"] == "approved":
        if about := saga.leg_of(event):
            about.op.approved_at = now, event["until"] - now.t
    elif (event["e"] == "sent" or event["e"] == "outcome") and "mail" not in event and (about := saga.leg_of(event)):
        _restate(about, now)
        for attempt in about.attempts:
            if attempt.ended is not None:
                _seen_ended(attempt, now.clock)


# The most time that has passed.


def _restate(leg: Leg, now: Moment) -> None:
    """If the journal's clock has been set back, move the times that are compared with it back too."""
    op = leg.op
    if leg.first_moment:
        leg.first_sent = min(leg.first_sent, now.t - most_between(leg.first_moment, now))
    if op.approved_at:
        given, life = op.approved_at
        op.approval = op.approval._replace(until=min(op.approval.until, now.t - most_between(given, now) + life))


def most_between(then: Moment, now: Moment) -> float:
    """Only the journal's clock is sure to count a suspend, and only another clock can show that it was set back."""
    by_journal = now.t - then.t
    if then.clock["id"] == now.clock["id"]:
        return max(by_journal, now.clock["steady"] - then.clock["steady"])
    return max(by_journal + then.clock["error"], now.clock["wall"] - then.clock["wall"])


# The least time that has passed.


def sent(leg: Leg, attempt: Attempt, event: Sent) -> None:
    if leg.absent_from or leg.waited_on:
        _wait_anew(leg)
    if "clock" in event:
        attempt.sent = Moment(event["t"], event["clock"])
        leg.first_moment = leg.first_moment or attempt.sent


def replied(leg: Leg, attempt: Attempt, event: Outcome) -> None:
    """An attempt has ended, or its former owner says that it has not. What was known of its end is void."""
    if attempt.sent is None:
        return
    _wait_anew(leg)
    attempt.ended_by = {}
    span = event.get("still_running")
    attempt.may_run_on = max(attempt.sent.clock["lease"], span) if span else 0.0
    if "clock" in event and attempt.ended is not None:
        _seen_ended(attempt, event["clock"])


def _wait_anew(leg: Leg) -> None:
    leg.absent_from, leg.waited_on = 0.0, frozenset()


def _lapsed(attempt: Attempt, sent: Moment, lapsed: float) -> None:
    """An attempt is taken to end with its owner's lease, which may only look lapsed.

    An owner reckons its lease on a clock that is never set back, so on its own machine the true end is known.
    """
    attempt.may_run_on = max(attempt.may_run_on, sent.clock["lease"])
    attempt.ended_by = {sent.clock["id"]: sent.clock["steady"] + max(lapsed, attempt.runs_until) - sent.t}


def _seen_ended(attempt: Attempt, clock: ClockReading) -> None:
    at = clock["steady"] + attempt.may_run_on
    attempt.ended_by = {**attempt.ended_by, clock["id"]: min(at, attempt.ended_by.get(clock["id"], at))}


def waited(leg: Leg, event: Outcome, bound: float, counts_from: float) -> bool:
    """Whether an `Absent` that counts by the journal's clock truly does. If not, note when to ask again."""
    if "clock" not in event or "began" not in event["clock"]:
        return True
    clock = event["clock"]
    attempts = [attempt for attempt in leg.attempts if attempt.open] or leg.attempts[-1:]
    ends = [attempt.ended_by.get(clock["id"], clock["steady"]) for attempt in attempts if attempt.sent]
    if not ends or (left := max(ends) + bound - clock["began"]) <= 0:
        return True
    if event["began"] - clock["error"] >= counts_from:
        leg.waited_on |= {clock["id"]}
    if len(leg.waited_on) >= WAITS:
        return True
    leg.absent_from = event["t"] + max(left - (clock["steady"] - clock["began"]), 0.0)
    return False
