"""One turn of a chat: a saga that commits before the answer is released, and fresh ones if the model must go on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from .._engine.core.base_runtime import BaseRuntime, log
from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure, regardless
from .._engine.session import lifecycle
from .._engine.session.requests import Request
from .._engine.session.state import Session
from .._errors import Aborted, Busy, Unsettled
from .._rules import answer_gate
from .._rules.events import JournalEvent, SagaOptions
from .._rules.fold import leg_event
from .._rules.state import SagaState
from .._rules.transitions import SETTLED
from . import conversation, invoke
from .deduplication import GIVE_UP as GIVE_UP
from .deduplication import WITHDRAW as WITHDRAW
from .deduplication import Arguments, Calls, recorded
from .invoke import Result
from .turn_sagas import TurnSagas

T = TypeVar("T")
MAX_RETURNS = 4  # times that one turn's answer is sent back to the model
PAUSE_WITHIN = 24 * 3600.0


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
    """What is left to show a user who has seen all that `stream` let through."""


class TurnState:
    def __init__(
        self, runtime: BaseRuntime, chat: str, name: str, options: SagaOptions, idle: float, keep_answer: bool
    ) -> None:
        self.runtime, self.keep_answer = runtime, keep_answer
        self.sagas = TurnSagas(runtime, chat, name, options, idle)
        self.prefix, self._calls = self.sagas.prefix, Calls(self.sagas)
        self._returns = 0
        self._writing = 0  # calls in flight that may write
        self._cut_off: set[str] = set()  # writes whose saga was stopped under them, perhaps before it recorded them
        self._dropped: set[str] = set()  # writes that were cancelled, or failed, before they reached a saga
        self._held = ""
        self._streamed = False  # since the last call
        self._shown = False  # any text was let through

    def news(self) -> Procedure[str | None]:
        """What changed in earlier turns. It is journaled as heard only once the model has answered or paused on it."""

        def read() -> Procedure[str | None]:
            yield from self.sagas.begin()
            changed = self._calls.unheard(self.sagas.earlier)
            return self._calls.give(changed) if changed else None

        return self.sagas.exclusively(read())

    def invoke(self, name: str, arguments: Arguments, call_id: str | None) -> Procedure[Result]:
        contract = self.runtime.contracts.get(name) if isinstance(name, str) else None
        writes = bool(contract and not contract.read_only)
        with self.sagas.lock:
            self._writing += writes
            self._streamed = False
        try:
            return (yield from self._invoke(name, arguments, None if call_id is None else str(call_id), writes))
        finally:
            with self.sagas.lock:
                self._writing -= writes

    def _invoke(self, name: str, arguments: Arguments, call_id: str | None, writes: bool) -> Procedure[Result]:
        reached, cut_off_in, told = False, "", self._calls.given.copy()

        def run(session: Session) -> Procedure[Result]:
            nonlocal reached, cut_off_in
            reached = True
            self._dropped.discard(name)
            try:
                return (yield from _durably(session, self._calls.invoke(session, name, arguments, call_id)))
            except (Aborted, Unsettled) as error:
                self._calls.forget_since(told)
                if writes:
                    self._cut_off.add(name)
                    cut_off_in = session.execution.saga.uid
                why = error.receipt.reason or "another process took it over"
                text = f"Not done, or not known: the plan was stopped, as {why}. Do not repeat it now."
                left_nothing = isinstance(error, Aborted) and not error.receipt.residue
                return Result("failed" if left_nothing else "unknown", text)
            except self.runtime.pauses:
                self.sagas.idle = max(self.sagas.idle, PAUSE_WITHIN)
                raise

        try:
            result = yield from self.sagas.holding(run)
            if cut_off_in:
                yield from self._note_cut_off(cut_off_in, name, arguments)
            return result
        except BaseException:
            self._calls.forget_since(told)
            if writes and not reached:
                self._dropped.add(name)
            raise

    def _note_cut_off(self, uid: str, name: str, arguments: Arguments) -> Procedure[None]:
        """A call whose lease was lost may not be in the journal, and then its turn must not commit without it.

        One that is there was told as unknown, so it must not be made again in other words.
        """
        while True:
            with suppress(Aborted, Unsettled):
                yield from self.sagas.exclusively(self.sagas.reload())
                for execution in (it for it in self.sagas.ours if it.saga.uid == uid):
                    request, ops = recorded(execution, name, arguments)
                    if request and not ops:
                        yield from self.refuse(name, invoke.CANCELLED, request)
                    elif ops and ops[-1].state == "confirmed" and not execution.saga.decided:
                        left = leg_event(ops[-1].do, {"e": "left", "t": self.runtime.store.now()})
                        yield from self.runtime.post(uid, [left])
                return

    def refuse(self, name: str, reason: str, request: Request | None = None) -> Procedure[None]:
        """A write was stopped before it came here. It keeps its plan from being committed, as one that failed does."""

        def note(session: Session) -> Procedure[None]:
            invoke.withdraw_paused(session, name, session.execution.saga.ops, reason)
            session.execution.record(invoke.refusal(name, reason, None, request), urgent=True)
            self._dropped.discard(name)
            yield from ()

        if (contract := self.runtime.contracts.get(name)) and not contract.read_only:
            yield from self.sagas.holding(lambda session: _durably(session, note(session)))

    def _refuse_dropped(self) -> Procedure[None]:
        for name in sorted(self._dropped):
            yield from self.refuse(name, invoke.CANCELLED)

    def call_ids(self, key: str) -> list[str]:
        """The call ids under which the model asked for an operation."""
        known = (item for execution in self.sagas.ours for item in list(execution.saga.gate.call_ids.items()))
        return [id for id, ops in known if any(op.key == key for op in ops)]

    @property
    def holding(self) -> bool:
        """Whether the gate may yet have to stop what the model says now."""
        sagas = self.sagas
        if self._writing or self._cut_off or self._dropped or not sagas.loaded:
            return True
        current = sagas.undecided
        if current:
            with current.lock:
                if answer_gate.in_question(current.saga):
                    return True
        closed = [execution.saga for execution in sagas.ours if execution is not current]
        if answer_gate.objection(closed):
            return True
        return bool(self._calls.unheard([execution for execution in sagas.everything if execution is not current]))

    @property
    def owes_a_statement(self) -> bool:
        """An earlier turn is unfinished, so the gate will add to any answer."""
        return any(answer_gate.is_unfinished(execution.saga) for execution in self.sagas.earlier)

    def stream(self, text: str) -> str:
        self._streamed = self._streamed or bool(text)
        if self._held or self.holding:
            self._held += text
            return ""
        self._shown = self._shown or bool(text)
        return text

    def abort(self, reason: str) -> Procedure[None]:
        def abort() -> Procedure[None]:
            yield from self.sagas.reload()
            if execution := self.sagas.undecided:
                yield from self.sagas.decide([execution], reason)

        self._dropped.clear()
        return regardless(lambda: self.sagas.exclusively(abort()))

    def pause(self, timeout: float) -> Procedure[None]:
        """Let the saga wait for longer than it would between two calls."""

        def note() -> Procedure[None]:
            yield from self.sagas.reload()
            yield from self._record(None)

        def pause() -> Procedure[None]:
            yield from self._refuse_dropped()  # another object may go on with the turn
            yield from self.sagas.exclusively(note())
            yield from self.sagas.suspend_again()

        self.sagas.idle = timeout
        return regardless(pause, Busy)  # a caller who has taken the turn since will suspend it

    def linger(self, timeout: float) -> Procedure[None]:
        """Let the saga wait that long for its next call, and as usual after it."""
        usual, self.sagas.idle = self.sagas.idle, timeout
        try:
            yield from self.sagas.suspend_again()
        finally:
            self.sagas.idle = usual

    def finish(self, text: str, claims: Iterable[str] | None, *, ask_again: bool = True) -> Procedure[Answer]:
        claimed = [claims] if isinstance(claims, str) else [str(claim) for claim in claims or ()]
        yield from self._refuse_dropped()
        answer = yield from self.sagas.exclusively(self._finish(text, claimed, ask_again))
        self._held, self._streamed = "", False
        return answer

    def _finish(self, text: str, claims: list[str], ask_again: bool) -> Procedure[Answer]:
        sagas, calls = self.sagas, self._calls
        yield from sagas.begin()
        unsettled = [execution for execution in sagas.ours if execution.saga.state not in SETTLED]
        # One that was decided before the answer was sent back has had its wait.
        to_commit = [execution for execution in unsettled if not (self._returns and execution.saga.decided)]
        yield from sagas.decide(to_commit, None)
        ours = [execution.saga for execution in sagas.ours]
        changed, why = calls.unheard(sagas.everything), answer_gate.objection(ours)
        false = answer_gate.unsupported(claims, (execution.saga for execution in sagas.everything))
        returns = max(self._returns, sum(saga.gate.interceptions.count("unseen") for saga in ours))
        may_return = ask_again and returns < MAX_RETURNS
        if may_return and (changed or (false and why != "open" and not self._asked_about_claims)):
            self._returns += 1
            yield from self._judged("unseen" if changed else "claim", claims)
            said = calls.give(changed) if changed else f"There is no record that this was done: {', '.join(false)}."
            return Answer(feedback=f"Your answer was not shown to the user. {said}\nAnswer again, from these facts.")

        false += answer_gate.unsupported(sorted(self._cut_off), ours)
        contradicted = why in ("open", "failed") or bool(false or changed)
        withheld = contradicted and not self.keep_answer
        # News that was given to the model would be withheld with its answer, so the statement carries it.
        untold = {execution for execution, _ in changed}
        if withheld:
            untold.update(filter(self._spoke_of, sagas.earlier))
        earlier = [it for it in sagas.earlier if it in untold or answer_gate.is_unfinished(it.saga)]
        gap = "\n\n" if self._held and text else ""
        rest = self._held if self._streamed else self._held + gap + text
        if not (why or contradicted or earlier):
            yield from self._judged(None, claims)
            return Answer(text, rest=rest)
        yield from self._judged(why if why in ("open", "failed") else "claim" if false else why or "earlier", claims)
        statement = conversation.statement(earlier, sagas.ours if why or changed else (), false)
        if withheld:
            rest = f"\n\n{statement}" if self._shown else statement
            return Answer(statement, statement=statement, withheld=True, rest=rest)
        rest += f"\n\n{statement}" if rest or self._shown else statement
        return Answer(f"{text}\n\n{statement}".lstrip(), statement=statement, rest=rest)

    @property
    def _asked_about_claims(self) -> bool:
        return any("claim" in execution.saga.gate.interceptions for execution in self.sagas.ours)

    def _spoke_of(self, execution: Execution) -> bool:
        return any(op.key in self._calls.given for op in execution.saga.ops)

    def _judged(self, interception: str | None, claims: list[str]) -> Procedure[None]:
        yield from self._record(interception)
        if interception:
            log.info("turn %r: the gate stepped in (%s)", self.prefix, interception)
        if self.runtime.telemetry:
            ours, everything = ([execution.saga for execution in it] for it in (self.sagas.ours, self.sagas.everything))
            self.runtime.telemetry._answered(interception, claims_in(claims, ours, everything))

    def _record(self, interception: str | None) -> Procedure[None]:
        """Journal what the model has answered on, and that the gate stepped in. A clean turn writes nothing."""
        now, given, posts = self.runtime.store.now(), self._calls.given, dict[str, list[JournalEvent]]()
        for saga in (execution.saga for execution in self.sagas.everything):
            if told := [(op.n, said) for op in saga.ops if (said := given.get(op.key)) and said != op.heard]:
                posts[saga.uid] = [{"e": "heard", "ops": told, "by": self.prefix, "t": now}]
        if interception:
            if not self.sagas.ours:
                yield from self.sagas.leave_a_record()
            posts.setdefault(self.sagas.ours[-1].saga.uid, []).append({"e": "gated", "why": interception, "t": now})
        for uid, events in posts.items():
            yield from self.runtime.post(uid, events)


def _durably(session: Session, procedure: Procedure[T]) -> Procedure[T]:
    """What a model is told of, such as a withdrawal, is in the journal first. The lease may be lost at any time."""

    def run() -> Procedure[T]:
        result = yield from procedure
        if session.execution.unflushed:
            yield from session.execution.flush()
        return result

    return lifecycle.guarded(session.execution, run())


def claims_in(stated: list[str], ours: Sequence[SagaState], everything: Sequence[SagaState]) -> list[tuple[str, str]]:
    """The source and the status of each claim that an answer makes.

    No prose is read, so one that states no claim is taken to imply that its turn's writes are done.
    """
    if stated:
        false = answer_gate.unsupported(stated, everything)
        unfinished = (saga for saga in everything if answer_gate.is_unfinished(saga))
        waiting = {name for saga in unfinished for op in saga.ops if not op.void for name in (op.effect, op.key)}
        return [
            ("stated", "confirmed" if it not in false else "premature" if it in waiting else "unconfirmed")
            for it in stated
        ]
    why = answer_gate.objection(ours)
    if why is None and not any(op for saga in ours for op in answer_gate.writes(saga)):
        return []
    return [("implied", "premature" if why == "open" else "unconfirmed" if why == "failed" else "confirmed")]
