"""Sending and resolving an operation while its caller waits for it."""

from __future__ import annotations

import math

from ..._rules.fold import leg_event
from ..._rules.resolution import Advice, advise, attempt_limit
from ..._rules.state import Op, uid_of
from ...stores.clock import Deadline
from ..core.execution import Execution, SagaAborting
from ..core.locks import Deadlock
from ..core.steps import Procedure, WouldBlock
from ..dispatch.operation_handle import Handle
from ..dispatch.perform import perform
from ..dispatch.settle import LINGER


def drive_until_resolved(
    execution: Execution, op: Op, *, wait_for_pending: bool = True, deadline: Deadline | None = None
) -> Procedure[None]:
    """Send and resolve an operation until it is no longer open, or the caller has waited long enough."""
    owner = uid_of(op.joined) if op.joined and execution.saga.isolation.has_lock_rows else None
    driving = _drive(execution, op, wait_for_pending, deadline, owner)
    return _waiting_for_owner(execution, owner, driving) if owner else driving


def _waiting_for_owner(execution: Execution, uid: str, driving: Procedure[None]) -> Procedure[None]:
    """The owner of a joined operation may leave it open while it waits for a resource that this saga holds."""
    try:
        with execution.locks.waiting_for(uid):
            yield from driving
    except Deadlock as deadlock:
        execution.begin_abort(str(deadlock))
        raise SagaAborting from None
    if uid in execution.locks.declared and execution.owned and not execution.saga.decided:
        yield from execution.locks.release_locks()


def _drive(
    execution: Execution, op: Op, wait_for_pending: bool, deadline: Deadline | None, owner: str | None
) -> Procedure[None]:
    leg, saga = op.do, execution.saga
    if execution.runtime.routes and not execution.runtime.serves(op.effect):
        return
    action = execution.runtime.contracts[op.effect].do
    # A worker's run of a workflow does not wait for a write: it stops, and the saga's next passes go on with it.
    leaves = saga.workflow is not None and saga.unattended and not op.read_only
    last_attempt = len(leg.attempts) + attempt_limit(leg, action.retry)
    if leg in saga.flags:
        yield from execution.read_inbox()  # a report or a verdict may have settled it
    while True:
        with execution.lock:
            unfinished = leg in saga.open or op in saga.awaiting_admission
            if not unfinished or leg.paused or (leg.state == "pending" and not wait_for_pending):
                return
            execution.check()
            now, seen = execution.now(), execution.changed.count
            advice = Advice() if leg in execution.busy or not op.admitted else advise(saga, leg, action, now)
            if advice.record:
                execution.record(advice.record, urgent=True)
                continue
            move = advice.move
            if deadline is None and (leg.attempts or move is None or move.kind != "send"):
                deadline = execution.deadline(min(action.wait, LINGER) if leaves else action.wait, now)
            end = deadline.at if deadline else math.inf
            in_time = move is not None and move.at <= end
            if move and move.kind == "send" and (not in_time or len(leg.attempts) >= last_attempt):
                if not (leg.in_doubt or leaves):  # it had no effect, and its caller will not wait for more
                    execution.record(leg_event(leg, {"e": "given_up"}), urgent=True)
                    continue
                if len(leg.attempts) >= last_attempt:
                    return
            in_other_hands = leg in execution.busy or not op.admitted or op.joined is not None
            go = move is not None and in_time and move.at <= now
            if go:
                execution.busy.add(leg)
        if move and go:
            yield from perform(execution, move)
            continue
        if now >= end or (not leg.in_flight and (advice.hopeless or (leg in saga.flags and not in_time))):
            return
        until = min(move.at if move else end, advice.review_at or end, end)
        if owner and not saga.decided:
            yield from execution.locks.declare_waits([owner])
        try:
            yield from execution.pause(seen, until, on_others=in_other_hands)
        except WouldBlock as cure:
            raise Handle(execution, op).error(f". {cure}") from None
