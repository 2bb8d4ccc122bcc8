"""What is enqueued in the application's transaction is sent if and only if that commits."""

import asyncio
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine, exc, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from saga import Call, Conflict, InvalidCall, NotSent, Rejected, Retry, StoreError, Unsettled
from tests.settling.world import Dropped, on_sqlite, raises, recovered, until
from tests.stores.servers import on_postgres

from .shop import driven_by, run

SYNC = ["Connection", "Session", "scoped_session"]
ASYNC = ["AsyncConnection", "AsyncSession"]
KINDS = [
    *(("sqlite", "pysqlite", kind) for kind in SYNC),
    *(("sqlite", "aiosqlite", kind) for kind in ASYNC),
    *(("postgres", "psycopg", kind) for kind in (*SYNC, *ASYNC, "psycopg", "async psycopg")),
    *(("postgres", "asyncpg", kind) for kind in ASYNC),
]


async def done(value):
    return await value if inspect.isawaitable(value) else value


@asynccontextmanager
async def connected(url, driver, kind):
    if "psycopg" in kind:
        connect = psycopg.connect if kind == "psycopg" else psycopg.AsyncConnection.connect
        connection = connect(url, row_factory=dict_row)
    else:
        create = create_async_engine if kind in ASYNC else create_engine
        engine = create(driven_by(url, driver, driver), poolclass=NullPool)
        sessions = {"Session": Session, "AsyncSession": AsyncSession}
        sessions["scoped_session"] = lambda engine: scoped_session(sessionmaker(engine))
        connection = sessions[kind](engine) if kind in sessions else engine.connect()
    connection = await done(connection)
    try:
        yield connection
    finally:
        await done(connection.close())


def sent(world):
    return sorted(row["data"] for row in world.rows("landed"))


@pytest.mark.parametrize(("url", "driver", "kind"), KINDS, indirect=["url"])
def test_on_every_kind_of_connection_from_an_empty_database(make, shop, world, url, driver, kind):
    mail = world.tool("mail")
    coordinator = make([mail], schema="Our % journal" if url.startswith("postgres") and kind != "Session" else None)

    async def main():
        async with connected(url, driver, kind) as connection:
            for name, end in (("dropped", connection.rollback), ("100% kept", connection.commit)):
                sql = f"INSERT INTO entries VALUES ('{name[-4:]}')"
                await done(connection.execute(sql if "psycopg" in kind else text(sql)))
                receipt = await done(coordinator.saga("order").enqueue(connection, mail, name))
                assert [op.state for op in receipt.operations] == ["staged"]
                with pytest.raises(Conflict, match="can go on"):
                    await done(coordinator.saga("order").enqueue(connection, mail, "again"))
                await done(end())

    asyncio.run(main())
    assert world.requests == []
    assert coordinator.recover() == 1
    assert (shop.entries, sent(world), coordinator.receipt("order").state) == (["kept"], ["100% kept"], "committed")


@on_postgres
def test_in_a_psycopg_pipeline(make, world, url):
    mail = world.tool("mail")
    coordinator = make([mail])

    async def main():
        async with await psycopg.AsyncConnection.connect(url) as connection, connection.pipeline():
            await coordinator.enqueue(connection, mail, "async")

    asyncio.run(main())
    with psycopg.connect(url) as connection, connection.pipeline():
        coordinator.saga("order").enqueue(connection, mail, "sync")
        with pytest.raises(Conflict):
            coordinator.saga("order").enqueue(connection, mail, "again")
    assert (coordinator.recover(), sent(world)) == (2, ["async", "sync"])


def test_a_savepoint_that_rolls_back_takes_it_along(make, shop, world):
    mail = world.tool("mail")
    coordinator = make([mail])
    with Session(shop.engine) as session, session.begin():
        shop.write(session, "a")
        for name in ("dropped", "kept"):
            with suppress(Dropped), session.begin_nested():
                coordinator.enqueue(session, mail, name)
                if name == "dropped":
                    raise Dropped
    coordinator.recover()
    assert sent(world) == ["kept"]


@pytest.mark.parametrize(
    ("url", "backout"),
    [("sqlite", "compensate"), ("postgres", "compensate"), ("postgres", "physical")],
    indirect=["url"],
)
def test_inside_a_transactional_effect(make, shop, world, backout):
    mail = world.tool("mail")

    @shop.declare(stageable=False)
    async def notify(call: Call, name: str) -> None:
        await coordinator.enqueue(call.connection, mail, name)

    add = shop.tool(stageable=False)
    shop.after["a"] = lambda connection: coordinator.enqueue(connection, mail, "a")
    shop.after["bad"] = lambda connection: (coordinator.enqueue(connection, mail, "bad"), 1 / 0)
    coordinator = make([mail, *shop.effects])
    with coordinator.saga(backout=backout) as s:
        add("a"), s.call(notify, "b")
        with pytest.raises(Rejected):
            add("bad")
    coordinator.recover()
    assert sent(world) == ["a", "b"]


def test_workers_find_it_and_give_it_its_sagas_scope_and_context(make, shop, world):
    mail, seen = world.tool("mail"), []
    world.before["mail"] = lambda call: seen.append((call.saga_id, call.deps, call.context))
    make([mail], background=True, lease=1, deps=lambda scope, actor: (scope, actor))
    with shop.engine.begin() as connection:
        make([mail]).saga("order", scope="acme", actor="ann", context={"n": 1}).enqueue(connection, mail)
    assert until(lambda: seen) == [("order", ("acme", "ann"), {"n": 1})]


@on_postgres
def test_row_2_commits_before_row_1_and_a_third_rolls_back(make, shop, world):
    mail = world.tool("mail")
    coordinator = make([mail])
    with shop.engine.connect() as first, shop.engine.connect() as second, shop.engine.connect() as third:
        for n, connection in enumerate((first, second, third), 1):
            coordinator.enqueue(connection, mail, n)
        second.commit()
        coordinator.recover()
        assert sent(world) == [2]
        third.rollback()
        first.commit()
    coordinator.recover()
    assert sent(world) == [1, 2]


@pytest.mark.parametrize("error", [Rejected("no such address"), NotSent("down")], ids=["rejected", "never sent"])
def test_one_that_always_fails_is_flagged_and_holds_up_no_other(make, shop, world, error):
    mail = world.tool("mail", retry=Retry(attempts=2, backoff=0.001))
    world.before["mail"] = lambda call: raises(error)(call) if call.args["data"] == 0 else None
    coordinator = make([mail])
    with shop.engine.begin() as connection:
        bad, *_ = [coordinator.enqueue(connection, mail, n) for n in range(51)]
    receipt = recovered(coordinator, bad.id, "flagged")
    assert sent(world) == list(range(1, 51))
    assert (receipt.state, receipt.operations[0].args) == ("committing", {"data": 0})
    del world.before["mail"]
    coordinator.retry(receipt.operations[0].key, by="operator")
    recovered(coordinator, bad.id, "committed")
    assert sent(world) == list(range(51))


@on_sqlite
def test_nothing_behind_a_failing_release_in_its_saga_overtakes_it(make, world):
    first, failing, behind = world.tool("first"), world.tool("failing"), world.tool("behind")
    world.before["failing"] = raises(Rejected("no"))
    coordinator = make(world.effects)
    with pytest.raises(Unsettled), coordinator.saga():
        first(), behind(failing())
    coordinator.recover()
    assert world.ledger == ["first"]


def test_an_enqueued_transactional_effect_and_a_hold(make, shop, world):
    add, hotel = shop.tool(undo=True), world.tool("hotel", undo=True, confirm=True)
    coordinator = make([add, hotel])
    with shop.engine.begin() as connection:
        coordinator.enqueue(connection, add, "a"), coordinator.enqueue(connection, hotel)
    coordinator.recover()
    assert (shop.entries, world.ledger) == (["a"], ["hotel", "confirm hotel"])


def test_a_business_key_sends_it_once_and_flags_other_arguments(make, shop, world):
    mail = world.tool("mail", key="mail:{data[to]}")
    coordinator = make([mail])

    def enqueue(saga, text):
        with shop.engine.begin() as connection:
            return saga.enqueue(connection, mail, {"to": "ann", "text": text}).id

    for id in [enqueue(coordinator.saga(), "hello") for _ in range(3)]:
        recovered(coordinator, id, "committed")
    assert len(world.ledger) == 1
    changed = recovered(coordinator, enqueue(coordinator.saga(), "bye"), "flagged")
    assert "other arguments" in changed.operations[0].reason
    recovered(coordinator, enqueue(coordinator.saga(scope="another"), "bye"), "committed")
    assert len(world.ledger) == 2


@on_sqlite
def test_it_does_not_rest_on_a_keys_owner_that_is_later_undone(make, shop, world):
    charge = world.tool("charge", key="charge:{data}", undo=True)
    coordinator = make([charge])
    with pytest.raises(Dropped), coordinator.saga():
        charge(1)
        with shop.engine.begin() as connection:
            id = coordinator.enqueue(connection, charge, 1).id
        make([charge]).recover()
        raise Dropped
    recovered(coordinator, id, "committed")
    assert world.ledger == ["charge", "undo charge", "charge"]


@on_postgres
def test_of_two_transactions_with_one_id_the_loser_leaves_nothing(make, shop, world):
    mail = world.tool("mail")
    coordinator = make([mail])
    with ThreadPoolExecutor() as pool, shop.engine.begin() as second, shop.engine.begin() as first:
        coordinator.saga("order").enqueue(first, mail, "first")
        loser = pool.submit(coordinator.saga("order").enqueue, second, mail, "second")
        until(lambda: shop.sessions("wait_event_type = 'Lock'"))
        first.commit()
        assert isinstance(loser.exception(), Conflict)
    assert shop.sql("SELECT count(*) FROM saga_history") == [1]
    coordinator.recover()
    assert sent(world) == ["first"]


def test_what_cannot_be_enqueued_is_refused_and_the_transaction_goes_on(make, shop, world, url):
    mail, read, add = world.tool("mail"), world.tool("read", read_only=True), shop.tool()
    coordinator = make([mail, read, add])
    with shop.engine.begin() as connection, closing(sqlite3.connect(":memory:")) as plain:
        for wrong in (shop.engine, url, None, plain, sessionmaker(shop.engine)):
            with pytest.raises(TypeError, match="SQLAlchemy Connection or Session"):
                coordinator.enqueue(wrong, mail)
        for call in ((read,), (add, 1), (add,), (world.tool("unregistered"),)):
            with pytest.raises(InvalidCall):
                coordinator.enqueue(connection, *call)
        shop.write(connection, "a")
    assert (coordinator.recover(), shop.entries) == (0, ["a"])


def test_a_connection_to_another_sqlite_file_is_refused(make, world, tmp_path):
    mail = world.tool("mail")
    with create_engine(f"sqlite:///{tmp_path / 'other.db'}", poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        with pytest.raises(TypeError, match="the journal's database"):
            make([mail]).enqueue(connection, mail)
        assert connection.exec_driver_sql("SELECT name FROM sqlite_master").all() == []


@on_postgres
def test_the_applications_own_errors_keep_their_type(make, shop, world):
    mail = world.tool("mail")
    with shop.engine.connect() as connection:
        with pytest.raises(StoreError, match="saga migrate"):
            make([mail], migrate=False).enqueue(connection, mail)
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        with pytest.raises(exc.InternalError, match="mail was not enqueued"):
            make([mail]).enqueue(connection, mail)


@on_sqlite
def test_a_run_under_its_id_replays_it(make, shop, world):
    mail = world.tool("mail")
    coordinator = make([mail])
    with shop.engine.begin() as connection:
        coordinator.saga("order").enqueue(connection, mail, 1)
    assert run(coordinator.saga("order"), [(mail, 1)]).state == "committed"
    assert sent(world) == [1]
