"""An order never commits with its saga left unsent: not for a forgotten await, nor on the wrong database."""

import asyncio
from contextlib import suppress

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

from benchmarks import postgres
from saga import Conflict, Coordinator, Rejected
from tests.settling.world import Dropped, on_sqlite
from tests.stores.servers import on_postgres, pgbouncer, through

from .models import Counter, Order
from .shop import driven_by
from .test_enqueue import sent
from .test_orm import runner

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

OPEN = {
    "AsyncConnection": lambda engine: engine.connect().start(),
    "AsyncSession": lambda engine: asyncio.sleep(0, AsyncSession(engine)),
    "scoped": lambda engine: asyncio.sleep(0, async_scoped_session(async_sessionmaker(engine), asyncio.current_task)),
}


def entry(name):
    return f"INSERT INTO entries VALUES ('{name}')"


@pytest.mark.parametrize("kind", OPEN)
def test_sqlalchemy_does_not_commit_without_it(make, shop, world, url, kind):
    mail = world.tool("mail")
    coordinator = make([mail])
    coordinator.recover()

    async def main():
        engine = create_async_engine(driven_by(url, "asyncpg", "aiosqlite"), pool_size=1)
        connection = await OPEN[kind](engine)
        for statement in (None, entry("lost")):
            if statement:
                await connection.execute(text(statement))
            late = coordinator.enqueue(connection, mail, "forgotten")
            with pytest.raises(RuntimeError, match="mail was not enqueued, as enqueue was not awaited"):
                await connection.commit()
            await connection.rollback()
            with pytest.raises(RuntimeError, match="its transaction ended"):
                await late
        coordinator.enqueue(connection, mail, "rolled back")
        await connection.rollback()
        later = coordinator.enqueue(connection, mail, "kept")
        await connection.execute(text(entry("kept")))
        await later
        await connection.commit()
        await connection.close()

        with pytest.raises(RuntimeError, match="not awaited"):
            async with engine.begin() as connection:
                await connection.execute(text(entry("in a block")))
                coordinator.enqueue(AsyncSession(connection) if kind == "AsyncSession" else connection, mail)
        async with engine.begin() as connection:  # the same one, from the pool
            await connection.execute(text("SELECT 1"))
        await engine.dispose()

    asyncio.run(main())
    coordinator.recover()
    assert (shop.entries, sent(world)) == (["kept"], ["kept"])


@on_sqlite
@pytest.mark.parametrize("kind", OPEN)
def test_in_autocommit_mode_closing_raises(make, world, url, kind):
    mail = world.tool("mail")
    coordinator = make([mail])
    coordinator.recover()

    async def main():
        engine = create_async_engine(driven_by(url, sqlite="aiosqlite"), isolation_level="AUTOCOMMIT")
        connection = await OPEN[kind](engine)
        await coordinator.enqueue(connection, mail, "awaited")
        await connection.close()
        connection = await OPEN[kind](engine)
        coordinator.enqueue(connection, mail, "forgotten")
        try:
            with pytest.raises(RuntimeError, match="not awaited, though the other statements have committed"):
                await connection.close()
            assert engine.pool.checkedout() == 0
        finally:
            await engine.dispose()

    asyncio.run(main())
    coordinator.recover()
    assert sent(world) == ["awaited"]


@on_postgres
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_snapshot_older_than_the_journal_is_no_conflict(make, shop, world, level):
    mail = world.tool("mail")
    with shop.engine.execution_options(isolation_level=level).begin() as connection:
        shop.write(connection, "a")
        coordinator = make([mail])
        coordinator.saga("first").enqueue(connection, mail, 1)
        with pytest.raises(Conflict):
            coordinator.saga("first").enqueue(connection, mail, 2)
    coordinator.recover()
    assert (shop.entries, sent(world)) == (["a"], [1])


@on_postgres
@pytest.mark.parametrize("autocommit", [False, True])
def test_psycopg_writes_it_before_its_next_statement(make, shop, world, url, autocommit):
    mail = world.tool("mail")
    coordinator = make([mail])

    async def main():
        async with await psycopg.AsyncConnection.connect(url, autocommit=autocommit) as connection:
            async with connection.transaction():
                await connection.execute(entry("kept"))
                coordinator.saga("taken").enqueue(connection, mail, 1)
                with suppress(Dropped):
                    async with connection.transaction():
                        coordinator.enqueue(connection, mail, "dropped")
                        raise Dropped
                await asyncio.gather(*(coordinator.enqueue(connection, mail, n) for n in (2, 3)))
                coordinator.enqueue(connection, mail, 4)
            coordinator.enqueue(connection, mail, 5)
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await connection.execute(entry("lost"))
            coordinator.saga("taken").enqueue(connection, mail, "again")
            with pytest.raises(Conflict):
                await connection.commit()

    asyncio.run(main())
    coordinator.recover()
    assert (shop.entries, sent(world)) == (["kept"], [1, 2, 3, 4, 5])


@on_sqlite
@pytest.mark.parametrize("on", [lambda c: c.connection, lambda c: c.session, lambda c: AsyncSession(c.connection)])
def test_in_a_transactional_effect_it_fails_the_call(make, shop, world, on):
    async def forgets(call):
        call.session.add(Counter(id=3, n=3))
        coordinator.enqueue(on(call), mail, "forgotten")

    async def awaits(call):
        await coordinator.enqueue(on(call), mail, "awaited")

    mail, call = world.tool("mail"), runner(shop)
    coordinator = make([mail, *shop.effects])
    with coordinator.saga() as s:
        with pytest.raises(Rejected, match="not awaited"):
            call(s, forgets)
        call(s, awaits)
    coordinator.recover()
    assert (shop.counters, sent(world)) == ([0, 0], ["awaited"])


def engine_for(url):
    return create_engine(driven_by(url), poolclass=NullPool)


def assert_refused(coordinator, mail, url):
    async def awaited():
        async with AsyncSession(create_async_engine(driven_by(url, "asyncpg"), poolclass=NullPool)) as session:
            await coordinator.enqueue(session, mail)

    with engine_for(url).begin() as connection:
        for theirs in (connection, connection.connection.driver_connection):
            with pytest.raises(TypeError, match="another database or server"):
                coordinator.enqueue(theirs, mail)
        assert connection.scalar(text("SELECT txid_current_if_assigned()")) is None  # it goes on, and wrote nothing
    with pytest.raises(TypeError, match="another database or server"):
        asyncio.run(awaited())


@on_postgres
def test_another_database_is_refused_with_or_without_a_journal(make, world, postgres_server):
    mail = world.tool("mail")
    with postgres.fresh_database(postgres_server) as other:
        assert_refused(make([mail]), mail, other)
        with Coordinator(other, background=False) as theirs:
            theirs.recover()
        assert_refused(make([mail]), mail, other)


def test_a_copy_of_the_server_is_refused_until_the_journal_fails_over_to_it(postgres_binaries, world):
    mail, standby = world.tool("mail"), postgres.Cluster({"fsync": False})
    with postgres.Cluster({"fsync": False}) as primary:
        with Coordinator(primary.url, [mail], background=False) as first:
            first.recover()
        standby.copy_from(primary)
        with standby:
            with psycopg.connect(standby.url, autocommit=True) as connection:
                connection.execute("SELECT pg_promote() WHERE pg_is_in_recovery()")
            hosts = "&".join(f"host=127.0.0.1:{it.port}" for it in (primary, standby))
            both = f"{primary.url.split('@')[0]}@/{primary.url.rsplit('/', 1)[1]}?{hosts}"
            with Coordinator(both, [mail], background=False) as coordinator:
                assert_refused(coordinator, mail, standby.url)
                primary.stop("immediate")
                with engine_for(standby.url).begin() as connection:
                    coordinator.enqueue(connection, mail)
                coordinator.recover()
    assert world.ledger == ["mail"]


@on_postgres
def test_through_a_pooler_with_no_connection_to_spare_and_asking_each_once(shop, world, url, postgres_server):
    mail, statements = world.tool("mail"), []
    with pgbouncer(postgres_server) as port, Coordinator(through(url, port), [mail], background=False) as coordinator:
        coordinator.recover()
        engine = engine_for(through(url, port))
        with engine.begin() as first, engine.begin() as second, engine.begin() as third:
            for connection in (first, second, third):
                shop.write(connection, "a")
            coordinator.enqueue(first, mail)
            event.listen(first, "before_cursor_execute", lambda *args: statements.append(args[2].split()[0]))
            coordinator.enqueue(first, mail)
        with shop.engine.begin() as direct:
            coordinator.enqueue(direct, mail)
        coordinator.recover()
    assert (world.ledger, statements) == (["mail"] * 3, ["INSERT"] * 2)


def test_a_session_with_binds_uses_the_one_to_the_journals_database(make, shop, world, tmp_path):
    mail, other = world.tool("mail"), engine_for(f"sqlite:///{tmp_path / 'other.db'}")
    coordinator = make([mail])
    coordinator.recover()
    for n, default in enumerate((None, other), 3):
        with Session(default, binds={Order: other, Counter: shop.engine}) as session:
            coordinator.enqueue(session, mail, "dropped")
            session.rollback()
            session.add(Counter(id=n, n=n))
            coordinator.enqueue(session, mail, n)
            session.commit()
    for session in (Session(binds={Order: other}), Session()):
        with session, pytest.raises(TypeError, match="the journal's database"):
            coordinator.enqueue(session, mail)
    coordinator.recover()
    assert (shop.counters, sent(world)) == ([0, 0, 3, 4], [3, 4])
