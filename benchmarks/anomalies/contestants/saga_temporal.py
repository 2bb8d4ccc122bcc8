"""The same effects, called from a Temporal workflow."""

import asyncio
from contextlib import asynccontextmanager, suppress

from temporalio import workflow

from saga import Coordinator, SagaError
from saga.temporal import SagaPlugin, WorkflowSaga

from ..api import TIMEOUT
from .saga_answer import answer
from .saga_effects import EFFECTS
from .temporal_worker import working


@workflow.defn
class Order:
    @workflow.run
    async def run(self, order: str, steps: list[str], item: str | None) -> None:
        with suppress(SagaError):
            async with WorkflowSaga(order, touches=item or ()) as s:
                for tool in steps:
                    await EFFECTS[tool](order, item)
                s.commit_later(24 * 3600)


@asynccontextmanager
async def serve(servers):
    async def run(order, steps, item):
        await execute(order, steps, item)
        return await asyncio.to_thread(answer, coordinator, order)

    with Coordinator(servers.database, EFFECTS.values(), lease=TIMEOUT, background=False) as coordinator:
        async with working(servers, [Order], plugins=[SagaPlugin(coordinator)]) as execute:
            yield run
