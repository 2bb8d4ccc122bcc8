"""Questions that several readers ask of a saga, each answered once. A reader adds only its own wording."""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, auto
from typing import TYPE_CHECKING

from . import approvals
from .transitions import LANDED

if TYPE_CHECKING:
    from .state import Op, SagaState


class TookEffect(Enum):
    """Whether an operation's effect is in place at its service, as far as the journal knows."""

    NOT_YET = auto()
    IN_DOUBT = auto()  # an attempt has no final answer
    NO = auto()
    PARTLY = auto()
    HELD = auto()  # a hold that is not confirmed
    YES = auto()
    UNDO_IN_DOUBT = auto()
    PARTLY_UNDONE = auto()
    UNDONE = auto()
    DOUBTED = auto()  # one of its legs was recorded as done, and later evidence says that it was not


def took_effect(saga: SagaState, op: Op) -> TookEffect:
    if saga.doubted and any(leg in saga.doubted for leg in op.legs):
        return TookEffect.DOUBTED
    state = op.state
    if op.void:
        return TookEffect.UNDONE if state == "compensated" else TookEffect.NO
    if state not in LANDED:
        return TookEffect.IN_DOUBT if op.do.in_doubt or state == "pending" else TookEffect.NOT_YET
    if op.undo and op.undo.may_have_landed:
        return TookEffect.PARTLY_UNDONE if op.undo.state == "partial" else TookEffect.UNDO_IN_DOUBT
    if state == "partial":
        return TookEffect.PARTLY
    return TookEffect.HELD if op.is_only_reserved else TookEffect.YES


def waits_for_approval(saga: SagaState, op: Op, now: float) -> bool:
    """False once the saga is bound to abort, since no approval could then get the call sent."""
    if not op.approval.needed or saga.state != "open" or saga.abort_reason:
        return False
    return op.state == "staged" and not (op.joined or op.approval.denied) and bool(approvals.lacks(op, now))


def awaiting_approval(saga: SagaState, now: float) -> list[Op]:
    """The operations to put before a person. Each has its preview, and its exact arguments."""
    ready = (op for op in saga.approvals if op.admitted and not approvals.has_refs(op))
    return [op for op in ready if waits_for_approval(saga, op, now)]


def stands_alone(saga: SagaState) -> bool:
    """Whether it is a lone write that is done and only lacks its commit. Its caller may have been told that it is."""
    return not (saga.decided or saga.abort_reason) and is_done_alone(saga)


def is_done_alone(saga: SagaState) -> bool:
    return saga.alone and any(op.state == "confirmed" and not (op.read_only or op.is_hold) for op in saga.ops)


def may_repeat(earlier: Op, effect: str, writes: Collection[str] | None) -> bool:
    """Whether a new call could be `earlier` in other words. Only declared resources can show that it is not."""
    elsewhere = writes and earlier.writes and set(writes).isdisjoint(earlier.writes)
    return earlier.effect == effect and not elsewhere
