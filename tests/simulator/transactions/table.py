"""The application's table, which has no unique column. Each row that commits is a landing in the service's ledger."""

from types import SimpleNamespace

from saga import NotSent, Rejected

from .. import service
from .contracts import SqlSpec

ADD_ROW = "INSERT INTO app_rows (key, attempt) VALUES (?, ?)"


class Service(service.Service):
    def __init__(self, world):
        super().__init__(world)
        self.attempts = []  # each run of a transactional function, by the number in its row
        self.results = {}  # what those functions have returned -> their calls
        self.commits = {}  # key -> the number of the commit that its row came with
        self.began_while = {}  # key -> the state of its saga when its last attempt ran
        self.sealed = set()  # sagas with physical backout whose transaction has committed
        self._last_row = 0

    def write_row(self, request):
        """The SQL of every transactional function. That of a read or a preview must never commit."""
        world, call = self.world, request.call
        world.stir("%s of %s (%s) runs its SQL, attempt %s", request.asks, call.key, call.args["tag"], call.attempt)
        self.attempts.append(request)
        call.connection.exec_driver_sql(ADD_ROW, (call.key, len(self.attempts) - 1))
        if request.asks != "send":
            return
        self.began_while[call.key] = world.states.get(call.saga_id)
        used = self.results.get(call.args.get("needs"))
        if request.kind == "do" and used and used.saga_id == call.saga_id:
            seen = call.connection.exec_driver_sql("SELECT 1 FROM app_rows WHERE key = ?", (used.key,)).all()
            world.checks.require(seen, "visible", f"{call.key} has the result of {used.key}, and cannot see its row")
            world.tally["use of a row that is not committed"] += not self.landed(used.key)
        if self.rng.random() < 0.08:
            world.enqueue_within(call)

    def take(self, request, process, answer):
        if not isinstance(request.spec, SqlSpec):
            return super().take(request, process, answer)
        if self.world.database.strikes("freeze inside a transaction"):
            process.freeze()
        if self.world.database.strikes("function that fails"):
            reply = self.rng.choice((ValueError("a bug"), Rejected("no funds"), NotSent("try again"), {"not": "text"}))
        elif request.asks == "read":
            reply = f"reading {len(self.readings)}"
            self.readings[reply] = []
        else:
            reply = f"result of {request.call.key}"
            if request.asks == "send":
                self.results[reply] = request.call
        self.clock.after(self.rng.choice((*[0.01] * 8, 0.4, 4.0)), answer, reply)

    def on_commit(self):
        query = "SELECT id, attempt FROM app_rows WHERE id > ? AND attempt IS NOT NULL ORDER BY id"
        rows, commit = self.world.database.query(query, self._last_row), next(self.world.serial)
        requests = [self.attempts[attempt] for _, attempt in rows]
        self._last_row = rows[-1][0] if rows else self._last_row
        physical = bool(requests) and self._seals(requests[0].call.saga_id)
        self.world.tally["physical commit" if physical else "commit of a group"] += len(requests) > (not physical)
        for request in requests:
            self.commits[request.call.key] = commit
            self._land(request, physical)

    def _seals(self, id):
        """With physical backout, the first rows to commit are the decision, and the point of no return."""
        world = self.world
        if not world.callers[id].physical or id in world.checks.decided:
            return False
        world.checks.require(id in world.checks.wanted, "physical", f"rows of {id} committed, though nobody asked")
        if id not in world.checks.wanted:
            return False
        self.sealed.add(id)
        decision = SimpleNamespace(id=id, state="committing", events=None)
        world.checks.on_write(decision)
        world.ledger.on_write(decision)
        return True

    def _land(self, request, physical):
        world, call, key = self.world, request.call, request.call.key
        world.stir("table: a row of %s (%s) is committed", key, call.args["tag"])
        if request.asks != "send":
            return world.checks.require(False, "dry run", f"the {request.asks} of {key} left a row")
        if request.kind != "do" and not self.landed(key.rpartition("-")[0]):
            return world.checks.require(False, "A3", f"{key} has a row, and what it follows has none")
        spec, released = (
            request.spec._replace(undo=None) if physical else request.spec,
            call.saga_id in world.checks.decided,
        )
        record = service.Record(key, call.saga_id, spec, request.kind, call.args, released, "done", heard=True)
        record = self.ledger.setdefault(key, record)
        how = "physical" if physical else "released" if released else "at once"
        world.tally[f"transactional {how if request.kind == 'do' else request.kind}"] += 1
        world.checks.on_send(record, call)
        world.ledger.on_send(record)
        record.landings += 1
        world.ledger.on_landing(record)
        world.isolation.on_landing(record)
