"""The database is down, frozen, unreachable, locked or full. The waits are shortened; nothing else is."""

import asyncio
import os
import secrets
import signal
import sqlite3
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from benchmarks.postgres import Cluster, unprivileged
from benchmarks.proxy import Proxy
from saga import Call, Coordinator, StoreError, effect
from saga.stores import sockets, writer
from tests.settling.world import until


@pytest.fixture
def impatient(monkeypatch):
    """Call it with False once the database is back, so that a loaded machine is not taken for an outage."""
    usual = writer.PATIENCE, sockets.SILENCE

    def set_waits(short=True):
        monkeypatch.setattr(writer, "PATIENCE", 0.3 if short else usual[0])
        monkeypatch.setattr(sockets, "SILENCE", 0.3 if short else usual[1])

    return set_waits


@pytest.fixture(scope="module")
def cluster(postgres_binaries):
    with Cluster() as running:
        yield running


@contextmanager
def small_disk(megabytes):
    """A folder, and a way to fill its disk: a tmpfs of its own. Where mounting is not allowed, the way is None."""
    with tempfile.TemporaryDirectory(prefix="saga-disk-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=755", "tmpfs", name]
        if os.environ.get("SAGA_TEST_NO_MOUNT") or os.geteuid() or subprocess.run(mount).returncode:
            yield folder, None
            return

        @contextmanager
        def full():
            with open(folder / "ballast", "wb", buffering=0) as ballast, suppress(OSError):
                while True:
                    ballast.write(bytes(1 << 20))
            yield
            (folder / "ballast").unlink()

        try:
            yield folder, full
        finally:
            subprocess.run(["umount", "--lazy", name], check=True)


def processes(cluster):
    postmaster = int((cluster.data_dir / "postmaster.pid").read_text().split()[0])
    with psycopg.connect(cluster.url) as admin:
        rows = admin.execute("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()").fetchall()
    return [postmaster, *(pid for (pid,) in rows)]


def stopped(request):
    cluster = request.getfixturevalue("cluster")

    @contextmanager
    def outage():
        cluster.stop("immediate")
        try:
            yield
        finally:
            cluster.start()

    yield cluster.url, outage


def frozen(request):
    cluster = request.getfixturevalue("cluster")

    def send(pids, number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    @contextmanager
    def outage():
        send(pids := processes(cluster), signal.SIGSTOP)
        try:
            yield
        finally:
            send(pids, signal.SIGCONT)

    yield f"{cluster.url}?connect_timeout=2", outage


def unreachable(request):
    with Proxy(request.getfixturevalue("postgres_url")) as proxy:

        @contextmanager
        def outage():
            proxy.lose_connections(and_new_ones=True)
            yield
            proxy.mend()

        yield sa.make_url(proxy.url).update_query_dict({"connect_timeout": "2"}), outage


def postgres_full(request):
    request.getfixturevalue("postgres_binaries")
    with small_disk(128) as (folder, full), Cluster(data_dir=folder / "data") as cluster:

        @contextmanager
        def limited():
            """The server may write to no file. Only its own user can set that limit."""
            for pid in processes(cluster):
                subprocess.run(["prlimit", f"--pid={pid}", "--fsize=0:"], cwd="/", **unprivileged())
            yield
            cluster.restart(immediate=True)

        yield cluster.url, full or limited


def sqlite_full(request):
    with small_disk(16) as (folder, full):
        engine, connections = sa.create_engine(f"sqlite:///{folder}/saga.db"), []
        pages = ["PRAGMA max_page_count = 1000000"]

        @sa.event.listens_for(engine, "connect")
        def limit(connection, _):
            connections.append(connection)
            connection.execute(pages[0])

        def allow(count):
            pages[0] = f"PRAGMA max_page_count = {count}"
            for connection in connections:
                with suppress(sqlite3.ProgrammingError):
                    connection.execute(pages[0])

        @contextmanager
        def limited():
            allow(1)
            yield
            allow(1000000)

        yield engine, full or limited


def sqlite_locked(request):
    path = request.getfixturevalue("tmp_path") / "saga.db"

    @contextmanager
    def outage():
        with closing(sqlite3.connect(path, timeout=30)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield

    yield f"sqlite:///{path}?timeout=0.2", outage


@pytest.fixture(
    params=[stopped, frozen, unreachable, postgres_full, sqlite_full, sqlite_locked], ids=lambda it: it.__name__
)
def trouble(request):
    # A full disk takes small writes, so a worker would take over a saga whose lease ran out during the outage.
    lease = 12 if request.param in (postgres_full, sqlite_full) else 2
    for database, outage in request.param(request):
        yield database, outage, lease


def test_in_an_outage_nothing_is_sent_callers_are_told_and_work_goes_on_afterwards(trouble, world, impatient):
    database, outage, lease = trouble
    charge, hotel = world.tool("charge", undo=True), world.tool("hotel", undo=True)
    bulk = secrets.token_hex(100_000)  # more than the room that is left in any page
    ids = [secrets.token_hex(4) for _ in range(4)]
    met, began = threading.Barrier(3, timeout=60), threading.Event()

    def between_calls():
        with coordinator.saga(ids[0], resume_within=0):
            charge()
            met.wait()
            began.wait(60)
            hotel(bulk)

    def in_a_call():
        with coordinator.saga(ids[1], resume_within=0):
            hotel()
            charge(bulk)

    def reply_in_the_outage(call):
        met.wait()
        began.wait(60)
        return {"id": bulk}

    async def new_saga():
        async with coordinator.saga(ids[2], resume_within=0) as s:
            await s.acall(charge, bulk)

    world.after["hotel"] = reply_in_the_outage
    with Coordinator(database, [charge, hotel], lease=lease) as coordinator, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(between_calls), pool.submit(in_a_call)]
        met.wait()
        impatient()
        with outage():
            began.set()
            callers.append(pool.submit(asyncio.run, new_saga()))
            errors = [caller.exception(timeout=60) for caller in callers]
            assert [type(error) for error in errors] == [StoreError] * 3
            assert all("cannot be used" in str(error) for error in errors)
            assert sorted(world.requests) == ["charge", "hotel"]
            impatient(False)

        # The hotel has neither a key nor a probe, so only the reply that was kept through the outage lets it be undone.
        until(lambda: len(world.ledger) == 4, 60)
        with coordinator.saga(ids[3]):
            charge()
        until(lambda: [coordinator.receipt(id).state for id in ids[:2]] == ["aborted"] * 2)
    expected = [["charge", "undo charge"], ["hotel", "undo hotel"], [], ["charge"]]
    assert [world.of(id, "request") for id in ids] == expected


def test_a_connection_that_went_silent_is_replaced_and_the_caller_sees_nothing(postgres_url, world, monkeypatch):
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    with Proxy(postgres_url) as proxy, Coordinator(proxy.url, [charge, mail], background=False) as coordinator:
        with coordinator.saga("s"):
            charge()
            monkeypatch.setattr(sockets, "SILENCE", 1.0)
            proxy.lose_connections()
            mail()
        assert coordinator.receipt("s").state == "committed"
    assert world.requests == ["charge", "mail"]


def test_a_restart_during_the_recovery_of_fifty_sagas_duplicates_nothing(cluster, world):
    tools = [world.tool("wire"), world.tool("mail", open_world=True)]
    ids, restarted = [f"recovered {n}" for n in range(50)], threading.Event()
    with Coordinator(cluster.url, tools, background=False) as planner:
        for id in ids:
            with planner.saga(id) as s:
                for tool in tools:
                    tool()
                s.commit_later(600)

    def half_are_in_flight(call):
        if call.saga_id in ids[::2]:
            restarted.wait(60)

    world.after["wire"] = half_are_in_flight
    with Coordinator(cluster.url, tools, lease=3) as worker:
        until(lambda: len(world.ledger) >= 15)
        cluster.stop("immediate")
        restarted.set()
        assert len(world.ledger) < 100
        cluster.start()
        until(lambda: all(worker.receipt(id).state == "committed" for id in ids), 60)
    assert [world.of(id, "request") for id in ids] == [["wire", "mail"]] * 50


def test_the_applications_sql_may_be_slow_but_not_frozen(postgres_url, monkeypatch, impatient):
    @effect(transactional=True, stageable=False)
    def slow(call: Call, then_freeze: bool = False) -> None:
        call.connection.execute(sa.text("INSERT INTO ledger VALUES (:id)"), {"id": call.saga_id})
        if then_freeze:
            impatient()
            proxy.lose_connections(and_new_ones=True)
        call.connection.execute(sa.text("SELECT pg_sleep(1.5)"))

    with psycopg.connect(postgres_url, autocommit=True) as admin, Proxy(postgres_url) as proxy:
        admin.execute("CREATE TABLE ledger (id text)")
        url = sa.make_url(proxy.url).update_query_dict({"connect_timeout": "2"})
        with Coordinator(url, [slow], background=False) as coordinator:
            with coordinator.saga("slow") as s:
                monkeypatch.setattr(sockets, "SILENCE", 1.0)
                slow()
            assert s.receipt.state == "committed"
            with pytest.raises(StoreError, match="cannot be used"), coordinator.saga("frozen"):
                slow(then_freeze=True)
            proxy.mend()
            impatient(False)
        assert admin.execute("SELECT * FROM ledger").fetchall() == [("slow",)]


def test_closing_leaves_no_connection_and_no_open_transaction(postgres_url):
    @effect(transactional=True)
    def note(call: Call) -> None:
        call.connection.execute(sa.text("CREATE TABLE ledger ()"))

    coordinator = Coordinator(postgres_url, [note])
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        with pytest.raises(StoreError, match="closed"), coordinator.saga(backout="physical"):
            note()
            assert admin.execute(others).fetchall()
            coordinator.close()
            until(lambda: not admin.execute(others).fetchall(), 20)
        assert admin.execute("SELECT to_regclass('ledger')").fetchone() == (None,)
