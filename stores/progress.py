"""Which of some sagas still have work ahead, read without loading them."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import select

from .schema import SETTLED, sagas
from .store import Store

_BATCH = 500


def finished(store: Store, uids: Sequence[str]) -> dict[str, bool]:
    """By uid: whether the saga is settled, and needs no worker and no person. One that has no row is left out."""
    done = sagas.c.state.in_(SETTLED) & sagas.c.due.is_(None) & ~sagas.c.needs_attention
    found: dict[str, bool] = {}
    with store.connection() as connection:
        for start in range(0, len(uids), _BATCH):
            rows = connection.execute(select(sagas.c.uid, done).where(sagas.c.uid.in_(uids[start : start + _BATCH])))
            found.update((uid, bool(is_done)) for uid, is_done in rows)
    return found


def is_unsettled(store: Store, id: str) -> bool:
    """False too if there is no such saga."""
    store.prepare()
    with store.connection() as connection:
        return connection.scalar(select(sagas.c.state).where(sagas.c.id == id)) not in (None, *SETTLED)
