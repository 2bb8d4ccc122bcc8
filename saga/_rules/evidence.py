"""How what is learned about an outside call changes its state.

An `outcome` event says what it `is` (done, claimed, pending, partial, rejected, denied, not_sent, lost, absent, or
error for a probe that could not answer) and `via` what it was learned (reply, probe, report, verdict, owner).
"""

from __future__ import annotations

from .state import Attempt, Block, Event, Leg, Op, SagaState
from .transitions import CALL, CONTRADICTIONS, LANDED, OPEN


def sent(saga: SagaState, leg: Leg, event: Event) -> None:
    if "sent" not in CALL[leg.state] or leg.op.discarded:
        raise ValueError(f"{leg.key} cannot be sent while it is {leg.op.state}")
    life = float("inf") if event.get("key_life") is True else float(event.get("key_life", 0.0))
    bound = event.get("settles_within")
    if leg.in_doubt:  # a deploy may have changed the contract since the attempts that are still open
        life = min(life, leg.key_life)
        bound = None if bound is None or leg.settles_within is None else max(bound, leg.settles_within)
    leg.key_life, leg.settles_within = life, bound
    if not leg.first_sent:
        leg.first_sent = event["t"]
    leg.attempts.append(Attempt(saga.epoch, atomic="atomic" in event))
    if "group" in event:
        group = tuple(saga.ops[n].do for n in event["group"])
        for member in group:
            member.group = group
    leg.probes, leg.not_before = 0, 0.0
    leg.forced = False
    note_inputs(leg, event)
    learn(saga, leg, "sent")


def note_inputs(leg: Leg, event: Event) -> None:
    """They are journaled with the intent, or with the outcome of a transactional attempt."""
    if "before" in event:
        leg.op.before, leg.op.has_before = event["before"], True
    if "filled" in event:
        leg.op.filled = event["filled"]


def outcome(saga: SagaState, leg: Leg, event: Event) -> None:
    said, via, now = event["is"], event.get("via", "reply"), event["t"]
    if via == "reply" and not _end_attempt(saga, leg, event):
        return
    if via == "probe":
        leg.probes, leg.probed = leg.probes + 1, event.get("began") or now
        leg.misses = leg.misses + 1 if said == "error" or (said == "absent" and absent_at(leg) is None) else 0
    leg.changed = now
    fact = _interpret(leg, event)
    if fact is None:
        if leg.state in OPEN and said != "absent":
            leg.reason = event.get("reason", leg.reason)
        leg.revision += 1
        return
    if via == "owner" or (via == "verdict" and event["seen"] == leg.state):
        _take_on_trust(saga, leg, fact, event)
        return
    if (leg.state, fact) in CONTRADICTIONS:
        dispute(saga, leg, CONTRADICTIONS[leg.state, fact], doubted=fact == "rejected")
    elif (leg.state, fact) == ("partial", "done") and leg.op.undo and leg.kind == "do" and leg.op.undo.attempts:
        dispute(saga, leg, "the rest of it took effect after its undo was sent")
    elif (leg.state, fact, via) == ("confirmed", "partial", "report") and not leg.was_partial:
        dispute(saga, leg, "it is reported partly done, after it had been confirmed")
    if fact == "partial":
        leg.was_partial = True  # so the same word again, out of order, is only stale
    if leg.state == "staged":
        return
    if fact in CALL[leg.state] or (leg.state, fact) in (
        ("pending", "accepted"),
        ("running", "void"),
        ("unknown", "lost"),
    ):
        _keep(leg, fact, event)
    elif fact == "done" and leg.state == "confirmed" and leg.cut and "cut" not in event:
        leg.value, leg.cut = event.get("value"), None
    learn(saga, leg, fact)


def _end_attempt(saga: SagaState, leg: Leg, event: Event) -> bool:
    """Note what a reply says of its own attempt. False if the journal never had that attempt."""
    index = event["attempt"] - 1
    if index >= len(leg.attempts) or leg.attempts[index].epoch != event.get("epoch", leg.attempts[index].epoch):
        return False
    attempt, said = leg.attempts[index], event["is"]
    if not event.get("still_running"):
        attempt.ended = event["t"]
    leg.replied = event["t"]
    if said == "lost" and "retry_after" in event:
        leg.not_before = event["t"] + event["retry_after"]
    if said in ("not_sent", "denied"):
        attempt.open = attempt.written_off = False
        leg.not_before = event["t"] + event.get("retry_after", 0.0)
        if "paused" in event:
            leg.paused, leg.forgiven = True, len(leg.attempts)
    elif attempt.written_off and said in ("done", "claimed", "pending", "partial") and not leg.key_life:
        sent_again = any(later.open for later in leg.attempts[index + 1 :])
        if sent_again:
            dispute(saga, leg, "an attempt took effect after it had been sent again, so it may have happened twice")
    return True


def absent_at(leg: Leg, at_least: float = 0.0) -> float | None:
    """The time from which a probe's `Absent` counts. None if there is no bound, infinite while an attempt runs."""
    if leg.settles_within is None:
        return None
    ended = (float("inf") if attempt.ended is None else attempt.ended for attempt in leg.attempts if attempt.open)
    return max(ended, default=leg.replied) + max(leg.settles_within, at_least)


def _interpret(leg: Leg, event: Event) -> str | None:
    """From what was said to the fact that the transition table takes."""
    said: str = event["is"]
    if said in ("done", "partial", "rejected"):
        return said
    if said in ("claimed", "pending"):
        # The service's final word may overtake its own "accepted".
        return None if leg.state == "failed" and leg.failure == "rejected" else "accepted"
    if said == "lost":
        return "lost" if leg.attempts[event["attempt"] - 1].open else None
    if said == "absent":
        counts_from = absent_at(leg, event.get("settles_within") or 0.0)
        if leg.state not in OPEN or counts_from is None or event["began"] < counts_from:
            return None
        if leg.accepted:
            return "dropped" if leg.accepted == "claim" else "vanished"
        for attempt in leg.attempts:
            attempt.written_off, attempt.open = attempt.written_off or attempt.open, False
        return "void"
    return "void" if said in ("not_sent", "denied") and not leg.in_doubt else None


_REASONS = {
    "dropped": "the tool reported success, but the system of record does not have it",
    "vanished": "the service accepted it, and now has no trace of it",
    "accepted": "accepted by the service, and not seen to be done yet",
    "partial": "only part of it happened",
}


def _keep(leg: Leg, fact: str, event: Event) -> None:
    said = event["is"]
    if said == "absent" and fact == "void":
        leg.reason, leg.failure = f"the service never got it ({leg.reason})", "not_sent"
    else:
        leg.reason = event.get("reason") or _REASONS.get(fact)
    if said in ("done", "partial", "claimed"):
        leg.value = event.get("value")
        if leg.cut or "cut" in event:
            leg.cut = event.get("cut")
    if fact == "accepted":
        leg.accepted = "claim" if said == "claimed" and leg.accepted != "pending" else "pending"
        leg.handle = leg.handle if event.get("handle") is None else event["handle"]
    elif fact in ("rejected", "dropped"):
        leg.failure = "rejected"
    elif said in ("denied", "not_sent"):
        leg.failure = said


def _take_on_trust(saga: SagaState, leg: Leg, fact: str, event: Event) -> None:
    """A person's verdict, or the state of the operation that this one joined, stands whatever was known."""
    _keep(leg, fact, event)
    leg.waived = False
    settle_dispute(saga, leg)
    if event["via"] == "owner":
        leg.op.told = False
    if leg.state not in OPEN:
        saga.walk = None
    become(saga, leg, CALL["running"][fact])


def learn(saga: SagaState, leg: Leg, fact: str) -> None:
    become(saga, leg, CALL[leg.state].get(fact, leg.state))


def become(saga: SagaState, leg: Leg, state: str) -> None:
    """Set a leg's state, and keep the saga's indexes true."""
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
    if saga.walk:
        saga.walk.touch(op)


def _after_do(saga: SagaState, leg: Leg, before: str) -> None:
    op = leg.op
    if op.read_only and not leg.accepted:
        return
    if (saga.spoilers or leg.state in ("partial", "failed")) and not op.lost:
        _mark(saga.spoilers, op, leg.state == "partial" or (leg.state == "failed" and not op.told))
    if leg.state in ("failed", "partial") and op.by_model and not (op.read_only or op.lost or saga.decided):
        block(saga, op.effect, Block(len(saga.ops), leg.reason or "failed", False, op.branch))
    elif leg.state == "confirmed" and not op.lost:
        unblock(saga, leg)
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
    for index in (saga.entering, saga.joins):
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


def block(saga: SagaState, effect: str, missing: Block) -> None:
    saga.blocking[effect] = missing
    saga.blocks.setdefault(effect, []).append(missing)


def unblock(saga: SagaState, leg: Leg) -> None:
    """A later call of an effect whose write failed has succeeded, so the plan is whole again."""
    blocked = saga.blocking.get(leg.op.effect)
    if blocked and leg.op.n >= blocked.since:
        del saga.blocking[leg.op.effect]


def dispute(saga: SagaState, leg: Leg, text: str, *, doubted: bool = False) -> None:
    if saga.disputes.get(leg) != text:
        saga.disputes[leg] = text
        saga.news.append("attention")
    if doubted:
        saga.doubted.add(leg)


def settle_dispute(saga: SagaState, leg: Leg) -> None:
    saga.disputes.pop(leg, None)
    saga.doubted.discard(leg)
    leg.disputed_by = frozenset()


def _mark(members: dict, member: object, belongs: bool) -> None:  # type: ignore[type-arg]
    if belongs:
        members[member] = None
    else:
        members.pop(member, None)
