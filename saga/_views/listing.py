"""Lists of sagas, and the search."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime

from .._engine.dispatch.business_keys import digest_of
from .._rules.events import JournalEvent
from .._rules.state import uid_of
from .._rules.transitions import SETTLED
from ..stores import listing, torn
from ..stores.listing import Filter, Head
from ..stores.store import Store, Stored
from . import export, values
from .history import History
from .queues import Page

_BATCH = 100


@dataclass(frozen=True)
class Row:
    saga: str
    uid: str
    state: str
    needs_attention: bool
    began: datetime
    updated: datetime
    pruned: bool
    torn: bool
    actor: str | None
    scope: str | None
    first_effects: list[str]


@dataclass(frozen=True)
class Search:
    text: str = ""
    """The start of an id; or a whole uid, operation key or business key."""
    scope: str | None = None
    """Of the business key."""
    states: Collection[str] = ()
    attention: bool = False
    since: datetime | None = None
    until: datetime | None = None

    @property
    def filter(self) -> Filter:
        since, until = (export.first_uid(it) if it else "" for it in (self.since, self.until))
        return Filter(self.states, self.attention, self.text, since, until)

    def admits(self, head: Head) -> bool:
        wanted = self.filter
        in_time = wanted.from_uid <= head.uid and (not wanted.to_uid or head.uid < wanted.to_uid)
        return in_time and head.state in (self.states or (head.state,)) and (head.needs_attention or not self.attention)


def _heads(store: Store, search: Search, after: str | None, limit: int, oldest_first: bool = False) -> Page[Head]:
    """Sagas that the text names outright come ahead of the first page."""
    text = search.text
    if not (text.isprintable() and (after or "").isprintable()):
        return Page([], None)
    page = listing.page(store, search.filter, after, limit, oldest_first=oldest_first)
    named = listing.named(store, uid_of(text), digest_of(search.scope, text)) if text and after is None else []
    return Page([*(it for it in named if search.admits(it) and not it.id.startswith(text)), *page.heads], page.after)


def sagas(store: Store, search: Search, after: str | None, limit: int) -> Page[Row]:
    page = _heads(store, search, after, limit)
    openings = listing.openings(store, [head.uid for head in page.items])
    gaps = torn.among(store, [head.uid for head in page.items])

    def row(head: Head) -> Row:
        events: list[JournalEvent] = openings.get(head.uid, [])
        first = next((it for it in events[:1] if it["e"] == "begun" or it["e"] == "pruned"), None)
        return Row(
            saga=head.id,
            uid=head.uid,
            state=head.state,
            needs_attention=head.needs_attention or (head.uid in gaps and head.state not in SETTLED),
            began=export.began(head.uid),
            updated=values.moment(head.updated),
            pruned=head.pruned,
            torn=head.uid in gaps,
            actor=first.get("actor") if first and first["e"] == "begun" else None,
            scope=first.get("scope") if first else None,
            first_effects=list(dict.fromkeys(it["effect"] for it in events if it["e"] == "called"))[:5],
        )

    return Page([row(head) for head in page.items], page.after)


def histories(store: Store, search: Search) -> Iterator[History | Stored]:
    """Every saga that matches, oldest first, or with a text in the order of ids. A torn one comes as it is stored."""
    after = None
    while True:
        page = _heads(store, search, after, _BATCH, oldest_first=True)
        found = {stored.uid: stored for stored in listing.load(store, [head.uid for head in page.items])}
        for stored in (found[head.uid] for head in page.items if head.uid in found):
            yield stored if stored.torn else History(stored)
        if (after := page.after) is None:
            return
