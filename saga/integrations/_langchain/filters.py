"""Finds what an agent has that could filter a tool's result, which news, feedback and replays would bypass.

LangChain does not show a middleware the others, so they are read from the compiled graph. `PIIMiddleware` is applied.
An application's own hook is not, since it may do more than filter: check a right, count a call, or pause.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from langchain.agents.middleware import AgentMiddleware, PIIDetectionError, PIIMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.prebuilt import ToolNode

from .._run import Filters
from .graphs import Span

_FACTORY = "langchain.agents.factory"
_HOOKS = {"before_model", "wrap_model_call", "wrap_tool_call"}  # those that a result passes on its way to the model
_HARMLESS = """
    context_editing human_in_the_loop model_call_limit model_fallback model_refusal model_retry model_router
    provider_tool_search summarization todo tool_emulator tool_error tool_retry tool_search tool_selection
"""
_NO_FILTER = {"saga.integrations.langchain", *(f"langchain.agents.middleware.{it}" for it in _HARMLESS.split())}
_UNKNOWN: Filters = {"unknown": lambda words: None}


def of_agent(span: Span | None) -> Filters:
    """Those of the graph that the span is in."""
    graphs = span.graphs() if span else []
    return _of(graphs[0]) if graphs else _UNKNOWN


def on_the_way(span: Span | None) -> set[str]:
    """The names of those between a tool and the outermost agent that has a turn."""
    graphs = span.graphs() if span else []
    while len(graphs) > 1 and not graphs[-1].members:
        graphs.pop()
    return {name for graph in graphs for name in _of(graph)} if graphs else {*_UNKNOWN}


def _of(graph: Span) -> Filters:
    if graph.filters is None:
        graph.filters = _UNKNOWN if graph.compiled is None else _among(_hooks(graph.compiled))
    return graph.filters


def _among(hooks: Iterator[Any]) -> Filters:
    found: dict[str, Callable[[str], str | None]] = {}
    for hook in hooks:
        if not inspect.ismethod(hook) or not isinstance(owner := hook.__self__, AgentMiddleware):
            return _UNKNOWN
        if isinstance(owner, PIIMiddleware) and hook.__module__ == PIIMiddleware.__module__:
            if owner.apply_to_tool_results:
                found[owner.name] = functools.partial(_without_pii, owner)
        elif hook.__module__ not in _NO_FILTER and not hook.__qualname__.startswith("dynamic_prompt."):
            return _UNKNOWN
    return found


def _hooks(compiled: Any) -> Iterator[Any]:
    for name, node in compiled.nodes.items():
        bound = node.bound
        functions = [getattr(bound, "func", None), getattr(bound, "afunc", None)]
        if isinstance(bound, ToolNode):
            for wrapper in filter(None, (bound._wrap_tool_call, bound._awrap_tool_call)):  # noqa: SLF001
                yield from _parts(wrapper, set())
        elif name.rpartition(".")[2] in _HOOKS or _is_the_factorys(functions[0]):
            for function in filter(None, functions):
                yield from _parts(function, set())


def _parts(function: Any, seen: set[int]) -> Iterator[Any]:
    """The hooks that `create_agent` has composed into a function, or else that function."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if _module_of(function).startswith("langsmith.") and hasattr(function, "__wrapped__"):
        yield from _parts(function.__wrapped__, seen)
    elif _is_the_factorys(function):
        for value in map(_content, function.__closure__ or ()):
            if inspect.isroutine(value):
                yield from _parts(value, seen)
    elif getattr(function, "__module__", None) != AgentMiddleware.__module__ or not _is_inherited(function):
        yield function


def _is_inherited(hook: Any) -> bool:
    """Of the sync and async forms of a hook, a middleware may have only one."""
    return getattr(hook, "__qualname__", "").startswith("AgentMiddleware.")


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it was never assigned
        return None


def _module_of(function: Any) -> str:
    """Where its code is. A wrapper has the `__module__` of what it wraps."""
    return function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""


def _is_the_factorys(function: Any) -> bool:
    return _module_of(function) == _FACTORY


def _without_pii(middleware: Any, words: str) -> str | None:
    messages = [AIMessage(""), ToolMessage(words, tool_call_id="")]
    try:
        update = middleware.before_model({"messages": messages}, None) or {}
    except PIIDetectionError:
        return None
    return str(update.get("messages", messages)[-1].content)
