"""The workers' application. Run as a program, it is a worker with a plain Temporal activity beside the plugin."""

import asyncio
import os
import sys

from saga import Coordinator

from . import shop

coordinator = Coordinator(
    os.environ["JOURNAL"],
    shop.EFFECTS,
    workflows=shop.WORKFLOWS,
    routes=shop.ROUTES,
    deps=shop.deps,
    codec=shop.CODEC,
    lease=3,
    background=False,
)


async def main(address):
    from temporalio import activity
    from temporalio.client import Client
    from temporalio.worker import Worker

    from saga.temporal import SagaPlugin

    @activity.defn
    async def plain_ship(subject: str) -> None:
        sending = asyncio.ensure_future(asyncio.to_thread(shop.write, subject, "ship"))
        while not (await asyncio.wait([sending], timeout=0.5))[0]:
            activity.heartbeat()

    client = await Client.connect(address)
    plain = Worker(client, task_queue="plain", activities=[plain_ship])
    async with plain, Worker(client, task_queue="saga", plugins=[SagaPlugin(coordinator)], max_cached_workflows=0):
        print("is ready", file=sys.stderr, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
