"""What the sagas of one coordinator share, in one process."""

from __future__ import annotations

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Protocol

from ..._rules.events import JournalEvent, Outcome
from ..._rules.parking import Workflows
from ..._rules.workflows import registered_as
from ...effects.call import Call
from ...effects.contract import Contract
from ...effects.signatures import Function
from ...stores import needs
from ...stores.errors import LaterSchema
from ...stores.heads import Ask, Head
from ...stores.journal import Journal
from ...stores.store import Store, Stored, uid_at
from .access import JournalAccess
from .overdue import Overdue
from .slots import Slots
from .steps import Procedure, Query
from .variables import KeptVariables
from .waiters import Waiters

if TYPE_CHECKING:
    from .execution import Execution
    from .running import RunningAttempt
    from .telemetry import Telemetry

log = logging.getLogger("saga")


class KeptSaga(Protocol):
    """A turn's saga, whose release may be waiting for the heartbeat. See `session/keeping.py`."""

    id: str

    def tick(self) -> bool: ...
    def release(self) -> None: ...
    def write_release(self) -> Procedure[None]: ...


class BaseRuntime(JournalAccess):
    check_names: tuple[str, ...] = ()
    confined: frozenset[str] = frozenset()  # labels that no open-world effect may get without approval
    pauses: tuple[type[BaseException], ...] = ()  # what agent frameworks raise in a tool to wait for a person
    telemetry: Telemetry | None = None
    around_call: Callable[[Call], Any] | None = None  # gives a context manager, sync or async
    side_by_side = True  # a saga's releases and undos may overlap
    polls_inbox = True  # False where every inbox row is posted by this process, which notifies the owner
    lacks_heartbeat = False  # its thread could not be started, so no lease is being renewed
    release_after = 0.0  # seconds for which a turn may put off a release. It needs a heartbeat that runs by itself
    draining = False  # its workers make no more moves, and release their leases
    outdated: LaterSchema | None = None  # set by a worker that stopped, because a later release migrated the journal
    routes: Mapping[str, str] = MappingProxyType({})  # by effect: the task queue whose workers make its calls
    workflows: Workflows = MappingProxyType({})
    run_workflow: Callable[[Execution], Procedure[None]]  # for a worker; set along with `workflows`
    queues: frozenset[str | None] = frozenset()  # those served here. None, or no queue, stands for unrouted effects

    def __init__(
        self,
        store: Store,
        contracts: Mapping[str, Contract],
        lease: float,
        deps: Function | None = None,
        on_event: Function | None = None,
    ) -> None:
        super().__init__(store, contracts)
        self.lease = lease
        self.token = needs.new_token()
        self.deps = deps
        self.on_event = on_event
        self.checks: dict[str, Function] = {}
        self.variables = KeptVariables(contracts.values())
        self.live: dict[str, Execution] = {}  # by uid: the sagas that this process owns
        self.kept: dict[str, KeptSaga] = {}  # by uid: those of them whose leases are brief
        self.late: deque[tuple[str, list[Outcome]]] = deque()  # evidence for sagas that it no longer owns
        self.running: dict[RunningAttempt, None] = {}
        self.slots = Slots(store)  # the queue for database transactions
        self.overdue = Overdue(store.now)
        self.waiters = Waiters()  # the calls that wait for a resource

    def deps_depend_on(self, name: Literal["actor", "context"]) -> bool:
        """Whether it decides whose credentials a tool gets."""
        if self.deps is None:
            return False
        wanted = self.deps.signature.parameters
        return self.deps.takes(3) or name in wanted or any(it.kind is it.VAR_KEYWORD for it in wanted.values())

    def add_checks(self, checks: Iterable[Function]) -> None:
        """Checks that share a name are numbered, so that a worker with only some of them is not taken to have all."""
        counts = Counter[str]()
        for check in checks:
            name = f"check {getattr(check.fn.func, '__name__', '') if isinstance(check.fn, partial) else check.name}"
            counts[name] += 1
            self.checks[name if counts[name] == 1 else f"{name} #{counts[name]}"] = check
            if label := getattr(check.fn, "confines", None):
                self.confined |= {label}
        self.check_names = tuple(self.checks)
        declared = {label for contract in self.contracts.values() for label in contract.labels}
        if self.contracts:
            labels = sorted(declared)
            for label in sorted(self.confined - declared):  # only a warning: a worker may have only some effects
                log.warning("confine(%r) guards nothing here: the labels of the effects are %s", label, labels)

    @property
    def names(self) -> list[str]:
        """The effects, checks and workflows served here. A saga that needs another is left to another worker."""
        return [*filter(self.serves, self.contracts), *self.check_names, *map(registered_as, self.workflows)]

    def claim_due(self, by: float, limit: int, names: Collection[str]) -> list[Stored]:
        return self.store.claim_due(by, self.lease, limit, names, self.token)

    def serves(self, effect: str) -> bool:
        """Whether this process makes an effect's calls: its attempts, probes, undo and confirm."""
        return not self.routes or self.routes.get(effect) in (self.queues or (None,))

    def new_uid(self) -> str:
        return uid_at(self.store.now()) + os.urandom(9).hex()

    def ensure_heartbeat(self) -> None:
        """Start the heartbeat if it is stopped: there is a lease to renew, or late evidence to deliver."""

    def tick(self, now: float) -> list[Execution]:
        """One heartbeat for the sagas. Returns those whose journals must be written."""
        waiting = {uid for uid, kept in self.kept.copy().items() if kept.tick()}
        return [execution for uid, execution in list(self.live.items()) if uid not in waiting and execution.tick(now)]

    def read_heads(self, ask: Ask) -> Procedure[list[Head]]:
        found: list[list[Head]] = yield Query(partial(self.store.heads.read, [ask]))
        return found[0]

    def start_flush(self, journal: Journal) -> None:
        """Let a journal that is about to be flushed share an earlier batch."""

    def wake_worker(self, due: float) -> None:
        """Tell this process's worker that a saga is due at that time."""

    def post(self, uid: str, events: Sequence[JournalEvent]) -> Procedure[bool]:
        """Append to a saga's inbox, and wake its owner and the worker here. False if the saga was pruned."""
        if kept := self.kept.get(uid):
            yield from kept.write_release()
        posted = yield from super().post(uid, events)
        if execution := self.live.get(uid):
            execution.notify_inbox()
        self.wake_worker(0.0)
        return posted

    def sweep_variables(self) -> Procedure[None]:
        return self.variables.sweep(self.store, self.live)

    def deliver_late(self) -> Procedure[None]:
        """Post the late evidence. What cannot be posted stays queued."""
        while True:
            try:
                item = self.late.popleft()
            except IndexError:
                return
            try:
                posted = yield from self.post(*item)
                if not posted and any(event["is"] != "not_sent" for event in item[1]):
                    said = ", ".join(f"operation {event['op']} is {event['is']}" for event in item[1])
                    log.error("a late reply cannot be journaled, as its saga (uid %s) is gone: %s", item[0], said)
            except BaseException:
                self.late.appendleft(item)
                self.ensure_heartbeat()
                raise
