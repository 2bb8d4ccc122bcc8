"""A database transaction that transactional effects use through `call.connection`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from ..._rules.state import Leg
from ...effects.call import Call
from ...stores.store import Store
from ...stores.transaction import AsyncConnection, Transaction
from .steps import Invoke, Procedure


class SagaTransaction(Transaction):
    taken = False  # calls that share it go one at a time

    def __init__(self, store: Store, lease: float, kept_alive: list[SagaTransaction]) -> None:
        super().__init__(store, lease)
        self.results: dict[Leg, Any] = {}  # of its calls so far, which later ones may refer to
        self._kept_alive = kept_alive
        kept_alive.append(self)

    def invoke(self, step: Invoke, call: Call) -> Procedure[Any]:
        """Run a function with `call.connection` set."""
        if step.is_async is False:
            call.connection, step.fn = self.connection, partial(self.use, step.fn)
            return (yield step)
        call.connection = connection = AsyncConnection(self)
        try:
            value = yield step
        finally:
            connection.thread.shutdown(wait=False)
        if connection.unfinished:
            raise RuntimeError("a statement on call.connection was not awaited")
        return value

    def close(self) -> None:
        with suppress(ValueError):
            self._kept_alive.remove(self)
        super().close()
