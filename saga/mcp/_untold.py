"""The writes whose clients have not been told how they ended. Such a client will send its call again."""

from __future__ import annotations

import asyncio
import logging
from typing import NamedTuple

from .._coordinator import Coordinator
from .._internal import open_runtime_of
from .._rules.transitions import SETTLED
from ..effects.outcomes import SagaError
from ..effects.values import decode
from ..stores import deliveries
from ._catalog import Catalog
from ._exchanges import Exchanges

log = logging.getLogger("saga")

WRITES = "mcp-call/"  # then the call's digest, and a random part
MARKS_DELIVERY = "mcp_marks_delivery"  # in a saga's context. Without it, a missing mark says nothing
_REMEMBER = 600.0  # seconds for which a call that has settled is kept
_MOST = 1000
_HAND_OVER = 0.05  # for the SDK to write a reply


class Noted(NamedTuple):
    id: str
    at: float
    inherited: bool = False  # from another gateway, which may be alive and have replied since


class Untold:
    """A reply is marked in the journal after it has gone, so a crash can cause a repeated answer but not a write."""

    def __init__(self, coordinator: Coordinator, catalog: Catalog, exchanges: Exchanges) -> None:
        self._store, self._exchanges = open_runtime_of(coordinator).store, exchanges
        self._by_digest: dict[str, Noted] = {}
        self._unmarked: list[str] = []
        self._marking = False
        self._inherit(catalog)

    def _inherit(self, catalog: Catalog) -> None:
        found = []
        for stored in reversed(self._store.starting_with(WRITES, _MOST)):
            context = decode(stored.events[0].get("context")) or {} if stored.events else None
            destination = next((it.get("destination") for it in stored.events if it["e"] == "called"), None)
            if context is None or all(it.destination.differs(destination, context) for it in catalog.upstreams):
                continue
            if stored.state not in SETTLED:
                found.append(Noted(stored.id, self._store.now(), inherited=True))
            elif MARKS_DELIVERY in context:
                found.append(Noted(stored.id, stored.events[-1]["t"], inherited=True))
        found = [noted for noted in found if not self.is_stale(noted)][-_MOST:]
        told = deliveries.marked(self._store, [noted.id for noted in found])
        self._by_digest = {_digest(noted.id): noted for noted in found if noted.id not in told}

    def add(self, id: str) -> None:
        self._by_digest[_digest(id)] = Noted(id, self._store.now())
        if len(self._by_digest) > _MOST:
            del self._by_digest[next(iter(self._by_digest))]

    def get(self, digest: str) -> Noted | None:
        return self._by_digest.get(digest)

    def drop(self, noted: Noted) -> None:
        if self.get(_digest(noted.id)) == noted:
            del self._by_digest[_digest(noted.id)]

    def is_stale(self, noted: Noted) -> bool:
        return self._store.now() - noted.at > _REMEMBER

    async def was_told_elsewhere(self, noted: Noted) -> bool:
        return noted.inherited and bool(await asyncio.to_thread(deliveries.marked, self._store, [noted.id]))

    def told(self, id: str) -> None:
        """Its final reply is about to be written."""
        self._unmarked.append(id)
        if not self._marking:
            self._marking = True
            self._exchanges.spawn(self._mark())

    async def _mark(self) -> None:
        try:
            while batch := self._unmarked:
                self._unmarked = []
                await asyncio.sleep(_HAND_OVER)
                try:
                    await asyncio.to_thread(deliveries.mark, self._store, batch)
                except SagaError as error:
                    log.warning("after a restart, a call like %s will be taken for its repeat: %s", batch[0], error)
        finally:
            self._marking = False


def _digest(id: str) -> str:
    return id.split("/")[1]
