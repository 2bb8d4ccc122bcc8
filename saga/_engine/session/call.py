"""One call of an effect, from its arguments to an operation that is confirmed or staged, or to an error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ..._errors import Conflict, in_saga, not_sent
from ..._rules import approvals, labels, masking, order, workflows
from ..._rules.branches import BranchState
from ..._rules.events import NOT_RECORDED, Refused
from ..._rules.fold import leg_event
from ..._rules.state import Op
from ..._rules.transitions import OPEN
from ...effects.call import Call
from ...effects.contract import Contract
from ...effects.operation import Unresolved
from ...effects.outcomes import Denied, NotSent, SagaError, describe
from ...effects.values import TooLarge
from ...stores.clock import Deadline
from ..core import routing
from ..core.execution import Execution, LeaseLost, SagaAborting
from ..core.locks import Deadlock
from ..core.steps import Invoke, Procedure, Spawn
from ..dispatch import admission, attempts, business_keys, call_inputs, outcomes, read_tracking, settle, transactional
from ..dispatch.operation_handle import Handle, with_placeholders
from . import branches
from .driving import drive_until_resolved
from .requests import AskAgain, Held, Request, comes_after, create, identify, invalid, name_resources, validate
from .state import Session

T = TypeVar("T")

# How the reason begins when a workflow's call is refused at its admission. Later runs get the same error from that.
REFUSALS: dict[type[SagaError], str] = {Conflict: "it was refused for a conflict: ", Denied: "it was denied: "}


@dataclass(slots=True)
class Place:
    """Where a call stands among the concurrent tasks of a workflow."""

    task: str | None = None
    op: Op | None = None  # once it has one
    was_answered: bool = False  # an earlier run had got its outcome, or staged it


def call(
    session: Session,
    contract: Contract,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    wait_for_pending: bool = True,
    place: Place | None = None,
) -> Procedure[Handle]:
    """Without `wait_for_pending`, return as soon as the operation is pending."""
    request = yield from prepare(session, contract, args, kwargs)
    request.task = place.task if place else None

    def find_or_create() -> tuple[Op, bool]:
        known = identify(session, request, by_model=False)
        return (known, False) if known else (create(session, request), True)

    op, fresh = yield from record_when_free(session, request, find_or_create)
    if place:
        place.op, place.was_answered = op, not fresh and op.state not in OPEN
    handle = yield from result_or_raise(session, op, fresh=fresh, wait_for_pending=wait_for_pending)
    handle._returned = True
    return handle


def result_or_raise(session: Session, op: Op, *, fresh: bool, wait_for_pending: bool) -> Procedure[Handle]:
    """Take a call's operation as far as it goes, and return it or raise."""
    handle = yield from run_operation(session, op, fresh=fresh, wait_for_pending=wait_for_pending)
    if op.state in ("confirmed", "staged") or (op.state == "pending" and not wait_for_pending) or op.withdrawn:
        return handle
    if handle.retraced and op.do.state in ("confirmed", "staged"):
        return handle
    if session.replaying and not op.told and (op.staged or (op.state in OPEN and not wait_for_pending)):
        return handle  # as on the first run; the end of the block reports the outcome of its release
    raise handle.error()


def prepare(
    session: Session, contract: Contract, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Procedure[Request]:
    """Validate a call, fill in the refs that are ready, name its key and resources, and see if it needs approval."""
    request = validate(session, contract, args, kwargs)
    runtime = session.execution.runtime
    if runtime.routes and not session.replaying and is_anothers(session, contract):
        raise invalid(session, contract.name, f"{routing.elsewhere(runtime, contract.name)}. Call it from a workflow")
    if request.uses:
        yield from _fill_early(session, request)
    if contract.key or contract.writes or contract.reads or contract.snapshot:
        name_resources(session, request)
    if contract.approval and not session.replaying:
        request.needs_approval = yield from _needs_approval(session, request)
    return request


def is_anothers(session: Session, contract: Contract) -> bool:
    """Whether a call is routed to other processes. Any process can stage one, unless that runs the effect's code."""
    runtime, enqueued = session.execution.runtime, session.execution.saga.enqueued
    asks = (contract.preview and not enqueued) or not isinstance(contract.approval, bool)
    staged = enqueued or contract.approval or (contract.waits_for_commit and not contract.read_only)
    return not runtime.serves(contract.name) and bool(asks or not staged)


def _fill_early(session: Session, request: Request) -> Procedure[None]:
    execution, contract = session.execution, request.contract
    used = [execution.saga.ops[n] for n in request.uses]
    if contract.waits_for_commit or any(op.state == "staged" for op in used):
        viable = all(op.state in ("confirmed", "staged", *OPEN) for op in used)
        if viable and any(op.state != "confirmed" for op in used):
            return
    elif not session.replaying:
        for op in used:
            yield from drive_until_resolved(execution, op)
            if op.state in OPEN:
                raise Handle(execution, op).error()
    try:
        request.filled = yield from call_inputs.fill(execution, contract, request.args, request.uses)
    except Exception as error:
        if not session.replaying:
            raise invalid(session, contract.name, request.scrub(session, describe(error))) from None


def _needs_approval(session: Session, request: Request) -> Procedure[bool]:
    """Fail safe: approval is needed if the predicate raises, or if it can wait for its arguments and be seen with them.

    A call whose refs are filled in only at release cannot be approved before. It goes if the predicate says no both
    now and then.
    """
    execution, contract = session.execution, request.contract
    if contract.approval is True:
        return True
    if request.uses and request.filled is None and not approvals.filled_at_release(execution.saga, request.uses):
        return True
    with execution.lock:
        inherited = labels.inherited(execution.saga, comes_after(session, request, staged=True))
        request.labels = inherited = inherited.union(request.labels or ())
    try:
        asked = Call(
            "", with_placeholders(request.values()) if request.uses else request.values(), 0, execution.saga.id
        )
        yield from call_inputs.add_context(execution, asked, inherited)
        return (yield from call_inputs.needs_approval(contract, asked))
    except Exception as error:
        said = request.scrub(session, describe(error))
        outcomes.log.warning(
            "saga %r: %s needs approval, as its predicate failed: %s", execution.saga.id, contract.name, said
        )
        return True


def record_when_free(session: Session, request: Request, record: Callable[[], T]) -> Procedure[T]:
    """Run `record` under the lock, once no other branch blocks it and its predicate has seen all of its labels."""
    deadline = None
    while True:
        try:
            with session.execution.lock:
                return record()
        except Held as held:
            other = held.op
        except AskAgain:
            other = None
        if other is None:
            request.needs_approval = yield from _needs_approval(session, request)
        else:
            deadline = deadline or session.execution.deadline(request.contract.do.wait)
            yield from branches.wait(session, request.contract.name, other, deadline.at)


def run_operation(
    session: Session, op: Op, *, fresh: bool, wait_for_pending: bool = True, flush: bool = True
) -> Procedure[Handle]:
    """Take an operation as far as the caller's `wait` allows, and note what the caller is being told.

    Without `flush`, the caller makes the outcome durable before anyone sees it.
    """
    execution = session.execution
    handle = Handle(execution, op)
    if not fresh:
        execution.called_again(op)
    if not fresh and op.do.cut == NOT_RECORDED and op.do.state == "confirmed" and op.do not in execution.values:
        execution.values[op.do] = yield from _read_again(session, op)
    if session.replaying:
        handle.retraced = session.replays_discarded
        if handle.retraced and op.labels and not op.staged:
            with execution.lock:
                session.saw(op)
        return handle
    try:
        if fresh and not op.admitted:
            yield from _admit(execution, op)
        if op.do.paused:
            execution.record(leg_event(op.do, {"e": "unpaused"}))
        yield from drive_until_resolved(execution, op, wait_for_pending=wait_for_pending)
        if op.do.paused and op.do in execution.causes:
            raise execution.causes[op.do]
        if (op.tracked_reads or op.lock_requests) and op.state == "confirmed" and execution.saga.state == "open":
            yield from _follow_up(execution, op)
        with execution.lock:
            _tell(session, handle, wait_for_pending)
        if flush and execution.unflushed:
            yield from execution.flush()
        if execution.runtime.on_event and (execution.saga.flags or op.approval.needed):
            yield from settle.announce(execution)
        if execution.saga.abort_reason and not execution.saga.decided:
            execution.begin_abort(execution.saga.abort_reason)
        if execution.saga.state == "aborting" and not session.ended:
            raise SagaAborting
    except GeneratorExit:
        raise
    except BaseException:
        with execution.lock:
            if execution.may_record and not op.discarded:
                _leave(session, op)
        raise
    return handle


def _read_again(session: Session, op: Op) -> Procedure[Any]:
    """Repeat a read whose result was not recorded. The caller keeps the old operation, so that its refs still match."""
    execution, contract = session.execution, session.execution.runtime.contracts[op.effect]
    if not session.replaying:
        unfilled = [name for name, value in op.args.items() if op.filled and op.filled.get(name) != value]
        request = Request(contract, op.args, op.uses, unfilled, op.filled, reads=list(op.reads))
        again = yield from record_when_free(session, request, lambda: create(session, request, {"again": True}))
        return (yield from result_or_raise(session, again, fresh=True, wait_for_pending=True)).value
    action, value, error = contract.do, None, None  # the plan is closed, so nothing more is journaled
    call = yield from call_inputs.make_call(execution, contract, op.do, {})
    step = Invoke(attempts.bind(contract, action, "do", call), action.function.is_async, action.timeout)
    try:
        value = (yield from transactional.dry_run(execution, step, call)) if contract.transactional else (yield step)
    except Exception as raised:
        error = raised
    outcome, result = outcomes.of_tool(action, value, error, call)
    if outcome["is"] != "done":
        why = masking.text(execution.saga, outcome.get("reason") or f"it is {outcome['is']}")
        raise in_saga(NotSent, execution.saga.id, f"{op.effect} is not recorded, and could not be read again: {why}")
    return result


def _follow_up(execution: Execution, op: Op) -> Procedure[None]:
    """Before the caller has the result: find out what a read saw, and lock the resources that a write created."""
    if op.tracked_reads and op.tracked_reads[0].open:
        yield from read_tracking.end(execution, op)
    contract = execution.runtime.contracts[op.effect]
    if contract.writes_new and not op.joined and (new := set(op.lock_requests) - execution.locks.granted):
        granted = yield from execution.locks.request_ahead(new)
        with execution.lock:
            if not op.void:
                execution.locks.granted |= granted


def _tell(session: Session, handle: Handle, wait_for_pending: bool) -> None:
    execution, op = session.execution, handle.op
    execution.check()
    state = op.state
    if session.ended and state == "failed":
        return  # the plan is closed, so nobody can act on it, and it blocks the commit
    if state == "confirmed" or state == "failed":
        if op.joined or not op.staged:  # a preview's refusal puts nothing behind other staged calls
            session.saw(op)
        if op.unresolved or (state == "failed" and not op.told):
            execution.record(leg_event(op.do, {"e": "told"}), urgent=True)
        if op.do.cut and op.do.cut == str(TooLarge()) and op.do in execution.values:
            # It is kept for an undo, and a read of a resource as a later write's `last_read`.
            handle.whole = (execution.values[op.do] if op.reads or op.undoable else execution.values.pop(op.do),)
    elif state == "pending" and not wait_for_pending:
        session.saw(op)
    elif state not in ("staged", "discarded") or op in execution.saga.awaiting_admission:
        _leave(session, op)


def _leave(session: Session, op: Op) -> None:
    """The caller goes on without the operation's final outcome."""
    if op.state != "staged" and not op.do.paused:
        session.saw(op)
    session.offer(op)
    if not op.unresolved:
        session.execution.record(leg_event(op.do, {"e": "left"}), urgent=True)


def _admit(execution: Execution, op: Op) -> Procedure[None]:
    """Wait for earlier calls, take the business key and locks, and run the preview. On an error, discard the call."""
    contract, failure = execution.runtime.contracts[op.effect], None
    try:
        if not op.staged:
            yield from _await_earlier_calls(execution, op, execution.deadline(contract.do.wait))
        admitted = yield from admission.take_key_and_locks(execution, op, contract.do.wait)
        if "joined" not in admitted and admission.wants_preview(execution, contract, op):
            previewing, telemetry = admission.preview(execution, contract, op, admitted), execution.runtime.telemetry
            failure = yield from telemetry._traced(execution, previewing) if telemetry else previewing
    except Deadlock as deadlock:
        return execution.begin_abort(str(deadlock))
    except GeneratorExit:
        raise
    except BaseException as error:
        with execution.lock:
            if not execution.owned or op.discarded:
                raise
            is_run_again = workflows.unfinished(execution.saga) is not None
            refusal = next((words for kind, words in REFUSALS.items() if is_run_again and type(error) is kind), None)
            reason = f"{refusal or 'it was never sent: '}{describe(error)}"
            execution.record(leg_event(op.do, {"e": "discarded", "reason": reason}))
            # `Unresolved` tells a caller that the commit will wait, and after the block no caller sees the error.
            if not (op.read_only or is_run_again) and (isinstance(error, Unresolved) or execution.saga.decided):
                execution.record(refused(op.effect, reason, op.branch))
        if execution.saga.isolation.has_lock_rows and isinstance(error, Exception):
            yield from execution.locks.release_locks()
        elif execution.saga.isolation.has_lock_rows:
            yield Spawn(_leave_queues(execution))  # a cancellation is not held up
        raise
    with execution.lock:
        if op.discarded:
            return
        execution.record(admitted, urgent=op.staged or "joined" in admitted)
        if failure:
            execution.record(failure, urgent=True)
    if op.joined:
        yield from business_keys.watch(execution, op)


def _leave_queues(execution: Execution) -> Procedure[None]:
    with suppress(LeaseLost):
        if execution.owned and execution.saga.state == "open":
            yield from execution.locks.release_locks()


def refused(effect: str, reason: str, branch: BranchState | None) -> Refused:
    return {"e": "refused", "effect": effect, "reason": reason, "branch": branch.n if branch else None}


def _await_earlier_calls(execution: Execution, op: Op, deadline: Deadline) -> Procedure[None]:
    while not op.discarded:
        with execution.lock:
            other = order.in_the_way(execution.saga, op.after, op)
        if other is None:
            return
        if other.state == "failed":
            raise not_sent(
                Denied,
                execution.saga.id,
                op.effect,
                f"It cannot be taken back, and comes after"
                f" {other.effect} ({other.key}), which turned out to have failed: {other.do.reason}",
            )
        yield from drive_until_resolved(execution, other, deadline=deadline)
        if other.state in (*OPEN, "partial") or other in execution.saga.awaiting_admission:
            raise Handle(execution, other).error(f". {op.effect} comes after it, and was not sent: call it again")
