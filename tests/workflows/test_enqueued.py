"""Enqueued workflows, `not_before`, `settled` and the awaited forms."""

import asyncio
import inspect
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from sqlalchemy import create_engine

from saga import Conflict, Coordinator, InvalidCall, NotFound, Pending, Rejected, Unsettled, workflow
from saga.testing import TestCoordinator
from tests.settling.world import on_sqlite, raises

from .test_running import order


def test_it_runs_if_and_only_if_the_transaction_commits(make, world, engine):
    fulfil = order(world)
    coordinator = make(world.effects, workflows=[fulfil], background=True)
    with engine.connect() as connection:
        coordinator.saga("dropped").enqueue(connection, fulfil, 7)
        connection.rollback()
        receipt = coordinator.enqueue(connection, fulfil, 8)
        with pytest.raises(Conflict):
            coordinator.saga(receipt.id).enqueue(connection, fulfil, 8)
        connection.commit()
    assert coordinator.settled(receipt.id, timeout=60).state == "committed"
    assert world.ledger == world.of(receipt.id) == ["charge", "ship", "mail"]
    assert coordinator.saga(receipt.id).run(fulfil, 8) == "8: charge-id"
    with pytest.raises(NotFound):
        coordinator.receipt("dropped")


@on_sqlite
def test_a_refusal_aborts_it_and_the_worker_says_so(make, world, engine, caplog):
    fulfil, world.before["ship"] = order(world), raises(Rejected("no stock"))
    coordinator = make(world.effects, workflows=[fulfil])
    with engine.begin() as connection:
        coordinator.saga("s").enqueue(connection, fulfil, 7)
    with pytest.raises(Unsettled, match="did not settle within"):
        coordinator.settled("s", timeout=0.02)
    coordinator.recover()
    receipt = coordinator.settled("s", timeout=0)
    assert (receipt.state, world.ledger) == ("aborted", ["charge", "undo charge"])
    assert "no stock" in receipt.reason and "no stock" in caplog.text


@on_sqlite
def test_a_function_that_exits_is_flagged_and_not_run_again(make, engine):
    runs = []

    @workflow
    def exits():
        runs.append(1)
        raise SystemExit

    coordinator = make(workflows=[exits], background=True)
    with engine.begin() as connection:
        coordinator.saga("s").enqueue(connection, exits)
    with pytest.raises(Unsettled, match="SystemExit"):
        coordinator.settled("s", timeout=1.5)
    assert runs == [1]


@pytest.mark.parametrize("kind", ["effect", "workflow"])
@pytest.mark.parametrize("form", ["seconds", "timedelta", "datetime"])
def test_nothing_happens_before_its_time(world, kind, form):
    fulfil, delay = order(world), timedelta(days=3)
    world.before["mail"] = lambda call: Pending() if kind == "effect" else None
    with TestCoordinator(world.effects, workflows=[fulfil]) as coordinator:
        at = datetime.fromtimestamp(coordinator.clock(), timezone(timedelta(hours=-7))) + delay
        when = {"seconds": delay.total_seconds(), "timedelta": delay, "datetime": at}[form]
        with create_engine(coordinator.url).begin() as connection:
            for id in ("s", "called off"):
                work = fulfil if kind == "workflow" else world.effects[-1]
                coordinator.saga(id, not_before=when).enqueue(connection, work, 7)
        coordinator.advance(delay - timedelta(seconds=1))
        if kind == "effect":
            assert coordinator.commit("s").state == "open"
        assert coordinator.abort("called off").state == "aborted"
        assert world.requests == []
        coordinator.advance(2)
        assert world.requests == (["charge", "ship", "mail"] if kind == "workflow" else ["mail"])
        assert not coordinator.receipt("s").needs_attention  # its day to finish in starts when it is due


@on_sqlite
def test_a_time_that_is_ambiguous_is_refused_and_one_that_is_past_is_now(make, world, engine):
    mail = world.tool("mail")
    coordinator = make([mail])
    for when, why in [(datetime(2030, 1, 1), "zone"), (date(2030, 1, 1), "zone"), (1.9e9, "seconds from now")]:
        with pytest.raises(InvalidCall, match=why):
            coordinator.saga(not_before=when)
    with engine.begin() as connection:
        for when in (datetime(2020, 1, 1, tzinfo=UTC), timedelta(seconds=-5)):
            coordinator.saga(not_before=when).enqueue(connection, mail)
    coordinator.recover()
    assert world.ledger == ["mail", "mail"]


def test_a_request_handler_can_await_all_that_it_needs(make, world):
    pay = world.tool("pay", approval=True)
    world.after["pay"] = lambda call: Pending()
    coordinator = make([pay], background=True)

    async def handlers():
        for id in ("yes", "no", "dropped"):
            async with coordinator.saga(id) as s:
                pay(id)
                s.commit_later(600)
        yes, no, _ = await coordinator.aapprovals()
        await coordinator.aapprove(yes.key, by="ops")
        await coordinator.adeny(no.key, by="ops")
        await coordinator.aabort("dropped")
        while (await coordinator.areceipt("yes")).operations[0].state != "pending":
            await asyncio.sleep(0.01)
        waiting = asyncio.create_task(coordinator.asettled("yes"))
        await asyncio.sleep(0.05)
        await coordinator.areport(yes.key, {"id": "1"})
        return [(await it).state for it in (waiting, coordinator.asettled("no"), coordinator.acommit("dropped"))]

    assert asyncio.run(handlers()) == ["committed", "aborted", "aborted"]
    assert world.ledger == ["pay"]


@on_sqlite
def test_an_operators_handler_can_await_its_verdicts(make, world):
    mail = world.tool("mail", wait=0)
    world.before["mail"] = raises(TimeoutError(), times=2)
    coordinator = make([mail])

    async def handlers():
        for id in ("retried", "resolved"):
            with pytest.raises(Unsettled):
                async with coordinator.saga(id):
                    mail(id)
        retried, resolved = [(await coordinator.areceipt(id)).operations[0].key for id in ("retried", "resolved")]
        await coordinator.aretry(retried, by="ops")
        await coordinator.aresolve(resolved, {"id": "found"}, by="ops")
        assert await coordinator.arecover() == 2
        await coordinator.adispute(retried, by="ops", why="it bounced")
        assert (await coordinator.areceipt("retried")).needs_attention
        await coordinator.awaive(retried, by="ops")
        await coordinator.arecover()
        await coordinator.aerase("resolved")
        assert await coordinator.aconversation("nobody") == []
        return [await coordinator.areceipt(id) for id in ("retried", "resolved")]

    receipts = asyncio.run(handlers())
    assert [(it.state, it.needs_attention) for it in receipts] == [("committed", False)] * 2
    assert (world.of("retried"), world.of("resolved"), receipts[1].operations[0].args) == (
        ["mail"],
        [],
        {"data": "***"},
    )


def test_only_what_no_handler_calls_lacks_an_awaited_form():
    methods = {name: it for name, it in vars(Coordinator).items() if callable(it) and not name.startswith("_")}
    blocking = {name for name, it in methods.items() if not inspect.iscoroutinefunction(it)}
    do_no_io, chores = {"saga", "resume", "turn", "tools"}, {"audit", "prune", "reencrypt", "close"}
    assert {name for name in blocking if f"a{name}" not in methods} == {"enqueue", *do_no_io, *chores}
