"""A lock or a business key that nobody else wants costs no round trip, and a long queue no more for each turn."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import pytest

from benchmarks.proxy import Proxy
from saga import Aborted, Busy, Coordinator, StoreError, effect
from saga._engine.core import lock_waits
from saga._engine.core.locks import Locks
from saga.stores import batch, journal, lock_queue
from saga.stores.if_free import READERS, IfFree, stripes
from saga.stores.journal import Journal
from saga.stores.writer import write_all
from tests.settling.world import on_sqlite, recovered, until

from .bank import beside, rows, soon, until_waiting
from .test_resources import A, Children, bank, hold, make, run

__all__ = ["bank", "make"]


def history(coordinator, id):
    return [event["e"] for event in coordinator._runtime.store.load(id).events]


def landed(bank):
    return [row["data"] for row in bank.rows("landed")]


def test_three_calls_take_as_many_round_trips_with_resources_and_keys_as_without(postgres_url, bank):
    named = {"writes": "account:{data}", "key": "pay:{data}"}
    choices = [{}, *({name: it} for name, it in named.items()), named]
    tools = [bank.tool(f"pay{n}", idempotent=True, undo=True, **it) for n, it in enumerate(choices)]
    look = bank.tool("look", read_only=True, reads="customer:{data}")
    plans = [*([tool] * 3 for tool in tools), [look, tools[1], tools[3]]]
    with Proxy(postgres_url) as proxy, Coordinator(proxy.url, bank.effects, background=False) as coordinator:

        def count(number, plan, **options):
            counts = []  # the heartbeat can add a write where a call is slow
            for n in range(6):
                before = proxy.round_trips
                with coordinator.saga(**options):
                    for place, tool in enumerate(plan):
                        tool(f"{number}-{n}-{place}")
                counts.append(proxy.round_trips - before)
            return min(counts)

        assert [count(*it) for it in enumerate(plans)] == [4, 4, 4, 4, 6]
        assert count("touches", [tools[1]] * 3, touches=["account:a", "account:b"]) == 5
        assert rows(coordinator) == 0


def test_the_intent_is_in_the_journal_once_by_the_time_of_the_call(make, bank):
    pay, seen = bank.tool("pay", undo=True, writes=A, key="pay"), []
    coordinator = make(bank.effects)
    bank.before["pay"] = lambda call: seen.append((history(coordinator, "order"), rows(coordinator)))
    run(coordinator, "order", (pay, 1))
    assert seen == [(["begun", "called", "queued", "admitted", "sent"], 1)]
    assert history(coordinator, "order")[3:7] == ["admitted", "sent", "outcome", "commit_requested"]


@pytest.mark.parametrize("wanted", [{"writes": A}, {"key": "pay"}])
def test_a_call_that_must_wait_leaves_no_intent(make, bank, wanted):
    first, pay = bank.tool("first", undo=True, **wanted), bank.tool("pay", undo=True, wait=0, **wanted)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (first, 1))
    with coordinator.saga("order"), pytest.raises(Exception, match="pay was not sent"):
        pay(2)
    coordinator.commit("holder")
    assert (landed(bank), "sent" in history(coordinator, "order")) == ([1], False)


def test_an_intent_that_was_written_ahead_is_replaced_if_the_saga_aborts_first(make, bank, monkeypatch):
    pay, answer, written = bank.tool("pay", undo=True, writes=A), Locks.answer, []
    coordinator = make(bank.effects)

    def then_abort(locks, work):
        done = yield from answer(locks, work)
        written.append(history(coordinator, "order")[-1])
        locks.execution.begin_abort("it was called off")
        return done

    monkeypatch.setattr(Locks, "answer", then_abort)
    with pytest.raises(Aborted, match="called off"):
        run(coordinator, "order", (pay, 1))
    assert (written, landed(bank), "sent" in history(coordinator, "order")) == (["sent"], [], False)
    assert [it.state for it in coordinator.receipt("order").operations] == ["discarded"]


def test_a_reader_that_saw_an_intent_which_was_replaced_does_not_wait_for_it(make, bank, monkeypatch):
    get, _ = bank.tools(wait=5)
    pay, answer = bank.tool("pay", undo=True, writes=A), Locks.answer
    ours, theirs = make(bank.effects), make(bank.effects)

    def then_interrupt(locks, work):
        yield from answer(locks, work)
        monkeypatch.setattr(Locks, "answer", answer)
        beside(hold, theirs, "reader", (get, "a")).result(30)
        raise KeyboardInterrupt

    monkeypatch.setattr(journal, "_FORESEEN_WITHIN", 300.0)
    monkeypatch.setattr(Locks, "answer", then_interrupt)
    with ours.saga("writer"), pytest.raises(KeyboardInterrupt):
        pay()
    assert [it["seen"] != {} for it in ours._runtime.store.load("reader").events if it["e"] == "read"] == [True]
    assert (theirs.commit("reader").state, landed(bank)) == ("committed", [])


def test_an_intent_that_waits_for_slow_deps_is_taken_back_meanwhile(make, bank, monkeypatch):
    monkeypatch.setattr(journal, "_FORESEEN_WITHIN", 0.0)
    pay = bank.tool("pay", undo=True, writes=A)
    coordinator = make(bank.effects, deps=lambda: until(lambda: history(coordinator, "order")[-1] == "admitted"))
    assert run(coordinator, "order", (pay, 1)).state == "committed"
    assert (landed(bank), history(coordinator, "order").count("sent")) == ([1], 1)


def test_a_call_whose_write_landed_unanswered_is_known_not_to_have_been_sent(make, bank):
    pay = bank.tool("pay", undo=True, writes=A)  # it cannot be sent twice, and has no probe
    coordinator = make(bank.effects, lease=0.3)
    store = coordinator._runtime.store

    def unanswered(writes, write=store.write):
        answer = write(writes)
        if any(it.if_free and it.if_free.row for it in writes):
            raise StoreError("the connection was lost")
        return answer

    store.write = unanswered
    with pytest.raises(StoreError):
        run(coordinator, "order", (pay, 1), resume_within=0)
    assert history(coordinator, "order")[-1] == "sent"
    until(lambda: store.load("order").inbox)
    recovered(coordinator, "order", "aborted")
    assert (landed(bank), coordinator.receipt("order").needs_attention) == ([], False)


def die_in_a_call(url, bank):
    pay = bank.tool("pay", idempotent=True, undo=True, writes=A, key="pay")
    bank.after["pay"] = lambda call: signal.raise_signal(signal.SIGKILL)
    run(Coordinator(url, bank.effects, lease=0.5, background=False), "dead", (pay, 1), resume_within=0)


def test_a_call_that_is_killed_in_flight_keeps_its_lock_until_it_is_undone(make, url, bank):
    with Children() as children:
        assert children.run(die_in_a_call, url, bank) == -signal.SIGKILL
    bank.tool("pay", idempotent=True, undo=True, writes=A, key="pay")
    other = bank.tool("other", undo=True, writes=A, wait=0)
    coordinator = make(bank.effects)
    with pytest.raises(Busy, match="'dead'"):
        run(coordinator, None, (other,))
    recovered(coordinator, "dead", "aborted")
    assert bank.ledger == ["pay", "undo pay"]


def batch_of(store, *works):
    journals = [Journal(f"s{n}", f"u{n}", 600) for n in range(len(works))]
    for each, work in zip(journals, works, strict=True):
        each.append({"e": "begun"})
        each.attach(work)
    store.prepare()
    write_all(store, journals)
    return [work.done for work in works]


def wanting(mode, queue="q", **more):
    return IfFree({(queue, mode)}, add={(queue, mode)}, **more)


@pytest.mark.parametrize(
    ("works", "done"),
    [
        (lambda: [wanting("write"), wanting("write"), wanting("write", "other")], [True, False, True]),
        (lambda: [wanting("=a"), wanting("=a"), wanting("=b"), wanting("read")], [True, True, False, False]),
        (lambda: [wanting("read"), wanting("read"), IfFree({("q", READERS)}), wanting("write")], [1, 1, 0, 1]),
        (lambda: [IfFree(keys={"k": "one"}), wanting("write", keys={"k": "two"}), wanting("write")], [1, 0, 1]),
        (lambda: [wanting("write", f"q{n % 300}") for n in range(301)], [True] * 300 + [False]),
    ],
    ids=["writers", "groups", "readers", "keys", "more than there are stripes"],
)
def test_sagas_in_one_batch_are_in_each_others_way(url, works, done):
    with Coordinator(url, background=False) as coordinator:
        assert batch_of(coordinator._runtime.store, *works()) == done


@pytest.mark.parametrize("most_stripes", [256, 0])
def test_racing_processes_never_share_a_lock(postgres_url, monkeypatch, most_stripes):
    monkeypatch.setattr(batch, "_MOST_STRIPES", most_stripes)
    together = threading.Barrier(4)

    def race(n):
        with Coordinator(postgres_url, background=False) as coordinator:
            store, won = coordinator._runtime.store, []
            store.prepare()
            for lap in range(40):
                each = Journal(f"{n}-{lap}", f"{n}-{lap}", 600)
                work = each.attach(wanting("write", f"q{lap}"))
                together.wait(30)
                coordinator._runtime.writer.flush(each)
                won.append(work.done)
            return won

    with ThreadPoolExecutor(4) as pool:
        assert {sum(lap) for lap in zip(*pool.map(race, range(4)), strict=True)} == {1}


def test_a_queue_that_a_stopped_process_has_locked_holds_up_no_write(postgres_url):
    with Coordinator(postgres_url, background=False) as coordinator:
        store = coordinator._runtime.store
        store.prepare()
        with store.transaction() as stopped:
            store.serialize(stopped, stripes(["q"]))
            assert batch_of(store, wanting("write")) == [False]
            assert store.load("s0").seq == 1


def test_only_the_first_waiter_of_each_process_looks_at_a_long_queue(make, monkeypatch):
    monkeypatch.setattr(lock_waits, "_LOOK_ANYWAY", 300.0)
    order, looks, front = [], [], lock_queue.front

    @effect(idempotent=True, writes="seat", wait=300)
    async def take(n: int) -> None:
        order.append(n)

    def look(store, uid, *row):
        found = front(store, uid, *row)
        looks.append((sum(len(line) > 0 and line[0].uid == uid for line in lines()), len(found)))
        return found

    def lines():
        return [line.copy() for it in coordinators for line in list(it._runtime.waiters._by_queue.values())]

    async def one(n):
        async with coordinators[n % 2].saga():
            await take(n)

    async def main():
        tasks = []
        async with coordinators[0].saga():
            await take(-1)
            for n in range(60):
                tasks.append(asyncio.create_task(one(n), context=Context()))
                await soon(lambda: sum(map(len, lines())) == len(tasks))
        await asyncio.gather(*tasks)

    take.compensate(idempotent=True)(lambda call: None)
    coordinators = [make([take]), make([take])]
    monkeypatch.setattr(lock_queue, "front", look)
    asyncio.run(main())
    assert order == list(range(-1, 60))
    assert {first for first, _ in looks} == {1}
    assert max(count for _, count in looks) <= 3


@on_sqlite
def test_a_deadlock_is_found_though_its_youngest_saga_waits_behind_others(make, bank):
    put = bank.tool("put", undo=True, writes="account:{data}")
    coordinator, go = make(bank.effects), {name: threading.Event() for name in ("old", "young")}

    def cross(id, first, second):
        with coordinator.saga(id):
            put(first)
            go[id].wait(30)
            put(second)

    old = beside(cross, "old", "a", "b")
    until(lambda: landed(bank) == ["a"])
    others = [beside(run, coordinator, f"other {n}", (put, "a")) for n in range(3)]
    for n in range(3):
        until_waiting(coordinator, f"other {n}")
    young = beside(cross, "young", "b", "a")
    go["young"].set()
    until_waiting(coordinator, "young", count=2)
    go["old"].set()
    assert "'young' waits for 'old' waits for 'young'" in str(young.exception(20))
    assert [it.exception(20) for it in (old, *others)] == [None] * 4
