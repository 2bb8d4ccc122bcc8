"""Putting one staged change in place, so that the file ends up as an ordinary write at that moment would leave it.

The text is written afresh into a draft, which is empty until it has the right attributes: those of the file that it
replaces, or those that its folder gives a new file. So the kernel sets its time, and clears what any write would clear.
The draft then takes the place of the staged text, and is renamed in.

Where a draft cannot be given a file's attributes, or its folder is read-only, the file is overwritten in place. A mark
in the shadow says so first. From then on the change is never reported as not made, and recovery writes it again.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import stat
import tempfile
from pathlib import PurePosixPath
from typing import BinaryIO

from . import file_attributes
from .outcomes import NotSent, Rejected, Unknown, describe, raw
from .rooted import Root, sync
from .shadow import Entry, Shadow, write_durably

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

KEY_LIFE = 100 * 365 * 24 * 3600.0
"""Of a confirm. It is finite so that `needs_a_person` can put the next attempt beyond it."""


def needs_a_person(reason: str) -> Unknown:
    """Another attempt would find the same, so none is made, and the saga is flagged at once."""
    return Unknown(reason, retry_after=KEY_LIFE)


def require_no_other_names(root: Root, shadow: Shadow, entry: Entry) -> None:
    """A rename leaves a file's hard links alone. A write in place would reach them, even outside the root."""
    with root.open(entry.path) as old:
        if old is None or os.fstat(old.fileno()).st_nlink == 1 or shadow.unlinks(entry):
            return
        with tempfile.TemporaryFile(dir=shadow.home) as trial:
            if not _can_replace(root, entry, old, trial):
                raise Rejected(
                    f"{entry.path} can only be written in place, and has other names (hard links), which may be"
                    " outside the workspace. To make it a new file of your own, delete it first"
                )


def apply(root: Root, shadow: Shadow, entry: Entry) -> None:
    try:
        if entry.digest:
            _write(root, shadow, entry)
        elif entry.base:
            root.move_out(entry.path, shadow.file(entry, "old"))
    except OSError as error:
        if shadow.was_applied(entry):
            raise
        if shadow.is_overwriting(entry):
            raise Unknown(_half_written(entry, error)) from error
        failure = NotSent if error.errno in _NO_ROOM else Rejected
        raise raw(failure(f"{entry.path}: {error.strerror or error}")) from error


def resume(root: Root, shadow: Shadow, entry: Entry) -> None:
    """Finish overwriting a file, if it holds its old text or the start of its new one."""
    try:
        content = shadow.file(entry, "new").read_bytes()
        with root.open(entry.path) as file:
            is_ours = file is not None and content.startswith(file.read(len(content) + 1))
        if not (is_ours or root.digest(entry.path) == entry.base):
            raise Rejected("someone else has changed it since. To keep that, waive this; or empty it, and retry")
        _overwrite(root, shadow, entry, content)
    except (PermissionError, Rejected) as error:
        raise needs_a_person(_half_written(entry, error)) from error
    except OSError as error:
        raise Unknown(_half_written(entry, error)) from error


def remove_stray(root: Root, path: str, key: str) -> None:
    """The empty draft, of a file or a folder, that a crash can leave in a folder on the way to a new file."""
    while path:
        with contextlib.suppress(OSError, Rejected), root.folder_of(path) as (here, _):
            is_folder = stat.S_ISDIR(os.stat(_stray(key), dir_fd=here, follow_symlinks=False).st_mode)
            (os.rmdir if is_folder else os.unlink)(_stray(key), dir_fd=here)
        path = posixpath.dirname(path)


def _stray(key: str) -> str:
    return f".{key}.draft"


def _half_written(entry: Entry, error: Exception) -> str:
    return f"writing {entry.path} in place was interrupted, so it may be incomplete: {describe(error)}"


def _can_replace(root: Root, entry: Entry, old: BinaryIO, draft: BinaryIO) -> bool:
    """If so, the draft now has the old file's attributes."""
    return root.may_rename(entry.path) and file_attributes.copy(old.fileno(), draft.fileno())


def _write(root: Root, shadow: Shadow, entry: Entry) -> None:
    staged, draft_path = shadow.file(entry, "new"), shadow.file(entry, "draft")
    content = staged.read_bytes()
    draft_path.unlink(missing_ok=True)
    remove_stray(root, entry.path, entry.key)
    with root.open(entry.path) as found:
        old = None if shadow.unlinks(entry) else found
        with _draft(root, shadow, entry, is_new=old is None) as draft:
            fits = old is None or _can_replace(root, entry, old, draft)
            if fits:
                file_attributes.write_as(shadow.stager(entry), draft.fileno())
                write_durably(draft, content)
    if fits:
        draft_path.rename(staged)
        _make_folders(root, shadow, entry)
        root.move_in(staged, entry.path)
    else:
        _overwrite(root, shadow, entry, content)


def _draft(root: Root, shadow: Shadow, entry: Entry, *, is_new: bool) -> BinaryIO:
    """A new file's is created in the nearest folder that exists, whose defaults any new folders will inherit too.

    It is moved to the shadow before it has any content.
    """
    path = shadow.file(entry, "draft")
    if not is_new:
        return open(os.open(path, _CREATE, 0o600), "wb")
    with root.descend(posixpath.dirname(entry.path)) as (here, _), contextlib.ExitStack() as on_failure:
        draft = on_failure.enter_context(open(os.open(_stray(entry.key), _CREATE, 0o666, dir_fd=here), "wb"))
        on_failure.callback(remove_stray, root, entry.path, entry.key)
        file_attributes.make_as(shadow.stager(entry), draft.fileno(), here)
        os.rename(_stray(entry.key), path, src_dir_fd=here)
        on_failure.pop_all()
    return draft


def _make_folders(root: Root, shadow: Shadow, entry: Entry) -> None:
    """Each gets its name last, so that a crash cannot leave one with the wrong owner or mode."""
    stray = _stray(entry.key)
    for folder in reversed(PurePosixPath(entry.path).parents[:-1]):
        with root.folder_of(str(folder)) as (here, name), contextlib.ExitStack() as stack:
            if os.access(name, os.F_OK, dir_fd=here, effective_ids=True):
                continue
            stack.callback(remove_stray, root, entry.path, entry.key)
            os.mkdir(stray, dir_fd=here)
            stack.callback(os.close, made := os.open(stray, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=here))
            file_attributes.make_as(shadow.stager(entry), made, here)
            os.rename(stray, name, src_dir_fd=here, dst_dir_fd=here)
            sync(here)


def _overwrite(root: Root, shadow: Shadow, entry: Entry, content: bytes) -> None:
    with root.folder_of(entry.path) as (here, name):
        handle = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=here)
    with open(handle, "wb") as file:
        shadow.begin_overwriting(entry)
        file_attributes.write_as(shadow.stager(entry), handle)
        file.truncate(0)
        write_durably(file, content)
    shadow.end_overwriting(entry)
