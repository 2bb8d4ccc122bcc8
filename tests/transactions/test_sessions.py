"""A call gets the connection that the application's engine would give it, and leaves nothing on it for the next."""

import random
import sqlite3
from contextlib import closing, suppress

import psycopg
import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import create_async_engine

from saga import Aborted, Call, Coordinator, Rejected
from saga.stores import sql_text
from tests.settling.world import on_sqlite
from tests.stores.servers import on_postgres

from .shop import BUMP, driven_by, run

STATE = """SELECT current_user, session_user, current_setting('search_path'), current_setting('timezone'),
    nullif(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch')::text,
    (SELECT count(*) FROM pg_cursors WHERE name = 'kept')"""
CHANGES = [
    "SET app.tenant = 'acme'",
    "SELECT public.log_in('acme')",
    "SET ROLE pg_monitor",
    "SET LOCAL ROLE pg_monitor",
    "SET SESSION AUTHORIZATION pg_monitor",
    "SET search_path = nowhere",
    "SET TIME ZONE 'Asia/Tokyo'",
    "RESET ALL",
    "CREATE TEMP TABLE scratch AS SELECT 'acme'",
    "DECLARE kept CURSOR WITH HOLD FOR SELECT 'acme'",
]
SET_UP = "SET app.tenant = 'nobody'; SET TIME ZONE 'Africa/Lagos'; SET search_path = public, pg_temp"


def runner(shop):
    @shop.declare(stageable=False)
    def sql(call: Call, statement: str) -> list | None:
        result = call.connection.exec_driver_sql(statement)
        return list(result.one()) if result.returns_rows else None

    def execute(coordinator, statement, **options):
        with coordinator.saga(**options):
            return sql(statement).value

    return execute


def database(shop, how):
    url = driven_by(shop.url)
    if how == "url":
        return shop.url
    if how == "options":
        return create_engine(url, connect_args={"options": "-c app.tenant=nobody -c timezone=Africa/Lagos"})
    engine = create_engine(url)
    event.listen(engine, how, lambda driver, *_: driver.execute(SET_UP))
    return engine


@on_postgres
@pytest.mark.parametrize("backout", ["compensate", "physical"])
@pytest.mark.parametrize("how", ["url", "options", "connect", "checkout"])
def test_what_a_call_sets_does_not_reach_the_next(shop, how, backout):
    body = "SELECT set_config('app.tenant', name, false)"
    shop.sql(f"CREATE FUNCTION log_in(name text) RETURNS text LANGUAGE sql AS $$ {body} $$")
    execute = runner(shop)
    with Coordinator(database(shop, how), shop.effects, background=False) as coordinator:
        first = execute(coordinator, STATE)
        assert (first[4], first[3] == "Africa/Lagos") == ((None, False) if how == "url" else ("nobody", True))
        for change in CHANGES:
            execute(coordinator, change, scope="acme", backout=backout)
            assert execute(coordinator, STATE, scope="globex") == first, change
        if how in ("url", "options"):
            assert len({execute(coordinator, "SELECT pg_backend_pid()")[0] for _ in range(3)}) == 1


@on_postgres
@pytest.mark.parametrize("backout", ["compensate", "physical"])
@pytest.mark.parametrize("how", ["url", "connect"])
def test_nor_the_next_in_its_own_transaction(shop, how, backout):
    @shop.declare()
    def change(call: Call, statement: str) -> None:
        seen.append(tuple(call.connection.exec_driver_sql(state).one()))
        call.connection.execute(text(statement), {"name": "app.user"})

    seen, state = [], f"{STATE}, nullif(current_setting('app.user', true), ''), txid_current()"
    body = "SELECT set_config('app.tenant', name, false)"
    shop.sql(f"CREATE FUNCTION log_in(name text) RETURNS text LANGUAGE sql AS $$ {body} $$")
    changes = [*CHANGES[1:], CHANGES[0], "SELECT set_config(:name, 'ann', true)", "SELECT 1"]
    with Coordinator(database(shop, how), shop.effects, background=False) as coordinator:
        run(coordinator.saga(backout=backout), [(change, it) for it in changes])
    assert seen == [seen[0]] * len(changes)
    assert seen[0][4] == (None if how == "url" else "nobody")


def test_calls_that_share_a_transaction_keep_only_the_temporary_tables_made_on_connecting(shop):
    @shop.declare()
    def sql(call: Call, statement: str) -> None:
        call.connection.exec_driver_sql(statement)

    with Coordinator(shop.url, shop.effects, background=False) as coordinator:
        run(coordinator.saga(), [(sql, "CREATE TEMP TABLE scratch (n int UNIQUE)")] * 2)
    engine = create_engine(driven_by(shop.url))
    event.listen(engine, "connect", lambda driver, _: driver.execute("CREATE TEMP TABLE kept AS SELECT 'a' AS name"))
    with Coordinator(engine, shop.effects, background=False) as coordinator:
        run(
            coordinator.saga(),
            [(sql, "CREATE TEMP TABLE scratch (n int)"), (sql, "INSERT INTO entries SELECT * FROM kept")],
        )
    assert shop.entries == ["a"]


@on_postgres
def test_the_token_is_written_under_the_settings_that_a_listener_gave(shop):
    shop.sql("CREATE SCHEMA app")
    engine, execute = create_engine(driven_by(shop.url)), runner(shop)
    event.listen(engine, "connect", lambda driver, _: driver.execute("SET search_path = app; SET app.note = '100%'"))
    with Coordinator(engine, shop.effects, background=False) as coordinator:
        execute(coordinator, "SET search_path = public")
    assert shop.sql("SELECT state FROM app.saga_sagas") == ["committed"]


@on_postgres
def test_a_calls_durability_holds_for_its_commit_alone(make, shop):
    seen, add, show = [], shop.tool(), "SHOW synchronous_commit"

    def hook(connection):
        seen.append(connection.scalar(text(show)))
        connection.exec_driver_sql("SET synchronous_commit = remote_apply")
        driver = connection.connection.driver_connection
        event.listen(connection, "commit", lambda _: seen.append(driver.execute(show).fetchone()[0]))

    shop.after["a"] = hook
    coordinator = make(shop.effects)
    for _ in range(2):
        run(coordinator.saga(), [(add, "a")])
    assert seen == [*shop.sql(show), "remote_apply"] * 2


@on_sqlite
def test_a_temporary_table_or_a_pragma_does_not_reach_the_next_call(make, shop):
    execute = runner(shop)
    coordinator = make(shop.effects)
    execute(coordinator, "CREATE TEMP TABLE scratch AS SELECT 'acme'")
    with pytest.raises(Rejected, match="no such table"):
        execute(coordinator, "SELECT * FROM scratch")
    execute(coordinator, "PRAGMA case_sensitive_like = ON")
    assert execute(coordinator, "SELECT 'a' LIKE 'A'") == [1]


@on_sqlite
def test_the_applications_authorizer_still_applies(shop):
    def authorize(action, table, *_):
        return sqlite3.SQLITE_DENY if (action, table) == (sqlite3.SQLITE_INSERT, "counters") else sqlite3.SQLITE_OK

    engine, execute = create_engine(shop.url), runner(shop)
    event.listen(engine, "connect", lambda driver, _: driver.set_authorizer(authorize))
    with Coordinator(engine, shop.effects, background=False) as coordinator:
        for _ in range(2):
            with pytest.raises(Rejected, match="not authorized"):
                execute(coordinator, "INSERT INTO counters VALUES (3, 3)")
            execute(coordinator, "INSERT INTO entries VALUES ('a')")
    assert (shop.counters, shop.entries) == ([0, 0], ["a", "a"])


STRICT = {
    "execution_options": lambda url: create_engine(url).execution_options(isolation_level="SERIALIZABLE"),
    "create_engine": lambda url: create_engine(url, isolation_level="REPEATABLE READ"),
    "async": lambda url: create_async_engine(url, isolation_level="SERIALIZABLE"),
    "default": lambda url: create_engine(
        url, connect_args={"options": "-c default_transaction_isolation=serializable"}
    ),
}


@on_postgres
@pytest.mark.parametrize("how", STRICT)
def test_the_engines_isolation_level_keeps_an_update_from_being_lost(shop, how):
    @shop.declare()
    def add_ten(call: Call) -> None:
        n = call.connection.scalar(text("SELECT n FROM counters WHERE id = 1"))
        if call.attempt == 1:
            with shop.engine.begin() as other:
                other.execute(BUMP, {"id": 1})
        call.connection.execute(text("UPDATE counters SET n = :n WHERE id = 1"), {"n": n + 10})

    with Coordinator(STRICT[how](driven_by(shop.url)), shop.effects, background=False) as coordinator:
        for _ in range(2):
            run(coordinator.saga(), [(add_ten,)])
        with pytest.raises(Aborted, match=r"physical backout cannot run under .*READ COMMITTED"):
            run(coordinator.saga(backout="physical"), [(add_ten,)])
    assert shop.counters == [22, 0]


@on_postgres
@pytest.mark.parametrize("level", ["AUTOCOMMIT", "READ COMMITTED"])
def test_a_weaker_level_still_gives_a_transaction(shop, level):
    add, engine = shop.tool(), create_engine(driven_by(shop.url), isolation_level="SERIALIZABLE")
    shop.after["bad"] = lambda _: 1 / 0
    with Coordinator(engine.execution_options(isolation_level=level), shop.effects, background=False) as coordinator:
        with pytest.raises(Aborted):
            run(coordinator.saga(), [(add, "bad")])
        run(coordinator.saga(backout="physical" if level != "AUTOCOMMIT" else "compensate"), [(add, "a")])
    assert shop.entries == ["a"]


ADD = "INSERT INTO entries VALUES ('stray')"
SCRIPTS = [
    f"SELECT 1; ROLLBACK; {ADD}",
    f"/* a /* nested */ note */ abort; {ADD}",
    f"SELECT '--'; rollback work; {ADD}",
    f"SELECT E'\\''; ROLLBACK AND CHAIN; {ADD}; COMMIT",
    f"CLOSE ALL; {ADD}; END",
]
WAYS = {
    "SQLAlchemy": lambda connection, script: connection.exec_driver_sql(script),
    "the driver": lambda connection, script: connection.connection.execute(script),
    "composed": lambda connection, script: connection.connection.cursor().execute(psycopg.sql.SQL(script)),
}


@on_postgres
@pytest.mark.parametrize("way", WAYS)
def test_a_script_that_would_end_the_transaction_is_refused_before_it_runs(make, shop, way):
    add = shop.tool(undo=True)
    with make(shop.effects).saga():
        for script in SCRIPTS:
            shop.after["a"] = lambda connection, script=script: WAYS[way](connection, script)
            with pytest.raises(Rejected, match="do not begin, commit, roll back"):
                add("a")
    assert shop.entries == []


@on_postgres
def test_a_script_that_only_mentions_an_ending_runs(make, shop):
    has_bodies = int(shop.sql("SHOW server_version_num")[0]) >= 140000
    function = "CREATE FUNCTION one() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END;"
    script = f"""
        SAVEPOINT mine; INSERT INTO entries VALUES ('dropped'); ROLLBACK TO mine; -- ; commit
        {function if has_bodies else ""}
        DO $x$ BEGIN INSERT INTO entries VALUES ('; rollback;'); END $x$
    """
    add, shop.after["a"] = shop.tool(), lambda connection: connection.exec_driver_sql(script)
    run(make(shop.effects).saga(), [(add, "a")])
    assert shop.entries == ["; rollback;", "a"]


def test_the_driver_writes_nothing_after_its_own_rollback(make, shop):
    def go_on(connection):
        connection.connection.rollback()
        for statement in (ADD, "BEGIN", ADD, "COMMIT"):
            with suppress(Exception):
                connection.connection.execute(statement)

    add, shop.after["a"] = shop.tool(stageable=False), go_on
    with pytest.raises(Rejected):
        run(make(shop.effects).saga(), [(add, "a")])
    assert shop.entries == []


@on_sqlite
@pytest.mark.parametrize("script", [f"ROLLBACK; {ADD}", f"{ADD}; /* done */ END"])
def test_sqlites_executescript_is_refused(make, shop, script):
    add, shop.after["a"] = shop.tool(stageable=False), lambda connection: connection.connection.executescript(script)
    with pytest.raises(Rejected, match="do not begin, commit, roll back"):
        run(make(shop.effects).saga(), [(add, "a")])
    assert shop.entries == []


@pytest.mark.parametrize("escapes", [False, True])
def test_postgres_agrees_on_which_scripts_end_a_transaction(postgres_url, escapes):
    quotes = [("'", "'"), ("E'", "'"), ("$$", "$$"), ("$a$", "$a$"), ('1 AS "a', '"'), ("1 /*", "*/"), ("1 --", "\n")]
    inside = ["; rollback; ", "''", "\\'", "\\", "$$", "$b$", "/*", "*/", "--", '""', "é", "' ; select '", "'\n'"]
    others = ["ROLLBACK", "end", "ROLLBACK TO s", "Abort Transaction", "SELECT 1 AS commit", "SELECT 1 AS a$b$"]
    rng, verdicts = random.Random(0), []

    def statement():
        start, end = rng.choice(quotes)
        return rng.choice(others) if rng.random() < 0.3 else f"SELECT {start}{''.join(rng.sample(inside, 3))}{end}"

    with closing(psycopg.connect(postgres_url, autocommit=True, prepare_threshold=None)) as connection:
        connection.execute(f"SET standard_conforming_strings = {not escapes}")
        for _ in range(1500):
            script = "; ".join(statement() for _ in range(3))
            connection.execute("BEGIN; SAVEPOINT s")
            # After a syntax error none of it has run. Before PostgreSQL 14, a stray */ can be a postfix operator.
            with suppress(psycopg.errors.SyntaxError, psycopg.errors.UndefinedFunction):
                with suppress(psycopg.errors.NoActiveSqlTransaction):
                    connection.execute(script)
                verdicts.append(ended := connection.info.transaction_status.name == "IDLE")
                assert sql_text.ends_on_postgres(script, escapes=escapes) == ended, script
            connection.execute("ROLLBACK")
    assert min(verdicts.count(True), verdicts.count(False)) > 100
