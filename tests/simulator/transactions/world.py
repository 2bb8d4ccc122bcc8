"""One schedule with transactions."""

from functools import lru_cache
from types import SimpleNamespace
from unittest.mock import patch

from saga._admin import verdicts
from saga.stores.fenced_write import HELD_UP
from saga.stores.sessions import SqliteSession

from .. import world
from . import contracts
from .callers import Caller, Enqueued
from .checks import Checks
from .contracts import SqlSpec
from .database import Database, Server
from .process import Process
from .table import Service

_server = lru_cache(maxsize=1)(Server)
_MOST_CALLERS = 9


class World(world.World):
    process_type, service_type, checks_type = Process, Service, Checks

    def __init__(self, *args):
        super().__init__(*args)
        self.database = Database(self, _server(self.store.engine.url))
        self.transactions = []  # the engine's. Left to the collector, one that it forgot would be rolled back

    def draw_specs(self, sharing):
        rng = self.rng
        outside = [spec for spec in super().draw_specs(sharing) if not spec.read_only][: rng.choice((0, 0, 1, 1, 2))]
        specs = [contracts.draw_spec(rng.randrange(contracts.VARIANTS)) for _ in range(rng.randint(1, 3))]
        while all(spec.read_only for spec in specs):
            specs.append(contracts.draw_spec(rng.randrange(contracts.VARIANTS)))
        return specs + outside

    def declare(self, spec):
        return contracts.declare(spec) if isinstance(spec, SqlSpec) else super().declare(spec)

    def draw_callers(self, ids, specs, resources, branching):
        rng, callers = self.rng, {}
        self._resources = resources
        for id in ids[:4]:
            if rng.random() < 0.25:
                callers[id] = Enqueued(self, id, specs, resources, also_run=rng.random() < 0.35)
                for _ in range(rng.choice((1, 1, 2, 3))):
                    callers[id].start_application()
            else:
                callers[id] = Caller(self, id, specs, resources, branching, physical=rng.random() < 0.4)
        return callers

    def enqueue_within(self, call):
        """A transactional function enqueues a call on `call.connection`."""
        id = f"after {call.key}"
        if id not in self.callers and len(self.callers) < _MOST_CALLERS:
            self.callers[id] = Enqueued(self, id, list(self.specs.values()), self._resources)
        if id in self.callers:
            self.tally["enqueue in a transactional call"] += 1
            self.callers[id].add_to(call.connection, call.connection.connection.driver_connection.process)

    def on_commit(self):
        self._find_enqueued()
        self.service.on_commit()
        self.watch_due()

    def _find_enqueued(self):
        """Tell the checks of the sagas whose first row did not come through the store's `write`."""
        query = "SELECT id, uid, state, events FROM saga_sagas JOIN saga_history USING (uid) WHERE seq = 1 ORDER BY id"
        for id, uid, state, events in self.database.query(query):
            if id not in self.states:
                self.isolation.on_arrival(id)
                self.checks.on_request(id, 1, self.callers[id].notes)
                self.written(SimpleNamespace(id=id, uid=uid, epoch=1, state=state, events=events))

    def _write(self, writes):
        """The store's `write`, which like PostgreSQL's passes over a saga whose row is locked."""
        held_up = {write.uid: HELD_UP for write in writes if self.database.holder(write.id)}
        if any(write.id not in self.states for write in writes):
            self._find_enqueued()
        return type(self.store).write(self.store, [it for it in writes if it.uid not in held_up]) | held_up

    def bury(self, process):
        self.database.disconnect(process)
        super().bury(process)

    def give_verdicts(self, sagas):
        """A verdict on one call of a group may settle the others, so a person gives one a saga, and looks again."""
        for saga in sagas:
            if saga.enqueued:  # its preview may have failed before any manager was asked, so the operator approves it
                step = self.callers[saga.id].step
                self.isolation.shown[saga.ops[0].key] = {"tag": step.tag, "resources": step.resources, "needs": None}
        for saga in sagas:
            for leg in list(saga.flags)[:1]:
                if saga.enqueued and leg.op.joined and leg.state == "partial":  # only its owner could have finished it
                    self.checks.waived |= {leg.op.key, leg.op.args["tag"]}
                    yield from self.desk.drive(verdicts.judge(self.desk, leg.key, "waive", "operator", ""))
                else:
                    yield from super().give_verdicts([SimpleNamespace(flags=[leg])])

    def run(self):
        with (
            patch.dict(vars(self.store), user_engine=self.database.engine, write=self._write),
            patch.object(SqliteSession, "isolation", "read committed"),
        ):
            return super().run()
