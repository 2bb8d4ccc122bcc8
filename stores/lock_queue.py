"""The queues of lock rows, one for each resource. `_rules/isolation.py` says what a mode means, and who waits."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, or_, select

from .schema import SETTLED, lock_rows, sagas
from .store import Event, Store

_STRIPES = 1024  # a saga may have more lock rows than the server has room for advisory locks
_CHUNK = 5000  # names in one statement


class LockRow(NamedTuple):
    """A row, and the head of its saga."""

    queue: str
    uid: str
    mode: str
    ticket: int
    waiting: bool
    id: str
    state: str
    epoch: int
    held: bool
    mail: int
    needs_attention: bool
    due: float | None


_HEAD = (sagas.c.id, sagas.c.state, sagas.c.epoch, sagas.c.held, sagas.c.mail, sagas.c.needs_attention, sagas.c.due)
_LOCK_ROWS = select(lock_rows, *_HEAD).join(sagas, sagas.c.uid == lock_rows.c.uid)
_NAMES = bindparam("names", expanding=True, type_=lock_rows.c.uid.type)
_IN_QUEUES = _LOCK_ROWS.where(lock_rows.c.queue.in_(_NAMES))
_OF_SAGAS = _LOCK_ROWS.where(lock_rows.c.uid.in_(_NAMES))
_waiting = lock_rows.alias()
_AWAITED = _LOCK_ROWS.where(
    lock_rows.c.queue.in_(select(_waiting.c.queue).where(_waiting.c.uid.in_(_NAMES), _waiting.c.waiting))
)
_SHARED = _LOCK_ROWS.where(lock_rows.c.queue.in_(select(_waiting.c.queue).where(_waiting.c.uid.in_(_NAMES))))
_STATES = select(sagas.c.uid, sagas.c.state).where(sagas.c.uid.in_(_NAMES))
_LEAVE = delete(lock_rows).where(*(lock_rows.c[name] == bindparam(name) for name in ("queue", "uid", "mode")))

_QUEUE, _SAGA, _KIND = (bindparam(name, type_=lock_rows.c.uid.type) for name in ("queue_name", "saga", "kind"))
_IN_QUEUE = _LOCK_ROWS.where(lock_rows.c.queue == _QUEUE)
_OWNED = sagas.c.uid == _SAGA, sagas.c.epoch == bindparam("token"), sagas.c.held
_LAST = select(func.coalesce(func.max(lock_rows.c.ticket), 0) + 1).where(lock_rows.c.queue == _QUEUE).scalar_subquery()
_NEW_ROW = select(_QUEUE, _SAGA, _KIND, _LAST, bindparam("waits", type_=lock_rows.c.waiting.type)).where(
    *_OWNED, *(sagas.c.state != state for state in SETTLED)
)
_mine, _theirs = lock_rows.alias(), lock_rows.alias()
_LISTENERS = select(_theirs.c.uid).where(
    _mine.c.uid == _SAGA,
    func.substr(_mine.c.mode, 1, func.length(_KIND)) != _KIND,
    _theirs.c.queue == _mine.c.queue,
    _theirs.c.uid != _SAGA,
    func.substr(_theirs.c.mode, 1, func.length(_KIND)) == _KIND,
)
_LEAVE_UNWATCHED = (
    delete(lock_rows)
    .where(lock_rows.c.uid == _SAGA, select(sagas.c.uid).where(*_OWNED).exists(), ~_LISTENERS.exists())
    .returning(lock_rows.c.queue)
)
_IS_OVER = select(sagas.c.uid).where(sagas.c.uid == _SAGA, ~sagas.c.held, or_(*(sagas.c.state == it for it in SETTLED)))
_CLEAR = delete(lock_rows).where(lock_rows.c.uid == _SAGA, _IS_OVER.exists()).returning(lock_rows.c.queue)
_joins: dict[type[Store], Any] = {}


def _join_statement(store: Store) -> Any:
    if type(store) not in _joins:
        insert = store.insert(lock_rows).from_select(["queue", "uid", "mode", "ticket", "waiting"], _NEW_ROW)
        again = {"waiting": insert.excluded.waiting}
        _joins[type(store)] = insert.on_conflict_do_update(index_elements=list(lock_rows.primary_key), set_=again)
    return _joins[type(store)]


def _rows(connection: Connection, statement: Any, names: Iterable[str]) -> Iterator[Any]:
    names = list(names)
    for start in range(0, len(names), _CHUNK):
        yield from connection.execute(statement, {"names": names[start : start + _CHUNK]})


def _select(connection: Connection, statement: Any, names: Iterable[str]) -> list[LockRow]:
    return [LockRow(*row) for row in _rows(connection, statement, names)]


def _stripes(*names: str) -> list[int]:
    return sorted({zlib.crc32(name.encode()) % _STRIPES for name in names})


def _owns(row: LockRow, epoch: int) -> bool:
    return row.epoch == epoch and row.held


def join(
    store: Store, uid: str, epoch: int, wanted: Collection[tuple[str, str]], waiting: bool, also: Iterable[str] = ()
) -> list[LockRow] | None:
    """Add a row at the end of each (queue, mode), all at once, or keep the one that the saga has.

    Returns all the rows of those queues and of the queues `also`, or None if the saga has another owner or is settled.
    """
    queues, insert = sorted({*also, *(queue for queue, _ in wanted)}), _join_statement(store)
    me = {"saga": uid, "token": epoch, "waits": waiting}
    inserts = [(insert, {**me, "queue_name": queue, "kind": mode}) for queue, mode in sorted(wanted)]
    rows = store.atomically(
        _stripes(uid, *queues), [*inserts, *((_IN_QUEUE, {"queue_name": queue}) for queue in queues)]
    )
    found = [LockRow(*row) for row in rows]
    return found if any(it.uid == uid and _owns(it, epoch) and it.state not in SETTLED for it in found) else None


def leave(
    store: Store,
    uid: str,
    epoch: int,
    keep: Collection[tuple[str, str]],
    notices: Mapping[str, Event],
    to_mode: str,
    hand_on: Callable[[list[LockRow]], Collection[tuple[str, str, str]]] | None = None,
) -> None:
    """Delete a saga's rows, except `keep`. In each queue that it leaves, sagas in `to_mode` are sent its notice.

    Rows whose modes are longer and begin with `to_mode` stay as long as any other. `hand_on` is given the saga's rows
    and those of the queues with a notice, and returns the (queue, uid, mode) rows to add in the same transaction.
    """
    stripes = _stripes(uid, *notices)
    if not keep and store.atomically(stripes, [(_LEAVE_UNWATCHED, {"saga": uid, "token": epoch, "kind": to_mode})]):
        return

    def stays(row: LockRow) -> bool:
        return (row.queue, row.mode) in keep or bool(keep and row.mode != to_mode and row.mode.startswith(to_mode))

    while True:
        with store.transaction() as connection:
            store.serialize(connection, stripes)
            mine = _select(connection, _OF_SAGAS, [uid])
            gone = [it for it in mine if not stays(it) and _owns(it, epoch)]
            if not gone:
                return
            left = {it.queue for it in gone if not it.mode.startswith(to_mode)} & notices.keys()
            others = [it for it in _select(connection, _IN_QUEUES, left) if it.uid != uid]
            added = sorted(hand_on([*mine, *others])) if hand_on else []
            # A saga must not be joining or leaving while it is given rows. Stripes are taken in order, so start again.
            if missing := set(_stripes(*(heir for _, heir, _ in added))) - set(stripes):
                stripes = sorted({*stripes, *missing})
                continue
            connection.execute(_LEAVE, [it._asdict() for it in gone])
            if added:
                rows = [{"queue": queue, "uid": heir, "mode": mode} for queue, heir, mode in added]
                insert = store.insert(lock_rows).values(ticket=0, waiting=False).on_conflict_do_nothing()
                connection.execute(insert, rows)
            posts: dict[tuple[str, str], list[Event]] = {}
            for it in others:
                if it.mode == to_mode:
                    posts.setdefault((it.id, it.uid), []).append(notices[it.queue])
            for (_, reader), events in sorted(posts.items()):  # by id, as a batch of writes locks their rows
                store.post_on(connection, reader, events)
            return


def readers_of(store: Store, connection: Connection, uid: str, mode: str) -> list[str]:
    """The open sagas with a row in `mode` where this one writes, by id. Its queues stand still until the commit."""
    queues = {row.queue for row in _select(connection, _OF_SAGAS, [uid]) if not row.mode.startswith(mode)}
    store.serialize(connection, _stripes(uid, *queues))
    rows = (row for row in _select(connection, _IN_QUEUES, queues) if row.mode == mode and row.state == "open")
    return [reader for _, reader in sorted({(row.id, row.uid) for row in rows if row.uid != uid})]


def sharing_a_queue(store: Store, uids: Iterable[str]) -> list[LockRow]:
    """The rows of the queues where these sagas have a row, as they were at one moment."""
    with store.connection() as connection:
        return [LockRow(*row) for row in connection.execute(_SHARED, {"names": list(uids)})]


def in_queues(store: Store, queues: Iterable[str]) -> list[LockRow]:
    with store.connection() as connection:
        return _select(connection, _IN_QUEUES, queues)


def starting_with(store: Store, prefix: str) -> list[LockRow]:
    """The rows of the queues whose names have this prefix."""
    with store.connection() as connection:
        found = connection.execute(_LOCK_ROWS.where(lock_rows.c.queue >= prefix, lock_rows.c.queue < f"{prefix}\x7f"))
        return [LockRow(*row) for row in found]


def awaited_by(store: Store, uids: Iterable[str]) -> list[LockRow]:
    """The rows of the queues where these sagas are waiting."""
    with store.connection() as connection:
        return _select(connection, _AWAITED, uids)


def clear(store: Store, uid: str) -> None:
    """Delete the rows of a saga that has settled and has no owner. It kept them only if it lost the record of them."""
    store.atomically(_stripes(uid), [(_CLEAR, {"saga": uid})])


def states(store: Store, uids: Iterable[str]) -> dict[str, str]:
    with store.connection() as connection:
        return {row.uid: row.state for row in _rows(connection, _STATES, uids)}
