"""Sagas' places in the queues for resources. What a place means, and who waits for whom, is for the caller to say."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, select

from .schema import places, sagas
from .store import Event, Store

_STRIPES = 1024  # a saga may have more places than the server has room for locks
_CHUNK = 5000  # names in one statement


class Place(NamedTuple):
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


_HEAD = (sagas.c.id, sagas.c.state, sagas.c.epoch, sagas.c.held, sagas.c.mail)
_PLACES = select(places, *_HEAD).join(sagas, sagas.c.uid == places.c.uid)
_NAMES = bindparam("names", expanding=True, type_=places.c.uid.type)
_IN_QUEUES = _PLACES.where(places.c.queue.in_(_NAMES))
_OF_SAGAS = _PLACES.where(places.c.uid.in_(_NAMES))
_waiting = places.alias()
_AWAITED = _PLACES.where(
    places.c.queue.in_(select(_waiting.c.queue).where(_waiting.c.uid.in_(_NAMES), _waiting.c.waiting))
)
_STATES = select(sagas.c.uid, sagas.c.state).where(sagas.c.uid.in_(_NAMES))
_LAST = select(func.coalesce(func.max(places.c.ticket), 0) + 1).where(places.c.queue == bindparam("line"))
_LEAVE = delete(places).where(*(places.c[name] == bindparam(name) for name in ("queue", "uid", "mode")))


def _rows(connection: Connection, statement: Any, names: Iterable[str]) -> Iterator[Any]:
    names = list(names)
    for start in range(0, len(names), _CHUNK):
        yield from connection.execute(statement, {"names": names[start : start + _CHUNK]})


def _select(connection: Connection, statement: Any, names: Iterable[str]) -> list[Place]:
    return [Place(*row) for row in _rows(connection, statement, names)]


def _exclude_others(store: Store, connection: Connection, names: Iterable[str]) -> None:
    store.serialize(connection, sorted({zlib.crc32(name.encode()) % _STRIPES for name in names}))


def _owns(place: Place, epoch: int) -> bool:
    return place.epoch == epoch and place.held


def join(store: Store, uid: str, epoch: int, wanted: Collection[tuple[str, str]], waiting: bool) -> list[Place] | None:
    """Take a place at the end of each (queue, mode), all at once, or keep the one that it has.

    Returns all that are in those queues, or None if the saga has another owner or is settled.
    """
    queues = {queue for queue, _ in wanted}
    insert = store.insert(places).values(queue=bindparam("line"), ticket=_LAST.scalar_subquery())
    insert = insert.on_conflict_do_update(index_elements=list(places.primary_key), set_={"waiting": waiting})
    with store.transaction() as connection:
        _exclude_others(store, connection, (uid, *queues))
        connection.execute(insert, [{"line": q, "uid": uid, "mode": mode, "waiting": waiting} for q, mode in wanted])
        found = _select(connection, _IN_QUEUES, queues)
        if any(it.uid == uid and _owns(it, epoch) and it.state not in ("committed", "aborted") for it in found):
            return found
        connection.rollback()
        return None


def leave(
    store: Store, uid: str, epoch: int, keep: Collection[tuple[str, str]], notices: Mapping[str, Event], to_mode: str
) -> None:
    """Give up all places but `keep`. Each queue that it leaves has its notice posted to those with `to_mode`."""
    with store.transaction() as connection:
        _exclude_others(store, connection, (uid, *notices))
        mine = _select(connection, _OF_SAGAS, [uid])
        gone = [it for it in mine if (it.queue, it.mode) not in keep and _owns(it, epoch)]
        if not gone:
            return
        connection.execute(_LEAVE, [it._asdict() for it in gone])
        mail: dict[tuple[str, str], list[Event]] = {}
        for it in _select(connection, _IN_QUEUES, {it.queue for it in gone if it.mode != to_mode} & notices.keys()):
            if it.mode == to_mode and it.uid != uid:
                mail.setdefault((it.id, it.uid), []).append(notices[it.queue])
        for (_, reader), events in sorted(mail.items()):  # by id, as a batch of writes locks their rows
            store.post_on(connection, reader, events)


def in_queues(store: Store, queues: Iterable[str]) -> list[Place]:
    with store.connection() as connection:
        return _select(connection, _IN_QUEUES, queues)


def awaited_by(store: Store, uids: Iterable[str]) -> list[Place]:
    """All that are in the queues where these sagas are waiting."""
    with store.connection() as connection:
        return _select(connection, _AWAITED, uids)


def states(store: Store, uids: Iterable[str]) -> dict[str, str]:
    with store.connection() as connection:
        return {row.uid: row.state for row in _rows(connection, _STATES, uids)}
