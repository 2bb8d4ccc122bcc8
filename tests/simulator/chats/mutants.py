"""Rules of turns, broken on purpose."""

from saga._agents import deduplication, invoke
from saga._rules import answer_gate, labels, missing_writes

from ..mutants import Mutant


def _returns(value):
    return lambda real: lambda *args, **kwargs: value


def _open_is_fine(real):
    return lambda sagas: None if (why := real(sagas)) == "open" else why


def _failed_is_fine(real):
    return lambda sagas: None if (why := real(sagas)) == "failed" else why


MUTANTS = {
    "other-turns-are-not-searched": Mutant("A1", (deduplication.Calls,), "_from_other_sagas", _returns(None)),
    "a-retried-turn-starts-afresh": Mutant("A1", (deduplication.Calls,), "_id_of_untold_twin", _returns(None)),
    "call-ids-are-ignored": Mutant("A1", (invoke,), "_replayed", _returns(None)),
    "reworded-calls-go-out": Mutant("reworded", (invoke,), "_reworded", _returns(None)),
    "the-gate-passes-open-calls": Mutant("gate", (answer_gate,), "objection", _open_is_fine),
    "the-gate-passes-failed-calls": Mutant("gate", (answer_gate,), "objection", _failed_is_fine),
    "claims-are-believed": Mutant("gate", (answer_gate,), "unsupported", lambda real: lambda *args: []),
    "text-always-streams": Mutant("gate", (answer_gate,), "in_question", _returns(False)),
    "withdrawing-does-nothing": Mutant("withdrawn", (invoke,), "withdraw", _returns(None)),
    "failed-calls-block-nothing": Mutant("half a plan", (missing_writes.MissingWrites,), "add", _returns(None)),
    "labels-end-with-their-turn": Mutant("labels", (labels,), "met", _returns(frozenset())),
}
