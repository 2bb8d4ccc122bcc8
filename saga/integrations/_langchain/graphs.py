"""The tree of LangChain runs under way, and the agents' runs that each graph in it has.

A node cannot see the graph around its own, or the end of either. A callback handler can, so one is registered for
every run. By it an agent finds the turn that was handed to it, and a plan is not left behind by a graph that ends.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphInterrupt

T = TypeVar("T")


class Member(Protocol):
    """An agent's run, as its graph knows it."""

    @property
    def is_open(self) -> bool:
        """Its turn has not come to the gate."""

    def check(self, tool: BaseTool) -> None:
        """Raise if a tool that a model has called is about to run unguarded."""

    def notice(self, inputs: Any, outputs: Any) -> None:
        """A node has ended in an agent that has no middleware, and that runs within this one's turn."""

    def left_behind(self, error: Exception | None) -> None:
        """The outermost graph has ended, or one has failed."""


@dataclass(eq=False)
class Span:
    """One run of a graph, a node, a chain or a tool."""

    parent: Span | None
    inputs: Any
    config: Mapping[str, Any] | None  # of the node that started it
    is_node: bool = False
    is_tool: bool = False
    call_id: str | None = None
    members: list[Any] = field(default_factory=list)  # of a graph: its own run, and those of its ended subgraphs
    live: set[Span] = field(default_factory=set)  # of a graph: its subgraphs that have a run and have not ended
    task: Mapping[str, Any] | None = None  # of a graph: the config of one of its nodes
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

    def enrol(self, member: Member, config: Mapping[str, Any]) -> None:
        for graph in (graphs := self.graphs())[:1]:
            graph.members.append(member)
            graph.task = config
            for outer in graphs[1:]:
                outer.live.add(graph)

    def caller(self) -> Any | None:
        """The open run in one of whose tools this is."""
        tools = (span for span in self.outwards() if span.is_tool)
        return next((it for tool in tools for it in tool.around() if it.is_open), None)

    def around(self) -> list[Any]:
        """The runs of the graphs that it is in, and of their ended subgraphs. The nearest and latest is first."""
        return [member for graph in self.graphs() for member in reversed(graph.members)]

    def beside(self) -> list[Any]:
        """The runs of the subgraphs that are running at the same time."""
        return [member for graph in self.graphs() for it in graph.live.copy() for member in it.members]


_spans: dict[UUID | None, Span] = {}


def here() -> Span | None:
    """None if the graph was given a callback manager of the application's own making."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return _spans.get(getattr(callbacks, "parent_run_id", None))


def caller(kind: type[T]) -> T | None:
    """The object of this class whose method led to a callback. LangChain tells handlers only its name."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None


def _has_more_to_do(graph: Span) -> bool:
    """Whether it stopped at an interrupt. A static one raises nothing, and leaves its next node triggered."""
    try:
        channels = (graph.task or {})["configurable"]["__pregel_read"].args[1]
        triggers = [it for name, it in channels.items() if name.startswith(("branch:", "join:", "__pregel_tasks"))]
    except (AttributeError, LookupError):
        return True
    return graph.interrupted or any(trigger.is_available() for trigger in triggers)


class Tracker(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        is_node = any(tag.startswith("graph:step:") for tag in kwargs.get("tags") or ())
        self._start(run_id, kwargs, inputs).is_node = is_node

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        span = self._start(run_id, kwargs, None)
        span.is_tool, span.call_id = True, kwargs.get("tool_call_id")
        if span.call_id and (member := span.caller()) and (tool := caller(BaseTool)):  # type: ignore[type-abstract]
            try:
                member.check(tool)
            except BaseException:
                del _spans[run_id]
                raise

    def _start(self, run_id: UUID, kwargs: Mapping[str, Any], inputs: Any) -> Span:
        parent = _spans.get(kwargs.get("parent_run_id")) or here()  # LangSmith may put a run of its own between
        span = _spans[run_id] = Span(parent, inputs, var_child_runnable_config.get())
        return span

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        span = _spans.get(run_id)
        if span and span.is_node and span.parent and not span.parent.members:
            for member in [it for it in span.around() if it.is_open][:1]:
                member.notice(span.inputs, outputs)
        self._end(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def _end(self, run_id: UUID, error: BaseException | None) -> None:
        if (span := _spans.pop(run_id, None)) is None:
            return
        if isinstance(error, GraphInterrupt) and span.parent:
            span.parent.interrupted = True
        members, span.members = span.members, []
        if not members:
            return
        outer = span.graphs()
        for graph in outer:
            graph.live.discard(span)
        if error is None and _has_more_to_do(span):
            return
        if outer:
            outer[0].members += members
            outer[0].task = outer[0].task or span.config
        failed = error if isinstance(error, Exception) and not isinstance(error, GraphBubbleUp) else None
        if failed or not (error or outer):
            for member in reversed(members):
                if member.is_open:
                    member.left_behind(failed)


_TRACKER = Tracker()
register_configure_hook(ContextVar("saga.langchain.tracker", default=_TRACKER), inheritable=True)
