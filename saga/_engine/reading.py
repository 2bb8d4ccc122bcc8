"""Reads of what other sagas write: which unsettled writes they may have seen, and the commit's wait for those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from .._rules import sharing
from .._rules.fold import about
from .._rules.sharing import READ
from .._rules.state import Op, SagaState, uid_of
from ..stores import places
from ..stores.places import Place
from .host import view
from .locking import Deadlock, by_queue
from .ownership import Run
from .steps import Procedure, Query

_Ask = Callable[[SagaState, str], list[str]]


def _ask_writers(run: Run, names: list[str], found: list[Place], ask: _Ask) -> Procedure[dict[str, dict[str, str]]]:
    """For each resource, the keys that `ask` gives for the sagas whose turn it is, with the ids of those."""
    queues, answers = by_queue(found), {}
    for name in names:
        answers[name] = keys = dict[str, str]()
        queue = queues.get(run.locks.queue(name), [])
        for it in queue:
            if it.uid == run.saga.uid or not sharing.writes(it) or sharing.ahead_of(it, queue):
                continue
            if (local := run.host.live.get(it.uid)) and local.journal.epoch == it.epoch:
                with local.lock:
                    keys |= dict.fromkeys(ask(local.saga, name), it.id)
            elif stored := (yield Query(partial(run.host.store.load, it.uid, by="uid"))):
                keys |= dict.fromkeys(ask(view(stored), name), it.id)
    return answers


def begin(run: Run, names: list[str]) -> Procedure[dict[str, list[str]]]:
    """Become a reader of these resources. Returns how far their writers have come."""
    found = yield from run.locks.take_places((name, READ) for name in names)
    progress = yield from _ask_writers(run, names, found, sharing.progress)
    yield from run.locks.catch_up(found)
    return {name: list(keys) for name, keys in progress.items()}


def end(run: Run, op: Op) -> Procedure[None]:
    """A writer's intent is durable before it sends, so its journal now shows all that the read can have seen."""
    names = [look.name for look in op.looks]
    found = yield Query(partial(places.in_queues, run.host.store, [run.locks.queue(name) for name in names]))
    seen = yield from _ask_writers(run, names, found, sharing.visible)
    yield from run.locks.catch_up(found)
    # Urgent: a caller who is resumed after a crash may still act on this read.
    run.record(about(op.do, "read", seen={name: keys for name, keys in seen.items() if keys}), urgent=True)


def await_others(run: Run) -> Procedure[None]:
    """One look, at commit, at the sagas whose writes it read or whose operations it joined."""
    saga, locks = run.saga, run.locks
    with run.lock:
        unfinished = {look.op: None for look in sharing.looks(saga) if look.open and look.op.do not in saga.open}
    for op in unfinished:
        yield from end(run, op)
    yield from run.read_mail()
    with run.lock:
        writers = {uid_of(key): (look, by) for look in sharing.looks(saga) for key, by in look.rests_on.items()}
        locks.awaiting = Counter({*writers, *(uid_of(op.joined) for op in saga.joins if op.joined)})
    reason = None
    try:
        if locks.awaiting:
            yield from locks.declare_waits(list(locks.awaiting))
    except Deadlock as deadlock:
        reason = str(deadlock)
    for uid, state in (yield Query(partial(places.states, run.host.store, writers))).items() if writers else ():
        if state in ("aborting", "aborted"):
            reason = sharing.undermined(*writers[uid])
    saga.gate.op.watched = run.now()
    if reason:
        run.doom(reason)
