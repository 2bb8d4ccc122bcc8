"""One turn of a chat: a saga that commits before the answer is released, and fresh ones if the model must go on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .._errors import Aborted, Unsettled
from .._rules import gate
from .._rules.state import Event
from .._rules.transitions import SETTLED
from . import calling, conversation, lifecycle, model
from .host import Host, log
from .model import Result
from .ownership import Run
from .rounds import Rounds
from .steps import Procedure
from .telemetry import claims_in
from .turn_calls import GIVE_UP as GIVE_UP
from .turn_calls import WITHDRAW as WITHDRAW
from .turn_calls import Arguments, Calls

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
    def __init__(self, host: Host, chat: str, name: str, options: Event, idle: float, keep_answer: bool) -> None:
        self.host, self.keep_answer = host, keep_answer
        self.rounds = Rounds(host, chat, name, options, idle)
        self.prefix, self._calls = self.rounds.prefix, Calls(self.rounds)
        self._returns = 0
        self._writing = 0  # calls in flight that may write
        self._cut_off: set[str] = set()  # writes whose saga was stopped under them, perhaps before it recorded them
        self._held = ""
        self._streamed = False  # since the last call
        self._shown = False  # any text was let through

    def news(self) -> Procedure[str | None]:
        """It counts as heard, in the journal, only once the model has answered or paused on it."""

        def look() -> Procedure[str | None]:
            yield from self.rounds.begin()
            changed = self._calls.unheard(self.rounds.earlier)
            return self._calls.give(changed) if changed else None

        return self.rounds.exclusively(look())

    def invoke(self, name: str, arguments: Arguments, call_id: str | None) -> Procedure[Result]:
        contract = self.host.contracts.get(name) if isinstance(name, str) else None
        writes = bool(contract and not contract.read_only)
        with self.rounds.lock:
            self._writing += writes
            self._streamed = False
        try:
            return (yield from self._invoke(name, arguments, None if call_id is None else str(call_id), writes))
        finally:
            with self.rounds.lock:
                self._writing -= writes

    def _invoke(self, name: str, arguments: Arguments, call_id: str | None, writes: bool) -> Procedure[Result]:
        session = yield from self.rounds.hold()
        try:
            result = yield from lifecycle.guarded(session.run, self._calls.invoke(session, name, arguments, call_id))
        except (Aborted, Unsettled) as error:
            self._cut_off.update([name] * writes)
            why = error.receipt.reason or "another process took it over"
            text = f"Not done, or not known: the plan was stopped, as {why}. Do not repeat it now."
            result = Result("failed" if isinstance(error, Aborted) and not error.receipt.residue else "unknown", text)
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, self.host.pauses):
                self.rounds.idle = max(self.rounds.idle, PAUSE_WITHIN)
            yield from self.rounds.let_go()
            raise
        yield from self.rounds.let_go()
        return result

    def refuse(self, name: str, reason: str) -> Procedure[None]:
        """A write was stopped before it came here. It keeps its plan from being committed, as one that failed does."""
        if (contract := self.host.contracts.get(name)) and not contract.read_only:
            session = yield from self.rounds.hold()
            model.withdraw_paused(session, name, session.run.saga.ops, reason)
            session.run.record(calling.refused(name, reason, None), urgent=True)
            yield from self.rounds.let_go()

    def call_ids(self, key: str) -> list[str]:
        """Those under which the model asked for an operation."""
        known = (item for run in self.rounds.ours for item in list(run.saga.call_ids.items()))
        return [id for id, ops in known if any(op.key == key for op in ops)]

    @property
    def holding(self) -> bool:
        """Whether the gate may yet have to stop what the model says now."""
        rounds = self.rounds
        if self._writing or self._cut_off or not rounds.looked:
            return True
        current = rounds.undecided
        if current:
            with current.lock:
                if gate.in_question(current.saga):
                    return True
        closed = [run.saga for run in rounds.ours if run is not current]
        return bool(
            gate.objection(closed) or self._calls.unheard([it for it in rounds.everything if it is not current])
        )

    @property
    def owes_a_statement(self) -> bool:
        """An earlier turn is unfinished, so the gate will add to any answer."""
        return any(gate.is_unfinished(run.saga) for run in self.rounds.earlier)

    def stream(self, text: str) -> str:
        self._streamed = self._streamed or bool(text)
        if self._held or self.holding:
            self._held += text
            return ""
        self._shown = self._shown or bool(text)
        return text

    def abort(self, reason: str) -> Procedure[None]:
        def abort() -> Procedure[None]:
            yield from self.rounds.look()
            if run := self.rounds.undecided:
                yield from self.rounds.decide([run], reason)

        return self.rounds.exclusively(abort())

    def pause(self, timeout: float) -> Procedure[None]:
        """Let the saga wait for longer than it would between two calls."""

        def note() -> Procedure[None]:
            yield from self.rounds.look()
            yield from self._record(None)

        self.rounds.idle = timeout
        yield from self.rounds.exclusively(note())
        if self.rounds.undecided:
            yield from self.rounds.hold()
            yield from self.rounds.let_go()

    def linger(self, timeout: float) -> Procedure[None]:
        """Let the saga wait that long for its next call, and as usual after it."""
        if self.rounds.undecided:
            usual, self.rounds.idle = self.rounds.idle, timeout
            yield from self.rounds.hold()
            yield from self.rounds.let_go()
            self.rounds.idle = usual

    def finish(self, text: str, claims: Iterable[str] | None, *, ask_again: bool = True) -> Procedure[Answer]:
        claimed = [claims] if isinstance(claims, str) else [str(claim) for claim in claims or ()]
        answer = yield from self.rounds.exclusively(self._finish(text, claimed, ask_again))
        self._held, self._streamed = "", False
        return answer

    def _finish(self, text: str, claims: list[str], ask_again: bool) -> Procedure[Answer]:
        rounds, calls = self.rounds, self._calls
        yield from rounds.begin()
        unsettled = [run for run in rounds.ours if run.saga.state not in SETTLED]
        # One that was decided before the answer was sent back has had its wait.
        yield from rounds.decide([run for run in unsettled if not (self._returns and run.saga.decided)], None)
        ours = [run.saga for run in rounds.ours]
        changed, why = calls.unheard(rounds.everything), gate.objection(ours)
        false = gate.unsupported(claims, (run.saga for run in rounds.everything))
        returns = max(self._returns, sum(saga.interceptions.count("unseen") for saga in ours))
        may_return = ask_again and returns < MAX_RETURNS
        if may_return and (changed or (false and why != "open" and not self._asked_about_claims)):
            self._returns += 1
            yield from self._judged("unseen" if changed else "claim", claims)
            said = calls.give(changed) if changed else f"There is no record that this was done: {', '.join(false)}."
            return Answer(feedback=f"Your answer was not shown to the user. {said}\nAnswer again, from these facts.")

        false += gate.unsupported(sorted(self._cut_off), ours)
        contradicted = why in ("open", "failed") or bool(false or changed)
        withheld = contradicted and not self.keep_answer
        # News that was given to the model would go down with its answer, so the statement carries it.
        untold = {run for run, _ in changed} | {run for run in rounds.earlier if withheld and self._spoke_of(run)}
        earlier = [run for run in rounds.earlier if run in untold or gate.is_unfinished(run.saga)]
        rest = self._held if self._streamed else self._held + "\n\n" * bool(self._held and text) + text
        if not (why or contradicted or earlier):
            yield from self._judged(None, claims)
            return Answer(text, rest=rest)
        yield from self._judged(why if why in ("open", "failed") else "claim" if false else why or "earlier", claims)
        statement = conversation.statement(earlier, rounds.ours if why or changed else (), false)
        if withheld:
            return Answer(statement, statement=statement, withheld=True, rest="\n\n" * self._shown + statement)
        rest += "\n\n" * bool(rest or self._shown) + statement
        return Answer(f"{text}\n\n{statement}".lstrip(), statement=statement, rest=rest)

    @property
    def _asked_about_claims(self) -> bool:
        return any("claim" in run.saga.interceptions for run in self.rounds.ours)

    def _spoke_of(self, run: Run) -> bool:
        return any(op.key in self._calls.given for op in run.saga.ops)

    def _judged(self, interception: str | None, claims: list[str]) -> Procedure[None]:
        yield from self._record(interception)
        if interception:
            log.info("turn %r: the gate stepped in (%s)", self.prefix, interception)
        if self.host.telemetry:
            ours, everything = ([run.saga for run in it] for it in (self.rounds.ours, self.rounds.everything))
            self.host.telemetry._answered(interception, claims_in(claims, ours, everything))

    def _record(self, interception: str | None) -> Procedure[None]:
        """Journal what the model has answered on, and that the gate stepped in. A clean turn writes nothing."""
        now, given, mail = self.host.store.now(), self._calls.given, dict[str, list[Event]]()
        for saga in (run.saga for run in self.rounds.everything):
            if told := [[op.n, said] for op in saga.ops if (said := given.get(op.key, op.heard)) != op.heard]:
                mail[saga.uid] = [{"e": "heard", "ops": told, "t": now}]
        if interception:
            if not self.rounds.ours:
                yield from self.rounds.leave_a_record()
            mail.setdefault(self.rounds.ours[-1].saga.uid, []).append({"e": "gated", "why": interception, "t": now})
        for uid, events in mail.items():
            yield from self.host.post(uid, events)
