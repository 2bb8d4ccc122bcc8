"""Which live sagas some code would park. This only reads the journal."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from .._engine.core.loading import view
from .._rules import parking
from ..effects.contract import Contract
from ..stores import listing
from ..stores.store import Store, Stored

_LIVE = listing.Filter(states=("open", "committing", "aborting"))
_PAGE = 5000  # rows of the index
_AT_ONCE = 200  # whole histories


class Judged(NamedTuple):
    id: str
    state: str
    needs: str | None  # the effect, check or workflow that it would wait for
    why: str | None  # None if it would not be parked


def judge_live(
    store: Store, contracts: Mapping[str, Contract], workflows: parking.Workflows, checks: Collection[str]
) -> Iterator[Judged]:
    """Each unsettled saga, oldest first, by all that it may yet need in a commit or an abort."""
    for stored in _live(store):
        if stored.unreadable:
            yield Judged(stored.id, stored.state, None, f"this code cannot read it: {stored.unreadable}")
        elif not stored.torn:  # no code can go on with a torn one
            found = parking.foreseen(view(stored), contracts, workflows, checks)
            yield Judged(stored.id, stored.state, found.needs if found else None, str(found) if found else None)


def _live(store: Store) -> Iterator[Stored]:
    after = None
    while True:
        heads, after = listing.page(store, _LIVE, after, _PAGE, oldest_first=True)
        for start in range(0, len(heads), _AT_ONCE):
            yield from listing.load(store, [head.uid for head in heads[start : start + _AT_ONCE]])
        if after is None:
            return
