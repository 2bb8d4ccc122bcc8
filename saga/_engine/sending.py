"""Outside calls. This one piece of code sends and probes effects, undos and confirms."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .._rules import authority
from .._rules.fold import about
from .._rules.resolution import Move, can_be_found_again, key_alive
from .._rules.state import Event, Leg
from ..effects import names
from ..effects.call import Call
from ..effects.contract import Action, Contract
from ..effects.outcomes import Denied, Failure, describe
from . import inputs, naming, replies
from .ownership import Run
from .steps import Invoke, Procedure


def send(run: Run, contract: Contract, move: Move) -> Procedure[None]:
    leg = move.leg
    action = contract.action(leg.kind)
    intent = about(leg, "sent")
    try:
        if action is None:
            raise Denied(f"{contract.name} no longer has its {leg.kind}")
        if leg.op.uses:
            yield from naming.take_late_turn(run, leg)
        call = yield from inputs.make_call(run, contract, leg, intent)
    except Exception as error:
        with run.lock:
            if move.stands(run.saga):
                run.record(about(leg, "sent") | _terms(action))
                reply(run, leg, len(leg.attempts), unsent(error), error)
        return
    with run.lock:
        if not move.stands(run.saga):
            return
        rests_on_key = leg.in_doubt and not leg.forced
        rests_on_approval = leg.op.approved_until and leg.kind == "do" and not leg.in_doubt
        run.record(intent | _terms(action))
        move.revision = leg.revision

    try:
        if not contract.read_only or action.function.may_pend:
            yield from run.secure()
    except GeneratorExit:
        raise
    except BaseException:
        reply(run, leg, call.attempt, {"is": "not_sent", "reason": "it was interrupted before it was sent"})
        raise
    if rests_on_approval and (lack := authority.lacks(leg.op, run.now())):
        reply(run, leg, call.attempt, {"is": "denied", "reason": lack})
        return
    if not move.stands(run.saga) or (rests_on_key and not key_alive(leg, action, run.now())):
        reply(run, leg, call.attempt, {"is": "not_sent", "reason": leg.reason or "it was called off"})
        return

    def answered(value: Any, error: BaseException | None, still_running: bool = False) -> bool:
        outcome, result = replies.of_tool(action, value, error)
        if contract.read_only and outcome["is"] == "lost":
            outcome["is"] = "not_sent"
        elif still_running:
            outcome["still_running"] = True
        elif contract.verify and leg.kind == "do" and outcome["is"] == "done":
            outcome["is"] = "claimed"
        return reply(run, leg, call.attempt, named(contract, leg, call, outcome, result), error, result)

    def late(value: Any, error: BaseException | None) -> Procedure[None]:
        if not answered(value, error):
            yield from run.host.deliver_late()

    step = Invoke(bind(contract, action, leg.kind, call), action.function.is_async, action.timeout, leg=leg)
    step.late = None if contract.read_only else late
    try:
        value = yield step
    except GeneratorExit:
        raise
    except BaseException as error:
        answered(None, error, step.left_running)
        if not isinstance(error, Exception):
            raise
    else:
        answered(value, None)


def bind(contract: Contract, action: Action, kind: str, call: Call) -> partial[Any]:
    if kind == "do":
        return partial(contract.parameters.apply, action.function.fn, call)
    return (
        partial(action.function.fn, call, call.result)
        if action.function.takes(2)
        else partial(action.function.fn, call)
    )


def _terms(action: Action | None) -> Event:
    """What an attempt is sent under. A later contract cannot make it safer than this."""
    terms: Event = {}
    if action and action.key_life:
        terms["key_life"] = True if action.key_life == math.inf else action.key_life
    if action and action.probe and action.probe.settles_within is not None:
        terms["settles_within"] = action.probe.settles_within
    return terms


def unsent(error: Exception) -> Event:
    """Something that had to come before the call failed. That is never the service's word on the call itself."""
    if not isinstance(error, Failure):
        return {"is": "not_sent", "reason": f"it could not be prepared: {describe(error)}"}
    outcome = replies.of_error(error)
    return outcome | {"is": "denied"} if outcome["is"] == "rejected" else outcome


def named(contract: Contract, leg: Leg, call: Call, outcome: Event, result: Any) -> Event:
    """Add the resources that only the result can name."""
    if contract.writes_new and leg.kind == "do" and outcome["is"] in ("done", "partial"):
        try:
            outcome["writes"] = names.render(contract.writes_new, {**call.args, "result": result})
        except Exception as error:
            replies.log.warning("effect %r cannot name what it wrote: %s", contract.name, type(error).__name__)
    return outcome


def reply(
    run: Run, leg: Leg, attempt: int, outcome: Event, error: BaseException | None = None, result: Any = None
) -> bool:
    if isinstance(error, run.host.pauses) and leg.kind == "do" and not leg.op.staged:
        outcome = {"is": "not_sent", "reason": "it was paused to ask a person", "paused": True}
    elif isinstance(error, run.host.pauses):
        why = "it stopped to ask a person, which a release or an undo cannot. Use approval=True or stageable=False"
        outcome = {"is": "denied", "reason": why}
    return _learn(run, leg, about(leg, "outcome", attempt=attempt, **outcome), error, result)


def _learn(run: Run, leg: Leg, event: Event, error: BaseException | None, result: Any) -> bool:
    done = event["is"] == "done"
    with run.lock:
        if error is not None:
            run.causes[leg] = error
        if done and leg.state != "confirmed":
            run.values[leg] = result
            if "cut" in event and run.saga.echoes and leg.op.marks and leg.op.marks.get("result"):
                run.saga.echoes.add(result)  # the journal will not have it to look for
        return run.witness(leg, event, urgent=not (done and can_be_found_again(leg)))


def probe(run: Run, contract: Contract, leg: Leg) -> Procedure[None]:
    action = contract.action(leg.kind) or contract.do
    assert action.probe
    if run.unflushed:
        yield from run.flush()
    began = run.now()
    outcome: Event
    try:
        call = yield from inputs.make_call(run, contract, leg)
    except Exception as error:
        outcome, result = {"is": "error", "reason": f"its probe could not be prepared: {describe(error)}"}, None
    else:
        try:
            value = yield inputs.ask(action.probe.function, call, timeout=action.timeout, leg=leg, role="probe")
        except Exception as error:
            outcome, result = replies.of_probe(action, leg.kind, None, error)
        else:
            outcome, result = replies.of_probe(action, leg.kind, value, None)
        outcome = named(contract, leg, call, outcome, result)
    if outcome["is"] == "absent":
        outcome["settles_within"] = action.probe.settles_within
    _learn(run, leg, about(leg, "outcome", via="probe", began=began, **outcome), None, result)
