"""An async `enqueue` does nothing until it is awaited. Its transaction must not commit without it meanwhile.

SQLAlchemy has events for a commit, so that fails. psycopg has none, so the saga is written before the connection's
next statement.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection, event

from . import patches, sqlalchemy_patches
from .call_connection import LentConnection
from .their_connections import is_psycopg

T = TypeVar("T")

_FAIL = "SELECT current_setting('an enqueue that was not awaited has failed')"


def guarded(connection: Any, write: Callable[[], Awaitable[T]], subject: str) -> Coroutine[Any, Any, T]:
    """A coroutine for `write()`. `subject` names the saga and what it runs."""
    if is_psycopg(connection):
        return _Queue.add(connection, write)
    session = getattr(connection, "sync_session", None)
    bind = connection.sync_connection if session is None else session.bind
    for it in (bind,) if session is None else (bind, *sqlalchemy_patches.binds_of(session)):
        if isinstance(it, LentConnection) and it.awaited_as:
            return it.awaited_as.counted(write)
    if session is not None and session.autobegin and not session.in_transaction():
        session.begin()  # no I/O. Without it, a rollback would have no event
    guards = [_Guard.of(it) for it in (session, bind if isinstance(bind, Connection) else None) if it is not None]
    token = object()
    for guard in guards:
        guard.waiting[token] = subject
        guard.autocommits = bind is not None and (patches.isolation_level(bind) or "").upper() == "AUTOCOMMIT"

    async def run() -> T:
        try:
            if not all(token in guard.waiting for guard in guards):
                raise RuntimeError(f"{subject} was not enqueued: its transaction ended before enqueue was awaited")
            return await write()
        finally:
            for guard in guards:
                guard.waiting.pop(token, None)

    return run()


class _Guard:
    """Fails the commit of a sync session or connection while an `enqueue` on it is unfinished."""

    autocommits = False  # then no commit need come, so closing it fails too

    def __init__(self, target: Any) -> None:
        self.waiting: dict[object, str] = {}
        vars(target)["close"] = partial(self._close, target.close)
        if isinstance(target, Connection):
            event.listen(target, "commit", self._before_commit)
            event.listen(target, "rollback", lambda _: self.waiting.clear())
            for name in ("commit", "rollback"):  # these have no event before the connection's first statement
                vars(target)[name] = partial(self._end, target, name)
        else:
            event.listen(target, "before_commit", self._before_session_commit)
            event.listen(
                target, "after_transaction_end", lambda _, ended: None if ended.parent else self.waiting.clear()
            )

    @classmethod
    def of(cls, target: Any) -> _Guard:
        if "saga_guard" not in vars(target):
            target.saga_guard = cls(target)
        guard: _Guard = target.saga_guard
        return guard

    def _refusal(self) -> RuntimeError:
        outcome = (
            "though the other statements have committed" if self.autocommits else "so this transaction cannot commit"
        )
        return RuntimeError(
            f"{next(iter(self.waiting.values()))} was not enqueued, as enqueue was not awaited, {outcome}."
            " With an async connection or session, write `await coordinator.enqueue(...)`"
        )

    def _close(self, close: Callable[[], None]) -> None:
        refusal = self._refusal() if self.waiting and self.autocommits else None
        close()
        if refusal:
            self.waiting.clear()
            raise refusal

    def _before_session_commit(self, _: object) -> None:
        if self.waiting:
            raise self._refusal()

    def _before_commit(self, connection: Connection) -> None:
        if self.waiting:
            refusal = self._refusal()
            self.waiting.clear()
            connection.connection.rollback()  # SQLAlchemy would give it back to its pool in mid-transaction
            raise refusal

    def _end(self, connection: Connection, how: str) -> None:
        if self.waiting and not connection.in_transaction():
            connection.begin()
        getattr(Connection, how)(connection)


class _Queue:
    """Stands in for a psycopg connection's lock, which each of its operations takes first, while writes are queued."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._lock = connection, connection.lock
        self._writes: deque[_Queued[Any]] = deque()
        self._turn = asyncio.Lock()
        self._writer: asyncio.Task[Any] | None = None

    @classmethod
    def add(cls, connection: Any, write: Callable[[], Awaitable[T]]) -> Coroutine[Any, Any, T]:
        if not isinstance(connection.lock, cls):
            connection.lock = cls(connection)
        queue: _Queue = connection.lock
        queue._writes.append(queued := _Queued(write))

        async def result() -> T:
            queued.awaited = True
            await queue._drain()
            if queued.error:
                raise queued.error
            return queued.value

        return result()

    async def _drain(self) -> None:
        async with self._turn:
            self._writer = asyncio.current_task()
            try:
                while self._writes:
                    await self._make(self._writes.popleft())
            finally:
                self._writer = None
                if not self._writes and self._connection.lock is self:
                    self._connection.lock = self._lock

    async def _make(self, queued: _Queued[Any]) -> None:
        try:
            queued.value = await queued.write()
        except BaseException as error:
            queued.error = error
            if not queued.awaited:  # nobody will handle it, so its transaction is made to fail
                with suppress(Exception):
                    await self._connection.execute(_FAIL)
            if not (queued.awaited and isinstance(error, Exception)):
                raise

    async def __aenter__(self) -> None:
        if self._writer is not asyncio.current_task():
            await self._drain()
        await self._lock.__aenter__()

    async def __aexit__(self, *details: object) -> None:
        await self._lock.__aexit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


class _Queued(Generic[T]):
    value: T
    error: BaseException | None = None
    awaited = False

    def __init__(self, write: Callable[[], Awaitable[T]]) -> None:
        self.write = write
