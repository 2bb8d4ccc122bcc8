"""Which kept calls used an operation of a discarded branch. The answer costs what it finds, not the saga's length."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .state import Op, SagaState

NUMBER = attrgetter("n")


class Uses:
    """An index of a saga's operations by what they used. It is a cache, and catches up when it is asked."""

    def __init__(self, saga: SagaState) -> None:
        self._ops, self._resources = saga.ops, saga.resources
        self._count = 0  # how many of them it has taken in
        self._unanswered: list[Op] = []  # those whose results it has yet to take in
        self._as_argument: dict[int, list[Op]] = {}
        self._built_on: dict[int, list[Op]] = {}
        self._mentions: dict[str, list[Op]] = {}  # by id, in order: those that were given it or returned it

    def found_later(self, op: Op, write: Op) -> None:
        """A write has been added to an operation's `built_on`."""
        if op.n < self._count:
            self._built_on.setdefault(write.n, []).append(op)

    def of(self, unwanted: Op) -> Iterator[Op]:
        """The kept calls that used an operation. One may come more than once."""
        self._catch_up()
        ways = self._as_argument.get(unwanted.n, ()), self._finders(unwanted), self._by_id(unwanted)
        return (op for way in (*ways, self._after_a_peek(unwanted)) for op in way if _is_kept(op))

    def _catch_up(self) -> None:
        for op in self._ops[self._count :]:
            for n in op.uses:
                self._as_argument.setdefault(n, []).append(op)
            for n in op.built_on:
                self._built_on.setdefault(n, []).append(op)
            self._mention(op, op.filled or op.args)
            self._unanswered.append(op)
        self._count, waiting, self._unanswered = len(self._ops), self._unanswered, []
        for op in waiting:
            if op.state in ("running", "pending", "unknown"):
                self._unanswered.append(op)
            else:
                self._mention(op, op.do.value)

    def _mention(self, op: Op, value: Any) -> None:
        for id in _ids(value):
            insort(self._mentions.setdefault(id, []), op, key=NUMBER)

    def _finders(self, write: Op) -> Iterator[Op]:
        """The calls that found a write in their resources.

        A call's `built_on` stops at a write that was built on all before it. If that one never happened, it is passed.
        """
        if write.state in ("failed", "discarded"):
            return
        if write.commutes is not None and not (write.staged or write.joined):
            yield from self._outside_its_group(write)
        found = dict.fromkeys(self._built_on.get(write.n, ()))
        for op in (queue := list(found)):
            yield op
            if op.joined or op.state in ("failed", "discarded"):
                for later in self._built_on.get(op.n, ()):
                    if later not in found and not set(write.writes).isdisjoint((*later.writes, *later.reads)):
                        found[later] = None
                        queue.append(later)

    def _outside_its_group(self, write: Op) -> Iterator[Op]:
        """The calls on a commuting write's resources, while it was in place, that do not commute with it."""
        for name in write.writes:
            for group, ops in self._resources[name].finders.items():
                if group != write.commutes:
                    yield from _between(ops, write.n + 1, write.void_at or len(self._ops))

    def _by_id(self, write: Op) -> Iterator[Op]:
        """The calls that were given an id which only this write can have given them."""
        if write.read_only:
            return
        for id in _ids(write.do.value) - _ids(write.filled or write.args):
            ops = self._mentions.get(id, [])
            earlier = bisect_left(ops, write.n, key=NUMBER)
            if any(op.in_discarded_branch or not op.void for op in islice(ops, earlier)):
                continue
            for op in filter(_is_kept, ops[earlier:]):
                if id in _ids(op.filled or op.args):
                    yield op
                if id in _ids(op.do.value):
                    break

    def _after_a_peek(self, write: Op) -> Iterator[Op]:
        """The writes that a scope made between reading this one's value and its discard."""
        assert write.branch
        for first in write.peeked_by:
            ops = first.branch.ops if first.branch else self._ops
            made = _between(ops, first.n, write.branch.discarded_at)
            yield from (op for op in made if op.branch is first.branch and not op.read_only)


def _between(ops: list[Op], first: int, end: int) -> list[Op]:
    return ops[bisect_left(ops, first, key=NUMBER) : bisect_left(ops, end, key=NUMBER)]


def _is_kept(op: Op) -> bool:
    return not (op.in_discarded_branch or op.void)


def _ids(value: Any) -> set[str]:
    """The parts of a stored value that look like ids: words with both a digit and a letter."""
    if isinstance(value, dict | list):
        return set().union(*map(_ids, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return set()
    words = (word.strip(".,:;()\"'") for word in value[:1000].split())
    return {word for word in words if any(map(str.isdigit, word)) and any(map(str.isalpha, word))}
