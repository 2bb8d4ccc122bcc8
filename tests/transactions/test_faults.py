"""The token and the mutation commit together, through kills, lost replies, takeovers and cancellation."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from saga import Call, Coordinator, SagaError
from tests.settling.world import raises
from tests.stores.servers import on_postgres

from .shop import INSERT, CommitCutter, Shop, at_commit, die, each_tool, once_committed, run

MOMENTS = {"in the tool": die, "before the commit": at_commit(die), "after the commit": once_committed(die)}


def killed(url, moment, is_async):
    shop = Shop(url)
    add, shop.after["a"] = shop.tool(undo=True, is_async=is_async), MOMENTS[moment]
    run(Coordinator(url, shop.effects, background=False).saga(moment), [(add, "a")], is_async)


@pytest.mark.parametrize(
    ("moment", "is_async"), [("in the tool", False), ("before the commit", True), ("after the commit", False)]
)
def test_a_killed_call_happens_once(make, shop, url, children, moment, is_async):
    assert children.run(killed, url, moment, is_async) == -9
    landed = moment == "after the commit"
    assert shop.entries == ["a"] * landed
    add = shop.tool(undo=True)
    shop.end_leases()
    assert run(make(shop.effects).saga(moment), [(add, "a")]).state == "committed"
    assert (shop.runs, shop.entries) == (["a"] * (not landed), ["a"])


@pytest.mark.parametrize(("moment", "left"), [("before the commit", []), ("after the commit", ["a", "undo a"])])
def test_a_killed_call_is_undone_only_if_it_committed(make, shop, url, children, moment, left):
    assert children.run(killed, url, moment, True) == -9
    shop.tool(undo=True)
    shop.end_leases()
    assert make(shop.effects).abort(moment).state == "aborted"
    assert shop.entries == left


@on_postgres
@pytest.mark.parametrize("async_caller", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("lose", "runs"), [("request", 2), ("reply", 1)])
def test_a_commit_cut_off_happens_once(shop, url, lose, runs, async_caller):
    add = shop.tool(undo=True, is_async=async_caller)
    with CommitCutter(url) as proxy, Coordinator(proxy.url, shop.effects, background=False) as coordinator:
        shop.after["a"] = lambda _: proxy.cuts or proxy.arm(lose)
        assert run(coordinator.saga(), [(add, "a")], async_caller).state == "committed"
    assert (proxy.cuts, shop.runs, shop.entries) == (1, ["a"] * runs, ["a"])


@on_postgres
def test_connections_that_the_server_ends_are_replaced(make, shop):
    def end_the_others(_=None):
        shop.end_sessions("pid <> pg_backend_pid()")

    add = shop.tool(undo=True)
    shop.after["a"] = lambda _: len(shop.runs) > 1 or end_the_others()
    with make(shop.effects).saga():
        add("a")
        end_the_others()
        add("b")
    assert (shop.runs, shop.entries) == (["a", "a", "b"], ["a", "b"])


@on_postgres
@pytest.mark.parametrize("fails", [False, True], ids=["succeeds", "fails"])
def test_a_fenced_out_owner_commits_nothing_and_disputes_nothing(make, shop, fails):
    def replaced(_):
        del shop.after["a"]
        shop.end_leases()
        contextvars.Context().run(run, successor.saga("order"), [(add, "a")])
        if fails:
            raise ValueError("too late")

    add, shop.after["a"] = shop.tool(undo=True), replaced
    first, successor = make(shop.effects), make(shop.effects)
    with suppress(SagaError):
        run(first.saga("order"), [(add, "a")])
    first.close()
    successor.recover()
    receipt = successor.receipt("order")
    assert (receipt.state, receipt.needs_attention) == ("committed", False)
    assert (shop.runs, shop.entries) == (["a", "a"], ["a"])


async def cancelled(coordinator, add, reached, go_on):
    """Cancel a caller once its tool has `reached` some point, and only then let the tool go on."""

    async def plan():
        async with coordinator.saga("order") as s:
            await s.acall(add, "a")

    task = asyncio.create_task(plan())
    assert await asyncio.to_thread(reached.wait, 30)
    task.cancel()
    await asyncio.sleep(0.05)
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task


@each_tool
@pytest.mark.parametrize(("moment", "left"), [("tool", []), ("commit", ["a", "undo a"])])
def test_a_cancelled_call_leaves_nothing_or_is_undone(make, shop, is_async, moment, left):
    reached, go_on = threading.Event(), threading.Event()

    def pause(_=None):
        reached.set()
        go_on.wait(30)

    add = shop.tool(undo=True, is_async=is_async)
    shop.after["a"] = pause if moment == "tool" else at_commit(pause)
    coordinator = make(shop.effects)
    asyncio.run(cancelled(coordinator, add, reached, go_on))
    assert coordinator.receipt("order").state == "aborted"
    run(coordinator.saga(), [(add, "b")])
    assert shop.entries == sorted([*left, "b"])


def test_a_tool_that_is_cancelled_between_statements_leaves_nothing(make, shop):
    reached = threading.Event()

    @shop.declare(stageable=False)
    async def add(call: Call, name: str) -> None:
        await call.connection.execute(INSERT, {"name": name})
        reached.set()
        await asyncio.sleep(60)

    coordinator = make(shop.effects)
    asyncio.run(cancelled(coordinator, add, reached, threading.Event()))
    receipt = coordinator.receipt("order")
    assert (receipt.state, receipt.residue, shop.entries) == ("aborted", [], [])


def test_ctrl_c_in_a_tool_rolls_it_back(make, shop):
    add, shop.after["b"] = shop.tool(undo=True), raises(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        run(make(shop.effects).saga(), [(add, "a"), (add, "b")])
    assert shop.entries == ["a", "undo a"]


def test_concurrent_sagas_each_count_once(make, shop):
    add, coordinator = shop.tool(undo=True), make(shop.effects)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: run(coordinator.saga(), [(add, str(n))], n % 2), range(12)))
    assert shop.entries == sorted(map(str, range(12)))
