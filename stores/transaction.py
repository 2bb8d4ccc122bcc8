"""A transaction for the application's SQL. It commits only together with its token, a record in the saga's inbox."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from sqlalchemy import Connection, NestedTransaction, RootTransaction, event, exc

from ..effects.outcomes import describe
from .errors import StoreError
from .store import Event, Store

T = TypeVar("T")

_RUNNING_A_STATEMENT = 1  # libpq's PQTRANS_ACTIVE
_NOT_YOURS = "call.connection commits with the journal: do not begin, commit or roll it back. Raise to roll back"


class Transaction:
    """Making one does no I/O. It may be closed from any thread, at any moment, any number of times."""

    connection: Connection

    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._lease = store, lease
        self._in_use = threading.Lock()
        self._alive = threading.Lock()  # keeps a ping from following the connection back into its pool
        self._outer: RootTransaction | None = None
        self._savepoint: NestedTransaction | None = None
        self._closing = self._committing = False
        self._ended = threading.Event()
        self._pinged = time.monotonic()

    def use(self, work: Callable[[], T]) -> T:
        """Run something that needs the connection. A close that comes meanwhile takes effect after it."""
        try:
            with self._in_use:
                if self._closing:
                    raise StoreError("its database transaction has ended")
                return work()
        finally:
            if self._closing:
                self.close()

    def open(self) -> None:
        """Does nothing if it is open."""
        if self._outer is None:
            self.use(self._open)

    def _open(self) -> None:
        store = self._store
        with store._translated():
            connection = store.user_engine.connect()
            try:
                outer = connection.begin()
                store._begin(connection, idle=max(self._lease, 1.0))
            except BaseException:
                connection.close()
                raise
        self.connection, self._outer = connection, outer
        self._driver: Any = connection.connection.driver_connection
        for name in ("begin", "commit"):
            event.listen(connection, name, self._refuse)

    def _refuse(self, _: Connection) -> None:
        if not self._committing:
            raise RuntimeError(_NOT_YOURS)

    def _own(self, work: Callable[[], T]) -> T | StoreError:
        """A step that must not be repeated, so its error is returned."""

        def checked() -> T:
            if not (self._outer and self._outer.is_active):
                raise StoreError(_NOT_YOURS)
            if self.connection.invalidated:
                raise StoreError("its connection was lost", transient=True)
            return work()

        try:
            return self.use(checked)
        except StoreError as error:
            return error
        except (exc.SQLAlchemyError, self._store.driver_error) as error:
            return self.explain(error)

    def explain(self, error: BaseException) -> StoreError:
        """An error of the application's SQL, without the statement's parameters."""
        cause = error.orig if isinstance(error, exc.StatementError) and error.orig else error
        return StoreError(describe(cause).replace("\\n", " "), self._store._is_transient(cause))

    def mark(self) -> StoreError | None:
        """Begin a part that can be rolled back alone."""

        def begin() -> None:
            self._savepoint = self.connection.begin_nested()

        return self._own(begin)

    def end_mark(self, keep: bool) -> StoreError | None:
        assert self._savepoint
        return self._own(self._savepoint.commit if keep else self._savepoint.rollback)

    def commit(self, uid: str, epoch: int, events: list[Event]) -> int | StoreError | None:
        """Returns the token's number in the inbox, or None if the saga has another owner.

        After an error it may have committed all the same. It locks the saga's row before it commits, so after
        `wait_closed` and one more write of that row, the inbox tells.
        """

        def post_and_commit() -> int | None:
            self._closing = True
            seq = self._store.post_on(self.connection, uid, events, epoch)
            if seq is not None:
                with self._alive:
                    self._committing = True
                self.connection.commit()
            return seq

        return self._own(post_and_commit)

    def close(self) -> None:
        """Roll back what is not committed. It does not wait for code that is using the connection."""
        self._closing = True
        if not self._in_use.acquire(blocking=False):
            return
        try:
            with self._alive:
                outer, self._outer = self._outer, None
            if outer:
                try:
                    self._driver.rollback()  # SQLAlchemy skips this after a commit that was refused or failed
                except self._store.driver_error:
                    if not self.connection.closed:
                        self.connection.invalidate()
                with suppress(exc.SQLAlchemyError):
                    self.connection.close()
        finally:
            self._ended.set()
            self._in_use.release()

    def wait_closed(self) -> None:
        self.close()
        self._ended.wait()

    def wants_ping(self) -> bool:
        """The server ends a transaction that is idle for a lease, so that a frozen process does not keep its locks."""
        if time.monotonic() - self._pinged < self._lease / 3:
            return False
        self._pinged = time.monotonic()
        return not self._alive.locked()

    def ping(self) -> None:
        with self._alive, suppress(self._store.driver_error):
            pgconn = self._outer and not self._closing and getattr(self._driver, "pgconn", None)
            if pgconn and pgconn.transaction_status != _RUNNING_A_STATEMENT:
                self._driver.execute("")


class AsyncConnection:
    """`call.connection` for an async function: the methods of SQLAlchemy's AsyncConnection that run SQL."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self.unfinished = 0

    def run_sync(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, T]:
        """Call `fn(connection, ...)` with the sync connection, on another thread."""

        async def run() -> T:
            work = partial(fn, self._transaction.connection, *args, **kwargs)
            try:
                return await asyncio.to_thread(self._transaction.use, work)
            finally:
                self.unfinished -= 1

        self.unfinished += 1
        return run()

    def execute(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(Connection.execute, *args, **kwargs)

    def exec_driver_sql(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(Connection.exec_driver_sql, *args, **kwargs)

    def scalar(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(Connection.scalar, *args, **kwargs)

    def scalars(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return self.run_sync(Connection.scalars, *args, **kwargs)

    def commit(self) -> NoReturn:
        raise RuntimeError(_NOT_YOURS)

    begin = rollback = commit
