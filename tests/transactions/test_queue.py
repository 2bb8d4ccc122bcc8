"""Transactions queue for a slot before they take a thread or a connection, and always give it back."""

import asyncio
import contextvars
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psycopg
import pytest

from benchmarks.postgres import Cluster, fresh_database
from saga import Aborted, Busy, Call, Coordinator, NotSent, Retry, SagaError, StoreError
from saga._admin import abort
from saga._engine.core import transaction
from saga.stores.transaction import Transaction
from tests.settling.cancelling import CancelAt
from tests.settling.children import exit_code
from tests.settling.world import until
from tests.stores.servers import on_postgres

from .shop import INSERT, Shop, run

ONCE = Retry(attempts=1)


def queued(coordinator):
    slots = coordinator._runtime.slots
    return sum(slots._by_thread.values()) - len(slots.held)


def assert_nothing_is_held(coordinator, shop):
    runtime = coordinator._runtime
    until(lambda: not runtime.slots._by_thread and not runtime.slots.held)
    assert runtime.store.user_engine.pool.checkedout() == 0
    if shop.url.startswith("postgres"):
        until(lambda: not shop.open_transactions)


async def soon(condition):
    async with asyncio.timeout(45):
        while not condition():
            await asyncio.sleep(0.01)


async def call(coordinator, tool, *names, id=None, **options):
    async with coordinator.saga(id, **options) as saga:
        for name in names:
            await saga.acall(tool, name)
    return saga.receipt.state


class Gate:
    """An async effect that keeps its transaction until the gate is opened."""

    def __init__(self, shop, **options):
        self.is_open, self.entered, self.inside, self.most = False, [], 0, 0

        @shop.declare(**{"stageable": False, "retry": ONCE, **options})
        async def add(call: Call, name: str) -> None:
            self.entered.append(name)
            self.inside += 1
            self.most = max(self.most, self.inside)
            try:
                await call.connection.execute(INSERT, {"name": name})
                await soon(lambda: self.is_open)
            finally:
                self.inside -= 1

        self.add = add


@on_postgres
def test_an_effect_that_hangs_leaves_slots_to_the_others(make, shop):
    gate = Gate(shop)

    @shop.declare(stageable=False, retry=ONCE)
    def other(call: Call, name: str) -> None:
        call.connection.execute(INSERT, {"name": name})

    coordinator = make([gate.add, other])

    async def main():
        hung = asyncio.gather(*(call(coordinator, gate.add, f"n{n}") for n in range(20)))
        await soon(lambda: gate.inside + queued(coordinator) == 20)
        async with asyncio.timeout(20):
            state = await call(coordinator, other, "other")
        gate.is_open = True
        return [state, *await hung]

    assert asyncio.run(main()) == ["committed"] * 21


@on_postgres
@pytest.mark.parametrize(("backout", "slots"), [("compensate", 14), ("physical", 12)])
def test_a_burst_queues_without_threads_or_connections_and_then_commits(make, shop, backout, slots):
    gate, names = Gate(shop, wait=0.01), [f"{n:03}" for n in range(150)]
    coordinator, threads = make(shop.effects), threading.active_count()
    coordinator.recover()

    async def burst():
        tasks = [asyncio.create_task(call(coordinator, gate.add, name, backout=backout)) for name in names]
        await soon(lambda: queued(coordinator) == len(names) - slots and gate.inside == slots)
        assert threading.active_count() - threads < 80
        waiting = [tx for it in coordinator._runtime.live.values() for tx in it.transactions if tx.is_queued]
        for tx in waiting:
            tx._pinged -= 3600
        assert waiting and not any(tx.wants_ping() for tx in waiting)  # each ping takes a thread
        assert len(shop.sessions("pid <> pg_backend_pid()")) <= 36
        gate.is_open = True
        return await asyncio.gather(*tasks)

    assert set(asyncio.run(burst())) == {"committed"}
    assert (gate.most, shop.entries) == (slots, names)
    assert_nothing_is_held(coordinator, shop)


def test_the_oldest_saga_goes_first_even_with_its_second_call(make, shop):
    gate = Gate(shop)
    coordinator = make(shop.effects, max_transactions=1)
    now = coordinator._runtime.store.now

    async def later():
        """The journal's clock stands still after a correction, and sagas that begin meanwhile are of one age."""
        then = now()
        await soon(lambda: now() > then + 0.001)

    async def main():
        tasks = []
        for n, names in enumerate(["a", "b", "c", "d"]):
            await later()
            tasks.append(asyncio.create_task(call(coordinator, gate.add, *names)))
            await soon(lambda n=n: gate.inside and queued(coordinator) == n)
        gate.is_open = True
        await asyncio.gather(*tasks)
        assert gate.entered == list("abcd")

        gate.is_open, gate.entered = False, []
        async with coordinator.saga() as oldest:
            await later()
            tasks = [asyncio.create_task(call(coordinator, gate.add, it), context=contextvars.Context()) for it in "xy"]
            await soon(lambda: gate.inside and queued(coordinator) == 1)
            late = asyncio.create_task(oldest.acall(gate.add, "old"))
            await soon(lambda: queued(coordinator) == 2)
            gate.is_open = True
            await asyncio.gather(late, *tasks)
        assert gate.entered == ["x", "old", "y"]

    asyncio.run(main())


@pytest.mark.parametrize("who", ["threads", "worker"])
def test_sync_callers_and_workers_share_the_limit_on_an_engine_of_the_applications(shop, who):
    go, names = threading.Event(), list("abcdefgh")
    add, limit = shop.tool(retry=ONCE), 3 if shop.url.startswith("postgres") else 1
    shop.after = dict.fromkeys(names, lambda _: go.wait(45))
    all_staged = threading.Barrier(len(names), timeout=45)

    def stage_then_commit(name):
        with coordinator.saga() as s:
            s.call(add, name)
            all_staged.wait()  # staging is a write, which on SQLite would wait for the first transaction

    with Coordinator(shop.engine, shop.effects, background=False, max_transactions=3) as coordinator:
        with ThreadPoolExecutor(len(names)) as pool:
            if who == "worker":
                with shop.engine.begin() as connection:
                    for name in names:
                        coordinator.enqueue(connection, add, name)
                jobs = [pool.submit(coordinator.recover)]
            else:
                jobs = [pool.submit(stage_then_commit, name) for name in names]
            try:
                until(lambda: queued(coordinator) == len(names) - limit and len(shop.runs) == limit)
            finally:
                go.set()
            for job in jobs:
                job.result()
        assert shop.entries == sorted(shop.runs) == names
        assert_nothing_is_held(coordinator, shop)


@on_postgres
def test_a_queue_that_moves_never_times_out_and_one_that_is_stuck_does(make, shop, monkeypatch):
    monkeypatch.setattr(transaction, "_POLL", 0.05)
    monkeypatch.setattr(transaction, "STALL", 1.0)

    @shop.declare(stageable=False, retry=ONCE, wait=0.01)
    async def slow(call: Call, name: str) -> None:
        await call.connection.execute(INSERT, {"name": name})
        await asyncio.sleep(0.05)

    gate = Gate(shop)
    coordinator = make(shop.effects, max_transactions=1)

    async def main():
        assert set(await asyncio.gather(*(call(coordinator, slow, "x") for _ in range(30)))) == {"committed"}
        holder = asyncio.create_task(call(coordinator, gate.add, "holder"))
        await soon(lambda: gate.inside)
        with pytest.raises(NotSent, match="max_transactions"):
            await call(coordinator, slow, "late")
        with pytest.raises(Busy, match="max_transactions"):
            await call(coordinator, slow, "late", id="refused", backout="physical")
        async with asyncio.timeout(15):  # half of its lease
            await soon(lambda: not coordinator._runtime.store.load("refused").held)
        gate.is_open = True
        await holder

    asyncio.run(main())
    assert shop.entries == ["holder", *"x" * 30]
    assert_nothing_is_held(coordinator, shop)


@on_postgres
def test_a_physical_saga_holds_no_resource_while_it_queues(make, shop):
    """Or those that have the slots would wait for it, and it for them."""
    gate = Gate(shop, writes="thing:{name}")
    coordinator = make(shop.effects, max_transactions=1)

    async def main():
        first = asyncio.create_task(call(coordinator, gate.add, "own", "shared", backout="physical"))
        await soon(lambda: gate.inside)
        second = asyncio.create_task(call(coordinator, gate.add, "shared", backout="physical"))
        await soon(lambda: queued(coordinator))
        gate.is_open = True
        return await asyncio.gather(first, second)

    assert asyncio.run(main()) == ["committed"] * 2
    assert shop.entries == ["own", "shared", "shared"]


@on_postgres
def test_physical_sagas_leave_a_slot_for_the_holder_of_a_resource_that_they_want(make, shop):
    add = shop.tool(undo=True, writes="thing", is_async=True)
    coordinator = make(shop.effects, max_transactions=4)

    async def main():
        async with coordinator.saga() as holder:
            await holder.acall(add, "first")
            plans = [call(coordinator, add, "physical", backout="physical") for _ in range(5)]
            tasks = [asyncio.create_task(plan, context=contextvars.Context()) for plan in plans]
            await soon(lambda: sum(coordinator._runtime.slots._by_thread.values()) == 5)
            await holder.acall(add, "second")
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == ["committed"] * 5
    assert shop.entries == ["first", *["physical"] * 5, "second"]


@on_postgres
@pytest.mark.parametrize("where", ["sync tool", "async tool", "physical block"])
def test_a_transaction_inside_another_does_not_wait_for_it(make, shop, where):
    add = shop.tool("add", stageable=False)

    @shop.declare(stageable=False, retry=ONCE)
    def sync_outer(call: Call, name: str) -> None:
        run(coordinator.saga(), [(add, name)])

    @shop.declare(stageable=False, retry=ONCE)
    async def async_outer(_: Call, name: str) -> None:
        await call(coordinator, add, name)

    async def one(n):
        if where != "physical block":
            return await call(coordinator, sync_outer if where == "sync tool" else async_outer, "x")
        async with coordinator.saga(backout="physical"):
            return await call(coordinator, add, "x", id=f"inner {n}", backout="physical")

    async def main():
        return await asyncio.wait_for(asyncio.gather(*(one(n) for n in range(6))), 45)

    coordinator = make(shop.effects, max_transactions=1)
    assert (asyncio.run(main()), shop.entries) == (["committed"] * 6, ["x"] * 6)
    assert_nothing_is_held(coordinator, shop)


@on_postgres
def test_a_sync_call_does_not_stop_the_loop_whose_task_has_the_slot(make, shop):
    gate, add = Gate(shop), shop.tool("plain", stageable=False)
    coordinator = make(shop.effects, max_transactions=1)

    async def main():
        holder = asyncio.create_task(call(coordinator, gate.add, "holder"))
        await soon(lambda: gate.inside)
        with pytest.raises(NotSent, match="block the event loop"):
            run(coordinator.saga(), [(add, "sync")])
        gate.is_open = True
        await holder

    asyncio.run(main())
    assert shop.entries == ["holder"]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_sync_write_does_not_stop_the_loop_whose_task_has_the_files_lock(make, shop):
    gate = Gate(shop)
    coordinator = make(shop.effects)

    async def main():
        holder = asyncio.create_task(call(coordinator, gate.add, "holder"))
        await soon(lambda: gate.inside)
        with pytest.raises(StoreError, match="async with"):
            run(coordinator.saga("sync"), [])
        gate.is_open = True
        await holder

    asyncio.run(main())
    assert (run(coordinator.saga("sync"), []).state, shop.entries) == ("committed", ["holder"])


@on_postgres
def test_staged_calls_that_queue_do_not_poll_the_database(make, shop, monkeypatch):
    gate = Gate(shop, stageable=True)
    coordinator = make(shop.effects, max_transactions=1)
    store, polled = coordinator._runtime.store, []
    real = store.read_inbox
    monkeypatch.setattr(store, "read_inbox", lambda uid, after: polled.append(uid) or real(uid, after))

    async def main():
        tasks = [asyncio.create_task(call(coordinator, gate.add, "first"))]
        await soon(lambda: gate.inside)
        (holder,) = coordinator._runtime.live
        tasks += [asyncio.create_task(call(coordinator, gate.add, "x")) for _ in range(3)]
        await soon(lambda: queued(coordinator) == 3)
        polled.clear()
        await soon(lambda: polled.count(holder) >= 3)
        assert set(polled) == {holder}
        gate.is_open = True
        await asyncio.gather(*tasks)

    asyncio.run(main())


@on_postgres
@pytest.mark.parametrize("backout", ["compensate", "physical"])
@pytest.mark.parametrize("stageable", [False, True], ids=["at once", "staged"])
def test_a_caller_who_is_cancelled_in_the_queue_leaves_it(make, shop, backout, stageable):
    gate, add = Gate(shop), shop.tool("plain", stageable=stageable)
    coordinator = make(shop.effects, max_transactions=1)

    async def main():
        holder = asyncio.create_task(call(coordinator, gate.add, "holder"))
        await soon(lambda: gate.inside)
        waiter = asyncio.create_task(call(coordinator, add, "cancelled", backout=backout))
        await soon(lambda: queued(coordinator))
        waiter.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiter
        await soon(lambda: not queued(coordinator))
        gate.is_open = True
        await holder

    asyncio.run(main())
    assert (shop.runs, shop.entries) == ([], ["holder"])
    assert_nothing_is_held(coordinator, shop)


@pytest.mark.parametrize(
    ("url", "backout"),
    [("sqlite", "compensate"), ("postgres", "compensate"), ("postgres", "physical")],
    indirect=["url"],
)
@pytest.mark.parametrize("is_async", [False, True], ids=["sync tool", "async tool"])
def test_a_cancellation_at_any_step_leaks_nothing(make, shop, backout, is_async):
    add = shop.tool(undo=True, is_async=is_async)
    coordinator = make(shop.effects, max_transactions=1)
    coordinator.recover()

    async def one(plan):
        await plan

    async def main():
        for step in range(1, 100):
            plan = CancelAt(call(coordinator, add, str(step), id=str(step), backout=backout), [step - 1])
            await asyncio.wait([asyncio.create_task(one(plan))])
            await soon(lambda: not coordinator._runtime.live)
            await asyncio.to_thread(assert_nothing_is_held, coordinator, shop)
            if plan.count < step:
                return step

    steps, entries = asyncio.run(main()), shop.entries
    assert 5 < steps < 99
    for name in map(str, range(1, steps + 1)):
        committed = coordinator.receipt(name).state == "committed"
        assert entries.count(name) - entries.count(f"undo {name}") == committed


@on_postgres
def test_a_lost_lease_frees_the_slot_of_a_caller_who_has_not_noticed(make, shop):
    add = shop.tool(undo=True)
    coordinator = make(shop.effects, max_transactions=1)
    with pytest.raises(SagaError), coordinator.saga("slow", backout="physical"):
        add("slow")
        (execution,) = coordinator._runtime.live.values()
        execution.abandon()
        contextvars.Context().run(lambda: run(coordinator.saga(backout="physical"), [(add, "next")]))
    assert shop.entries == ["next"]
    assert_nothing_is_held(coordinator, shop)


@on_postgres
def test_a_saga_that_is_aborted_in_the_queue_leaves_it(make, shop):
    gate, add = Gate(shop), shop.tool("plain", stageable=False)
    coordinator = make(shop.effects, max_transactions=1)

    async def main():
        holder = asyncio.create_task(call(coordinator, gate.add, "holder"))
        await soon(lambda: gate.inside)
        waiter = asyncio.create_task(call(coordinator, add, "aborted", id="waiter"))
        await soon(lambda: queued(coordinator))
        runtime = coordinator._runtime
        await runtime.drivers.arun(abort.request(runtime, "waiter", "ada", "it is not wanted"))
        with pytest.raises(Aborted):
            await waiter
        gate.is_open = True
        await holder

    asyncio.run(main())
    assert shop.entries == ["holder"]


def forking_with_every_slot_taken(url):
    shop = Shop(url)
    add, inside, go = shop.tool(stageable=False), threading.Event(), threading.Event()
    shop.after["parent"] = lambda _: (inside.set(), go.wait(45))
    coordinator = Coordinator(url, shop.effects, background=False, max_transactions=1)
    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(run, coordinator.saga(), [(add, "parent")])
        inside.wait(45)
        if not (child := os.fork()):
            with suppress(BaseException):
                run(coordinator.saga(), [(add, "child")])
            os._exit(0)
        os.waitpid(child, 0)
        assert shop.entries == ["child"]
        go.set()
        holder.result()


@on_postgres
def test_a_forked_child_has_slots_of_its_own(shop, url, children):
    assert exit_code(children.start(forking_with_every_slot_taken, url)) == 0
    assert shop.entries == ["child", "parent"]


def test_a_full_server_is_waited_for_and_uses_no_attempt(postgres_binaries, monkeypatch):
    answers, real = [], Transaction.open
    monkeypatch.setattr(Transaction, "open", lambda self: answers.append(real(self)) or answers[-1])
    with (
        Cluster({"max_connections": 8, "fsync": False}) as cluster,
        fresh_database(cluster.url) as url,
        Shop(url).created() as shop,
        ThreadPoolExecutor(1) as pool,
    ):
        add, others = shop.tool(stageable=False, retry=ONCE), []
        with Coordinator(url, shop.effects, background=False) as coordinator, ExitStack() as closing:
            run(coordinator.saga("warm"), [])
            coordinator._runtime.store.engine.pool.dispose()  # only the writer's connection is left

            def fill():
                with suppress(psycopg.OperationalError):
                    others.append(closing.enter_context(psycopg.connect(url)))

            until(lambda: len(others) == 7, step=fill)
            job = pool.submit(run, coordinator.saga(), [(add, "a")])
            until(lambda: answers.count(False) >= 2)
            closing.close()
            assert job.result().state == "committed"
        assert shop.entries == ["a"]


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, None])
def test_the_limit_must_be_a_positive_whole_number(tmp_path, limit):
    with pytest.raises(ValueError, match="max_transactions"):
        Coordinator(f"sqlite:///{tmp_path}/saga.db", max_transactions=limit)
