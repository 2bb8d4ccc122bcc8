"""One caller's block, or a branch of it: what it has seen, and which recorded operation a call stands for."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile

from ..._errors import Diverged
from ..._rules.branches import BranchState, rivals
from ..._rules.state import Op
from ..._rules.transitions import OPEN
from ...effects.identity import Identity, Index
from ...effects.outcomes import NoSaga, printable
from ..core.execution import Execution, SagaAborting

IF_A_RETRY = (
    "If this is a retry, repeat the recorded calls, or read what happened in coordinator.receipt(id): under any other"
    " id they would happen twice. Only a different request needs another saga, under an id that names its work"
)


class Calls:
    """Operations, found by a call that has their branch, effect and arguments."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[BranchState | None, str], Index[Op]] = {}
        self._by_task: dict[str | None, dict[Op, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._indexes)

    def __iter__(self) -> Iterator[Op]:
        return (op for index in self._indexes.values() for op in index.items)

    def add(self, op: Op) -> None:
        if (index := self._indexes.get((op.branch, op.effect))) is None:
            index = self._indexes[op.branch, op.effect] = Index()
        index.add(op, op.args)
        if op.task:
            self._by_task.setdefault(op.task, {})[op] = None

    def remove(self, op: Op) -> None:
        index = self._indexes[op.branch, op.effect]
        index.remove(op)
        self._by_task.get(op.task, {}).pop(op, None)
        if not index.items:
            del self._indexes[op.branch, op.effect]

    def clear(self) -> None:
        self._indexes.clear()
        self._by_task.clear()

    def matching(self, branch: BranchState | None, effect: str, args: Mapping[str, object]) -> Iterator[Op]:
        index = self._indexes.get((branch, effect))
        return index.matching(Identity(args)) if index else iter(())

    def take(
        self, branch: BranchState | None, effect: str, args: Mapping[str, object], task: str | None = None
    ) -> Op | None:
        """Remove and return the first that matches. Of identical calls by several tasks, each task gets its own."""
        if (index := self._indexes.get((branch, effect))) is None:
            return None
        identity = Identity(args)
        own = (op for op in self._by_task.get(task, ()) if op in index.items and index.items[op].matches(identity))
        if found := next(own, None) or next(index.matching(identity), None):
            self.remove(found)
        return found


class Session:
    """A branch's session is a shallow copy, so it shares every attribute but those that `enter` replaces."""

    closed = False  # its own block has ended
    suspend: float | None = None
    commit_within: float | None = None
    branch: BranchState | None = None
    outer: Session | None = None
    inherited: frozenset[int] = frozenset()  # what the code around its branch had seen when that began
    continues = False  # its branch was recorded by an earlier run
    # It replays a discarded branch. Its calls get their original outcomes, so that the plan takes the same course.
    replays_discarded = False

    def __init__(self, execution: Execution, *, from_the_top: bool) -> None:
        self.execution = execution
        self.replaying = execution.saga.decided  # the plan is closed, so calls can only be matched
        self.seen: set[int] = set()  # the latest outcomes given to the caller
        self.peeked: set[int] = set()  # writes of other branches whose results it has read since its last write
        self.recorded = Calls()
        self.unmatched: dict[Op, None] = {}
        self.joinable = Calls()
        self.doubts: dict[Op, None] = {}  # operations that a model was last told are unknown
        # Discarded branches that it has replayed, or the run that it resumes had, and not yet discarded again.
        self.retraced: set[BranchState] = set()
        self.unjournaled: set[BranchState] = set()  # those of which the journal may say otherwise
        self.unentered: dict[tuple[BranchState | None, str], deque[BranchState]] = {}  # by parent and name
        if execution.saga.branches:
            self._find_branches(from_the_top)
        self.orphans = Calls()  # recorded calls that were discarded unsent when their caller died
        for op in execution.saga.ops:
            if self.orphans:
                self.adopt(op.effect, op.args, op.branch)
            if op.orphaned and from_the_top and not op.again:
                self.orphans.add(op)
            if op.again and from_the_top:
                continue
            if op.discarded and not (op.withdrawn or (op.in_discarded_branch and op.admitted)):
                continue
            if from_the_top:
                self.recorded.add(op)
                if not (op.read_only or op.in_discarded_branch):
                    self.unmatched[op] = None
            else:
                has_outcome = not op.staged or (op.joined and op.state != "staged")
                if has_outcome and not op.do.paused:
                    self.saw(op)
                if op.unresolved or op.state == "staged":
                    self.offer(op)
                if op.unresolved and op.by_model:
                    self.doubts[op] = None

    def _find_branches(self, from_the_top: bool) -> None:
        saga = self.execution.saga
        (self.unjournaled if from_the_top or self.replaying else self.retraced).update(saga.losers.retraced)
        for branch in saga.branches:
            if from_the_top or branch.state == "active":
                self.unentered.setdefault((branch.parent, branch.name), deque()).append(branch)

    @property
    def root(self) -> Session:
        """Not stored, since a cycle would leave every finished saga to the garbage collector."""
        return self.outer.root if self.outer else self

    @property
    def ended(self) -> bool:
        return self.outer.ended if self.outer else self.closed

    def recorded_branch(self, name: str) -> BranchState | None:
        return next(iter(self.unentered.get((self.branch, name), ())), None)

    def has_yet_to_enter(self, branch: BranchState) -> bool:
        namesakes = self.unentered.get((branch.parent, branch.name))
        return bool(namesakes and namesakes[0].n <= branch.n and branch in namesakes)

    def enter(self, branch: BranchState) -> Session:
        inner = copy.copy(self)
        inner.branch, inner.outer, inner.peeked = branch, self, set()
        inner.seen, inner.inherited = set(self.seen), frozenset(self.seen)
        inner.continues = self.has_yet_to_enter(branch)
        if inner.continues:
            self.unentered[branch.parent, branch.name].popleft()
            if branch.state == "discarded":
                self.retraced.add(branch)
                self.unjournaled.add(branch)
                inner.replaying = inner.replays_discarded = True
        return inner

    def leave(self) -> None:
        """What a branch has seen, the code around it may have seen too. That stands for all that it came after."""
        assert self.outer
        self.closed = True
        self.outer.seen -= self.inherited - self.seen
        self.outer.seen |= self.seen - self.inherited

    def discarded(self, branch: BranchState) -> None:
        if self.retraced:
            again = self.retraced.intersection(branch.with_descendants())
            self.retraced -= again
            self.unjournaled |= again

    def new_peeks(self) -> set[int]:
        """For a new write: the values that it is the first write of its scope to follow, and that may yet be lost."""
        ops = self.execution.saga.ops
        self.peeked = {
            n
            for n in self.peeked
            if not (ops[n].in_discarded_branch or any(it.branch is self.branch for it in ops[n].peeked_by))
        }
        self.seen |= self.peeked
        return self.peeked

    def check_open(self, consequence: str) -> None:
        execution, saga, branch = self.execution, self.execution.saga, self.branch
        if saga.abort_reason and not saga.decided:
            execution.plan()
        if saga.decided:
            if saga.backing_out and not self.ended:
                raise SagaAborting
            execution.check()
            raise NoSaga(f"saga {saga.id!r} is already being settled, so {consequence}")
        if branch and (self.closed or branch.state == "discarded"):
            how = "was discarded" if branch.state == "discarded" else "has ended"
            raise NoSaga(f"saga {saga.id!r}: its branch {branch.path!r} {how}, so {consequence}")

    def adopt(self, effect: str, args: dict[str, object], branch: BranchState | None) -> bool:
        """Whether a new operation replaces an orphan. If so, it may precede the calls that were concurrent with it."""
        return self.orphans.take(branch, effect, args) is not None

    def saw(self, op: Op) -> None:
        self.seen.difference_update(op.after)
        self.seen.add(op.n)

    def offer(self, op: Op) -> None:
        """Let identical calls find this operation."""
        self.joinable.add(op)

    def match(
        self,
        effect: str,
        args: dict[str, object],
        *,
        by_model: bool,
        is_apart: Callable[[Op], bool] = lambda op: False,
        task: str | None = None,
    ) -> Op | None:
        """The operation that this call joins or replays, if any. Only code can mean two calls that are `is_apart`."""
        if not (self.joinable or self.recorded):
            return None
        for op in list(self.joinable.matching(self.branch, effect, args)):
            if op.discarded or op.in_discarded_branch or not (op.unresolved or _unfinished(op)):
                self.joinable.remove(op)
            elif (op.unresolved or not self.is_overtaken(op)) if by_model else (op.unresolved and not is_apart(op)):
                return op
        if recorded := self.recorded.take(self.branch, effect, args, task):
            self.unmatched.pop(recorded, None)
        return recorded

    def nearest(self, effect: str, args: dict[str, object]) -> str:
        """For a message: how a call differs from the next recorded one of its effect."""
        recorded = next((op for op in self.recorded if op.effect == effect and op.branch is self.branch), None)
        names = Identity(recorded.args).differences(Identity(args)) if recorded else []
        return f" (the recorded one differs in {printable(', '.join(names)[:200])})" if names else ""

    def is_overtaken(self, op: Op) -> bool:
        """Whether another write is staged after this one. A repeat is then a change of mind, and must come last."""
        later = takewhile(lambda it: it is not op, reversed(self.execution.saga.deferred))
        return op.state == "staged" and any(it.state == "staged" for it in later)

    def matched(self, op: Op) -> None:
        """Mark an operation as matched, when a call found it other than through `match`."""
        if op in self.unmatched:
            del self.unmatched[op]
            self.recorded.remove(op)

    def check_not_diverged(self, what: str) -> None:
        """Raise if a recorded call or discard was skipped. Rival branches are exempt: they may have been concurrent."""
        saga, ours = self.execution.saga, self.branch if self.continues else None
        missing = (op for op in self.unmatched if not (op.void or op.in_discarded_branch))
        if missed := next((op for op in missing if not rivals(op.branch, ours)), None):
            skipped = f"repeating {missed.effect} ({missed.key}, {missed.state})"
        elif unwanted := sorted(it.path for it in self.retraced if not rivals(it, ours)):
            skipped = f"discarding the branch {unwanted[0]!r} again"
        else:
            return
        raise Diverged(
            f"saga {saga.id!r} was run from the top, and came to {what} without {skipped}. Nothing was sent, and the"
            f" saga is still {saga.state}. Repeat the recorded calls with the same arguments, continue with"
            " coordinator.resume(id), or abort it. Under any other id, what it has done would happen twice"
        )


def _unfinished(op: Op) -> bool:
    return op.state == "staged" or op.state in OPEN
