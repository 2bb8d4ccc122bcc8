"""The queues of lock rows, one for each resource. `_rules/isolation.py` says what a mode means, and who waits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, delete, func, or_, select, text, union_all

from . import if_free
from .if_free import READ, Row, stripes
from .schema import SETTLED, lock_rows, sagas
from .store import Event, Store

FRONT = 16  # of the rows that a waiter is behind, it is shown this many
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
_WAITING = _OF_SAGAS.where(lock_rows.c.waiting)
_READERS = _IN_QUEUES.where(lock_rows.c.ticket == 0)
_SHARED = _LOCK_ROWS.where(lock_rows.c.queue.in_(select(_waiting.c.queue).where(_waiting.c.uid.in_(_NAMES))))
_STATES = select(sagas.c.uid, sagas.c.state).where(sagas.c.uid.in_(_NAMES))
_LEAVE = delete(lock_rows).where(*(lock_rows.c[name] == bindparam(name) for name in ("queue", "uid", "mode")))

_QUEUE, _SAGA, _KIND = (bindparam(name, type_=lock_rows.c.uid.type) for name in ("queue_name", "saga", "kind"))
_IN_QUEUE = _LOCK_ROWS.where(lock_rows.c.queue == _QUEUE)
_OWNED = sagas.c.uid == _SAGA, sagas.c.epoch == bindparam("token"), sagas.c.held
_LAST = select(func.coalesce(func.max(lock_rows.c.ticket), 0) + 1).where(lock_rows.c.queue == _QUEUE).scalar_subquery()
_TICKET = case((func.substr(_KIND, 1, len(READ)) == READ, 0), else_=_LAST)
_NEW_ROW = select(_QUEUE, _SAGA, _KIND, _TICKET, bindparam("waits", type_=lock_rows.c.waiting.type)).where(
    *_OWNED, *(sagas.c.state != state for state in SETTLED)
)
_OURS = lock_rows.c.queue == _QUEUE, lock_rows.c.uid == _SAGA, lock_rows.c.mode == _KIND
_p = lock_rows.alias("p")
_RIVALS = select(_p).where(
    _p.c.queue == _QUEUE, text(if_free.RIVAL.format(uid=":saga", mode=":kind")).bindparams(_SAGA, _KIND)
)
_ahead = _RIVALS.where(_p.c.ticket < select(lock_rows.c.ticket).where(*_OURS).scalar_subquery())
_first = _ahead.order_by(_p.c.ticket).limit(bindparam("most")).subquery()
_FRONT = union_all(_LOCK_ROWS.where(*_OURS), select(_first, *_HEAD).join(sagas, sagas.c.uid == _first.c.uid))
_FIRST = _IN_QUEUE.where(lock_rows.c.ticket > 0).order_by(lock_rows.c.ticket).limit(bindparam("most"))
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


def _owns(row: LockRow, epoch: int) -> bool:
    return row.epoch == epoch and row.held


def join(
    store: Store, uid: str, epoch: int, wanted: Collection[Row], waiting: bool, also: Iterable[str] = ()
) -> list[LockRow] | None:
    """Add a row at the end of each (queue, mode), all at once, or keep the one that the saga has.

    Returns the `front` of a writer's queues, and the whole of a reader's and of those `also`. It returns None if the
    saga has another owner or is settled.
    """
    me, insert = {"saga": uid, "token": epoch, "waits": waiting, "most": FRONT}, _join_statement(store)
    ours = [{**me, "queue_name": queue, "kind": mode} for queue, mode in sorted(wanted)]
    whole = sorted({*also, *(queue for queue, mode in wanted if mode.startswith(READ))})
    statements = [(insert, row) for row in ours] + [(_FRONT, row) for row in ours if row["queue_name"] not in whole]
    statements += [(_IN_QUEUE, {"queue_name": queue}) for queue in whole]
    rows = store.atomically(stripes([uid, *whole, *(queue for queue, _ in wanted)]), statements)
    found = [LockRow(*row) for row in rows]
    return found if any(it.uid == uid and _owns(it, epoch) and it.state not in SETTLED for it in found) else None


def front(store: Store, uid: str, queue: str, mode: str) -> list[LockRow]:
    """A saga's row, and the first of those that it is behind. None of them, if it has no such row."""
    with store.connection() as connection:
        return _front(connection, uid, queue, mode, FRONT)


def _front(connection: Connection, uid: str, queue: str, mode: str, most: int) -> list[LockRow]:
    found = connection.execute(_FRONT, {"saga": uid, "queue_name": queue, "kind": mode, "most": most})
    return [LockRow(*row) for row in found]


def leave(
    store: Store,
    uid: str,
    epoch: int,
    keep: Collection[Row],
    notices: Mapping[str, Event],
    hand_on: Callable[[list[LockRow]], Collection[tuple[str, str, str]]] | None = None,
) -> None:
    """Delete a saga's rows, except `keep`. In each queue that it leaves, the sagas that read are sent its notice.

    Its marks stay as long as any other row. `hand_on` is given the saga's rows and those of the readers of the queues
    with a notice, and returns the (queue, uid, mode) rows to add in the same transaction.
    """
    locked = stripes([uid, *notices])

    def stays(row: LockRow) -> bool:
        return (row.queue, row.mode) in keep or bool(keep and row.ticket == 0 and row.mode != READ)

    while True:
        with store.transaction() as connection:
            store.serialize(connection, locked)
            mine = _select(connection, _OF_SAGAS, [uid])
            gone = [it for it in mine if not stays(it) and _owns(it, epoch)]
            if not gone:
                return
            left = {it.queue for it in gone if it.ticket} & notices.keys()
            others = [it for it in _select(connection, _READERS, left) if it.uid != uid]
            added = sorted(hand_on([*mine, *others])) if hand_on else []
            # A saga must not be joining or leaving while it is given rows. Stripes are taken in order, so start again.
            if missing := set(stripes(heir for _, heir, _ in added)) - set(locked):
                locked = sorted({*locked, *missing})
                continue
            connection.execute(_LEAVE, [it._asdict() for it in gone])
            if added:
                rows = [{"queue": queue, "uid": heir, "mode": mode} for queue, heir, mode in added]
                insert = store.insert(lock_rows).values(ticket=0, waiting=False).on_conflict_do_nothing()
                connection.execute(insert, rows)
            posts: dict[tuple[str, str], list[Event]] = {}
            for it in others:
                if it.mode == READ:
                    posts.setdefault((it.id, it.uid), []).append(notices[it.queue])
            for (_, reader), events in sorted(posts.items()):  # by id, as a batch of writes locks their rows
                store.post_on(connection, reader, events)
            return


def readers_of(store: Store, connection: Connection, uid: str, mode: str) -> list[str]:
    """The open sagas with a row in `mode` where this one writes, by id. Its queues stand still until the commit."""
    queues = {row.queue for row in _select(connection, _OF_SAGAS, [uid]) if not row.mode.startswith(mode)}
    store.serialize(connection, stripes([uid, *queues]))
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
    """The rows in which these sagas wait."""
    with store.connection() as connection:
        return _select(connection, _WAITING, uids)


def with_holders(store: Store, row: LockRow) -> list[LockRow]:
    """As `front`, but with all of a group that holds the lock together."""
    most = FRONT
    with store.connection() as connection:
        while True:
            found = _front(connection, row.uid, row.queue, row.mode, most)
            modes = {it.mode for it in found if it.uid != row.uid}
            if len(found) <= most or len(modes) > 1 or if_free.EXCLUSIVE in modes:
                return found
            most *= FRONT


def head(store: Store, queue: str, left: str) -> list[LockRow]:
    """A queue's first writers, with all of a group that holds the lock, unless it has the mode that `left`."""
    most = FRONT
    with store.connection() as connection:
        while True:
            found = [LockRow(*row) for row in connection.execute(_FIRST, {"queue_name": queue, "most": most})]
            modes = {it.mode for it in found}
            if len(found) < most or len(modes) > 1 or modes & {left, if_free.EXCLUSIVE}:
                return found
            most *= FRONT


def clear(store: Store, uid: str) -> None:
    """Delete the rows of a saga that has settled and has no owner. It kept them only if it lost the record of them."""
    store.atomically(stripes([uid]), [(_CLEAR, {"saga": uid})])


def states(store: Store, uids: Iterable[str]) -> dict[str, str]:
    with store.connection() as connection:
        return {row.uid: row.state for row in _rows(connection, _STATES, uids)}
