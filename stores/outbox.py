"""Writes a new saga in the caller's own transaction, so that it exists if and only if that commits."""

from __future__ import annotations

import inspect
from typing import Any

from sqlalchemy import Connection, exists, literal, select

from .schema import history, sagas
from .store import Store, Write

_KINDS = "a SQLAlchemy Connection or Session (sync or async), or a psycopg connection"


def is_async(connection: object) -> bool:
    return hasattr(connection, "run_sync") or inspect.iscoroutinefunction(getattr(connection, "execute", None))


def add(store: Store, connection: Any, write: Write) -> bool:
    """Returns False, having added nothing, if the saga's id is taken."""
    if _is_psycopg(connection):
        import psycopg

        with psycopg.Cursor(connection) as cursor:
            for statement in _compiled(store, write):
                cursor.execute(*statement)
            return cursor.rowcount == 1
    if hasattr(connection, "get_bind"):
        connection = connection.connection()
    if not isinstance(connection, Connection):
        raise TypeError(f"enqueue needs {_KINDS}, not {type(connection).__name__}")
    _check_kind(store, connection.dialect.name)
    store.prepare_beside(connection)
    options = {"schema_translate_map": {None: store.schema}, "preserve_rowcount": True}
    return [connection.execute(it, execution_options=options).rowcount for it in _statements(store, write)][-1] == 1


async def aadd(store: Store, connection: Any, write: Write) -> bool:
    if _is_psycopg(connection):
        import psycopg

        async with psycopg.AsyncCursor(connection) as cursor:
            for statement in _compiled(store, write):
                await cursor.execute(*statement)
            return cursor.rowcount == 1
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


def _statements(store: Store, write: Write) -> list[Any]:
    """The history goes first, so that no worker finds a saga without one, even in autocommit mode."""
    first = select(literal(write.uid), literal(write.seq), literal(write.events))
    row = {name: value for name, value in write._asdict().items() if name in sagas.c}
    return [
        history.insert().from_select(list(history.c), first.where(~exists().where(sagas.c.id == write.id))),
        store.insert(sagas).values(row).on_conflict_do_nothing(),
    ]


def _compiled(store: Store, write: Write) -> list[tuple[Any, Any]]:
    _check_kind(store, "postgresql")
    store.prepare()
    options: dict[str, Any] = {"schema_translate_map": {None: store.schema}, "render_schema_translate": True}
    compiled = [it.compile(store.engine, **(options if store.schema else {})) for it in _statements(store, write)]
    return [(str(it), it.params) for it in compiled]
