"""For service authors: a client's token is recorded with the mutation, in the service's own transaction.

One row for each token settles duplicates, early undos and late originals. Every function takes the caller's SQLAlchemy
connection or session first, as `run_sync` passes it, and leaves the commit to the caller.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from ..effects.durations import Duration, seconds
from ..effects.outcomes import SagaError
from ..effects.values import Encoder, canonical, decode
from . import guards
from .durability import DURABLE
from .file_modes import restrict_new_database
from .sqlite import require_recent_sqlite
from .sqlstates import UNTRANSLATABLE

__all__ = ["BadToken", "Mismatch", "Record", "Undone", "create_table", "expire", "lookup", "metadata", "run", "undo"]

log = logging.getLogger("saga")

_Db = TypeVar("_Db", bound=sa.Connection | Session)
_MAX_TOKEN = 255
_NOT_PERMITTED = "42501"
_CREATE_LOCK = int.from_bytes(b"sagaonce")
_INSERT: dict[str, Callable[[sa.Table], Any]] = {"postgresql": postgresql.insert, "sqlite": sqlite.insert}
_NOW = {
    "postgresql": "date_part('epoch', statement_timestamp())",
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
}

metadata = sa.MetaData()
_tokens = sa.Table(
    "once_tokens",
    metadata,
    sa.Column("scope", sa.Text, primary_key=True),
    sa.Column("token", sa.Text, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("fingerprint", sa.Text),
    sa.Column("reply", sa.Text),
    sa.Column("undone", sa.Boolean, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False, index=True),
)
_GUARD = guards.Guard(
    [_tokens],
    marker="once_tokens_was_here",
    blocker="once_keep_this_table_see_saga_alembic_include_object",
    note="staged-saga keeps once_tokens here, and would repeat finished requests without it. Do not drop it."
    " In env.py, give Alembic saga.alembic.include_object",
)


class BadToken(SagaError, ValueError):
    """The token is missing, too long, not printable or not in the database's encoding. Nothing was done."""


class Mismatch(SagaError):
    """The token was first used with other arguments. Nothing was done."""


class Undone(SagaError):
    """The token was undone, before or after its request first arrived. Nothing was done."""


@dataclass(frozen=True, slots=True)
class Record:
    """What became of a token. `reply` is `None` if its undo came first."""

    reply: Any
    undone: bool


def create_table(db: sa.Connection | Session) -> None:
    """Create the table on first use, and refuse if it has been dropped. Any number of processes may do so at once."""
    if _dialect(db) == "postgresql":
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATE_LOCK)))
    _begin(db)
    connection = db.connection() if isinstance(db, Session) else db
    restrict_new_database(connection)
    metadata.create_all(connection)
    try:
        with connection.begin_nested():
            _guard(_tokens, connection)  # the table may be older than its guard
    except sa.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) != _NOT_PERMITTED:
            raise
        log.warning("nothing stops a migration from dropping once_tokens. Call once.create_table as its owner, once")


@sa.event.listens_for(_tokens, "before_create")
def _refuse_if_dropped(table: sa.Table, connection: sa.Connection, **_: object) -> None:
    if guards.present(connection, connection.schema_for_object(table), [_GUARD.marker]):
        raise SagaError(
            f"{table.name} has been dropped. The likely cause is a migration of the application's. A new table would"
            " let finished requests run again, so none was made. Restore it from a backup, or allow an empty one with"
            f" `DROP VIEW {_GUARD.marker}`. {guards.PREVENTION}"
        )


@sa.event.listens_for(_tokens, "after_create")
def _guard(table: sa.Table, connection: sa.Connection, **_: object) -> None:
    _GUARD.install(connection, connection.schema_for_object(table))


@sa.event.listens_for(_tokens, "before_drop")
def _unguard(table: sa.Table, connection: sa.Connection, **_: object) -> None:
    """A drop through our own `metadata` is meant, as in a test's teardown."""
    _GUARD.remove(connection, connection.schema_for_object(table))


def run(db: _Db, token: str, arguments: Any, mutate: Callable[[_Db], Any], *, scope: str = "") -> Any:
    """Call `mutate(db)` unless this token already has, and return the stored form of the first reply.

    A duplicate waits for the transaction that holds its token. If `mutate` raises, its writes and the token are
    rolled back. Raises `Mismatch` for other `arguments`, and `Undone` after an undo.
    """
    fingerprint = _fingerprint(arguments)
    with _claim(db, scope, token) as row:
        if row is None:
            reply = json.dumps(_encode(_call(mutate, db), "the reply"))
            _update(db, scope, token, fingerprint=fingerprint, reply=reply)
            return decode(json.loads(reply))
        if row.fingerprint not in (None, fingerprint):
            raise Mismatch(f"token {token!r} was first used with other arguments; send those, or use a new token")
        if row.undone:
            raise Undone(f"token {token!r} was undone, so its request has no effect; to try again, use a new token")
        return _record(row).reply


def undo(db: _Db, token: str, revert: Callable[[_Db, Any], object], *, scope: str = "") -> bool:
    """Call `revert(db, reply)` once if the request with this token ran, and block that request from now on.

    Returns whether the request had run. A repeat changes nothing and gives the same answer.
    """
    with _claim(db, scope, token) as row:
        if row is None or not row.undone:
            if row is not None:
                _call(revert, db, _record(row).reply)
            _update(db, scope, token, undone=True)
        return row is not None and row.reply is not None


def lookup(db: sa.Connection | Session, token: str, *, scope: str = "") -> Record | None:
    """What is recorded for a token. `None` is not proof of absence: its request may be on its way, or uncommitted."""
    _dialect(db)
    _check(scope, token)
    row = _row_of(db, scope, token, sa.select(_tokens).where(_is(scope, token)))
    return None if row is None else _record(row)


def expire(db: sa.Connection | Session, older_than: Duration, *, limit: int = 1000) -> int:
    """Forget at most `limit` tokens that ran or were undone over `older_than` ago, oldest first. Returns how many."""
    age = seconds(older_than, "older_than", positive=True)
    if type(limit) is not int or limit < 1:
        raise ValueError(f"limit must be a whole number above zero, not {limit!r}")
    key = _tokens.c.scope, _tokens.c.token
    old = sa.select(*key).where(_tokens.c.changed_at < _now(db) - age).order_by(_tokens.c.changed_at).limit(limit)
    # Materialized, since PostgreSQL may otherwise run the subquery again and pass the limit.
    batch = old.with_for_update(skip_locked=True).cte(nesting=True).prefix_with("MATERIALIZED")
    delete = sa.delete(_tokens).where(sa.tuple_(*key).in_(sa.select(batch)))
    return len(db.execute(delete.returning(_tokens.c.requests)).all())


@contextmanager
def _claim(db: sa.Connection | Session, scope: str, token: str) -> Iterator[sa.Row[Any] | None]:
    """Lock a token's row until the transaction ends, and give it: `None` for the first to arrive."""
    _check(scope, token)
    insert = _INSERT[_dialect(db)](_tokens)
    insert = insert.values(scope=scope, token=token, requests=1, undone=False, changed_at=_now(db))
    # An update, not DO NOTHING: one statement locks and reads the row, so no undo or expiry can come between.
    upsert = insert.on_conflict_do_update(index_elements=_tokens.primary_key, set_={"requests": _tokens.c.requests + 1})
    # The client takes the reply as final, so the commit must wait for the disk.
    durable = [sa.literal_column(DURABLE, sa.Text).label("durable")] if _dialect(db) == "postgresql" else []
    _begin(db)
    with db.begin_nested():
        row = _row_of(db, scope, token, upsert.returning(_tokens, *durable))
        assert row
        yield None if row.requests == 1 else row


def _row_of(db: sa.Connection | Session, scope: str, token: str, statement: sa.Executable) -> sa.Row[Any] | None:
    """The token and its scope must come back as they were sent: an encoding may store two characters alike."""
    try:
        row = db.execute(statement).first()
        if row is None or (row.scope, row.token) == (scope, token):
            return row
    except UnicodeError:
        pass
    except sa.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) not in UNTRANSLATABLE:
            raise
    raise BadToken(
        "the token or its scope has a character that the encoding of the database, or of this connection, lacks."
        " Use ASCII, or give both the encoding UTF8"
    )


def _begin(db: sa.Connection | Session) -> None:
    """Make sure that the database, and not only SQLAlchemy, has a transaction open."""
    connection = db.connection() if isinstance(db, Session) else db
    if not connection.in_transaction():
        connection.begin()
    driver: Any = connection.connection.driver_connection
    unbegun = connection.dialect.name == "sqlite" and not driver.in_transaction
    if getattr(connection.connection, "autocommit", False) is True or (unbegun and driver.isolation_level is None):
        raise ValueError("once needs a transaction, and this connection is in autocommit mode; use one that is not")
    if unbegun:
        # Python's sqlite3 begins only before a change. A savepoint taken earlier would commit on its release.
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _record(row: sa.Row[Any]) -> Record:
    if row.reply is None and not row.undone:
        raise SagaError(
            f"token {row.token!r} has no reply, so its outcome is unknown: its mutation committed by itself or used "
            f"its own token. Correct the mutation, check what it did, and delete the token from {_tokens.name}"
        )
    return Record(None if row.reply is None else decode(json.loads(row.reply)), row.undone)


def _update(db: sa.Connection | Session, scope: str, token: str, **values: Any) -> None:
    db.execute(sa.update(_tokens).where(_is(scope, token)).values(changed_at=_now(db), **values))


def _is(scope: str, token: str) -> sa.ColumnElement[bool]:
    return (_tokens.c.scope == scope) & (_tokens.c.token == token)


def _check(scope: object, token: object) -> None:
    if not (isinstance(token, str) and token.strip() and len(token) <= _MAX_TOKEN and token.isprintable()):
        raise BadToken(f"a token must be a string of 1 to {_MAX_TOKEN} printable characters, and not blank")
    if not (isinstance(scope, str) and len(scope) <= _MAX_TOKEN and scope.isprintable()):
        raise ValueError(f"scope must be a string of at most {_MAX_TOKEN} printable characters")


def _dialect(db: object) -> str:
    if not isinstance(db, sa.Connection | Session):
        raise TypeError(
            f"once needs a SQLAlchemy Connection or Session, not {type(db).__name__}: use `with engine.begin() as db`, "
            "or from async code `await db.run_sync(once.run, ...)`"
        )
    dialect = (db.get_bind() if isinstance(db, Session) else db).dialect
    if dialect.name not in _INSERT:
        raise ValueError(f"once needs PostgreSQL or SQLite, not {dialect.name}")
    if dialect.name == "sqlite":
        require_recent_sqlite(dialect)
    return dialect.name


def _now(db: sa.Connection | Session) -> sa.ColumnElement[float]:
    return sa.literal_column(_NOW[_dialect(db)], sa.Double[float]())


def _call(fn: Callable[..., Any], *args: Any) -> Any:
    result = fn(*args)
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("once takes a plain function, not an async one; under run_sync its queries need no await")
    return result


def _encode(value: Any, what: str) -> Any:
    try:
        return Encoder().encode(value)
    except ValueError as error:
        raise ValueError(f"{what} cannot be recorded, so nothing was done: {error}") from None


def _fingerprint(arguments: Any) -> str:
    """A hash that ignores the order of keys, even in a mapping that is stored as a list of pairs."""

    def unordered(node: dict[str, Any]) -> dict[str, Any]:
        return {**node, "v": sorted(node["v"], key=canonical)} if node.get("$") == "dict" else node

    stored = json.loads(canonical(_encode(arguments, "the arguments")), object_hook=unordered)
    return hashlib.sha256(canonical(stored).encode()).hexdigest()
