"""Lays a saga's DAG out from left to right, in columns by depth."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean

import networkx

from .._rules.state import Op, SagaState
from .._views import export

MOST = 80  # operations in one drawing
WIDTH, HEIGHT = 172, 56
_ACROSS, _DOWN, _MARGIN = 40, 16, 6
_LANE = 4  # the room that an edge takes as it passes a column


@dataclass(eq=False)
class Node:
    """An operation; or, without one, the point at which edges pass a column."""

    op: Op | None
    column: int
    before: list[Node] = field(default_factory=list)
    flagged: bool = False
    cut_off: bool = False  # something that it comes after is not drawn
    x: float = 0
    y: float = 0

    @property
    def height(self) -> int:
        return HEIGHT if self.op else _LANE

    @property
    def middle(self) -> float:
        return self.y + self.height / 2


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    nodes: list[Node]
    edges: list[tuple[str, bool]]  # each a path, and whether it ends at an operation


def _columns(saga: SagaState) -> list[list[Node]]:
    ops = export.notable(saga, MOST)
    graph: networkx.DiGraph[int] = networkx.DiGraph()
    graph.add_nodes_from(op.n for op in ops)
    graph.add_edges_from((n, op.n) for op in ops for n in op.after if n in graph)
    graph = networkx.transitive_reduction(graph)
    columns: list[list[Node]] = []
    reach: dict[int, list[Node]] = {}  # each operation, and then its passing points in the columns after it
    for op in ops:
        earlier = sorted(graph.predecessors(op.n))
        column = max((reach[n][0].column + 1 for n in earlier), default=0)
        columns += [[]] if column == len(columns) else []
        node = Node(op, column, flagged=export.is_flagged(saga, op), cut_off=any(n not in graph for n in op.after))
        for line in (reach[n] for n in earlier):
            while line[-1].column < column - 1:
                line.append(Node(None, line[-1].column + 1, [line[-1]]))
                columns[line[-1].column].append(line[-1])
            node.before.append(line[column - 1 - line[0].column])
        reach[op.n] = [node]
        columns[column].append(node)
    return columns


def _path(start: Node, end: Node) -> str:
    x, bend = start.x + WIDTH, _ACROSS / 2
    curve = f"M{x:g} {start.middle:g}C{x + bend:g} {start.middle:g} {end.x - bend:g} {end.middle:g}"
    return f"{curve} {end.x - 5:g} {end.middle:g}" + ("h4" if end.op else f"h{WIDTH + 5}")


def draw(saga: SagaState) -> Drawing:
    columns = _columns(saga)
    heights = [sum(node.height + _DOWN for node in column) - _DOWN for column in columns]
    tallest = max(heights, default=0)
    for index, (column, height) in enumerate(zip(columns, heights, strict=True)):
        column.sort(key=lambda node: fmean(it.middle for it in node.before) if node.before else 0)
        # In a tall drawing, what is centred would start out of sight.
        y = _MARGIN + (min(tallest, max(height, 4 * HEIGHT + 3 * _DOWN)) - height) / 2
        for node in column:
            node.x, node.y = _MARGIN + index * (WIDTH + _ACROSS), y
            y += node.height + _DOWN
    nodes = [node for column in columns for node in column]
    return Drawing(
        width=2 * _MARGIN + len(columns) * (WIDTH + _ACROSS) - _ACROSS,
        height=2 * _MARGIN + tallest,
        nodes=sorted((node for node in nodes if node.op), key=lambda node: node.op.n if node.op else 0),
        edges=[(_path(earlier, node), node.op is not None) for node in nodes for earlier in node.before],
    )
