"""What a schedule's application asks of its plans: labels, approval predicates and checks.

Like a simulated tool, a predicate or a check returns a `Request`. So it takes time, and can be cut off by any fault.
"""

from dataclasses import replace
from functools import cache, wraps
from random import Random
from typing import Any, NamedTuple

from saga import Call, Plan, Rejected
from saga.checks import confine
from saga.effects.signatures import Function

from ..contracts import Request, declare

SECRET = "secret"


class Seen(NamedTuple):
    """An operation, as a check was shown it."""

    key: str
    args: dict
    state: str
    read_only: bool
    approved_by: str | None


class Question(NamedTuple):
    key: str  # the saga's id
    check: str
    seen: list[Seen]
    verdict: Any = None  # of a check that has its own rule


def _ask(check, plan, verdict=None):
    seen = [Seen(op.key, op.args, op.state, op.effect.startswith("read"), op.approved_by) for op in plan.operations]
    return Request(None, "do", "check", Question(plan.id, check, seen, verdict))


def veto(plan: Plan):
    """Refuses a plan with a forbidden call."""
    return _ask("veto", plan)


def budget(plan: Plan) -> bool:
    """Reads each preview, which raises if it is not known, and refuses a plan with too many writes."""
    _ = [op.preview for op in plan.operations]
    return _ask("budget", plan)


def countersign(plan: Plan):
    """Refuses a plan with a weighty call that nobody approved."""
    return _ask("countersign", plan)


def _confinement():
    real = confine(SECRET)

    @wraps(real)
    def check(plan):
        try:
            return _ask("confine", plan, real(plan))
        except Rejected as refusal:
            return _ask("confine", plan, refusal)

    return check


CHECKS = {check.__name__: Function(check) for check in (veto, budget, countersign)}
CHECKS["confine"] = Function(_confinement())


@cache
def _declare(spec, label, predicate, previews):
    def needs_approval(call: Call) -> bool:
        return Request(spec, "do", "predicate", call)

    def preview(call: Call) -> str:
        return Request(spec, "do", "preview", call)

    plain = declare(spec)
    contract = replace(
        plain,
        labels=(label,) if label else (),
        approval=Function(needs_approval) if predicate else plain.approval,
        preview=Function(preview) if previews else plain.preview,
    )
    contract.check()
    return contract


class Policy:
    """With `applies` false, it asks nothing."""

    def __init__(self, world, specs, applies=True):
        self._seed, self._rng = world.seed, world.rng
        self.checks, self.labels, self.predicates, self._previewed = [], {}, {}, set()
        self.most_writes = self._rng.choice((2, 4, 8))
        if applies:
            self._draw(self._rng, specs)
        world.log("checks %s, labels %s, predicates %s", self.checks, self.labels, self.predicates)

    def _draw(self, rng, specs):
        confines = rng.random() < 0.6
        self.checks = rng.sample(["veto", "budget", "countersign"], rng.choice((0, 0, 1) if confines else (1, 1, 2, 3)))
        if confines:
            self.checks.insert(rng.randint(0, len(self.checks)), "confine")
            self.labels = {spec.name: rng.choice((SECRET, "public", None, None)) for spec in specs}
            self.labels[rng.choice(specs).name] = SECRET
        for spec in specs:
            if not (spec.read_only or spec.approval or spec.stageable is False) and rng.random() < 0.5:
                self.predicates[spec.name] = "labels" if confines and spec.open_world else "weight"
            if not spec.read_only and rng.random() < 0.25:
                self._previewed.add(spec.name)

    def declare(self, spec):
        return _declare(spec, self.labels.get(spec.name), spec.name in self.predicates, spec.name in self._previewed)

    def is_secret(self, effect):
        return self.labels.get(effect) == SECRET

    def is_forbidden(self, tag):
        return "veto" in self.checks and Random(f"{self._seed} forbids {tag}").random() < 0.15

    def is_weighty(self, tag):
        return Random(f"{self._seed} weighs {tag}").random() < 0.25

    def needs_approval(self, effect, call):
        """What its predicate answers. Only `False` says no."""
        needed = SECRET in call.labels if self.predicates[effect] == "labels" else self.is_weighty(call.args["tag"])
        return needed and self._rng.choice((True, True, None, "yes"))

    def verdict(self, question):
        """Whether a check passes, and what it returns or raises to say so."""
        writes = [op for op in question.seen if not op.read_only]
        if question.check == "confine":
            return question.verdict is None, question.verdict
        if question.check == "budget":
            passes = len(writes) <= self.most_writes
            return passes, passes or self._rng.choice((False, None))
        if question.check == "veto":
            passes = not any(self.is_forbidden(op.args["tag"]) for op in writes)
        else:
            passes = all(op.approved_by for op in writes if self.is_weighty(op.args["tag"]))
        refusals = (Rejected("not this plan"), False, "no", KeyError("a bug in the check"))
        return passes, self._rng.choice((None, True) if passes else refusals)
