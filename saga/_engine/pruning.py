"""Retention: which settled sagas go, and what must be left of them for their ids and business keys to protect."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple

from .._rules import fold
from .._rules.state import Event, uid_of
from ..stores import pruning
from ..stores.codec import Unreadable
from ..stores.pruning import Candidate
from ..stores.store import Store
from ..stores.writer import persist
from . import joining

KEEP_IDS = 365 * 24 * 3600.0
_ANY = "*"  # what an open saga that cannot be decrypted may be watching


class Removed(NamedTuple):
    """Counts of sagas. One that is past both ages is in both."""

    histories: int
    ids: int


def prune(store: Store, older_than: float, keep_ids: float, *, dry_run: bool = False) -> Removed:
    """Both ages count from a saga's last change. It is safe to interrupt, and to run in several processes at once."""
    if keep_ids < older_than:
        raise ValueError("keep_ids cannot be shorter than older_than: an id is kept for at least as long as its saga")
    persist(store.prepare)
    # A writer's reading of the database's clock can be a little ahead of ours, and an age of 0 means all of them.
    prune_before, forget_before = (store.now() - age if age else math.inf for age in (older_than, keep_ids))
    watched = cache(partial(_watched, store))
    histories = ids = unreadable = 0
    for found in pruning.candidates(store, prune_before, forget_before):
        kept = {
            saga.uid
            for saga in found
            if saga.updated >= forget_before or (saga.has_keys and not watched().isdisjoint((saga.uid, _ANY)))
        }
        batch = [saga for saga in found if not (saga.pruned and saga.uid in kept)]
        if batch and not dry_run:
            remains = _remains(store, [saga for saga in batch if saga.uid in kept])
            readable = [saga for saga in batch if saga.uid in remains or saga.uid not in kept]
            unreadable += len(batch) - len(readable)
            batch = pruning.remove(store, readable, remains)
        histories += sum(not saga.pruned for saga in batch)
        ids += sum(saga.uid not in kept for saga in batch)
    if unreadable:
        raise Unreadable(
            f"pruned {histories:,} sagas, and left {unreadable:,} that are encrypted and cannot be opened here. Prune"
            " with the coordinator that has their codec: `saga prune --app module:coordinator`"
        )
    return Removed(histories, ids)


def _watched(store: Store) -> set[str]:
    """The sagas whose outcome some joiner has yet to learn."""
    uids, watched = pruning.open_sagas(store), set[str]()
    for start in range(0, len(uids), pruning.BATCH):
        for uid, events in pruning.histories(store, uids[start : start + pruning.BATCH]).items():
            if events is None:
                return {_ANY}
            watched.update(uid_of(op.joined) for op in fold.replay(uid, uid, events).joins if op.joined)
    return watched


def _remains(store: Store, batch: list[Candidate]) -> dict[str, Event]:
    """The event that stands in for each saga's history. Without business keys, only its beginning is read."""
    events = pruning.histories(store, [saga.uid for saga in batch if saga.has_keys])
    events |= pruning.histories(store, [saga.uid for saga in batch if not saga.has_keys], whole=False)
    remains: dict[str, Event] = {}
    for saga in batch:
        history = events.get(saga.uid, [])  # another pruner may have been quicker; `remove` then leaves it alone
        if history is None:
            continue
        state = fold.replay(saga.uid, saga.uid, history if saga.has_keys else history[:1])
        remains[saga.uid] = {
            "e": "pruned",
            "t": saga.updated,
            "state": saga.state,
            "scope": state.scope,
            "owners": joining.remains(state),
        }
    return remains
