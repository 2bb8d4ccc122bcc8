"""A `Run` is one owner's tenure of one saga: its state in memory, ahead of the journal by what is unflushed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._receipt import Receipt, receipt_of
from .._rules import fold, masking, planner
from .._rules.state import Branch, Event, Leg, SagaState
from .._rules.transitions import SETTLED
from ..stores.errors import StoreError
from ..stores.journal import Journal
from ..stores.store import Stored
from . import logs, routing
from .host import Host, view
from .locking import Locks
from .open_transaction import Open
from .steps import Flush, Pause, Procedure, Query, Signal

MAIL_POLL = 0.25  # seconds between looks at the inbox, while waiting
_ANNOUNCE_AGAIN = 5.0
_LEASE_MARGIN = 0.1  # of the lease: with less left, renew before sending


class Lost(Exception):
    """This run no longer owns its saga."""


class Doomed(Exception):
    """The saga began to abort under a caller who is still in its block."""


class Run:
    closed = False  # released, fenced out or abandoned
    lost = False  # closed without a release, so the state in memory may not be the journal's
    failure: Exception | None = None
    letting_go = False  # closed, and its lease is still needed
    has_mail = False
    _locks: Locks | None = None
    physical: Open | None = None  # the saga's one transaction, with physical backout
    ahead: Sequence[str | None] = ()  # once it is released, where there are routes: the effects of its coming moves
    tasks = 0  # moves that the settling loop has in flight
    must_flush = 0  # how many events must be durable before anyone acts on them

    def __init__(self, host: Host, saga: SagaState, journal: Journal) -> None:
        self.host = host
        self.saga = saga
        self.journal = journal
        self.lock = journal.lock
        self.now = host.store.now
        self.changed = Signal()
        self.busy: set[Leg] = set()
        self.values: dict[Leg, Any] = {}  # results as their tools returned them
        self.causes: dict[Leg, BaseException] = {}
        self.deps: list[Any] = []  # empty until built
        self.transactions: list[Open] = []  # the heartbeat keeps them alive
        self.branch_waits: list[tuple[Branch | None, Branch]] = []

    @property
    def locks(self) -> Locks:
        with self.lock:
            self._locks = self._locks or Locks(self)
            return self._locks

    @classmethod
    def begin(cls, host: Host, id: str | None, begun: Event) -> Run:
        uid = host.new_uid()
        run = cls(host, SagaState(id or uid, uid), Journal(id or uid, uid, host.lease))
        run.record(begun)
        host.live[uid] = run
        host.keep()
        return run

    @classmethod
    def take_over(cls, host: Host, stored: Stored) -> Run:
        """Continue a saga that was just claimed."""
        saga = fold.replay(stored.id, stored.uid, stored.events)
        run = cls(host, saga, Journal(stored.id, stored.uid, host.lease, stored.epoch, stored.seq, stored.due or 0.0))
        run._take_in(saga.read, stored.inbox[saga.read :])
        run.journal.heard = run.now()
        claimed: Event = {"e": "claimed", "epoch": stored.epoch}
        run.record(claimed if stored.lapsed is None else {**claimed, "lapsed": stored.lapsed})
        host.live[saga.uid] = run
        host.keep()
        return run

    @classmethod
    def onlooker(cls, host: Host, stored: Stored) -> Run:
        run = cls(host, view(stored), Journal(stored.id, stored.uid, host.lease))
        run.closed = run.journal.fenced = True
        return run

    def check(self) -> None:
        if self.journal.fenced and not self.closed:
            self.abandon()
        if self.closed:
            raise self.failure or Lost()

    def record(self, event: Event, *, urgent: bool = False) -> None:
        """Apply an event, and queue it for the journal. It rides with the next write, or the keeper's timer."""
        journal, saga = self.journal, self.saga
        with self.lock:
            if self.closed or journal.fenced:
                self.check()
            if "t" not in event:
                event["t"] = self.now()
            if self.host.telemetry is None:
                fold.apply(saga, event)
            else:
                self.host.telemetry._apply(self, event)
            if note := logs.NOTES.get(event["e"]):
                note(saga, event)
            journal.append(masking.scrubbed(saga, event) if saga.echoes else event)
            journal.state, journal.attention = saga.state, saga.needs_attention
            if urgent:
                self.must_flush = journal.appended
            self.changed.fire()

    def doom(self, reason: str) -> None:
        """Decide to abort, unless that is done or too late."""
        with self.lock:
            if self.saga.can_abort:
                self.record(planner.moved("aborting", reason))

    def witness(self, leg: Leg, event: Event, *, urgent: bool = True) -> bool:
        """Record an outcome. If the saga is no longer ours, queue it as late evidence and return False."""
        with self.lock:
            if not (self.closed or self.journal.fenced):
                self.record(event, urgent=urgent)
                return True
            self._salvage([{**event, "t": self.now()}])
            return False

    def _salvage(self, events: list[Event]) -> None:
        kept = []
        for event in events:
            if event["e"] == "outcome" and "mail" not in event and event.get("via", "reply") in ("reply", "probe"):
                op = self.saga.ops[event["op"]]
                if "attempt" in event and op.leg(event.get("leg", "do")).attempts[event["attempt"] - 1].atomic:
                    continue  # it was rolled back, unless its token is in the inbox already
                if "attempt" in event and not (op.read_only and event["is"] != "pending"):
                    kept.append({**event, "epoch": self.journal.epoch})
                elif "attempt" not in event and event["is"] in ("done", "partial") and not op.read_only:
                    kept.append(event)
        if kept:
            self.host.late.append((self.saga.uid, kept))
            self.host.keep()

    def abandon(self, failure: Exception | None = None) -> None:
        """Stop without a release. The lease runs out, and outcomes not yet written go to the inbox."""
        with self.lock:
            if not self.lost:
                self.closed = self.lost = self.journal.fenced = True
                self.failure = failure
                self._salvage(self.journal.unwritten())
                self.forget()
                self.changed.fire()

    def forget(self) -> None:
        if self.host.telemetry:
            self.host.telemetry._ended(self)
        if self.host.live.get(self.saga.uid) is self:
            self.host.live.pop(self.saga.uid, None)

    def free(self, leg: Leg) -> None:
        with self.lock:
            self.busy.discard(leg)
            self.changed.fire()

    @property
    def unflushed(self) -> bool:
        return self.journal.durable < self.must_flush

    def flush(self) -> Procedure[None]:
        journal = self.journal
        try:
            yield Flush(journal)
        except StoreError as error:
            self.abandon(error)
        if journal.fenced:
            self.abandon()
            self.check()
        if journal.mail > self.saga.read:
            self.has_mail = True

    def secure(self) -> Procedure[None]:
        """Flush, take in any mail, and return with the lease in hand."""
        for _ in range(5):
            yield from self.flush()
            if self.has_mail:
                yield from self.read_mail()
            if self.saga.doom and not self.saga.decided:
                self.doom(self.saga.doom)
            if self.journal.until - self.now() > self.host.lease * _LEASE_MARGIN:
                return self.check()
        self.abandon(StoreError(f"its writes take longer than the lease of {self.host.lease:g} s; raise `lease`"))
        self.check()

    def ring(self) -> None:
        with self.lock:
            self.has_mail = True
            self.changed.fire()

    @property
    def may_have_mail(self) -> bool:
        """Whether a request to abort could be waiting unseen. A quick saga has just heard, and need not look."""
        journal = self.journal
        if not (self.host.polls_mail and journal.seq and self.saga.can_abort):
            return False
        return journal.mail > self.saga.read or self.now() - journal.heard > MAIL_POLL

    def read_mail(self) -> Procedure[None]:
        self.has_mail = False
        after, asked = self.saga.read, self.now()
        rows = yield Query(partial(self.host.store.mail, self.saga.uid, after))
        self.journal.heard = asked
        self._take_in(after, rows)

    def take_token(self, seq: int, events: list[Event]) -> Procedure[None]:
        """Take in a row that this run has just put in the inbox."""
        if seq > self.saga.read + 1:
            yield from self.read_mail()
        self._take_in(seq - 1, [events])

    def _take_in(self, after: int, rows: list[list[Event]]) -> None:
        with self.lock:
            for seq, events in enumerate(rows, after + 1):
                if seq > self.saga.read:
                    for event in events:
                        self.record({**event, "mail": seq})
            self.journal.read = self.saga.read

    def pause(self, seen: int, until: float) -> Procedure[None]:
        """Wait for a change to the saga, or for mail, but not past `until`."""
        if self.unflushed:
            yield from self.flush()
        seconds = until - self.now()
        if seconds > 0 and not self.has_mail:
            yield Pause(min(seconds, MAIL_POLL) if self.host.polls_mail else seconds, self.changed, seen)
        if self.has_mail or (seconds >= MAIL_POLL and self.changed.count == seen) or self.journal.mail > self.saga.read:
            yield from self.read_mail()

    def plan(self) -> planner.Plan:
        """Journal what the planner concludes, and return what it wants done. The caller holds the lock."""
        self.check()
        host = self.host
        while (plan := planner.plan(self.saga, host.contracts, self.now(), self.busy, host.check_names)).records:
            for event in plan.records:
                self.record(event)
        return plan

    def release(self, suspend: float | None = None) -> Procedure[None]:
        """Let go of the saga, and say when it next needs a worker."""
        saga = self.saga
        with self.lock:
            self.check()
            times: list[float] = []
            unheard = self.host.on_event is not None and saga.announced < len(saga.news)
            if saga.state not in SETTLED or saga.open or saga.needs or (saga.has_losers and not saga.backing_out):
                self.record({"e": "released"} if suspend is None else {"e": "released", "suspend": suspend})
                self.busy = set()
                plan = self.plan()
                wake = plan.wake()
                if self.host.routes:
                    self.ahead = routing.ahead(self.host, plan, self.now())
                times += [0.0] if saga.needs else [] if wake is None else [wake]
            if self.host.on_event and saga.announced < len(saga.news):
                times.append(self.now() + _ANNOUNCE_AGAIN * unheard)
            due = max(min(times), self.now()) if times else None
            needs = saga.needs or next(iter(self.ahead), None)
            if not saga.has_places:
                self.journal.release(due, needs)
            self.closed, self.letting_go = True, saga.has_places
            self.changed.fire()
        if self.letting_go:  # under the lease, so that if this owner stops, the next one does it
            try:
                yield from self.locks.let_go()
            finally:
                self.letting_go = False
            with self.lock:
                self.journal.release(due, needs)
        if self.physical:
            yield Query(self.physical.close)
        yield from self.flush()
        self.forget()
        if due is not None or self.has_mail:
            self.host.nudge(0.0 if self.has_mail else due or 0.0)

    def receipt(self) -> Receipt:
        with self.lock:
            return receipt_of(self.saga)
