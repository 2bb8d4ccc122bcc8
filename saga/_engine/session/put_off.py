"""A workflow that is put off for a held resource keeps its locks, and leaves the queue for that one.

Two that each want what the other has would be put off for ever. So each says which sagas it waits for,
and the youngest in a cycle aborts, as in any deadlock.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial

from ..._rules import isolation
from ..._rules.state import Op, SagaState
from ...stores import lock_queue
from ...stores.lock_queue import LockRow
from ...stores.store import Store, Stored
from ..core.execution import Execution
from ..core.loading import view
from ..core.locks import Deadlock
from ..core.steps import Procedure, Query


def declare_waits(execution: Execution, refused: Iterable[Op]) -> Procedure[None]:
    """`refused` are the calls that did not get their locks."""
    saga, store, holders = execution.saga, execution.runtime.store, set[str]()
    for name, mode in sorted({request for op in refused for request in isolation.locks_needed(saga, op)}):
        queue: list[LockRow] = yield Query(partial(lock_queue.in_queues, store, [execution.locks.queue(name)]))
        ours = min((row.ticket for row in queue if row.uid == saga.uid and row.mode == mode), default=math.inf)
        earlier = [row for row in queue if row.uid != saga.uid and row.ticket < ours and isolation.writes(row)]
        earlier.sort(key=lambda row: row.ticket)
        ahead = [row for row in earlier if mode == isolation.WRITE or row.mode != mode]
        granted = len(isolation.holders(ahead))
        # The rest of a long queue waits for the same holders, and a later run meets any that comes to hold it.
        first, next_up = [row.uid for row in ahead[:granted]], [row.uid for row in ahead[granted:][: lock_queue.FRONT]]
        keeping = (yield from _keeping(store, first, name)) or (yield from _keeping(store, next_up, name))
        holders.update(keeping or first + next_up)
    execution.locks.awaiting = Counter(holders)
    try:
        if holders:
            yield from execution.locks.declare_waits(sorted(holders))
    except Deadlock as deadlock:
        execution.begin_abort(str(deadlock))


def keep_waits(execution: Execution) -> Procedure[None]:
    """Keep the last run's through this one, or two sagas that always run at once would miss each other's."""
    saga = execution.saga
    if saga.workflow and saga.workflow.pauses and saga.isolation.has_lock_rows:
        rows: list[LockRow] = yield Query(partial(lock_queue.awaited_by, execution.runtime.store, [saga.uid]))
        execution.locks.awaiting = Counter(it.queue for it in rows if it.uid == saga.uid and it.mode == isolation.AWAIT)


def _keeping(store: Store, uids: list[str], name: str) -> Procedure[list[str]]:
    found: list[Stored] = (yield Query(partial(store.load_many, uids))) if uids else []
    return [stored.uid for stored in found if stored.torn or _keeps(view(stored), name)]


def _keeps(saga: SagaState, name: str) -> bool:
    """Whether its place in a queue lasts. That of a call which is still waiting may be given up at any moment."""
    admitted = (op for op in saga.ops if op.admitted and not (op.discarded or op.joined))
    return name in saga.isolation.touches or any(name in op.writes for op in admitted)
