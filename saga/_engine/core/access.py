"""A journal, for code that reads sagas and posts to their inboxes, and owns none of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType

from ..._rules import compatibility, joiners, torn
from ..._rules.events import JournalEvent
from ...effects.contract import Contract
from ...stores.store import Store
from .steps import Procedure, Query


class JournalAccess:
    """The application's `contracts` are optional. With them, a reported result is validated against its effect's."""

    def __init__(self, store: Store, contracts: Mapping[str, Contract] = MappingProxyType({})) -> None:
        self.store = store
        store.first_unknown, store.owners_named = compatibility.first_unknown, joiners.owners_named
        store.ends_early = torn.ends_early
        self.contracts = contracts

    def post(self, uid: str, events: Sequence[JournalEvent]) -> Procedure[bool]:
        """Append to a saga's inbox. False if the saga was pruned."""
        posted: bool = yield Query(partial(self.store.post, uid, list(events)))
        return posted
