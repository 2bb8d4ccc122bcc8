"""Who can read the files that hold a journal's data, and what is left in them."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import create_engine, event

from saga import Coordinator, StoreError, effect
from saga.effects.files import Workspace
from saga.stores import once

from .clinic import SECRET


@effect
def register(name: str) -> None: ...


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/saga.db{getattr(request, 'param', '')}"


def mode(path):
    return path.stat().st_mode & 0o777


def modes(folder):
    return {it.name: mode(it) for it in folder.glob("saga.db*")}


def all_three(bits):
    return dict.fromkeys(["saga.db", "saga.db-wal", "saga.db-shm"], bits)


def run(coordinator, id="s", name=SECRET):
    with coordinator.saga(id):
        register(name)


@pytest.mark.parametrize("given", ["url", "link", "engine", "engine that connects first", "migrate"])
def test_a_new_journal_is_its_owners_alone(url, tmp_path, saga_command, given):
    engine = create_engine(url)
    if given == "migrate":
        assert saga_command("migrate", "--database", url).exit_code == 0
    elif given == "link":
        (tmp_path / "link.db").symlink_to(tmp_path / "saga.db")
        url = url.replace("saga.db", "link.db")
    with Coordinator(engine if "engine" in given else url, effects=[register], background=False) as coordinator:
        if given == "engine that connects first":
            with engine.begin() as connection:
                coordinator.enqueue(connection, register, SECRET)
        run(coordinator)
        assert modes(tmp_path) == all_three(0o600)
    engine.dispose()


@pytest.mark.parametrize("as_engine", [False, True])
@pytest.mark.parametrize("chosen", [0o644, 0o660])
def test_an_existing_file_keeps_its_mode(url, tmp_path, chosen, as_engine):
    (tmp_path / "saga.db").touch()
    (tmp_path / "saga.db").chmod(chosen)
    with Coordinator(create_engine(url) if as_engine else url, effects=[register], background=False) as coordinator:
        run(coordinator)
        assert modes(tmp_path) == all_three(chosen)


@pytest.mark.parametrize(("in_use", "expected"), [(False, 0o600), (True, 0o644)])
def test_once_restricts_a_database_only_if_it_is_new(url, tmp_path, in_use, expected):
    engine = create_engine(url)
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA journal_mode = WAL"))
    with engine.begin() as db:
        if in_use:
            db.exec_driver_sql("CREATE TABLE charges (cents int)")
        once.create_table(db)
    assert modes(tmp_path) == all_three(expected)
    engine.dispose()


@pytest.mark.parametrize(("before", "expected"), [("", 0o600), ("an earlier export\n", 0o644)])
def test_an_export_into_a_new_file_is_private(make, url, tmp_path, before, expected):
    run(make([register]))
    (trail := tmp_path / "trail.jsonl").write_text(before)
    with trail.open("a") as output:
        subprocess.run([sys.executable, "-m", "saga", "export", "--database", url], stdout=output, check=True)
    assert (SECRET in trail.read_text(), mode(trail)) == (True, expected)


def test_uncommitted_text_is_private_in_any_shadow_folder_and_then_gets_the_usual_mode(make, tmp_path):
    for name in "root", "shadow":
        (tmp_path / name).mkdir()
    files = Workspace(tmp_path / "root", shadow=tmp_path / "shadow")
    with make(files.effects).saga():
        files.write("notes/a.txt", SECRET)
        assert [mode(it) for it in (tmp_path / "shadow").iterdir()] == [0o700]
    assert (mode(tmp_path / "shadow"), mode(tmp_path / "root/notes/a.txt")) == (0o755, 0o644)


def files_with_the_secret(folder):
    """Read in another process: closing the files here would drop this one's locks on them."""
    found = subprocess.run(["grep", "-l", SECRET, *folder.glob("saga.db*")], capture_output=True, text=True)
    return found.stdout.split()


REMOVALS = {
    "erase": lambda make: make().erase("s"),
    "prune": lambda make: make().prune(0),
    "reencrypt": lambda make: make(codec=Fernet(b"k" * 43 + b"=")).reencrypt(),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_what_is_removed_is_in_no_file_not_even_in_pages_freed_earlier(make, tmp_path, removal):
    coordinator = make([register])
    run(coordinator, name=SECRET * 2000)
    with closing(sqlite3.connect(tmp_path / "saga.db")) as careless:
        careless.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE copy AS SELECT * FROM saga_history; DROP TABLE copy;"
            " PRAGMA wal_checkpoint"
        )
    assert len(files_with_the_secret(tmp_path)) == 2
    REMOVALS[removal](make)
    assert files_with_the_secret(tmp_path) == []
    run(coordinator, "next", "Ada")
    assert coordinator.receipt("next").state == "committed"


@pytest.mark.parametrize("url", ["?timeout=0.01"], indirect=True)
@pytest.mark.parametrize("removal", REMOVALS)
def test_a_reader_that_keeps_the_old_bytes_is_reported_and_a_second_run_clears_them(make, tmp_path, removal):
    run(make([register]))
    with closing(sqlite3.connect(tmp_path / "saga.db")) as reader:
        reader.execute("BEGIN").execute("SELECT count(*) FROM saga_history").fetchall()
        with pytest.raises(StoreError, match=r"but the old bytes may still be in .*saga\.db.*Run this again"):
            REMOVALS[removal](make)
        assert files_with_the_secret(tmp_path)
    REMOVALS[removal](make)
    assert files_with_the_secret(tmp_path) == []
