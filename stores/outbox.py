"""Writes a new saga in the caller's own transaction, so that it exists if and only if that commits."""

from __future__ import annotations

import inspect
import os
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from sqlalchemy import Connection, bindparam, select

from .fenced_write import Write
from .schema import VERSION, history, sagas, version
from .store import Store

if TYPE_CHECKING:
    import psycopg
    from sqlalchemy.ext import asyncio as aio
    from sqlalchemy.orm import Session, scoped_session

    from ..effects.connections import CallConnection, CallSession


class _DjangoConnection(Protocol):
    in_atomic_block: bool


class _DjangoProxy(Protocol):
    """`django.db.connection`, as pyright sees it without stubs."""

    @property
    def _alias(self) -> Any: ...


SyncConnection: TypeAlias = (
    "Connection | Session | scoped_session[Any] | psycopg.Connection[Any] | _DjangoConnection | _DjangoProxy"
)
AsyncConnection: TypeAlias = (
    "aio.AsyncConnection | aio.AsyncSession | aio.async_scoped_session[Any] | psycopg.AsyncConnection[Any]"
)
# `call.connection` and `call.session` match both. Their overload comes first, and its result may be awaited or not.
EitherConnection: TypeAlias = "CallConnection | CallSession"

_KINDS = "a SQLAlchemy Connection or Session (sync or async), or a psycopg connection"
_NAMES = ("id", "needs")  # the only values that may not be ASCII
_built: dict[tuple[type[Store], str], list[Any]] = {}


def is_async(connection: object) -> bool:
    return hasattr(connection, "run_sync") or inspect.iscoroutinefunction(getattr(connection, "execute", None))


def add(store: Store, connection: Any, write: Write) -> bool:
    """Returns False, having added nothing, if the saga's id is taken or the schema is not this release's."""
    if _is_psycopg(connection):
        import psycopg

        *adding, take_back = _compiled(store, write)
        with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            for statement in adding:
                cursor.execute(*statement)
            if not (added := bool(cursor.fetchall())):
                cursor.execute(*take_back)
        return added
    if hasattr(connection, "get_bind"):
        connection = connection.connection()
    if not isinstance(connection, Connection):
        raise TypeError(f"enqueue needs {_KINDS}, not {type(connection).__name__}")
    _check_kind(store, connection.dialect.name)
    if connection.dialect.name == "sqlite":
        _check_file(store, connection)
    store.prepare_beside(connection)
    options = {"schema_translate_map": {None: store.schema}}
    (log, row, unlog), values = _statements(store), _values(store, write)
    connection.execute(log, values, execution_options=options)
    if not (added := bool(connection.execute(row, values, execution_options=options).all())):
        connection.execute(unlog, values, execution_options=options)
    return added


async def aadd(store: Store, connection: Any, write: Write) -> bool:
    if _is_psycopg(connection):
        import psycopg

        *adding, take_back = _compiled(store, write)
        async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            for statement in adding:
                await cursor.execute(*statement)
            if not (added := bool(await cursor.fetchall())):
                await cursor.execute(*take_back)
        return added
    if hasattr(connection, "get_bind"):
        connection = await connection.connection()
    if not hasattr(connection, "run_sync"):
        raise TypeError(f"enqueue needs {_KINDS}, not {type(connection).__name__}")
    return bool(await connection.run_sync(lambda plain: add(store, plain, write)))


def _is_psycopg(connection: object) -> bool:
    return hasattr(connection, "pgconn")


def _check_kind(store: Store, dialect: str) -> None:
    if dialect != store.engine.dialect.name:
        raise TypeError(f"enqueue needs a connection to the journal's database, {store.name}, and this is {dialect}")


def _check_file(store: Store, connection: Connection) -> None:
    """On first use the tables would be made in the other file, where no worker looks."""
    theirs, ours = connection.exec_driver_sql("PRAGMA database_list").all()[0].file, str(store.engine.url.database)
    if not (theirs and os.path.exists(ours) and os.path.samefile(theirs, ours)):
        raise TypeError(
            f"enqueue needs a connection to the journal's database, {store.name}, and this is to {theirs or 'memory'}"
        )


def _statements(store: Store) -> list[Any]:
    """Two that add the saga, and one that takes the first back if the second finds the id taken.

    The history goes first, so that no worker finds a saga without one, even in autocommit mode.
    """
    if (kind := (type(store), store.encoding)) not in _built:
        row = {name: bindparam(f"new_{name}", type_=sagas.c[name].type) for name in Write._fields if name in sagas.c}
        log = {column.name: bindparam(f"new_{column.name}", type_=column.type) for column in history.c}
        values = {**row, "due": store.at_once(row["due"]), **{name: store.verbatim(row[name]) for name in _NAMES}}
        adding = store.insert(sagas).from_select(
            values, select(*values.values()).where(version.c.version_num == VERSION)
        )
        _built[kind] = [
            history.insert().values(log),
            adding.on_conflict_do_nothing().returning(sagas.c.uid),
            history.delete().where(history.c.uid == log["uid"]),
        ]
    return _built[kind]


def _values(store: Store, write: Write) -> dict[str, Any]:
    values = write._asdict()
    values |= {name: store.encode(values[name]) for name in _NAMES if values[name] is not None}
    return {f"new_{name}": value for name, value in values.items()}


def _compiled(store: Store, write: Write) -> list[tuple[Any, Any]]:
    _check_kind(store, "postgresql")
    store.prepare()
    return [(text, constants | _values(store, write)) for text, constants in map(store.compile, _statements(store))]
