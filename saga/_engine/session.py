"""One caller's block: what it has seen, and which recorded operation a call stands for."""

from __future__ import annotations

from collections import deque

from .._errors import Diverged
from .._rules.state import Op
from .._rules.transitions import OPEN
from ..effects.values import comparable
from .ownership import Run

Signature = tuple[str, str]


def signature(effect: str, args: dict[str, object]) -> Signature:
    return effect, comparable(args)


class Session:
    ended = False
    suspend: float | None = None
    commit_within: float | None = None

    def __init__(self, run: Run, *, from_the_top: bool) -> None:
        self.run = run
        self.replaying = run.saga.decided  # the plan is closed, so calls can only be matched
        self.seen: set[int] = set()  # the latest outcomes given to the caller
        self.recorded: dict[Signature, deque[Op]] = {}
        self.unmatched: dict[Op, None] = {}
        self.joinable: dict[Signature, list[Op]] = {}
        self.doubts: dict[Op, None] = {}  # those that a model last heard of as unknown
        self.orphans: list[Signature] = []  # calls of the recorded plan that have no operation left to match
        for op in run.saga.ops:
            if self.orphans:
                self.adopt(op.effect, op.args)
            if op.orphaned and from_the_top:
                self.orphans.append(signature(op.effect, op.args))
            if op.discarded and not op.withdrawn:
                continue
            if from_the_top:
                self.recorded.setdefault(signature(op.effect, op.args), deque()).append(op)
                if not op.read_only:
                    self.unmatched[op] = None
            else:
                if not op.staged:
                    self.saw(op)
                if op.unresolved or op.state == "staged":
                    self.offer(op)
                if op.unresolved and op.by_model:
                    self.doubts[op] = None

    def saw(self, op: Op) -> None:
        self.seen.difference_update(op.after)
        self.seen.add(op.n)

    def offer(self, op: Op) -> None:
        """Let identical calls find this operation."""
        twins = self.joinable.setdefault(signature(op.effect, op.args), [])
        if op not in twins:
            twins.append(op)

    def match(self, effect: str, args: dict[str, object], *, by_model: bool) -> Op | None:
        """The operation that this call joins or replays, if any."""
        if not (self.joinable or self.recorded):
            return None
        key = signature(effect, args)
        if twins := self.joinable.get(key):
            twins[:] = [op for op in twins if not op.discarded and (op.unresolved or _unfinished(op))]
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
            self.recorded[signature(op.effect, op.args)].remove(op)

    def adopt(self, effect: str, args: dict[str, object]) -> bool:
        """Whether a new operation takes an orphan's place. It may, ahead of the calls that were made beside it."""
        if found := (key := signature(effect, args)) in self.orphans:
            self.orphans.remove(key)
        return found

    def check_not_diverged(self, what: str, *, is_write: bool = True) -> None:
        saga = self.run.saga
        missed = next((op for op in self.unmatched if not op.void), None) if is_write else None
        if missed:
            raise Diverged(
                f"saga {saga.id!r} was run from the top, and came to {what} without repeating {missed.effect}"
                f" ({missed.key}, {missed.state}). Nothing was sent, and the saga is still {saga.state}. Repeat the"
                " recorded calls with the same arguments, continue with coordinator.resume(id), or abort it"
            )


def _unfinished(op: Op) -> bool:
    return op.state == "staged" or op.state in OPEN
