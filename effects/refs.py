"""Refs, and the rules that keep a ref or an operation from being taken for the value that it stands for."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import unquote_plus

from .outcomes import InvalidCall


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for an operation's result, or a field of it, until that is known. This is plain data, as in a receipt."""

    key: str
    path: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        return ".".join(map(str, (self.key, *self.path)))

    def follow(self, value: Any) -> Any:
        for step in self.path:
            value = value[step] if isinstance(step, int) or isinstance(value, Mapping) else getattr(value, step)
        return value


def find_in(value: Any, kinds: tuple[type, ...]) -> list[Any]:
    """The instances of `kinds` in a value, or in the lists, tuples and dicts that it is made of."""
    found, stack, seen = [], [value], set()
    while stack:
        item = stack.pop()
        if type(item) in (list, tuple, dict):
            if id(item) not in seen:
                seen.add(id(item))
                stack += item.values() if type(item) is dict else item
        elif type(item) not in (str, int, float) and isinstance(item, kinds):
            found.append(item)
    return found


class StandIn:
    """Is in the place of a value. Ordering, searching, indexing or adding to it raises an error that names the cure."""

    __slots__ = ()

    def _misuse(self, what: str) -> InvalidCall:
        raise NotImplementedError

    if not TYPE_CHECKING:  # a type checker must go on reporting these

        def __lt__(self, other):
            raise self._misuse("compared")

        def __contains__(self, item):
            raise self._misuse("searched")

        def __getitem__(self, key):  # a template engine tries this for `op.id` too, and prints nothing on a TypeError
            raise self._misuse("indexed")

        def __add__(self, other):
            raise self._misuse("added to anything")

        __le__ = __gt__ = __ge__ = __lt__
        __radd__ = __add__


def is_marker(other: object) -> bool:
    """Whether comparing a stand-in with this asks which object it is, and not what its value is."""
    return other is None or type(other) is object or isinstance(other, StandIn | Ref | type)


class _Missing:
    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError("__dataclass_fields__")


class Placeholder(StandIn, Ref):
    """A ref in the hands of a plan or a check, where it could be mistaken for its value."""

    __slots__ = ()
    __dataclass_fields__ = _Missing()  # or `model_dump` and `asdict` would spell it out

    def _misuse(self, what: str) -> InvalidCall:
        return InvalidCall(
            f"the ref {Ref.__str__(self)} has no value until its call is sent, so it cannot be {what}. Pass the ref"
            " itself as an argument, or use the .value of its operation once that is confirmed"
        )

    def __bool__(self) -> bool:
        raise self._misuse("tested for truth")

    def __eq__(self, other: object) -> bool:
        if not is_marker(other):
            raise self._misuse("compared")
        return isinstance(other, Ref) and (self.key, self.path) == (other.key, other.path)

    def __hash__(self) -> int:
        raise self._misuse("put in a set or looked up in one")

    def __repr__(self) -> str:
        _formatted.add(None)
        return f"<ref {Ref.__str__(self)}>"

    __str__ = __repr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self.key, self.path)


# The effects whose operations this process has turned into text, and None once it has done so with a ref. Text from
# elsewhere that only looks like an operation is data.
_formatted: set[str | None] = set()

_SPACE = r"(?: |%20|\+)"
_TEXT = re.compile(
    rf"(?:<|&lt;|%3c|\\u003c)(?:ref{_SPACE}\w{{18,}}-\d"
    rf"|operation{_SPACE}(?P<effect>.{{1,255}}?)(?::|%3a){_SPACE}[a-z]+(?:>|&gt;|%3e|\\u003e))",
    re.IGNORECASE,
)


def operation_text(effect: str, state: str) -> str:
    """An operation as text. It is fit for a log, and `made_from` finds it in an argument."""
    _formatted.add(effect.lower())
    return f"<operation {effect}: {state}>"


def made_from(text: str | bytes | bytearray) -> str | None:
    """Describes the operation or ref that was formatted into a text, if one was, even if it was then escaped."""
    if not _formatted:
        return None
    for found in _TEXT.finditer(text if isinstance(text, str) else text.decode("latin-1")):
        effect = found["effect"]
        if effect is None and None in _formatted:
            return "a ref"
        if effect and not _formatted.isdisjoint({effect.lower(), html.unescape(unquote_plus(effect)).lower()}):
            return f"an operation of {effect}"
    return None
