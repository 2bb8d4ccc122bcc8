"""Two orders as Temporal workflows: one commits, and one fails and is refunded.

temporal server start-dev
python examples/temporal_order.py localhost:7233
"""

import asyncio
import sys
from contextlib import suppress
from uuid import uuid4

from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from saga import Call, Coordinator, effect
from saga.temporal import SagaPlugin, WorkflowSaga

charges: dict[str, int] = {}  # stands in for a payment gateway


@effect(idempotent=True)
async def charge(call: Call, cents: int) -> str:
    charges.setdefault(call.key, cents)
    return call.key


@charge.compensate(idempotent=True)
async def refund(call: Call, result: str) -> None:
    charges.pop(result, None)


@effect(open_world=True)
async def send_email(to: str, charge_id: str) -> None:
    print("email to", to)


@workflow.defn
class Order:
    @workflow.run
    async def run(self, cents: int, in_stock: bool) -> None:
        async with WorkflowSaga(workflow.info().workflow_id):
            paid = await charge(cents)
            await send_email("ada@example.com", paid.value)  # staged until the block ends
            await workflow.sleep(0.1)  # it could as well be a week
            if not in_stock:
                raise ApplicationError("out of stock")


async def main(address: str) -> None:
    client = await Client.connect(address)
    with Coordinator("sqlite:///saga.db", effects=[charge, send_email], background=False) as coordinator:
        async with Worker(client, task_queue="orders", workflows=[Order], plugins=[SagaPlugin(coordinator)]):
            for cents, in_stock in ((900, True), (500, False)):
                id = f"order-{uuid4().hex[:8]}"
                with suppress(WorkflowFailureError):
                    await client.execute_workflow(Order.run, args=[cents, in_stock], id=id, task_queue="orders")
                print(coordinator.receipt(id))
    print("charges:", list(charges.values()))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "localhost:7233"))
