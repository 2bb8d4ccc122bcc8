"""The calls that can still be seen in what is left of a torn saga. They are for people to read, never to act on."""

from __future__ import annotations

from . import fold
from .events import Called
from .state import SagaState


def calls(saga: SagaState) -> SagaState:
    """A stand-in with an operation for each `called` event that is left, so that its arguments can be masked."""
    found = SagaState(saga.id, saga.uid)
    for event in saga.remains:
        if event and event["e"] == "called":
            call: Called = {
                "e": "called",
                "t": event["t"],
                "effect": event["effect"],
                "args": event["args"],
                "traits": event["traits"],
                "after": [],
                "sensitive": event.get("sensitive", {}),
            }
            fold.apply(found, call)
    return found
