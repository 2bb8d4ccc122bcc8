"""Rules of workflows, broken on purpose."""

from unittest.mock import patch

from saga._engine.session import lifecycle, put_off, tasks, workflows
from saga._engine.session.state import Session
from saga._rules import planner
from saga._rules import workflows as rules
from saga.stores import needs

from ..mutants import Mutant, _at_once, _returns


def _raises_it(real):
    def unresolved(run, error, contract):
        raise error

    return unresolved


def _as_if_a_block(real):
    def reason_to_abort(saga, *args):
        with patch.object(saga, "workflow", None):
            return real(saga, *args)

    return reason_to_abort


def _forgets_the_time(real):
    return lambda runtime, options: real(runtime, {**options, "not_before": None})


def _never_tried(real):
    return lambda names, token, now: real(names, "another", now)


MUTANTS = {
    "a-run-sees-open-outcomes": Mutant("stopped", (workflows.Run,), "_unresolved", _raises_it),
    "a-workflow-must-be-resumed": Mutant("needless abort", (planner,), "_reason_to_abort", _as_if_a_block),
    "a-dead-run-is-not-due": Mutant("progress", (rules,), "owner_left", _returns(None)),
    "divergence-goes-unseen": Mutant("diverged", (Session,), "check_not_diverged", _returns(None)),
    "a-diverged-workflow-stays-so": Mutant("progress", (rules,), "claimed", _returns(None)),
    "nobody-has-tried": Mutant("spinning", (needs,), "parameters", _never_tried),
    "tasks-do-not-catch-up": Mutant("progress", (tasks.Tasks,), "others_catch_up", _at_once),
    "refusals-are-not-repeated": Mutant("progress", (workflows.Run,), "_repeat_refusal", _returns(None)),
    "put-off-runs-wait-unseen": Mutant("progress", (put_off,), "declare_waits", _at_once),
    "not-before-is-not-journaled": Mutant("not before", (lifecycle,), "beginning", _forgets_the_time),
}
