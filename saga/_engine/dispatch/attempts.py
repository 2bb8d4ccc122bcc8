"""Outside calls. This one piece of code sends and probes effects, undos and confirms."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from types import NoneType
from typing import Any, get_args

from ..._rules import approvals, isolation, write_skew
from ..._rules.events import Outcome, Reply, Sent
from ..._rules.fold import leg_event, outcome_event
from ..._rules.resolution import Move, can_be_found_again, key_alive, overtakes_until
from ..._rules.state import Leg, SagaState
from ..._rules.transitions import NO_REPLY, UNVERIFIED, LegKind, OutcomeKind
from ...effects import envelopes, names
from ...effects.call import Call
from ...effects.contract import Action, Contract
from ...effects.lost import Lost
from ...effects.outcomes import Denied, Failure, NotSent, describe
from ..core import stamping
from ..core.execution import Execution
from ..core.overdue import Turns
from ..core.running import RunningAttempt
from ..core.steps import Attempt, Invoke, Procedure, Signal, WouldBlock
from ..core.time_limits import TimeLimit
from . import call_inputs, outcomes, read_tracking

log = logging.getLogger("saga")


def send(execution: Execution, contract: Contract, move: Move) -> Procedure[None]:
    action = contract.action(move.leg.kind)
    if action and action.timeout and not action.function.is_async:
        return _send_in_turn(execution, contract, move, execution.runtime.overdue.turns(move.leg))
    return _send(execution, contract, move)


def _send_in_turn(execution: Execution, contract: Contract, move: Move, turns: Turns) -> Procedure[None]:
    turn = Signal()
    try:
        with suppress(WouldBlock):  # its caller blocks a loop, which therefore starts no other attempt meanwhile
            yield from turns.wait(turn)
        yield from _send(execution, contract, move)
    finally:
        turns.end(turn)


def _send(execution: Execution, contract: Contract, move: Move) -> Procedure[None]:
    leg = move.leg
    action = contract.action(leg.kind)
    intent = leg_event(leg, {"e": "sent"})
    try:
        if action is None:
            raise Denied(f"{contract.name} no longer has its {leg.kind}")
        if leg.op.uses or leg.op.lock_requests:
            yield from lock_for_attempt(execution, leg, action)
        if leg.kind == "undo" and len(leg.op.do.attempts) > 1:
            for attempt in list(execution.runtime.running):
                attempt.hold_back(leg)
        if leg.kind == "undo" and overtakes_until(leg):
            yield from execution.read_inbox()
            if execution.now() < overtakes_until(leg):
                raise NotSent("an attempt at what it undoes is still running, and could land after it")
        _check_threads(execution, leg)
        call = yield from call_inputs.make_call(execution, contract, leg, intent)
    except Exception as error:
        with execution.lock:
            if move.stands(execution.saga):
                execution.record(with_terms(leg_event(leg, {"e": "sent"}), action))
                reply(execution, leg, len(leg.attempts), unsent(error), error)
        return
    with execution.lock:
        if not move.stands(execution.saga):
            return
        rests_on_key = leg.in_doubt and not leg.forced
        rests_on_approval = leg.op.approval.until and leg.kind == "do" and not leg.in_doubt
        execution.record(with_terms(intent, action))
        move.revision, disputes = leg.revision, len(execution.saga.disputes)

    try:
        if needs_intent(contract, action):
            yield from execution.flush_and_check_lease()
    except GeneratorExit:
        raise
    except BaseException:
        reply(execution, leg, call.attempt, {"is": "not_sent", "reason": "it was interrupted before it was sent"})
        raise
    if rests_on_approval and (lack := approvals.lacks(leg.op, stamping.now_after(execution, intent))):
        reply(execution, leg, call.attempt, {"is": "denied", "reason": lack})
        return
    key_expired = rests_on_key and not key_alive(leg, action, stamping.now_after(execution, intent))
    if key_expired or is_called_off(execution.saga, move, disputes):
        reply(execution, leg, call.attempt, {"is": "not_sent", "reason": leg.reason or "it was called off"})
        return
    yield from _attempt(execution, contract, action, leg, call)


def is_called_off(saga: SagaState, move: Move, disputes: int) -> bool:
    """After its intent's write, which shows what was posted. A new dispute may abort the saga before this release."""
    return not move.stands(saga) or (len(saga.disputes) > disputes and move.leg.is_release)


def needs_intent(contract: Contract, action: Action) -> bool:
    """Whether an attempt must be in the journal before it is made."""
    return not contract.read_only or action.function.may_pend


def _check_threads(execution: Execution, leg: Leg) -> None:
    runtime = execution.runtime
    if runtime.lacks_heartbeat:
        runtime.ensure_heartbeat()
        if runtime.lacks_heartbeat:
            raise NotSent("this process cannot start a thread, and needs one to keep the saga's lease during the call")
    runtime.overdue.admit(leg)


def _attempt(execution: Execution, contract: Contract, action: Action, leg: Leg, call: Call) -> Procedure[None]:
    """Run the tool and record its reply, however late that comes."""
    # Its end is waited for before `Absent` counts, and before an undo that another attempt has made due.
    end_matters = not contract.read_only and (leg.settles_within is not None or (leg.kind == "do" and leg.op.undoable))
    running = RunningAttempt(execution, leg, call.attempt) if end_matters else None
    returned = False

    def answered(value: Any, error: BaseException | None, still_running: bool = False) -> bool:
        nonlocal returned
        others_open = len(leg.attempts) > 1 and any(
            it.open for n, it in enumerate(leg.attempts, 1) if n != call.attempt
        )
        outcome, result = outcomes.of_tool(action, value, error, call, others_open=others_open)
        if contract.read_only and outcome["is"] == NO_REPLY:
            outcome["is"], still_running = "not_sent", False
        elif contract.verify and leg.kind == "do" and outcome["is"] == "done":
            outcome["is"] = UNVERIFIED
        with execution.lock:
            if returned:  # by its late reply, or by a result that needed none
                return True
            if still_running and (error or outcome["is"] in (NO_REPLY, UNVERIFIED)):
                so_far: Reply = outcome if error else {"is": NO_REPLY, "reason": "work that it began is still running"}
                so_far["still_running"] = running.span() if running else True
                return reply(execution, leg, call.attempt, so_far, error)
            returned = True
            if running:
                running.end()
        return reply(execution, leg, call.attempt, named(contract, leg, call, outcome, result), error, result)

    def late(value: Any, error: BaseException | None) -> Procedure[None]:
        if not answered(value, error):
            yield from execution.runtime.deliver_late()

    step = Invoke(bind(contract, action, leg.kind, call), action.function.is_async, action.timeout, leg=leg)
    step.late = None if contract.read_only else late
    try:
        value = yield from execution.runtime.overdue.watch(step)
    except GeneratorExit:
        if running and not step.left_running:  # the collector runs anywhere, so this takes no lock
            execution.runtime.running.pop(running, None)
        raise
    except BaseException as error:
        answered(None, error, step.left_running)
        if not isinstance(error, Exception):
            raise
    else:
        answered(value, None, step.left_running)
        if step.time_limit and leg.state != "confirmed":  # as when a tool turns every exception into text
            raise TimeLimit(step.time_limit)


def bind(contract: Contract, action: Action, kind: LegKind, call: Call) -> Attempt:
    if kind == "do":
        return Attempt(contract.parameters.apply, action.function.fn, call)
    if action.function.takes(2):
        return Attempt(action.function.fn, call, call.result)
    return Attempt(action.function.fn, call)


def with_terms(intent: Sent, action: Action | None) -> Sent:
    """Add the contract's time limits to the intent. A later contract cannot make this attempt safer than they say."""
    if action and action.key_life:
        intent["key_life"] = True if action.key_life == math.inf else action.key_life
    if action and action.probe and action.probe.settles_within is not None:
        intent["settles_within"] = action.probe.settles_within
    return intent


def unsent(error: Exception) -> Reply:
    """The outcome when preparing a call failed. It is never `rejected`, since the service did not get the call."""
    if not isinstance(error, Failure):
        return {"is": "not_sent", "reason": f"it could not be prepared: {describe(error)}"}
    outcome = outcomes.of_error(error)
    return outcome | {"is": "denied"} if outcome["is"] == "rejected" else outcome


def named(
    contract: Contract, leg: Leg, call: Call, outcome: Reply, result: Any, otherwise: OutcomeKind = NO_REPLY
) -> Reply:
    """Add the resources that only the result can name. One that cannot be locked is not safe to keep or to undo."""
    if contract.writes_new and leg.kind == "do" and outcome["is"] in ("done", "partial"):
        try:
            op = leg.op
            args = call.args if op.uses and not op.filled else contract.parameters.for_names(op.filled or op.args)
            outcome["writes"] = names.render(contract.writes_new, {**args, "result": result})
        except Exception as error:
            if result is None and NoneType in get_args(contract.do.function.result.annotation):
                return outcome  # it made nothing
            reason = f"its result does not have what writes= names ({type(error).__name__}), so that is not locked"
            return {"is": otherwise, "reason": reason}
    return outcome


def reply(
    execution: Execution, leg: Leg, attempt: int, outcome: Reply, error: BaseException | None = None, result: Any = None
) -> bool:
    if isinstance(error, execution.runtime.pauses) and leg.kind == "do" and not leg.op.staged:
        outcome = {"is": "not_sent", "reason": "it was paused to ask a person", "paused": True}
    elif isinstance(error, execution.runtime.pauses):
        why = "it stopped to ask a person, which a release or an undo cannot. Use approval=True or stageable=False"
        outcome = {"is": "denied", "reason": why}
    return _record_outcome(execution, leg, outcome_event(leg, {"attempt": attempt}, outcome), error, result)


def _record_outcome(execution: Execution, leg: Leg, event: Outcome, error: BaseException | None, result: Any) -> bool:
    done = event["is"] == "done"
    if done and leg.op.staged and leg.kind == "do" and envelopes.steers(result):
        event["reason"] = "it ran at the commit, so the Command that it returned did not reach its graph"
        log.warning("%s: %s. Declare it with stageable=False", leg.op.effect, event["reason"])
    with execution.lock:
        if error is not None:
            execution.causes[leg] = error
        if done and leg.state != "confirmed" and not isinstance(result, Lost):
            execution.values[leg] = result
            if "cut" in event and execution.saga.privacy.redactor and leg.op.marks and leg.op.marks.get("result"):
                execution.saga.privacy.redactor.add(result)  # the redactor cannot learn a cut result from the journal
        return execution.record_outcome(leg, event, urgent=not (done and can_be_found_again(leg)))


def probe(execution: Execution, contract: Contract, leg: Leg) -> Procedure[None]:
    action = contract.action(leg.kind) or contract.do
    assert action.probe
    if execution.unflushed:
        yield from execution.flush()
    origin = stamping.begin_probe(execution)
    outcome: Reply
    try:
        call = yield from call_inputs.make_call(execution, contract, leg)
    except Exception as error:
        outcome, result = {"is": "error", "reason": f"its probe could not be prepared: {describe(error)}"}, None
    else:
        step = call_inputs.ask(action.probe.function, call, timeout=action.timeout, leg=leg, role="probe")
        try:
            value = yield from execution.runtime.overdue.invoke(step)
        except Exception as error:
            outcome, result = outcomes.of_probe(action, leg.kind, None, error, call)
        else:
            outcome, result = outcomes.of_probe(action, leg.kind, value, None, call)
        outcome = named(contract, leg, call, outcome, result, "error")
    if outcome["is"] == "absent":
        outcome["settles_within"] = action.probe.settles_within
        if execution.may_record and any(it.open and it.epoch != execution.saga.epoch for it in leg.attempts):
            yield from execution.read_inbox()  # a former owner may have said that its attempt is still running
    _record_outcome(execution, leg, outcome_event(leg, origin, outcome), None, result)


def lock_for_attempt(execution: Execution, leg: Leg, action: Action) -> Procedure[None]:
    """Take the locks that a call could not take at its admission, or gave up before a person asked for this attempt."""
    yield from _lock_late_resources(execution, leg)
    if (leg.op.mutex and leg.forgiven) or (execution.saga.enqueued and leg.kind == "do" and leg.op.lock_requests):
        yield from execution.locks.acquire(leg.op, action.wait)


def _lock_late_resources(execution: Execution, leg: Leg) -> Procedure[None]:
    """Lock resources named from refs, without waiting. On `Busy` the lock row stays, and the send is retried."""
    op, saga = leg.op, execution.saga
    if leg.kind != "do" or not (op.named_late and op.writes) or any(it.open and not it.atomic for it in leg.attempts):
        return
    if any(saga.ops[n].state != "confirmed" for n in op.uses):
        return  # it shares a transaction with that one, or cannot be sent
    contract = execution.runtime.contracts[op.effect]
    filled = yield from call_inputs.fill(execution, contract, op.args, op.uses)
    written = names.render(contract.writes_known, contract.parameters.for_names(filled))
    if not set(written) <= set(op.writes):
        execution.record(leg_event(leg, {"e": "named", "writes": written}))
    yield from execution.locks.acquire(op, 0.0)
    with execution.lock:
        if reason := isolation.lost_update(saga, op):
            raise Denied(reason)
        may_skew = op.late_writes and write_skew.is_possible(saga)
    if may_skew and (reason := (yield from read_tracking.find_write_skew(execution, op.late_writes))):
        raise Denied(reason)
