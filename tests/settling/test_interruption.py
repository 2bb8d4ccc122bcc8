"""Cancellation and Ctrl-C."""

import asyncio
import signal
import sys
import threading
from contextlib import suppress

import pytest

from saga import Call, Coordinator, NotFound, effect

from .cancelling import sweep
from .world import on_sqlite, recovered, until

pytestmark = on_sqlite


class Gated:
    """Async effects on a world. A request named in `held` lands, and its reply waits for `go`."""

    def __init__(self, world, *held):
        self.world, self.held = world, held
        self.arrived, self.go = {name: asyncio.Event() for name in held}, asyncio.Event()
        self.charge = self.declare("charge", undo=True)
        self.draft = self.declare("draft", undo=True, stageable=True)
        self.wire, self.mail = self.declare("wire"), self.declare("mail", open_world=True)
        self.effects = [self.charge, self.draft, self.wire, self.mail]

    async def serve(self, name, call):
        await asyncio.sleep(0)
        self.world.serve(name, call, None, keeps_keys=True)
        if name in self.held and not self.arrived[name].is_set():
            self.arrived[name].set()
            await self.go.wait()
        self.world.note("reply", name)

    def declare(self, name, undo=False, **options):
        @effect(name=name, idempotent=True, **options)
        async def tool(call: Call) -> None:
            await self.serve(name, call)

        if undo:

            @tool.compensate(idempotent=True)
            async def take_back(call: Call, result: None) -> None:
                await self.serve(f"undo {name}", call)

        return tool

    async def plan(self, coordinator, id="s"):
        async with coordinator.saga(id, resume_within=0):
            for tool in self.effects:
                await tool()


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_cancelling_a_call_in_flight_resolves_it_undoes_it_and_reaches_the_caller(make, world):
    tools = Gated(world, "charge")
    coordinator = make(tools.effects)

    async def main():
        task = asyncio.create_task(tools.plan(coordinator))
        await tools.arrived["charge"].wait()
        await cancelled(task)

    asyncio.run(main())
    assert (coordinator.receipt("s").state, world.ledger) == ("aborted", ["charge", "undo charge"])


def test_a_timeout_around_the_block_aborts_and_is_still_a_timeout(make, world):
    tools = Gated(world)
    coordinator = make(tools.effects)

    async def main():
        async with asyncio.timeout(None) as limit, coordinator.saga("s"):
            await tools.charge()
            limit.reschedule(0)
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert (coordinator.receipt("s").state, world.ledger) == ("aborted", ["charge", "undo charge"])


def test_cancelling_a_commit_before_the_point_of_no_return_aborts(make, world):
    tools = Gated(world, "draft")
    coordinator = make(tools.effects)

    async def main():
        task = asyncio.create_task(tools.plan(coordinator))
        await tools.arrived["draft"].wait()
        asyncio.get_running_loop().call_later(0.02, tools.go.set)
        await cancelled(task)

    asyncio.run(main())
    assert coordinator.receipt("s").state == "aborted"
    assert world.ledger == ["charge", "draft", "undo draft", "undo charge"]


def test_cancelling_after_the_point_of_no_return_only_detaches_the_caller(make, world):
    tools = Gated(world, "wire")
    coordinator = make(tools.effects)

    async def main():
        task = asyncio.create_task(tools.plan(coordinator))
        await tools.arrived["wire"].wait()
        await cancelled(task)
        tools.go.set()
        await asyncio.to_thread(recovered, coordinator, "s", "committed")

    asyncio.run(main())
    assert world.requests == ["charge", "draft", "wire", "mail"]


def test_a_second_cancellation_detaches_and_does_not_interrupt_the_undo(make, world):
    tools = Gated(world, "charge", "undo charge")
    coordinator = make(tools.effects)

    async def main():
        task = asyncio.create_task(tools.plan(coordinator))
        await tools.arrived["charge"].wait()
        task.cancel()
        await tools.arrived["undo charge"].wait()
        await cancelled(task)
        assert world.of(None, "reply") == ["charge"]
        tools.go.set()
        await asyncio.to_thread(recovered, coordinator, "s", "aborted")

    asyncio.run(main())
    assert world.requests.count("undo charge") == 1
    assert world.of(None, "reply") == ["charge", "undo charge"]


def test_a_loop_that_closes_under_an_undo_leaves_the_saga_to_workers(make, world):
    tools = Gated(world, "charge", "undo charge")
    coordinator = make(tools.effects, lease=600)

    async def main():
        task = asyncio.create_task(tools.plan(coordinator))
        await tools.arrived["charge"].wait()
        task.cancel()
        await tools.arrived["undo charge"].wait()
        await cancelled(task)

    asyncio.run(main())
    recovered(coordinator, "s", "aborted")
    assert world.ledger == ["charge", "undo charge"]


@pytest.mark.parametrize("times", [1, 2, 3])
def test_cancelled_at_every_await_a_saga_is_all_or_nothing(make, world, times):
    tools = Gated(world)
    coordinator = make(tools.effects, lease=1)

    def settled(id):
        coordinator.recover()
        with suppress(NotFound):
            return coordinator.receipt(id).state in ("committed", "aborted")
        return True

    async def start(id):
        return tools.plan(coordinator, id)

    async def main():
        ids = await sweep(start, times)
        await asyncio.to_thread(until, lambda: all(map(settled, ids)))
        return ids

    ids = asyncio.run(main())
    whole = ["charge", "draft", "wire", "mail"]
    nothing = [[], ["charge", "undo charge"], ["charge", "draft", "undo draft", "undo charge"]]
    assert len(ids) > 5
    for id in ids:
        assert world.of(id) in [whole, *nothing]
        if world.of(id):
            assert coordinator.receipt(id).state == ("committed" if world.of(id) == whole else "aborted")


def trip(world):
    return [
        world.tool("charge", undo={"idempotent": True}, idempotent=True),
        world.tool("draft", undo={"idempotent": True}, idempotent=True, stageable=True),
        world.tool("wire", idempotent=True),
        world.tool("mail", open_world=True),
    ]


def interrupted(url, world, points):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def ctrl_c(call):
        if world.requests.count(world.requests[-1]) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    world.after = dict.fromkeys(points, ctrl_c)
    tools = trip(world)
    try:
        with Coordinator(url, tools, background=False, lease=600) as coordinator, coordinator.saga("s"):
            for tool in tools:
                tool()
    except KeyboardInterrupt:
        sys.exit(130)


@pytest.mark.parametrize(
    ("points", "at_exit", "at_last", "ledger"),
    [
        (["charge"], "aborted", "aborted", ["charge", "undo charge"]),
        (["draft"], "aborted", "aborted", ["charge", "draft", "undo draft", "undo charge"]),
        (["draft", "undo draft"], "aborting", "aborted", ["charge", "draft", "undo draft", "undo charge"]),
        (["wire"], "committing", "committed", ["charge", "draft", "wire", "mail"]),
    ],
    ids=["in-a-call", "in-the-commit", "twice", "past-no-return"],
)
def test_a_real_ctrl_c(make, url, world, children, points, at_exit, at_last, ledger):
    assert children.run(interrupted, url, world, points) == 130
    coordinator = make(trip(world))
    assert coordinator.receipt("s").state == at_exit
    recovered(coordinator, "s", at_last)
    assert world.ledger == ledger
