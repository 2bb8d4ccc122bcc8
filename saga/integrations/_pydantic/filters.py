"""An application's filters on tool results, which never see a result that comes later, as feedback or news.

They cannot be run again for it, since they may count, log or approve the call. So such a result is left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.capabilities import Hooks

from .._run import Relayed, Reply, aside

_HOOKS = ("after_tool_execute", "wrap_tool_execute")
_OURS = __name__.partition("._pydantic")[0]


def has_one(ctx: RunContext[Any]) -> bool:
    capabilities: list[Any] = []
    if ctx.root_capability:
        ctx.root_capability.apply(capabilities.append)
    for capability in (it for outer in capabilities for it in _within(outer)):
        is_hooks = isinstance(capability, Hooks)
        if any(_overrides(capability, name) or (is_hooks and capability._get(name)) for name in _HOOKS):  # noqa: SLF001
            return True
    return any(_overrides(it, "call_tool") for it in _within(ctx.tool_manager and ctx.tool_manager.toolset, True))


def _within(outer: Any, wrappers_only: bool = False) -> Iterator[Any]:
    """A capability or a toolset, and those that it holds. A toolset that runs its own tools wraps none of ours."""
    held = [getattr(outer, "wrapped", None), getattr(outer, "_toolset", None), *getattr(outer, "toolsets", ())]
    inner = [it for it in held if it is not None]
    is_of_functions = isinstance(getattr(outer, "tools", None), dict) and not hasattr(outer, "_saga_server")
    if inner or is_of_functions or not wrappers_only:
        yield outer
    for it in inner:
        yield from _within(it, wrappers_only)


def _overrides(holder: Any, method: str) -> bool:
    """Whether the method is the application's, or a library's."""
    module = getattr(getattr(holder, method, None), "__module__", _OURS)
    return not f"{module}.".startswith(("pydantic_ai.", f"{_OURS}."))


def relayed(arguments: dict[str, Any], ctx: RunContext[Any]) -> Relayed:
    """With what the model asked for, since a wrapper or a hook may have added an argument that it must not learn."""
    responses = (it for it in reversed(ctx.messages) if isinstance(it, ModelResponse))
    calls = (call for it in responses for call in it.tool_calls if call.tool_call_id == ctx.tool_call_id)
    asked = next((call.args or {} for call in calls), None)
    return Relayed(arguments, asked, ["unknown"] if has_one(ctx) else [])


def about(ctx: RunContext[Any], remarks: str) -> str:
    return aside(f"About your call of {ctx.tool_name}: {remarks}")


def bare(reply: Reply) -> tuple[Reply, str]:
    """A result in the form that a filter was written for, and what the model must then be told apart from it."""
    if reply.is_error or not reply.remarks:
        return reply, ""
    if reply.value is None and not reply.ran:  # the journal has only its text
        return reply._replace(text=reply.remarks), ""
    return reply._replace(ran=True, remarks=""), reply.remarks
