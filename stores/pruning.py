"""Removes what settled sagas leave behind, in short transactions.

A *pruned* saga keeps its row, so its id stays taken, and its business keys. One event stands in for its history. A
*forgotten* one has no rows at all, and leaves only its labels to its chat. Nothing here needs an index of its own: uids
are ordered by time, and indexed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Table,
    bindparam,
    delete,
    exists,
    func,
    literal,
    select,
    union_all,
    update,
)

from .errors import StoreError, Unreadable
from .schema import AT_REST, UNINDEXED, chat_labels, history, inbox, joins, keys, sagas
from .store import Event, Store
from .writer import retried

WINDOW = 5000  # sagas that one query looks at
BATCH = 500  # sagas in one transaction
BATCH_ROWS = 5000  # rows of history in one transaction, unless a single saga has more

_PRUNED = select(sagas.c.uid).where(sagas.c.id >= bindparam("chat"), sagas.c.id < bindparam("beyond"), sagas.c.pruned)
_OLDEST_PRUNED = _PRUNED.order_by(sagas.c.updated).limit(1).scalar_subquery()
_LEFT = union_all(
    select(literal("label"), chat_labels.c.label).where(chat_labels.c.chat == bindparam("digest")),
    select(literal("events"), history.c.events).where(history.c.uid == _OLDEST_PRUNED),
)


class Candidate(NamedTuple):
    uid: str
    id: str
    epoch: int
    state: str
    updated: float
    pruned: bool
    has_keys: bool
    rows: int


def candidates(store: Store, prune_before: float, forget_before: float) -> Iterator[list[Candidate]]:
    """Batches of the sagas that have been at rest for long enough. The oldest come first."""
    has_keys = exists().where(keys.c.uid == sagas.c.uid)
    rows = select(func.max(history.c.seq)).where(history.c.uid == sagas.c.uid).scalar_subquery()
    old = (~sagas.c.pruned & (sagas.c.updated < prune_before)) | (sagas.c.updated < forget_before)
    columns = (sagas.c[name] for name in Candidate._fields[:6])
    chosen = select(*columns, has_keys, func.coalesce(rows, 0)).where(AT_REST, old).order_by(sagas.c.uid)

    @retried
    def newest() -> str:
        with store.connection() as connection:
            store.check_version(connection)
            return connection.scalar(select(func.max(sagas.c.uid))) or ""

    after, last_uid = "", newest()
    while after < last_uid:
        rest = select(sagas.c.uid).where(sagas.c.uid > after).order_by(sagas.c.uid)
        edge = min([last_uid, *(row.uid for row in read(store, rest.offset(WINDOW - 1).limit(1)))])
        found = read(store, chosen.where(sagas.c.uid > after, sagas.c.uid <= edge))
        yield from _batches([Candidate._make(row) for row in found])
        after = edge


@retried
def read(store: Store, query: Executable) -> Sequence[Any]:
    with store.connection() as connection:
        return connection.execute(query).all()


def _batches(found: list[Candidate]) -> Iterator[list[Candidate]]:
    batch: list[Candidate] = []
    rows = 0
    for saga in found:
        if batch and (len(batch) == BATCH or rows + saga.rows > BATCH_ROWS):
            yield batch
            batch, rows = [], 0
        batch.append(saga)
        rows += saga.rows
    if batch:
        yield batch


@retried
def open_sagas(store: Store) -> list[str]:
    """Their uids. An open saga always has a lease or a deadline, so the index of due sagas finds them all."""
    with store.connection() as connection:
        return list(connection.scalars(select(sagas.c.uid).where(sagas.c.due.is_not(None), sagas.c.state == "open")))


def _among(table: Table, uids: Collection[str]) -> ColumnElement[bool]:
    """The range keeps PostgreSQL on the index even when it has no statistics for the table."""
    return table.c.uid.in_(uids) & (table.c.uid >= min(uids, default="")) & (table.c.uid <= max(uids, default=""))


@retried
def histories(store: Store, uids: Collection[str]) -> dict[str, list[Event] | None]:
    """The events of each saga that still exists, or None if they cannot be read here."""
    found: dict[str, list[Event]] = {}
    unreadable: dict[str, None] = {}
    if uids:
        rows = select(history.c.uid, history.c.events).where(_among(history, uids))
        rows = rows.order_by(history.c.uid, history.c.seq)
        with store.connection() as connection:
            for uid, events in connection.execute(rows):
                try:
                    found.setdefault(uid, []).extend(store.unpack(events))
                except Unreadable:
                    unreadable[uid] = None
    return found | unreadable


def remove(
    store: Store,
    batch: Sequence[Candidate],
    remains: Mapping[str, Event],
    labels: Mapping[str, tuple[str, Collection[str]]],
) -> list[Candidate]:
    """Prune the sagas that have `remains`, and forget the others. Returns those that it was done to.

    `labels` has the chat and the labels of each saga that leaves some to its chat. A saga that was claimed or posted
    to since it was chosen is left alone. A batch that fails is halved, since it may be too large for a timeout.
    """
    if len(batch) <= 1:
        return retried(_remove)(store, batch, remains, labels)
    try:
        return _remove(store, batch, remains, labels)
    except StoreError as error:
        if not error.transient:
            raise
    half = len(batch) // 2
    return remove(store, batch[:half], remains, labels) + remove(store, batch[half:], remains, labels)


def _remove(
    store: Store,
    batch: Sequence[Candidate],
    remains: Mapping[str, Event],
    labels: Mapping[str, tuple[str, Collection[str]]],
) -> list[Candidate]:
    with store.transaction() as connection:
        still = select(sagas.c.uid, sagas.c.epoch).where(_among(sagas, [saga.uid for saga in batch]), AT_REST)
        epochs = {row.uid: row.epoch for row in connection.execute(still.with_for_update(skip_locked=True))}
        done = [saga for saga in batch if epochs.get(saga.uid) == saga.epoch]
        for log in (history, inbox):
            connection.execute(delete(log).where(_among(log, [saga.uid for saga in done])))
        if pruned := [saga.uid for saga in done if saga.uid in remains]:
            # The new epoch fences out a last owner that sends its final write again.
            connection.execute(update(sagas).where(_among(sagas, pruned)).values(pruned=True, epoch=sagas.c.epoch + 1))
            connection.execute(
                history.insert(), [{"uid": uid, "seq": 1, "events": store.rows.pack([remains[uid]])} for uid in pruned]
            )
        if forgotten := [saga.uid for saga in done if saga.uid not in remains]:
            for table in (keys, sagas):
                connection.execute(delete(table).where(_among(table, forgotten)))
            connection.execute(delete(joins).where(_among(joins, forgotten), joins.c.operation != UNINDEXED))
        left = (labels[saga.uid] for saga in done if saga.uid in labels)
        leave_labels(store, connection, [(chat, label) for chat, names in left for label in names])
    return done


def leave_labels(store: Store, connection: Connection, pairs: Collection[tuple[str, str]]) -> None:
    """Keep each label for its chat, for good."""
    if pairs:
        rows = [{"chat": chat, "label": label} for chat, label in sorted({(_digest(c), it) for c, it in pairs})]
        connection.execute(store.insert(chat_labels).on_conflict_do_nothing(), rows)


def _digest(chat: str) -> str:
    return hashlib.sha256(chat.encode()).hexdigest()


def left_to_chat(store: Store, chat: str) -> tuple[list[str], list[Event] | None]:
    """The labels of a chat's forgotten sagas, and the events of its oldest pruned one, or None if they are unreadable.

    `chat` is the start of its sagas' ids, and ends in `/`.
    """
    with store.connection() as connection:
        rows = connection.execute(_LEFT, {"chat": chat, "beyond": f"{chat[:-1]}0", "digest": _digest(chat)}).all()
    labels = [text for kind, text in rows if kind == "label"]
    try:
        return labels, [event for kind, text in rows if kind == "events" for event in store.unpack(text)]
    except Unreadable:
        return labels, None
