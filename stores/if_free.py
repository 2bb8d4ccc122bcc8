"""Work on locks and business keys that rides in an owner's write, and is done only if no other saga is in the way.

The database's test is a cautious one. Where it fails, the owner asks again, and the rules of isolation decide.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from .codec import Event

Row = tuple[str, str]  # a queue and a mode

READ = "read"  # the modes of readers' rows begin with it. Those rows block nobody, and have the ticket 0
READERS = ""  # in place of a mode: a look for readers
EXCLUSIVE = "write"

# Conditions on a lock row `p`, for both databases.
RIVAL = f"p.ticket > 0 AND p.uid <> {{uid}} AND ({{mode}} = '{EXCLUSIVE}' OR p.mode <> {{mode}})"
READER = f"p.ticket = 0 AND (p.uid <> {{uid}} OR p.mode NOT IN ('{READ}', '{READ}!'))"
MARK = f"p.ticket = 0 AND p.mode <> '{READ}'"  # it stays for as long as its saga keeps any row
TICKET = f"""CASE WHEN substr({{mode}}, 1, {len(READ)}) = '{READ}' THEN 0
    ELSE coalesce((SELECT max(ticket) FROM {{places}} WHERE queue = {{queue}}), 0) + 1 END"""


def stripes(names: Iterable[str]) -> list[int]:
    """For `Store.serialize`. Whoever changes a queue, or a saga's rows, holds the stripe of its name."""
    return sorted({zlib.crc32(name.encode()) >> 1 for name in names})


@dataclass(slots=True, eq=False)
class IfFree:
    looks: set[Row] = field(default_factory=set)  # no other saga may have a row there that this mode could wait for
    keys: dict[str, str] = field(default_factory=dict)  # by digest: the operation that takes it, if no other has
    add: set[Row] = field(default_factory=set)
    drop: set[Row] = field(default_factory=set)
    keep: set[Row] | None = None  # the saga's other rows go
    release: tuple[float | None, str | None] | None = None  # the lease goes too: the saga's next `due` and `needs`
    # The events that the owner will record next. They are written ahead, unless the inbox has rows to read first.
    foreseen: list[Event] = field(default_factory=list)

    # Set by the journal.
    after: int = 0  # how many changes it had by then
    row: str | None = None  # `foreseen`, packed, if nothing has come between
    lease_end: float | None = None  # with `release`: the saga's `due` if the lease is kept

    done: bool = False  # the store's answer

    @property
    def deletes(self) -> bool:
        return self.keep is not None or bool(self.drop)

    def absorb(self, other: IfFree) -> bool:
        """Take on the work of a concurrent call, so that both need one write."""
        if self.deletes or other.deletes or not self.keys.keys().isdisjoint(other.keys):
            return False
        self.looks |= other.looks
        self.add |= other.add
        self.keys |= other.keys
        return True

    def changed(self, uid: str) -> Iterable[str]:
        """The names whose stripes it needs."""
        if not (self.add or self.deletes):
            return ()
        return {uid, *(queue for queue, _ in self.add), *(queue for queue, _ in self.looks)}


class Batch:
    """The work of one statement, in which none sees the rows that another adds."""

    def __init__(self) -> None:
        self._modes: dict[str, set[str]] = {}
        self._keys: set[str] = set()

    def admits(self, work: IfFree) -> bool:
        """False if earlier work may be in its way."""
        for queue, mode in work.looks:
            if any(_hinders(other, mode) for other in self._modes.get(queue, ())):
                return False
        if not self._keys.isdisjoint(work.keys):
            return False
        self._keys.update(work.keys)
        for queue, mode in work.add:
            self._modes.setdefault(queue, set()).add(mode)
        return True


def _hinders(other: str, mode: str) -> bool:
    if other.startswith(READ) or mode == READERS:
        return other.startswith(READ) and mode == READERS
    return mode == EXCLUSIVE or other != mode
