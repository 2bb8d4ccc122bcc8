"""A saga is *torn* when a failover or a restore has lost rows of its history, and its owner has written past the loss.

What is left would be misread, so it is never folded, and nothing is sent on the strength of it. A person closes the
saga. Its history is then a beginning and a `closed` event, which keeps what was left for people to read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .events import Begun, Closed, JournalEvent, Signed
    from .state import SagaState
    from .transitions import SagaPhase

LOST = "part of its history was lost, so it is not known which of its calls took effect"


def ends_early(state: str, events: Sequence[JournalEvent]) -> bool:
    """Whether a saga's row has a state that its history never reaches. Only these three always have an event."""
    if state not in ("committing", "committed", "aborted"):
        return False
    return not any(event.get("to") == state or event["e"] in ("pruned", "closed") for event in reversed(events))


def beginning(remains: Sequence[JournalEvent | None], t: float) -> Begun:
    """Whose saga it was, if that is left, and nothing that would give a worker something to do."""
    begun: Begun = {"e": "begun", "t": t, "resume_within": 0.0}
    if remains and (first := remains[0]) and first["e"] == "begun":
        begun["t"], begun["scope"], begun["actor"] = first["t"], first.get("scope"), first.get("actor")
    return begun


def closed_as(state: str) -> SagaPhase:
    """A saga that its owner committed stays committed."""
    return "committed" if state == "committed" else "aborted"


def closing(state: str, remains: Sequence[JournalEvent | None], signed: Signed) -> list[JournalEvent]:
    """The history that replaces a torn one."""
    event: Closed = {"e": "closed", "state": closed_as(state), "remains": remains, **signed}
    return [beginning(remains, signed["t"]), event]


def closed(saga: SagaState, event: Closed) -> None:
    saga.state, saga.torn, saga.closed = event["state"], True, True
    saga.remains = () if isinstance(event["remains"], str) else tuple(event["remains"])  # erasure leaves a mask
    saga.reason = f"{LOST}. {event['by']} closed it" + (f": {event['why']}" if event["why"] else "")
