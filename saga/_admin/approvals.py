"""Listing the operations that await approval, and approving or denying one. Both need only the database."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from .._engine.core import loading, stamping
from .._engine.core.access import JournalAccess
from .._engine.core.loading import view
from .._engine.core.locks import APPROVALS
from .._engine.core.logs import log
from .._engine.core.steps import Procedure, Query
from .._rules import approvals, masking, status
from .._rules.events import JournalEvent, LegEvent
from .._rules.fold import leg_event
from .._rules.state import Op, SagaState
from ..effects.outcomes import InvalidCall
from ..effects.values import decode
from ..stores import lock_queue
from . import verdicts

APPROVAL_LIFE = 24 * 3600.0


@dataclass(frozen=True)
class Approval:
    """An operation that waits for `coordinator.approve(key, by=)`."""

    key: str
    saga_id: str
    effect: str
    args: dict[str, Any]
    preview: Any
    scope: str | None
    actor: str | None
    masked: bool = False
    """Some of `args` or `preview` is shown as `***`. `approvals(reveal=True)` has all of it."""


def approval_of(saga: SagaState, op: Op, *, reveal: bool = False) -> Approval:
    exact = op.filled or op.args, op.preview
    args, preview = exact if reveal else (masking.arguments(saga, op), masking.derived(saga, op, op.preview))
    shown = {name: decode(value) for name, value in args.items()}
    masked = (args, preview) != exact
    return Approval(op.key, saga.id, op.effect, shown, decode(preview), saga.scope, saga.actor, masked)


def wanted(access: JournalAccess, *, reveal: bool = False) -> Procedure[list[Approval]]:
    found: list[Approval] = []
    for row in sorted((yield Query(partial(lock_queue.starting_with, access.store, APPROVALS)))):
        for stored in (yield Query(partial(access.store.load_many, [row.uid]))):
            if stored.torn:
                log.error("the approvals of saga %r are left out: %s", stored.id, stored.unreadable or "it is torn")
                continue
            saga = view(stored)
            found += [approval_of(saga, op, reveal=reveal) for op in status.awaiting_approval(saga, access.store.now())]
    return found


def answer(access: JournalAccess, key: str, by: str, why: str, life: float | None) -> Procedure[None]:
    """Approve an operation for `life` seconds, or with None deny it."""
    saga, leg = yield from loading.find(access, key)
    signed = verdicts.signature(access, by, why)
    stamping.add_reading(signed, access.store.clock)  # so that it expires on time even if the clock is set back
    op, events = leg.op, list[JournalEvent]()
    if leg.kind != "do" or op.joined or not (op.approval.needed or leg in saga.flags):
        raise verdicts.refusal(saga, leg, "it needs no approval")
    if life is not None and approvals.has_refs(op) and not op.discarded:
        problem = "an argument is still a ref, so what would be sent is not known. Approve it once it is in approvals()"
        raise verdicts.refusal(saga, leg, problem)
    if life is not None and leg.state == "failed" and leg.failure == "denied" and leg in saga.flags:
        # Its authority had run out when it was released, so it needs another attempt too.
        events = [leg_event(leg, {"e": "retried", "seen": leg.state}, signed)]
    elif op.state not in ("staged", "running") or leg.in_doubt:
        problem = f"its saga is {saga.state}, and only a call that waits to be sent can be approved or denied"
        raise verdicts.refusal(saga, leg, problem, op.state)
    elif life is not None and op.approval.denied:
        raise verdicts.refusal(saga, leg, op.approval.denied)
    decision: LegEvent = (
        leg_event(leg, {"e": "denied"}, signed)
        if life is None
        else leg_event(leg, {"e": "approved", "until": signed["t"] + life}, signed)
    )
    yield from verdicts.post(access, saga, decision, *events)
    if life is None:  # an attempt that is not in the journal by now is cancelled
        saga, leg = yield from loading.find(access, key)
        if leg.may_have_landed:
            raise InvalidCall(
                f"saga {saga.id!r}: the denial of {op.effect} ({op.key}) is recorded, but may be too late, as the call"
                f" is {leg.state}. The saga aborts if it still can; see its receipt"
            )
