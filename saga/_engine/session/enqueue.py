"""Builds a saga for workers to run, of one call or of a workflow. It is written in the application's transaction."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..._receipt import Receipt
from ..._rules.events import Planned, SagaOptions
from ..._rules.state import SagaState
from ...effects.contract import Contract
from ...effects.outcomes import InvalidCall
from ...stores.journal import Journal
from ..core.base_runtime import BaseRuntime
from ..core.execution import Execution
from ..core.steps import Procedure
from . import call, lifecycle, outbox, requests
from .state import Session


def one_call(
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
    execution = _begin(runtime, id, {"enqueued": True, **options})
    session = Session(execution, from_the_top=False)
    try:
        requests.create(session, drive(call.prepare(session, contract, args, kwargs)))
    except BaseException:
        runtime.variables.drop(execution.saga.uid)
        raise
    delay = max(execution.saga.not_before - execution.now(), 0.0)
    lifecycle.request_commit(execution, delay + lifecycle.COMMIT_WITHIN)
    return _add(execution, connection, contract.name)


def workflow(
    runtime: BaseRuntime, connection: Any, id: str | None, options: SagaOptions, planned: Planned
) -> Receipt | Awaitable[Receipt]:
    execution = _begin(runtime, id, options)
    execution.record(planned)
    execution.record({"e": "released"})
    return _add(execution, connection, planned["workflow"])


def _begin(runtime: BaseRuntime, id: str | None, options: SagaOptions) -> Execution:
    begun, uid = lifecycle.beginning(runtime, options), runtime.new_uid()
    execution = Execution(runtime, SagaState(id or uid, uid), Journal(id or uid, uid, runtime.lease))
    execution.record(begun)
    return execution


def _add(execution: Execution, connection: Any, name: str) -> Receipt | Awaitable[Receipt]:
    now, not_before = execution.now(), execution.saga.not_before
    if not_before > now:  # a request's variables must not be kept in memory for weeks
        execution.runtime.variables.drop(execution.saga.uid)
    else:
        execution.variables.capture(None)
    return outbox.add(execution, connection, name, max(now, not_before))
