"""What a tool is given: its `Call`, with arguments, refs, results and deps rebuilt from the journal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from .._rules import authority
from .._rules.state import Event, Leg, Op
from .._rules.transitions import LANDED
from ..effects import injection
from ..effects.call import Call
from ..effects.contract import Contract
from ..effects.outcomes import Denied, describe
from ..effects.signatures import Function
from ..effects.values import MAX_DEPTH, Ref, decode
from . import replies, routing
from .open_transaction import Open
from .ownership import Run
from .steps import Invoke, Procedure


def find_in(value: Any, kinds: tuple[type, ...]) -> list[Any]:
    """The instances of `kinds` in a value, or in the lists, tuples and dicts that it is made of."""
    found, stack, seen = [], [value], set()
    while stack:
        item = stack.pop()
        if type(item) in (list, tuple, dict):
            if id(item) not in seen:
                seen.add(id(item))
                stack += item.values() if type(item) is dict else item
        elif type(item) not in (str, int, float) and isinstance(item, kinds):
            found.append(item)
    return found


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
    return contract.parameters.load(op.args, [name for name, v in op.args.items() if find_in(decode(v), (Ref,))])


def fill(
    run: Run, contract: Contract, args: dict[str, Any], uses: tuple[int, ...], tx: Open | None = None
) -> Procedure[dict[str, Any]]:
    """The stored arguments, with each ref replaced by what it stands for."""
    results = {}
    for used in (run.saga.ops[n] for n in uses):
        if tx and used.do in tx.results:
            results[used.key] = tx.results[used.do]
        elif used.state != "confirmed":
            raise Denied(f"it needs the result of {used.effect}, which is {used.state}")
        else:
            results[used.key] = yield from whole_result(run, used)

    def follow(ref: Ref) -> Any:
        try:
            return ref.follow(results[ref.key])
        except (LookupError, AttributeError, TypeError):
            raise ValueError(f"the result that it refers to has no {'.'.join(map(str, ref.path))}") from None

    try:
        given = contract.parameters.load(args, [name for name, v in args.items() if find_in(decode(v), (Ref,))])
        return contract.parameters.store({name: replace_in(value, (Ref,), follow) for name, value in given.items()})
    except ValueError as error:
        raise Denied(str(error)) from None


def stored_result(run: Run, op: Op) -> Any:
    """A fresh copy of a result from the journal. Raises `ValueError` if it is cut, or no longer fits its type."""
    if op.do.cut:
        raise ValueError(f"it is cut, as {op.do.cut}")
    contract = run.host.contracts.get(op.effect)
    if contract is None:
        return decode(op.do.value)
    function = contract.do.function
    return (function.partial if op.do.state == "partial" else function.result).load(op.do.value)


def whole_result(run: Run, op: Op) -> Procedure[Any]:
    """The result that an undo, a confirm or a ref needs. It is never given a cut one."""
    try:
        return stored_result(run, op)
    except ValueError as error:
        problem = f"the result of {op.effect} is not at hand: {error}"
    if op.do in run.values:
        return run.values[op.do]
    contract = run.host.contracts.get(op.effect)
    if contract is None or contract.do.probe is None:
        raise Denied(f"{problem}, and it has no probe to ask")
    call = yield from make_call(run, contract, op.do)
    answer = yield ask(contract.do.probe.function, call, timeout=contract.do.timeout, leg=op.do, role="probe")
    outcome, value = replies.of_probe(contract.do, "do", answer, None)
    if outcome["is"] not in ("done", "partial"):
        raise LookupError(f"{problem}, and its probe did not return it")
    return value


def ask(function: Function, *args: Any, timeout: float | None = None, leg: Leg | None = None, role: str = "") -> Invoke:
    return Invoke(partial(function.fn, *args), function.is_async, timeout, leg=leg, role=role)


def make_call(
    run: Run, contract: Contract, leg: Leg, intent: Event | None = None, tx: Open | None = None
) -> Procedure[Call]:
    """With `intent`, the call is for a new attempt, and what must be stored with that is added to it."""
    op, saga = leg.op, run.saga
    if saga.erased:
        raise Denied("its arguments and result were erased")
    if run.host.routes and not run.host.serves(op.effect):
        raise Denied(routing.elsewhere(run.host, op.effect))
    try:
        if intent is not None and op.uses and op.filled is None:
            intent["filled"] = yield from fill(run, contract, op.args, op.uses, tx)
            args = contract.parameters.load(intent["filled"])
        else:
            args = arguments(contract, op)
        call = Call(leg.key, args, len(leg.attempts) + (intent is not None and tx is None), saga.id)
        if op.has_before:
            call.before = contract.snapshot.result.load(op.before) if contract.snapshot else decode(op.before)
    except ValueError as error:
        raise Denied(f"what was journaled no longer fits {op.effect}: {describe(str(error))}") from None
    if intent is not None and leg.kind == "do" and (wanted := contract.parameters.injected):
        call._injected = injection.supply(contract.name, call, wanted)
    if op.writes and leg.kind == "do":
        call.last_read = _last_read(run, op)
    if leg.handle is not None:
        call.handle = decode(leg.handle)
    if saga.context or saga.labelled or run.host.deps:
        yield from surround(run, call, op.inherited)
    # Authority is checked again at release. A re-send only learns what an authorised attempt did.
    if op.staged and intent is not None and leg.kind == "do" and (tx or not leg.in_doubt):
        needed = op.needs_approval or (yield from needs_approval(contract, call))
        if needed and tx is None and authority.lacks(op, run.now()):
            yield from run.read_mail()  # it may have been renewed
        if needed and (lack := authority.lacks(op, run.now())):
            raise Denied(lack)
    if leg.kind != "do":
        call.result = yield from whole_result(run, op)
    elif (leg.accepted == "claim" or leg.state in LANDED) and not leg.cut:
        try:
            call.result = stored_result(run, op)
        except ValueError:
            call.result = None  # the probe can still look it up by its key
    if intent is not None and leg.kind == "do" and contract.snapshot and not op.has_before:
        shape = contract.snapshot.result
        step = ask(contract.snapshot, call, timeout=contract.do.timeout, leg=leg, role="snapshot")
        before = (yield from tx.invoke(step, call)) if tx else (yield step)
        try:
            call.before = shape.validate(before)
            intent["before"] = shape.store(call.before)
        except ValueError as error:
            raise Denied(f"its snapshot cannot be journaled: {error}") from None
    return call


def _last_read(run: Run, op: Op) -> Any:
    found: list[Op] = []
    for name in op.writes:
        readers = reversed(run.saga.resources[name].readers)
        found += islice((it for it in readers if it.n < op.n and it.state == "confirmed" and not it.lost), 1)
    try:
        return stored_result(run, max(found, key=lambda it: it.n)) if found else None
    except ValueError:
        return None


def surround(run: Run, call: Call, labels: frozenset[str]) -> Procedure[None]:
    call.labels = labels
    if run.saga.context:
        call.context = decode(run.saga.context)
    if run.host.deps:
        call.deps = yield from _deps(run, run.host.deps)


def needs_approval(contract: Contract, call: Call) -> Procedure[bool]:
    if isinstance(contract.approval, bool):
        return contract.approval
    return bool((yield ask(contract.approval, call)))


DEPS_PARAMETERS = ("scope", "actor", "context")


def _deps(run: Run, factory: Function) -> Procedure[Any]:
    if not run.deps:
        saga, wanted = run.saga, factory.signature.parameters
        known = dict(zip(DEPS_PARAMETERS, (saga.scope, saga.actor, decode(saga.context) or {}), strict=True))
        if factory.takes(3) and set(wanted) != set(known):
            build = partial(factory.fn, *known.values())
        else:
            takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
            build = partial(factory.fn, **{name: v for name, v in known.items() if takes_all or name in wanted})
        run.deps.append((yield Invoke(build, factory.is_async)))
    return run.deps[0]
