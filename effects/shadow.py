"""One saga's uncommitted changes to files, kept on disk so that any process can apply or drop them.

The saga's folder mirrors the paths that it changed, each part by its hash. There a change is `KEY.json`, with its text
in `KEY.new`. It is applied by one rename, which is also the proof that it was: `KEY.new` is gone, or for a deletion
`KEY.old` has appeared. `KEY.draft` and `KEY.overwriting` exist only while it is being applied: see `applying.py`.
A path's folder inherits nothing, so it records the user, group and umask of whoever first staged a change there.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .file_attributes import stop_inheritance


class Entry(NamedTuple):
    turn: int  # among the changes to this path
    key: str
    path: str
    base: str | None  # the digest of the real file before the first of them, or None if there was none
    digest: str | None  # None for a deletion


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Shadow:
    """The caller holds the workspace's lock."""

    def __init__(self, home: Path, uid: str) -> None:
        self.home, self._folder = home, home / uid
        self._begun = self._folder / "begun"

    def _place(self, path: str) -> Path:
        return self._folder.joinpath(*(digest_of(part.encode())[:24] for part in path.split("/") if part))

    def file(self, entry: Entry, kind: str) -> Path:
        return self._place(entry.path) / f"{entry.key}.{kind}"

    def at(self, path: str) -> list[Entry]:
        """The changes to one path, oldest first."""
        return sorted(map(_load, self._place(path).glob("*.json")))

    def under(self, folder: str) -> Iterator[Entry]:
        """The last change to each path inside a folder."""
        entries = sorted(map(_load, self._place(folder).glob("*/**/*.json")))
        return iter({entry.path: entry for entry in entries}.values())

    def add(self, entry: Entry, content: bytes | None) -> None:
        place = self._place(entry.path)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stop_inheritance(self._folder)
        place.mkdir(parents=True, exist_ok=True)
        if content is not None:
            _save(self.file(entry, "new"), content)
        _save(self.file(entry, "part"), json.dumps(entry).encode())
        self.file(entry, "part").replace(self.file(entry, "json"))
        for folder in (place, *self._above(place), self.home):
            _sync(folder)

    def stager(self, entry: Entry) -> os.stat_result:
        return self._place(entry.path).stat()

    def unlinks(self, entry: Entry) -> bool:
        """Whether the real file goes, even if a new one is then written under its name."""
        earlier = [it for it in self.at(entry.path) if it.turn < entry.turn]
        return not all(it.digest for it in (*earlier, entry)) or any(self._place(entry.path).glob("*.deleted"))

    def pass_over(self, entry: Entry) -> None:
        """For a change that a later one replaces. That one must still know of a deletion."""
        if entry.digest is None:
            self.file(entry, "deleted").touch()
            _sync(self._place(entry.path))

    def was_applied(self, entry: Entry) -> bool:
        return self.file(entry, "old").exists() if entry.digest is None else not self.file(entry, "new").exists()

    def is_overwriting(self, entry: Entry) -> bool:
        """Whether the real file may hold only the start of its new text."""
        return self.file(entry, "overwriting").exists()

    def begin_overwriting(self, entry: Entry) -> None:
        self.begin()
        self.file(entry, "overwriting").touch()
        _sync(self._place(entry.path))

    def end_overwriting(self, entry: Entry) -> None:
        self.file(entry, "new").unlink()
        _sync(self._place(entry.path))

    @property
    def begun(self) -> bool:
        """Whether its commit has passed the point of no return."""
        return self._begun.exists()

    def begin(self) -> None:
        self._begun.touch()

    def drop(self, path: str, key: str) -> None:
        """Undo a change. While the path has others, a mark keeps a late attempt from coming back on top of them."""
        if self.at(path):
            (self._place(path) / f"{key}.dropped").touch()
        self.remove(path, key)

    def was_dropped(self, path: str, key: str) -> bool:
        return (self._place(path) / f"{key}.dropped").exists()

    def remove(self, path: str, key: str) -> None:
        """Whatever there is of a change, and the folders that this leaves empty."""
        place = self._place(path)
        for kind in "json", "part", "new", "old", "draft", "overwriting":
            with contextlib.suppress(FileNotFoundError):
                (place / f"{key}.{kind}").unlink()
                _sync(place)  # were the record to outlast its text, it would seem to have been applied
        for mark in [] if any(place.glob("*.json")) else [*place.glob("*.dropped"), *place.glob("*.deleted")]:
            mark.unlink()
        for folder in (place, *self._above(place)):
            if folder == self._folder and self.begun and os.listdir(folder) == [self._begun.name]:
                self._begun.unlink()
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _above(self, place: Path) -> list[Path]:
        return [folder for folder in place.parents if folder.is_relative_to(self._folder)]


def _load(record: Path) -> Entry:
    return Entry(*json.loads(record.read_bytes()))


def _save(path: Path, content: bytes) -> None:
    with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
        write_durably(file, content)


def write_durably(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
