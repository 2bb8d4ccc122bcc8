"""What transactions promise beyond the plain checks. It goes by the application's table, and never asks the rules."""

from dataclasses import replace

from .. import checks
from .contracts import SqlSpec


class Checks(checks.Checks):
    def __init__(self, world):
        super().__init__(world)
        self.enqueued = {}  # key -> saga, for each receipt that `enqueue` gave

    def _ordered(self, key):
        """Whether the transaction that enqueued a call has committed."""
        return bool(self.world.database.query("SELECT 1 FROM app_rows WHERE key = ? AND attempt IS NULL", key))

    def _is_provisional(self, value):
        """With physical backout, a result is known before its row commits."""
        call = self.service.results.get(value)
        return call and self.world.callers[call.saga_id].physical and not self.service.landed(call.key)

    def on_send(self, record, call):
        if record.key in self.enqueued:
            self.require(self._ordered(record.key), "enqueue", f"{record.key} went out, and its order is not committed")
        if self._is_provisional(call.args.get("needs")):
            call = replace(call, args={**call.args, "needs": None})  # `_rests_on_rows` checks it
        super().on_send(record, call)

    def _state_when_sent(self, record):
        """A row is seen when it commits, but its attempt went out when its function began."""
        return self.service.began_while.get(record.key) or super()._state_when_sent(record)

    def on_conflict(self, id, connection):
        self.world.tally["enqueue of an id that exists"] += 1
        exists = connection.exec_driver_sql("SELECT 1 FROM saga_sagas WHERE id = ?", (id,)).all()
        self.require(exists, "enqueue", f"{id} was refused, and does not exist", always=True)

    def on_value(self, tag, value):
        if not (self._is_provisional(value) and self.service.results[value].args["tag"] == tag):
            super().on_value(tag, value)

    def on_write(self, write):
        if write.id in self.service.sealed:
            aborts = write.state in ("aborting", "aborted")
            self.require(not aborts, "physical", f"{write.id} aborts, and its transaction has committed", always=True)
        super().on_write(write)

    def at_rest(self, sagas, receipts):
        self._nothing_left_open(sagas)
        self._enqueued_if_ordered(receipts)
        for receipt in receipts:
            self._all_or_none(receipt.id)
            if receipt.state == "committed":
                self._rests_on_rows(receipt.id)
        super().at_rest(sagas, [self._with_rollbacks(receipt) for receipt in receipts])

    def _nothing_left_open(self, sagas):
        """Only a caller with physical backout, held up by a saga that needs a person, still has one of each."""
        world = self.world
        waiting = [it.process for it in world.callers.values() if it.physical and any(saga.flags for saga in sagas)]
        for process in world.processes:
            transactions = [it.number for it in world.database.open if it.process is process]
            places = [slot for slot in process.slots.requested if slot.holder]
            allowed = waiting.count(process)
            self.require(len(transactions) <= allowed, "left open", f"transactions {transactions} never end")
            self.require(len(places) <= allowed, "queue", f"{process.name} keeps {len(places)} places in its queue")

    def _enqueued_if_ordered(self, receipts):
        states = {entry.key: receipt.state for receipt in receipts for entry in receipt.operations}
        for key, id in self.enqueued.items():
            if self._ordered(key):
                self.require(key in states, "enqueue", f"the order of {key} is committed, and {id} has no such call")
                aborts = states.get(key) in ("aborting", "aborted") and not self.world.tally["denial"]
                self.require(not aborts, "enqueue", f"{id} aborts, and the transaction that enqueued it has committed")
            else:
                self.require(key not in states, "enqueue", f"{id} has {key}, whose order is not committed")

    def _rests_on_rows(self, id):
        for record in self.service.standing():
            if record.saga == id and record.tag in self.wanted[id]:
                lost = self._is_provisional(record.args.get("needs"))
                self.require(not lost, "A6", f"{id} is committed, and {record.key} used a result that was rolled back")

    def _all_or_none(self, id):
        """If a plan has only plain transactional calls, nothing can come between its releases."""
        specs = [step.spec for step in self.world.callers[id].plan.steps]
        if (
            all(isinstance(spec, SqlSpec) and not spec.confirm for spec in specs)
            and not self.world.callers[id].physical
        ):
            released = [it.key for it in self.ledger.values() if it.saga == id and it.kind == "do" and it.released]
            commits = {self.service.commits[key] for key in released}
            self.require(len(commits) < 2, "group", f"{', '.join(released)} did not commit together")

    def _with_rollbacks(self, receipt):
        """A call that was rolled back with its saga's transaction reads `compensated`. It has no undo, and no row."""
        if not self.world.callers[receipt.id].physical:
            return receipt
        entries = list(receipt.operations)
        for n, entry in enumerate(entries):
            is_sql = isinstance(self.world.specs[entry.effect], SqlSpec)
            if is_sql and entry.state == "compensated" and not self.service.landed(f"{entry.key}-undo"):
                self.world.tally["call rolled back with its saga"] += 1
                entries[n] = replace(entry, state="discarded")
        return replace(receipt, operations=entries)
