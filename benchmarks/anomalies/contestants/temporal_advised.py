"""Idempotent activities, compensation in the workflow, and a child workflow's id as the lock on an item.

An activity that cannot be made idempotent gets one attempt, so it runs at most once.
"""

from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, WorkflowAlreadyStartedError

from ..api import ATTEMPTS, IRREVERSIBLE, KEYS, PAUSE, PROBE, PUBLIC, UNDO, NeedsPerson
from .careful import attempt, safest_first
from .temporal_worker import TIMEOUT, working

RETRY = RetryPolicy(timedelta(seconds=PAUSE), backoff_coefficient=1, maximum_attempts=ATTEMPTS if KEYS or PROBE else 1)
call = activity.defn(attempt)


async def step(tool, order):
    while True:
        try:
            return await workflow.execute_activity(
                call, args=[tool, order], start_to_close_timeout=TIMEOUT, retry_policy=RETRY
            )
        except ActivityError as error:
            if getattr(error.cause, "type", None) != "Unavailable":
                return "unknown"
            await workflow.sleep(PAUSE)


@workflow.defn(failure_exception_types=[NeedsPerson])
class Order:
    @workflow.run
    async def run(self, order: str, steps: list[str], item: str | None) -> str:
        while item:
            try:
                return await workflow.execute_child_workflow(Order.run, args=[order, steps, None], id=item)
            except WorkflowAlreadyStartedError:
                await workflow.sleep(2)
        landed = []
        for tool in safest_first(steps):
            outcome = await step(tool, order)
            if outcome in ("done", "partial"):
                landed.append(tool)
            if outcome == "done":
                continue
            if outcome == "unknown" or any(it in IRREVERSIBLE or it in PUBLIC for it in landed):
                raise NeedsPerson(f"{tool} is {outcome}, after {landed}")
            for undo in [UNDO[it] for it in reversed(landed) if it in UNDO]:
                if await step(undo, order) != "done":
                    raise NeedsPerson(f"{undo} is not confirmed")
            return "aborted"
        return "committed"


def serve(servers):
    return working(servers, [Order], activities=[call])
