import os
import signal
import threading
from pathlib import Path

import pytest

from saga import Aborted, Busy, Call, Coordinator, InvalidCall, NotSent, Rejected, Unsettled, effect
from saga.effects.files import MAX_BYTES, Workspace
from tests.settling.children import Children
from tests.settling.world import recovered

BEFORE = {"a.txt": "old a", "b.txt": "old b", "docs": None, "docs/c.txt": "old c"}
AFTER = {"a.txt": "new a", "docs": None, "docs/c.txt": "new c", "new": None, "new/d.txt": "new d"}


def tree(root):
    return {str(it.relative_to(root)): None if it.is_dir() else it.read_text() for it in root.rglob("*")}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root" / "docs").mkdir(parents=True)
    for path, text in BEFORE.items():
        if text:
            (tmp_path / "root" / path).write_text(text)
    yield tmp_path / "root"
    assert tree(tmp_path / ".root.shadow") == {}, "something was left in the shadow"


@pytest.fixture
def files(root):
    return Workspace(root)


def change_all(files):
    files.write("a.txt", "draft")
    files.write("new/d.txt", "new d")
    files.delete("b.txt")
    files.edit("docs/c.txt", "old", "new")
    files.write("a.txt", "new a")


def test_a_saga_reads_its_own_writes_and_others_see_them_at_commit(make, root, files):
    (root / "a.txt").chmod(0o751)
    coordinator = make(files.effects)
    with coordinator.saga():
        change_all(files)
        assert [files.read(path).value.text for path in ("a.txt", "docs/c.txt")] == ["new a", "new c"]
        assert not files.read("b.txt").value.exists
        assert (files.list().value, files.list("new/").value) == (["a.txt", "docs/", "new/"], ["d.txt"])
        assert tree(root) == BEFORE
        with coordinator.saga("other"):  # it neither sees the first saga, nor waits for it
            assert files.read("a.txt").value.text == "old a"
            assert files.list().value == ["a.txt", "b.txt", "docs/"]
    assert tree(root) == AFTER
    assert (root / "a.txt").stat().st_mode & 0o777 == 0o751


def test_an_abort_leaves_nothing_and_takes_no_reader_with_it(make, root, files):
    coordinator = make(files.effects)
    with coordinator.saga("writer") as s:
        change_all(files)
        s.suspend(60)
    with coordinator.saga():
        files.read("a.txt")
        assert coordinator.abort("writer").residue == []
    assert tree(root) == BEFORE


def test_a_file_that_is_made_and_deleted_never_appears(make, root, files):
    with make(files.effects).saga():
        files.write("tmp/x", "x")
        files.delete("tmp/x")
        assert files.list().value == ["a.txt", "b.txt", "docs/"]
    assert tree(root) == BEFORE


@pytest.mark.parametrize("path", ["a.txt", "b.txt", "docs/c.txt", "new/d.txt", "new"])
def test_someone_elses_change_aborts_before_anything_is_applied(make, root, files, path):
    with pytest.raises(Aborted, match=r"someone else has changed|new is a file") as caught, make(files.effects).saga():
        change_all(files)
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text("theirs")
        theirs = tree(root)
    assert (tree(root), caught.value.receipt.needs_attention) == (theirs, False)


def test_its_check_finds_a_conflict_before_other_irreversible_effects_go(make, root, files):
    paid = []
    pay = effect(lambda: paid.append(1), name="pay")
    with pytest.raises(Aborted, match=r"b\.txt"), make([*files.effects, pay], checks=[files.files_unchanged]).saga():
        pay()
        change_all(files)
        (root / "b.txt").write_text("theirs")
    assert paid == []


@pytest.mark.parametrize("path", ["a.txt", "missing.txt"])
def test_a_change_between_a_read_and_the_write_is_not_overwritten(make, root, files, path):
    with make(files.effects).saga("s") as s:
        files.read(path)
        s.suspend(60)
    (root / path).write_text("theirs")
    again = Workspace(root)
    with make(again.effects).resume("s"):
        for _ in range(2):
            with pytest.raises(Rejected, match="read it again"):
                again.write(path, "mine")
        again.write(path, again.read(path).value.text + " and mine")
    assert (root / path).read_text() == "theirs and mine"


def test_a_discarded_branchs_writes_vanish(make, root, files):
    with make(files.effects).saga() as s:
        files.write("a.txt", "parent")
        with s.branch("lost") as lost:
            change_all(files)
        lost.discard()
        assert files.read("a.txt").value.text == "parent"
        with s.branch("kept"):
            files.edit("a.txt", "parent", "kept")
    assert tree(root) == BEFORE | {"a.txt": "kept"}


def test_a_late_attempt_of_a_discarded_write_does_not_come_back(make, root, files):
    with make(files.effects).saga() as s:
        files.write("a.txt", "kept")
        with s.branch("lost") as lost:
            key = files.write("a.txt", "lost").key
        lost.discard()
        with pytest.raises(NotSent):
            files.write.fn(Call(key), "a.txt", "lost")
    assert tree(root) == BEFORE | {"a.txt": "kept"}


def test_what_read_a_discarded_branchs_write_cannot_commit(make, root, files):
    with pytest.raises(Aborted, match="discarded"), make(files.effects).saga() as s:
        with s.branch("lost") as lost:
            files.write("a.txt", "guess")
        files.write("b.txt", files.read("a.txt").value.text)
        lost.discard()
    assert tree(root) == BEFORE


def test_two_sagas_take_turns_at_a_file_however_they_spell_it(make, root):
    files = Workspace(root, wait=0.05)
    coordinator = make(files.effects)
    with coordinator.saga("first"):
        files.write("a.txt", "first")
        with coordinator.saga("other"):
            for path in "./a.txt", "docs/../a.txt", str(root / "a.txt"):
                with pytest.raises(Busy, match="first"):
                    files.write(path, "second")
    assert tree(root) == BEFORE | {"a.txt": "first"}


def test_sagas_that_append_at_once_lose_nothing(make, root, files):
    coordinator = make(files.effects)

    def append():
        with coordinator.saga(touches=[files.resource("log")]):
            files.write("log", files.read("log").value.text + "x")

    threads = [threading.Thread(target=append) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (root / "log").read_text() == "xxxx"


def commit_and_die(url, root, step, when):
    """Killed at the commit's nth rename or removal."""
    files, count = Workspace(root), iter(range(1, 100))

    def fatal(real):
        def wrapped(*args, **kwargs):
            real(*args, **kwargs)
            if next(count) == when:
                os.kill(os.getpid(), signal.SIGKILL)

        return wrapped

    with Coordinator(url, effects=files.effects, lease=1, background=False).saga("s"):
        change_all(files)
        setattr(os, step, fatal(getattr(os, step)))


@pytest.mark.parametrize(
    ("step", "when"), [("replace", 1), ("replace", 2), ("replace", 4), ("unlink", 1), ("unlink", 3)]
)
def test_a_commit_that_is_killed_is_finished_by_another_process(make, url, root, files, step, when):
    coordinator = make(files.effects)
    coordinator.recover()
    with Children() as children:
        assert children.run(commit_and_die, url, root, step, when) == -signal.SIGKILL
    assert coordinator.receipt("s").state == "committing"
    assert "draft" not in tree(root).values()
    recovered(coordinator, "s", "committed")
    assert tree(root) == AFTER


def test_recovery_overwrites_nobody(make, url, root, files):
    coordinator = make(files.effects)
    with Children() as children:
        assert children.run(commit_and_die, url, root, "replace", 1) == -signal.SIGKILL
    (root / "new/d.txt").write_text("changed after it was applied")
    (root / "docs/c.txt").write_text("changed before")
    receipt = recovered(coordinator, "s", "flagged")
    assert (receipt.state, (root / "docs/c.txt").read_text()) == ("committing", "changed before")
    (root / "docs/c.txt").write_text("old c")
    coordinator.retry(next(it.key for it in receipt.operations if it.effect == "edit_file"), by="me", why="put back")
    recovered(coordinator, "s", "committed")
    assert tree(root) == AFTER | {"new/d.txt": "changed after it was applied"}


@pytest.mark.parametrize("lost", ["*.new", "*.*"])
def test_a_shadow_that_was_lost_is_not_a_commit(make, root, files, lost):
    with pytest.raises((Aborted, Unsettled), match="not in the shadow folder"), make(files.effects).saga():
        files.write("a.txt", "new")
        for file in (root.parent / ".root.shadow").rglob(lost):
            file.unlink()
    assert tree(root) == BEFORE


def test_no_path_or_link_leaves_the_root(make, root, files, tmp_path):
    outside = tmp_path / "root2"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    (root / "folder").symlink_to(outside)
    (root / "file").symlink_to(outside / "secret")
    (root / "dangling").symlink_to(outside / "new")
    os.mkfifo(root / "pipe")
    paths = "../root2/secret", str(outside / "secret"), "docs/../../root2/x", "..\\x", "a\0", "x" * 256
    with make(files.effects).saga():
        for path in (*paths, "folder/secret", "folder/new", "file", "dangling", "pipe", "", "docs", "a.txt/x"):
            for call in files.read, files.delete, lambda path: files.write(path, "x"):
                with pytest.raises((InvalidCall, Rejected)):
                    call(path)
        for path in "..", "folder", str(outside):
            with pytest.raises(Rejected):
                files.list(path)
    assert tree(outside) == {"secret": "secret"}


def test_a_link_that_appears_before_the_commit_is_not_followed(make, root, files, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    with pytest.raises(Aborted, match="symbolic link"), make(files.effects).saga():
        change_all(files)
        (root / "new").symlink_to(outside)
    assert (tree(outside), (root / "a.txt").read_text()) == ({}, "old a")


def test_a_shadow_inside_the_root_is_out_of_reach(make, root, files):
    inside = Workspace(root, shadow=root / ".shadow")
    with make(inside.effects).saga():
        inside.write("a.txt", "new")
        assert inside.list().value == ["a.txt", "b.txt", "docs/"]
        for call in lambda: inside.list(".shadow"), lambda: inside.write(".shadow/x", "x"):
            with pytest.raises(Rejected, match="not committed"):
                call()
    assert tree(root) == BEFORE | {"a.txt": "new", ".shadow": None}


def test_a_file_from_windows_keeps_its_mark_and_line_ends(make, root, files):
    (root / "w.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    with make(files.effects).saga():
        files.read("w.txt")
        files.edit("w.txt", "one\ntwo", "one\n2")
    assert (root / "w.txt").read_bytes() == b"\xef\xbb\xbfone\r\n2\r\n"


def test_a_path_may_be_a_path_object_and_may_not_name_a_folder(make, root, files):
    with make(files.effects).saga(touches=[files.resource(Path("b.txt"))]):
        files.write(Path("docs") / "c.txt", "new")
        files.delete(root / "a.txt")
        assert (files.read(Path("docs/c.txt")).value.text, files.list(Path("docs")).value) == ("new", ["c.txt"])
        for path in "new/", "new/.", "b.txt/":
            with pytest.raises(Rejected, match="names a folder"):
                files.write(path, "")
        for call in files.read, files.list, lambda path: files.write(path, ""):
            with pytest.raises(Rejected, match="cannot be a folder until"):
                call("a.txt/b")
    assert tree(root) == {"b.txt": "old b", "docs": None, "docs/c.txt": "new"}


def test_a_model_is_told_what_is_true(make, root, files):
    (root / "latin").write_bytes(b"caf\xe9")
    with make(files.effects).saga() as s:
        assert "becomes final" in s.invoke("write_file", '{"path": "x/y", "text": "aa"}').text
        for name, arguments, said in [
            ("read_file", {"path": "x/y"}, '"text":"aa"'),
            ("list_files", {}, '"x/"'),
            ("read_file", {"path": "latin"}, "not UTF-8"),
            ("read_file", {"path": "../x"}, "outside the workspace"),
            ("edit_file", {"path": "x/y", "old": "a", "new": "b"}, "more than once"),
            ("write_file", {"path": "x", "text": ""}, "is a folder"),
            ("write_file", {"path": "x/y/z", "text": ""}, "is a file"),
            ("write_file", {"path": "big", "text": "x" * (MAX_BYTES + 1)}, "larger than"),
            ("delete_file", {"path": "nothing"}, "no file"),
        ]:
            assert said in s.invoke(name, arguments).text
        for name, arguments in [
            ("edit_file", {"path": "x/y", "old": "aa", "new": "b"}),
            ("write_file", {"path": "z", "text": ""}),
            ("delete_file", {"path": "latin"}),
        ]:
            assert s.invoke(name, arguments).state == "confirmed"
        for name in ("write_file", "delete_file"):  # no later call was about the files that these failed on
            s.proceed_without(name)
    assert tree(root) == BEFORE | {"x": None, "x/y": "b", "z": ""}
