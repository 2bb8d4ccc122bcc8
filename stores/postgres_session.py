"""A psycopg connection, while the application's SQL has it. `sessions.py` has the rules.

The journal's statements are deferred, and go with the application's next one. So a transaction costs one round trip
beyond the application's own: the reset, the token and COMMIT.
"""

from __future__ import annotations

import os
import re
import select
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import psycopg
from sqlalchemy import Connection, text

from . import patches, sql_text, tokens
from .deferred import Carrier, Deferred
from .durability import DURABLE, limit_idling
from .errors import StoreError
from .fenced_write import InboxRow
from .sessions import BAD, ENDED, FAILED, IDLE, IN_TRANSACTION, not_yours
from .store import Store

# PostgreSQL runs a held cursor's query at COMMIT. This one fails, so nothing commits until it is closed.
_GUARD = "DECLARE saga_guard CURSOR WITH HOLD FOR SELECT current_setting('do not COMMIT on call.connection')"
# The server's process, the transaction's level, whether it has temporary tables, and statements that repeat the
# session's settings. The role is last: it may forbid others.
_SET_IN_SESSION = "source = 'session' AND name !~ '^transaction_(isolation|read_only|deferrable)$'"
_AS_FOUND = f"""
SELECT pg_backend_pid(), current_setting('transaction_isolation'), pg_my_temp_schema() <> 0,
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
DO $saga_reset$ DECLARE
    durability text := current_setting('synchronous_commit');
    idle text := current_setting('idle_in_transaction_session_timeout');
BEGIN
    {reset}; {restore}
    PERFORM set_config('synchronous_commit', durability, true),
        set_config('idle_in_transaction_session_timeout', idle, true);
END $saga_reset$
"""
_AS_LOGGED_IN = "SET SESSION AUTHORIZATION DEFAULT"
# A deferred check may wait for a lock. With the saga's row held, the journal would wait behind it.
_FINISH = ("CLOSE saga_guard", "SET CONSTRAINTS ALL IMMEDIATE", "CLOSE ALL", "DISCARD TEMP", "DISCARD SEQUENCES")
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
_COMMIT = b"COMMIT", None
_VERBATIM = {"no_parameters": True}


class PostgresSession:
    """For a connection on which no transaction has begun. A rollback takes back every `SET`; a commit needs a reset."""

    reusable = True
    last_error: Exception | None = None  # of the last statement that the server tried to run, whoever then caught it
    _is_guarded = _is_lazy = False
    _unanswered: tuple[str, str] | None = None  # the saga's uid and the token's mark, once COMMIT is being sent

    def __init__(self, connection: Connection, store: Store) -> None:
        theirs = store.app_engine
        self._level = patches.isolation_level(theirs) if theirs else None
        if self._level and self._level.upper() != "AUTOCOMMIT":
            connection.execution_options(isolation_level=self._level)
        # PostgreSQL cannot list custom settings such as `app.tenant`. If the application's code may have set one when
        # it connected, only connecting again brings that back after a reset.
        if "saga.made_its_own_way" not in (notes := connection.info):
            notes["saga.made_its_own_way"] = bool(theirs and patches.connect_arguments(theirs) is None)
        self._may_be_set_up = notes["saga.made_its_own_way"] or any(
            patches.has_listeners(engine) for engine in (store.user_engine, theirs) if engine
        )
        self._custom_names: set[str] = set()
        self._driver = cast(Any, connection.connection.dbapi_connection)
        self._deferred = Deferred.of(self._driver)
        self._deferred.has_answered, self._driver.saga_session = False, self
        self._cursor_factory = self._driver.cursor_factory = _screened(self._driver.cursor_factory)

    def status(self, driver: Any) -> int:
        found = BAD if driver is None else driver.pgconn.transaction_status
        return IN_TRANSACTION if found == IDLE and self._deferred.statements else found

    def begin(self, connection: Connection, store: Store, idle: float, *, lazily: bool) -> None:
        """`lazily`, BEGIN may wait for the first statement. A dead connection then shows only in that statement.

        Behind a pooler it never does. BEGIN is what waits for a server there, which the function must not have to do.
        """
        if (key := ("saga.as_found", self._level)) not in connection.info:
            connection.info[key] = connection.exec_driver_sql(_AS_FOUND, execution_options=_VERBATIM).one()
        process, self.isolation, self._had_temporary, self._restore = connection.info[key]
        self._deferred.add((limit_idling(idle), _GUARD))
        pgconn = self._driver.pgconn
        is_pooled = process != pgconn.backend_pid
        if lazily and not (pgconn.transaction_status == IDLE and (is_pooled or _has_hung_up(pgconn.socket))):
            self._is_lazy = True
        else:
            self.send_deferred()

    @property
    def is_unconfirmed(self) -> bool:
        """Whether nothing has yet shown that the connection is alive."""
        return self._is_lazy and not self._deferred.has_answered

    def defer(self, connection: Connection, *statements: str) -> None:
        self._deferred.add(statements)

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred.statements)

    def send_deferred(self) -> None:
        self._deferred.send()

    def guard(self, driver: Any) -> None:
        patches.replace_commit(driver, not_yours)
        self._is_guarded, driver.cursor_factory = True, _screened(driver.cursor_factory)

    def roll_back(self, driver: Any) -> None:
        patches.restore(driver)
        driver.cursor_factory = self._cursor_factory
        self._is_guarded, self.last_error, self._deferred.statements = False, None, []
        if driver.pgconn.transaction_status != IDLE:
            driver.rollback()

    def screen(self, statement: str) -> None:
        """Its cursors do that."""

    def execute(self, execute: Callable[..., Any], is_single: bool, query: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a cursor's `execute` or `executemany`."""
        driver = self._driver
        script = query.as_string(driver) if hasattr(query, "as_string") else query
        script = script.decode(driver.info.encoding) if isinstance(script, bytes) else str(script)
        work = partial(execute, query, *args, **kwargs)
        if is_single:
            work = partial(self._deferred.carry, script, work)
        if not self._is_guarded:
            return work()
        self._screen(script, (args, kwargs))
        if self.status(driver) != IN_TRANSACTION:  # an error now only follows from an earlier one
            return work()
        self.last_error = None
        try:
            return work()
        except Exception as error:
            self.last_error = error
            raise

    def _screen(self, script: str, parameters: object) -> None:
        """After a ROLLBACK, PostgreSQL commits the rest of a script by itself. So it is refused before it is sent."""
        if self.status(self._driver) == IDLE:
            raise RuntimeError(ENDED)
        escapes = "\\" in script and self._driver.info.parameter_status("standard_conforming_strings") == "off"
        if sql_text.ends_on_postgres(script, escapes=escapes):
            not_yours()
        if self._may_be_set_up and _SETS.search(script):
            self._custom_names.update(_CUSTOM_NAME.findall(f"{script} {parameters}".replace('"', "")))

    def reset(self, connection: Connection, store: Store) -> None:
        """Between two calls. It keeps what the application's code made on connecting."""
        settings = _RESET.format(reset=_RESET_LISTED if self._may_be_set_up else "RESET ALL", restore=self._restore)
        discard = () if self._may_be_set_up and self._had_temporary else ("DISCARD TEMP",)
        self._deferred.add((_CLOSE_CURSORS, *discard, "DISCARD SEQUENCES", _AS_LOGGED_IN, settings))
        if self._deferred.formats_have_changed:
            self.send_deferred()
        if self._may_be_set_up:
            with store.connection() as untouched:
                names, values = untouched.execute(_CUSTOM_VALUES, {"names": list(self._custom_names)}).one()
            if names:
                connection.execute(_RESTORE_CUSTOM, {"names": names, "values": values})

    def commit(
        self, connection: Connection, store: Store, uid: str, epoch: int, write_no: int, token: InboxRow
    ) -> int | None:
        """Put back the settings that the connection had, post the token and commit durably, in one round trip."""
        self.reusable &= not self._may_be_set_up
        settings = _RESET.format(reset="RESET ALL", restore=self._restore)
        mark, seq = f"void/{os.urandom(16).hex()}", None
        values = {"saga": uid, "owner_epoch": epoch, "owner_write_no": write_no, "token": token.text, "mark": mark}

        def post_and_commit() -> None:
            nonlocal seq
            patches.replace_commit(self._driver, not_yours)
            self._deferred.add((*_FINISH, _AS_LOGGED_IN, settings, f"SELECT {DURABLE}"))
            self._unanswered = uid, mark
            try:
                posted, *_ = self._deferred.send_with(
                    [*tokens.statements(store, self._deferred.encoding, **values), _COMMIT]
                )
                seq = int(posted.get_value(0, 0))
            except psycopg.Error as error:
                if self.status(self._driver) == FAILED:  # the server has skipped the COMMIT
                    self._unanswered = None
                if not tokens.is_refusal(error):
                    raise

        self._driver.commit = post_and_commit  # through SQLAlchemy, which keeps track of the transaction
        connection.commit()
        return seq

    @property
    def may_commit_late(self) -> bool:
        return self._unanswered is not None

    def void(self, store: Store) -> None:
        if self._unanswered:
            tokens.void(store, *self._unanswered)

    def ping(self) -> None:
        if self._driver.pgconn.transaction_status in (IN_TRANSACTION, FAILED):
            self._deferred.ping()

    def explain(self, error: BaseException) -> StoreError | None:
        return None


def _has_hung_up(socket: int) -> bool:
    """Whether it may have. A server has little else to say to a connection that is idle."""
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(0))


@cache
def _screened(factory: Any) -> Any:
    if issubclass(factory, _Screened):
        return factory
    return type(factory.__name__, (_Screened, Carrier, factory), {})


class _Screened:
    connection: Any

    def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        base: Any = super()
        return self.connection.saga_session.execute(base.execute, True, query, *args, **kwargs)

    def executemany(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        base: Any = super()
        return self.connection.saga_session.execute(base.executemany, False, query, *args, **kwargs)
