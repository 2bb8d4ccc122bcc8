"""A shadow workspace: a saga reads its own changes to files, and nobody else sees them until it commits."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Unpack

from pydantic import BeforeValidator, Field

from . import applying
from .call import Call, operation_of, uid_of
from .declare import ActionOptions, Effect, SyncEffect, effect
from .outcomes import NotSent, Rejected, raw
from .rooted import Root, require_posix
from .shadow import Entry, Shadow, digest_of

__all__ = ["Workspace"]

MAX_BYTES = 2 * 1024 * 1024  # so that the journal can hold any such text, however it is escaped


def _as_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


_Given = str | os.PathLike[str]
_Path = Annotated[
    str, BeforeValidator(_as_text), Field(description="Relative to the workspace, such as notes/plan.md.")
]


@dataclass(frozen=True)
class File:
    path: str
    exists: bool
    text: str


@dataclass(frozen=True)
class Change:
    path: str
    sha256: str | None
    """Of the new content. None for a deletion."""


class Workspace:
    """The effects `read`, `list`, `write`, `edit` and `delete` on the files under `root`, all in `effects`.

    Each change is a hold, kept in `shadow`: a folder on the same file system, by default beside the root.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        shadow: str | os.PathLike[str] | None = None,
        prefix: str = "",
        **options: Unpack[ActionOptions],
    ) -> None:
        require_posix()
        given = Path(root).expanduser().absolute()
        folder = given.resolve()
        if not (os.fspath(root) and folder.is_dir()):
            raise ValueError(f"the workspace {os.fspath(root)!r} is not a folder; create it first")
        self._home = _shadow_folder(folder, shadow)
        self._root = Root(folder, given, self._home)
        terms: Any = {"idempotent": True, **options}

        def change(fn: Any, name: str) -> Any:
            declared = effect(fn, name=prefix + name, writes=self.resource, **terms)
            declared.compensate(**terms)(self._drop)
            declared.confirm(**terms | {"idempotent": terms["idempotent"] and applying.KEY_LIFE})(self._apply)
            return declared

        reading: Any = {"read_only": True, **options}
        self.read: SyncEffect[[_Given], File] = effect(
            self._read, name=f"{prefix}read_file", reads=self.resource, isolated=True, **reading
        )
        self.list: SyncEffect[..., list[str]] = effect(self._list, name=f"{prefix}list_files", **reading)
        self.write: SyncEffect[[_Given, str], Change] = change(self._write, "write_file")
        self.edit: SyncEffect[[_Given, str, str], Change] = change(self._edit, "edit_file")
        self.delete: SyncEffect[[_Given], Change] = change(self._delete, "delete_file")
        self.effects: list[Effect[..., Any]] = [self.read, self.list, self.write, self.edit, self.delete]

    def resource(self, path: _Given) -> str:
        """A file's name as a resource, for `saga(touches=[...])`."""
        if not isinstance(path := _as_text(path), str):
            raise ValueError("a path cannot come from an operation that is not confirmed")
        return f"file:{self._root.folder / self._root.relative(path)}"

    def files_unchanged(self, plan: Any) -> None:
        """For `Coordinator(checks=)`: finds a conflict before anything else in the plan is released."""
        for operation in plan.operations[:1]:
            with self._shadow(operation.key) as shadow:
                self._require_applicable(shadow, shadow.under(""))

    @contextlib.contextmanager
    def _shadow(self, key: str) -> Iterator[Shadow]:
        with self._root.locked():
            yield Shadow(self._home, uid_of(key))

    def _read(self, call: Call, path: _Path) -> File:
        """Read a text file, with your own changes to it."""
        path = self._root.relative(path)
        with _refusing(path), self._shadow(call.key) as shadow:
            text = self._text(shadow, path)
        return File(path, text is not None, text or "")

    def _text(self, shadow: Shadow, path: str) -> str | None:
        content = None
        _require_folders(shadow, posixpath.dirname(path))
        if not (entries := shadow.at(path)):
            with self._root.open(path) as file:
                content = None if file is None else file.read(MAX_BYTES + 1)
        elif entries[-1].digest:
            content = shadow.file(entries[-1], "new").read_bytes()
        return None if content is None else _bounded(path, content).decode()

    def _list(self, call: Call, folder: _Path = "") -> list[str]:
        """List a folder, with your own changes to it. The names of folders end in a slash."""
        with _refusing(folder), self._shadow(call.key) as shadow:
            folder = self._root.relative(folder)
            _require_folders(shadow, folder)
            real = self._root.names(folder)
            names = set(real or ())
            for entry in shadow.under(folder):
                name, slash, _ = entry.path.removeprefix(folder).lstrip("/").partition("/")
                if entry.digest:
                    names.add(name + slash)
                elif not slash:
                    names.discard(name)
        if real is None and not names:
            raise Rejected(f"there is no folder {folder}")
        return sorted(names)

    def _write(self, call: Call, path: _Path, text: str) -> Change:
        """Create a text file, or replace all of one. Missing folders are created."""
        return self._hold(call, path, lambda shadow, path: text)

    def _edit(self, call: Call, path: _Path, old: Annotated[str, Field(min_length=1)], new: str) -> Change:
        """Replace `old`, which must occur exactly once in the file, with `new`."""

        def edited(shadow: Shadow, path: str) -> str:
            if (text := self._text(shadow, path)) is None:
                raise Rejected(f"there is no file {path}")
            before, after = old, new
            if "\r\n" in text and text.count("\r\n") == text.count("\n"):  # a file keeps its kind of line end
                before, after = (it.replace("\r\n", "\n").replace("\n", "\r\n") for it in (old, new))
            if before not in text:
                raise Rejected(f"{path} does not hold the old text; read it again")
            if text.find(before) != text.rfind(before):
                raise Rejected(f"{path} holds the old text more than once; give more of what is around it")
            return text.replace(before, after)

        return self._hold(call, path, edited)

    def _delete(self, call: Call, path: _Path) -> Change:
        """Delete a file."""
        return self._hold(call, path, lambda shadow, path: None)

    def _hold(self, call: Call, path: str, compose: Callable[[Shadow, str], str | None]) -> Change:
        if path.endswith(("/", "/.")):
            raise Rejected(f"{path} names a folder, not a file. A folder is made by writing a file in it")
        path = self._root.relative(path)
        with self._shadow(call.key) as shadow:
            if shadow.was_dropped(path, call.key):
                raise NotSent("it has been undone")
            entries = shadow.at(path)
            entry = next((it for it in entries if it.key == call.key), None)
            if entry is None:
                try:
                    with _refusing(path):
                        base = entries[-1].base if entries else self._base(call, shadow, path)
                        text = compose(shadow, path)
                        if text is None and not (entries[-1].digest if entries else base):
                            raise Rejected(f"there is no file {path}")
                        content = None if text is None else _bounded(path, text.encode())
                        digest = None if content is None else digest_of(content)
                        entry = Entry(entries[-1].turn + 1 if entries else 0, call.key, path, base, digest)
                        self._require_allowed(shadow, entry)
                        shadow.add(entry, content)
                except Rejected:
                    shadow.remove(path, call.key)
                    raise
        return Change(path, entry.digest)

    def _base(self, call: Call, shadow: Shadow, path: str) -> str | None:
        """What the saga's first change to a file is made on top of."""
        _require_folders(shadow, posixpath.dirname(path))
        base, seen = self._root.digest(path), call.last_read
        if isinstance(seen, File) and base != (digest_of(seen.text.encode()) if seen.exists else None):
            raise Rejected(f"someone else has changed {path} since it was read; read it again")
        if any(shadow.under(path)):
            raise Rejected(
                f"{path} is a folder in this saga's changes, so it cannot be a file until they are committed"
            )
        return base

    def _drop(self, call: Call, change: Change) -> None:
        with self._shadow(call.key) as shadow:
            applying.remove_stray(self._root, change.path, operation_of(call.key))
            shadow.drop(change.path, operation_of(call.key))

    def _apply(self, call: Call, change: Change) -> None:
        """The saga's first confirm looks at all of its files, so a conflict is found while it can still abort."""
        key = operation_of(call.key)
        with self._shadow(key) as shadow:
            entries = shadow.at(change.path)
            entry = next((it for it in entries if it.key == key), None)
            if entry is None:  # an earlier attempt finished, or the shadow was lost
                if not entries and not self._is_in_place(change):
                    lost = f"the change to {change.path} is not in the shadow folder {self._home}"
                    raise raw(Rejected(lost)) if call.attempt == 1 else applying.needs_a_person(lost)
            elif shadow.was_applied(entry):
                if call.attempt == 1:
                    raise raw(Rejected(f"the new text of {change.path} is not in the shadow folder {self._home}"))
            elif shadow.is_overwriting(entry):
                applying.resume(self._root, shadow, entry)
            else:
                self._require_applicable(shadow, [entry] if shadow.begun else shadow.under(""))
                if entry is entries[-1]:  # only the last version of a file is ever seen
                    applying.apply(self._root, shadow, entry)
                else:
                    shadow.pass_over(entry)
            if entry:
                shadow.begin()
            shadow.remove(change.path, key)

    def _is_in_place(self, change: Change) -> bool:
        with contextlib.suppress(Rejected):
            return self._root.digest(change.path) == change.sha256
        return False

    def _require_applicable(self, shadow: Shadow, entries: Iterable[Entry]) -> None:
        for entry in entries:
            with _refusing(entry.path):
                if self._root.digest(entry.path) != entry.base:
                    raise Rejected(f"someone else has changed {entry.path}, so it was left as it is")
                self._require_allowed(shadow, entry)

    def _require_allowed(self, shadow: Shadow, entry: Entry) -> None:
        self._root.require_writable(entry.path, unlinking=shadow.unlinks(entry))
        if not shadow.begun:  # a link made since, as by a backup, must not strand half a commit
            applying.require_no_other_names(self._root, shadow, entry)


def _require_folders(shadow: Shadow, folder: str) -> None:
    while folder:
        if shadow.at(folder):
            raise Rejected(
                f"{folder} is a file in this saga's changes, so it cannot be a folder until they are committed"
            )
        folder = posixpath.dirname(folder)


def _shadow_folder(root: Path, given: str | os.PathLike[str] | None) -> Path:
    home = root.parent / f".{root.name}.shadow" if given is None else Path(given).expanduser().resolve()
    advice = "give shadow= a folder of its own on the workspace's file system, which may be inside the workspace"
    try:
        home.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise ValueError(f"the shadow folder {home} cannot be made ({error.strerror}); {advice}") from None
    if not os.access(home, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
        raise ValueError(f"this user may not use the shadow folder {home}, which may be another user's; {advice}")
    if root.is_relative_to(home) or home.stat().st_dev != root.stat().st_dev:
        raise ValueError(f"files cannot be moved from {home} into {root}; {advice}")
    return home


def _bounded(path: str, content: bytes) -> bytes:
    if len(content) > MAX_BYTES:
        raise Rejected(f"the text of {path} is larger than {MAX_BYTES >> 20} MiB")
    return content


@contextlib.contextmanager
def _refusing(path: str) -> Iterator[None]:
    """For steps that change nothing in the workspace."""
    try:
        yield
    except UnicodeError:
        raise Rejected(f"the text of {path} is not UTF-8") from None
    except OSError as error:
        raise raw(Rejected(f"{path}: {error.strerror}")) from error
    except ValueError as error:
        raise Rejected(error) from None
