"""The timeline: each thing that was asked, sent, learned or decided, in words and in the export's own terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from .._rules import masking
from .._rules.state import Event, SagaState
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

OUTCOMES = {"claimed": "accepted", "pending": "accepted", "lost": "no_answer", "error": "no_answer"}
_SOURCES = {"owner": "shared"}
_SAID = {
    "done": "it happened",
    "claimed": "it claims success, which is yet to be verified",
    "pending": "accepted, and not done yet",
    "partial": "part of it happened",
    "rejected": "it has no effect",
    "denied": "this attempt was not allowed",
    "not_sent": "this attempt had no effect",
    "lost": "no answer",
    "absent": "not found",
    "error": "no answer",
}


def _because(reason: object) -> str:
    return f" ({reason})" if reason else ""


def _call(mark: Mark) -> str:
    assert mark.leg
    return {"do": "", "undo": " of the undo", "confirm": " of the confirm"}[mark.leg.kind]


def _called(saga: SagaState, mark: Mark) -> Words:
    assert mark.leg
    op, event = mark.leg.op, mark.event
    text = "Requested" + (" by a model" if op.by_model else "") + (f" for {saga.actor}" if saga.actor else "")
    text += f", in the branch {op.branch.path}" if op.branch else ""
    waits = " It waits for approval." if "approval" in event else " It waits for the commit." if op.staged else ""
    return "requested", f"{text}.{waits}"


def _admitted(saga: SagaState, mark: Mark) -> Words:
    if joined := mark.event.get("joined"):
        return "joined", f"It has the business key of {joined}, and shares its result."
    return "previewed", "Its preview was taken."


def _outcome(saga: SagaState, mark: Mark) -> Words:
    event = mark.event
    said = _SAID[event["is"]] + _because(event.get("reason"))
    match event.get("via", "reply"):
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
    return "evidence", f"The {event['via']}{_call(mark)}: {said}."


def _retried(saga: SagaState, mark: Mark) -> Words:
    risk = ", though it may already have happened" if mark.was == "unknown" and not mark.idle else ""
    return "retried", f"{mark.event['by']} asked for a retry{_call(mark)}{risk}."


def _disputed(saga: SagaState, mark: Mark) -> Words:
    if mark.event["via"] == "audit":
        return "disputed", f"An audit{_call(mark)} found that {mark.event['reason']}."
    return "disputed", f"{mark.event['by']} disputed the outcome{_call(mark)}."


def _flagged(saga: SagaState, mark: Mark) -> Words:
    if why := mark.event["why"]:
        return "flagged", f"The outcome{_call(mark)} needs a person: {why}."
    return "unflagged", "It no longer needs a person."


def _parked(saga: SagaState, mark: Mark) -> Words:
    if needs := mark.event["needs"]:
        return "flagged", f"It waits for a worker that has {needs} registered."
    return "unflagged", "A worker with its code has taken it."


def _branch(saga: SagaState, mark: Mark) -> Words:
    event = mark.event
    if event["e"] == "branched":
        parent = "" if event["parent"] is None else f"{saga.branches[event['parent']].path}/"
        return "branch_opened", f"The branch {parent}{event['name']} was opened."
    fate = "kept" if event["e"] == "kept" else "discarded"
    return f"branch_{fate}", f"The branch {saga.branches[event['branch']].path} was {fate}."


def _moved(saga: SagaState, mark: Mark) -> Words:
    state, reason = mark.saga_state, mark.event.get("reason")
    words = {"committing": "The commit was decided", "aborting": "The abort was decided"}
    return state, f"{words.get(state, f'The saga is {state}')}{f': {reason}' if reason else ''}."


def _until(seconds: float) -> str:
    return f"{values.stamp(values.moment(seconds))} UTC"


def _suspended(event: Event) -> str:
    if event["suspend"] >= 100 * 365 * 86400:  # as between the activities of a Temporal workflow
        return "Suspended, with no time limit."
    return f"Suspended, until {_until(event['t'] + event['suspend'])}."


def _plainly(type: str, text: Callable[[Event], str] | str) -> Callable[[SagaState, Mark], Words]:
    return lambda saga, mark: (type, text if isinstance(text, str) else text(mark.event))


_WORDS: dict[str, Callable[[SagaState, Mark], Words]] = {
    "called": _called,
    "admitted": _admitted,
    "sent": lambda saga, mark: ("attempt", f"Attempt {mark.attempt}{_call(mark)} began."),
    "outcome": _outcome,
    "given_up": lambda saga, mark: ("given_up", f"No more attempts{_call(mark)}{_because(mark.reason)}."),
    "discarded": _plainly("discarded", lambda it: f"Discarded: {it['reason']}."),
    "flagged": _flagged,
    "repeated": _plainly("repeated", "A model asked for it again, and was given this same operation."),
    "retried": _retried,
    "disputed": _disputed,
    "erased": _plainly("erased", lambda it: f"Its payloads were erased{' by ' + it['by'] if it['by'] else ''}."),
    "waived": lambda saga, mark: ("waived", f"{mark.event['by']} waived the outcome{_call(mark)}."),
    "approved": _plainly("approved", lambda it: f"{it['by']} approved it, until {_until(it['until'])}."),
    "denied": _plainly("denied", lambda it: f"{it['by']} denied it."),
    "expired": _plainly("approval_expired", "Its approval expired."),
    "begun": _plainly("begun", lambda it: f"The saga began{' for ' + it['actor'] if it.get('actor') else ''}."),
    "claimed": _plainly(
        "taken_over", lambda it: f"A new owner took over{', as the last one had stopped' * bool(it.get('lapsed'))}."
    ),
    "released": _plainly("suspended", _suspended),
    "refused": _plainly("refused", lambda it: f"A call of {it['effect']} was refused{_because(it['reason'])}."),
    "excused": _plainly("excused", lambda it: f"A failed call of {it['effect']} no longer blocks the commit."),
    "commit_requested": _plainly("commit_requested", lambda it: f"Asked to commit by {_until(it['deadline'])}."),
    "abort_requested": _plainly("abort_requested", lambda it: f"{it['by']} asked for the saga to be aborted."),
    "checked": _plainly("checked", "The plan passed its checks."),
    "gated": _plainly("note", lambda it: f"The model's answer was held back{_because(it['why'])}."),
    "overwritten": _plainly("note", lambda it: f"Saga {it['by']} let go of a resource that this one had read."),
    "doubted": _plainly("note", "The reply to a database commit was lost."),
    "moved": _moved,
    "rolled_back": _moved,
    "parked": _parked,
    "branched": _branch,
    "kept": _branch,
    "lost": _branch,
}


def source_of(event: Event) -> str:
    via: str = event.get("via", "reply")
    return _SOURCES.get(via, via)


def _words(saga: SagaState, mark: Mark) -> Words:
    kind = mark.event["e"]
    if mark.indirect:
        why = "its database transaction was rolled back" if mark.state == "compensated" else mark.reason
        return "changed", f"The state{_call(mark)} became {mark.state}{_because(why)}."
    type, text = _WORDS[kind](saga, mark) if kind in _WORDS else ("note", f"{kind.replace('_', ' ').capitalize()}.")
    if mark.idle:
        text += f" That changed nothing, as it was already {mark.was}."
    conflicts = mark.dispute and kind != "disputed"
    return type, text + (f" This conflicts with what was known: {mark.dispute}." if conflicts else "")


def _masked(saga: SagaState, mark: Mark) -> Mark:
    """With all that the saga came to know is sensitive, which may be more than it knew then."""
    if saga.echoes is None:
        return mark
    called = mark.leg.op if mark.leg and mark.event["e"] == "called" else None
    reason, dispute = (it and masking.text(saga, it) for it in (mark.reason, mark.dispute))
    return replace(mark, event=masking.event(saga, mark.event, called), reason=reason, dispute=dispute)


def step_of(saga: SagaState, mark: Mark) -> Step:
    mark = _masked(saga, mark)
    event, leg = mark.event, mark.leg
    type, text = _words(saga, mark)
    learned, by = event["e"] == "outcome" and not mark.indirect, mark.by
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
        source=source_of(event) if learned else None,
        outcome=OUTCOMES.get(event["is"], event["is"]) if learned else None,
        by=by or None,
        why=event["why"] or None if by else None,
        values={} if mark.indirect else values.of_event(event),
        taken_in=mark.taken_in,
    )
