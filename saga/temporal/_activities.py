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

from .._coordinator import Coordinator
from .._engine import lifecycle, marking, numbered, requests, settling, verdicts
from .._engine.handles import Handle
from .._engine.ownership import Run
from .._engine.session import Session
from .._engine.steps import Procedure
from .._errors import Busy, Conflict, NotFound, Pruned
from .._rules.state import Op
from .._runtime import Runtime
from ..effects.outcomes import InvalidCall, SagaError, describe
from ..stores import due
from ..stores.errors import StoreError
from ..stores.writer import persist
from . import _operation, _wire
from ._wire import Message

_HEARTBEAT = 0.5  # the SDK sends only as many as the timeout needs
_SHORTEST_WAIT = 0.25  # after a turn that could do nothing
_UNREGISTERED_WAIT = 60.0


class _Again(Exception):
    """The activity has no answer that the journal would stand by, so Temporal must run it again."""


def activities(coordinator: Coordinator) -> list[Callable[..., Any]]:
    def define(name: str, body: Callable[[Runtime, Message], Message]) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def run(raw: bytes) -> bytes:
            # On a thread of its own, since a worker's shutdown or a timeout must not read as the caller's Ctrl-C.
            host = coordinator._open
            done = asyncio.wrap_future(host.drivers.threads.submit(partial(_answer, body, host, _wire.unpack(raw))))
            done.add_done_callback(lambda _: done.exception())
            while not (await asyncio.wait([done], timeout=_HEARTBEAT))[0]:
                activity.heartbeat()
            return _wire.pack(done.result())

        return run

    bodies = {_wire.BEGIN: _begin, _wire.CALL: _call, _wire.DECIDE: _decide, _wire.WORK: _work}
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


def _answer(body: Callable[[Runtime, Message], Message], host: Runtime, message: Message) -> Message:
    try:
        reply = body(host, message)
    except (StoreError, Busy, _Again) as error:
        raise ApplicationError(describe(str(error)), type=type(error).__name__.lstrip("_")) from None
    except SagaError as error:
        reply = {"error": _wire.error_out(error)}
    return reply | {"routes": dict(host.routes), "lease": host.lease}


def _enter(host: Runtime, message: Message) -> Session:
    return host.drivers.run(lifecycle.enter(host, message["id"], message["options"], from_the_top=False))


def _let_go(host: Runtime, run: Run) -> None:
    """Suspend the saga, or leave a decided one to the workers."""
    try:
        if not run.closed:
            host.drivers.run(lifecycle.guarded(run, run.release(None if run.saga.decided else run.saga.resume_within)))
    except SagaError:
        if not run.lost:
            raise
    if run.lost:
        raise _Again(f"saga {run.saga.id!r}: this worker lost it, or the journal, before it could answer")


def _begin(host: Runtime, message: Message) -> Message:
    if (queue := activity.info().task_queue) in host.routes.values():
        raise InvalidCall(
            f"saga {message['id']!r} was not begun: the task queue {queue!r} serves only the effects routed to it."
            " Name another with WorkflowSaga(task_queue=)"
        )
    with suppress(NotFound):
        saga = host.drivers.run(lifecycle.look(host, message["id"]))
        if saga.state == "open" and saga.ops and not saga.numbered:  # our calls would be added to its own
            raise Conflict(f"saga {saga.id!r} is open outside Temporal, and was left as it is. Use another id")
    run = _enter(host, message).run
    _let_go(host, run)
    return {"decided": run.saga.decided}


def _call(host: Runtime, message: Message) -> Message:
    """Make calls side by side. One that is left unanswered is sent again by the workflow."""
    info, session = activity.info(), _enter(host, message)
    run, futures = session.run, []
    try:
        if not numbered.is_latest(run, f"{info.workflow_run_id}/{info.activity_id}", info.attempt):
            raise _Again(f"saga {run.saga.id!r}: a later attempt has replaced this one")
        for call in message["calls"]:
            procedure = lifecycle.guarded(run, _one_call(session, call, message["doubts"]))
            futures.append(host.drivers.threads.submit(partial(_outcome, host, session, call, procedure)))
        wait(futures)
    finally:
        _let_go(host, run)
    return {"answers": _wire.fitting((future.result() for future in futures), _wire.ANSWER_ROOM)}


def _one_call(session: Session, call: Message, doubts: list[str]) -> Procedure[Handle]:
    contract, stored = session.run.host.contracts.get(call["effect"]), call["args"]
    if contract is None:
        raise requests.invalid(session, call["effect"], "it is not registered. Add it to Coordinator(effects=[...])")
    try:
        loaded = contract.parameters.load(stored, _operation.holding_refs(stored))
    except ValueError as error:
        said = marking.scrub(session.run.saga, contract, stored, str(error))
        raise requests.invalid(session, contract.name, said) from None
    arguments = {name: loaded[name] for name in stored}
    return (yield from numbered.call(session, contract, arguments, call["number"], doubts, patient=call["patient"]))


def _outcome(host: Runtime, session: Session, call: Message, procedure: Procedure[Handle]) -> Message | None:
    if call["effect"] in host.contracts and not host.serves(call["effect"]):
        return None
    try:
        answer, handle = {}, host.drivers.run(procedure)
    except StoreError:
        raise
    except SagaError as error:
        answer, found = {"error": _wire.error_out(error)}, getattr(error, "operation", None)
        if not isinstance(found, Handle):
            return answer
        handle = found
    own = handle.op is numbered.operation(session.run.saga, call["number"])
    return answer | {"operation": _operation.describe(handle.run, handle.op), "own": own}


def _decide(host: Runtime, message: Message) -> Message:
    """Commit, `abort` or only `look`. With `within`, workers carry it out, and this does not wait."""
    run, waits = host.drivers.run(_own(host, message)), message.get("within") is None and "look" not in message
    try:
        if "count" in message:
            numbered.close(run, message["count"], message["doubts"])
        if not run.closed:
            if "abort" in message:
                run.doom(message["abort"])
            elif "count" in message:
                lifecycle.request_commit(run, message["within"])
            if waits:
                host.drivers.run(lifecycle.guarded(run, settling.conclude(run)))
    finally:
        _let_go(host, run)
    queues = dict.fromkeys(host.routes.get(effect) for effect in run.ahead if effect and waits)
    receipt = run.receipt()
    progress = repr([receipt.state, *((entry.state, entry.text) for entry in receipt.operations)])
    released = (_operation.describe(run, op) for op in run.saga.ops if op.state == "confirmed" and _was_awaited(op))
    return {
        "receipt": (fields := _wire.receipt_out(receipt)),
        "operations": [it for it in _wire.fitting(released, _wire.ANSWER_ROOM - _wire.size(fields)) if it],
        "stage": hashlib.sha256(progress.encode()).hexdigest(),
        "queues": list(queues),
    }


def _was_awaited(op: Op) -> bool:
    """Whether its call may have returned before it had a result."""
    return op.staged or op.unresolved or op.joined is not None


def _own(host: Runtime, message: Message) -> Procedure[Run]:
    id, options = message["id"], message["options"]
    try:
        saga = yield from lifecycle.look(host, id)
    except Pruned:
        raise
    except NotFound:  # its first activity may still be on its way, and must find it aborted
        if "abort" not in message:
            raise
        return (yield from lifecycle.enter(host, id, options | {"touches": []}, from_the_top=False)).run
    if saga.scope != options["scope"]:
        raise Conflict(f"saga {id!r} exists in another scope, and was left as it is")
    if (
        "abort" in message and saga.decided and saga.can_abort and not saga.doom
    ):  # its commit may be waiting in an owner
        signed = verdicts.signature(host, "its workflow", "")
        yield from verdicts.post(host, saga, {"e": "abort_requested", "reason": message["abort"], **signed})
    return (yield from lifecycle.acquire(host, id))


def _work(host: Runtime, message: Message) -> Message:
    """A worker's turn, if one is due and is ours. Then say when, and on which queue, the next is."""
    store, look = host.store, partial(persist, partial(due.of, host.store, message["uid"]))
    row, stored = look(), None
    if row and row.at <= store.now() and (row.needs is None or row.needs in host.names or message["anyway"]):
        if stored := persist(partial(store.claim, row.id, host.lease)):
            host.drivers.run(settling.work(Run.take_over(host, stored)))
        row = look()
    if row is None:
        return {"wait": None, "queue": None}
    seconds = max(row.at - store.now(), 0.0 if stored and not host.draining else _SHORTEST_WAIT)
    if row.needs and row.needs not in (*host.contracts, *host.check_names):
        seconds = max(seconds, _UNREGISTERED_WAIT)
    return {"wait": seconds, "queue": host.routes.get(row.needs or "")}
