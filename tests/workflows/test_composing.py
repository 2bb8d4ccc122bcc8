"""Workflows with concurrent tasks, with other sagas inside them, and as methods."""

import asyncio
import copy
import gc
from itertools import count

import pytest

from saga import Call, InvalidCall, Pending, Unsettled, effect, workflow
from saga._engine.core.locks import Locks
from saga._engine.core.steps import sleep
from tests.settling.world import on_sqlite, recovered

from .test_running import async_tool, enqueued

pytestmark = on_sqlite


def after_its_webhook(coordinator, flow, id="s"):
    with pytest.raises(Unsettled):
        coordinator.saga("s").run(flow)
    (pending,) = [op for op in coordinator.receipt(id).operations if op.state == "pending"]
    coordinator.report(pending.key, {"id": "late"})
    return recovered(coordinator, "s", "committed")


@pytest.fixture
def payout(world):
    world.after["payout"] = lambda call: Pending()
    return async_tool(world, "payout", wait=0.3)


def test_a_plain_call_in_one_task_does_not_overtake_another_task(make, world, payout):
    pack, ship, mail = async_tool(world, "pack"), async_tool(world, "ship"), world.tool("mail")

    async def paying():
        await payout()
        mail()

    async def shipping():
        await pack()
        await asyncio.sleep(0.02)
        await ship()

    @workflow
    async def flow():
        await asyncio.gather(paying(), shipping())

    after_its_webhook(make(world.effects, workflows=[flow]), flow)
    assert sorted(world.requests) == ["mail", "pack", "payout", "ship"]


@pytest.mark.parametrize("terms", [{"read_only": True}, {"stageable": False}], ids=["read", "write"])
def test_each_task_gets_its_own_result_of_an_identical_call(make, terms):
    numbers = count()

    @effect(stageable=False)
    async def work(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @effect(**terms)
    async def new_number() -> int:
        return next(numbers)

    async def leg(seconds):
        await asyncio.gather(work(seconds), work(0))
        return (await new_number()).value

    @workflow
    async def flow():
        return await asyncio.gather(leg(0.3), leg(0))

    coordinator = make([work, new_number], workflows=[flow])
    assert [coordinator.saga("s").run(flow) for _ in range(2)] == [[1, 0], [1, 0]]


@pytest.mark.parametrize("form", ["run", "arun"])
def test_a_replay_gives_results_in_the_order_that_they_came(make, world, payout, form):
    mail = world.tool("mail")

    @effect(read_only=True)
    async def quote(seconds: float) -> float:
        await asyncio.sleep(seconds)
        return seconds

    @workflow
    async def flow():
        arrived = [(await it).value for it in asyncio.as_completed([quote(0.4), quote(0), quote(0.2)])]
        mail(arrived)
        await payout()
        return arrived

    coordinator = make([*world.effects, quote], workflows=[flow])
    after_its_webhook(coordinator, flow)
    again = coordinator.saga("s")
    assert (again.run(flow) if form == "run" else asyncio.run(again.arun(flow))) == [0, 0.2, 0.4]


def test_no_timeout_fires_over_calls_that_are_only_replayed(make, world, payout):
    steps, runs = async_tool(world, "step"), []

    async def many():
        for _ in range(30):
            await steps()

    @workflow
    async def flow():
        runs.append(1)
        await asyncio.wait_for(many(), 60 if len(runs) == 1 else 0.002)
        await payout()

    after_its_webhook(make(world.effects, workflows=[flow]), flow)
    assert world.requests == ["step"] * 30 + ["payout"]


@pytest.mark.parametrize("form", ["run", "arun"])
def test_a_fallback_after_a_timeout_is_not_made_beside_the_call(make, world, form):
    ride = async_tool(world, "ride")

    @effect(stageable=False, idempotent=True)
    async def fly(call: Call) -> None:
        world.serve("fly", call, None, keeps_keys=True)
        await asyncio.sleep(0.5 if call.attempt == 1 else 0)

    @workflow
    async def flow():
        try:
            await asyncio.wait_for(fly(), 0.25)
        except TimeoutError:
            await ride()

    coordinator = make([fly, ride], workflows=[flow])
    with pytest.raises(Unsettled):
        coordinator.saga("s").run(flow) if form == "run" else asyncio.run(coordinator.saga("s").arun(flow))
    recovered(coordinator, "s", "committed")
    assert world.ledger == ["fly"]


@pytest.mark.parametrize("how", ["run", "settled"])
def test_it_waits_for_a_saga_inside_it_and_no_fallback_sees_that(make, world, engine, payout, how):
    cheque = world.tool("cheque")

    @workflow
    async def child():
        await payout()

    @workflow
    def parent():
        try:
            coordinator.saga("child").run(child) if how == "run" else coordinator.settled("child", timeout=0)
        except Exception:
            cheque()

    coordinator = make(world.effects, workflows=[parent, child])
    if how == "settled":
        enqueued(coordinator, engine, "child", child)
        coordinator.recover()
    after_its_webhook(coordinator, parent, "child")
    assert world.requests == ["payout"]


def test_it_enqueues_only_through_a_transactional_effect(make, world, engine, payout):
    remind = world.tool("remind")

    @effect(transactional=True, stageable=False)
    def schedule(call: Call) -> None:
        coordinator.enqueue(call.connection, remind)

    @workflow
    async def flow():
        with pytest.raises(InvalidCall, match="each run of a workflow"), engine.begin() as connection:
            coordinator.enqueue(connection, remind)
        schedule()
        await payout()

    coordinator = make([*world.effects, schedule], workflows=[flow])
    after_its_webhook(coordinator, flow)
    assert sorted(world.requests) == ["payout", "remind"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("forgotten", ["workflow", "task"])
def test_work_that_is_not_awaited_stops_the_commit(make, world, forgotten):
    charge, mail, kept = async_tool(world, "charge"), world.tool("mail"), []

    @workflow
    async def pay():
        await charge()

    @workflow
    async def flow():
        kept.append(pay() if forgotten == "workflow" else asyncio.create_task(charge()))
        mail()

    with pytest.raises(InvalidCall, match="never awaited"):
        make(world.effects, workflows=[flow]).saga().run(flow)
    assert "mail" not in world.requests
    kept.clear()
    gc.collect()


def test_a_method_can_be_one(make, world):
    mail = world.tool("mail")

    class Shop:
        @workflow
        def fulfil(self, order: int) -> str:
            mail(order)
            return f"{type(self).__name__} {order}"

    shop = Shop()
    assert make(world.effects, workflows=[shop.fulfil]).saga().run(shop.fulfil, 7) == "Shop 7"
    assert world.ledger == ["mail"]
    assert copy.copy(shop).fulfil is not shop.fulfil


@pytest.mark.parametrize("declared", [True, False])
def test_a_sensitive_argument_is_masked_in_its_error(make, engine, caplog, declared):
    @effect(sensitive=() if declared else "card")
    def charge(card: str) -> None: ...

    @workflow(sensitive="card" if declared else ())
    def flow(card: str, order: str):
        raise ValueError(f"{card} cannot pay for {order}")

    coordinator = make([charge], workflows=[flow])
    enqueued(coordinator, engine, "s", flow, "4000056655665556", "order-7")
    coordinator.recover()
    for text in (coordinator.receipt("s").reason, caplog.text):
        assert "*** cannot pay for order-7" in text and "4000056655665556" not in text


def test_its_receipt_names_a_call_once_however_often_it_was_put_off(make, world):
    hold = world.tool("hold", undo=True, writes="stock", wait=0)
    flow = workflow(lambda: hold(), name="flow")
    coordinator = make([hold], workflows=[flow])
    with coordinator.saga("holder"):
        hold()
        for _ in range(2):
            with pytest.raises(Unsettled):
                coordinator.saga("s").run(flow)
    assert [op.state for op in recovered(coordinator, "s", "committed").operations] == ["confirmed"]


def test_a_call_behind_one_that_has_just_given_up_its_place_is_put_off_too(make, world, monkeypatch):
    hold = world.tool("hold", undo=True, writes="stock")
    first, second = (async_tool(world, name, writes="stock", wait=wait) for name, wait in [("a", 0.3), ("b", 0)])

    async def behind():
        await asyncio.sleep(0.1)
        await second()

    @workflow
    async def flow():
        await asyncio.gather(first(), behind())

    def slowly(locks, real=Locks.release_locks, **options):
        yield sleep(0.5)
        yield from real(locks, **options)

    coordinator = make(world.effects, workflows=[flow])
    with coordinator.saga("holder"):
        hold()
        with monkeypatch.context() as patched, pytest.raises(Unsettled):
            patched.setattr(Locks, "release_locks", slowly)
            coordinator.saga("s").run(flow)
    recovered(coordinator, "s", "committed")
    assert world.ledger == ["hold", "a", "b"]
