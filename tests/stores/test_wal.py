"""No checkpoint of SQLite's log can meet a writer, which could lose commits, and the log still stays small."""

import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from saga import Call, Coordinator, effect
from saga.stores import wal
from saga.stores.connect import open_store

LIMIT = 200_000
BULK = "x" * 20_000


@effect(stageable=False)
def upload(data: str) -> None: ...


@effect(transactional=True, stageable=False)
def insert(call: Call) -> int:
    call.connection.execute(sa.text("INSERT INTO files VALUES (:data)"), {"data": BULK})
    return call.connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar_one()


class Watched:
    """A file and an engine on it. At each checkpoint of the engine's, it notes whether another could begin a write."""

    def __init__(self, path):
        self.path, self.writable = path, []
        self.engine = sa.create_engine(f"sqlite:///{path}", connect_args={"check_same_thread": False})
        sa.event.listen(self.engine, "connect", self._watch)
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE files (data text)")

    def _watch(self, connection, _):
        connection.set_trace_callback(lambda sql: "wal_checkpoint" in sql and self.writable.append(self._can_write()))

    def _can_write(self):
        with closing(sqlite3.connect(self.path, timeout=0)) as other:
            try:
                return bool(other.execute("BEGIN IMMEDIATE"))
            except sqlite3.OperationalError:
                return False

    @property
    def log_size(self):
        return self.path.resolve().with_suffix(".db-wal").stat().st_size


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "LIMIT", LIMIT)
    monkeypatch.setattr(wal, "LOOK_EVERY", 0)
    (tmp_path / "link.db").symlink_to(tmp_path / "saga.db")  # the log is beside the real file
    return Watched(tmp_path / "link.db")


def test_every_checkpoint_is_made_under_the_write_lock(file):
    with Coordinator(file.engine, [upload, insert], background=False) as coordinator:
        for _ in range(30):
            with coordinator.saga():
                upload(BULK)
                assert insert().value == 0  # SQLite makes none of its own
            assert file.log_size < 2 * LIMIT
        assert 3 < len(file.writable) < 30
        coordinator.prune(0)
        assert file.log_size < 5000
    assert not any(file.writable)


@pytest.mark.parametrize("write", ["alone", "in a transaction"])
def test_writes_other_than_an_owners_keep_the_log_small_too(file, write):
    with closing(open_store(file.engine)) as store:
        store.prepare()
        for n in range(40):
            if write == "alone":
                store.take_key(str(n), "uid", BULK)
            else:
                with store.transaction() as connection:
                    connection.exec_driver_sql("INSERT INTO files VALUES (?)", (BULK,))
            assert file.log_size < 2 * LIMIT
    assert file.writable and not any(file.writable)


def test_a_long_reader_holds_up_no_saga_and_the_log_shrinks_after_it(file):
    def run(times):
        for _ in range(times):
            with coordinator.saga():
                upload(BULK)

    with Coordinator(file.engine, [upload], background=False) as coordinator:
        run(1)
        with closing(sqlite3.connect(file.path)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM saga_sagas").fetchall()
            run(15)
            assert file.log_size > 2 * LIMIT
        run(1)
        assert file.log_size <= LIMIT


def test_clearing_the_log_keeps_the_applications_user_version(file):
    with closing(open_store(file.engine)) as store, closing(sqlite3.connect(file.path)) as db:
        db.execute("PRAGMA user_version = 7")
        store.purge()
        assert db.execute("PRAGMA user_version").fetchone() == (7,)
