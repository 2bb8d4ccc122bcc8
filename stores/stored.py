"""A saga as the database has it, and how its rows are read."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Text, bindparam, cast, literal, null, select, union_all

from . import migrate
from .codec import Event
from .errors import StoreError, Torn, Unreadable
from .schema import history, inbox, sagas, version

if TYPE_CHECKING:
    from .store import Store


@dataclass(slots=True)
class Stored:
    """A saga as the database has it."""

    id: str
    uid: str
    state: str
    epoch: int
    held: bool
    due: float | None
    lease_expired: float | None
    write_no: int = 0
    mail: int = 0
    needs: str | None = None
    seq: int = 0
    events: list[Event] = field(default_factory=list)
    inbox: list[list[Event]] = field(default_factory=list)
    torn: bool = False  # rows of its history are missing or unreadable, so the rest would be misread
    gaps: list[int] = field(default_factory=list)  # where in `events` rows are missing
    unreadable: Unreadable | None = None  # why, if the rows are there
    owners: list[Stored] = field(default_factory=list)  # the sagas whose operations it joined, unless it was claimed

    def remains(self) -> list[Event | None]:
        """Of a torn saga: its history with None at each gap, and then what it does not have of its inbox."""
        events: list[Event | None] = [*self.events]
        for at in reversed(self.gaps):
            events.insert(at, None)
        taken_in = {event.get("mail") for event in self.events}
        return [*events, *(event for n, posted in enumerate(self.inbox, 1) if n not in taken_in for event in posted)]


_HEAD = "id", "uid", "state", "epoch", "held", "due", "lease_expired", "write_no", "mail", "needs"
HEAD = [sagas.c[name] for name in _HEAD]
AMONG = select(*HEAD).where(sagas.c.uid.in_(bindparam("uids", expanding=True)))
# Some sagas' rows, and the version of the schema that they were read under, in one round trip.
_LOGS = union_all(
    select(history, literal("history")).where(history.c.uid.in_(bindparam("uids", expanding=True))),
    select(inbox, literal("inbox")).where(inbox.c.uid.in_(bindparam("uids", expanding=True))),
    select(null(), literal(0), cast(version.c.version_num, Text), literal("version")),
)


def fill(store: Store, connection: Connection, rows: Sequence[Any]) -> list[Stored]:
    found = with_logs(store, connection, rows)
    for saga in found:
        if uids := store.owners_named(saga.events):
            saga.owners = with_logs(store, connection, connection.execute(AMONG, {"uids": list(uids)}).all())
    return found


def with_logs(store: Store, connection: Connection, rows: Sequence[Any]) -> list[Stored]:
    found = {row[1]: Stored(*row) for row in rows}
    logs = connection.execute(_LOGS, {"uids": list(found)}).all() if found else []
    for uid, seq, text, source in sorted(logs, key=lambda row: row[1]):
        if source == "version":
            migrate.require_current(text)
            continue
        saga = found[uid]
        try:
            events = store.unpack(text)
        except Unreadable as error:
            saga.torn, saga.unreadable = True, error.with_traceback(None)
            continue
        if source == "inbox":
            saga.inbox.append(events)
        else:
            if seq != saga.seq + 1:
                saga.gaps.append(len(saga.events))
            saga.seq = seq
            saga.events += events
    # With no history, a saga was removed while it was being read, unless its row is still there.
    empty = [saga.uid for saga in found.values() if not (saga.events or saga.unreadable or saga.gaps)]
    still_there = {row.uid for row in connection.execute(AMONG, {"uids": empty})} if empty else ()
    for saga in found.values():
        if saga.uid in still_there or (saga.events and not saga.gaps and store.ends_early(saga.state, saga.events)):
            saga.gaps.append(len(saga.events))
        saga.torn |= bool(saga.gaps)
    return list(found.values())


def why_torn(store: Store, saga: Stored) -> StoreError:
    if saga.unreadable:
        return type(saga.unreadable)(f"saga {saga.id!r} is left as it is: {saga.unreadable}")
    return Torn(
        f"the journal at {store.name} has lost part of the history of saga {saga.id!r}, as a failover or a restore"
        f" can. Nothing more is sent for it. {cure(saga.id, saga.uid)}"
    )


def cure(id: str, uid: str) -> str:
    name = shlex.quote(id)
    return (
        f"See what is left with `saga show {name}`, settle it at its services, where its keys start with {uid}, and"
        f" then close it with `saga abort {name} --by NAME --why TEXT` or coordinator.abort(id, why, by=)"
    )
