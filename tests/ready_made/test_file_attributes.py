"""A committed file is compared with a twin that got an ordinary write: the kernel is the judge."""

import errno
import os
import signal
import struct
import sys
import tempfile
from pathlib import Path

import pytest

from saga import Aborted, Coordinator, Rejected, Retry, Unsettled
from saga.effects.files import Workspace
from tests.settling.children import Children
from tests.settling.world import recovered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it sets access lists in Linux's format")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
OWNER, EDITOR, TEAM, GUEST = 61001, 61002, 61003, 61004
QUICK = {"retry": Retry(attempts=2, backoff=0.002), "wait": 20}


def access_list(user):
    """That user may do anything, and the file's own group nothing."""
    owner, named, group, mask, others = 0x01, 0x02, 0x04, 0x10, 0x20
    entries = (owner, 7, -1), (named, 7, user), (group, 0, -1), (mask, 7, -1), (others, 0, -1)
    return (2).to_bytes(4, "little") + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def attributes(path):
    status = path.stat()
    return status.st_uid, status.st_gid, oct(status.st_mode), {it: os.getxattr(path, it) for it in os.listxattr(path)}


def another_group():
    return TEAM if os.geteuid() == 0 else max(os.getgroups(), key=lambda it: it != os.getegid(), default=os.getegid())


@pytest.fixture
def root():
    """Not under tmp_path, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        (Path(name) / "root").mkdir()
        yield Path(name) / "root"


@pytest.fixture
def files(root):
    """Its shadow folder has defaults of its own, which no file may get."""
    files, shadow = Workspace(root, **QUICK), root.parent / ".root.shadow"
    os.chown(shadow, -1, another_group())
    os.chmod(shadow, 0o2755)
    os.setxattr(shadow, DEFAULT, access_list(GUEST + 1))
    return files


@pytest.fixture
def in_place(monkeypatch):
    """Our stand-in for macOS, where Python cannot copy an access list. So any user's write goes in place."""
    monkeypatch.delattr(os, "listxattr")


def old_file(path, mode=0o644, owner=-1, group=-1):
    path.write_text("old text")
    os.chown(path, owner, group)
    path.chmod(mode)
    return path


@pytest.mark.parametrize("mode", [0o600, 0o6755, "list"])
def test_a_replaced_file_has_what_an_ordinary_write_at_the_commit_would_leave(make, root, files, mode):
    ours, twin = old_file(root / "ours"), old_file(root / "twin")
    os.setxattr(root, DEFAULT, access_list(GUEST + 2))
    with make(files.effects).saga():
        files.write("ours", "new")
        for path in ours, twin:
            os.chown(path, OWNER if os.geteuid() == 0 else -1, another_group())
            os.setxattr(path, "user.origin", b"scanner")
            os.setxattr(path, ACCESS, access_list(GUEST)) if mode == "list" else path.chmod(mode)
        reader = ours.open()
    twin.write_text("new")
    assert (ours.read_text(), attributes(ours)) == ("new", attributes(twin))
    with reader:
        assert reader.read() == "old text", "it was not replaced atomically"


@pytest.mark.parametrize("has_defaults", [False, True])
def test_new_files_and_folders_get_what_their_folder_gives_at_the_commit(make, root, files, has_defaults):
    umask = os.umask(0o027)
    try:
        with make(files.effects).saga():
            files.write("ours.txt", "new")
            files.write("ours/deep/a.txt", "new")
            os.umask(0o022)  # that of whoever commits is not the one that counts
            if has_defaults:
                os.chown(root, -1, another_group())
                root.chmod(0o2775)
                os.setxattr(root, DEFAULT, access_list(GUEST))
        os.umask(0o027)
        (root / "twin/deep").mkdir(parents=True)
        for path in "twin.txt", "twin/deep/a.txt":
            (root / path).write_text("new")
    finally:
        os.umask(umask)
    for path in "{}.txt", "{}", "{}/deep", "{}/deep/a.txt":
        assert attributes(root / path.format("ours")) == attributes(root / path.format("twin")), path
    assert sorted(os.listdir(root)) == ["ours", "ours.txt", "twin", "twin.txt"]


def test_staged_text_is_private_and_the_time_of_change_is_the_commits(make, root, files):
    old_file(root / "old")
    with make(files.effects).saga():
        for path in "old", "new":
            files.write(path, "text")
        staged = list(root.parent.rglob("*.new"))
        assert [it.stat().st_mode & 0o077 for it in staged] == [0, 0]
        for path in staged:
            os.utime(path, (1, 1))
        (root / "built").touch()
    assert min((root / it).stat().st_mtime_ns for it in ("old", "new")) >= (root / "built").stat().st_mtime_ns


def test_a_write_leaves_a_files_other_names_with_the_old_text(make, root, files):
    os.link(old_file(root / "a", 0o750), outside := root.parent / "outside")
    with make(files.effects).saga():
        files.write("a", "new")
    assert (texts(root), outside.read_text()) == ({"a": "new"}, "old text")
    assert attributes(root / "a") == attributes(outside)


def test_a_write_in_place_never_reaches_a_files_other_names(make, root, files, in_place):
    old_file(root / "a"), old_file(root / "b")
    with pytest.raises(Aborted, match="hard links"), make(files.effects).saga():
        files.write("a", "new")
        files.write("b", "new")
        os.link(root / "b", root.parent / "outside")
    assert texts(root) == {"a": "old text", "b": "old text"}
    with make(files.effects).saga():
        with pytest.raises(Rejected, match="delete it first"):
            files.write("b", "new")
        files.delete("b")
        files.write("b", "new")
    assert (texts(root), (root.parent / "outside").read_text()) == ({"a": "old text", "b": "new"}, "old text")


def test_a_file_that_is_deleted_and_written_is_a_new_one_unless_the_deletion_is_discarded(make, root, files):
    for name in "again", "kept":
        os.setxattr(old_file(root / name, 0o700, group=another_group()), "user.origin", b"scanner")
    before = attributes(root / "kept")
    with make(files.effects).saga() as s:
        files.delete("again")
        files.write("again", "draft")
        files.write("again", "new")
        with s.branch("lost") as lost:
            files.delete("kept")
        lost.discard()
        files.write("kept", "new")
    (root / "twin").write_text("new")
    assert (attributes(root / "again"), attributes(root / "kept")) == (attributes(root / "twin"), before)
    assert os.listdir(root.parent / ".root.shadow") == []


def as_editor(root, plan):
    """In a child process. One saga runs first, since that user may be unable to read the modules that it imports."""

    def run(folder, plan):
        files = Workspace(folder)
        with Coordinator(f"sqlite:///{folder}.db", effects=files.effects, background=False) as it, it.saga("s") as s:
            plan(files, s)

    (warm := root.parent / "warm").mkdir()
    run(warm, lambda files, s: files.write("a", ""))
    os.setgroups([TEAM])
    os.setgid(EDITOR)
    os.setuid(EDITOR)
    run(root, plan)
    with pytest.raises(ValueError, match="another user's"):
        Workspace(warm)


def edit_for_the_team(files, s):
    for path in "theirs", "listed", "mine", "mine in their group", "sticky/theirs", "new":
        files.write(path, "new")
    with pytest.raises(Rejected, match="read-only"):
        files.write("read-only", "new")
    with pytest.raises(Rejected, match="sticky bit"):
        files.delete("sticky/theirs")


@as_root
def test_a_member_of_the_group_takes_nobodys_access_away(root):
    (root / "sticky").mkdir()
    for folder, mode in (root, 0o2775), (root / "sticky", 0o1775):
        os.chown(folder, OWNER, TEAM)
        folder.chmod(mode)
    edited = [
        old_file(root / "theirs", 0o660, OWNER, TEAM),
        old_file(root / "listed", 0o600, OWNER, OWNER),
        old_file(root / "mine", 0o640, EDITOR, TEAM),
        old_file(root / "mine in their group", 0o640, EDITOR, OWNER),
        old_file(root / "sticky/theirs", 0o660, OWNER, TEAM),
    ]
    os.setxattr(root / "listed", ACCESS, access_list(EDITOR))
    old_file(root / "read-only", 0o444, EDITOR, TEAM)
    before = [("new", attributes(path)) for path in edited]
    with Children() as children:
        assert children.run(as_editor, root, edit_for_the_team) == 0
    assert [(path.read_text(), attributes(path)) for path in edited] == before
    assert (attributes(root / "new")[:2], (root / "read-only").read_text()) == ((EDITOR, TEAM), "old text")


def use_closed_folders(files, s):
    for path in "read-only/a", "unlisted/open/new/a", "drop/a":
        files.write(path, "new")
    assert files.read("unlisted/a").value.text == "old text"
    for call in lambda: files.write("read-only/b", ""), lambda: files.delete("read-only/a"):
        with pytest.raises(Rejected, match="its folder is read-only"):
            call()
    with pytest.raises(Rejected, match="Permission denied"):
        files.list("unlisted")


@as_root
def test_a_folder_forbids_only_what_it_would_forbid_an_ordinary_write(root):
    for folder, mode in ("read-only", 0o755), ("unlisted", 0o711), ("unlisted/open", 0o777), ("drop", 0o733):
        (root / folder).mkdir()
        (root / folder).chmod(mode)
    old_file(root / "read-only/a", owner=EDITOR, group=EDITOR), old_file(root / "unlisted/a")
    with Children() as children:
        assert children.run(as_editor, root, use_closed_folders) == 0
    assert {(root / path).read_text() for path in ("read-only/a", "unlisted/open/new/a", "drop/a")} == {"new"}


def stage_beside_twins(files, s):
    root = Path(files.resource("").removeprefix("file:"))
    os.umask(0o027)
    for folder in "plain", "setgid", "listed":
        (root / folder / "twin").mkdir()
        for path in "{}.txt", "{}/a.txt":
            files.write(f"{folder}/{path.format('ours')}", "new")
            (root / folder / path.format("twin")).write_text("new")
    files.write("ours", "new")
    (root / "twin").write_text("new")
    s.suspend(60)


@as_root
def test_what_root_commits_for_a_user_is_as_that_users_own_write_would_leave_it(root):
    for folder, mode in ("plain", 0o777), ("setgid", 0o2777), ("listed", 0o777):
        (root / folder).mkdir()
        os.chown(root / folder, OWNER, TEAM)
        (root / folder).chmod(mode)
    os.setxattr(root / "listed", DEFAULT, access_list(GUEST))
    old_file(root / "ours", 0o6775, OWNER, TEAM), old_file(root / "twin", 0o6775, OWNER, TEAM)
    with Children() as children:
        assert children.run(as_editor, root, stage_beside_twins) == 0
    with Coordinator(f"sqlite:///{root}.db", effects=Workspace(root).effects, background=False) as coordinator:
        assert coordinator.commit("s").state == "committed"
    twins = [path for path in root.rglob("*") if "twin" in str(path.relative_to(root))]
    assert len(twins) == 10
    for twin in twins:
        assert attributes(root / str(twin.relative_to(root)).replace("twin", "ours")) == attributes(twin), twin


def commit_and_die(url, root, step):
    files = Workspace(root)

    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    def truncating(handle, *args, real=os.fsync):
        if os.path.samestat(os.fstat(handle), (root / "a").stat()):
            os.ftruncate(handle, 3)
            die()
        real(handle)

    with Coordinator(url, effects=files.effects, lease=0.5, background=False).saga("s"):
        files.write("a", "new text")
        files.write("b", "new text")
        if step == "overwrite":
            del os.listxattr
            os.fsync = truncating
        else:
            setattr(os, step, die)


def killed(url, root, step):
    with Children() as children:
        assert children.run(commit_and_die, url, root, step) == -signal.SIGKILL


def texts(root):
    return {path.name: path.read_text() for path in root.iterdir()}


@pytest.mark.parametrize(("step", "left"), [("overwrite", ["new"]), ("fchmod", ["old text"]), ("rename", [""])])
def test_a_write_that_is_killed_is_finished_and_leaves_no_draft(make, url, root, files, step, left):
    if step != "rename":
        old_file(root / "a", 0o640)
    killed(url, root, step)
    assert list(texts(root).values()) == left
    recovered(make(files.effects), "s", "committed")
    assert (texts(root), os.listdir(root.parent / ".root.shadow")) == ({"a": "new text", "b": "new text"}, [])
    assert step == "rename" or (root / "a").stat().st_mode & 0o777 == 0o640


def test_an_abort_after_a_crash_leaves_no_draft(make, url, root, files):
    killed(url, root, "rename")
    (root / "b").write_text("theirs")
    coordinator = make(files.effects)
    assert not recovered(coordinator, "s", "aborted").residue
    assert texts(root) == {"b": "theirs"}


@pytest.mark.parametrize("verdict", ["retry", "waive"])
def test_a_half_written_file_that_someone_has_changed_is_left_to_a_person(make, url, root, verdict):
    old_file(root / "a")
    killed(url, root, "overwrite")
    (root / "a").write_text("theirs")
    coordinator = make(Workspace(root).effects)  # by default, attempts take an hour to run out
    receipt = recovered(coordinator, "s", "flagged")
    assert (receipt.state, texts(root)) == ("committing", {"a": "theirs"})
    assert "may be incomplete" in receipt.operations[0].reason
    if verdict == "retry":
        (root / "a").write_text("")
    getattr(coordinator, verdict)(receipt.operations[0].key, by="me", why="looked")
    recovered(coordinator, "s", "committed")
    assert texts(root) == {"a": "new text" if verdict == "retry" else "theirs", "b": "new text"}


def test_a_folder_that_a_crash_left_unnamed_is_cleared_away(make, root, files):
    with make(files.effects).saga():
        (root / f".{files.write('new/a', 'text').key}.draft").mkdir()
    assert os.listdir(root) == ["new"]


def fill_the_disk(monkeypatch, is_full):
    def fsync(handle, real=os.fsync):
        if is_full(os.fstat(handle)):
            os.ftruncate(handle, 2)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(handle)

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_during_a_write_in_place_is_not_an_abort(make, root, in_place, monkeypatch):
    files = Workspace(root, **QUICK | {"wait": 0})
    target, coordinator = old_file(root / "a").stat(), make(files.effects)
    with monkeypatch.context() as patch, pytest.raises(Unsettled), coordinator.saga("s"):
        files.write("a", "new text")
        fill_the_disk(patch, lambda status: os.path.samestat(status, target))
    assert texts(root) == {"a": "ne"}
    recovered(coordinator, "s", "committed")
    assert texts(root) == {"a": "new text"}


def test_a_full_disk_before_a_file_is_touched_leaves_nothing(make, root, files, monkeypatch):
    with pytest.raises(Aborted, match="No space"), make(files.effects).saga():
        files.write("new/a", "new text")
        fill_the_disk(monkeypatch, lambda status: status.st_size == len("new text"))
    assert os.listdir(root) == []
