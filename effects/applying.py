"""Putting one staged change in place, so that the file ends up as an ordinary write at that moment would leave it.

The text is written afresh into a draft, which is empty until it has the right attributes: those of the file that it
replaces, or those that its folder gives a new file. So the kernel sets its time, and clears what any write would clear.
The draft then takes the place of the staged text, and is renamed in.

Where a draft cannot be given a file's attributes, the file is overwritten in place. A mark in the shadow says so first.
From then on the change is never reported as not made, and recovery writes it again.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
from typing import BinaryIO

from . import file_attributes
from .outcomes import NotSent, Rejected, Unknown, describe, raw
from .rooted import Root
from .shadow import Entry, Shadow, write_durably

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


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
            raise _half_written(entry, error) from error
        failure = NotSent if error.errno in _NO_ROOM else Rejected
        raise raw(failure(f"{entry.path}: {error.strerror or error}")) from error


def resume(root: Root, shadow: Shadow, entry: Entry) -> None:
    """Finish overwriting a file, if it holds its old text or the start of its new one."""
    try:
        content = shadow.file(entry, "new").read_bytes()
        with root.open(entry.path) as file:
            is_ours = file is not None and content.startswith(file.read(len(content) + 1))
        if not (is_ours or root.digest(entry.path) == entry.base):
            raise Rejected("someone else has changed it since, so it was left as it is")
        _overwrite(root, shadow, entry, content)
    except (OSError, Rejected) as error:
        raise _half_written(entry, error) from error


def remove_stray(root: Root, path: str, key: str) -> None:
    """The empty draft that a crash can leave in a folder on the way to a new file."""
    while path:
        with contextlib.suppress(OSError, Rejected), root.folder_of(path) as (here, _):
            os.unlink(_stray(key), dir_fd=here)
        path = posixpath.dirname(path)


def _stray(key: str) -> str:
    return f".{key}.draft"


def _half_written(entry: Entry, error: Exception) -> Unknown:
    return Unknown(f"writing {entry.path} in place was interrupted, so it may be incomplete: {describe(error)}")


def _write(root: Root, shadow: Shadow, entry: Entry) -> None:
    staged, draft_path = shadow.file(entry, "new"), shadow.file(entry, "draft")
    content = staged.read_bytes()
    draft_path.unlink(missing_ok=True)
    remove_stray(root, entry.path, entry.key)
    with root.open(entry.path) as old, _draft(root, shadow, entry, is_new=old is None) as draft:
        fits = old is None or file_attributes.copy(old.fileno(), draft.fileno())
        if fits:
            write_durably(draft, content)
    if fits:
        draft_path.rename(staged)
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
        os.rename(_stray(entry.key), path, src_dir_fd=here)
        on_failure.pop_all()
    return draft


def _overwrite(root: Root, shadow: Shadow, entry: Entry, content: bytes) -> None:
    with root.folder_of(entry.path) as (here, name):
        handle = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=here)
    with open(handle, "wb") as file:
        shadow.begin_overwriting(entry)
        file.truncate(0)
        write_durably(file, content)
    shadow.end_overwriting(entry)
