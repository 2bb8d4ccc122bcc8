"""Writes that were asked for, and failed or were refused without an exception to stop the plan, as a model's do.

Each keeps the saga from committing until a later call of its effect succeeds, or it is excused.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ..effects.values import comparable
from .events import Excused, Refused

if TYPE_CHECKING:
    from .branches import BranchState
    from .state import Op, SagaState


class MissingWrite(NamedTuple):
    since: int  # a call makes up for it if its operation has this number or a later one
    reason: str
    refused: bool = False  # it never became an operation
    branch: BranchState | None = None


class MissingWrites:
    """One saga's missing writes, by effect."""

    def __init__(self) -> None:
        self.blocking: dict[str, MissingWrite] = {}
        self.unexcused: dict[str, list[MissingWrite]] = {}  # those made up for too, as that call may yet be discarded
        self.excused: dict[str, int] = {}  # each with its `since`
        # Digests of valid calls that were refused. Another call lets the plan commit, but only the same one does them.
        self.unsent: dict[str, set[str]] = {}

    def add(self, effect: str, write: MissingWrite) -> None:
        self.blocking[effect] = write
        self.unexcused.setdefault(effect, []).append(write)

    def make_up(self, op: Op) -> None:
        """Clear the missing write, if any, that this confirmed or staged operation makes up for."""
        write = self.blocking.get(op.effect)
        if write and op.n >= write.since:
            del self.blocking[op.effect]
        if unsent := self.unsent.get(op.effect):
            unsent.discard(digest_of(op.args))
            if not unsent:
                del self.unsent[op.effect]


def digest_of(args: Mapping[str, Any]) -> str:
    return hashlib.sha256(comparable(dict(args)).encode(errors="surrogatepass")).hexdigest()[:16]


def refused(saga: SagaState, event: Refused) -> None:
    earlier = saga.missing.blocking.get(event["effect"])
    branch = None if event["branch"] is None else saga.branches[event["branch"]]
    if not _is_discarded(branch):
        write = MissingWrite(len(saga.ops), event["reason"], earlier.refused if earlier else True, branch)
        saga.missing.add(event["effect"], write)
        if request := event.get("request"):
            made = (op for op in saga.ops if op.effect == event["effect"] and op.admitted and not op.void)
            if request not in (digest_of(op.args) for op in made):
                saga.missing.unsent.setdefault(event["effect"], set()).add(request)


def excused(saga: SagaState, event: Excused) -> None:
    saga.missing.unexcused.pop(event["effect"], None)
    if (write := saga.missing.blocking.pop(event["effect"], None)) and not event.get("corrected"):
        saga.missing.excused[event["effect"]] = write.since


def recount(saga: SagaState) -> None:
    """After a branch is discarded: its failed writes are not missing, and its successes make up for no other."""
    saga.missing.blocking = {}
    for effect, writes in saga.missing.unexcused.items():
        if write := next((it for it in reversed(writes) if not _is_discarded(it.branch)), None):
            later = (op for op in saga.ops[write.since :] if op.effect == effect and op.admitted)
            kept = (op for op in later if not op.in_discarded_branch)
            if not any(op.do.state == "confirmed" or op.staged or op.joined for op in kept):
                saga.missing.blocking[effect] = write


def _is_discarded(branch: BranchState | None) -> bool:
    return branch is not None and branch.state == "discarded"
