"""The names behind an enum's value and a named tuple's positions. A plain form lacks them, and a deploy can move them.

The note `symbols` has, for a hash of a place and what is stored there, the hashes of the names that this stood for.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, Flag
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, RootModel

from .changes import Misfit, Path, named
from .outline import short_hash

Symbols = dict[str, list[int]]
Order = Callable[[Any], str]

_TEXT = "t"  # starts the key of a member whose value is text, which says what it means under any name
_LEAVES = (str, int, float, bool, type(None))


class _Symbol(NamedTuple):
    path: Path
    kind: Any
    part: Any  # a member, or a position

    def key(self, order: Order) -> str:
        is_member = isinstance(self.part, Enum)
        prefix = "p" if not is_member else _TEXT if isinstance(self.part.value, str) else "n"
        return f"{prefix}{short_hash(order([*self.path, self.part]))}"

    def names(self) -> list[str]:
        """Its own, and then its aliases."""
        if not isinstance(self.part, Enum):
            return [self.kind._fields[self.part]]
        bits = sorted(str(bit.name) for bit in self.part) if isinstance(self.part, Flag) else []
        aliases = (name for name, member in self.kind.__members__.items() if member is self.part)
        return ["|".join(bits) or str(self.part.name), *aliases]


def of(value: Any, order: Order) -> Symbols:
    found: dict[str, set[int]] = {}
    for key, symbol in _keyed(value, order):
        found.setdefault(key, set()).add(short_hash(symbol.names()[0]))
    return {key: sorted(names) for key, names in sorted(found.items())}


def check(value: Any, stored: Symbols, order: Order, fields: Collection[str]) -> None:
    """Raises `Misfit` if a part of what was loaded stood for another name."""
    for key, symbol in _keyed(value, order):
        if key not in stored or _has_any(stored[key], symbol.names()):
            continue
        if not key.startswith(_TEXT) or _has_any(stored[key], symbol.kind.__members__):
            what = "another member of its enum" if isinstance(symbol.part, Enum) else "a named tuple of other fields"
            raise Misfit(f"would be taken for {what} here", named(symbol.path, fields))


def differ(ours: Symbols, theirs: Symbols) -> bool:
    """Whether equal plain forms stood for different things."""
    return any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys() if not key.startswith(_TEXT))


def _has_any(hashes: list[int], names: Iterable[str]) -> bool:
    return any(short_hash(name) in hashes for name in names)


def _keyed(value: Any, order: Order) -> Iterator[tuple[str, _Symbol]]:
    for symbol in dict.fromkeys(_find(value, (), ())):
        with suppress(Exception):  # what has no plain form was written by a serializer, in its own way
            yield symbol.key(order), symbol


def _find(value: Any, path: Path, enums: tuple[type[Enum], ...]) -> Iterator[_Symbol]:
    """`enums` are those whose bare values a model keeps here, as with `use_enum_values`."""
    if type(value) in _LEAVES:
        if enums:
            yield from (_Symbol(path, kind, it) for kind in enums for it in kind if it.value == value)
    elif isinstance(value, Enum):
        yield _Symbol(path, type(value), value)
    elif isinstance(value, BaseModel):
        keeps_values = value.model_config.get("use_enum_values")
        for name, info in type(value).__pydantic_fields__.items():
            item, bare = vars(value).get(name), tuple(_enums_in(info.annotation)) if keeps_values else ()
            if bare or type(item) not in _LEAVES:
                yield from _find(item, path if isinstance(value, RootModel) else (*path, name), bare)
        yield from _find(value.__pydantic_extra__, path, ())
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _find(getattr(value, field.name, None), (*path, field.name), ())
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find(key, (*path, None), enums)
            yield from _find(item, (*path, key), enums)
    elif isinstance(value, tuple):
        yield from (_Symbol(path, type(value), at) for at in range(len(getattr(value, "_fields", ()))))
        for at, item in enumerate(value):
            yield from _find(item, (*path, at), enums)
    elif isinstance(value, list | set | frozenset | deque):
        for item in value:
            if enums or type(item) not in _LEAVES:
                yield from _find(item, path, enums)


def _enums_in(annotation: Any) -> Iterator[type[Enum]]:
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        yield annotation
    for inner in get_args(annotation):
        yield from _enums_in(inner)
