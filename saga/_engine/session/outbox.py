"""Writes a saga that was built in memory in the application's own transaction."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

from ..._errors import Conflict
from ..._receipt import Receipt
from ...stores import outbox, their_connections, unawaited
from ..core.execution import Execution


def add(execution: Execution, connection: Any, name: str, due: float) -> Receipt | Awaitable[Receipt]:
    """`name` is that of the effect or the workflow, and `due` is when a worker should first take the saga."""
    runtime = execution.runtime
    execution.journal.release_lease(due, None)
    write = execution.journal.seal(runtime.store.now(), runtime.store.rows.pack)
    assert write
    connection = their_connections.unscoped(connection)
    is_async = their_connections.is_async(connection)

    def done(added: bool) -> Receipt:
        if not added:
            if runtime.store.ready:  # otherwise the schema was just checked, in the caller's transaction
                runtime.store.version()  # raises if the cause is a later schema
            raise Conflict(f"saga {execution.saga.id!r} exists, so {name} was not enqueued. The transaction can go on")
        if due > write.updated:  # the commit wakes workers only for what is due at once
            runtime.wake_worker(due)
        return execution.receipt()

    async def later() -> Receipt:
        with _explained(execution, name):
            return done(await outbox.aadd(runtime.store, connection, write))

    if is_async:
        return unawaited.guarded(connection, later, f"saga {execution.saga.id!r}: {name}")
    with _explained(execution, name):
        return done(outbox.add(runtime.store, connection, write))


@contextmanager
def _explained(execution: Execution, name: str) -> Iterator[None]:
    """The application's own error stays as it is, so that its handling of deadlocks and outages still works."""
    try:
        yield
    except Exception as error:
        execution.runtime.variables.drop(execution.saga.uid)
        if lost := execution.runtime.store.explain(error):
            raise lost from error
        if not isinstance(error, Conflict):
            error.add_note(
                f"saga {execution.saga.id!r}: {name} was not enqueued."
                f" The connection must be to {execution.runtime.store.name}"
            )
        raise
