"""What follows when an owner's write is refused, and a failover or a restore may be the reason."""

from __future__ import annotations

import logging

from sqlalchemy import bindparam, func, select

from .fenced_write import Write
from .schema import history, inbox, sagas
from .store import Store

log = logging.getLogger("saga")

_LAST = select(func.coalesce(func.max(history.c.seq), 0)).where(history.c.uid == sagas.c.uid).scalar_subquery()
_HEAD = select(sagas.c.uid, sagas.c.epoch, sagas.c.mail, _LAST.label("seq")).where(sagas.c.id == bindparam("id"))


def refused(store: Store, write: Write) -> int | None:
    """Look into a refusal. Returns the store's answer to the write, which is None unless that was a false alarm."""
    if write.begins:
        return None  # its id is taken
    with store.connection() as connection:
        head = connection.execute(_HEAD, {"id": write.id}).first()
    if head and (head.uid != write.uid or head.epoch > write.epoch):
        return None
    acknowledged = write.seq - (write.events is not None)
    if head is None or head.seq < acknowledged or (head.mail < write.mail and not write.applied):
        _tear(store, write, acknowledged)
    elif write.applied and (texts := _still_there(store, write.uid, write.applied)) != write.applied:
        if texts:  # they were encrypted anew meanwhile
            again = write._replace(applied=texts)
            return store.write([again]).get(write.uid) or refused(store, again)
        log.error(
            "saga %r: the journal at %s has lost a commit that it had acknowledged, as a failover can. Nothing more is"
            " sent here. Its next owner goes by what is left, and runs a lost transactional call again",
            write.id,
            store.name,
        )
    return None


def _still_there(store: Store, uid: str, applied: dict[int, str]) -> dict[int, str] | None:
    """The present texts of these inbox rows, or None unless each has the same events."""
    with store.connection() as connection:
        rows = connection.execute(select(inbox).where(inbox.c.uid == uid, inbox.c.seq.in_(applied)))
        texts = {row.seq: row.events for row in rows}
    same = all(seq in texts and store.rows.unpack(texts[seq]) == store.rows.unpack(it) for seq, it in applied.items())
    return texts if same else None


def _tear(store: Store, write: Write, acknowledged: int) -> None:
    """Leave a gap in the history, where every reader sees it.

    What is left would otherwise pass for the whole, and the next owner would repeat, or fail to undo, the calls whose
    intents were lost. Only this owner knows of them.
    """
    released = {"epoch": write.epoch + 1, "held": False, "due": store.at_once(store.now()), "needs": None}
    new = {"id": write.id, "uid": write.uid, "state": "open", "needs_attention": False, "mail": 0, "write_no": 0}
    upsert = store.insert(sagas).values(updated=write.updated, **new, **released)
    still_ours = (sagas.c.uid == write.uid) & (sagas.c.epoch <= write.epoch)
    upsert = upsert.on_conflict_do_update(index_elements=[sagas.c.id], set_=released, where=still_ours)
    with store.transaction() as connection:
        if not connection.execute(upsert.returning(sagas.c.uid)).all():
            return
        beyond = {"uid": write.uid, "seq": acknowledged + 2, "events": store.rows.pack([])}
        connection.execute(store.insert(history).on_conflict_do_nothing(), beyond)
    log.error(
        "saga %r: the journal at %s has lost part of its history, as a failover can. Nothing more is sent for it, and"
        " it is set aside for a person",
        write.id,
        store.name,
    )
