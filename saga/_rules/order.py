"""The dependency DAG: its edges, and the order in which it is released or undone."""

from __future__ import annotations

from collections import ChainMap, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, MutableMapping, Sequence

from .branches import resting_on_discarded
from .state import Leg, Op, Resource, SagaState
from .transitions import LANDED, OPEN

REVERSIBLE, IRREVERSIBLE, CONFIRMS, OPEN_WORLD = range(4)


def _accesses(
    writes: Sequence[str], reads: Sequence[str], commutes: str | None
) -> list[tuple[str, tuple[str, str | None]]]:
    written = [(name, ("write", commutes)) for name in writes]
    return [*written, *((name, ("read", None)) for name in reads if name not in writes)]


def resource_edges(saga: SagaState, writes: Sequence[str], reads: Sequence[str], commutes: str | None) -> set[int]:
    """The earlier calls on these resources that a new call comes after."""
    after: set[int] = set()
    for name, mode in _accesses(writes, reads, commutes):
        if resource := saga.resources.get(name):
            after.update(resource.previous if resource.shares(mode) else resource.current)
    return after


def staged_on(saga: SagaState, names: Iterable[str], commutes: str | None = None) -> Op | None:
    """A staged write to one of these resources, outside the group `commutes`."""
    groups = (group for name in names if name in saga.resources for group in saga.resources[name].staged.items())
    return next((next(iter(ops)) for group, ops in groups if commutes is None or group != commutes), None)


def _line_up(resource: Resource, mode: tuple[str, str | None], op: Op) -> list[int]:
    """Add a call to a resource's latest, and return those that it comes after."""
    if not resource.shares(mode):
        resource.previous, resource.current, resource.mode = resource.current, [], mode
    resource.current.append(op.n)
    return resource.previous


def note_access(saga: SagaState, op: Op, writes: Sequence[str], reads: Sequence[str]) -> None:
    for name, mode in _accesses(writes, reads, op.commutes):
        resource = saga.resources.setdefault(name, Resource())
        if mode[0] == "write":
            resource.writers.append(op)
            if op.branch:
                resource.by_branch.setdefault(op.branch, []).append(op)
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
        self.ready: list[OrderedDict[int, Leg]] = [OrderedDict() for _ in range(4)]
        self.stuck: dict[int, Leg] = {}
        self._waits = {node: len(before) for node, before in graph.items()}
        self._next: dict[int, list[int]] = {}
        for node, before in graph.items():
            for earlier in before:
                self._next.setdefault(earlier, []).append(node)
        self._enter([node for node, count in self._waits.items() if not count])

    def work(self, node: int) -> Leg | None:
        """What is left to do at a node."""
        raise NotImplementedError

    def rank(self, leg: Leg) -> int:
        return 0

    @property
    def finished(self) -> bool:
        return not (self.stuck or any(self.ready))

    def touch(self, op: Op) -> None:
        for node in (op.n, ~op.n):
            for bucket in (*self.ready, self.stuck):
                if node in bucket:
                    leg = self.work(node)
                    if leg is not bucket[node] or self._bucket(leg) is not bucket:
                        del bucket[node]
                        self._enter([node])
                    break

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
            self._bucket(leg)[node] = leg

    def _with_work(self, nodes: list[int], waits: MutableMapping[int, int]) -> list[tuple[int, Leg]]:
        """Of nodes that have nothing before them, those with work. The others are passed, which frees more."""
        found = []
        while nodes:
            node = nodes.pop()
            if leg := self.work(node):
                found.append((node, leg))
            else:
                nodes += self._freed_by(node, waits)
        return sorted(found, key=lambda pair: pair[1].op.n, reverse=self.saga.backing_out)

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
    graph = {op.n: op.after for op in saga.ops}
    released = {op.n: op for op in saga.deferred if _is_released(op)}
    if all(op.n in released for op in saga.deferred if op.staged):
        return graph
    resources: defaultdict[str, Resource] = defaultdict(Resource)
    for op in saga.ops:
        if op.n in released:
            accesses = _accesses(op.writes, op.reads, op.commutes)
            earlier = [n for name, mode in accesses for n in _line_up(resources[name], mode, op) if n != op.n]
            graph[op.n] = sorted({*op.after, *earlier})
        else:
            graph[op.n] = [n for n in op.after if n not in released]
    return graph


class ReleaseWalk(Walk):
    """Node `n` is operation n itself, and `~n` is its confirm."""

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


class UndoWalk(Walk):
    """The DAG reversed: an operation is undone once everything that came after it is gone."""

    def __init__(self, saga: SagaState) -> None:
        graph: dict[int, list[int]] = {op.n: [] for op in saga.ops}
        for op in saga.ops:
            for n in op.after:
                graph[n].append(op.n)
        super().__init__(saga, graph)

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
    """Backs out discarded branches. What a kept write rests on stays in place, until that is backed out too."""

    def __init__(self, saga: SagaState) -> None:
        self._users = resting_on_discarded(saga)
        super().__init__(saga)

    def work(self, node: int) -> Leg | None:
        op = self.saga.ops[node]
        return super().work(node) if op.in_discarded_branch else op.do if op in self._users else None
