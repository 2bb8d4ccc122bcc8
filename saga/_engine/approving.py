"""Asking for approval, and a person's answer. Answering needs only the database."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from .._rules import authority, masking
from .._rules.fold import about
from .._rules.state import Event, Op, SagaState
from ..effects.outcomes import InvalidCall
from ..effects.values import decode
from ..stores import places
from . import verdicts
from .host import Host, log, view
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
    masked: bool = False
    """Some of `args` or `preview` is shown as `***`. `approvals(reveal=True)` has all of it."""


def approval_of(saga: SagaState, op: Op, *, reveal: bool = False) -> Approval:
    exact = op.filled or op.args, op.preview
    args, preview = exact if reveal else (masking.arguments(saga, op), masking.derived(saga, op, op.preview))
    shown = {name: decode(value) for name, value in args.items()}
    masked = (args, preview) != exact
    return Approval(op.key, saga.id, op.effect, shown, decode(preview), saga.scope, saga.actor, masked)


def wanted(host: Host, *, reveal: bool = False) -> Procedure[list[Approval]]:
    found: list[Approval] = []
    for place in sorted((yield Query(partial(places.starting_with, host.store, APPROVALS)))):
        for stored in (yield Query(partial(host.store.load_many, [place.uid]))):
            if stored.torn:
                log.error("the approvals of saga %r are left out: %s", stored.id, stored.unreadable or "it is torn")
                continue
            saga = view(stored)
            found += [approval_of(saga, op, reveal=reveal) for op in authority.awaited(saga, host.store.now())]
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
