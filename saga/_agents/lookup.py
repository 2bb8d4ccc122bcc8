"""Finds the few writes of a chat that a model's call must be compared with, however many its turn has made."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from .._engine.core.execution import Execution
from .._engine.session.requests import Request
from .._rules.state import Op
from ..effects.identity import Identity, Index
from .known_sagas import KnownSagas

Write = tuple[Execution, Op]


class Call:
    """Equal to another that has its effect and the same arguments."""

    def __init__(self, request: Request) -> None:
        self.effect, self.args, self.identity = request.contract.name, request.args, Identity(request.args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.effect == other.effect and self.identity.matches(other.identity)


class CallIds:
    """The calls that have had each of a model's ids."""

    def __init__(self) -> None:
        self._last: dict[str, Call] = {}
        self._before: dict[tuple[str, str], Index[int]] = {}  # by id and effect

    def unless_reused(self, call: Call, id: str | None) -> str | None:
        """A model that comes back to a call under an id that it has since given to another means no replay by it."""
        if id is None:
            return None
        last, self._last[id] = self._last.get(id), call
        if last is None or last == call:
            return id
        index = self._before.setdefault((id, last.effect), Index())
        index.add(len(index.items), last.args)
        same = self._before.get((id, call.effect), Index()).matching(call.identity)
        return id if next(same, None) is None else None


class Given(dict[str, str]):
    """By key: how each write stood when it was put before the model. `changes` has each key and what it had before."""

    def __init__(self) -> None:
        self.changes: list[tuple[str, str | None]] = []

    def __setitem__(self, key: str, said: str) -> None:
        self.changes.append((key, self.get(key)))
        super().__setitem__(key, said)

    def forget(self, key: str) -> None:
        self.changes.append((key, self.pop(key, None)))

    def since(self, count: int) -> list[tuple[str, str]]:
        """What is new or different since there were so many changes."""
        before = dict(reversed(self.changes[count:]))
        return [(key, said) for key in before if (said := self.get(key)) and said != before[key]]


class Lookup:
    """It follows the turn's sagas as they grow. It starts again when they are read anew, or `basis` changes.

    `matters` says whether a write could bear on a call with other arguments. It is asked again only while it says yes,
    when the model is told of the write, and when the write's saga is no longer the current one.
    """

    def __init__(self, sagas: KnownSagas, given: Given) -> None:
        self._sagas, self._given = sagas, given
        self._basis: Hashable = None
        self._start_again()

    def _start_again(self) -> None:
        self._by_arguments: dict[str, Index[Op]] = {}  # by effect
        self._by_key: dict[str, Write] = {}
        self._watched: dict[Op, Execution] = {}
        self._rank: dict[Execution, tuple[bool, int]] = {}  # this turn's come first
        self._current: Execution | None = None
        self._ours = self._ops = 0  # how many of this turn's sagas, and of the current one's operations, it has seen
        self._changes = len(self._given.changes)
        self.aborted: list[Execution] = []  # those of this turn, other than the current one

    def follow(self, current: Execution, basis: Hashable, matters: Callable[[Execution, Op], bool]) -> None:
        sagas = self._sagas
        if self._basis != (sagas.version, basis):
            self._basis = sagas.version, basis
            self._start_again()
            for execution in (*sagas.earlier, *sagas.around):
                self._rank[execution] = True, len(self._rank)
                self._add(execution, execution.saga.ops)
        if current is not self._current:
            closed = [self._current] if self._current else []
            for execution in sagas.ours[self._ours :]:
                self._rank[execution] = False, len(self._rank)
                closed += [] if execution is current else [execution]
            for execution in closed:
                self._add(execution, execution.saga.ops)
                self.aborted += [execution] if execution.saga.backing_out else []
            self._rank.setdefault(current, (False, len(self._rank)))
            self._current, self._ours, self._ops = current, len(sagas.ours), 0
        changes = self._given.changes[self._changes :]
        self._changes += len(changes)
        for key, _ in changes:
            if write := self._by_key.get(key):
                self._add(write[0], [write[1]])
        new = current.saga.ops[self._ops :]
        self._ops += len(new)
        self._add(current, new)
        self._watched = {op: it for op, it in self._watched.items() if not op.withdrawn and matters(it, op)}

    def _add(self, execution: Execution, ops: list[Op]) -> None:
        for op in ops:
            if not (op.read_only or op.withdrawn):
                if op.effect not in self._by_arguments:
                    self._by_arguments[op.effect] = Index()
                self._by_arguments[op.effect].add(op, op.args)
                self._by_key[op.key], self._watched[op] = (execution, op), execution

    def is_ours(self, execution: Execution) -> bool:
        return not self._rank[execution][0]

    def identical(self, effect: str, identity: Identity) -> list[Write]:
        """Of the current saga's that are confirmed, and known to be, one stands for all that are exactly like it."""
        if (index := self._by_arguments.get(effect)) is None:
            return []
        found, known = [], None
        for op in list(index.matching(identity)):
            write = self._by_key[op.key]
            is_told = op not in self._watched and op.state == self._given.get(op.key) == "confirmed"
            if is_told and write[0] is self._current:
                if known and known.args == op.args:
                    index.remove(op)
                    continue
                known = op
            if not op.withdrawn:
                found.append(write)
        return found

    def candidates(self, effect: str, identical: list[Write]) -> list[Write]:
        """The identical writes, and the others of the effect that matter. They are in the order of their sagas."""
        if not (identical or self._watched):
            return []
        found = {op: it for op, it in self._watched.items() if op.effect == effect}
        found.update((op, it) for it, op in identical)
        return sorted(((it, op) for op, it in found.items()), key=lambda write: (self._rank[write[0]], write[1].n))
