"""The caller who runs a plan: through a block, again from the top, resumed, or not at all."""

from copy import copy

from saga import Conflict, Diverged, SagaError, StoreError, Unresolved
from saga._engine.core.steps import Pause, Signal
from saga._engine.session import branches, call, lifecycle
from saga.effects.outcomes import Failure
from saga.effects.values import Ref

from .plans import Discard, Fork, Plan, Race, Step, side_by_side
from .process import Interrupt


class Dropped(Exception):
    """The caller changes its mind."""


class Suspended(Exception):
    """The caller leaves its block from wherever it is."""


class Notes:
    """What a caller knows, without the journal. A path names a scope by its branches, from the outermost."""

    def __init__(self):
        self.done = set()  # the items that a resumed block skips
        self.keys, self.values = {}, {}  # by tag
        self.calls = {}  # (path, tag) -> a step that the caller has reason to count on
        self.reads = []  # (path, reading)
        self.bases = []  # (path, tag, the path of the reading that this write was worked out from, that reading)
        self.unkept = set()  # the paths of branches that are discarded, or not ended
        self.discarded = set()

    def __copy__(self):
        twin = Notes()
        vars(twin).update({name: copy(value) for name, value in vars(self).items()})
        return twin

    def kept(self, path):
        return not _under(path, self.unkept | self.discarded)

    @property
    def wanted(self):
        return {tag: step.spec for (path, tag), step in self.calls.items() if self.kept(path)}

    def base(self, path, step, *, made_here):
        """A write that does not commute is worked out from the last that its own line of code read.

        A call that was refused makes no write, and nor does one that joined another branch's.
        """
        reads = [it for it in self.reads if not (_under(it[0], self.discarded) or side_by_side(path, it[0]))]
        latest = {reading.resource: (where, reading) for where, reading in reads}
        if made_here and step.spec.writes and not step.spec.commutes:
            self.bases += [(path, step.tag, *latest[name]) for name in step.resources if name in latest]


def _under(path, branches):
    return any(path[: n + 1] in branches for n in range(len(path)))


def _fatal(error):
    return isinstance(error, Diverged | StoreError) or hasattr(error, "receipt")


class Caller:
    def __init__(self, world, id, specs, resources, branching):
        rng = world.rng
        self.world, self.id = world, id
        self.plan = Plan(rng, id, specs, resources, branching)
        self.ending = rng.choice(("commit",) * (7 if world.crowded else 4) + ("later", "drop", "drop"))
        self.options = {"resume_within": rng.choice((2.0, 10.0, 30.0))}
        if world.crowded and rng.random() < 0.3:
            self.options["touches"] = sorted(rng.sample(resources, rng.randint(1, len(resources))))
        self.reruns, self.stopped = 3, False
        self.given_up = set()  # the paths of branches that any of its runs discarded, or left unfinished
        self.process = None
        world.log("plan %s: %s, then %s; %s", id, self.plan.items, self.ending, self.options)
        self._launch(rng.choice((0.0, 0.02, 0.05, 0.3, 1.0, 5.0)), self._block, None)

    def may_have_lost(self, tag):
        return any(step.tag == tag and _under(path, self.given_up) for path, step in self.plan.placed())

    def follows(self, record, other):
        """Whether a call was surely made knowing of another, and of its branch as one that counts."""
        paths, others = ([path for path, step in self.plan.placed() if step.tag == it.tag] for it in (record, other))
        return not (self.may_have_lost(other.tag) or any(side_by_side(a, b) for a in paths for b in others))

    def passes_value(self, tag):
        return any(step.tag == tag and step.by_value for step in self.plan.steps)

    def _lose(self, path, notes):
        notes.discarded.add(path)
        self.given_up.add(path)

    def _launch(self, delay, body, *args):
        def launch():
            self.process = self.world.any_process()
            self.process.start(self._attend(body(*args)))

        self.world.clock.after(delay, launch)

    def _attend(self, body):
        try:
            yield from body
        except (SagaError, Interrupt) as error:
            self.world.log("caller of %s gets %s: %s", self.id, type(error).__name__, error)
            self.world.checks.on_receipt(getattr(error, "receipt", None))
            self.maybe_rerun(0.3)
        else:
            self.process = None

    def maybe_rerun(self, odds):
        rng, self.process = self.world.rng, None
        if self.reruns and rng.random() < odds:
            self.reruns -= 1
            self._launch(rng.choice((0.1, 3.0, 6.0, 18.0)), self._block, None)

    def _drive(self, procedure):
        return self.process.drive(procedure, caller=True)

    def _guarded(self, session, procedure):
        return self._drive(lifecycle.guarded(session.execution, procedure))

    def _block(self, notes):
        """With the notes of an earlier block it resumes, and without them it runs from the top."""
        world, top = self.world, notes is None
        world.stir("%s enters %s%s", self.process.name, self.id, "" if top else " again, to resume it")
        world.tally["entered" if top else "resumed"] += 1
        world.isolation.on_arrival(self.id)
        session = yield from self._drive(lifecycle.enter(self.process, self.id, self.options, from_the_top=top))
        if not session.replaying:
            world.isolation.on_entry(self.id, self.options.get("touches", ()))
        notes, error = notes or Notes(), None
        try:
            yield from self._run(session, (), self.plan.items, notes)
            if self.ending == "drop":
                raise Dropped
            if self.ending == "later":
                session.commit_within = world.rng.choice((1.0, 30.0))
        except (SagaError, Dropped, Suspended, Interrupt) as raised:
            error = raised
        if not session.replaying and (error is None or isinstance(error, Suspended)):
            world.checks.on_request(self.id, session.execution.saga.epoch, copy(notes))
        yield from self._drive(lifecycle.leave(session, error))
        if isinstance(error, Suspended):
            self._after_suspending(notes)
        elif error and not isinstance(error, Dropped):
            raise error
        elif self.ending == "commit":
            world.checks.on_return(self.id)

    def _after_suspending(self, notes):
        rng = self.world.rng
        delay, choice = rng.choice((0.1, 3.0, 9.9)), rng.random()
        if choice < 0.6:
            self._launch(delay, self._block, notes)
        elif choice < 0.9:
            self._launch(delay, self._decide, rng.choice((None, "called off")))

    def _decide(self, abort_because):
        receipt = yield from self._drive(lifecycle.decide(self.process, self.id, abort_because))
        self.world.checks.on_receipt(receipt)

    def _run(self, session, path, items, notes):
        rng = self.world.rng
        for n, item in enumerate(items):
            if (path, n) in notes.done:
                continue
            act = {Step: self._call, Fork: self._fork, Race: self._race, Discard: self._discard}.get(type(item))
            yield from (act or self._stop)(session, path, item, notes)
            notes.done.add((path, n))
            if rng.random() < (0.25 if self.world.crowded else 0.1):
                yield rng.choice((0.05, 0.2, 0.2, 1.0, 4.0))

    def _stop(self, session, path, stop, notes):
        if self.stopped or session.replaying:
            return
        self.stopped = True
        if not stop.dies:
            session.root.suspend = 10.0
            raise Suspended
        if not (self.process.spared or self.world.faults.stopped):
            process, self.process = self.process, None
            self.world.tally["crash between calls"] += 1
            self._launch(self.world.rng.choice((0.1, 3.0)), self._block, notes)
            process.die()
        yield from ()

    def _fork(self, outer, path, fork, notes, entered=None):
        """Returns whether the branch was kept."""
        path, tally = (*path, fork.name), self.world.tally
        session = yield from self._guarded(outer, branches.enter(outer, fork.name))
        tally["branch entered again" if session.continues else "branch"] += 1
        notes.unkept.add(path)
        if entered is not None:
            entered.append(fork.name)
        error = None
        try:
            yield from self._run(session, path, fork.items, notes)
            if fork.ending == "raise":
                raise Dropped
            if fork.ending == "discard":
                yield from self._back_out(session, path, session.branch, notes)
        except (SagaError, Dropped, Suspended, Interrupt) as raised:
            error = raised
        if error and not isinstance(error, Suspended):
            self._lose(path, notes)
        self.world.log("caller of %s leaves %s with %r", self.id, fork.name, error)
        try:
            yield from self._guarded(session, branches.leave(session, error))
        except Interrupt:
            self._lose(path, notes)
            raise
        if isinstance(error, Suspended | Interrupt) or _fatal(error):
            raise error
        notes.unkept.remove(path)
        return path not in notes.discarded

    def _discard(self, session, path, discard, notes):
        self.world.tally["branch discarded later"] += 1
        return self._back_out(session, (*path, discard.branch), branches.named(session, discard.branch), notes)

    def _back_out(self, session, path, branch, notes):
        self.world.log("caller of %s discards %s", self.id, path[-1])
        self._lose(path, notes)
        yield from self._guarded(session, branches.discard(session, branch))
        if self.process.cancels:  # async code need not wait for it
            self.process.start(self.process.background(branches.back_out(session.execution)))
        else:
            yield from self._guarded(session, branches.back_out(session.execution))

    def _race(self, session, path, race, notes):
        self.world.tally["race"] += 1
        ended, entered, winners, errors = Signal(), [], [], []

        def discard_the_rest():
            for name in [name for name in entered if name != winners[0]]:
                yield from self._discard(session, path, Discard(name), notes)

        def compete(fork):
            try:
                if (yield from self._fork(session, path, fork, notes, entered)):
                    winners.append(fork.name)
                    if race.discards == "at once" and len(winners) == 1:
                        yield from discard_the_rest()
            except (SagaError, Interrupt) as error:
                if not (isinstance(error, Interrupt) and (*path, fork.name) in notes.discarded):  # a cancelled rival
                    errors.append(error)
            ended.fire()

        for fork in race.forks:
            self.process.start(compete(fork))
        while ended.count < len(race.forks):
            yield Pause(None, ended, ended.count)
        if errors:
            raise errors[0]
        if race.discards == "after" and winners:
            yield from discard_the_rest()

    def _call(self, session, path, step, notes):
        world, tag = self.world, step.tag
        arguments = {"tag": tag, "resources": step.resources}
        if step.uses in notes.keys:
            arguments["needs"] = (step.by_value and notes.values.get(step.uses)) or Ref(notes.keys[step.uses])
        for tries_left in reversed(range(step.tries)):
            procedure = call.call(
                session, world.contracts[step.spec.name], (), arguments, wait_for_pending=step.wait_for_pending
            )
            try:
                operation = yield from self._guarded(session, procedure)
            except SagaError as error:
                operation = getattr(error, "operation", None)
                world.log("caller of %s gets %s for %s: %s", self.id, type(error).__name__, tag, error)
                world.tally["busy"] += type(error).__name__ == "Busy"
                if operation and operation.args["tag"] == tag and not step.spec.read_only:
                    if isinstance(error, Unresolved) and operation.state != "discarded":
                        notes.calls[path, tag] = step
                        notes.base(path, step, made_here=operation.op.branch is session.branch)
                    elif isinstance(error, Failure):
                        notes.calls = {key: it for key, it in notes.calls.items() if key[1] != tag}
                        world.checks.on_failure(operation.key)
                earlier = session.execution.saga.business_keys.get(tag)
                if isinstance(error, Conflict) and earlier in session.unmatched and earlier.branch is session.branch:
                    notes.calls[path, tag] = step  # it is told of its first run's call, which a resume keeps
                if _fatal(error) or not (tries_left or step.optional):
                    raise
            else:
                world.log("caller of %s gets %s: %s", self.id, tag, operation.state)
                notes.base(path, step, made_here=operation.op.branch is session.branch)
                return self._note(path, step, operation, notes)

    def _note(self, path, step, operation, notes):
        if step.spec.read_only:
            notes.reads += [(path, reading) for reading in self.world.service.readings[operation.value]]
            return
        notes.keys[step.tag], notes.calls[path, step.tag] = operation.key, step
        if operation.state == "confirmed" or (operation.retraced and operation.op.do.state == "confirmed"):
            notes.values[step.tag] = operation.value
            self.world.checks.on_value(step.tag, operation.value)
