"""Finding sagas that have lost rows of their history, and replacing what is left. `_rules/torn.py` says with what."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from . import lock_queue, pruning
from .schema import SETTLED, history, inbox, keys, lock_rows, sagas
from .store import Event, Store, Stored
from .writer import retried

WINDOW = 10_000  # waiting sagas that one query looks at

_numbered = func.count() == func.max(history.c.seq)
_HAS_GAP = ~select(func.coalesce(_numbered, False)).where(history.c.uid == sagas.c.uid).scalar_subquery()
_waiting = select(sagas.c.uid).where(sagas.c.due >= 0, ~sagas.c.held, sagas.c.state.not_in(SETTLED))
_waiting = _waiting.order_by(sagas.c.due.desc()).limit(WINDOW).correlate(None)
_WAITING = select(sagas.c.uid).where(sagas.c.uid.in_(_waiting), ~sagas.c.needs_attention, _HAS_GAP)


class Closing(NamedTuple):
    state: str
    history: list[Event]
    notice: Event
    """For the open sagas that read what it had locked."""
    business_keys: Collection[str]
    """Digests. It keeps those that it has, and takes these if they are free."""
    labels: Sequence[tuple[str, str]]
    """Pairs of a chat and a label."""


@retried
def among(store: Store, uids: Collection[str]) -> set[str]:
    """Those whose rows are not numbered from 1 without a gap. It reads no events."""
    with store.connection() as connection:
        return set(connection.scalars(select(sagas.c.uid).where(sagas.c.uid.in_(uids), _HAS_GAP)))


def unflagged(connection: Connection) -> list[str]:
    """A worker flags a torn saga when that falls due. These have not yet, and are among those due last."""
    return list(connection.scalars(_WAITING))


def owned_keys(store: Store, uid: str) -> list[str]:
    """The keys of a saga's operations that own a business key."""
    with store.connection() as connection:
        return list(connection.scalars(select(keys.c.operation).where(keys.c.uid == uid)))


def close(store: Store, saga: Stored, closing: Closing, read_mode: str) -> bool:
    """Settle a saga and release its locks, in one transaction. False if it has changed since it was read."""
    with store.transaction() as connection:
        readers = lock_queue.readers_of(store, connection, saga.uid, read_mode)
        unchanged = sagas.c.epoch == saga.epoch, sagas.c.write_no == saga.write_no, sagas.c.mail == saga.mail
        at_rest = {"needs_attention": False, "held": False, "due": None, "needs": None, "mail": 0}
        settle = update(sagas).where(sagas.c.uid == saga.uid, *unchanged).values(at_rest)
        # The new epoch fences out an owner that was only frozen.
        settle = settle.values(state=closing.state, epoch=sagas.c.epoch + 1, updated=store.now())
        if not connection.execute(settle).rowcount:
            return False
        for table in (history, inbox, lock_rows):
            connection.execute(delete(table).where(table.c.uid == saga.uid))
        connection.execute(history.insert(), {"uid": saga.uid, "seq": 1, "events": store.rows.pack(closing.history)})
        for digest in sorted(closing.business_keys):  # no operation has the epoch 0
            row = {"digest": digest, "uid": saga.uid, "operation": f"{saga.uid}-0-0"}
            connection.execute(store.insert(keys).on_conflict_do_nothing(), row)
        pruning.leave_labels(store, connection, closing.labels)
        for reader in readers:
            store.post_on(connection, reader, [closing.notice])
    return True
