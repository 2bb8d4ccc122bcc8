"""Writes that were asked for, and failed or were refused without an exception to stop the plan, as a model's do.

Each keeps the saga from committing until a later call corrects it, or it is given up. A call corrects one if it has
the same effect and the same *subject*: the arguments that name its resources or its key, or else its first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..effects.identity import Identity, shortened
from .events import Excused, Refused

if TYPE_CHECKING:
    from .branches import BranchState
    from .state import Op, SagaState


@dataclass(eq=False)
class MissingWrite:
    effect: str  # as it was asked for, which may be misspelt
    since: int  # a call can correct it if its operation has this number or a later one
    reason: str
    branch: BranchState | None
    given: Mapping[str, str]  # a digest of each argument that was valid
    op: Op | None = None  # None if it was refused before it became an operation
    request: str | None = None  # a digest of all its arguments, if they were valid
    meant: Sequence[str] | None = None  # if no effect has its name: those that have a name like it
    title: str | None = None
    call_id: str | None = None
    excused: Literal["given up", "maybe a repeat"] | None = None
    correction: Op | None = None

    @classmethod
    def of(cls, op: Op, since: int) -> MissingWrite:
        reason, given = op.do.reason or "failed", digests_by_name(op.args)
        return cls(op.effect, since, reason, op.branch, given, op, digest_of(op.args), title=op.title)

    def is_for(self, op: Op) -> bool:
        """Whether the operation has the effect that was meant. A name that is like none is known by its arguments."""
        if self.meant is None:
            return op.effect == self.effect
        return op.effect in self.meant if self.meant else bool(self.given) and self._has_its_values(op)

    def asked_for(self, args: Mapping[str, Any]) -> bool:
        """Whether all its arguments were valid, and are these."""
        return self.request is not None and Identity(args).has_digest("", self.request)

    def is_made_by(self, op: Op) -> bool:
        """Whether the operation is this very call, with nothing changed but what was invalid."""
        if not self.is_for(op):
            return False
        if self.request:
            return self.asked_for(op.args)
        shared = self._shared(op)
        return all(shared.values()) if shared else self._has_its_values(op)

    def is_corrected_by(self, op: Op) -> bool:
        """A call that no model made has no subject, and corrects any of its effect."""
        if not self.is_for(op):
            return False
        subject = [same for name, same in self._shared(op).items() if name in op.subject]
        return not op.subject or (bool(subject) and all(subject)) or self.is_made_by(op)

    def _shared(self, op: Op) -> dict[str, bool]:
        return {name: _has(it, self.given[name]) for name, it in op.args.items() if name in self.given}

    def _has_its_values(self, op: Op) -> bool:
        return all(any(_has(it, digest) for it in op.args.values()) for digest in self.given.values())


class MissingWrites:
    """One saga's missing writes."""

    def __init__(self) -> None:
        self.all: list[MissingWrite] = []
        self.blocking: list[MissingWrite] = []  # those that are neither corrected nor excused
        self.by_branch: dict[BranchState | None, list[MissingWrite]] = {}  # those that it has, or has corrected
        self.in_question: list[MissingWrite] = []  # those of the branches that are being discarded

    def note_discard(self, branch: BranchState) -> None:
        self.in_question += self.by_branch.pop(branch, ())

    def correct(self, write: MissingWrite, op: Op | None) -> None:
        write.correction = op
        if op:
            self.by_branch.setdefault(op.branch, []).append(write)

    def add(self, write: MissingWrite) -> None:
        self.by_branch.setdefault(write.branch, []).append(write)
        self.all.append(write)
        self.blocking.append(write)

    def make_up(self, op: Op) -> None:
        """Clear the missing writes that this confirmed or staged operation corrects."""
        if self.blocking:
            for write in self.blocking:
                if op.n >= write.since and write.is_corrected_by(op):
                    self.correct(write, op)
            self.blocking = [it for it in self.blocking if it.correction is None]

    def asked_again(self, op: Op) -> None:
        """A repeat of an earlier call can be the correction of one that was refused since."""
        if self.blocking and _stands(op):
            for write in self.blocking:
                if write.op is None and write.is_made_by(op):
                    write.since = min(write.since, op.n)
            self.make_up(op)


def digest_of(args: Mapping[str, Any]) -> str:
    return shortened(Identity(args).digest(""), 16)


def digests_by_name(args: Mapping[str, Any]) -> dict[str, str]:
    return {name: digest_of({"": value}) for name, value in args.items()}


def _has(value: Any, digest: str) -> bool:
    return Identity({"": value}).has_digest("", digest)


def refused(saga: SagaState, event: Refused) -> None:
    branch = None if event["branch"] is None else saga.branches[event["branch"]]
    given = it if isinstance(it := event.get("given"), dict) else {}  # erasure leaves a mask
    if not _is_discarded(branch):
        write = MissingWrite(event["effect"], len(saga.ops), event["reason"], branch, given)
        write.request, write.meant, write.title = event.get("request"), event.get("meant"), event.get("title")
        write.call_id = event.get("call_id")
        saga.missing.add(write)


def excused(saga: SagaState, event: Excused) -> None:
    writes = [write for write in saga.missing.blocking if write.effect == event["effect"]]
    for write in writes[-1:] if event.get("corrected") else writes:
        write.excused = "maybe a repeat" if event.get("corrected") else "given up"
        saga.missing.blocking.remove(write)


def recount(saga: SagaState, writes: Sequence[MissingWrite] | None = None) -> None:
    """After a branch is discarded, or a call is withdrawn: what is gone is not missing, and corrects nothing."""
    missing, is_uncorrected = saga.missing, False
    for write in dict.fromkeys(missing.all if writes is None else writes):
        if _is_discarded(write.branch):
            for kept in (missing.all, missing.blocking):
                if write in kept:
                    kept.remove(write)
        elif write.correction and not _stands(write.correction):
            later = (op for op in saga.ops[write.since :] if _stands(op))
            missing.correct(write, next(filter(write.is_corrected_by, later), None))
            is_uncorrected |= write.correction is None
    if is_uncorrected:
        missing.blocking = [write for write in missing.all if not (write.excused or write.correction)]


def after_discards(saga: SagaState) -> None:
    writes, saga.missing.in_question = saga.missing.in_question, []
    recount(saga, writes)


def holding_back(saga: SagaState) -> list[MissingWrite]:
    """The missing writes that keep the saga from committing.

    One does not if the whole plan is later calls of its effect, as when the model takes another flight for one that
    is sold out. Nothing then rests on it, unless resources are declared, which show that the calls are unrelated.
    """
    return [write for write in saga.missing.blocking if not _is_replaced(saga, write)]


def _is_replaced(saga: SagaState, write: MissingWrite) -> bool:
    plan = (op for op in reversed(saga.ops) if not (op.read_only or op.void or op.in_discarded_branch))
    last = next(plan, None)
    return last is not None and may_replace(last, write) and all(may_replace(op, write) for op in plan)


def may_replace(op: Op, write: MissingWrite) -> bool:
    """A call that was never sent was not turned down by its service, so the model had no cause to choose another."""
    return write.op is not None and op.n >= write.since and write.is_for(op) and not (op.writes or op.business_key)


def _stands(op: Op) -> bool:
    is_kept = op.admitted and not (op.discarded or op.in_discarded_branch or op.read_only)
    return is_kept and (op.do.state == "confirmed" or op.staged or op.joined is not None)


def _is_discarded(branch: BranchState | None) -> bool:
    return branch is not None and branch.state == "discarded"
