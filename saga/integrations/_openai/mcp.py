"""The tools of a server that the SDK's MCP client is connected to."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, cast
from uuid import uuid4

from agents import FunctionTool
from agents.mcp import MCPServer, MCPUtil
from agents.mcp import util as sdk
from agents.mcp._compat import result_is_error
from agents.run_internal.agent_tool_configuration import _current_run
from agents.tool_context import ToolContext
from mcp.types import CallToolResult, TextContent

from ..._internal import contract_of
from ...effects.declarative import served
from ...effects.declare import Effect
from ...effects.outcomes import NotSent, Rejected
from .._run import setting
from .._stray import adrive_stray, stray
from .invokers import bare, calling
from .senders import Sender, sender

_sent: ContextVar[list[Any] | None] = ContextVar("saga.mcp_sent", default=None)  # for the results of our own calls
_asked: ContextVar[list[Any] | None] = ContextVar("saga.mcp_asked", default=None)  # and for those of a direct one


class ToolError(Exception):
    """An MCP server's reply with `isError`. That does not say whether the tool had an effect."""


class Link:
    """A server with declared tools. It stands in for the server's `call_tool`, to see each result and to guard them."""

    def __init__(self, server: MCPServer) -> None:
        self.server, self._call_tool = server, server.call_tool
        self.effects: dict[str, Effect[..., Any]] = {}  # by the server's names for them
        self._definitions: dict[str, Any] = {}
        self.loop: asyncio.AbstractEventLoop | None = None  # the last on which its session was known to work
        vars(server).update(call_tool=self.call_tool, _saga_link=self)

    @staticmethod
    def of(server: MCPServer) -> Link | None:
        return vars(server).get("_saga_link")

    async def call_tool(self, tool_name: str, arguments: dict[str, Any] | None, *args: Any, **kwargs: Any) -> Any:
        effect = self.effects.get(tool_name)
        if effect and (sent := _sent.get()) is not None:
            with setting(sdk._mcp_invocation_tool, self._binding(tool_name)):
                sent.append(await self._call_tool(tool_name, arguments, *args, **kwargs))
            return sent[-1]
        is_a_models = _current_run.get() is not None and calling.get() is None
        procedure = stray(effect, arguments or {}, uuid4().hex if is_a_models else None) if effect else None
        if procedure is None:
            return await self._call_tool(tool_name, arguments, *args, **kwargs)
        self.loop = asyncio.get_running_loop()
        with setting(_asked, results := list[Any]()):
            reply = await adrive_stray(procedure)
        if reply.ran and results:
            return results[0]
        content = [TextContent(type="text", text=reply.text)]
        return CallToolResult.model_validate({"content": content, "isError": reply.is_error})

    def _binding(self, name: str) -> Any:
        """The client sends a call again after an error, unless the call is bound to its tool's definition."""
        usual = sdk._mcp_invocation_tool.get()
        is_bound = usual and usual.approval_digest
        if is_bound or self._is_read(name) or not getattr(self.server, "max_retry_attempts", 0):
            return usual
        definition = self._definitions[name]
        return sdk._MCPInvocationTool(self.server, definition, sdk._tool_definition_digest(definition))

    def _is_read(self, name: str) -> bool:
        return contract_of(self.effects[name]).read_only

    def sender(self, tool: FunctionTool) -> Sender:
        definition = cast(sdk._MCPToolSource, tool._mcp_server_ref).resolve()[1]
        name, own = definition.name, bare(tool)
        self._definitions[name] = definition

        async def send(context: ToolContext[Any], arguments: str) -> Any:
            call = calling.get()
            call = call if call and source_of(call.tool) == (self.server, name) else None
            invoker = bare(call.tool) if call else own  # the agent's own may be bound to an approval
            with setting(_sent, results := list[Any]()):
                output = await self._on_its_loop(lambda: invoker(context, arguments))
            if (asked := _asked.get()) is not None:
                asked += results
            if not result_is_error(results[-1]):
                return served.returned(made, output, results[-1])
            text = "\n".join(it.text for it in results[-1].content if it.type == "text") or "it reported an error"
            if not self._is_read(name):
                raise ToolError(text)
            if call:
                call.error_output = output
            raise Rejected(text)

        served.mark(made := sender(tool, send, needs_context=self.server.tool_meta_resolver is not None))
        return made

    async def _on_its_loop(self, send: Callable[[], Awaitable[Any]]) -> Any:
        """A worker has a loop of its own, and a session works only on the one that connected it."""
        loop = self.loop
        if not is_connected(self.server) or (loop and not (loop.is_running() or loop.is_closed())):
            raise NotSent("its MCP server is not connected")
        if loop is None or loop.is_closed() or loop is asyncio.get_running_loop():
            return await send()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(cast(Any, send()), loop))


def source_of(tool: FunctionTool) -> tuple[MCPServer, str] | None:
    """The server that a tool was made from, and the server's name for it."""
    server = tool._mcp_server_ref() if tool._mcp_server_ref else None
    return (cast(MCPServer, server), tool._mcp_tool_binding[1]) if server and tool._mcp_tool_binding else None


def is_connected(server: MCPServer) -> bool:
    return getattr(server, "session", True) is not None


async def tools_of(server: MCPServer) -> list[FunctionTool]:
    """All that a server may offer to an agent. One that is not connected yet is connected for as long as it takes."""
    connected = is_connected(server)
    if not connected:
        await server.connect()  # type: ignore[no-untyped-call]
    try:
        if callable(getattr(server, "tool_filter", None)):  # it needs a run to ask about
            client: Any = server
            listed = await client._list_tools(await client._session_for_request(), None, None, apply_filter=False)
        else:
            listed = await server.list_tools()
    finally:
        if not connected:
            await server.cleanup()  # type: ignore[no-untyped-call]
    link = Link.of(server) or Link(server)
    link.loop = asyncio.get_running_loop() if connected else None
    return [MCPUtil.to_function_tool(tool, server, convert_schemas_to_strict=False) for tool in listed]


def is_in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
