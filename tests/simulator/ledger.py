"""The service's ledger and the callers' notes, put before `saga.testing.anomalies`, which finds A1 to A8.

Times here count events, so that no two are equal. Nothing is taken from the journal but each saga's state and receipt.
"""

import math
from dataclasses import replace
from itertools import count

from saga._rules.transitions import SETTLED
from saga.testing import History, Record, anomalies

from .checks import decides_to_commit


class Ledger:
    def __init__(self, world):
        self.world, self.checks, self.service = world, world.checks, world.service
        self._ticks, self._records = count(), []
        self._decided, self._settled, self._learned = {}, {}, {}
        self._bound_broken = math.inf

    def _add(self, saga, key, action, **fields):
        self._records.append(Record(next(self._ticks), saga, key, action, **fields))

    def _intent(self, record):
        return record.tag

    def _note(self, record, landed):
        spec, needs = record.spec, record.args.get("needs")
        self._add(
            record.saga,
            record.key,
            record.kind,
            landed=landed,
            partial=landed and record.fate == "partial",
            irreversible=record.irreversible,
            hold=bool(spec.confirm),
            resources=tuple(record.writes),
            commutes=spec.commutes,
            uses=needs.split()[-1:] if needs else (),
        )

    def on_send(self, record):
        if record.kind == "undo" and (done := self.service.ledger[record.key.removesuffix("-undo")]).heard:
            self._learned.setdefault(done.key, next(self._ticks))
        self._note(record, landed=False)

    def on_landing(self, record):
        self._note(record, landed=True)
        if record.open_world:
            self._add(record.saga, record.key, "reaction")

    def on_read(self, call, reply):
        self._add(call.saga_id, reply, "read", resources=tuple(call.args["resources"]))

    def on_overdue(self):
        self._bound_broken = min(self._bound_broken, next(self._ticks))

    def on_write(self, write):
        if decides_to_commit(write):
            self._decided.setdefault(write.id, next(self._ticks))
        if write.state in SETTLED:
            self._settled.setdefault(write.id, next(self._ticks))

    def at_rest(self, receipts):
        sent = self.service.ledger
        records = [replace(it, intent=self._intent(sent[it.key])) if it.action == "do" else it for it in self._records]
        for anomaly in anomalies(records, map(self._history, receipts)):
            left_for_good = anomaly.code == "A4" and anomaly.at == math.inf and not self._landed_too_late(anomaly)
            always = anomaly.at < self._bound_broken or (left_for_good and self.service.ledger[anomaly.key].spec.undo)
            self.checks.require(anomaly.admitted, anomaly.code, f"{anomaly.saga}: {anomaly.text}", always=always)

    def _landed_too_late(self, anomaly):
        """A call that had been written off, in a saga that then committed, is left to a person."""
        return anomaly.key in self.checks.failed and self.world.states[anomaly.saga] == "committed"

    def may_be_left(self, record, receipt):
        """Naming an effect as residue excuses it only if no undo could be expected to remove it."""
        if not record.spec.undo or record.key in self.checks.waived:
            return True
        undo = self.service.ledger.get(f"{record.key}-undo")
        if not (undo and receipt.needs_attention and self.service.bound_broken):
            return False
        return record.landings > undo.landings > 0 or (receipt.state == "committed" and not undo.landings)

    def _history(self, receipt):
        id, waived = receipt.id, self.checks.waived
        wanted, notes = self.checks.wanted.get(id, {}), self.checks.notes.get(id)
        effects = [it for it in self.service.ledger.values() if it.saga == id and it.kind == "do"]
        counted_on = {reading.reply for path, reading in notes.reads if notes.kept(path)} if notes else set()
        named = {entry.key for entry in receipt.residue}
        at_once = [it.key for it in effects if not (it.spec.waits or it.released)]
        return History(
            id,
            receipt.state,
            [tag for tag in wanted if tag not in waived],
            discarded=[*(it.key for it in effects if it.tag not in wanted), *self.service.readings.keys() - counted_on],
            decided=self._decided.get(id, math.inf),
            settled=self._settled.get(id),
            learned=self._learned,
            admits={
                "A4": [it.key for it in effects if it.key in named and self.may_be_left(it, receipt)],
                "A5": at_once,
                "A8": at_once,
            },
        )
