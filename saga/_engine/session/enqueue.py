"""A saga of one call, written in the application's own transaction. Workers send it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..._receipt import Receipt
from ..._rules.events import SagaOptions
from ..._rules.state import SagaState
from ...effects.contract import Contract
from ...effects.outcomes import InvalidCall
from ...stores.journal import Journal
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution
from ..core.steps import Procedure
from . import call, lifecycle, outbox, requests
from .state import Session


def enqueue(
    runtime: BaseRuntime,
    drive: Callable[[Procedure[requests.Request]], requests.Request],
    connection: Any,
    id: str | None,
    options: SagaOptions,
    contract: Contract,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Receipt | Awaitable[Receipt]:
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
    return outbox.add(execution, connection, contract.name, now)
