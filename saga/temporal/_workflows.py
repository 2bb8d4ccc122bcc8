"""Our two workflows: one aborts a saga whose workflow is gone, and one settles a saga."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from . import _wire
from ._wire import Message

FIRST_LEASE = 10.0  # stands for the coordinator's lease, until an activity has said what that is

_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=30))
_NO_LIMIT = timedelta(days=365)  # heartbeats show that an activity is alive, and contracts limit their own calls
_SHORTEST_HEARTBEAT = 2.0
_QUEUE_PATIENCE = timedelta(minutes=1)
_LONGEST_SLEEP = 30 * 86400.0  # past this the workflow ends, and the relay starts another in time
PASSES = 200  # worker passes in one run of a settlement


async def run(
    name: str,
    queue: str,
    message: Message,
    lease: float,
    *,
    id: str | None = None,
    summary: str | None = None,
    patience: timedelta | None = None,
    retry: RetryPolicy = _RETRY,
) -> Message:
    """Run one of our activities until it answers. All are safe to repeat."""
    reply = await workflow.execute_activity(
        name,
        _wire.pack(message),
        result_type=bytes,
        task_queue=queue,
        activity_id=id,
        start_to_close_timeout=_NO_LIMIT,
        schedule_to_start_timeout=patience,
        heartbeat_timeout=timedelta(seconds=max(lease, _SHORTEST_HEARTBEAT)),
        retry_policy=retry,
        summary=summary,
    )
    return _wire.unpack(reply)


@workflow.defn(name=_wire.GUARD, sandboxed=False)
class Guard:
    """Temporal cancels it when its parent closes, even by a termination or a timeout, which run no code.

    It does not do so for a parent that has been reset, so the guard also polls the parent.
    """

    def __init__(self) -> None:
        self._dismissed = False

    @workflow.signal(name=_wire.DISMISS)
    def dismiss(self) -> None:
        self._dismissed = True

    @workflow.run
    async def run(self, saga: bytes, parent: str, every: float) -> None:
        watch = asyncio.create_task(self._watch(parent, timedelta(seconds=every)))
        with suppress(asyncio.CancelledError):
            await workflow.wait_condition(lambda: self._dismissed or watch.done())
        if not self._dismissed:
            decision = {"abort": "its workflow ended before the block did", "within": 0}
            await run(_wire.DECIDE, workflow.info().task_queue, _wire.unpack(saga) | decision, FIRST_LEASE)

    async def _watch(self, parent: str, every: timedelta) -> None:
        await workflow.sleep(every)
        steady = RetryPolicy(initial_interval=every, backoff_coefficient=1)
        await workflow.execute_activity(_wire.WATCH, parent, start_to_close_timeout=every, retry_policy=steady)


@workflow.defn(name=_wire.SETTLEMENT, sandboxed=False)
class Settlement:
    """It holds no state of the saga, so if it is lost, the relay starts another from the saga's row."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=_wire.WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, start: bytes) -> None:
        state, info = _wire.unpack(start), workflow.info()
        for _ in range(state["turns"]):
            self._woken = False
            reply = await self._work(state)
            state |= {"queue": reply["queue"], "lease": reply["lease"]}
            wait = reply["wait"]
            if wait is None or wait > _LONGEST_SLEEP:
                if not self._woken:
                    return
            elif wait > 0:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=wait)
            if info.is_continue_as_new_suggested():
                break
        workflow.continue_as_new(_wire.pack(state))

    async def _work(self, state: Message) -> Message:
        home, message = workflow.info().task_queue, {"uid": state["uid"], "anyway": False}
        if state["queue"]:
            try:
                return await run(_wire.WORK, state["queue"], message, state["lease"], patience=_QUEUE_PATIENCE)
            except ActivityError as error:
                if not isinstance(error.cause, ActivityTimeout):
                    raise
                message["anyway"] = True  # that queue has no worker, and deadlines must still pass
        return await run(_wire.WORK, home, message, state["lease"])
