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
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from .._engine.core import loading
from .._errors import Diverged
from .._receipt import receipt_of
from .._rules.state import SagaState
from .._rules.transitions import SETTLED
from .._runtime import Runtime
from ..effects.identity import shortened
from . import _names
from ._children import Place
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


async def _events(workflow: str, run: str) -> list[HistoryEvent]:
    with _unless_deleted():
        return list((await activity.client().get_workflow_handle(workflow, run_id=run).fetch_history()).events)
    return []


async def _trace(message: Message) -> tuple[str | None, list[str]]:
    """The origin, unless its history is deleted, and the nonces of the guards that release 0.1.0 may have begun."""
    nonces: list[str] = []
    origin, run = None, message["run"]
    while run and not origin:
        events = await _events(message["workflow"], run)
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
    if message["path"]:
        origin, _ = _ask(_trace(message["top"]))
        origin = origin and _names.origin(origin, message["path"])
    if origin is None and runtime.store.starting_with(_names.prefix(message["label"], ""), 1):
        raise Diverged(
            f"workflow {workflow!r} is a retry, and Temporal has deleted the history of an earlier attempt, so it is"
            " not known which of its sagas are done. Nothing was sent. Give each WorkflowSaga an id"
        )
    origin = origin or _names.tag(message["run"])
    prefix = _names.prefix(message["label"], origin)
    released = {_names.released(workflow, it): _names.Name("", -n, it) for n, it in enumerate(nonces, 1)}  # no position
    rows = [*filter(None, map(runtime.store.load, released)), *runtime.store.starting_with(prefix, sys.maxsize)]
    rows = sorted(
        (row for row in rows if row.events and row.id not in message["ours"]), key=lambda row: row.events[0]["t"]
    )
    names = {row.id: name for row in rows if (name := released.get(row.id) or _names.Name.parse(row.id[len(prefix) :]))}
    own, unclaimed = _divide(names, message["starts"])
    found: list[Message] = []
    for row in (row for row in rows if row.id in own or row.id in unclaimed):
        if row.torn:
            raise NotYet(f"saga {row.id!r}, of an earlier run, has lost history. Close it with `saga abort`")
        saga, name, is_own = loading.view(row), names[row.id], row.id in own
        if saga.state not in SETTLED:
            saga = _left_to_commit(runtime, saga.id, name.nonce, is_own)
        summary = _summary(saga, name, is_own)
        if summary["stands"] or (is_own and summary["calls"]):
            if is_own:  # it replaces an aborted one
                found = [it for it in found if it["stands"] or (it["handler"], it["position"]) != name[:2]]
            found.append(summary)
    return {"origin": origin, "sagas": found, "all_by_origin": not any(id in released for id in names)}


def _divide(names: dict[str, _names.Name], starts: list[Message]) -> tuple[set[str], set[str]]:
    """Of a pool's sagas: this workflow's own, and those of siblings that their parent has not started again.

    The journal was read before the parent's history is, so a saga that a sibling has just begun is in neither.
    """
    own, unclaimed = set(names), set[str]()
    for depth, fields in enumerate(starts):
        ours = _names.Start.of(fields)
        theirs = {id: names[id].starts[depth] for id in own if depth < len(names[id].starts)}
        # The first start of an id stands for the earlier first, whatever its arguments, unless they were a later one's.
        is_first = bool(ours.first) and _names.Start(ours.slot, "") not in theirs.values()
        others = {
            id: start
            for id, start in theirs.items()
            if start.slot != ours.slot and not (is_first and start.first == ours.first)
        }
        own -= others.keys()
        if others:
            started = _ask(_started(fields["workflow"], fields["run"]))
            claims = {claim for start in started if start != ours for claim in start if claim}
            unclaimed |= {id for id, start in others.items() if claims.isdisjoint(start)}
    return own, unclaimed


async def _started(workflow: str, run: str) -> list[_names.Start]:
    starts = (event.start_child_workflow_execution_initiated_event_attributes for event in await _events(workflow, run))
    places = (Place.read(start.header.fields) for start in starts)
    return [_names.Start.of(place.starts[-1]) for place in places if place]


def _left_to_commit(runtime: Runtime, id: str, nonce: str, is_own: bool) -> SagaState:
    """An unsettled saga's course is fixed once its guard has ended."""
    guarded = _ask(_is_guarded(_names.GUARD + nonce, hurry=is_own))
    saga = runtime.drivers.run(loading.read_saga(runtime, id, even_pruned=True))
    if saga.state not in SETTLED and (guarded or saga.backing_out or not saga.decided):
        raise NotYet(f"saga {id!r}, of an earlier run, is {saga.state}. This run goes on when that is settled")
    return saga


async def _is_guarded(guard: str, *, hurry: bool) -> bool:
    """Whether the guard still runs. After a reset it would not notice for a minute that its run is gone."""
    with _unless_deleted():
        handle = activity.client().get_workflow_handle(guard)
        if (await handle.describe()).status == WorkflowExecutionStatus.RUNNING:
            if hurry:
                await handle.cancel()
            return True
    return False


async def _reports_failure(nonce: str) -> bool:
    """Whether its block handled the very error that then ended its run, which says so in its memo."""
    client = activity.client()
    with _unless_deleted():
        guard = await client.get_workflow_handle(_names.GUARD + nonce).describe()
        if guard.parent_id:
            run = await client.get_workflow_handle(guard.parent_id, run_id=guard.parent_run_id).describe()
            return _names.FAILURE + nonce in run.raw_info.memo.fields
    return False


def _summary(saga: SagaState, name: _names.Name, is_own: bool) -> Message:
    """It `stands` unless it is known to have left nothing. `writes` is None if they are no longer known."""
    is_lost = saga.pruned is not None or saga.torn
    calls = [(op, shortened(digest, _names.CALL)) for _, (op, digest) in sorted(saga.numbered.items())]
    return {
        "id": saga.id,
        "handler": name.handler,
        "position": name.position,
        "state": saga.state,
        "stands": is_lost or saga.state != "aborted" or bool(receipt_of(saga).residue),
        "is_own": is_own,
        "reports_failure": name.is_handling and _ask(_reports_failure(name.nonce)),
        "party": _names.party(saga.scope, saga.actor, saga.context),
        "calls": [digest for _, digest in calls],
        "first_write": next((digest for op, digest in calls if not op.read_only), None),
        "writes": None if is_lost else sorted({op.effect for op in saga.ops if not (op.read_only or op.void)}),
    }
