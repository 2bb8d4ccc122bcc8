"""What is asked beyond A1 to A8: true receipts, ordered sends and progress. It never asks the rules."""

import math
import re

from saga._rules.transitions import OPEN, SETTLED

from .callers import Notes

_INTENT = re.compile(r'"e":"sent","op":(\d+)')


def decides_to_commit(write):
    """One write may hold the decision, and an abort that followed it."""
    return write.state in ("committing", "committed") or '"e":"moved","to":"committing"' in (write.events or "")


class Checks:
    def __init__(self, world):
        self.world, self.service, self.ledger = world, world.service, world.service.ledger
        self.violations = []
        self.excusable = []  # seen after the service broke `settles_within`; they stand unless a saga was flagged
        self.requests = {}  # saga -> epoch -> its caller's notes
        self.notes = {}  # saga -> those that its commit was requested with
        self.wanted = {}  # saga -> by tag, what its caller counted on then
        self.failed = {}  # keys whose callers heard that they had no effect
        self.waived = set()
        self.sent = set()
        self.decided = set()  # sagas whose decision to commit is durable

    def require(self, holds, rule, text, *, always=False):
        if not holds:
            self.world.log("VIOLATION %s: %s", rule, text)
            (self.excusable if self.service.bound_broken and not always else self.violations).append((rule, text))

    def _others(self, record):
        return [r for r in self.ledger.values() if r.saga == record.saga and r.kind == "do" and r is not record]

    # As the service sees things happen.

    def on_send(self, record, call):
        state, key, spec = self.world.states.get(record.saga), record.key, record.spec
        first = key not in self.sent
        self.sent.add(key)
        if first:
            self.world.isolation.on_first_send(record, call.attempt)
        if record.kind == "undo":
            return self._on_undo(self.ledger[key.removesuffix("-undo")], call, state, first)
        if record.kind == "do" and spec.waits and not record.irreversible:
            self.require(record.released, "staging", f"{key} went out before the decision to commit")
        if record.irreversible:
            began = self._state_when_sent(record)
            self.require(began in ("open", "committing"), "order", f"{key} is irreversible, and went out while {began}")
        if needs := call.args.get("needs"):
            self.require(self.service.landed(needs.split()[-1]), "order", f"{key} was given a result that never was")
        if first and record.irreversible:
            for other in self._others(record):
                unknown = not other.released and other.landings and not other.heard
                unknown = unknown and (record.released or self.world.callers[record.saga].follows(record, other))
                self.require(not unknown, "order", f"{key} is irreversible, and went out while {other.key} was open")

    def _state_when_sent(self, record):
        return self.world.states.get(record.saga)

    def _on_undo(self, done, call, state, first):
        key = done.key
        self.require(call.result == done.result, "undo", f"the undo of {key} was given {call.result!r}")
        lost = self.world.callers[done.saga].may_have_lost(done.tag)
        self.require(not first or lost or state == "aborting", "undo", f"{key} was undone while its saga was {state}")
        for other in self.service.standing():
            rests = other.saga == done.saga and other.args.get("needs") == done.result and other.spec.undo
            rests = rests and not self.world.callers[done.saga].passes_value(other.tag)
            self.require(not rests or other.key in self.waived, "order", f"{key} was undone before {other.key}")

    # As a caller is told things.

    def on_request(self, id, epoch, notes):
        self.requests.setdefault(id, {})[epoch] = notes
        self.world.callers[id].given_up |= notes.unkept

    def on_value(self, tag, value):
        record = self.ledger.get(value.split()[-1])
        true = record and record.landings and record.fate == "done" and record.tag == tag
        self.require(true, "promise", f"{tag} was confirmed to its caller, and has not happened", always=True)

    def on_failure(self, key):
        self.failed[key] = None

    def on_return(self, id):
        state = self.world.states[id]
        self.require(state == "committed", "promise", f"the block of {id} returned while it was {state}", always=True)

    def on_receipt(self, receipt):
        if receipt and receipt.state in SETTLED:
            state = self.world.states[receipt.id]
            self.require(state == receipt.state, "promise", f"{receipt.id} was said {receipt.state}, and is {state}")

    # As the journal says things.

    def on_write(self, write):
        if write.id not in self.wanted and '"e":"commit_requested"' in (write.events or ""):
            asked = [epoch for epoch in self.requests.get(write.id, ()) if epoch <= write.epoch]
            self.require(asked, "promise", f"{write.id} is to commit, though nobody asked", always=True)
            self.notes[write.id] = self.requests[write.id][max(asked)] if asked else Notes()
            self.wanted[write.id] = self.notes[write.id].wanted
        if decides_to_commit(write) and write.id not in self.decided:
            self.decided.add(write.id)
            self.world.isolation.on_decision(write.id)
        if write.id in self.decided:
            for n in _INTENT.findall(write.events or ""):
                self.world.isolation.on_intent(write.id, n)

    # Once nothing moves any more.

    def at_rest(self, sagas, receipts):
        disputed = any(saga.disputes for saga in sagas)
        if disputed:
            misled = self.service.bound_broken or any(r.fate in ("dropped", "vanished") for r in self.ledger.values())
            self.require(misled, "progress", "an honest service's evidence is held to conflict")
        for key in self.failed:
            self.require(not self.service.landed(key), "promise", f"{key} happened, and its caller heard it failed")
        for saga, receipt in zip(sagas, receipts, strict=True):
            self._receipt_is_true(receipt)
            if saga.state not in SETTLED and not saga.disputes:
                self._rightly_stuck(saga, sagas)
        self.world.ledger.at_rest(receipts)
        self.world.isolation.at_rest()
        if not disputed:
            self.violations += self.excusable

    def _receipt_is_true(self, receipt):
        id, landed = receipt.id, self.service.landed
        standing = [record for record in self.service.standing() if record.saga == id]
        for entry in receipt.operations:
            if entry.state in ("failed", "discarded", "staged"):
                self.require(not landed(entry.key), "promise", f"{entry.key} is {entry.state}, and happened")
            elif entry.state == "compensated":
                self.require(landed(f"{entry.key}-undo"), "promise", f"{entry.key} is compensated, and stands")
                seen = self.ledger[entry.key].spec.open_world
                self.require(seen == (entry in receipt.exposed), "promise", f"`exposed` is wrong about {entry.key}")
        if receipt.state == "committed":
            for record in (record for record in standing if record.tag not in self.wanted[id]):
                lost = self.world.callers[id].may_have_lost(record.tag)
                self.require(lost, "promise", f"{id} did {record.tag}, unknown to its caller")
        elif receipt.state == "aborted":
            named = {entry.key for entry in receipt.residue}
            for key in sorted(named - {record.key for record in standing}):
                excused = key in self.waived or (key in self.ledger and self.ledger[key].landings > 1)
                self.require(excused, "promise", f"{key} is named as residue, and is not there")

    def _rightly_stuck(self, saga, sagas):
        """An unsettled saga is flagged for something that its contracts cannot resolve, or waits for one that is."""
        chain = [saga]
        for waiter in chain:
            unfinished = (it for it in sagas if it.state not in SETTLED or it.disputes)
            chain += [it for it in unfinished if it not in chain and self._waits(waiter, it)]
        flagged = any(map(self._flagged, chain))
        stuck = " and ".join(f"{it.id} stays {it.state}" for it in chain)
        self.require(flagged, "progress", f"{stuck}, and nothing is flagged", always=True)
        if self.world.callers[saga.id].process:
            return  # its caller is being held, and makes no other move meanwhile
        for leg in (leg for op in saga.ops if not (op.joined or op.discarded) for leg in op.legs if not leg.waived):
            if leg.state in OPEN and not self._held_back(saga, leg):
                stuck = leg in saga.flags and not self._resolvable(saga, leg)
                self.require(stuck, "progress", f"{leg.key} stays {leg.state}", always=True)

    def _flagged(self, saga):
        return saga.flags or saga.disputes

    def _held_back(self, saga, leg):
        """An open-world release that has had no effect waits behind one that failed, or is flagged."""
        if not (leg.state == "running" and leg.kind == "do" and leg.op.open_world and saga.state == "committing"):
            return False
        ahead = (it for it in saga.flags if it.state not in OPEN or it.kind == "confirm" or not it.op.open_world)
        return not self.service.landed(leg.key) and any(ahead)

    def _waits(self, saga, other):
        """Whether one saga may have a reason to wait for another."""
        joined = any(op.joined.partition("-")[0] == other.uid for op in saga.joins)
        written = {name for op in other.ops for name in op.writes} | other.isolation.touches
        queues = any(
            {*op.writes, *op.reads} & written or op.business_key in other.business_keys
            for op in saga.awaiting_admission
        )
        read = saga.decided and any(written.intersection(op.reads) for op in saga.ops)
        return joined or queues or read

    def _resolvable(self, saga, leg):
        record = self.ledger.get(leg.key)
        spec = self.world.specs[leg.op.effect]
        terms, fate = getattr(spec, leg.kind), record and record.fate
        if fate == "vanished":
            return False
        if terms.probe == "bounded" or (terms.probe and fate and record.listed):
            return True
        irreversible = leg.kind == "confirm" or (leg.kind == "do" and spec.irreversible)
        backing_out = saga.state == "aborting" or leg.op.in_discarded_branch
        return terms.key_life == math.inf and fate != "dropped" and not (irreversible and backing_out)
