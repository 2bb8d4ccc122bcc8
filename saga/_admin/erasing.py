"""Erasing a saga's payloads, and the copies of them that other sagas hold."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from .._engine.core.access import JournalAccess
from .._engine.core.loading import no_such_saga, view
from .._errors import Busy
from .._rules import chats, erasure, joiners, masking
from .._rules.state import SagaState, uid_of
from .._rules.transitions import SETTLED
from ..effects.outcomes import InvalidCall
from ..stores import joins, rewriting, torn
from ..stores.errors import Unreadable
from ..stores.store import Store, Stored
from ..stores.writer import retry_transient


@dataclass
class _Holder:
    """A saga, and the keys of its operations that hold what is being erased."""

    stored: Stored
    saga: SagaState
    keys: set[str] = field(default_factory=set)

    @cached_property
    def sharing(self) -> dict[str, dict[str, Any]]:
        """By an owner's key: the saga's operations that are that one or joined it, each with its result."""
        owners = {op.key: op.joined for op in self.saga.ops if op.joined}
        found: dict[str, dict[str, Any]] = {}
        for key, result in erasure.results(self.saga).items():
            found.setdefault(owners.get(key, key), {})[key] = result
        return found


def erase(access: JournalAccess, id: str, by: str, why: str) -> list[str]:
    """Returns the ids of the other sagas that held copies. It is safe to interrupt, and then to run again."""
    store, erased = access.store, list[str]()

    def refuse_if_needed(stored: Stored, saga: SagaState) -> None:
        subject = f"saga {id!r}" if saga.id == id else f"saga {saga.id!r}, which has a copy of values of saga {id!r},"
        so_far = f"Only {', '.join(map(repr, erased))} had been erased" if erased else "Nothing was erased"
        if saga.state not in SETTLED or saga.needs_attention or saga.open or _undos_left(saga):
            how = f"{saga.state}, and needs a person" if saga.needs_attention else saga.state
            raise InvalidCall(f"{subject} is {how}, so its payloads may still be needed. {so_far}. Settle it first")
        if stored.held:
            raise Busy(f"{subject} is {saga.state}, and still has an owner. {so_far}. Try again shortly")

    def change(keys: set[str], stored: Stored, logs: rewriting.Logs) -> rewriting.Logs:
        refuse_if_needed(stored, saga := view(stored))
        without = erasure.Eraser() if saga.id == id else erasure.eraser(saga, keys)
        past, inbox = ([[*map(without, events)] for events in log] for log in logs)
        past[-1].append({"e": "erased", "by": by, "why": reason, "t": store.now()})
        return past, inbox

    def erase_all(holders: list[_Holder]) -> None:
        for holder in holders:
            refuse_if_needed(holder.stored, holder.saga)
        for holder in reversed(holders):  # a saga goes before the one that it was found from
            if retry_transient(partial(rewriting.rewrite, store, holder.saga.uid, partial(change, holder.keys))):
                erased.append(holder.saga.id)

    if not ((named := retry_transient(lambda: store.load(id))) and named.events):
        raise no_such_saga(access, id)
    refuse_if_needed(named, saga := view(named))
    reason = masking.text(saga, why)
    search = retry_transient(partial(_Search, store, named))
    erase_all([search.named, *search.copies()])
    if search.shared and (named := retry_transient(lambda: store.load(id))):
        erase_all(retry_transient(partial(_Search, store, named)).copies())  # a saga may have joined meanwhile
    rewriting.purge(store, f"saga {id!r} was erased")
    if search.unreadable:
        raise Unreadable(
            f"saga {id!r} was erased, but {len(search.unreadable):,} sagas cannot be read here, and may have joined"
            " its operations. Erase it again with the coordinator whose codec opens them, or prune their ids"
        )
    return sorted({*erased} - {id})


def _undos_left(saga: SagaState) -> bool:
    """A discarded branch's success can come after the commit, and is then undone."""
    unwanted = (op for op in saga.ops if op.in_discarded_branch and op.undoable and not (op.void or op.joined))
    return any(not any(leg.waived for leg in op.legs) for op in unwanted)


class _Search:
    """Finds the copies of one saga's values: in its chat's later sagas, and on each side of a business key."""

    def __init__(self, store: Store, stored: Stored) -> None:
        self._store = store
        self._seen: dict[str, _Holder] = {}  # by uid, in the order in which they were found
        self.shared: list[str] = []  # the keys of the operations that own the business keys met so far
        self.unreadable: list[str] = []
        self.named = self._holder(stored)
        saga = self.named.saga
        self._add(self.named, erasure.results(saga))
        if saga.pruned is not None:
            self.shared += joins.joined_by(store, saga.uid)
        if saga.closed:
            self.shared += [*joins.joined_by(store, saga.uid), *torn.owned_keys(store, saga.uid)]
        if chat := chats.prefix_of(saga.id):
            self._search_chat(chat)
        if self.shared:
            self.unreadable = joins.catch_up(store, joiners.joined)
        searched = 0
        while keys := self.shared[searched:]:  # a call that was given a result may have a business key of its own
            searched += len(keys)
            self._search_joiners(keys)

    def copies(self) -> list[_Holder]:
        others = (holder for holder in self._seen.values() if holder is not self.named)
        # Nobody can tell which of a closed saga's remains are copies, so it is erased whole.
        return [it for it in others if it.saga.remains or not it.keys <= erasure.erased_keys(it.saga)]

    def _holder(self, stored: Stored) -> _Holder:
        if stored.torn:
            self._store.load(stored.id)  # raises
        if stored.uid not in self._seen:
            self._seen[stored.uid] = _Holder(stored, view(stored))
        return self._seen[stored.uid]

    def _add(self, holder: _Holder, keys: Iterable[str]) -> None:
        holder.keys.update(keys)
        owners = [op.joined or op.key for op in holder.saga.ops if op.key in holder.keys and op.business_key]
        owners += [key for key in holder.saga.pruned or () if key in holder.keys]
        known = set(self.shared)
        self.shared += [key for key in dict.fromkeys(owners) if key not in known]

    def _search_chat(self, prefix: str) -> None:
        """A model repeats in later turns what it was told, and what it asked for."""
        saga = self.named.saga
        texts = erasure.telltales([*erasure.results(saga).values(), *(op.filled or op.args for op in saga.ops)])
        for stored in sorted(self._store.starting_with(prefix, sys.maxsize), key=lambda stored: stored.uid):
            if stored.uid > saga.uid:
                holder = self._holder(stored)
                self._add(holder, erasure.holders(holder.saga, (), [texts]))

    def _search_joiners(self, keys: list[str]) -> None:
        found: dict[str, tuple[list[str], list[set[str]]]] = {}  # by uid: its copies, and each result's telltales
        for key in keys:
            uids = [uid_of(key), *joins.joiners(self._store, key)]
            for uid in (uid for uid in uids if uid not in self._seen):
                for stored in self._store.load_many([uid]):
                    self._holder(stored)
            group = {uid: self._seen[uid].sharing.get(key, {}) for uid in uids if uid in self._seen}
            texts = erasure.telltales(result for copies in group.values() for result in copies.values())
            for uid, copies in group.items():
                if copies or self._seen[uid].saga.pruned is not None:  # otherwise it stopped before it joined
                    own, results = found.setdefault(uid, ([], []))
                    own += copies
                    results.append(texts)
        for uid, (own, results) in found.items():
            holder, actor = self._seen[uid], self.named.saga.actor
            is_anothers = actor is not None and holder.saga.actor not in (None, actor)  # so are its other calls
            self._add(holder, own if is_anothers else erasure.holders(holder.saga, set(own), results))
