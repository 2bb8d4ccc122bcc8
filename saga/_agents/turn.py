"""One turn of a chat: a saga that commits before the answer is released, and fresh ones if the model must go on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .._engine.core.base_runtime import BaseRuntime
from .._engine.core.steps import Flush, Procedure, WouldBlock, regardless
from .._engine.session.keeping import Trial
from .._engine.session.state import Session
from .._errors import Aborted, Busy, Unsettled
from .._rules import answer_gate, shortfalls
from .._rules.events import JournalEvent, SagaOptions
from .._rules.fold import leg_event
from ..effects.call import Call
from ..effects.injection import Injected
from ..effects.outcomes import InvalidCall
from ..effects.signatures import Function
from . import controls, invoke, refusals
from .arguments import Arguments
from .controls import GIVE_UP as GIVE_UP
from .controls import WITHDRAW as WITHDRAW
from .deduplication import Calls, recorded
from .gate import Answer as Answer
from .gate import Gate
from .invoke import Result
from .line import Line
from .turn_sagas import TurnSagas

T = TypeVar("T")
PAUSE_WITHIN = 24 * 3600.0

Supply = Callable[[Mapping[str, Injected]], dict[str, Any]]


class _Ticket:
    """A call's place in the line, and how far it got."""

    saga: str | None = None  # the uid of the one that it reached
    cut_off = False  # that was stopped under it
    trial: Trial | None = None  # if it went on from memory, it has reached the saga only if this has passed


class TurnState:
    def __init__(
        self,
        runtime: BaseRuntime,
        chat: str,
        name: str,
        options: SagaOptions,
        idle: float,
        keep_answer: bool,
        render: Function | None = None,
    ) -> None:
        self.runtime = runtime
        self.sagas = TurnSagas(runtime, chat, name, options, idle)
        self._calls, self._line = Calls(self.sagas), Line()
        self._gate = Gate(self._calls, keep_answer, render)
        self.suppliers: dict[tuple[str, str], Supply] = {}  # by effect and call id: what its framework injects
        self.over = False  # it has answered or been aborted, and has made no call since
        self._paused = False
        self._writing = 0  # calls in flight that may write
        self._dropped: list[tuple[str, Arguments, Trial | None]] = []  # writes that may not have reached a saga

    @property
    def turn(self) -> TurnState:
        """The turn that makes the calls. For a sub-agent's part in one, it is the outer one."""
        return self

    @property
    def prefix(self) -> str:
        return self.sagas.prefix

    def news(self) -> Procedure[str | None]:
        """What changed in earlier turns. It is journaled as heard only once the model has answered or paused on it."""

        def read() -> Procedure[str | None]:
            self._calls.from_the_start |= self._calls.remembered is None and not self.sagas.loaded
            yield from self.sagas.begin()
            changed = self._calls.unheard(self.sagas.earlier)
            return self._calls.give(changed) if changed else None

        return self.sagas.exclusively(read())

    def remember(self, call_ids: Iterable[str]) -> None:
        """The model's history has these calls since its prompt. It may repeat the turn's others in new words."""
        calls, ids = self._calls, set(call_ids)
        if calls.remembered is None:
            calls.from_the_start = not ids
        calls.remembered = ids.union(calls.remembered or ())

    def start_again(self, keys: Iterable[str]) -> None:
        self._calls.start_again(keys)

    def controls(self) -> set[str]:
        return controls.useful(self.sagas)

    def invoke(self, name: str, arguments: Arguments, call_id: str | None) -> Procedure[Result]:
        contract = self.runtime.contracts.get(name) if isinstance(name, str) else None
        writes = not contract.read_only if contract else name not in (WITHDRAW, GIVE_UP)
        ticket, told = _Ticket(), len(self._calls.given.changes)
        with self.sagas.lock:
            self._writing += writes
            self._gate.streamed = self.over = self._paused = False
        try:
            if writes and self._line.join(ticket):
                yield from self._wait_in_line(ticket)
            call = partial(self._call, name, arguments, None if call_id is None else str(call_id), ticket)
            result = yield from self._in_a_saga(call, writes=writes)
            if writes and ticket.saga and ticket.cut_off:
                yield from self._note_cut_off(ticket.saga, name, arguments)
            if result.state == "staged" and result.operation:
                self._calls.returned.add(result.operation.key)
            return self._calls.after_commit(result) if writes and not self.sagas.atomic else result
        except BaseException:
            self._calls.forget_since(told)
            if writes and (ticket.saga is None or (ticket.trial and not ticket.trial.passed)):
                self._dropped.append((str(name), arguments, ticket.trial))
            raise
        finally:
            self._line.leave(ticket)
            with self.sagas.lock:
                self._writing -= writes

    def _wait_in_line(self, ticket: object) -> Procedure[None]:
        try:
            yield from self._line.wait(ticket)
        except WouldBlock as cure:
            raise Busy(f"turn {self.prefix!r} has a call in flight, and is unchanged. {cure}") from cure

    def _in_a_saga(self, work: Callable[[Session], Procedure[T]], *, writes: bool) -> Procedure[T]:
        return self.sagas.alone(work) if writes and not self.sagas.atomic else self.sagas.holding(work)

    def _call(
        self, name: str, arguments: Arguments, call_id: str | None, ticket: _Ticket, session: Session
    ) -> Procedure[Result]:
        """The next write may begin once this one has its place in the plan, or if it stands alone, once it is done."""
        saga, told = session.execution.saga, len(self._calls.given.changes)
        contract = self.runtime.contracts.get(name) if isinstance(name, str) else None
        ticket.saga, ticket.cut_off, ticket.trial = saga.uid, False, self.sagas.trial
        self._no_longer_dropped(name, arguments)
        placed = partial(self._line.leave, ticket if self.sagas.atomic else None)
        if ticket.trial:
            placed, ticket.trial.undo = partial(ticket.trial.then, placed), self._calls.checkpoint()
        try:
            call = self._calls.invoke(session, name, arguments, call_id, placed)
            return (yield from self.sagas.durably(session, call))
        except (Aborted, Unsettled) as error:
            self._calls.forget_since(told)
            ticket.cut_off = True
            if not contract.read_only if contract else name not in (WITHDRAW, GIVE_UP):
                self._gate.cut_off.add(str(name))
            why = error.receipt.reason or "another process took it over"
            text = f"Not done, or not known: the plan was stopped, as {why}. Do not repeat it now."
            left_nothing = isinstance(error, Aborted) and not error.receipt.residue
            return Result("failed" if left_nothing else "unknown", text)
        except self.runtime.pauses:
            self.sagas.idle = max(self.sagas.idle, PAUSE_WITHIN)
            if saga.alone and session.execution.may_record:  # its saga ends here, and the resumed call is a new one
                _refuse(session, name, arguments, "it stopped to ask a person")
            raise

    def _no_longer_dropped(self, name: str, arguments: Arguments) -> None:
        if self._dropped:
            self._dropped = [it for it in self._dropped if it[:2] != (name, arguments)]

    def _note_cut_off(self, uid: str, name: str, arguments: Arguments) -> Procedure[None]:
        """A call whose lease was lost may not be in the journal, and then its turn must not commit without it.

        One that is there was told as unknown, so it must not be made again in other words.
        """
        while True:
            with suppress(Aborted, Unsettled):
                yield from self.sagas.exclusively(self.sagas.reload())
                for execution in (it for it in self.sagas.ours if it.saga.uid == uid):
                    ops = recorded(execution, name, arguments)
                    self._calls.doubts.update(op.key for op in ops or () if op.state == "staged")
                    if not ops:
                        yield from self.refuse(name, arguments, invoke.CANCELLED)
                    elif ops[-1].state == "confirmed" and not execution.saga.decided:
                        self._calls.given[ops[-1].key] = "open"
                        left = leg_event(ops[-1].do, {"e": "left", "t": self.runtime.store.now()})
                        yield from self.runtime.post(uid, [left])
                return

    def refuse(self, name: str, arguments: Arguments, reason: str, others: Collection[str] = ()) -> Procedure[None]:
        """A write was stopped before it came here. It keeps its plan from being committed, as one that failed does.

        `others` names the agent's tools that are not effects.
        """

        def note(session: Session) -> Procedure[None]:
            _refuse(session, name, arguments, reason, others)
            reached = partial(self._no_longer_dropped, name, arguments)
            if self.sagas.trial:
                self.sagas.trial.then(reached)
            else:
                reached()
            yield from ()

        contract = self.runtime.contracts.get(name)
        if not (contract.read_only if contract else name in (*others, WITHDRAW, GIVE_UP)):
            yield from self._in_a_saga(lambda session: self.sagas.durably(session, note(session)), writes=True)

    def _refuse_dropped(self) -> Procedure[None]:
        for name, arguments, trial in self._dropped.copy():
            if trial and not trial.passed:
                yield Flush(trial.execution.journal)
            if trial and trial.passed:
                self._no_longer_dropped(name, arguments)
            else:
                yield from self.refuse(name, arguments, invoke.CANCELLED)

    def call_ids(self, key: str) -> list[str]:
        """The call ids under which the model asked for an operation."""
        known = (item for execution in self.sagas.ours for item in list(execution.saga.gate.call_ids.items()))
        return [id for id, ops in known if any(op.key == key for op in ops)]

    def supply(self, effect: str, call: Call, wanted: Mapping[str, Injected]) -> dict[str, Any] | None:
        """What a framework injects into a call, from the run of whichever agent made it."""
        ids = reversed(self.call_ids(call.key))
        supply = next((self.suppliers[effect, id] for id in ids if (effect, id) in self.suppliers), None)
        return supply(wanted) if supply else None

    @property
    def holding(self) -> bool:
        """Whether the gate may yet have to stop what the model says now."""
        sagas = self.sagas
        if self._writing or self._gate.cut_off or self._dropped or sagas.amended or not sagas.loaded:
            return True
        current = sagas.undecided
        if current:
            with current.lock:
                if shortfalls.in_question(current.saga):
                    return True
        closed = [execution.saga for execution in sagas.ours if execution is not current]
        if shortfalls.objection(closed):
            return True
        return bool(self._calls.unheard([execution for execution in sagas.everything if execution is not current]))

    @property
    def owes_a_statement(self) -> bool:
        """An earlier turn is unfinished, so the gate will add to any answer."""
        return any(answer_gate.is_unfinished(execution.saga) for execution in self.sagas.earlier)

    def stream(self, text: str) -> str:
        self._gate.streamed = self._gate.streamed or bool(text)
        if self._gate.held or self.holding:
            self._gate.held += text
            return ""
        self._gate.shown = self._gate.shown or bool(text)
        return text

    def abort(self, reason: str) -> Procedure[None]:
        def abort() -> Procedure[None]:
            yield from self.sagas.reload()
            if execution := self.sagas.undecided:
                stands = execution.saga.alone and any(answer_gate.writes(execution.saga))
                yield from self.sagas.decide([execution], None if stands else reason)

        self._dropped, self.over = [], True
        if not self.sagas.atomic:  # nothing is undone, so nothing would be news
            self.start_again(op.key for execution in self.sagas.ours for op in execution.saga.ops)
        return regardless(lambda: self.sagas.exclusively(abort()))

    def ask_to_abort(self, reason: str, *, in_effect: bool) -> Procedure[None]:
        """Abort the plan so far, though calls may be in flight. The turn goes on."""

        def ask(session: Session) -> Procedure[None]:
            if not session.execution.saga.decided:
                request: JournalEvent = {"e": "abort_requested", "by": "a sub-agent", "why": "", "reason": reason}
                session.execution.record(request, urgent=True)
            yield from ()

        while self.sagas.atomic and self.sagas.undecided:
            with suppress(Aborted, Unsettled):
                return (yield from self.sagas.holding(lambda session: self.sagas.durably(session, ask(session))))
            if in_effect:  # that call has lost the lease too, and is cut off
                return
            yield from self.sagas.exclusively(self.sagas.reload())  # its lease was lost, and with it the request

    def finish_aborting(self) -> Procedure[None]:
        """Run the undos once no call is in flight, so that a sub-agent that is tried again can make its plan anew."""

        def undo() -> Procedure[None]:
            yield from self.sagas.reload()
            yield from self.sagas.decide([it for it in self.sagas.own[-1:] if it.saga.backing_out], None)

        with suppress(Busy):  # the gate will
            yield from self.sagas.exclusively(undo())

    def end(self, *, has_id: bool) -> Procedure[None]:
        """Its block ended with no error. A turn that has given its answer, or cannot be continued, needed the gate."""
        current = self.sagas.undecided
        at_stake = (current and any(answer_gate.writes(current.saga))) or (self.sagas.ours and self._gate.held)
        if at_stake and not (self.over or self._paused) and (self._gate.streamed or not has_id):
            yield from self.abort("its block ended without finish")
            raise InvalidCall(
                f"turn {self.prefix!r}: its block ended without finish(), so its answer was not checked, and what it"
                " had not committed is dropped or undone. Call turn.finish(answer) in the block, or turn.pause()"
            )
        yield from self.sagas.let_go()

    def pause(self, timeout: float) -> Procedure[None]:
        """Let the saga wait for longer than it would between two calls."""

        def note() -> Procedure[None]:
            yield from self.sagas.reload()
            yield from self._gate.record(None, paused=True)

        def pause() -> Procedure[None]:
            yield from self._refuse_dropped()  # another object may go on with the turn
            yield from self.sagas.exclusively(note())
            yield from self.sagas.suspend_again(at_once=True)

        self.sagas.idle, self._paused = timeout, True
        return regardless(pause, Busy)  # a caller who has taken the turn since will suspend it

    def linger(self, timeout: float) -> Procedure[None]:
        """Let the saga wait that long for its next call, and as usual after it."""
        usual, self.sagas.idle = self.sagas.idle, timeout
        try:
            yield from self.sagas.suspend_again(at_once=False)
        finally:
            self.sagas.idle = usual

    def finish(self, text: str, claims: Iterable[str] | None, *, ask_again: bool = True) -> Procedure[Answer]:
        claimed = [claims] if isinstance(claims, str) else [str(claim) for claim in claims or ()]
        yield from self._refuse_dropped()
        answer = yield from self.sagas.exclusively(self._gate.judge(text, claimed, ask_again))
        self._gate.held, self._gate.streamed, self.over = "", False, answer.feedback is None
        return answer


def _refuse(session: Session, name: str, arguments: Arguments, reason: str, others: Collection[str] = ()) -> None:
    invoke.withdraw_paused(session, name, session.execution.saga.ops, reason)
    if refused := refusals.of_call(session, name, arguments, reason, others):
        session.execution.record(refused, urgent=True)
