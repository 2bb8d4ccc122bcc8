"""An application whose tables are in the journal's database. No constraint on `entries` hides a duplicate."""

import asyncio
import os
import signal
import time
from contextlib import contextmanager

import pytest
from sqlalchemy import NullPool, create_engine, event, make_url, text

from benchmarks.proxy import Proxy
from saga import Call, effect
from tests.settling.world import QUICK, until

INSERT = text("INSERT INTO entries (name) VALUES (:name)")
BUMP = text("UPDATE counters SET n = n + 1 WHERE id = :id")

each_tool = pytest.mark.parametrize("is_async", [False, True], ids=["sync tool", "async tool"])


def driven_by(url, postgres="psycopg", sqlite="pysqlite"):
    url = make_url(url)
    kind = url.get_backend_name()
    return url.set(drivername=f"{kind}+{sqlite if kind == 'sqlite' else postgres}")


class Shop:
    """`after[name]` runs in the transaction, once the entry `name` is written. An undo writes `undo name`."""

    def __init__(self, url):
        self.url, self.engine = url, create_engine(driven_by(url), poolclass=NullPool)
        self.after, self.effects, self.runs = {}, [], []

    @contextmanager
    def created(self):
        self.sql(
            "CREATE TABLE entries (name text)",
            "CREATE TABLE counters (id int PRIMARY KEY, n int)",
            "INSERT INTO counters VALUES (1, 0), (2, 0)",
        )
        yield self
        self.engine.dispose()

    def sql(self, *statements):
        with self.engine.begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None

    @property
    def entries(self):
        return sorted(self.sql("SELECT name FROM entries"))

    @property
    def counters(self):
        return self.sql("SELECT n FROM counters ORDER BY id")

    def end_leases(self):
        """In place of waiting for them to run out."""
        self.sql(f"UPDATE saga_sagas SET due = {time.time() - 1} WHERE held")

    def sessions(self, condition):
        return self.sql(f"SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND {condition}")

    def end_sessions(self, condition):
        pids = f"pid = ANY ('{{{','.join(map(str, self.sessions(condition)))}}}')"
        self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {pids}")
        until(lambda: not self.sessions(pids))

    @property
    def open_transactions(self):
        return self.sessions("starts_with(state, 'idle in transaction')")

    def write(self, connection, name):
        self.runs.append(name)
        connection.execute(INSERT, {"name": name})
        if name in self.after:
            self.after[name](connection)
        return name

    def tool(self, name="add", *, is_async=False, undo=False, **options):
        def add(call: Call, name: str) -> str:
            return self.write(call.connection, name)

        async def add_async(call: Call, name: str) -> str:
            return await call.connection.run_sync(self.write, name)

        tool = self.declare(name=name, **options)(add_async if is_async else add)
        if undo:
            tool.compensate(retry=QUICK)(lambda call, result: self.write(call.connection, f"undo {result}"))
        return tool

    def declare(self, **options):
        def declare(fn):
            self.effects.append(effect(fn, **{"transactional": True, "retry": QUICK, **options}))
            return self.effects[-1]

        return declare


def run(saga, calls, async_caller=False):
    """Make `calls`, each an effect and its arguments, in the saga's block. Returns the receipt."""

    async def plan():
        async with saga:
            for call in calls:
                await saga.acall(*call)

    if async_caller:
        asyncio.run(plan())
    else:
        with saga:
            for call in calls:
                saga.call(*call)
    return saga.receipt


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def at_commit(act):
    """A hook for `Shop.after`: `act` runs when COMMIT is about to be sent."""
    return lambda connection: event.listen(connection, "commit", lambda _: act())


def once_committed(act):
    """A hook for `Shop.after`: `act` runs when the database has committed, before the coordinator learns of it."""

    def hook(connection):
        commit = connection.dialect.do_commit

        def commit_and_act(driver):
            del connection.dialect.do_commit
            commit(driver)
            act()

        connection.dialect.do_commit = commit_and_act

    return hook


class CommitCutter(Proxy):
    """Once armed, it drops the connection that carries the next COMMIT: before the server gets it, or after."""

    arm = Proxy.cut_next_commit
