"""Word from outside a saga: a webhook's report, or a person's verdict. Both need only the database."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._errors import NotFound, Pruned
from .._rules import masking
from .._rules.fold import about
from .._rules.state import Event, Leg, SagaState, uid_of
from ..effects.outcomes import Absent, InvalidCall, Rejected, describe
from . import replies
from .host import Host, refuse_pruned, view
from .steps import Procedure, Query


def find(host: Host, key: str) -> Procedure[tuple[SagaState, Leg]]:
    key = str(key).strip()
    stored = (yield Query(partial(host.store.load, uid_of(key), by="uid"))) if key.isprintable() else None
    saga = view(stored) if stored else None
    if saga:
        refuse_pruned(saga)
    leg = saga.find(key) if saga else None
    if saga is None or leg is None:
        raise NotFound(
            f"the journal at {host.store.name} has no operation with the key {key[:80]!r}. A saga's receipt has its"
            " keys, as does `saga show ID`"
        )
    return saga, leg


def subject(leg: Leg) -> str:
    return leg.op.effect if leg.kind == "do" else f"the {leg.kind} of {leg.op.effect}"


def refusal(saga: SagaState, leg: Leg, problem: str, state: str | None = None) -> InvalidCall:
    return InvalidCall(
        f"saga {saga.id!r}: {subject(leg)} ({leg.key}) is {state or leg.state}; {problem}. Nothing was recorded"
    )


def _outcome(host: Host, saga: SagaState, leg: Leg, outcome: Any) -> Event:
    if isinstance(outcome, Rejected):
        return replies.of_error(outcome)
    if isinstance(outcome, BaseException | Absent | type):
        raise refusal(saga, leg, "give its result, Pending(), Partial(value) or Rejected(reason)")
    contract = host.contracts.get(leg.op.effect)
    fields, _ = replies.of_value(contract.do.function if contract and leg.kind == "do" else None, outcome, "invalid")
    if contract and leg.kind == "do":
        fields, _ = replies.discreetly(contract.do, fields, None)
    if fields["is"] == "invalid":
        raise refusal(saga, leg, masking.text(saga, fields["reason"]))
    return fields


def post(host: Host, saga: SagaState, *events: Event) -> Procedure[None]:
    if not (yield from host.post(saga.uid, list(events))):
        raise Pruned(saga.id, saga.state)


def report(host: Host, key: str, outcome: Any) -> Procedure[None]:
    saga, leg = yield from find(host, key)
    event = about(leg, "outcome", via="report", t=host.store.now(), **_outcome(host, saga, leg, outcome))
    yield from post(host, saga, event)


def signature(host: Host, by: str, why: str) -> Event:
    if not (isinstance(by, str) and by.strip()):
        raise ValueError("a verdict is recorded with who gave it: pass by=")
    return {"by": by, "why": str(why), "t": host.store.now()}


def judge(host: Host, key: str, verdict: str, by: str, why: str, outcome: Any = None) -> Procedure[None]:
    """`verdict` is resolve, retry or waive."""
    signed = signature(host, by, why)
    saga, leg = yield from in_question(host, key, exactly=verdict == "resolve")
    yield from rule(host, saga, leg, verdict, signed, outcome)


def in_question(host: Host, key: str, *, exactly: bool) -> Procedure[tuple[SagaState, Leg]]:
    """The call that a verdict is about. An operation's key stands for whichever of its calls is in trouble.

    Not so for an outcome, which is meant `exactly`: "done" about a payment does not say that it was refunded.
    """
    saga, leg = yield from find(host, key)
    if leg.kind == "do":
        troubled = [it for it in leg.op.legs if it in saga.disputes or it in saga.flags or it.is_open]
        leg = troubled[0] if troubled else leg
        if exactly and leg.kind != "do":
            problem = (
                f"{leg.op.effect} itself is {leg.op.do.state}, and is not in question. To say what became of the"
                f" {leg.kind}, resolve {leg.key}. To correct {leg.op.effect} itself, dispute it first"
            )
            raise refusal(saga, leg, problem)
    if not (leg in saga.flags or leg in saga.disputes or leg in saga.open):
        raise refusal(saga, leg, "it needs no verdict")
    return saga, leg


def can_retry(saga: SagaState, leg: Leg) -> bool:
    return not (leg.state == "confirmed" or (leg.state == "failed" and leg not in saga.flags))


def rule(host: Host, saga: SagaState, leg: Leg, verdict: str, signed: Event, outcome: Any = None) -> Procedure[None]:
    signed["seen"] = leg.state
    if verdict == "resolve":
        if outcome is Absent or isinstance(outcome, Absent):
            outcome = Rejected(f"{describe(signed['by'])} found that it did not happen")
        event = about(leg, "outcome", via="verdict", **_outcome(host, saga, leg, outcome), **signed)
    elif verdict == "retry":
        if not can_retry(saga, leg):
            raise refusal(saga, leg, "the evidence about it conflicts, so resolve or waive it instead")
        event = about(leg, "retried", **signed)
    else:
        event = about(leg, "waived", **signed)
    yield from post(host, saga, event)
