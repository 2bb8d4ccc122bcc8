"""A model's call in a turn: matched against the conversation's other sagas, or run in the current one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure
from .._engine.dispatch.operation_handle import Handle
from .._engine.session import requests
from .._engine.session.requests import Request
from .._engine.session.state import Session
from .._rules import answer_gate, status
from .._rules.fold import leg_event
from .._rules.state import Op, SagaState
from ..effects.outcomes import InvalidCall
from ..effects.values import comparable
from . import conversation, invoke
from .conversation import Changed
from .invoke import Result
from .turn_sagas import TurnSagas

WITHDRAW, GIVE_UP = "withdraw_staged_call", "proceed_without"  # the model's two tools that are not effects

Arguments = Mapping[str, Any] | str | None


class Calls:
    def __init__(self, sagas: TurnSagas) -> None:
        self.sagas = sagas
        self.given: dict[str, str] = {}  # by key: how each write stood when this object put it before the model
        # Keys that it was told of only in another call's result. A call from the same response was made without that.
        self._in_passing: set[str] = set()
        self._aliases: set[tuple[str | None, str]] = set()  # call ids that were answered from a closed saga, with keys

    def unheard(self, executions: list[Execution]) -> Changed:
        return [
            (execution, ops)
            for execution in executions
            if execution.saga.decided and (ops := answer_gate.unheard(execution.saga, self.given))
        ]

    def give(self, changed: Changed, *, in_passing: bool = False) -> str:
        keys = (op.key for _, ops in changed for op in ops)
        (self._in_passing.update if in_passing else self._in_passing.difference_update)(keys)
        self.given.update(
            {op.key: answer_gate.standing(execution.saga, op) for execution, ops in changed for op in ops}
        )
        return conversation.news(changed)

    def forget_since(self, told: Mapping[str, str]) -> None:
        """A result never reached the model, so a repeat of its call must still find the operation."""
        for key, _ in self.given.copy().items() - told.items():
            self.given.pop(key, None)

    def invoke(self, session: Session, name: str, arguments: Arguments, call_id: str | None) -> Procedure[Result]:
        execution = session.execution
        contract = execution.runtime.contracts.get(name) if isinstance(name, str) else None
        if contract is None and name in (WITHDRAW, GIVE_UP):
            return _amend(session, name, arguments, self.sagas.earlier)
        if contract is None or contract.read_only:
            return (yield from invoke.invoke(session, name, arguments, call_id))
        result = None
        with suppress(InvalidCall):  # `invoke` says what is wrong
            request = requests.validate(session, contract, (), invoke.arguments_of(session, contract, arguments))
            if contract.writes:
                requests.name_resources(session, request)
            result = self._from_other_sagas(session, request, call_id)
            call_id = self._id_of_untold_twin(execution, request, call_id) or call_id
        if result is None:
            result = yield from invoke.invoke(session, name, arguments, call_id or f"call-{len(execution.saga.ops)}")
            if isinstance(result.operation, Handle):
                result = self._heard(execution, result.operation.op, result)
        if name in execution.saga.missing.blocking:
            result = replace(result, text=f'{result.text} To give it up, call {GIVE_UP} with tool="{name}".')
        return result

    def _heard(self, execution: Execution, op: Op, result: Result) -> Result:
        """Record what the model is told. That comes from the result, as the operation may have changed since."""
        self.given[op.key] = said = answer_gate.coarsely(result.state)
        execution.record({"e": "heard", "ops": [(op.n, said)]})
        if result.state != "staged":
            return result
        return replace(result, text=f'{result.text} To take it back, call {WITHDRAW} with call="{op.effect}#{op.n}".')

    def _id_of_untold_twin(self, execution: Execution, request: Request, call_id: str | None) -> str | None:
        """A turn that is run again gets new call ids from its model, which has not been told what it did before."""
        with execution.lock:
            twins = {
                id: op
                for id, ops in execution.saga.gate.call_ids.items()
                for op in reversed(ops)
                if self.given.get(op.key, "open") == "open" and not op.void and _same(op, request)
            }
            if not twins or call_id in twins:
                return None
            id, twin = next(iter(twins.items()))
            if call_id is not None:
                execution.record(leg_event(twin.do, {"e": "repeated", "call_id": call_id}), urgent=True)
        return id

    def _from_other_sagas(self, session: Session, request: Request, call_id: str | None) -> Result | None:
        """The answer to a write that may repeat one of another saga, or that rests on an aborted one."""
        ours = [execution for execution in self.sagas.ours if execution is not session.execution]
        effect, doubtful = request.contract.name, None
        for execution in (*ours, *self.sagas.earlier):
            saga = execution.saga
            untold = answer_gate.unheard(saga, self.given)
            for op in (op for op in answer_gate.writes(saga) if op.effect == effect):
                unknown_to_it = op in untold or op.key in self._in_passing
                unfinished = answer_gate.has_no_final_outcome(saga, op) or (unknown_to_it and not op.void)
                named = op in saga.gate.call_ids.get(str(call_id), ()) or (call_id, op.key) in self._aliases
                # A failure is replayed once, so that a turn that is run again can take the same course.
                replayed = (named or not op.void) if op.key not in self.given else (named and not op.void)
                of_this_turn = execution in ours or saga.gate.heard_by.get(op.n) == self.sagas.prefix
                if (unfinished or (replayed and of_this_turn)) and _same(op, request):
                    if call_id is not None:
                        self._aliases.add((call_id, op.key))
                    if execution not in ours and answer_gate.is_lapsed_hold(saga, op):
                        _block(session, request, "an earlier request for it was only reserved")
                    elif execution not in ours and unfinished and not answer_gate.is_done(saga, op):
                        _block(session, request, "an earlier request for it is not settled")
                    self._in_passing.discard(op.key)
                    return self._tell(execution, op)
                heard_as_open = op in untold and self.given.get(op.key, op.heard) in ("open", None)
                in_doubt = unfinished and (answer_gate.is_in_doubt(saga, op) or heard_as_open)
                if in_doubt and status.may_repeat(op, effect, request.writes):
                    doubtful = doubtful or (execution, op)
        theirs = ((it.saga, op) for it in self.sagas.foreign for op in answer_gate.writes(it.saga))
        if any(answer_gate.has_no_final_outcome(saga, op) and _same(op, request) for saga, op in theirs):
            _block(session, request, "someone else's request for it is not settled")
            return Result("failed", "Not sent, as the same request by someone else in this chat is not settled yet.")
        if doubtful:
            _block(session, request, "it may repeat an earlier call")
            told = self._tell(*doubtful)
            self._in_passing.add(doubtful[1].key)
            return invoke.not_reworded(doubtful[1], told.text)
        if undone := self.unheard([execution for execution in ours if execution.saga.backing_out]):
            _block(session, request, "the plan had been aborted")
            return Result(
                "failed", f"Not sent, as the plan so far is not in place. {self.give(undone, in_passing=True)}"
            )
        return None

    def _tell(self, execution: Execution, op: Op) -> Result:
        result = invoke.result_of(Session(execution, from_the_top=False), Handle(execution, op), repeated=True)
        self.given[op.key] = standing = answer_gate.standing(execution.saga, op)
        if result.state == op.state and standing == answer_gate.coarsely(op.state):
            return result
        return replace(result, text=self.give([(execution, [op])]))


def recorded(execution: Execution, name: str, arguments: Arguments) -> tuple[Request | None, list[Op]]:
    """A model's call, if it is valid, and its operations that the saga admitted, or has on its abort's receipt."""
    session, contract = Session(execution, from_the_top=False), execution.runtime.contracts[name]
    try:
        request = requests.validate(session, contract, (), invoke.arguments_of(session, contract, arguments))
    except InvalidCall:
        return None, []
    saga = execution.saga
    ops = (op for op in answer_gate.writes(saga) if op.admitted or saga.backing_out)
    return request, [op for op in ops if _same(op, request)]


def _block(session: Session, request: Request, reason: str) -> None:
    """A call that was not sent keeps the rest of its plan from being committed, as one that failed does."""
    session.execution.record(invoke.refusal(request.contract.name, reason, None, request), urgent=True)


def _amend(session: Session, tool: str, arguments: Arguments, earlier: list[Execution]) -> Result:
    saga, contracts = session.execution.saga, session.execution.runtime.contracts
    field = "call" if tool == WITHDRAW else "tool"
    try:
        named = str(invoke.parse(session, tool, arguments).get(field, "")).strip()
    except InvalidCall:
        named = ""
    with session.execution.lock:
        if tool == GIVE_UP:
            if named in (*saga.missing.blocking, *saga.missing.excused) and named in contracts:
                invoke.proceed_without(session, contracts[named])
                text = f"The plan will be committed without {named}, which is not done."
                if any(_unsettled(execution.saga, named) for execution in earlier):
                    text += f" This does not cancel the request for {named} of an earlier turn, which may still happen."
                return Result("confirmed", text)
            choices = list(saga.missing.blocking)
        else:
            staged = {f"{op.effect}#{op.n}": op for op in saga.deferred if op.state == "staged"}
            meant = [
                op for id, op in staged.items() if named in (id, op.effect) or op in saga.gate.call_ids.get(named, ())
            ]
            meant = meant or [op for op in saga.deferred if op.withdrawn and named == f"{op.effect}#{op.n}"]
            if len(meant) == 1:
                invoke.withdraw(session, meant[0].key)
                return Result("confirmed", f"Withdrawn: that call of {meant[0].effect} will not run.")
            choices = list(staged)
    return Result("failed", f"Not done: {field} must be one of: {', '.join(choices) or 'there is none now'}.")


def _unsettled(saga: SagaState, effect: str) -> bool:
    return any(answer_gate.has_no_final_outcome(saga, op) for op in answer_gate.writes(saga) if op.effect == effect)


def _same(op: Op, request: Request) -> bool:
    return op.effect == request.contract.name and comparable(op.args) == comparable(request.args)
