"""Reads of what other sagas write: which writes they may have seen or missed, and what that means for the commit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import cast

from ..._rules import isolation, write_skew
from ..._rules.fold import leg_event
from ..._rules.isolation import READ
from ..._rules.state import Op, SagaState, uid_of
from ...stores import lock_queue
from ...stores.if_free import READERS, IfFree
from ...stores.lock_queue import LockRow
from ..core import stamping
from ..core.execution import Execution
from ..core.loading import view
from ..core.lock_waits import by_queue
from ..core.locks import Deadlock
from ..core.steps import Procedure, Query

_Ask = Callable[[SagaState, str], list[str]]


def _ask_writers(
    execution: Execution, names: list[str], found: list[LockRow], ask: _Ask
) -> Procedure[dict[str, dict[str, str]]]:
    """For each resource, the keys that `ask` gives for the sagas that hold a write lock on it, with their ids."""
    queues, answers = by_queue(found), {}
    for name in names:
        answers[name] = keys = dict[str, str]()
        queue = queues.get(execution.locks.queue(name), [])
        for it in cast(list[LockRow], isolation.holders(queue)):
            if it.uid == execution.saga.uid:
                continue
            if (local := execution.runtime.live.get(it.uid)) and local.journal.epoch == it.epoch:
                with local.lock:
                    keys |= dict.fromkeys(ask(local.saga, name), it.id)
            elif stored := (yield Query(partial(execution.runtime.store.load, it.uid, by="uid"))):
                keys |= dict.fromkeys(ask(view(stored), name), it.id)
    return answers


def begin(execution: Execution, names: list[str], *, isolated: bool) -> Procedure[dict[str, list[str]]]:
    """Register as a reader of these resources. Returns how far their writers have come, if the read can see that."""
    found = yield from execution.locks.request((name, READ) for name in names)
    progress = yield from _ask_writers(execution, names, [] if isolated else found, isolation.progress)
    yield from execution.locks.catch_up(found)
    return {name: list(keys) for name, keys in progress.items()}


def end(execution: Execution, op: Op) -> Procedure[None]:
    """A writer's intent is durable before it sends, so its journal now shows all that the read can have seen."""
    names = [read.name for read in op.tracked_reads]
    queues = [execution.locks.queue(name) for name in names]
    read = leg_event(op.do, {"e": "read", "seen": {}})
    with execution.lock:
        stamping.stamp(execution, alone := read.copy())
        work = execution.locks.attach(IfFree({(queue, READ) for queue in queues}, foreseen=[alone]))
    if not (yield from execution.locks.answer(work)):
        found = yield Query(partial(lock_queue.in_queues, execution.runtime.store, queues))
        seen = yield from _ask_writers(execution, names, found, isolation.visible)
        yield from execution.locks.catch_up(found)
        read = leg_event(op.do, {"e": "read", "seen": {name: keys for name, keys in seen.items() if keys}})
    execution.record(read, urgent=True)  # a caller who is resumed after a crash may still act on this read


def await_others(execution: Execution) -> Procedure[None]:
    """At commit, poll once the sagas whose writes it read or whose operations it joined."""
    saga, locks, store = execution.saga, execution.locks, execution.runtime.store
    with execution.lock:
        unfinished = {read.op: None for read in isolation.live_reads(saga) if read.open and read.op.do not in saga.open}
    for op in unfinished:
        yield from end(execution, op)
    yield from execution.read_inbox()
    with execution.lock:
        writers = {uid_of(key): (read, by) for read in isolation.live_reads(saga) for key, by in read.rests_on.items()}
        locks.awaiting = Counter({*writers, *(uid_of(op.joined) for op in saga.joins if op.joined)})
    reason = None
    try:
        if locks.awaiting:
            yield from locks.declare_waits(list(locks.awaiting))
    except Deadlock as deadlock:
        reason = str(deadlock)
    if writers:
        states = yield Query(partial(lock_queue.states, store, writers))
        for uid, state in states.items():
            if state in ("aborting", "aborted"):
                reason = isolation.undermined(*writers[uid])
            elif state == "committed" and (stored := (yield Query(partial(store.load, uid, by="uid")))):
                with execution.lock:
                    for notice in isolation.never_sent(saga, view(stored)):
                        execution.record(notice)
    saga.decision.op.watched = execution.now()
    if reason:
        execution.begin_abort(reason)


def find_write_skew(execution: Execution, late: Collection[str] = ()) -> Procedure[str | None]:
    """Mark the saga's reads as decided, and return why it must abort if that closes a cycle.

    It takes one round trip, unless a read has missed a write or a decided saga has read what this one writes.
    After the decision, only the resources that were named `late` count. Others may have read the rest since, and seen
    its writes.
    """
    saga, locks, store = execution.saga, execution.locks, execution.runtime.store

    def is_stale() -> bool:
        with execution.lock:
            return bool(write_skew.stale(saga))

    with execution.lock:
        reading = {locks.queue(name): name for name in write_skew.read(saga)}
        writing = {locks.queue(name): name for name in late or write_skew.written(saga)}
    marks = {(queue, write_skew.DECIDED) for queue in reading}
    if marks and not is_stale():
        unread = IfFree({(queue, READERS) for queue in writing}, add=marks.copy())
        if (yield from locks.if_free(unread)) and not is_stale():
            return None  # a saga that is decided from now on finds these marks
    while marks:
        found = yield from locks.join(marks, also=writing)
        if saga.backing_out:
            return None  # it no longer matters, and once it has settled it can add no mark
        yield from locks.catch_up(found)
        with execution.lock:
            stale = {locks.queue(name): by for name, by in write_skew.stale(saga).items()}
        rows = (yield Query(partial(lock_queue.sharing_a_queue, store, [saga.uid]))) if stale else []
        marks = write_skew.confirmed([row for row in rows if row.uid == saga.uid], stale)
    if not any(write_skew.closes(row, saga.uid, writing) for row in _of_standing_sagas(found)):
        return None

    asked, reached = set[str](), {saga.uid: ""}
    while not asked.issuperset(reached):  # each look is whole, as a saga that leaves meanwhile hands its rows on
        asked.update(reached)
        rows = _of_standing_sagas((yield Query(partial(lock_queue.sharing_a_queue, store, asked))))
        reached = write_skew.successors(saga.uid, rows)
    for row in sorted(rows):
        if row.uid in reached and write_skew.closes(row, saga.uid, writing):
            queue = reached[row.uid] or write_skew.source(row)
            writers = (it.id for it in rows if it.queue == queue and it.uid != saga.uid and isolation.writes(it))
            by = stale.get(queue) or next(writers, None)
            return write_skew.reason(reading.get(queue, "a resource"), by, writing[row.queue])
    return None


def _of_standing_sagas(rows: list[LockRow]) -> list[LockRow]:
    return [row for row in rows if row.state not in ("aborting", "aborted")]
