"""One schedule: a few processes, callers and workers over one journal and one service, all drawn from a seed."""

import logging
import os
import signal
import sqlite3
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from itertools import count
from random import Random
from unittest.mock import patch

from sqlalchemy import create_engine

from saga._admin import verdicts
from saga._engine.core import lock_waits
from saga._engine.core.loading import view
from saga._receipt import receipt_of
from saga._rules.transitions import SETTLED
from saga.stores.schema import metadata
from saga.stores.sqlite import SqliteStore

from . import people
from .callers import Caller
from .checks import Checks
from .clock import START, Clock
from .contracts import READERS, SHARERS, VARIANTS, declare, draw_spec
from .faults import Faults
from .isolation import Isolation
from .ledger import Ledger
from .process import Process, ReplyLost
from .service import Service

_QUIET = 100.0  # seconds in which nothing is sent, lands or changes state: a freeze, a deadline and a slow poll
_QUEUE_POLL = 1.0  # the longest pause in a queue; the real one spends most of a schedule's steps on looking again
_MOST_STEPS = 60_000
_MOST_VISITS = 30
_MOST_SECONDS = 20  # of CPU for a schedule: the engine can loop without yielding a step
_ABORTS = {
    "a deadlock": "youngest in a deadlock",
    "a deadlock of branches": "branches were in a deadlock",
    "a read of what was backed out": "and then backed out",
    "a stale read": "would overwrite",
    "write skew": "write skew",
    "using a loser": "which was discarded",
}


class WatchedStore(SqliteStore):
    """The real store on a virtual clock. It tells the world of each write that it keeps."""

    world = None
    loses_reply = False

    def __init__(self, path):
        super().__init__(create_engine(f"sqlite:///{path}"), clock=lambda: self.world.clock.now)
        self.prepare()
        self.side = sqlite3.connect(path, isolation_level=None)
        self.side.execute("PRAGMA synchronous = OFF")

    def reset(self, world):
        self.world, self.loses_reply = world, False
        self.side.executescript(f"BEGIN; {''.join(f'DELETE FROM {name};' for name in metadata.tables)} COMMIT")

    def next_due(self):
        return self.side.execute("SELECT min(due) FROM saga_sagas").fetchall()[0][0]

    def lock_rows(self):
        query = "SELECT id, queue, mode, waiting FROM saga_places LEFT JOIN saga_sagas USING (uid) ORDER BY 1, 2, 3"
        return self.side.execute(query).fetchall()

    def write(self, writes):
        kept = super().write(writes)
        for write in writes:
            if write.uid in kept:
                self.world.written(write)
                self.world.tally["row that was written ahead and replaced"] += write.replaces
                if write.if_free and write.if_free.done and write.if_free.row:
                    self.world.log("journal of %s, written ahead: %s", write.id, write.if_free.row)
        if self.loses_reply:
            raise ReplyLost
        return kept

    def close(self):
        self.side.close()
        super().close()


@contextmanager
def scratch_store():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        store = WatchedStore(os.path.join(folder, "saga.db"))
        try:
            yield store
        finally:
            store.close()


class World:
    process_type, service_type, checks_type = Process, Service, Checks
    manager_delays = (0.01, 1.0, 6.0)  # seconds until a request for approval is seen

    def __init__(self, store, seed, crash_at, until):
        self.store, self.seed, self.crash_at, self._until = store, seed, crash_at, until
        self.rng = rng = Random(seed)
        self.clock, self.serial, self.tally = Clock(), count(1), Counter()
        store.reset(self)
        self.states = {}  # of each saga, as the database has them
        self._trace, self._stirred, self._alarm = [], START, None
        self.generators = []
        self.crowded, branching = rng.random() < 0.5, rng.random() < 0.4
        self.faults = Faults(self, crash_at)
        self.service = self.service_type(self)
        self.checks = self.checks_type(self)
        self.isolation = Isolation(self)
        self.ledger = Ledger(self)
        sharing = self.crowded or (branching and rng.random() < 0.6)
        specs = self.draw_specs(sharing)
        self.specs = {spec.name: spec for spec in specs}
        self.contracts = {spec.name: self.declare(spec) for spec in specs}
        for spec in self.specs.values():
            self.log("%s", spec)
        self.processes = [self._new_process() for _ in range(2)]
        self.desk = self.process_type(self, "desk", reliable=True)  # where webhooks and verdicts come in
        sagas = rng.choice((2, 2, 3)) if any(spec.keyed for spec in specs) and rng.random() < 0.6 else 1
        ids = [f"s{n}" for n in range(rng.choice((2, 2, 3, 3, 4, 6)) if self.crowded else sagas)]
        resources = rng.choice(("xy", "xy", "xyz"))
        self.callers = self.draw_callers(ids, specs, resources, branching)

    def draw_specs(self, sharing):
        rng = self.rng
        specs = [draw_spec(rng.choice(SHARERS if sharing else range(VARIANTS))) for _ in range(rng.randint(1, 4))]
        specs += [draw_spec(rng.choice(READERS))] * (rng.randint(0, len(specs)) if sharing else 0)
        return specs

    def declare(self, spec):
        return declare(spec)

    def draw_callers(self, ids, specs, resources, branching):
        return {id: Caller(self, id, specs, resources, branching and self.rng.random() < 0.8) for id in ids}

    def give_verdicts(self, sagas):
        return people.give_verdicts(self, sagas)

    @property
    def violations(self):
        return self.checks.violations

    @property
    def points(self):
        """How many crash points went by before the faults stopped."""
        return self.faults.points

    @property
    def trace(self):
        return [f"{at - START:9.3f}  {text % args}" for at, text, args in self._trace]

    def log(self, text, *args):
        self._trace.append((self.clock.now, text, args))

    def stir(self, text, *args):
        self._stirred = self.clock.now
        self.log(text, *args)

    def written(self, write):
        before, self.states[write.id] = self.states.get(write.id), write.state
        if write.events:
            self.log("journal of %s, epoch %s: %s", write.id, write.epoch, write.events)
        if write.state != before:
            self.stir("%s is %s", write.id, write.state)
        if '"lapsed"' in (write.events or ""):
            self.checks.require(
                self.faults.may_lapse, "lease", f"the lease of {write.id} was left to run out", always=True
            )
        self.checks.on_write(write)
        self.ledger.on_write(write)
        if '"e":"moved","to":"aborting"' in (write.events or ""):
            self.tally.update(f"abort for {name}" for name, words in _ABORTS.items() if words in write.events)
        asks = any(f'"e":"{kind}"' in (write.events or "") for kind in ("admitted", "filled", "expired"))
        if asks and any(spec.approval for spec in self.specs.values()):
            self.clock.after(self.rng.choice(self.manager_delays), self.desk.start, people.answer_approvals(self))

    def _new_process(self):
        return self.process_type(self, f"p{next(self.serial)}")

    def any_process(self):
        awake = [process for process in self.processes if process.thaws_at <= self.clock.now]
        return self.rng.choice(awake or self.processes)

    def bury(self, process):
        self.log("%s is killed", process.name)
        self.processes[self.processes.index(process)] = self._new_process()
        for caller in self.callers.values():
            if caller.process is process:
                caller.maybe_rerun(0.6)

    def watch_due(self):
        """Wake a worker once the database says that work is due. As the world goes quiet, workers poll less often."""
        due, now = self.store.next_due(), self.clock.now
        if due is not None:
            at = max(due, now + 0.02 + (now - self._stirred) * 0.6)
            if self._alarm is None or at < self._alarm:
                self._alarm = at
                self.clock.after(at - now, self._poll, at)

    def _poll(self, alarm):
        if alarm != self._alarm:
            return
        self._alarm, due = None, self.store.next_due()
        if due is not None and due <= self.clock.now:
            process = self.any_process()
            process.start(process.sweep())
            self.clock.after(1.0, self.watch_due)  # in case that process dies first
        else:
            self.watch_due()

    def webhook(self, record):
        self.stir("webhook: %s is %r", record.key, record.outcome)
        self.tally["webhook"] += 1
        record.heard = True
        self.desk.start(self.desk.drive(verdicts.report(self.desk, record.key, record.outcome)))

    def run(self):
        """Run until nothing moves, check, let a person deal with what is flagged, and repeat until all is settled."""
        try:
            for visit in range(_MOST_VISITS):
                self._until_quiet()
                if self._failed():
                    return self
                self.faults.stop()
                sagas = [view(self.store.load(id)) for id in self.states]
                self.checks.at_rest(sagas, [receipt_of(saga) for saga in sagas])
                if not visit:
                    self.tally.update(_ending(saga) for saga in sagas)
                unsettled = [saga for saga in sagas if saga.state not in SETTLED]
                if self.violations or not unsettled or any(saga.disputes for saga in sagas):
                    return self
                self.stir("a person looks in")
                self.desk.start(self.give_verdicts(unsettled))
            self.checks.require(False, "progress", "a person's verdicts do not settle it", always=True)
        except (Exception, Spinning) as error:
            self.log("%s", traceback.format_exc())
            self.checks.require(False, "error", repr(error), always=True)
        return self

    def _failed(self):
        return any(self._until in (None, rule) for rule, _ in self.violations)

    def _until_quiet(self):
        step, violations = self.clock.step, self.violations
        for _ in range(_MOST_STEPS):
            if (violations and self._failed()) or not step(self._stirred + _QUIET):
                return
        self.checks.require(False, "progress", "it never comes to rest", always=True)


def _ending(saga):
    if saga.disputes:
        return "saga flagged for late evidence"
    return f"saga {saga.state}" if saga.state in SETTLED else "saga left for a person"


class Spinning(BaseException):
    pass


@contextmanager
def _watchdog():
    def bark(*_):
        raise Spinning

    before = signal.signal(signal.SIGVTALRM, bark)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def simulate(store, seed, crash_at=None, until=None, kind=World):
    """Run one schedule, up to its first violation, or its first of the rule `until`.

    With `crash_at`, a process is also killed at that one of the schedule's crash points.
    """
    logging.disable(logging.WARNING)  # the engine warns of each injected outage
    world = kind(store, seed, crash_at, until)
    try:
        with patch.multiple(lock_waits, _LONGEST_PAUSE=_QUEUE_POLL, _DETECT_EVERY=_QUEUE_POLL), _watchdog():
            return world.run()
    finally:
        for generator in world.generators:  # left to the collector, they would be closed in any order, at any time
            generator.close()
        logging.disable(logging.NOTSET)
