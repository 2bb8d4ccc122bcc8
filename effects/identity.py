"""When two calls have the same arguments, though other versions of the code may have stored them.

Values must be equal, but for [defaults](defaults.py). One that both calls left out is the same whatever its value, and
one that a call has at its default is the same as none at all. This is not transitive, so no one text stands for a call.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, combinations, islice
from typing import Any, Generic, TypeVar

from . import defaults, symbols
from .defaults import LEFT, MADE, SET, Default, Pattern
from .values import canonical, normalized, notes_of, without_notes

T = TypeVar("T")
Path = tuple[Any, ...]

_MOST_GUESSES = 1024  # at which of a call's defaults an earlier digest has
_MOST_GUESSED_TEXT = 1 << 20  # characters in all of them
_INDEXED_ITEMS = 3  # of a list
_KINDS = ("classes", "order", "symbols")  # the notes that tell equal plain forms apart
_IF_MADE = (
    "where a dataclass's field has a default_factory: pass that field, the same each time, or use a pydantic model"
)


def same_arguments(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Of two calls' stored arguments."""
    return Identity(one).matches(Identity(other))


def same_value(one: Any, other: Any) -> bool:
    """Of two stored values that are no arguments, so that a default counts wherever both have it."""
    return _same(Identity({"": one}).tree, Identity({"": other}).tree, left_is_same=False)


def other_kind(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether the notes of two values say that they differ, even if their plain forms are equal."""
    return defaults.other_member(ours, theirs) or symbols.differ(ours.get("symbols", {}), theirs.get("symbols", {}))


def shortened(digest: str, length: int) -> str:
    head, colon, details = digest.partition(":")
    return head[:length] + colon + details


class Identity:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.tree: dict[str, Any] = {}
        self._types: dict[str, Any] = {}
        self._guesses: dict[Any, list[str]] = {}
        for name, value in stored.items():
            if type(value) not in (dict, list):
                self.tree[name] = value
                continue
            notes = notes_of(value)
            self.tree[name] = defaults.tree(normalized(without_notes(value)), notes.get("defaults"), (name,))
            kinds = {key: notes[key] for key in _KINDS if key in notes}
            if kinds and defaults.own(notes.get("defaults")) != LEFT:
                self._types[name] = kinds

    def matches(self, other: Identity) -> bool:
        return _same(self.tree, other.tree) and not self._has_other_member(other._types)

    def differences(self, other: Identity) -> list[str]:
        """The names of the arguments that keep the two from matching, and then the cure if a factory may be why."""
        names = [
            name
            for name in self.tree | other.tree
            if not _same(self._only(name), other._only(name))
            or self._has_other_member({name: other._types.get(name, {})})
        ]
        ours, theirs = (dict(_defaults_in(it.tree, under_left=False)) for it in (self, other))
        made = (path for path in ours.keys() & theirs.keys() if ours[path].mark == MADE)
        return [*names, _IF_MADE] if any(not _same(ours[path], theirs[path]) for path in made) else names

    def _only(self, name: str) -> dict[str, Any]:
        return {name: self.tree[name]} if name in self.tree else {}

    def _has_other_member(self, types: Mapping[str, Any]) -> bool:
        return any(other_kind(self._types.get(name, {}), theirs) for name, theirs in types.items())

    def digest(self, effect: str) -> str:
        """What is kept of a call whose arguments are not. Compare it only by `has_digest`.

        It is a hash of all but the defaults. After a colon comes where those were, with hashes of their values.
        """
        head = _hash([effect, canonical(defaults.pruned(self.tree, lambda it: False))])
        groups = [[pattern, *_summary(found)] for pattern, found in sorted(self._groups.items())]
        return f"{head}:{canonical([groups, self._types])}" if groups or self._types else head

    def has_digest(self, effect: str, digest: str) -> bool:
        """A digest hashes a default that its writer did not take for one, as release 0.1.0 took none."""
        head, _, details = digest.partition(":")
        groups, types = json.loads(details) if details else ([], {})
        if self._has_other_member(types):
            return False
        dropped: list[Path] = []
        for pattern, *theirs in groups:
            if ours := self._groups.get(tuple(pattern)):
                if not _agree(_summary(ours), theirs):
                    return False
            elif _values_hash(given := list(_at(self.tree, pattern))) == theirs[1]:
                dropped += [path for path, _ in given]  # it passes what was then the default
        key = effect, frozenset(tuple(group[0]) for group in groups), tuple(dropped)
        if key not in self._guesses:
            self._guesses[key] = [self._hash_keeping(effect, set(), dropped)]
        if len(hashes := self._guesses[key]) == 1 and not hashes[0].startswith(head):
            hashes += (self._hash_keeping(effect, kept, dropped) for kept in self._choices(key[1]))
        return any(it.startswith(head) for it in hashes)

    def _choices(self, decided: frozenset[Pattern]) -> Iterator[set[Pattern]]:
        """Sets of defaults that the writer may have had, likeliest first: code gains a few, and mostly at the end."""
        every = list(dict.fromkeys(it.pattern for _, it in _defaults_in(self.tree, under_left=True)))
        free = [pattern for pattern in every if pattern not in decided]
        leading = (set(free[:count]) for count in range(len(free), 0, -1))
        gained = (set(free) - set(new) for count in range(1, len(free)) for new in combinations(free, count))
        room = _MOST_GUESSED_TEXT // len(canonical(defaults.pruned(self.tree, lambda it: True)))
        return islice(chain(leading, gained), min(max(room, len(free)), _MOST_GUESSES))

    def _hash_keeping(self, effect: str, kept: set[Pattern], dropped: Iterable[Path]) -> str:
        plain = defaults.pruned(self.tree, lambda it: it.pattern in kept)
        for *steps, last in dropped:
            holder: Any = plain
            for step in steps:
                holder = holder.get(step, {}) if type(holder) is dict else holder[step]
            holder.pop(last, None)
        return _hash([effect, canonical(plain)])

    @cached_property
    def _groups(self) -> dict[Pattern, list[tuple[Path, Default]]]:
        groups: dict[Pattern, list[tuple[Path, Default]]] = {}
        for path, default in _defaults_in(self.tree, under_left=False):
            groups.setdefault(default.pattern, []).append((path, default))
        return groups

    def leaves(self, *, given_only: bool) -> list[tuple[Path, str]]:
        """Scalars and their paths. A call that matches has each of this one's that is no default."""
        found = []
        holders: list[tuple[Path, Any]] = [((), self.tree)]
        for path, holder in holders:
            for step, node in holder.items() if type(holder) is dict else enumerate(holder[:_INDEXED_ITEMS]):
                if type(node) is Default:
                    if given_only:
                        continue
                    node = node.value
                if type(node) is dict or type(node) is list:
                    holders.append(((*path, step), node))
                else:
                    found.append(((*path, step), repr(node)))
        return found


class Index(Generic[T]):
    """Items by their calls' arguments. Finding one does not compare it with each, as a saga can have very many."""

    def __init__(self) -> None:
        self.items: dict[T, Identity] = {}
        self._having: dict[tuple[Path, str], dict[T, None]] = {}

    def add(self, item: T, stored: Mapping[str, Any]) -> None:
        if item not in self.items:
            self.items[item] = identity = Identity(stored)
            for leaf in identity.leaves(given_only=False):
                self._having.setdefault(leaf, {})[item] = None

    def remove(self, item: T) -> None:
        for leaf in self.items.pop(item).leaves(given_only=False):
            del self._having[leaf][item]

    def matching(self, identity: Identity) -> Iterator[T]:
        """In the order in which they were added. Remove none while this runs."""
        candidates: Mapping[T, Any] = self.items
        for leaf in identity.leaves(given_only=True):
            if leaf not in self._having:
                return iter(())
            candidates = min(candidates, self._having[leaf], key=len)
        return (item for item in candidates if self.items[item].matches(identity))


def _same(one: Any, other: Any, left_is_same: bool = True) -> bool:
    if left_is_same and type(one) is Default and type(other) is Default:
        if one.mark == other.mark == LEFT:
            return True
        if {one.mark, other.mark} == {LEFT, SET}:
            return False
    one, other = (it.value if type(it) is Default else it for it in (one, other))
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        lone = (one[key] if key in one else other[key] for key in one.keys() ^ other.keys())
        shared = (_same(item, other[key], left_is_same) for key, item in one.items() if key in other)
        return all(shared) and all(type(it) is Default for it in lone)
    if type(one) is list:
        return len(one) == len(other) and all(_same(*pair, left_is_same) for pair in zip(one, other, strict=True))
    return bool(repr(one) == repr(other) if type(one) is float else one == other)


def _defaults_in(node: Any, path: Path = (), *, under_left: bool) -> Iterator[tuple[Path, Default]]:
    if type(node) is Default:
        yield path, node
        node = node.value if under_left or node.mark != LEFT else None
    if type(node) in (dict, list):
        for key, item in node.items() if type(node) is dict else enumerate(node):
            yield from _defaults_in(item, (*path, key), under_left=under_left)


def _at(node: Any, pattern: list[str], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not pattern:
        yield path, node
        return
    node = node.value if type(node) is Default else node
    parts = node.items() if type(node) is dict else enumerate(node) if type(node) is list else ()
    for key, item in parts:
        if pattern[0] in ("*", key):
            yield from _at(item, pattern[1:], (*path, key))


def _summary(group: list[tuple[Path, Default]]) -> list[Any]:
    """Of the defaults at one pattern: a hash of those that were given, one of all, and whether a model set any."""
    given = [(path, it) for path, it in group if it.mark != LEFT]
    return [_values_hash(given), _values_hash(group), any(it.mark == SET for _, it in group)]


def _agree(ours: list[Any], theirs: list[Any]) -> bool:
    return bool(ours[0] == theirs[0] or (ours[1] == theirs[1] and not (ours[2] or theirs[2])))


def _values_hash(parts: Iterable[tuple[Path, Any]]) -> str:
    found = sorted(canonical([path, defaults.pruned(node, lambda it: it.mark != LEFT)]) for path, node in parts)
    return _hash(found)[:12] if found else ""


def _hash(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()
