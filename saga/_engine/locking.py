"""A run's places in the queues for resources: waiting for a turn, finding deadlocks, and letting go."""

from __future__ import annotations

import hashlib
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from .._errors import Busy
from .._rules import masking, sharing
from .._rules.sharing import AWAIT, READ, WRITE, Claim
from .._rules.state import Op
from .._rules.transitions import SETTLED
from ..effects.values import canonical
from ..stores import places
from ..stores.places import Place
from .steps import Pause, Procedure, Query, Signal, sleep

if TYPE_CHECKING:
    from .ownership import Run

APPROVALS = "approval:"  # a saga that wants approval is found by its place in a queue of its own, named so
_FIRST_PAUSE = 0.002  # for each saga ahead
_LONGEST_PAUSE = 0.05
_DETECT_EVERY = 0.25  # at the least, near the head of a queue; a new wait looks for a deadlock more often
_FAR_BACK = 4  # times as rarely, at most, or a long queue's looking would starve its head


class Deadlock(Exception):
    """This saga is the youngest in a cycle of waits."""


class Locks:
    """What a run knows of its rows. A saga that names no resource never has one of these."""

    def __init__(self, run: Run) -> None:
        self.run, self.store = run, run.host.store
        self.granted: set[Claim] = set()
        self.for_approval = APPROVALS + run.saga.uid, "wanted"
        self.awaiting: Counter[str] = Counter()  # the uids that it waits for, other than in a queue
        self.thinned = 0.0
        self.left = Signal()  # it has given up places
        self._marked: set[Claim] = set()  # its row says that a call waits for it
        self._serial = threading.Lock()  # a step whose caller was cancelled runs on
        self._announced = False  # the journal says that there may be rows, so any later owner removes them
        self._kept: set[tuple[str, str]] | None = None

    def queue(self, name: str) -> str:
        return hashlib.sha256(canonical([self.run.saga.scope, name]).encode()).hexdigest()[:40]

    def join(self, rows: Collection[tuple[str, str]], *, waiting: bool = False) -> Procedure[list[Place]]:
        run = self.run
        if not self._announced:
            if not run.saga.has_places:
                run.record({"e": "queued"})
            yield from run.flush()
            self._announced = True

        def join() -> list[Place] | None:
            with self._serial:
                self._kept = None
                return places.join(self.store, run.saga.uid, run.journal.epoch, rows, waiting)

        found: list[Place] | None = yield Query(join)
        if found is None and not (run.closed or run.saga.state in SETTLED):
            run.abandon()
        run.check()
        return found or []

    def take_places(self, claims: Iterable[Claim], *, waiting: bool = False) -> Procedure[list[Place]]:
        return self.join({(self.queue(name), mode) for name, mode in claims}, waiting=waiting)

    def take_touches(self) -> Procedure[None]:
        """A turn that has come stays, so the calls that need it will not have to ask."""
        saga = self.run.saga
        queues = by_queue((yield from self.take_places((name, WRITE) for name in saga.touches)))
        for name in saga.touches:
            queue = queues.get(self.queue(name), [])
            if any(it.uid == saga.uid and not sharing.ahead_of(it, queue) for it in queue):
                self.granted.add((name, WRITE))

    def catch_up(self, found: list[Place]) -> Procedure[None]:
        """Take in what had been posted when these rows were read."""
        saga = self.run.saga
        if any(it.uid == saga.uid and it.mail > saga.read for it in found):
            yield from self.run.read_mail()

    def acquire(self, op: Op, wait: float) -> Procedure[None]:
        """Wait until it is this saga's turn at all that an operation needs."""
        run, saga = self.run, self.run.saga
        with run.lock:
            claims = sharing.turns(saga, op) - self.granted
            self._marked |= claims
        if not claims:
            return
        names = {(self.queue(name), mode): name for name, mode in claims}
        found = yield from self.join(names, waiting=True)
        began, detect_at, pause, queue_length = run.now(), 0.0, 0.0, 0
        deadline, heard = began + wait, dict[Signal, int]()
        while not op.discarded:
            queues = by_queue(found)
            mine = [it for it in found if it.uid == saga.uid and (it.queue, it.mode) in names]
            if len(mine) < len(names):
                run.abandon()  # only a new owner takes them away
            run.check()
            blocked = next(((it, ahead) for it in mine if (ahead := sharing.ahead_of(it, queues[it.queue]))), None)
            if blocked is None:
                yield from self.catch_up(found)
                with run.lock:
                    if not op.discarded:
                        self.granted |= claims
                return
            place, ahead = blocked
            if run.now() >= min(detect_at, deadline):
                yield from self.find_deadlock()
                interval = min(max(run.now() - began, _LONGEST_PAUSE), _DETECT_EVERY)
                detect_at = run.now() + interval * min(max(len(ahead) - 2, 1), _FAR_BACK)
            if run.now() >= deadline:
                raise self._busy(op, names[place.queue, place.mode], ahead)
            patience = min(detect_at, deadline) - run.now()
            if (before := run.host.live.get(ahead[-1].uid)) and not before.lost:  # it will say when it lets go
                left = before.locks.left
                yield Pause(patience, left, heard.get(left, 0))
                heard = {left: left.count}
            else:
                pause = min(2 * pause if len(ahead) == queue_length else _FIRST_PAUSE * len(ahead), _LONGEST_PAUSE)
                yield sleep(min(pause, patience))
                queue_length = len(ahead)
            found = yield Query(partial(places.in_queues, self.store, list(queues)))

    def _busy(self, op: Op, name: str, ahead: list[sharing.Place]) -> Busy:
        saga, first, name = self.run.saga, ahead[0], masking.name(self.run.saga, name)
        assert isinstance(first, Place)
        more = f", and {len(ahead) - 1} more are ahead" if len(ahead) > 1 else ""
        return Busy(
            f"saga {saga.id!r}: {op.effect} was not sent. {name} is held by saga {first.id!r}, which is"
            f" {first.state}{more}. Try again once that has settled, or give the effect a longer wait="
        )

    @contextmanager
    def waiting_for(self, uid: str) -> Iterator[None]:
        self.awaiting[uid] += 1
        try:
            yield
        finally:
            self.awaiting -= Counter([uid])

    def declare_waits(self, uids: Iterable[str]) -> Procedure[None]:
        """Make waits that are not in a queue part of the one graph, and look for a deadlock."""
        if new := {(uid, AWAIT) for uid in uids} - self.granted:
            yield from self.join(new, waiting=True)
            self.granted |= new
        yield from self.find_deadlock()

    def find_deadlock(self) -> Procedure[None]:
        """Each open saga that waits looks for a cycle whose other open sagas are older, so exactly one gives way."""
        me = self.run.saga.uid

        def goes_first(place: Place) -> bool:
            if place.state == "committing":
                return place.uid != me and sharing.writes(place)
            return place.state == "open" and place.uid <= me

        paths: dict[str, list[str]] = {me: []}
        frontier = {me}
        while frontier:
            found: list[Place] = yield Query(partial(places.awaited_by, self.store, frontier))
            queues, reached = by_queue(found), set()
            younger = {it.uid for it in found if it.uid > me and it.state == "open"}
            for place in (it for it in found if it.uid in frontier and it.waiting and goes_first(it)):
                path = [*paths[place.uid], repr(place.id)]
                for uid in sharing.waits_for(place, list(queues[place.queue])):
                    if uid == me and place.uid != me:
                        raise Deadlock(f"it was the youngest in a deadlock: {' waits for '.join([*path, path[0]])}")
                    if uid not in younger and uid not in paths:
                        paths[uid] = path
                        reached.add(uid)
            frontier = reached

    def _needed(self) -> set[Claim]:
        saga = self.run.saga
        needed = sharing.needed(saga)
        if saga.state == "open":
            needed |= {(uid, AWAIT) for uid in self.awaiting}
        return needed

    def _rows(self, claims: set[Claim]) -> set[tuple[str, str]]:
        rows = {(name if mode == AWAIT else self.queue(name), mode) for name, mode in claims}
        return rows | {self.for_approval} if self.run.saga.state == "open" else rows

    def let_go(self, *, of_all: bool = False) -> Procedure[None]:
        """Give up the places that are no longer needed, once the journal holds what made them so."""
        run = self.run
        with run.lock:
            needed = set() if of_all else self._needed()
            notices, keep = sharing.notices(run.saga, needed), self._rows(needed)
            asking = (*run.saga.entering, *(leg.op for leg in run.saga.open))
            wanted = {claim for op in asking for claim in sharing.turns(run.saga, op)}
            idle, self._marked = (self._marked & needed) - wanted - self.granted, self._marked & wanted
        if idle and not run.closed:
            yield from self.take_places(idle)  # it keeps these, and no longer waits
        if keep == self._kept:
            return
        yield from run.flush()

        def leave() -> None:
            with self._serial:
                with run.lock:  # another call may have come to need more meanwhile
                    now = needed if of_all else needed | self._needed()
                    self.granted &= now
                kept, at = self._rows(now) | keep, run.now()
                writing = {name for name, mode in now if mode != READ}
                mail = {self.queue(name): {**it, "t": at} for name, it in notices.items() if name not in writing}
                places.leave(self.store, run.saga.uid, run.journal.epoch, kept, mail, READ)
                self._kept = kept

        yield Query(leave)
        self.left.fire()


def by_queue(found: Iterable[Place]) -> dict[str, list[Place]]:
    queues: dict[str, list[Place]] = {}
    for place in found:
        queues.setdefault(place.queue, []).append(place)
    return queues
