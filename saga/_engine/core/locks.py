"""An execution's lock rows: requesting them and releasing them. `lock_waits.py` waits for them."""

from __future__ import annotations

import hashlib
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..._rules import isolation, write_skew
from ..._rules.events import Overwritten
from ..._rules.isolation import AWAIT, READ, WRITE, LockRequest
from ..._rules.state import Op
from ..._rules.transitions import SETTLED
from ...effects.values import canonical
from ...stores import lock_queue
from ...stores.if_free import READERS, IfFree, Row
from ...stores.lock_queue import LockRow
from . import deadlocks, hand_over, lock_waits
from .deadlocks import Deadlock as Deadlock
from .lock_waits import by_queue
from .steps import Procedure, Query, Signal

if TYPE_CHECKING:
    from .execution import Execution

APPROVALS = "approval:"  # a saga that wants approval is found by its lock row in a queue of its own, with this prefix
_DECIDED = ("committing", "committed")


class _Release(NamedTuple):
    work: IfFree
    needed: set[LockRequest]
    notices: dict[str, Overwritten]
    reads: set[str]  # the queues of what a decided saga has read
    everything: bool
    additions: int


class Locks:
    """What an execution knows of its lock rows. A saga that names no resource never has one of these."""

    def __init__(self, execution: Execution) -> None:
        self.execution, self.store = execution, execution.runtime.store
        self.granted: set[LockRequest] = set()
        self.for_approval = APPROVALS + execution.saga.uid, "wanted"
        self.awaiting: Counter[str] = Counter()  # the uids that it waits for, other than in a queue
        self.declared: set[str] = set()  # those of them for which it has a row
        self.released_at = 0.0
        self.unlocked = Signal()  # fires when it has released locks
        self.unfinished: list[_Release] = []  # those that were left to the next write
        self._queues: dict[str, str] = {}
        self._waiting: set[LockRequest] = set()  # requests whose lock rows are marked `waiting`
        self._serial = threading.Lock()  # a query keeps running after its caller is cancelled
        self._journaled = False  # the journal says that there may be rows, so any later owner removes them
        self._kept: set[Row] | None = None  # it has no other rows
        self._additions = 0  # counts the times at which it may have got more
        self.far_back: hand_over.FarBack | None = None  # where a call last gave up
        self._queued = self._inherited()  # the rows that may not have been granted at once

    def _inherited(self) -> set[Row]:
        saga = self.execution.saga
        if saga.epoch == 1 or not saga.isolation.has_lock_rows:
            return set()
        requests = {it for op in saga.ops for it in op.lock_requests} | {(it, WRITE) for it in saga.isolation.touches}
        return {(self.queue(name), mode) for name, mode in requests}

    def queue(self, name: str) -> str:
        if name not in self._queues:
            self._queues[name] = hashlib.sha256(canonical([self.execution.saga.scope, name]).encode()).hexdigest()[:40]
        return self._queues[name]

    def _note_rows(self) -> None:
        """The caller holds the lock, and is about to add rows."""
        if not self.execution.saga.isolation.has_lock_rows:
            self.execution.record({"e": "queued"})
        self._kept, self._additions = None, self._additions + 1

    def attach(self, work: IfFree) -> IfFree:
        """Have the next write do this, unless rows cannot be added just now. The caller holds the lock."""
        if work.add:
            if self._serial.locked() or self.execution.saga.state in SETTLED:  # a query may be deleting rows
                return work
            self._note_rows()
        self.execution.check()
        return self.execution.journal.attach(work)

    def answer(self, work: IfFree) -> Procedure[bool]:
        """Whether attached work was done. If so, the inbox has been read up to that moment."""
        execution = self.execution
        yield from execution.flush()
        self._journaled |= bool(work.add) and work.done
        if work.done and execution.journal.inbox_size > execution.saga.inbox_read:
            yield from execution.read_inbox()
        return work.done

    def if_free(self, work: IfFree) -> Procedure[bool]:
        with self.execution.lock:
            work = self.attach(work)
        return self.answer(work)

    def wanting(self, requests: Iterable[LockRequest]) -> IfFree:
        rows = {(self.queue(name), mode) for name, mode in requests}
        return IfFree(looks=rows, add=rows.copy())

    def join(
        self, rows: Collection[Row], *, waiting: bool = False, also: Iterable[str] = ()
    ) -> Procedure[list[LockRow]]:
        """Take a place in these queues, whoever is there."""
        execution = self.execution
        with execution.lock:
            self._note_rows()
            self._queued |= {it for it in rows if not it[1].startswith(READ) and it[1] != AWAIT} - {self.for_approval}
        if not self._journaled or execution.journal.has_attached:
            yield from execution.flush()
            self._journaled = True

        def join() -> list[LockRow] | None:
            with self._serial:
                self._kept, self._additions = None, self._additions + 1
                if not execution.owned:
                    return None  # it began too late, and nobody would remove its rows
                return lock_queue.join(self.store, execution.saga.uid, execution.journal.epoch, rows, waiting, also)

        found: list[LockRow] | None = yield Query(join)
        if found is None and execution.owned and execution.saga.state not in SETTLED:
            execution.abandon()
        execution.check()
        return found or []

    def request(self, requests: Iterable[LockRequest], *, waiting: bool = False) -> Procedure[list[LockRow]]:
        return self.join({(self.queue(name), mode) for name, mode in requests}, waiting=waiting)

    def request_ahead(self, requests: set[LockRequest]) -> Procedure[set[LockRequest]]:
        """Queue for locks that no call waits for yet. Returns those that are granted at once."""
        if (yield from self.if_free(self.wanting(requests))):
            return requests
        uid, queues = self.execution.saga.uid, by_queue((yield from self.request(requests)))
        return {it for it in requests if lock_waits.is_granted(uid, it[1], queues.get(self.queue(it[0]), []))}

    def request_declared(self) -> Procedure[None]:
        """Request the saga's declared resources now. Later calls need no round trip for those granted at once."""
        granted = yield from self.request_ahead({(name, WRITE) for name in self.execution.saga.isolation.touches})
        self.granted |= granted

    def catch_up(self, found: list[LockRow]) -> Procedure[None]:
        """Read the inbox, if these lock rows show that it has unread rows."""
        saga = self.execution.saga
        if any(row.uid == saga.uid and row.mail > saga.inbox_read for row in found):
            yield from self.execution.read_inbox()

    def acquire(self, op: Op, wait: float) -> Procedure[None]:
        """Wait until every lock that an operation needs is granted. Raises `Busy` after `wait` seconds."""
        execution, saga = self.execution, self.execution.saga
        with execution.lock:
            requests = isolation.locks_needed(saga, op) - self.granted
            self._waiting |= requests
        if not requests:
            return
        found = yield from self.request(requests, waiting=True)
        if (yield from lock_waits.until_granted(execution, op, requests, found, wait)):
            with execution.lock:
                if not op.discarded:
                    self.granted |= requests
                    self._waiting -= requests

    @contextmanager
    def waiting_for(self, uid: str) -> Iterator[None]:
        self.awaiting[uid] += 1
        try:
            yield
        finally:
            self.awaiting -= Counter([uid])

    def declare_waits(self, uids: Iterable[str]) -> Procedure[None]:
        """Add waits for whole sagas, not for resources, to the wait-for graph, and check for a deadlock."""
        if new := set(uids) - self.declared:
            yield from self.join({(uid, AWAIT) for uid in new}, waiting=True)
            self.declared |= new
        yield from self.find_deadlock()

    def find_deadlock(self) -> Procedure[None]:
        return deadlocks.find(self.execution)

    def _needed(self) -> set[LockRequest]:
        saga = self.execution.saga
        needed = isolation.needed(saga)
        if saga.state == "open":
            needed |= {(uid, AWAIT) for uid in self.awaiting}
        return needed

    def _rows(self, requests: set[LockRequest]) -> set[Row]:
        rows = {(name if mode == AWAIT else self.queue(name), mode) for name, mode in requests}
        return rows | {self.for_approval} if self.execution.saga.state == "open" else rows

    def _keep_only(self, needed: set[LockRequest]) -> None:
        self.granted &= needed
        self.declared = {uid for uid in self.declared if (uid, AWAIT) in needed}

    def release_freed(self) -> Procedure[None]:
        """Release what only discarded branches needed. With nobody else about, the saga's size is no cost."""
        execution = self.execution
        with execution.lock:
            work = IfFree()
            if not (self._waiting or self.declared or self._serial.locked()):
                if not (freed := isolation.freed(execution.saga)):
                    return
                self.granted -= freed
                self._kept, self._additions = None, self._additions + 1
                work.drop = {(self.queue(name), mode) for name, mode in freed}
                work.looks = {(queue, READERS) for queue, _ in work.drop}
                execution.journal.attach(work)
        if work.drop:
            yield from execution.flush()
        if work.done:
            self.unlocked.fire()
            yield from hand_over.after_leaving(execution, self._queued.intersection(work.drop))
        else:
            yield from self.release_locks()

    def release_locks(
        self, *, everything: bool = False, soon: bool = False, lease: tuple[float | None, str | None] | None = None
    ) -> Procedure[None]:
        """Release the locks that are no longer needed, along with the events that ended the need.

        With `soon`, that is left to the next write. With `lease`, which is the saga's next `due` and `needs`, the same
        write gives that up too, unless readers must be told first.
        """
        execution = self.execution
        if self._waiting and execution.owned:
            yield from self._stop_waiting(everything)
        with execution.lock:
            needed = set() if everything else self._needed()
            if (keep := self._rows(needed)) == self._kept:
                return
            self._keep_only(needed)
            notices, decided = isolation.notices(execution.saga, needed), execution.saga.state in _DECIDED
            reads = set(map(self.queue, write_skew.read(execution.saga))) if decided else set()
            work = IfFree({(self.queue(name), READERS) for name in notices}, keep=keep, release=lease)
            work.add = {(queue, write_skew.DECIDED) for queue in reads if keep}  # as `handed_on` would
            release = _Release(work, needed, notices, reads, everything, self._additions)
            if not self._serial.locked():  # or else a join could land after it
                execution.journal.attach(work)
                if soon:
                    self.unfinished.append(release)
                    return
        yield from execution.flush()
        yield from self._finish(release)

    def finish_releases(self) -> Procedure[None]:
        """Complete the releases that were left to a write, if it has been made."""
        while True:
            with self.execution.lock:
                if not self.unfinished or self.execution.journal.has_attached:
                    return
                release = self.unfinished.pop(0)
            yield from self._finish(release)

    def _finish(self, release: _Release) -> Procedure[None]:
        if not release.work.done:
            yield Query(partial(self._leave_and_tell, release))
        with self.execution.lock:
            left = self._queued - (release.work.keep or set())
            if release.additions == self._additions:
                self._kept, self._queued = release.work.keep, self._queued - left
        self.unlocked.fire()
        yield from hand_over.after_leaving(self.execution, left)

    def _leave_and_tell(self, release: _Release) -> None:
        execution, uid = self.execution, self.execution.saga.uid
        with self._serial:
            with execution.lock:  # another call may have come to need more meanwhile
                now = release.needed if release.everything else release.needed | self._needed()
                self._keep_only(now)
                self._additions += now != release.needed
            kept, at = self._rows(now) | (release.work.keep or set()), execution.now()
            writing = {name for name, mode in now if mode != READ}
            posts = {self.queue(name): {**it, "t": at} for name, it in release.notices.items() if name not in writing}
            changed = {queue for queue, it in posts.items() if it["standing"]}
            hand_on = partial(write_skew.handed_on, uid, release.reads, changed, stays=bool(kept))
            lock_queue.leave(self.store, uid, execution.journal.epoch, kept, posts, hand_on if release.reads else None)

    def _stop_waiting(self, everything: bool) -> Procedure[None]:
        """Clear `waiting` in the rows that the saga keeps, and that no call waits for any more."""
        saga = self.execution.saga
        with self.execution.lock:
            asking = (*saga.awaiting_admission, *(leg.op for leg in saga.open))
            wanted = {request for op in asking for request in isolation.locks_needed(saga, op)}
            idle, self._waiting = self._waiting - wanted - self.granted, self._waiting & wanted
            idle = idle & self._needed() if idle and not everything else set()
        if idle:
            yield from self.request(idle)
