"""Calls that a deterministic caller numbers, so that a repeat reaches the same operation whatever its state."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from .._errors import Diverged
from .._rules.fold import about
from .._rules.state import Op, SagaState
from ..effects.contract import Contract
from ..effects.values import canonical, comparable
from . import calling, requests
from .handles import Handle
from .ownership import Run
from .session import Session
from .steps import Procedure


def call(
    session: Session,
    contract: Contract,
    arguments: Mapping[str, Any],
    number: int,
    doubts: Collection[str],
    *,
    patient: bool,
) -> Procedure[Handle]:
    """`doubts` holds the keys of the operations whose final outcomes the caller lacks. Only those can be joined."""
    run = session.run
    digest = _digest(contract.name, requests.validate(session, contract, (), arguments).args)
    if op := operation(run.saga, number):
        if run.saga.numbered[number][1] != digest:
            raise Diverged(
                f"saga {run.saga.id!r}: call {number + 1} was {op.effect} ({op.key}, {op.state}), and is now"
                f" {contract.name if contract.name != op.effect else 'given other arguments'}. Nothing was sent."
                " New work needs a new saga id"
            )
        return (yield from calling.finish(session, op, fresh=False, patient=patient))
    request = yield from calling.prepare(session, contract, (), arguments)

    def find_or_create() -> tuple[Op, bool]:
        session.joinable.clear()  # the journal cannot tell a call that was left from one that is about to be repeated
        doubted = (leg.op for key in doubts if (leg := run.saga.find(key)) and not leg.op.discarded)
        known = next((op for op in doubted if _digest(op.effect, op.args) == digest), None)
        known = known or requests.identify(session, request, by_model=False)
        op = known or requests.create(session, request)
        if not session.replaying:
            run.record(about(op.do, "numbered", number=number, request=digest), urgent=op.staged or bool(known))
        return op, not known

    op, fresh = yield from calling.in_turn(session, contract, find_or_create)
    return (yield from calling.finish(session, op, fresh=fresh, patient=patient))


def _digest(effect: str, args: dict[str, Any]) -> str:
    return hashlib.sha256(canonical([effect, comparable(args)]).encode()).hexdigest()[:32]


def operation(saga: SagaState, number: int) -> Op | None:
    """One that was discarded in an open saga left nothing behind, so its number is free again."""
    op = saga.numbered[number][0] if number in saga.numbered else None
    return None if op and op.discarded and not (saga.decided and op.admitted) else op


def is_latest(run: Run, delivery: str, attempt: int) -> bool:
    """Whether this attempt at some calls may go on. The caller never hears from one that a later one has replaced."""
    latest = run.saga.deliveries.get(delivery, 1)
    if attempt > latest and not run.saga.decided:
        run.record({"e": "redelivered", "delivery": delivery, "attempt": attempt})
    return attempt >= latest


def close(run: Run, count: int, doubts: Collection[str]) -> None:
    """Before a commit by a caller who made `count` calls. A failure that it never heard of spoils the commit."""
    saga = run.saga
    with run.lock:
        for number, (op, _) in saga.numbered.items():
            if number >= count and not (op.void or op.read_only):
                raise Diverged(
                    f"saga {saga.id!r} came to its commit without repeating call {number + 1}, {op.effect} ({op.key},"
                    f" {op.state}). Nothing was sent. New work needs a new saga id"
                )
        for key in () if saga.decided else doubts:
            if (leg := saga.find(key)) and leg.op.told:
                run.record(about(leg, "left"))
