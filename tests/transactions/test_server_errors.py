"""The server ends a statement, a transaction or a session through no fault of the call, which is then tried again."""

from contextlib import nullcontext, suppress

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from saga import Aborted, Call, Rejected, StoreError
from saga.stores import once, postgres
from saga.stores.connect import open_store
from tests.settling.world import Dropped, until
from tests.stores.servers import on_postgres

from .shop import run

pytestmark = on_postgres

TRANSIENT = "08006 08P01 25006 25P03 25P04 40001 40P01 53300 55P03 57014 57P01 57P02 57P03 57P05 72000".split()  # noqa: SIM905
OWN_FAULTS = ["22012", "23505", "25001", "42501", "54000", "55000"]


def raising(sqlstate):
    return f"DO $$ BEGIN RAISE 'as asked' USING ERRCODE = '{sqlstate}'; END $$"


def first_time(shop, name, act):
    shop.after[name] = lambda connection: shop.runs.count(name) > 1 or act(connection)


def fail_the_first(shop, event, sqlstate):
    """Have the server refuse the first statement of a kind, such as `UPDATE ON saga_sagas`."""
    name = "first_" + event.replace(" ", "_")
    shop.sql(
        f"CREATE SEQUENCE {name}",
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        f" IF nextval('{name}') = 1 THEN RAISE 'as asked' USING ERRCODE = '{sqlstate}'; END IF;"
        " RETURN NULL; END $$",
        f"CREATE TRIGGER {name} BEFORE {event} EXECUTE FUNCTION {name}()",
    )
    return lambda: shop.sql(f"SELECT last_value FROM {name}")[0] > 1


def wait_for_the_end(shop, connection):
    pid = connection.connection.driver_connection.info.backend_pid
    until(lambda: not shop.sessions(f"pid = {pid}"))


def end_session(shop, connection):
    shop.end_sessions(f"pid = {connection.connection.driver_connection.info.backend_pid}")


def test_each_sqlstate_is_tried_again_unless_it_is_the_calls_own_fault(make, shop):
    add = shop.tool(undo=True)
    with make(shop.effects).saga():
        for sqlstate in TRANSIENT + OWN_FAULTS:
            first_time(shop, sqlstate, lambda connection, it=sqlstate: connection.exec_driver_sql(raising(it)))
            with suppress(Rejected):
                add(sqlstate)
    assert (shop.entries, shop.runs) == (TRANSIENT, [*sorted(TRANSIENT * 2), *OWN_FAULTS])


def test_real_timeouts_are_tried_again(make, shop):
    def idle(setting):
        def act(connection):
            connection.exec_driver_sql(f"SET LOCAL {setting} = 20")
            wait_for_the_end(shop, connection)

        return act

    def busy(setting):
        return lambda connection: connection.exec_driver_sql(f"SET LOCAL {setting} = 20; SELECT pg_sleep(30)")

    def then_a_statement(act):
        return lambda connection: (act(connection), connection.exec_driver_sql("SELECT 1"))

    acts = {"statement": busy("statement_timeout"), "idle": idle("idle_in_transaction_session_timeout")}
    acts["idle, and goes on"] = then_a_statement(acts["idle"])
    if shop.sql("SELECT 1 FROM pg_settings WHERE name = 'transaction_timeout'"):  # from PostgreSQL 17
        acts |= {"transaction": busy("transaction_timeout"), "transaction, idle": idle("transaction_timeout")}
    add = shop.tool(undo=True)
    with make(shop.effects).saga():
        for name, act in acts.items():
            first_time(shop, name, act)
            add(name)
    assert (shop.entries, sorted(shop.runs)) == (sorted(acts), sorted([*acts] * 2))


def test_an_ended_session_is_tried_again_whatever_error_it_leads_to(make, shop):
    def wrapped(execute):
        try:
            execute("SELECT 1")
        except (sa.exc.DBAPIError, psycopg.Error) as error:
            raise LookupError("the repository failed") from error

    def swallowed(connection):
        with suppress(sa.exc.DBAPIError):
            connection.exec_driver_sql("SELECT 1")

    def in_a_savepoint(connection):
        with Session(connection) as session, session.begin_nested():
            session.execute(sa.text("SELECT 1"))

    reactions = {
        "wraps it": lambda connection: wrapped(connection.exec_driver_sql),
        "wraps the driver's": lambda connection: wrapped(connection.connection.driver_connection.execute),
        "ignores it": swallowed,
        "goes on": lambda connection: (swallowed(connection), connection.exec_driver_sql("SELECT 1")),
        "has a savepoint": in_a_savepoint,
    }
    add = shop.tool(undo=True)
    with make(shop.effects).saga():
        for name, react in reactions.items():
            first_time(shop, name, lambda connection, react=react: (end_session(shop, connection), react(connection)))
            add(name)
    assert shop.entries == sorted(reactions)


def test_an_error_is_tried_again_however_the_function_passes_it_on(make, shop):
    @shop.declare(stageable=False)
    def add(call: Call, how: str, fault: str) -> str:
        connection = call.connection
        shop.write(connection, name := f"{how}: {fault}")
        try:
            with connection.begin_nested() if "savepoint" in how else nullcontext():
                if shop.runs.count(name) == 1:
                    if fault == "ended":
                        end_session(shop, connection)
                    execute = connection.connection.execute if "driver" in how else connection.exec_driver_sql
                    execute(raising("22012" if fault == "ended" else fault))
        except (sa.exc.DBAPIError, psycopg.Error) as error:
            if "text" in how:
                return f"Error: {error}"
            if "wraps" in how:
                raise LookupError("the repository failed") from error
            if "hides" in how:
                raise LookupError("the repository failed") from None
            if how == "rejects":
                raise Rejected("busy") from error
            if how == "goes on":
                connection.exec_driver_sql("SELECT 1")
        if how == "savepoint, then a fault":
            raise ValueError("no such account")
        return name

    ways = ["text", "driver's text", "wraps", "hides", "savepoint, wraps", "savepoint, hides", "ignores", "goes on"]
    retried = [(how, fault) for how in ways for fault in ("57014", "40P01", "ended")]
    failed = [*((how, "22012") for how in ways), ("rejects", "57014"), ("savepoint, then a fault", "57014")]
    with make(shop.effects).saga():
        for case in [*retried, ("savepoint", "57014")]:
            add(*case)
        for case in failed:
            with pytest.raises(Rejected):
                add(*case)
    assert shop.entries == sorted(map(": ".join, [*retried, ("savepoint", "57014")]))
    assert shop.runs.count("savepoint: 57014") == 1


def test_a_timeout_that_the_caller_is_handling_is_not_taken_for_the_calls(make, shop):
    add = shop.tool(undo=True)
    shop.after |= {"python": lambda _: 1 / 0, "sql": lambda connection: connection.exec_driver_sql("SELECT 1 / 0")}
    with make(shop.effects).saga():
        try:
            shop.sql(raising("57014"))
        except sa.exc.DBAPIError:
            for name in shop.after:
                with pytest.raises(Rejected):
                    add(name)
    assert shop.runs == ["python", "sql"]


def test_a_timeout_aborts_a_physical_saga_and_a_calls_own_fault_does_not(make, shop):
    add = shop.tool()
    coordinator = make(shop.effects)
    for sqlstate in "25P04", "55000":
        shop.after[sqlstate] = lambda connection, it=sqlstate: connection.exec_driver_sql(raising(it))
    with pytest.raises(Aborted, match="transaction ended"):
        run(coordinator.saga(backout="physical"), [(add, "lost"), (add, "25P04")])
    with coordinator.saga(backout="physical"):
        add("kept")
        with pytest.raises(Rejected):
            add("55000")
    assert shop.entries == ["kept"]


def test_the_journals_own_work_goes_on_through_timeouts(make, shop, world):
    add, mail = shop.tool(undo=True), world.tool("mail", open_world=True, key="k", writes="inbox")
    coordinator = make([add, mail])
    coordinator.recover()
    events = ["INSERT ON saga_sagas", "INSERT ON saga_inbox", "INSERT ON saga_keys", "INSERT ON saga_places"]
    events += ["DELETE ON saga_history", "UPDATE ON saga_history"]
    met = [fail_the_first(shop, event, "25P04") for event in events]
    with coordinator.saga("order") as s:
        add("a")
        mail()
        s.commit_later(3600)
    met.append(fail_the_first(shop, "UPDATE ON saga_sagas", "25P04"))  # the claim
    coordinator.recover()
    assert (coordinator.receipt("order").state, shop.entries, world.ledger) == ("committed", ["a"], ["mail"])
    coordinator.erase("order", by="ann", why="asked")
    assert coordinator.prune(0) == (1, 0)
    assert all(was_met() for was_met in met)


def test_prune_takes_fewer_sagas_at_a_time_when_a_batch_times_out(make, shop):
    coordinator = make()
    for _ in range(7):
        run(coordinator.saga(), [])
    shop.sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " IF (SELECT count(DISTINCT uid) FROM gone) > 2 THEN RAISE 'as asked' USING ERRCODE = '57014'; END IF;"
        " RETURN NULL; END $$",
        "CREATE TRIGGER slow AFTER DELETE ON saga_history REFERENCING OLD TABLE AS gone EXECUTE FUNCTION slow()",
    )
    assert coordinator.prune(0) == (7, 0)
    assert shop.sql("SELECT count(*) FROM saga_sagas WHERE pruned") == [7]


def test_a_migration_that_times_out_is_tried_again(make, shop, world):
    shop.sql(
        "CREATE SEQUENCE changes",
        "CREATE FUNCTION third() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN"
        " IF nextval('changes') = 3 THEN RAISE 'as asked' USING ERRCODE = '25P04'; END IF; END $$",
        "CREATE EVENT TRIGGER third ON ddl_command_start EXECUTE FUNCTION third()",
    )
    assert run(make([mail := world.tool("mail")]).saga("order"), [(mail,)]).state == "committed"


def test_connections_to_a_demoted_server_are_replaced(make, shop):
    """A session that began under this setting stays read-only, as one to a former primary does."""
    add = shop.tool(undo=True)
    coordinator = make(shop.effects)
    run(coordinator.saga(), [(add, "a")])
    store = coordinator._runtime.store
    for engine in store.engines:
        for connection in [engine.connect() for _ in range(5)]:
            connection.exec_driver_sql("SET default_transaction_read_only = on")
            connection.commit()
            connection.close()
    with pytest.raises(Dropped), coordinator.saga():
        add("b")
        raise Dropped
    assert coordinator.prune(0) == (2, 0)
    assert shop.entries == ["a", "b", "undo b"]


def test_once_raises_the_servers_error_and_leaves_the_token_free(shop):
    with shop.engine.begin() as db:
        once.create_table(db)
    with pytest.raises(sa.exc.DBAPIError) as caught, shop.engine.begin() as db:
        once.run(db, "token", [], lambda db: [shop.write(db, "a"), end_session(shop, db)])
    assert caught.value.connection_invalidated
    with shop.engine.begin() as db:
        assert once.run(db, "token", [], lambda db: shop.write(db, "a")) == "a"
    assert shop.entries == ["a"]


def test_a_server_that_is_too_old_is_refused(url, shop, monkeypatch):
    major = int(shop.sql("SHOW server_version_num")[0]) // 10000
    monkeypatch.setattr(postgres, "_OLDEST", major + 1)
    with pytest.raises(StoreError, match=f"PostgreSQL {major}, and {major + 1} or later is needed") as caught:
        open_store(url).prepare()
    assert not caught.value.transient
    assert shop.sql("SELECT to_regclass('saga_version')") == [None]
