"""`call.connection`: a SQLAlchemy connection that the application's SQL and the journal's take turns on."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from sqlalchemy import (
    Connection,
    CursorResult,
    Engine,
    NestedTransaction,
    PoolProxiedConnection,
    RootTransaction,
    event,
)
from sqlalchemy.util import await_only, concurrency

from . import forks, sqlalchemy_patches
from .sessions import SqliteSession, not_yours

if TYPE_CHECKING:
    from .listeners import Listeners
    from .orm import OrmSessions
    from .postgres_session import PostgresSession

T = TypeVar("T")

_OTHER_NAMES = ("stream", "stream_scalars", "get_raw_connection", "dialect")  # beside those of the class `Connection`

_screened: WeakSet[Engine] = WeakSet()
_adding_screen = threading.Lock()


class LentConnection(Connection):
    """The application's execution options and listeners apply to it, except while it is `for_journal`."""

    listeners: Listeners
    orm: OrmSessions
    driver_session: SqliteSession | PostgresSession | None = None
    for_journal = False
    starting = False  # the listeners for the start of a connection or a transaction are running
    before_use: Callable[[], None] | None = None
    awaited_as: AsyncConnection | None = None  # while an async function has it

    screen: Callable[[str, Any], tuple[str, Any]] | None = None  # once it is lent
    _before_rollback: Callable[[], None] | None = None

    def lend(self, screen: Callable[[str, Any], tuple[str, Any]], before_rollback: Callable[[], None]) -> None:
        """From here on, only the journal may begin or commit, and `screen` sees each statement and its parameters.

        It adds no listener to the connection, which SQLAlchemy is slow to do.
        """
        self.screen, self._before_rollback = screen, before_rollback
        if self.engine not in _screened:
            with forks.held_off(), _adding_screen:
                event.listen(self.engine, "before_cursor_execute", _screen, retval=True)  # a repeat is ignored
                _screened.add(self.engine)

    @contextmanager
    def used_by_journal(self) -> Iterator[None]:
        before = self.for_journal, self._execution_options
        self.for_journal, self._execution_options = True, self.engine._execution_options
        try:
            yield
        finally:
            self.for_journal, self._execution_options = before

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (wrapper := self.awaited_as) and not wrapper.on_its_thread:
            result = wrapper.wait_for(partial(self._run, method, *args, **kwargs))
            if isinstance(result, CursorResult) and result.cursor is not None:
                cursor: Any = _Cursor(result.cursor, wrapper)
                result.cursor = cursor
            return result
        if self.before_use and not self.for_journal:
            self.before_use()
        return method(*args, **kwargs)

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().execute, *args, **kwargs)

    def scalar(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().scalar, *args, **kwargs)

    def exec_driver_sql(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().exec_driver_sql, *args, **kwargs)

    @property
    def connection(self) -> PoolProxiedConnection:
        """SQL on the driver must not get past a listener that restricts it, or ahead of BEGIN."""
        session = self.driver_session
        if session and (self.before_use or session.has_deferred) and not self.for_journal:
            self._run(session.send_deferred)
        return super().connection

    @property
    def info(self) -> Any:
        return super().connection.info

    def begin_nested(self) -> NestedTransaction:
        self.orm.before_savepoint()
        return super().begin_nested()

    def commit(self) -> None:
        if not self.starting:  # a listener ends what it began, so that the connection is handed over idle
            super().commit()

    def rollback(self) -> None:
        if not self.starting:
            super().rollback()

    def _begin_impl(self, transaction: RootTransaction) -> None:
        if self.screen and not self.for_journal:
            not_yours()
        super()._begin_impl(transaction)

    def _commit_impl(self) -> None:
        if not self.for_journal:
            not_yours()
        super()._commit_impl()

    def _rollback_impl(self) -> None:
        """On an event loop, the driver would block behind a cancelled statement. The call's failure rolls back."""
        if not self.awaited_as or self.awaited_as.on_its_thread:
            with self.used_by_journal():
                if self._before_rollback:
                    self._before_rollback()
                super()._rollback_impl()

    close = not_yours  # it would go back to its pool in mid-transaction


def _screen(connection: Connection, cursor: object, statement: str, parameters: Any, *_: object) -> tuple[str, Any]:
    screen = connection.screen if isinstance(connection, LentConnection) else None
    return screen(statement, parameters) if screen else (statement, parameters)


@cache
def _awaited_methods() -> list[str]:
    from sqlalchemy.ext.asyncio import AsyncSession

    return [name for name, it in vars(AsyncSession).items() if inspect.iscoroutinefunction(it) and name[0] != "_"]


class AsyncConnection:
    """`call.connection` for an async function. Each statement runs on a thread, on the sync connection.

    Its own methods need no greenlet. The rest are those of SQLAlchemy's `AsyncConnection`.
    """

    def __init__(self, connection: LentConnection, use: Callable[[Callable[[], Any]], Any]) -> None:
        self.sync_connection, self._use = connection, use
        self.unfinished = 0
        self._thread_id: int | None = None
        # In a shared pool, statements that wait for a lock could take every thread from the one that holds it.
        self._thread = ThreadPoolExecutor(1, "saga-sql", self._note_thread)
        connection.awaited_as = self

    def _note_thread(self) -> None:
        self._thread_id = threading.get_ident()

    @property
    def on_its_thread(self) -> bool:
        return self._thread_id == threading.get_ident()

    def release(self) -> None:
        self.sync_connection.awaited_as = None
        self._thread.shutdown(wait=False)

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        return self._thread.submit(contextvars.copy_context().run, self._use, work)

    def counted(self, start: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, T]:
        """A coroutine that is `unfinished` from now on, so that the call fails if it is never awaited."""

        async def run() -> T:
            try:
                return await start(*args, **kwargs)
            finally:
                self.unfinished -= 1

        self.unfinished += 1
        return run()

    def count_calls(self, async_session: Any) -> None:
        for name in _awaited_methods():
            setattr(async_session, name, partial(self.counted, getattr(async_session, name)))

    def _on_thread(self, work: Callable[[], T]) -> Coroutine[Any, Any, T]:
        return self.counted(lambda: asyncio.wrap_future(self._submit(work)))

    @property
    def in_greenlet(self) -> bool:
        """Whether this is sync code that SQLAlchemy runs for an awaited method, so that it can wait for the loop."""
        return "real" in vars(self) and concurrency.in_greenlet()

    def wait_for(self, work: Callable[[], T]) -> T:
        """From sync code. It blocks only where nothing can be awaited, as when an attribute is loaded lazily."""
        return await_only(self._on_thread(work)) if self.in_greenlet else self._submit(work).result()

    def run_sync(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, T]:
        """Call `fn(connection, ...)` with the sync connection, on another thread."""
        return self._on_thread(partial(fn, self.sync_connection, *args, **kwargs))

    def execute(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(LentConnection.execute, *args, **kwargs)

    def exec_driver_sql(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(LentConnection.exec_driver_sql, *args, **kwargs)

    def scalar(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(LentConnection.scalar, *args, **kwargs)

    def scalars(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(LentConnection.scalars, *args, **kwargs)

    begin = commit = rollback = close = not_yours

    @cached_property
    def real(self) -> Any:
        from sqlalchemy.ext.asyncio import AsyncConnection

        engine: Any = SimpleNamespace(sync_engine=self.sync_connection.engine)
        return AsyncConnection(engine, self.sync_connection)

    @property
    def sync_engine(self) -> Connection:
        """What `AsyncSession(call.connection)` binds its sync session to."""
        if (session := sqlalchemy_patches.async_session_being_made()) is not None:
            self.count_calls(session)
        connection: Connection = self.real.sync_connection
        return connection

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(Connection, name) or name in _OTHER_NAMES):
            raise AttributeError(name)  # without importing greenlet to find that out
        return getattr(self.real, name)


class _Cursor:
    """A driver's cursor, as SQLAlchemy's async results expect one."""

    def __init__(self, cursor: Any, wrapper: AsyncConnection) -> None:
        self._cursor, self._wrapper = cursor, wrapper

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._cursor, name)
        if name.startswith("fetch") and self._wrapper.in_greenlet:  # a stream fetches from the server
            return lambda *args: self._wrapper.wait_for(partial(found, *args))
        return found

    async def _async_soft_close(self) -> None:
        """It is closed once its rows are read."""
