"""What a user of each system would write. A contestant's `serve(servers)` yields `run(order, steps, item)`."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Servers:
    database: str
    temporal: str


@dataclass(frozen=True)
class Contestant:
    title: str
    files: tuple[str, ...]
    """Its own file, then those that it imports from this folder."""
    imports: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    promises: bool = False
    """A silent anomaly under true declarations fails the benchmark."""

    @property
    def on_temporal(self) -> bool:
        return "temporalio" in self.distributions


_LANGGRAPH = ("langgraph.func", "langgraph.checkpoint.postgres"), ("langgraph",)
_DBOS = ("dbos",), ("dbos",)
_TEMPORAL = ("temporalio.client", "temporalio.worker"), ("temporalio",)
_OURS = ("saga.stores.postgres", "sqlalchemy.dialects.postgresql.psycopg", "alembic.command", "networkx")

CONTESTANTS = {
    "retry-loop": Contestant("Plain retry loop", ("retry_loop",)),
    "undo-list": Contestant("Hand-written undo list", ("undo_list",)),
    "langgraph": Contestant("LangGraph, defaults", ("langgraph_defaults",), *_LANGGRAPH),
    "langgraph-advised": Contestant("LangGraph, as advised", ("langgraph_advised", "careful"), *_LANGGRAPH),
    "dbos": Contestant("DBOS, defaults", ("dbos_defaults",), *_DBOS),
    "dbos-advised": Contestant("DBOS, as advised", ("dbos_advised", "careful"), *_DBOS),
    "temporal": Contestant("Temporal, defaults", ("temporal_defaults", "temporal_worker"), *_TEMPORAL),
    "temporal-advised": Contestant(
        "Temporal, as advised", ("temporal_advised", "temporal_worker", "careful"), *_TEMPORAL
    ),
    "saga": Contestant("staged-saga, nothing declared", ("saga_defaults", "saga_answer"), _OURS),
    "saga-declared": Contestant("staged-saga", ("saga_declared", "saga_effects", "saga_answer"), _OURS, promises=True),
    "saga-temporal": Contestant(
        "staged-saga on Temporal",
        ("saga_temporal", "saga_effects", "saga_answer", "temporal_worker"),
        (*_OURS, "saga.temporal"),
        ("temporalio",),
        promises=True,
    ),
}


def lines(name: str) -> int:
    return sum(count((Path(__file__).parent / f"{file}.py").read_text()) for file in CONTESTANTS[name].files)


def count(source: str) -> int:
    """Lines of code: not blank, and not a comment, a docstring or an import."""
    skipped = {
        number
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for number in range(node.lineno, (node.end_lineno or 0) + 1)
    }
    code = (line.strip() for number, line in enumerate(source.splitlines(), 1) if number not in skipped)
    return sum(bool(line) and not line.startswith("#") for line in code)
