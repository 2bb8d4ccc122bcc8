"""One caller's block, or a branch of it: what it has seen, and which recorded operation a call stands for."""

from __future__ import annotations

import copy
from collections import deque

from .._errors import Diverged
from .._rules.branches import rivals
from .._rules.state import Branch, Op
from .._rules.transitions import OPEN
from ..effects.outcomes import NoSaga
from ..effects.values import comparable
from .ownership import Doomed, Run

Signature = tuple[Branch | None, str, str]


def _signature(op: Op) -> Signature:
    return op.branch, op.effect, comparable(op.args)


class Session:
    """A branch's session is a shallow copy, so it shares all but what `enter` replaces."""

    closed = False  # its own block has ended
    suspend: float | None = None
    commit_within: float | None = None
    branch: Branch | None = None
    outer: Session | None = None
    continues = False  # its branch was recorded by an earlier run
    retraces_a_loser = False  # its calls get the outcomes that they had then, so that the plan can take the same course

    def __init__(self, run: Run, *, from_the_top: bool) -> None:
        self.run = run
        self.replaying = run.saga.decided  # the plan is closed, so calls can only be matched
        self.seen: set[int] = set()  # the latest outcomes given to the caller
        self.peeked: set[int] = set()  # writes of other branches whose results it has read
        self.recorded: dict[Signature, deque[Op]] = {}
        self.unmatched: dict[Op, None] = {}
        self.joinable: dict[Signature, list[Op]] = {}
        self.doubts: dict[Op, None] = {}  # those that a model last heard of as unknown
        self.retraced: set[Branch] = set()  # recorded losers that it has entered again, and not discarded again
        self.unentered = [it for it in run.saga.branches if from_the_top or it.state == "active"]
        self.orphans: list[Signature] = []  # calls of the recorded plan that have no operation left to match
        for op in run.saga.ops:
            if self.orphans:
                self.adopt(op.effect, op.args, op.branch)
            if op.orphaned and from_the_top and not op.again:
                self.orphans.append(_signature(op))
            if op.again and from_the_top:
                continue
            if op.discarded and not (op.withdrawn or (op.lost and op.admitted)):
                continue
            if from_the_top:
                self.recorded.setdefault(_signature(op), deque()).append(op)
                if not (op.read_only or op.lost):
                    self.unmatched[op] = None
            else:
                if not (op.staged or op.do.paused):
                    self.saw(op)
                if op.unresolved or op.state == "staged":
                    self.offer(op)
                if op.unresolved and op.by_model:
                    self.doubts[op] = None

    @property
    def root(self) -> Session:
        """Not stored, since a cycle would leave every finished saga to the garbage collector."""
        return self.outer.root if self.outer else self

    @property
    def ended(self) -> bool:
        return self.root.closed

    def recorded_branch(self, name: str) -> Branch | None:
        return next((it for it in self.unentered if it.name == name and it.parent is self.branch), None)

    def enter(self, branch: Branch) -> Session:
        inner = copy.copy(self)
        inner.branch, inner.outer, inner.seen, inner.peeked = branch, self, set(self.seen), set()
        inner.continues = branch in self.unentered
        if inner.continues:
            self.unentered.remove(branch)
            if branch.state == "lost":
                self.retraced.add(branch)
                inner.replaying = inner.retraces_a_loser = True
        return inner

    def leave(self) -> None:
        """What a branch has seen, the code around it may have seen too."""
        assert self.outer
        self.closed = True
        self.outer.seen |= self.seen

    def discarded(self, branch: Branch) -> None:
        self.retraced.difference_update([it for it in self.retraced if it.within(branch)])

    def check_open(self, consequence: str) -> None:
        run, saga, branch = self.run, self.run.saga, self.branch
        if saga.doom and not saga.decided:
            run.plan()
        if saga.decided:
            if saga.backing_out and not self.ended:
                raise Doomed
            run.check()
            raise NoSaga(f"saga {saga.id!r} is already being settled, so {consequence}")
        if branch and (self.closed or branch.state == "lost"):
            how = "was discarded" if branch.state == "lost" else "has ended"
            raise NoSaga(f"saga {saga.id!r}: its branch {branch.path!r} {how}, so {consequence}")

    def adopt(self, effect: str, args: dict[str, object], branch: Branch | None) -> bool:
        """Whether a new operation takes an orphan's place. It may, ahead of the calls that were made beside it."""
        if found := (key := (branch, effect, comparable(args))) in self.orphans:
            self.orphans.remove(key)
        return found

    def saw(self, op: Op) -> None:
        self.seen.difference_update(op.after)
        self.seen.add(op.n)

    def offer(self, op: Op) -> None:
        """Let identical calls find this operation."""
        twins = self.joinable.setdefault(_signature(op), [])
        if op not in twins:
            twins.append(op)

    def match(self, effect: str, args: dict[str, object], *, by_model: bool) -> Op | None:
        """The operation that this call joins or replays, if any."""
        if not (self.joinable or self.recorded):
            return None
        key = self.branch, effect, comparable(args)
        if twins := self.joinable.get(key):
            twins[:] = [op for op in twins if not (op.discarded or op.lost) and (op.unresolved or _unfinished(op))]
            for op in twins:
                if op.unresolved or by_model:
                    return op
        if queue := self.recorded.get(key):
            self.unmatched.pop(queue[0], None)
            return queue.popleft()
        return None

    def matched(self, op: Op) -> None:
        """A call found its operation in another way than by `match`."""
        if op in self.unmatched:
            del self.unmatched[op]
            self.recorded[_signature(op)].remove(op)

    def check_not_diverged(self, what: str) -> None:
        """Recorded branches may have run side by side, so one can go on before its rivals have caught up."""
        saga, ours = self.run.saga, self.branch if self.continues else None
        missing = (op for op in self.unmatched if not (op.void or op.lost))
        if missed := next((op for op in missing if not rivals(op.branch, ours)), None):
            lapse = f"repeating {missed.effect} ({missed.key}, {missed.state})"
        elif losers := sorted(it.path for it in self.retraced if not rivals(it, ours)):
            lapse = f"discarding the branch {losers[0]!r} again"
        else:
            return
        raise Diverged(
            f"saga {saga.id!r} was run from the top, and came to {what} without {lapse}. Nothing was sent, and the"
            f" saga is still {saga.state}. Repeat the recorded calls with the same arguments, continue with"
            " coordinator.resume(id), or abort it"
        )


def _unfinished(op: Op) -> bool:
    return op.state == "staged" or op.state in OPEN
