"""The timeline: each thing that was asked, sent, learned or decided, in words and in the export's own terms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from .._rules import masking
from .._rules.events import Called, Outcome
from .._rules.evidence import source_of
from .._rules.state import Op, SagaState
from .._rules.transitions import NO_REPLY, UNVERIFIED
from . import values
from .history import Mark


@dataclass(frozen=True)
class Step:
    saga: str
    seq: int
    time: datetime
    type: str
    text: str
    saga_state: str
    operation: str | None
    effect: str | None
    call: str | None
    attempt: int | None
    was: str | None
    state: str | None
    source: str | None
    outcome: str | None
    by: str | None
    why: str | None
    values: dict[str, Any]
    taken_in: bool


Words = tuple[str, str]  # a step's type, and its text

OUTCOMES = {UNVERIFIED: "accepted", "pending": "accepted", NO_REPLY: "no_answer", "error": "no_answer"}
_SOURCES = {"owner": "shared"}
_DECISIONS = {"committing": "The commit was decided", "aborting": "The abort was decided"}
_NO_LIMIT = 100 * 365 * 86400  # a suspension this long is one between the activities of a Temporal workflow
_SAID = {
    "done": "it happened",
    UNVERIFIED: "it claims success, which is yet to be verified",
    "pending": "accepted, and not done yet",
    "partial": "part of it happened",
    "rejected": "it has no effect",
    "denied": "this attempt was not allowed",
    "not_sent": "this attempt had no effect",
    NO_REPLY: "no answer",
    "absent": "not found",
    "error": "no answer",
}


def _because(reason: object) -> str:
    return f" ({reason})" if reason else ""


def _call(mark: Mark) -> str:
    assert mark.leg
    return {"do": "", "undo": " of the undo", "confirm": " of the confirm"}[mark.leg.kind]


def _until(seconds: float) -> str:
    return f"{values.stamp(values.moment(seconds))} UTC"


def _called(saga: SagaState, op: Op, event: Called) -> str:
    text = "Requested" + (" by a model" if op.by_model else "") + (f" for {saga.actor}" if saga.actor else "")
    text += f", in the branch {op.branch.path}" if op.branch else ""
    waits = " It waits for approval." if "approval" in event else " It waits for the commit." if op.staged else ""
    return f"{text}.{waits}"


def _outcome(mark: Mark, event: Outcome) -> Words:
    said = _SAID[event["is"]] + _because(event.get("reason"))
    match source_of(event):
        case "verdict":
            return "resolved", f"{event['by']} gave the outcome{_call(mark)}: {said}."
        case "probe" if event["is"] == "absent" and mark.state == mark.was:
            return "evidence", f"The probe{_call(mark)}: not found, which is not proof."
        case "probe":
            return "evidence", f"The probe{_call(mark)}: {said}."
        case "report":
            return "evidence", f"The service's report{_call(mark)}: {said}."
        case "owner":
            return "evidence", f"The operation that it joined: {said}."
        case "reply":
            return "evidence", f"Attempt {mark.attempt}{_call(mark)}: {said}."


def _of_a_call(saga: SagaState, mark: Mark, op: Op) -> Words | None:
    event = mark.event
    match event["e"]:
        case "called":
            return "requested", _called(saga, op, event)
        case "admitted" if joined := event.get("joined"):
            return "joined", f"It has the business key of {joined}, and shares its result."
        case "admitted":
            return "previewed", "Its preview was taken."
        case "filled":
            return "note", "Its refs were filled in."
        case "sent":
            return "attempt", f"Attempt {mark.attempt}{_call(mark)} began."
        case "outcome":
            return _outcome(mark, event)
        case "given_up":
            return "given_up", f"No more attempts{_call(mark)}{_because(mark.reason)}."
        case "discarded":
            return "discarded", f"Discarded: {event['reason']}."
        case "flagged" if event["why"]:
            return "flagged", f"The outcome{_call(mark)} needs a person: {event['why']}."
        case "flagged":
            return "unflagged", "It no longer needs a person."
        case "repeated":
            return "repeated", "A model asked for it again, and was given this same operation."
        case "retried":
            risk = ", though it may already have happened" if mark.was == "unknown" and not mark.idle else ""
            return "retried", f"{event['by']} asked for a retry{_call(mark)}{risk}."
        case "disputed" if event["via"] == "audit":
            return "disputed", f"An audit{_call(mark)} found that {event['reason']}."
        case "disputed":
            return "disputed", f"{event['by']} disputed the outcome{_call(mark)}."
        case "waived":
            return "waived", f"{event['by']} waived the outcome{_call(mark)}."
        case "passed_over":
            return "note", "It was refused for good, so the saga went on without it."
        case "approved":
            return "approved", f"{event['by']} approved it, until {_until(event['until'])}."
        case "denied":
            return "denied", f"{event['by']} denied it."
        case "expired":
            return "approval_expired", "Its approval expired."
    return None


def _of_the_saga(saga: SagaState, mark: Mark) -> Words | None:
    event = mark.event
    match event["e"]:
        case "begun":
            waits = f" It waits until {_until(event['not_before'])}." if "not_before" in event else ""
            return "begun", f"The saga began{f' for {actor}' if (actor := event.get('actor')) else ''}.{waits}"
        case "claimed":
            return (
                "taken_over",
                f"A new owner took over{', as the last one had stopped' if event.get('lapsed') else ''}.",
            )
        case "released" if event["suspend"] >= _NO_LIMIT:
            return "suspended", "Suspended, with no time limit."
        case "released":
            return "suspended", f"Suspended, until {_until(event['t'] + event['suspend'])}."
        case "refused":
            return "refused", f"A call of {event['effect']} was refused{_because(event['reason'])}."
        case "excused":
            return "excused", f"A failed call of {event['effect']} no longer blocks the commit."
        case "commit_requested":
            return "commit_requested", f"Asked to commit by {_until(event['deadline'])}."
        case "abort_requested":
            return "abort_requested", f"{event['by']} asked for the saga to be aborted."
        case "checked":
            return "checked", "The plan passed its checks."
        case "gated":
            return "note", f"The model's answer was held back{_because(event['why'])}."
        case "overwritten":
            return "note", f"Saga {event['by']} unlocked a resource that this one had read."
        case "doubted":
            return "note", "The reply to a database commit was lost."
        case "moved" | "rolled_back":
            state, reason = mark.saga_state, event.get("reason")
            return state, f"{_DECISIONS.get(state, f'The saga is {state}')}{f': {reason}' if reason else ''}."
        case "planned":
            return "note", f"It runs the workflow {event['workflow']}."
        case "started":
            return "note", "Its workflow was run from the top."
        case "stopped":
            return "note", f"That run stopped{_because(event.get('why') or 'until it can go on')}."
        case "parked" if event["needs"] and "why" in event:
            return "flagged", f"It waits for a worker whose {event['needs']} fits it{_because(event['why'])}."
        case "parked" if event["needs"]:
            return "flagged", f"It waits for a worker that has {event['needs']} registered."
        case "parked":
            return "unflagged", "A worker with its code has taken it."
        case "branched":
            parent = "" if event["parent"] is None else f"{saga.branches[event['parent']].path}/"
            return "branch_opened", f"The branch {parent}{event['name']} was opened."
        case "kept" | "lost":
            fate = "kept" if event["e"] == "kept" else "discarded"
            return f"branch_{fate}", f"The branch {saga.branches[event['branch']].path} was {fate}."
        case "closed":
            return "closed", f"{event['by']} closed it as {event['state']}, with part of its history lost."
        case "erased":
            return "erased", f"Its payloads were erased{' by ' + event['by'] if event['by'] else ''}."
    return None


def _words(saga: SagaState, mark: Mark) -> Words:
    kind = mark.event["e"]
    if mark.indirect:
        why = "its database transaction was rolled back" if mark.state == "compensated" else mark.reason
        return "changed", f"The state{_call(mark)} became {mark.state}{_because(why)}."
    words = _of_a_call(saga, mark, mark.leg.op) if mark.leg else _of_the_saga(saga, mark)
    type, text = words or ("note", f"{kind.replace('_', ' ').capitalize()}.")
    if mark.idle:
        text += f" That changed nothing, as it was already {mark.was}."
    conflicts = mark.dispute and kind != "disputed"
    return type, text + (f" This conflicts with what was known: {mark.dispute}." if conflicts else "")


def _masked(saga: SagaState, mark: Mark) -> Mark:
    """With all that the saga came to know is sensitive, which may be more than it knew then."""
    if saga.privacy.redactor is None:
        return mark
    called = mark.leg.op if mark.leg and mark.event["e"] == "called" else None
    reason, dispute = (it and masking.text(saga, it) for it in (mark.reason, mark.dispute))
    return replace(mark, event=masking.event(saga, mark.event, called), reason=reason, dispute=dispute)


def step_of(saga: SagaState, mark: Mark) -> Step:
    mark = _masked(saga, mark)
    event, leg = mark.event, mark.leg
    type, text = _words(saga, mark)
    learned, by = None if mark.indirect else mark.outcome, mark.signed.get("by")
    return Step(
        saga=saga.id,
        seq=mark.seq,
        time=values.moment(event["t"]),
        type=type,
        text=text,
        saga_state=mark.saga_state,
        operation=leg.op.key if leg else None,
        effect=leg.op.effect if leg else None,
        call=leg.kind if leg else None,
        attempt=mark.attempt if type == "attempt" or (learned and "attempt" in event) else None,
        was=mark.was,
        state=mark.state,
        source=_SOURCES.get(source_of(learned), source_of(learned)) if learned else None,
        outcome=OUTCOMES.get(learned["is"], learned["is"]) if learned else None,
        by=by or None,
        why=mark.signed["why"] or None if by else None,
        values={} if mark.indirect else values.of_event(event),
        taken_in=mark.taken_in,
    )
