"""Reads of what other sagas write: which unsettled writes they may have seen, and the commit's wait for those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from ..._rules import isolation
from ..._rules.fold import leg_event
from ..._rules.isolation import READ
from ..._rules.state import Op, SagaState, uid_of
from ...stores import lock_queue
from ...stores.lock_queue import LockRow
from ..core.execution import Execution
from ..core.loading import view
from ..core.locks import Deadlock, by_queue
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
        for it in queue:
            if it.uid == execution.saga.uid or not isolation.writes(it) or isolation.ahead_of(it, queue):
                continue
            if (local := execution.runtime.live.get(it.uid)) and local.journal.epoch == it.epoch:
                with local.lock:
                    keys |= dict.fromkeys(ask(local.saga, name), it.id)
            elif stored := (yield Query(partial(execution.runtime.store.load, it.uid, by="uid"))):
                keys |= dict.fromkeys(ask(view(stored), name), it.id)
    return answers


def begin(execution: Execution, names: list[str]) -> Procedure[dict[str, list[str]]]:
    """Register as a reader of these resources. Returns how far their writers have come."""
    found = yield from execution.locks.request((name, READ) for name in names)
    progress = yield from _ask_writers(execution, names, found, isolation.progress)
    yield from execution.locks.catch_up(found)
    return {name: list(keys) for name, keys in progress.items()}


def end(execution: Execution, op: Op) -> Procedure[None]:
    """A writer's intent is durable before it sends, so its journal now shows all that the read can have seen."""
    names = [read.name for read in op.tracked_reads]
    queues = [execution.locks.queue(name) for name in names]
    found = yield Query(partial(lock_queue.in_queues, execution.runtime.store, queues))
    seen = yield from _ask_writers(execution, names, found, isolation.visible)
    yield from execution.locks.catch_up(found)
    # Urgent: a caller who is resumed after a crash may still act on this read.
    read = leg_event(op.do, {"e": "read", "seen": {name: keys for name, keys in seen.items() if keys}})
    execution.record(read, urgent=True)


def await_others(execution: Execution) -> Procedure[None]:
    """At commit, poll once the sagas whose writes it read or whose operations it joined."""
    saga, locks = execution.saga, execution.locks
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
        states = yield Query(partial(lock_queue.states, execution.runtime.store, writers))
        for uid, state in states.items():
            if state in ("aborting", "aborted"):
                reason = isolation.undermined(*writers[uid])
    saga.decision.op.watched = execution.now()
    if reason:
        execution.begin_abort(reason)
