"""What to do next about one open outside call. An unknown outcome is resolved, never guessed."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..effects.contract import SAFE_SHARE, Action, Retry
from .events import JournalEvent
from .evidence import absent_at, is_unbounded
from .fold import leg_event
from .jitter import jitter
from .state import Leg, SagaState
from .transitions import MoveKind, SagaPhase

AT_ONCE_ATTEMPTS = 5
WORKER_ATTEMPTS = 25
OPEN_TOO_LONG = 24 * 3600.0
_SHORTEST_PAUSE = 0.001
# Once a leg's attempts are spent, each pause is at least this share of its time in trouble, up to so many seconds.
_SLOW_SHARE = 0.05
_SLOWEST = 1800.0

_NOT_THROUGH = "no attempt has got through yet. It is still being tried, and this clears once one does"
_OVERTAKES = "it waits for an attempt at what it undoes, which is still running. This clears once that ends"
_NO_PROBE = "it has no probe, and cannot be safely sent again"
_FAILED = (
    "an error does not prove that nothing happened. If this one does, declare it with refuses=, or in a contract file"
    " with no_effect"
)
_UNBOUNDED = (
    "after such a reply, not finding it proves nothing. It is still being probed. Ask the service, and give a verdict"
)
_UNFINISHED = (
    "it has no probe to follow it. Attach one with probe_by, or if that reply means done, say so with classify="
)


@dataclass(slots=True)
class Move:
    """What to do about a leg, no sooner than `at`. The moves `await` and `check` are about the saga's `decision`."""

    kind: MoveKind
    leg: Leg
    at: float
    revision: int
    phase: SagaPhase
    group: tuple[Leg, ...] = ()  # all that are to be sent in one database transaction

    @property
    def calls(self) -> str | None:
        """The effect whose code it runs, if any."""
        return self.leg.op.effect if self.kind in ("send", "probe", "admit", "fill") else None

    def stands(self, saga: SagaState) -> bool:
        """Whether nothing has been learned or decided since it was planned."""
        return self.leg.revision == self.revision and saga.state == self.phase


@dataclass(slots=True)
class Advice:
    move: Move | None = None
    record: JournalEvent | None = None  # to be journaled first, after which the advice is void
    review_at: float | None = None  # when a flag falls due
    hopeless: bool = False  # only a person or a late reply can settle it


def move(saga: SagaState, kind: MoveKind, leg: Leg, at: float = 0.0) -> Move:
    return Move(kind, leg, at, leg.revision, saga.state)


def attempt_limit(leg: Leg, retry: Retry) -> int:
    is_awaited = leg.kind == "do" and not (leg.op.staged or leg.op.by_worker)
    return retry.attempts or (AT_ONCE_ATTEMPTS if is_awaited else WORKER_ATTEMPTS)


def backoff(leg: Leg, retry: Retry, count: int) -> float:
    """The pause after `count` tries."""
    pause = min(retry.backoff * 2.0 ** min(count - 1, 60), retry.max_backoff)
    return max(pause * jitter(leg.key, count), _SHORTEST_PAUSE)


def key_alive(leg: Leg, action: Action, at: float) -> bool:
    life = min(leg.key_life, action.key_life)
    # Readings of the clock can step back, so `at` may be before `first_sent`. That must not revive a key of no life.
    return life > 0 and at + (action.timeout or 0.0) < leg.first_sent + life * SAFE_SHARE


def watch(saga: SagaState, leg: Leg, now: float, kind: MoveKind = "watch") -> Move:
    return move(saga, kind, leg, leg.op.watched + min(max((now - leg.op.at) / 10, 0.02), 5.0))


def advise(saga: SagaState, leg: Leg, action: Action, now: float) -> Advice:
    if leg.op.joined:
        return Advice(watch(saga, leg, now))
    if leg.group and leg is not next(member for member in leg.group if member.is_open):
        return Advice()  # it is sent with the first open leg of its group
    advice, trouble = (_unsent if leg.state == "running" else _in_doubt)(saga, leg, action, now)
    if advice.record:
        return advice
    if trouble is None and leg.state != "running":
        too_long = leg.first_sent + OPEN_TOO_LONG
        late = saga.deadline if saga.state == "committing" else max(too_long, saga.deadline or 0.0)
        if late is not None and now >= late:
            trouble = "it has been open too long"
        elif late is not None:
            advice.review_at = min(late, advice.review_at or late)
    if trouble != saga.flags.get(leg):
        advice.record = leg_event(leg, {"e": "flagged", "why": trouble})
    return advice


def _wanted(saga: SagaState, leg: Leg) -> bool:
    """Whether the saga is still heading for this call's effect. One whose caller vanished may never be resumed."""
    if leg.kind == "undo":
        return True
    goes_on = saga.decided or saga.suspended or saga.abandon_at is None or saga.workflow is not None
    return goes_on and not saga.backs_out(leg.op)


def _retry_at(leg: Leg, action: Action) -> float:
    tries = len(leg.attempts) - leg.forgiven
    if not tries:
        return 0.0
    pause = backoff(leg, action.retry, tries)
    if tries >= attempt_limit(leg, action.retry):
        in_trouble = leg.replied - (leg.attempts[leg.forgiven].ended or leg.first_sent)
        pause = max(pause, min(in_trouble * _SLOW_SHARE, _SLOWEST))
    return max(leg.replied + pause, leg.not_before)


def overtakes_until(leg: Leg) -> float:
    """Until when an undo could be followed by an attempt at its `do` that is still running. 0 if it could not.

    A lone attempt has landed already, or there would be nothing to undo. A person's retry overrules the wait.
    """
    attempts = [it for it in leg.op.do.attempts if not it.unsent]
    if leg.kind != "undo" or leg.forgiven or len(attempts) < 2:
        return 0.0
    return max(it.runs_until for it in attempts)


def _has_no_way_back(saga: SagaState, leg: Leg) -> bool:
    """Whether giving it up would settle nothing, and only leave the saga to a person."""
    return leg.kind == "undo" or (saga.state == "committing" and bool(saga.no_return or saga.enqueued))


def _unsent(saga: SagaState, leg: Leg, action: Action, now: float) -> tuple[Advice, str | None]:
    """No attempt has had any effect, unless one is in flight."""
    if leg.in_doubt:
        return Advice(), None
    tries = len(leg.attempts) - leg.forgiven
    if leg.kind != "undo" and (saga.backs_out(leg.op) or (saga.state == "committed" and tries)):
        reason = leg.reason or "it was backed out before it was sent"
        return Advice(record=leg_event(leg, {"e": "given_up", "reason": reason})), None
    if leg.paused:
        return Advice(record=leg_event(leg, {"e": "given_up"}) if saga.decided else None), None
    spent = tries > 0 and tries >= attempt_limit(leg, action.retry)
    if (tries and leg.failure == "denied") or (spent and not _has_no_way_back(saga, leg)):
        return Advice(record=leg_event(leg, {"e": "given_up"})), None
    if leg.kind == "undo" and now < (until := overtakes_until(leg)):
        flag_at = (leg.attempts[0].ended or now) + action.wait
        send = move(saga, "send", leg, until)
        return (Advice(send, review_at=flag_at), None) if now < flag_at else (Advice(send), _OVERTAKES)
    advice = Advice(move(saga, "send", leg, _retry_at(leg, action)) if _wanted(saga, leg) else None)
    return advice, _NOT_THROUGH if spent else None


def _in_doubt(saga: SagaState, leg: Leg, action: Action, now: float) -> tuple[Advice, str | None]:
    """It is pending or unknown: ask the probe, or send the same key again."""
    if leg.forced:
        return Advice(move(saga, "send", leg)), None
    probe, limit = action.probe, attempt_limit(leg, action.retry)
    spent = len(leg.attempts) - leg.forgiven >= limit
    send_at = _retry_at(leg, action)
    resend = _may_resend(saga, leg, action, max(send_at, now))
    has_no_task = leg.handle is None or (leg.raw and leg.state == "pending")  # then the handle is only its reply
    task_failed = leg.state == "unknown" and leg.accepted and leg.raw and leg.probes  # it has no more to tell
    if probe is None or (probe.needs_handle and (has_no_task or task_failed)):
        if resend:
            return Advice(move(saga, "send", leg, send_at)), _ran_out(leg) if spent else None
        if leg.state == "pending" and not saga.backs_out(leg.op):
            return _await_report(leg, action, now)
        if leg.key_life and not saga.backs_out(leg.op) and not _wanted(saga, leg):
            return Advice(), None  # it can be sent again if the saga is resumed
        return Advice(hopeless=True), _FAILED if leg.raw and leg.state == "unknown" else _NO_PROBE

    gives_up = None if probe.give_up_after is None else leg.first_sent + probe.give_up_after
    given_up = gives_up is not None and now >= gives_up
    next_move = move(saga, "probe", leg, _probe_at(leg, action, slowly=given_up and leg.changed >= (gives_up or 0)))
    # Each attempt delays the time from which "absent" counts, so once attempts are spent, let the probe conclude.
    can_conclude = leg.settles_within is not None and not is_unbounded(leg) and leg.misses < limit
    if resend and leg.probes and send_at <= next_move.at and not (spent and can_conclude):
        next_move = move(saga, "send", leg, send_at)

    trouble = None
    stalled = spent or not resend or leg.not_before > leg.replied + action.wait
    if leg.state == "unknown" and leg.accepted:
        trouble = _FAILED if leg.raw else "the service accepted it, and now has no trace of it"
    elif given_up:
        trouble = "its probe gave up"
    elif leg.state == "unknown" and leg.misses and is_unbounded(leg) and (stalled or leg.misses >= limit):
        trouble = _UNBOUNDED
    elif leg.misses >= limit:
        trouble = "its probe cannot tell what happened"
    elif leg.state == "unknown" and spent and (leg.probes or leg in saga.flags):
        trouble = _ran_out(leg)
    return Advice(next_move, review_at=None if given_up else gives_up), trouble


def _may_resend(saga: SagaState, leg: Leg, action: Action, at: float) -> bool:
    return not leg.accepted and (_wanted(saga, leg) or not leg.irreversible) and key_alive(leg, action, at)


def rests_on_timer(saga: SagaState, leg: Leg, action: Action, now: float) -> bool:
    """Whether `Absent` would write a leg off now, though its key can still be asked or its probe has no bound today."""
    counts_from = absent_at(leg) if leg.state == "unknown" else None
    if action.probe is None or counts_from is None or now < counts_from:
        return False
    spent = len(leg.attempts) - leg.forgiven >= attempt_limit(leg, action.retry)
    can_ask = not spent and _may_resend(saga, leg, action, max(_retry_at(leg, action), now))
    return can_ask or action.probe.settles_within is None


def _ran_out(leg: Leg) -> str:
    return _FAILED if leg.raw else "its attempts ran out with no answer"


def _await_report(leg: Leg, action: Action, now: float) -> tuple[Advice, str | None]:
    """A tool that returns `Pending` expects a webhook. One whose reply only reads as unfinished may have none."""
    if not leg.raw or leg.op.joined:
        return Advice(), None
    due = leg.replied + action.wait
    return (Advice(review_at=due), None) if now < due else (Advice(), _UNFINISHED)


def _probe_at(leg: Leg, action: Action, *, slowly: bool) -> float:
    assert action.probe
    if slowly and leg.probes:
        return leg.changed + max(action.retry.max_backoff, action.probe.every or 0.0, _SHORTEST_PAUSE)
    if not leg.probes and leg.accepted != "pending":
        return leg.changed
    every = action.probe.every
    pause = backoff(leg, action.retry, max(leg.probes, 1)) if every is None else max(every, _SHORTEST_PAUSE)
    at = leg.changed + pause
    counts_from = absent_at(leg, action.probe.settles_within or 0.0)
    return min(at, counts_from) if counts_from is not None and counts_from > leg.probed else at


def can_be_found_again(leg: Leg) -> bool:
    """Whether a success could be learned again after a crash, however long after, and even while aborting."""
    op = leg.op
    if op.read_only:
        return not (leg.accepted or op.labels)  # a caller who resumes knows the result, and does not read again
    return leg.key_life == math.inf and not leg.accepted and not leg.irreversible
