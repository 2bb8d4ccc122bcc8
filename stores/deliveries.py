"""Marks the sagas whose outcome has been given to whoever asked for them, for a server that can die before it replies.

A mark is a row of `saga_keys` that no business key can have, so it is removed with its saga.
"""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import literal, select

from .schema import keys, sagas
from .store import Store

_MARK = "delivered/"


def mark(store: Store, ids: Collection[str]) -> None:
    rows = select(_MARK + sagas.c.uid, sagas.c.uid, literal("")).where(sagas.c.id.in_(ids))
    with store.connection() as connection:
        connection.execute(store.insert(keys).from_select(list(keys.c), rows).on_conflict_do_nothing())


def marked(store: Store, ids: Collection[str]) -> set[str]:
    found = select(sagas.c.id).join(keys, keys.c.digest == _MARK + sagas.c.uid).where(sagas.c.id.in_(ids))
    with store.connection() as connection:
        return set(connection.scalars(found))
