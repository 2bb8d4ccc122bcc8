"""Finds a cycle among the waits for resources and for whole sagas."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ..._rules import isolation
from ...stores import lock_queue
from ...stores.lock_queue import LockRow
from . import hand_over
from .steps import Procedure, Query

if TYPE_CHECKING:
    from .execution import Execution

_Waits = dict[str, list[tuple[LockRow, str]]]  # by uid: each row in which a saga waits, and for whom


class Deadlock(Exception):
    """This saga is the youngest in a cycle of waits."""


def find(execution: Execution) -> Procedure[None]:
    """Each waiting open saga looks for a cycle whose other open sagas are older, so exactly one aborts.

    A call that waits behind another of its process does not look until that one has come upon it here.
    """
    me = execution.saga.uid
    waits = yield from _reached_from(execution)
    for waiter in execution.runtime.waiters.of(waits.keys() - {me}):
        waiter.suspected = True
        waiter.wake.fire()
    edges = [edge for found in waits.values() for edge in found]
    if any(uid == me for _, uid in edges):  # the one to give way may have no owner, and be resting
        yield from hand_over.make_due(execution, (row for row, _ in edges if row.uid > me))
    paths: dict[str, list[str]] = {me: []}
    frontier = [me]
    for waiting in frontier:
        for row, uid in waits.get(waiting, ()):
            if not _goes_first(row, me):
                continue
            path = [*paths[waiting], repr(row.id)]
            if uid == me and waiting != me:
                raise Deadlock(f"it was the youngest in a deadlock: {' waits for '.join([*path, path[0]])}")
            if uid not in paths:
                paths[uid] = path
                frontier.append(uid)


def _goes_first(row: LockRow, me: str) -> bool:
    if row.state == "committing":
        return row.uid != me and isolation.writes(row)
    return row.state == "open" and row.uid <= me


def _reached_from(execution: Execution) -> Procedure[_Waits]:
    store, waits = execution.runtime.store, _Waits()
    seen, frontier = set[str](), {execution.saga.uid}
    while frontier:
        seen |= frontier
        rows: list[LockRow] = yield Query(partial(lock_queue.awaited_by, store, frontier))
        frontier = set()
        for row in sorted(rows):
            queue = (yield Query(partial(lock_queue.with_holders, store, row))) if isolation.writes(row) else []
            for uid in isolation.waits_for(row, queue):
                waits.setdefault(row.uid, []).append((row, uid))
                frontier |= {uid} - seen
    return waits
