"""Which sagas have joined an operation by its business key. Erasure finds the copies of its values by this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from sqlalchemy import Connection, Executable, delete, select, update

from . import pruning
from .schema import UNINDEXED, UNREADABLE, joins, sagas
from .store import Event, Store
from .writer import retried


def add(store: Store, operation: str, uid: str) -> None:
    with store.connection() as connection:
        _add(store, connection, [(operation, uid)])


def _add(store: Store, connection: Connection, pairs: Collection[tuple[str, str]]) -> None:
    if pairs:
        rows = [{"operation": operation, "uid": uid} for operation, uid in sorted(pairs)]
        connection.execute(store.insert(joins).on_conflict_do_nothing(), rows)


def joiners(store: Store, operation: str) -> list[str]:
    """The uids of the sagas that joined it, or were about to when they stopped."""
    with store.connection() as connection:
        return list(connection.scalars(select(joins.c.uid).where(joins.c.operation == operation).order_by(joins.c.uid)))


def joined_by(store: Store, uid: str) -> list[str]:
    """The keys of the operations that a saga joined. They outlast its history."""
    chosen = select(joins.c.operation).where(joins.c.uid == uid, joins.c.operation.not_in((UNINDEXED, UNREADABLE)))
    with store.connection() as connection:
        return list(connection.scalars(chosen))


@retried
def catch_up(store: Store, joined: Callable[[list[Event]], Iterable[str]]) -> list[str]:
    """Add the rows that release 0.1.0 did not write, and return the uids of the sagas that cannot be read for that.

    Each of its sagas is read once in the journal's life. It is safe to interrupt, and to run twice at once.
    """

    def index(uids: list[str], progress: Executable) -> None:
        found = pruning.histories(store, uids)
        pairs = {(key, uid) for uid, it in found.items() for key in ([UNREADABLE] if it is None else joined(it))}
        with store.transaction() as connection:
            connection.execute(progress)
            _add(store, connection, pairs)

    passed_over = joiners(store, UNREADABLE)
    for start in range(0, len(passed_over), pruning.BATCH):
        uids = passed_over[start : start + pruning.BATCH]
        index(uids, delete(joins).where(joins.c.operation == UNREADABLE, joins.c.uid.in_(uids)))
    while marks := joiners(store, UNINDEXED):
        older = select(sagas.c.uid).where(sagas.c.uid <= marks[0]).order_by(sagas.c.uid.desc())
        with store.connection() as connection:
            uids = list(connection.scalars(older.limit(pruning.BATCH + 1)))
        mark = joins.c.operation == UNINDEXED, joins.c.uid == marks[0]
        rest = update(joins).values(uid=uids.pop()) if len(uids) > pruning.BATCH else delete(joins)
        index(uids, rest.where(*mark))
    return joiners(store, UNREADABLE)
