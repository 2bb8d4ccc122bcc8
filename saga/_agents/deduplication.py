"""A model's call in a turn: matched against the conversation's other sagas, or run in the current one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure
from .._engine.dispatch.operation_handle import Handle
from .._engine.session import requests
from .._engine.session.requests import Request
from .._engine.session.state import Session
from .._rules import answer_gate, status
from .._rules.answer_gate import SENT_BACK
from .._rules.fold import leg_event
from .._rules.state import Op, SagaState
from ..effects.identity import Identity, same_arguments
from ..effects.operation import OperationState
from ..effects.outcomes import InvalidCall
from ..effects.values import without_notes
from . import controls, conversation, invoke, refusals
from .arguments import Arguments, arguments_of
from .conversation import Changed
from .invoke import Prepared, Result
from .lookup import Call, CallIds, Given, Lookup, Write
from .statement import UNSETTLED_ELSEWHERE
from .turn_sagas import TurnSagas

# Last in a staged call's result. Without it, a small model makes the call again and again, and never answers.
_IN_THE_PLAN = "\nYour request has been added to the plan. Your answer should tell the user so."

_ABORTED = "the plan had been aborted"


class Calls:
    def __init__(self, sagas: TurnSagas) -> None:
        self.sagas = sagas
        self.given = Given()  # by this object
        self._lookup = Lookup(sagas, self.given)
        # Keys that it was told of only in another call's result. A call from the same response was made without that.
        self._in_passing: set[str] = set()
        self._aliases: set[tuple[str | None, str]] = set()  # call ids that were answered from a closed saga, with keys
        self.remembered: set[str] | None = None  # the model's call ids since the prompt, if an adapter knows them
        self._made: set[str] = set()  # the keys of the operations that this object began, which may be in flight
        self._call_ids = CallIds()
        self._last_staged: str | None = None  # the key of the staged call that the model last asked for
        self.returned: set[str] = set()  # staged operations whose own calls have returned to the model
        self.doubts: set[str] = set()  # keys that it last heard of as unknown, though no open saga has them so
        self._queried: list[Call] = []  # those that it took for rewordings
        self.from_the_start = False  # the model began with no call behind it, and so with no plan

    def unheard(self, executions: list[Execution]) -> Changed:
        return [
            (execution, ops)
            for execution in executions
            if execution.saga.decided and (ops := answer_gate.unheard(execution.saga, self.given))
        ]

    def give(self, changed: Changed, *, in_passing: bool = False) -> str:
        keys = [op.key for _, ops in changed for op in ops]
        self.doubts.difference_update(keys)
        (self._in_passing.update if in_passing else self._in_passing.difference_update)(keys)
        for execution, ops in changed:
            for op in ops:
                self.given[op.key] = answer_gate.standing(execution.saga, op)
        return conversation.news(changed)

    def forget_since(self, told: int) -> None:
        """A result never reached the model, so a repeat of its call must still find the operation."""
        for key, said in self.given.since(told):
            if not (said == "staged" and key in self.returned):  # a call beside it has told the model that
                self.given.forget(key)

    def checkpoint(self) -> Callable[[], None]:
        """Returns what takes back the notes of a new call. Any other passes its trial before it makes notes."""
        told, last_staged = len(self.given.changes), self._last_staged

        def undo() -> None:
            self.forget_since(told)
            self._last_staged = last_staged

        return undo

    def start_again(self, keys: Iterable[str]) -> None:
        """The run that made these calls has failed. If it is tried again, its model will not know of them."""
        for key in keys:
            self.given.forget(key)
            self._made.discard(key)
            self.returned.discard(key)

    def tell_changes(self, execution: Execution) -> str:
        changed = self.unheard([execution])
        return self.give(changed, in_passing=True) if changed else ""

    def invoke(
        self, session: Session, name: str, arguments: Arguments, call_id: str | None, recorded: Callable[[], None]
    ) -> Procedure[Result]:
        execution = session.execution
        contract = execution.runtime.contracts.get(name) if isinstance(name, str) else None
        if contract is None and name in (controls.WITHDRAW, controls.GIVE_UP):
            yield from self._pass_trial()
            return (yield from controls.run(self.sagas, session, name, arguments, self.tell_changes))
        if contract is None or contract.read_only:
            return (yield from invoke.invoke(session, name, arguments, call_id, lambda op: None))
        try:
            request = requests.validate(session, contract, (), arguments_of(session, contract, arguments))
            if contract.key or contract.writes or contract.reads or contract.snapshot:
                requests.name_resources(session, request)
        except InvalidCall:  # `invoke` says what is wrong
            return (yield from self._send(session, name, arguments, call_id, recorded))
        call, lookup, sagas = Call(request), self._lookup, self.sagas
        with execution.lock:
            lookup.follow(execution, (self.from_the_start, self.remembered is None), partial(self._matters, execution))
            identical = lookup.identical(name, call.identity)
            candidates = lookup.candidates(name, identical)
        if candidates or lookup.aborted or sagas.lookalikes:
            yield from self._pass_trial()
        call_id = self._call_ids.unless_reused(call, call_id)
        if candidates or lookup.aborted or sagas.foreign or sagas.lookalikes:
            result = self._from_other_sagas(session, request, call_id, candidates)
            if result := result or self._reworded_in_a_rerun(session, request, call_id, candidates):
                return replace(result, text=result.text + invoke.held_back(session))
        if twins := [op for it, op in identical if it is execution]:
            if twin_id := self._id_of_untold_twin(session, twins, call_id):
                call_id = twin_id
            else:
                self._drop_a_repeated_batch(session, twins, call_id)
        prepared = Prepared(request, twins)
        return (yield from self._send(session, name, arguments, call_id, recorded, prepared))

    def _pass_trial(self) -> Procedure[None]:
        if self.sagas.trial:
            yield from self.sagas.trial.execution.flush()

    def _matters(self, current: Execution, execution: Execution, op: Op) -> bool:
        """Whether a call with other arguments could be taken for a rewording of this write."""
        saga, key = execution.saga, op.key
        if key in self._in_passing:
            return True
        if execution is not current:
            standing = answer_gate.standing(saga, op)
            if standing in ("open", "staged") or standing != answer_gate.last_told(op, self.given):
                return True
        if self._lookup.is_ours(execution):
            return self._is_forgotten(saga, op)
        return saga.gate.heard_by.get(op.n) == self.sagas.prefix and key not in self.given

    def _send(
        self,
        session: Session,
        name: str,
        arguments: Arguments,
        call_id: str | None,
        recorded: Callable[[], None],
        prepared: Prepared | None = None,
    ) -> Procedure[Result]:
        execution, count = session.execution, len(session.execution.saga.ops)

        def placed(op: Op) -> None:
            if op.n >= count:
                self._made.add(op.key)
            if op.state == "staged":
                self._last_staged = op.key
            recorded()

        result = yield from invoke.invoke(session, name, arguments, call_id or f"call-{count}", placed, prepared)
        if not isinstance(result.operation, Handle):
            return result
        op = result.operation.op
        is_new = op.n >= count and op.key not in self.given
        # What the model is told comes from the result, as the operation may have changed since.
        self.given[op.key] = said = answer_gate.coarsely(result.state)
        self._in_passing.discard(op.key)
        execution.record({"e": "heard", "ops": [(op.n, said)], "t": execution.saga.updated})
        (self.doubts.add if result.state == "unknown" and execution.saga.alone else self.doubts.discard)(op.key)
        if result.state == "staged":
            result = replace(
                result, text=f'{result.text} (call="{controls.name_of(execution.saga, op)}"){_IN_THE_PLAN}'
            )
        may_be_second = is_new and not (
            execution.saga.alone or (prepared and not prepared.identical and len(self.sagas.ours) == 1)
        )
        return self._as_second(result, op) if may_be_second else result

    def after_commit(self, result: Result) -> Result:
        """The result of a write that stands alone, once its saga has gone as far as it can."""
        if not isinstance(handle := result.operation, Handle):
            return result
        execution = self.sagas.last
        if execution is None or execution.saga.uid != handle.execution.saga.uid:
            return result
        op = execution.saga.ops[handle.op.n]
        standing = answer_gate.standing(execution.saga, op)
        if standing != self.given.get(op.key) or op.is_hold:
            if execution.saga.backing_out and standing == "void" and op.state != "failed":
                state = op.state if op.state == "compensated" else "failed"
                return Result(state, self.give([(execution, [op])]), None, Handle(execution, op))
            result = self._tell(execution, op, repeated=False)
        return self._as_second(result, op)

    def _as_second(self, result: Result, op: Op) -> Result:
        identical = self._lookup.identical(op.effect, Identity(op.args))
        earlier = (other for it, other in identical if self._lookup.is_ours(it) and other.key != op.key)
        if op.void or op.joined or all(it.void for it in earlier):
            return result
        remark = f"This is a second, separate call of {op.effect}: the same one was made before in this request."
        return replace(result, text=f"{result.text}\n{remark}", _remarks=(*result._remarks, remark))

    def _id_of_untold_twin(self, session: Session, identical: list[Op], call_id: str | None) -> str | None:
        """A turn that is run again gets new call ids from its model, which has not been told what it did before."""
        execution = session.execution
        with execution.lock:
            untold = {op for op in identical if not op.void and self._stands_for_a_repeat(execution.saga, op)}
            by_id = execution.saga.gate.call_ids if untold else {}
            twins = {id: op for id, ops in by_id.items() for op in reversed(ops) if op in untold}
            if not twins or call_id in twins:
                return None
            id, twin = next(iter(twins.items()))
            is_from_before_a_pause = twin.n < execution.saga.gate.paused_at and twin.key != self._last_staged
            if self.remembered is None and is_from_before_a_pause and session.is_overtaken(twin):
                invoke.withdraw(session, twin.key)  # a change of mind, or a restart: either way it runs once, and last
                return None
            if call_id is not None:
                execution.record(leg_event(twin.do, {"e": "repeated", "call_id": call_id}), urgent=True)
        return id

    def _drop_a_repeated_batch(self, session: Session, identical: list[Op], call_id: str | None) -> None:
        """A, B, A is a change of mind. If B then comes again, the model has only sent its calls twice."""
        saga = session.execution.saga
        with session.execution.lock:
            twins = {op for op in identical if op.state == "staged"}
            staged = [op for op in saga.deferred if op.state == "staged"] if twins else []
            for size in range(2, (len(staged) + 1) // 2 + 1):
                if staged[-size] not in twins:
                    continue
                *first, last = staged[1 - 2 * size : 1 - size]
                again = staged[1 - size :]
                is_new = last not in saga.gate.call_ids.get(str(call_id), ()) or again[-1].key == self._last_staged
                if is_new and all(
                    _same(one, other.effect, other.args) for one, other in zip(first, again, strict=True)
                ):
                    for op in again:
                        invoke.withdraw(session, op.key)
                    return

    def _stands_for_a_repeat(self, saga: SagaState, op: Op) -> bool:
        """What an earlier run staged after the model's last call did not come between, as far as the model knows."""
        if op.state == "staged" and op.key == self._last_staged:
            return True
        is_taken_up_again = op.state == "staged" and self._remembers(saga, op) and op is not saga.gate.last_staged
        return (self.given.get(op.key, "open") == "open" or op.key in self._in_passing) and not is_taken_up_again

    def _from_other_sagas(
        self, session: Session, request: Request, call_id: str | None, candidates: list[Write]
    ) -> Result | None:
        """The answer to a write that may repeat one of another saga, or that rests on an aborted one."""
        effect, doubtful = request.contract.name, None
        is_made_again = self._makes_its_plan_again(session, request)
        for execution, op in candidates:
            if execution is session.execution:
                continue
            saga, is_ours = execution.saga, self._lookup.is_ours(execution)
            is_untold = answer_gate.last_told(op, self.given) != answer_gate.standing(saga, op)
            unknown_to_it = is_untold or op.key in self._in_passing
            unfinished = answer_gate.has_no_final_outcome(saga, op) or (unknown_to_it and not op.void)
            named = op in saga.gate.call_ids.get(str(call_id), ()) or (call_id, op.key) in self._aliases
            # A failure is replayed once, so that a turn that is run again can take the same course.
            replayed = (named or not op.void) if op.key not in self.given else (named and not op.void)
            heard_in_it = op.key in self.given or saga.gate.heard_by.get(op.n) == self.sagas.prefix
            of_this_turn = is_ours or heard_in_it
            is_known = unfinished or (of_this_turn and (replayed or self._answers_feedback(execution, op)))
            if is_known and _same(op, effect, request.args) and not self._has_untold_twin(op, request, candidates):
                if call_id is not None:
                    self._aliases.add((call_id, op.key))
                if not is_ours and answer_gate.is_lapsed_hold(saga, op):
                    _block(session, request, "an earlier request for it was only reserved")
                elif not is_ours and unfinished and not answer_gate.is_done(saga, op):
                    _block(session, request, "an earlier request for it is not settled")
                elif saga.backing_out and op.state == "confirmed" and answer_gate.has_no_final_outcome(saga, op):
                    _block(session, request, _ABORTED)
                self._in_passing.discard(op.key)
                return self._tell(execution, op)
            if unfinished and status.may_repeat(op, effect, request.writes):
                heard_as_open = is_untold and self.given.get(op.key, op.heard) in ("open", None)
                waits = answer_gate.has_no_final_outcome(saga, op) or is_untold
                if (
                    answer_gate.is_in_doubt(saga, op)
                    or heard_as_open
                    or (waits and (not is_ours or self._had_feedback) and not _is_about_another(op, request))
                ):
                    doubtful = doubtful or (execution, op)
        if refused := self._from_other_parties(session, request, call_id):
            return refused
        if doubtful:
            _block(session, request, invoke.MAY_REPEAT)
            if answer_gate.is_done(doubtful[0].saga, doubtful[1]):
                self._queried.append(Call(request))
            return self._not_reworded(*doubtful)
        aborted = [] if is_made_again else [it for it in self._lookup.aborted if not it.saga.alone]
        if aborted and (undone := self.unheard(aborted) or self._as_last_time(aborted, request, call_id)):
            _block(session, request, _ABORTED, call_id)
            return Result(
                "failed", f"Not sent, as the plan so far is not in place. {self.give(undone, in_passing=True)}"
            )
        return None

    def _as_last_time(self, aborted: list[Execution], request: Request, call_id: str | None) -> Changed:
        """A paused run that is resumed twice does not know that the first resume was told of the abort."""
        this = _ABORTED, call_id, request.contract.name
        refused = (it for execution in self.sagas.ours for it in execution.saga.missing.all)
        if call_id is None or not any(
            (it.reason, it.call_id, it.effect) == this and it.asked_for(request.args) for it in refused
        ):
            return []
        untold = ((it, [op for op in answer_gate.writes(it.saga) if op.key not in self.given]) for it in aborted)
        return [(it, ops) for it, ops in untold if ops]

    def _makes_its_plan_again(self, session: Session, request: Request) -> bool:
        """Whether a model that has started again is asking for the next call that its aborted plan took with it."""
        aborted = [it.saga for it in self._lookup.aborted] if self.from_the_start else []
        untold = [op for saga in aborted for op in answer_gate.unheard(saga, self.given) if op.void]
        gone = [op for op in untold if op.state != "failed"]
        if not (gone and _same(gone[0], request.contract.name, request.args)):
            return False
        if any(it.saga.gate.paused for it in self.sagas.ours if it is not session.execution):
            return False
        for op in gone:
            if _same(op, request.contract.name, request.args):
                self.given[op.key] = "void"
        return True

    def _from_other_parties(self, session: Session, request: Request, call_id: str | None) -> Result | None:
        """The model is told nothing of another actor's call, or of one that may be another chat's."""
        effect, said = request.contract.name, "Not sent, as it may repeat a request that was made before"
        foreign = ((it.saga, op) for it in self.sagas.foreign for op in answer_gate.writes(it.saga))
        alike = [
            (it.saga, op)
            for it in self.sagas.lookalikes
            for op in answer_gate.writes(it.saga)
            if status.may_repeat(op, effect, request.writes) and not _is_about_another(op, request)
        ]
        repeated = [*alike, *((saga, op) for saga, op in foreign if _same(op, effect, request.args))]
        if any(answer_gate.has_no_final_outcome(saga, op) for saga, op in repeated):
            _block(session, request, UNSETTLED_ELSEWHERE)
            return Result("failed", f"{said}, and is not settled yet.")
        done_since = any(not op.void and op in answer_gate.unheard(saga, {}) for saga, op in alike)
        if done_since and not self._insists(request):
            self._query(session, request, call_id)
            return Result("failed", f"{said}, and has since been done.")
        return None

    @property
    def _had_feedback(self) -> bool:
        return any(why in SENT_BACK for it in self.sagas.ours for why in it.saga.gate.interceptions)

    def _answers_feedback(self, execution: Execution, op: Op) -> bool:
        """Told to answer again, a model may repeat its calls. After a new write to the resource, it means to."""
        ours = self.sagas.ours
        since = ours[ours.index(execution) :] if execution in ours else ours
        sent_back = [n for n, it in enumerate(since) if not SENT_BACK.isdisjoint(it.saga.gate.interceptions)]
        if not (sent_back and answer_gate.is_done(execution.saga, op)):
            return False
        later = (it for other in since[sent_back[-1] + 1 :] for it in answer_gate.writes(other.saga))
        return not any(op.conflicts(it) and not it.void for it in later)

    def _has_untold_twin(self, op: Op, request: Request, candidates: list[Write]) -> bool:
        """In a turn that is run again, each of several identical calls stands for one."""
        writes = (it for execution, it in candidates if self._lookup.is_ours(execution))
        untold = (it for it in writes if it.key not in self.given and not it.void)
        is_told = op.key in self.given and op.key not in self._in_passing
        return is_told and any(_same(it, request.contract.name, request.args) for it in untold)

    def _reworded_in_a_rerun(
        self, session: Session, request: Request, call_id: str | None, candidates: list[Write]
    ) -> Result | None:
        """A model that starts the turn again does not know its earlier calls. Told of one, it may insist."""
        effect = request.contract.name
        writes = [(it, op) for it, op in candidates if self._lookup.is_ours(it)]
        earlier = [(it, op) for it, op in candidates if it in self.sagas.earlier]
        live = ((it, op) for it, op in writes if not op.void or answer_gate.has_no_final_outcome(it.saga, op))
        forgotten = [(it, op) for it, op in live if not op.do.paused and self._is_forgotten(it.saga, op)]
        # So is the news that its first run was given. A pause keeps the news, unless a restart came before it.
        paused = any(it.saga.gate.paused for it in self.sagas.ours)
        news = ((it, op) for it, op in earlier if not op.void)
        heard = ((it, op) for it, op in news if it.saga.gate.heard_by.get(op.n) == self.sagas.prefix)
        lost = ((it, op) for it, op in heard if op.key not in self.given)
        forgotten += [(it, op) for it, op in lost if not (paused and _is_about_another(op, request))]
        known = ((it, op) for it, op in (*earlier, *writes) if not op.void)
        forgotten += [(it, op) for it, op in known if op.key in self._in_passing and not _is_about_another(op, request)]
        if any(not op.void and _same(op, effect, request.args) for _, op in writes) or self._insists(request):
            return None
        for execution, op in forgotten:
            if status.may_repeat(op, effect, request.writes):
                self._query(session, request, call_id)
                return self._not_reworded(execution, op)
        return None

    def _is_forgotten(self, saga: SagaState, op: Op) -> bool:
        if op.key in self.doubts or op.key in self.given or op.key in self._made:
            return op.key in self.doubts
        started_again = not any(it.saga.gate.paused for it in self.sagas.ours)
        if self.remembered is None:
            return started_again and (saga.decided or self.from_the_start)
        return not self._remembers(saga, op) or (started_again and saga.backing_out)

    def _remembers(self, saga: SagaState, op: Op) -> bool:
        return any(op in saga.gate.call_ids.get(id, ()) for id in self.remembered or ())

    def _query(self, session: Session, request: Request, call_id: str | None) -> None:
        self._queried.append(Call(request))
        invoke.maybe_a_repeat(session, request, call_id)

    def _insists(self, request: Request) -> bool:
        """Whether the model knows that this very call was taken for a rewording. One that started again does not."""
        effect = request.contract.name
        if Call(request) in self._queried:
            return True
        for saga in (execution.saga for execution in reversed(self.sagas.ours)):
            if not SENT_BACK.issuperset(saga.gate.interceptions):
                break
            for it in saga.missing.all:
                knows = not self.from_the_start if self.remembered is None else it.call_id in self.remembered
                if knows and (it.excused, it.effect) == ("maybe a repeat", effect) and it.asked_for(request.args):
                    return True
        return False

    def _not_reworded(self, execution: Execution, op: Op) -> Result:
        told = self._tell(execution, op, repeated=False, in_passing=True)
        self._in_passing.add(op.key)
        return invoke.not_reworded(execution.saga, op, told.text)

    def _tell(self, execution: Execution, op: Op, *, repeated: bool = True, in_passing: bool = False) -> Result:
        result = invoke.result_of(Session(execution, from_the_top=False), Handle(execution, op), repeated=repeated)
        self.given[op.key] = standing = answer_gate.standing(execution.saga, op)
        if result.state != "unknown":
            self.doubts.discard(op.key)
        if result.state == "staged":
            return replace(result, text=f'{result.text} (call="{controls.name_of(execution.saga, op)}"){_IN_THE_PLAN}')
        if result.state == op.state and standing == answer_gate.coarsely(op.state):
            if in_passing and result.state == "confirmed":
                return replace(result, text=f"Done. Its result: {result.text}")
            return result
        told = self.give([(execution, [op])])
        if result.state == "confirmed" and standing != "left":  # it is only reserved, or is being undone
            return Result(_state_when(standing), told, None, result.operation)
        return replace(result, text=told, _ran=False)


def _state_when(standing: str) -> OperationState:
    states: dict[str, OperationState] = {"void": "failed", "left": "confirmed", "partial": "partial"}
    return states.get(standing, "pending")


def recorded(execution: Execution, name: str, arguments: Arguments) -> list[Op] | None:
    """A model's call's operations that the saga admitted, or has on its abort's receipt. None if it is invalid."""
    session, contract = Session(execution, from_the_top=False), execution.runtime.contracts.get(name)
    if contract is None:
        return None
    try:
        request = requests.validate(session, contract, (), arguments_of(session, contract, arguments))
    except InvalidCall:
        return None
    saga = execution.saga
    ops = (op for op in answer_gate.writes(saga) if op.admitted or saga.backing_out)
    return [op for op in ops if _same(op, name, request.args)]


def _block(session: Session, request: Request, reason: str, call_id: str | None = None) -> None:
    """A call that was not sent keeps the rest of its plan from being committed, as one that failed does."""
    session.execution.record({**refusals.of_request(session, request, reason), "call_id": call_id}, urgent=True)


def _is_about_another(op: Op, request: Request) -> bool:
    """Whether a call's subject is plainly not the operation's. Prose can say the same thing in other words."""
    differing = set(Identity(op.args).differences(Identity(request.args))).intersection(request.contract.subject)
    pairs = ((without_notes(op.args.get(it)), without_notes(request.args.get(it))) for it in differing)
    return any(one != other and not (_is_prose(one) or _is_prose(other)) for one, other in pairs)


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and len(value.split()) > 1


def _same(op: Op, effect: str, args: Mapping[str, Any]) -> bool:
    return op.effect == effect and same_arguments(op.args, args)
