"""One turn of a chat: a saga that commits before the answer is released, and fresh ones if the model must go on.

The saga is owned only while calls are in flight, and suspended between them. So a pause, an error in the framework or
a move to another replica needs nothing from this process.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from .._errors import Aborted, Busy, Unsettled
from .._rules import gate
from .._rules.state import Event, Op
from .._rules.transitions import SETTLED
from ..effects.outcomes import InvalidCall
from ..effects.values import comparable
from . import conversation, lifecycle, model, requests
from .handles import Handle
from .host import Host
from .model import Result
from .ownership import MAIL_POLL, Run
from .requests import Request
from .session import Session
from .steps import Pause, Procedure, Signal

WITHDRAW, GIVE_UP = "withdraw_staged_call", "proceed_without"  # the model's two tools that are not effects
MAX_RETURNS = 4  # times that one turn's answer is sent back to the model

Changed = list[tuple[Run, list[Op]]]


@dataclass(frozen=True)
class Answer:
    """What the gate made of a model's answer."""

    text: str = ""
    """What the user may be shown. Empty if there is `feedback`."""
    feedback: str | None = None
    """If set, nothing is released: give this to the model, let it go on, and bring its next answer to the gate."""
    statement: str | None = None
    """The receipt's own words, if the answer could not go without them. They are in `text`."""
    withheld: bool = False
    """The model's words are not in `text`, since they may claim what did not happen."""
    rest: str = ""
    """The part of `text` that `stream` has not let through."""


class TurnState:
    def __init__(self, host: Host, chat: str, name: str, options: Event, idle: float, keep_answer: bool) -> None:
        self.host, self.chat, self.prefix = host, chat, f"{chat}{conversation.part(name)}/"
        self.options, self.idle, self.keep_answer = options | {"resume_within": idle}, idle, keep_answer
        self.holding = bool(host.checks)  # a check may yet undo what is confirmed
        self.held, self.streamed = "", False
        self._rounds: list[Run] = []  # this turn's sagas, as last looked at
        self._earlier: list[Run] = []  # those of other turns
        self._given: dict[str, str] = {}  # by key: what this object has put before the model
        self._returns = 0
        self._lock, self._changed = threading.Lock(), Signal()
        self._session: Session | None = None
        self._users, self._switching = 0, False

    # Owning the saga.

    def _look(self) -> Procedure[None]:
        found = yield from conversation.load(self.host, self.chat)
        if len(found) == conversation.REMEMBERED:  # an old turn that is run again may not be among them
            ours = yield from conversation.load(self.host, self.prefix)
        else:
            ours = [run for run in found if run.saga.id.startswith(self.prefix)]
        self._rounds = sorted(ours, key=self._number)
        self._earlier = [run for run in found if not run.saga.id.startswith(self.prefix)]
        self.holding = self.holding or gate.objection([run.saga for run in self._rounds]) is not None

    def _number(self, run: Run) -> int:
        return int(run.saga.id.removeprefix(self.prefix))

    @property
    def _undecided(self) -> Run | None:
        last = self._rounds[-1] if self._rounds else None
        return last if last and not last.saga.decided else None

    def _current_id(self) -> str:
        number = self._number(self._rounds[-1]) + (self._undecided is None) if self._rounds else 0
        return f"{self.prefix}{number}"

    def _exclusively(self, procedure: Procedure[Any], *, share: bool = False) -> Procedure[Any]:
        """Run a procedure while no call is in flight. With `share`, join the calls that are, instead."""
        while True:
            with self._lock:
                seen = self._changed.count
                if share and self._session and not self._switching:
                    self._users += 1
                    procedure.close()
                    return self._session
                if not (self._switching or self._users):
                    self._switching = True
                    break
            yield Pause(MAIL_POLL, self._changed, seen)
        try:
            return (yield from procedure)
        finally:
            with self._lock:
                self._switching = False
                self._changed.fire()

    def _own(self) -> Procedure[Session]:
        while True:
            yield from self._look()
            yield from self._abort_abandoned()
            with suppress(Aborted, Unsettled):  # it ran out of time meanwhile
                session = yield from lifecycle.enter(self.host, self._current_id(), self.options, from_the_top=False)
                if not session.replaying:
                    self._session, self._users = session, 1
                    return session
                session.commit_within = 0.0  # another replica has decided it, so only let go
                yield from lifecycle.leave(session, None)

    def _let_go(self) -> Procedure[None]:
        with self._lock:
            self._users -= 1
            if self._users or self._session is None:
                return
            session, self._session, self._switching = self._session, None, True
        try:
            session.suspend = self.idle
            with suppress(Aborted, Unsettled):
                if not session.run.closed:
                    yield from lifecycle.leave(session, None)
        finally:
            with self._lock:
                self._switching = False
                self._changed.fire()

    def _abort_abandoned(self) -> Procedure[None]:
        """A new turn ends the earlier ones that never came to their gate."""
        left = [run.saga for run in self._earlier if not run.saga.decided and run.saga.suspended]
        if left and not self._rounds:
            for saga in left:
                with suppress(Busy):
                    yield from lifecycle.decide(self.host, saga.id, "the conversation went on without its answer")
            yield from self._look()

    # Calls.

    def invoke(self, name: str, arguments: Mapping[str, Any] | str | None, call_id: str | None) -> Procedure[Result]:
        session: Session = yield from self._exclusively(self._own(), share=True)
        try:
            result = yield from lifecycle.guarded(session.run, self._invoke(session, name, arguments, call_id))
        except (Aborted, Unsettled) as error:
            self.holding, why = True, error.receipt.reason or "another process took it over"
            result = Result("failed", f"Not done, or not known: the plan was stopped, as {why}. Do not repeat it now.")
        except GeneratorExit:
            raise
        except BaseException:
            self.holding = True
            yield from self._let_go()
            raise
        yield from self._let_go()
        return result

    def _invoke(
        self, session: Session, name: str, arguments: Mapping[str, Any] | str | None, call_id: str | None
    ) -> Procedure[Result]:
        run, contract = session.run, self.host.contracts.get(name) if isinstance(name, str) else None
        if contract is None and name in (WITHDRAW, GIVE_UP):
            return self._amend(session, name, arguments)
        if contract and not contract.read_only:
            self.holding, held_before = True, self.holding
            with suppress(InvalidCall):  # `invoke` says what is wrong
                request = requests.validate(session, contract, (), model.parse(session, name, arguments))
                if contract.writes:
                    requests.name_resources(session, request)
                if result := self._from_closed_sagas(session, request, call_id):
                    return result
                call_id = self._id_of_untold_twin(run, request, call_id) or call_id
        result = yield from model.invoke(session, name, arguments, call_id or f"call-{len(run.saga.ops)}")
        if isinstance(handle := result.operation, Handle) and contract and not contract.read_only:
            with run.lock:
                self._given[handle.key] = said = gate.standing(run.saga, handle.op)
                run.record({"e": "heard", "ops": [[handle.op.n, said]]})
                all_done = all(op.state == "confirmed" and not op.is_hold for op in gate.writes(run.saga))
                self.holding = held_before or not all_done
            if result.state == "staged":
                call = f"{name}#{handle.op.n}"
                result = replace(result, text=f'{result.text} To take it back, call {WITHDRAW} with call="{call}".')
        if name in run.saga.blocking:
            result = replace(result, text=f'{result.text} To give it up, call {GIVE_UP} with tool="{name}".')
        return result

    def _id_of_untold_twin(self, run: Run, request: Request, call_id: str | None) -> str | None:
        """A turn that is run again gets new call ids from its model, which has not been told what it did before."""
        with run.lock:
            twins = [
                (id, op)
                for id, ops in run.saga.call_ids.items()
                for op in ops
                if op.key not in self._given and not op.void and _same(op, request)
            ]
        return None if any(id == call_id for id, _ in twins) else next((id for id, _ in twins), None)

    def _from_closed_sagas(self, session: Session, request: Request, call_id: str | None) -> Result | None:
        """The answer to a write that may repeat one of an earlier saga, or that rests on an aborted one."""
        ours = [run for run in self._rounds if run.saga.uid != session.run.saga.uid]
        for run in (*ours, *self._earlier):
            untold = gate.unheard(run.saga, self._given)
            for op in (op for op in gate.writes(run.saga) if op.effect == request.contract.name):
                unfinished = not op.void and (op in untold or gate.standing(run.saga, op) in ("open", "staged"))
                replayed = op in run.saga.call_ids.get(str(call_id), ())
                again = run in ours and op.key not in self._given and (replayed or not op.void)
                elsewhere = request.writes and op.writes and set(request.writes).isdisjoint(op.writes)
                if (unfinished or again) and _same(op, request):
                    return self._tell(run, op)
                if not elsewhere and unfinished and (op.state == "unknown" or op.heard == "open"):
                    return model.not_reworded(op, self._tell(run, op).text)
        undone = [(run, gate.unheard(run.saga, self._given)) for run in ours if run.saga.backing_out]
        if undone := [(run, ops) for run, ops in undone if ops]:
            text = f"Not sent, as the plan so far is not in place. {self._give(undone)}"
            session.run.record({"e": "refused", "effect": request.contract.name, "reason": "the plan had been aborted"})
            return Result("failed", text)
        return None

    def _tell(self, run: Run, op: Op) -> Result:
        self._given[op.key] = gate.standing(run.saga, op)
        return model.result_of(Session(run, from_the_top=False), Handle(run, op), repeated=True)

    def _amend(self, session: Session, tool: str, arguments: Mapping[str, Any] | str | None) -> Result:
        saga, field = session.run.saga, "call" if tool == WITHDRAW else "tool"
        try:
            named = str(model.parse(session, tool, arguments).get(field, "")).strip()
        except InvalidCall:
            named = ""
        if tool == GIVE_UP:
            if named in saga.blocking and named in self.host.contracts:
                model.proceed_without(session, self.host.contracts[named])
                return Result("confirmed", f"The plan will be committed without {named}, which is not done.")
            choices = list(saga.blocking)
        else:
            staged = {f"{op.effect}#{op.n}": op for op in saga.deferred if op.state == "staged"}
            meant = [op for id, op in staged.items() if named in (id, op.effect) or op in saga.call_ids.get(named, ())]
            if len(meant) == 1:
                model.withdraw(session, meant[0].key)
                return Result("confirmed", f"Withdrawn: that call of {meant[0].effect} will not run.")
            choices = list(staged)
        return Result("failed", f"Not done: {field} must be one of: {', '.join(choices) or 'there is none now'}.")

    # The gate.

    def _unheard(self, runs: Iterable[Run]) -> Changed:
        return [(run, ops) for run in runs if run.saga.decided and (ops := gate.unheard(run.saga, self._given))]

    def _give(self, changed: Changed) -> str:
        self._given |= {op.key: gate.standing(run.saga, op) for run, ops in changed for op in ops}
        return conversation.news(changed)

    def news(self) -> Procedure[str | None]:
        def look() -> Procedure[str | None]:
            yield from self._look()
            yield from self._abort_abandoned()
            changed = self._unheard(self._earlier)
            return self._give(changed) if changed else None

        text: str | None = yield from self._exclusively(look())
        return text

    def decide(self, abort_because: str | None) -> Procedure[None]:
        yield from self._exclusively(self._decide(abort_because))

    def _decide(self, abort_because: str | None) -> Procedure[None]:
        yield from self._look()
        last = self._rounds[-1].saga if self._rounds else None
        if last and (not last.decided or (abort_because is None and last.state not in SETTLED and not self._returns)):
            with suppress(Aborted, Unsettled, Busy):  # whoever has it carries on, and the receipt says how it stands
                yield from lifecycle.decide(self.host, last.id, abort_because)
            yield from self._look()

    def pause(self, timeout: float) -> Procedure[None]:
        """Let the saga wait for longer than it would between two calls."""
        self.idle = timeout
        yield from self._exclusively(self._look())
        if self._undecided:
            yield from self._exclusively(self._own(), share=True)
            yield from self._let_go()

    def finish(self, text: str, claims: Iterable[str]) -> Procedure[Answer]:
        answer: Answer = yield from self._exclusively(self._finish(text, [str(claim) for claim in claims]))
        self.held, self.streamed = "", False
        return answer

    def _finish(self, text: str, claims: list[str]) -> Procedure[Answer]:
        yield from self._decide(None)
        everything = [*self._earlier, *self._rounds]
        changed = self._unheard(everything)
        false = gate.unsupported(claims, (run.saga for run in everything))
        why = gate.objection([run.saga for run in self._rounds])
        if self._returns < MAX_RETURNS and (changed or (false and not self._returns and why != "open")):
            self._returns += 1
            self.holding = bool(why or false or self.host.checks)
            yield from self._record("unseen" if changed else "claim")
            said = self._give(changed) if changed else f"There is no record that this was done: {', '.join(false)}."
            return Answer(feedback=f"Your answer was not shown to the user. {said}\nAnswer again, from these facts.")
        still_open = [run for run in self._earlier if run.saga.open]
        contradicted = why in ("open", "failed") or bool(false or changed)
        if not (why or contradicted or still_open):
            yield from self._record(None)
            return Answer(text, rest=self.held if self.streamed else text)
        yield from self._record(why if why in ("open", "failed") else "claim" if false else why or "earlier")
        statement = conversation.statement([*still_open, *(self._rounds if why or changed else ())], false)
        if contradicted and not self.keep_answer:
            return Answer(statement, statement=statement, withheld=True, rest="\n\n" * self.streamed + statement)
        rest = f"{self.held if self.streamed else text}\n\n{statement}"
        return Answer(f"{text}\n\n{statement}".lstrip(), statement=statement, rest=rest)

    def _record(self, interception: str | None) -> Procedure[None]:
        """Journal what the model has answered on, and that the gate stepped in. A clean turn writes nothing."""
        now, mail = self.host.store.now(), dict[str, list[Event]]()
        for saga in (run.saga for run in (*self._earlier, *self._rounds)):
            if told := [[op.n, said] for op in saga.ops if (said := self._given.get(op.key, op.heard)) != op.heard]:
                mail[saga.uid] = [{"e": "heard", "ops": told, "t": now}]
        if interception:
            if not self._rounds:
                session = yield from lifecycle.enter(self.host, self._current_id(), self.options, from_the_top=False)
                yield from lifecycle.leave(session, None)
                yield from self._look()
            mail.setdefault(self._rounds[-1].saga.uid, []).append({"e": "gated", "why": interception, "t": now})
        for uid, events in mail.items():
            yield from self.host.post(uid, events)


def _same(op: Op, request: Request) -> bool:
    return op.effect == request.contract.name and comparable(op.args) == comparable(request.args)
