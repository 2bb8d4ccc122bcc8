"""One schedule with workflows, and perhaps a rolling deploy."""

from unittest.mock import patch

from saga import workflow
from saga._engine.session import workflows
from saga._rules import workflows as rules
from saga.stores import needs

from .. import people, process, service, world
from .callers import NAME, Caller
from .checks import Checks

_LONGEST_PAUSE = 15.0  # between runs that are put off: the real one would pass for the end of the schedule
_SERVICE_FAULTS = ("not sent", "denied", "lost request", "rejected")


@workflow(name=NAME)
def declared(id: str):
    """Only its signature is used. Each saga has its own function."""


class Process(process.Process):
    def __init__(self, world, name, *, reliable=False):
        super().__init__(world, name, reliable=reliable)
        self.code, self.token = "first" if reliable else world.code_for_a_new_process(), f"<{name}>"
        if self.code != "no workflow":
            self.workflows = {NAME: declared}
        if self.code == "no effect":
            self.contracts = {name: it for name, it in self.contracts.items() if name != world.dropped}
        world.log("%s has the code: %s", name, self.code)

    def run_workflow(self, execution):
        caller = self.world.callers[execution.saga.id]
        self.world.tally["run by a worker"] += 1
        self.world.isolation.on_arrival(caller.id)
        return workflows.for_worker(execution, caller.body, concurrent=caller.concurrent)

    def sweep(self):
        """The other worker looks too, as it would: this one may have to leave a saga to it."""
        yield from super().sweep()
        for other in self.world.processes:
            if other is not self and self.world.deploys:
                other.start(process.Process.sweep(other))


class Service(service.Service):
    def take(self, request, process, answer):
        checks, tally = self.world.checks, self.world.tally
        checks.on_request_to_service(request.call)
        before = [tally[name] for name in _SERVICE_FAULTS]
        super().take(request, process, answer)
        if before != [tally[name] for name in _SERVICE_FAULTS]:
            checks.may_abort.add(request.call.saga_id)


class World(world.World):
    process_type, service_type, checks_type = Process, Service, Checks

    def draw_specs(self, sharing):
        rng, specs = self.rng, super().draw_specs(sharing)
        if rng.random() < 0.4:  # only processes and the database fail
            self.faults.left |= dict.fromkeys((*_SERVICE_FAULTS, "partial", "false success", "vanished"), 0)
            self.faults.level = max(self.faults.level, 0.1)
        self.deploys, self.dropped = rng.random() < 0.5, rng.choice(specs).name
        self._codes = ["first"]  # those of which a new process has one
        self._last_resorts = ["first", "changed"]
        if self.deploys:
            self._codes += rng.choices(("changed", "changed", "no workflow", "no effect"), k=rng.choice((1, 1, 2)))
            for _ in range(rng.randint(1, 4)):
                delay = rng.choice((0.05, 0.1, 0.3, 1.0, 3.0, 8.0, 30.0))
                self.clock.after(delay, self._replace, rng.randrange(2), rng.choice(self._codes))
        return specs

    def draw_callers(self, ids, specs, resources, branching):
        return {id: Caller(self, id, specs, resources) for id in ids[:4]}

    def code_for_a_new_process(self):
        return self.rng.choice(self._codes)

    def _replace(self, n, code):
        """The old process is killed, or it drains first."""
        old = self.processes[n]
        if old.spared:
            return
        self.stir("deploy: %s is replaced", old.name)
        self.tally[f"deploy of code: {code}"] += 1
        codes, self._codes = self._codes, [code]
        if self.rng.random() < 0.5:
            old.dead = True
            self.tally["crash"] += 1
            self.bury(old)
        else:
            old.draining, self.processes[n] = True, self._new_process()
        self._codes = codes
        self.watch_due()

    def bury(self, process):
        if process not in self.processes:  # it was draining
            self.log("%s is killed", process.name)
        else:
            super().bury(process)

    def is_awaited(self, id):
        """Whether some process will take a parked saga when it next looks."""
        (row,) = self.store.side.execute("SELECT needs FROM saga_sagas WHERE id = ? AND due > 0", (id,)).fetchall() or [
            ()
        ]
        return any(row and needs.met(row[0], it.names, it.token) for it in self.processes)

    def lacks_code(self, id):
        """Whether no process may have the code that a saga needs. One of the two versions always fits."""
        running = {it.code for it in self.processes}
        has_changed = any(key[0] == id and run.process.code == "changed" for key, (run, _) in self.checks.runs.items())
        return "first" not in running or (has_changed and "changed" not in running)

    def give_verdicts(self, sagas):
        """For a saga that is parked, the person deploys both versions of the code, or else aborts it."""
        if any(saga.needs for saga in sagas):
            self.deploys = True
            for n, code in enumerate(self._last_resorts):
                if self.processes[n].code != code:
                    self.processes[n].spared = False
                    self._replace(n, code)
        for saga in sagas:
            if saga.unfit and saga.id in self.checks.raced:
                self.callers[saga.id].call_off()
        self.checks.may_abort.update(saga.id for saga in sagas if saga.flags)
        return people.give_verdicts(self, sagas)

    def stir(self, text, *args):
        super().stir(text, *args)
        self.checks.idle.clear()

    def written(self, write):
        super().written(write)
        events = write.events or ""
        self.tally["run that diverged"] += '"e":"stopped","why"' in events
        self.tally["run put off"] += '"e":"stopped","later"' in events
        self.tally["parked"] += '"e":"parked","needs":"' in events
        if '"e":"stopped","later"' in events and '"e":"released"' in events and write.due:
            self.clock.after(write.due - self.clock.now + 0.02, self._sweep)
        if '"e":"denied"' in events or '"e":"expired"' in events:
            self.checks.may_abort.add(write.id)

    def _sweep(self):
        """A run that was put off is taken on time. The slow polls of a quiet world would run them all at once."""
        process = self.any_process()
        process.start(process.sweep())

    def run(self):
        with patch.object(rules, "_LONGEST_PAUSE", _LONGEST_PAUSE):
            return super().run()
