"""Workflows that Temporal retries. `Rerun` runs the plan that it is given by name."""

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError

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


def child(plan, subject, id=None):
    return workflow.execute_child_workflow("Rerun", args=[plan, subject], id=id)


@workflow.defn(failure_exception_types=[Exception])
class Rerun:
    def __init__(self):
        self.go, self.verdict = False, None

    @workflow.run
    async def run(self, plan: str, subject: str) -> list:
        return await getattr(self, plan)(subject)

    @workflow.signal
    async def parcel(self, subject: str):
        await one(subject)
        self.go = True

    @workflow.signal
    def rule(self, verdict: str):
        self.verdict = verdict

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

    async def batch(self, subject):
        """The blocks open with the same write. Attempt 1 aborts a, and commits b and c. Attempt 2 has c before b."""
        keys = []
        for name in "abc" if workflow.info().attempt == 1 else "acb":
            with suppress(ApplicationError):
                async with saga() as s:
                    shipped = await ship(subject)
                    await email(f"{subject}/{name}")
                    if name == "a":
                        fail_in(1)
                keys.append(shipped.key == s.receipt.operations[0].key)
        fail_in(1)
        return keys

    async def batch_that_looks(self, subject):
        """Likewise, but a block has the result of its first call before its second shows which saga it is."""
        for name in "ab":
            with suppress(ApplicationError):
                async with saga():
                    assert (await ship(subject)).value
                    await email(f"{subject}/{name}")
                    if name == "a":
                        fail_in(1)
        fail_in(1)

    async def cut_short(self, subject):
        """Attempt 1 aborts a before the call that tells it from b."""

        async def block(name):
            async with saga():
                shipped = await ship(subject)
                if name == "a":
                    fail_in(1)
                await email(f"{subject}/{name}", shipped.value)

        await asyncio.gather(block("a"), block("b"), return_exceptions=True)
        fail_in(1)
        return []

    async def apologises(self, subject):
        try:
            fail_in(1)
        except ApplicationError:
            await one(f"{subject}/sorry")
            raise
        return [await one(f"{subject}/thanks")]

    async def falls_back(self, subject):
        """Attempt 1 recovers from its error, and fails later. So its saga was the work, and no report of a failure."""
        try:
            fail_in(1)
            await one(f"{subject}/by-air")
        except ApplicationError:
            await one(f"{subject}/by-sea")
        fail_in(1)

    async def named(self, subject):
        async with WorkflowSaga(subject, task_queue="saga"):
            await ship(subject)
            fail_in(1)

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

    async def restarts(self, subject):
        """In attempt 1 the child's first start aborts, and its second commits."""
        for verdict in ("no", "yes") if workflow.info().attempt == 1 else ("yes",):
            handle = await workflow.start_child_workflow("Rerun", args=["fickle", subject], id=f"child-{subject}")
            await handle.signal("rule", verdict)
            with suppress(ChildWorkflowError):
                await handle
        fail_in(1)
        return []

    async def fickle(self, subject):
        async with saga():
            await ship(subject)
            await workflow.wait_condition(lambda: self.verdict)
            if self.verdict == "no":
                raise ApplicationError("no")
        return []

    async def pages(self, subject):
        """The child continues as new after each page in attempt 1, and after two in attempt 2."""
        await child("page", f"{subject} 0 {workflow.info().attempt}", f"child-{subject}")
        fail_in(1)
        return []

    async def page(self, words):
        subject, first, size = words.split()
        for page in range(int(first), min(end := int(first) + int(size), 3)):
            await one(f"{subject}/{page}")
        if end < 3:
            workflow.continue_as_new(args=["page", f"{subject} {end} {size}"])
        return []

    async def fans_out(self, subject):
        """Children with no id. Attempt 2 has another order, and one more of each kind."""
        names = "ab" if workflow.info().attempt == 1 else "cbaa"
        await asyncio.gather(*(child("child", f"{subject}/{name}") for name in names))
        fail_in(1)
        return []

    async def random_child(self, subject):
        await child("child", f"{subject}/{workflow.uuid4()}")
        fail_in(1)

    async def child(self, subject):
        return [await one(subject)]

    async def handles(self, subject):
        await workflow.wait_condition(lambda: self.go and workflow.all_handlers_finished())
        fail_in(1)
        return []
