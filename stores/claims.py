"""Taking a saga's lease: by its id, or because it is due."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from sqlalchemy import bindparam, case, select, update

from . import needs
from .schema import NONE_DROPPED, VERSION, sagas, version
from .stored import HEAD, Stored, why_torn, with_logs

if TYPE_CHECKING:
    from .store import Store

log = logging.getLogger("saga")

_PASS_OVER = 30.0  # seconds for which a process leaves alone a saga that it cannot read
_PASS_OVER_MOST = 1000
_WRITE_NUMBERS = 2**30  # half of what the column holds
_SET_ASIDE = {"needs_attention": True, "held": False, "due": None}


class Claims:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._named, self._due = self._build()
        self._passed_over: dict[str, float] = {}  # by uid: until when

    def named(self, id: str, lease: float, instead_of: Stored | None) -> Stored | None:
        seen = (instead_of.epoch, instead_of.write_no) if instead_of else (-1, -1)
        claimed = self._claim(self._named, name=id, lease=lease, seen_epoch=seen[0], seen_write=seen[1])
        return claimed[0] if claimed else None

    def due(self, by: float, lease: float, limit: int, names: Collection[str], token: str) -> list[Stored]:
        served = needs.parameters(names, token, by)
        while True:
            before, now = self._passed_over, self._store.now()
            skip = [uid for uid, until in before.items() if until > now]
            claimed = self._claim(self._due, by=by, lease=lease, most=limit, skip=skip, **served)
            if claimed or self._passed_over is before:
                return claimed

    def _claim(self, statement: Any, **parameters: Any) -> list[Stored]:
        self._store._read_clock()
        with self._store.connection() as connection:
            parameters["lapsed_by"] = self._store.clock.lapsed_by(parameters["lease"])
            # If a failover loses a claim, the next one has the same epoch. Their writes' numbers tell them apart.
            parameters["first_write"] = int(self._store.now() * 1e6) % _WRITE_NUMBERS
            claimed = with_logs(self._store, connection, connection.execute(statement, parameters).all())
            if not claimed:  # the schema may be the cause, and even an idle worker must notice
                self._store.check_version(connection)
            for saga in (saga for saga in claimed if saga.torn):
                log.error("%s", why_torn(self._store, saga))
                ours = update(sagas).where(sagas.c.uid == saga.uid, sagas.c.epoch == saga.epoch)
                if saga.unreadable:  # the lease ends at once, for a process that can read it
                    connection.execute(ours.values(due=max(self._store.now(), parameters.get("by", 0.0)) + 0.001))
                    recent = list(self._passed_over.items())[-_PASS_OVER_MOST:]
                    self._passed_over = dict([*recent, (saga.uid, self._store.now() + _PASS_OVER)])
                else:
                    connection.execute(ours.values(_SET_ASIDE))
        return [saga for saga in claimed if not saga.torn]

    def _build(self) -> list[Any]:
        now = self._store._exact_now()
        lapsed = (sagas.c.due <= now) & (sagas.c.due <= bindparam("lapsed_by"))  # not by a step of the clock alone
        is_current = select(version.c.version_num).where(NONE_DROPPED).scalar_subquery() == VERSION
        rows, free = select(sagas.c.id).where(is_current, ~sagas.c.pruned), ~sagas.c.held | lapsed
        rows = rows.with_for_update(skip_locked=True)
        ousted = (sagas.c.epoch == bindparam("seen_epoch")) & (sagas.c.write_no == bindparam("seen_write"))
        named = rows.where(free | ousted, sagas.c.id == bindparam("name"))
        known = needs.met_in_sql() & sagas.c.uid.not_in(bindparam("skip", expanding=True))
        due = rows.where(free, sagas.c.due <= bindparam("by"), known).order_by(sagas.c.due).limit(bindparam("most"))
        take = update(sagas).values(write_no=bindparam("first_write")).returning(*HEAD)
        take = take.values(
            epoch=sagas.c.epoch + 1,
            held=True,
            due=now + bindparam("lease"),
            lease_expired=case((sagas.c.held & free, sagas.c.due)),
        )
        return [take.where(self._store._among(chosen)) for chosen in (named, due)]
