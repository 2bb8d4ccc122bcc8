"""Brings forward the time at which sagas with no owner are due."""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import bindparam, select, update

from .schema import sagas
from .store import Store


def make_due(store: Store, uids: Collection[str], at: float) -> None:
    """It waits for no row. One that is locked is being claimed or posted to, which does as well."""
    later = sagas.c.uid.in_(sorted(uids)), ~sagas.c.held, sagas.c.due > at
    chosen = select(sagas.c.id).where(*later).with_for_update(skip_locked=True)
    due = store.at_once(bindparam("at", at, type_=sagas.c.due.type))
    with store.connection() as connection:
        connection.execute(update(sagas).where(store._among(chosen)).values(due=due))
