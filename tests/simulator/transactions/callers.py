"""Callers who may use physical backout, and applications that enqueue a call in a transaction of their own."""

from contextlib import suppress

from sqlalchemy import exc

from saga import Conflict
from saga._engine.session import enqueue

from .. import callers
from ..plans import Step, Stop
from .table import ADD_ROW


class Caller(callers.Caller):
    def __init__(self, world, id, specs, resources, branching, *, physical=False):
        super().__init__(world, id, specs, resources, branching and not physical)
        self.physical, self.gathers = physical, physical and world.rng.random() < 0.25
        if physical:  # which refuses `suspend` and `commit_later`
            self.options["backout"] = "physical"
            self.ending = "commit" if self.ending == "later" else self.ending
            self.plan.items = [
                item for item in self.plan.items if type(item) is Step or (item.dies and not self.gathers)
            ]
            if not self.gathers and world.rng.random() < 0.2:  # it dies with a result that the journal has yet to get
                self.plan.items.insert(1, Stop(dies=True))
            world.log("%s has physical backout: %s, then %s", id, self.plan.items, self.ending)

    def follows(self, record, other):
        return not self.gathers and super().follows(record, other)

    def _run(self, session, path, items, notes):
        return (self._gather if self.gathers else super()._run)(session, path, items, notes)

    def _gather(self, session, path, steps, notes):
        """Make all the calls side by side, so that they have to take turns in the one transaction."""
        self.world.tally["physical calls side by side"] += len(steps) > 1
        yield from self.process.side_by_side([self._call(session, path, step, notes) for step in steps])


class Enqueued(Caller):
    """An id that is enqueued, with the first call of its plan. With `also_run`, a caller runs the plan under it too."""

    def __init__(self, world, id, specs, resources, *, also_run=False):
        self.also_run = also_run
        super().__init__(world, id, [spec for spec in specs if not spec.read_only], resources, False)
        self.step = self.plan.steps[0]
        if not also_run or world.rng.random() < 0.6:
            self.plan.items, self.plan.steps = [self.step], [self.step]
        world.log("%s is for enqueue, with %s; its caller runs %s", id, self.step, also_run and self.plan.items)

    def _launch(self, *args):
        if self.also_run:
            super()._launch(*args)

    @property
    def notes(self):
        """What whoever enqueued it counts on."""
        notes = callers.Notes()
        notes.calls[(), self.step.tag] = self.step
        return notes

    def add_to(self, connection, process):
        """Enqueue it, and add a row of the application's own: the call is to happen if and only if that row commits."""
        world, step = self.world, self.step
        arguments = {"tag": step.tag, "resources": step.resources}
        try:
            receipt = enqueue.one_call(
                process, _without_steps, connection, self.id, {}, world.contracts[step.spec.name], (), arguments
            )
        except Conflict:
            world.log("%s exists, and is not enqueued", self.id)
            world.checks.on_conflict(self.id, connection)
        else:
            (entry,) = receipt.operations
            world.log("%s is enqueued, as %s", self.id, entry.key)
            world.checks.enqueued[entry.key] = self.id
            connection.exec_driver_sql(ADD_ROW, (entry.key, None))

    def start_application(self):
        def start():
            process = self.world.any_process()
            process.start(self._transaction(process))

        self.world.clock.after(self.world.rng.choice((0.0, 0.02, 0.05, 0.3, 1.0, 5.0)), start)

    def _transaction(self, process):
        world, rng, database = self.world, self.world.rng, self.world.database
        ending = rng.choice((*["commits"] * 5, "rolls back", "rolls back to a savepoint", "dies"))
        database.client = process
        # An application whose connection fails gives up, and does not know whether it committed.
        with suppress(exc.DBAPIError), database.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN; SAVEPOINT order")
            for _ in range(rng.choice((1, 1, 1, 1, 2))):
                while database.holder(self.id, besides=connection.connection.driver_connection):
                    world.tally["enqueue waits for another"] += 1
                    yield database.until_one_ends()
                self.add_to(connection, process)
                yield from process.pause_in_application(rng.choice((0.001, 0.001, 0.2, 2.0, 5.0)))
            world.tally[f"application {ending}"] += 1
            if ending == "dies" and not (process.spared or world.faults.stopped):
                world.tally["crash"] += 1
                process.die()
            if ending == "rolls back to a savepoint":
                connection.exec_driver_sql("ROLLBACK TO order")
            if ending != "rolls back":
                connection.commit()


def _without_steps(procedure):
    try:
        step = next(procedure)
    except StopIteration as stop:
        return stop.value
    raise AssertionError(f"these contracts give `enqueue` no reason to ask for {step}")
