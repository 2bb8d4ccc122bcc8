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

from sqlalchemy import Connection, text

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
# The transaction's level, whether it has temporary tables, and statements that repeat the session's settings.
# The role is last: it may forbid others.
_SET_IN_SESSION = "source = 'session' AND name !~ '^transaction_(isolation|read_only|deferrable)$'"
_AS_FOUND = f"""
SELECT current_setting('transaction_isolation'), pg_my_temp_schema() <> 0,
    string_agg(format('PERFORM set_config(%L, %L, false);', name, setting), ' ' ORDER BY place)
FROM (
    SELECT 0, name, setting FROM pg_settings WHERE {_SET_IN_SESSION}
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
    {reset}; {restore}
    PERFORM set_config('synchronous_commit', durability, true),
        set_config('idle_in_transaction_session_timeout', idle, true);
END $saga_reset$
"""
_DISCARD = "CLOSE ALL; DISCARD TEMP; DISCARD SEQUENCES"
_CLOSE_CURSORS = """
DO $$ DECLARE it text; BEGIN
    FOREACH it IN ARRAY array(SELECT name FROM pg_cursors WHERE name NOT IN ('', 'saga_guard')) LOOP
        EXECUTE format('CLOSE %I', it);
    END LOOP;
END $$
"""
# In place of RESET ALL, which would lose the custom settings that were made on connecting. PostgreSQL cannot list
# those, so their names are taken from the calls' SQL and from stored functions, and their values from a new connection.
_RESET_LISTED = f"PERFORM set_config(name, NULL, false) FROM pg_settings WHERE {_SET_IN_SESSION}"
_SETS = re.compile(r"set_config|\b(?:re)?set\s+(?:local\s+|session\s+)?[\w\"]+\.", re.IGNORECASE)
_CUSTOM_NAME = re.compile(r"[^\W\d][\w$]*(?:\.[\w$]+)+")
_CUSTOM_VALUES = text(r"""
SELECT array_agg(name), array_agg(coalesce(current_setting(name, true), '')) FROM (
    SELECT unnest(CAST(:names AS text[]))
    UNION SELECT found[3]
    FROM pg_proc, regexp_matches(prosrc, '(set_config\W+|\mset\s+(local\s+|session\s+)?)(\w+\.[\w.]+)', 'gi') AS found
    WHERE pg_proc.oid >= 16384 -- not built in
) AS custom(name)
""")
_RESTORE_CUSTOM = text("""
SELECT set_config(name, value, false) FROM unnest(CAST(:names AS text[]), CAST(:values AS text[])) AS it(name, value)
WHERE coalesce(current_setting(name, true), '') <> value
""")
_TEMPORARY = "SELECT type, name FROM sqlite_temp_master WHERE name NOT GLOB 'sqlite_*'"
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
        if "saga.as_found" not in connection.info:
            connection.info["saga.as_found"] = set(connection.exec_driver_sql(_TEMPORARY))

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

    def reset(self, connection: Connection, store: Store) -> None:
        """Between two calls."""
        if not self.reusable:
            for kind, name in set(connection.exec_driver_sql(_TEMPORARY)) - connection.info["saga.as_found"]:
                quoted = connection.dialect.identifier_preparer.quote_identifier(name)
                connection.exec_driver_sql(f"DROP {kind} IF EXISTS temp.{quoted}")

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
        self._custom_names: set[str] = set()

    def begin(self, connection: Connection, store: Store, idle: float) -> None:
        if (key := ("saga.as_found", self._level)) not in connection.info:
            connection.info[key] = connection.exec_driver_sql(_AS_FOUND, execution_options=_VERBATIM).one()
        self.isolation, self._had_temporary, self._restore = connection.info[key]
        store._begin(connection, idle)
        connection.exec_driver_sql(_GUARD)

    def guard(self, driver: Any) -> None:
        patches.replace_commit(driver, not_yours)
        self._driver, self._cursor_factory = driver, driver.cursor_factory
        driver.cursor_factory = _screened(self._cursor_factory)
        driver.saga_custom_names = self._custom_names if self._may_be_set_up else None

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

    def reset(self, connection: Connection, store: Store) -> None:
        """Between two calls. It keeps what the application's code made on connecting."""
        settings = _RESET.format(reset=_RESET_LISTED if self._may_be_set_up else "RESET ALL", restore=self._restore)
        discard = "" if self._may_be_set_up and self._had_temporary else "DISCARD TEMP"
        script = f"{_CLOSE_CURSORS}; {discard}; DISCARD SEQUENCES; {settings}"
        connection.exec_driver_sql(script, execution_options=_VERBATIM)
        if self._may_be_set_up:
            with store.connection() as untouched:
                names, values = untouched.execute(_CUSTOM_VALUES, {"names": list(self._custom_names)}).one()
            if names:
                connection.execute(_RESTORE_CUSTOM, {"names": names, "values": values})

    def finish(self, connection: Connection) -> None:
        """Allow the commit, make it durable, and put back the settings that the connection had."""
        self.reusable &= not self._may_be_set_up
        # A deferred check may wait for a lock. With the saga's row held, the journal would wait behind it.
        settings = _RESET.format(reset="RESET ALL", restore=self._restore)
        script = f"CLOSE saga_guard; SET CONSTRAINTS ALL IMMEDIATE; {_DISCARD}; {settings}; SELECT {DURABLE}"
        connection.exec_driver_sql(script, execution_options=_VERBATIM)

    def explain(self, error: BaseException) -> StoreError | None:
        return None


@cache
def _screened(factory: Any) -> Any:
    """After a ROLLBACK, PostgreSQL commits the rest of a script by itself. So it is refused before it is sent."""

    def screen(driver: Any, query: Any, parameters: object) -> None:
        if status(driver) == IDLE:
            raise RuntimeError(ENDED)
        if hasattr(query, "as_string"):
            query = query.as_string(driver)
        script = query.decode(driver.info.encoding) if isinstance(query, bytes) else str(query)
        escapes = "\\" in script and driver.info.parameter_status("standard_conforming_strings") == "off"
        if sql_text.ends_on_postgres(script, escapes=escapes):
            not_yours()
        if driver.saga_custom_names is not None and _SETS.search(script):
            driver.saga_custom_names.update(_CUSTOM_NAME.findall(f"{script} {parameters}".replace('"', "")))

    def run(driver: Any, execute: Callable[..., Any], query: Any, /, *args: Any, **kwargs: Any) -> Any:
        screen(driver, query, (args, kwargs))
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
