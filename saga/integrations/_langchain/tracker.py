"""Keeps the tree of runs. It is a callback handler, registered for every LangChain run in the process."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.pregel import Pregel

from . import guard
from .graphs import Span, caller, here, spans


class Tracker(BaseCallbackHandler):
    run_inline = raise_error = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        is_node = any(tag.startswith("graph:step:") for tag in kwargs.get("tags") or ())
        span = self._start(run_id, kwargs, inputs)
        span.is_node, span.compiled = is_node, caller(Pregel, within=10)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        span = self._start(run_id, kwargs, None)
        span.is_tool, span.call_id = True, kwargs.get("tool_call_id")
        if tool := caller(BaseTool):  # type: ignore[type-abstract]
            try:
                guard.check(tool, span)
            except BaseException:
                del spans[run_id]
                raise

    def _start(self, run_id: UUID, kwargs: Mapping[str, Any], inputs: Any) -> Span:
        parent = spans.get(kwargs.get("parent_run_id")) or here()  # LangSmith may put a run of its own between
        span = spans[run_id] = Span(parent, inputs, var_child_runnable_config.get())
        return span

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        span = spans.get(run_id)
        if span and span.is_node and span.parent and not span.parent.members:
            for member in [it for it in span.around() if it.is_open][:1]:
                member.notice(span.parent, span.inputs, outputs)
        self._end(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, error)

    def _end(self, run_id: UUID, error: BaseException | None) -> None:
        if (span := spans.pop(run_id, None)) is None:
            return
        if isinstance(error, GraphInterrupt) and span.parent:
            span.parent.interrupted = True
        members, span.members = span.members, []
        if not members:
            return
        outer = span.graphs()
        for graph in outer:
            graph.live.discard(span)
        if error is None and span.has_more_to_do():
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
