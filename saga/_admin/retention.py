"""Pruning settled sagas, keeping enough to deduplicate by id and business key, and erasing a saga's payloads."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple, cast

from .._engine.core.access import JournalAccess
from .._engine.core.loading import no_such_saga, view
from .._engine.dispatch import business_keys
from .._errors import Busy
from .._rules import fold, masking
from .._rules.erasure import Eraser
from .._rules.events import JournalEvent
from .._rules.state import SagaState, uid_of
from .._rules.transitions import SETTLED, SagaPhase
from ..effects.outcomes import InvalidCall
from ..stores import pruning, rewriting
from ..stores.errors import Unreadable
from ..stores.pruning import Candidate
from ..stores.store import Store, Stored
from ..stores.writer import retry_transient

KEEP_IDS = 365 * 24 * 3600.0
_ANY = "*"  # what an open saga that cannot be read here may be watching


class Removed(NamedTuple):
    """Counts of sagas. One that is past both ages is in both."""

    histories: int
    ids: int


def prune(store: Store, older_than: float, keep_ids: float, *, dry_run: bool = False) -> Removed:
    """Both ages count from a saga's last change. It is safe to interrupt, and to run in several processes at once."""
    if keep_ids < older_than:
        raise ValueError("keep_ids cannot be shorter than older_than: an id is kept for at least as long as its saga")
    retry_transient(store.prepare)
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
            f"pruned {histories:,} sagas, and left {unreadable:,} that cannot be read here. If they are encrypted,"
            " prune with the coordinator that has their codec: `saga prune --app module:coordinator`. If a later"
            " release wrote to them, prune with that release"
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


def _remains(store: Store, batch: list[Candidate]) -> dict[str, JournalEvent]:
    """The event that stands in for each saga's history. Without business keys, only its beginning is folded."""
    events = pruning.histories(store, [saga.uid for saga in batch])
    remains: dict[str, JournalEvent] = {}
    for saga in batch:
        history = events.get(saga.uid, [])  # another pruner may have been quicker; `remove` then leaves it alone
        if history is None:
            continue
        state = fold.replay(saga.uid, saga.uid, history if saga.has_keys else history[:1])
        remains[saga.uid] = {
            "e": "pruned",
            "t": saga.updated,
            "state": cast(SagaPhase, saga.state),
            "scope": state.scope,
            "actor": state.actor,
            "owners": business_keys.remains(state),
        }
    return remains


def erase(access: JournalAccess, id: str, by: str, why: str) -> None:
    def change(stored: Stored, logs: rewriting.Logs) -> rewriting.Logs:
        saga = view(stored)
        if saga.state not in SETTLED or saga.needs_attention or saga.open or _undos_left(saga):
            how = f"{saga.state}, and needs a person" if saga.needs_attention else saga.state
            raise InvalidCall(
                f"saga {id!r} is {how}, so its payloads may still be needed. Nothing was erased. Settle it first"
            )
        if stored.held:
            raise Busy(f"saga {id!r} is {saga.state}, and still has an owner. Nothing was erased. Try again shortly")
        without = Eraser()
        past, inbox = ([[*map(without, events)] for events in log] for log in logs)
        past[-1].append({"e": "erased", "by": by, "why": masking.text(saga, why), "t": access.store.now()})
        return past, inbox

    found = retry_transient(lambda: access.store.load(id))
    if not (found and retry_transient(lambda: rewriting.rewrite(access.store, found.uid, change))):
        raise no_such_saga(access, id)


def _undos_left(saga: SagaState) -> bool:
    """A discarded branch's success can come after the commit, and is then undone."""
    unwanted = (op for op in saga.ops if op.in_discarded_branch and op.undoable and not (op.void or op.joined))
    return any(not any(leg.waived for leg in op.legs) for op in unwanted)
