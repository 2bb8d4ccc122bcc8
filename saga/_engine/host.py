"""What the sagas of one coordinator share, in one process."""

from __future__ import annotations

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING

from .._errors import Pruned
from .._rules import fold
from .._rules.state import Event, SagaState
from ..effects.contract import Contract
from ..effects.signatures import Function
from ..stores.store import Store, Stored, uid_at
from .steps import Procedure, Query

if TYPE_CHECKING:
    from .ownership import Run
    from .telemetry import Telemetry

log = logging.getLogger("saga")


class Host:
    check_names: tuple[str, ...] = ()
    confined: frozenset[str] = frozenset()  # labels that no open-world effect may get without approval
    pauses: tuple[type[BaseException], ...] = ()  # what agent frameworks raise in a tool to wait for a person
    telemetry: Telemetry | None = None
    polls_mail = True  # False where all mail comes from this process, which rings
    draining = False  # its workers make no more moves, and let go of their sagas
    routes: Mapping[str, str] = MappingProxyType({})  # by effect: the task queue whose workers make its calls
    queues: frozenset[str | None] = frozenset()  # those served here. None, or no queue, stands for unrouted effects

    def __init__(
        self,
        store: Store,
        contracts: Mapping[str, Contract],
        lease: float,
        deps: Function | None = None,
        on_event: Function | None = None,
    ) -> None:
        self.store = store
        self.contracts = contracts
        self.lease = lease
        self.deps = deps
        self.on_event = on_event
        self.checks: dict[str, Function] = {}
        self.live: dict[str, Run] = {}  # by uid: the sagas that this process owns
        self.late: deque[tuple[str, list[Event]]] = deque()  # evidence for sagas that it no longer owns

    def add_checks(self, checks: Iterable[Function]) -> None:
        """Those of one name are numbered, so that a worker with only some of them is not taken to have all."""
        counts = Counter[str]()
        for check in checks:
            name = f"check {getattr(check.fn.func, '__name__', '') if isinstance(check.fn, partial) else check.name}"
            counts[name] += 1
            self.checks[name if counts[name] == 1 else f"{name} #{counts[name]}"] = check
            if label := getattr(check.fn, "confines", None):
                self.confined |= {label}
        self.check_names = tuple(self.checks)
        declared = {label for contract in self.contracts.values() for label in contract.labels}
        for label in sorted(self.confined - declared) if self.contracts else ():  # a worker may have only some effects
            log.warning("confine(%r) guards nothing here: the labels of the effects are %s", label, sorted(declared))

    @property
    def names(self) -> list[str]:
        """All that a saga may need its worker to have registered."""
        return [*filter(self.serves, self.contracts), *self.check_names]

    def serves(self, effect: str) -> bool:
        """Whether this process makes an effect's calls: its attempts, probes, undo and confirm."""
        return not self.routes or self.routes.get(effect) in (self.queues or (None,))

    def new_uid(self) -> str:
        return uid_at(self.store.now()) + os.urandom(9).hex()

    def keep(self) -> None:
        """There is a lease to renew, or late evidence to deliver."""

    def nudge(self, due: float) -> None:
        """A saga will need a worker then."""

    def post(self, uid: str, events: list[Event]) -> Procedure[bool]:
        """Append to a saga's inbox, and tell whoever here can act on it. False if the saga was pruned."""
        posted: bool = yield Query(partial(self.store.post, uid, events))
        if run := self.live.get(uid):
            run.ring()
        self.nudge(0.0)
        return posted

    def deliver_late(self) -> Procedure[None]:
        """Post the late evidence. What cannot be posted stays queued."""
        while True:
            try:
                item = self.late.popleft()
            except IndexError:
                return
            try:
                if not (yield from self.post(*item)):
                    said = ", ".join(f"operation {event['op']} is {event['is']}" for event in item[1])
                    log.error("a late reply cannot be journaled, as its saga (uid %s) is gone: %s", item[0], said)
            except BaseException:
                self.late.appendleft(item)
                self.keep()
                raise


def view(stored: Stored) -> SagaState:
    """A saga as its next owner will find it: the history, and then the inbox."""
    saga = fold.replay(stored.id, stored.uid, stored.events)
    for events in stored.inbox[saga.read :]:
        for event in events:
            fold.apply(saga, event)
    return saga


def refuse_erased(saga: SagaState) -> None:
    """Calls cannot be matched with operations whose arguments are gone."""
    if saga.erased:
        raise Pruned(saga.id, saga.state, "erased")


def refuse_pruned(saga: SagaState) -> None:
    if saga.pruned is not None:
        raise Pruned(saga.id, saga.state)
