"""The workflow of the pinned Temporal histories. It must keep making the same calls."""

import asyncio

from temporalio import workflow

from saga.temporal import WorkflowSaga

with workflow.unsafe.imports_passed_through():
    from tests.journals.shop import charge, email, hold


@workflow.defn
class Order:
    @workflow.run
    async def run(self, ending: str) -> str:
        try:
            async with WorkflowSaga(workflow.info().workflow_id) as s:
                paid, _ = await asyncio.gather(charge(900), hold("101"))
                await email(paid.value)
                if ending == "abort":
                    raise LookupError("out of stock")
                if ending == "hang":
                    await workflow.wait_condition(lambda: False)
        except LookupError:
            pass
        return s.receipt.state
