"""Which of PostgreSQL's errors are no fault of the statement, so that the same work may succeed on another try.

psycopg's classes do not say. Its `OperationalError` includes a row that is too large, and leaves out two timeouts.
"""

from __future__ import annotations

import re

UNTRANSLATABLE = ("22P05", "22021")  # a character that an encoding lacks, or bytes that it does not allow
READ_ONLY = "25006"  # a write on a standby, as after a failover. Only a new connection can find the primary
_TRANSIENT = (
    "08",  # the connection failed. PgBouncer gives all its own errors this class
    "40",  # a serialization failure, a deadlock, a conflict with recovery
    "53",  # no disk space, memory or connection to spare
    "57",  # statement_timeout, idle_session_timeout, a cancel, a shutdown, a crash
    "58",  # an I/O error
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout
    "55006",  # the object is in use
    "55P03",  # lock_timeout
    "72000",  # the snapshot is too old
    READ_ONLY,
)

# A refusal to connect has no SQLSTATE, only words. In another language, each of these is taken for an outage.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|does not exist|does not support SSL|certificate|invalid \S+ value"
    r"|conversion between \S+ and \S+ is not supported"
)
_FULL = re.compile(r"too many (clients|connections)|connection slots are reserved|no more connections allowed")


def is_transient(error: BaseException) -> bool:
    import psycopg

    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError) and not _REFUSED.search(str(error))
    return error.sqlstate.startswith(_TRANSIENT) or error.diag.severity_nonlocalized in ("FATAL", "PANIC")


def is_full(error: BaseException) -> bool:
    """Whether the server refused to connect because it has no connection to spare."""
    return bool(_FULL.search(str(error)))
