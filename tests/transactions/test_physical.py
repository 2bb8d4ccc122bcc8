"""With physical backout, a saga's SQL is one transaction, which commits with the decision."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from sqlalchemy import text

from saga import Aborted, Call, Conflict, Coordinator, InvalidCall, NotSent, Pruned, Rejected, SagaError, Unsettled
from tests.settling.world import Dropped, World, raises, recovered, states, until

from .shop import BUMP, CommitCutter, Shop, at_commit, die, each_tool, once_committed, run

PHYSICAL = {"backout": "physical"}


@pytest.fixture
def url(postgres_url):
    return postgres_url


@each_tool
def test_it_is_seen_only_by_itself_until_the_commit(make, shop, world, is_async):
    @shop.declare(read_only=True)
    def count(call: Call) -> int:
        return call.connection.scalar(text("SELECT count(*) FROM entries"))

    add, mail, seen_by_mail = shop.tool(is_async=is_async), world.tool("mail"), []
    world.before["mail"] = lambda _: seen_by_mail.extend(shop.entries)
    with make([*shop.effects, mail]).saga(**PHYSICAL) as s:
        mail(s.call(add, "a"))
        assert s.call(add, "b").value == "b"
        assert (count().value, shop.entries) == (2, [])
    assert shop.entries == seen_by_mail == ["a", "b"]
    assert shop.open_transactions == []


def test_a_call_that_fails_is_rolled_back_alone(make, shop):
    def swallow(connection):
        with suppress(Exception):
            connection.exec_driver_sql("SELECT 1/0")

    add = shop.tool()
    shop.after = {
        "raises": raises(ValueError("no stock")),
        "bad SQL": lambda connection: connection.exec_driver_sql("SELECT 1/0"),
        "swallowed": swallow,
        "again": raises(NotSent("later"), times=1),
    }
    with make(shop.effects).saga(**PHYSICAL):
        add("a")
        for name in ("raises", "bad SQL", "swallowed"):
            with pytest.raises(Rejected):
                add(name)
        add("again")
    assert shop.entries == ["a", "again"]


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_tool_that_tries_to_end_the_transaction_fails_alone(make, shop, ending, goes_on):
    def end(connection):
        with suppress(RuntimeError) if goes_on else nullcontext():
            getattr(connection, ending)()
        if goes_on:
            with suppress(Exception):
                connection.exec_driver_sql("SELECT 1")
            connection.rollback()

    add, shop.after["b"] = shop.tool(), end
    with make(shop.effects).saga(**PHYSICAL):
        add("a")
        for _ in range(2):
            with pytest.raises(Rejected):
                add("b")
        add("c")
        assert shop.entries == []
    assert (shop.entries, shop.open_transactions) == (["a", "c"], [])


def test_a_savepoint_left_open_does_not_reach_the_next_call(make, shop):
    nested, add = [], shop.tool()
    shop.after = {"a": lambda it: it.begin_nested(), "b": lambda it: nested.append(it.in_nested_transaction())}
    run(make(shop.effects).saga(**PHYSICAL), [(add, "a"), (add, "b")])
    assert (shop.entries, nested) == (["a", "b"], [False])


@pytest.mark.parametrize("ending", ["rollback", "close"])
def test_a_tool_that_ends_the_transaction_through_the_driver_aborts_the_saga(make, shop, ending):
    add, shop.after["b"] = shop.tool(), lambda connection: getattr(connection.connection, ending)()
    with pytest.raises(Aborted), make(shop.effects).saga(**PHYSICAL):
        add("a")
        with suppress(Rejected):
            add("b")
    assert shop.entries == []


def test_an_abort_rolls_back_and_frees_its_locks_before_the_undos(make, shop, world):
    add, charge = shop.tool(undo=True), world.tool("charge", undo=True)
    shop.after["a"] = lambda connection: connection.execute(BUMP, {"id": 1})
    world.before["undo charge"] = lambda _: shop.sql("SELECT FROM counters FOR UPDATE NOWAIT", "SET a.b = 1")
    coordinator = make([add, charge])
    with pytest.raises(Dropped), coordinator.saga("order", **PHYSICAL) as s:
        add("a"), charge()
        assert states(make().receipt("order"))["charge"] == "confirmed"
        raise Dropped
    assert (s.receipt.state, s.receipt.residue) == ("aborted", [])
    assert states(s.receipt) == {"add": "compensated", "charge": "compensated"}
    assert (shop.runs, shop.entries, world.ledger) == (["a"], [], ["charge", "undo charge"])


@pytest.mark.parametrize("then", ["another call", "the commit"])
def test_a_lost_connection_aborts(make, shop, world, then):
    add, charge = shop.tool(), world.tool("charge", undo=True)
    with pytest.raises(Aborted), make([add, charge]).saga(**PHYSICAL):
        add("a"), charge()
        shop.end_sessions(f"pid = {shop.open_transactions[0]}")
        if then == "another call":
            add("b")
            pytest.fail("the call must raise")
    assert (shop.entries, world.ledger) == ([], ["charge", "undo charge"])


def test_a_deferred_constraint_aborts(make, shop, world):
    shop.sql("CREATE TABLE lines (counter int REFERENCES counters DEFERRABLE INITIALLY DEFERRED)")
    add, mail = shop.tool(), world.tool("mail")
    shop.after["a"] = lambda connection: connection.exec_driver_sql("INSERT INTO lines VALUES (9)")
    with pytest.raises(Aborted, match="foreign key"):
        run(make([add, mail]).saga(**PHYSICAL), [(add, "a"), (mail,)])
    assert (shop.entries, world.requests) == ([], [])


def test_the_decision_is_the_point_of_no_return(make, shop, world):
    add, mail = shop.tool(), world.tool("mail")
    world.before["mail"] = raises(Rejected("bounced"))
    coordinator = make([add, mail])
    with pytest.raises(Unsettled):
        run(coordinator.saga("order", **PHYSICAL), [(add, "a"), (mail,)])
    receipt = coordinator.abort("order")
    assert (receipt.state, receipt.needs_attention, shop.entries) == ("committing", True, ["a"])


def plan(shop, world):
    return [(shop.tool(), "a"), (world.tool("charge", undo=True),), (world.tool("mail"),)]


def killed(url, path, moment):
    shop, world = Shop(url), World(path)
    calls = plan(shop, world)
    shop.after["a"] = {"before": at_commit(die), "after": once_committed(die)}.get(moment, id)
    with Coordinator(url, shop.effects + world.effects, background=False).saga("order", **PHYSICAL) as s:
        for call in calls:
            s.call(*call)
        if moment == "in the block":
            die()


@pytest.mark.parametrize("moment", ["in the block", "before", "after"])
def test_a_kill_around_the_decision(make, shop, world, url, children, moment):
    assert children.run(killed, url, world.path, moment) == -9
    plan(shop, world)
    shop.end_leases()
    committed = moment == "after"
    recovered(make(shop.effects + world.effects), "order", "committed" if committed else "aborted")
    assert (shop.runs, shop.entries) == ([], ["a"] * committed)
    assert world.ledger == ["charge", "mail" if committed else "undo charge"]


@pytest.mark.parametrize(("lose", "committed"), [("request", False), ("reply", True)])
def test_a_decision_cut_off(shop, world, url, lose, committed):
    calls = plan(shop, world)
    with CommitCutter(url) as proxy, Coordinator(proxy.url, shop.effects + world.effects, background=False) as ours:
        shop.after["a"] = lambda _: proxy.arm(lose)
        with nullcontext() if committed else pytest.raises(Aborted):
            run(ours.saga(**PHYSICAL), calls)
    assert (proxy.cuts, shop.entries) == (1, ["a"] * committed)
    assert world.ledger == ["charge", "mail" if committed else "undo charge"]


def test_a_fenced_out_owners_results_do_not_count_for_its_successor(make, shop):
    def replaced(_):
        del shop.after["a"]
        first.receipt("order")  # the attempt is now durable, and its outcome is not
        shop.end_leases()
        successor.recover()

    add, shop.after["a"] = shop.tool(), replaced
    first, successor = make(shop.effects), make(shop.effects)
    with pytest.raises(SagaError):
        run(first.saga("order", **PHYSICAL), [(add, "a")])
    first.close()
    assert shop.entries == []
    assert states(successor.receipt("order")) != {"add": "confirmed"}
    assert run(successor.saga("order", **PHYSICAL), [(add, "a")]).state == "committed"
    assert shop.entries == ["a"]


def test_it_may_be_idle_for_longer_than_the_lease(make, shop):
    add = shop.tool()
    with make(shop.effects, lease=1.5).saga(**PHYSICAL):
        add("a")
        time.sleep(1.8)
    assert shop.entries == ["a"]


def test_concurrent_calls_take_turns(make, shop):
    sync, not_sync = shop.tool(), shop.tool("other", is_async=True)
    shop.after = {name: raises(ValueError("no stock")) for name in "23"}

    async def main():
        async with make(shop.effects).saga(**PHYSICAL) as s:
            calls = (s.acall((sync, not_sync)[n % 2], str(n)) for n in range(8))
            await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(main())
    assert shop.entries == list("014567")


@each_tool
def test_cancellation_rolls_it_all_back(make, shop, is_async):
    add, reached, go_on = shop.tool(is_async=is_async), threading.Event(), threading.Event()
    shop.after["b"] = lambda _: (reached.set(), go_on.wait(30))
    coordinator = make(shop.effects)

    async def block():
        async with coordinator.saga("order", **PHYSICAL) as s:
            await s.acall(add, "a"), await s.acall(add, "b")

    async def main():
        task = asyncio.create_task(block())
        await asyncio.to_thread(reached.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    go_on.set()
    until(lambda: not shop.open_transactions)
    assert (coordinator.receipt("order").state, shop.entries) == ("aborted", [])


def test_of_two_sagas_in_a_deadlock_one_aborts(make, shop):
    @shop.declare()
    def bump(call: Call, id: int) -> None:
        call.connection.execute(BUMP, {"id": id})

    coordinator, both = make(shop.effects), threading.Barrier(2, timeout=30)

    def swap(ids):
        with suppress(Aborted), coordinator.saga(**PHYSICAL) as s:
            bump(ids[0]), both.wait(), bump(ids[1])
        return s.receipt

    with ThreadPoolExecutor() as pool:
        loser, winner = sorted(pool.map(swap, [(1, 2), (2, 1)]), key=lambda receipt: receipt.state)
    assert (loser.state, winner.state, shop.counters) == ("aborted", "committed", [1, 1])
    assert "deadlock" in loser.reason


def test_it_cannot_outlive_its_block_or_change_its_mind(make, shop):
    add, coordinator = shop.tool(), make(shop.effects)
    for _ in range(2):
        with coordinator.saga("order", **PHYSICAL) as s:
            add("a")
            for wait in (s.suspend, s.commit_later):
                with pytest.raises(InvalidCall, match="cannot outlive its block"):
                    wait(60)
    with pytest.raises(Conflict, match="backout"):
        run(coordinator.saga("order"), [])
    assert shop.entries == ["a"]


def test_sqlite_and_unknown_kinds_are_refused(tmp_path):
    with Coordinator(f"sqlite:///{tmp_path / 'saga.db'}", background=False) as coordinator:
        for backout, complaint in (("physical", "needs PostgreSQL"), ("rollback", '"compensate" or "physical"')):
            with pytest.raises(InvalidCall, match=complaint):
                coordinator.saga(backout=backout)


@pytest.mark.parametrize("removal", ["pruned", "erased"])
def test_a_run_after_pruning_or_erasure_is_told_how_the_saga_ended(make, shop, removal):
    add = shop.tool(writes="entries")
    coordinator = make(shop.effects)
    options = {"scope": "shop", "actor": "ann", "context": {"n": 1}, "touches": ["entries"], "profile": "unknown-safe"}
    run(coordinator.saga("order", **options, **PHYSICAL), [(add, "a")])
    coordinator.prune(0) if removal == "pruned" else coordinator.erase("order", by="ann", why="asked")
    for change in PHYSICAL, {}, {"profile": "speculation-safe"}, {"touches": ["other"]}:
        with pytest.raises(Pruned, match=rf"was committed.*{removal}"):
            run(coordinator.saga("order", **options | change), [(add, "a")])
    for stranger in {"scope": "bank"}, {"actor": "bob"}:
        with pytest.raises(Conflict, match=r"another (scope|actor)"):
            run(coordinator.saga("order", **options | stranger, **PHYSICAL), [(add, "a")])
    assert shop.runs == ["a"]
