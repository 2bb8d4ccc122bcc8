"""A driver's connection, while the application's SQL has it.

That SQL must not end the transaction, even past SQLAlchemy. And what it sets on the connection must not reach the next
call, which may be another tenant's.
"""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from sqlalchemy import Connection

from . import patches, sql_text
from .durability import DURABLE
from .errors import StoreError
from .store import Store

IDLE, ACTIVE, IN_TRANSACTION, FAILED, BAD = range(5)  # libpq's PQTRANS_*
NOT_YOURS = "call.connection commits with the journal: do not begin, commit, roll back or close it. Raise to roll back"
ENDED = (
    "its function went on after its transaction had ended. Put SQL whose error it handles inside"
    " call.connection.begin_nested(), and do not end the transaction with SQL"
)

_SETS_STATE = re.compile(r"\b(?:pragma|attach|temp|temporary)\b", re.IGNORECASE)
# PostgreSQL runs a held cursor's query at COMMIT. This one fails, so nothing commits until it is closed.
_GUARD = "DECLARE saga_guard CURSOR WITH HOLD FOR SELECT current_setting('do not COMMIT on call.connection')"
# The transaction's level, and statements that repeat the session's settings. The role is last: it may forbid others.
_AS_FOUND = """
SELECT current_setting('transaction_isolation'),
    string_agg(format('PERFORM set_config(%L, %L, false);', name, setting), ' ' ORDER BY place)
FROM (
    SELECT 0, name, setting FROM pg_settings
    WHERE source = 'session' AND name !~ '^transaction_(isolation|read_only|deferrable)$'
    UNION ALL SELECT 1, 'session_authorization', session_user
    UNION ALL SELECT 2, 'role', current_setting('role')
) AS found(place, name, setting)
"""
# It runs before the commit: the token is then written under the journal's own role and search_path, and a pooler has
# not yet given the server's connection to another client. Two settings are still needed until the commit.
_RESET = """
SET SESSION AUTHORIZATION DEFAULT;
DO $saga_reset$ DECLARE
    durability text := current_setting('synchronous_commit');
    idle text := current_setting('idle_in_transaction_session_timeout');
BEGIN
    RESET ALL; {restore}
    PERFORM set_config('synchronous_commit', durability, true),
        set_config('idle_in_transaction_session_timeout', idle, true);
END $saga_reset$
"""
_DISCARD = "CLOSE ALL; DISCARD TEMP; DISCARD SEQUENCES"
_VERBATIM = {"no_parameters": True}


def not_yours(*_: object) -> NoReturn:
    raise RuntimeError(NOT_YOURS)


def status(driver: Any) -> int:
    if isinstance(driver, sqlite3.Connection):
        return IN_TRANSACTION if driver.in_transaction else IDLE
    return BAD if driver is None else int(driver.pgconn.transaction_status)


def on(connection: Connection, store: Store) -> SqliteSession | PostgresSession:
    """For a connection on which no transaction has begun."""
    return SqliteSession() if connection.dialect.name == "sqlite" else PostgresSession(connection, store)


class SqliteSession:
    """It watches through the trace callback. An authorizer would replace the application's, which cannot be read."""

    isolation = "serializable"
    reusable = True
    last_error = None  # the driver does not report it
    _refused = False

    def begin(self, connection: Connection, store: Store, idle: float) -> None:
        store._begin(connection, idle)

    def guard(self, driver: Any) -> None:
        def trace(statement: str) -> None:
            commits = sql_text.commits_on_sqlite(statement)
            if commits and driver.in_transaction:
                driver.rollback()  # an older SQLite, such as 3.35, runs COMMIT and BEGIN in spite of an interrupt
            if commits or self._refused or not driver.in_transaction:
                self._refused = True
                driver.interrupt()  # SQLite looks for this before a statement's first step
            elif _SETS_STATE.search(statement, 0, 1000):
                self.reusable = False

        driver.set_trace_callback(trace)

    def unguard(self, driver: Any) -> None:
        driver.set_trace_callback(None)

    def screen(self, statement: str) -> None:
        if sql_text.ends_on_sqlite(statement):
            not_yours()

    def reset_settings(self, connection: Connection) -> None:
        """It has none that last for a transaction."""

    def finish(self, connection: Connection) -> None:
        """A connection that has changed is not used again."""

    def explain(self, error: BaseException) -> StoreError | None:
        return StoreError(NOT_YOURS) if self._refused else None


class PostgresSession:
    """A rollback takes back every `SET`, so only a commit needs a reset."""

    reusable = True

    def __init__(self, connection: Connection, store: Store) -> None:
        theirs = store.app_engine
        self._level = patches.isolation_level(theirs) if theirs else None
        if self._level and self._level.upper() != "AUTOCOMMIT":
            connection.execution_options(isolation_level=self._level)
        # PostgreSQL cannot list custom settings such as `app.tenant`. If the application's code may have set one when
        # it connected, only connecting again brings that back after a reset.
        self._may_be_set_up = patches.has_listeners(store.user_engine) or bool(
            theirs and (patches.connect_arguments(theirs) is None or patches.has_listeners(theirs))
        )

    def begin(self, connection: Connection, store: Store, idle: float) -> None:
        if (key := ("saga.as_found", self._level)) not in connection.info:
            isolation, restore = connection.exec_driver_sql(_AS_FOUND, execution_options=_VERBATIM).one()
            connection.info[key] = isolation, _RESET.format(restore=restore)
        self.isolation, self._reset = connection.info[key]
        store._begin(connection, idle)
        connection.exec_driver_sql(_GUARD)

    def guard(self, driver: Any) -> None:
        patches.replace_commit(driver, not_yours)
        self._driver, self._cursor_factory = driver, driver.cursor_factory
        driver.cursor_factory = _screened(self._cursor_factory)

    def unguard(self, driver: Any) -> None:
        patches.restore(driver)
        driver.saga_error = None
        driver.cursor_factory = self._cursor_factory

    @property
    def last_error(self) -> Exception | None:
        """Of the last statement that the server tried to run, whatever the application then did with it."""
        return getattr(self._driver, "saga_error", None)

    def screen(self, statement: str) -> None:
        """Its cursors do that."""

    def reset_settings(self, connection: Connection) -> None:
        """Between two calls, unless that would lose what only connecting can set."""
        if not self._may_be_set_up:
            connection.exec_driver_sql(self._reset, execution_options=_VERBATIM)

    def finish(self, connection: Connection) -> None:
        """Allow the commit, make it durable, and put back the settings that the connection had."""
        self.reusable &= not self._may_be_set_up
        # A deferred check may wait for a lock. With the saga's row held, the journal would wait behind it.
        script = f"CLOSE saga_guard; SET CONSTRAINTS ALL IMMEDIATE; {_DISCARD}; {self._reset}; SELECT {DURABLE}"
        connection.exec_driver_sql(script, execution_options=_VERBATIM)

    def explain(self, error: BaseException) -> StoreError | None:
        return None


@cache
def _screened(factory: Any) -> Any:
    """After a ROLLBACK, PostgreSQL commits the rest of a script by itself. So it is refused before it is sent."""

    def screen(driver: Any, query: Any) -> None:
        if status(driver) == IDLE:
            raise RuntimeError(ENDED)
        if hasattr(query, "as_string"):
            query = query.as_string(driver)
        script = query.decode(driver.info.encoding) if isinstance(query, bytes) else str(query)
        escapes = "\\" in script and driver.info.parameter_status("standard_conforming_strings") == "off"
        if sql_text.ends_on_postgres(script, escapes=escapes):
            not_yours()

    def run(driver: Any, execute: Callable[..., Any], query: Any, /, *args: Any, **kwargs: Any) -> Any:
        screen(driver, query)
        if status(driver) != IN_TRANSACTION:  # an error now only follows from an earlier one
            return execute(query, *args, **kwargs)
        driver.saga_error = None
        try:
            return execute(query, *args, **kwargs)
        except Exception as error:
            driver.saga_error = error
            raise

    class Cursor(factory):  # type: ignore[misc]
        def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
            return run(self.connection, super().execute, query, *args, **kwargs)

        def executemany(self, query: Any, *args: Any, **kwargs: Any) -> Any:
            return run(self.connection, super().executemany, query, *args, **kwargs)

    return Cursor
