"""The store's contract, `once` and whole sagas, through a real PgBouncer in transaction mode."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy as sa

from saga import Rejected
from tests.settling.test_crashes import (
    ABORTED,
    COMMITTED,
    test_a_stale_owners_late_success_is_kept_and_undone,  # noqa: F401
    trip,
)
from tests.settling.world import Dropped, raises, until
from tests.transactions.shop import Shop

from . import test_once
from .servers import pgbouncer, through
from .test_contract import *  # noqa: F403
from .test_once import commit, ledger, once, pay, refund, together


@pytest.fixture(scope="module")
def pooler(postgres_server):
    with pgbouncer(postgres_server) as port:
        yield port


@pytest.fixture
def url(postgres_url, pooler):
    return through(postgres_url, pooler)


def test_this_pooler_keeps_no_session(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("PREPARE kept AS SELECT 1")
        with pytest.raises(psycopg.errors.InvalidSqlStatementName):
            connection.execute("EXECUTE kept")


def test_sagas_from_threads_and_tasks_commit_and_abort_in_a_schema_of_their_own(make, world):
    tools = trip(world, "key")
    coordinator = make(tools, schema="pooled", background=True)

    def plan(n):
        with coordinator.saga(f"thread {n}") as s:
            for tool in tools:
                tool()
            if n % 2:
                s.commit_later(60)

    async def dropped(n):
        with pytest.raises(Dropped):
            async with coordinator.saga(f"task {n}") as s:
                for tool in tools:
                    await s.acall(tool)
                raise Dropped

    async def tasks():
        await asyncio.gather(*map(dropped, range(10)))

    with ThreadPoolExecutor(10) as pool:
        planned = pool.map(plan, range(10))
        asyncio.run(tasks())
        list(planned)
    until(lambda: all(coordinator.receipt(f"thread {n}").state == "committed" for n in range(10)))
    assert [world.of(f"thread {n}") for n in range(10)] == [COMMITTED] * 10
    assert [world.of(f"task {n}") for n in range(10)] == [ABORTED] * 10


@pytest.mark.parametrize("backout", ["compensate", "physical"])
def test_transactional_effects_and_enqueue(make, world, postgres_url, backout):
    with Shop(postgres_url).created() as shop:
        add, add_async, mail = shop.tool(undo=True), shop.tool("other", is_async=True, undo=True), world.tool("mail")
        coordinator = make([*shop.effects, mail], schema="pooled")
        shop.after["refused"] = raises(ValueError("no stock"))

        def plan(n):
            shop.after[f"a{n}"] = lambda connection: coordinator.enqueue(connection, mail, str(n))
            with suppress(Dropped), coordinator.saga(backout=backout) as s:
                add(f"a{n}")
                with pytest.raises(Rejected):
                    add("refused")
                s.call(add_async, f"b{n}")
                if n % 2:
                    raise Dropped

        with ThreadPoolExecutor(2) as pool:  # the pooler's third connection is left for the journal
            list(pool.map(plan, range(8)))
        coordinator.recover()
        landed, undone = (range(0, 8, 2), ()) if backout == "physical" else (range(8), range(1, 8, 2))
        entries = [f"{it}{n}" for it in "ab" for n in landed] + [f"undo {it}{n}" for it in "ab" for n in undone]
        assert shop.entries == sorted(entries)
        assert sorted(int(row["data"]) for row in world.rows("landed")) == list(landed)


def test_once_has_one_winner_one_undo_and_blocks_a_late_original(url):
    engine = sa.create_engine(
        sa.make_url(url).set(drivername="postgresql+psycopg"), connect_args={"prepare_threshold": None}
    )
    together(*[lambda: commit(engine, once.create_table)] * 4)
    test_once.Base.metadata.create_all(engine)
    assert together(*[lambda: commit(engine, once.run, "k", 900, pay)] * 8) == [{"id": 1}] * 8
    with pytest.raises(once.Mismatch):
        commit(engine, once.run, "k", 901, pay)
    assert together(*[lambda: commit(engine, once.undo, "k", refund)] * 8) == [True] * 8
    assert commit(engine, once.undo, "late", refund) is False
    with pytest.raises(once.Undone):
        commit(engine, once.run, "late", 900, pay)
    assert ledger(engine) == [900, -900]
    engine.dispose()
