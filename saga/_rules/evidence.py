"""How what is learned about a leg changes its state, by the tables in `transitions.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeVar

from . import elapsed
from .events import Inputs, Outcome, Sent
from .missing_writes import MissingWrite
from .transitions import CALL, CONTRADICTIONS, LANDED, NO_REPLY, OPEN, UNVERIFIED, Fact, IllegalEvent, LegState, Source

if TYPE_CHECKING:
    from .state import Leg, Op, SagaState

T = TypeVar("T")


class Attempt:
    """One sending of a leg. Class attributes are the initial values."""

    ended: float | None = None
    open: bool = True  # it may have had an effect
    written_off: bool = False  # closed by inference from a probe, not by its own reply
    unbounded: bool = False  # by its own reply, no `settles_within` covers it
    landed_late: bool = False  # it was written off, and then took effect
    runs_until: float = 0.0  # its process has said that it is still running, and will say so again before this time
    unsent: bool = False  # by its own reply, it never reached the service
    sent: elapsed.Moment | None = None
    ended_by: Mapping[str, float] = MappingProxyType({})  # for each steady clock: a reading by which it had ended
    may_run_on: float = 0.0  # for how long after it was seen to end, if only its owner's lease did

    def __init__(self, epoch: int, atomic: bool) -> None:
        self.epoch = epoch
        self.atomic = atomic  # transactional: it leaves its outcome in the inbox, under the epoch, or does nothing


def sent(saga: SagaState, leg: Leg, event: Sent) -> None:
    if "sent" not in CALL[leg.state] or leg.op.discarded:
        raise IllegalEvent(f"{leg.key} cannot be sent while it is {leg.op.state}")
    life = math.inf if event.get("key_life") is True else float(event.get("key_life", 0.0))
    bound = event.get("settles_within")
    if leg.in_doubt:  # a deploy may have changed the contract since the attempts that are still open
        life = min(life, leg.key_life)
        bound = None if bound is None or leg.settles_within is None else max(bound, leg.settles_within)
    leg.key_life, leg.settles_within = life, bound
    # An outage uses up no key's life, nor any other time limit.
    if not leg.attempts or all(earlier.unsent for earlier in leg.attempts):
        leg.first_sent, leg.first_moment = event["t"], None
    leg.attempts.append(attempt := Attempt(saga.epoch, "atomic" in event))
    elapsed.sent(leg, attempt, event)
    if "group" in event:
        group = tuple(saga.ops[n].do for n in event["group"])
        for member in group:
            member.group = group
    leg.probes, leg.not_before = 0, 0.0
    leg.forced = False
    note_inputs(leg, event)
    learn(saga, leg, "sent")


def note_inputs(leg: Leg, event: Inputs) -> None:
    """Keep the snapshot and filled arguments, which come with the intent or a transactional attempt's outcome."""
    if "before" in event:
        leg.op.before, leg.op.has_before = event["before"], True
    if "filled" in event:
        leg.op.filled = event["filled"]


def source_of(event: Outcome) -> Source:
    return event.get("via", "reply")


def outcome(saga: SagaState, leg: Leg, event: Outcome) -> None:
    said, via, now = event["is"], source_of(event), event["t"]
    if via == "reply" and not _end_attempt(saga, leg, event):
        return
    if via == "probe":
        leg.probes, leg.probed = leg.probes + 1, event.get("began") or now
        leg.misses = leg.misses + 1 if said == "error" or (said == "absent" and absent_at(leg) is None) else 0
    leg.changed = now
    fact = _interpret(leg, event)
    if fact is None:
        if said == "error" and via == "report" and leg.state in ("running", *LANDED):
            dispute(saga, leg, "it is reported to have failed", doubted=leg.state in LANDED)
        if leg.state in OPEN and said != "absent":
            leg.reason = event.get("reason", leg.reason)
        leg.revision += 1
        return
    if via == "owner" or (via == "verdict" and event["seen"] == leg.state):
        _take_on_trust(saga, leg, fact, event)
        return
    contradiction = CONTRADICTIONS.get((leg.state, fact))
    if contradiction and contradiction.applies(leg, via):
        dispute(saga, leg, contradiction.text, doubted=fact == "rejected")
        leg.exceeds_undo |= (leg.state, fact) == ("partial", "done")
    if fact == "partial":
        leg.was_partial = True  # so a second `partial`, out of order, is stale and no contradiction
    if leg.state == "staged":
        return
    if fact in CALL[leg.state]:
        _note_answer(leg, fact, event)
    elif fact == "done" and leg.state == "confirmed" and leg.cut and "cut" not in event:
        _note_result(leg, event)
    learn(saga, leg, fact)


def _end_attempt(saga: SagaState, leg: Leg, event: Outcome) -> bool:
    """Note what a reply says of its own attempt. False if it says nothing more of the leg."""
    index = event["attempt"] - 1
    if index >= len(leg.attempts) or ("epoch" in event and event["epoch"] != leg.attempts[index].epoch):
        return False
    attempt, said = leg.attempts[index], event["is"]
    span = event.get("still_running", False)
    renewal = bool(span and attempt.runs_until)
    attempt.runs_until = 0.0 if isinstance(span, bool) else event["t"] + span
    if renewal:  # it is no news of the call, so it puts off no re-send and no probe
        elapsed.replied(leg, attempt, event)
        return False
    if not span:
        attempt.ended = event["t"]
    leg.replied = event["t"]
    elapsed.replied(leg, attempt, event)
    if said == NO_REPLY and "settles_within" in event:
        attempt.unbounded = True
    if said == NO_REPLY and "retry_after" in event:
        leg.not_before = event["t"] + event["retry_after"]
    if said in ("not_sent", "denied"):
        attempt.open = attempt.written_off = False
        attempt.unsent = True
        leg.not_before = event["t"] + event.get("retry_after", 0.0)
        if "paused" in event:
            leg.paused, leg.forgiven = True, len(leg.attempts)
    elif attempt.written_off and said in ("done", UNVERIFIED, "pending", "partial") and not leg.key_life:
        sent_again = any(later.open for later in leg.attempts[index + 1 :])
        if sent_again or any(other.landed_late for other in leg.attempts if other is not attempt):
            leg.exceeds_undo = True
            dispute(saga, leg, "an attempt took effect after it had been sent again, so it may have happened twice")
        attempt.landed_late = True
    return True


def is_unbounded(leg: Leg) -> bool:
    return any(it.open and it.unbounded for it in leg.attempts)


def absent_at(leg: Leg, at_least: float = 0.0) -> float | None:
    """The time from which a probe's `Absent` counts. None if there is no bound, infinite while an attempt runs."""
    if leg.settles_within is None or is_unbounded(leg):
        return None
    ended = (math.inf if it.ended is None else max(it.ended, it.runs_until) for it in leg.attempts if it.open)
    return max(max(ended, default=leg.replied) + max(leg.settles_within, at_least), leg.absent_from)


def _interpret(leg: Leg, event: Outcome) -> Fact | None:
    """From what was said to the fact that the transition table takes."""
    said = event["is"]
    if said in ("done", "partial", "rejected"):
        return said
    if said in (UNVERIFIED, "pending"):
        # The service's final rejection may arrive before its own "accepted".
        return None if leg.state == "failed" and leg.failure == "rejected" else "accepted"
    if said == NO_REPLY:
        return "no_reply" if leg.attempts[event["attempt"] - 1].open else None
    if said == "error":  # the service says that it failed, which does not show that nothing happened
        return "vanished" if event.get("raw") and leg.state == "pending" else None
    if said == "absent":
        bound = max(leg.settles_within or 0.0, event.get("settles_within") or 0.0)
        counts_from = absent_at(leg, bound)
        if leg.state not in OPEN or counts_from is None or event["began"] < counts_from:
            return None
        if not elapsed.waited(leg, event, bound, counts_from):
            return None
        if leg.accepted:
            return "dropped" if leg.accepted == "unverified" else "vanished"
        for attempt in leg.attempts:
            attempt.written_off, attempt.open = attempt.written_off or attempt.open, False
        return "void"
    return "void" if said in ("not_sent", "denied") and not leg.in_doubt else None


_REASONS: dict[Fact, str] = {
    "dropped": "the tool reported success, but the system of record does not have it",
    "vanished": "the service accepted it, and now has no trace of it",
    "accepted": "accepted by the service, and not seen to be done yet",
    "partial": "only part of it happened",
}


def _note_answer(leg: Leg, fact: Fact, event: Outcome) -> None:
    said = event["is"]
    if not (fact == "accepted" and leg.state == "pending"):
        leg.raw = event.get("raw", False) or event.get("via") == "owner"  # an owner's reason names another saga
    if said == "absent" and fact == "void":
        leg.reason, leg.failure = f"the service never got it ({leg.reason})", "not_sent"
    else:
        leg.reason = event.get("reason") or _REASONS.get(fact)
    if said in ("done", "partial", UNVERIFIED):
        _note_result(leg, event)
    if fact == "accepted":
        leg.accepted = "unverified" if said == UNVERIFIED and leg.accepted != "pending" else "pending"
        leg.handle = leg.handle if event.get("handle") is None else event["handle"]
    elif fact in ("rejected", "dropped"):
        leg.failure = "rejected"
    elif said in ("denied", "not_sent"):
        leg.failure = said


def _note_result(leg: Leg, event: Outcome) -> None:
    leg.value = event.get("value")
    if leg.cut or "cut" in event:
        leg.cut = event.get("cut")
    if leg.for_model or "for_model" in event:
        leg.for_model = (event["for_model"],) if "for_model" in event else ()


def _take_on_trust(saga: SagaState, leg: Leg, fact: Fact, event: Outcome) -> None:
    """A person's verdict, or the state of the operation that this one joined, stands whatever was known."""
    _note_answer(leg, fact, event)
    leg.waived = False
    leg.keeps_part &= fact != "rejected"
    settle_dispute(saga, leg)
    if event["via"] == "owner":
        leg.op.told = False
    if leg.state not in OPEN:
        saga.walk = None
    become(saga, leg, CALL["running"][fact])


def learn(saga: SagaState, leg: Leg, fact: Fact) -> None:
    state = CALL[leg.state].get(fact, leg.state)
    become(saga, leg, "partial" if state == "failed" and leg.keeps_part else state)


def become(saga: SagaState, leg: Leg, state: LegState) -> None:
    """Set a leg's state, and update the saga's indexes."""
    op, before = leg.op, leg.state
    leg.state = state
    leg.revision += 1
    if state in OPEN and not leg.waived and not op.discarded:
        saga.open[leg] = None
    else:
        saga.open.pop(leg, None)
    if saga.flags and (leg.waived or (state != before and not (state in OPEN and before in OPEN))):
        saga.flags.pop(leg, None)
    if leg.is_release and leg.irreversible and not op.joined:
        _mark(saga.no_return, leg, leg.may_have_landed)
    if leg.kind == "do" and state != before:
        _after_do(saga, leg, before)
    if saga.branches:
        saga.reindex(op)
    if saga.walk:
        saga.walk.touch(op)


def _after_do(saga: SagaState, leg: Leg, before: LegState) -> None:
    op = leg.op
    if op.read_only and not leg.accepted:
        return
    fell_short = leg.state in ("failed", "partial")
    if (saga.commit_blockers or fell_short) and not op.in_discarded_branch:
        _mark(saga.commit_blockers, op, leg.state == "partial" or (leg.state == "failed" and not op.told))
    if fell_short and op.by_model and not (op.read_only or op.in_discarded_branch or saga.decided):
        saga.missing.add(MissingWrite.of(op, len(saga.ops)))
    elif leg.state == "confirmed" and not op.in_discarded_branch:
        saga.missing.make_up(op)
        if op.physical and saga.state == "open":
            saga.in_transaction = saga.in_transaction or op
    if before == "failed":
        saga.walk = None
        if saga.state == "aborted" and (leg.state in OPEN or (leg.state in LANDED and op.undoable)):
            saga.state = "aborting"
    if before == "staged":
        for name in op.writes:
            saga.resources[name].unstage(op)


def discard(saga: SagaState, op: Op, reason: str) -> None:
    op.discarded, op.do.reason = True, reason
    op.do.revision += 1
    for index in (saga.awaiting_admission, saga.joins):
        index.pop(op, None)
    saga.open.pop(op.do, None)
    saga.flags.pop(op.do, None)
    for name in op.writes:
        saga.resources[name].unstage(op)


def call_off(saga: SagaState, op: Op, reason: str) -> None:
    """Discard an operation that is being backed out, if it was never sent or leaves nothing of ours to undo."""
    needs_no_answer = op.do.state in OPEN and (op.read_only or op.joined or op.physical)
    if not op.discarded and (op.do.state == "staged" or needs_no_answer):
        discard(saga, op, reason)


def dispute(saga: SagaState, leg: Leg, text: str, *, doubted: bool = False) -> None:
    if saga.disputes.get(leg) != text:
        saga.disputes[leg] = text
        saga.news.append("attention")
    if doubted:
        saga.doubted.add(leg)


def settle_dispute(saga: SagaState, leg: Leg) -> None:
    saga.disputes.pop(leg, None)
    saga.doubted.discard(leg)
    leg.disputed_by, leg.exceeds_undo = frozenset(), False


def _mark(members: dict[T, None], member: T, belongs: bool) -> None:
    if belongs:
        members[member] = None
    else:
        members.pop(member, None)
