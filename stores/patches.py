"""The journal's uses of private parts of psycopg or SQLAlchemy. `tests/stores/test_patches.py` pins each."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Engine, QueuePool
from sqlalchemy.pool import ConnectionPoolEntry

Exchange = Generator[Any, Any, Any]  # psycopg's: it yields what to wait for on the socket, and is sent what is ready


def wrap_exchanges(connection: Any, wrap: Callable[[Exchange], Exchange]) -> None:
    """Pass each of a psycopg connection's exchanges with its server through `wrap`."""
    wait = type(connection).wait
    connection.wait = lambda exchange, *args, **kwargs: wait(connection, wrap(exchange), *args, **kwargs)


def refuse_exchanges(connection: Any, refuse: Callable[..., NoReturn]) -> None:
    """Keep a psycopg connection off its socket, even if a thread that no longer exists holds its lock."""
    connection.lock, connection.wait = threading.Lock(), refuse
    connection.rollback = lambda: None  # a pool does that at exit, to a connection that was in use


def replace_commit(connection: Any, refuse: Callable[..., NoReturn]) -> None:
    connection.commit = refuse


def skip_next_rollback(connection: Any) -> None:
    connection.rollback = partial(vars(connection).pop, "rollback")


def restore(connection: Any) -> None:
    """Undo `replace_commit` and `skip_next_rollback` on a psycopg connection."""
    vars(connection).pop("commit", None)
    vars(connection).pop("rollback", None)


def connect_arguments(engine: Engine) -> dict[str, Any] | None:
    """What an engine passes to its driver's `connect`. None if it has a creator or listeners of the application's."""
    creator = engine.pool._creator  # SQLAlchemy keeps them only in this closure
    is_stock = inspect.isfunction(creator) and creator.__module__.startswith("sqlalchemy.")
    given = inspect.getclosurevars(creator).nonlocals.get("cparams") if is_stock else None
    listeners = [*engine.dialect.dispatch.do_connect, *engine.pool.dispatch.connect]
    if given is None or "async_creator_fn" in given or any("sqlalchemy." not in f"{it.__module__}" for it in listeners):
        return None
    return dict(given)


def wrapped_pool(
    get: Callable[[Callable[[], ConnectionPoolEntry]], ConnectionPoolEntry],
    put_back: Callable[[Callable[[ConnectionPoolEntry], None], ConnectionPoolEntry], None],
) -> type[QueuePool]:
    """A pool that calls these with its own methods. Its public events come too late to cover connecting and closing."""

    class Pool(QueuePool):
        def _do_get(self) -> ConnectionPoolEntry:
            return get(super()._do_get)

        def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
            put_back(super()._do_return_conn, record)

    Pool.__module__ = QueuePool.__module__  # which names its logger
    return Pool


def expire_connections(engine: Engine) -> None:
    """Have the pool replace each of its present connections, when that is next taken from it."""
    engine.pool._invalidate(None)  # type: ignore[arg-type]


def isolation_level(engine: Engine) -> str | None:
    """What the application asked for, with `execution_options` or `create_engine`."""
    on_connect: str | None = getattr(engine.dialect, "_on_connect_isolation_level")  # noqa: B009
    return engine.get_execution_options().get("isolation_level") or on_connect


def has_listeners(engine: Engine) -> bool:
    """Whether code of the application's is handed the connections of its pool."""
    events = engine.pool.dispatch
    return any("sqlalchemy." not in f"{it.__module__}" for it in (*events.connect, *events.checkout))
