"""The two tools by which a model amends its plan. They are not effects."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure
from .._engine.session.state import Session
from .._rules import answer_gate, missing_writes, refused_releases
from .._rules.fold import leg_event
from .._rules.state import Op, SagaState
from ..effects.outcomes import InvalidCall
from . import invoke
from .arguments import Arguments, parse
from .invoke import Result
from .turn_sagas import TurnSagas

WITHDRAW, GIVE_UP = "withdraw_staged_call", "proceed_without"
ARGUMENT = {WITHDRAW: "call", GIVE_UP: "tool"}

Tell = Callable[[Execution], str]  # gives the model what has changed in a saga


def name_of(saga: SagaState, op: Op) -> str:
    return f"{op.effect}#{saga.numbered_from + op.n}"


def useful(sagas: TurnSagas) -> set[str]:
    """Those that have something to act on. Until the journal is read, an earlier call may be waiting for approval."""
    names, current = set(), sagas.undecided
    if not sagas.loaded and any(contract.approval for contract in sagas.runtime.contracts.values()):
        names.add(WITHDRAW)
    for execution in sagas.everything:
        with execution.lock:
            saga, is_current = execution.saga, execution is current
            has_staged = any(op.state == "staged" for op in saga.deferred)
            if has_staged and (is_current or _withdrawable(saga, is_current=False)):
                names.add(WITHDRAW)
            has_a_rest = any(not op.void for op in answer_gate.writes(saga))
            if refused_releases.of(saga) or (is_current and has_a_rest and missing_writes.holding_back(saga)):
                names.add(GIVE_UP)
    return names


def run(sagas: TurnSagas, session: Session, tool: str, arguments: Arguments, tell: Tell) -> Procedure[Result]:
    named = ""
    with suppress(InvalidCall):
        named = str(parse(session, tool, arguments).get(ARGUMENT[tool], "")).strip()
    name, mark, number = named.partition("#")
    named = sagas.effects_by_tool.get(name, name) + mark + number
    amend = _withdraw if tool == WITHDRAW else _give_up
    said = yield from amend(sagas, session, named, tell)
    if isinstance(said, Result):
        return said
    return Result("failed", f"Not done: {ARGUMENT[tool]} must be one of: {', '.join(said) or 'there is none now'}.")


def _withdrawable(saga: SagaState, *, is_current: bool) -> list[Op]:
    """Once a plan is closed, its calls can be withdrawn only while it waits for a person."""
    staged = [op for op in saga.deferred if op.state == "staged"]
    waits = saga.state == "open" and saga.decided and any(op.approval.needed for op in staged)
    return staged if is_current or waits else []


def _withdraw(sagas: TurnSagas, session: Session, named: str, tell: Tell) -> Procedure[Result | list[str]]:
    current = session.execution
    with current.lock:
        staged = {
            name_of(it.saga, op): (it, op)
            for it in sagas.everything
            for op in _withdrawable(it.saga, is_current=it is current)
        }
        meant = [
            (it, op)
            for name, (it, op) in staged.items()
            if named in (name, op.effect, op.key) or op in it.saga.gate.call_ids.get(named, ())
        ]
        namesakes = [(it, op) for it in sagas.everything for op in it.saga.deferred if named == name_of(it.saga, op)]
        meant = meant or [(it, op) for it, op in namesakes[-1:] if op.withdrawn]
        if len(meant) != 1:
            return list(staged)
        ((execution, op),) = meant
        if execution is current:
            invoke.withdraw(session, op.key)
    if not op.withdrawn:
        execution = yield from sagas.amend(execution, lambda owned: _withdraw_from_closed(owned, op.n, sagas.prefix))
        if not execution.saga.ops[op.n].withdrawn:
            return Result(
                "failed", f"Not withdrawn: that call of {op.effect} no longer waits. {tell(execution)}".strip()
            )
    rest = "" if execution is current else tell(execution)
    return Result("confirmed", f"Withdrawn: that call of {op.effect} will not run. {rest}".strip())


def _withdraw_from_closed(execution: Execution, n: int, turn: str) -> None:
    """The rest of its plan was promised with it. So that is called off too, unless a person has yet to approve it."""
    saga = execution.saga
    if saga.ops[n] in _withdrawable(saga, is_current=False):
        execution.record(leg_event(saga.ops[n].do, {"e": "discarded", "reason": invoke.WITHDRAWN, "withdrawn": True}))
        execution.record({"e": "heard", "ops": [(n, "void")], "by": turn})
        if not any(op.state == "staged" and op.approval.by is None for op in saga.approvals):
            execution.begin_abort(f"its call of {saga.ops[n].effect} was withdrawn")


def _give_up(sagas: TurnSagas, session: Session, named: str, tell: Tell) -> Procedure[Result | list[str]]:
    def pass_over(owned: Execution) -> None:
        refused = [op for op in refused_releases.of(owned.saga) if op.effect == named]
        for event in refused_releases.passing_over(refused):
            owned.record(event)

    saga = session.execution.saga
    with session.execution.lock:
        failed = [write.effect for write in saga.missing.all if write in saga.missing.blocking or write.excused]
        invoke.proceed_without(session, named)
    refused = [(it, op.effect) for it in sagas.everything for op in refused_releases.of(it.saga)]
    closed = [it.saga for it in sagas.ours if it is not session.execution]
    passed = [op.effect for it in closed for op in it.ops if op.do.passed_over or (it.alone and op.void)]
    if named not in (*failed, *passed, *(effect for _, effect in refused)):
        return list(dict.fromkeys([*(write.effect for write in saga.missing.blocking), *(it for _, it in refused)]))
    said = [f"The plan will be committed without {named}, which is not done."]
    for execution in dict.fromkeys(it for it, effect in refused if effect == named):
        said.append(tell((yield from sagas.amend(execution, pass_over))))
    if any(_unsettled(execution.saga, named) for execution in sagas.earlier):
        said.append(f"This does not cancel the request for {named} of an earlier turn, which may still happen.")
    return Result("confirmed", " ".join(filter(None, said)))


def _unsettled(saga: SagaState, effect: str) -> bool:
    return any(answer_gate.has_no_final_outcome(saga, op) for op in answer_gate.writes(saga) if op.effect == effect)
