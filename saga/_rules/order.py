"""The dependency DAG: its edges, and the order in which it is released or undone."""

from __future__ import annotations

from collections import ChainMap, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence

from . import branches
from .isolation import UNNAMED
from .state import Leg, Op, Resource, SagaState
from .transitions import LANDED, OPEN

REVERSIBLE, IRREVERSIBLE, CONFIRMS, OPEN_WORLD = range(4)


def _accesses(
    writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> list[tuple[str, tuple[str, str | None]]]:
    accesses: list[tuple[str, tuple[str, str | None]]] = []
    for name in writes:
        accesses.append((name, ("write", commutes)))
    for name in reads:
        if name not in writes:
            accesses.append((name, ("read", None)))
    return accesses


def resource_edges(saga: SagaState, writes: Sequence[str], reads: Sequence[str], commutes: str | None) -> set[int]:
    """The earlier calls on these resources that a new call comes after."""
    after: set[int] = set()
    for name, mode in _accesses(writes, reads, commutes):
        if resource := saga.resources.get(name):
            after.update(resource.previous if resource.shares(mode) else resource.current)
    return after


def staged_on(saga: SagaState, names: Iterable[str], commutes: str | None = None) -> Op | None:
    """A staged write to one of these resources, outside the group `commutes`."""
    for name in names:
        if name in saga.resources:
            for group, ops in saga.resources[name].staged.items():
                if commutes is None or group != commutes:
                    return next(iter(ops))
    return None


def _line_up(resource: Resource, mode: tuple[str, str | None], op: Op) -> list[int]:
    """Add a call to a resource's latest, and return those that it comes after."""
    if not resource.shares(mode):
        resource.previous, resource.current, resource.mode = resource.current, [], mode
    resource.current.append(op.n)
    return resource.previous


def note_access(saga: SagaState, op: Op, writes: Sequence[str], reads: Sequence[str]) -> None:
    if op.branch:
        for name in reads:
            branches.note_read(op, name)
    for name, mode in _accesses(writes, reads, op.commutes):
        resource = saga.resources.get(name) or saga.resources.setdefault(name, Resource())
        if resource.in_place:
            branches.note_finder(op, mode[1], resource)
        if mode[0] == "write":
            resource.writers.append(op)
            resource.lockers.append(op)
            if saga.branches and not op.staged:
                branches.note_write(op, name, resource)
        elif op.read_only:
            resource.readers.append(op)
        if mode[0] == "read" and resource.staged and not op.staged:
            continue  # it sees the state before those writes, so it does not stand between them and later ones
        _line_up(resource, mode, op)
        if mode[0] == "write" and op.staged and op.do.state == "staged":
            resource.staged.setdefault(op.commutes, {})[op] = None


def in_the_way(saga: SagaState, after: Sequence[int], op: Op) -> Op | None:
    """An earlier operation that a call run at once must not be sent ahead of.

    That is an unfinished write to the same resource; and for what cannot be taken back, anything it comes after
    that is unfinished or already blocks the commit.
    """
    if not (saga.open or saga.commit_blockers) and next(iter(saga.awaiting_admission), op) is op:
        return None
    under_way = (leg.op for leg in saga.open if leg.kind == "do")
    unfinished = [other for other in (*under_way, *saga.awaiting_admission) if other.n < op.n]
    for other in unfinished:
        if op.writes and op.conflicts(other):
            return other
    suspects = {other.n: other for other in (*unfinished, *saga.commit_blockers) if other.n < op.n}
    if not (op.irreversible and suspects):
        return None
    earliest, stack, seen = min(suspects), list(after), set(after)
    while stack:
        n = stack.pop()
        if n in suspects:
            return suspects[n]
        fresh = [earlier for earlier in saga.ops[n].after if earlier >= earliest and earlier not in seen]
        seen.update(fresh)
        stack += fresh
    return None


class Walk:
    """Kahn's algorithm, kept up as outcomes arrive, so that a step's cost does not grow with the saga.

    `ready` holds, by class, the legs that have work left and nothing before them. Those that failed move to `stuck`.
    """

    def __init__(self, saga: SagaState, graph: dict[int, list[int]]) -> None:
        self.saga = saga
        self.ready: list[OrderedDict[int, Leg]] = [OrderedDict(), OrderedDict(), OrderedDict(), OrderedDict()]
        self.stuck: dict[int, Leg] = {}
        self._places: dict[int, dict[int, Leg]] = {}  # which of those has each node
        self._waits: dict[int, int] = {}
        self._next: dict[int, list[int]] = {}
        free = []
        for node, before in graph.items():
            self._waits[node] = len(before)
            if not before:
                free.append(node)
            for earlier in before:
                self._next.setdefault(earlier, []).append(node)
        self._enter(free)

    def work(self, node: int) -> Leg | None:
        """What is left to do at a node."""
        raise NotImplementedError

    def rank(self, leg: Leg) -> int:
        return 0

    @property
    def finished(self) -> bool:
        return not self._places

    @property
    def next_class(self) -> int | None:
        for rank, ready in enumerate(self.ready):
            if ready:
                return rank
        return None

    def touch(self, op: Op) -> None:
        for node in (op.n, ~op.n):
            if (bucket := self._places.get(node)) is not None:
                leg = self.work(node)
                if leg is not bucket[node] or self._bucket(leg) is not bucket:
                    del bucket[node], self._places[node]
                    if leg or node in self._next:
                        self._enter([node])

    def ahead(self) -> Iterator[Leg]:
        """The legs not yet sent, in the order in which they would go if each succeeded. It changes nothing."""
        waits = ChainMap({}, self._waits)
        classes = [(iter(ready.items()), deque[tuple[int, Leg]]()) for ready in self.ready]
        while True:
            firsts = (next(now, None) or (later.popleft() if later else None) for now, later in classes)
            if (first := next(filter(None, firsts), None)) is None:
                return
            if first[1].state == "staged":
                yield first[1]
                for node, leg in self._with_work(self._freed_by(first[0], waits), waits):
                    classes[self.rank(leg)][1].append((node, leg))

    def _enter(self, nodes: list[int]) -> None:
        for node, leg in self._with_work(nodes, self._waits):
            self._places[node] = bucket = self._bucket(leg)
            bucket[node] = leg

    def _with_work(self, nodes: list[int], waits: MutableMapping[int, int]) -> list[tuple[int, Leg]]:
        """Of nodes that have nothing before them, those with work. The others are passed, which frees more."""
        found = []
        while nodes:
            node = nodes.pop()
            if leg := self.work(node):
                found.append((node, leg))
            elif node in self._next:
                nodes += self._freed_by(node, waits)
        if len(found) > 1:
            found.sort(key=lambda pair: pair[1].op.n, reverse=self.saga.backing_out)
        return found

    def _freed_by(self, node: int, waits: MutableMapping[int, int]) -> list[int]:
        following = self._next.get(node, ())
        for later in following:
            waits[later] -= 1
        return [later for later in following if not waits[later]]

    def _bucket(self, leg: Leg) -> dict[int, Leg]:
        return self.stuck if leg.state in ("failed", "partial") else self.ready[self.rank(leg)]


def _is_released(op: Op) -> bool:
    """Only a preview can have failed an operation that was never sent, and its caller knows."""
    return op.staged and not (op.discarded or op.joined or op.in_discarded_branch or op.told)


def _release_edges(saga: SagaState) -> dict[int, list[int]]:
    """What each operation comes after in the commit.

    One that was staged, and then discarded or joined, has edges from releases that it will never wait for. Through
    them, all that came after it would wait too. So those edges go, and the releases line up on their resources anew.
    """
    first = saga.deferred[0].n  # the commit has nothing to do for the operations before it
    graph = {op.n: [n for n in op.after if n >= first] for op in saga.ops[first:]}
    released = {op.n: op for op in saga.deferred if _is_released(op)}
    if len(released) == len(saga.deferred) or all(op.n in released for op in saga.deferred if op.staged):
        return graph
    resources: defaultdict[str, Resource] = defaultdict(Resource)
    for op in saga.ops[first:]:
        if op.n in released:
            accesses = _accesses(op.writes, op.reads, op.commutes)
            earlier = [n for name, mode in accesses for n in _line_up(resources[name], mode, op) if n != op.n]
            graph[op.n] = sorted({*graph[op.n], *earlier})
        else:
            graph[op.n] = [n for n in graph[op.n] if n not in released]
    return graph


class ReleaseWalk(Walk):
    """Node `n` is operation n itself, and `~n` is its confirm."""

    together: Sequence[Op] = ()  # those whose releases were last planned side by side, in their order

    def __init__(self, saga: SagaState) -> None:
        graph = _release_edges(saga)
        if saga.holds:
            graph |= {~node: [node, *(~n for n in after)] for node, after in graph.items()}
        super().__init__(saga, graph)

    def work(self, node: int) -> Leg | None:
        op = self.saga.ops[node if node >= 0 else ~node]
        if op.discarded or op.joined or op.in_discarded_branch:
            return None
        if node >= 0:
            leg = op.do if _is_released(op) else None
        else:
            leg = op.leg("confirm") if op.is_hold and op.do.state == "confirmed" else None
        return leg if leg and leg.state != "confirmed" and not leg.waived else None

    def rank(self, leg: Leg) -> int:
        if leg.kind == "confirm":
            return CONFIRMS
        return OPEN_WORLD if leg.op.open_world else IRREVERSIBLE if leg.op.irreversible else REVERSIBLE

    def touch(self, op: Op) -> None:
        if op not in self.together or any(leg.state in ("failed", "partial") for leg in op.legs):
            super().touch(op)

    def catch_up(self) -> None:
        """Pass releases that went side by side in their order, so that what follows does not depend on their speed."""
        ops, self.together = self.together, ()
        for op in ops:
            self.touch(op)

    def side_by_side(self, may_overlap: Callable[[Leg], bool]) -> Iterator[Leg]:
        """The next releases, for as long as they are ready, of one class, and on resources that they do not share."""
        taken: set[str] = set()
        ready = next(filter(None, self.ready))
        for leg in self.ahead():
            op = leg.op
            names = {*op.writes, *op.reads}
            is_ready = ready.get(op.n if leg.kind == "do" else ~op.n) is leg
            if not (is_ready and names_its_resources(op) and taken.isdisjoint(names) and may_overlap(leg)):
                return
            taken |= names
            yield leg


def names_its_resources(op: Op) -> bool:
    """Whether all that it touches is declared and known. One that waited for another's result may touch anything."""
    return bool(op.writes) and not op.named_late and UNNAMED not in op.writes


def _reversed(ops: Sequence[Op]) -> dict[int, list[int]]:
    """For each of some operations, those among them that come directly after it."""
    graph: dict[int, list[int]] = {op.n: [] for op in ops}
    for op in ops:
        for n in op.after:
            if n in graph:
                graph[n].append(op.n)
    return graph


class UndoWalk(Walk):
    """The DAG reversed: an operation is undone once everything that came after it is gone."""

    def __init__(self, saga: SagaState) -> None:
        super().__init__(saga, _reversed(saga.ops))

    def work(self, node: int) -> Leg | None:
        op = self.saga.ops[node]
        if op.discarded or op.joined or op.read_only or op.rolled_back:
            return None
        for leg in (op.do, op.confirm):
            if leg and leg.state in OPEN:
                return None if leg.waived else leg
        if op.do.state not in LANDED or not op.undoable:
            return None
        undo = op.leg("undo")
        return None if undo.state == "confirmed" or undo.waived else undo


class BranchUndoWalk(UndoWalk):
    """Backs out discarded branches. What a kept write rests on stays in place, until that is backed out too.

    Its graph has only the stretch of the saga in which some undo has yet to begin, and is free to.
    """

    def __init__(self, saga: SagaState) -> None:
        self.saga, losers = saga, saga.losers
        users = {op: branches.resting_on(saga, op) for op in losers.unfinished}
        legs = {op: super(BranchUndoWalk, self).work(op.n) for op in users}
        losers.unfinished = {op: None for op in users if legs[op] or users[op]}
        self._users = {user for found in users.values() for user in found}
        self._held_up = set[Op]()  # they wait for a person or for a kept write, or come directly before one that does
        behind = set[int]()
        for op in sorted(losers.unfinished, key=lambda op: op.n, reverse=True):
            if users[op] or legs[op] in saga.flags or op.n in behind:
                self._held_up.add(op)
                behind.update(op.after)
        unsent = (op for op, leg in legs.items() if leg and (leg.kind != "undo" or leg.state == "staged"))
        waiting = [op.n for op in unsent if op not in self._held_up]
        stretch = saga.ops[min(waiting) : max(op.n for op in losers.unfinished) + 1] if waiting else []
        graph = _reversed(list({*stretch, *losers.unfinished, *self._users}))
        for op in losers.unfinished:
            graph[op.n] += [user.n for user in users[op]]
        for user in self._users:
            graph[user.n] = []  # it may have come first, and found the write all the same
        Walk.__init__(self, saga, graph)

    def touch(self, op: Op) -> None:
        if op in self._held_up or op in self._users:
            self.saga.walk = None  # it lacks the edges of what was held up
        else:
            super().touch(op)

    def work(self, node: int) -> Leg | None:
        op = self.saga.ops[node]
        if op.in_discarded_branch:
            return super().work(node)
        return op.do if op in self._users and not op.void else None
