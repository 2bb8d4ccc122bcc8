"""Pruning settled sagas, keeping enough to deduplicate by id and business key."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple, cast

from .._engine.dispatch import business_keys
from .._rules import chats, fold, joiners, torn
from .._rules.events import JournalEvent, Pruned
from .._rules.transitions import SagaPhase
from ..stores import joins, pruning
from ..stores import torn as torn_rows
from ..stores.errors import Unreadable
from ..stores.pruning import Candidate
from ..stores.rewriting import purge
from ..stores.store import Store
from ..stores.writer import retry_transient

KEEP_IDS = 365 * 24 * 3600.0
_ANY = "*"  # what an open saga that cannot be read here may be watching
_Histories = dict[str, list[JournalEvent] | None]


class Removed(NamedTuple):
    """Counts of sagas. One that is past both ages is in both."""

    histories: int
    ids: int


def prune(store: Store, older_than: float, keep_ids: float, *, dry_run: bool = False) -> Removed:
    """Both ages count from a saga's last change. It is safe to interrupt, and to run in several processes at once."""
    if keep_ids < older_than:
        raise ValueError("keep_ids cannot be shorter than older_than: an id is kept for at least as long as its saga")
    retry_transient(store.prepare)
    if not dry_run:  # a joiner's history is all that release 0.1.0 kept of whom it joined
        joins.catch_up(store, joiners.joined)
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
            in_chats = {saga.uid: chat for saga in batch if (chat := chats.prefix_of(saga.id))}
            events = pruning.histories(store, [saga.uid for saga in batch if saga.uid in kept or saga.uid in in_chats])
            lost = _close_torn(store, batch, events)
            remains = _remains([saga for saga in batch if saga.uid in kept], events)
            labels = {
                uid: (chat, chats.labels_met(events.get(uid, []))) for uid, chat in in_chats.items() if uid not in kept
            }
            labels |= {uid: (chat, frozenset({chats.ANY_LABEL})) for uid, chat in in_chats.items() if uid in lost}
            readable = [saga for saga in batch if saga.uid in remains or saga.uid not in kept]
            unreadable += len(batch) - len(readable)
            batch = pruning.remove(store, readable, remains, labels)
        histories += sum(not saga.pruned for saga in batch)
        ids += sum(saga.uid not in kept for saga in batch)
    if not dry_run:
        purge(store, f"{histories:,} sagas were pruned, and {ids:,} ids removed", changed=bool(histories or ids))
    if unreadable:
        raise Unreadable(
            f"pruned {histories:,} sagas, and left {unreadable:,} that cannot be read here. If they are encrypted,"
            " prune with the coordinator that has their codec: `saga prune --app module:coordinator`. If a later"
            " release wrote to them, prune with that release"
        )
    return Removed(histories, ids)


def _watched(store: Store) -> set[str]:
    """The sagas that an open joiner may look at before it commits."""
    uids, watched = pruning.open_sagas(store), set[str]()
    for start in range(0, len(uids), pruning.BATCH):
        for events in pruning.histories(store, uids[start : start + pruning.BATCH]).values():
            if events is None:
                return {_ANY}
            watched |= joiners.owners_named(events)
    return watched


def _close_torn(store: Store, batch: list[Candidate], events: _Histories) -> set[str]:
    """The uids of the sagas that are or were torn. One that its owner settled is pruned as if it had been closed."""
    gaps, lost = torn_rows.among(store, events), set[str]()
    for saga in batch:
        if history := events.get(saga.uid):
            if saga.uid in gaps or torn.ends_early(saga.state, history):
                history = events[saga.uid] = torn.closing(saga.state, history, {"by": "", "why": "", "t": saga.updated})
            if any(event["e"] == "closed" for event in history[:2]):
                lost.add(saga.uid)
    return lost


def _remains(batch: list[Candidate], events: _Histories) -> dict[str, JournalEvent]:
    """The event that stands in for each saga's history. Without business keys, only its beginning is folded."""
    remains: dict[str, JournalEvent] = {}
    for saga in batch:
        history = events.get(saga.uid, [])  # another pruner may have been quicker; `remove` then leaves it alone
        if history is None:
            continue
        state = fold.replay(saga.id, saga.uid, history if saga.has_keys else history[:1])
        pruned: Pruned = {
            "e": "pruned",
            "t": saga.updated,
            "state": cast(SagaPhase, saga.state),
            "scope": state.scope,
            "actor": state.actor,
            "shown": sorted(chats.labels_met(history)) if chats.prefix_of(saga.id) else [],
            "owners": business_keys.remains(state),
        }
        remains[saga.uid] = pruned | {"closed": True} if state.closed else pruned
    return remains
