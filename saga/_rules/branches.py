"""Branches: nested scopes that are kept or discarded alone, their locks, and dependencies on discarded work."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar

from . import evidence, missing_writes
from .events import Branched, BranchEnded, Retraced
from .transitions import OPEN
from .uses import NUMBER, Uses

if TYPE_CHECKING:
    from .state import Op, Resource, SagaState

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class BranchState:
    n: int
    name: str
    parent: BranchState | None
    state: Literal["active", "kept", "discarded"] = "active"  # one that was kept can still be discarded
    discarded_at: int = 0  # how many operations the saga had then
    cut_short: bool = False  # its block raised, and it is left for a later run to continue; not journaled
    ops: list[Op] = field(default_factory=list)
    children: list[BranchState] = field(default_factory=list)
    locked: set[str] = field(default_factory=set)  # the resources that it is the `holder` of
    reads: dict[str, list[Op]] = field(default_factory=dict)  # by resource: its own calls that read it
    reads_within: dict[str, list[Op]] = field(default_factory=dict)  # likewise, with those of the branches in it

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else self.name

    @property
    def can_end(self) -> bool:
        """Whether this run may yet keep or discard it."""
        return not self.cut_short and (self.parent is None or self.parent.can_end)

    def within(self, other: BranchState) -> bool:
        return self is other or (self.parent is not None and self.parent.within(other))

    def with_descendants(self) -> Iterator[BranchState]:
        yield self
        for child in self.children:
            yield from child.with_descendants()


class Losers:
    """What a saga keeps about its discarded branches, so that one more costs the same after any number of others."""

    def __init__(self, saga: SagaState) -> None:
        self.unfinished: dict[Op, None] = {}  # their operations, until a walk finds that nothing is left to do
        self.locking: dict[Op, None] = {}  # those whose locks `isolation.freed` has yet to give up
        self.retraced: set[BranchState] = set()  # a replay has given its caller reason to count on these
        self.uses = Uses(saga)


def branched(saga: SagaState, event: Branched) -> None:
    parent = None if event["parent"] is None else saga.branches[event["parent"]]
    saga.branches.append(branch := BranchState(len(saga.branches), event["name"], parent))
    saga.branches_by_path.setdefault(branch.path, []).append(branch)
    if parent:
        parent.children.append(branch)


def kept(saga: SagaState, event: BranchEnded) -> None:
    branch = saga.branches[event["branch"]]
    branch.state = "kept"
    heir = _holding(branch)
    for name in branch.locked:
        held = saga.resources[name].held
        writes = held.pop(branch)
        if heir:
            held.setdefault(heir, []).extend(writes)
            heir.locked.add(name)
    branch.locked.clear()


def discarded(saga: SagaState, event: BranchEnded) -> None:
    _discard(saga, saga.branches[event["branch"]])
    missing_writes.after_discards(saga)


def retraced(saga: SagaState, event: Retraced) -> None:
    saga.losers.retraced.update(saga.branches[n] for n in event["branches"])
    saga.losers.retraced.difference_update(saga.branches[n] for n in event.get("again", ()))


def peeked(saga: SagaState, write: Op, numbers: Sequence[int]) -> None:
    """A write is the first of its scope since that read the values of these operations."""
    for n in numbers:
        saga.ops[n].peeked_by += (write,)


def _discard(saga: SagaState, branch: BranchState) -> None:
    if branch.state == "discarded":
        return
    branch.state, branch.discarded_at = "discarded", len(saga.ops)
    saga.walk, saga.has_discarded_branches = None, True
    saga.missing.note_discard(branch)
    for name in branch.locked:
        del saga.resources[name].held[branch]
    branch.locked.clear()
    for op in branch.ops:
        op.in_discarded_branch = True
        saga.losers.unfinished[op] = saga.losers.locking[op] = None
        saga.commit_blockers.pop(op, None)
        saga.joins.pop(op, None)
        evidence.call_off(saga, op, f"its branch {branch.name!r} was discarded")
    for child in branch.children:
        _discard(saga, child)
    for op in reversed(branch.ops):  # later calls look for the last read that is kept, and must not pass all of these
        for name in op.reads:
            _remove(saga.resources[name].readers, op)
        for name in (*op.writes, *op.reads):
            group = op.commutes if name in op.writes else None
            if group in saga.resources[name].finders:
                _remove(saga.resources[name].finders[group], op)
        for read in op.tracked_reads:
            _remove(saga.isolation.reads[read.name], read)


def _remove(items: list[T], item: T) -> None:
    """It is most often the last."""
    if items and items[-1] is item:
        items.pop()
    elif item in items:
        items.remove(item)


def close(saga: SagaState) -> None:
    """At the commit request: discard branches that never ended, and abort if a kept call used a discarded one."""
    saga.walk = None
    for branch in saga.branches:
        if branch.state == "active":
            _discard(saga, branch)
        elif branch in saga.losers.retraced:
            saga.abort_reason = saga.abort_reason or (
                f"its branch {branch.path!r} was discarded, and a run from the top went through it without discarding"
                " it again"
            )
    missing_writes.after_discards(saga)
    if not saga.has_discarded_branches:
        return
    saga.losers.uses = Uses(saga)  # results may have changed since it took them in
    for user, used in users_of_discarded(saga, [op for op in saga.ops if op.in_discarded_branch]):
        assert used.branch
        who = "a call that was kept" if user is used else user.effect
        saga.abort_reason = (
            saga.abort_reason or f"{who} used {used.effect}, of the branch {used.branch.path!r}, which was discarded"
        )
        return


def note_write(op: Op, name: str, resource: Resource) -> None:
    """Index a write that is not staged. One outside any branch matters only if it covers those of branches."""
    if op.branch or (resource.in_place and _covers(op, name)):
        insort(resource.in_place.setdefault(op.commutes, []), op, key=NUMBER)
    if (held_by := holder(op)) and not op.in_discarded_branch:
        resource.held.setdefault(held_by, []).append(op)
        held_by.locked.add(name)


def note_finder(op: Op, group: str | None, resource: Resource) -> None:
    """Writes that commute never cover each other, so `built_on` names each once, and `uses.py` finds who came later."""
    if others := [it for it in resource.in_place if it is not None and it != group]:
        resource.found_before |= dict.fromkeys(others, op.n)
        insort(resource.finders.setdefault(group, []), op, key=NUMBER)


def note_read(op: Op, name: str) -> None:
    if branch := op.branch:
        branch.reads.setdefault(name, []).append(op)
    while branch:
        branch.reads_within.setdefault(name, []).append(op)
        branch = branch.parent


def changed(saga: SagaState, op: Op) -> None:
    """A leg has a new state. Late evidence or a verdict can bring back what had been written off."""
    if op.in_discarded_branch:
        saga.losers.unfinished[op] = saga.losers.locking[op] = None
    op.void_at = (op.void_at or len(saga.ops)) if op.void else None
    if op.written_off and not op.void:
        names, op.written_off = op.written_off, ()
        for name in names:
            insort(saga.resources[name].in_place[op.commutes], op, key=NUMBER)


def _is_in_place(op: Op) -> bool:
    return not (op.void or op.joined)


def _in_place(saga: SagaState, name: str, group: str | None) -> Iterator[Op]:
    """A group's writes to a resource that are under way or in place, last first. It drops the others as it goes."""
    ops = saga.resources[name].in_place.get(group, [])
    for at in reversed(range(len(ops))):
        if _is_in_place(ops[at]):
            yield ops[at]
        else:
            ops.pop(at).written_off += (name,)


def _covers(op: Op, name: str) -> bool:
    """Whether a write waited for every earlier one to this resource, and is built on them."""
    return op.commutes is None and name not in op.late_writes


def _latest_writes(saga: SagaState, name: str, commutes: str | None) -> Iterator[Op]:
    """The writes in place that do not commute with a new call, back to one that covers the rest or was found."""
    if name not in saga.resources:
        return
    covered = -1
    for op in _in_place(saga, name, None):
        yield op
        if _covers(op, name):
            covered = op.n
            break
    resource = saga.resources[name]
    for group in filter(None, resource.in_place.keys() - {commutes}):
        for op in _in_place(saga, name, group):
            if op.n < max(covered, resource.found_before.get(group, -1)):
                break
            yield op


def _holding(branch: BranchState | None) -> BranchState | None:
    while branch and branch.state == "kept":
        branch = branch.parent
    return branch


def holder(op: Op) -> BranchState | None:
    """The branch that has an operation's locks: they pass to the parent when a branch is kept."""
    return _holding(op.branch)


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

    def conflicts(op: Op) -> bool:
        return not op.staged and _is_in_place(op) and (commutes is None or op.commutes != commutes)

    for resource in (saga.resources[name] for name in writes if name in saga.resources):
        for held_by, ops in resource.held.items():
            if not (branch and branch.within(held_by)):
                for op in reversed(ops):
                    if conflicts(op) and not op.in_discarded_branch:
                        return op
    if saga.has_discarded_branches and (writes or reads):
        for op in reversed(saga.losers.unfinished):
            is_shared = any(name in reads or (name in writes and conflicts(op)) for name in op.writes)
            if is_shared and awaits_undo(op) and not (op.staged or op.joined):
                return op
    return None


def built_on(
    saga: SagaState, branch: BranchState | None, writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> set[int]:
    """The writes that a new call finds in its resources: those of other branches, and those that stand for such."""
    accesses = (*((name, commutes) for name in writes), *((name, None) for name in reads))
    found = (op for name, group in accesses for op in _latest_writes(saga, name, group))
    return {op.n for op in found if op.built_on or op.branch not in (None, branch)}


def overtakes_reads(saga: SagaState, write: Op) -> None:
    """A branch's write is being sent, so the reads that are still under way may find it too."""
    if not write.writes:
        return
    for op in (*(leg.op for leg in saga.open if leg.kind == "do"), *saga.awaiting_admission):
        reading = not op.staged and op.branch is not write.branch and not set(op.reads).isdisjoint(write.writes)
        if reading and write.n not in op.built_on:
            op.built_on += (write.n,)
            saga.losers.uses.found_later(op, write)


def rivals(one: BranchState | None, other: BranchState | None) -> bool:
    return bool(one and other and not (one.within(other) or other.within(one)))


def lost_update(saga: SagaState, branch: BranchState | None, writes: Sequence[str]) -> str | None:
    """Why a branch must not make a write: a rival has changed the resource since the branch last read it."""
    if not branch:
        return None
    for name in writes:
        if (read := _last_read(branch, name)) and (write := _missed_by(saga, read, name, branch)):
            assert write.branch
            return (
                f"It would overwrite {name}, which the branch {write.branch.path!r} changed after {read.effect}"
                " read it. Read it again"
            )
    return None


def _last_read(branch: BranchState, name: str) -> Op | None:
    """The last read of a resource that stands, in a branch, within it or in a branch around it."""
    lists, outer = [branch.reads_within.get(name, [])], branch.parent
    while outer:
        lists.append(outer.reads.get(name, []))
        outer = outer.parent
    for ops in lists:
        while ops and (ops[-1].in_discarded_branch or ops[-1].discarded):
            ops.pop()
    lasts = (next((op for op in reversed(ops) if not (op.void or op.in_discarded_branch)), None) for ops in lists)
    return max(filter(None, lasts), key=NUMBER, default=None)


def _missed_by(saga: SagaState, read: Op, name: str, branch: BranchState) -> Op | None:
    """A write in place that a read may not have seen, by a rival both of its branch and of this one."""
    resource, is_clear = saga.resources[name], True
    floor = resource.cleared[1] if resource.cleared and resource.cleared[0] is read else -1
    for group in sorted(resource.in_place, key=lambda it: it is not None):
        for write in _in_place(saga, name, group):
            if write.n <= floor:
                break
            is_later = write.n > read.n or write.do.changed > read.at
            if rivals(read.branch, write.branch):
                if is_later and rivals(write.branch, branch):
                    return write
                is_clear = False
            if not is_later and write.state == "confirmed" and _covers(write, name):
                floor = write.n
                break
    if is_clear:
        resource.cleared = read, len(saga.ops) - 1
    return None


def users_of_discarded(saga: SagaState, unwanted: Sequence[Op]) -> Iterator[tuple[Op, Op]]:
    """Pairs of a kept operation and one of these that it used. One that a kept call joined pairs with itself."""
    for op in unwanted:
        if any(branch is None or branch.state != "discarded" for branch in op.shared_with):
            yield op, op
        yield from ((user, op) for user in saga.losers.uses.of(op))


def resting_on(saga: SagaState, unwanted: Op) -> list[Op]:
    """The kept writes to undo before the discarded work they used. Reads, staged and joined calls need no undo."""
    users = dict.fromkeys(user for user, _ in users_of_discarded(saga, [unwanted]) if user is not unwanted)
    return [user for user in users if not (user.read_only or user.staged or user.joined)]


def pinning(saga: SagaState, unwanted: Op) -> Iterator[Op]:
    """The kept writes that block the undo of an operation in a discarded branch."""
    pinned = {op: users for op in saga.losers.unfinished if op.n >= unwanted.n and (users := resting_on(saga, op))}
    later = {unwanted.n}
    for op in saga.ops[unwanted.n : max(map(NUMBER, pinned), default=-1) + 1]:
        if op is unwanted or not later.isdisjoint(op.after):
            later.add(op.n)
            yield from pinned.get(op, ())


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
