"""What is left of a torn saga, in words."""

from __future__ import annotations

from collections.abc import Iterator

from .._rules import masking, remains
from .._rules.state import SagaState
from ..effects.values import decode
from . import values

_STATES = {"commit_requested": "It was asked to commit.", "rolled_back": "Its database transaction was rolled back."}


def what_is_left(saga: SagaState) -> Iterator[str]:
    """Results and reasons are left out: the event that marked them as sensitive may be among those lost."""
    calls = remains.calls(saga)
    ops, is_numbered = iter(calls.ops), True
    for event in saga.remains:
        if event is None:
            is_numbered = False  # a call's number is the count of those before it
            yield "Rows are missing here."
            continue
        kind, leg = event["e"], f"The {event['leg']} of call" if "leg" in event else "Call"
        if kind == "called":
            op = next(ops)
            args = values.plain({name: decode(it) for name, it in masking.arguments(calls, op).items()})
            text = f"{f'Call #{op.n}' if is_numbered else 'A call'}: {op.effect} {values.as_text(args, 300)}."
        elif kind == "sent":
            text = f"{leg} #{event['op']} was sent."
        elif kind == "outcome":
            text = f"{leg} #{event['op']} had the outcome {event['is']}."
        elif kind == "moved":
            text = f"It became {event['to']}."
        elif kind in _STATES:
            text = _STATES[kind]
        else:
            continue
        yield f"{values.stamp(values.moment(event['t']))} UTC: {text}"
