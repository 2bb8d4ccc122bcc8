"""The engine's options and listeners apply to a call's SQL, and to none of the journal's."""

import json
import os
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import pytest
from sqlalchemy import JSON, Column, Engine, MetaData, Table, create_engine, event, select, text
from sqlalchemy.ext.asyncio import create_async_engine

from saga import Aborted, Call, Coordinator, Rejected, workflow
from tests.settling.world import on_sqlite
from tests.stores.servers import on_postgres

from .models import Counter
from .shop import driven_by, each_tool, run
from .test_orm import adder, listening, runner

tenant = ContextVar("tenant", default="public")


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    yield
    tenant.reset(token)


@pytest.fixture
def engine(url):
    engine = create_engine(driven_by(url))
    yield engine
    engine.dispose()


@pytest.fixture
def tenants(shop):
    """Each schema has a journal's tables too, so a misdirected statement would go unnoticed by the server."""
    for name in ("acme", "globex"):
        shop.sql(f"CREATE SCHEMA {name}", f"CREATE TABLE {name}.counters (LIKE counters INCLUDING ALL)")
        with Coordinator(shop.url, schema=name, background=False) as decoy:
            decoy.recover()
    return lambda: [shop.sql(f"SELECT n FROM {name}.counters ORDER BY n") for name in ("acme", "globex", "public")]


def set_search_path(connection):
    if tenant.get() != "public":
        connection.execute(text("SELECT set_config('search_path', :name, true)"), {"name": tenant.get()})


@on_postgres
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_its_execution_options(shop, tenants, driver):
    add, is_async = adder(shop, driver == "asyncpg"), driver == "asyncpg"
    engine = (create_async_engine if is_async else create_engine)(driven_by(shop.url, driver))
    engine = engine.execution_options(schema_translate_map={None: "acme"}, isolation_level="READ COMMITTED")
    with Coordinator(engine, shop.effects, background=False) as coordinator:
        for n, backout in enumerate(("compensate", "physical"), 3):
            assert run(coordinator.saga(backout=backout), [(add, n)]).state == "committed"
    assert tenants() == [[3, 4], [], [0, 0]]


@on_postgres
@each_tool
@pytest.mark.parametrize("backout", ["compensate", "physical"])
def test_begin_runs_for_each_call_with_its_variables(shop, tenants, is_async, backout):
    add = adder(shop, is_async)
    engine = (create_async_engine if is_async else create_engine)(driven_by(shop.url))
    event.listen(getattr(engine, "sync_engine", engine), "begin", set_search_path)
    with Coordinator(engine, shop.effects, background=False) as coordinator, coordinator.saga(backout=backout) as s:
        if backout == "physical":
            with pytest.raises(Rejected):
                s.call(add, 1)
        for n, name in enumerate(("acme", "globex", "public", "acme"), 3):
            with as_tenant(name):
                s.call(add, n)
    assert (s.receipt.state, tenants()) == ("committed", [[3, 6], [4], [0, 0, 5]])


def on_checkout(driver, record, _):
    assert record.info["pid"] == os.getpid()
    driver.execute(f"SET search_path = {tenant.get()}")
    driver.commit()


def on_engine_connect(connection):
    connection.exec_driver_sql(f"SET search_path = {tenant.get()}")
    connection.commit()


@on_postgres
@pytest.mark.parametrize(
    ("on_class", "name", "listener"),
    [(True, "begin", set_search_path), (False, "engine_connect", on_engine_connect), (False, "checkout", on_checkout)],
)
def test_other_ways_to_choose_a_tenant(shop, tenants, engine, on_class, name, listener):
    add = adder(shop, False)
    event.listen(engine, "connect", lambda _, record: record.info.update(pid=os.getpid()))
    with (
        listening(Engine if on_class else engine, name, listener),
        Coordinator(engine, shop.effects, background=False) as coordinator,
    ):
        for n, schema in enumerate(("acme", "globex", "public"), 3):
            with as_tenant(schema):
                run(coordinator.saga(), [(add, n)])
    assert (tenants(), shop.sql("SELECT state FROM saga_sagas")) == ([[3], [4], [0, 0, 5]], ["committed"] * 3)


def on_checkout_if_changed(driver, record, _):
    if record.info.get("tenant", "public") != tenant.get():
        before, driver.autocommit = driver.autocommit, True
        driver.cursor().execute(f"SET search_path = {tenant.get()}")
        driver.autocommit, record.info["tenant"] = before, tenant.get()
        driver.commit()


def map_on_engine_connect(connection):
    if tenant.get() != "public":
        connection.execution_options(schema_translate_map={None: tenant.get()})


@on_postgres
@pytest.mark.parametrize("backout", ["compensate", "physical"])
@pytest.mark.parametrize(
    ("name", "listener"),
    [
        ("engine_connect", on_engine_connect),
        ("engine_connect", map_on_engine_connect),
        ("checkout", on_checkout_if_changed),
    ],
)
def test_they_choose_one_for_each_call_that_shares_a_transaction(shop, tenants, engine, name, listener, backout):
    def plan(*more):
        with coordinator.saga(backout=backout):
            for n, schema in enumerate(("acme", "acme", "globex", "public"), 3):
                with as_tenant(schema):
                    add(n)
            for arguments in more:
                add(*arguments)

    add = adder(shop, False)
    event.listen(engine, name, listener)
    with Coordinator(engine, shop.effects, background=False) as coordinator:
        with pytest.raises((Aborted, Rejected), match="after the add"):
            plan((7, True))
        plan()
    assert tenants() == [[3, 4], [5], [0, 0, 6]]


@on_postgres
def test_a_schema_map_that_a_call_sets_is_its_own(make, shop, tenants):
    @shop.declare()
    def add(call: Call, n: int, schema: str | None) -> None:
        if schema:
            call.connection.execution_options(schema_translate_map={None: schema})
        call.session.add(Counter(id=n, n=n))

    run(make(shop.effects).saga(), [(add, 3, "acme"), (add, 4, None)])
    assert tenants() == [[3], [], [0, 0, 4]]


def mapped(engine, schema):
    return engine.execution_options(schema_translate_map={None: schema}) if schema else engine


@on_postgres
@pytest.mark.parametrize("workers_schema", ["globex", None])
def test_a_call_keeps_its_schema_map_in_another_tenants_worker(shop, tenants, engine, workers_schema):
    add = adder(shop, False)
    for n, schema in enumerate(("acme", None), 3):
        with Coordinator(mapped(engine, schema), [add], background=False) as theirs, engine.begin() as connection:
            theirs.enqueue(connection, add, n)
    with Coordinator(mapped(engine, workers_schema), [add], background=False) as worker:
        worker.recover()
    assert tenants() == [[3], [], [0, 0, 4]]


@on_postgres
def test_so_does_a_workflow(shop, tenants, engine):
    @workflow
    def fill(n: int) -> None:
        add(n)

    add = adder(shop, False)
    options = {"effects": [add], "workflows": [fill], "background": False}
    for n, schema in enumerate(("acme", None), 3):
        with Coordinator(mapped(engine, schema), **options) as theirs, engine.begin() as connection:
            theirs.enqueue(connection, fill, n)
    with Coordinator(mapped(engine, "globex"), **options) as worker:
        worker.recover()
    assert tenants() == [[3], [], [0, 0, 4]]


@pytest.mark.parametrize("drivers", [("psycopg", "pysqlite"), ("asyncpg", "aiosqlite")], ids=["sync", "async"])
def test_its_json_functions(shop, drivers):
    def loads(data):
        assert isinstance(data, str) or drivers[0] == "psycopg"
        return {"read": json.loads(data)}

    @shop.declare(stageable=False)
    def store(call: Call) -> dict:
        call.connection.execute(notes.insert().values(body=1))
        return call.connection.scalar(select(notes))

    notes = Table("notes", MetaData(), Column("body", JSON))
    notes.create(shop.engine)
    engine = (create_engine if drivers[0] == "psycopg" else create_async_engine)(
        driven_by(shop.url, *drivers), json_serializer=lambda it: json.dumps({"written": it}), json_deserializer=loads
    )
    with Coordinator(engine, shop.effects, background=False) as coordinator, coordinator.saga():
        assert store().value == {"read": {"written": 1}}


@on_postgres
def test_row_level_security_with_a_tenant_that_the_function_sets(shop, engine):
    shop.sql(
        "ALTER TABLE counters ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON counters USING (id = current_setting('app.tenant')::int)",
        "GRANT ALL ON counters TO pg_monitor",
    )

    @event.listens_for(engine, "begin")
    def restrict(connection):
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        connection.exec_driver_sql(f"SET LOCAL ROLE pg_monitor; SET LOCAL app.tenant = {tenant.get()}")

    def as_its_tenant(body):
        return lambda call: (tenant.set(call.context["tenant"]), body(call))[1]

    def on_the_driver(call):
        call.connection.connection.execute("UPDATE counters SET n = 7")
        return call.connection.scalar(text("SHOW transaction_isolation"))

    call = runner(shop)
    coordinator = Coordinator(engine, shop.effects, background=False)
    with as_tenant(1), coordinator, coordinator.saga(context={"tenant": 2}) as s:
        assert call(s, as_its_tenant(on_the_driver)) == "repeatable read"
        with pytest.raises(Rejected, match="row-level security"):
            call(s, as_its_tenant(lambda call: call.session.add(Counter(id=3, n=3))))
    assert shop.counters == [0, 7]


def test_a_function_cannot_go_on_after_a_listener_has_failed(shop, engine):
    @shop.declare()
    def persist(call: Call) -> None:
        for _ in range(2):
            with suppress(LookupError):
                shop.write(call.connection, "a")

    event.listen(engine, "begin", lambda _, left=[1]: left and {}[left.pop()])
    with Coordinator(engine, shop.effects, background=False) as coordinator:
        with pytest.raises(Aborted, match="KeyError"):
            run(coordinator.saga(), [(persist,)])
        assert shop.entries == []
        run(coordinator.saga(), [(persist,)])
    assert shop.entries == ["a", "a"]


def test_the_other_events_see_the_calls_statements_alone(shop, engine):
    add, seen = shop.tool(stageable=False), []
    shop.after["bad"] = lambda connection: connection.exec_driver_sql("INSERT INTO counters VALUES (1, 1)")

    @event.listens_for(engine, "before_cursor_execute", retval=True)
    def rewrite(connection, cursor, statement, parameters, *_):
        seen.append(statement.split()[2])
        return statement.replace("(name) VALUES (", "(name) VALUES ('my ' || "), parameters

    @event.listens_for(engine, "handle_error")
    def translate(context):
        raise LookupError("already there")

    for name in ("begin", "before_execute", "after_cursor_execute", "commit", "rollback"):
        event.listen(engine, name, lambda *_, name=name: seen.append(name))
    with Coordinator(engine, shop.effects, background=False) as coordinator, coordinator.saga():
        add("a")
        with pytest.raises(Rejected, match="already there"):
            add("bad")
    entry = ["begin", "before_execute", "entries", "after_cursor_execute"]
    assert (seen, shop.entries) == ([*entry, "commit", *entry, "counters", "rollback"], ["my a"])


@on_sqlite
@pytest.mark.parametrize("with_pragma", [False, True])
def test_sqlalchemys_recipe_for_transactions_on_sqlite(shop, engine, with_pragma):
    shop.sql("CREATE TABLE lines (counter int REFERENCES counters)")
    event.listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    event.listen(engine, "begin", lambda connection: shop.write(connection, "begun"))
    if with_pragma:
        event.listen(engine, "engine_connect", lambda it: it.connection.execute("PRAGMA foreign_keys = ON"))
    add = shop.tool(stageable=False)
    shop.after["bad"] = lambda connection: (connection.exec_driver_sql("INSERT INTO lines VALUES (9)"), 1 / 0)
    with Coordinator(engine, shop.effects, background=False) as coordinator, coordinator.saga():
        add("a")
        with pytest.raises(Rejected, match="FOREIGN KEY" if with_pragma else "division"):
            add("bad")
    assert shop.entries == ["a", "begun"]


@on_postgres
def test_enqueue_reaches_the_journal_from_under_a_tenants_search_path(shop, tenants, engine, world):
    mail, call = world.tool("mail"), runner(shop)
    event.listen(engine, "begin", set_search_path)
    with Coordinator(engine, [mail, *shop.effects], background=False) as coordinator, as_tenant("acme"):
        with engine.begin() as connection:
            coordinator.enqueue(connection, mail, 1)
            coordinator.enqueue(connection.connection.driver_connection, mail, 2)
        with coordinator.saga() as s:
            call(s, lambda call: coordinator.enqueue(call.session, mail, 3).id)
        coordinator.recover()
    assert (world.ledger, shop.sql("SELECT id FROM acme.saga_sagas")) == (["mail"] * 3, [])
