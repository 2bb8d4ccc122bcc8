"""A call's wait for its locks, and what it is told if that is in vain."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from ..._errors import Busy, held_up, not_sent
from ..._rules import isolation, masking
from ..._rules.isolation import LockRequest
from ..._rules.state import Op
from ..._rules.transitions import SETTLED
from ...stores import lock_queue, stored, torn
from ...stores.lock_queue import LockRow
from ...stores.stored import Stored
from . import hand_over
from .steps import Pause, Procedure, Query, Signal, WouldBlock, sleep
from .waiters import Waiter

if TYPE_CHECKING:
    from .execution import Execution

_FIRST_PAUSE = 0.002  # for each saga ahead
_LONGEST_PAUSE = 0.05
_DETECT_EVERY = 0.25  # the longest gap between deadlock checks at the head of a line; a new wait checks sooner
# A call behind others of its process is woken in its turn. In case the first is stalled, it looks now and then.
_LOOK_ANYWAY = 2.0
_LOOK_ANYWAY_EACH = 0.1  # for each that waits with it


def is_idle(holder: LockRow | Stored, until: float) -> bool:
    """Whether a saga will make no move of its own before that time."""
    return not holder.held and (holder.due is None or holder.due > until)


def by_queue(found: Iterable[LockRow]) -> dict[str, list[LockRow]]:
    queues: dict[str, list[LockRow]] = {}
    for row in found:
        queues.setdefault(row.queue, []).append(row)
    return queues


def _own_row(uid: str, mode: str, queue: list[LockRow]) -> LockRow | None:
    return next((row for row in queue if row.uid == uid and row.mode == mode), None)


def is_granted(uid: str, mode: str, queue: list[LockRow]) -> bool:
    row = _own_row(uid, mode, queue)
    return row is not None and not isolation.ahead_of(row, queue)


def until_granted(
    execution: Execution, op: Op, requests: set[LockRequest], found: list[LockRow], seconds: float
) -> Procedure[bool]:
    """`found` is what their queues were like when the saga joined them. False if the call is discarded meanwhile."""
    queues, deadline = by_queue(found), execution.runtime.store.clock.machine.steady() + seconds
    for name, mode in sorted(requests):
        wait = _Wait(execution, op, name, mode, deadline)
        if not (yield from wait.run(queues.get(wait.queue, []))):
            return False
    return True


class _Wait:
    def __init__(self, execution: Execution, op: Op, name: str, mode: str, deadline: float) -> None:
        self.execution, self.op, self.name, self.mode, self.deadline = execution, op, name, mode, deadline
        self.queue, self.store = execution.locks.queue(name), execution.runtime.store
        self.steady = self.store.clock.machine.steady
        self._waiter: Waiter | None = None
        self._first_since, self._detect_at = math.inf, math.inf
        self._pause, self._behind = 0.0, 0
        self._seen: dict[Signal, int] = {}

    def run(self, found: list[LockRow]) -> Procedure[bool]:
        execution, uid = self.execution, self.execution.saga.uid
        try:
            while not self.op.discarded:
                if (row := _own_row(uid, self.mode, found)) is None:
                    execution.abandon()  # only a new owner deletes the rows
                execution.check()
                assert row
                if not (ahead := cast(list[LockRow], isolation.ahead_of(row, found))):
                    yield from execution.locks.catch_up(found)
                    return True
                if over := next((it for it in ahead if it.state in SETTLED and not it.held), None):
                    yield Query(partial(lock_queue.clear, self.store, over.uid))
                else:
                    yield from self._wait_behind(row, ahead)
                found = yield Query(partial(lock_queue.front, self.store, uid, self.queue, self.mode))
            return False
        finally:
            if self._waiter:
                execution.runtime.waiters.remove(self._waiter)

    def _wait_behind(self, row: LockRow, ahead: list[LockRow]) -> Procedure[None]:
        execution = self.execution
        if self._waiter is None:
            self._waiter = Waiter(self.queue, row.ticket, row.uid, execution.changed)
            execution.runtime.waiters.add(self._waiter)
        until = execution.now() + self.deadline - self.steady()
        stuck = [it for it in ahead if it.needs_attention and is_idle(it, until)]
        ends = bool(stuck) or self.steady() >= self.deadline
        if ends or self._waiter.suspected or self.steady() >= self._detect_at:
            self._waiter.suspected = False
            yield from execution.locks.find_deadlock()
            interval = min(max(self.steady() - self._first_since, _LONGEST_PAUSE), _DETECT_EVERY)
            self._detect_at = self.steady() + interval
        if ends:
            execution.locks.far_back = hand_over.far_back(row, ahead)
            yield from self._give_up(stuck, ahead)
        try:
            if crowd := execution.runtime.waiters.crowd_around(self._waiter):
                yield from self._wait_in_line(self._waiter, crowd)
            else:
                yield from self._watch(ahead)
        except WouldBlock as cure:
            raise self._busy(ahead, str(cure)) from None

    def _wait_in_line(self, waiter: Waiter, crowd: int) -> Procedure[None]:
        execution, waiters = self.execution, self.execution.runtime.waiters
        self._first_since = self._detect_at = math.inf
        until = min(self.steady() + max(_LOOK_ANYWAY, _LOOK_ANYWAY_EACH * crowd), self.deadline)
        while True:
            seen = waiter.wake.count
            is_over = waiter.suspected or self.op.discarded or not execution.may_record
            if is_over or not waiters.crowd_around(waiter) or (left := until - self.steady()) <= 0:
                return
            yield Pause(left, waiter.wake, seen, on_others=True)
            if waiter.wake.count == seen:
                return

    def _watch(self, ahead: list[LockRow]) -> Procedure[None]:
        if self._first_since == math.inf:
            self._first_since = self.steady()
            self._detect_at = self._first_since + _LONGEST_PAUSE
        timeout = min(self._detect_at, self.deadline) - self.steady()
        predecessor = self.execution.runtime.live.get(ahead[-1].uid)
        if predecessor and not predecessor.lease_lost:  # it is in this process, and signals when it unlocks
            unlocked = predecessor.locks.unlocked
            yield Pause(timeout, unlocked, self._seen.get(unlocked, 0), on_others=True)
            self._seen = {unlocked: unlocked.count}
        else:
            self._pause = min(
                2 * self._pause if len(ahead) == self._behind else _FIRST_PAUSE * len(ahead), _LONGEST_PAUSE
            )
            self._behind = len(ahead)
            yield sleep(min(self._pause, timeout), on_others=True)

    def _give_up(self, stuck: list[LockRow], ahead: list[LockRow]) -> Procedure[None]:
        holder = (stuck or ahead)[0]
        if (yield Query(partial(torn.among, self.store, [holder.uid]))):
            cure = stored.cure(holder.id, holder.uid)
            raise self._busy(
                stuck or ahead, f"That saga has lost part of its history, and will not settle by itself. {cure}"
            )
        if stuck:
            raise held_up(self.execution.saga.id, self.op.effect, self._held(holder))
        raise self._busy(ahead)

    def _held(self, holder: LockRow) -> str:
        return f"{masking.name(self.execution.saga, self.name)} is held by saga {holder.id!r}, which is {holder.state}"

    def _busy(self, ahead: Sequence[LockRow], cure: str = "") -> Busy:
        count = f"{'at least ' * (len(ahead) >= lock_queue.FRONT)}{len(ahead) - 1}"
        more = f", and {count} more are ahead" if len(ahead) > 1 else ""
        if ahead[0].needs_attention:
            more = f" and needs attention{more}"
        unnamed = self.name == isolation.UNNAMED
        change = "name what it changes with writes=" if unnamed else "give the effect a longer wait="
        why = f"{self._held(ahead[0])}{more}. {cure or 'Try again once that has settled'}"
        return not_sent(Busy, self.execution.saga.id, self.op.effect, why, "" if cure else f", or {change}")
