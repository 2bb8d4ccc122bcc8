"""Calls that a deterministic caller numbers, so that a repeat reaches the same operation whatever its state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..._errors import Diverged
from ..._rules.fold import leg_event
from ..._rules.state import Op, SagaState
from ...effects.contract import Contract
from ...effects.identity import Identity, same_arguments, shortened
from ..core.execution import Execution
from ..core.steps import Procedure
from ..dispatch.operation_handle import Handle
from . import call, requests
from .state import IF_A_RETRY, Session


def run_call(
    session: Session,
    contract: Contract,
    arguments: Mapping[str, Any],
    number: int,
    doubts: Collection[str],
    *,
    wait_for_pending: bool,
) -> Procedure[Handle]:
    """`doubts` holds the keys of the operations whose final outcomes the caller lacks. Only those can be joined."""
    execution = session.execution
    args = requests.validate(session, contract, (), arguments).args
    identity = Identity(args)
    if op := operation(execution.saga, number):
        is_that_call = op.effect == contract.name and identity.matches(Identity(op.args))
        if not (is_that_call or identity.has_digest(contract.name, execution.saga.numbered[number][1])):
            raise Diverged(
                f"saga {execution.saga.id!r}: call {number + 1} was {op.effect} ({op.key}, {op.state}), and is now"
                f" {contract.name if contract.name != op.effect else 'given other arguments'}. Nothing was sent."
                f" {IF_A_RETRY}"
            )
        return (yield from call.result_or_raise(session, op, fresh=False, wait_for_pending=wait_for_pending))
    request = yield from call.prepare(session, contract, (), arguments)

    def find_or_create() -> tuple[Op, bool]:
        session.joinable.clear()  # the journal cannot tell an abandoned call from one that is about to be repeated
        doubted = (leg.op for key in doubts if (leg := execution.saga.find(key)) and not leg.op.discarded)
        known = next((op for op in doubted if op.effect == contract.name and same_arguments(op.args, args)), None)
        known = known or requests.identify(session, request, by_model=False)
        op = known or requests.create(session, request)
        if not session.replaying:
            digest = shortened(identity.digest(contract.name), 32)
            numbered = leg_event(op.do, {"e": "numbered", "number": number, "request": digest})
            execution.record(numbered, urgent=op.staged or bool(known))
        return op, not known

    op, fresh = yield from call.record_when_free(session, request, find_or_create)
    return (yield from call.result_or_raise(session, op, fresh=fresh, wait_for_pending=wait_for_pending))


def operation(saga: SagaState, number: int) -> Op | None:
    """The operation with this number. One discarded in an open saga had no effect, so its number is free again."""
    op = saga.numbered[number][0] if number in saga.numbered else None
    return None if op and op.discarded and not (saga.decided and op.admitted) else op


def is_latest(execution: Execution, delivery: str, attempt: int) -> bool:
    """Whether this attempt at a group of calls may go on. The caller never gets a superseded attempt's reply."""
    latest = execution.saga.deliveries.get(delivery, 1)
    if attempt > latest and not execution.saga.decided:
        execution.record({"e": "redelivered", "delivery": delivery, "attempt": attempt})
    return attempt >= latest


def close(execution: Execution, count: int, doubts: Collection[str]) -> None:
    """Prepare the commit of a caller who made `count` calls. A failure that it was never told of blocks the commit."""
    saga = execution.saga
    with execution.lock:
        for number, (op, _) in saga.numbered.items():
            if number >= count and not (op.void or op.read_only):
                raise Diverged(
                    f"saga {saga.id!r} came to its commit without repeating call {number + 1}, {op.effect} ({op.key},"
                    f" {op.state}). Nothing was sent. {IF_A_RETRY}"
                )
        if not saga.decided:
            for key in doubts:
                if (leg := saga.find(key)) and leg.op.told:
                    execution.record(leg_event(leg, {"e": "left"}))
