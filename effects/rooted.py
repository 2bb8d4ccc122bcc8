"""Access to the files under one folder. Each step is opened from the last, following no link, so none leads out."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import posixpath
import stat
from collections.abc import Iterator
from pathlib import Path

from .outcomes import Rejected

_MAX_PATH = 1000
_MAX_NAME = 255
_MAX_DEPTH = 50
_SEARCH = getattr(os, "O_PATH", os.O_RDONLY)  # on Linux, passing through a folder takes no right to list it


def require_posix() -> None:
    try:
        from fcntl import flock  # noqa: F401
        from os import O_DIRECTORY, O_NOFOLLOW  # noqa: F401
    except ImportError:
        raise NotImplementedError(
            "a Workspace needs a POSIX system, such as Linux or macOS, to lock its folder and to keep links from"
            " leading out of it. On Windows, run the program under WSL"
        ) from None


def _is_link(name: str, folder: int) -> bool:
    try:
        return stat.S_ISLNK(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
    except OSError:
        return False


@contextlib.contextmanager
def _readable(folder: int) -> Iterator[int]:
    handle = os.open(".", os.O_RDONLY, dir_fd=folder)
    try:
        yield handle
    finally:
        os.close(handle)


def sync(folder: int) -> None:
    try:
        with _readable(folder) as handle:
            os.fsync(handle)
    except PermissionError:  # a folder that may be written and not listed
        os.sync()


class Root:
    """Paths here are those that `relative` gives. Problems are raised as `Rejected` or `OSError`."""

    def __init__(self, folder: Path, given: Path, hidden: Path) -> None:
        self.folder, self._spellings, self._hidden = folder, (folder, given), os.stat(hidden)

    def relative(self, path: str) -> str:
        """The one spelling of a path, which is empty for the root itself. It does not look at the disk."""
        if len(path) > _MAX_PATH or any(c < " " or c == "\\" or "\ud800" <= c <= "\udfff" for c in path):
            raise ValueError(f"a path has up to {_MAX_PATH} characters, / between its parts, and no control character")
        clean = posixpath.normpath(path)
        inside = (str(Path(clean).relative_to(it)) for it in self._spellings if Path(clean).is_relative_to(it))
        parts = next(inside, clean).split("/")
        if parts[0] in ("", "..", "~"):
            raise ValueError(f"{path!r} is outside the workspace; give a path relative to it")
        if len(parts) > _MAX_DEPTH or any(len(part.encode()) > _MAX_NAME for part in parts):
            raise ValueError(f"a path has up to {_MAX_DEPTH} parts, each of up to {_MAX_NAME} bytes")
        return "" if parts == ["."] else "/".join(parts)

    @contextlib.contextmanager
    def descend(self, folder: str) -> Iterator[tuple[int, bool]]:
        """The deepest folder on the way that exists, and whether it is the one that was asked for."""
        here, whole = os.open(self.folder, _SEARCH | os.O_DIRECTORY), True
        try:
            for name in filter(None, folder.split("/")):
                if (inner := self._open(name, here, _SEARCH | os.O_DIRECTORY)) is None:
                    whole = False
                    break
                os.close(here)
                here = inner
                if os.path.samestat(os.fstat(here), self._hidden):
                    raise Rejected(f"{name} holds the changes that are not committed, and cannot be used")
            yield here, whole
        finally:
            os.close(here)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Under a lock that every process shares, and that a crash lets go of."""
        import fcntl  # Windows has none

        with self.descend("") as (root, _), _readable(root) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def folder_of(self, path: str) -> Iterator[tuple[int, str]]:
        """A file's folder, and its name in that."""
        folder, name = posixpath.split(path)
        with self.descend(folder) as (here, whole):
            if not whole:
                raise FileNotFoundError(f"{folder} was removed")
            yield here, name

    def _open(self, name: str, folder: int, flags: int) -> int | None:
        try:
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=folder)
        except FileNotFoundError:
            return None
        except OSError as error:
            if _is_link(name, folder):
                raise Rejected(f"{name} is a symbolic link, and links are not followed") from None
            if isinstance(error, NotADirectoryError):
                raise Rejected(f"{name} is a file, not a folder") from None
            raise

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[io.BufferedReader | None]:
        """None if there is no such file."""
        folder, name = posixpath.split(path)
        with self.descend(folder) as (here, whole):
            file = self._open(name or ".", here, 0) if whole else None
        if file is None:
            yield None
            return
        if not stat.S_ISREG(mode := os.fstat(file).st_mode):
            os.close(file)
            raise Rejected(f"{path or 'the workspace'} is {'a folder' if stat.S_ISDIR(mode) else 'not a plain file'}")
        with open(file, "rb") as opened:
            yield opened

    def digest(self, path: str) -> str | None:
        with self.open(path) as file:
            return None if file is None else hashlib.file_digest(file, "sha256").hexdigest()

    def require_writable(self, path: str, *, unlinking: bool) -> None:
        """Without `unlinking`, a file that exists can be written in place, whatever its folder allows."""
        folder, name = posixpath.split(path)
        with self.descend(folder) as (here, whole):
            around = os.fstat(here)
            if around.st_dev != self._hidden.st_dev:
                raise Rejected(f"{path} is on another file system than the shadow folder")
            may = functools.partial(os.access, dir_fd=here, effective_ids=True)
            exists = whole and may(name, os.F_OK)
            if exists and not may(name, os.W_OK):
                raise Rejected(f"{path} is read-only")
            if (unlinking or not exists) and not self.may_rename(path):
                raise Rejected(f"{path} cannot be {'deleted' if exists else 'created'}, as its folder is read-only")
            if exists and unlinking and around.st_mode & stat.S_ISVTX:
                owners = (0, around.st_uid, os.stat(name, dir_fd=here, follow_symlinks=False).st_uid)
                if os.geteuid() not in owners:
                    raise Rejected(f"only its owner may delete {path}, as its folder has the sticky bit")

    def may_rename(self, path: str) -> bool:
        with self.descend(posixpath.dirname(path)) as (here, _):
            return os.access(".", os.W_OK, dir_fd=here, effective_ids=True)

    def names(self, folder: str) -> set[str] | None:
        """What a folder holds, with a slash after each folder."""
        with self.descend(folder) as (here, whole):
            if not whole:
                return None
            with _readable(here) as handle, os.scandir(handle) as entries:
                shown = (it for it in entries if not os.path.samestat(it.stat(follow_symlinks=False), self._hidden))
                return {it.name + "/" * it.is_dir(follow_symlinks=False) for it in shown}

    def move_in(self, source: Path, path: str) -> None:
        with self.folder_of(path) as (here, name):
            os.replace(source, name, dst_dir_fd=here)
            sync(here)

    def move_out(self, path: str, target: Path) -> None:
        with self.folder_of(path) as (here, name):
            os.replace(name, target, src_dir_fd=here)
            sync(here)
