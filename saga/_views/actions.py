"""What an operator can do. Each action appends to a saga's inbox, and a worker then acts on it."""

from __future__ import annotations

import json
from typing import Any

from .._admin import abort, approvals, audit, erasing, verdicts
from .._drivers import Drivers
from .._engine.core import loading
from .._engine.core.access import JournalAccess
from .._receipt import reason_of_saga
from .._rules.state import Leg, SagaState
from ..effects.outcomes import Absent, InvalidCall, Partial, printable
from ..stores.writer import Writer
from . import history, queues

OUTCOMES = ("done", "not-done", "partial")
_LONGEST_NAME, _LONGEST_REASON = 255, 2000
_NEXT = "A worker acts on it next."


class BadInput(InvalidCall):
    """What was typed cannot be used, whatever state the saga is in."""


class Risky(InvalidCall):
    """A retry that could repeat an effect was asked for without accepting that."""


def result_from(text: str) -> Any:
    """Plain text stays text, since the effect's own annotation makes a number of "42", and could not do the reverse."""
    text = text.strip()
    if not (text[0] in '{["' or text == "null"):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the result starts like JSON, and is not: {error}. Nothing was recorded") from None


class OperatorActions:
    """Each method returns a sentence that says what was recorded. `seen` is from the `Concern` that was shown."""

    def __init__(self, access: JournalAccess, by: str, why: str = "") -> None:
        self._access = access
        self._run = Drivers(Writer(self._access.store)).run
        self.by, self.why = by.strip(), why.strip()
        if not (0 < len(self.by) <= _LONGEST_NAME and self.by.isprintable()):
            raise BadInput(f"say who decides this, in 1 to {_LONGEST_NAME} printable characters. Nothing was recorded")
        if len(self.why) > _LONGEST_REASON:
            raise BadInput(f"the reason is longer than {_LONGEST_REASON:,} characters. Nothing was recorded")

    def approve(self, key: str, life: float = approvals.APPROVAL_LIFE) -> str:
        self._run(approvals.answer(self._access, key, self.by, self.why, life))
        return self._recorded("approved", *self._run(loading.find(self._access, key)))

    def deny(self, key: str) -> str:
        self._run(approvals.answer(self._access, key, self.by, self.why, None))
        return self._recorded("denied", *self._run(loading.find(self._access, key)))

    def resolve(self, key: str, outcome: str, result: str = "", seen: str | None = None) -> str:
        if outcome not in OUTCOMES:
            raise BadInput(f"say what you found: {', '.join(OUTCOMES)}. Nothing was recorded")
        if outcome == "not-done" and result.strip():
            raise BadInput("what did not happen has no result: leave it out, or say done. Nothing was recorded")
        value = result_from(result) if result.strip() else None
        saga, leg = self._in_question(key, seen, exactly=True)
        if outcome != "not-done" and not result.strip() and _result_matters(saga, leg):
            raise BadInput(
                f"give the result of {leg.op.effect}, since its undo, its confirm or its caller may use it. If it"
                " returns nothing, give null. Nothing was recorded"
            )
        found = {"done": value, "partial": Partial(value), "not-done": Absent()}[outcome]
        self._rule(saga, leg, "resolve", found)
        return self._recorded("resolved", saga, leg, f" as {outcome}")

    def retry(self, key: str, accept_risk: bool = False, seen: str | None = None) -> str:
        saga, leg = self._in_question(key, seen)
        action = queues.retry_of(saga, leg, self._access.store.now())
        if action.risky and not accept_risk and verdicts.can_retry(saga, leg):
            problem = "a retry may make it happen twice. Look it up at the service and resolve it, or accept that risk"
            raise Risky(str(verdicts.refusal(saga, leg, problem)))
        self._rule(saga, leg, "retry")
        return self._recorded("asked to retry", saga, leg)

    def waive(self, key: str, seen: str | None = None) -> str:
        saga, leg = self._in_question(key, seen)
        self._rule(saga, leg, "waive")
        return self._recorded("waived", saga, leg)

    def dispute(self, key: str) -> str:
        if not self.why:
            raise BadInput("say what is disputed. Nothing was recorded")
        self._run(audit.dispute(self._access, key, self.by, self.why))
        saga, leg = self._run(loading.find(self._access, key))
        what = f"{verdicts.subject(leg)}, in saga {saga.id!r}"
        return printable(f"Recorded: {self.by} disputes {what}. It needs attention until it is resolved or waived.")

    def erase(self, id: str) -> str:
        found, op = history.find(self._access.store, id, even_pruned=True)
        if op:
            raise BadInput(f"{op.key} is one operation. To erase all of its saga, name that: {found.saga.id!r}")
        others = erasing.erase(self._access, found.saga.id, self.by, self.why)
        copies = f", and their copies in {', '.join(map(repr, others))}" if others else ""
        return printable(f"Erased the payloads of saga {found.saga.id!r}{copies}. Its id and business keys stay.")

    def abort(self, name: str, *, by_id: bool = True) -> str:
        found, op = history.find(self._access.store, name, by_id=by_id, even_torn=True)
        if op:
            raise BadInput(f"{op.key} is one operation. To abort all of its saga, name that: {found.saga.id!r}")
        saga = self._run(abort.request(self._access, found.saga.id, self.by, self.why))
        if saga.closed:
            left = "Its locks are released. Nothing was sent or undone, so its effects may be left at their services"
            return printable(f"Saga {saga.id!r} is {saga.state}: {saga.reason}. {left}.")
        if saga.backing_out:
            return printable(f"Saga {saga.id!r} is {saga.state}: {reason_of_saga(saga)}.")
        return printable(f"Recorded: {self.by} asked to abort saga {saga.id!r}. Its owner or a worker acts on it next.")

    def _in_question(self, key: str, seen: str | None, *, exactly: bool = False) -> tuple[SagaState, Leg]:
        saga, leg = self._run(verdicts.in_question(self._access, key, exactly=exactly))
        if seen is not None and seen != queues.seen(saga, leg):
            raise verdicts.refusal(saga, leg, "it has changed since you looked, so look again")
        return saga, leg

    def _rule(self, saga: SagaState, leg: Leg, verdict: str, outcome: Any = None) -> None:
        signed = verdicts.signature(self._access, self.by, self.why)
        self._run(verdicts.rule(self._access, saga, leg, verdict, signed, outcome))

    def _recorded(self, did: str, saga: SagaState, leg: Leg, how: str = "") -> str:
        return printable(f"Recorded: {self.by} {did} {verdicts.subject(leg)}{how}, in saga {saga.id!r}. {_NEXT}")


def _result_matters(saga: SagaState, leg: Leg) -> bool:
    """A caller that comes back is given it, and so is a call that joins it or refers to it."""
    op = leg.op
    wanted = op.undoable or op.is_hold or op.business_key is not None or leg.value is not None or not saga.decided
    return leg.kind == "do" and (wanted or any(op.n in other.uses for other in saga.ops))
