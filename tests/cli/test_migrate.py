"""`saga migrate`, and what the other commands do without it."""

import signal
from contextlib import closing

import pytest
from sqlalchemy import inspect, text

from saga import Coordinator
from saga.stores.connect import open_store


def test_it_creates_a_journal_once_and_says_so(saga_command, url, make):
    done = saga_command("migrate", "--database", url)
    assert (done.exit_code, done.stdout.split(" at ")[0]) == (0, "Created the journal")
    with make(migrate=False).saga("first"):
        pass
    done = saga_command("migrate", SAGA_DATABASE_URL=url)
    assert done.exit_code == 0
    assert "is up to date" in done.stdout
    assert make().receipt("first").state == "committed"


def test_only_migrate_creates_a_schema(saga_command, postgres_url):
    where = ("--database", postgres_url, "--schema", "My Sagas")
    done = saga_command("prune", "--older-than", "1d", *where)
    assert done.exit_code == 1
    assert "there is no journal at" in done.stderr
    with closing(open_store(postgres_url)) as store:
        assert "My Sagas" not in inspect(store.engine).get_schema_names()
        assert "(schema My Sagas)" in saga_command("migrate", *where).stdout
        assert inspect(store.engine).get_table_names() == []
    with Coordinator(postgres_url, schema="My Sagas", migrate=False, background=False) as it, it.saga():
        pass
    assert "the history of 1 saga " in saga_command("prune", "--older-than", "0s", *where).stdout


def test_only_migrate_creates_a_file(saga_command, tmp_path):
    done = saga_command("prune", "--older-than", "1d", "--database", "sqlite:///typo.db")
    assert done.exit_code == 1
    assert f"there is no journal at sqlite:///{tmp_path}/typo.db" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_every_command_refuses_a_newer_schema(saga_command, url, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # this process is pytest's
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    (tmp_path / "shop.py").write_text(f"import saga\ncoordinator = saga.Coordinator({url!r})\n")
    with closing(open_store(url)) as store:
        with store.connection() as connection:
            connection.execute(text("UPDATE saga_version SET version_num = '9999'"))
        for words in (["migrate"], ["prune", "--older-than", "1d"], ["worker", "shop:coordinator"]):
            done = saga_command(*words, SAGA_DATABASE_URL=url)
            assert done.exit_code == 1
            assert "version 9999" in done.stderr
            assert "Upgrade staged-saga" in done.stderr
        with store.connection() as connection:
            assert connection.scalar(text("SELECT version_num FROM saga_version")) == "9999"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "--database or SAGA_DATABASE_URL"),
        (["--database", "mysql://ada:hunter2@db/shop"], 2, "SQLite or PostgreSQL"),
        (["--database", "sqlite:///saga.db", "--schema", "sagas"], 2, "SQLite has no schemas"),
        (["--database", "sqlite:///no/such/folder/saga.db"], 1, "no/such/folder"),
        (["--database", "sqlite:///notes.txt"], 1, "not a database"),
        (["--database", "postgresql://ada:hunter2@/shop?host={folder}"], 1, "cannot be used"),
    ],
)
def test_a_journal_that_cannot_be_used_gets_one_line(saga_command, tmp_path, words, code, message):
    (tmp_path / "notes.txt").write_text("some notes\n" * 100)
    done = saga_command("migrate", *(word.format(folder=tmp_path) for word in words))
    assert (done.exit_code, done.stderr.count("\n")) == (code, 1)
    assert message in done.stderr
    assert "hunter2" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "some notes\n" * 100
