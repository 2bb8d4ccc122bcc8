"""Toolsets that run their own tools, such as Pydantic AI's MCP client. Each declared tool is given a function."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pydantic_ai import ModelRetry, RunContext, RunUsage, Tool, ToolFailed, ToolsetTool
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from ...effects import envelopes
from ...effects.declarative import served
from ...effects.toolsets import Source
from .._run import setting

T = TypeVar("T")
Toolset = AbstractToolset[Any]

_results: ContextVar[dict[str, Any] | None] = ContextVar("saga.mcp_results", default=None)  # of our own call, by tool


async def sources(toolset: Toolset, rename: Callable[[str], str]) -> list[Source]:
    """List a toolset's tools. From now on it calls them through their functions, where a turn can take them."""
    server: _Server = getattr(toolset, "_saga_server", None) or _Server(toolset)
    ctx = _no_run()
    try:
        tools = await server.reach(ctx, lambda live: server.own_tools(live, ctx))
    except Exception as error:
        error.add_note(f"as_effects lists the tools of a {type(toolset).__name__} outside any run, so deps is None")
        raise
    return [
        Source(rename(name), server.function(name), it.tool_def.description or "", it.tool_def.parameters_json_schema)
        for name, it in tools.items()
        if it.tool_def.kind != "external"
    ]


@dataclass(kw_only=True)
class _Declared(FunctionToolsetTool[Any]):
    """A server's tool that is called through its function."""


class _Server:
    """One declared toolset, with the copies that runs make of it."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset, self._class = toolset, type(toolset)
        self.tools: dict[str, Tool[Any]] = {}
        self.in_runs: WeakValueDictionary[str | None, Toolset] = WeakValueDictionary()
        self.loop = asyncio.get_running_loop() if getattr(toolset, "is_running", False) else None
        """The one on which it was last used, to which its connection belongs."""
        toolset.__class__ = _routing(self._class, self)

    def function(self, name: str) -> Callable[..., Any]:
        """It takes the run's context only if the call needs that, so that a worker can send it otherwise."""

        async def with_context(_run_context: RunContext[Any], /, **arguments: Any) -> Any:
            async def call(live: Toolset) -> Any:
                tool = (await self.own_tools(live, _run_context))[name]
                return await self._class.call_tool(live, name, arguments, _run_context, tool)

            with setting(_results, results := dict[str, Any]()):
                output = await self.reach(_run_context, call)
            return served.returned(self.tools[name].function, output, results[name]) if name in results else output

        async def without_context(**arguments: Any) -> Any:
            return await with_context(_no_run(), **arguments)

        if name not in self.tools:
            needs_it = _needs_the_context(self._toolset)
            fn: Any = with_context if needs_it else without_context
            fn.__name__ = name
            if _is_mcp(self._toolset):
                served.mark(fn)
            self.tools[name] = Tool.from_schema(fn, name, None, {"type": "object"}, takes_ctx=needs_it)
        return self.tools[name].function

    async def own_tools(self, live: Toolset, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return await self._class.get_tools(live, ctx)

    async def reach(self, ctx: RunContext[Any], use: Callable[[Toolset], Awaitable[T]]) -> T:
        """Use the agent's own connection if its loop is running, and otherwise one that is closed afterwards."""
        live = self.in_runs.get(ctx.run_id) or await self._toolset.for_run(ctx)

        async def entered(toolset: Toolset) -> T:
            async with toolset:
                result = await use(toolset)
            return result

        if not _is_mcp(live) or self.loop is asyncio.get_running_loop():
            return await entered(live)
        if self.loop and self.loop.is_running():
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(entered(live), self.loop))
        return await entered(_with_a_new_connection(live))


def _routing(cls: Any, server: _Server) -> Any:
    """A subclass for one toolset, so that it outlasts `copy` and `dataclasses.replace`, and changes no other."""

    class Routing(cls):  # type: ignore[misc]
        _saga_server = server

        async def for_run(self, ctx: RunContext[Any]) -> Any:
            live = await super().for_run(ctx)
            if type(live) is cls:
                live.__class__ = Routing
            elif not isinstance(live, Routing):
                raise TypeError(
                    f"{cls.__name__} becomes a {type(live).__name__} in each run, so its tools cannot be guarded."
                    " Give as_effects the toolset that its for_run returns"
                )
            return live

        async def __aenter__(self) -> Any:
            server.loop = asyncio.get_running_loop()
            return await super().__aenter__()

        async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
            server.in_runs[ctx.run_id] = self
            tools = dict(await server.own_tools(self, ctx))
            for name in tools.keys() & server.tools.keys():
                common = {field.name: getattr(tools[name], field.name) for field in fields(ToolsetTool)}
                tools[name] = _Declared(**common, call_func=server.tools[name].function_schema.call, is_async=True)
            return tools

        async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
            if isinstance(tool, _Declared):
                return envelopes.output_of(await tool.call_func(tool_args, ctx))
            return await super().call_tool(name, tool_args, ctx, tool)

        async def _call_tool_checked(self, *args: Any, **options: Any) -> Any:
            return await _noted(super()._call_tool_checked, *args, **options)

    Routing.__name__, Routing.__qualname__ = cls.__name__, cls.__qualname__
    return Routing


async def _noted(call: Callable[..., Awaitable[Any]], name: str, *args: Any, **options: Any) -> Any:
    """Keep the server's own result, of which the client's output has only a part."""
    from fastmcp.exceptions import ToolError

    if (results := _results.get()) is None:
        return await call(name, *args, **options)
    try:
        results[name] = await call(name, *args, **options)
    except (ModelRetry, ToolFailed, ToolError) as error:
        if isinstance(error.__cause__, ToolError | None):  # the words are the tool's own, so a user may be told them
            raise error.with_traceback(None) from error.__cause__
        raise
    return results[name]


def _no_run() -> RunContext[Any]:
    return RunContext(deps=None, model=TestModel(), usage=RunUsage())


def _is_mcp(toolset: Toolset) -> bool:
    """The MCP client is an extra of its own, and may not be installed."""
    return "pydantic_ai.mcp" in sys.modules and isinstance(toolset, sys.modules["pydantic_ai.mcp"].MCPToolset)


def _needs_the_context(toolset: Any) -> bool:
    if not _is_mcp(toolset):
        return True
    is_subclassed = type(toolset).__base__ is not sys.modules["pydantic_ai.mcp"].MCPToolset
    return bool(is_subclassed or toolset.process_tool_call or toolset._resolves_per_run)  # noqa: SLF001


def _with_a_new_connection(toolset: Any) -> Toolset:
    """A connection belongs to one event loop, and a server process that is kept alive would be left on this one."""
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    client = toolset.client.new()
    if isinstance(old := client.transport, StdioTransport):
        client.transport = StdioTransport(old.command, old.args, old.env, old.cwd, False, old.log_file)
    kept = ("tool_error_behavior", "process_tool_call", "prefer_tasks")
    made = MCPToolset(client, **{name: getattr(toolset, name) for name in kept})
    vars(made)["_call_tool_checked"] = partial(_noted, made._call_tool_checked)  # noqa: SLF001
    return made
