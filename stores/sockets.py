"""Keeps a psycopg connection from waiting for ever, and from being used by a forked child."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psycopg
from psycopg.rows import tuple_row

from . import forks, patches
from .patches import Exchange

SILENCE = 10.0  # seconds without a byte, after which a server counts as gone


def adopt(connection: psycopg.Connection[Any], still_there: Callable[[], bool] = lambda: False) -> None:
    """Take charge of an idle connection. After a silence it is closed, unless `still_there` says to wait on."""
    connection.autocommit, connection.row_factory = False, tuple_row
    connection.prepare_threshold = None  # a prepared statement is session state
    patches.wrap_exchanges(connection, lambda exchange: _watched(exchange, connection, still_there))
    forks.in_child[connection] = _disown


def _watched(exchange: Exchange, connection: psycopg.Connection[Any], still_there: Callable[[], bool]) -> Exchange:
    """TCP's own timeouts miss a frozen server, whose kernel still answers. psycopg wakes us ten times a second."""
    quiet_since = None
    try:
        wanted = next(exchange)
        while True:
            if ready := (yield wanted):
                quiet_since = None
            elif quiet_since is None:
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > SILENCE:
                if not still_there():
                    connection.pgconn.finish()
                    raise psycopg.OperationalError(f"the server did not answer for {SILENCE:g} s")
                quiet_since = None
            wanted = exchange.send(ready)
    except StopIteration as done:
        return done.value


def _disown(connection: Any) -> None:
    """Close the child's copy of the socket without a word to the server, which would end the parent's session."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise psycopg.InterfaceError("this connection belongs to the parent of this forked process")

    forks.inherited.append(connection)
    with suppress(psycopg.OperationalError), open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)  # libpq keeps the number
    patches.refuse_exchanges(connection, refuse)
