"""Sagas that share resources, judged by what the outside service recorded."""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from uuid import uuid4

import pytest
from sqlalchemy import create_engine, event, make_url

from saga import Aborted, Busy, Coordinator, InvalidCall, Pending, Rejected, Retry, Unresolved, Unsettled, effect
from saga.stores import lock_queue
from saga.stores.connect import open_store
from tests.settling.children import Children, exit_code
from tests.settling.world import Dropped, on_sqlite, raises, recovered, until

from .bank import Bank, beside, rows, soon, until_waiting

A = "account:a"


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "ledger.jsonl")


@pytest.fixture
def make(make):
    """Once its sagas have settled, no test leaves a place behind."""
    made = []
    yield lambda *args, **options: made.append(make(*args, **options)) or made[-1]
    until(lambda: rows(made[0]) == 0, within=10)


def run(coordinator, id, *calls, **options):
    """A whole saga. Each call is a tool and its arguments."""
    with coordinator.saga(id or uuid4().hex, **options) as s:
        for tool, *args in calls:
            tool(*args)
    return s.receipt


def hold(coordinator, id, *calls, **options):
    """Make the calls, and leave the saga open."""
    with coordinator.resume(id, **options) as s:
        for tool, *args in calls:
            tool(*args)
        s.suspend(600)


def puts(bank):
    return [row["data"] for row in bank.rows("landed") if "put" in row["name"]]


def put_in_a_process(url, bank, number):
    _, put = bank.tools()
    run(Coordinator(url, bank.effects, background=False), f"writer {number}", (put, "a", number))


def test_writers_in_other_processes_take_turns_in_the_order_in_which_they_came(make, url, bank):
    _, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "first", (put, "a", 0))
    with Children() as children:
        processes = []
        for number in range(1, 5):
            processes.append(children.start(put_in_a_process, url, bank, number))
            until_waiting(coordinator, f"writer {number}")
        assert puts(bank) == [0]
        coordinator.abort("first")
        run(coordinator, "latecomer", (put, "a", 5))
        assert list(map(exit_code, processes)) == [0] * 4
    assert puts(bank) == [0, 100, 1, 2, 3, 4, 5]


def test_async_writers_take_turns_and_one_that_is_cancelled_gives_up_its_place(make, bank):
    _, put = bank.tools()
    coordinator = make(bank.effects)

    async def write(number):
        async with coordinator.saga(f"writer {number}") as s:
            await s.acall(put, "a", number)

    async def main():
        tasks = []
        async with coordinator.saga() as s:
            await s.acall(put, "a", 0)
            for number in range(1, 4):
                tasks.append(asyncio.create_task(write(number)))
                await asyncio.to_thread(until_waiting, coordinator, f"writer {number}")
            tasks[1].cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert (puts(bank), coordinator.receipt("writer 2").state) == ([0, 1, 3], "aborted")


def test_busy_names_the_holder_and_leaves_no_place(make, bank):
    _, put = bank.tools(wait=0.05)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 1))
    with coordinator.saga("second") as s:
        with pytest.raises(Busy, match=r"put was not sent\. account:a is held by saga 'holder', which is open"):
            put("a", 2)
        put("b", 2)
        coordinator.commit("holder")
        run(coordinator, "third", (put, "a", 3))
        put("a", 4)
    assert (s.receipt.state, puts(bank)) == ("committed", [1, 2, 3, 4])


@on_sqlite
def test_a_model_is_told_that_a_resource_is_busy(make, bank):
    _, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 1))
    with pytest.raises(Aborted, match="not whole"), coordinator.saga() as s:
        result = s.invoke("put", {"account": "a", "balance": 2})
    assert result.state == "failed" and "held by saga 'holder'" in result.text
    coordinator.commit("holder")
    assert puts(bank) == [1]


@on_sqlite
def test_a_staged_write_holds_its_resource_until_it_is_withdrawn(make, bank):
    _, put = bank.tools(wait=0)
    close = bank.tool("close", writes=A)
    coordinator = make(bank.effects)
    with coordinator.saga("closer") as s:
        closing = close()
        with pytest.raises(Busy, match="'closer'"):
            run(coordinator, None, (put, "a", 1))
        s.withdraw(closing)
        run(coordinator, None, (put, "a", 2))
    assert (bank.ledger, puts(bank)) == (["put a"], [2])


def test_writers_of_one_group_share_a_resource_and_do_not_starve_others(make, bank):
    _, put = bank.tools()
    add = bank.tool("add", writes=A, commutes="sum", undo=True, wait=0)
    tag = bank.tool("tag", writes=A, commutes="tags", undo=True, wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "one", (add,))
    hold(coordinator, "two", (add,))
    with pytest.raises(Busy, match="'one', which is open, and 1 more"):
        run(coordinator, None, (tag,))
    alone = beside(run, coordinator, "alone", (put, "a", 1))
    until_waiting(coordinator, "alone")
    with pytest.raises(Busy, match="'alone'"):
        run(coordinator, None, (add,))
    hold(coordinator, "two", (add,))
    coordinator.abort("one")
    coordinator.commit("two")
    alone.result(60)
    assert bank.ledger == ["add", "add", "add", "undo add", "put a"]


def test_a_slow_saga_that_said_what_it_touches_is_not_overtaken(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)

    def double():
        with coordinator.saga("quick", touches=A):
            put("a", 2 * get("a").value)

    with coordinator.saga("slow", touches=[A]):
        quick = beside(double)
        until_waiting(coordinator, "quick")
        put("a", get("a").value + 1)
    quick.result(60)
    assert puts(bank) == [101, 202]


@on_sqlite
def test_a_saga_that_is_cancelled_as_it_takes_its_places_gives_them_up(make, bank, monkeypatch):
    coordinator, joined, go_on, join = make(), threading.Event(), threading.Event(), lock_queue.join
    hold(coordinator, "holder", touches=A)
    monkeypatch.setattr(lock_queue, "join", lambda *args: (join(*args), joined.set(), go_on.wait(30))[0])

    async def enter():
        async with coordinator.saga("trip", touches=A):
            pass

    async def main():
        task = asyncio.create_task(enter())
        await soon(joined.is_set)
        task.cancel()
        await asyncio.wait([task])
        go_on.set()

    asyncio.run(main())
    until(lambda: coordinator.receipt("trip").state == "aborted", within=10)
    coordinator.abort("holder")


@on_sqlite
def test_touches_refuses_a_template_that_was_not_filled_in(make, bank):
    coordinator = make(bank.tools())
    with pytest.raises(InvalidCall, match="is a template"), coordinator.saga("s", touches="account:{account}"):
        pass
    with coordinator.saga("s", touches="account:{a}") as s:
        pass
    assert s.receipt.state == "committed"


@on_sqlite
def test_scopes_do_not_share_resources(make, bank):
    get, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 1), scope="acme")
    run(coordinator, None, (get, "a"), (put, "a", 2), scope="globex")
    run(coordinator, None, (put, "a", 3))
    with pytest.raises(Busy):
        run(coordinator, None, (put, "a", 4), scope="acme")
    coordinator.commit("holder")
    assert puts(bank) == [1, 2, 3]


@on_sqlite
@pytest.mark.parametrize("how", ["at once", "pending"])
def test_a_resource_that_a_write_created_is_held(make, bank, how):
    create = bank.tool("create", writes="order:{result.id}", undo=True, probe=True)
    amend = bank.tool("amend", writes="order:{data}", undo=True, wait=0)
    bank.after["create"] = lambda call: Pending() if how == "pending" else None
    coordinator = make(bank.effects)
    with coordinator.saga("creator"):
        id = create().value["id"]
        with pytest.raises(Busy, match="order:create-id is held by saga 'creator'"):
            run(coordinator, None, (amend, id))
        amend(id)
    run(coordinator, None, (amend, id))
    assert bank.ledger == ["create", "amend", "amend"]


@pytest.mark.parametrize("elsewhere", [False, True], ids=["one coordinator", "two"])
@pytest.mark.parametrize("fate", ["committed", "aborted"])
def test_a_reader_of_an_unsettled_write_waits_at_its_commit_and_shares_its_fate(make, bank, fate, elsewhere):
    get, put = bank.tools()
    mail = bank.tool("mail", open_world=True)
    coordinator = make(bank.effects)
    other = make(bank.effects) if elsewhere else coordinator
    with suppress(Dropped), coordinator.saga("writer"):
        put("a", 1)
        reader = beside(run, other, "reader", (get, "a"), (put, "b", 1), (mail,))
        until_waiting(coordinator, "reader", "await")
        assert "waits for 'writer'" in until(lambda: coordinator.receipt("reader").reason)
        assert bank.ledger == ["put a", "put b"]
        if fate == "aborted":
            raise Dropped
    if fate == "aborted":
        with pytest.raises(Aborted, match="get read account:a, which saga 'writer' had written and then backed out"):
            reader.result(60)
        assert sorted(bank.ledger[2:]) == ["undo put a", "undo put b"]
    else:
        assert (reader.result(60).state, bank.ledger[2:]) == ("committed", ["mail"])


def test_an_abort_cascades_through_readers_with_no_caller_alive(make, bank):
    get, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "first", (put, "a", 1))
    for id, source, target in (("second", "a", "b"), ("third", "b", "c")):
        with pytest.raises(Unsettled, match="whose writes it read"):
            run(coordinator, id, (get, source), (put, target, 1))
    coordinator.abort("first")
    assert "saga 'second'" in recovered(make(bank.effects), "third", "aborted").reason
    recovered(coordinator, "second", "aborted")
    assert [bank.balance(account) for account in "abc"] == [100] * 3


@on_sqlite
def test_a_reader_does_not_wait_for_what_it_cannot_have_seen(make, bank):
    get, put = bank.tools(wait=0)
    close = bank.tool("close", writes="account:b")
    coordinator = make(bank.effects)
    with coordinator.saga("early"):
        get("a")
        hold(coordinator, "writer", (put, "a", 1), (close,), touches="account:c")
    run(coordinator, "late", (get, "b"), (get, "c"))
    coordinator.abort("writer")
    assert [coordinator.receipt(id).state for id in ("early", "late")] == ["committed"] * 2


@on_sqlite
def test_a_read_that_a_whole_aborted_saga_overlapped_aborts(make, bank):
    _, put = bank.tools()
    look = bank.tool("look", read_only=True, reads=A)
    coordinator = make(bank.effects)
    bank.before["look"] = lambda call: hold(coordinator, "writer", (put, "a", 1))
    bank.after["look"] = lambda call: coordinator.abort("writer") and None
    with pytest.raises(Aborted, match="backed out"):
        run(coordinator, None, (look,))


def test_a_discarded_branch_frees_its_resources_and_aborts_its_readers(make, bank):
    get, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    with coordinator.saga("speculator") as s:
        with s.branch("guess") as guess:
            put("a", 1)
        hold(coordinator, "reader", (get, "a"))
        with coordinator.saga("forgetful") as forgetful:
            with forgetful.branch("peek") as peek:
                get("a")
            peek.discard()
        guess.discard()
        run(coordinator, None, (get, "a"), (put, "a", 2))
    assert (coordinator.commit("reader").state, puts(bank)) == ("aborted", [1, 100, 2])


@on_sqlite
@pytest.mark.parametrize("read_again", [False, True])
def test_a_write_after_a_stale_read_aborts(make, bank, read_again):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    with suppress(Aborted), coordinator.saga() as s:
        balance = get("a").value
        run(coordinator, "quick", (put, "a", 50))
        put("a", (get("a").value if read_again else balance) + 1)
    assert puts(bank) == ([50, 51] if read_again else [50])
    assert read_again or "which saga 'quick' changed after get read it" in s.receipt.reason


@on_sqlite
def test_a_later_read_that_a_run_from_the_top_has_not_come_to_does_not_excuse_a_stale_one(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    with coordinator.saga("slow") as s:
        get("a")
        run(coordinator, "quick", (put, "a", 50))
        get("a")
        s.suspend(600)
    with pytest.raises(Aborted, match="would overwrite"), coordinator.saga("slow"):
        put("a", get("a").value + 1)
    assert puts(bank) == [50]


@on_sqlite
def test_a_read_goes_stale_while_its_saga_is_suspended(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "slow", (get, "a"))
    run(coordinator, "quick", (put, "a", 50))
    coordinator.recover()
    with pytest.raises(Aborted, match="would overwrite"), make(bank.effects).resume("slow"):
        put("a", 101)
    assert puts(bank) == [50]


def test_past_the_point_of_no_return_only_unfinished_operations_keep_their_resources(make, bank):
    _, put = bank.tools(wait=0)
    wire, ship = bank.tool("wire"), bank.tool("ship", writes="account:b", open_world=True)
    bank.before["ship"] = raises(Rejected("no van"), times=1)
    coordinator = make(bank.effects)
    with pytest.raises(Unsettled) as caught:
        run(coordinator, "order", (put, "a", 1), (wire,), (ship,))
    run(coordinator, None, (put, "a", 2))
    with pytest.raises(Busy, match="'order', which is committing"):
        run(coordinator, None, (put, "b", 2))
    coordinator.retry(caught.value.receipt.operations[-1].key, by="ops")
    recovered(coordinator, "order", "committed")
    run(coordinator, None, (put, "b", 3))
    assert bank.ledger == ["put a", "wire", "put a", "ship", "put b"]


@on_sqlite
def test_a_saga_whose_undo_is_stuck_keeps_its_resource(make, bank):
    _, put = bank.tools(wait=0)
    bank.before["undo put a"] = raises(Rejected("frozen"), times=1)
    coordinator = make(bank.effects)
    hold(coordinator, "stuck", (put, "a", 1))
    key = coordinator.abort("stuck").operations[0].key
    with pytest.raises(Busy, match="'stuck', which is aborting"):
        run(coordinator, None, (put, "a", 2))
    coordinator.retry(key, by="ops")
    recovered(coordinator, "stuck", "aborted")
    run(coordinator, None, (put, "a", 3))
    assert puts(bank) == [1, 100, 3]


def go_on(coordinator, id, *calls):
    with coordinator.resume(id) as s:
        for tool, *args in calls:
            tool(*args)
    return s.receipt.state


@pytest.mark.parametrize("last", [0, 2], ids=["the oldest closes it", "the youngest closes it"])
def test_a_deadlock_in_the_queues_aborts_its_youngest_saga(make, bank, last):
    _, put = bank.tools()
    coordinator, ids = make(bank.effects), ["old", "middle", "young"]
    for id, account in zip(ids, "abc", strict=True):
        hold(coordinator, id, (put, account, 1))
        began = coordinator._runtime.store.now()
        until(lambda began=began: coordinator._runtime.store.now() > began + 0.001)  # its clock can stand still
    ends = {}
    for n in sorted(range(3), key=lambda n: n == last):
        ends[ids[n]] = beside(go_on, make(bank.effects), ids[n], (put, "bca"[n], 2))
        if n != last:
            until_waiting(coordinator, ids[n], count=2)
    with pytest.raises(Aborted, match="'young' waits for 'old' waits for 'middle' waits for 'young'"):
        ends.pop("young").result(60)
    assert [end.result(60) for end in ends.values()] == ["committed"] * 2
    assert bank.ledger[3:] == ["undo put c", "put c", "put b"]


def test_a_deadlock_through_a_commit_dependency(make, bank):
    get, put = bank.tools()
    coordinator = make(bank.effects)
    hold(coordinator, "old", (put, "a", 1))
    young = beside(run, coordinator, "young", (put, "b", 2), (get, "a"))
    until_waiting(coordinator, "young", "await")
    assert go_on(coordinator, "old", (put, "b", 1)) == "committed"
    with pytest.raises(Aborted, match="deadlock: 'young' waits for 'old' waits for 'young'"):
        young.result(60)
    assert puts(bank) == [1, 2, 100, 1]


def test_a_deadlock_of_two_commits_is_found_by_workers(make, bank):
    get, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "old", (put, "a", 1))
    hold(coordinator, "young", (put, "b", 1), (get, "a"))
    hold(coordinator, "old", (get, "b"))
    assert [coordinator.commit(id).state for id in ("young", "old")] == ["open"] * 2
    assert "backed out" in recovered(coordinator, "old", "aborted").reason
    assert "deadlock" in recovered(coordinator, "young", "aborted").reason
    assert (bank.balance("a"), bank.balance("b")) == (100, 100)


@on_sqlite
@pytest.mark.parametrize("wait", ["to commit", "to join"])
def test_a_deadlock_through_a_business_key(make, bank, wait):
    _, put = bank.tools()
    pay = bank.tool("pay", key="order-1", writes="account:b" if wait == "to join" else None, undo=True)
    coordinator = make(bank.effects)
    hold(coordinator, "old", (put, "a", 1))
    hold(coordinator, "young", (put, "b", 2))
    old = beside(go_on, coordinator, "old", (pay,), (put, "b", 1))
    until_waiting(coordinator, "old", count=2)
    with pytest.raises(Aborted, match="deadlock: 'young' waits for 'old' waits for 'young'"):
        go_on(coordinator, "young", (pay,))
    assert old.result(60) == "committed"
    assert (bank.ledger.count("pay"), bank.ledger.count("undo pay"), puts(bank)) == (1, 0, [1, 2, 100, 1])


@on_sqlite
def test_a_deadlock_through_a_joined_call_that_its_owner_has_left_open(make, bank):
    _, put = bank.tools()
    brief, patient = (bank.tool("pay", key="order-1", undo=True, probe=True, wait=it) for it in (0, 30))
    bank.after["pay"] = lambda call: Pending()
    one, other = make([put, brief], background=True), make([put, patient])
    hold(one, "old", (put, "a", 1))
    hold(other, "young", (put, "b", 2))

    def old():
        with one.resume("old") as s:
            with suppress(Unresolved):
                brief()
            put("b", 1)
            s.commit_later(600)

    bank.before["probe pay"] = lambda call: Pending()
    waiting = beside(old)
    until_waiting(one, "old", count=2)
    with pytest.raises(Aborted, match="deadlock: 'young' waits for 'old' waits for 'young'"):
        go_on(other, "young", (patient,))
    del bank.before["probe pay"]
    waiting.result(60)
    recovered(one, "old", "committed")
    assert (bank.ledger.count("pay"), puts(bank)) == (1, [1, 2, 100, 1])


@on_sqlite
def test_a_wait_for_a_business_key_that_is_over_makes_no_deadlock(make, bank):
    _, put = bank.tools()
    pay = bank.tool("pay", key="order-1", writes="account:{data}", undo=True)
    brief = bank.tool("brief", writes=A, undo=True, wait=0)
    coordinator, paid, gave_up = make(bank.effects), threading.Event(), threading.Event()
    hold(coordinator, "bystander", (put, "c", 0))
    hold(coordinator, "old", (put, "a", 1))

    def old():
        with coordinator.resume("old"):
            pay("a")
            paid.set()
            assert gave_up.wait(30)

    async def young():
        async with coordinator.saga("young") as s:
            paying = asyncio.create_task(s.acall(pay, "c"))
            await asyncio.to_thread(until_waiting, coordinator, "young")
            ended = beside(old)
            await asyncio.to_thread(until_waiting, coordinator, "old", "await")
            paying.cancel()
            await soon(paid.is_set)
            with pytest.raises(Busy):
                await s.acall(brief)
            gave_up.set()
            await s.acall(put, "a", 2)
        ended.result(60)

    asyncio.run(young())
    coordinator.commit("bystander")
    assert (bank.ledger.count("pay"), puts(bank)) == (1, [0, 1, 2])


@on_sqlite
@pytest.mark.parametrize("ends", ["busy", "cancelled"])
def test_a_wait_for_a_touched_resource_that_is_over_makes_no_deadlock(make, bank, ends):
    _, put = bank.tools()
    brief = bank.tool("brief", writes="account:{data}", undo=True, wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "old", (put, "a", 1))
    hold(coordinator, "middle", (put, "c", 1))

    async def main():
        async with coordinator.saga("young", touches=[A, "account:b"]) as s:
            waiting = asyncio.create_task(s.acall(brief, "a") if ends == "busy" else s.acall(put, "a", 2))
            if ends == "cancelled":
                await asyncio.to_thread(until_waiting, coordinator, "young")
                waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)
            await soon(
                lambda: not rows(coordinator, lock_queue.lock_rows.c.waiting, lock_queue.lock_rows.c.ticket == 2)
            )
            old = beside(go_on, coordinator, "old", (put, "b", 1))
            await asyncio.to_thread(until_waiting, coordinator, "old", "write", 2)
            with pytest.raises(Busy):
                await s.acall(brief, "c")
        assert old.result(60) == "committed"

    asyncio.run(main())
    assert coordinator.commit("middle").state == coordinator.receipt("young").state == "committed"


def killed(url, bank, when):
    def die(*args):
        os.kill(os.getpid(), signal.SIGKILL)

    _, put = bank.tools()
    if when == "writing":
        bank.after["put a"] = die
    setattr(lock_queue, "leave" if when == "letting go" else "front", die)
    run(Coordinator(url, bank.effects, lease=1, background=False), "dead", (put, "a", 1), resume_within=0)


@pytest.mark.parametrize(
    ("when", "expected"), [("writing", [1, 100, 101]), ("letting go", [1, 2]), ("waiting", [7, 8])]
)
def test_the_place_of_a_killed_process_is_freed_once_its_saga_is_recovered(make, url, bank, when, expected):
    get, put = bank.tools()
    coordinator = make(bank.effects, background=True)
    with Children() as children, coordinator.saga():
        if when == "waiting":
            put("a", 7)
        elif when == "letting go":
            get("a")  # a reader must be told, so that the locks outlast the last write
        assert children.run(killed, url, bank, when) == -signal.SIGKILL
    with coordinator.saga(touches=A):
        put("a", get("a").value + 1)
    assert puts(bank) == expected


def test_what_was_enqueued_waits_for_a_busy_resource_and_keeps_its_place(make, url, bank):
    _, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 1))
    engine = create_engine(make_url(url.replace("postgresql://", "postgresql+psycopg://")))
    with engine.begin() as connection:
        id = coordinator.enqueue(connection, put, "a", 2).id
    engine.dispose()
    coordinator.recover()
    assert (coordinator.receipt(id).state, puts(bank)) == ("open", [1])
    coordinator.abort("holder")
    with pytest.raises(Busy, match=id):
        run(coordinator, None, (put, "a", 3))
    recovered(coordinator, id, "committed")
    assert puts(bank) == [1, 100, 2]


def test_an_enqueued_call_that_was_refused_frees_its_resource_and_queues_again_for_a_retry(make, url, bank):
    _, put = bank.tools(wait=0)
    coordinator = make(bank.effects)
    bank.before["put a"] = raises(Rejected("not today"))
    engine = create_engine(make_url(url.replace("postgresql://", "postgresql+psycopg://")))
    with engine.begin() as connection:
        id = coordinator.enqueue(connection, put, "a", 1).id
    engine.dispose()
    coordinator.recover()
    bank.before.clear()
    hold(coordinator, "holder", (put, "a", 2))
    coordinator.retry(coordinator.receipt(id).operations[0].key, by="ops", why="it is open again")
    coordinator.recover()
    assert puts(bank) == [2]
    coordinator.commit("holder")
    recovered(coordinator, id, "committed")
    assert puts(bank) == [2, 1]


def test_a_saga_that_meets_no_other_asks_nothing_beyond_its_journal(make, bank):
    _, put = bank.tools()
    tools = [bank.tool("look", read_only=True), bank.tool("book", undo=True), bank.tool("mail", open_world=True)]
    coordinator, checkouts = make(bank.effects), []
    run(coordinator, None)
    # The journal's writer has a connection of its own, so any other statement needs one from the pool.
    event.listen(coordinator._runtime.store.engines[0].pool, "checkout", lambda *args: checkouts.append(args))
    with coordinator.saga() as s:
        for name in ("lost", "kept"):
            with s.branch(name):
                for tool in tools:
                    tool()
        s.branch("lost").discard()
    run(coordinator, None, (put, "a", 1), (put, "a", 2), touches=A)
    run(coordinator, None, (put, "a", 3), (put, "b", 4))
    assert len(checkouts) == 0
    hold(coordinator, "holder", touches=A)
    run(coordinator, None, touches=A)
    assert len(checkouts) > 0
    coordinator.commit("holder")


def test_a_former_owner_can_neither_take_places_nor_give_them_up(make, url, bank):
    coordinator = make()
    hold(coordinator, "trip", touches=A)
    store = coordinator._runtime.store
    with coordinator.resume("trip"):
        now = store.load("trip")
        assert lock_queue.join(store, now.uid, now.epoch - 1, [("other", "write")], False) is None
        lock_queue.leave(store, now.uid, now.epoch - 1, [], {})
        assert rows(coordinator) == 1
    assert lock_queue.join(store, now.uid, now.epoch, [("other", "write")], False) is None


def test_tickets_are_unique_whatever_the_schema_and_the_default_isolation(postgres_url, bank):
    store = open_store(postgres_url)
    with store.connection() as connection:
        name = make_url(postgres_url).database
        connection.exec_driver_sql(f"ALTER DATABASE \"{name}\" SET default_transaction_isolation = 'repeatable read'")
    store.close()
    get, put = bank.tools()
    add = bank.tool("add", writes=A, commutes="it's 100%s; \\", undo=True)

    def increment():
        for _ in range(5):
            with coordinator.saga(touches=A):
                put("a", get("a").value + 1)

    with Coordinator(postgres_url, bank.effects, schema="Our 100% 'sagas'", background=False) as coordinator:
        run(coordinator, None, (add,))
        for done in [beside(increment) for _ in range(6)]:
            done.result(60)
        assert (bank.balance("a"), rows(coordinator)) == (130, 0)


def test_places_are_taken_and_given_up_through_lost_connections(postgres_url, bank, caplog):
    _, put = bank.tools()
    store = open_store(postgres_url)

    def cut():
        with store.connection() as connection:
            connection.exec_driver_sql(
                "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
                " WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
            )

    with Coordinator(postgres_url, bank.effects, background=False) as coordinator:
        with coordinator.saga():
            cut()
            put("a", 1)
            cut()
        assert (puts(bank), rows(coordinator), caplog.text) == ([1], 0, "")
    store.close()


def late_named(bank, **options):
    """`credit` writes the account that `find`, which is staged, will return."""

    @effect(idempotent=True, stageable=True)
    def find() -> str:
        return "a"

    @find.compensate(idempotent=True)
    def forget(call, result: str) -> None: ...

    @effect(writes="account:{account}", wait=0, **{"retry": Retry(10_000, 0.02, 0.02), **options})
    def credit(call, account: str) -> None:
        bank.serve(f"put {account}", call, bank.balance(account) + 1)

    bank.effects += [find, credit]
    return find, credit


@pytest.mark.parametrize("transactional", [False, True])
def test_a_resource_that_is_named_from_a_ref_waits_for_its_turn_at_release(make, bank, transactional):
    (_, put), (find, credit) = bank.tools(), late_named(bank, transactional=transactional)
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 7))
    with pytest.raises(Unsettled), coordinator.saga("late"):
        credit(find())
    assert "account:a is held by saga 'holder'" in coordinator.receipt("late").operations[1].reason
    coordinator.abort("holder")
    recovered(coordinator, "late", "committed")
    assert puts(bank) == [7, 100, 101]


@on_sqlite
@pytest.mark.parametrize("older", ["open", "late"])
def test_a_deadlock_with_a_release_aborts_the_saga_that_is_open(make, bank, older):
    (_, put), (find, credit) = bank.tools(), late_named(bank)
    coordinator = make(bank.effects)
    hold(coordinator, older)
    hold(coordinator, "open", (put, "a", 7))
    with pytest.raises(Unsettled), coordinator.resume("late"):
        put("b", 1)
        credit(find())
    with pytest.raises(Aborted, match="deadlock: 'open' waits for 'late' waits for 'open'"):
        go_on(coordinator, "open", (put, "b", 2))
    recovered(coordinator, "late", "committed")
    assert (bank.balance("a"), bank.balance("b")) == (101, 1)


@on_sqlite
def test_a_release_does_not_overwrite_what_changed_after_its_saga_read_it(make, bank):
    (get, put), (find, credit) = bank.tools(), late_named(bank)
    coordinator = make(bank.effects)
    hold(coordinator, "late", (get, "a"))
    run(coordinator, "other", (put, "a", 7))
    with pytest.raises(Aborted, match="would overwrite account:a"), coordinator.resume("late"):
        credit(find())
    assert puts(bank) == [7]


def restoring(bank, name, **options):
    """An effect that sets account a, whose undo restores a snapshot."""

    @effect(name=name, wait=0, **options)
    def put(call, balance: int) -> None:
        bank.serve("put a", call, balance)

    put.snapshot(lambda call: bank.balance("a"))
    put.compensate(lambda call, result: bank.serve("undo put a", call, call.before))
    bank.effects.append(put)
    return put


@pytest.mark.parametrize("same_effect", [True, False])
def test_snapshots_that_name_no_resource_take_turns(make, bank, same_effect):
    put, other = restoring(bank, "put"), restoring(bank, "other")
    coordinator, second = make(bank.effects), put if same_effect else other
    hold(coordinator, "first", (put, 1))
    with pytest.raises(Busy, match=r"held by saga 'first'.*name what it changes with writes="):
        run(coordinator, None, (second, 2))
    coordinator.abort("first")
    run(coordinator, None, (second, 2), (put, 3))
    assert puts(bank) == [1, 100, 2, 3]


@on_sqlite
def test_a_late_success_does_not_restore_its_snapshot_over_later_work(make, bank):
    put = restoring(bank, "put", writes=A)
    bank.before["put a"] = raises(Rejected("timed out"), times=1)
    coordinator = make(bank.effects)
    with pytest.raises(Rejected) as failed:
        run(coordinator, "late", (put, 1))
    run(coordinator, None, (put, 2))
    coordinator.report(key := failed.value.operation.key, None)
    coordinator.recover()
    assert "could erase" in str(coordinator.receipt("late").operations[0].reason)
    assert puts(bank) == [2]
    coordinator.retry(f"{key}-undo", by="ops")
    until(lambda: puts(bank) == [2, 100], step=coordinator.recover)


@on_sqlite
def test_a_conditional_write_is_not_sent_without_the_read_that_it_depends_on(make, bank):
    look = bank.tool("look", read_only=True, reads=A, record=False)

    @effect(writes=A)
    def put(call) -> None:
        bank.serve("put a", call, call.last_read)

    coordinator = make([look, put])
    run(coordinator, None, (look,), (put,))
    hold(coordinator, "resumed", (look,), (put,))
    assert "Read it again" in coordinator.commit("resumed").reason
    assert puts(bank) == [{"id": "look-id"}]


@on_sqlite
def test_a_resource_that_is_named_from_a_ref_is_locked_though_an_approver_saw_it_first(make, bank):
    (_, put), find = bank.tools(), bank.tool("find", stageable=False, wait=0)
    credit = bank.tool("credit", writes="account:{data}", approval=True, wait=0, retry=Retry(10_000, 0.02, 0.02))
    bank.before["find"] = lambda call: Pending()
    coordinator = make(bank.effects)
    hold(coordinator, "holder", (put, "a", 7))
    with coordinator.saga("late") as s:
        found = s.start(find)
        key = credit(found.ref("id")).key
        s.commit_later(600)
    coordinator.report(found.key, {"id": "a"})
    coordinator.recover()
    coordinator.approve(key, by="manager")
    coordinator.recover()
    assert "credit" not in bank.requests
    coordinator.commit("holder")
    recovered(coordinator, "late", "committed")


@pytest.mark.parametrize("shared", [{"writes": "room:{room}"}, {"key": "{room}"}])
def test_a_call_does_not_wait_for_a_saga_that_waits_for_a_person(make, shared):
    booked = []

    @effect(wait=3600, **shared)
    def book(room: int) -> None:
        booked.append(room)

    @book.compensate
    def cancel(call, result) -> None:
        raise Rejected("the desk is closed")

    coordinator = make([book])
    hold(coordinator, "stuck", (book, 7))
    coordinator.abort("stuck")
    with pytest.raises(Busy, match=r"held by saga 'stuck', which is aborting and needs a person.*saga attention"):
        run(coordinator, "next", (book, 7))
    coordinator.waive(coordinator.receipt("stuck").operations[0].key, by="desk", why="cancelled by hand")
    recovered(coordinator, "stuck", "aborted")
    assert booked == [7]
