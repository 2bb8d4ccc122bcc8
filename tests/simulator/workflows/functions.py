"""Random workflow functions, as procedures: calls, fallbacks and concurrent tasks. Each has a changed version too."""

from contextlib import suppress
from typing import NamedTuple

from saga import InvalidCall, SagaError
from saga._engine.core.steps import Pause, Signal, Spawn, sleep
from saga._engine.session.workflows import RunStopped
from saga.effects.values import Ref

from ..callers import Dropped, Notes
from ..plans import Step
from ..process import Interrupt


class Try(NamedTuple):
    """A call. If it is `optional` its error is caught, and the fallback is called instead."""

    step: Step
    fallback: Step | None
    thinks: float  # seconds that the function takes to come to it
    catches_all: bool  # with a bare `except:`, which catches the end of a run too

    def __repr__(self):
        return f"{self.step}{f' or {self.fallback}' if self.step.optional else ''}"


class Gather(NamedTuple):
    tasks: list[list["Try | Raise"]]
    waits_for_all: bool  # otherwise the first error is raised at once, and the other tasks make no more calls


class Raise(NamedTuple):
    in_a_task: bool = False


class Plan:
    def __init__(self, rng, id, specs, resources):
        self._rng, self._id, self._specs, self._resources = rng, id, specs, resources
        self.steps, self._paths = [], {}
        self.items = [self._gather(n) if rng.random() < 0.2 else self._try(()) for n in range(rng.randint(1, 4))]
        self.items += [Raise()] * (rng.random() < 0.1)
        at = rng.randrange(len(self.items))
        instead = rng.choice(([], [Raise()], None, None)) if at else None
        self.changed = [*self.items[:at], *([self._try(())] if instead is None else instead), *self.items[at + 1 :]]

    def placed(self):
        return [(self._paths[step.tag], step) for step in self.steps]

    def path(self, step):
        return self._paths[step.tag]

    def _gather(self, n):
        rng = self._rng
        paths = [(f"race{n}{letter}",) for letter in "abc"[: rng.choice((2, 2, 3))]]
        tasks = [[self._try(path) for _ in range(rng.randint(1, 2))] for path in paths]
        tasks[0] += [Raise(in_a_task=True)] * (rng.random() < 0.1)
        return Gather(tasks, rng.random() < 0.5)

    def _try(self, path):
        rng = self._rng
        step = self._step(path)
        fallback = self._step(path) if step.optional and rng.random() < 0.7 else None
        return Try(step, fallback, rng.choice((*[0.0] * 8, 0.05, 0.2, 1.0, 4.0)), rng.random() < 0.1)

    def _step(self, path):
        rng, spec = self._rng, self._rng.choice(self._specs)
        shared = spec.keyed and rng.random() < 0.7 and f"{spec.name}.shared" not in self._paths
        earlier = [it.tag for it in self.steps if not it.spec.read_only and self._paths[it.tag] in ((), path)]
        step = Step(
            spec,
            f"{spec.name}.shared" if shared else f"{self._id}.{len(self.steps)}",
            rng.choice("xxxy") if shared else "".join(rng.sample(self._resources, rng.choice((1, 1, 1, 1, 2)))),
            uses=rng.choice(earlier) if earlier and not (shared or spec.read_only) and rng.random() < 0.2 else None,
            by_value=False,
            tries=1,
            optional=rng.random() < 0.4,
            wait_for_pending=True,
        )
        self.steps.append(step)
        self._paths[step.tag] = path
        return step


class Function:
    """One run of a saga's function, in the version that its process has."""

    def __init__(self, caller, run):
        self.caller, self.world, self.run = caller, caller.world, run
        self.process, self.notes = run.execution.runtime, Notes()
        self.asked = set()  # tags

    def body(self):
        caller, session = self.caller, self.run.session
        if not session.replaying:
            self.world.checks.on_run(self)
        for item in caller.plan.changed if self.process.code == "changed" else caller.plan.items:
            yield from self._do(item)
        if not session.replaying:
            self.world.checks.on_request(caller.id, session.execution.saga.epoch, self.notes)

    def _do(self, item):
        if type(item) is Raise:
            self.world.checks.on_raise(self, item)
            raise Dropped
        yield from self._gather(item) if type(item) is Gather else self._try(item)

    def _gather(self, gather):
        ended, errors = Signal(), []

        def task(items):
            try:
                for item in items:
                    if gather.waits_for_all or not errors:
                        yield from self._do(item)
            except (SagaError, Dropped, RunStopped, Interrupt) as error:
                errors.append(error)
            ended.fire()

        self.world.tally["concurrent tasks"] += 1
        for items in gather.tasks:
            yield Spawn(task(items))
        try:
            while ended.count < len(gather.tasks) and (gather.waits_for_all or not errors):
                yield Pause(None, ended, ended.count)
        except Interrupt as error:
            errors.insert(0, error)
        if errors:
            raise next((it for it in errors if isinstance(it, Interrupt)), errors[0])

    def _try(self, item):
        if item.thinks:
            yield sleep(item.thinks)
        try:
            yield from self._call(item.step)
        except (SagaError, RunStopped) as error:
            if not item.step.optional or (isinstance(error, RunStopped) and not item.catches_all):
                raise
            if item.fallback:
                self.world.tally["fallback"] += 1
                with suppress(SagaError):
                    yield from self._call(item.fallback)

    def _call(self, step):
        world, notes, path = self.world, self.notes, self.caller.plan.path(step)
        arguments = {"tag": step.tag, "resources": step.resources}
        if step.uses in notes.keys:
            arguments["needs"] = Ref(notes.keys[step.uses])
        self.asked.add(step.tag)
        if step.spec.name not in self.process.contracts and self.run.execution.saga.epoch == 1:
            world.checks.may_abort.add(self.caller.id)  # its first caller has not registered what it calls
        try:
            self.run.lacks(step.spec.name)
            if step.spec.name not in self.process.contracts:
                raise InvalidCall(f"{step.spec.name} is not registered")
            operation = yield from self.run.call(world.contracts[step.spec.name], (), arguments)
        except SagaError as error:
            world.log("function of %s gets %s for %s: %s", self.caller.id, type(error).__name__, step.tag, error)
            world.checks.on_error(self, step, error)
            raise
        world.log("function of %s gets %s: %s", self.caller.id, step.tag, operation.state)
        if not operation.op.do.waived:
            notes.base(path, step, made_here=not path)
            self.caller._note(path, step, operation, notes)
