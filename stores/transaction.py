"""A transaction for the application's SQL. It commits only together with its token, a record in the saga's inbox."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary, ref

from sqlalchemy import Connection, Engine, RootTransaction, exc

from ..effects.outcomes import describe
from . import forks, patches, sql_text, sqlalchemy_patches, sqlstates
from .call_connection import LentConnection
from .errors import StoreError
from .fenced_write import InboxRow
from .listeners import Listeners, MidTransaction
from .sessions import ENDED, FAILED, IDLE, IN_TRANSACTION, NOT_YOURS, SqliteSession
from .store import Store

if TYPE_CHECKING:
    from .postgres_session import PostgresSession

T = TypeVar("T")

_write_locks: WeakKeyDictionary[Store, ref[Transaction]] = WeakKeyDictionary()  # on SQLite: the last to take it


def refuse_deadlock(store: Store) -> None:
    """Raise if a write would wait for a transaction that only this thread can end, such as a task's on its loop."""
    holder = (found := _write_locks.get(store)) and found()
    if holder and holder._driven_by == (os.getpid(), threading.get_ident()) and not holder._closing:
        raise StoreError(
            f"a transactional effect has the write lock of {store.name}, and waiting for it here would keep it from"
            " ending. On an event loop, use `async with` and `await s.acall(effect, ...)`. Inside the effect, use"
            " `enqueue`"
        )


class Transaction:
    """Making one does no I/O. It may be closed from any thread, at any moment, any number of times."""

    connection: LentConnection
    _session: SqliteSession | PostgresSession
    lazy = False  # BEGIN may wait for the first statement, as its maker checks `is_stale`

    def __init__(self, store: Store, lease: float) -> None:
        self._store, self._lease = store, lease
        self._in_use = threading.Lock()
        self._alive = threading.Lock()  # keeps a ping from following the connection back into its pool
        self._outer: RootTransaction | None = None
        self._closing = self._committing = self._committed = self._marked = False
        self._caller: Context | None = None  # the variables with which the application's listeners last ran
        self._start_error: BaseException | None = None
        self._ended = threading.Event()
        self._pinged = time.monotonic()
        self._driven_by = os.getpid(), threading.get_ident()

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

    @property
    def is_open(self) -> bool:
        return self._outer is not None

    def open(self) -> bool:
        """Does nothing if it is open. False if the server has no connection to spare."""
        try:
            if self._outer is None:
                self.use(self._open)
        except StoreError as error:
            if error.transient and sqlstates.is_full(error):
                return False
            raise
        return True

    def _open(self) -> None:
        with forks.held_off():
            from .orm import OrmSessions  # a program with no transactional effect does not load the ORM

            if is_postgres := self._store.engine.dialect.name == "postgresql":
                from .postgres_session import PostgresSession

        store, listeners = self._store, Listeners(self._store)
        with store._translated():
            connection = LentConnection(store.user_engine)
            try:
                self._session = PostgresSession(connection, store) if is_postgres else SqliteSession()
                if store.app_engine:
                    self._adopt_settings(connection, store.app_engine)
                connection.listeners, connection.orm = listeners, OrmSessions(connection)
                outer, self._pooled = connection.begin(), connection.connection
                self._begin(connection, lazily=self.lazy and not listeners.on_connect)
            except BaseException:
                if getattr(connection._dbapi_connection, "closed", False):
                    connection.invalidate()
                Connection.close(connection)
                raise
        self.connection, self._outer, connection.driver_session = connection, outer, self._session
        if connection.dialect.name == "sqlite":
            _write_locks[store] = ref(self)
        connection.info.update(vars(self._driver).pop("saga_info", {}) if hasattr(self._driver, "saga_info") else {})
        self._options, self._info = connection.get_execution_options(), dict(connection.info)
        listeners.attach(connection)
        connection.lend(self._screen, self._spare)

    @staticmethod
    def _adopt_settings(connection: LentConnection, theirs: Engine) -> None:
        if options := dict(theirs.get_execution_options()):
            options.pop("isolation_level", None)  # `sessions` has applied it, unless it is AUTOCOMMIT
            options.pop("schema_translate_map", None)  # each call has its own
            connection.execution_options(**options)
        if "saga.has_json" not in connection.info:
            sqlalchemy_patches.copy_json_functions(theirs, connection)
            connection.info["saga.has_json"] = True

    def _begin(self, connection: LentConnection, *, lazily: bool) -> None:
        with connection.used_by_journal():
            self._session.begin(connection, self._store, idle=max(self._lease, 1.0), lazily=lazily)
            self._session.guard(self._driver)
            if self._marked:
                self._session.defer(connection, "SAVEPOINT saga_call")

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the server has yet to answer its BEGIN."""
        return self.lazy and self.is_open and self._session.is_unconfirmed

    def confirm(self) -> StoreError | None:
        return self._own(self._session.send_deferred)

    @property
    def is_stale(self) -> bool:
        """Whether its connection turned out to be dead from the start. Nothing ran on it, and `start_over` helps."""
        return self.is_unconfirmed and self._is_lost()

    def start_over(self) -> None:
        """Give up the connection. The next `open` waits until the server has begun the transaction."""
        self.use(self._disconnect)
        self.lazy, self._caller = False, None

    def begin_call(self, schemas: Mapping[str | None, str | None]) -> None:
        """Calls that share the transaction may be for different tenants, so each gets the connection as if it were new.

        Before its first statement, the connection is reset and the application's listeners run, with its variables.
        """
        connection, self._start_error = self.connection, None
        connection._execution_options, connection.before_use = self._options, self._start
        if schemas:
            connection._execution_options = self._options.union({"schema_translate_map": schemas})

    def _start(self) -> None:
        self.check_started()
        connection, is_first, self._caller = self.connection, self._caller is None, copy_context()
        connection.before_use, connection.starting = None, True
        try:
            self._run_listeners(is_first)
        except BaseException as error:
            connection.before_use, self._start_error = self._start, error
            raise
        finally:
            connection.starting = False

    def check_started(self) -> None:
        """A function that ignores a listener's error must not go on without what the listener sets."""
        if self._start_error:
            raise self._start_error

    def _run_listeners(self, is_first: bool) -> None:
        connection, listeners = self.connection, self.connection.listeners
        # On PostgreSQL, SET TRANSACTION must precede the journal's queries. On SQLite, nothing may precede BEGIN.
        begin_first = connection.dialect.name == "postgresql" and bool(listeners.of("begin"))
        if not is_first:
            with connection.used_by_journal():
                self._session.reset(connection, self._store)
            if listeners.on_connect:
                self._forget_notes()
                listeners.run("checkout", MidTransaction(self._driver), self._pooled, self._pooled)
                listeners.run("engine_connect", connection)
        if not (is_first and (listeners.on_connect or begin_first)):
            return listeners.run("begin", connection)
        with self._alive:
            self._session.roll_back(self._driver)  # it holds nothing yet
        self._session.reusable &= not listeners.of("checkout")  # they may commit their settings
        listeners.run("checkout", self._driver, self._pooled, self._pooled)
        listeners.run("engine_connect", connection)
        if begin_first:
            listeners.run("begin", connection)
        self._begin(connection, lazily=True)
        if not begin_first:
            listeners.run("begin", connection)

    def _forget_notes(self) -> None:
        """A listener may skip a setting that `info` says it has made, and a reset has since taken back."""
        self._pooled.info.clear()
        self._pooled.info.update(self._info)

    def _notify(self, name: str) -> None:
        if self._caller is not None:
            self._caller.copy().run(self.connection.listeners.run, name, self.connection)

    @property
    def _driver(self) -> Any:
        """None once the connection is lost, or is back in its pool, where another transaction may have it."""
        return self._pooled.dbapi_connection

    def _status(self) -> int:
        return self._session.status(self._driver)

    def _spare(self) -> None:
        """A rollback in a marked part, as after a failed ORM flush, skips the driver, and fails only that part."""
        if self._marked and not self._closing and (driver := self._driver):
            patches.skip_next_rollback(driver)

    def _screen(self, statement: str, parameters: Any) -> tuple[str, Any]:
        """Outside the transaction, a statement would commit without the token, or the token without the rest."""
        if self._committing:
            return statement, parameters
        if self._closing:
            raise StoreError("its database transaction has ended")
        if not self.connection.starting:
            if self._status() == IDLE:
                raise RuntimeError(ENDED)
        elif (
            self.connection.dialect.name == "sqlite" and self._status() != IDLE and sql_text.begins_on_sqlite(statement)
        ):
            return "SELECT 1", ()  # SQLAlchemy's recipe for transactions on SQLite has a listener send BEGIN
        self._session.screen(statement)
        return statement, parameters

    def _is_lost(self) -> bool:
        return self.connection.invalidated or getattr(self._driver, "broken", False)

    def trouble(self) -> StoreError | None:
        """Why it can no longer commit, if that is known without asking the database."""
        if self._is_lost():
            return StoreError("its connection was lost", transient=True)
        if not (self._outer and self._outer.is_active and self._driver):
            return StoreError(NOT_YOURS)
        return StoreError(ENDED) if self._status() in (IDLE, FAILED) else None

    def _own(
        self, work: Callable[[], T], *, mends: bool = False, before: Callable[[], None] | None = None
    ) -> T | StoreError:
        """A step of the journal's, after the application's `before`. It is not repeated, so its error is returned."""

        def checked() -> T:
            if before and not self.trouble():
                before()
            if (trouble := self.trouble()) and not (mends and self._status() in (IN_TRANSACTION, FAILED)):
                raise trouble
            with self.connection.used_by_journal():
                return work()

        try:
            return self.use(checked)
        except StoreError as error:
            return error
        except (exc.SQLAlchemyError, self._store.driver_error) as error:
            return self._explain(error)

    def explain(self, error: BaseException | None) -> StoreError | None:
        """The error of the application's SQL that is behind a failed call, if any, without its parameters.

        One that another try may not meet counts even if the function wrapped it, or caught it and cannot commit.
        """
        last = self._session.last_error
        # If no statement failed, an error's context is whatever the saga's caller was handling.
        cause = last if last and self.trouble() else self._driver_error_in(error, or_context=last is not None)
        if cause and self._store._is_transient(cause):
            return self._explain(cause)
        if isinstance(error, exc.SQLAlchemyError | self._store.driver_error):
            return self._explain(error)
        if self._is_lost():
            return self.trouble()
        return error if isinstance(error, StoreError) else None

    def _driver_error_in(self, error: BaseException | None, *, or_context: bool) -> BaseException | None:
        seen = set()
        while error is not None and id(error) not in seen:
            if isinstance(error, self._store.driver_error):
                return error
            seen.add(id(error))
            error = error.__cause__ or (error.__context__ if or_context else None)
        return None

    def _explain(self, error: BaseException) -> StoreError:
        cause = error.orig if isinstance(error, exc.StatementError) and error.orig else error
        text = describe(cause).replace("\\n", " ")
        self._store._after_error(cause)
        # Once the server has ended the session, whatever SQLAlchemy raises next says nothing of the call.
        return self._session.explain(cause) or StoreError(text, self._store._is_transient(cause) or self._is_lost())

    def mark(self) -> StoreError | None:
        """Begin a part that can be rolled back alone.

        SQLAlchemy is not told: an ORM session that sees a savepoint drops what it has flushed when it is closed.
        """

        def begin() -> None:
            # The saga's row changes between its calls, and a snapshot that is older than that cannot add the token.
            if self._session.isolation not in ("read committed", "read uncommitted"):
                raise StoreError(
                    f"physical backout cannot run under {self._session.isolation.upper()}. Use undos, or give the"
                    ' coordinator engine.execution_options(isolation_level="READ COMMITTED")'
                )
            self._session.defer(self.connection, "SAVEPOINT saga_call")
            self._marked, self._sessions_before_mark = True, len(self.connection.orm.after_commit)

        return self._own(begin)

    def end_mark(self, keep: bool) -> StoreError | None:
        def end() -> None:
            connection = self.connection
            if connection.in_nested_transaction() or not (self._outer and self._outer.is_active):
                connection.rollback()  # `_spare` keeps this, like the new beginning, from the database
                self._outer = connection.begin()
            if keep:
                self._session.defer(connection, "RELEASE saga_call")
            else:
                self._session.defer(connection, "ROLLBACK TO saga_call", "RELEASE saga_call")
                self._session.send_deferred()  # others may be waiting for its locks
                del connection.orm.after_commit[self._sessions_before_mark :]
            self._marked = False

        return self._own(end, mends=not keep)

    def commit(self, uid: str, epoch: int, write_no: int, token: InboxRow) -> int | StoreError | None:
        """Returns the token's number in the inbox, or None if the saga has another owner or has lost that write.

        After an error it may have committed all the same. It locks the saga's row before it commits, so after
        `wait_closed`, `void` and one more write of that row, the inbox tells.
        """

        def post_and_commit() -> int | None:
            with self._alive:
                self._closing = self._committing = True
            token.text = self._store.rows.pack(token)
            seq = self._session.commit(self.connection, self._store, uid, epoch, write_no, token)
            if seq is not None:
                self._committed, self._committing = True, False  # from here on, SQL is refused again
                self.connection.orm.committed()
            return seq

        return self._own(post_and_commit, before=lambda: self._notify("commit"))

    @property
    def may_commit_late(self) -> bool:
        """After an error in `commit`: whether the server may yet receive it."""
        return self._committing and self._session.may_commit_late

    def void(self) -> None:
        """Have the server refuse its token, unless that has locked the saga's row already."""
        self._session.void(self._store)

    def close(self) -> None:
        """Roll back what is not committed. It does not wait for code that is using the connection."""
        self._closing = True
        if not self._in_use.acquire(blocking=False):
            return
        try:
            self._disconnect()
        finally:
            self._ended.set()
            self._in_use.release()
            self._closed()

    def _disconnect(self) -> None:
        with self._alive:
            outer, self._outer = self._outer, None
        if outer:
            reusable, self.connection.before_use = self._session.reusable, None
            self.connection.orm.end_call()
            self.connection.orm.forget()
            if not self._committed:
                with suppress(Exception):  # nothing may keep it from being rolled back
                    self._notify("rollback")
            try:
                if driver := self._driver:
                    if self.connection.listeners.on_connect:
                        self._forget_notes()
                    self._session.roll_back(driver)  # SQLAlchemy skips this after a commit that was refused or failed
            except self._store.driver_error:
                reusable = False
            if not (reusable or self.connection.closed):
                self.connection.invalidate()
            with suppress(exc.SQLAlchemyError):
                Connection.close(self.connection)

    def _closed(self) -> None:
        """Called, perhaps more than once, when it has no connection and never will."""

    def wait_closed(self) -> None:
        self.close()
        self._ended.wait()

    def wants_ping(self) -> bool:
        """The server ends a transaction that is idle for a lease, so that a frozen process does not keep its locks."""
        if not self.is_open or time.monotonic() - self._pinged < self._lease / 3:
            return False
        self._pinged = time.monotonic()
        return not self._alive.locked()

    def ping(self) -> None:
        with self._alive, suppress(self._store.driver_error):
            if self._outer and not self._closing and self._driver:
                self._session.ping()
