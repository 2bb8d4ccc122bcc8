"""In a retry or a reset, which saga of an earlier run a block with no id stands for. This is workflow code.

Blocks can come in another order, so a block is known by its party and its calls. It follows a standing saga that began
with the calls that it has made so far, and moves on if a later call shows it to be another. One that matches none is
new work, unless it calls an effect of an earlier saga that no block has reached. It may then be that saga's block with
other arguments, and is refused.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from temporalio import workflow

from .._errors import Diverged
from ..effects.contract import Contract
from ..effects.identity import Identity
from . import _names
from ._link import Link
from ._reruns import Earlier, Run, handler
from ._wire import Message

PATIENCE = 60.0  # seconds for blocks in other tasks to reach their earlier sagas


class _Call(NamedTuple):
    effect: str
    identity: Identity

    def has_digest(self, digest: str | None) -> bool:
        return digest is not None and self.identity.has_digest(self.effect, digest)


class Unnamed:
    """A block with no id."""

    def __init__(self, nonce: str) -> None:
        self._run, tag, handling = Run.current(), handler.get(), sys.exception()
        starts = tuple(map(_names.Start.of, self._run.place.starts))
        self._name = _names.Name(tag, self._run.positions[tag], nonce, handling is not None, starts)
        self._run.positions[tag] += 1
        if handling is not None:
            self._run.handling[nonce] = handling
        self._origin, self._is_traceable = self._run.origin, False
        self._earlier: list[Earlier] = []
        self._party = ""
        self._calls: list[_Call] = []
        self._writes: list[_Call] = []  # those that are no reads
        self._reached: Earlier | None = None  # the standing saga that it follows
        self._is_in_main = self._has_ended = False

    @property
    def fresh_id(self) -> str:
        return f"{_names.prefix(self._run.place.label, self._origin)}{self._name}"

    @property
    def begin_id(self) -> str | None:
        """Leaves the origin in this run's history, so that the next attempt need read no older one."""
        return f"{_names.BEGIN}{self._origin}/{self._name.nonce}" if self._is_traceable else None

    async def look_back(self, link: Link) -> str | None:
        """If it may stand for an earlier saga, the likeliest id, which its first call may have as an argument."""
        self._is_in_main = asyncio.current_task() is self._run.main
        self._party = _names.party(link.options["scope"], link.options["actor"], link.options["context"])
        self._run.opening.add(self._name[:2])
        if found := await self._run.look_back(link):
            self._origin, self._is_traceable = found.origin, found.all_by_origin
            sagas = (saga for saga in found.sagas if saga.handler == self._name.handler)
            self._earlier = sorted(sagas, key=lambda saga: not self._is_here(saga))
        self._run.ours[self.fresh_id] = None
        standing = [saga for saga in self._earlier if saga.stands and not self._is_accounted_for(saga)]
        if not standing:
            self._earlier = []
            return None
        is_likely = self._is_here(standing[0]) and not self._is_only_a_report(standing[0])
        return standing[0].id if is_likely else self.fresh_id

    async def admit(self, contract: Contract, args: Message, *, can_move: bool) -> str:
        """The id of the saga that this call goes to. Raises if it is a write that may repeat an earlier saga's."""
        self._run.opening.discard(self._name[:2])
        if self._earlier:
            self._calls.append(_Call(contract.name, Identity(args)))
            if not contract.read_only:
                self._writes.append(self._calls[-1])
        return await self._follow(can_move)

    async def end(self, *, can_move: bool) -> str:
        """The id of the saga to commit, now that there are no more calls."""
        self._has_ended = True
        return await self._follow(can_move) if self._reached else self.fresh_id

    def leave(self, *, repeated: bool) -> None:
        """An earlier saga that this block has not `repeated` to its end may be another block's."""
        self._run.opening.discard(self._name[:2])
        if not repeated:
            self._run.redone = {id: nonce for id, nonce in self._run.redone.items() if nonce != self._name.nonce}
        if self._reached:
            self._run.repeating.discard(self._reached.id)
            if not repeated:
                del self._run.ours[self._reached.id]
        self._reached = None

    async def _follow(self, can_move: bool) -> str:
        if self._reached and can_move and not self._fits(self._reached) and self._may_be_another():
            self.leave(repeated=False)
            await self._reach()
        elif len(self._calls) == 1 and not self._has_ended and not await self._opens_afresh():
            await self._reach()
        if self._reached:
            return self._reached.id
        await self._refuse_while(self._rival)
        return self.fresh_id

    async def _opens_afresh(self) -> bool:
        """Where this block's position had an aborted saga, a standing one that opened alike may be another block's."""
        alike = [saga for saga in self._earlier if saga.is_own and self._fits(saga)]
        aborted = next((saga for saga in alike if self._is_here(saga) and not saga.stands), None)
        if aborted is None:
            return False
        standing = [saga for saga in alike if saga.stands]
        if aborted.first_write not in (None, *(saga.first_write for saga in standing)):
            return True  # it only reads until its first write, which `_rival` holds against that saga's

        def have_chosen() -> bool:
            return not any((saga.handler, saga.position) in self._run.opening for saga in standing)

        if not have_chosen():
            with suppress(TimeoutError):
                await workflow.wait_condition(have_chosen, timeout=PATIENCE)
        return False

    async def _reach(self) -> None:
        run = self._run
        fitting = [saga for saga in self._earlier if saga.stands and saga.is_own and self._fits(saga)]

        def doubted() -> Earlier | None:
            """The block that has reached it may yet turn out to differ in a later call."""
            is_free = any(saga.id not in run.ours for saga in fitting)
            return None if is_free else next((saga for saga in fitting if saga.id in run.repeating), None)

        await self._refuse_while(doubted)
        self._reached = next((saga for saga in fitting if saga.id not in run.ours), None)
        if self._reached:
            run.ours[self._reached.id] = None
            run.repeating.add(self._reached.id)

    def _rival(self) -> Earlier | None:
        """A standing saga that this block, as a new saga, may be repeating. An aborted saga clears one block."""
        effects, nonce = {effect for effect, _ in self._writes}, self._name.nonce
        own = [saga for saga in self._earlier if saga.is_own]
        redone = [saga for saga in own if not saga.stands]
        for saga in self._earlier:
            if not saga.stands or self._is_accounted_for(saga) or self._is_only_a_report(saga):
                continue
            if not effects or not (saga.writes is None or effects.intersection(saga.writes)):
                continue
            # A child that has sagas of its own is known work, so only a sibling that opened alike can stand in for it.
            if own and not saga.is_own and saga.calls and not self._shared(saga):
                continue
            nearer = (aborted for aborted in redone if self._is_nearer(aborted, saga))
            if not any(self._run.redone.setdefault(aborted.id, nonce) == nonce for aborted in nearer):
                return saga
        return None

    def _is_nearer(self, aborted: Earlier, standing: Earlier) -> bool:
        """Whether the block has made a call as the aborted saga did, where the standing one did not."""
        if self._shared(aborted) > self._shared(standing):
            return True
        # Reads may differ between attempts, if one takes the result of another.
        is_first = self._writes[0].has_digest
        return self._shared(aborted) > 0 and is_first(aborted.first_write) and not is_first(standing.first_write)

    def _may_be_another(self) -> bool:
        return any(
            self._fits(saga) if saga.stands else self._shared(saga) >= min(len(saga.calls), len(self._calls)) > 0
            for saga in self._earlier
            if saga.is_own
        )

    def _shared(self, saga: Earlier) -> int:
        """How many of this block's calls that saga began with."""
        if saga.party != self._party:
            return 0
        pairs = list(zip(saga.calls, self._calls, strict=False))
        return next((count for count, (theirs, ours) in enumerate(pairs) if not ours.has_digest(theirs)), len(pairs))

    def _fits(self, saga: Earlier) -> bool:
        return self._shared(saga) == len(self._calls) and not (self._has_ended and len(saga.calls) > len(self._calls))

    def _is_here(self, saga: Earlier) -> bool:
        return saga.is_own and saga.position == self._name.position

    def _is_only_a_report(self, saga: Earlier) -> bool:
        """What an attempt did about the error that ended it is no work of a block that handles no error."""
        return saga.reports_failure and not self._name.is_handling

    def _is_accounted_for(self, saga: Earlier) -> bool:
        return saga.id in self._run.ours and saga.id not in self._run.repeating

    async def _refuse_while(self, doubted: Callable[[], Earlier | None]) -> None:
        deadline = workflow.time() + PATIENCE
        while saga := doubted():
            is_alone = not saga.is_own or (self._is_in_main and saga.id not in self._run.repeating)
            if is_alone or workflow.time() >= deadline:
                what = self._writes[-1].effect if self._writes else "its call"
                whose = "this workflow" if saga.is_own else "its parent, by another start of a child like this one,"
                raise Diverged(
                    f"saga {self.fresh_id!r}: {what} was not sent. An earlier run of {whose} left saga"
                    f" {saga.id!r} {saga.state}, and this block may be the same work with other arguments. Keep the"
                    " arguments and context of blocks and children the same in every attempt, with no workflow.uuid4()"
                    " or now() in them. If it is other work, give each WorkflowSaga an id that names its work"
                )
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: not doubted(), timeout=deadline - workflow.time())
