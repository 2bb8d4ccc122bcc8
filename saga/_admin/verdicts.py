"""Evidence from outside a saga: a webhook's report, or a person's verdict. Both need only the database."""

from __future__ import annotations

from typing import Any

from .._engine.core.access import JournalAccess
from .._engine.core.loading import find
from .._engine.core.steps import Procedure
from .._engine.dispatch import outcomes
from .._errors import Pruned
from .._rules import erasure, joiners, masking
from .._rules.events import AbortRequested, JournalEvent, LegEvent, Reply, Signed, Verdict
from .._rules.fold import leg_event, outcome_event
from .._rules.state import Leg, SagaState
from ..effects.outcomes import Absent, InvalidCall, Rejected, describe, raw
from ..effects.values import with_notes


def subject(leg: Leg) -> str:
    return leg.op.effect if leg.kind == "do" else f"the {leg.kind} of {leg.op.effect}"


def refusal(saga: SagaState, leg: Leg, problem: str, state: str | None = None) -> InvalidCall:
    return InvalidCall(
        f"saga {saga.id!r}: {subject(leg)} ({leg.key}) is {state or leg.state}; {problem}. Nothing was recorded"
    )


def _outcome(access: JournalAccess, saga: SagaState, leg: Leg, outcome: Any, *, by_person: bool) -> Reply:
    if isinstance(outcome, Rejected):
        return outcomes.of_error(outcome)
    if isinstance(outcome, BaseException | Absent | type):
        raise refusal(saga, leg, "give its result, Pending(), Partial(value) or Rejected(reason)")
    contract = access.contracts.get(leg.op.effect)
    fields = outcomes.of_report(contract, leg, outcome, by_person=by_person)
    if fields["is"] == "error" and "raw" not in fields:
        raise refusal(saga, leg, masking.text(saga, fields["reason"]))
    if contract is None and leg.kind == "do" and "value" in fields and "cut" not in fields:
        fields["value"] = with_notes(fields["value"], {"unvalidated": True})
    return fields


def post(access: JournalAccess, saga: SagaState, *events: JournalEvent) -> Procedure[None]:
    if not (yield from access.post(saga.uid, events)):
        raise Pruned(saga.id, saga.state)


def report(access: JournalAccess, key: str, outcome: Any) -> Procedure[None]:
    saga, leg = yield from find(access, key)
    reported = _outcome(access, saga, leg, outcome, by_person=False)
    event = outcome_event(leg, {"via": "report", "t": access.store.now()}, reported)
    yield from post(access, saga, erasure.Eraser()(event) if erasure.is_erased(saga, leg.op) else event)


def signature(access: JournalAccess, by: str, why: str) -> Signed:
    if not (isinstance(by, str) and by.strip()):
        raise ValueError("a verdict is recorded with who gave it: pass by=")
    return {"by": by, "why": str(why), "t": access.store.now()}


def abort_request(signed: Signed) -> AbortRequested:
    return {"e": "abort_requested", "by": signed["by"], "why": signed["why"], "t": signed["t"]}


def judge(access: JournalAccess, key: str, verdict: str, by: str, why: str, outcome: Any = None) -> Procedure[None]:
    """`verdict` is resolve, retry or waive."""
    signed = signature(access, by, why)
    saga, leg = yield from in_question(access, key, exactly=verdict == "resolve")
    yield from rule(access, saga, leg, verdict, signed, outcome)


def in_question(access: JournalAccess, key: str, *, exactly: bool) -> Procedure[tuple[SagaState, Leg]]:
    """The call that a verdict is about. An operation's key stands for whichever of its calls is in trouble.

    Not so for an outcome, which is meant `exactly`: "done" about a payment does not say that it was refunded.
    """
    saga, leg = yield from find(access, key)
    if leg.kind == "do":
        troubled = [it for it in leg.op.legs if it in saga.disputes or it in saga.flags or it.is_open]
        leg = troubled[0] if troubled else leg
        if exactly and leg.kind != "do":
            problem = (
                f"{leg.op.effect} itself is {leg.op.do.state}, and is not in question. To say what became of the"
                f" {leg.kind}, resolve {leg.key}. To correct {leg.op.effect} itself, dispute it first"
            )
            raise refusal(saga, leg, problem)
    if joiners.OWNER in leg.disputed_by:
        raise refusal(saga, leg, f"it shares the result of {leg.op.joined}, so give the verdict on that")
    if not (leg in saga.flags or leg in saga.disputes or leg in saga.open):
        raise refusal(saga, leg, "it needs no verdict")
    return saga, leg


def can_retry(saga: SagaState, leg: Leg) -> bool:
    return not (leg.state == "confirmed" or (leg.state == "failed" and leg not in saga.flags))


def rule(
    access: JournalAccess, saga: SagaState, leg: Leg, verdict: str, signed: Signed, outcome: Any = None
) -> Procedure[None]:
    seen: Verdict = {**signed, "seen": leg.state}
    event: LegEvent
    if verdict == "resolve":
        if outcome is Absent or isinstance(outcome, Absent):
            outcome = raw(Rejected(f"{describe(signed['by'])} found that it did not happen"))
        event = outcome_event(leg, {"via": "verdict"}, _outcome(access, saga, leg, outcome, by_person=True), seen)
    elif verdict == "retry":
        if not can_retry(saga, leg):
            raise refusal(saga, leg, "the evidence about it conflicts, so resolve or waive it instead")
        event = leg_event(leg, {"e": "retried", "keeps_part": leg.state == "partial"}, seen)
    else:
        event = leg_event(leg, {"e": "waived"}, seen)
    yield from post(access, saga, event)
