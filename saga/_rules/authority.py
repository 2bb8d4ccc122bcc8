"""What people allow and forbid.

An approval is for a single operation, and so for its exact arguments; it expires, and can be taken back.
"""

from __future__ import annotations

from .state import Event, Leg, Op, SagaState


def wanted(saga: SagaState, op: Op) -> None:
    op.needs_approval = True
    saga.approvals.append(op)


def approved(saga: SagaState, leg: Leg, event: Event) -> None:
    if leg.op.denied is None or leg.state == "failed":
        leg.op.approved_by, leg.op.approved_until, leg.op.denied = event["by"], event["until"], None


def denied(saga: SagaState, leg: Leg, event: Event) -> None:
    op = leg.op
    op.denied = f"{event['by']} denied it{f': {why}' if (why := event['why']) else ''}"
    if not leg.may_have_landed:
        op.approved_by = None
    leg.revision += 1  # an attempt that is about to leave is called off
    if not (op.void or op.lost):
        saga.doom = saga.doom or f"{op.effect} needs approval, and {op.denied}"


def abort_requested(saga: SagaState, event: Event) -> None:
    if saga.state in ("open", "committing"):
        why = f": {event['why']}" if event["why"] else ""
        saga.doom = saga.doom or event.get("reason") or f"{event['by']} asked for it to be aborted{why}"
        for leg in saga.open:
            leg.revision += 1  # an attempt that is about to leave is called off


def expired(saga: SagaState, leg: Leg, event: Event) -> None:
    leg.op.approved_by, saga.checked = None, False
    saga.news.append("approval")


def awaited(saga: SagaState, now: float) -> list[Op]:
    """The operations that wait for a person's word."""
    staged = (op for op in saga.approvals if op.state == "staged" and op.admitted and not op.joined)
    return [op for op in staged if op.denied is None and lacks(op, now)] if saga.state == "open" else []


def lacks(op: Op, now: float) -> str | None:
    """Why an operation that needs approval may not be sent now."""
    if op.denied or op.approved_by is None:
        return op.denied or "it needs approval, and has none"
    return f"its approval by {op.approved_by} has expired" if now >= op.approved_until else None
