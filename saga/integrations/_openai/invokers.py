"""Standing in for a `FunctionTool`'s `on_invoke_tool`, and giving the SDK the turn's reply to a call."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from agents import FunctionTool, ItemHelpers, SpanError, ToolOutputText, UserError
from agents import tool as sdk
from agents.tool import _FailureHandlingFunctionToolInvoker as _SdkInvoker
from agents.tool_context import ToolContext
from agents.util._error_tracing import attach_error_to_current_span
from openai.types.responses import ResponseFunctionToolCall

from ...effects import envelopes
from ...effects.declare import Effect
from .._run import Reply

Invoker = Callable[[ToolContext[Any], str], Awaitable[Any]]
Declared = Effect[..., Any] | Callable[..., Any]
Handler = Callable[[FunctionTool, Invoker, ToolContext[Any], str], Awaitable[Any]]


class Intercept(_SdkInvoker):
    """Calls `handler` in place of `inner`. The SDK still finds the function, and checks arguments for an approval.

    It is either a guard, on a declared tool itself, or a route, on the copy of any tool that a run uses.
    """

    def __init__(self, tool: FunctionTool, inner: Invoker, handler: Handler, guards: Declared | None = None) -> None:
        self.tool, self.inner, self.handler, self.guards = tool, inner, handler, guards

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> Intercept:
        bind = getattr(self.inner, "__agents_bind_function_tool__", None)
        return Intercept(function_tool, bind(function_tool) if bind else self.inner, self.handler, self.guards)

    def _get_wrapped_callable(self) -> object:
        if isinstance(self.inner, _SdkInvoker):
            return self.inner._get_wrapped_callable()
        return sdk._MISSING_FUNCTION_TOOL_WRAPPED_CALLABLE

    def prepare_arguments(self, input: str, tool_name: str) -> Any:
        return self.inner.prepare_arguments(input, tool_name) if isinstance(self.inner, _SdkInvoker) else None

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        return await self.handler(self.tool, self.inner, ctx, input)


@dataclass
class Calling:
    """The model's call of a declared tool. A staged call keeps it, as it keeps any context variable."""

    tool: FunctionTool
    context: ToolContext[Any]
    error_output: Any = None  # what the SDK makes of an MCP read's error, for the model to get as it is


calling: ContextVar[Calling | None] = ContextVar("saga.openai_call", default=None)


def declared_as(tool: FunctionTool) -> Effect[..., Any] | None:
    invoker = tool.on_invoke_tool
    while isinstance(invoker, Intercept) and invoker.guards is None:
        invoker = invoker.inner
    return invoker.guards if isinstance(invoker, Intercept) and isinstance(invoker.guards, Effect) else None


def bare(tool: FunctionTool) -> Invoker:
    """What a tool runs, less our layers and the SDK's, which turns an exception into text."""
    invoker: Any = tool.on_invoke_tool
    while isinstance(invoker, _SdkInvoker):
        invoker = invoker.inner if isinstance(invoker, Intercept) else invoker._invoke_tool_impl
    return cast(Invoker, invoker)


async def invoke(invoker: Invoker, context: ToolContext[Any], arguments: str) -> Any:
    """Call it as the SDK does: one that is annotated with `RunContextWrapper` gets no more than that."""
    holder: Any = SimpleNamespace(on_invoke_tool=invoker)
    return await invoker(cast(Any, sdk._get_function_tool_invoke_context(holder, context)), arguments)


def parsed(arguments: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments.strip() or "{}"), dict):
            return value
    return None


def parameters_of(tool: FunctionTool, arguments: str) -> dict[str, Any] | str:
    """A call's arguments by the names of the function's parameters, as `@function_tool` reads them.

    It follows aliases, takes `**kwargs` as one argument, and ignores the arguments that it does not know.
    """
    if (given := parsed(arguments)) is None or not hasattr(tool, "__wrapped__"):
        return arguments
    schema = inspect.getclosurevars(bare(tool)).nonlocals["schema"]
    named: dict[str, Any] = {}
    for name, field in schema.params_pydantic_model.model_fields.items():
        alias = field.validation_alias
        keys = [alias] if isinstance(alias, str) else getattr(alias, "choices", [name])
        for key in [key for key in keys if isinstance(key, str) and key in given][:1]:
            is_the_rest = schema.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named |= given[key] if is_the_rest and isinstance(given[key], dict) else {name: given[key]}
    return named


def output_of(reply: Reply, call: Calling) -> Any:
    """The tool's own result if it has just run, and otherwise the turn's text."""
    tool = call.tool
    if reply.is_error:
        attach_error_to_current_span(SpanError(message="Error running tool (non-fatal)", data={"tool_name": tool.name}))
        if call.error_output is not None:
            return call.error_output
        return as_text(f"{sdk.default_tool_error_function(call.context, Exception())} {reply.text}", call.context)
    if not reply.ran:
        return as_text(reply.text, call.context)
    try:
        value = sdk._validate_function_tool_output(
            tool_name=tool.name, output=envelopes.output_of(reply.value), output_type_adapter=tool._output_type_adapter
        )
    except UserError:  # it has happened, whatever its result looks like
        return as_text(reply.text, call.context)
    if not reply.remarks:
        return value
    if ItemHelpers._convert_tool_output_as_structured(value) is None:
        return as_text(f"{value}\n{reply.remarks}", call.context)
    return [*(value if isinstance(value, list | tuple) else [value]), ToolOutputText(text=reply.remarks)]


def rendering_of(tool: FunctionTool) -> envelopes.Rendering:
    """The SDK shows a model `str()` of an object, or only the fields of the tool's output schema."""
    schema, adapter = tool.output_json_schema, tool._output_type_adapter
    call = ResponseFunctionToolCall(type="function_call", name=tool.name, call_id="", arguments="{}")

    def rendering(value: Any) -> str | None:
        if value is None or isinstance(value, str) or (adapter is None and _is_json(value)):
            return None
        item = ItemHelpers.tool_call_output_item(call, value, output_json_schema=schema, output_type_adapter=adapter)
        return output if isinstance(output := item["output"], str) else None

    return rendering


def _is_json(value: Any) -> bool:
    seen, parts = set[int](), [value]
    while parts:
        if type(part := parts.pop()) not in (dict, list, tuple):
            if type(part) not in (str, int, float, bool, type(None)):
                return False
        elif id(part) not in seen:
            seen.add(id(part))
            parts += part.values() if isinstance(part, dict) else part
    return True


def as_text(text: str, context: ToolContext[Any]) -> str:
    """Mark it as the SDK marks its own error messages, which need not fit the tool's output schema."""
    setattr(context, sdk._DEFAULT_FAILURE_HANDLED_ATTR, True)
    return text
