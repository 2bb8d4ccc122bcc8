"""What a tool is given: its `Call`, with arguments, refs, results and deps rebuilt from the journal."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from ..._rules import approvals, fit
from ..._rules.events import Inputs
from ..._rules.fold import leg_event
from ..._rules.state import Leg, Op
from ..._rules.transitions import LANDED
from ...effects import injection
from ...effects.call import Call
from ...effects.contract import Contract
from ...effects.identity import same_value
from ...effects.lost import Lost
from ...effects.outcomes import Denied, describe
from ...effects.parameters import holding_refs
from ...effects.refs import find_in as find_in
from ...effects.shapes import ANY
from ...effects.signatures import Function
from ...effects.values import MAX_DEPTH, Ref, decode
from ..core import routing
from ..core.execution import Execution
from ..core.steps import Invoke, Procedure
from ..core.transaction import SagaTransaction
from . import earlier_attempts, outcomes


def replace_in(value: Any, kinds: tuple[type, ...], by: Callable[[Any], Any], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"an argument is nested more than {MAX_DEPTH} levels deep")
    if type(value) is dict:
        return {key: replace_in(item, kinds, by, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replace_in(item, kinds, by, depth + 1) for item in value)
    return by(value) if isinstance(value, kinds) else value


def arguments(contract: Contract, op: Op) -> dict[str, Any]:
    """A fresh copy of the arguments. Refs that are not filled in yet appear as they are."""
    if op.filled is not None or not op.uses:
        return contract.parameters.load(op.args if op.filled is None else op.filled)
    return contract.parameters.load(op.args, holding_refs(op.args))


def fill(
    execution: Execution,
    contract: Contract,
    args: dict[str, Any],
    uses: tuple[int, ...],
    tx: SagaTransaction | None = None,
) -> Procedure[dict[str, Any]]:
    """The stored arguments, with each ref replaced by what it stands for."""
    results = {}
    for used in (execution.saga.ops[n] for n in uses):
        if tx and used.do in tx.results:
            results[used.key] = tx.results[used.do]
        elif used.state != "confirmed":
            raise Denied(f"it needs the result of {used.effect}, which is {used.state}")
        else:
            results[used.key] = yield from whole_result(execution, used)

    def follow(ref: Ref) -> Any:
        try:
            return ref.follow(results[ref.key])
        except (LookupError, AttributeError, TypeError):
            raise ValueError(f"the result that it refers to has no {'.'.join(map(str, ref.path))}") from None

    try:
        unfilled = holding_refs(args)
        given = contract.parameters.load(args, unfilled)
        return contract.parameters.filled(args, {name: replace_in(given[name], (Ref,), follow) for name in unfilled})
    except ValueError as error:
        raise Denied(str(error)) from None


def stored_result(execution: Execution, op: Op) -> Any:
    """A fresh copy of a result from the journal. Raises `ValueError` if it is cut, or no longer fits its type."""
    if op.do.cut:
        raise ValueError(f"it is cut, as {op.do.cut}")
    contract = execution.runtime.contracts.get(op.effect)
    if contract is None:
        return decode(op.do.value)
    shape, stored = fit.result_of(op, contract)
    return shape.load(stored)


def whole_result(execution: Execution, op: Op) -> Procedure[Any]:
    """The result that an undo, a confirm or a ref needs. It is never given a cut one."""
    try:
        return stored_result(execution, op)
    except ValueError as error:
        problem = f"the result of {op.effect} is not at hand: {error}"
    if op.do in execution.values:
        return execution.values[op.do]
    contract = execution.runtime.contracts.get(op.effect)
    if contract is None or contract.do.probe is None:
        raise Denied(f"{problem}, and it has no probe to ask")
    call = yield from make_call(execution, contract, op.do)
    step = ask(contract.do.probe.function, call, timeout=contract.do.timeout, leg=op.do, role="probe")
    answer = yield from execution.runtime.overdue.invoke(step)
    outcome, value = outcomes.of_probe(contract.do, "do", answer, None, call)
    if outcome["is"] not in ("done", "partial"):
        raise LookupError(f"{problem}, and its probe did not return it")
    return value


def ask(function: Function, *args: Any, timeout: float | None = None, leg: Leg | None = None, role: str = "") -> Invoke:
    return Invoke(partial(function.fn, *args), function.is_async, timeout, leg=leg, role=role)


def make_call(
    execution: Execution, contract: Contract, leg: Leg, intent: Inputs | None = None, tx: SagaTransaction | None = None
) -> Procedure[Call]:
    """With `intent`, the call is for a new attempt, and what must be stored with that is added to it."""
    op, saga = leg.op, execution.saga
    if saga.privacy.erased:
        raise Denied("its arguments and result were erased")
    if execution.runtime.routes and not execution.runtime.serves(op.effect):
        raise Denied(routing.elsewhere(execution.runtime, op.effect))
    try:
        if intent is not None and op.uses and op.filled is None:
            intent["filled"] = yield from fill(execution, contract, op.args, op.uses, tx)
            args = contract.parameters.load(intent["filled"])
        else:
            args = arguments(contract, op)
        call = Call(leg.key, args, len(leg.attempts) + (intent is not None and tx is None), saga.id)
        call._serves, call._stored, call._destination = (contract, leg.kind), op.args, op.destination
        if op.has_before:
            call.before = contract.snapshot.result.load(op.before) if contract.snapshot else ANY.load(op.before)
    except ValueError as error:
        raise Denied(f"what was journaled no longer fits {op.effect}: {describe(str(error))}") from None
    if intent is not None and leg.kind == "do" and (wanted := contract.parameters.injected):
        call._injected = injection.supply(contract.name, call, wanted)
    if op.writes and leg.kind == "do":
        call.last_read = _last_read(
            execution, op, needed=intent is not None and contract.do.function.mentions("last_read")
        )
    if op.do.attempts:
        call._earlier = earlier_attempts.of(execution, contract.action(leg.kind), leg)
    if leg.handle is not None:
        call.handle = ANY.load(leg.handle)
    if saga.context or saga.labels.in_use or execution.runtime.deps:
        yield from add_context(execution, call, op.inherited)
    # Authority is checked again at release. A re-send only learns what an authorised attempt did.
    if op.staged and intent is not None and leg.kind == "do" and (tx or not leg.in_doubt):
        yield from _authorize(execution, contract, op, call, intent, tx)
    if op.lost_locks and op.has_before and intent is not None and leg.kind == "undo" and not leg.forgiven:
        raise Denied(
            "it landed after its locks were released, so restoring its snapshot could erase another saga's work."
            " If it would not, retry this undo; otherwise put it right by hand, and waive it"
        )
    if leg.kind != "do":
        call.result = yield from whole_result(execution, op)
    elif intent is not None and leg.keeps_part:
        try:
            call.result = stored_result(execution, op)
        except ValueError as error:  # None would say that nothing has happened yet
            call.result = Lost(f"its partial result is not at hand: {describe(str(error))}")
    elif (leg.accepted == "unverified" or leg.state in LANDED) and not leg.cut:
        try:
            call.result = stored_result(execution, op)
        except ValueError:
            call.result = None  # the probe can still look it up by its key
    if intent is not None and leg.kind == "do" and contract.snapshot and not op.has_before:
        shape = contract.snapshot.result
        step = ask(contract.snapshot, call, timeout=contract.do.timeout, leg=leg, role="snapshot")
        before = yield from tx.invoke(step, call) if tx else execution.runtime.overdue.invoke(step)
        try:
            call.before = shape.validate(before)
            intent["before"] = shape.store(call.before)
        except ValueError as error:
            raise Denied(f"its snapshot cannot be journaled: {error}") from None
    return call


def _authorize(
    execution: Execution, contract: Contract, op: Op, call: Call, intent: Inputs, tx: SagaTransaction | None
) -> Procedure[None]:
    """Raise `Denied` unless a release is what its checks and its approver were shown."""
    if op.preview_assumed and contract.preview and tx is None and not op.do.forgiven:
        asked, shape = copy(call), contract.preview.result
        asked.args = contract.parameters.load(intent.get("filled", op.filled or op.args))
        step = ask(contract.preview, asked, timeout=contract.do.timeout, leg=op.do, role="preview")
        preview = yield from execution.runtime.overdue.invoke(step)
        if not same_value(shape.store(shape.validate(preview)), op.preview):
            raise Denied(
                "a check relied on its preview, which changed once its refs were filled in. Declare the effect that"
                " they refer to with stageable=False"
            )
    if not (op.approval.needed or (yield from needs_approval(contract, call))):
        return
    if tx is None and approvals.lacks(op, execution.now()):
        yield from execution.read_inbox()  # it may have been renewed
    if lack := approvals.lacks(op, execution.now()):
        if "filled" in intent and not (tx and tx.results):  # so that a person can see what they would approve
            execution.record(leg_event(op.do, {"e": "filled", "filled": intent["filled"]}))
        raise Denied(lack)


def _last_read(execution: Execution, op: Op, *, needed: bool) -> Any:
    """None stands for no read, and would make a conditional write unconditional, so a lost result stops the write."""
    if (read := fit.last_read(execution.saga, op)) is None:
        return None
    try:
        return stored_result(execution, read)
    except ValueError as error:
        why = f"call.last_read, from {read.effect}, is not at hand: {error}. Read it again in the block that writes"
        if needed and read.do not in execution.values:
            raise Denied(why) from None
        return execution.values.get(read.do, Lost(why))


def add_context(execution: Execution, call: Call, labels: frozenset[str]) -> Procedure[None]:
    call.labels = labels
    if execution.saga.context:
        call.context = ANY.load(execution.saga.context)
    if execution.runtime.deps:
        call.deps = yield from _deps(execution, execution.runtime.deps)


def needs_approval(contract: Contract, call: Call) -> Procedure[bool]:
    """Only `False` says no."""
    if isinstance(contract.approval, bool):
        return contract.approval
    answer = yield ask(contract.approval, call)
    if not isinstance(answer, bool):
        outcomes.log.warning(
            "saga %r: %s needs approval, as its predicate returned %s. Make it return True or False",
            call.saga_id,
            contract.name,
            "None" if answer is None else f"a {type(answer).__name__}",
        )
    return answer is not False


DEPS_PARAMETERS = ("scope", "actor", "context")


def _deps(execution: Execution, factory: Function) -> Procedure[Any]:
    if not execution.deps:
        saga, wanted = execution.saga, factory.signature.parameters
        known = dict(zip(DEPS_PARAMETERS, (saga.scope, saga.actor, ANY.load(saga.context) or {}), strict=True))
        if factory.takes(3) and set(wanted) != set(known):
            build = partial(factory.fn, *known.values())
        else:
            takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
            build = partial(factory.fn, **{name: v for name, v in known.items() if takes_all or name in wanted})
        execution.deps.append((yield Invoke(build, factory.is_async)))
    return execution.deps[0]
