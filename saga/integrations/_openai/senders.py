"""The function of an effect for a tool that has none: a hand-made `FunctionTool`, or a tool of an MCP server."""

from __future__ import annotations

import dis
import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any

from agents import FunctionTool, RunConfig
from agents import tool as sdk
from agents.tool_context import ToolContext

from ...effects.outcomes import Unknown
from .invokers import Invoker, bare, calling, invoke, parsed

Sender = Callable[..., Awaitable[Any]]


def sender(tool: FunctionTool, invoker: Invoker, *, needs_context: bool) -> Sender:
    """A function of the tool's arguments. Only one that does not need its run's context can be sent by a worker."""

    async def send(context: object, arguments: dict[str, Any]) -> Any:
        if not isinstance(context, ToolContext):
            context = call.context if (call := calling.get()) else _outside_a_run(tool)
        is_as_written = parsed(context.tool_arguments) == arguments
        return await invoker(context, context.tool_arguments if is_as_written else json.dumps(arguments))

    async def with_context(_context: ToolContext[Any], /, **arguments: Any) -> Any:
        return await send(_context, arguments)

    async def without(**arguments: Any) -> Any:
        return await send(None, arguments)

    made: Sender = with_context if needs_context else without
    made.__name__ = tool.name
    return made


def _outside_a_run(tool: FunctionTool) -> ToolContext[Any]:
    config = RunConfig(trace_include_sensitive_data=False)
    return ToolContext(None, tool_name=tool.name, tool_call_id="", tool_arguments="{}", run_config=config)


def for_hand_made(tool: FunctionTool) -> Sender:
    invoker = bare(tool)

    async def send(context: ToolContext[Any], arguments: str) -> Any:
        output = await invoke(invoker, context, arguments)
        if sdk._consume_function_tool_default_failure(context):
            raise Unknown("a tool that it wraps raised an error")
        return output

    return sender(tool, send, needs_context=uses_context(invoker))


def uses_context(invoker: Invoker) -> bool:
    """False only if its code plainly never names its first parameter."""
    is_method = inspect.ismethod(invoker)
    code = getattr(invoker, "__code__", None)
    if code is None or code.co_argcount <= is_method or {"locals", "vars"} & {*code.co_names}:
        return True
    name = code.co_varnames[is_method]
    named = (it.argval if isinstance(it.argval, tuple) else (it.argval,) for it in dis.get_instructions(code))
    return any(name in names for names in named)
