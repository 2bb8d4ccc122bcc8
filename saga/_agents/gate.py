"""The answer gate of one turn. The rules that it goes by are in `answer_gate.py` and `shortfalls.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from .._engine.core.base_runtime import log
from .._engine.core.execution import Execution
from .._engine.core.steps import Invoke, Procedure
from .._engine.session import keeping
from .._rules import answer_gate, refused_releases, shortfalls
from .._rules.events import JournalEvent
from .._rules.shortfalls import CONTRADICTS
from .._rules.state import Op, SagaState
from .._rules.transitions import SETTLED
from ..effects.outcomes import describe
from ..effects.signatures import Function
from . import statement
from .conversation import Changed
from .deduplication import Calls
from .statement import Fact, Statement

MAX_RETURNS = 4  # times that one turn's answer is sent back to the model


@dataclass(frozen=True)
class Answer:
    """What the gate made of a model's answer."""

    text: str = ""
    """What the user may be shown. Empty if there is `feedback`."""
    feedback: str | None = None
    """If set, nothing is released: give this to the model, let it go on, and bring its next answer to the gate."""
    statement: str | None = None
    """The receipt's own words, or `render`'s, if the answer could not go without them. They are in `text`."""
    withheld: bool = False
    """The model's words are not in `text`, since they may claim what did not happen."""
    rest: str = ""
    """What is left to show a user who has seen all that `stream` let through."""
    facts: list[Fact] = field(default_factory=list)
    """What the statement rests on."""
    pending: list[Fact] = field(default_factory=list)
    """Those of the facts that wait for approval."""


class Gate:
    def __init__(self, calls: Calls, keep_answer: bool, render: Function | None) -> None:
        self.sagas, self._calls, self._keep_answer, self._render = calls.sagas, calls, keep_answer, render
        self._returns = 0
        self.cut_off: set[str] = set()  # writes whose saga was stopped under them, perhaps before it recorded them
        self.held = ""  # streamed text that has not been let through
        self.streamed = False  # since the last call
        self.shown = False  # any text was let through

    def judge(self, text: str, claims: list[str], ask_again: bool) -> Procedure[Answer]:
        """Commit, and then release the answer, send it back or replace it. No call is in flight."""
        sagas, calls = self.sagas, self._calls
        committed = yield from sagas.commit_kept()
        yield from sagas.begin()
        unsettled = [it for it in sagas.own if it.saga.state not in SETTLED and it.saga.uid != committed]
        # One that was decided before the answer was sent back has had its wait.
        yield from sagas.decide([it for it in unsettled if not (self._returns and it.saga.decided)], None)
        changed, false = calls.unheard(sagas.everything), self._unsupported(claims)
        interceptions = [why for execution in sagas.ours for why in execution.saga.gate.interceptions]
        may_return = ask_again and max(self._returns, interceptions.count("unseen")) < MAX_RETURNS
        if may_return and (changed or (false and self._objection != "open" and "claim" not in interceptions)):
            self._returns += 1
            yield from self._judged("unseen" if changed else "claim", claims)
            if not sagas.atomic:  # its next write would not look again, and must know that it answers feedback
                yield from sagas.reload()
            said = calls.give(changed) if changed else f"There is no record that this was done: {', '.join(false)}."
            return Answer(
                feedback=f"Your answer was not shown to the user. {said}\nAnswer again, from these facts. Your answer"
                " should tell the user, in plain words, what has happened to their request."
            )
        for execution in [it for it in sagas.ours if refused_releases.dropping_the_rest(it.saga)]:
            calls.tell_changes((yield from sagas.amend(execution, _drop_the_rest)))
            changed = calls.unheard(sagas.everything)
        return (yield from self._release(text, claims, false, changed))

    def _release(self, text: str, claims: list[str], false: list[str], changed: Changed) -> Procedure[Answer]:
        """The answer, the statement, or both."""
        sagas, why = self.sagas, self._objection
        ours = [execution.saga for execution in sagas.ours]
        false += answer_gate.unsupported(sorted(self.cut_off), ours, lambda saga, op: True)
        contradicted = why in CONTRADICTS or bool(false or changed)
        withheld = contradicted and not self._keep_answer
        # News that was given to the model would be withheld with its answer, so the statement carries it.
        untold = {execution for execution, _ in changed}
        if withheld:
            untold.update(filter(self._spoke_of, sagas.earlier))
        untold.update(it for it in sagas.earlier if it.saga.uid in sagas.amended or answer_gate.is_unfinished(it.saga))
        earlier = [execution for execution in sagas.earlier if execution in untold]
        gap = "\n\n" if self.held and text else ""
        rest = self.held if self.streamed else self.held + gap + text
        if not (why or contradicted or earlier):
            yield from self._judged(None, claims)
            return Answer(text, rest=rest)
        yield from self._judged(why if why in CONTRADICTS else "claim" if false else why or "earlier", claims)
        found = statement.of(earlier, sagas.ours if why or changed else (), false)
        said = yield from self._worded(found)
        answer = partial(Answer, statement=said, facts=found.facts, pending=found.pending)
        if withheld:
            return answer(said, withheld=True, rest=f"\n\n{said}" if self.shown else said)
        rest += f"\n\n{said}" if rest or self.shown else said
        return answer(f"{text}\n\n{said}".strip(), rest=rest)

    def _worded(self, found: Statement) -> Procedure[str]:
        """The plan is decided by now, so the user is told even if the application's wording fails."""
        if self._render is None:
            return found.text
        try:
            said = yield Invoke(partial(self._render.fn, list(found.facts)), self._render.is_async)
            if not isinstance(said, str):
                raise TypeError(f"it returned {type(said).__name__}, and not text")
        except Exception as error:
            log.error("turn %r: render failed, so the statement is in English: %s", self.sagas.prefix, describe(error))
            return found.text
        return said

    @property
    def _objection(self) -> str | None:
        return shortfalls.objection([execution.saga for execution in self.sagas.ours])

    def _unsupported(self, claims: list[str]) -> list[str]:
        if not claims:
            return []
        claims = [it for it in claims if not any(it in spent.done for spent in self.sagas.spent_earlier)]
        return answer_gate.unsupported(claims, (it.saga for it in self.sagas.everything), self._is_new)

    def _is_new(self, saga: SagaState, op: Op) -> bool:
        """Whether a call is this turn's, or this turn is the first to hear that it is done."""
        if saga.id.startswith(self.sagas.prefix) or saga.gate.heard_by.get(op.n) == self.sagas.prefix:
            return True
        return not op.read_only and op.heard != answer_gate.standing(saga, op)

    def _spoke_of(self, execution: Execution) -> bool:
        return any(op.key in self._calls.given for op in execution.saga.ops)

    def _judged(self, interception: str | None, claims: list[str]) -> Procedure[None]:
        false = self._unsupported(claims)
        yield from self.record(interception)
        if interception:
            log.info("turn %r: the gate stepped in (%s)", self.sagas.prefix, interception)
        if self.sagas.runtime.telemetry:
            ours, everything = ([execution.saga for execution in it] for it in (self.sagas.ours, self.sagas.everything))
            self.sagas.runtime.telemetry._answered(interception, _claims_in(claims, false, ours, everything))

    def record(self, interception: str | None, *, paused: bool = False) -> Procedure[None]:
        """Journal what the model has answered on, and that the gate stepped in. A clean turn writes nothing."""
        sagas, given = self.sagas, self._calls.given
        if interception and not sagas.own:
            yield from sagas.leave_a_record()
        now, last = self.sagas.runtime.store.now(), sagas.own[-1:]
        additions = []
        for execution in sagas.everything:
            saga, events = execution.saga, list[JournalEvent]()
            unsure = answer_gate.heard_without_an_answer(saga)
            latest = ((op, given.get(op.key) or op.heard) for op in saga.ops)
            told = [(op.n, said) for op, said in latest if said and (said != op.heard or op in unsure)]
            if (paused and execution in last) or (not paused and saga.gate.paused and execution in sagas.ours):
                events.append({"e": "heard", "ops": told, "by": self.sagas.prefix, "paused": paused, "t": now})
            elif told:
                events.append({"e": "heard", "ops": told, "by": self.sagas.prefix, "t": now})
            if interception and execution in last:
                events.append({"e": "gated", "why": interception, "t": now})
            if events:
                additions.append((execution, events))
        if additions:
            sagas.version += 1
            yield from keeping.add(additions)


def _drop_the_rest(execution: Execution) -> None:
    for event in refused_releases.dropping_the_rest(execution.saga):
        execution.record(event)


def _claims_in(
    stated: list[str], false: list[str], ours: Sequence[SagaState], everything: Sequence[SagaState]
) -> list[tuple[str, str]]:
    """The source and the status of each claim that an answer makes.

    No prose is read, so one that states no claim is taken to imply that its turn's writes are done.
    """
    if stated:
        unfinished = (saga for saga in everything if answer_gate.is_unfinished(saga))
        waiting = {name for saga in unfinished for op in saga.ops if not op.void for name in (op.effect, op.key)}
        return [
            ("stated", "confirmed" if it not in false else "premature" if it in waiting else "unconfirmed")
            for it in stated
        ]
    why = shortfalls.objection(ours)
    if why is None and not any(op for saga in ours for op in answer_gate.writes(saga)):
        return []
    return [("implied", "premature" if why == "open" else "unconfirmed" if why == "failed" else "confirmed")]
