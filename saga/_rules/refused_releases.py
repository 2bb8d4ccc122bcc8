"""A release in a chat that its service refused for good, past the point of no return. It needs no person.

It keeps no lock, and the saga passes over it. Releases that wait on it are sent only if the model gives it up. They
are dropped when the turn answers, or when its time to be resumed is over.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .events import JournalEvent
from .transitions import LANDED

if TYPE_CHECKING:
    from .state import Leg, Op, SagaState

TURN = "turn:"  # how the ids of a chat's sagas start


def is_one(saga: SagaState, op: Op) -> bool:
    leg = op.do
    if not (leg.state == "failed" and leg.failure == "rejected" and op.staged and saga.id.startswith(TURN)):
        return False
    is_past_return = saga.state == "committing" and any(it.state in LANDED for it in saga.no_return)
    return is_past_return and not (leg.waived or op.told or op.joined or leg in saga.disputes or leg in saga.flags)


def of(saga: SagaState) -> list[Op]:
    return [op for op in saga.deferred if is_one(saga, op)] if saga.state == "committing" else []


def unsent(saga: SagaState) -> list[Leg]:
    """The releases and confirms that have had no effect so far, and that the commit has yet to make."""
    ops = [op for op in saga.deferred if not (op.void or op.joined or op.in_discarded_branch)]
    legs = [*(op.do for op in ops if op.staged), *(op.leg("confirm") for op in ops if op.is_hold)]
    return [leg for leg in legs if leg.state in ("staged", "running") and not (leg.in_doubt or leg.waived)]


def passing_over(ops: list[Op]) -> list[JournalEvent]:
    return [{"e": "passed_over", "op": op.n} for op in ops]


def dropping_the_rest(saga: SagaState) -> list[JournalEvent]:
    """The events that end the saga without what waits. None, if that includes a hold or a call that was tried."""
    refused, rest = of(saga), unsent(saga)
    if not refused or any(leg.op.do.state != "staged" for leg in rest):
        return []
    reason = f"it was to follow {refused[0].effect}, which was refused"
    dropped: list[JournalEvent] = [
        {"e": "discarded", "op": leg.op.n, "reason": reason} for leg in rest if leg.kind == "do"
    ]
    return [*dropped, *passing_over(refused)]
