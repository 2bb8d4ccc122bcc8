"""For a run that is a retry or a reset, the activity finds the sagas with no id that its earlier runs began.

Temporal has no id that a retry keeps and a continue-as-new or a cron run does not: all keep `first_execution_run_id`.
So a retry follows the histories back to its first attempt, whose `original_execution_run_id` survives a reset.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from .._engine.core import loading
from .._errors import Diverged
from .._receipt import receipt_of
from .._rules.state import SagaState
from .._rules.transitions import SETTLED
from .._runtime import Runtime
from . import _names
from ._wire import Message, NotYet

T = TypeVar("T")

event_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("event_loop")  # the activity's, which has its client


def _ask(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop.get()).result()


@contextmanager
def _unless_deleted() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def _trace(message: Message) -> tuple[str | None, list[str]]:
    """The origin, unless its history is deleted, and the nonces of the guards that release 0.1.0 may have begun."""
    nonces: list[str] = []
    origin, run = None, message["run"]
    while run and not origin:
        events = []
        with _unless_deleted():
            handle = activity.client().get_workflow_handle(message["workflow"], run_id=run)
            events = list((await handle.fetch_history()).events)
        guards = (it.start_child_workflow_execution_initiated_event_attributes.workflow_id for it in events)
        nonces[:0] = (it.removeprefix(_names.GUARD) for it in guards if it.startswith(_names.GUARD))
        started = events[0].workflow_execution_started_event_attributes if events else None
        if started is None:
            run = message["before"] if run == message["run"] else None  # a reset's base can be deleted first
        elif started.attempt > 1:
            ids = (it.activity_task_scheduled_event_attributes.activity_id for it in events)
            origin = next((it.split("/")[1] for it in ids if it.startswith(_names.BEGIN)), None)
            run = started.continued_execution_run_id
        else:
            origin = _names.tag(started.original_execution_run_id)
    if not message["before"]:
        origin = _names.tag(message["run"])
    return origin, [it for it in nonces if len(it) > _names.NONCE]


def find(runtime: Runtime, message: Message) -> Message:
    """The earlier sagas, oldest first, once each has aborted or is left to commit. `ours` are this run's own."""
    runtime.store.prepare()
    workflow, (origin, nonces) = message["workflow"], _ask(_trace(message))
    if parent := message["parent"]:
        origin, _ = _ask(_trace(parent))
        origin = origin and _names.origin(origin, parent["path"])
    if origin is None and runtime.store.starting_with(_names.prefix(workflow, ""), 1):
        raise Diverged(
            f"workflow {workflow!r} is a retry, and Temporal has deleted the history of an earlier attempt, so it is"
            " not known which of its sagas are done. Nothing was sent. Give each WorkflowSaga an id"
        )
    origin = origin or _names.tag(message["run"])
    prefix = _names.prefix(workflow, origin)
    released = {_names.released(workflow, it): _names.Name("", -n, it) for n, it in enumerate(nonces, 1)}  # no position
    rows = [*filter(None, map(runtime.store.load, released)), *runtime.store.starting_with(prefix, sys.maxsize)]
    found: list[Message] = []
    for row in sorted((row for row in rows if row.events), key=lambda row: row.events[0]["t"]):
        name = released.get(row.id) or _names.Name.parse(row.id[len(prefix) :])
        if name is None or row.id in message["ours"]:
            continue
        if row.torn:
            raise NotYet(f"saga {row.id!r}, of an earlier run, has lost history. Close it with `saga abort`")
        saga = loading.view(row)
        if saga.state not in SETTLED:
            saga = _left_to_commit(runtime, saga.id, name.nonce)
        found = [it for it in found if it["stands"] or (it["handler"], it["position"]) != name[:2]]  # it was replaced
        found.append(_summary(saga, name))
    return {"origin": origin, "sagas": found, "all_by_origin": not any(row.id in released for row in rows)}


def _left_to_commit(runtime: Runtime, id: str, nonce: str) -> SagaState:
    """An unsettled saga's course is fixed once its guard has ended."""
    guarded = _ask(_hurry(_names.GUARD + nonce))
    saga = runtime.drivers.run(loading.read_saga(runtime, id, even_pruned=True))
    if saga.state not in SETTLED and (guarded or saga.backing_out or not saga.decided):
        raise NotYet(f"saga {id!r}, of an earlier run, is {saga.state}. This run goes on when that is settled")
    return saga


async def _hurry(guard: str) -> bool:
    """Whether the guard still runs. After a reset it would not notice for a minute that its run is gone."""
    with _unless_deleted():
        handle = activity.client().get_workflow_handle(guard)
        if (await handle.describe()).status == WorkflowExecutionStatus.RUNNING:
            await handle.cancel()
            return True
    return False


def _summary(saga: SagaState, name: _names.Name) -> Message:
    """It `stands` unless it is known to have left nothing. `writes` is None if they are no longer known."""
    is_lost = saga.pruned is not None or saga.torn
    first, calls = saga.numbered.get(0), (saga.numbered[number] for number in sorted(saga.numbered))
    return {
        "id": saga.id,
        "handler": name.handler,
        "position": name.position,
        "state": saga.state,
        "stands": is_lost or saga.state != "aborted" or bool(receipt_of(saga).residue),
        "opening": first and _names.opening(saga.scope, saga.actor, saga.context, first[1]),
        "first_write": next((digest for op, digest in calls if not op.read_only), None),
        "writes": None if is_lost else sorted({op.effect for op in saga.ops if not (op.read_only or op.void)}),
    }
