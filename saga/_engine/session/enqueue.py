"""A saga of one call, written in the application's own transaction. Workers send it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..._errors import Conflict
from ..._receipt import Receipt
from ..._rules.events import SagaOptions
from ..._rules.state import SagaState
from ...effects.contract import Contract
from ...effects.outcomes import InvalidCall
from ...stores import outbox
from ...stores.journal import Journal
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution
from ..core.steps import Procedure
from . import call, lifecycle, requests
from .state import Session

_SOON = 0.02  # seconds: most transactions have committed by then. The poll finds the others


def enqueue(
    runtime: BaseRuntime,
    drive: Callable[[Procedure[requests.Request]], requests.Request],
    connection: Any,
    id: str | None,
    options: SagaOptions,
    contract: Contract,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Receipt | Coroutine[Any, Any, Receipt]:
    if contract.read_only or "backout" in options:
        raise InvalidCall(f"{contract.name} was not enqueued: that takes a write, and no backout=")
    uid, now = runtime.new_uid(), runtime.store.now()
    execution = Execution(runtime, SagaState(id or uid, uid), Journal(id or uid, uid, runtime.lease))
    execution.record(lifecycle.beginning(runtime, {"enqueued": True, **options}))
    session = Session(execution, from_the_top=False)
    try:
        requests.create(session, drive(call.prepare(session, contract, args, kwargs)))
    except BaseException:
        runtime.variables.drop(uid)
        raise
    execution.variables.capture(None)
    lifecycle.request_commit(execution, None)
    execution.journal.release_lease(now, None)
    write = execution.journal.seal(now, runtime.store.rows.pack)
    assert write

    def done(added: bool) -> Receipt:
        if not added:
            if runtime.store.ready:  # otherwise the schema was just checked, in the caller's transaction
                runtime.store.version()  # raises if the cause is a later schema
            raise Conflict(f"saga {id!r} exists, so {contract.name} was not enqueued. The transaction can go on")
        runtime.wake_worker(runtime.store.now() + _SOON)
        return execution.receipt()

    async def later() -> Receipt:
        with _explained(execution, contract):
            return done(await outbox.aadd(runtime.store, connection, write))

    if outbox.is_async(connection):
        return later()
    with _explained(execution, contract):
        return done(outbox.add(runtime.store, connection, write))


@contextmanager
def _explained(execution: Execution, contract: Contract) -> Iterator[None]:
    """The application's own error stays as it is, so that its handling of deadlocks and outages still works."""
    try:
        yield
    except Exception as error:
        execution.runtime.variables.drop(execution.saga.uid)
        if not isinstance(error, Conflict):
            error.add_note(
                f"saga {execution.saga.id!r}: {contract.name} was not enqueued."
                f" The connection must be to {execution.runtime.store.name}"
            )
        raise
