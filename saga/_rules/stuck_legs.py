"""How a leg changes when it is given up or flagged, and when a person retries, waives or disputes it."""

from __future__ import annotations

from . import evidence
from .events import Disputed, Flagged, GivenUp, PassedOver, Ruled
from .state import Leg, SagaState
from .transitions import OPEN


def given_up(saga: SagaState, leg: Leg, event: GivenUp) -> None:
    for member in _together(leg):
        member.reason, member.failure = event.get("reason") or member.reason, event.get("failure", member.failure)
        member.raw = event.get("raw", member.raw)
        evidence.learn(saga, member, "given_up")


def _together(leg: Leg) -> list[Leg]:
    """Releases that share a transaction fail together, and are tried again together."""
    return [member for member in leg.group or (leg,) if member.state == leg.state and not member.waived]


def flagged(saga: SagaState, leg: Leg, event: Flagged) -> None:
    if event["why"] is None:
        saga.flags.pop(leg, None)
        return
    if leg not in saga.flags:
        saga.news.append("attention")
    saga.flags[leg] = event["why"]


def retried(saga: SagaState, leg: Leg, event: Ruled) -> None:
    if event["seen"] != leg.state or leg.waived:
        return  # the leg changed after the person read it, so the verdict is stale
    for member in _together(leg):
        member.keeps_part |= event.get("keeps_part", False)
        _retry(saga, member)


def _retry(saga: SagaState, leg: Leg) -> None:
    leg.forgiven, leg.probes, leg.misses, leg.not_before = len(leg.attempts), 0, 0, 0.0
    leg.forced = leg.state == "unknown" and not leg.accepted
    if leg.state not in OPEN:
        leg.accepted, leg.failure = None, "not_sent"
        for attempt in leg.attempts:
            attempt.open = False
        saga.walk = None
    saga.flags.pop(leg, None)
    evidence.learn(saga, leg, "retried")


def waived(saga: SagaState, leg: Leg, event: Ruled) -> None:
    if leg in saga.disputes:
        leg.dismissed = leg.dismissed or "audit" in leg.disputed_by
        evidence.settle_dispute(saga, leg)
    elif event["seen"] == leg.state:
        _go_on_without(saga, leg)


def passed_over(saga: SagaState, leg: Leg, event: PassedOver) -> None:
    leg.passed_over = True
    _go_on_without(saga, leg)


def _go_on_without(saga: SagaState, leg: Leg) -> None:
    leg.waived, saga.walk = True, None
    saga.commit_blockers.pop(leg.op, None)
    evidence.become(saga, leg, leg.state)


def disputed(saga: SagaState, leg: Leg, event: Disputed) -> None:
    audited = event["via"] == "audit"
    text = f"an audit found that {event['reason']}" if audited else f"{event['by']} disputes it: {event['why']}"
    earlier = saga.disputes.get(leg, "")
    evidence.dispute(saga, leg, earlier if text in earlier else f"{earlier}; {text}".lstrip("; "), doubted=audited)
    leg.disputed_by |= {event["via"]}
