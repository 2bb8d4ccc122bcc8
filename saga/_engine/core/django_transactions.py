"""Lends a caller's `atomic()` block to the thread that runs its call, since Django's connections are per thread.

The borrower gets a second connection object with the same `__dict__`. So the loan can be taken back from a call that
has timed out and is still running: its object is given a copy of that state, with no database behind it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


def open_here() -> list[Any]:
    """This thread's connections that are inside `atomic()`."""
    handler: Any = getattr(sys.modules.get("django.db"), "connections", None)
    if handler is None or "settings" not in vars(handler):  # asking an unused Django would make it load its settings
        return []
    return [it for alias in handler if (it := getattr(handler._connections, alias, None)) and it.in_atomic_block]


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "it ran in its caller's atomic() block, and lost that connection when the caller stopped waiting"
    )


class Loan:
    def __init__(self, connection: Any) -> None:
        self._connection, self._revoked = connection, False
        self._depth, self._blocks = len(connection.savepoint_ids), list(connection.atomic_blocks)
        self._in_statement = threading.RLock()
        self._borrowed: Any = object.__new__(type(connection))
        self._borrowed.__dict__ = connection.__dict__
        connection.inc_thread_sharing()
        connection.execute_wrappers.append(self)

    def __call__(self, execute: Callable[..., Any], *statement: Any) -> Any:
        with self._in_statement:
            return _refuse() if self._revoked else execute(*statement)

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        handler, alias = sys.modules["django.db"].connections, self._connection.alias
        own, handler[alias] = handler[alias], self._borrowed
        try:
            yield
        finally:
            handler[alias] = own

    def take_back(self) -> None:
        """On the lender's thread. Blocks that the borrower has left open end as if it had raised."""
        connection = self._connection
        if self._revoked:
            return
        wrappers = connection.execute_wrappers
        loans = [it for it in wrappers[wrappers.index(self) :] if isinstance(it, Loan)]  # it may have been lent on
        for loan in loans:
            loan._revoke()
            wrappers.remove(loan)
            connection.dec_thread_sharing()
        for loan in loans:
            with loan._in_statement:
                pass
        block = sys.modules["django.db.transaction"].atomic(connection.alias)
        while len(connection.savepoint_ids) > self._depth:
            block.__exit__(TimeoutError, TimeoutError(), None)
        connection.atomic_blocks[:] = self._blocks

    def _revoke(self) -> None:
        self._revoked = True
        state = {name: it.copy() if isinstance(it, list) else it for name, it in vars(self._borrowed).copy().items()}
        self._borrowed.__dict__ = state | {"connection": None, "ensure_connection": _refuse}
