"""A coordinator that was made before a fork. Each parent is a process of its own, so that pytest is never forked."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url, text

from saga import Call, Coordinator, SagaError, StoreError, effect
from saga.stores import forks
from tests.settling.children import exit_code
from tests.settling.world import World, on_sqlite, recovered, until

from .servers import on_postgres


def fork(work, *args):
    """Like a gunicorn or Celery worker, but with no exit handlers."""
    if pid := os.fork():
        return pid
    signal.alarm(60)
    try:
        work(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def shop(url, world, **options):
    @effect(read_only=True)
    async def price() -> int:
        return 900

    @effect(transactional=True, stageable=False)
    def look(call: Call) -> int:
        return call.connection.scalar(text("SELECT 1"))

    tools = [price, look, world.tool("charge", undo=True, timeout=60), world.tool("mail")]
    coordinator = Coordinator(url, tools, **options)

    def order(id, later=False):
        with coordinator.saga(id) as s:
            for tool in tools:
                s.call(tool)
            if later:
                s.commit_later(60)

    async def aorder(id):
        async with coordinator.saga(id) as s:
            for tool in tools:
                await s.acall(tool)

    return coordinator, order, aorder


def forking_under_load(url, world):
    _, order, aorder = shop(url, world)
    stop, failures = threading.Event(), []

    def child(n):
        order(f"child {n}")
        asyncio.run(aorder(f"async child {n}"))
        if n == 1:
            assert status(fork(order, "grandchild")) == 0

    def traffic(name):
        try:
            for n in iter(time.monotonic_ns, None):
                order(f"{name} {n}")
                if stop.is_set():
                    return
        except Exception as error:
            failures.append(error)

    pids = [fork(child, 0)]  # while the worker is creating the schema
    threads = [threading.Thread(target=traffic, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    for n in range(1, 6):
        until(lambda seen=len(world.ledger): len(world.ledger) > seen)  # noqa: B008
        pids.append(fork(child, n))
    stop.set()
    for thread in threads:
        thread.join()
    assert ([status(pid) for pid in pids], failures) == ([0] * 6, [])
    order("parent, last")


def test_children_of_a_busy_parent_work_and_so_does_the_parent(make, url, world, children):
    assert children.run(forking_under_load, url, world) == 0
    ids, coordinator = {row["saga"] for row in world.rows("request")}, make()
    assert {"grandchild", "parent, last", *(f"{kind}child {n}" for n in range(6) for kind in ("", "async "))} < ids
    assert {tuple(world.of(id, "request")) for id in ids} == {("charge", "mail")}
    assert {coordinator.receipt(id).state for id in ids} == {"committed"}


def parent_that_leaves(url, world):
    coordinator, order, _ = shop(url, world)
    order("parent")

    def child():
        order("first")
        world.note("ready", "")
        until(lambda: world.rows("parent is gone"))
        order("second", later=True)
        until(lambda: world.of("second") == ["charge", "mail"] and coordinator.receipt("second").state == "committed")
        world.note("done", "")

    fork(child)
    until(lambda: world.rows("ready"))
    coordinator.close()
    world.note("parent is gone", "")


def test_a_child_outlives_its_parent_with_a_worker_of_its_own_and_loses_no_write(make, url, world, children):
    children.start(parent_that_leaves, url, world)
    until(lambda: world.rows("done"))
    assert [make().receipt(id).state for id in ("parent", "first", "second")] == ["committed"] * 3


def killed_beside_its_child(url, world):
    charge = world.tool("charge", undo=True)
    coordinator = Coordinator(url, [charge], lease=1, background=False)

    def child():
        with coordinator.saga("child"):
            charge()
            until(lambda: world.rows("enough"))
        world.note("done", "")

    with coordinator.saga("parent", resume_within=0):
        charge()
        fork(child)
        until(lambda: world.of("child"))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_child_keeps_its_own_lease_and_not_its_dead_parents(make, url, world, children):
    children.start(killed_beside_its_child, url, world)
    until(lambda: world.of("child"))
    recovered(make([world.tool("charge", undo=True)]), "parent", "aborted")
    world.note("enough", "")
    until(lambda: world.rows("done"))
    assert (world.of("parent"), world.of("child")) == (["charge", "undo charge"], ["charge"])


def forking_in_a_block(url, path):
    """The child leaves the block, and the interpreter, as programs do."""
    world = World(Path(path))
    charge, mail = world.tool("charge", undo=True), world.tool("mail")
    coordinator = Coordinator(url, [charge, mail])
    with coordinator.saga("parent"):
        charge()
        mail()
        for ending in ("call", "exit", "commit"):
            if not (pid := os.fork()):
                if ending == "commit":
                    sys.excepthook = lambda kind, error, _: world.note("told", str(error))
                    return
                if ending == "call":
                    with pytest.raises(SagaError, match="forked"):
                        charge()
                sys.exit(0)
            assert status(pid) == (ending == "commit")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        assert world.requests == ["charge"]


def run_as_a_program(function, *args):
    code = f"import sys, {__name__} as it; it.{function.__name__}(*sys.argv[1:])"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], cwd=root, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


def test_a_child_that_is_forked_in_a_block_neither_calls_aborts_nor_commits_it(url, world):
    run_as_a_program(forking_in_a_block, url, world.path)
    assert world.requests == ["charge", "mail"]
    assert ["forked" in told for told in world.of(None, "told")] == [True]


def forking_in_a_transaction(url):
    store = Coordinator(url, background=False)._runtime.store
    store.prepare()
    for number, engine in enumerate([store.engine, store.user_engine]):
        connection = engine.connect()
        connection.execute(text(f"CREATE TABLE kept_{number} ()"))
        if not (pid := os.fork()):
            globals()["still_in_use_at_exit"] = connection
            sys.exit(0)
        assert status(pid) == 0
        connection.execute(text(f"SELECT * FROM kept_{number}"))
        connection.close()


@on_postgres
def test_a_childs_exit_does_not_end_its_parents_transaction(url):
    run_as_a_program(forking_in_a_transaction, url)


def killed_with_a_lock(url, world):
    store = Coordinator(url, background=False)._runtime.store
    with store.user_engine.begin() as connection:
        connection.execute(text("SELECT pg_advisory_xact_lock(1)"))
        fork(lambda: (world.note("forked", ""), until(lambda: world.rows("enough"), 50)))
        os.kill(os.getpid(), signal.SIGKILL)


@on_postgres
def test_a_child_does_not_keep_its_dead_parents_locks(url, world, children):
    children.start(killed_with_a_lock, url, world)
    until(lambda: world.rows("forked"))
    with psycopg.connect(url) as connection:
        until(lambda: connection.execute("SELECT pg_try_advisory_xact_lock(1)").fetchone()[0])
    world.note("enough", "")


def forking_with_the_file_open(url, world):
    _, order, _ = shop(url, world)
    order("before")

    def child():
        with pytest.raises(StoreError, match="Before forking"):
            order("child")

    with closing(sqlite3.connect(make_url(url).database)) as own:
        own.execute("SELECT * FROM saga_sagas").fetchall()
        assert status(fork(child)) == 0
    order("after")


@on_sqlite
def test_a_child_that_inherits_the_sqlite_file_open_refuses_it(url, world, children):
    assert children.run(forking_with_the_file_open, url, world) == 0
    assert {row["saga"] for row in world.rows("request")} == {"before", "after"}


def forking_past_a_stuck_thread(url, world):
    forks.PATIENCE = 0.1
    coordinator, order, _ = shop(url, world)
    inside, leave = threading.Event(), threading.Event()

    def stuck():
        with coordinator._runtime.store.connection():
            inside.set()
            leave.wait()

    threading.Thread(target=stuck).start()
    inside.wait()
    code = status(fork(order, "child"))
    leave.set()
    order("parent")
    sys.exit(code)


@on_postgres
def test_a_fork_does_not_wait_for_ever(url, world, children):
    assert exit_code(children.start(forking_past_a_stuck_thread, url, world)) == 0
    assert world.of("child") == world.of("parent") == ["charge", "mail"]
