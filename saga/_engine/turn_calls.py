"""A model's call in a turn: matched against the conversation's other sagas, or run in the current one."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._rules import gate
from .._rules.fold import about
from .._rules.state import Op
from ..effects.outcomes import InvalidCall
from ..effects.values import comparable
from . import calling, conversation, model, requests
from .conversation import Changed
from .handles import Handle
from .model import Result
from .ownership import Run
from .requests import Request
from .rounds import Rounds
from .session import Session
from .steps import Procedure

WITHDRAW, GIVE_UP = "withdraw_staged_call", "proceed_without"  # the model's two tools that are not effects

Arguments = Mapping[str, Any] | str | None


class Calls:
    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self.given: dict[str, str] = {}  # by key: how each write stood when this object put it before the model
        self._aliases: set[tuple[str | None, str]] = set()  # call ids that were answered from a closed saga, with keys

    def unheard(self, runs: list[Run]) -> Changed:
        return [(run, ops) for run in runs if run.saga.decided and (ops := gate.unheard(run.saga, self.given))]

    def give(self, changed: Changed) -> str:
        self.given.update({op.key: gate.standing(run.saga, op) for run, ops in changed for op in ops})
        return conversation.news(changed)

    def invoke(self, session: Session, name: str, arguments: Arguments, call_id: str | None) -> Procedure[Result]:
        run, contract = session.run, session.run.host.contracts.get(name) if isinstance(name, str) else None
        if contract is None and name in (WITHDRAW, GIVE_UP):
            return _amend(session, name, arguments)
        if contract is None or contract.read_only:
            return (yield from model.invoke(session, name, arguments, call_id))
        result = None
        with suppress(InvalidCall):  # `invoke` says what is wrong
            request = requests.validate(session, contract, (), model.arguments_of(session, contract, arguments))
            if contract.writes:
                requests.name_resources(session, request)
            result = self._from_other_sagas(session, request, call_id)
            call_id = self._id_of_untold_twin(run, request, call_id) or call_id
        if result is None:
            result = yield from model.invoke(session, name, arguments, call_id or f"call-{len(run.saga.ops)}")
            if isinstance(result.operation, Handle):
                result = self._heard(run, result.operation.op, result)
        if name in run.saga.blocking:
            result = replace(result, text=f'{result.text} To give it up, call {GIVE_UP} with tool="{name}".')
        return result

    def _heard(self, run: Run, op: Op, result: Result) -> Result:
        """Noted from the result and not from the operation, which may have moved on since."""
        self.given[op.key] = said = gate.coarsely(result.state)
        run.record({"e": "heard", "ops": [[op.n, said]]})
        if result.state != "staged":
            return result
        return replace(result, text=f'{result.text} To take it back, call {WITHDRAW} with call="{op.effect}#{op.n}".')

    def _id_of_untold_twin(self, run: Run, request: Request, call_id: str | None) -> str | None:
        """A turn that is run again gets new call ids from its model, which has not been told what it did before."""
        with run.lock:
            twins = [
                id
                for id, ops in run.saga.call_ids.items()
                for op in ops
                if op.key not in self.given and not op.void and _same(op, request)
            ]
            if not twins or call_id in twins:
                return None
            if call_id is not None:
                twin = next(op for op in run.saga.call_ids[twins[0]] if op.key not in self.given and _same(op, request))
                run.record(about(twin.do, "repeated", call_id=call_id), urgent=True)
        return twins[0]

    def _from_other_sagas(self, session: Session, request: Request, call_id: str | None) -> Result | None:
        """The answer to a write that may repeat one of another saga, or that rests on an aborted one."""
        ours = [run for run in self.rounds.ours if run is not session.run]
        effect, doubtful = request.contract.name, None
        for run in (*ours, *self.rounds.earlier):
            untold = gate.unheard(run.saga, self.given)
            for op in (op for op in gate.writes(run.saga) if op.effect == effect):
                unfinished = not op.void and (op in untold or gate.standing(run.saga, op) in ("open", "staged"))
                named = op in run.saga.call_ids.get(str(call_id), ()) or (call_id, op.key) in self._aliases
                # A failure is replayed once, so that a turn that is run again can take the same course.
                replayed = (named or not op.void) if op.key not in self.given else (named and not op.void)
                if (unfinished or (replayed and run in ours)) and _same(op, request):
                    if call_id is not None:
                        self._aliases.add((call_id, op.key))
                    if unfinished and run not in ours and gate.standing(run.saga, op) not in ("confirmed", "left"):
                        _block(session, effect, "an earlier request for it is not settled")
                    return self._tell(run, op)
                elsewhere = request.writes and op.writes and set(request.writes).isdisjoint(op.writes)
                heard_as_open = op in untold and self.given.get(op.key, op.heard) in ("open", None)
                if unfinished and not elsewhere and (op.state in ("unknown", "running") or heard_as_open):
                    doubtful = doubtful or (run, op)
        if doubtful:
            _block(session, effect, "it may repeat an earlier call")
            return model.not_reworded(doubtful[1], self._tell(*doubtful).text)
        if undone := self.unheard([run for run in ours if run.saga.backing_out]):
            _block(session, effect, "the plan had been aborted")
            return Result("failed", f"Not sent, as the plan so far is not in place. {self.give(undone)}")
        return None

    def _tell(self, run: Run, op: Op) -> Result:
        result = model.result_of(Session(run, from_the_top=False), Handle(run, op), repeated=True)
        self.given[op.key] = standing = gate.standing(run.saga, op)
        if standing == gate.coarsely(result.state):
            return result
        return replace(result, text=self.give([(run, [op])]))


def _block(session: Session, effect: str, reason: str) -> None:
    """A call that was not sent keeps the rest of its plan from being committed, as one that failed does."""
    session.run.record(calling.refused(effect, reason, None), urgent=True)


def _amend(session: Session, tool: str, arguments: Arguments) -> Result:
    saga, contracts, field = session.run.saga, session.run.host.contracts, "call" if tool == WITHDRAW else "tool"
    try:
        named = str(model.parse(session, tool, arguments).get(field, "")).strip()
    except InvalidCall:
        named = ""
    with session.run.lock:
        if tool == GIVE_UP:
            if named in (*saga.blocking, *saga.excused) and named in contracts:
                model.proceed_without(session, contracts[named])
                return Result("confirmed", f"The plan will be committed without {named}, which is not done.")
            choices = list(saga.blocking)
        else:
            staged = {f"{op.effect}#{op.n}": op for op in saga.deferred if op.state == "staged"}
            meant = [op for id, op in staged.items() if named in (id, op.effect) or op in saga.call_ids.get(named, ())]
            meant = meant or [op for op in saga.deferred if op.withdrawn and named == f"{op.effect}#{op.n}"]
            if len(meant) == 1:
                model.withdraw(session, meant[0].key)
                return Result("confirmed", f"Withdrawn: that call of {meant[0].effect} will not run.")
            choices = list(staged)
    return Result("failed", f"Not done: {field} must be one of: {', '.join(choices) or 'there is none now'}.")


def _same(op: Op, request: Request) -> bool:
    return op.effect == request.contract.name and comparable(op.args) == comparable(request.args)
