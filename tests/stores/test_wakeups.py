"""Workers are woken. None of them polls within a test's life, so a call that is sent was sent on a wake-up.

Coordinators share nothing but the database, so a second one stands for another process.
"""

import asyncio
import multiprocessing
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from benchmarks.postgres import Cluster, fresh_database
from benchmarks.proxy import Proxy
from saga import Coordinator, Pending, Unsettled, _worker, workflow
from saga.stores import notifications
from tests.settling.world import until

from .servers import on_postgres, pgbouncer, through

LEASE = 7200
TIMES = 3  # more than the rounds that a worker makes as it starts


@pytest.fixture(autouse=True)
def no_polls(monkeypatch):
    monkeypatch.setattr(_worker, "POLL", 3600.0)


@pytest.fixture
def mail(world):
    return world.tool("mail")


@contextmanager
def engine_on(url):
    options = {"connect_args": {"prepare_threshold": None}} if url.startswith("postgresql") else {}
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), **options)
    try:
        yield engine
    finally:
        engine.dispose()


@pytest.fixture
def engine(url):
    with engine_on(url) as engine:
        yield engine


def worker_on(url, effects, **options):
    return Coordinator(url, effects, lease=LEASE, **options)


def counted(worker):
    """A list that grows with each claim that it has finished."""
    store, claims = worker._runtime.store, []
    claim_due = store.claim_due

    def counting(*arguments):
        claims.append(len(claimed := claim_due(*arguments)))
        return claimed

    store.claim_due = counting
    return claims


def listeners(url):
    with psycopg.connect(url, autocommit=True) as connection:
        found = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'LISTEN saga_[0-9a-f]'"
        return [pid for (pid,) in connection.execute(f"{found} AND state = 'idle'")]


def at_rest(url, *workers):
    """Wait until each is listening, and has made the round that follows."""
    until(lambda: len(listeners(url)) == len(workers))
    for worker in (it._runtime.worker for it in workers):
        until(lambda worker=worker: (worker.polled_at or 0) > worker._woken_round_at > 0 and not worker._woken)


@contextmanager
def overheard(url, coordinator):
    """Yields a function that gives the payloads sent on its channel since the last call."""
    coordinator._runtime.store.prepare()
    channel, heard = notifications._channel(coordinator._runtime.store), []
    with psycopg.connect(url, autocommit=True) as connection:
        connection.add_notify_handler(lambda it: heard.append(it.payload))
        connection.execute(f"LISTEN {channel}")

        def since():
            coordinator._runtime.store.wakeups.flush()
            connection.execute(f"NOTIFY {channel}, 'end'")  # they arrive in the order of their commits
            until(lambda: "end" in heard, step=lambda: connection.execute("SELECT"))
            found, heard[:] = heard[:-1], []
            return found

        yield since


def enqueue_and_see_it_sent(app, engine, world, work, times=TIMES):
    for _ in range(times):
        with engine.begin() as connection:
            id = app.enqueue(connection, work).id
        until(lambda id=id: world.of(id) == ["mail"])


@pytest.mark.parametrize("worker_is", ["here", "elsewhere"])
def test_the_commit_of_an_enqueue_wakes_a_worker(make, world, engine, mail, worker_is):
    @workflow
    def mailing():
        mail()

    worker = make([mail], workflows=[mailing], background=True, lease=LEASE)
    app = worker if worker_is == "here" else make([mail], workflows=[mailing])
    enqueue_and_see_it_sent(app, engine, world, mail)
    enqueue_and_see_it_sent(app, engine, world, mailing, 1)


@on_postgres
def test_every_kind_of_connection_notifies_once_at_its_commit_with_no_payload(make, url, engine, mail):
    app = make([mail])

    async def awaited(heard):
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await app.enqueue(connection, mail, "secret")
        assert heard() == [""]
        for driver in ("psycopg", "asyncpg"):
            theirs = create_async_engine(url.replace("postgresql:", f"postgresql+{driver}:"))
            for begin in (theirs.connect, lambda theirs=theirs: AsyncSession(theirs)):
                async with begin() as connection:
                    await app.enqueue(connection, mail, "secret")
                    await connection.commit()
                assert heard() == [""]
            await theirs.dispose()

    with overheard(url, app) as heard:
        for begin in (engine.connect, lambda: Session(engine), lambda: psycopg.connect(url)):
            with begin() as connection:
                app.enqueue(connection, mail, "secret")
                connection.rollback()
                assert heard() == []
                app.enqueue(connection, mail, "secret")
                connection.commit()
            assert heard() == [""]
        asyncio.run(awaited(heard))


@on_postgres
def test_only_what_is_due_at_once_in_that_journal_notifies(make, url, world, engine, mail):
    staged = world.tool("staged", writes="inbox")
    app, neighbour = make([mail, staged]), make([mail], schema="neighbour")
    with overheard(url, app) as heard:
        with app.saga("ordinary"):
            mail()
            staged()
        with app.saga("open") as s:
            mail()
            s.suspend(60)
        with engine.begin() as connection:
            app.saga(not_before=60).enqueue(connection, mail)
            neighbour.enqueue(connection, mail)
        assert heard() == []
    with worker_on(url, [mail], schema="neighbour"):
        enqueue_and_see_it_sent(neighbour, engine, world, mail)


def test_a_report_and_commit_later_wake_a_worker_elsewhere(make, world):
    job, staged = world.tool("job", wait=0), world.tool("mail")
    world.after["job"] = lambda call: Pending()
    worker, app = make([job, staged], background=True, lease=LEASE), make([job, staged])
    for n in range(TIMES):
        with app.saga(f"later {n}") as s:
            staged()
            s.commit_later(60)
        assert worker.settled(f"later {n}").state == "committed"
    with pytest.raises(Unsettled), app.saga("reported") as s:
        s.call(job)
        staged()
    app.report(app.receipt("reported").operations[0].key, {"id": "job"})
    until(lambda: world.of("reported") == ["job", "mail"])


@on_postgres
def test_an_approval_from_the_command_line_wakes_a_worker(make, url, world):
    pay = world.tool("pay", approval=True)
    worker = make([pay], background=True, lease=LEASE)
    with worker.saga("s") as s:
        pay()
        s.commit_later(60)
    (wanted,) = until(worker.approvals)
    at_rest(url, worker)
    command = [sys.executable, "-m", "saga", "approve", wanted.key, "--by", "me", "--why", "fine", "--database", url]
    subprocess.run(command, check=True)
    until(lambda: world.ledger == ["pay"])


@on_postgres
def test_a_worker_that_lacks_the_effect_wakes_the_one_that_has_it(make, url, world, engine, mail):
    app, lacking = make([mail]), make([])
    with engine.begin() as connection:
        app.enqueue(connection, mail)
        app.enqueue(connection, mail)
    with overheard(url, lacking) as heard:
        lacking.recover()
        assert heard()


@on_postgres
def test_a_burst_shares_claims_and_workers_that_keep_losing_hold_back(make, url, world, engine, mail, monkeypatch):
    app, worker = make([mail]), make([mail], background=True, lease=LEASE)
    at_rest(url, worker)
    claims, serving = counted(worker), worker._runtime.worker
    monkeypatch.setattr(_worker, "_LONGEST_GAP", 3600.0)
    gap = serving._gap
    app._runtime.store.prepare()
    app._runtime.store.wakeups.send()
    until(lambda: serving._gap > gap)
    serving._gap = 3600.0
    for _ in range(20):
        with engine.begin() as connection:
            app.enqueue(connection, mail)
    until(lambda: serving._woken)
    with serving._changed:
        serving._gap = 0.5
        serving._changed.notify_all()
    until(lambda: len(world.ledger) == 20)
    assert claims[:2] == [0, 20]
    until(lambda: serving._gap < 0.5)


@on_postgres
def test_transactions_that_overlap_do_not_each_notify_as_they_commit(make, url, mail, monkeypatch):
    """Their commits would go one at a time."""
    app = make([mail])
    monkeypatch.setattr(notifications, "_GAP", 3600.0)
    monkeypatch.setattr(notifications, "_FIRST_LOOK", 3600.0)
    with overheard(url, app) as heard, ExitStack() as stack:
        first, *others = (stack.enter_context(psycopg.connect(url)) for _ in range(5))
        for connection in (first, *others):
            app.enqueue(connection, mail)
        first.rollback()
        for connection in others:
            connection.commit()
        assert heard() == [""]


@on_postgres
def test_a_pooler_is_sent_no_listen_and_wake_ups_still_pass_through_it(url, postgres_server, world, mail, monkeypatch):
    statements, execute = [], psycopg.Cursor.execute

    def noted(cursor, statement, *more, **options):
        statements.append(str(statement))
        return execute(cursor, statement, *more, **options)

    monkeypatch.setattr(psycopg.Cursor, "execute", noted)
    with pgbouncer(postgres_server) as port, engine_on(pooled := through(url, port)) as engine:
        with worker_on(pooled, [mail]) as app:
            enqueue_and_see_it_sent(app, engine, world, mail)
            until(lambda: not app._runtime.worker._listener._thread.is_alive())
        assert statements and not any("LISTEN" in it for it in statements)
        with worker_on(url, [mail]), Coordinator(pooled, [mail], background=False) as app:
            enqueue_and_see_it_sent(app, engine, world, mail)


@on_postgres
def test_a_listener_whose_connection_was_lost_without_a_word_makes_another(make, url, world, engine, mail, monkeypatch):
    monkeypatch.setattr(notifications, "_PING_EVERY", 0.1)
    monkeypatch.setattr("saga.stores.sockets.SILENCE", 0.3)
    with Proxy(url) as proxy, worker_on(proxy.url, [mail]) as worker:
        at_rest(url, worker)
        proxy.lose_connections()
        enqueue_and_see_it_sent(make([mail]), engine, world, mail, 1)


def _in_a_child(coordinator, url, world, mail):
    with engine_on(url) as engine:
        enqueue_and_see_it_sent(coordinator, engine, world, mail)
    coordinator.close()


@on_postgres
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_leaves_the_parents_listener_alone_and_closing_ends_it(make, url, world, engine, mail):
    worker = make([mail], background=True, lease=LEASE)
    at_rest(url, worker)
    before = listeners(url)
    child = multiprocessing.get_context("fork").Process(target=_in_a_child, args=(worker, url, world, mail))
    child.start()
    child.join()
    assert child.exitcode == 0
    until(lambda: listeners(url) == before)
    enqueue_and_see_it_sent(make([mail]), engine, world, mail, 1)
    worker.close()
    until(lambda: not listeners(url))


@pytest.fixture(scope="module")
def cluster(postgres_binaries):
    with Cluster({"fsync": False}) as cluster:
        yield cluster


def test_a_listener_that_does_not_read_cannot_fill_the_servers_queue(cluster, mail, monkeypatch):
    """It holds 8 GB, so the limit is set to one page."""
    monkeypatch.setattr(notifications, "_FULLEST", 1e-9)
    monkeypatch.setattr("saga.stores.outbox._built", {})
    with fresh_database(cluster.url) as url, Coordinator(url, [mail], background=False) as app:
        with overheard(url, app) as heard, psycopg.connect(url) as stuck, psycopg.connect(url) as connection:
            stuck.execute("LISTEN other")
            stuck.commit()
            stuck.execute("SELECT")  # it is sent nothing until this transaction ends
            for filler in "xyz":
                connection.execute("SELECT pg_notify('other', %s)", [filler * 7000])
            connection.commit()
            app.enqueue(connection, mail)
            connection.commit()
            app._runtime.store.wakeups.send()
            assert heard() == []
        assert app.recover() == 1


def test_after_a_restart_it_listens_again_and_two_phase_commit_wakes_it_too(cluster, world, mail):
    with fresh_database(cluster.url) as url, worker_on(url, [mail]) as worker:
        at_rest(url, worker)
        cluster.settings["max_prepared_transactions"] = 2
        cluster.restart()
        try:
            with Coordinator(url, [mail], background=False) as app, engine_on(url) as engine:
                enqueue_and_see_it_sent(app, engine, world, mail)
                at_rest(url, worker)
                with psycopg.connect(url, autocommit=True) as connection:
                    for id, end in (("dropped", "ROLLBACK"), ("kept", "COMMIT")):
                        connection.execute("BEGIN")
                        app.saga(id).enqueue(connection, mail)
                        connection.execute(f"PREPARE TRANSACTION '{id}'")
                        connection.execute(f"{end} PREPARED '{id}'")
                until(lambda: world.of("kept") == ["mail"])
                with overheard(url, app) as heard, engine.connect() as connection:
                    app.enqueue(connection, mail)
                    connection.rollback()
                    assert heard() == []
        finally:
            cluster.settings["max_prepared_transactions"] = 0
            cluster.restart()
