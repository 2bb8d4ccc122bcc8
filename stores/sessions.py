"""A driver's connection, while the application's SQL has it.

That SQL must not end the transaction, even past SQLAlchemy. And what it sets on the connection must not reach the next
call, which may be another tenant's.
"""

from __future__ import annotations

import re
import sqlite3
from typing import Any, NoReturn

from sqlalchemy import Connection

from . import sql_text
from .errors import StoreError
from .fenced_write import InboxRow
from .store import Store

IDLE, ACTIVE, IN_TRANSACTION, FAILED, BAD = range(5)  # libpq's PQTRANS_*
NOT_YOURS = "call.connection commits with the journal: do not begin, commit, roll back or close it. Raise to roll back"
ENDED = (
    "its function went on after its transaction had ended. Put SQL whose error it handles inside"
    " call.connection.begin_nested(), and do not end the transaction with SQL"
)

_SETS_STATE = re.compile(r"\b(?:pragma|attach|temp|temporary)\b", re.IGNORECASE)
_TEMPORARY = "SELECT type, name FROM sqlite_temp_master WHERE name NOT GLOB 'sqlite_*'"


def not_yours(*_: object) -> NoReturn:
    raise RuntimeError(NOT_YOURS)


class SqliteSession:
    """It watches through the trace callback. An authorizer would replace the application's, which cannot be read."""

    isolation = "serializable"
    reusable = True
    last_error = None  # the driver does not report it
    is_unconfirmed = may_commit_late = False
    has_deferred = False  # there are no round trips to save, so every statement runs at once
    _refused = False

    def status(self, driver: sqlite3.Connection | None) -> int:
        return BAD if driver is None else IN_TRANSACTION if driver.in_transaction else IDLE

    def begin(self, connection: Connection, store: Store, idle: float, *, lazily: bool) -> None:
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

    def defer(self, connection: Connection, *statements: str) -> None:
        connection.exec_driver_sql("; ".join(statements))

    def send_deferred(self) -> None:
        """There are none."""

    def commit(
        self, connection: Connection, store: Store, uid: str, epoch: int, write_no: int, token: InboxRow
    ) -> int | None:
        """It needs no reset: a connection that has changed is not used again."""
        seq = store.post_on(connection, uid, token, epoch, write_no)
        if seq is not None:
            self.unguard(connection.connection.dbapi_connection)
            connection.commit()
        return seq

    def void(self, store: Store) -> None:
        """A commit that is on its way has the file's write lock, so the owner's next write waits for it."""

    def roll_back(self, driver: Any) -> None:
        self.unguard(driver)
        driver.rollback()

    def ping(self) -> None:
        """Nothing ends an idle transaction."""

    def explain(self, error: BaseException) -> StoreError | None:
        return StoreError(NOT_YOURS) if self._refused else None
