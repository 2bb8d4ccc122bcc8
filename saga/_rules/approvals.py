"""How approvals, denials and requests to abort change a saga's state.

An approval is for a single operation, and so for its exact arguments; it expires, and can be revoked.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from .events import AbortRequested, ApprovalDenied, ApprovalExpired, Approved

if TYPE_CHECKING:
    from .state import Leg, Op, SagaState


class ApprovalState(NamedTuple):
    """One operation's approval."""

    needed: bool = False
    by: str | None = None  # who approved it, until that expires or is revoked
    until: float = 0.0
    denied: str | None = None  # who denied it, and why
    blind: bool = False  # it was given while an argument was a ref, as 0.1.0 allowed


def wanted(saga: SagaState, op: Op) -> None:
    op.approval = ApprovalState(needed=True)
    saga.approvals.append(op)


def approved(saga: SagaState, leg: Leg, event: Approved) -> None:
    if leg.op.approval.denied is None or leg.state == "failed":
        leg.op.approval = leg.op.approval._replace(
            by=event["by"], until=event["until"], denied=None, blind=has_refs(leg.op)
        )


def has_refs(op: Op) -> bool:
    """Whether an argument is still a ref, so that nobody can be shown what would be sent."""
    return bool(op.uses) and op.filled is None


def filled_at_release(saga: SagaState, uses: Iterable[int]) -> Op | None:
    """One of these operations whose result will not exist before the decision."""
    return next((op for op in (saga.ops[n] for n in uses) if op.state == "staged" and not op.joined), None)


def can_be_filled(saga: SagaState, op: Op) -> bool:
    """Whether a staged operation has refs, and every result that they stand for is as final as it will get."""
    if not (has_refs(op) and op.admitted and op.state == "staged" and not op.joined):
        return False
    return not any(saga.ops[n].do.is_open or saga.ops[n].do.state == "staged" for n in op.uses)


def unseen(used: str) -> str:
    return (
        f"it needs approval, and an argument is the result of {used}, which is staged until the commit, so nobody"
        f" could see what they approve. Declare {used} with stageable=False, or make this call in a later saga"
    )


def filled(saga: SagaState, op: Op) -> None:
    if op.approval.needed:
        op.approval = op.approval._replace(by=None, blind=False)
        saga.news.append("approval")


def denied(saga: SagaState, leg: Leg, event: ApprovalDenied) -> None:
    op = leg.op
    denial = f"{event['by']} denied it{f': {why}' if (why := event['why']) else ''}"
    op.approval = op.approval._replace(by=op.approval.by if leg.may_have_landed else None, denied=denial)
    leg.revision += 1  # cancels an attempt that is planned but not yet sent
    if not (op.void or op.in_discarded_branch):
        saga.abort_reason = saga.abort_reason or f"{op.effect} needs approval, and {op.approval.denied}"


def abort_requested(saga: SagaState, event: AbortRequested) -> None:
    if saga.state in ("open", "committing"):
        why = f": {event['why']}" if event["why"] else ""
        saga.abort_reason = saga.abort_reason or event.get("reason") or f"{event['by']} asked for it to be aborted{why}"
        for leg in saga.open:
            leg.revision += 1  # cancels an attempt that is planned but not yet sent


def expired(saga: SagaState, leg: Leg, event: ApprovalExpired) -> None:
    leg.op.approval, saga.checked = leg.op.approval._replace(by=None), False
    saga.news.append("approval")


def lacks(op: Op, now: float) -> str | None:
    """Why an operation that needs approval may not be sent now."""
    if op.approval.denied or op.approval.by is None:
        return op.approval.denied or "it needs approval, and has none"
    if op.approval.blind:
        return f"its approval by {op.approval.by} was given before its arguments were known"
    return f"its approval by {op.approval.by} has expired" if now >= op.approval.until else None
