"""The kinds of connection that `enqueue` takes, each behind one interface."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, StaticPool, create_engine, exc
from sqlalchemy import inspect as inspect_mapped
from sqlalchemy.dialects import registry

from . import sqlalchemy_patches
from .schema import sagas

KINDS = "a SQLAlchemy Connection or Session (sync or async), a psycopg connection, or Django's connection"
_ANY_WRITE = sagas.insert()
_notes: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


class Statement(NamedTuple):
    clause: Any
    values: dict[str, Any]
    schema: str | None = None
    has_rows: bool = True


class Theirs(Protocol):
    @property
    def dialect(self) -> str: ...

    @property
    def notes(self) -> dict[Any, Any]:
        """They last as long as the connection to the server."""

    def run(self, statement: Statement) -> Any:
        """Its rows, or for psycopg's async connection an awaitable of them."""

    def as_sqlalchemy(self) -> Any:
        """On SQLite: a context manager for a SQLAlchemy connection in the same transaction."""


def is_psycopg(connection: object) -> bool:
    return hasattr(connection, "pgconn")


def is_async(connection: object) -> bool:
    return hasattr(connection, "run_sync") or inspect.iscoroutinefunction(getattr(connection, "execute", None))


def unscoped(connection: Any) -> Any:
    """For a scoped session, the session of this thread or task."""
    return (
        connection.registry() if hasattr(type(connection), "remove") and hasattr(connection, "get_bind") else connection
    )


def within(connection: Any, dialect: str) -> Iterator[Theirs]:
    """What could be the journal's connection: the one given, or each of a session's. None is opened before its turn."""
    if isinstance(connection, Connection):
        yield _Sqlalchemy(connection)
    elif is_psycopg(connection):
        yield _Psycopg(connection)
    elif hasattr(connection, "in_atomic_block"):
        yield _Django(connection)
    elif hasattr(connection, "get_bind"):
        binds = _binds(connection)
        for bind in [it for it in binds if it.dialect.name == dialect] or binds[:1]:
            yield _Sqlalchemy(connection.connection(bind_arguments={"bind": bind}))
    else:
        raise TypeError(f"enqueue needs {KINDS}, not {type(connection).__name__}")


def _binds(session: Any) -> list[Any]:
    """Those that it writes to come first."""
    found = [session.get_bind(mapper) for mapper in dict.fromkeys(inspect_mapped(it).mapper for it in session.new)]
    with suppress(exc.UnboundExecutionError):
        found.append(session.get_bind(clause=_ANY_WRITE))
    return list(dict.fromkeys(found + sqlalchemy_patches.binds_of(session)))


class _Sqlalchemy:
    def __init__(self, connection: Connection) -> None:
        self._connection, self.dialect, self.notes = connection, connection.dialect.name, connection.info

    def run(self, statement: Statement) -> Any:
        options = {"schema_translate_map": {None: statement.schema}, "stream_results": False}
        result = self._connection.execute(statement.clause, statement.values, execution_options=options)
        return result.all() if statement.has_rows else None

    @contextmanager
    def as_sqlalchemy(self) -> Iterator[Connection]:
        yield self._connection


@cache
def _pyformat(dialect: str) -> Dialect:
    found: Dialect = registry.load("postgresql.psycopg" if dialect == "postgresql" else dialect)(paramstyle="pyformat")
    return found


@lru_cache(256)
def _compiled(clause: Any, dialect: str, schema: str | None) -> tuple[str, dict[str, Any]]:
    where = {"schema_translate_map": {None: schema}, "render_schema_translate": True} if schema else {}
    compiled = clause.compile(dialect=_pyformat(dialect), **where)
    return compiled.string, compiled.params


def _for_driver(statement: Statement, dialect: str) -> tuple[Any, dict[str, Any]]:
    text, constants = _compiled(statement.clause, dialect, statement.schema)
    return text, constants | statement.values


class _Psycopg:
    """Its cursors are plain ones, whatever factories the connection has."""

    dialect = "postgresql"

    def __init__(self, connection: Any) -> None:
        self._connection, self.notes = connection, _notes.setdefault(connection, {})

    def run(self, statement: Statement) -> Any:
        import psycopg

        if isinstance(self._connection, psycopg.AsyncConnection):
            return self._arun(statement)
        with psycopg.Cursor(self._connection, row_factory=psycopg.rows.tuple_row) as cursor:
            cursor.execute(*_for_driver(statement, self.dialect))
            return cursor.fetchall() if statement.has_rows else None

    async def _arun(self, statement: Statement) -> Any:
        import psycopg

        async with psycopg.AsyncCursor(self._connection, row_factory=psycopg.rows.tuple_row) as cursor:
            await cursor.execute(*_for_driver(statement, self.dialect))
            return await cursor.fetchall() if statement.has_rows else None

    def as_sqlalchemy(self) -> Any:
        raise AssertionError("psycopg has no SQLite")


class _Django:
    """Through Django's cursor, so errors are Django's, and a broken `atomic()` block is refused."""

    def __init__(self, connection: Any) -> None:
        self._connection, self.dialect = connection, connection.vendor

    @property
    def notes(self) -> dict[Any, Any]:
        self._connection.ensure_connection()
        return _notes.setdefault(self._connection.connection, {})

    def run(self, statement: Statement) -> Any:
        with self._connection.cursor() as cursor:
            cursor.execute(*_for_driver(statement, self.dialect))
            return cursor.fetchall() if statement.has_rows else None

    def as_sqlalchemy(self) -> Connection:
        borrowed = _Borrowed(self._connection.connection)
        return create_engine("sqlite://", creator=lambda: borrowed, poolclass=StaticPool).connect()


class _Borrowed:
    """A sqlite3 connection whose transaction and functions SQLAlchemy must leave as they are."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        if name in ("commit", "rollback", "close", "create_function"):
            return lambda *args, **kwargs: None
        return getattr(self._driver, name)
