"""Branches: nested scopes that are kept or discarded alone, their locks, and dependencies on discarded work."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from . import evidence, missing_writes
from .events import Branched, BranchEnded, Retraced
from .transitions import OPEN

if TYPE_CHECKING:
    from .state import Op, SagaState


@dataclass(slots=True, eq=False)
class BranchState:
    n: int
    name: str
    parent: BranchState | None
    state: Literal["active", "kept", "discarded"] = "active"  # one that was kept can still be discarded
    retraced: bool = False  # it is discarded, but a replay has given its caller reason to count on it
    cut_short: bool = False  # its block raised, and it is left for a later run to continue; not journaled
    ops: list[Op] = field(default_factory=list)
    children: list[BranchState] = field(default_factory=list)

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else self.name

    @property
    def can_end(self) -> bool:
        """Whether this run may yet keep or discard it."""
        return not self.cut_short and (self.parent is None or self.parent.can_end)

    def within(self, other: BranchState) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))


def branched(saga: SagaState, event: Branched) -> None:
    parent = None if event["parent"] is None else saga.branches[event["parent"]]
    saga.branches.append(branch := BranchState(len(saga.branches), event["name"], parent))
    if parent:
        parent.children.append(branch)


def kept(saga: SagaState, event: BranchEnded) -> None:
    saga.branches[event["branch"]].state = "kept"


def discarded(saga: SagaState, event: BranchEnded) -> None:
    _discard(saga, saga.branches[event["branch"]])
    missing_writes.recount(saga)


def retraced(saga: SagaState, event: Retraced) -> None:
    for branch in saga.branches:
        branch.retraced = branch.n in event["branches"]


def _discard(saga: SagaState, branch: BranchState) -> None:
    branch.state, saga.walk, saga.has_discarded_branches = "discarded", None, True
    for op in branch.ops:
        op.in_discarded_branch = True
        saga.commit_blockers.pop(op, None)
        saga.joins.pop(op, None)
        evidence.call_off(saga, op, f"its branch {branch.name!r} was discarded")
    for child in branch.children:
        _discard(saga, child)


def close(saga: SagaState) -> None:
    """At the commit request: discard branches that never ended, and abort if a kept call used a discarded one."""
    saga.walk = None
    for branch in saga.branches:
        if branch.state == "active":
            _discard(saga, branch)
            missing_writes.recount(saga)
        elif branch.retraced:
            saga.abort_reason = saga.abort_reason or (
                f"its branch {branch.path!r} was discarded, and a run from the top went through it without discarding"
                " it again"
            )
    for user, used in users_of_discarded(saga):
        assert used.branch
        who = "a call that was kept" if user is used else user.effect
        saga.abort_reason = (
            saga.abort_reason or f"{who} used {used.effect}, of the branch {used.branch.path!r}, which was discarded"
        )


def _latest_writes(
    saga: SagaState, branch: BranchState | None, names: Sequence[str], commutes: str | None
) -> Iterator[Op]:
    """For each resource and each other branch, its last write that is under way or in place."""
    for resource in (saga.resources[name] for name in names if name in saga.resources):
        for other, ops in resource.by_branch.items():
            live = (op for op in reversed(ops) if not (op.void or op.staged or op.joined))
            conflicting = (op for op in live if commutes is None or op.commutes != commutes)
            if other is not branch and (op := next(conflicting, None)):
                yield op


def holder(op: Op) -> BranchState | None:
    """The branch that has an operation's locks: they pass to the parent when a branch is kept."""
    branch = op.branch
    while branch and branch.state == "kept":
        branch = branch.parent
    return branch


def awaits_undo(op: Op) -> bool:
    return (
        op.in_discarded_branch
        and not op.void
        and not any(leg.waived for leg in op.legs)
        and (op.undoable or op.state in OPEN)
    )


def in_the_way(
    saga: SagaState, branch: BranchState | None, writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> Op | None:
    """A write that a new call must wait for: a discarded branch's, until undone, or one that a rival has locked."""
    for op in _latest_writes(saga, branch, writes, commutes):
        held_by = holder(op)
        if awaits_undo(op) if op.in_discarded_branch else held_by and not (branch and branch.within(held_by)):
            return op
    return next(filter(awaits_undo, _latest_writes(saga, branch, reads, None)), None)


def built_on(
    saga: SagaState, branch: BranchState | None, writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> set[int]:
    """The writes of other branches that a new call finds in its resources."""
    found = (*_latest_writes(saga, branch, writes, commutes), *_latest_writes(saga, branch, reads, None))
    return {op.n for op in found}


def overtakes_reads(saga: SagaState, write: Op) -> None:
    """A branch's write is being sent, so the reads that are still under way may find it too."""
    if not write.writes:
        return
    for op in (*(leg.op for leg in saga.open if leg.kind == "do"), *saga.awaiting_admission):
        reading = not op.staged and op.branch is not write.branch and not set(op.reads).isdisjoint(write.writes)
        if reading and write.n not in op.built_on:
            op.built_on += (write.n,)


def rivals(one: BranchState | None, other: BranchState | None) -> bool:
    return bool(one and other and not (one.within(other) or other.within(one)))


def lost_update(saga: SagaState, branch: BranchState | None, writes: Sequence[str]) -> str | None:
    """Why a branch must not make a write: a rival has changed the resource since the branch last read it."""
    if not branch:
        return None
    for name in writes:
        theirs = [op for op in _latest_writes(saga, branch, [name], None) if rivals(op.branch, branch)]
        if not theirs:
            continue
        reads = (op for op in reversed(saga.ops) if name in op.reads and not (op.void or op.in_discarded_branch))
        read = next((op for op in reads if op.branch and not rivals(op.branch, branch)), None)
        for write in theirs:
            assert write.branch
            if read and rivals(read.branch, write.branch) and (write.n > read.n or write.do.changed > read.at):
                return (
                    f"It would overwrite {name}, which the branch {write.branch.path!r} changed after {read.effect}"
                    " read it. Read it again"
                )
    return None


def users_of_discarded(saga: SagaState) -> Iterator[tuple[Op, Op]]:
    """Pairs of a kept operation and a discarded one that it used. One that a kept call joined pairs with itself."""
    if not saga.has_discarded_branches:
        return
    known: set[str] = set()
    theirs: dict[str, Op] = {}  # the ids that only a discarded branch's write can have given
    for op in saga.ops:
        given = set(_ids(op.filled or op.args))
        if op.in_discarded_branch:
            known |= given - theirs.keys()
            fresh = set(_ids(op.do.value)) - known - theirs.keys()
            if op.read_only:
                known |= fresh
            else:
                theirs |= dict.fromkeys(fresh, op)
            if any(branch is None or branch.state != "discarded" for branch in op.shared_with):
                yield op, op
        elif not op.void:
            found = (n for n in op.built_on if saga.ops[n].state not in ("failed", "discarded"))
            used = (*(saga.ops[n] for n in (*op.uses, *found)), *(theirs[id] for id in given & theirs.keys()))
            if unwanted := next((it for it in used if it.in_discarded_branch), None):
                yield op, unwanted
            known |= given | set(_ids(op.do.value))
            for id in theirs.keys() & set(_ids(op.do.value)):
                del theirs[id]


def resting_on_discarded(saga: SagaState) -> set[Op]:
    """The kept writes to undo before the discarded work they used. Reads, staged and joined calls need no undo."""
    users = (user for user, used in users_of_discarded(saga) if user is not used)
    return {user for user in users if not (user.read_only or user.staged or user.joined)}


def pinning(saga: SagaState, unwanted: Op) -> Iterator[Op]:
    """The kept writes that block the undo of an operation in a discarded branch."""
    resting, later = resting_on_discarded(saga), {unwanted.n}
    if not resting:
        return
    for op in saga.ops[unwanted.n :]:
        if not later.isdisjoint(op.after):
            later.add(op.n)
            if op in resting:
                yield op


def _ids(value: Any) -> Iterator[str]:
    """The parts of a stored value that look like ids: words with both a digit and a letter."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _ids(item)
    elif isinstance(value, str):
        words = (word.strip(".,:;()\"'") for word in value[:1000].split())
        yield from (word for word in words if any(map(str.isdigit, word)) and any(map(str.isalpha, word)))


def cycle(
    waits: Sequence[tuple[BranchState | None, BranchState]], waiter: BranchState | None, held_by: BranchState
) -> list[BranchState] | None:
    """The deadlock that a new wait would close. A branch cannot end while anything within it waits."""
    paths = [[held_by]]
    for path in paths:
        if waiter and waiter.within(path[-1]):
            return [path[-1], *path]
        onward = {other for it, other in waits if it and it.within(path[-1]) and other.state == "active"}
        paths += [[*path, other] for other in onward.difference(path)]
    return None
