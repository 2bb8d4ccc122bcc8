"""A cancellation ends the wait for an attempt, and not the thread that makes it."""

import asyncio
import gc
import threading
import time
from contextlib import suppress

import pytest

from saga import Absent, Call, Rejected, Retry, Unresolved, effect
from tests.settling.world import until

QUICK = Retry(backoff=0.01, max_backoff=0.05)


async def in_a_task_group(client):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(asyncio.to_thread(client))
    return task.result()


async def gathered(client):
    return (await asyncio.gather(asyncio.to_thread(client), asyncio.sleep(0)))[0]


def in_executor(client):
    return asyncio.get_running_loop().run_in_executor(None, client)


async def after_a_pause(client):
    await asyncio.sleep(0.7)
    return await asyncio.to_thread(client)


async def with_error_text(client):
    try:
        return await asyncio.wait_for(asyncio.to_thread(client), 0.3)
    except TimeoutError:
        return "Error: timed out"


WAYS = {
    "to_thread": asyncio.to_thread,
    "run_in_executor": in_executor,
    "gather": gathered,
    "a task group": in_a_task_group,
    "shield": lambda client: asyncio.shield(asyncio.to_thread(client)),
    "a shielded task that has yet to start it": lambda client: asyncio.shield(after_a_pause(client)),
    "a timeout that is returned as text": with_error_text,
    "a longer wait_for": lambda client: asyncio.wait_for(in_executor(client), 60),
    "a shorter wait_for": lambda client: asyncio.wait_for(asyncio.to_thread(client), 0.3),
}


@pytest.mark.parametrize("caller", ["sync", "async"])
@pytest.mark.parametrize("way", WAYS)
def test_the_thread_of_an_async_tool_that_timed_out_holds_back_absent(make, back, caller, way):
    calls, landed, probes = [], [], []

    def client():
        if len(calls) == 1:
            back.wait()
        landed.append(1)
        return "ok"

    @effect(stageable=False, timeout=0.5, retry=QUICK)
    async def pay() -> str:
        calls.append(1)
        return await WAYS[way](client)

    @pay.probe(settles_within=0.01, every=0.05)
    def find(call: Call) -> str | Absent:
        probes.append(1)
        if len(probes) > 3:
            back.set()
        return "ok" if landed else Absent()

    async def awaited():
        async with coordinator.saga():
            await pay()

    coordinator = make([pay])
    if caller == "sync":
        with coordinator.saga() as s:
            s.call(pay)
    else:
        asyncio.run(awaited())
    assert (calls, landed) == ([1], [1])


def test_a_task_that_a_tool_does_not_wait_for_holds_nothing_back(make):
    calls, workers = [], set()

    @effect(stageable=False, retry=QUICK)
    async def pay() -> str:
        calls.append(1)
        if len(calls) == 1:
            workers.add(worker := asyncio.create_task(pool()))
            worker.add_done_callback(workers.discard)
            await asyncio.sleep(0.05)
            raise TimeoutError
        return "ok"

    async def pool():
        await asyncio.gather(asyncio.Event().wait(), asyncio.Event().wait())

    @pay.probe(settles_within=0.01, every=0.05)
    def find(call: Call) -> Absent:
        return Absent()

    async def main():
        async with make([pay]).saga() as s:
            await pay()
        return s.receipt.state, len(workers)

    assert asyncio.run(main()) == ("committed", 1)


def test_a_shielded_task_whose_loop_was_closed_is_no_longer_waited_for(make):
    calls = []

    @effect(stageable=False, retry=QUICK, timeout=0.2, wait=0)
    async def pay() -> None:
        calls.append(1)
        if len(calls) == 1:
            await asyncio.shield(asyncio.sleep(3600))

    @pay.probe(settles_within=0.01, every=0.05)
    def find(call: Call) -> Absent:
        return Absent()

    async def main():
        async with coordinator.saga("s") as s:
            with pytest.raises(Unresolved):
                await pay()
            s.commit_later(600)

    coordinator, loop = make([pay], background=True), asyncio.new_event_loop()
    loop.run_until_complete(main())
    assert coordinator._runtime.running
    loop.close()
    until(lambda: coordinator.receipt("s").state == "committed", step=gc.collect)
    assert calls == [1, 1]


def test_a_result_stands_though_a_thread_of_the_tool_runs_on(make, back):
    @effect(stageable=False)
    async def pay() -> str:
        in_executor(back.wait)
        return "paid"

    with make([pay]).saga() as s:
        assert s.call(pay).value == "paid"
    assert s.receipt.state == "committed"


def test_a_refusal_stands_though_a_thread_of_the_tool_runs_on(make, back):
    @effect(stageable=False, retry=QUICK)
    async def pay() -> str:
        in_executor(back.wait)
        raise Rejected("no funds")

    coordinator = make([pay], background=True)
    with pytest.raises(Rejected, match="no funds"), coordinator.saga("s") as s:
        s.call(pay)
    back.set()
    until(lambda: coordinator.receipt("s").state == "aborted" and not coordinator._runtime.running)
    assert not coordinator.receipt("s").needs_attention


def test_an_undo_waits_for_the_second_attempt_when_the_first_succeeds_late(make):
    rooms, sent, first_may_land = set(), [], threading.Event()

    @effect(idempotent=True, retry=QUICK)
    def hold(call: Call) -> None:
        sent.append(call.attempt)
        if call.attempt == 1:
            first_may_land.wait(30)
        else:
            first_may_land.set()
            time.sleep(0.5)
        rooms.add("1")

    @hold.compensate(idempotent=True, retry=QUICK)
    def release(call: Call) -> None:
        rooms.clear()

    coordinator = make([hold], background=True)

    async def book():
        async with coordinator.saga("s") as s:
            await s.acall(hold)

    async def main():
        task = asyncio.create_task(book())
        await asyncio.to_thread(until, lambda: sent)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(main())
    until(lambda: coordinator.receipt("s").state == "aborted")
    assert (sent, rooms) == ([1, 2], set())
