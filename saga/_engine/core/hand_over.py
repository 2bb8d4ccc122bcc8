"""Hands a lock to an enqueued call, which waits with no owner, and is claimed each time that it looks.

A saga that had to queue makes the next in line due as it unlocks. So only a call that is right behind the holders has
to keep looking, since they may have found the lock free. One that is further back looks seldom, in case a crash or an
outage has come between an unlock and its hand-over.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..._rules import isolation
from ...stores import early, lock_queue
from ...stores.errors import StoreError
from ...stores.if_free import Row
from ...stores.lock_queue import LockRow
from .steps import Procedure, Query

if TYPE_CHECKING:
    from .execution import Execution

_SHORTEST_REST, _LONGEST_REST = 5.0, 300.0  # seconds between the looks of a call that is far back
_REST_EACH = 0.25  # for each saga ahead of it


class FarBack(NamedTuple):
    """The place of a call that is behind a saga which is itself waiting."""

    queue: str
    mode: str
    behind: int  # at most so many

    def rest(self, waited: float) -> float:
        return min(max(waited, self.behind * _REST_EACH, _SHORTEST_REST), _LONGEST_REST)


def far_back(row: LockRow, ahead: Sequence[LockRow]) -> FarBack | None:
    if len(isolation.holders(ahead)) == len(ahead):
        return None
    return FarBack(row.queue, row.mode, row.ticket - min(it.ticket for it in ahead))


def after_leaving(execution: Execution, rows: Iterable[Row]) -> Procedure[None]:
    """Make due those that these rows held up; and the first that still waits, unless the holders will do that."""
    next_up: list[LockRow] = []
    with suppress(StoreError):
        for queue, mode in sorted(rows):
            found: list[LockRow] = yield Query(partial(lock_queue.head, execution.runtime.store, queue, mode))
            holders = found[: len(isolation.holders(found))]
            next_up += [it for it in holders if it.waiting and (mode == isolation.WRITE or it.mode != mode)]
            if not all(it.waiting for it in holders):
                next_up += found[len(holders) : len(holders) + 1]
        yield from make_due(execution, next_up)


def after_resting(execution: Execution, place: FarBack) -> Procedure[None]:
    """Once its lease is released. A hand-over that came while it had an owner has passed it by."""
    store, uid = execution.runtime.store, execution.saga.uid
    with suppress(StoreError):
        found: list[LockRow] = yield Query(partial(lock_queue.front, store, uid, place.queue, place.mode))
        ahead = [it for it in found if it.uid != uid]
        yield from make_due(execution, [it for it in found if it.uid == uid and not far_back(it, ahead)])


def make_due(execution: Execution, rows: Iterable[LockRow]) -> Procedure[None]:
    """`recover` takes only what was due when it began, so the time is that of this pass."""
    at = execution.slot.due if execution.slot else execution.now()
    if uids := {it.uid for it in rows if not it.held and it.due is not None and it.due > at}:
        yield Query(partial(early.make_due, execution.runtime.store, uids, at))
        execution.runtime.wake_worker(0.0)
