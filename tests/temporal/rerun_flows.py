"""Workflows that Temporal retries. `Rerun` runs the plan that it is given by name."""

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from saga import Unresolved
from saga.temporal import WorkflowSaga

with workflow.unsafe.imports_passed_through():
    from tests.temporal.shop import email, fax, length, ship


def saga():
    return WorkflowSaga(task_queue="saga")


def fail_in(*attempts):
    if workflow.info().attempt in attempts:
        raise ApplicationError("try again")


async def one(subject):
    async with saga() as s:
        await ship(subject)
    return s.id


@workflow.defn(failure_exception_types=[Exception])
class Rerun:
    def __init__(self):
        self.go = False

    @workflow.run
    async def run(self, plan: str, subject: str) -> list:
        return await getattr(self, plan)(subject)

    @workflow.signal
    async def parcel(self, subject: str):
        await one(subject)
        self.go = True

    @workflow.update
    async def order(self, subject: str) -> str:
        return await one(subject)

    async def loop(self, subject):
        """Of three identical blocks, attempt 1 commits one and aborts one, and attempt 2 reaches none."""
        fail_in(2)
        ids = []
        for n in range(3):
            async with saga() as s:
                await ship(subject)
                sent = await email(subject, s.id)
                if n == 1:
                    fail_in(1)
            assert sent.value == "ok"
            ids.append(s.id)
        return ids

    async def gathered(self, subject):
        """Attempt 1 commits b and aborts a. In attempt 2 they begin in the other order, after a block that is new."""

        async def block(name):
            async with saga():
                await ship(f"{subject}/{name}")
                if name == "a":
                    fail_in(1)

        await asyncio.gather(*map(block, "ba" if workflow.info().attempt == 1 else "cab"), return_exceptions=True)
        fail_in(1)
        return []

    async def alike(self, subject):
        """Both blocks open with the same read. Attempt 1 aborts a, and commits b."""
        for name in "ab":
            with suppress(ApplicationError):
                async with saga():
                    await length(subject)
                    await ship(f"{subject}/{name}")
                    if name == "a":
                        fail_in(1)
        fail_in(1)
        return []

    async def random(self, subject):
        async with saga():
            await length(str(workflow.uuid4()))
            await ship(f"{subject}/{workflow.uuid4()}")
        fail_in(1)

    async def residue(self, subject):
        async with saga():
            await fax(subject)
            fail_in(1)

    async def in_doubt(self, subject):
        async with saga():
            with suppress(Unresolved):
                await fax(subject)
            fail_in(1)
        return []

    async def once(self, subject):
        id = await one(subject)
        fail_in(1)
        return [id]

    async def continues(self, subject):
        await self.once(subject)
        workflow.continue_as_new(args=["once", subject])

    async def parent(self, subject):
        for _ in range(2):
            await workflow.execute_child_workflow("Rerun", args=["child", subject], id=f"child-{subject}")
        fail_in(1)
        return []

    async def child(self, subject):
        return [await one(subject)]

    async def handles(self, subject):
        await workflow.wait_condition(lambda: self.go and workflow.all_handlers_finished())
        fail_in(1)
        return []
