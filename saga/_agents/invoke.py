"""A model's calls by name. Each returns text that states the real outcome, instead of raising."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from .._engine.core.steps import Procedure
from .._engine.dispatch.operation_handle import Handle
from .._engine.session import call, requests
from .._engine.session.requests import Request
from .._engine.session.state import Session
from .._errors import Busy, Conflict, NotFound
from .._receipt import reason_of
from .._rules import answer_gate, missing_writes, order, status
from .._rules.events import CallDetails
from .._rules.fold import leg_event
from .._rules.redactor import Redactor
from .._rules.resolution import can_be_found_again
from .._rules.state import Op, SagaState
from .._rules.status import TookEffect
from .._rules.transitions import OPEN
from ..effects.expansion import expands, shown
from ..effects.identity import same_arguments
from ..effects.operation import Operation, OperationState, Unresolved
from ..effects.outcomes import Failure, InvalidCall, SagaError, describe, printable
from . import refusals, relay
from .arguments import Arguments, arguments_of

_TEXT_LIMIT = 100_000
CANCELLED = "the call was stopped before it was sent"
WITHDRAWN = "it was withdrawn"
NOT_SHOWN = "Its result cannot be shown here."
MAY_REPEAT = "it may repeat an earlier call"
_NO_LONGER_KNOWN = (TookEffect.DOUBTED, TookEffect.UNDO_IN_DOUBT, TookEffect.PARTLY_UNDONE)


@dataclass(frozen=True)
class Result:
    """What `invoke` returns. Give `text` to the model."""

    state: OperationState
    text: str
    value: Any = None
    """The result, if `state` is `confirmed`."""
    operation: Operation[Any] | None = field(default=None, repr=False)
    """None if the call was refused before it became an operation."""
    _refusal: str | None = field(default=None, repr=False, compare=False)
    _remarks: tuple[str, ...] = field(default=(), repr=False, compare=False)
    _ran: bool = field(default=False, repr=False, compare=False)  # `value` is what the tool has just returned

    def __str__(self) -> str:
        return self.text


class Prepared(NamedTuple):
    """A call that has been validated and named already."""

    request: Request
    identical: Sequence[Op]  # the saga's writes that have its effect and its arguments


def invoke(
    session: Session,
    name: str,
    arguments: Arguments,
    call_id: str | None,
    recorded: Callable[[Op], None] | None = None,
    prepared: Prepared | None = None,
) -> Procedure[Result]:
    """A turn flushes the outcome itself. It gives `recorded`, to be called once the call has its place in the plan."""
    execution, call_id = session.execution, None if call_id is None else str(call_id)
    contract = execution.runtime.contracts.get(name) if isinstance(name, str) else None
    if contract is None:
        known = ", ".join(sorted(execution.runtime.contracts))
        yield from _refuse(session, str(name), arguments, "there is no such tool")
        said = f"Not done: there is no tool named {str(name)[:200]!r}. The tools are: {known}."
        return Result("failed", said + held_back(session))
    op: Op | None = None
    try:
        request, identical = prepared or (None, None)
        if request is None or request.uses or contract.approval or execution.runtime.routes:
            request = yield from call.prepare(session, contract, (), arguments_of(session, contract, arguments))
        op, how = yield from call.record_when_free(
            session, request, partial(_find_or_create, session, request, call_id, arguments, identical)
        )
        if recorded:
            recorded(op)
        if how == "reworded":
            return (yield from _refuse_rewording(session, op, request))
        fresh, resumed = how == "new", op.do.paused
        if not (fresh or op.read_only) and execution.owned:
            yield from execution.read_inbox()  # a report or a verdict may have changed the answer
        handle = yield from call.run_operation(session, op, fresh=fresh, flush=recorded is None)
    except (InvalidCall, Conflict, Busy, Failure, Unresolved) as error:
        reason = describe(error._detail or error)
        if isinstance(error, Unresolved):  # its own words tell a program what to do next
            reason = (
                f"{name} was not sent, as it comes after {error.operation.effect}, which is {error.operation.state}"
            )
        if isinstance(arguments, Mapping) and (added := refusals.added_to(session, contract, arguments)):
            reason = Redactor(*(arguments[it] for it in added)).scrub(reason)  # it may quote a key or a value
        yield from _refuse(session, name, arguments, reason)
        return Result(
            "failed", f"Not done: {reason}.{'' if contract.read_only else held_back(session)}", _refusal=f"{reason}."
        )
    except (GeneratorExit, Exception):
        raise
    except BaseException:
        with execution.lock:  # the model may yet be asked to answer, and the plan is not whole without this call
            unsent = op is None or (op.discarded and not op.withdrawn)
            is_missing = unsent and execution.may_record and not (execution.saga.decided or session.ended)
            if is_missing and (refused := refusals.of_call(session, name, arguments, CANCELLED)):
                execution.record(refused, urgent=True)
        raise
    if not fresh:
        with execution.lock:
            corrects = any(it.op is None and it.is_made_by(op) for it in execution.saga.missing.blocking)
            if corrects and not execution.saga.decided:  # it was replayed by its id, which records nothing
                execution.record(leg_event(op.do, {"e": "repeated", "call_id": None}), urgent=True)
    return result_of(session, handle, repeated=not (fresh or resumed))


def _refuse(session: Session, name: str, arguments: Arguments, reason: str) -> Procedure[None]:
    if not session.execution.saga.decided and (refused := refusals.of_call(session, name, arguments, reason)):
        session.execution.record(refused)
        yield from session.execution.flush()


def _find_or_create(
    session: Session, request: Request, call_id: str | None, arguments: Arguments, identical: Sequence[Op] | None
) -> tuple[Op, str]:
    """The operation, and whether the call is `new`, `repeated`, or `reworded` while that one is in doubt."""
    is_write, how = not request.contract.read_only, "repeated"
    for twin in identical or ():
        session.offer(twin)
    op = _replayed(session, request, call_id) if identical is None or identical else None
    if op is None:
        named = None if call_id is None else session.execution.saga.gate.call_ids.get(call_id)
        # A paused call may be back with a reviewer's arguments.
        if named and session.execution.saga.open and not session.replaying:
            edited = (it for it in named if it.do.paused and not same_arguments(it.args, request.args))
            withdraw_paused(session, request.contract.name, edited, "its arguments were edited")
        if op := requests.identify(session, request, by_model=is_write):
            if is_write and not session.replaying:
                session.execution.record(leg_event(op.do, {"e": "repeated", "call_id": call_id}), urgent=True)
        elif doubtful := _reworded(session, request):
            return doubtful, "reworded"
        else:
            details: CallDetails = {"call_id": call_id}
            if is_write:
                details["subject"] = request.contract.subject or list(request.args)[:1]
            if is_write and isinstance(arguments, relay.Relayed):
                if added := refusals.added_to(session, request.contract, arguments):
                    details["added"] = added
                if arguments.filters:
                    details["filters"] = arguments.filters
            op, how = requests.create(session, request, details), "new"
    if is_write and identical is None:
        session.offer(op)
    return op, how


def withdraw_paused(session: Session, effect: str, ops: Iterable[Op], reason: str) -> None:
    """Discard the calls that stopped to ask a person before they acted. Left open, they would abort the plan."""
    with session.execution.lock:
        for op in [op for op in ops if op.effect == effect and op.do.paused and not (op.void or op.do.in_doubt)]:
            session.execution.record(leg_event(op.do, {"e": "discarded", "reason": reason, "withdrawn": True}))


def held_back(session: Session) -> str:
    """For a model: that a failed write keeps others from being committed, if there are others."""
    saga = session.execution.saga
    if not saga.missing.blocking:
        return ""
    failed = dict.fromkeys(write.effect for write in missing_writes.holding_back(saga))
    if not failed or saga.decided or all(op.void for op in answer_gate.writes(saga)):
        return ""
    return (
        f" The other changes of this request will be dropped or undone, unless the failed call of"
        f" {' and '.join(failed)} is corrected or given up."
    )


def _replayed(session: Session, request: Request, call_id: str | None) -> Op | None:
    """Models reuse ids, so an id means a replay only with the same name and arguments."""
    if call_id is None or request.contract.read_only:
        return None
    for op in session.execution.saga.gate.call_ids.get(call_id, ()):
        same = op.effect == request.contract.name and op.branch is session.branch
        if same and not op.void and same_arguments(op.args, request.args):
            return None if op in session.unmatched else op  # run from the top, it is matched in order
    return None


def _reworded(session: Session, request: Request) -> Op | None:
    """A call of the same effect that may have happened, and whose outcome the model has not been told."""
    if request.contract.read_only or session.replaying or not (session.execution.saga.open or session.doubts):
        return None
    unknown = [leg.op for leg in session.execution.saga.open if leg.state == "unknown"]
    for op in (*unknown, *(op for op in session.doubts if op.unresolved and op.state != "failed")):
        if status.may_repeat(op, request.contract.name, request.writes) and not op.do.paused:
            return op
    return None


def _refuse_rewording(session: Session, earlier: Op, request: Request) -> Procedure[Result]:
    handle = Handle(session.execution, earlier)
    maybe_a_repeat(session, request)
    yield from session.execution.read_inbox()  # a report or a verdict may have settled it
    was_cut_off = earlier.heard is None and can_be_found_again(earlier.do)  # its owner died, so nobody has asked yet
    if earlier.state not in OPEN or was_cut_off:
        handle = yield from call.run_operation(session, earlier, fresh=False)
    return not_reworded(session.execution.saga, earlier, result_of(session, handle, repeated=False).text)


def maybe_a_repeat(session: Session, request: Request, call_id: str | None = None) -> None:
    """It may have been another call after all. So the plan can commit without it, but the user is told of that."""
    execution = session.execution
    with execution.lock:
        if not execution.saga.decided:
            execution.record({**refusals.of_request(session, request, MAY_REPEAT), "call_id": call_id}, urgent=True)
            execution.record({"e": "excused", "effect": request.contract.name, "corrected": True}, urgent=True)


def not_reworded(saga: SagaState, earlier: Op, news: str) -> Result:
    args = show(relay.arguments_for_model(saga, earlier), 500)
    return Result(
        "failed", f"Not sent, as it may repeat your earlier call of {earlier.effect}, with {args}. That one: {news}"
    )


def _confirmed(session: Session, handle: Handle, *, repeated: bool, held: bool) -> Result:
    saga, op = session.execution.saga, handle.op
    before, after = [], []
    try:
        value, ran = handle.value, op.read_only or not (repeated or op.joined)
    except SagaError:
        value, ran = None, False
    try:
        text = show(handle.for_model)
    except SagaError:
        text = "Done. Its result could not be kept."
    else:
        if not op.read_only and (passed := relay.filtered(text, op)) != text:
            text = f"Done. {NOT_SHOWN}" if passed is None else passed
    if repeated and not op.read_only:
        before.append(f"This repeats an earlier call{'' if held else ', which is done'}; it was not done again.")
        text = f"{before[0]} Its result: {text}"
    if held:
        after.append("This is reserved, and becomes final when the plan is committed.")
    if op.read_only and saga.deferred and (unseen := order.staged_on(saga, op.reads) or _any_staged(session, op)):
        after.append(f"This does not show the staged call of {unseen.effect}, which is not done yet.")
    if not op.read_only and (warning := held_back(session)):
        after.append(warning.strip())
    return Result("confirmed", "\n".join([text, *after]), value, handle, _remarks=(*before, *after), _ran=ran)


def result_of(session: Session, handle: Handle, *, repeated: bool) -> Result:
    saga, op = session.execution.saga, handle.op
    state, name, reason = op.state, op.effect, op.do.reason
    if (took_effect := status.took_effect(saga, op)) in _NO_LONGER_KNOWN:
        state, reason = "unknown", reason_of(saga, op)
    elif took_effect is TookEffect.HELD and answer_gate.is_lapsed_hold(saga, op):
        state = "partial"
    if state == "confirmed":
        return _confirmed(session, handle, repeated=repeated, held=took_effect is TookEffect.HELD)
    if state == "staged":
        again = "This repeats an earlier call. " if repeated else ""
        text = f"{again}Staged, not done yet: {name} will run when the plan is committed."
        text += " It also needs a person's approval." if op.approval.needed and not op.approval.by else ""
        text += "" if op.preview is None else f" Preview: {show(handle.preview)}"
        text += held_back(session)
    elif state in ("running", "pending"):
        text = f"Not confirmed: {name} is under way. Do not repeat it, and do not say that it is done."
    elif state == "unknown":
        session.doubts[op] = None
        text = (
            f"Outcome unknown: {name} may or may not have happened ({reason}). Do not repeat it, and do not say"
            " that it is done. Your answer should tell the user so."
        )
    elif state == "partial":
        text = f"Only part of {name} happened, so the plan cannot be committed. Do not repeat it."
    else:
        text = f"Not done: {name} {'failed' if state == 'failed' else f'was {state}'}{f': {reason}' if reason else ''}."
        text += "" if op.read_only else held_back(session)
    return Result(state, text, None, handle)


def _any_staged(session: Session, read: Op) -> Op | None:
    """A staged write that this read might have been about, because one of the two names no resource."""
    deferred = session.execution.saga.deferred
    return next((op for op in deferred if op.state == "staged" and not (read.reads and op.writes)), None)


def show(value: Any, limit: int = _TEXT_LIMIT) -> str:
    if value is None:
        return "Done."
    if type(value) is not str and expands(value):
        return shown(value)
    try:
        text = value if isinstance(value, str) else to_json(value, bytes_mode="base64", fallback=repr).decode()
    except ValueError:
        text = printable(repr(value))
    text = text if len(text) <= limit else f"{text[:limit]}\n[cut: {len(text):,} characters in all]"
    return text.encode(errors="backslashreplace").decode()


def withdraw(session: Session, key: str) -> None:
    """Discard a staged operation, and those that need its result."""
    execution = session.execution
    with execution.lock:
        saga = execution.saga
        leg = saga.find(key)
        if leg is None:
            raise NotFound(f"saga {saga.id!r} has no operation with the key {key[:80]!r}")
        if leg.op.withdrawn:
            return
        if leg.op.state != "staged" or saga.decided:
            raise InvalidCall(
                f"saga {saga.id!r}: {leg.op.effect} ({key}) is {leg.op.state}, and only a staged call"
                " of an open saga can be withdrawn"
            )
        gone = {leg.op.n}
        for op in saga.ops[leg.op.n :]:
            if op.state == "staged" and (op is leg.op or gone.intersection(op.uses)):
                gone.add(op.n)
                event = leg_event(op.do, {"e": "discarded", "reason": WITHDRAWN, "withdrawn": True})
                execution.record(event, urgent=True)


def proceed_without(session: Session, name: str) -> None:
    execution = session.execution
    with execution.lock:
        if any(write.effect == name for write in execution.saga.missing.blocking) and not execution.saga.decided:
            execution.record({"e": "excused", "effect": name, "corrected": False}, urgent=True)
