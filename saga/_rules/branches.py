"""Branches: nested scopes that are kept or backed out alone, and what it means to have used a loser."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from . import evidence
from .state import Branch, Event, Op, SagaState
from .transitions import OPEN


def branched(saga: SagaState, event: Event) -> None:
    parent = None if event["parent"] is None else saga.branches[event["parent"]]
    saga.branches.append(branch := Branch(len(saga.branches), event["name"], parent))
    if parent:
        parent.children.append(branch)


def kept(saga: SagaState, event: Event) -> None:
    saga.branches[event["branch"]].state = "kept"


def lost(saga: SagaState, event: Event) -> None:
    _lose(saga, saga.branches[event["branch"]])
    _block_again(saga)


def _block_again(saga: SagaState) -> None:
    """A loser's failed write is not missing from the plan, and its success makes up for no other."""
    saga.blocking = {}
    for effect, blocks in saga.blocks.items():
        if block := next((it for it in reversed(blocks) if not (it.branch and it.branch.state == "lost")), None):
            later = (op for op in saga.ops[block.since :] if op.effect == effect and op.admitted and not op.lost)
            if not any(op.do.state == "confirmed" or op.staged or op.joined for op in later):
                saga.blocking[effect] = block


def _lose(saga: SagaState, branch: Branch) -> None:
    branch.state, saga.walk, saga.has_losers = "lost", None, True
    for op in branch.ops:
        op.lost = True
        saga.spoilers.pop(op, None)
        saga.joins.pop(op, None)
        evidence.call_off(saga, op, f"its branch {branch.name!r} was discarded")
    for child in branch.children:
        _lose(saga, child)


def close(saga: SagaState) -> None:
    """The plan is closed. A branch whose block never ended is a loser, and what is kept must not have used one."""
    saga.walk = None
    for branch in saga.branches:
        if branch.state == "active":
            _lose(saga, branch)
            _block_again(saga)
    for user, used in users_of_losers(saga):
        assert used.branch
        who = "a call that was kept" if user is used else user.effect
        saga.doom = saga.doom or f"{who} used {used.effect}, of the branch {used.branch.path!r}, which was discarded"


def _latest_writes(saga: SagaState, branch: Branch | None, names: Sequence[str], commutes: str | None) -> Iterator[Op]:
    """For each resource and each other branch, its last write that is under way or in place."""
    for resource in (saga.resources[name] for name in names if name in saga.resources):
        for other, ops in resource.by_branch.items():
            live = (op for op in reversed(ops) if not (op.void or op.staged or op.joined))
            conflicting = (op for op in live if commutes is None or op.commutes != commutes)
            if other is not branch and (op := next(conflicting, None)):
                yield op


def holder(op: Op) -> Branch | None:
    """The branch that has an operation's locks: they pass to the parent when a branch is kept."""
    branch = op.branch
    while branch and branch.state == "kept":
        branch = branch.parent
    return branch


def on_its_way_out(op: Op) -> bool:
    return op.lost and not op.void and not any(leg.waived for leg in op.legs) and (op.undoable or op.state in OPEN)


def in_the_way(
    saga: SagaState, branch: Branch | None, writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> Op | None:
    """A write that a new call must wait for: a loser's that is not undone yet, or one that a rival branch holds."""
    for op in _latest_writes(saga, branch, writes, commutes):
        held_by = holder(op)
        if on_its_way_out(op) if op.lost else held_by and not (branch and branch.within(held_by)):
            return op
    return next(filter(on_its_way_out, _latest_writes(saga, branch, reads, None)), None)


def built_on(
    saga: SagaState, branch: Branch | None, writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> set[int]:
    """The writes of other branches that a new call finds in its resources."""
    found = (*_latest_writes(saga, branch, writes, commutes), *_latest_writes(saga, branch, reads, None))
    return {op.n for op in found}


def overtakes_reads(saga: SagaState, write: Op) -> None:
    """A branch's write is being sent, so the reads that are still under way may find it too."""
    for op in (*(leg.op for leg in saga.open if leg.kind == "do"), *saga.entering) if write.writes else ():
        reading = not op.staged and op.branch is not write.branch and not set(op.reads).isdisjoint(write.writes)
        if reading and write.n not in op.built_on:
            op.built_on += (write.n,)


def rivals(one: Branch | None, other: Branch | None) -> bool:
    return bool(one and other and not (one.within(other) or other.within(one)))


def lost_update(saga: SagaState, branch: Branch | None, writes: Sequence[str]) -> str | None:
    """Why a branch must not make a write: a rival has changed the resource since the branch last read it."""
    for name in writes if branch else ():
        theirs = [op for op in _latest_writes(saga, branch, [name], None) if rivals(op.branch, branch)]
        reads = (op for op in reversed(saga.ops if theirs else ()) if name in op.reads and not (op.void or op.lost))
        read = next((op for op in reads if op.branch and not rivals(op.branch, branch)), None)
        for write in theirs:
            assert write.branch
            if read and rivals(read.branch, write.branch) and (write.n > read.n or write.do.changed > read.at):
                return (
                    f"It would overwrite {name}, which the branch {write.branch.path!r} changed after {read.effect}"
                    " read it. Read it again"
                )
    return None


def users_of_losers(saga: SagaState) -> Iterator[tuple[Op, Op]]:
    """Each kept operation that used a loser, with that loser. One that a kept call joined is paired with itself."""
    if not saga.has_losers:
        return
    known: set[str] = set()
    theirs: dict[str, Op] = {}  # the ids that only a loser's write can have given
    for op in saga.ops:
        given = set(_ids(op.filled or op.args))
        if op.lost:
            known |= given - theirs.keys()
            fresh = set(_ids(op.do.value)) - known - theirs.keys()
            if op.read_only:
                known |= fresh
            else:
                theirs |= dict.fromkeys(fresh, op)
            if any(branch is None or branch.state != "lost" for branch in op.shared_with):
                yield op, op
        elif not op.void:
            found = (n for n in op.built_on if saga.ops[n].state not in ("failed", "discarded"))
            used = (*(saga.ops[n] for n in (*op.uses, *found)), *(theirs[id] for id in given & theirs.keys()))
            if loser := next((it for it in used if it.lost), None):
                yield op, loser
            known |= given | set(_ids(op.do.value))
            for id in theirs.keys() & set(_ids(op.do.value)):
                del theirs[id]


def resting_on_losers(saga: SagaState) -> set[Op]:
    """The kept writes that must be undone before a loser is. What is read, staged or joined has nothing to undo."""
    users = (user for user, used in users_of_losers(saga) if user is not used)
    return {user for user in users if not (user.read_only or user.staged or user.joined)}


def pinning(saga: SagaState, loser: Op) -> Iterator[Op]:
    """The kept writes that hold up a loser's undo."""
    resting, later = resting_on_losers(saga), {loser.n}
    for op in saga.ops[loser.n :] if resting else ():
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


def cycle(waits: Sequence[tuple[Branch | None, Branch]], waiter: Branch | None, held_by: Branch) -> list[Branch] | None:
    """The deadlock that a new wait would close. A branch cannot end while anything within it waits."""
    paths = [[held_by]]
    for path in paths:
        if waiter and waiter.within(path[-1]):
            return [path[-1], *path]
        onward = {other for it, other in waits if it and it.within(path[-1]) and other.state == "active"}
        paths += [[*path, other] for other in onward.difference(path)]
    return None
