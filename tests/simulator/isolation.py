"""What isolation asks beyond A6 to A8: a serial order, no lost update or write skew, turns, releases, and approvals."""

from collections import defaultdict
from functools import wraps
from graphlib import CycleError, TopologicalSorter
from itertools import combinations

from saga._rules.transitions import SETTLED

from .plans import side_by_side

_DELAYS = ("freeze", "failed write", "lost commit reply")  # faults that put time between a look at a clock and a send
_SHORTEST_WAIT = 0.4  # seconds for which any request is waited for, unless its caller is interrupted


def conflict(one, other):
    commute = one.spec.commutes and one.spec.commutes == other.spec.commutes
    return not commute and not set(one.writes).isdisjoint(other.writes)


def _class_of(record):
    return record.kind, record.irreversible, record.open_world


class Isolation:
    def __init__(self, world):
        self.world, self.service, self.ledger = world, world.service, world.service.ledger
        self.checks, self.require = world.checks, world.checks.require
        self.landings = []  # effects and confirms, in the order in which they happened
        self.touching = {}  # saga -> what it said that it would touch, once its block has begun
        self.behind = {}  # saga -> those that were touching something before it arrived
        self.approved = {}  # key -> until when
        self.unfinished = {}  # (saga, operation number) -> the releases not done when its first intent was written
        self.intended = {}  # likewise: when that was
        self.shown = {}  # key -> the arguments that its approver saw
        self.awaited = {}  # each release that has had no answer yet -> its sender, when it went, the interrupts so far
        self.released = defaultdict(set)  # saga -> the results of the releases that it has sent to the service

    def _past_return(self, id):
        return any(record.saga == id and record.released and record.irreversible for record in self.landings)

    def _final(self, id):
        """Whether nothing more of a saga can be undone."""
        return self.world.states[id] in SETTLED or self._past_return(id)

    # As callers come and go.

    def on_arrival(self, id):
        self.behind.setdefault(id, dict(self.touching))

    def on_entry(self, id, touches):
        self.touching[id] = touches

    # As the service sees things happen.

    def on_request(self, record, process, answer):
        """Returns `answer`, made to note that the request is no longer awaited."""
        if not record.released or self.world.states[record.saga] != "committing":
            return answer
        now, interrupts = self.world.clock.now, self.world.tally["interrupt"]
        for other, (sender, sent, earlier) in self.awaited.items():
            is_awaited = sender is process and now < sent + _SHORTEST_WAIT and earlier == interrupts
            if is_awaited and other.saga == record.saga and other is not record:
                self._may_overlap(other, record)
        self.awaited[record] = process, now, interrupts
        self.released[record.saga].add(record.result)

        @wraps(answer)
        def answered(reply):
            self.awaited.pop(record, None)
            answer(reply)

        return answered

    def _may_overlap(self, one, other):
        self.world.tally["releases side by side"] += 1
        both = f"{one.key} and {other.key} were sent side by side"
        apart = one.writes and other.writes and set(one.writes).isdisjoint(other.writes)
        self.require(apart, "overlap", f"{both}, and do not name separate resources")
        self.require(_class_of(one) == _class_of(other), "overlap", f"{both}, and are of two classes")
        self.require(self._past_return(one.saga), "overlap", f"{both}, before the point of no return")
        for record in (one, other):
            waited = record.args.get("needs") in self.released[record.saga]
            self.require(not waited, "overlap", f"{both}, and {record.key} uses another release's result")

    def on_first_send(self, record, attempt):
        if record.kind == "undo":
            return
        key, id = record.key, record.saga
        if record.kind == "do" and record.spec.approval:
            until, late = self.approved.get(key), any(self.world.tally[name] for name in _DELAYS)
            # A first attempt that died with its process is in doubt, and is resolved even after the approval expires.
            began = self.intended.get((id, key.rpartition("-")[2])) if attempt > 1 else None
            in_time = until and (late or (began or self.world.clock.now) < until + 0.1)
            self.require(in_time, "approval", f"{key} has no approval")
            self.require(self.shown.get(key) == record.args, "approval", f"{key} is not what its approver saw")
        if record.kind == "do":
            for other, touches in self.behind[id].items():
                overtakes = self.world.states[other] == "open" and set(touches) & set(record.writes)
                self.require(not overtakes, "lock order", f"{key} overtook {other}, which had said it would touch that")
        if record.released:
            self.require(
                record.tag in self.checks.wanted[id], "discarded", f"{key} was released, and is not in the plan"
            )
            self._open_world_is_last(record, attempt)

    def _releases(self, id):
        sent = (it for it in self.ledger.values() if it.saga == id and it.released)
        return [it for it in sent if it.kind != "undo" and it.tag not in self.checks.waived]

    def _not_done(self, id):
        return [it for it in self._releases(id) if not (it.open_world or (it.landings and it.fate == "done"))]

    def _open_world_is_last(self, record, attempt):
        """An attempt that died with its process is as good as a lost request, so it counts from its intent."""
        if record.open_world:
            ahead = self._not_done(record.saga)
            if attempt > 1:
                ahead = self.unfinished.get((record.saga, record.key.rpartition("-")[2]), ahead)
            for other in ahead:
                self.require(False, "release", f"{record.key} was seen before {other.key} was done")
        elif record.tag not in self._after_open_world(record.saga):
            for other in self._releases(record.saga):
                self.require(not other.open_world, "release", f"{other.key} was seen before {record.key} was tried")

    def _after_open_world(self, id):
        """The tags that may have to wait for an open-world step, through results or resources."""
        steps = self.world.callers[id].plan.steps
        found = [step for step in steps if step.spec.open_world]
        for earlier in found:
            named = set(earlier.resources) if earlier.spec.writes or earlier.spec.read_only else set()
            for step in steps:
                shares = (step.spec.writes or step.spec.read_only) and named.intersection(step.resources)
                if step not in found and (shares or step.uses == earlier.tag):
                    found.append(step)
        return {step.tag for step in found}

    def on_landing(self, record):
        if record.kind == "undo":
            return
        record.found = [other for other in self.service.standing() if other is not record]
        for other in record.found:
            if other.saga != record.saga and conflict(record, other):
                self.world.tally["write after another saga's"] += 1
            elif other.saga != record.saga and set(record.writes) & set(other.writes):
                self.world.tally["writes that commute, at once"] += not self._final(other.saga)
        self.landings.append(record)

    # As the journal says things.

    def on_intent(self, id, n):
        if (id, n) not in self.unfinished:
            self.unfinished[id, n], self.intended[id, n] = self._not_done(id), self.world.clock.now

    def on_decision(self, id):
        for path, reading in (notes := self.checks.notes[id]).reads:
            for other in reading.saw if notes.kept(path) else ():
                waited = other.saga == id or self._final(other.saga)
                self.require(waited, "early commit", f"{id} read {other.key}, which may yet be undone")

    # Once nothing moves any more.

    def at_rest(self):
        states = self.world.states
        committed = [id for id, state in states.items() if state == "committed"]
        self._serial_order(committed)
        self._no_write_skew(committed)
        for id in committed:
            self._no_lost_update(id, self.checks.notes[id])
        for id, _, mode, _ in self.world.store.lock_rows():
            left = states.get(id, "aborted") in SETTLED
            self.require(not left, "locks", f"{id} is settled, and keeps a lock to {mode}", always=True)

    def _kept(self, id):
        return [it for it in self.service.standing() if it.saga == id and it.tag in self.checks.wanted[id]]

    def _serial_order(self, committed):
        order, kept = TopologicalSorter(), {record.key for id in committed for record in self._kept(id)}
        landings = [it for it in self.landings if it.key.removesuffix("-confirm") in kept]
        for earlier, later in combinations(landings, 2):
            if earlier.saga != later.saga and conflict(earlier, later):
                order.add(later.saga, earlier.saga)
        try:
            order.prepare()
        except CycleError as error:
            self.require(False, "serial order", f"the committed writes have none: {' before '.join(error.args[1])}")

    def _no_write_skew(self, committed):
        """A saga comes before those whose writes its last read of a resource did not see."""
        order = TopologicalSorter()
        for id in committed:
            notes = self.checks.notes[id]
            last = {reading.resource: reading for path, reading in notes.reads if notes.kept(path)}
            for record in (it for other in committed if other != id for it in self._kept(other)):
                if any(name in last and record not in last[name].saw for name in record.writes):
                    self.world.tally["read that missed a write"] += 1
                    order.add(record.saga, id)
        try:
            order.prepare()
        except CycleError as error:
            self.require(False, "write skew", f"each missed a write of the next: {', '.join(error.args[1])}")

    def _no_lost_update(self, id, notes):
        records = {record.tag: record for record in self._kept(id)}
        for path, tag, read_in, reading in notes.bases:
            if notes.kept(path) and notes.kept(read_in) and tag in records:
                self.world.tally["update of what was read"] += 1
                for other in records[tag].found:
                    scopes = [at for at, its_tag in notes.calls if its_tag == other.tag]
                    rival = scopes and all(side_by_side(read_in, at) and side_by_side(path, at) for at in scopes)
                    rival = rival and not other.released  # no read can see what is staged
                    missed = (other.saga != id or rival) and reading.resource in other.writes
                    missed = missed and other not in reading.saw
                    self.require(not missed, "lost update", f"{records[tag].key} overwrote {other.key}, unread")
