"""Wake-ups on PostgreSQL, by LISTEN and NOTIFY. Each journal has a channel, and no notification has a payload.

A transaction that has notified cannot be prepared, fails if the server's queue is full, and commits under a lock that
all such transactions share. So the journal's own writes never notify: a thread does, afterwards, once for many. An
`enqueue` notifies in the application's transaction where none of that can hurt. Elsewhere that thread watches for the
transaction's commit.
"""

from __future__ import annotations

import atexit
import hashlib
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import psycopg
from sqlalchemy import ColumnElement, Text, bindparam, case, cast, func, literal_column, null, select, text

from . import forks, location
from .errors import StoreError
from .store import Store
from .their_connections import Theirs
from .wakeups import STOP_WITHIN, Listener, Wakeups, try_thread

_GAP = 0.01  # seconds between two notifications from this process
_FIRST_LOOK = 0.003  # seconds from an enqueue to the first look for its commit
_LOOK_SHARE = 0.02  # of a transaction's age: the pause between later looks, if that is longer than `_GAP`
_WATCH_FOR = 60.0
_PING_EVERY = 20.0
_FULLEST = 0.25  # of the server's queue, which grows while any listener does not read. It warns from a half
# Has the server drop a listener that has stopped reading, so that the queue can be emptied.
_LISTEN = "SET tcp_user_timeout = 25000; LISTEN {}"
_ENDED = text(
    "SELECT id, txid_status(id) = 'committed' FROM unnest(CAST(:ids AS int8[])) id"
    " WHERE txid_visible_in_snapshot(id, txid_current_snapshot())"
)


def _notify() -> ColumnElement[Any]:
    """It comes to 0 or NULL."""
    sent = func.pg_notify(cast(bindparam("channel"), Text), literal_column("''"))
    return case((func.pg_notification_queue_usage() < literal_column(str(_FULLEST)), func.length(cast(sent, Text))))


def _channel(store: Store) -> str:
    """A channel belongs to a whole database, and its name is too short to hold a schema's."""
    return f"saga_{hashlib.sha256(ascii(location.last_known(store).schema).encode()).hexdigest()[:16]}"


def is_pooled(connection: psycopg.Connection[Any]) -> bool:
    """A pooler makes up the process id that it gives its clients."""
    return connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)


class Notifications(Wakeups):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._notify = select(_notify())
        self._start_afresh()
        _in_use.add(self)
        forks.in_child[self] = Notifications._start_afresh

    def _start_afresh(self) -> None:
        self._deaf: set[Listener] = set()  # this process's listeners that are not listening, as behind a pooler
        self._last_notifier = 0, -math.inf  # which of the application's connections, and when
        self._changed = threading.Condition()
        self._sender: threading.Thread | None = None
        self._is_asked = False
        self._watched: dict[int, float] = {}  # by transaction id: when it last enqueued
        self._next_round, self._not_before = math.inf, 0.0

    def listener(self, wake: Callable[[], object]) -> Listener:
        return _ChannelListener(self._store, wake, self._deaf)

    def on_commit(self) -> ColumnElement[Any]:
        """It comes to the transaction's id, if that has to be watched."""
        way = cast(bindparam("wake"), Text)
        may_be_prepared = literal_column("current_setting('max_prepared_transactions')") != literal_column("'0'")
        return case(
            (way == literal_column("'never'"), null()),
            ((way == literal_column("'afterwards'")) | may_be_prepared, func.txid_current()),
            else_=_notify(),
        )

    def parameters(self, theirs: Theirs, *, is_due: bool) -> dict[str, Any]:
        now, connection, (last, at) = time.monotonic(), id(theirs.notes), self._last_notifier
        if not is_due:
            way = "never"
        elif self._deaf or (last != connection and now - at < _GAP):  # two that notify could not share a commit
            way = "afterwards"
        else:
            way, self._last_notifier = "with it", (connection, now)
        return {"wake": way, "channel": _channel(self._store)}

    def returned(self, value: Any) -> None:
        if value:
            with self._changed:
                self._watched[value] = time.monotonic()
                self._schedule(_FIRST_LOOK)

    def send(self) -> None:
        if self._store.ready:  # otherwise this process has changed nothing
            with self._changed:
                self._is_asked = True
                self._schedule(0.0)

    def flush(self) -> None:
        with self._changed:
            sender = self._sender
            self._watched = dict.fromkeys(self._watched, -math.inf)  # each gets one more look
            if sender:
                self._schedule(0.0)
        if sender:
            sender.join(STOP_WITHIN)

    def _schedule(self, seconds: float) -> None:
        """The caller holds the lock."""
        if (at := max(time.monotonic() + seconds, self._not_before)) < self._next_round:
            self._next_round = at
            self._changed.notify()
        self._sender = self._sender or try_thread("saga-notifier", self._serve)

    def _serve(self) -> None:
        while True:
            with self._changed:
                while 0 < (seconds := self._next_round - time.monotonic()) < math.inf:
                    self._changed.wait(seconds)
                if not (self._is_asked or self._watched):
                    self._sender, self._next_round = None, math.inf
                    return
                is_asked, watched, now = self._is_asked, self._watched, time.monotonic()
                self._watched = {id: at for id, at in watched.items() if now - at < _WATCH_FOR}
                self._is_asked, self._next_round, self._not_before = False, math.inf, now + _GAP
            ended = self._round(is_asked, list(watched))
            with self._changed:
                for id in ended:
                    self._watched.pop(id, None)
                if self._watched:
                    self._schedule((now - max(self._watched.values())) * _LOOK_SHARE)

    def _round(self, is_asked: bool, ids: list[int]) -> list[int]:
        """Notify if there is cause, and return the transactions that need no more watching."""
        with suppress(StoreError), self._store.connection() as connection:
            ended = connection.execute(_ENDED, {"ids": ids}).all() if ids else []
            if has_committed := any(committed for _, committed in ended):
                for listener in self._deaf.copy():
                    listener.wake()
            if is_asked or has_committed:
                connection.execute(self._notify, {"channel": _channel(self._store)})
            return [id for id, _ in ended]
        return ids


_in_use: WeakSet[Notifications] = WeakSet()


@atexit.register
def _flush_all() -> None:
    """For a short program, such as `saga approve`."""
    for notifications in list(_in_use):
        notifications.flush()


class _ChannelListener(Listener):
    """It has a connection of its own, outside the pool. Behind a pooler it has none, and never sends LISTEN."""

    def __init__(self, store: Store, wake: Callable[[], object], deaf: set[Listener]) -> None:
        super().__init__(store, wake)
        self._deaf = deaf
        deaf.add(self)
        self._interrupt: socket.socket | None = None

    def stop(self, within: float = STOP_WITHIN) -> None:
        self._stopped.set()
        self._deaf.discard(self)
        if self._interrupt:
            with suppress(OSError):
                self._interrupt.send(b".")
        super().stop(within)

    def _listen(self) -> None:
        try:
            while not self._stopped.is_set():
                with self._store.connection() as pooled:
                    driver: Any = pooled.connection.driver_connection
                    try:
                        if is_pooled(driver):
                            return
                    except psycopg.Error:
                        pooled.invalidate()
                        raise
                    pooled.detach()
                    try:
                        self._receive(driver)
                    finally:
                        pooled.invalidate()
                        driver.close()
        finally:
            if not self._stopped.is_set():
                self._deaf.add(self)

    def _receive(self, connection: psycopg.Connection[Any]) -> None:
        """Returns once it is stopped, or the journal's other connections have moved to another server."""
        where, ping_at = location.last_known(self._store), 0.0
        interrupted, self._interrupt = socket.socketpair()
        with interrupted, self._interrupt, selectors.DefaultSelector() as selector:
            selector.register(interrupted, selectors.EVENT_READ)
            selector.register(connection.fileno(), selectors.EVENT_READ)
            connection.add_notify_handler(self._heard)  # for those that come with the reply to a ping
            while not self._stopped.is_set() and where == location.last_known(self._store):
                if time.monotonic() >= ping_at:  # a connection that was lost without a word never becomes readable
                    connection.execute(_LISTEN.format(_channel(self._store)))
                    if not ping_at:
                        self._deaf.discard(self)
                        self.wake()  # for what was committed while nobody listened
                    ping_at = time.monotonic() + _PING_EVERY
                connection.pgconn.consume_input()
                if list(iter(connection.pgconn.notifies, None)):
                    self.wake()
                selector.select(ping_at - time.monotonic())

    def _heard(self, _: psycopg.Notify) -> None:
        self.wake()
