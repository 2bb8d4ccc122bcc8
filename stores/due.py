"""The due rows, read without claiming them, for a scheduler other than our own workers."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import select, tuple_

from .schema import sagas
from .store import Store


class Due(NamedTuple):
    """Whatever makes a saga due again changes at least one of these."""

    at: float
    uid: str
    id: str
    epoch: int
    mail: int
    held: bool
    needs: str | None


_ROWS = select(sagas.c.due, *(sagas.c[name] for name in Due._fields[1:])).where(sagas.c.due.is_not(None))


def page(store: Store, by: float, after: Due | None, limit: int) -> list[Due]:
    """Sagas that were due `by` then, longest due first."""
    store._read_clock()
    rows = _ROWS.where(sagas.c.due <= by).order_by(sagas.c.due, sagas.c.uid).limit(limit)
    if after:
        rows = rows.where(sagas.c.due >= after.at, tuple_(sagas.c.due, sagas.c.uid) > (after.at, after.uid))
    with store.connection() as connection:
        store.check_version(connection)
        return [Due(*row) for row in connection.execute(rows)]


def of(store: Store, uid: str) -> Due | None:
    """None if the saga needs no worker, now or later."""
    with store.connection() as connection:
        row = connection.execute(_ROWS.where(sagas.c.uid == uid)).first()
    return Due(*row) if row else None
