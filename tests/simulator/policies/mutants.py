"""Rules of checks and labels, broken on purpose."""

from saga._engine.dispatch import admission, checks
from saga._rules import labels, parking

from ..mutants import Mutant


def _refusals_pass(real):
    def run_checks(*args):
        yield from real(*args)

    return run_checks


def _hides_staged_calls(real):
    return lambda saga, op: op.state == "staged" or real(saga, op)


def _hides_residue(real):
    return lambda saga, op: op.in_discarded_branch


def _ignores_the_dag(real):
    return lambda saga, after: saga.labels.shown


def _previews_at_once(real):
    return lambda execution, contract, op: contract.preview is not None


MUTANTS = {
    "refusals-pass": Mutant("checks", (checks,), "_run_checks", _refusals_pass),
    "checks-miss-staged-calls": Mutant("checks", (checks,), "_is_backed_out", _hides_staged_calls),
    "checks-miss-residue": Mutant("checks", (checks,), "_is_backed_out", _hides_residue),
    "any-worker-may-decide": Mutant("checks", (parking,), "_missing_for_checks", lambda real: lambda *args: None),
    "labels-are-not-inherited": Mutant("labels", (labels,), "inherited", _ignores_the_dag),
    "previews-carry-no-labels": Mutant("labels", (labels,), "shown", lambda real: lambda *args: None),
    "confined-calls-are-previewed": Mutant("labels", (admission,), "may_preview", _previews_at_once),
}
