"""Pages of sagas for people to look through. Each query reads a bounded range of an index that is there anyway."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, FromClause, func, select, union

from . import torn
from .errors import Unreadable
from .schema import SETTLED, history, keys, lock_rows, sagas
from .store import Event, Store
from .stored import HEAD, Stored, fill

WINDOW = 10_000  # sagas that one page looks at, for a filter that has no index
_OPENING_ROWS = 8
_OPENING_BYTES = 50_000


class Head(NamedTuple):
    id: str
    uid: str
    state: str
    needs_attention: bool
    updated: float
    pruned: bool


_HEADS = select(*(sagas.c[name] for name in Head._fields))
# An unsettled saga is due at some time, or waits for a person. Each of those has a small index.
_LIVE = (
    union(_HEADS.where(sagas.c.due >= 0), _HEADS.where(sagas.c.needs_attention)).cte("live").prefix_with("MATERIALIZED")
)


@dataclass(frozen=True)
class Filter:
    states: Collection[str] = ()
    attention: bool = False
    prefix: str = ""  # of the id
    from_uid: str = ""
    to_uid: str = ""


class Page(NamedTuple):
    heads: list[Head]
    after: str | None
    """Where the next page starts. A page can be short, or empty, and not the last."""


def page(store: Store, wanted: Filter, after: str | None, limit: int, *, oldest_first: bool = False) -> Page:
    """Newest first, or with a prefix in the order of ids."""
    unsettled = bool(wanted.states) and set(wanted.states).isdisjoint(SETTLED)
    source: FromClause = _LIVE if unsettled or (wanted.attention and wanted.prefix) else sagas
    row, rising = source.c, oldest_first or bool(wanted.prefix)
    column = row.id if wanted.prefix else row.uid
    order = column.asc() if rising else column.desc()

    # `within` is a range of the index that gives the order, and `among` is tested row by row.
    within = [] if after is None else [column > after if rising else column < after]
    among: list[ColumnElement[bool]] = [row.state.in_(wanted.states)] if wanted.states else []
    if wanted.prefix:
        within.append(store.starts_with(row.id, wanted.prefix))
    if wanted.from_uid:
        (among if wanted.prefix else within).append(row.uid >= wanted.from_uid)
    if wanted.to_uid:
        (among if wanted.prefix else within).append(row.uid < wanted.to_uid)

    with store.connection() as connection:
        store.check_version(connection)
        if wanted.attention:
            unflagged = torn.unflagged(connection)
            within.append(row.needs_attention | row.uid.in_(unflagged) if unflagged else row.needs_attention)
        edge = None
        if among and source is sagas and not wanted.attention:
            edge = connection.scalar(select(column).where(*within).order_by(order).offset(WINDOW - 1).limit(1))
        if edge is not None:
            within.append(column <= edge if rising else column >= edge)
        chosen = select(*(row[name] for name in Head._fields)).where(*within, *among).order_by(order)
        heads = [Head(*found) for found in connection.execute(chosen.limit(limit + 1))]
    return Page(heads[:limit], getattr(heads[limit - 1], column.name) if len(heads) > limit else edge)


def named(store: Store, uid: str, digest: str) -> list[Head]:
    """The sagas that have this uid, or own this business key."""
    owner = select(keys.c.uid).where(keys.c.digest == digest).scalar_subquery()
    with store.connection() as connection:
        chosen = (_HEADS.where(it) for it in (sagas.c.uid == uid, sagas.c.uid == owner))
        return list(dict.fromkeys(Head(*row) for it in chosen for row in connection.execute(it)))


def in_own_queues(store: Store, prefix: str, after: str | None, limit: int) -> list[str]:
    """The uids that have a lock row in the queue that is named by `prefix` and then that uid, oldest first."""
    queue = lock_rows.c.queue
    chosen = select(lock_rows.c.uid).where(queue > prefix + (after or ""), store.starts_with(queue, prefix))
    with store.connection() as connection:
        return list(connection.scalars(chosen.order_by(queue).limit(limit)))


def load(store: Store, uids: Sequence[str]) -> list[Stored]:
    """In the order of their uids, with those that are torn, and without those that have just been removed."""
    with store.connection() as connection:
        rows = connection.execute(select(*HEAD).where(sagas.c.uid.in_(uids)).order_by(sagas.c.uid)).all()
        return [saga for saga in fill(store, connection, rows) if saga.events or saga.torn]


def openings(store: Store, uids: Sequence[str]) -> dict[str, list[Event]]:
    """Each saga's first few events, other than large ones and those that cannot be read."""
    chosen = select(history.c.uid, history.c.events).where(history.c.uid.in_(uids), history.c.seq <= _OPENING_ROWS)
    chosen = chosen.where(func.length(history.c.events) < _OPENING_BYTES).order_by(history.c.uid, history.c.seq)
    found: dict[str, list[Event]] = {}
    with store.connection() as connection:
        for uid, events in connection.execute(chosen):
            with suppress(Unreadable):
                found.setdefault(uid, []).extend(store.unpack(events))
    return found


def count_flagged(store: Store, at_most: int) -> int:
    some = select(sagas.c.uid).where(sagas.c.needs_attention).order_by(sagas.c.uid).limit(at_most).subquery()
    with store.connection() as connection:
        flagged = connection.execute(select(func.count()).select_from(some)).scalar_one()
        return min(flagged + len(torn.unflagged(connection)), at_most)
