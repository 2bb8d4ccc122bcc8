"""In a retry or a reset, which saga of an earlier run a block with no id stands for. This is workflow code.

Blocks can come in another order, so a block is known by its opening: its party and its first call. One that opens as
no earlier saga did is new work, unless it calls an effect of an earlier saga that no block has reached. It may then be
that saga's block with other arguments, and is refused.
"""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from weakref import WeakValueDictionary

from temporalio import workflow

from .._errors import Diverged
from ..effects.contract import Contract
from ..effects.values import digests
from . import _names, _wire
from ._link import Link
from ._wire import Message

PATIENCE = 60.0  # seconds for blocks in other tasks to reach their earlier sagas
HEADER = "staged-saga-parent"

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
    opening: str | None
    first_write: str | None
    writes: list[str] | None


class Run:
    """What the blocks of one run share. The plugin's interceptor makes it and keeps it."""

    def __init__(self, info: workflow.Info) -> None:
        _runs[id(info)] = self
        self.main: asyncio.Task[object] | None = None
        self.positions = Counter[str]()
        self.ours: dict[str, None] = {}  # the ids of the sagas that its blocks have begun or reached
        self.repeating: set[str] = set()  # those reached by a block that has yet to repeat all their calls
        self._seed = workflow.random_seed()  # Temporal changes it at a reset, which nothing else shows a replay
        self._found: dict[tuple[str, int], Message] = {}
        self._lock = asyncio.Lock()
        self._children = Counter[tuple[str, str]]()
        # A child's sagas are those of its place under its parent, whose retry starts it again.
        self._parent: Message | None = None
        if HEADER in info.headers and not info.cron_schedule:
            self._parent = json.loads(info.headers[HEADER].data)
        self._own = {
            "workflow": info.workflow_id,
            "run": info.original_execution_run_id,
            "before": info.continued_run_id if info.attempt > 1 else None,
        }

    @staticmethod
    def current() -> Run:
        return _runs[id(workflow.info())]

    @property
    def origin(self) -> str:
        """True only of a first attempt. A retry has to look back for it."""
        top = self._parent or self._own
        return _names.origin(_names.tag(top["run"]), top.get("path"))

    @property
    def _is_rerun(self) -> bool:
        is_reset = workflow.random_seed() != self._seed
        return bool(self._own["before"] or is_reset or (self._parent and self._parent["is_rerun"]))

    def header_for(self, child_id: str) -> bytes:
        """The run of the child's topmost ancestor, and the path from there."""
        top, start = self._parent or self._own, (handler.get(), child_id)
        self._children[start] += 1
        path = _names.tag(top.get("path"), *start, self._children[start])
        return json.dumps(top | {"path": path, "is_rerun": self._is_rerun}).encode()

    async def look_back(self, link: Link) -> Message | None:
        """What earlier runs left in the journal that `link` leads to. None if there were none."""
        if not self._is_rerun:
            return None
        async with self._lock:  # so no block begins a saga that the activity would take for an earlier run's
            if (key := (link.home, workflow.random_seed())) not in self._found:
                message = self._own | {"parent": self._parent, "ours": list(self.ours)}
                self._found[key] = await link.wait(_wire.EARLIER, message)
            return self._found[key]


class Unnamed:
    """A block with no id."""

    def __init__(self, nonce: str) -> None:
        self._run, tag = Run.current(), handler.get()
        self._name = _names.Name(tag, self._run.positions[tag], nonce)
        self._run.positions[tag] += 1
        self._origin, self._is_traceable = self._run.origin, False
        self._earlier: list[Earlier] = []
        self._reached: Earlier | None = None
        self._proof: str | None = None  # the write that would show this block to be one whose saga aborted
        self._is_in_main = False

    @property
    def fresh_id(self) -> str:
        return f"{_names.prefix(workflow.info().workflow_id, self._origin)}{self._name}"

    @property
    def begin_id(self) -> str | None:
        """Leaves the origin in this run's history, so that the next attempt need read no older one."""
        return f"{_names.BEGIN}{self._origin}/{self._name.nonce}" if self._is_traceable else None

    async def look_back(self, link: Link) -> str | None:
        """If it may stand for an earlier saga, the likeliest id, which its first call may have as an argument."""
        self._is_in_main = asyncio.current_task() is self._run.main
        if found := await self._run.look_back(link):
            self._origin, self._is_traceable = found["origin"], found["all_by_origin"]
            ours = (Earlier(**it) for it in found["sagas"] if it["handler"] == self._name.handler)
            self._earlier = sorted(ours, key=lambda it: it.position != self._name.position)
        self._run.ours[self.fresh_id] = None
        standing = [it for it in self._earlier if it.stands and not self._is_accounted_for(it)]
        if not standing:
            self._earlier = []
            return None
        return standing[0].id if standing[0].position == self._name.position else self.fresh_id

    async def match(self, options: Message, contract: Contract, args: Message) -> str | None:
        """The id of the earlier saga that opened with this call, unless that left nothing."""
        party = options["scope"], options["actor"], options["context"]
        openings = [_names.opening(*party, digest) for digest in digests(contract.name, args)]
        alike, run = [it for it in self._earlier if it.opening in openings], self._run

        # Blocks that open with the same read are told apart by their position, until their first write bears that out.
        standing = {it.first_write for it in alike if it.stands}
        for it in alike:
            if standing and it.position == self._name.position and it.first_write not in (None, *standing):
                self._proof = it.first_write
                return None

        def doubted() -> Earlier | None:
            """The block that has reached it may yet turn out to differ in a later call."""
            is_free = any(it.stands and it.id not in run.ours for it in alike)
            return None if is_free else next((it for it in alike if it.id in run.repeating), None)

        await self._refuse_while(doubted, contract)
        free = sorted((it for it in alike if it.id not in run.ours), key=lambda it: not it.stands)
        if not free:
            return None
        self._reached, self._earlier = free[0], []
        run.ours[self._reached.id] = None
        if self._reached.stands:
            run.repeating.add(self._reached.id)
        return self._reached.id if self._reached.stands else None

    async def check(self, contract: Contract, args: Message) -> None:
        """Refuse a write that may repeat an earlier saga's."""

        def doubted() -> Earlier | None:
            rivals = (it for it in self._earlier if it.stands and (it.writes is None or contract.name in it.writes))
            return next((it for it in rivals if not self._is_accounted_for(it)), None)

        if self._proof and any(digest.startswith(self._proof) for digest in digests(contract.name, args)):
            self._earlier = []
        if not contract.read_only:
            await self._refuse_while(doubted, contract)

    def leave(self, *, repeated: bool) -> None:
        """An earlier saga that this block has not `repeated` to its end may be another block's."""
        if self._reached and self._reached.id in self._run.repeating:
            self._run.repeating.remove(self._reached.id)
            if not repeated:
                del self._run.ours[self._reached.id]
        self._reached = None

    def _is_accounted_for(self, saga: Earlier) -> bool:
        return saga.id in self._run.ours and saga.id not in self._run.repeating

    async def _refuse_while(self, doubted: Callable[[], Earlier | None], contract: Contract) -> None:
        deadline = workflow.time() + PATIENCE
        while saga := doubted():
            is_alone = self._is_in_main and saga.id not in self._run.repeating
            if is_alone or workflow.time() >= deadline:
                raise Diverged(
                    f"saga {self.fresh_id!r}: {contract.name} was not sent. An earlier run of this workflow left saga"
                    f" {saga.id!r} {saga.state}, and this block may be the same work with other arguments. Keep a"
                    " block's arguments and context the same in every attempt, with no workflow.uuid4() or now() in"
                    " them. If it is other work, give each WorkflowSaga an id that names its work"
                )
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: not doubted(), timeout=deadline - workflow.time())
