"""The tree of LangChain runs under way, and the agents' runs that each graph in it has.

A node cannot see the graph around its own, or the end of either. By this tree an agent finds the turn that was handed
to it, a tool finds the turn that it is called in, and a plan is not left behind by a graph that ends.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

if TYPE_CHECKING:
    from .._run import Filters
    from .arrivals import Ungated
    from .run import Run

T = TypeVar("T")

SLOT = "saga_run"  # the key of the state that holds a run
_TRIGGERS = ("branch:", "join:", "__pregel_tasks")


@dataclass(eq=False)
class Span:
    """One run of a graph, a node, a chain or a tool."""

    parent: Span | None
    inputs: Any
    config: Mapping[str, Any] | None  # of the node that started it
    is_node: bool = False
    is_tool: bool = False
    call_id: str | None = None
    members: list[Run] = field(default_factory=list)  # of a graph: its own run, and those of its ended subgraphs
    live: set[Span] = field(default_factory=set)  # of a graph: its subgraphs that have a run and have not ended
    task: Mapping[str, Any] | None = None  # of a graph: the config of one of its nodes
    response: Ungated | None = None  # of a graph with no run: the last that its model gave
    compiled: Any = None  # of a graph
    filters: Filters | None = None  # of a graph, once they have been looked for
    interrupted: bool = False
    forgotten: set[str] | None = None  # of the outermost graph: the calls of an earlier attempt at this request

    def outwards(self) -> Iterator[Span]:
        span: Span | None = self
        while span:
            yield span
            span = span.parent

    def graphs(self) -> list[Span]:
        """Those that it is in, innermost first."""
        return [span.parent for span in self.outwards() if span.is_node and span.parent]

    def node_input(self) -> Any:
        return next((span.inputs for span in self.outwards() if span.is_node), None)

    def enrol(self, member: Run, config: Mapping[str, Any]) -> None:
        for graph in (graphs := self.graphs())[:1]:
            graph.members.append(member)
            graph.task = config
            for outer in graphs[1:]:
                outer.live.add(graph)

    def caller(self) -> Run | None:
        """The open run in one of whose tools this is."""
        tools = (span for span in self.outwards() if span.is_tool)
        return next((it for tool in tools for it in tool.around() if it.is_open), None)

    def around(self) -> list[Run]:
        """The runs of the graphs that it is in, and of their ended subgraphs. The nearest and latest is first."""
        return [member for graph in self.graphs() for member in reversed(graph.members)]

    def beside(self) -> list[Run]:
        """The runs of the subgraphs that are running at the same time."""
        return [member for graph in self.graphs() for it in graph.live.copy() for member in it.members]

    def is_gated(self) -> bool:
        """Whether a graph that it is in has our state, though its run may not have begun."""
        return any(SLOT in (_channels(span.config) or ()) for span in self.outwards())

    def has_more_to_do(self) -> bool:
        """Whether a graph stopped at an interrupt. A static one raises nothing, and leaves its next node triggered."""
        if self.interrupted or (channels := _channels(self.task)) is None:
            return True
        return any(it.is_available() for name, it in channels.items() if name.startswith(_TRIGGERS))


def _channels(config: Any) -> Mapping[str, Any] | None:
    """Those of the graph whose node has this config. `ToolNode` finds them in the same way."""
    with suppress(AttributeError, LookupError, TypeError):
        channels: Mapping[str, Any] = config["configurable"]["__pregel_read"].args[1]
        return channels
    return None


spans: dict[UUID | None, Span] = {}


def here() -> Span | None:
    """The run that the caller is in. None outside any, and in one that began before the adapter was imported."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return spans.get(getattr(callbacks, "parent_run_id", None))


def caller(kind: type[T], within: int = 1000) -> T | None:
    """The object of this class whose method led to a callback. LangChain tells handlers only its name."""
    frame = inspect.currentframe()
    while frame and (within := within - 1):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None
