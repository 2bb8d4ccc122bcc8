"""Rules of turns, broken on purpose."""

from saga._agents import controls, deduplication, invoke, nesting, refusals
from saga._agents.turn import Answer
from saga._agents.turn_sagas import TurnSagas
from saga._engine.session import requests
from saga._engine.session.state import Session
from saga._rules import answer_gate, chats, labels, missing_writes, refused_releases, shortfalls, staged_by_model
from saga._rules.missing_writes import MissingWrite

from ..mutants import Mutant, _at_once, _returns

_CALLS, _SUB = (deduplication.Calls,), (nesting.SubTurn,)


def _is_fine(reason):
    return lambda real: lambda sagas: None if (why := real(sagas)) == reason else why


def _by_effect_alone(real):
    return lambda write, op: write.is_for(op)


def _only_known_names(real):
    return lambda session, name, *rest: (
        real(session, name, *rest) if name in session.execution.runtime.contracts else None
    )


def _only_valid_calls(real):
    return lambda *args: it if (it := real(*args)) and ("request" in it or "meant" in it) else None


def _only_in_its_own_turn(real):
    def not_reworded(calls, session, request, call_id, candidates):
        kept = [(it, op) for it, op in candidates if it not in calls.sagas.earlier or op.args == request.args]
        return real(calls, session, request, call_id, kept)

    return not_reworded


def _commits(real):
    return lambda sub, text, claims: sub.turn.finish(text, claims, ask_again=False)


def _says_nothing(real):
    def finish(sub, text, claims):
        yield from ()
        return Answer(text)

    return finish


def _says_so_in_name_only(real):
    def withdraw(sagas, session, named, tell):
        yield from ()
        return invoke.Result("confirmed", "Withdrawn.")

    return withdraw


def _amends_only_its_copy(real):
    def amend(sagas, execution, change):
        if change.__qualname__.startswith("_withdraw"):
            for op in (op for op in execution.saga.deferred if op.state == "staged"):
                op.withdrawn = True
            return execution
        return (yield from real(sagas, execution, change))

    return amend


def _forgets_what_it_said(real):
    def after_commit(calls, result):
        result = real(calls, result)
        if result.operation:
            calls.given[result.operation.key] = "staged"
        return result

    return after_commit


def _one_plan(real):
    return property(lambda sagas: True)


MUTANTS = {
    "other-turns-are-not-searched": Mutant("A1", _CALLS, "_from_other_sagas", _returns(None)),
    "a-retried-turn-starts-afresh": Mutant("A1", _CALLS, "_id_of_untold_twin", _returns(None)),
    "call-ids-are-ignored": Mutant("A1", (invoke,), "_replayed", _returns(None)),
    "a-repeat-after-feedback-is-new": Mutant("A1", _CALLS, "_answers_feedback", _returns(False)),
    "reworded-calls-go-out": Mutant("reworded", (invoke,), "_reworded", _returns(None)),
    "a-retried-turn-may-reword": Mutant("reworded", _CALLS, "_reworded_in_a_rerun", _returns(None)),
    "a-later-turn-may-reword": Mutant("reworded", _CALLS, "_from_other_sagas", _only_in_its_own_turn),
    "a-repeat-always-joins-its-twin": Mutant("change of mind", (Session,), "is_overtaken", _returns(False)),
    "a-change-of-mind-may-land-first": Mutant("change of mind", (staged_by_model,), "overruled", _returns(frozenset())),
    "a-second-call-is-silent": Mutant("second call", _CALLS, "_as_second", lambda _: lambda calls, result, op: result),
    "the-gate-passes-open-calls": Mutant("gate", (shortfalls,), "objection", _is_fine("open")),
    "the-gate-passes-failed-calls": Mutant("gate", (shortfalls,), "objection", _is_fine("failed")),
    "the-gate-passes-withdrawals": Mutant("gate", (shortfalls,), "_of_withdrawn", _returns(None)),
    "a-withdrawal-is-forgotten": Mutant("gate", (TurnSagas,), "amended", lambda _: frozenset()),
    "any-failure-counts-as-retried": Mutant("gate", (shortfalls,), "_of_failed", _returns("retried")),
    "claims-are-believed": Mutant("gate", (answer_gate,), "unsupported", lambda real: lambda *args: []),
    "text-always-streams": Mutant("gate", (shortfalls,), "in_question", _returns(False)),
    "withdrawing-does-nothing": Mutant("withdrawn", (controls,), "_withdraw", _says_so_in_name_only),
    "a-closed-plan-keeps-its-call": Mutant("withdrawn", (TurnSagas,), "amend", _amends_only_its_copy),
    "failed-calls-block-nothing": Mutant("half a plan", (missing_writes.MissingWrites,), "add", _returns(None)),
    "any-call-corrects-a-failure": Mutant("half a plan", (MissingWrite,), "is_corrected_by", _by_effect_alone),
    "misspelt-calls-block-nothing": Mutant("half a plan", (refusals,), "of_call", _only_known_names),
    "invalid-calls-block-nothing": Mutant("half a plan", (refusals,), "of_call", _only_valid_calls),
    "a-final-refusal-needs-a-person": Mutant("refused for good", (refused_releases,), "is_one", _returns(False)),
    "a-final-refusal-stops-nothing": Mutant("refused for good", (refused_releases,), "unsent", _returns([])),
    "writes-never-stand-alone": Mutant("alone", (TurnSagas,), "atomic", _one_plan),
    "a-lone-write-skips-its-checks": Mutant("checks", (requests,), "_waits_alone", _returns(False)),
    "a-lone-write-needs-another-answer": Mutant("alone", _CALLS, "after_commit", _forgets_what_it_said),
    "a-sub-agent-commits": Mutant("sub-agent", _SUB, "finish", _commits),
    "a-sub-agent-hides-its-failures": Mutant("sub-agent", _SUB, "finish", _says_nothing),
    "a-sub-agent-may-raise": Mutant("sub-agent", _SUB, "abort", _at_once),
    "any-settled-saga-is-spent": Mutant("A1", (chats,), "spent", _returns(chats.Spent(None, set(), 0, True, (), ()))),
    "labels-end-with-their-turn": Mutant("labels", (labels,), "met", _returns(frozenset())),
}
