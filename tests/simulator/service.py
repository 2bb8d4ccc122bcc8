"""Our stand-in for the outside world, and its ledger: the ground truth.

It keeps every promise of a contract and no other. Without `idempotent`, or once a key has expired, each request that
arrives takes effect again. The one exception is an overdue arrival, which breaks `settles_within` but is answered.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from saga import Absent, Denied, NotSent, Partial, Pending, Rejected

from .contracts import HOLD_LIFE, Spec

TRAVEL = 1.2  # the longest that a request is on its way
LAG = 0.7  # the furthest that a replica is behind; with TRAVEL, less than `settles_within`


@dataclass(eq=False)
class Record:
    """All that happened under one key."""

    key: str
    saga: str
    spec: Spec
    kind: str
    args: dict
    released: bool  # first sent after the decision to commit
    fate: str | None = None  # done, partial, rejected, dropped or vanished; fixed when the first request arrives
    queued: bool = False
    listed: bool = True  # whether a probe can see it
    arrived: float = math.inf
    kept_until: float = 0.0
    decided: float = math.inf
    landings: int = 0
    heard: bool = False  # a reply, a probe, a webhook or a person has said that it landed
    found: tuple | list = ()  # the effects that were standing when it landed

    @property
    def terms(self):
        return getattr(self.spec, self.kind)

    @property
    def tag(self):
        return self.args["tag"]

    @property
    def writes(self):
        return self.args["resources"] if self.spec.writes else ""

    @property
    def irreversible(self):
        return self.kind == "confirm" or (self.kind == "do" and self.spec.irreversible)

    @property
    def open_world(self):
        return self.kind == "do" and self.spec.open_world

    @property
    def result(self):
        return f"result of {self.key}"

    @property
    def outcome(self):
        if not self.landings:
            return Rejected("the service did not do it")
        return Partial(self.result) if self.fate == "partial" else self.result


class Reading(NamedTuple):
    reply: str
    resource: str
    saw: list[Record]  # the writes to it that were standing


class Service:
    def __init__(self, world):
        self.world, self.clock, self.rng, self.faults = world, world.clock, world.rng, world.faults
        self.ledger = {}
        self.readings = {}  # by the reply that carried them
        self.bound_broken = False

    def landed(self, key):
        return key in self.ledger and self.ledger[key].landings > 0

    def standing(self):
        """The effects that happened and were not undone."""
        return [r for r in self.ledger.values() if r.kind == "do" and r.landings and not self.landed(f"{r.key}-undo")]

    def take(self, request, process, answer):
        """Carry a request to the service. `answer` is called once, with a value or an exception."""
        hop = self.rng.uniform(0.002, 0.03)
        if request.asks == "preview":
            self.clock.after(hop, answer, Rejected("no quote") if self.faults.strikes("rejected") else "a quote")
        elif request.asks == "probe":
            self.clock.after(hop, self._probe, request.call.key, answer)
        elif request.spec.read_only:
            travel = self.rng.uniform(hop, TRAVEL) if self.rng.random() < 0.15 else hop
            self.clock.after(travel, self._read, request.call, answer)
        else:
            self._send(request, process, answer, hop)

    def _read(self, call, answer):
        reply, standing = f"reading {len(self.readings)}", self.standing()
        names = call.args["resources"]
        self.readings[reply] = [Reading(reply, it, [r for r in standing if it in r.writes]) for it in names]
        self.world.ledger.on_read(call, reply)
        saw = {reading.resource: [record.key for record in reading.saw] for reading in self.readings[reply]}
        self.world.stir("service: %s, for %s, is %s", reply, call.key, saw)
        delay = self.rng.uniform(0.1, 2) if self.rng.random() < 0.15 else 0.01
        self.clock.after(delay, answer, TimeoutError("no reply") if self.faults.strikes("lost reply") else reply)

    def _send(self, request, process, answer, hop):
        call, after = request.call, self.clock.after
        if call.key not in self.ledger:
            released = call.saga_id in self.world.checks.decided
            self.ledger[call.key] = Record(call.key, call.saga_id, request.spec, request.kind, call.args, released)
        record = self.ledger[call.key]
        self.world.stir("%s sends %s (%s), attempt %s", process.name, call.key, record.tag, call.attempt)
        self.world.checks.on_send(record, call)
        self.world.ledger.on_send(record)
        answer = self.world.isolation.on_request(record, process, answer)
        hears_late = not (process.cancels or process.dead)
        fault = self.faults.first("not sent", "denied", "lost request", "late arrival")
        if fault == "not sent":
            after(hop, answer, NotSent("try again", retry_after=self.rng.choice((None, 1))))
        elif fault == "denied":
            after(hop, answer, Denied("not allowed"))
        elif fault:
            after(hop, answer, ConnectionError("reset"))
            if fault == "late arrival":
                after(self.rng.uniform(hop, TRAVEL), self._arrive, record)
        elif hears_late and record.terms.probe == "bounded" and self.faults.strikes("overdue arrival"):
            process.spared = True
            after(self.rng.uniform(3, 12), self._overdue, record, answer)
        else:
            after(hop, self._exchange, record, answer)

    def _exchange(self, record, answer):
        reply = self._arrive(record)
        fault = self.faults.first("lost reply", "garbled reply", "slow reply")
        reply = {"lost reply": TimeoutError("no reply"), "garbled reply": {"error": 200}}.get(fault, reply)
        self._reply(record, answer, reply, self.rng.uniform(0.6, 6) if fault == "slow reply" else 0.01)

    def _overdue(self, record, answer):
        self.bound_broken = True
        self.world.ledger.on_overdue()
        if record.fate and record.terms.key_life:  # it breaks the probe's bound, and not the key's as well
            record.kept_until = max(record.kept_until, self.clock.now + TRAVEL)
        self._reply(record, answer, self._arrive(record), 0.01)

    def _reply(self, record, answer, reply, delay):
        record.heard |= bool(record.landings) and isinstance(reply, str | Partial)
        self.clock.after(delay, answer, reply)

    def _arrive(self, record):
        now = self.clock.now
        if record.fate is None:
            record.arrived = now
            self._choose_fate(record)
        if now >= record.kept_until:
            record.kept_until = now + record.terms.key_life
            if record.queued:
                self.clock.after(self.rng.uniform(0.1, 8), self._carry_out, record)
            else:
                self._carry_out(record)
        if record.fate == "dropped":
            return record.result
        return Pending("ticket") if record.fate == "vanished" or record.decided > now else record.outcome

    def _choose_fate(self, record):
        strikes, spec = self.faults.strikes, record.spec
        record.queued = strikes("queued")
        hold = self.ledger[record.key.removesuffix("-confirm")]
        expired = record.kind == "confirm" and spec.expires and self.clock.now > hold.decided + HOLD_LIFE
        if expired or strikes("rejected"):
            record.fate, record.listed = "rejected", record.queued or self.rng.random() < 0.5
        elif record.queued and record.terms.probe and strikes("vanished"):
            record.fate, record.listed = "vanished", False
        elif record.kind == "do" and spec.verify and not record.queued and strikes("false success"):
            record.fate, record.listed = "dropped", False
        else:
            record.fate = "partial" if record.kind == "do" and strikes("partial") else "done"

    def _carry_out(self, record):
        record.decided = min(record.decided, self.clock.now)
        self.world.stir("service: %s is %s", record.key, record.fate)
        if record.fate in ("done", "partial"):
            record.landings += 1
            self.world.ledger.on_landing(record)
            self.world.isolation.on_landing(record)
        # A queue with no probe always has a webhook. Others have one now and then: early, late or repeated.
        if record.listed and ((record.queued and not record.terms.probe) or self.rng.random() < 0.04):
            for _ in range(self.rng.choice((1, 1, 2))):
                self.clock.after(self.rng.choice((0.001, 0.5, 6.0)), self.world.webhook, record)

    def _probe(self, key, answer):
        record = self.ledger.get(key)
        if self.faults.strikes("probe error"):
            return self.clock.after(self.rng.choice((0.01, 1.0)), answer, ConnectionError("reset"))
        as_of = self.clock.now - (self.rng.uniform(0, LAG) if self.faults.strikes("lagging read") else 0)
        delay = self.rng.uniform(0.3, 4) if self.faults.strikes("slow reply") else 0.01
        if record is None or not record.listed or as_of < record.arrived:
            self.clock.after(delay, answer, Absent())
        else:
            self._reply(record, answer, Pending("ticket") if as_of < record.decided else record.outcome, delay)
