"""The activities. Each owns its saga only while it runs, and answers once what it did is durable."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from .._admin import verdicts
from .._coordinator import Coordinator
from .._engine.core import loading, variables
from .._engine.core.execution import Execution
from .._engine.core.steps import Procedure
from .._engine.dispatch import settle
from .._engine.dispatch.operation_handle import Handle
from .._engine.session import held_commit, lifecycle, numbered_calls, requests
from .._engine.session.state import Session
from .._errors import Busy, Conflict, NotFound, Pruned, Unsettled
from .._internal import open_runtime_of
from .._rules.state import Op
from .._runtime import Runtime
from ..effects.outcomes import InvalidCall, SagaError, describe
from ..stores import due, needs
from ..stores.errors import StoreError
from ..stores.writer import retry_transient
from . import _earlier, _operation, _wire
from ._wire import Message, NotYet

_HEARTBEAT = 0.5  # the SDK sends only as many as the timeout needs
_SHORTEST_WAIT = 0.25  # after a worker's pass that could do nothing
_UNREGISTERED_WAIT = 60.0


class _Again(Exception):
    """The activity has no answer that the journal would stand by, so Temporal must run it again."""


def activities(coordinator: Coordinator) -> list[Callable[..., Any]]:
    def define(name: str, body: Callable[[Runtime, Message], Message]) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def serve(raw: bytes) -> bytes:
            # On a thread of its own, since a worker's shutdown or a timeout must not read as the caller's Ctrl-C.
            runtime = open_runtime_of(coordinator)
            _earlier.event_loop.set(asyncio.get_running_loop())
            done = asyncio.wrap_future(
                runtime.drivers.threads.submit(partial(_answer, body, runtime, _wire.unpack(raw)))
            )
            done.add_done_callback(lambda _: done.exception())
            while not (await asyncio.wait([done], timeout=_HEARTBEAT))[0]:
                activity.heartbeat()
            return _wire.pack(done.result())

        return serve

    bodies = {
        _wire.BEGIN: _begin,
        _wire.CALL: _call,
        _wire.DECIDE: _decide,
        _wire.WORK: _work,
        _wire.WAIT: _wait,
        _wire.EARLIER: _earlier.find,
    }
    return [*(define(name, body) for name, body in bodies.items()), _watch]


@activity.defn(name=_wire.WATCH)
async def _watch(workflow_id: str) -> None:
    """Fails for as long as the workflow runs and has this guard. Retries add nothing to a history, unlike timers."""
    try:
        found = await activity.client().get_workflow_handle(workflow_id).describe()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return
        raise
    children = [child.workflow_id for child in found.raw_description.pending_children]
    if found.status == WorkflowExecutionStatus.RUNNING and activity.info().workflow_id in children:
        raise ApplicationError("the workflow is still in its block", category=ApplicationErrorCategory.BENIGN)


def _answer(body: Callable[[Runtime, Message], Message], runtime: Runtime, message: Message) -> Message:
    variables.acting_for.set(message.get("id") or message.get("uid"))  # its tools see this activity's context variables
    try:
        reply = body(runtime, message)
    except NotYet as error:
        raise ApplicationError(describe(str(error)), type="NotYet", category=ApplicationErrorCategory.BENIGN) from None
    except (StoreError, Busy, Unsettled, _Again) as error:
        raise ApplicationError(describe(str(error)), type=type(error).__name__.lstrip("_")) from None
    except SagaError as error:
        reply = {"error": _wire.error_out(error)}
    return reply | {"routes": dict(runtime.routes), "lease": runtime.lease}


def _enter(runtime: Runtime, message: Message) -> Session:
    return runtime.drivers.run(lifecycle.enter(runtime, message["id"], message["options"], from_the_top=False))


def _release_lease(runtime: Runtime, execution: Execution) -> None:
    """Suspend the saga, or leave a decided one to the workers."""
    try:
        if execution.owned:
            runtime.drivers.run(
                lifecycle.guarded(
                    execution, execution.release_lease(None if execution.saga.decided else execution.saga.resume_within)
                )
            )
    except SagaError:
        if not execution.lease_lost:
            raise
    if execution.lease_lost:
        raise _Again(f"saga {execution.saga.id!r}: this worker lost it, or the journal, before it could answer")


def _begin(runtime: Runtime, message: Message) -> Message:
    if (queue := activity.info().task_queue) in runtime.routes.values():
        raise InvalidCall(
            f"saga {message['id']!r} was not begun: the task queue {queue!r} serves only the effects routed to it."
            " Name another with WorkflowSaga(task_queue=)"
        )
    with suppress(NotFound):
        saga = runtime.drivers.run(loading.read_saga(runtime, message["id"]))
        if saga.state == "open" and saga.ops and not saga.numbered:  # our calls would be added to its own
            raise Conflict(f"saga {saga.id!r} is open outside Temporal, and was left as it is. Use another id")
    execution = _enter(runtime, message).execution
    _release_lease(runtime, execution)
    return {"decided": execution.saga.decided}


def _call(runtime: Runtime, message: Message) -> Message:
    """Make calls side by side. One that is left unanswered is sent again by the workflow."""
    info, session = activity.info(), _enter(runtime, message)
    execution, futures = session.execution, []
    try:
        if not numbered_calls.is_latest(execution, f"{info.workflow_run_id}/{info.activity_id}", info.attempt):
            raise _Again(f"saga {execution.saga.id!r}: a later attempt has replaced this one")
        for call in message["calls"]:
            procedure = lifecycle.guarded(execution, _one_call(session, call, message["doubts"]))
            futures.append(runtime.drivers.threads.submit(partial(_outcome, runtime, session, call, procedure)))
        wait(futures)
    finally:
        _release_lease(runtime, execution)
    return {"answers": _wire.fitting((future.result() for future in futures), _wire.ANSWER_ROOM)}


def _one_call(session: Session, call: Message, doubts: list[str]) -> Procedure[Handle]:
    contract, stored = session.execution.runtime.contracts.get(call["effect"]), call["args"]
    if contract is None:
        raise requests.invalid(session, call["effect"], "it is not registered. Add it to Coordinator(effects=[...])")
    if why := contract.parameters.misfit(stored):  # another worker may have the workflow's version of it
        raise _Again(f"saga {session.execution.saga.id!r}: this worker's {contract.name} does not fit the call: {why}")
    return (
        yield from numbered_calls.run_call(
            session, contract, requests.Stored(stored), call["number"], doubts, wait_for_pending=call["patient"]
        )
    )


def _outcome(runtime: Runtime, session: Session, call: Message, procedure: Procedure[Handle]) -> Message | None:
    if call["effect"] in runtime.contracts and not runtime.serves(call["effect"]):
        return None
    try:
        answer, handle = {}, runtime.drivers.run(procedure)
    except (StoreError, Unsettled):
        raise
    except SagaError as error:
        answer, found = {"error": _wire.error_out(error)}, getattr(error, "operation", None)
        if not isinstance(found, Handle):
            return answer
        handle = found
    own = handle.op is numbered_calls.operation(session.execution.saga, call["number"])
    return answer | {"operation": _operation.describe(handle.execution, handle.op), "own": own}


def _decide(runtime: Runtime, message: Message) -> Message:
    """Commit, `abort` or only `look`. With `within`, workers carry it out, and this does not wait.

    For a workflow that `waits`, the commit is `held` until the approvals are in. So only a live workflow asks for it.
    """
    execution, within = runtime.drivers.run(_own(runtime, message)), message.get("within")
    waits = within is None and "look" not in message
    held = False
    try:
        if "count" in message:
            numbered_calls.close(execution, message["count"], message["doubts"])
        if message.get("waits"):
            held = held_commit.hold_or_request(execution)
        if "look" not in message and not held:
            runtime.drivers.run(lifecycle.decide_owned(execution, message.get("abort"), within))
    finally:
        _release_lease(runtime, execution)
    queues = dict.fromkeys(runtime.routes.get(effect) for effect in execution.ahead if effect and waits and not held)
    receipt = execution.receipt()
    progress = repr([receipt.state, *((entry.state, entry.text) for entry in receipt.operations)])
    released = (
        _operation.describe(execution, op) for op in execution.saga.ops if op.state == "confirmed" and _was_awaited(op)
    )
    return {
        "receipt": (fields := _wire.receipt_out(receipt)),
        "operations": [it for it in _wire.fitting(released, _wire.ANSWER_ROOM - _wire.size(fields)) if it],
        "stage": hashlib.sha256(progress.encode()).hexdigest(),
        "queues": list(queues),
        "held": held,
    }


def _wait(runtime: Runtime, message: Message) -> Message:
    """Answers once the saga is settled, or a held commit has a next step. It only reads: workers do the work."""
    saga = runtime.drivers.run(loading.read_saga(runtime, message["id"]))
    if held_commit.must_wait(runtime, saga):
        raise NotYet(f"saga {saga.id!r} is {saga.state}. `saga show` says what it waits for")
    return {}


def _was_awaited(op: Op) -> bool:
    """Whether its call may have returned before it had a result."""
    return op.staged or op.unresolved or op.joined is not None


def _own(runtime: Runtime, message: Message) -> Procedure[Execution]:
    id, options = message["id"], message["options"]
    try:
        saga = yield from loading.read_saga(runtime, id)
    except Pruned:
        raise
    except NotFound:  # its first activity may still be on its way, and must find it aborted
        if "abort" not in message:
            raise
        return (yield from lifecycle.enter(runtime, id, options | {"touches": []}, from_the_top=False)).execution
    lifecycle.check_party(runtime, saga, options)
    if (
        "abort" in message and saga.decided and saga.can_abort and not saga.abort_reason
    ):  # its commit may be waiting in an owner
        signed = verdicts.signature(runtime, "its workflow", "")
        yield from verdicts.post(runtime, saga, verdicts.abort_request(signed) | {"reason": message["abort"]})
    return (yield from lifecycle.acquire(runtime, id))


def _work(runtime: Runtime, message: Message) -> Message:
    """Make a worker's pass, if one is due and is ours. Then say when, and on which queue, the next is."""
    store, read_due = runtime.store, partial(retry_transient, partial(due.of, runtime.store, message["uid"]))
    row, stored = read_due(), None
    if row and row.at <= store.now() and (needs.met(row.needs, runtime.names, runtime.token) or message["anyway"]):
        if stored := retry_transient(partial(store.claim, row.id, runtime.lease)):
            runtime.drivers.run(settle.work(Execution.take_over(runtime, stored)))
        row = read_due()
    if row is None:
        return {"wait": None, "queue": None}
    seconds = max(row.at - store.now(), 0.0 if stored and not runtime.draining else _SHORTEST_WAIT)
    if not needs.met(row.needs, (*runtime.contracts, *runtime.names), runtime.token):
        seconds = max(seconds, _UNREGISTERED_WAIT)
    return {"wait": seconds, "queue": runtime.routes.get(row.needs or "")}
