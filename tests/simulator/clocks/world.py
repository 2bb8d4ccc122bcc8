"""A world whose journal is on one machine, or on a server that several machines read over a slow network."""

from saga.stores.clock import Clock, ServerClock

from .. import checks, process, world
from ..contracts import KEY_LIFE, VARIANTS, draw_spec
from .machines import Machine, clocked
from .service import Service

_STEPS = (1.5, 5.0, 40.0, 40.0, -1.5, -8.0, -16.0)
_ROUND_TRIPS = (0.002, 0.002, 0.2, 1.5, 5.0, 5.0)
_CUT_OFF = ("freeze", "failed write", "lost commit reply", "outage", "interrupt")
_CLOCK_AGE = 10.0
_MOST_WAITS = 20  # answers of `Absent` that keep the world from going quiet, as each may start another wait


class Process(process.Process):
    def __init__(self, world, name, **options):
        super().__init__(world, name, **options)
        self.clock = (ServerClock if world.has_server else Clock)(world.machine())
        self._slowest, self._read = world.rng.choice(_ROUND_TRIPS), None
        self.read_clock()

    def read_clock(self, *, if_stale=False):
        """The server may have looked at its clock at any moment of the round trip."""
        world, rng = self.world, self.world.rng
        if not world.has_server or (if_stale and world.clock.now < self._read + _CLOCK_AGE):
            return
        round_trip = self._slowest * rng.choice((1.0, 1.0, 1.0, rng.random()))
        way_back = round_trip * rng.choice((0.0, 0.0, rng.random(), 1.0))
        self.clock.set(world.journal_time() - way_back, self.clock.machine.steady() - round_trip)
        self._read = world.clock.now
        if self.clock.now() > world.journal_time() + 1:
            world.tally["reading over a second ahead"] += 1

    def _invoke(self, step, caller):
        if self.world.rng.random() < 0.05:
            self.world.step_soon()
        return super()._invoke(step, caller)


class Checks(checks.Checks):
    def require(self, holds, rule, text, *, always=False):
        only_looked_lapsed = rule == "lease" and self.world.tally["step forward"]
        if not only_looked_lapsed:
            super().require(holds, rule, text, always=always)


class World(world.World):
    process_type, service_type, checks_type = Process, Service, Checks
    stepped = 0.0  # how far the journal's clock is ahead of true time

    def __init__(self, store, seed, crash_at, until):
        super().__init__(clocked(store), seed, crash_at, until)
        self._waits = 0
        # A tool may outlast a lease only if its process can always reach the journal.
        self.has_slow_tools = self.rng.random() < 0.25
        if self.has_slow_tools:
            self.faults.left.update(dict.fromkeys(_CUT_OFF, 0))
        if self.rng.random() < 0.5:
            self.faults.level /= 4

    def draw_specs(self, sharing):
        self._draw_clocks()
        specs, wanted = super().draw_specs(sharing)[:2], self.rng.choice((_by_probe, _by_probe, _by_key))
        while not any(map(wanted, specs)):
            specs[0] = draw_spec(self.rng.randrange(VARIANTS))
        return specs

    def draw_callers(self, ids, *rest):
        return super().draw_callers(ids[:2], *rest)  # a larger crowd costs much, and adds nothing about clocks

    def _draw_clocks(self):
        rng = self.rng
        self.has_server = rng.random() < 0.65
        self.jobs_only = self.has_server and rng.random() < 0.35  # each sweep is a new process on a new machine
        self.tally["journal on a server" if self.has_server else "journal on the host"] += 1
        self.steps = [rng.choice(_STEPS) for _ in range(rng.choice((0, 1, 1, 2)))]
        if len(self.steps) == 1 and rng.random() < 0.3:
            self.steps.append(-min(self.steps[0], 16.0))  # it is put right
        # A step back can be seen from another machine only by the wall clocks, so then those are right.
        self._skews = (0.0,) if any(step < 0 for step in self.steps) else (0.0, 0.05, 30.0, -30.0)
        self._machines = []

    def machine(self):
        if not self._machines or (self.has_server and (self.jobs_only or self.rng.random() < 0.7)):
            skew = self.rng.choice(self._skews) if self.has_server else None
            self._machines.append(Machine(self, f"m{len(self._machines)}", skew))
            return self._machines[-1]
        return self.rng.choice(self._machines)

    def journal_time(self):
        return self.clock.now + self.stepped

    def step_soon(self):
        if self.steps:
            self.clock.after(self.rng.choice((0.0, 0.04, 0.04, 0.1, 0.3, 4.0)), self._step, self.steps.pop(0))

    def _step(self, seconds):
        if not self.faults.stopped:
            self.stepped += seconds
            self.tally["step forward" if seconds > 0 else "step back"] += 1
            self.stir("fault: the journal's clock steps by %+g s", seconds)
            self.watch_due()
            if self.has_slow_tools or self.rng.random() < 0.5:
                self.tally["worker started after a step"] += 1
                self._run_a_job()

    def _run_a_job(self):
        job = self._new_process()
        job.spared = True
        job.start(job.sweep())

    def _poll(self, alarm):
        due = self.store.next_due()
        if not (self.jobs_only and alarm == self._alarm and due is not None and due <= self.clock.now):
            return super()._poll(alarm)
        self._alarm = None
        self.tally["job on a new machine"] += 1
        self._run_a_job()
        return self.clock.after(1.0, self.watch_due)

    def written(self, write):
        super().written(write)
        if '"is":"absent"' in (write.events or "") and self._waits < _MOST_WAITS:
            self._waits += 1
            self._stirred = self.clock.now


def _by_probe(spec):
    return spec.do.probe == "bounded" and not spec.do.key_life


def _by_key(spec):
    return spec.do.key_life == KEY_LIFE
