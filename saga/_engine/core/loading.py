"""Reads a saga without owning it. Nothing here takes a lease or writes."""

from __future__ import annotations

from functools import partial

from ..._errors import NotFound, Pruned, not_committed
from ..._receipt import receipt_of
from ..._rules import fold, joiners
from ..._rules.state import Leg, SagaState, uid_of
from ...stores.store import Stored
from .access import JournalAccess
from .steps import Procedure, Query


def view(stored: Stored) -> SagaState:
    """A saga as its next owner will find it: the history, and then the inbox."""
    saga = fold.replay(stored.id, stored.uid, stored.events)
    for events in stored.inbox[saga.inbox_read :]:
        for event in events:
            fold.apply(saga, event)
    follow_owners(saga, stored)
    return saga


def follow_owners(saga: SagaState, stored: Stored) -> None:
    """Apply what has since been learned of the operations that the saga joined."""
    if stored.owners:
        joiners.follow(saga, {it.uid: None if it.torn else view(it) for it in stored.owners if it.events or it.torn})


def refuse_erased(saga: SagaState) -> None:
    """Calls cannot be matched with operations whose arguments are gone."""
    if saga.state == "committed":
        refuse_closed(saga)
    if saga.privacy.erased:
        raise Pruned(saga.id, saga.state, "erased")


def refuse_closed(saga: SagaState) -> None:
    """No call can be matched with those of a torn saga, so any might repeat one."""
    if saga.closed:
        raise not_committed(receipt_of(saga)) if saga.backing_out else Pruned(saga.id, saga.state, "lost")


def refuse_pruned(saga: SagaState) -> None:
    if saga.pruned is not None:
        raise Pruned(saga.id, saga.state)


def read_saga(access: JournalAccess, id: str, *, even_pruned: bool = False) -> Procedure[SagaState]:
    stored = yield Query(partial(access.store.load, id))
    if stored is None or not stored.events:  # with no events, it was removed while it was being read
        raise no_such_saga(access, id)
    saga = view(stored)
    if not even_pruned:
        refuse_pruned(saga)
    return saga


def no_such_saga(access: JournalAccess, id: str) -> NotFound:
    return NotFound(f"the journal at {access.store.name} has no saga {id!r}. Check the id and the database")


def find(access: JournalAccess, key: str) -> Procedure[tuple[SagaState, Leg]]:
    key = str(key).strip()
    stored = (yield Query(partial(access.store.load, uid_of(key), by="uid"))) if key.isprintable() else None
    saga = view(stored) if stored else None
    if saga:
        refuse_pruned(saga)
    leg = saga.find(key) if saga else None
    if saga is None or leg is None:
        raise NotFound(
            f"the journal at {access.store.name} has no operation with the key {key[:80]!r}. A saga's receipt has its"
            " keys, as does `saga show ID`"
        )
    return saga, leg
