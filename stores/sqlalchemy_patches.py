"""Private parts of SQLAlchemy's events and sessions. The tests in `tests/transactions` fail when one changes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine


def mute_class_listeners(engine: Engine) -> None:
    """Keep what `event.listen(Engine, ...)` has for the start of a connection or a transaction off this engine."""
    dispatch: Any = engine.dispatch
    for events in (dispatch.engine_connect, dispatch.begin):
        events.for_modify(dispatch).parent_listeners = ()


def class_listeners() -> Any:
    """The events that a new engine would have."""
    dispatch: Any = Engine.dispatch
    return dispatch._for_class(Engine)


def binds_of(session: Any) -> list[Any]:
    """The connections in a session's transaction, and then what it was given as `binds=`."""
    transaction = session.get_transaction()
    given = vars(session).get("_Session__binds") or getattr(session, "binds", {})  # public since SQLAlchemy 2.1
    return [*(transaction._connections if transaction else ()), *given.values()]


def redirect(transaction: Any, choose: Callable[[Any], Connection]) -> None:
    """Have a session's transaction use `choose(bind)`, however the session came by that bind."""
    connect = transaction._connection_for_bind
    transaction._connection_for_bind = lambda bind, *args, **kwargs: connect(choose(bind), *args, **kwargs)


def async_session_being_made() -> Any:
    """The `AsyncSession` whose constructor is asking its bind for `sync_engine`, if any. No event tells of one."""
    from sqlalchemy.ext.asyncio import AsyncSession

    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith("sqlalchemy."):
        if frame.f_code is AsyncSession.__init__.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def copy_json_functions(theirs: Engine, connection: Connection) -> None:
    """Give a new connection the engine's `json_serializer` and `json_deserializer`."""
    source: Any = theirs.dialect
    dumps, loads = source._json_serializer, source._json_deserializer
    vars(connection.dialect).update(_json_serializer=dumps, _json_deserializer=loads)
    if connection.dialect.name == "postgresql":
        from psycopg.types.json import set_json_dumps, set_json_loads

        driver = connection.connection.driver_connection
        if dumps:
            set_json_dumps(dumps, driver)
        if loads:
            set_json_loads(loads if source.driver == "psycopg" else partial(_from_text, loads), driver)


def _from_text(loads: Callable[[str], Any], data: str | bytes) -> Any:
    """Other drivers give their deserializer text."""
    return loads(data if isinstance(data, str) else data.decode())
