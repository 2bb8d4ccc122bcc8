"""A workflow of activities, which Temporal retries without end. A refusal is exempt, or its order would never end."""

from temporalio import activity, workflow
from temporalio.common import RetryPolicy

from ..api import send
from .temporal_worker import TIMEOUT, working

RETRY = RetryPolicy(non_retryable_error_types=["Declined"])


@activity.defn
def call(tool: str, order: str) -> str:
    return send(tool, order)


@workflow.defn
class Order:
    @workflow.run
    async def run(self, order: str, steps: list[str], item: str | None) -> str:
        for tool in steps:
            await workflow.execute_activity(
                call, args=[tool, order], start_to_close_timeout=TIMEOUT, retry_policy=RETRY
            )
        return "committed"


def serve(servers):
    return working(servers, [Order], activities=[call])
