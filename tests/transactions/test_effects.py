"""A transactional effect's SQL lands whole and once, or not at all, whatever its function does."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import event, exc, text
from sqlalchemy.orm import Session

from saga import Aborted, Call, Coordinator, NotSent, Pending, Rejected
from tests.settling.world import Dropped, on_sqlite, raises, until
from tests.stores.servers import on_postgres

from .models import Counter, everywhere
from .shop import BUMP, INSERT, each_tool, run


@each_tool
@pytest.mark.parametrize("async_caller", [False, True], ids=["sync caller", "async caller"])
def test_it_commits_or_is_rejected_and_undone(make, shop, is_async, async_caller):
    add = shop.tool(is_async=is_async, undo=True)
    shop.after["bad"] = raises(ValueError("no stock"))
    coordinator = make(shop.effects)
    assert run(coordinator.saga(), [(add, "a"), (add, "a")], async_caller).state == "committed"
    with pytest.raises(Rejected, match="no stock") as caught:
        run(coordinator.saga("second"), [(add, "b"), (add, "bad")], async_caller)
    assert isinstance(caught.value.__cause__, ValueError)
    assert shop.entries == ["a", "a", "b", "undo b"]
    assert shop.runs.count("bad") == 1
    assert [op.state for op in coordinator.receipt("second").operations] == ["compensated", "failed"]


def test_a_run_from_the_top_replays_it(make, shop):
    add = shop.tool(undo=True)
    for _ in range(2):
        with make(shop.effects).saga("order"):
            assert add("a").value == "a"
    assert shop.entries == ["a"]


@on_sqlite
@pytest.mark.parametrize("reply", [Pending("job"), "not a number"])
def test_a_reply_that_is_not_a_result_rolls_back(make, shop, reply):
    @shop.declare(stageable=False)
    def add(call: Call) -> int:
        shop.write(call.connection, "a")
        return reply

    with pytest.raises(Rejected):
        run(make(shop.effects).saga(), [(add,)])
    assert shop.entries == []


def test_not_sent_rolls_back_and_is_tried_again(make, shop):
    add = shop.tool(undo=True)
    shop.after["a"] = raises(NotSent("later"), times=2)
    run(make(shop.effects).saga(), [(add, "a")])
    assert (shop.runs, shop.entries) == (["a"] * 3, ["a"])


def swallowing(*steps):
    def hook(connection):
        for step in steps:
            with suppress(Exception):
                connection.exec_driver_sql(step) if isinstance(step, str) else step(connection)

    return hook


MORE = "INSERT INTO entries VALUES ('more')"


def test_a_swallowed_error_that_ended_the_transaction_is_rejected(make, shop, url):
    add = shop.tool(undo=True)
    fatal = f"INSERT {'OR ROLLBACK' * url.startswith('sqlite')} INTO counters VALUES (1, 0)"
    shop.after = {"a": swallowing(fatal), "b": swallowing(fatal, MORE)}
    with make(shop.effects).saga():
        for name in shop.after:
            with pytest.raises(Rejected, match="begin_nested"):
                add(name)
    assert shop.entries == []


def test_an_error_inside_a_savepoint_can_be_handled(make, shop):
    def tolerate(connection):
        with suppress(exc.IntegrityError), connection.begin_nested():
            connection.exec_driver_sql(MORE)
            connection.exec_driver_sql("INSERT INTO counters VALUES (1, 0)")

    add, shop.after["a"] = shop.tool(), tolerate
    run(make(shop.effects).saga(), [(add, "a")])
    assert shop.entries == ["a"]


ENDINGS = {
    "commit": lambda connection: connection.commit(),
    "rollback": lambda connection: connection.rollback(),
    "close": lambda connection: connection.close(),
    "COMMIT": lambda connection: connection.execute(text(" commit;")),
    "a script": lambda connection: connection.exec_driver_sql(f"{MORE}; COMMIT;"),
    "inside a script": lambda connection: connection.exec_driver_sql(f"BEGIN; {MORE}; COMMIT; {MORE}"),
    "after a comment": lambda connection: connection.exec_driver_sql("-- done\nCOMMIT AND CHAIN"),
    "ROLLBACK": lambda connection: connection.execute(text("ROLLBACK")),
    "the driver's commit": lambda connection: connection.connection.commit(),
    "the driver's rollback": lambda connection: connection.connection.rollback(),
}


def test_a_tool_cannot_end_the_transaction_itself(make, shop):
    add = shop.tool(undo=True)
    with make(shop.effects).saga():
        for name, ending in ENDINGS.items():
            shop.after[name] = ending
            with pytest.raises(Rejected):
                add(name)
            assert shop.entries == []
        add("fine")
    assert shop.entries == ["fine"]


def test_nor_can_it_by_ignoring_the_refusal(make, shop):
    add, confirmed = shop.tool(undo=True), []
    with make(shop.effects).saga():
        for name, ending in ENDINGS.items():
            shop.after[name] = swallowing(ending, MORE, MORE)
            with suppress(Rejected):
                confirmed += [add(name).value, "more", "more"]
            assert shop.entries == sorted(confirmed), name


@on_postgres
def test_a_deferred_constraint_rejects_it(make, shop):
    shop.sql("CREATE TABLE lines (counter int REFERENCES counters DEFERRABLE INITIALLY DEFERRED)")
    add = shop.tool(undo=True)
    shop.after["a"] = lambda connection: connection.exec_driver_sql("INSERT INTO lines VALUES (9)")
    with make(shop.effects).saga():
        with pytest.raises(Rejected, match="foreign key"):
            add("a")
        add("b")
    assert (shop.runs, shop.entries) == (["a", "b"], ["b"])


@on_sqlite
def test_a_deferred_constraint_on_the_applications_engine_rejects_it(shop):
    event.listen(shop.engine, "connect", lambda driver, _: driver.execute("PRAGMA foreign_keys = ON"))
    shop.sql("CREATE TABLE lines (counter int REFERENCES counters DEFERRABLE INITIALLY DEFERRED)")
    add = shop.tool(undo=True)
    shop.after["a"] = lambda connection: connection.exec_driver_sql("INSERT INTO lines VALUES (9)")
    with Coordinator(shop.engine, shop.effects, background=False) as coordinator, coordinator.saga():
        with pytest.raises(Rejected, match="FOREIGN KEY"):
            add("a")
        add("b")
    assert shop.entries == ["b"]


@on_postgres
def test_a_deferred_check_that_waits_does_not_hold_up_the_journal(make, shop):
    shop.sql("CREATE TABLE lines (counter int REFERENCES counters DEFERRABLE INITIALLY DEFERRED)")
    add = shop.tool(undo=True)
    shop.after["a"] = lambda connection: connection.exec_driver_sql("INSERT INTO lines VALUES (1)")
    with ThreadPoolExecutor() as pool, shop.engine.connect() as other:
        other.exec_driver_sql("SELECT FROM counters FOR UPDATE")
        done = pool.submit(run, make(shop.effects).saga(), [(add, "a")])
        until(lambda: shop.sessions("wait_event_type = 'Lock'"))
        assert shop.sql("SET lock_timeout = '2s'", "SELECT state FROM saga_sagas FOR UPDATE") == ["open"]
    assert (done.result().state, shop.entries) == ("committed", ["a"])


@on_postgres
@pytest.mark.parametrize("raw", [False, True], ids=["SQLAlchemy", "the driver"])
def test_a_deadlock_is_tried_again(make, shop, raw):
    both = threading.Barrier(2, timeout=30)

    @shop.declare()
    def swap(call: Call, first: int, second: int) -> None:
        shop.write(call.connection, f"{first}")
        call.connection.execute(BUMP, {"id": first})
        if call.attempt == 1:
            both.wait()
        execute = call.connection.connection.execute if raw else call.connection.exec_driver_sql
        execute("UPDATE counters SET n = n + 1 WHERE id = %s", (second,))

    coordinator = make(shop.effects)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda ids: run(coordinator.saga(), [(swap, *ids)]), [(1, 2), (2, 1)]))
    assert len(shop.runs) > 2
    assert (shop.entries, shop.counters) == (["1", "2"], [2, 2])


@on_postgres
def test_async_tools_that_wait_for_a_lock_do_not_starve_its_holder(make, shop):
    @shop.declare()
    async def bump(call: Call) -> None:
        await call.connection.exec_driver_sql("SET LOCAL lock_timeout = '5s'")
        await call.connection.execute(BUMP, {"id": 1})
        if not shop.runs:
            while len(shop.sessions("wait_event_type = 'Lock'")) < 2:
                await asyncio.sleep(0.01)
        await call.connection.run_sync(shop.write, f"attempt {call.attempt}")

    async def one(coordinator):
        async with coordinator.saga():
            await bump()

    async def main(coordinator):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        await asyncio.gather(*(one(coordinator) for _ in range(3)))

    asyncio.run(main(make(shop.effects)))
    assert shop.entries == ["attempt 1"] * 3


@everywhere
@pytest.mark.parametrize("end", [Session.commit, Session.flush])
def test_an_orm_session_joins_the_transaction(make, shop, backout, end):
    @shop.declare(stageable=False)
    def create(call: Call, id: int, fail: bool = False) -> None:
        with Session(call.connection) as session:
            session.add(Counter(id=id, n=id))
            end(session)
        if fail:
            raise ValueError("after the session's commit")

    with make(shop.effects).saga(backout=backout):
        create(3)
        for arguments in ((4, True), (1,)):
            with pytest.raises(Rejected, match=r"after the session|(?i:unique)"):
                create(*arguments)
        create(5)
    assert shop.counters == [0, 0, 3, 5]


@on_sqlite
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_statement_that_is_not_awaited_is_rejected(make, shop):
    @shop.declare()
    async def add(call: Call) -> None:
        await call.connection.execute(INSERT, {"name": "first"})
        call.connection.execute(INSERT, {"name": "forgotten"}).close()

    with pytest.raises(Aborted) as caught:
        run(make(shop.effects).saga(), [(add,)])
    assert "not awaited" in caught.value.receipt.reason
    assert shop.entries == []


def test_a_connection_kept_past_its_call_writes_nothing(make, shop):
    kept, add = [], shop.tool()
    shop.after["a"] = kept.append
    run(make(shop.effects).saga(), [(add, "a")])
    with pytest.raises(exc.ResourceClosedError):
        shop.write(kept[0], "late")
    assert shop.entries == ["a"]


def test_a_tool_may_be_slower_than_the_lease(make, shop):
    add = shop.tool(undo=True)
    shop.after["a"] = lambda _: time.sleep(1.4)
    assert run(make(shop.effects, lease=1).saga(), [(add, "a")]).state == "committed"
    assert shop.entries == ["a"]


@on_postgres
def test_a_statement_may_be_silent_for_longer_than_the_journals(make, shop, monkeypatch):
    add = shop.tool(undo=True)
    shop.after["a"] = lambda connection: connection.exec_driver_sql("SELECT pg_sleep(1.2)")
    with make(shop.effects).saga():
        add("first")
        with monkeypatch.context() as patch:
            patch.setattr("saga.stores.sockets.SILENCE", 0.7)
            add("a")
    assert shop.runs == ["first", "a"]


def test_snapshot_undo_and_confirm_run_in_transactions(make, shop):
    @shop.declare()
    def hold(call: Call, n: int) -> int:
        call.connection.execute(text("UPDATE counters SET n = :n WHERE id = 1"), {"n": n})
        return n

    @hold.snapshot
    async def before(call: Call) -> int:
        return await call.connection.scalar(text("SELECT n FROM counters WHERE id = 1"))

    @hold.compensate
    async def restore(call: Call, result: int) -> None:
        await call.connection.execute(text("UPDATE counters SET n = :n WHERE id = 1"), {"n": call.before})

    @hold.confirm
    def finalize(call: Call, result: int) -> None:
        shop.write(call.connection, f"confirm {result}")

    shop.after["confirm 7"] = raises(NotSent("later"), times=1)
    run(make(shop.effects).saga(), [(hold, 7)])
    with make(shop.effects).saga("second") as s:
        hold(8), hold(9)
        s.suspend(60)
    assert shop.counters == [9, 0]
    assert make(shop.effects).abort("second").state == "aborted"
    assert (shop.counters, shop.entries) == ([7, 0], ["confirm 7"])


def test_an_undo_that_fails_is_rolled_back_and_flagged(make, shop):
    add = shop.tool(undo=True)
    shop.after["undo a"] = raises(ValueError("frozen"), times=1)
    coordinator = make(shop.effects)
    with pytest.raises(Dropped), coordinator.saga("order") as s:
        key = add("a").key
        raise Dropped
    assert (s.receipt.state, s.receipt.needs_attention, shop.entries) == ("aborting", True, ["a"])
    coordinator.retry(key, by="operator")
    coordinator.recover()
    assert (coordinator.receipt("order").state, shop.entries) == ("aborted", ["a", "undo a"])


def test_previews_and_reads_leave_nothing(make, shop):
    add = shop.tool()
    add.preview(lambda call: shop.write(call.connection, f"preview {call.args['name']}"))
    read = shop.tool("read", read_only=True)
    shop.after["preview bad"] = raises(Rejected("no stock"))
    with make(shop.effects).saga():
        assert (add("a").preview, read("read").value) == ("preview a", "read")
        with pytest.raises(Rejected, match="no stock"):
            add("bad")
        assert shop.entries == []
    assert shop.entries == ["a"]


@on_postgres
@pytest.mark.parametrize("schema", [None, "Our % journal"])
def test_the_journals_schema_and_the_tools_are_apart(make, shop, schema):
    shop.sql("CREATE SCHEMA tenant", "CREATE TABLE tenant.counters (LIKE counters)")

    @shop.declare()
    def create(call: Call) -> None:
        call.connection.execute(Counter.__table__.insert().values(id=3, n=3))
        call.connection.execution_options(schema_translate_map={None: "tenant"})
        call.connection.execute(Counter.__table__.insert().values(id=4, n=4))

    run(make(shop.effects, schema=schema).saga(), [(create,)])
    assert (shop.counters, shop.sql("SELECT n FROM tenant.counters")) == ([0, 0, 3], [4])


@on_postgres
def test_closing_the_coordinator_closes_the_tools_connections(make, shop):
    add = shop.tool()
    with make(shop.effects) as coordinator:
        run(coordinator.saga(), [(add, "a")])
    until(lambda: not shop.sessions("pid <> pg_backend_pid() AND backend_type = 'client backend'"), 10)
