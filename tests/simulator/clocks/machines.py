"""The clocks of a simulated machine, and a store that shows each process its own reading of the journal's."""

from copy import copy
from functools import lru_cache

from sqlalchemy import Double, bindparam, func

from saga.stores import clock

from ..world import WatchedStore


class Machine(clock.Machine):
    """It booted at a time of its own. With no `skew`, its wall clock is the journal's."""

    id = None

    def __init__(self, world, id, skew=None):
        self.world, self.id, self.skew = world, id, skew
        self.booted = world.clock.now - world.rng.uniform(10, 1000)

    def wall(self):
        return self.world.journal_time() if self.skew is None else self.world.clock.now + self.skew

    def steady(self):
        return self.world.clock.now - self.booted


class ClockedStore(WatchedStore):
    """It keeps time as `PostgresStore` does if the world has a server, and otherwise as `SqliteStore` does."""

    @property
    def clock(self):
        return self._process.clock

    @property
    def _process(self):
        task = self.world.clock.task
        return task.process if task else self.world.desk

    def _read_clock(self):
        self._process.read_clock(if_stale=True)

    def _exact_now(self):
        return bindparam("exact_now", callable_=lambda: self.world.journal_time(), type_=Double)

    def at_once(self, now):
        return func.min(now, self._exact_now())

    def write(self, writes):
        kept = super().write(writes)
        if kept:
            self._process.read_clock()
        return kept

    def next_due(self):
        """In true time."""
        due = super().next_due()
        return None if due is None else due - self.world.stepped


@lru_cache(1)
def clocked(store):
    """A view of a store that shares its connections, so that closing the store closes both."""
    if store._writer is None:
        store._open()
    view = copy(store)
    view.__class__ = ClockedStore
    for built_on_a_clock in ("_claims", "_count_post"):
        vars(view).pop(built_on_a_clock, None)
    return view
