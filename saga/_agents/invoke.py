"""A model's calls by name. Each returns text that states the real outcome, instead of raising."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import to_json

from .._engine.core.steps import Procedure
from .._engine.dispatch.operation_handle import Handle
from .._engine.session import call, requests
from .._engine.session.requests import Request
from .._engine.session.state import Session
from .._errors import Busy, Conflict, NotFound
from .._receipt import reason_of
from .._rules import answer_gate, missing_writes, order, status
from .._rules.branches import BranchState
from .._rules.events import Refused
from .._rules.fold import leg_event
from .._rules.state import Op
from .._rules.status import TookEffect
from .._rules.transitions import OPEN
from ..effects.contract import Contract
from ..effects.expansion import expands, shown
from ..effects.operation import Operation, OperationState, Unresolved
from ..effects.outcomes import Failure, InvalidCall, SagaError, describe, printable
from ..effects.values import comparable

_TEXT_LIMIT = 100_000
CANCELLED = "the call was stopped before it was sent"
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

    def __str__(self) -> str:
        return self.text


def invoke(
    session: Session, name: str, arguments: Mapping[str, Any] | str | None, call_id: str | None
) -> Procedure[Result]:
    execution, call_id = session.execution, None if call_id is None else str(call_id)
    contract = execution.runtime.contracts.get(name) if isinstance(name, str) else None
    if contract is None:
        known = ", ".join(sorted(execution.runtime.contracts))
        return Result("failed", f"Not done: there is no tool named {str(name)[:200]!r}. The tools are: {known}.")
    op: Op | None = None
    request: Request | None = None
    try:
        request = yield from call.prepare(session, contract, (), arguments_of(session, contract, arguments))
        op, how = yield from call.record_when_free(
            session, request, partial(_find_or_create, session, request, call_id)
        )
        if how == "reworded":
            return (yield from _refuse_rewording(session, op, request))
        fresh = how == "new"
        if not (fresh or op.read_only) and execution.owned:
            yield from execution.read_inbox()  # a report or a verdict may have changed the answer
        handle = yield from call.run_operation(session, op, fresh=fresh)
    except (InvalidCall, Conflict, Busy, Failure, Unresolved) as error:
        reason = describe(error._detail or error)
        if not (contract.read_only or execution.saga.decided):
            execution.record(refusal(name, reason, session.branch, request))
            yield from execution.flush()
        return Result("failed", f"Not done: {reason}.{_blocked(session, name)}", _refusal=f"{reason}.")
    except (GeneratorExit, Exception):
        raise
    except BaseException:
        with execution.lock:  # the model may yet be asked to answer, and the plan is not whole without this call
            unsent = op is None or (op.discarded and not op.withdrawn)
            if unsent and execution.may_record and not (contract.read_only or execution.saga.decided):
                execution.record(refusal(name, CANCELLED, session.branch, request), urgent=True)
        raise
    with execution.lock:
        write = execution.saga.missing.blocking.get(name)
        if write and write.refused and not fresh and op.state in ("confirmed", "staged"):
            proceed_without(session, contract, corrected=True)  # the call that corrects it had been made before
    return result_of(session, handle, repeated=not fresh)


def refusal(effect: str, reason: str, branch: BranchState | None, request: Request | None) -> Refused:
    """With the request, if it was valid, so that the gate can tell whether a later call is the same one."""
    refused = call.refused(effect, reason, branch)
    if request:
        refused["request"] = missing_writes.digest_of(request.args)
    return refused


def _find_or_create(session: Session, request: Request, call_id: str | None) -> tuple[Op, str]:
    """The operation, and whether the call is `new`, `repeated`, or `reworded` while that one is in doubt."""
    is_write, how = not request.contract.read_only, "repeated"
    op = _replayed(session, request, call_id)
    if op is None:
        if call_id is not None and not session.replaying:  # a paused call may be back with a reviewer's arguments
            named = (it for it in session.execution.saga.gate.call_ids.get(call_id, ()) if it.do.paused)
            edited = (it for it in named if comparable(it.args) != comparable(request.args))
            withdraw_paused(session, request.contract.name, edited, "its arguments were edited")
        if op := requests.identify(session, request, by_model=is_write):
            if is_write and not session.replaying:
                session.execution.record(leg_event(op.do, {"e": "repeated", "call_id": call_id}), urgent=True)
        elif doubtful := _reworded(session, request):
            return doubtful, "reworded"
        else:
            op, how = requests.create(session, request, {"call_id": call_id}), "new"
    if is_write:
        session.offer(op)
    return op, how


def withdraw_paused(session: Session, effect: str, ops: Iterable[Op], reason: str) -> None:
    """Discard the calls that stopped to ask a person before they acted. Left open, they would abort the plan."""
    with session.execution.lock:
        for op in [op for op in ops if op.effect == effect and op.do.paused and not (op.void or op.do.in_doubt)]:
            session.execution.record(leg_event(op.do, {"e": "discarded", "reason": reason, "withdrawn": True}))


def _blocked(session: Session, name: str) -> str:
    if name not in session.execution.saga.missing.blocking:
        return ""
    return f" The rest of the plan will not be committed unless a call of {name} succeeds, or it is given up."


def parse(session: Session, name: str, arguments: Mapping[str, Any] | str | None) -> Mapping[str, Any]:
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise requests.invalid(session, name, f"its arguments are not valid JSON ({error})") from None
    if not isinstance(parsed, Mapping | None):
        raise requests.invalid(session, name, "its arguments must be a JSON object")
    return parsed or {}


def arguments_of(session: Session, contract: Contract, arguments: Mapping[str, Any] | str | None) -> Mapping[str, Any]:
    """In strict mode a model must send every argument, so `null` is how it leaves out an optional one."""
    given, parameters = dict(parse(session, contract.name, arguments)), contract.parameters
    for name in parameters.defaults:
        if name in given and given[name] is None:
            try:
                parameters.shapes[name].validate(None)
            except ValueError:
                del given[name]
    return given


def _replayed(session: Session, request: Request, call_id: str | None) -> Op | None:
    """Models reuse ids, so an id means a replay only with the same name and arguments."""
    if call_id is None or request.contract.read_only:
        return None
    for op in session.execution.saga.gate.call_ids.get(call_id, ()):
        same = op.effect == request.contract.name and op.branch is session.branch
        if same and not op.void and comparable(op.args) == comparable(request.args):
            return None if op in session.unmatched else op  # run from the top, it is matched in order
    return None


def _reworded(session: Session, request: Request) -> Op | None:
    """A call of the same effect that may have happened, and whose outcome the model has not been told."""
    if request.contract.read_only or session.replaying:
        return None
    unknown = [leg.op for leg in session.execution.saga.open if leg.state == "unknown"]
    for op in (*unknown, *(op for op in session.doubts if op.unresolved and op.state != "failed")):
        if status.may_repeat(op, request.contract.name, request.writes) and not op.do.paused:
            return op
    return None


def _refuse_rewording(session: Session, earlier: Op, request: Request) -> Procedure[Result]:
    """It may have been another call after all. So the plan can commit without it, but the user is told of that."""
    execution, handle = session.execution, Handle(session.execution, earlier)
    with execution.lock:
        if not execution.saga.decided:
            blocked = earlier.effect in execution.saga.missing.blocking
            refused = refusal(earlier.effect, "it may repeat an earlier call", session.branch, request)
            execution.record(refused, urgent=True)
            if not blocked:
                proceed_without(session, request.contract, corrected=True)
    yield from session.execution.read_inbox()  # a report or a verdict may have settled it
    if earlier.state not in OPEN:
        handle = yield from call.run_operation(session, earlier, fresh=False)
    return not_reworded(earlier, result_of(session, handle, repeated=False).text)


def not_reworded(earlier: Op, news: str) -> Result:
    return Result("failed", f"Not sent, as it may repeat your earlier call of {earlier.effect}. That one: {news}")


def _confirmed(session: Session, handle: Handle, *, repeated: bool) -> Result:
    saga, op = session.execution.saga, handle.op
    value, before, after = None, [], []
    held = status.took_effect(saga, op) is TookEffect.HELD
    try:
        value = handle.value
        text = show(value)
    except SagaError:
        text = "Done. Its result could not be kept."
    if repeated and not op.read_only:
        before.append(f"This repeats an earlier call{'' if held else ', which is done'}; it was not done again.")
        text = f"{before[0]} Its result: {text}"
    if held:
        after.append("This is reserved, and becomes final when the plan is committed.")
    if op.read_only and (unseen := order.staged_on(saga, op.reads) or _any_staged(session, op)):
        after.append(f"This does not show the staged call of {unseen.effect}, which is not done yet.")
    return Result("confirmed", "\n".join([text, *after]), value, handle, _remarks=(*before, *after))


def result_of(session: Session, handle: Handle, *, repeated: bool) -> Result:
    saga, op = session.execution.saga, handle.op
    state, name, reason = op.state, op.effect, op.do.reason
    if status.took_effect(saga, op) in _NO_LONGER_KNOWN:
        state, reason = "unknown", reason_of(saga, op)
    elif answer_gate.is_lapsed_hold(saga, op):
        state = "partial"
    if state == "confirmed":
        return _confirmed(session, handle, repeated=repeated)
    if state == "staged":
        again = "This repeats an earlier call. " if repeated else ""
        text = f"{again}Staged, not done yet: {name} will run when the plan is committed. Do not say that it is done."
        text += " It also needs a person's approval." if op.approval.needed and not op.approval.by else ""
        text += "" if op.preview is None else f" Preview: {show(handle.preview)}"
    elif state in ("running", "pending"):
        text = f"Not confirmed: {name} is under way. Do not repeat it, and do not say that it is done."
    elif state == "unknown":
        session.doubts[op] = None
        text = (
            f"Outcome unknown: {name} may or may not have happened ({reason}). Do not repeat it, and do not say"
            " that it is done."
        )
    elif state == "partial":
        text = f"Only part of {name} happened, so the plan cannot be committed. Do not repeat it."
    else:
        text = f"Not done: {name} {'failed' if state == 'failed' else f'was {state}'}{f': {reason}' if reason else ''}."
        text += _blocked(session, name)
    return Result(state, text, None, handle)


def _any_staged(session: Session, read: Op) -> Op | None:
    """A staged write that this read might have been about, because one of the two names no resource."""
    deferred = session.execution.saga.deferred
    return next((op for op in deferred if op.state == "staged" and not (read.reads and op.writes)), None)


def show(value: Any, limit: int = _TEXT_LIMIT) -> str:
    if value is None:
        return "Done."
    if expands(value):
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
                event = leg_event(op.do, {"e": "discarded", "reason": "it was withdrawn", "withdrawn": True})
                execution.record(event, urgent=True)


def proceed_without(session: Session, contract: Contract, *, corrected: bool = False) -> None:
    execution = session.execution
    with execution.lock:
        if contract.name in execution.saga.missing.blocking and not execution.saga.decided:
            execution.record({"e": "excused", "effect": contract.name, "corrected": corrected}, urgent=True)
