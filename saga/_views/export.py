"""The audit trail: a record of each saga, each of its operations, and each step. A change to a field raises VERSION."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import Any

from .._receipt import is_residue, reason_of_saga
from .._rules import masking
from .._rules.state import Leg, Op, SagaState
from .._rules.status import TookEffect, took_effect
from .._rules.transitions import OPEN, SETTLED, UNVERIFIED
from ..stores.store import uid_at
from . import values
from .history import History, Mark, state_of
from .timeline import Step, step_of

VERSION = 1


@dataclass(frozen=True)
class Saga:
    saga: str
    uid: str
    state: str
    needs_attention: bool
    reason: str | None
    actor: str | None
    scope: str | None
    began: datetime
    updated: datetime
    operations: int
    can_abort: bool
    pruned: bool
    erased: bool


@dataclass(frozen=True)
class Call:
    """An operation's own call, its confirm or its undo."""

    call: str
    key: str
    state: str
    attempts: int
    waived: bool
    acknowledged: Step | None
    """The service's first answer that it had taken the request."""
    evidence: Step | None
    """What its state rests on."""


@dataclass(frozen=True)
class Operation:
    saga: str
    operation: str
    number: int
    effect: str
    state: str
    took_effect: str
    text: str
    reason: str | None
    needs_attention: bool
    requested: datetime
    actor: str | None
    by_model: bool
    approved_by: str | None
    args: dict[str, Any]
    preview: Any
    result: Any
    result_cut: bool
    writes: list[str]
    reads: list[str]
    business_key: str | None
    branch: str | None
    after: list[str]
    shares: str | None
    read_from: list[str]
    residue: bool
    exposed: bool
    calls: list[Call]


def began(uid: str) -> datetime:
    return values.moment(int(uid[:14], 16) / 256_000)


def first_uid(when: datetime) -> str:
    """No saga that began then or later has a lower one."""
    return uid_at(max(when.timestamp(), 0))


def saga_of(saga: SagaState) -> Saga:
    abort_reason = masking.text(saga, saga.abort_reason) if saga.abort_reason and saga.can_abort else None
    return Saga(
        saga=saga.id,
        uid=saga.uid,
        state=saga.state,
        needs_attention=saga.needs_attention or (saga.torn and saga.state not in SETTLED),
        reason="; ".join(
            filter(None, (reason_of_saga(saga), abort_reason and f"it is about to abort, as {abort_reason}"))
        )
        or None,
        actor=saga.actor,
        scope=saga.scope,
        began=began(saga.uid),
        updated=values.moment(saga.updated),
        operations=len(saga.ops),
        can_abort=saga.can_abort and not (abort_reason or saga.torn),
        pruned=saga.pruned is not None,
        erased=saga.privacy.erased,
    )


_TOOK_EFFECT = {
    TookEffect.NOT_YET: "not_yet",
    TookEffect.IN_DOUBT: "unknown",
    TookEffect.NO: "no",
    TookEffect.PARTLY: "partly",
    TookEffect.HELD: "held",
    TookEffect.YES: "yes",
    TookEffect.UNDO_IN_DOUBT: "unknown",
    TookEffect.PARTLY_UNDONE: "partly",
    TookEffect.UNDONE: "undone",
    TookEffect.DOUBTED: "unknown",
}


def _acknowledges(mark: Mark) -> bool:
    return "attempt" in mark.event and mark.event.get("is") in ("done", UNVERIFIED, "pending", "partial")


def _decides(mark: Mark) -> bool:
    is_verdict = mark.event.get("via") == "verdict" and not mark.idle
    return mark.was is not None and mark.event["e"] != "sent" and (mark.state != mark.was or is_verdict)


def call_of(history: History, leg: Leg) -> Call:
    saga, marks = history.saga, [mark for mark in history.of[leg.op] if mark.leg is leg]
    acknowledged = next(filter(_acknowledges, marks), None)
    evidence = next(filter(_decides, reversed(marks)), None)
    state = state_of(leg)
    return Call(
        call=leg.kind,
        key=leg.key,
        state=state,
        attempts=len(leg.attempts),
        waived=leg.waived,
        acknowledged=step_of(saga, acknowledged) if acknowledged else None,
        evidence=step_of(saga, evidence) if evidence and evidence.state == state else None,
    )


def is_flagged(saga: SagaState, op: Op) -> bool:
    return any(leg in saga.flags or leg in saga.disputes for leg in op.legs)


def operation_of(history: History, op: Op) -> Operation:
    saga = history.saga
    shown, marks = values.of_operation(saga, op), history.of[op]
    return Operation(
        saga=saga.id,
        operation=op.key,
        number=op.n,
        effect=op.effect,
        state=op.state,
        took_effect=_TOOK_EFFECT[took_effect(saga, op)],
        text=shown.text,
        reason=shown.reason,
        needs_attention=is_flagged(saga, op),
        requested=values.moment(op.at),
        actor=saga.actor,
        by_model=op.by_model,
        approved_by=op.approval.by,
        args=shown.args,
        preview=shown.preview,
        result=shown.result,
        result_cut=op.do.cut is not None,
        writes=shown.writes,
        reads=shown.reads,
        business_key=shown.business_key,
        branch=op.branch.path if op.branch else None,
        after=[saga.ops[n].key for n in sorted({*op.after, *op.built_on})],
        shares=op.joined,
        read_from=history.read_from.get(op, []),
        residue=is_residue(saga, op),
        exposed=op.open_world and op.state == "compensated",
        calls=[call_of(history, leg) for leg in op.legs if leg is op.do or any(it.leg is leg for it in marks)],
    )


def notable(saga: SagaState, most: int) -> list[Op]:
    """The operations to show where there is no room for all: those in trouble, what they rest on, then the first."""
    flagged = [op for op in saga.ops if is_flagged(saga, op)]
    troubled = [*flagged, *(op for op in saga.ops if op.state in OPEN or op.state in ("partial", "failed"))]
    before = (saga.ops[n] for op in troubled for n in op.after)
    return sorted(islice(dict.fromkeys(chain(troubled, before, saga.ops)), most), key=lambda op: op.n)


def records(history: History, only: Op | None = None) -> Iterator[dict[str, Any]]:
    saga = history.saga

    def record(kind: str, view: object) -> dict[str, Any]:
        return {"version": VERSION, "record": kind, **vars(view)}

    yield record("saga", saga_of(saga))
    for op in [only] if only else saga.ops:
        yield record("operation", operation_of(history, op))
    for mark in history.of[only] if only else history.marks:
        yield record("step", step_of(saga, mark))
