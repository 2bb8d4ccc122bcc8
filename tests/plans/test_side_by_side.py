"""Past the point of no return, releases on disjoint resources overlap. Every other release keeps its place."""

import asyncio
import threading
from contextlib import suppress
from contextvars import ContextVar
from random import Random
from unittest.mock import patch

import pytest

from saga import Aborted, Call, Rejected, Unsettled, effect
from saga._engine.core.execution import Execution
from saga._engine.dispatch import settle
from saga._rules import planner
from tests.settling.world import on_sqlite, raises, recovered, states, until

tenant = ContextVar("tenant", default=None)


def meeting(world, *names):
    """These requests are answered only once all have arrived."""
    barrier = threading.Barrier(len(names), timeout=20)

    def meet(call):
        barrier.wait()

    world.before |= dict.fromkeys(names, meet)


def writes_of(coordinator):
    """The events of each write to the journal from now on."""
    store, found = coordinator._runtime.store, []
    write = store.write

    def noting(writes, *args, **kwargs):
        found.extend(it.events or "" for it in writes)
        return write(writes, *args, **kwargs)

    store.write = noting
    return found


def groups(coordinator, plan):
    """The numbers of the operations whose intents shared each write."""
    written = writes_of(coordinator)
    with coordinator.saga() as s:
        plan(s)
    intents = ([int(part.split(",")[0]) for part in events.split('"e":"sent","op":')[1:]] for events in written)
    return [it for it in intents if it]


@pytest.mark.parametrize("caller", ["sync", "async", "worker"])
def test_releases_on_disjoint_resources_are_in_flight_together(make, world, caller):
    pay, *mails = (world.tool(name, open_world=name != "pay", writes=name) for name in ("pay", "a", "b", "c"))
    meeting(world, "a", "b", "c")
    coordinator = make(world.effects)

    async def awaited():
        async with coordinator.saga("s") as s:
            for call in (*mails, pay):
                await s.acall(call)

    if caller == "async":
        asyncio.run(awaited())
    else:
        with coordinator.saga("s") as s:
            for call in (*mails, pay):
                call()
            if caller == "worker":
                s.commit_later(60)
    recovered(coordinator, "s", "committed")
    assert (world.ledger[0], sorted(world.ledger[1:])) == ("pay", ["a", "b", "c"])


def test_with_side_by_side_off_releases_and_undos_stay_on_the_callers_thread(make, world):
    tools = [world.tool(name, writes=name) for name in "abc"] + [world.tool(name, undo=True) for name in "xy"]
    threads = []
    world.before |= dict.fromkeys([*"abc", "undo x", "undo y"], lambda call: threads.append(threading.get_ident()))
    coordinator = make(world.effects, side_by_side=False)
    assert groups(coordinator, lambda s: [tool() for tool in tools[:3]]) == [[0], [1], [2]]
    with suppress(KeyError), coordinator.saga() as s:
        for tool in tools[3:]:
            with s.branch(tool.name):
                tool()
        raise KeyError
    assert threads == [threading.get_ident()] * 5


@on_sqlite
def test_a_models_call_of_another_effect_waits_in_case_the_one_before_is_refused(make, world):
    for name in ("book", "sms", "mail"):
        world.tool(name, open_world=name != "book", writes=name)
    world.before["sms"] = raises(Rejected("no such number"))
    turn = make(world.effects).turn("chat")
    for name in ("book", "sms", "mail"):
        turn.invoke(name)
    turn.finish("Done.")
    assert world.ledger == ["book"]


@on_sqlite
def test_their_intents_share_a_write_up_to_the_limit(make, world):
    send = world.tool("send", writes="inbox:{data}")
    found = groups(make(world.effects), lambda s: [send(n) for n in range(20)])
    assert found == [[0], list(range(1, 17)), [17, 18, 19]]
    assert sorted(row["data"] for row in world.rows("landed")) == list(range(20))


@on_sqlite
def test_for_an_async_caller_an_outcome_shares_a_write_with_the_next_intent(make, monkeypatch):
    @effect(writes="inbox:{n}")
    async def send(n: int) -> None: ...

    async def plan():
        async with coordinator.saga():
            await send(1), await send(2)
            return writes_of(coordinator)

    monkeypatch.setattr(settle, "_QUICK", 60)
    coordinator = make([send])
    monkeypatch.setattr(Execution, "tick", lambda *_: False)  # or a heartbeat could make a write
    assert len(asyncio.run(plan())) == 3


@on_sqlite
@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ({"writes": "m"}, [[0], [1, 2, 3, 4, 5]]),
        ({}, [[0], [1, 2], [3], [4, 5]]),
        ({"reads": "m"}, [[0], [1, 2], [3], [4, 5]]),
        ({"writes": "r2", "commutes": "add"}, [[0], [1, 2], [3, 4, 5]]),
        ({"writes": "m", "reads": "r2"}, [[0], [1, 2, 4, 5], [3]]),
        ({"writes": "m", "open_world": True}, [[0], [1, 2, 4, 5], [3]]),
    ],
)
def test_a_release_that_cannot_overlap_keeps_its_place(make, world, middle, expected):
    send, other = world.tool("send", writes="r{data}", commutes="add"), world.tool("other", **middle)
    found = groups(make(world.effects), lambda s: [other() if n == 3 else send(n) for n in range(6)])
    assert found == expected


@on_sqlite
def test_before_the_point_of_no_return_releases_go_one_at_a_time(make, world):
    book = world.tool("book", undo=True, stageable=True, writes="room:{data}")
    send = world.tool("send", writes="inbox:{data}")
    world.before["send"] = raises(Rejected("no such inbox"))
    with pytest.raises(Aborted):
        groups(make(world.effects), lambda s: [book(1), book(2), send(1), send(2), send(3)])
    assert world.requests[:3] == ["book", "book", "send"]
    assert world.requests[3:] == ["undo book"] * 2


@on_sqlite
def test_what_follows_does_not_depend_on_which_release_was_faster(make, world):
    pay, slow, fast = (world.tool(name, writes=name) for name in ("pay", "slow", "fast"))
    after_slow, after_fast = world.tool("after slow"), world.tool("after fast")
    with make(world.effects).saga():
        pay()
        first, second = slow(), fast()
        after_slow(first), after_fast(second)
        world.before["slow"] = lambda call: until(lambda: second.state == "confirmed") and None
    assert world.ledger == ["pay", "fast", "slow", "after slow", "after fast"]


@on_sqlite
def test_random_plans_keep_the_order_of_releases_that_go_one_at_a_time(make, world):
    kinds = [
        world.tool("named", writes="r{data[0]}"),
        world.tool("unnamed"),
        world.tool("mail", writes="r{data[0]}", open_world=True),
        world.tool("booking", writes="r{data[0]}", undo=True, stageable=True),
    ]
    coordinator, overlaps = make(world.effects), 0
    for seed in range(12):

        def plan(s, seed=seed):
            rng, ops = Random(seed), []
            for _ in range(10):
                kind, used = rng.choices(kinds, (5, 1, 3, 1))[0], rng.choice([*ops[-3:], *[None] * 10])
                ops.append(kind([rng.randrange(8), used]))

        with patch.object(planner, "PARALLEL", 1):
            alone = groups(coordinator, plan)
        together = groups(coordinator, plan)
        assert [[n] for group in together for n in group] == alone
        overlaps += len(alone) - len(together)
    assert overlaps > 12


@on_sqlite
def test_a_failure_among_them_holds_back_its_dependants_and_the_open_world(make, world):
    pay, a, b = (world.tool(name, writes=name) for name in ("pay", "a", "b"))
    follow, mail = world.tool("follow", writes="f"), world.tool("mail", open_world=True, writes="m")
    world.before["a"] = raises(Rejected("no"))
    with pytest.raises(Unsettled) as unsettled, make(world.effects).saga():
        mail(), pay(), follow(a()), b()
    assert world.ledger == ["pay", "b"]
    assert (states(unsettled.value.receipt)["a"], unsettled.value.receipt.needs_attention) == ("failed", True)


@on_sqlite
@pytest.mark.parametrize("awaited", [False, True])
def test_each_has_its_calls_variables_and_a_lone_one_has_its_callers_thread(make, awaited):
    seen, threads = {}, {}

    @effect(writes="inbox:{to}")
    def send(to: str) -> None:
        seen[to], threads[to] = tenant.get(), threading.current_thread()
        tenant.set("set by a tool")

    @effect(open_world=True)
    def lone() -> None:
        threads["lone"] = threading.current_thread()

    def plan():
        for name in "abcd":
            tenant.set(name)
            send(name)
        lone()

    async def in_a_loop():
        async with make([send, lone]).saga():
            plan()

    if awaited:
        asyncio.run(in_a_loop())
    else:
        token = tenant.set(None)
        with make([send, lone]).saga():
            plan()
        tenant.reset(token)
        assert threads["a"] is threads["lone"] is threading.current_thread()
    assert seen == {name: name for name in "abcd"}


@on_sqlite
def test_a_release_with_a_snapshot_overlaps_too(make, world):
    pay, a, b = (world.tool(name, writes=name) for name in ("pay", "a", "b"))
    snapshots = []

    @a.snapshot
    def before(call: Call) -> int:
        snapshots.append(call.key)
        return 1

    meeting(world, "a", "b")
    with make(world.effects).saga():
        pay(), a(), b()
    assert (sorted(world.ledger), len(snapshots)) == (["a", "b", "pay"], 1)


@on_sqlite
def test_an_interruption_at_their_shared_write_leaves_none_in_doubt(make, world):
    pay, a, b = (world.tool(name, writes=name) for name in ("pay", "a", "b"))
    coordinator = make(world.effects)
    writer = coordinator._runtime.drivers._writer
    flush, struck = writer.flush, []

    def interrupted(journal):
        flush(journal)
        if world.ledger == ["pay"] and not struck:
            struck.append(True)
            raise KeyboardInterrupt

    with patch.object(writer, "flush", interrupted), suppress(KeyboardInterrupt), coordinator.saga("s"):
        pay(), a(), b()
    assert (struck, world.requests) == ([True], ["pay"])
    recovered(coordinator, "s", "committed")
    assert sorted(world.requests) == ["a", "b", "pay"]


@on_sqlite
def test_a_cancelled_caller_leaves_them_to_finish(make):
    arrived, landed, answer = [], [], asyncio.Event()

    @effect(writes="inbox:{n}")
    async def send(n: int) -> None:
        arrived.append(n)
        if n:
            await answer.wait()
        landed.append(n)

    coordinator = make([send])

    async def plan():
        async with coordinator.saga("s"):
            for n in range(4):
                await send(n)

    async def cancel():
        task = asyncio.create_task(plan())
        await asyncio.to_thread(until, lambda: len(arrived) == 4)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        answer.set()
        await asyncio.to_thread(recovered, coordinator, "s", "committed")

    asyncio.run(cancel())
    assert sorted(landed) == [0, 1, 2, 3]
