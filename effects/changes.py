"""What this code would change in a value that other code stored. It compares two plain forms, and quotes neither."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from . import defaults
from .defaults import EQUAL, EXTRA, LEFT, Default, Marks

Path = tuple[Any, ...]

RENAMED = "is unknown here, and may have been renamed to one with another default"


class Misfit(ValueError):
    """A value does not fit this code. The message may quote a validator's words, and `about` never does."""

    def __init__(self, problem: str, path: Iterable[Any] = (), message: str | None = None) -> None:
        self.problem, self.path = problem, tuple(path)
        super().__init__(message or self.about("it"))

    def about(self, subject: str) -> str:
        return f"{'the field ' + '.'.join(self.path) + ' of ' if self.path else ''}{subject} {self.problem}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Misfit, (self.problem, self.path, str(self))


def named(path: Iterable[Any], fields: Collection[str]) -> list[str]:
    """The steps of a path that are names of fields. Any other may be a key from the data."""
    return [step for step in path if type(step) is str and step in fields]


@dataclass(frozen=True)
class Check:
    fields: Collection[str]  # all that this code has in the annotation
    decode: Callable[[Any], Any]
    is_unmarked: bool  # release 0.1.0 may have stored it, which noted nothing and took equal values for the same
    has_serializers: bool  # they need not give the same form twice

    def compare(self, stored: Any, marks: Marks, again: Any, our_marks: Marks, path: Path = ()) -> None:
        """Raises `Misfit` unless `again`, which this code makes of what it loaded, holds all of `stored` unchanged."""
        kind = type(stored)
        if kind is dict and type(again) is dict and stored.get("$") == again.get("$") in (None, "dict", "tuple"):
            self._compare_fields(stored, defaults.below(stored, marks), again, defaults.below(again, our_marks), path)
        elif kind is list and type(again) is list and len(stored) == len(again):
            theirs, ours = defaults.below(stored, marks), defaults.below(again, our_marks)
            for at, (item, other) in enumerate(zip(stored, again, strict=True)):
                self.compare(item, _at(theirs, at), other, _at(ours, at), (*path, at))
        elif not (kind is type(again) and repr(stored) == repr(again)) and not self._is_as_good(stored, again, path):
            raise Misfit("would be changed here", named(path, self.fields))

    def _compare_fields(self, stored: Any, theirs: Any, again: Any, ours: Any, path: Path) -> None:
        for key, item in stored.items():
            mark = defaults.own(_at(theirs, key))
            # A field that is now only an extra one may have been renamed, and the new one then has its default.
            was_a_field = mark != EXTRA and (not self.is_unmarked or bool(again.keys() - stored.keys()))
            if key in again and not (was_a_field and defaults.own(_at(ours, key)) == EXTRA):
                self.compare(item, _at(theirs, key), again[key], _at(ours, key), (*path, key))
            elif key not in again and mark in (LEFT, EQUAL):
                if any(repr(again[new]) != repr(item) for new in again.keys() - stored.keys()):
                    raise Misfit(RENAMED, [*named(path, self.fields), key])
            else:
                last = [key] if self.fields and key.isidentifier() and mark != EXTRA else []
                problem = "is unknown here" if last else "has a key that would be dropped here"
                raise Misfit(problem, [*named(path, self.fields), *last])

    def _is_as_good(self, stored: Any, again: Any, path: Path) -> bool:
        is_widened = type(stored) is int and type(again) is float
        was_unchecked = self.is_unmarked and bool(named(path, self.fields))  # a record's fields may never be validated
        if was_unchecked and self.has_serializers:
            return True
        return (is_widened or was_unchecked) and bool(self.decode(stored) == self.decode(again))


def _at(marks: dict[Any, tuple[str, Marks]], key: Any) -> Marks:
    return marks[key][1] if key in marks else None


def within(node: Any, ours: Any) -> Any:
    """The plain form of a marked tree, less the defaults that `ours`, another plain form, has no field for."""
    if type(node) is Default:
        node = node.value
    if type(node) is list and type(ours) is list and len(node) == len(ours):
        return [within(item, other) for item, other in zip(node, ours, strict=True)]
    if type(node) is not dict or type(ours) is not dict:
        return defaults.pruned(node, lambda it: True)
    kept = (key for key, item in node.items() if key in ours or type(item) is not Default or item.mark != LEFT)
    return {key: within(node[key], ours.get(key)) for key in kept}
