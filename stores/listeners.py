"""The listeners of the application's engine. They run for a call's SQL, and never for the journal's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import event

from . import sqlalchemy_patches

if TYPE_CHECKING:
    from .call_connection import LentConnection
    from .store import Store

_OF_STATEMENTS = (
    "before_execute",
    "after_execute",
    "before_cursor_execute",
    "after_cursor_execute",
    "savepoint",
    "rollback_savepoint",
    "release_savepoint",
    "set_connection_execution_options",
)
_REWRITES = {"before_execute": slice(0, 3), "before_cursor_execute": slice(1, 3)}  # the arguments that they return
_OF_TRANSACTIONS = ("engine_connect", "begin", "commit", "rollback")


def _from_dialect(name: str, *args: Any) -> Any:
    """The last argument of each such event is a context, which knows the connection."""
    context = args[-1]
    connection = context.connection if name == "handle_error" else context.root_connection
    if getattr(connection, "for_journal", True):
        return None
    answer = None
    for listener in connection.listeners.of(name):
        answer = listener(*args) or answer
        if answer and name != "handle_error":
            break  # it has run the statement
    return answer


_OF_DIALECTS = {
    name: partial(_from_dialect, name)
    for name in ("handle_error", "do_execute", "do_executemany", "do_execute_no_params")
}


class MidTransaction:
    """A driver's connection, for a `checkout` listener that takes it to be idle. It cannot end the transaction."""

    def __init__(self, driver: Any) -> None:
        vars(self).update(_driver=driver, commit=lambda: None, rollback=lambda: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)  # what it sets, such as `autocommit`, stays on this object


class Listeners:
    """Those that the engine has when a transaction is opened."""

    def __init__(self, store: Store) -> None:
        theirs, ours = store.app_engine, store.user_engine
        sqlalchemy_patches.mute_class_listeners(ours)
        events = theirs.dispatch if theirs else sqlalchemy_patches.class_listeners()
        self._found: dict[str, list[Callable[..., Any]]] = {}
        self._find(_OF_TRANSACTIONS, events, ours.dispatch)
        if theirs:
            self._find(_OF_STATEMENTS, events, ours.dispatch)
            self._find(tuple(_OF_DIALECTS), theirs.dialect.dispatch, ours.dialect.dispatch)
            if theirs.dialect.name == "postgresql":  # SQLite's ran when it connected, and have no tenant to set
                self._find(("checkout",), theirs.pool.dispatch, ours.pool.dispatch)

    def _find(self, names: tuple[str, ...], theirs: Any, ours: Any) -> None:
        """A listener on a class is on both, and so runs as it is."""
        for name in names:
            if not (listeners := getattr(theirs, name)):
                continue
            found = [it for it in listeners if it not in getattr(ours, name)]
            if name in ("engine_connect", "checkout"):  # SQLAlchemy's own apply the engine's options
                found = [it for it in found if not f"{getattr(it, '__module__', '')}".startswith("sqlalchemy.")]
            if found:
                self._found[name] = found

    def of(self, name: str) -> list[Callable[..., Any]]:
        return self._found.get(name, [])

    @property
    def on_connect(self) -> bool:
        return "checkout" in self._found or "engine_connect" in self._found

    def run(self, name: str, *args: Any) -> None:
        for listener in self.of(name):
            listener(*args)

    def attach(self, connection: LentConnection) -> None:
        """Have the events of the connection's statements passed on. Those of its transaction are `run` by name."""
        for name in self._found:
            if name in _OF_STATEMENTS:
                event.listen(connection, name, partial(self._pass_on, name), retval=name in _REWRITES)
            elif name in _OF_DIALECTS and not event.contains(connection.dialect, name, _OF_DIALECTS[name]):
                event.listen(connection.dialect, name, _OF_DIALECTS[name], retval=True)

    def _pass_on(self, name: str, connection: LentConnection, *given: Any) -> Any:
        args, rewritten = list(given), _REWRITES.get(name)
        if not connection.for_journal:
            for listener in self.of(name):
                answer = listener(connection, *args)
                if rewritten:
                    args[rewritten] = answer
        return tuple(args[rewritten]) if rewritten else None
