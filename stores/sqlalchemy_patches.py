"""Private parts of SQLAlchemy's events and sessions. The tests in `tests/transactions` fail when one changes."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Engine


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
