"""URLs, engines and schemas as people give them, against a server that asks for passwords and offers TLS."""

import logging
import os
import shutil
import ssl
import subprocess
import traceback
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
import sqlalchemy as sa
from psycopg import sql
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.postgres import Cluster, free_port, fresh_database, unprivileged
from saga import Coordinator, StoreError
from saga.stores import writer
from saga.stores.connect import open_store
from saga.stores.schema import VERSION_TABLE
from tests.missing import skip_or_fail
from tests.settling.world import on_sqlite, recovered, until

from .servers import on_postgres

PASSWORDS = {"plain": "hunter2", "at": "hun@ter@2", "percent": "hunter2%", "slash": "hun/ter?2#:", "hex": "hunter%32"}


@pytest.fixture(scope="module")
def secure(postgres_binaries):
    """The address of a server with a user for each password. `tls` is let in only over TLS."""
    if not shutil.which("openssl"):
        skip_or_fail("openssl is not installed")
    with Cluster({"fsync": False, "password_encryption": "scram-sha-256"}) as cluster:
        key, certificate = cluster.data_dir / "server.key", cluster.data_dir / "server.crt"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
        subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
        if account := unprivileged():
            os.chown(key, account["user"], account["group"])
        (cluster.data_dir / "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhostnossl all tls 127.0.0.1/32 reject\n"
            "host all all 127.0.0.1/32 scram-sha-256\n"
        )
        with psycopg.connect(cluster.url, autocommit=True) as admin:
            for user, password in {**PASSWORDS, "tls": "hunter2"}.items():
                admin.execute(sql.SQL("CREATE USER {} SUPERUSER PASSWORD {}").format(sql.Identifier(user), password))
        cluster.settings["ssl"] = True
        cluster.restart()
        yield f"127.0.0.1:{cluster.port}"


@pytest.fixture(scope="module")
def no_tls(postgres_binaries):
    with Cluster({"fsync": False}) as cluster:
        yield cluster.url


def charges(database, world, **options):
    """Run one saga, and return what the service saw of it."""
    charge = world.tool("charge", undo=True)
    with Coordinator(database, [charge], background=False, **options) as coordinator, coordinator.saga() as s:
        charge()
        assert "hun" not in repr(coordinator)
    return world.of(s.id)


def refusal(database, world, kind=(ValueError, StoreError), **options):
    with pytest.raises(kind) as caught:
        charges(database, world, **options)
    shown = "".join(traceback.format_exception(caught.value.with_traceback(None)))
    assert (world.requests, "hun" in shown, "ter2" in shown) == ([], False, False)
    return str(caught.value)


def ask(database, query):
    store = open_store(database)
    with store.connection() as connection:
        answer = connection.scalar(sa.text(query))
    store.close()
    return answer


@pytest.mark.parametrize(
    "form",
    [
        "postgres://plain:hunter2@{}/postgres",
        "postgresql+asyncpg://tls:hunter2@{}/postgres?ssl=require&prepared_statement_cache_size=0",
        "postgresql+psycopg2://tls:hunter2@{}/postgres?sslmode=require",
        "POSTGRESQL://tls:hunter2@{}/postgres?ssl=true&pgbouncer=true",
        ' "postgresql://plain:hunter2@{}/postgres"\r\n',
        "'postgresql://plain:hunter2@{}/postgres'",
        "postgresql://at:hun@ter@2@{}/postgres?application_name=a@b",
        "postgresql://percent:hunter2%@{}/postgres",
        "postgresql://slash:hun/ter?2#:@{}/postgres",
        "postgresql://{}/postgres?user=at&password=hun@ter@2",
        "postgresql://plain:hunter2@{0},{0}/postgres?target_session_attrs=read-write",
        *(f"postgresql://{user}:{quote(password, safe='')}@{{}}/postgres" for user, password in PASSWORDS.items()),
    ],
)
def test_a_url_as_it_is_found_connects(secure, world, form):
    assert charges(form.format(secure), world) == ["charge"]


@pytest.mark.parametrize(
    ("form", "fix"),
    [
        ("postgresql://hex:hunter%32@{}/postgres", "%25"),
        ("postgresql://plain:hunter2x@{}/postgres", "Check the password"),
        ("postgresql://plain:hun@ter/2@{}/postgres", "%40"),
        ("postgresql://plain:hunter2/postgres", "user:password@host"),
        ("postgresql://plain:hunter2@{}/missing", "does not exist"),
        ("postgresql://plain:hunter2@{}/postgres?ssl=maybe", "sslmode="),
        ("postgresql://plain:hunter2@{}/postgres?ssl", "needs a value"),
        ("postgresql://plain:hunter2@{}/postgres?ssl=require&sslmode=disable", "twice"),
        ("postgresql://plain:hunter2@{}/postgres?useSSL=true", "sslmode="),
        ("postgresql://plain:hunter2@{}/postgres?sslmode=verify-full&sslpassword=hunter2", "certificate"),
        ("postgresql://plain:hunter2@{}/postgres?schema=public", "schema="),
        ("jdbc:postgresql://{}/postgres?password=hunter2", "such as"),
        ("host={} password=hunter2", "such as"),
        ("mysql://plain:hunter2@{}/shop", "SQLite or PostgreSQL"),
        ("", "such as"),
        ("sqlite://", "name a file"),
        ("sqlite:///file:x?mode=memory&uri=true", "name a file"),
        ("sqlite://saga.db", "three slashes"),
        ("sqlite:////no/such/folder/saga.db", "/no/such/folder"),
    ],
)
def test_a_url_that_cannot_work_names_the_fix_and_not_the_password(secure, world, form, fix):
    assert fix in refusal(form.format(secure), world)


@pytest.mark.parametrize("database", [None, Path("saga.db"), b"sqlite:///saga.db"])
def test_what_is_no_url_is_refused(world, database):
    assert "must be a URL" in refusal(database, world, TypeError)


def test_tls_that_was_asked_for_is_never_dropped(no_tls, world):
    asyncpg, psycopg3 = (no_tls.replace("postgresql", f"postgresql+{driver}") for driver in ("asyncpg", "psycopg"))
    for database in (
        f"{no_tls}?ssl=require",
        f"{no_tls}?ssl=True",
        sa.make_url(f"{asyncpg}?ssl=require"),
        create_async_engine(f"{asyncpg}?ssl=require"),
        create_async_engine(asyncpg, connect_args={"ssl": "require"}),
        create_async_engine(psycopg3, connect_args={"sslmode": "require"}),
        sa.create_engine(psycopg3, connect_args={"sslmode": "require"}),
    ):
        assert "does not support SSL" in refusal(database, world)
    for setting in (True, ssl.create_default_context()):
        assert "sslrootcert=" in refusal(create_async_engine(asyncpg, connect_args={"ssl": setting}), world)


def test_the_workers_log_has_no_password(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(writer, "PATIENCE", 0.1)
    with Coordinator(f"postgresql://app:hun@ter2@127.0.0.1:{free_port()}/shop?sslpassword=hunter2") as coordinator:
        until(lambda: "keeps trying" in caplog.text)
        assert "ter2" not in caplog.text + repr(coordinator._runtime.store.engine)


def test_an_engines_arguments_and_listeners_are_used_and_it_is_left_as_it_was(secure, world):
    with fresh_database(f"postgresql://postgres@{secure}/postgres") as url:
        engine = sa.create_engine(
            sa.make_url(url).set(drivername="postgresql+psycopg", username="tls"),
            connect_args={"application_name": "theirs"},
            isolation_level="SERIALIZABLE",
            pool_size=1,
            max_overflow=0,
        )
        sa.event.listen(engine, "do_connect", lambda dialect, record, args, named: named.update(password="hunter2"))
        sa.event.listen(engine, "connect", lambda connection, _: connection.execute("SET search_path = shop"))
        with engine.begin() as held:  # its whole pool
            pool, driver = engine.pool, held.connection.driver_connection
            with psycopg.connect(url) as admin:
                admin.execute("CREATE SCHEMA shop")
            assert charges(engine, world) == ["charge"]
            assert ask(engine, "SHOW application_name") == "theirs"
        with engine.connect() as again:
            assert (engine.pool, again.connection.driver_connection) == (pool, driver)
            assert (driver.autocommit, driver.prepare_threshold) == (False, 5)
            assert again.get_isolation_level() == "SERIALIZABLE"
            assert again.scalar(sa.text("SELECT count(*) FROM shop.saga_sagas")) == 1
        engine.dispose()


@pytest.mark.parametrize("pool", [sa.NullPool, sa.StaticPool, sa.QueuePool])
def test_an_engine_with_a_creator_works_with_any_pool(postgres_url, world, pool):
    def creator():
        return psycopg.connect(postgres_url, autocommit=True)

    assert charges(sa.create_engine("postgresql+psycopg://", creator=creator, poolclass=pool), world) == ["charge"]


def test_engines_of_other_drivers_give_their_address_and_settings(url, world):
    parsed = sa.make_url(url)
    if parsed.drivername == "sqlite":
        engines = [sa.create_engine(url), create_async_engine(parsed.set(drivername="sqlite+aiosqlite"))]
    else:
        arguments = {"server_settings": {"application_name": "a b"}, "statement_cache_size": 0, "timeout": 9}
        engines = [
            create_async_engine(parsed.set(drivername="postgresql+asyncpg"), connect_args=arguments),
            create_async_engine(parsed.set(drivername="postgresql+psycopg")),
        ]
        assert ask(engines[0], "SHOW application_name") == "a b"
    assert [charges(database, world) for database in (*engines, parsed)] == [["charge"]] * 3
    assert ask(url, "SELECT count(*) FROM saga_sagas") == 3


@pytest.mark.parametrize("hook", ["async_creator", "do_connect", "connect"])
def test_an_async_engine_with_code_of_its_own_is_refused(postgres_url, world, hook):
    options = {hook: lambda: None} if hook == "async_creator" else {}
    engine = create_async_engine(sa.make_url(postgres_url).set(drivername="postgresql+asyncpg"), **options)
    if not options:
        sa.event.listen(engine.sync_engine, hook, lambda *_: None)
    assert "Pass a URL" in refusal(engine, world)


@on_postgres
def test_each_schema_is_a_journal_of_its_own_whatever_its_name(make, url, world):
    names = ["Sagas", "select", 'a "b"; c.d', "100% :x %s %(y)s", "{z} $1 'q' \\", "é" * 31]
    charge, mail = world.tool("charge", undo=True, key="order"), world.tool("mail")
    for name in names:
        coordinator = make([charge, mail], schema=name)
        with coordinator.saga("same id") as s:
            charge()
            mail()
            s.commit_later(60)
        coordinator.report(s.receipt.operations[0].key, {"id": "charge-id"})
        recovered(make([charge, mail], schema=name, migrate=False), "same id", "committed")
    assert world.ledger == ["charge", "mail"] * len(names)
    with psycopg.connect(url) as admin:
        used = admin.execute("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'saga%'").fetchall()
    assert sorted(name for (name,) in used) == sorted(names)


@pytest.mark.parametrize("name", ["", " sagas", "é" * 32, "pg_sagas", "a\0b", "a[0]", 7])
def test_a_name_that_postgres_would_cut_or_refuse_is_refused(postgres_url, world, name):
    assert "schema must be" in refusal(postgres_url, world, schema=name)


@on_sqlite
def test_sqlite_has_no_schemas(url, world):
    assert "a file of its own" in refusal(url, world, schema="sagas")


def test_a_missing_or_newer_schema_is_refused_before_anything_is_sent(url, world):
    assert "saga migrate" in refusal(url, world, migrate=False)
    store = open_store(url)
    store.prepare()
    with store.transaction() as connection:
        connection.execute(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    store.close()
    for migrate in (True, False):
        assert "Upgrade staged-saga" in refusal(url, world, migrate=migrate)
