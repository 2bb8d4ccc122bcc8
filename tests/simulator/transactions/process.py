"""A process whose transactions are on the stand-in."""

from contextvars import copy_context
from functools import cache
from types import SimpleNamespace

from saga import StoreError
from saga._engine.core import slots
from saga.stores.transaction import Transaction

from .. import process

_READS = ("load", "read_inbox")  # the queries that wait for no lock


class Slots(slots.Slots):
    """The real queue, with a limit that SQLite would not be given. It remembers who has asked."""

    def __init__(self, world):
        stand_in = SimpleNamespace(engine=SimpleNamespace(dialect=SimpleNamespace(name="stand-in")))
        super().__init__(stand_in, world.rng.choice((1, 2, 2, 3, 16)))
        self.world, self.requested = world, []
        world.log("a process has %s slots", self.limit)

    def request(self, *args, **kwargs):
        self.requested.append(slot := super().request(*args, **kwargs))
        self.world.tally["wait for a slot"] += not slot.granted
        return slot


def _in_context(context, body):
    try:
        while True:
            yield context.run(next, body)
    except StopIteration:
        return


class Process(process.Process):
    _heartbeat_task = None

    def __init__(self, world, *args, **kwargs):
        super().__init__(world, *args, **kwargs)
        self.slots = Slots(world)

    def start(self, body):
        """As in asyncio, a task has its own copy of the context, by which a nested transaction is recognised."""
        self.world.generators.append(body)
        super().start(_in_context(copy_context(), body))

    def freeze(self):
        self.thaws_at = self.world.clock.now + self.world.rng.choice((4, 8, 20))
        self.world.tally["freeze"] += 1

    def pause_in_application(self, seconds):
        yield from self._point()
        yield seconds

    def _heartbeat(self):
        self._heartbeat_task = self.world.clock.task
        yield from super()._heartbeat()

    def _flush(self, journal):
        """A write that an open transaction holds up is waited for, but not by the heartbeat."""
        world = self.world
        while (yield from super()._flush(journal)) and world.clock.task is not self._heartbeat_task:
            if world.database.holder(journal.id):
                world.tally["journal waits for an application's transaction"] += 1
                yield world.database.until_one_ends()

    def _query(self, fn, *args, **kwargs):
        database, method = self.world.database, getattr(fn, "func", fn)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")

        def run():
            database.client = self
            if not isinstance(owner, Transaction) and name not in (*_READS, "write_all"):
                database.finish_commits()  # it may need a row that one of them has locked
            return fn()

        if not isinstance(owner, Transaction):
            return (yield from super()._query(run, *args, **kwargs))
        self.world.transactions.append(owner)
        if name == "open":
            return (yield from super()._query(run, *args, **kwargs))
        # The other steps of a transaction return their errors, so a real driver never repeats them.
        once = cache(run)
        try:
            return (yield from super()._query(once, *args, **kwargs))
        except StoreError:
            database.disconnect(self)
            return once()
