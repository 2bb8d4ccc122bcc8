"""A caller who is stopped or held up around a transaction costs no saga its lease or its slot."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from saga import Call, StoreError
from saga._engine.core.locks import Locks
from tests.settling.world import recovered
from tests.stores.servers import on_postgres

from .shop import INSERT, at_commit, run


async def cancel_at_every_await(task, reached, go_on):
    """As an anyio cancel scope does, from the moment that the commit is about to be sent."""
    await asyncio.to_thread(reached.wait, 30)
    try:
        for _ in range(100):
            task.cancel()
            await asyncio.sleep(0)
    finally:
        go_on.set()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.fixture
def events(shop):
    reached, go_on = threading.Event(), threading.Event()
    shop.after["a"] = at_commit(lambda: (reached.set(), go_on.wait(30)))
    return reached, go_on


def test_the_block_goes_on_after_one_call_is_cancelled_in_its_commit(make, shop, events):
    add = shop.tool(undo=True)

    async def plan():
        async with make(shop.effects).saga() as s:
            await cancel_at_every_await(asyncio.ensure_future(s.acall(add, "a")), *events)
            await s.acall(add, "b")
        return s.receipt

    assert (asyncio.run(plan()).state, shop.entries) == ("committed", ["a", "b"])


def test_a_block_that_is_cancelled_in_a_commit_settles_within_its_lease(make, shop, events):
    add = shop.tool(undo=True)
    coordinator = make(shop.effects, lease=600)

    async def plan():
        async with coordinator.saga("order") as s:
            await s.acall(add, "a")

    async def main():
        await cancel_at_every_await(asyncio.ensure_future(plan()), *events)
        await asyncio.to_thread(recovered, coordinator, "order", "aborted")

    asyncio.run(main())
    assert shop.entries == ["a", "undo a"]


@on_postgres
def test_a_physical_saga_that_cannot_be_entered_gives_back_its_slot(make, shop, monkeypatch):
    def fail(locks):
        raise StoreError("the database is down")

    monkeypatch.setattr(Locks, "request_declared", fail)
    coordinator = make(shop.effects)
    with pytest.raises(StoreError, match="the database is down"):
        run(coordinator.saga(backout="physical", touches="stock"), [])
    assert not coordinator._runtime.slots.held


@on_postgres
def test_with_one_slot_a_physical_saga_does_not_keep_out_the_saga_that_it_waits_for(make, shop):
    @shop.declare(writes="stock", wait=20)
    def take(call: Call, name: str) -> None:
        call.connection.execute(INSERT, {"name": name})

    coordinator = make(shop.effects, max_transactions=1)
    staged, entered = threading.Event(), threading.Event()

    def ordinary():
        with coordinator.saga():
            take("a")
            staged.set()
            entered.wait(30)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ordinary)
        assert staged.wait(30)
        with coordinator.saga(backout="physical"):
            entered.set()
            take("b")
        first.result()
    assert shop.entries == ["a", "b"]
