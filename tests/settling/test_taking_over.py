"""A returning caller takes its saga over from a worker, and no caller blocks an event loop to wait for another."""

import asyncio
import threading
import time

import pytest

from saga import Busy, Call, Pending, Unresolved, Unsettled, effect

from .world import until


def test_a_caller_does_not_wait_for_a_workers_probe(make):
    sent, probing, go_on = [], threading.Event(), threading.Event()

    @effect(stageable=False, wait=5)
    def order() -> str | Pending:
        sent.append("order")
        return Pending("job")

    @order.probe(every=0.01)
    def find(call: Call) -> str:
        if not probing.is_set():
            probing.set()
            go_on.wait(30)
        return "ok"

    caller = make([order], lease=1)
    with caller.saga("s") as s:
        s.start(order)
        s.suspend(600)
    make([order], lease=1, background=True)
    assert probing.wait(10)
    try:
        with caller.saga("s") as s:
            assert order().value == "ok"
    finally:
        go_on.set()
    assert (s.receipt.state, sent) == ("committed", ["order"])


def in_a_workers_hands(make, **options):
    sent, go_on = [], threading.Event()

    @effect(open_world=True, **options)
    def mail() -> None:
        sent.append("mail")
        go_on.wait(30)

    caller = make([mail], lease=1)

    def run(later=False):
        with caller.saga("s") as s:
            mail()
            if later:
                s.commit_later(600)
        return s.receipt

    run(later=True)
    make([mail], lease=5, background=True)
    until(lambda: sent)
    return run, sent, go_on


def test_a_caller_waits_past_a_lease_for_a_workers_attempt_and_does_not_put_it_in_doubt(make):
    run, sent, go_on = in_a_workers_hands(make)
    threading.Timer(1.6, go_on.set).start()
    receipt = run()
    assert (receipt.state, receipt.needs_attention, sent) == ("committed", False, ["mail"])


def test_a_caller_is_told_where_its_saga_stands_if_that_attempt_outlasts_the_wait(make):
    run, sent, go_on = in_a_workers_hands(make, wait=0.1)
    with pytest.raises(Unsettled, match="a worker's call has not returned"):
        run()
    go_on.set()
    assert (run().state, sent) == ("committed", ["mail"])


def test_a_caller_does_not_take_a_saga_from_another_caller(make):
    first, second = make(lease=5), make(lease=0.3)
    with first.saga("s") as s, pytest.raises(Busy, match="live owner"):
        second.commit("s")
    assert s.receipt.state == "committed"


class Inbox:
    def __init__(self):
        self.sent = []

        @effect(open_world=True, writes="inbox:{to}", wait=600)
        def mail(to: str) -> None:
            self.sent.append(to)

        self.mail = mail


def test_a_sync_call_on_a_loop_is_refused_where_it_would_wait_for_a_lock(make):
    inbox = Inbox()
    coordinator = make([inbox.mail])

    async def awaited():
        async with coordinator.saga() as s:
            await s.acall(inbox.mail, "ann")

    async def main():
        async with coordinator.saga("holder"):
            inbox.mail("ann")
            async with coordinator.saga("second"):
                with pytest.raises(Busy, match=r"held by saga 'holder'.*await s\.acall"):
                    inbox.mail("ann")
                inbox.mail("bob")
        await asyncio.gather(awaited(), awaited())

    asyncio.run(main())
    assert inbox.sent == ["bob", "ann", "ann", "ann"]


def test_a_sync_block_on_a_loop_is_refused_where_it_would_wait_for_a_lease(make):
    coordinator = make(lease=600)

    async def main():
        async with coordinator.saga("s"):
            with pytest.raises(Busy, match="async with"):
                coordinator.commit("s")

    asyncio.run(main())


def test_a_sync_call_on_a_loop_does_not_wait_for_a_call_of_another_task(make):
    began, go_on = asyncio.Event(), asyncio.Event()

    @effect(idempotent=True, stageable=False, key="{n}", wait=600)
    async def pay(n: int) -> int:
        began.set()
        await go_on.wait()
        return n

    coordinator = make([pay])

    async def main():
        async with coordinator.saga() as s:
            first = asyncio.create_task(pay(1))
            await began.wait()
            with pytest.raises(Unresolved, match="event loop"):
                s.call(pay, 1)
            go_on.set()
            await first

    asyncio.run(main())


def test_a_sync_caller_waits_on_a_loop_that_drives_no_saga(make):
    """As in a notebook, where a loop is always running."""
    inbox = Inbox()
    coordinator, holds = make([inbox.mail]), threading.Event()

    def holder():
        with coordinator.saga():
            inbox.mail("ann")
            holds.set()
            time.sleep(0.3)

    async def cell():
        with coordinator.saga():
            inbox.mail("ann")

    threading.Thread(target=holder).start()
    assert holds.wait(10)
    asyncio.run(cell())
    assert inbox.sent == ["ann", "ann"]
