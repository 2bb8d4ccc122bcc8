"""What a fork needs. A child has none of its parent's threads, but it has their locks and their connections.

So a fork first waits for the journal's work in flight, and new work waits for the fork. SQLite's connections are then
closed, since a child that inherits one takes its parent's file locks for its own. The child starts afresh.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import QueuePool
from sqlalchemy.pool import ConnectionPoolEntry

from . import patches

PATIENCE = 10.0  # seconds for which a fork waits

_Hooks = WeakKeyDictionary[Any, Callable[[Any], None]]
before: _Hooks = WeakKeyDictionary()  # each is called with its key, while no new work can start
in_child: _Hooks = WeakKeyDictionary()
inherited: list[object] = []  # the parent's, kept so that no finalizer acts on them here

_changed = threading.Condition(threading.Lock())
_work: dict[object, tuple[int, object]] = {}  # the thread that began it, and the database that it is on
_forking: set[int] = set()


def begin(work: object, database: object) -> None:
    """Hold off forks until `end(work)`."""
    me = threading.get_ident()
    with _changed:
        while _forking and me not in _forking and me not in _working():
            _changed.wait()
        _work[work] = me, database


def end(work: object) -> None:
    _work.pop(work, None)


@contextmanager
def held_off() -> Iterator[None]:
    """For a late import. A child that was forked during one would wait for ever for that module's lock."""
    begin(work := object(), None)
    try:
        yield
    finally:
        end(work)


def busy(database: object) -> bool:
    return any(on == database for _, on in list(_work.values()))


def pool_on(database: object) -> type[QueuePool]:
    """A pool whose connections hold off forks while they are in use."""

    def get(from_pool: Callable[[], ConnectionPoolEntry]) -> ConnectionPoolEntry:
        begin(getting := object(), database)
        try:
            record = from_pool()
            _work[record] = _work[getting]
            return record
        finally:
            end(getting)

    def put_back(to_pool: Callable[[ConnectionPoolEntry], None], record: ConnectionPoolEntry) -> None:
        _work[returning := object()] = threading.get_ident(), database
        end(record)
        try:
            to_pool(record)
        finally:
            end(returning)

    return patches.wrapped_pool(get, put_back)


def _working() -> set[int]:
    return {thread for thread, _ in list(_work.values())}


def _run(hooks: _Hooks) -> None:
    for reference in hooks.keyrefs():
        if (owner := reference()) is not None:
            hooks[owner](owner)


def _before() -> None:
    me, deadline = threading.get_ident(), time.monotonic() + PATIENCE
    with _changed:
        _forking.add(me)
    while _working() - {me} and time.monotonic() < deadline:
        time.sleep(0.001)
    _run(before)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition(threading.Lock())
    _forking.clear()
    inherited.append(dict(_work))
    _work.clear()
    _run(in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
