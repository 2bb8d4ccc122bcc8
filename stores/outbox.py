"""Writes a new saga in the caller's own transaction, so that it exists if and only if that commits."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from sqlalchemy import Connection, bindparam, literal_column, select, text

from . import location, their_connections
from .fenced_write import Write
from .schema import NONE_DROPPED, VERSION, history, sagas, version
from .store import Store
from .their_connections import Statement, Theirs

if TYPE_CHECKING:
    import psycopg
    from sqlalchemy.ext import asyncio as aio
    from sqlalchemy.orm import Session, scoped_session

    from ..effects.connections import CallConnection, CallSession

T = TypeVar("T")


class _DjangoConnection(Protocol):
    in_atomic_block: bool


class _DjangoProxy(Protocol):
    """`django.db.connection`, as pyright sees it without stubs."""

    def __getattr__(self, name: str, /) -> Any: ...


SyncConnection: TypeAlias = (
    "Connection | Session | scoped_session[Any] | psycopg.Connection[Any] | _DjangoConnection | _DjangoProxy"
)
AsyncConnection: TypeAlias = (
    "aio.AsyncConnection | aio.AsyncSession | aio.async_scoped_session[Any] | psycopg.AsyncConnection[Any]"
)
# `call.connection` and `call.session` match both. Their overload comes first, and its result may be awaited or not.
EitherConnection: TypeAlias = "CallConnection | CallSession"

_NAMES = ("id", "needs")  # the only values that may not be ASCII
_DATABASE = Statement(select(*map(literal_column, location.DATABASE)), {})
_VERSION = select(version.c.version_num)
_FILES = Statement(text("PRAGMA database_list"), {})
_built: dict[tuple[type[Store], str], list[Any]] = {}

_Steps = Generator[tuple[Theirs, Statement], Any, T]  # it is sent each statement's rows


def add(store: Store, connection: Any, write: Write) -> bool:
    """Returns False, having added nothing, if the saga's id is taken or the schema is not this release's."""
    steps, rows = _adding(store, connection, write), None
    while True:
        try:
            theirs, statement = steps.send(rows)
        except StopIteration as stop:
            return bool(stop.value)
        rows = theirs.run(statement)


async def aadd(store: Store, connection: Any, write: Write) -> bool:
    if hasattr(connection, "run_sync"):
        return bool(await connection.run_sync(lambda plain: add(store, plain, write)))
    steps, rows = _adding(store, connection, write), None
    while True:
        try:
            theirs, statement = steps.send(rows)
        except StopIteration as stop:
            return bool(stop.value)
        rows = await theirs.run(statement)


def _adding(store: Store, connection: Any, write: Write) -> _Steps[bool]:
    theirs = yield from _to_the_journal(store, connection)
    schema = None
    if theirs.dialect == "postgresql":
        schema = location.last_known(store).schema  # the connection's search_path may be a tenant's
    elif not store.ready:
        with theirs.as_sqlalchemy() as beside:
            store.prepare_beside(beside)
    (log, row, unchecked_row, unlog), values = _statements(store), _values(store, write)

    def insert(sagas_row: Any) -> _Steps[bool]:
        yield theirs, Statement(log, values, schema, has_rows=False)
        waking = store.wakeups.parameters(theirs, is_due=(write.due or 0.0) <= write.updated)
        if rows := (yield theirs, Statement(sagas_row, values | waking, schema)):
            store.wakeups.returned(rows[0][0])
        else:
            yield theirs, Statement(unlog, values, schema, has_rows=False)
        return bool(rows)

    if (added := (yield from insert(row))) or theirs.dialect != "postgresql":
        return added
    # Above READ COMMITTED, their snapshot may be older than the migration that made or upgraded the journal.
    seen = [found for (found,) in (yield theirs, Statement(_VERSION, {}, schema))]
    return seen != [VERSION] and store.version() == VERSION and (yield from insert(unchecked_row))


def _to_the_journal(store: Store, connection: Any) -> _Steps[Theirs]:
    """Refuse a connection to another database, where no worker of this journal would look."""
    dialect, other = store.engine.dialect.name, "has no bind"
    for theirs in their_connections.within(connection, dialect):
        if theirs.dialect != dialect:
            other = f"is {theirs.dialect}"
        elif dialect == "sqlite":
            path, ours = (yield theirs, _FILES)[0][2], str(store.engine.url.database)
            if path and os.path.exists(ours) and os.path.samefile(path, ours):
                return theirs
            other = f"is to {path or 'memory'}"
        elif (yield from _is_in_its_database(store, theirs)):
            return theirs
        else:
            other = "is to another database or server. Give the coordinator the database that your transaction is in"
    raise TypeError(f"enqueue needs a connection to the journal's database, {store.name}, and this {other}")


def _is_in_its_database(store: Store, theirs: Theirs) -> _Steps[bool]:
    """Each connection is asked once, and again only if the journal has since moved."""
    store.prepare()
    ours = location.last_known(store).database
    if theirs.notes.get("saga.database") != ours:
        theirs.notes["saga.database"] = found = tuple((yield theirs, _DATABASE)[0])
        return bool(found == ours or found == location.current(store).database)
    return True


def _statements(store: Store) -> list[Any]:
    """They add the history, add the row with or without a check of the version, and take the history back.

    The history goes first, so that no worker finds a saga without one, even in autocommit mode.
    """
    if (kind := (type(store), store.encoding)) not in _built:
        row = {name: bindparam(f"new_{name}", type_=sagas.c[name].type) for name in Write._fields if name in sagas.c}
        log = {column.name: bindparam(f"new_{column.name}", type_=column.type) for column in history.c}
        values = {**row, "due": store.at_once(row["due"]), **{name: store.verbatim(row[name]) for name in _NAMES}}
        source, wake = select(*values.values()).where(NONE_DROPPED), store.wakeups.on_commit()
        _built[kind] = [
            history.insert().values(log),
            *(
                store.insert(sagas).from_select(values, it).on_conflict_do_nothing().returning(wake)
                for it in (source.where(version.c.version_num == VERSION), source)
            ),
            history.delete().where(history.c.uid == log["uid"]),
        ]
    return _built[kind]


def _values(store: Store, write: Write) -> dict[str, Any]:
    values = write._asdict()
    values |= {name: store.encode(values[name]) for name in _NAMES if values[name] is not None}
    return {f"new_{name}": value for name, value in values.items()}
