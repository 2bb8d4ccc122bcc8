"""Random plans, and the caller who runs them: through a block, again from the top, resumed, or not at all."""

from typing import NamedTuple

from saga import Diverged, SagaError, StoreError, Unresolved
from saga._engine import calling, lifecycle
from saga.effects.outcomes import Failure
from saga.effects.values import Ref

from .contracts import Spec
from .process import Interrupt


class Step(NamedTuple):
    spec: Spec
    tag: str  # the intention: one tag is to take effect once, whichever saga or key carries it
    resource: str
    uses: str | None  # the tag of an earlier step whose result is an argument
    tries: int
    optional: bool  # the caller catches its error and goes on
    patient: bool


class Dropped(Exception):
    """The caller changes its mind."""


def draw_steps(rng, id, specs):
    steps = []
    for n in range(rng.randint(1, 5)):
        spec = rng.choice(specs)
        shared = spec.keyed and rng.random() < 0.7
        tag = f"{spec.name}.shared" if shared else f"{id}.{n}"
        uses = rng.choice(steps).tag if steps and not shared and rng.random() < 0.25 else None
        resource = "x" if shared else rng.choice("xy")
        steps.append(Step(spec, tag, resource, uses, rng.choice((1, 1, 2)), rng.random() < 0.5, rng.random() < 0.85))
    return steps


class Caller:
    def __init__(self, world, id, specs):
        rng = world.rng
        self.world, self.id = world, id
        self.steps = draw_steps(rng, id, specs)
        self.ending = rng.choice(("commit", "commit", "commit", "commit", "later", "drop", "drop"))
        self.suspends_at = rng.randint(1, len(self.steps)) if rng.random() < 0.15 else None
        self.options = {"resume_within": rng.choice((2.0, 10.0, 30.0))}
        self.reruns = 3
        self.process = None
        world.log("plan %s: %s, then %s", id, [(s.spec.name, *s[1:]) for s in self.steps], self.ending)
        self._launch(rng.choice((0.0, 0.05, 1.0, 5.0)), self._block, 0, {}, {})

    def _launch(self, delay, body, *args):
        def launch():
            self.process = self.world.any_process()
            self.process.start(self._attend(body(*args)))

        self.world.clock.after(delay, launch)

    def _attend(self, body):
        try:
            yield from body
        except (SagaError, Interrupt) as error:
            self.world.log("caller of %s gets %s", self.id, type(error).__name__)
            self.world.checks.on_receipt(getattr(error, "receipt", None))
            self.maybe_rerun(0.3)
        else:
            self.process = None

    def maybe_rerun(self, odds):
        rng, self.process = self.world.rng, None
        if self.reruns and rng.random() < odds:
            self.reruns -= 1
            self._launch(rng.choice((0.1, 3.0, 6.0, 18.0)), self._block, 0, {}, {})

    def _drive(self, procedure):
        return self.process.drive(procedure, caller=True)

    def _block(self, first, keys, wanted):
        """`wanted` holds, by tag, what the caller has reason to count on if the saga commits."""
        world, rng = self.world, self.world.rng
        world.stir("%s enters %s at step %s", self.process.name, self.id, first)
        world.tally["resumed" if first else "entered"] += 1
        session = yield from self._drive(lifecycle.enter(self.process, self.id, self.options, from_the_top=not first))
        last, self.suspends_at = self.suspends_at, None
        error = None
        try:
            for step in self.steps[first:last]:
                yield from self._call(session, step, keys, wanted)
                if rng.random() < 0.1:
                    yield rng.choice((0.2, 1.0, 4.0))
            if last:
                session.suspend = 10.0
            elif self.ending == "drop":
                raise Dropped
            elif self.ending == "later":
                session.commit_within = rng.choice((1.0, 30.0))
            if not session.replaying:
                world.checks.on_request(self.id, session.run.saga.epoch, wanted)
        except (SagaError, Dropped, Interrupt) as raised:
            error = raised
        yield from self._drive(lifecycle.leave(session, error))
        if error and not isinstance(error, Dropped):
            raise error
        if last and not error:
            self._after_suspending(last, keys, wanted)
        elif self.ending == "commit":
            world.checks.on_return(self.id)

    def _after_suspending(self, last, keys, wanted):
        rng = self.world.rng
        delay, choice = rng.choice((0.1, 3.0, 9.9)), rng.random()
        if choice < 0.6:
            self._launch(delay, self._block, last, keys, dict(wanted))
        elif choice < 0.9:
            self._launch(delay, self._decide, rng.choice((None, "called off")))

    def _decide(self, abort_because):
        receipt = yield from self._drive(lifecycle.decide(self.process, self.id, abort_because))
        self.world.checks.on_receipt(receipt)

    def _call(self, session, step, keys, wanted):
        arguments = {"tag": step.tag, "resource": step.resource}
        if step.uses in keys:
            arguments["needs"] = Ref(keys[step.uses])
        contract = self.world.contracts[step.spec.name]
        for tries_left in reversed(range(step.tries)):
            procedure = calling.call(session, contract, (), arguments, patient=step.patient)
            try:
                operation = yield from self._drive(lifecycle.guarded(session.run, procedure))
            except SagaError as error:
                operation = getattr(error, "operation", None)
                self.world.log("caller of %s gets %s for %s", self.id, type(error).__name__, step.tag)
                if operation and operation.args["tag"] == step.tag:
                    if isinstance(error, Unresolved) and operation.state != "discarded":
                        wanted[step.tag] = step.spec
                    elif isinstance(error, Failure):
                        wanted.pop(step.tag, None)
                        self.world.checks.on_failure(operation.key)
                fatal = isinstance(error, Diverged | StoreError) or hasattr(error, "receipt")
                if fatal or not (tries_left or step.optional):
                    raise
            else:
                self.world.log("caller of %s gets %s: %s", self.id, step.tag, operation.state)
                keys[step.tag], wanted[step.tag] = operation.key, step.spec
                if operation.state == "confirmed":
                    self.world.checks.on_value(step.tag, operation.value)
                return
