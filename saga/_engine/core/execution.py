"""An `Execution` is one saga under one lease: its state in memory, ahead of the journal by the unflushed events."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from ..._receipt import Receipt, receipt_of
from ..._rules import fold, masking, planner
from ..._rules.branches import BranchState
from ..._rules.events import Begun, Claimed, JournalEvent, Outcome, Planned
from ..._rules.state import Leg, Op, SagaState
from ..._rules.transitions import SETTLED
from ..._rules.workflows import is_put_off
from ...effects.outcomes import SagaError
from ...stores.clock import Deadline
from ...stores.errors import StoreError
from ...stores.journal import Journal
from ...stores.needs import put_off, unfit
from ...stores.store import Stored
from . import hand_over, logs, routing, stamping
from .base_runtime import BaseRuntime
from .loading import view
from .locks import Locks
from .steps import Flush, Pause, Procedure, Query, Signal, regardless
from .transaction import SagaTransaction
from .variables import SagaVariables
from .worker_slots import Slot

T = TypeVar("T")

INBOX_POLL = 0.25  # seconds between polls of the inbox, while waiting
_QUEUED_PAUSE = 5.0
_ANNOUNCE_AGAIN = 5.0
_LEASE_MARGIN = 0.1  # of the lease: with less left, renew before sending


class LeaseLost(Exception):
    """This execution no longer owns its saga."""


class SagaAborting(Exception):
    """The saga began to abort under a caller who is still in its block."""


class Ownership(Enum):
    OWNED = auto()
    RELEASING = auto()  # it records nothing more, and needs its lease until its locks are released
    RELEASED = auto()
    LOST = auto()  # fenced out or abandoned, so the state in memory may not be the journal's
    READ_ONLY = auto()  # it never had the lease


_OWNED = Ownership.OWNED  # tested for every event, and Python 3.11 is slow to look up an enum's member


def _current_task() -> weakref.ref[asyncio.Task[Any]] | None:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    return weakref.ref(task) if task else None


class Execution:
    def __init__(
        self, runtime: BaseRuntime, saga: SagaState, journal: Journal, variables: SagaVariables | None = None
    ) -> None:
        self.runtime = runtime
        self.saga = saga
        self.journal = journal
        self.variables = variables or runtime.variables.of(saga.uid)
        self.lock = journal.lock
        self.now = runtime.store.now
        self.task = _current_task()  # its caller's, if that is on an event loop
        self.changed = Signal()
        self.ownership = _OWNED
        self.failure: Exception | None = None  # why it was abandoned, if its caller is to be told
        self.unattended = False  # no caller waits on it, and whoever marked it so will release it
        self.found_decided = False  # an earlier owner had asked for the commit or the abort
        self.found_needs: str | None = None  # what its row said when it was claimed
        self.has_unread = False
        self._locks: Locks | None = None
        self.physical: SagaTransaction | None = None  # the saga's one transaction, with physical backout
        self.ahead: Sequence[
            str | None
        ] = ()  # with routes, once the lease is released: the effects of its coming moves
        self.slot: Slot | None = None  # in a worker's pass
        self.tasks = 0  # how many tasks `settle` has in flight
        self.must_flush = 0  # how many events must be durable before anyone acts on them
        self.busy: set[Leg] = set()
        self.values: dict[Leg, Any] = {}  # results as their tools returned them
        self.causes: dict[Leg, BaseException] = {}
        self.deps: list[Any] = []  # empty until built
        self.transactions: list[SagaTransaction] = []  # the heartbeat keeps them alive
        self.branch_waits: list[tuple[BranchState | None, BranchState]] = []

    @property
    def locks(self) -> Locks:
        if self._locks is None:
            with self.lock:
                self._locks = self._locks or Locks(self)
        return self._locks

    @classmethod
    def begin(cls, runtime: BaseRuntime, id: str | None, begun: Begun, planned: Planned | None = None) -> Execution:
        uid = runtime.new_uid()
        execution = cls(
            runtime, SagaState(id or uid, uid), Journal(id or uid, uid, runtime.lease, clock=runtime.store.clock)
        )
        execution.saga.own_from = 0
        execution.record(begun)
        if planned:
            execution.record(planned.copy())
        runtime.live[uid] = execution
        runtime.ensure_heartbeat()
        return execution

    @classmethod
    def take_over(cls, runtime: BaseRuntime, stored: Stored) -> Execution:
        """Continue a saga that was just claimed."""
        saga = fold.replay(stored.id, stored.uid, stored.events)
        journal = Journal(
            stored.id, stored.uid, runtime.lease, stored.epoch, stored.seq, stored.due or 0.0, runtime.store.clock
        )
        journal.write_no = stored.write_no
        execution = cls(runtime, saga, journal)
        execution.found_decided, execution.found_needs, saga.own_from = saga.decided, stored.needs, len(saga.ops)
        execution._apply_inbox(saga.inbox_read, stored.inbox[saga.inbox_read :])
        execution.journal.inbox_checked = execution.now()
        claimed: Claimed = {"e": "claimed", "epoch": stored.epoch}
        execution.record(claimed if stored.lease_expired is None else {**claimed, "lapsed": stored.lease_expired})
        former = runtime.live.get(saga.uid)
        if former and former.owned and former.journal.epoch < stored.epoch:
            former.abandon()  # no heartbeat will reach it now, and its attempts may still be running
        runtime.live[saga.uid] = execution
        runtime.ensure_heartbeat()
        return execution

    @classmethod
    def read_only(cls, runtime: BaseRuntime, stored: Stored) -> Execution:
        journal = Journal(stored.id, stored.uid, runtime.lease)
        execution = cls(runtime, view(stored), journal, SagaVariables(runtime.variables))
        execution.ownership, execution.journal.fenced = Ownership.READ_ONLY, True
        return execution

    @property
    def owned(self) -> bool:
        return self.ownership is _OWNED

    @property
    def lease_lost(self) -> bool:
        return self.ownership is Ownership.LOST

    @property
    def may_record(self) -> bool:
        """The writer's thread sets `fenced`, so that can be true before `ownership` has changed."""
        return self.ownership is _OWNED and not self.journal.fenced

    def check(self) -> None:
        """Raise unless the saga is still ours."""
        if not self.may_record:
            if self.owned:
                self.abandon()
            raise self.failure or LeaseLost()

    def record(self, event: JournalEvent, *, urgent: bool = False) -> None:
        """Apply an event, and queue it for the journal. The next flush or heartbeat writes it."""
        journal, saga = self.journal, self.saga
        with self.lock:
            if not self.may_record:
                self.check()
            if journal.foreseen:
                journal.stamp_as_foreseen(event)
            if "t" not in event:
                stamping.stamp(self, event)
            if self.runtime.telemetry is None:
                fold.apply(saga, event)
            else:
                self.runtime.telemetry._apply(self, event)
            if event["e"] == "called":
                self.variables.capture(saga.ops[-1])
            if note := logs.NOTES.get(event["e"]):
                note(saga, event)
            journal.append(masking.scrubbed(saga, event) if saga.privacy.redactor else event)
            journal.state, journal.needs_attention = saga.state, saga.needs_attention
            if urgent:
                self.must_flush = journal.appended
            self.changed.fire()

    def called_again(self, op: Op) -> None:
        """A call has reached an operation that it did not create, perhaps in another process than the first did."""
        if self.owned:
            self.variables.capture(op)

    def with_variables(self, op: Op | None, procedure: Procedure[T]) -> Procedure[T]:
        """The procedure, with the context variables of an operation's call, or else those of the saga's block."""
        return self.variables.around(self.saga, op, procedure)

    def begin_abort(self, reason: str) -> None:
        """Decide to abort, unless that is done or too late."""
        with self.lock:
            if self.saga.can_abort:
                self.record(planner.moved("aborting", reason))

    def record_outcome(self, leg: Leg, event: Outcome, *, urgent: bool = True) -> bool:
        """Record an outcome. If the saga is no longer ours, queue it as late evidence and return False."""
        with self.lock:
            if self.may_record:
                self.record(event, urgent=urgent)
                return True
            late = event.copy()
            stamping.stamp(self, late)
            self._queue_late_outcomes([late])
            return False

    def _queue_late_outcomes(self, events: list[JournalEvent]) -> None:
        """Of events that will not reach the history, post those that the next owner could not learn again."""
        kept: list[Outcome] = []
        for event in events:
            if event["e"] != "outcome" or "mail" in event or event.get("via") not in (None, "probe"):
                continue
            leg = self.saga.leg_of(event)
            assert leg
            if "attempt" not in event:
                if event["is"] in ("done", "partial") and not leg.op.read_only:
                    kept.append(event)
            elif leg.attempts[event["attempt"] - 1].atomic:
                continue  # it was rolled back, unless its token is in the inbox already
            elif not leg.op.read_only or event["is"] == "pending":
                kept.append({**event, "epoch": self.journal.epoch})
        if kept:
            self.runtime.late.append((self.saga.uid, kept))
            self.runtime.ensure_heartbeat()

    def abandon(self, failure: Exception | None = None) -> None:
        """Stop without releasing the lease. It expires, and outcomes not yet written go to the inbox."""
        with self.lock:
            if not self.lease_lost:
                self.ownership, self.journal.fenced = Ownership.LOST, True
                self.failure = failure
                self._queue_late_outcomes(self.journal.unwritten())
                self._disown_intents()
                self.forget()
                self.changed.fire()

    def _disown_intents(self) -> None:
        """Tell the next owner that the intents which were written ahead were never acted on."""
        for intent in (it for it in self.journal.unfulfilled() if it["e"] == "sent"):
            unsent: Outcome = {
                "e": "outcome",
                "op": intent["op"],
                "attempt": 1,
                "epoch": self.journal.epoch,
                "is": "not_sent",
            }
            unsent |= {"reason": "it was interrupted before it was sent", "t": self.now()}
            self.runtime.late.append((self.saga.uid, [unsent]))
            self.runtime.ensure_heartbeat()

    def abandon_after(self, error: BaseException) -> None:
        """Abandon it for an error that is being raised. Its other callers are told only of the journal's failure."""
        self.abandon(error if isinstance(error, StoreError) else None)

    def collected(self) -> None:
        """Its driver is gone. The collector runs anywhere, so this takes no lock, and the heartbeat abandons it."""
        if self.ownership in (Ownership.OWNED, Ownership.RELEASING):
            self.journal.fenced = True

    def disown_after_fork(self) -> None:
        """In the child. The parent's threads are gone, and may have left the lock held."""
        self.lock = self.journal.lock = threading.RLock()
        self.ownership, self.journal.fenced = Ownership.LOST, True
        self.physical, self.transactions = None, []
        self.failure = SagaError(
            f"saga {self.saga.id!r} belongs to the process that this one was forked from, so nothing was sent or"
            " decided here. Call its effects there, or open another saga"
        )

    def tick(self, now: float) -> bool:
        """One heartbeat. Returns whether the journal must be written: it has events waiting, or its lease is ageing."""
        task = self.task() if self.task and not self.unattended else None
        if task and not task.done() and task.get_loop().is_closed():
            self.collected()
        if self.journal.fenced:
            self.abandon()
        elif self.journal.wants_write(now):
            return True
        elif self.ownership is Ownership.RELEASED:
            self.forget()
        return False

    def forget(self) -> None:
        if self.runtime.telemetry:
            self.runtime.telemetry._ended(self)
        if self.runtime.live.get(self.saga.uid) is self:
            self.runtime.live.pop(self.saga.uid, None)
        if self.lease_lost:  # its calls may never run again, and must not keep others from the head of a line
            for waiter in self.runtime.waiters.of([self.saga.uid]):
                if waiter.wake is self.changed:
                    self.runtime.waiters.remove(waiter)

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
            if journal.wants_write(self.now()):
                yield Flush(journal)
        except StoreError as error:
            self.abandon(error)
        if journal.fenced:
            self.abandon()
            self.check()
        if journal.inbox_size > self.saga.inbox_read:
            self.has_unread = True

    def flush_and_check_lease(self) -> Procedure[None]:
        """Flush, apply any new inbox rows, and return only with enough of the lease left to send."""
        for _ in range(5):
            yield from self.flush()
            if self._locks and self._locks.unfinished:
                yield from self._locks.finish_releases()
            if self.has_unread:
                yield from self.read_inbox()
            if self.saga.abort_reason and not self.saga.decided:
                self.begin_abort(self.saga.abort_reason)
            if self.journal.lease_left(self.now()) > self.runtime.lease * _LEASE_MARGIN:
                return self.check()
        self.abandon(StoreError(f"its writes take longer than the lease of {self.runtime.lease:g} s; raise `lease`"))
        self.check()

    def notify_inbox(self) -> None:
        with self.lock:
            self.has_unread = True
            self.changed.fire()

    @property
    def may_have_unread(self) -> bool:
        """Whether an abort request could be unread in the inbox. A saga that has just checked need not poll."""
        journal = self.journal
        if not (self.runtime.polls_inbox and journal.seq and self.saga.can_abort):
            return False
        is_stale = self.now() - journal.inbox_checked > INBOX_POLL and not self._in_queue
        return journal.inbox_size > self.saga.inbox_read or is_stale

    @property
    def _in_queue(self) -> bool:
        """A burst that waits for transactions must not poll. Each renewal of the lease tells of new inbox rows."""
        return any(tx.is_queued for tx in self.transactions.copy())

    def read_inbox(self) -> Procedure[None]:
        self.has_unread = False
        after, asked = self.saga.inbox_read, self.now()
        rows = yield Query(partial(self.runtime.store.read_inbox, self.saga.uid, after))
        self.journal.inbox_checked = asked
        self._apply_inbox(after, rows)

    def take_token(self, seq: int, events: list[JournalEvent]) -> Procedure[None]:
        """Apply the inbox row that this execution has just committed, after any rows before it."""
        if seq > self.saga.inbox_read + 1:
            yield from self.read_inbox()
        self._apply_inbox(seq - 1, [events])

    def _apply_inbox(self, after: int, rows: list[list[JournalEvent]]) -> None:
        with self.lock:
            for seq, events in enumerate(rows, after + 1):
                if seq > self.saga.inbox_read:
                    self.journal.applied(seq, events)
                    for event in events:
                        taken = event.copy()
                        taken["mail"] = seq
                        self.record(taken)
            self.journal.inbox_read = self.saga.inbox_read

    def deadline(self, seconds: float, since: float | None = None) -> Deadline:
        return Deadline(self.runtime.store.clock, (self.now() if since is None else since) + seconds)

    def pause(self, seen: int, until: float, *, on_others: bool = False) -> Procedure[None]:
        """Wait for a change to the saga, or for an inbox row, but not past `until`."""
        if self.unflushed:
            yield from self.flush()
        seconds = until - self.now()
        if seconds > 0 and not self.has_unread:
            most = _QUEUED_PAUSE if self._in_queue else INBOX_POLL
            yield Pause(min(seconds, most) if self.runtime.polls_inbox else seconds, self.changed, seen, on_others)
        if (
            self.has_unread
            or (seconds >= INBOX_POLL and self.changed.count == seen and not self._in_queue)
            or self.journal.inbox_size > self.saga.inbox_read
        ):
            yield from self.read_inbox()

    def plan(self) -> planner.Agenda:
        """Journal what the planner concludes, and return what it wants done. The caller holds the lock."""
        self.check()
        contracts, checks, workflows = self.runtime.contracts, self.runtime.check_names, self.runtime.workflows
        while (agenda := planner.plan(self.saga, contracts, self.now(), self.busy, checks, workflows)).records:
            for event in agenda.records:
                self.record(event)
        return agenda

    def release_lease(self, suspend: float | None = None) -> Procedure[None]:
        """Release the lease and the locks no longer needed, and store when the saga is next due for a worker.

        Once begun, it is finished even if its caller is interrupted.
        """
        saga = self.saga
        with self.lock:
            self.check()
            times: list[float] = []
            unannounced = self.runtime.on_event is not None and saga.announced < len(saga.news)
            if (
                saga.state not in SETTLED
                or saga.open
                or saga.needs
                or (saga.has_discarded_branches and not saga.backing_out)
            ):
                self.record({"e": "released"} if suspend is None else {"e": "released", "suspend": suspend})
                self.busy = set()
                agenda = self.plan()
                wake = agenda.wake()
                if self.runtime.routes:
                    self.ahead = routing.ahead(self.runtime, saga, agenda, self.now())
                times += [0.0] if saga.needs else [] if wake is None else [wake]
            if self.runtime.on_event and saga.announced < len(saga.news):
                times.append(self.now() + (_ANNOUNCE_AGAIN if unannounced else 0.0))
            due = max(min(times), self.now()) if times else None
            needs = saga.needs or next(iter(self.ahead), None)
            if saga.unfit and due is not None:
                needs, pause = unfit(self.found_needs, self.runtime.token)
                due += pause
            elif needs is None and is_put_off(saga, self.now()):
                needs = put_off(self.found_needs, self.runtime.token)
            if self.slot and self.slot.waits_for and due is not None and not saga.needs:
                due, needs = self.slot.due, self.slot.waits_for
            self.ownership = Ownership.RELEASING
            if not saga.isolation.has_lock_rows:
                self._give_up_lease(due, needs)
            self.changed.fire()
        yield from regardless(partial(self._finish_release, due, needs), LeaseLost)

    def _give_up_lease(self, due: float | None, needs: str | None) -> None:
        with self.lock:
            if self.ownership is Ownership.RELEASING:
                if self.journal.held:
                    self.journal.release_lease(due, needs)
                self.ownership = Ownership.RELEASED

    def _finish_release(self, due: float | None, needs: str | None) -> Procedure[None]:
        saga = self.saga
        try:
            if self.ownership is Ownership.RELEASING:  # under the lease, so if this owner stops, the next one does it
                yield from self.locks.release_locks(lease=None if self.physical else (due, needs))
                self._give_up_lease(due, needs)
            if self.physical:
                yield Query(self.physical.close, in_transaction=True)
            yield from self.flush()
        except Exception as error:
            self.abandon_after(error)
            raise
        self.forget()
        if saga.state in SETTLED:
            self._locks = None  # the two refer to each other, which would leave the saga to the garbage collector
        if due is None and saga.state in SETTLED and not (self.has_unread or saga.needs_attention):
            self.runtime.variables.settled(saga, self.variables)
        if saga.enqueued and saga.awaiting_admission and self._locks and self._locks.far_back:
            yield from hand_over.after_resting(self, self._locks.far_back)
        if due is not None or self.has_unread:
            self.runtime.wake_worker(0.0 if self.has_unread else due or 0.0)

    def receipt(self) -> Receipt:
        with self.lock:
            return receipt_of(self.saga)
