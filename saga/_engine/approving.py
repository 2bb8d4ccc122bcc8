"""Asking for approval, and a person's answer. Answering needs only the database."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from .._receipt import entry_of
from .._rules import authority
from .._rules.fold import about
from .._rules.state import Event
from ..effects.outcomes import InvalidCall
from ..effects.values import decode
from ..stores import places
from . import verdicts
from .host import Host, view
from .locking import APPROVALS
from .steps import Procedure, Query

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


def wanted(host: Host) -> Procedure[list[Approval]]:
    found: list[Approval] = []
    for place in sorted((yield Query(partial(places.in_queues, host.store, APPROVALS[:1])))):
        if stored := (yield Query(partial(host.store.load, place.uid, by="uid"))):
            saga = view(stored)
            for op in authority.awaited(saga, host.store.now()):
                args, preview = entry_of(saga, op).args, decode(op.preview)
                found.append(Approval(op.key, saga.id, op.effect, args, preview, saga.scope, saga.actor))
    return found


def answer(host: Host, key: str, by: str, why: str, life: float | None) -> Procedure[None]:
    """Approve an operation for `life` seconds, or with None deny it."""
    signed = verdicts.signature(host, by, why)
    saga, leg = yield from verdicts.find(host, key)
    op, events = leg.op, list[Event]()
    if leg.kind != "do" or op.joined or not (op.needs_approval or leg in saga.flags):
        raise verdicts.refusal(saga, leg, "it needs no approval")
    if life is not None and leg.state == "failed" and leg.failure == "denied" and leg in saga.flags:
        events = [about(leg, "retried", seen=leg.state, **signed)]  # its authority had run out at its release
    elif op.state not in ("staged", "running") or leg.in_doubt:
        problem = f"its saga is {saga.state}, and only a call that waits to be sent can be approved or denied"
        raise verdicts.refusal(saga, leg, problem, op.state)
    elif life is not None and op.denied:
        raise verdicts.refusal(saga, leg, op.denied)
    word = (
        about(leg, "denied", **signed) if life is None else about(leg, "approved", until=signed["t"] + life, **signed)
    )
    yield from verdicts.post(host, saga, word, *events)
    if life is None:  # an attempt that is not in the journal by now is called off
        saga, leg = yield from verdicts.find(host, key)
        if leg.may_have_landed:
            raise InvalidCall(
                f"saga {saga.id!r}: the denial of {op.effect} ({op.key}) is recorded, but may be too late, as the call"
                f" is {leg.state}. The saga aborts if it still can; see its receipt"
            )
