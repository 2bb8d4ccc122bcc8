"""Sending the calls of Pydantic AI's declared tools to a turn, in an agent with the capability or without it."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from pydantic import ValidationError
from pydantic_ai import RunContext, ToolFailed, ToolReturn, ToolsetTool, UserError, WrapperToolset
from pydantic_ai._function_schema import FunctionSchema
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall
from pydantic_ai.toolsets.function import FunctionToolsetTool

from ..._internal import turn_under_way
from ...effects import declared, envelopes
from ...effects.declare import Effect
from .._run import Reply, Setup
from .._stray import adrive_stray, stray, stray_refusal
from . import filters
from .tools import StandIn

Send = Callable[[str, dict[str, Any], RunContext[Any]], Awaitable[Reply]]


@dataclass
class Routes:
    """How the tools of one run are served, by the names that the model sees."""

    setup: Setup
    send: Send

    def __post_init__(self) -> None:
        self.effects: dict[str, str] = {}  # with the control tools
        self.put_in_order: set[str] = set()  # the tools that only we have made sequential

    def is_a_read(self, name: str) -> bool:
        contract = self.setup.contracts.get(self.effects.get(name, ""))
        return bool(contract and contract.read_only)

    def routed(self, name: str, tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
        """Only the function is swapped, so that validation, approvals and other wrappers still apply."""
        fn = _function_of(tool)
        if isinstance(fn, StandIn):
            effect = self.setup.route(fn.name, fn.effect and fn.effect.fn)
        else:
            effect = self.setup.route(name, fn.fn if isinstance(fn, Effect) else fn)
        if effect is None:
            self.effects.pop(name, None)
            return tool
        self.effects[name] = effect

        async def call(arguments: dict[str, Any], ctx: RunContext[Any]) -> Any:
            return _result(await self.send(effect, arguments, ctx))

        tool = _with_call(name, tool, call)
        if self.is_a_read(name) or tool.tool_def.sequential:
            return tool
        self.put_in_order.add(name)  # it then waits for the response's earlier calls, and the later ones for it
        return replace(tool, tool_def=replace(tool.tool_def, sequential=True))


@dataclass
class RoutedToolset(WrapperToolset[Any]):
    routes: Routes

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {name: self.routes.routed(name, tool) for name, tool in (await super().get_tools(ctx)).items()}


def _function_of(tool: Any) -> Any:
    """None for a tool that its toolset runs, or that is routed already."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)


def _with_call(name: str, tool: Any, call: Callable[..., Any]) -> ToolsetTool[Any]:
    if isinstance(tool, FunctionToolsetTool):
        return replace(tool, call_func=call)
    if hasattr(tool, "source_tool"):
        combined: ToolsetTool[Any] = replace(tool, source_tool=_with_call(name, tool.source_tool, call))
        return combined
    raise UserError(
        f"the tool {name!r} has an effect's name, and its toolset is not the one that was declared. Give the agent"
        f" the toolset that as_effects was given, or offer as_tool({name})"
    )


def _result(reply: Reply) -> Any:
    """`ToolFailed` is an error for the model that uses up no retry."""
    if reply.is_error:
        raise ToolFailed(reply.text)
    return _with_remarks(envelopes.output_of(reply.value), reply.remarks) if reply.ran else reply.text


def _with_remarks(value: Any, remarks: str) -> Any:
    if not remarks:
        return value
    if isinstance(value, ToolReturn):
        return replace(value, return_value=_with_remarks(value.return_value, remarks))
    return f"{value}\n{remarks}" if isinstance(value, str) else [*(value if type(value) is list else [value]), remarks]


def unquoted(arguments: str | Mapping[str, Any], error: ValidationError) -> str | dict[str, Any] | None:
    """The arguments with the objects and lists parsed that were invalid as JSON text. None if there are none.

    The error says which, since the fields of a function's only model are not parameters of its effect.
    """
    with suppress(ValueError, RecursionError):
        given = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(given, str):
            return given
        invalid = [it["input"] for it in error.errors() if isinstance(it["input"], str)]
        quoted = {it for it in invalid if it.lstrip().startswith(("{", "["))}
        if isinstance(given, Mapping) and (parsed := _parsed(given, quoted)) != given:
            return json.dumps(parsed) if isinstance(arguments, str) else dict(parsed)
    return None


def _parsed(value: Any, quoted: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {name: _parsed(it, quoted) for name, it in value.items()}
    if isinstance(value, list):
        return [_parsed(it, quoted) for it in value]
    return json.loads(value) if isinstance(value, str) and value in quoted else value


# The framework has no hook for an agent that was not given a capability, so three of its methods are wrapped. They do
# what they did before, unless a tool's function was declared as an effect.

_orders: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()  # by run: its writes go one at a time


def guard_other_agents() -> None:
    run_function, execute = FunctionSchema.call, ToolManager.execute_tool_call
    validate = ToolManager._validate_tool_args  # noqa: SLF001

    @functools.wraps(run_function)
    async def call(self: FunctionSchema, args_dict: dict[str, Any], ctx: RunContext[Any]) -> Any:
        tool = _declared(self.function)
        arguments = filters.relayed(args_dict, ctx) if tool else args_dict
        sending = tool and stray(tool, arguments, ctx.tool_call_id or "", lambda wanted: dict.fromkeys(wanted, ctx))
        if sending is None:
            return await run_function(self, args_dict, ctx)
        async with _orders.setdefault(ctx.run_id, asyncio.Lock()):
            reply = await adrive_stray(sending)
        if filters.has_one(ctx):
            reply, remarks = filters.bare(reply)
            if remarks:
                ctx.enqueue(filters.about(ctx, remarks))
        return _result(reply)

    @functools.wraps(validate)
    async def validate_args(self: ToolManager[Any], call: Any, tool: Any, *args: Any, **options: Any) -> Any:
        try:
            return await validate(self, call, tool, *args, **options)
        except ValidationError as error:
            is_ours = turn_under_way() and _declared(_function_of(tool))
            if not is_ours or (repaired := unquoted(options.get("args_override") or call.args or {}, error)) is None:
                raise
        options["args_override"] = repaired
        return await validate(self, call, tool, *args, **options)

    @functools.wraps(execute)
    async def execute_tool_call(self: ToolManager[Any], validated: ValidatedToolCall[Any], **options: Any) -> Any:
        if not validated.args_valid:
            await _note_invalid(self, validated)
        return await execute(self, validated, **options)

    FunctionSchema.call = call  # type: ignore[method-assign]
    ToolManager._validate_tool_args = validate_args  # type: ignore[method-assign]  # noqa: SLF001
    ToolManager.execute_tool_call = execute_tool_call  # type: ignore[method-assign]


def _declared(fn: Any) -> Any:
    """The effect, or the function that was declared as one that needs a guard."""
    if isinstance(fn, StandIn):
        return fn.effect
    return fn if isinstance(fn, Effect) or declared.name_of(fn) else None


async def _note_invalid(manager: ToolManager[Any], validated: ValidatedToolCall[Any]) -> None:
    """An invalid or misspelt write keeps the plan from being committed without it."""
    tools = {name: _declared(_function_of(tool)) for name, tool in (manager.tools or {}).items()}
    name = validated.call.tool_name
    if any(tools.values()) and (tool := tools.get(name, name)):
        others = [name for name, it in tools.items() if not it]
        if noting := stray_refusal(tool, validated.call.args, others):
            await adrive_stray(noting)
