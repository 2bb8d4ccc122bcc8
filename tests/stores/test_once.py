"""`once`, judged by the rows that a service's mutation left in its own table."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from runpy import run_path

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from saga import SagaError
from saga.stores import once

EXAMPLE = Path(__file__).parents[2] / "examples" / "once_service.py"
postgres_only = pytest.mark.parametrize("url", ["postgres"], indirect=True)


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


@pytest.fixture
def service_url(url):
    return url.replace("postgresql://", "postgresql+psycopg://") if "sqlite" not in url else f"{url}?timeout=60"


@pytest.fixture
def empty(service_url):
    engine = sa.create_engine(service_url)
    yield engine
    engine.dispose()


@pytest.fixture
def engine(empty):
    with empty.begin() as db:
        once.create_table(db)
        Base.metadata.create_all(db)
    return empty


def pay(db):
    return {"id": db.scalar(sa.insert(Entry).values(cents=900).returning(Entry.id))}


def refund(db, reply):
    db.execute(sa.insert(Entry).values(cents=-db.scalar(sa.select(Entry.cents).where(Entry.id == reply["id"]))))


def commit(engine, fn, *args, **options):
    with engine.begin() as db:
        return fn(db, *args, **options)


def ledger(engine):
    with engine.connect() as db:
        return db.scalars(sa.select(Entry.cents).order_by(Entry.id)).all()


def together(*jobs):
    barrier = threading.Barrier(len(jobs))

    def start(job):
        barrier.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(start, jobs))


def age(engine, token, by):
    update = sa.text("UPDATE once_tokens SET changed_at = changed_at - :by WHERE token = :token")
    commit(engine, sa.Connection.execute, update, {"by": by, "token": token})


def test_a_repeat_gets_the_first_reply(engine):
    assert commit(engine, once.lookup, "t") is None
    assert [commit(engine, once.run, "t", {}, pay) for _ in range(3)] == [{"id": 1}] * 3
    assert commit(engine, once.lookup, "t") == once.Record({"id": 1}, undone=False)
    assert ledger(engine) == [900]


def test_replies_come_back_equal(engine):
    replies = [None, (402, {"z": 1, "a": "\0\ud800é"}), [Decimal("9.10"), b"\xff", 2**80, datetime.now(UTC)]]
    for token, reply in zip("abc", replies, strict=True):
        assert repr(commit(engine, once.run, token, {}, lambda db, reply=reply: reply)) == repr(reply)
        assert repr(commit(engine, once.run, token, {}, pay)) == repr(reply)
    assert ledger(engine) == []


def test_other_arguments_are_refused_and_another_order_is_not(engine):
    first = commit(engine, once.run, "t", {"card": "4242", "split": {1: 2, 3: 4}}, pay)
    for other in ({"card": "4243", "split": {1: 2, 3: 4}}, {"card": "4242", "split": {1: 4, 3: 2}}, None):
        with pytest.raises(once.Mismatch, match="'t' was first used with other arguments"):
            commit(engine, once.run, "t", other, pay)
    assert commit(engine, once.run, "t", {"split": {3: 4, 1: 2}, "card": "4242"}, pay) == first
    assert ledger(engine) == [900]


def test_scopes_keep_clients_apart(engine):
    assert commit(engine, once.run, "t", 1, pay, scope="a") != commit(engine, once.run, "t", 2, pay, scope="b")
    assert commit(engine, once.undo, "t", refund, scope="c") is False
    assert commit(engine, once.lookup, "t") is None
    assert not commit(engine, once.lookup, "t", scope="a").undone
    assert ledger(engine) == [900, 900]


@pytest.mark.parametrize("open_db", [sa.Engine.connect, Session])
def test_the_callers_rollback_takes_token_and_mutation(engine, open_db):
    with open_db(engine) as db:
        once.run(db, "t", {}, pay)
        once.undo(db, "early", refund)
        db.rollback()
    assert ledger(engine) == []
    for token in ("t", "early"):
        commit(engine, once.run, token, {"other": 1}, pay)
    assert ledger(engine) == [900, 900]


def raises(db, *_):
    pay(db)
    raise KeyError


def bad_sql(db, *_):
    pay(db)
    db.execute(sa.insert(Entry).values(cents=None))


async def is_async(db, *_):
    pay(db)


@pytest.mark.parametrize(
    ("broken", "error"), [(raises, KeyError), (bad_sql, sa.exc.IntegrityError), (is_async, TypeError)]
)
def test_a_failure_leaves_nothing_even_if_the_caller_commits(engine, broken, error):
    with engine.begin() as db:
        db.execute(sa.insert(Entry).values(cents=1))
        with pytest.raises(error):
            once.run(db, "t", {}, broken)
    commit(engine, once.run, "t", {}, pay)
    with engine.begin() as db, pytest.raises(error):
        once.undo(db, "t", broken)
    assert ledger(engine) == [1, 900]
    commit(engine, once.undo, "t", refund)
    assert ledger(engine) == [1, 900, -900]


def test_a_reply_that_cannot_be_stored_takes_its_mutation_back(engine):
    with engine.begin() as db, pytest.raises(ValueError, match="the reply cannot be recorded"):
        once.run(db, "t", {}, lambda db: [pay(db), object()])
    assert ledger(engine) == []


def test_a_mutation_that_commits_is_never_run_again(engine):
    with Session(engine) as db, pytest.raises(sa.exc.InvalidRequestError):
        once.run(db, "t", {}, lambda db: [pay(db), db.commit()])
    for fn, *args in [(once.run, {}, pay), (once.undo, refund), (once.lookup,)]:
        with pytest.raises(SagaError, match="committed by itself"):
            commit(engine, fn, "t", *args)
    assert ledger(engine) == [900]


def test_orm_objects_go_with_their_token(engine):
    def add_and_fail(db):
        db.add(Entry(cents=1))
        raise KeyError

    for _ in range(2):
        with Session(engine) as db, db.begin():
            once.create_table(db)
            once.run(db, "t", {}, lambda db: db.add(Entry(cents=900)))
            with pytest.raises(KeyError):
                once.run(db, "u", {}, add_and_fail)
    assert ledger(engine) == [900]


def test_a_killed_service_leaves_neither_token_nor_mutation(engine, service_url):
    script = """
import os, signal, sys, sqlalchemy as sa
from saga.stores import once
with sa.create_engine(sys.argv[1]).begin() as db:
    once.run(db, "t", {}, lambda db: db.execute(sa.text("INSERT INTO ledger (cents) VALUES (1)")).rowcount)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, service_url]).returncode == -signal.SIGKILL
    commit(engine, once.run, "t", {}, pay)
    assert ledger(engine) == [900]


def test_concurrent_duplicates_have_one_winner(engine):
    for token in "abcde":
        replies = together(*[lambda token=token: commit(engine, once.run, token, {}, pay)] * 8)
        assert replies == [replies[0]] * 8
    assert ledger(engine) == [900] * 5


@postgres_only
@pytest.mark.parametrize(
    ("end", "second", "left"),
    [
        ("commit", (once.run, "t", {}, pay), [900]),
        ("rollback", (once.run, "t", {}, pay), [900]),
        ("commit", (once.undo, "t", refund), [900, -900]),
        ("rollback", (once.undo, "t", refund), []),
    ],
)
def test_a_second_request_waits_for_the_first_to_end(engine, end, second, left):
    waiting = sa.text("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
    with ThreadPoolExecutor() as pool, engine.connect() as db:
        once.run(db, "t", {}, pay)
        future = pool.submit(commit, engine, *second)
        while not commit(engine, sa.Connection.scalar, waiting):
            assert not future.done()
            time.sleep(0.01)
        assert commit(engine, once.lookup, "t") is None
        getattr(db, end)()
        future.result()
    assert ledger(engine) == left


@postgres_only
def test_an_old_snapshot_fails_and_does_not_duplicate(engine):
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as db:
        assert once.lookup(db, "t") is None
        first = commit(engine, once.run, "t", {}, pay)
        with pytest.raises(sa.exc.OperationalError, match="could not serialize"):
            once.run(db, "t", {}, pay)
        db.rollback()
        assert once.run(db, "t", {}, pay) == first
    assert ledger(engine) == [900]


def test_autocommit_is_refused(engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        with pytest.raises(ValueError, match="autocommit"):
            once.run(db, "t", {}, pay)
        assert once.lookup(db, "t") is None
    assert ledger(engine) == []


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_an_engine_that_sends_its_own_begin(engine):
    engine.dispose()
    sa.event.listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
    sa.event.listen(engine, "begin", lambda db: db.exec_driver_sql("BEGIN"))
    for end in ("rollback", "commit", "commit"):
        with engine.connect() as db:
            once.run(db, "t", end, pay)
            getattr(db, end)()
    assert ledger(engine) == [900]


def test_an_undo_runs_once_and_the_original_stays_undone(engine):
    commit(engine, once.run, "t", {}, pay)
    assert together(*[lambda: commit(engine, once.undo, "t", refund)] * 4) == [True] * 4
    with pytest.raises(once.Undone):
        commit(engine, once.run, "t", {}, pay)
    assert commit(engine, once.lookup, "t") == once.Record({"id": 1}, undone=True)
    assert ledger(engine) == [900, -900]


def test_an_early_undo_blocks_its_late_original(engine):
    for _ in range(2):
        assert commit(engine, once.undo, "t", refund) is False
        with pytest.raises(once.Undone, match="use a new token"):
            commit(engine, once.run, "t", {}, pay)
    assert commit(engine, once.lookup, "t") == once.Record(None, undone=True)
    assert ledger(engine) == []


def test_originals_racing_their_undos_leave_nothing(engine):
    def original(token):
        with suppress(once.Undone):
            commit(engine, once.run, token, {}, pay)

    ran = 0
    for token in "abcdefghij":
        _, first, _, second = together(
            *[lambda t=token: original(t), lambda t=token: commit(engine, once.undo, t, refund)] * 2
        )
        assert first == second
        ran += first
    assert ledger(engine) == [900, -900] * ran


def test_expiry_is_bounded_and_takes_the_oldest_first(engine):
    for hours, token in enumerate("abcde"):
        commit(engine, once.run, token, {}, pay)
        age(engine, token, hours * 3600)
    commit(engine, once.undo, "c", refund)
    commit(engine, once.run, "e", {}, pay)
    for count, left in [(2, "abc"), (1, "ac"), (0, "ac")]:
        assert commit(engine, once.expire, timedelta(minutes=30), limit=2) == count
        assert "".join(token for token in "abcde" if commit(engine, once.lookup, token)) == left
    commit(engine, once.run, "e", {"now": "new"}, pay)
    assert ledger(engine) == [900] * 5 + [-900, 900]


@postgres_only
def test_expiry_passes_over_a_token_in_use(engine):
    for token in "ab":
        commit(engine, once.run, token, {}, pay)
        age(engine, token, 7200)
    with engine.begin() as db:
        once.undo(db, "a", refund)
        assert commit(engine, once.expire, 3600) == 1
    assert commit(engine, once.lookup, "a").undone


def test_many_create_the_table_at_once(empty):
    together(*[lambda: commit(empty, once.create_table)] * 8)
    assert sa.inspect(empty).get_table_names() == ["once_tokens"]


def test_bad_input_is_named_and_changes_nothing(engine):
    for token in (None, "", " ", 7, b"t", "x" * 256, "a\0", "a\n", "\ud800"):
        for fn, *args in [(once.run, {}, pay), (once.undo, refund), (once.lookup,)]:
            with pytest.raises(once.BadToken, match="1 to 255"):
                commit(engine, fn, token, *args)
    with pytest.raises(ValueError, match="scope must be"):
        commit(engine, once.run, "t", {}, pay, scope=None)
    with pytest.raises(ValueError, match="the arguments cannot be recorded"):
        commit(engine, once.run, "t", object(), pay)
    with pytest.raises(TypeError, match=r"not Engine: use `with engine\.begin"):
        once.run(engine, "t", {}, pay)
    with pytest.raises(ValueError, match="older_than"):
        commit(engine, once.expire, 0)
    with pytest.raises(ValueError, match="limit"):
        commit(engine, once.expire, 60, limit=-1)
    assert ledger(engine) == []
    for token in ("'; -- %s :x", "".join(chr(0x20000 + 97 * n) for n in range(255))):
        assert commit(engine, once.run, token, {}, pay, scope=token) == commit(
            engine, once.run, token, {}, pay, scope=token
        )


@pytest.mark.parametrize("kind", ["connection", "session"])
def test_async_callers_use_run_sync(engine, service_url, kind):
    from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

    async def main():
        aengine = create_async_engine(service_url.replace("sqlite:", "sqlite+aiosqlite:"))
        source = aengine if kind == "connection" else async_sessionmaker(aengine)

        async def request(fn, *args):
            async with source.begin() as db:
                return await db.run_sync(fn, *args)

        try:
            replies = await asyncio.gather(*(request(once.run, "t", {}, pay) for _ in range(5)))
            assert replies == [{"id": 1}] * 5
            assert await request(once.undo, "t", refund)
            with pytest.raises(TypeError, match="run_sync"):
                async with source.begin() as db:
                    await db.run_sync(once.run, "rolled back", {}, pay)
                    once.run(db, "u", {}, pay)
        finally:
            await aengine.dispose()

    asyncio.run(main())
    assert ledger(engine) == [900, -900]


def test_the_example_sagas_leave_one_reservation(empty, service_url):
    done = subprocess.run([sys.executable, EXAMPLE, service_url], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "lost reply: committed; 8 lamps in stock",
        "early undo: aborted; 8 lamps in stock",
        "late original: 410; 8 lamps in stock",
        "first of two reservations; 3 lamps in stock",
        "second is refused: aborted; 8 lamps in stock",
    ], done.stderr
    assert commit(empty, sa.Connection.scalar, sa.text("SELECT count FROM stock")) == 8


def test_the_example_service_over_http(empty, service_url):
    example = run_path(str(EXAMPLE))
    with example["warehouse"](service_url) as server:

        def put(token, count):
            return example["send"](server.server_port, "PUT", token, {"item": "lamp", "count": count})

        assert together(*[lambda: put("a", 6)] * 4) == [(201, {"token": "a", "item": "lamp", "count": 6})] * 4
        assert [put(*request)[0] for request in [("a", 1), ("", 1), ("b", -1), ("b", 6)]] == [422, 400, 400, 409]
        for token in "ab":
            assert put("b", 6)[0] == 409
            example["send"](server.server_port, "DELETE", token)
    assert commit(empty, sa.Connection.scalar, sa.text("SELECT count FROM stock")) == 10
