"""The journal's statements share round trips with the application's and with each other, and every rule still holds."""

import datetime
import itertools
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, exc, text
from sqlalchemy.orm import Session

from benchmarks.proxy import Proxy
from saga import Aborted, Call, Coordinator, Rejected, Retry
from tests.settling.world import until

from .models import Counter
from .shop import INSERT, driven_by, run


@pytest.fixture
def url(postgres_url):
    return postgres_url


def set_tenant(connection):
    connection.execute(text("SELECT set_config('app.tenant', :name, true)"), {"name": "acme"})


def database(url, how):
    if how == "url":
        return url
    engine = create_engine(driven_by(url))
    if how == "listener":
        event.listen(engine, "begin", set_tenant)
    return engine


def ways_to_add(shop):
    ids = itertools.count(3)

    def on_the_connection(call: Call, n: int) -> None:
        call.connection.execute(text("INSERT INTO counters VALUES (:id, :n)"), {"id": next(ids), "n": n})

    async def awaited(call: Call, n: int) -> None:
        await call.connection.execute(text(f"INSERT INTO counters VALUES ({next(ids)}, {n})"))

    def with_its_own_session(call: Call, n: int) -> None:
        Session(call.connection).add(Counter(id=next(ids), n=n))

    async def with_the_calls_session(call: Call, n: int) -> None:
        call.session.add(Counter(id=next(ids), n=n))

    return [shop.declare()(it) for it in (on_the_connection, awaited, with_its_own_session, with_the_calls_session)]


@pytest.mark.parametrize(
    ("kind", "most"),
    [
        ("at once", {"url": 10, "engine": 10, "listener": 13}),
        ("staged", {"url": 9, "listener": 12}),
        ("physical", {"url": 7, "listener": 11}),
    ],
)
def test_the_round_trips_of_three_calls(shop, url, kind, most):
    """They include the application's three statements, and the listener's three."""
    tools, backout = ways_to_add(shop), "physical" if kind == "physical" else "compensate"
    if kind == "at once":
        for tool in tools:
            tool.compensate(lambda call, result: None)

    def count(coordinator, tool, async_caller):
        calls = [(tool, n) for n in (1, 2, 3)]
        counts = []
        while len(counts) < 2 or (min(counts) > most[how] and len(counts) < 20):  # connecting and heartbeats add some
            before = proxy.round_trips
            run(coordinator.saga(backout=backout), calls, async_caller)
            counts.append(proxy.round_trips - before)
        sagas.extend(counts)
        return min(counts)

    sagas = []
    with Proxy(url) as proxy:
        for how in most:
            with Coordinator(database(proxy.url, how), tools, background=False) as coordinator:
                for n, tool in enumerate(tools):
                    assert count(coordinator, tool, n % 2) <= most[how], (how, n)
    assert sum(shop.counters) == 6 * len(sagas)


@pytest.mark.parametrize("backout", ["compensate", "physical"])
def test_a_commit_that_arrives_after_its_owner_has_looked_for_it_is_refused(shop, url, world, backout):
    add, charge = shop.tool(undo=True), world.tool("charge", undo=True)
    with Proxy(url) as proxy, Coordinator(proxy.url, [add, charge], background=False) as coordinator:
        shop.after["a"] = lambda _: proxy.deliver_held() if proxy.cuts else proxy.hold_next(b"COMMIT\0")
        world.before["undo charge"] = lambda _: proxy.deliver_held()
        saga = coordinator.saga(backout=backout)
        with suppress(Aborted):
            run(saga, [(charge,), (add, "a")])
        until(lambda: not shop.open_transactions)
    expected = ("committed", ["a"]) if backout == "compensate" else ("aborted", [])
    assert (saga.receipt.state, shop.entries) == expected


@pytest.mark.parametrize("how", ["url", "listener"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_pooled_connection_that_died_without_a_word_costs_no_attempt(shop, url, how, is_async):
    def refuses(call: Call, name: str) -> None:
        try:
            call.connection.execute(INSERT, {"name": name})
        except exc.DBAPIError as error:
            raise Rejected("the database is down") from error

    def runs_no_sql(call: Call, name: str) -> None: ...

    once = Retry(attempts=1)
    tools = [shop.tool(is_async=is_async, retry=once), *map(shop.declare(retry=once), (refuses, runs_no_sql))]
    with Proxy(url) as proxy, Coordinator(database(proxy.url, how), tools, background=False) as coordinator:
        run(coordinator.saga(), [(tools[0], "first")])
        for tool, name in zip(tools, "abc", strict=True):
            proxy.hold_next(b"set_config('app.tenant'" if how == "listener" and name != "c" else b"saga_guard CURSOR")
            assert run(coordinator.saga(), [(tool, name)], is_async).state == "committed"
        assert proxy.cuts == 3
    assert shop.entries == ["a", "b", "first"]


def copy_in(connection):
    with connection.connection.cursor().copy("COPY entries FROM STDIN") as copy:
        copy.write_row(["a"])


def after_a_bad_parameter(connection):
    with pytest.raises(exc.ProgrammingError, match="cannot adapt"):
        connection.execute(INSERT, {"name": object()})
    connection.execute(INSERT, {"name": "a"})


def in_a_savepoint(connection):
    with connection.begin_nested():
        connection.execute(INSERT, {"name": "a"})


def in_the_drivers_pipeline(connection):
    with (driver := connection.connection.driver_connection).pipeline():
        driver.execute(ADD)


ADD = "INSERT INTO entries VALUES ('a')"
FIRST = [
    lambda connection: connection.exec_driver_sql(f"{ADD};"),
    lambda connection: connection.exec_driver_sql(f"SELECT 1; {ADD}"),
    lambda connection: connection.exec_driver_sql(f"/* a note */ {ADD}"),
    lambda connection: connection.execute(
        text("INSERT INTO entries SELECT 'a' WHERE :it"), [{"it": True}, {"it": False}]
    ),
    lambda connection: connection.execute(text("SELECT add()"), execution_options={"stream_results": True}).all(),
    lambda connection: connection.execute(text(f"{ADD} RETURNING length(:big)"), {"big": "x" * 3_000_000}),
    lambda connection: connection.connection.driver_connection.pgconn.exec_(ADD.encode()),
    copy_in,
    after_a_bad_parameter,
    in_a_savepoint,
    in_the_drivers_pipeline,
]


@pytest.mark.parametrize("backout", ["compensate", "physical"])
def test_whatever_a_function_does_first_is_inside_its_transaction(make, shop, backout):
    @shop.declare(stageable=False)
    def add(call: Call, way: int, fails: bool) -> None:
        FIRST[way](call.connection)
        if fails:
            raise ValueError("no stock")

    shop.sql(f"CREATE FUNCTION add() RETURNS void LANGUAGE sql AS $$ {ADD} $$")
    with make(shop.effects).saga(backout=backout):
        for way in range(len(FIRST)):
            add(way, False)
            with pytest.raises(Rejected, match="no stock"):
                add(way, True)
    assert shop.entries == ["a"] * len(FIRST)


def test_a_call_reads_and_writes_in_the_formats_that_the_last_one_changed(make, shop):
    @shop.declare()
    def change(call: Call, setting: str) -> None:
        seen.append(tuple(call.connection.execute(text("SELECT date '2001-02-03', length(:it)"), {"it": "é"}).one()))
        call.connection.exec_driver_sql(f"SET {setting}")

    seen, settings = [], ["DateStyle = German", "client_encoding = LATIN1", "client_encoding = WIN1251"]
    run(make(shop.effects, schema="café").saga(), [(change, it) for it in settings])
    assert seen == [(datetime.date(2001, 2, 3), 1)] * 3


def test_a_physical_saga_does_not_go_on_without_a_calls_savepoint(make, shop):
    """The call that follows would be rolled back to the savepoint of the one before, and take that with it."""
    add = shop.tool()
    coordinator = make(shop.effects)
    with pytest.raises(Aborted), coordinator.saga(backout="physical"):
        add("a")
        (execution,) = coordinator._runtime.live.values()
        execution.physical._session._deferred.statements.insert(0, (b"SELECT 1 / 0", None))  # as if it were cancelled
        with suppress(Rejected):
            add("b")
    assert shop.entries == []


def test_a_result_is_not_in_the_text_of_the_statement_that_stores_it(make, shop):
    add = shop.tool(undo=True)
    coordinator = make(shop.effects)
    coordinator.recover()
    shop.sql(
        "CREATE TABLE seen (query text, events text)",
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " INSERT INTO seen VALUES (current_query(), NEW.events); RETURN NULL; END $$",
        "CREATE TRIGGER note AFTER INSERT ON saga_inbox FOR EACH ROW EXECUTE FUNCTION note()",
    )
    run(coordinator.saga(), [(add, "a secret")])
    assert shop.sql("SELECT ARRAY[query ~ 'secret', events ~ 'secret'] FROM seen") == [[False, True]]
