"""What the blocks of one run share: its place among its workflow's attempts, and what earlier ones left."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from temporalio import workflow

from . import _names, _wire
from ._children import Children, Place
from ._link import Link
from ._wire import Message

handler: ContextVar[str] = ContextVar("handler", default="")  # tags the signal or update that this code is handling
_runs: WeakValueDictionary[int, Run] = WeakValueDictionary()


@dataclass(frozen=True)
class Earlier:
    """See `_earlier.py`."""

    id: str
    handler: str
    position: int
    state: str
    stands: bool
    is_own: bool
    reports_failure: bool
    party: str
    calls: list[str]
    first_write: str | None
    writes: list[str] | None


@dataclass(frozen=True)
class Found:
    origin: str
    all_by_origin: bool
    sagas: list[Earlier]


class Run:
    """The plugin's interceptor makes it and keeps it. This is workflow code."""

    def __init__(self, info: workflow.Info) -> None:
        _runs[id(info)] = self
        self._own = {
            "workflow": info.workflow_id,
            "run": info.original_execution_run_id,
            "before": info.continued_run_id if info.attempt > 1 else None,
        }
        given = None if info.cron_schedule else Place.read(info.headers)
        self.place = given or Place(self._own, info.workflow_id)
        self.children = Children()
        self.main: asyncio.Task[object] | None = None
        self.positions = Counter({"": self.place.position})
        self.ours: dict[str, None] = {}  # the ids of the sagas that its blocks have begun or reached
        self.repeating: set[str] = set()  # those reached by a block that has yet to repeat all their calls
        self.redone: dict[str, str] = {}  # by an aborted saga's id, the nonce of the block that is doing it afresh
        self.opening: set[tuple[str, int]] = set()  # the handler and position of each block that is yet to make a call
        self.handling: dict[str, BaseException] = {}  # by nonce, what a block in an `except` or a `finally` came after
        self.final: list[BaseException] = []  # errors that another attempt would only give again
        self._seed = workflow.random_seed()  # Temporal changes it at a reset, which nothing else shows a replay
        self._found: dict[tuple[str, int], Found] = {}
        self._lock = asyncio.Lock()

    @staticmethod
    def current() -> Run:
        return _runs[id(workflow.info())]

    @property
    def origin(self) -> str:
        """True only of a first attempt. A retry has to look back for it."""
        return _names.origin(_names.tag(self.place.top["run"]), self.place.path)

    @property
    def is_rerun(self) -> bool:
        return bool(self._own["before"] or workflow.random_seed() != self._seed or self.place.is_rerun)

    def continued(self) -> Place:
        """The place of a child's next run."""
        place, position = self.place, self.positions[""]
        sagas = [saga for found in self._found.values() for saga in found.sagas if saga.is_own and not saga.handler]
        # If only this run was retried, what it has not reached is no work of the next.
        left = {saga.id for saga in sagas if saga.id not in self.ours and place.is_rerun}
        skipped = [saga.id for saga in sagas if saga.id in left and saga.stands and saga.position < position]
        taken = [saga.id for saga in sagas if saga.id not in left and saga.position >= position]
        return replace(
            place,
            generation=place.generation + 1,
            position=position,
            skipped=skipped if self._found else place.skipped,
            taken=[*place.taken, *taken],
        )

    async def look_back(self, link: Link) -> Found | None:
        """What earlier runs left in the journal that `link` leads to. None if there were none."""
        if not self.is_rerun:
            return None
        async with self._lock:  # so no block begins a saga that the activity would take for an earlier run's
            if (key := (link.home, workflow.random_seed())) not in self._found:
                place = self.place
                message: Message = {"label": place.label, "top": place.top, "path": place.path, "starts": place.starts}
                reply = await link.wait(_wire.EARLIER, self._own | message | {"ours": list(self.ours)})
                sagas = [
                    saga
                    for saga in (Earlier(**fields) for fields in reply["sagas"])
                    if saga.handler or not (saga.is_own and place.has_passed(saga.id, saga.position))
                ]
                self._found[key] = Found(reply["origin"], reply["all_by_origin"], sagas)
            return self._found[key]
