"""A workflow that its caller runs, and what a worker makes of one that is left to it."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from pydantic import BaseModel

from saga import (
    Aborted,
    Call,
    Conflict,
    Diverged,
    InvalidCall,
    NoSaga,
    NotFound,
    NotSent,
    Partial,
    Pending,
    Rejected,
    Retry,
    Unresolved,
    Unsettled,
    effect,
    workflow,
)
from saga.stores import lock_queue
from saga.testing import Crash, TestCoordinator
from tests.settling.world import Dropped, on_sqlite, raises, recovered, until


def order(world, **terms):
    charge = world.tool("charge", undo=True, **terms)
    ship, mail = world.tool("ship", undo=True, **terms), world.tool("mail", open_world=True)

    @workflow
    def fulfil(number: int) -> str:
        paid = charge(number)
        mail(ship(paid.value["id"]))
        return f"{number}: {paid.value['id']}"

    return fulfil


def test_it_returns_its_result_and_a_repeat_sends_nothing(make, world):
    fulfil = order(world)
    coordinator = make(world.effects, workflows=[fulfil])
    saga = coordinator.saga("s")
    assert (saga.run(fulfil, 7), saga.receipt.state) == ("7: charge-id", "committed")
    assert coordinator.saga("s").run(fulfil, number=7) == coordinator.resume("s").run(fulfil, 7) == "7: charge-id"
    with pytest.raises(Conflict, match="other arguments for fulfil"):
        coordinator.saga("s").run(fulfil, 8)
    assert world.requests == ["charge", "ship", "mail"]


@on_sqlite
@pytest.mark.parametrize("form", ["run", "arun", "run in a loop"])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_either_kind_runs_in_either_form(make, world, kind, form):
    note = world.tool("note", stageable=False)

    @effect(stageable=False)
    async def double(number: int) -> int:
        return 2 * number

    class Order(BaseModel):
        number: int

    @workflow(name="flow")
    def plain(order: Order) -> int:
        note(order.number)
        return 2 * order.number

    @workflow(name="flow")
    async def awaiting(order: Order) -> int:
        note(order.number)
        return (await double(order.number)).value

    flow = plain if kind == "sync" else awaiting
    saga = make([note, double], workflows=[flow]).saga()

    async def request():
        return await saga.arun(flow, {"number": 4}) if form == "arun" else saga.run(flow, Order(number=4))

    assert (saga.run(flow, Order(number=4)) if form == "run" else asyncio.run(request())) == 8
    assert (saga.receipt.state, world.ledger) == ("committed", ["note"])


@on_sqlite
def test_its_error_aborts_it_and_reaches_the_caller(make, world):
    fulfil, world.before["ship"] = order(world), raises(Rejected("no stock"))
    coordinator = make(world.effects, workflows=[fulfil])
    with pytest.raises(Rejected, match="no stock"):
        coordinator.saga("s").run(fulfil, 7)
    with pytest.raises(Aborted):
        coordinator.saga("s").run(fulfil, 7)
    assert world.ledger == ["charge", "undo charge"]


def test_an_open_outcome_is_left_to_a_worker_and_no_fallback_sees_it(make, world):
    fly, ride, mail = world.tool("fly", undo=True, wait=0.05), world.tool("ride", undo=True), world.tool("mail")
    world.after["fly"] = lambda call: Pending()

    @workflow
    def travel():
        try:
            fly()
        except Exception:
            ride()
        finally:
            mail()

    coordinator = make(world.effects, workflows=[travel])
    with pytest.raises(Unsettled, match="goes on in a worker") as raised:
        coordinator.saga("s", resume_within=0).run(travel)
    coordinator.recover()
    assert [op.state for op in coordinator.receipt("s").operations] == ["pending"]
    coordinator.report(raised.value.receipt.operations[0].key, {"id": "late"})
    recovered(coordinator, "s", "committed")
    assert world.requests == ["fly", "mail"]


@on_sqlite
@pytest.mark.parametrize(("verdict", "ledger"), [("resolve", ["charge", "ship", "mail"]), ("waive", ["charge"])])
def test_it_goes_on_after_a_verdict(make, world, verdict, ledger):
    fulfil, world.after["charge"] = order(world, wait=0.05), raises(TimeoutError())
    coordinator = make(world.effects, workflows=[fulfil])
    with pytest.raises(Unsettled):
        coordinator.saga("s").run(fulfil, 7)
    key = recovered(coordinator, "s", "flagged").operations[0].key
    coordinator.resolve(key, {"id": "x"}, by="ops") if verdict == "resolve" else coordinator.waive(key, by="ops")
    recovered(coordinator, "s", "committed" if verdict == "resolve" else "aborted")  # it needs the waived result
    assert world.ledger == ledger


@on_sqlite
@pytest.mark.parametrize("where", ["ship", "mail"])
def test_an_interrupted_caller_leaves_it_to_a_worker(make, world, where):
    fulfil = order(world, idempotent=True)
    world.before[where] = raises(KeyboardInterrupt() if where == "ship" else NotSent("down"), times=1)
    coordinator = make(world.effects, workflows=[fulfil])
    with suppress(KeyboardInterrupt):
        coordinator.saga("s").run(fulfil, 7)
    recovered(coordinator, "s", "committed")
    assert world.ledger == ["charge", "ship", "mail"]


@on_sqlite
def test_a_cancelled_caller_leaves_it_to_a_worker(make, world):
    charge, ship, runs = world.tool("charge", undo=True), world.tool("ship"), []

    @workflow
    async def fulfil():
        charge()
        runs.append(1)
        await asyncio.sleep(60 if len(runs) == 1 else 0)
        ship()

    coordinator = make(world.effects, workflows=[fulfil])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(coordinator.saga("s").arun(fulfil), 0.5))
    recovered(coordinator, "s", "committed")
    assert world.requests == ["charge", "ship"]


def left_half_done(make, world, flow, *args):
    """Its caller is interrupted in `ship`."""
    world.before["ship"] = raises(KeyboardInterrupt(), times=1)
    coordinator = make(world.effects, workflows=[flow])
    with pytest.raises(KeyboardInterrupt):
        coordinator.saga("s").run(flow, *args)
    until(lambda: not coordinator._runtime.store.load("s").held)  # another thread releases it
    return world.requests


@pytest.mark.parametrize("change", ["other call", "caught", "ends early", "raises", "arguments", "missing"])
def test_one_that_diverges_is_flagged_and_finished_by_code_that_fits(make, world, change):
    fulfil = order(world, idempotent=True)
    charge, ship, mail = world.effects
    before = left_half_done(make, world, fulfil, 7)

    def changed(number: int):
        if change == "raises":
            raise Dropped
        if change == "other call":
            charge(number + 1)
        if change == "caught":
            with suppress(Exception):
                mail("first")
            ship(charge(number).value["id"])

    def renamed(count: int = 0):
        fulfil(count)

    flows = [] if change == "missing" else [workflow(renamed if change == "arguments" else changed, name="fulfil")]
    new = make(world.effects, workflows=flows)
    receipt = recovered(new, "s", "flagged")
    assert (receipt.state, "workflow fulfil" in receipt.reason, new.recover()) == ("open", True, 0)
    bystander = make()
    assert [bystander.recover(), new.recover(), bystander.recover(), new.recover()][2:] == [0, 0]
    assert world.requests == before

    receipt = recovered(make(world.effects, workflows=[fulfil]), "s", "committed")
    assert (world.ledger, receipt.needs_attention) == (["charge", "ship", "mail"], False)


@on_sqlite
def test_a_caller_is_told_that_it_diverged_and_can_abort_it(make, world):
    left_half_done(make, world, order(world, idempotent=True), 7)
    changed = workflow(lambda number: world.effects[0]("other"), name="fulfil")
    coordinator = make(world.effects, workflows=[changed])
    with pytest.raises(Diverged):
        coordinator.saga("s").run(changed, 7)
    assert coordinator.receipt("s").needs_attention
    receipt = coordinator.abort("s")
    assert (receipt.state, receipt.needs_attention) == ("aborted", False)
    assert world.ledger == ["charge", "ship", "undo ship", "undo charge"]


@on_sqlite
def test_nothing_else_can_commit_half_of_it(make, world):
    fulfil = order(world, idempotent=True)
    left_half_done(make, world, fulfil, 7)
    coordinator = make(world.effects, workflows=[fulfil])
    with pytest.raises(InvalidCall, match="has not come to its end"):
        coordinator.commit("s")
    with pytest.raises(Conflict, match="belongs to the workflow fulfil"), coordinator.resume("s"):
        pass
    assert coordinator.saga("s").run(fulfil, 7) == "7: charge-id"
    assert world.ledger == ["charge", "ship", "mail"]


@on_sqlite
def test_a_saga_that_a_block_began_can_be_run_as_a_workflow(make, world):
    fulfil = order(world)
    coordinator = make(world.effects, workflows=[fulfil])
    with coordinator.saga("s") as s:
        world.effects[0](7)
        s.suspend(60)
    coordinator.saga("s").run(fulfil, 7)
    assert world.requests == ["charge", "ship", "mail"]


@pytest.mark.parametrize("at", range(4))
def test_concurrent_tasks_are_not_taken_for_a_divergence(at):
    sent = []

    def step(name):
        async def tool(call: Call) -> str:
            await asyncio.sleep(0)
            if call.key not in dict(sent):
                sent.append((call.key, name))
            return name

        return effect(tool, name=name, stageable=False, idempotent=True)

    steps = a1, a2, b1, b2 = [step(name) for name in ("a1", "a2", "b1", "b2")]

    async def chain(*calls):
        for call in calls:
            await call()

    @workflow
    async def both():
        await asyncio.gather(chain(a1, a2), chain(b1, b2))

    with TestCoordinator(steps, workflows=[both]) as coordinator:
        coordinator.crash(after=steps[at])
        with pytest.raises(Crash):
            coordinator.saga("s").run(both)
        coordinator.restart()
        assert coordinator.settled("s", timeout=600).state == "committed"
    assert sorted(name for _, name in sent) == ["a1", "a2", "b1", "b2"]


@on_sqlite
def test_a_worker_outlasts_a_service_that_is_down_and_a_resource_that_is_held(make, world, engine):
    hold = world.tool("hold", undo=True, writes="stock", wait=0.05, retry=Retry(backoff=0.03, max_backoff=0.03))
    flow = workflow(lambda: hold(), name="flow")
    coordinator = make([hold], workflows=[flow])
    with coordinator.saga("holder"):
        hold()
        world.before["hold"] = raises(NotSent("down"), times=8)
        with engine.begin() as connection:
            coordinator.saga("s").enqueue(connection, flow)
        worker = threading.Thread(target=coordinator.recover)
        worker.start()
        worker.join()
        assert (coordinator.receipt("s").state, world.of("s", "request")) == ("open", [])
    recovered(coordinator, "s", "committed")
    assert world.of("s") == ["hold"]


@on_sqlite
def test_a_worker_that_lacks_an_effect_leaves_it_to_one_that_has_it(make, world, engine):
    fulfil = order(world)
    partial = make(world.effects[:1], workflows=[fulfil])
    with engine.begin() as connection:
        partial.saga("s").enqueue(connection, fulfil, 7)
    assert "'ship' registered" in recovered(partial, "s", "flagged").reason
    recovered(make(world.effects, workflows=[fulfil]), "s", "committed")
    assert world.requests == ["charge", "ship", "mail"]


@on_sqlite
def test_an_abort_reaches_one_that_a_worker_is_running(make, world, engine):
    fulfil = order(world)
    coordinator, arrived = make(world.effects, workflows=[fulfil], background=True), threading.Event()
    world.after["charge"] = lambda call: (
        arrived.set() or (until(lambda: coordinator._runtime.store.load("s").inbox) and None)
    )
    with engine.begin() as connection:
        coordinator.saga("s").enqueue(connection, fulfil, 7)
    assert arrived.wait(30)
    coordinator.abort("s", by="ops")
    assert (coordinator.settled("s").state, world.ledger) == ("aborted", ["charge", "undo charge"])


@on_sqlite
def test_what_cannot_be_run_is_refused_before_it_begins(make, world):
    fulfil = order(world)
    coordinator = make(world.effects, workflows=[fulfil])
    for attempt, why in [
        (lambda: coordinator.saga("s").run(fulfil, "seven"), "number"),
        (lambda: coordinator.saga("s").run(fulfil), "number is missing"),
        (lambda: coordinator.saga("s").run(lambda: None), "Put @workflow above"),
        (lambda: make(world.effects).saga("s").run(fulfil, 7), r"Coordinator\(workflows="),
        (lambda: coordinator.saga("s", not_before=60).run(fulfil, 7), "not_before is for enqueue"),
    ]:
        with pytest.raises(InvalidCall, match=why):
            attempt()
    with pytest.raises(NotFound):
        coordinator.settled("s")
    with pytest.raises(NoSaga):
        fulfil(7)
    with pytest.raises(TypeError, match="goes in Coordinator"):
        make([fulfil])
    assert world.requests == []


@on_sqlite
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_call_that_is_not_awaited_stops_the_commit(make):
    @effect
    async def mail() -> None: ...

    @workflow
    async def forgets():
        mail()

    coordinator = make([mail], workflows=[forgets])
    with pytest.raises(InvalidCall, match="never awaited"):
        coordinator.saga("s").run(forgets)
    gc.collect()  # so that Python's own warning comes here
    assert coordinator.receipt("s").state == "aborted"


@on_sqlite
def test_erasure_removes_its_arguments(make):
    flow = workflow(lambda address: None, name="flow")
    coordinator = make(workflows=[flow])
    coordinator.saga("s").run(flow, "someone@example.com")
    assert "someone" in str(coordinator._runtime.store.load("s").events)
    coordinator.erase("s")
    assert "someone" not in str(coordinator._runtime.store.load("s").events)
    assert coordinator.receipt("s").state == "committed"


def async_tool(world, name, **options):
    @effect(name=name, stageable=False, **options)
    async def tool(call: Call) -> dict[str, str]:
        return world.serve(name, call, None)

    world.effects.append(tool)
    return tool


def enqueued(coordinator, engine, id, flow, *args, **options):
    with engine.begin() as connection:
        coordinator.saga(id, **options).enqueue(connection, flow, *args)


@on_sqlite
def test_a_callers_run_is_put_off_for_a_held_resource_and_no_fallback_sees_it(make, world):
    hold, other = world.tool("hold", undo=True, writes="stock", wait=0.02), world.tool("other", undo=True)

    @workflow
    def flow():
        try:
            hold()
        except Exception:
            other()

    coordinator = make(world.effects, workflows=[flow])
    with coordinator.saga("holder") as holder:
        hold()
        holder.suspend(60)
    with pytest.raises(Unsettled, match="goes on in a worker"):
        coordinator.saga("s").run(flow)
    coordinator.commit("holder")
    recovered(coordinator, "s", "committed")
    assert world.of("s") == ["hold"]


@on_sqlite
def test_two_that_are_put_off_for_each_other_are_a_deadlock(make, world):
    take = world.tool("take", undo=True, idempotent=True, writes="{data}", wait=0)
    runs = []

    @workflow
    def both(first: str, second: str):
        take(first)
        runs.append(first)
        if runs.count(first) == 1:
            raise KeyboardInterrupt
        take(second)

    coordinator = make([take], workflows=[both])
    for id, order in [("older", "xy"), ("younger", "yx")]:
        with pytest.raises(KeyboardInterrupt):
            coordinator.saga(id).run(both, *order)
    recovered(coordinator, "older", "committed")
    assert "deadlock" in coordinator.receipt("younger").reason
    assert (world.of("older"), world.of("younger")) == (["take", "take"], ["take", "undo take"])


@on_sqlite
def test_one_that_waits_for_a_joined_call_whose_saga_is_put_off_behind_it_is_in_a_deadlock(make, world):
    take, runs = world.tool("take", undo=True, writes="stock", wait=0), []
    pay = world.tool("pay", undo=True, key="pay", wait=0)
    world.after["pay"] = lambda call: Partial({"id": "half"})

    @workflow
    def older():
        with suppress(Unresolved):
            pay()
        runs.append(1)
        if len(runs) == 1:
            raise KeyboardInterrupt
        take()

    @workflow
    def younger():
        take()
        pay()

    coordinator = make(world.effects, workflows=[older, younger])
    with pytest.raises(KeyboardInterrupt):
        coordinator.saga("older").run(older)
    with pytest.raises(Unsettled):
        coordinator.saga("younger").run(younger)
    recovered(coordinator, "younger", "aborted")
    assert "deadlock" in coordinator.receipt("younger").reason


@on_sqlite
def test_a_task_behind_one_that_waits_for_a_resource_does_not_make_it_spin(make, world, engine):
    take, runs = world.tool("take", undo=True, writes="stock"), []
    hold, send = (async_tool(world, name, writes="stock", wait=wait) for name, wait in [("hold", 0.3), ("send", 0)])

    @workflow
    async def flow():
        runs.append(1)
        assert len(runs) < 4
        first = asyncio.ensure_future(hold())
        await asyncio.sleep(0.05)
        await asyncio.gather(first, send(), return_exceptions=True)

    coordinator = make(world.effects, workflows=[flow])
    with coordinator.saga("holder") as holder:
        take()
        holder.suspend(60)
    enqueued(coordinator, engine, "s", flow)
    coordinator.recover()
    assert len(runs) == 1
    coordinator.commit("holder")
    recovered(coordinator, "s", "committed")
    assert world.of("s") == ["hold", "send"]


@on_sqlite
def test_a_conflict_that_it_caught_is_raised_again_when_its_cause_has_gone(make, world):
    book = world.tool("book", undo=True, key="the seat")
    other, ship = world.tool("other", undo=True), world.tool("ship", idempotent=True, stageable=False)

    @workflow
    def flow() -> str:
        try:
            how = book("ours").effect
        except Conflict:
            how = other().effect
        ship()
        return how

    coordinator = make(world.effects, workflows=[flow])
    with coordinator.saga("holder") as holder:
        book("theirs")
        holder.suspend(60)
    left_half_done(make, world, flow)
    coordinator.abort("holder")
    recovered(coordinator, "s", "committed")
    assert (coordinator.saga("s").run(flow), world.of("s")) == ("other", ["other", "ship"])


@on_sqlite
def test_one_that_went_on_past_a_partial_result_aborts_and_is_not_parked(make, world):
    book, send = world.tool("book", undo=True), world.tool("send", stageable=False)
    ship = world.tool("ship", undo=True, idempotent=True)
    world.after["book"] = lambda call: Partial({"id": "half"})

    @workflow
    def flow():
        for step in (book, send, ship):
            with suppress(Exception):
                step()

    left_half_done(make, world, flow)
    recovered(make(world.effects, workflows=[flow]), "s", "aborted")
    assert sorted(world.ledger) == ["book", "ship", "undo book", "undo ship"]


@on_sqlite
@pytest.mark.parametrize("change", ["raises", "invalid call", "lacks an effect"])
def test_a_caller_with_other_code_does_not_abort_it(make, world, change):
    fulfil = order(world, idempotent=True)
    charge = world.effects[0]
    before = left_half_done(make, world, fulfil, 7)

    @workflow(name="fulfil")
    def changed(number: int):
        if change == "raises":
            raise Dropped
        charge(number, "more") if change == "invalid call" else fulfil(number)

    new = make(world.effects[: 2 if change == "lacks an effect" else 3], workflows=[changed])
    with pytest.raises(Unsettled if change == "lacks an effect" else Diverged):
        new.saga("s").run(changed, 7)
    assert new.receipt("s").needs_attention
    assert change == "lacks an effect" or world.requests == before
    recovered(make(world.effects, workflows=[fulfil]), "s", "committed")
    assert world.ledger == ["charge", "ship", "mail"]


@on_sqlite
def test_its_first_caller_is_told_of_an_effect_that_is_not_registered(make, world):
    charge, ship = world.tool("charge", undo=True), world.tool("ship")

    @workflow
    def flow():
        charge()
        with suppress(Exception):
            ship()

    with pytest.raises(InvalidCall, match=r"ship was not sent: it is not registered.*Coordinator\(effects="):
        make([charge], workflows=[flow]).saga("s").run(flow)
    assert world.ledger == ["charge", "undo charge"]


@on_sqlite
@pytest.mark.parametrize("other", ["diverges", "lacks the workflow"])
def test_two_processes_that_cannot_run_it_do_not_hand_it_to_and_fro(make, world, other):
    fulfil = order(world, idempotent=True)
    left_half_done(make, world, fulfil, 7)
    changed = [workflow(lambda number: None, name="fulfil")] if other == "diverges" else []
    processes = [make(world.effects[:2], workflows=[fulfil]), make(world.effects, workflows=changed)]
    assert [process.recover() for process in processes * 4][4:] == [0] * 4
    assert processes[0].receipt("s").needs_attention
    recovered(make(world.effects, workflows=[fulfil]), "s", "committed")
    assert world.ledger == ["charge", "ship", "mail"]


@on_sqlite
def test_a_call_that_was_never_sent_is_no_way_past_another_versions_calls(make, world, engine):
    book = world.tool("book", undo=True, writes="seat")
    charge, ship = world.tool("charge", undo=True), world.tool("ship", undo=True, idempotent=True)
    old, new = workflow(lambda: book(), name="flow"), workflow(lambda: [charge(), ship()], name="flow")
    dying = make(world.effects, workflows=[old], lease=0.2)
    with dying.saga("holder") as holder:
        book()
        holder.suspend(60)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dying.saga("s").run, old)
        until(lambda: (stored := dying._runtime.store.load("s")) and "called" in str(stored.events))
        dying.close()
    coordinator = make(world.effects, workflows=[old])
    coordinator.abort("holder")
    left_half_done(make, world, new)
    recovered(coordinator, "s", "flagged")
    assert world.of("s", "request") == ["charge", "ship"]


@on_sqlite
def test_a_caller_cannot_run_it_before_its_time(make, world, engine):
    fulfil = order(world)
    coordinator = make(world.effects, workflows=[fulfil])
    enqueued(coordinator, engine, "s", fulfil, 7, not_before=3600, touches=["stock"])
    with pytest.raises(Unsettled, match="not_before"):
        coordinator.saga("s").run(fulfil, 7)
    assert (coordinator.recover(), world.requests) == (0, [])


@on_sqlite
def test_a_slow_task_has_as_long_to_repeat_its_call_as_it_took_to_make_it(make, world, monkeypatch):
    monkeypatch.setattr("saga._engine.session.tasks._CATCH_UP", 0.25)
    slow, quick, runs = async_tool(world, "slow"), async_tool(world, "quick"), []

    async def after_a_while():
        await asyncio.sleep(0.6)
        await slow()

    @workflow
    async def flow():
        runs.append(1)
        if len(runs) == 1:  # as if the other task had been held up
            await after_a_while()
            await asyncio.sleep(60)
        await asyncio.gather(after_a_while(), quick())

    async def interrupted():
        running = asyncio.ensure_future(coordinator.saga("s").arun(flow))
        await asyncio.to_thread(until, lambda: world.ledger)
        await asyncio.sleep(0.1)
        running.cancel()
        await asyncio.wait([running])

    coordinator = make(world.effects, workflows=[flow])
    asyncio.run(interrupted())
    recovered(coordinator, "s", "committed")
    assert world.ledger == ["slow", "quick"]


@on_sqlite
def test_a_task_that_raises_on_a_new_result_aborts_it_though_another_has_not_caught_up(make, world):
    check, book, runs = async_tool(world, "check", wait=0), async_tool(world, "book"), []
    world.after["check"] = lambda call: Pending()

    async def checking():
        await asyncio.sleep(0.1 if len(runs) == 1 else 0)
        await check()
        raise Dropped

    async def booking():
        await asyncio.sleep(0 if len(runs) == 1 else 0.3)
        await book()

    @workflow
    async def flow():
        runs.append(1)
        await asyncio.gather(booking(), checking())

    coordinator = make(world.effects, workflows=[flow])
    with pytest.raises(Unsettled) as raised:
        coordinator.saga("s").run(flow)
    coordinator.report(raised.value.receipt.operations[-1].key, {"id": "late"})
    assert "Dropped" in recovered(coordinator, "s", "aborted").reason


@on_sqlite
def test_one_that_is_put_off_behind_a_caller_who_waits_for_it_is_in_a_deadlock(make, world):
    take = world.tool("take", undo=True, writes="{data}", wait=0)
    both, runs = world.tool("both", undo=True, writes=["x", "y"], wait=40), []

    @workflow
    def flow():
        take("x")
        runs.append(1)
        if len(runs) == 1:
            raise KeyboardInterrupt
        take("y")

    def block():
        with coordinator.saga("younger"):
            both()

    coordinator = make(world.effects, workflows=[flow])
    with pytest.raises(KeyboardInterrupt):
        coordinator.saga("older").run(flow)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(block)
        store = coordinator._runtime.store
        uid = until(lambda: store.load("younger")).uid
        until(lambda: lock_queue.awaited_by(store, [uid]))
        recovered(coordinator, "older", "committed")
        with pytest.raises(Aborted, match="deadlock"):
            waiting.result()
