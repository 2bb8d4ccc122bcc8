"""A worker for one workflow, and a caller that starts an order or waits for the one that it started before."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from .. import api

TIMEOUT = timedelta(seconds=api.TIMEOUT)


@asynccontextmanager
async def working(servers, workflows, **options):
    async def run(order, steps, item):
        once = WorkflowIDReusePolicy.REJECT_DUPLICATE
        with suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(
                "Order", args=[order, steps, item], id=order, task_queue="shop", id_reuse_policy=once
            )
        return await client.get_workflow_handle(order).result()

    client = await Client.connect(servers.temporal)
    options |= {"activity_executor": ThreadPoolExecutor(300), "max_concurrent_activities": 300, "build_id": "1"}
    async with Worker(
        client, task_queue="shop", workflows=workflows, workflow_runner=UnsandboxedWorkflowRunner(), **options
    ):
        yield run
