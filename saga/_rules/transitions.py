"""The states of a saga and of a leg, and every change between them, as data.

A saga moves along `SAGA` when its planner says so. A leg moves along `CALL`: `evidence.py` turns what was said of it,
an `OutcomeKind`, into a `Fact`, and the row of its state gives the next one. Evidence that goes against what was
concluded is in `CONTRADICTIONS`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, Literal, NamedTuple

if TYPE_CHECKING:
    from .state import Leg

SagaPhase = Literal["open", "committing", "committed", "aborting", "aborted"]
LegKind = Literal["do", "undo", "confirm"]
LegState = Literal["staged", "running", "pending", "unknown", "confirmed", "partial", "failed"]
FailureKind = Literal["not_sent", "denied", "rejected"]  # why a leg is `failed`, which decides what its caller is told
Source = Literal["reply", "probe", "report", "verdict", "owner"]

OutcomeKind = Literal[
    "done",
    "claimed",  # UNVERIFIED
    "pending",
    "partial",
    "rejected",
    "denied",
    "not_sent",
    "lost",  # NO_REPLY
    "absent",
    "error",  # a probe could not answer
]
UNVERIFIED: Final = "claimed"  # a reply under `verify`, which a probe must bear out
NO_REPLY: Final = "lost"

Fact = Literal[
    "sent",  # an attempt is about to leave
    "done",  # it happened
    "partial",  # some of it happened
    "accepted",  # the service took it, or its reply is unverified
    "no_reply",  # an attempt ended with no answer
    "void",  # no attempt so far had any effect
    "rejected",  # the service's final word: no effect
    "dropped",  # absent after an unverified reply: a false success
    "vanished",  # absent after `Pending`
    "given_up",  # it had no effect, and will not be tried again
    "retried",  # a person asked for another try
]

MoveKind = Literal[
    "send",
    "probe",
    "watch",  # look at the operation that this one joined
    "admit",  # get an enqueued operation its business key and its locks
    "fill",  # fill in the refs of an operation that a person must see
    "await",  # look at the sagas that the commit waits for
    "check",  # run the checks over the plan, and look for write skew
    "seal",  # commit the saga's one database transaction
]

SAGA: dict[SagaPhase, tuple[SagaPhase, ...]] = {
    "open": ("committing", "aborting"),
    "committing": ("committed", "aborting"),
    "committed": (),
    "aborting": ("aborted",),
    "aborted": ("aborting",),  # a late success must be undone
}

# A fact that a row does not list is stale, and is ignored. One that leads back to the same state updates the leg's
# reason and handle.
CALL: dict[LegState, dict[Fact, LegState]] = {
    "staged": {"sent": "running", "given_up": "failed"},
    "running": {
        "sent": "running",
        "void": "running",
        "done": "confirmed",
        "partial": "partial",
        "accepted": "pending",
        "no_reply": "unknown",
        "rejected": "failed",
        "given_up": "failed",
    },
    "unknown": {
        "sent": "unknown",
        "no_reply": "unknown",
        "done": "confirmed",
        "partial": "partial",
        "accepted": "pending",
        "void": "running",
        "rejected": "failed",
    },
    "pending": {
        "accepted": "pending",
        "done": "confirmed",
        "partial": "partial",
        "rejected": "failed",
        "dropped": "failed",
        "vanished": "unknown",
    },
    "partial": {"done": "confirmed", "retried": "running"},
    "confirmed": {},
    "failed": {"done": "confirmed", "partial": "partial", "accepted": "pending", "retried": "running"},
}


class Contradiction(NamedTuple):
    text: str
    applies: Callable[[Leg, Source], bool] = lambda leg, source: True


# Late evidence that goes against what was already concluded. It flags the saga.
CONTRADICTIONS: dict[tuple[LegState, Fact], Contradiction] = {
    ("staged", "done"): Contradiction("it is reported done, but was never sent"),
    ("staged", "partial"): Contradiction("it is reported partly done, but was never sent"),
    ("failed", "done"): Contradiction("it took effect after it had been recorded as failed"),
    ("failed", "partial"): Contradiction("it partly took effect after it had been recorded as failed"),
    ("failed", "accepted"): Contradiction("the service accepted it after it had been recorded as failed"),
    ("confirmed", "rejected"): Contradiction("it is reported to have no effect, after it had been confirmed"),
    ("partial", "rejected"): Contradiction("it is reported to have no effect, after part of it had happened"),
    ("partial", "done"): Contradiction(
        "the rest of it took effect after its undo was sent",
        lambda leg, source: leg.kind == "do" and bool(leg.op.undo and leg.op.undo.attempts),
    ),
    ("confirmed", "partial"): Contradiction(
        "it is reported partly done, after it had been confirmed",
        lambda leg, source: source == "report" and not leg.was_partial,  # or it is only out of order
    ),
}

OPEN: frozenset[LegState] = frozenset({"running", "pending", "unknown"})
LANDED: frozenset[LegState] = frozenset({"confirmed", "partial"})
SETTLED: frozenset[SagaPhase] = frozenset({"committed", "aborted"})


class IllegalEvent(ValueError):
    """An event that the tables do not allow in the saga's state. It is a bug, or a history that was edited."""
