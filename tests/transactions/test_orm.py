"""What a function does through an ORM session is in the database if its saga commits."""

import asyncio
import gc
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from sqlalchemy import create_engine, event, exc, select, text, update
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from saga import Aborted, Call, InvalidCall, NotSent, Rejected
from tests.settling.world import Dropped, on_sqlite
from tests.stores.servers import on_postgres

from .models import Base, Counter, Order, create_orders, everywhere
from .shop import driven_by, each_tool, run

ignore_unawaited = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@contextmanager
def listening(target, name, listener):
    event.listen(target, name, listener)
    try:
        yield
    finally:
        event.remove(target, name, listener)


def adder(shop, is_async, **options):
    def add(call: Call, id: int, fail: bool = False) -> None:
        assert type(call.session) is (AsyncSession if is_async else Session)
        call.session.add(Counter(id=id, n=id))
        if fail:
            raise ValueError("after the add")

    async def add_async(call: Call, id: int, fail: bool = False) -> None:
        add(call, id, fail)

    return shop.declare(name="add", **options)(add_async if is_async else add)


def runner(shop):
    """An effect that runs whichever function the test last put in `bodies`."""
    bodies = []

    @shop.declare(stageable=False)
    def plain(call: Call, n: int):
        return bodies[n](call)

    @shop.declare(stageable=False)
    async def awaited(call: Call, n: int):
        return await bodies[n](call)

    def call(saga, body):
        bodies.append(body)
        return saga.call(awaited if asyncio.iscoroutinefunction(body) else plain, len(bodies) - 1).value

    return call


@everywhere
@each_tool
def test_it_is_flushed_on_return_and_a_failed_call_leaves_nothing(make, shop, backout, is_async):
    add = adder(shop, is_async, stageable=False)
    with make(shop.effects).saga(backout=backout) as s:
        s.call(add, 3)
        with pytest.raises(Rejected, match="after the add"):
            s.call(add, 4, True)
        with pytest.raises(Rejected, match=r"(?i)unique"):
            s.call(add, 1)
        s.call(add, 5)
    assert shop.counters == [0, 0, 3, 5]


@each_tool
def test_a_group_is_all_or_none(make, shop, is_async):
    add = adder(shop, is_async)
    coordinator = make(shop.effects)
    with pytest.raises(Aborted):
        run(coordinator.saga(), [(add, 3), (add, 1)], is_async)
    run(coordinator.saga(), [(add, 4), (add, 5)], is_async)
    assert shop.counters == [0, 0, 4, 5]


def test_snapshots_undos_confirms_previews_and_reads_have_one(make, shop):
    @shop.declare()
    def hold(call: Call, n: int) -> None:
        call.session.get(Counter, 1).n = n

    @hold.snapshot
    async def before(call: Call) -> int:
        return (await call.session.get(Counter, 1)).n

    @hold.compensate
    async def restore(call: Call) -> None:
        (await call.session.get(Counter, 1)).n = call.before

    @hold.confirm
    def finalize(call: Call) -> None:
        call.session.delete(call.session.get(Counter, 2))

    @shop.declare(read_only=True)
    def read(call: Call) -> list[int]:
        call.session.add(Counter(id=9, n=9))
        return list(call.session.scalars(select(Counter.n).order_by(Counter.id)))

    add = adder(shop, False)
    add.preview(lambda call: call.session.add(Counter(id=call.args["id"], n=0)))
    coordinator = make(shop.effects)
    with coordinator.saga():
        hold(7)
        assert read().value == [7, 0, 9]
    with pytest.raises(Dropped), coordinator.saga():
        hold(8), add(3)
        with pytest.raises(NotSent, match=r"(?i)preview failed.*unique"):
            add(1)
        raise Dropped
    assert shop.counters == [7]


@each_tool
def test_a_returned_object_has_its_id_and_what_the_database_computed(make, shop, is_async):
    def place(call: Call, item: str):
        session = call.session.sync_session if is_async else call.session
        order = session.get(Order, 1) or Order()
        order.item = item
        session.add(order)
        return order

    async def place_async(call: Call, item: str):
        return await call.session.run_sync(lambda _: place(call, item))

    create_orders(shop)
    tool, undone = shop.declare(name="place")(place_async if is_async else place), []
    tool.compensate(lambda call, order: undone.append((order.id, order.item, order.revision)))
    with pytest.raises(Dropped), make(shop.effects).saga() as s:
        s.call(tool, "tea"), s.call(tool, "milk")
        raise Dropped
    assert undone == [(1, "milk", 2), (1, "tea", 1)]


@everywhere
def test_its_commit_begin_and_close_stay_inside_the_transaction(make, shop, backout):
    def body(call, base=10):
        with call.session.begin():
            call.session.add(first := Counter(id=base, n=1))
        with call.session as session:
            session.add(Counter(id=base + 1, n=2))
        with suppress(exc.IntegrityError), session.begin_nested():
            session.add(Counter(id=1, n=0))
        session.commit()
        return vars(first)["n"]

    async def async_body(call):
        async with call.session.begin():
            call.session.add(Counter(id=20, n=3))
        with suppress(exc.IntegrityError):
            async with call.session.begin_nested():
                call.session.add(Counter(id=1, n=0))
        await call.session.commit()
        async with call.session as session:
            session.add(Counter(id=21, n=4))

    def rolls_back(call):
        body(call, 30)
        call.session.execute(text("SELECT 1"))
        call.session.rollback()

    async def async_rolls_back(call):
        await call.session.execute(text("DELETE FROM counters"))
        await call.session.rollback()

    call = runner(shop)
    with make(shop.effects).saga(backout=backout) as s:
        assert call(s, body) == 1
        for failing in (rolls_back, async_rolls_back, lambda call: body(call, 40) / 0):
            with pytest.raises(Rejected):
                call(s, failing)
        call(s, async_body)
    assert shop.counters == [0, 0, 1, 2, 3, 4]


def test_the_async_session_and_connection_have_sqlalchemys_methods(make, shop):
    async def body(call):
        session, ids = call.session, select(Counter.id).order_by(Counter.id)
        await session.merge(Counter(id=3, n=3))
        await session.delete(await session.get_one(Counter, 1))
        async with call.connection.begin_nested() as savepoint:
            await call.connection.execute(text("INSERT INTO entries VALUES ('dropped')"))
            await savepoint.rollback()
        return [
            (await session.scalars(ids)).all(),
            (await session.execute(text("SELECT id FROM counters ORDER BY id"))).scalars().all(),
            [it async for it in await session.stream_scalars(ids.execution_options(yield_per=1))],
            (await (await session.connection()).scalars(ids)).all(),
        ]

    call = runner(shop)
    with make(shop.effects).saga() as s:
        assert call(s, body) == [[2, 3]] * 4
    assert (shop.counters, shop.entries) == ([0, 3], [])


@on_postgres
def test_an_async_session_that_waits_for_a_lock_neither_blocks_its_loop_nor_a_cancel(make, shop):
    @shop.declare(stageable=False)
    async def change(call: Call) -> None:
        await call.session.execute(text("SET LOCAL lock_timeout = '20s'"))
        (await call.session.get(Counter, 1)).n = 5
        await call.session.flush()

    async def plan():
        async with coordinator.saga():
            await change()

    async def main():
        task = asyncio.create_task(plan())
        while not shop.sessions("wait_event_type = 'Lock'"):
            assert not task.done()
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert shop.sessions("wait_event_type = 'Lock'")

    coordinator = make(shop.effects)
    with shop.engine.begin() as other:
        other.exec_driver_sql("SELECT FROM counters FOR UPDATE")
        asyncio.run(main())
    assert shop.counters == [0, 0]


@everywhere
def test_a_session_of_its_own_is_flushed_too(make, shop, backout):
    def dropped(call):
        Session(call.connection).add(Counter(id=3, n=3))
        Session(binds={Counter: call.connection}).add(Counter(id=4, n=4))
        sessionmaker(autoflush=False)(bind=call.connection).get(Counter, 1).n = 1
        gc.collect(1)

    async def async_dropped(call):
        session = async_sessionmaker()(bind=call.connection)
        await session.delete(await session.get(Counter, 2))
        AsyncSession(call.connection).add(Counter(id=5, n=5))
        await call.connection.run_sync(lambda connection: Session(connection).add(Counter(id=6, n=6)))

    def generator(call):
        yield Session(call.connection).add(Counter(id=7, n=7))

    def failing(call):
        Session(call.connection).add(Counter(id=8, n=8))
        raise ValueError("no")

    call = runner(shop)
    with make(shop.effects).saga(backout=backout) as s:
        with pytest.raises(Rejected):
            call(s, failing)
        for body in (dropped, async_dropped, generator):
            call(s, body)
    assert shop.counters == [1, 3, 4, 5, 6, 7]


def test_a_sync_session_in_an_async_function_is_written(make, shop):
    async def body(call):
        Session(call.connection).add(Counter(id=3, n=3))
        Session(binds={Counter: call.connection}).add(Counter(id=4, n=4))
        Session(call.connection).get(Counter, 1).n = 1

    call = runner(shop)
    with make(shop.effects).saga() as s:
        call(s, body)
    assert shop.counters == [1, 0, 3, 4]


def test_a_factorys_binds_give_way_to_the_calls_connection(make, shop):
    factory = sessionmaker(binds={Base: shop.engine})
    async_factory = async_sessionmaker(binds={Base: create_async_engine(driven_by(shop.url, "asyncpg", "aiosqlite"))})

    class Routed(Session):
        def get_bind(self, *args, **kwargs):
            return shop.engine

    def commits_and_fails(call):
        with factory(bind=call.connection) as session:
            session.execute(update(Counter).values(n=9))
            session.commit()
        raise ValueError("after the commit")

    def adds(call):
        Routed(call.connection).add(Counter(id=3, n=3))
        session = factory(bind=call.connection)
        with session.begin_nested():
            session.get(Counter, 1).n = 1
        session.add(Counter(id=4, n=4))

    async def async_adds(call):
        (await async_factory(bind=call.connection).get(Counter, 2)).n = 2

    call = runner(shop)
    with make(shop.effects).saga() as s:
        with pytest.raises(Rejected, match="after the commit"):
            call(s, commits_and_fails)
        assert shop.counters == [0, 0]
        for other in (create_engine("sqlite://"), shop.engine.execution_options(schema_translate_map={None: "acme"})):
            with pytest.raises(Rejected, match="cannot join the call's transaction"):
                call(s, lambda call, other=other: factory(bind=call.connection, binds={Base: other}).add(Counter(id=5)))
        call(s, adds), call(s, async_adds)
    assert shop.counters == [1, 2, 3, 4]


@on_sqlite
def test_what_was_added_before_a_savepoint_of_the_connection_outlasts_it(make, shop):
    def body(call):
        call.session.add(Counter(id=3, n=3))
        with suppress(Dropped), call.connection.begin_nested():
            call.session.scalars(select(Counter)).all()
            raise Dropped

    async def async_body(call):
        call.session.add(Counter(id=4, n=4))
        with suppress(Dropped):
            async with call.connection.begin_nested():
                await call.session.flush()
                raise Dropped

    call = runner(shop)
    with make(shop.effects).saga() as s:
        call(s, body), call(s, async_body)
    assert shop.counters == [0, 0, 3, 4]


ENDINGS = {
    "left open": lambda session: None,
    "flushed and closed": lambda session: (session.flush(), session.close()),
    "committed and read": lambda session: (session.commit(), session.get(Counter, 1)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_factorys_commit_listeners_run_once(make, shop, ending):
    @shop.declare()
    def add(call: Call, id: int) -> None:
        session = factory(bind=call.connection)
        session.add(Counter(id=id, n=id))
        ENDINGS[ending](session)

    factory, seen = sessionmaker(), []
    event.listen(factory, "before_commit", lambda session: session.add(Order(item="audit")))
    event.listen(factory, "after_commit", lambda _: seen.append(shop.counters))
    create_orders(shop)
    run(make(shop.effects).saga(), [(add, 3), (add, 4)])
    assert shop.sql("SELECT item FROM orders") == ["audit"] * 2
    assert seen == [[0, 0] if ending == "committed and read" else [0, 0, 3, 4]] * 2


CHANGES = {
    "new": lambda session: session.add(Counter(id=3, n=3)),
    "dirty": lambda session: setattr(session.get(Counter, 1), "n", 1),
    "deleted": lambda session: session.delete(session.get(Counter, 1)),
}


@on_sqlite
@pytest.mark.parametrize("change", CHANGES)
def test_one_that_is_closed_with_changes_fails_the_call(make, shop, change):
    def closed(call, end=lambda session: None):
        with Session(call.connection) as session:
            CHANGES[change](session)
            end(session)

    async def async_closed(call):
        async with AsyncSession(call.connection) as session:
            await session.run_sync(CHANGES[change])

    def in_a_savepoint(call):
        with call.connection.begin_nested():
            closed(call, Session.flush)

    call = runner(shop)
    with make(shop.effects).saga() as s:
        for body in (closed, async_closed, in_a_savepoint):
            with pytest.raises(Rejected, match=r"never written.*commit\(\)"):
                call(s, body)
        call(s, lambda call: closed(call, Session.expunge_all))
        assert shop.counters == [0, 0]
        call(s, lambda call: closed(call, Session.commit))
    assert shop.counters != [0, 0]


@on_sqlite
def test_a_session_on_another_connection_is_left_alone(make, shop):
    other, call = Session(shop.engine), runner(shop)
    with make(shop.effects).saga() as s:
        call(s, lambda call: other.add(Counter(id=3, n=3)))
    assert (len(other.new), shop.counters) == (1, [0, 0])


@on_sqlite
@ignore_unawaited
@pytest.mark.parametrize(
    "session_of",
    [lambda c: c.session, lambda c: AsyncSession(c.connection), lambda c: async_sessionmaker()(bind=c.connection)],
)
def test_a_method_that_is_not_awaited_fails_the_call(make, shop, session_of):
    async def body(call):
        session_of(call).execute(update(Counter).values(n=1))

    call = runner(shop)
    with pytest.raises(Rejected, match="not awaited"), make(shop.effects).saga() as s:
        call(s, body)


@everywhere
def test_the_applications_session_events_run_and_after_commit_waits_for_the_commit(make, shop, backout):
    add, seen = adder(shop, False, stageable=False), []

    def audit(session):
        session.add(Counter(id=100 + next(iter(session.new)).id, n=-1))

    with (
        listening(Session, "before_commit", audit),
        listening(Session, "after_commit", lambda _: seen.append(shop.counters)),
        make(shop.effects).saga(backout=backout),
    ):
        with pytest.raises(Rejected):
            add(1)
        add(3)
    assert seen == [[0, 0, 3, -1]]


def test_an_effect_that_is_not_transactional_is_told_so():
    with pytest.raises(InvalidCall, match="transactional=True"):
        _ = Call("key").session


WITHOUT_GREENLET = """
import sys
sys.modules["greenlet"] = None
from saga import Call, Coordinator, effect

@effect
def mail() -> None:
    print("sent")

@effect(transactional=True)
async def place(call: Call) -> None:
    await call.connection.exec_driver_sql("CREATE TABLE orders (id int)")
    await coordinator.enqueue(call.connection, mail)

with Coordinator(sys.argv[1], effects=[place, mail], background=False) as coordinator:
    with coordinator.saga() as s:
        s.call(place)
    coordinator.recover()
"""


@on_sqlite
def test_an_async_function_with_no_session_needs_no_greenlet(url):
    done = subprocess.run([sys.executable, "-c", WITHOUT_GREENLET, url], capture_output=True, text=True)
    assert done.stdout == "sent\n", done.stderr
