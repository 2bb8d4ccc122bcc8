"""Whoever asks for a workflow: by running it, perhaps several times, or by enqueuing it. They may call it off."""

from contextlib import suppress
from types import SimpleNamespace

from saga import SagaError
from saga._engine.session import enqueue, lifecycle, workflows

from .. import callers
from ..process import Interrupt
from .functions import Function, Gather, Plan

NAME = "flow"


class Caller(callers.Caller):
    def __init__(self, world, id, specs, resources):
        rng = world.rng
        self.world, self.id, self.plan = world, id, Plan(rng, id, specs, resources)
        self.concurrent = any(type(item) is Gather for item in self.plan.items) or rng.random() < 0.2
        self.options = {"resume_within": rng.choice((2.0, 10.0, 30.0))}
        if world.crowded and rng.random() < 0.3:
            self.options["touches"] = sorted(rng.sample(resources, rng.randint(1, len(resources))))
        self.reruns, self.given_up, self.process, self.not_before = 3, set(), None, 0.0
        world.log("function of %s: %s; changed: %s; %s", id, self.plan.items, self.plan.changed, self.options)
        delay = rng.choice((0.0, 0.02, 0.05, 0.3, 1.0, 5.0))
        if rng.random() < 0.55:
            self._launch(delay, self._block, None)
        else:
            world.clock.after(delay, self._enqueue, rng.choice((None, None, 0.5, 8.0, 40.0)))
        if rng.random() < 0.1:
            world.clock.after(delay + rng.choice((0.05, 0.3, 3.0, 12.0)), self.call_off)

    @property
    def planned(self):
        return {"e": "planned", "workflow": NAME, "arguments": {"id": self.id}}

    def body(self, run):
        return Function(self, run).body()

    def _enqueue(self, wait):
        world, options = self.world, dict(self.options)
        if wait:
            options["not_before"] = self.not_before = world.clock.now + wait
        world.stir("%s is enqueued, to wait %s s", self.id, wait)
        world.tally["enqueued for later" if wait else "enqueued"] += 1
        with world.store.engine.begin() as connection:
            enqueue.workflow(world.desk, connection, self.id, options, self.planned)
        world.written(SimpleNamespace(id=self.id, epoch=1, state="open", events=None, needs=None))
        world.watch_due()
        self.maybe_rerun(0.15)

    def _block(self, notes):
        world, process = self.world, self.process
        if NAME not in process.workflows:  # `run` refuses at once
            return
        world.stir("%s runs %s", process.name, self.id)
        world.tally["run again by a caller" if self.id in world.states else "run by a caller"] += 1
        world.isolation.on_arrival(self.id)
        entering = lifecycle.enter(process, self.id, self.options, from_the_top=True, planned=self.planned)
        run = workflows.Run((yield from self._drive(entering)), concurrent=self.concurrent)
        with suppress(callers.Dropped):
            yield from self._drive(workflows.for_caller(run, self.body))
            world.checks.on_return(self.id)

    def call_off(self):
        def call_off(process):
            with suppress(SagaError, Interrupt):
                world.checks.on_receipt((yield from process.drive(lifecycle.decide(process, self.id, "called off"))))

        world = self.world
        if self.id in world.states:
            world.stir("%s is called off", self.id)
            world.tally["called off"] += 1
            world.checks.may_abort.add(self.id)
            process = world.any_process()
            process.start(call_off(process))
