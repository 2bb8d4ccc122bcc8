"""Questions about the journal as a whole, for audits and gauges."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import func, select, update

from .schema import SETTLED, sagas
from .store import Store, uid_at


class Head(NamedTuple):
    """Whatever is written about a saga changes one of these."""

    uid: str
    updated: float
    mail: int
    epoch: int


def sample(store: Store, count: int, since: float | None) -> list[str]:
    """The uids of settled sagas, drawn uniformly from those that began in the last `since` seconds."""
    with store.connection() as connection:
        among = select(sagas.c.uid).where(sagas.c.state.in_(SETTLED), ~sagas.c.pruned)
        if since is not None:
            among = among.where(sagas.c.uid >= uid_at(max(store.now() - since, 0.0)))
        return list(connection.scalars(among.order_by(func.random()).limit(count)))


def call_attention(store: Store, uid: str) -> None:
    """After a post: put the saga in the attention queue, until its next owner says whether it belongs there."""
    with store.transaction() as connection:
        due = update(sagas).where(sagas.c.uid == uid, sagas.c.due.is_not(None))
        connection.execute(due.values(needs_attention=True))


def longest_due(store: Store) -> float:
    """For how many seconds work has been due that no worker has taken, apart from what waits for its code."""
    chosen = select(sagas.c.due).where(sagas.c.due.is_not(None), sagas.c.needs.is_(None) | ~sagas.c.needs_attention)
    with store.connection() as connection:
        due: float | None = connection.scalar(chosen.order_by(sagas.c.due).limit(1))
    return 0.0 if due is None else max(store.now() - due, 0.0)


def unfinished(store: Store) -> list[Head]:
    """The sagas that wait for a person or a worker, oldest first. Each kind has its index."""
    heads = select(*(sagas.c[name] for name in Head._fields))
    with store.connection() as connection:
        rows = connection.execute(heads.where(sagas.c.needs_attention).union(heads.where(sagas.c.due.is_not(None))))
        return sorted(Head(*row) for row in rows)
