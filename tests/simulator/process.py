"""One coordinator process: the third driver of the engine's steps, with its heartbeat. It can be frozen or killed."""

from contextlib import suppress
from functools import partial

from saga import SagaError, StoreError
from saga._engine.core.base_runtime import BaseRuntime
from saga._engine.core.execution import Execution
from saga._engine.core.steps import Flush, Invoke, Pause, Query, Signal
from saga._engine.dispatch import settle
from saga.stores.writer import write_all

from .clock import Crash, Task

LEASE = 3.0
_TICK = 0.3


class Interrupt(BaseException):
    """Ctrl-C, or a cancellation."""


class Process(BaseRuntime):
    release_after = 0.05

    def __init__(self, world, name, *, reliable=False):
        super().__init__(world.store, world.contracts, LEASE)
        self.world, self.name, self.reliable = world, name, reliable
        self.dead = False
        self.spared = reliable  # from crashes, because it alone will hear the reply to an overdue request
        self.thaws_at = 0.0
        self.cancels = world.rng.random() < 0.4  # like the async driver; otherwise a call that times out runs on
        self._beating = False

    def new_uid(self):
        return f"u{next(self.world.serial):03}"  # in order of age, as real ones are

    def start(self, body):
        self.world.generators.append(body)
        Task(self.world.clock, self, body)

    def side_by_side(self, bodies):
        """Run them all to their ends, as `gather` would, and raise the first error."""
        ended, errors = Signal(), []

        def run(body):
            try:
                yield from body
            except (SagaError, Interrupt) as error:
                errors.append(error)
            ended.fire()

        for body in bodies:
            self.start(run(body))
        while ended.count < len(bodies):
            yield Pause(None, ended, ended.count)
        if errors:
            raise errors[0]

    def die(self):
        self.dead = True
        self.world.bury(self)
        raise Crash

    def ensure_heartbeat(self):
        if not self._beating:
            self._beating = True
            self.start(self._heartbeat())

    def _heartbeat(self):
        while self.live or self.late or self.running:
            yield _TICK
            for attempt in list(self.running):
                attempt.tick(self.store.now())
            waiting = {uid for uid, kept in self.kept.copy().items() if kept.tick()}
            for uid, execution in list(self.live.items()):
                if uid not in waiting and execution.tick(self.store.now()):
                    with suppress(StoreError):
                        yield from self._flush(execution.journal)
            if self.late:
                yield from self.background(self.deliver_late())
        self._beating = False

    def sweep(self):
        """A worker's look at the database."""
        with suppress(StoreError):
            claim = partial(self.claim_due, self.store.now(), 64, self.names)
            for stored in (yield from self._query(claim)):
                self.world.log("%s claims %s, epoch %s", self.name, stored.id, stored.epoch)
                linger = self.world.rng.choice((settle.LINGER, 1.0))
                self.start(self.background(self.work_on(stored, linger)))

    def work_on(self, stored, linger):
        yield from settle.work(Execution.take_over(self, stored), linger)

    def background(self, procedure, *, caller=False):
        with suppress(StoreError, Interrupt):
            yield from self.drive(procedure, caller=caller)

    def drive(self, procedure, *, caller=False):
        """Run a procedure in virtual time. A `caller`, and each task on its loop, can be interrupted at any step."""
        self.world.generators.append(procedure)
        resume, answer = procedure.send, None
        while True:
            try:
                step = resume(answer)
            except StopIteration as stop:
                return stop.value
            resume, answer, kind = procedure.send, None, type(step)
            try:
                if kind is Flush:
                    yield from self._unless_interrupted(self._flush(step.journal), caller)
                elif kind is Query:
                    answer = yield from self._unless_interrupted(self._query(step.fn), caller)
                elif kind is Invoke:
                    answer = yield from self._invoke(step, caller)
                elif kind is Pause:
                    if caller and self._interrupted():
                        raise Interrupt
                    yield step
                elif step.alone and not self.cancels:
                    yield from self.drive(step.procedure, caller=caller)
                else:
                    self.start(self.background(step.procedure, caller=caller and self.cancels and not step.elsewhere))
            except (Exception, Interrupt) as error:
                resume, answer = procedure.throw, error

    def _interrupted(self):
        world, task = self.world, self.world.clock.task
        if task.cancels_due:
            task.cancels_due -= 1
            world.tally["interrupt again"] += 1
            world.stir("the interrupt is repeated")
            return True
        if struck := world.faults.strikes("interrupt"):
            task.cancels_due = world.rng.choice((0, 0, 0, 1, 5))
        return struck

    def _unless_interrupted(self, access, caller):
        """A use of the database that is interrupted was made or not. If it was awaited, it goes on in its thread."""
        if not (caller and self._interrupted()):
            return (yield from access)
        self.world.tally["interrupt at the database"] += 1
        if self.cancels:
            self.start(self._left_to_finish(access))
        elif self.world.rng.random() < 0.5:
            with suppress(StoreError):
                yield from access
        raise Interrupt

    def _left_to_finish(self, access):
        yield self.world.rng.choice((0.0, 0.001, 0.004, 0.05))
        with suppress(StoreError):
            yield from access

    def _point(self):
        """A moment at which the process may die, or stall for longer than its lease."""
        world = self.world
        if not self.spared and world.faults.crashes():
            self.die()
        if not self.reliable and world.faults.strikes("freeze"):
            self.thaws_at = world.clock.now + world.rng.choice((1, 4, 8, 20))
            world.log("%s is frozen for %.0f s", self.name, self.thaws_at - world.clock.now)
        yield 0.001

    def _query(self, fn):
        """Use the database, and try again if that fails or seems to."""
        faults = self.world.faults
        while True:
            yield from self._point()
            fault = None if self.reliable else faults.first("failed write", "lost commit reply", "outage")
            if fault == "outage":
                raise StoreError("the database is down", True)
            if fault != "failed write":
                self.store.loses_reply = fault is not None
                with suppress(ReplyLost):
                    answer = fn()
                self.store.loses_reply = False
                self.world.watch_due()
            yield from self._point()
            if fault is None:
                return answer
            yield self.world.rng.choice((0.02, 0.02, 1.0, 4.0))

    def _flush(self, journal):
        return self._query(partial(write_all, self.store, (journal,)))

    def _invoke(self, step, caller):
        # No time passes between the engine's check of its lease and the send; an overdue arrival models that gap.
        world, replies, replied = self.world, [], Signal()

        def answer(reply):
            replies.append(reply)
            replied.fire()

        request = step.fn()
        world.clock.after(0, world.service.take, request, self, answer)
        yield from self._point()
        interrupted = caller and self._interrupted()
        if not interrupted:
            yield Pause(step.timeout, replied, 0)
        if interrupted or not replies:
            step.left_running = not self.cancels
            if step.left_running and step.late:
                self.start(self._late(step, replies, replied))
            raise Interrupt if interrupted else TimeoutError("no reply in time")
        yield from self._point()
        world.log("%s hears %r from the %s of %s", self.name, replies[0], request.asks, request.call.key)
        if isinstance(replies[0], Exception):
            raise replies[0]
        return replies[0]

    def _late(self, step, replies, replied):
        yield Pause(None, replied, 0)
        (reply,) = replies
        self.world.log("%s hears %r, late", self.name, reply)
        yield from self.background(step.late(*((None, reply) if isinstance(reply, Exception) else (reply, None))))


class ReplyLost(Exception):
    """The database committed a write, and its owner was not told."""
