"""The two changes that rows of history can undergo: erasing their payloads, and encrypting them anew."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import Connection, Table, bindparam, select, tuple_, update

from . import pruning
from .codec import Event
from .errors import StoreError, Unreadable
from .schema import history, inbox, sagas
from .store import Store, Stored
from .writer import retried

_LOGS = history, inbox
_BATCH = 100  # rows in one transaction

Logs = tuple[list[list[Event]], list[list[Event]]]


class Reencrypted(NamedTuple):
    """Counts of rows."""

    rewritten: int
    unreadable: int


def _replace(connection: Connection, log: Table, rows: list[dict[str, object]]) -> None:
    """A row that has changed since it was read is left alone, so that what was erased cannot come back."""
    same = log.c.uid == bindparam("saga"), log.c.seq == bindparam("number"), log.c.events == bindparam("old")
    if rows:
        connection.execute(update(log).where(*same).values(events=bindparam("new")), rows)


def rewrite(store: Store, uid: str, change: Callable[[Stored, Logs], Logs]) -> bool:
    """Replace each row of a saga's history and inbox, while nobody can claim it or post to it. False if it is gone."""
    store.prepare()
    with store.transaction() as connection:
        # The new epoch makes a pruner that has read the old rows leave the saga alone. A refusal rolls it back.
        if not connection.execute(update(sagas).where(sagas.c.uid == uid).values(epoch=sagas.c.epoch + 1)).rowcount:
            return False
        stored = store.load_on(connection, uid, by="uid")
        assert stored
        old = [connection.execute(select(log).where(log.c.uid == uid).order_by(log.c.seq)).all() for log in _LOGS]
        past, posted = ([store.unpack(row.events) for row in rows] for rows in old)
        for log, rows, new in zip(_LOGS, old, change(stored, (past, posted)), strict=True):
            pairs = zip(rows, map(store.rows.pack, new), strict=True)
            _replace(connection, log, [{"saga": uid, "number": r.seq, "old": r.events, "new": it} for r, it in pairs])
    return True


def reencrypt(store: Store) -> Reencrypted:
    """Write every row again with the store's codec. Safe beside live work, and to interrupt."""

    @retried
    def replace(log: Table, changes: list[dict[str, object]]) -> None:
        with store.transaction() as connection:
            _replace(connection, log, changes)

    rewritten = unreadable = 0
    for log in _LOGS:
        after = "", 0
        while True:
            rest = select(log).where(tuple_(log.c.uid, log.c.seq) > after).order_by(log.c.uid, log.c.seq)
            if not (rows := pruning.read(store, rest.limit(_BATCH))):
                break
            changes: list[dict[str, object]] = []
            for uid, seq, old in rows:
                try:
                    new = store.rows.pack(store.rows.unpack(old))
                except Unreadable:
                    unreadable += 1
                else:
                    changes.append({"saga": uid, "number": seq, "old": old, "new": new})
            replace(log, changes)
            rewritten, after = rewritten + len(changes), (rows[-1].uid, rows[-1].seq)
    purge(store, f"{rewritten:,} rows were encrypted anew")
    return Reencrypted(rewritten, unreadable)


def purge(store: Store, done: str, *, changed: bool = True) -> None:
    """Clear the old rows' bytes from the files. `done` says what has been done to the rows."""
    try:
        store.purge(changed=changed)
    except StoreError as error:
        raise StoreError(f"{done}, but {error}") from None
