"""An execution's locks on resources: requesting them, waiting for them, detecting deadlocks, and releasing them."""

from __future__ import annotations

import hashlib
import math
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ..._errors import Busy, held_up, not_sent
from ..._rules import isolation, masking, write_skew
from ..._rules.isolation import AWAIT, READ, WRITE, LockRequest
from ..._rules.state import Op
from ..._rules.transitions import SETTLED
from ...effects.values import canonical
from ...stores import lock_queue, stored, torn
from ...stores.lock_queue import LockRow
from ...stores.stored import Stored
from .steps import Pause, Procedure, Query, Signal, WouldBlock, sleep

if TYPE_CHECKING:
    from .execution import Execution

APPROVALS = "approval:"  # a saga that wants approval is found by its lock row in a queue of its own, with this prefix
_FIRST_PAUSE = 0.002  # for each saga ahead
_LONGEST_PAUSE = 0.05
_DETECT_EVERY = 0.25  # the longest gap between deadlock checks near the head of a queue; a new wait checks sooner
# Waiters far back check up to this many times less often, or a long queue would starve its head.
_MAX_DETECT_BACKOFF = 4


class Deadlock(Exception):
    """This saga is the youngest in a cycle of waits."""


def is_idle(holder: LockRow | Stored, until: float) -> bool:
    """Whether a saga will make no move of its own before that time."""
    return not holder.held and (holder.due is None or holder.due > until)


class Locks:
    """What an execution knows of its lock rows. A saga that names no resource never has one of these."""

    def __init__(self, execution: Execution) -> None:
        self.execution, self.store = execution, execution.runtime.store
        self.granted: set[LockRequest] = set()
        self.for_approval = APPROVALS + execution.saga.uid, "wanted"
        self.awaiting: Counter[str] = Counter()  # the uids that it waits for, other than in a queue
        self.released_at = 0.0
        self.unlocked = Signal()  # fires when it has released locks
        self._waiting: set[LockRequest] = set()  # requests whose lock rows are marked `waiting`
        self._serial = threading.Lock()  # a query keeps running after its caller is cancelled
        self._journaled = False  # the journal says that there may be rows, so any later owner removes them
        self._kept: set[tuple[str, str]] | None = None

    def queue(self, name: str) -> str:
        return hashlib.sha256(canonical([self.execution.saga.scope, name]).encode()).hexdigest()[:40]

    def join(
        self, rows: Collection[tuple[str, str]], *, waiting: bool = False, also: Iterable[str] = ()
    ) -> Procedure[list[LockRow]]:
        execution = self.execution
        if not self._journaled:
            if not execution.saga.isolation.has_lock_rows:
                execution.record({"e": "queued"})
            yield from execution.flush()
            self._journaled = True

        def join() -> list[LockRow] | None:
            with self._serial:
                self._kept = None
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

    def request_declared(self) -> Procedure[None]:
        """Request the saga's declared resources now. Later calls need no round trip for those granted at once."""
        saga = self.execution.saga
        queues = by_queue((yield from self.request((name, WRITE) for name in saga.isolation.touches)))
        for name in saga.isolation.touches:
            queue = queues.get(self.queue(name), [])
            ours = (row for row in queue if row.uid == saga.uid and row.mode == WRITE)
            if any(not isolation.ahead_of(row, queue) for row in ours):
                self.granted.add((name, WRITE))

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
        names = {(self.queue(name), mode): name for name, mode in requests}
        found = yield from self.join(names, waiting=True)
        steady = self.store.clock.machine.steady
        began, detect_at, pause, queue_length = steady(), -math.inf, 0.0, 0
        deadline, seen = began + wait, dict[Signal, int]()
        while not op.discarded:
            queues = by_queue(found)
            mine = [row for row in found if row.uid == saga.uid and (row.queue, row.mode) in names]
            if len(mine) < len(names):
                execution.abandon()  # only a new owner deletes the rows
            execution.check()
            blocked = next(((it, ahead) for it in mine if (ahead := isolation.ahead_of(it, queues[it.queue]))), None)
            if blocked is None:
                yield from self.catch_up(found)
                with execution.lock:
                    if not op.discarded:
                        self.granted |= requests
                return
            row, ahead = blocked
            if over := next(
                (it for it in ahead if isinstance(it, LockRow) and it.state in SETTLED and not it.held), None
            ):
                yield Query(partial(lock_queue.clear, self.store, over.uid))
                found = yield Query(partial(lock_queue.in_queues, self.store, list(queues)))
                continue
            if steady() >= min(detect_at, deadline):
                yield from self.find_deadlock()
                interval = min(max(steady() - began, _LONGEST_PAUSE), _DETECT_EVERY)
                detect_at = steady() + interval * min(max(len(ahead) - 2, 1), _MAX_DETECT_BACKOFF)
            until = execution.now() + deadline - steady()
            flagged = (it for it in ahead if isinstance(it, LockRow) and it.needs_attention)
            stuck = [it for it in flagged if is_idle(it, until)]
            if stuck or steady() >= deadline:
                cure = yield from self._if_torn((stuck or ahead)[0])
                if stuck and not cure:
                    raise held_up(saga.id, op.effect, self._held(names[row.queue, row.mode], stuck[0]))
                raise self._busy(op, names[row.queue, row.mode], stuck or ahead, cure)
            timeout = min(detect_at, deadline) - steady()
            predecessor = execution.runtime.live.get(ahead[-1].uid)
            try:
                if predecessor and not predecessor.lease_lost:  # it is in this process, and signals when it unlocks
                    unlocked = predecessor.locks.unlocked
                    yield Pause(timeout, unlocked, seen.get(unlocked, 0), on_others=True)
                    seen = {unlocked: unlocked.count}
                else:
                    pause = min(2 * pause if len(ahead) == queue_length else _FIRST_PAUSE * len(ahead), _LONGEST_PAUSE)
                    yield sleep(min(pause, timeout), on_others=True)
                    queue_length = len(ahead)
            except WouldBlock as cure:
                raise self._busy(op, names[row.queue, row.mode], ahead, str(cure)) from None
            found = yield Query(partial(lock_queue.in_queues, self.store, list(queues)))

    def _if_torn(self, holder: isolation.LockRow) -> Procedure[str]:
        assert isinstance(holder, LockRow)
        if not (yield Query(partial(torn.among, self.store, [holder.uid]))):
            return ""
        cure = stored.cure(holder.id, holder.uid)
        return f"That saga has lost part of its history, and will not settle by itself. {cure}"

    def _held(self, name: str, holder: isolation.LockRow) -> str:
        assert isinstance(holder, LockRow)
        return f"{masking.name(self.execution.saga, name)} is held by saga {holder.id!r}, which is {holder.state}"

    def _busy(self, op: Op, name: str, ahead: Sequence[isolation.LockRow], cure: str = "") -> Busy:
        more = f", and {len(ahead) - 1} more are ahead" if len(ahead) > 1 else ""
        if isinstance(ahead[0], LockRow) and ahead[0].needs_attention:
            more = f" and needs attention{more}"
        change = "name what it changes with writes=" if name == isolation.UNNAMED else "give the effect a longer wait="
        why = f"{self._held(name, ahead[0])}{more}. {cure or 'Try again once that has settled'}"
        return not_sent(Busy, self.execution.saga.id, op.effect, why, "" if cure else f", or {change}")

    @contextmanager
    def waiting_for(self, uid: str) -> Iterator[None]:
        self.awaiting[uid] += 1
        try:
            yield
        finally:
            self.awaiting -= Counter([uid])

    def declare_waits(self, uids: Iterable[str]) -> Procedure[None]:
        """Add waits for whole sagas, not for resources, to the wait-for graph, and check for a deadlock."""
        if new := {(uid, AWAIT) for uid in uids} - self.granted:
            yield from self.join(new, waiting=True)
            self.granted |= new
        yield from self.find_deadlock()

    def find_deadlock(self) -> Procedure[None]:
        """Each waiting open saga looks for a cycle whose other open sagas are older, so exactly one aborts."""
        me = self.execution.saga.uid

        def goes_first(row: LockRow) -> bool:
            if row.state == "committing":
                return row.uid != me and isolation.writes(row)
            return row.state == "open" and row.uid <= me

        paths: dict[str, list[str]] = {me: []}
        frontier = {me}
        while frontier:
            found: list[LockRow] = yield Query(partial(lock_queue.awaited_by, self.store, frontier))
            queues, reached = by_queue(found), set()
            younger = {it.uid for it in found if it.uid > me and it.state == "open"}
            for row in (it for it in found if it.uid in frontier and it.waiting and goes_first(it)):
                path = [*paths[row.uid], repr(row.id)]
                for uid in isolation.waits_for(row, list(queues[row.queue])):
                    if uid == me and row.uid != me:
                        raise Deadlock(f"it was the youngest in a deadlock: {' waits for '.join([*path, path[0]])}")
                    if uid not in younger and uid not in paths:
                        paths[uid] = path
                        reached.add(uid)
            frontier = reached

    def _needed(self) -> set[LockRequest]:
        saga = self.execution.saga
        needed = isolation.needed(saga)
        if saga.state == "open":
            needed |= {(uid, AWAIT) for uid in self.awaiting}
        return needed

    def _rows(self, requests: set[LockRequest]) -> set[tuple[str, str]]:
        rows = {(name if mode == AWAIT else self.queue(name), mode) for name, mode in requests}
        return rows | {self.for_approval} if self.execution.saga.state == "open" else rows

    def release_locks(self, *, everything: bool = False) -> Procedure[None]:
        """Release the locks that are no longer needed, once the events that ended the need are durable."""
        execution = self.execution
        with execution.lock:
            needed = set() if everything else self._needed()
            notices, keep = isolation.notices(execution.saga, needed), self._rows(needed)
            reads = write_skew.read(execution.saga) if execution.saga.state in ("committing", "committed") else ()
            asking = (*execution.saga.awaiting_admission, *(leg.op for leg in execution.saga.open))
            wanted = {request for op in asking for request in isolation.locks_needed(execution.saga, op)}
            idle, self._waiting = (self._waiting & needed) - wanted - self.granted, self._waiting & wanted
        if idle and execution.owned:
            yield from self.request(idle)  # keep these rows, and clear their `waiting`
        if keep == self._kept:
            return
        yield from execution.flush()

        def leave() -> None:
            with self._serial:
                with execution.lock:  # another call may have come to need more meanwhile
                    now = needed if everything else needed | self._needed()
                    self.granted &= now
                kept, at = self._rows(now) | keep, execution.now()
                writing = {name for name, mode in now if mode != READ}
                posts = {self.queue(name): {**it, "t": at} for name, it in notices.items() if name not in writing}
                uid, changed = execution.saga.uid, {queue for queue, it in posts.items() if it["standing"]}
                hand_on = partial(write_skew.handed_on, uid, set(map(self.queue, reads)), changed, stays=bool(kept))
                lock_queue.leave(
                    self.store, uid, execution.journal.epoch, kept, posts, READ, hand_on if reads else None
                )
                self._kept = kept

        yield Query(leave)
        self.unlocked.fire()


def by_queue(found: Iterable[LockRow]) -> dict[str, list[LockRow]]:
    queues: dict[str, list[LockRow]] = {}
    for row in found:
        queues.setdefault(row.queue, []).append(row)
    return queues
