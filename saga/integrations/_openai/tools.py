"""Declaring the SDK's tools as effects, and finding the effect that serves a tool."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast, get_args, get_origin
from weakref import WeakKeyDictionary

from agents import (
    Agent,
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    Handoff,
    ImageGenerationTool,
    ProgrammaticToolCallingTool,
    Tool,
    ToolSearchTool,
    WebSearchTool,
)
from agents.mcp import MCPServer, MCPServerManager
from agents.tool_context import ToolContext

from ..._agents import tool_schemas
from ..._internal import contract_of
from ...effects import declared, toolsets
from ...effects.contract import Contract
from ...effects.declare import Effect
from ...effects.outcomes import NoSaga
from ...effects.toolsets import Reads, Source
from .._listing import Effects, from_server
from .._run import Relayed, Setup, outside, setting
from .._stray import adrive_stray, stray
from . import invokers, mcp, senders
from .invokers import Calling, Declared, Intercept, Invoker, bare, declared_as

# They run at the provider, and change nothing of the application's.
_HARMLESS = (
    *(WebSearchTool, FileSearchTool, CodeInterpreterTool),
    *(ImageGenerationTool, ToolSearchTool, ProgrammaticToolCallingTool),
)
_TOOLS = tuple(get_origin(kind) or kind for kind in get_args(Tool))
# The tool that each effect was declared from, and its server or namespace.
_origins: WeakKeyDictionary[Contract, tuple[Invoker | None, str, object]] = WeakKeyDictionary()
# The output guardrails of the tool that each effect was last seen to serve, for the results that come later.
output_guardrails: WeakKeyDictionary[Contract, list[Any]] = WeakKeyDictionary()


def declare_one(tool: FunctionTool, options: Mapping[str, Any]) -> Effect[..., Any]:
    if not isinstance(tool, FunctionTool):
        raise TypeError(f"as_effect takes a FunctionTool, such as one that @function_tool made, not {tool!r:.80}")
    if tool._is_agent_tool:
        raise TypeError(f"{tool.name} is an agent, which joins the turn. Declare its tools with as_effects([tool])")
    if bare(tool) is _unrouted:
        raise TypeError(f"{tool.name} was made from an effect, so give that effect to the Coordinator")
    return _guarded(tool, toolsets.declare_one(_source(tool, _own_name(tool)), **options))


def declare(given: Any, reads: Reads, options: dict[str, Any]) -> Effects:
    listed = [given] if isinstance(given, Agent | MCPServer | MCPServerManager | FunctionTool) else given
    if not isinstance(listed, Iterable) or isinstance(listed, str | Mapping):
        raise TypeError(f"as_effects takes a list of tools, or an MCP server, not {given!r:.80}")
    listed = list(listed)
    found = list(reachable(listed))
    servers = [it for it in found if isinstance(it, MCPServer)]
    if not servers:
        return Effects(_declare(found, listed, reads, options))

    async def list_and_declare() -> list[Effect[..., Any]]:
        tools = [tool for it in found for tool in (await mcp.tools_of(it) if isinstance(it, MCPServer) else [it])]
        return _declare(tools, listed, reads, options)

    if not mcp.is_in_a_loop() and any(getattr(it, "session", None) for it in servers):
        raise TypeError("an MCP server works only on the loop that connected it, so `await as_effects(...)` there")
    return from_server(list_and_declare)


def reachable(given: Iterable[Any]) -> Iterator[Any]:
    """These tools and servers, and those of every agent that they lead to, once each."""
    seen, stack = dict[int, Any](), list(given)[::-1]
    while stack:
        if id(it := stack.pop()) in seen or it is None:
            continue
        seen[id(it)] = it
        if isinstance(it, Agent):
            stack += [*it.tools, *it.mcp_servers, *it.handoffs][::-1]
        elif isinstance(it, Handoff):
            stack.append(it._agent_ref and it._agent_ref())
        elif isinstance(it, MCPServerManager):
            stack += it.active_servers[::-1]
        else:
            stack.append(getattr(it, "_agent_instance", None))
            yield it


def _declare(tools: list[Any], listed: list[Any], reads: Reads, options: dict[str, Any]) -> list[Effect[..., Any]]:
    patterns = [reads] if isinstance(reads, str) else list(reads or ())
    copies: dict[object, list[Any]] = {}  # several agents may have one tool
    for tool in tools:
        if not _is_passed_over(tool, patterns):
            copies.setdefault(_identity(tool), []).append(tool)
    counts = Counter(_own_name(tool) for tool, *_ in copies.values())
    sources = []
    for tool, *_ in copies.values():
        known = tool if isinstance(tool, Effect) else declared_as(tool)
        if known and (known is tool or bare(tool) is _unrouted or not any(tool is it for it in listed)):
            sources.append(Source(known.name, cast(Any, known)))
        elif counts[_own_name(tool)] == 1:
            sources.append(_source(tool, _own_name(tool)))
        else:
            sources.append(_source(tool, _long_name(tool)))
            patterns += [_long_name(tool)] if _matches([_own_name(tool)], patterns) else []
    names, seen = [it.name for it in sources], [_own_name(it) for it in tools]
    patterns = [it for it in patterns if _matches(names, [it]) or not _matches(seen, [it])]
    effects = toolsets.declare(sources, reads=patterns, **options)
    for group, effect in zip(copies.values(), effects, strict=True):
        for tool in group:
            if isinstance(tool, FunctionTool):
                _guarded(tool, effect)
    return effects


def _matches(names: Iterable[str], patterns: Iterable[Any]) -> bool:
    return any(isinstance(it, str) and fnmatchcase(name, it) for it in patterns for name in names)


def _is_passed_over(tool: Any, patterns: list[str]) -> bool:
    """An agent that is used as a tool is no effect. It joins the turn, and its own tools are."""
    if isinstance(tool, FunctionTool | Effect):
        return isinstance(tool, FunctionTool) and tool._is_agent_tool
    if not isinstance(tool, _TOOLS):
        raise TypeError(f"{tool!r:.80} is not one of the SDK's tools. For plain functions, use saga.as_effects")
    hosted: Any = tool
    if isinstance(tool, _HARMLESS) or _matches([hosted.name], patterns):
        return True
    raise TypeError(
        f"the {type(tool).__name__} {hosted.name!r} may change things, and its calls cannot be guarded. Leave it out of"
        " as_effects to let it run with no guarantee, or name it in reads="
    )


def _identity(tool: Any) -> object:
    if not isinstance(tool, FunctionTool):
        return id(tool)
    return mcp.source_of(tool) or (id(getattr(tool, "__wrapped__", bare(tool))), tool.qualified_name)


def _own_name(tool: Any) -> str:
    """Without a namespace or a server's prefix."""
    return source[1] if isinstance(tool, FunctionTool) and (source := mcp.source_of(tool)) else str(tool.name)


def _long_name(tool: FunctionTool) -> str:
    return f"{source[0].name}.{source[1]}" if (source := mcp.source_of(tool)) else tool.qualified_name


def _home(tool: FunctionTool) -> object:
    return source[0] if (source := mcp.source_of(tool)) else tool._tool_namespace


def _source(tool: FunctionTool, name: str) -> Source:
    options = {} if tool.timeout_seconds is None else {"timeout": tool.timeout_seconds}
    if hasattr(tool, "__wrapped__"):
        return Source(name, tool.__wrapped__, tool.description, options=options)
    if made_from := mcp.source_of(tool):
        fn = (mcp.Link.of(made_from[0]) or mcp.Link(made_from[0])).sender(tool)
    else:
        fn = senders.for_hand_made(tool)
    return Source(name, fn, tool.description, tool.params_json_schema, options=options)


def _guarded(tool: FunctionTool, effect: Effect[..., Any]) -> Effect[..., Any]:
    """Note where an effect came from, and see that its tool goes through a turn in an agent that has no adapter."""
    output_guardrails[contract_of(effect)] = tool.tool_output_guardrails or []
    _note_rendering(contract_of(effect), tool)
    if (source := mcp.source_of(tool)) and (link := mcp.Link.of(source[0])):
        link.effects[source[1]] = effect
        _origins[contract_of(effect)] = None, tool.description, source[0].name
    else:
        _origins[contract_of(effect)] = bare(tool), tool.description, tool._tool_namespace
        _put_guard(tool, effect)
    return effect


def _note_rendering(contract: Contract, tool: FunctionTool) -> None:
    contract.do.function.rendering = invokers.rendering_of(tool)


def _put_guard(tool: FunctionTool, effect: Declared) -> None:
    inner = tool.on_invoke_tool
    if isinstance(inner, Intercept) and inner.guards:
        inner = inner.inner
    tool.on_invoke_tool = Intercept(tool, inner, partial(_guard, effect), effect)


async def _guard(
    effect: Declared, tool: FunctionTool, inner: Invoker, context: ToolContext[Any], arguments: str
) -> Any:
    parameters, call_id = invokers.parameters_of(tool, arguments), getattr(context, "tool_call_id", None)
    if isinstance(parameters, dict) and isinstance(context, ToolContext):  # a wrapper may have added an argument
        parameters = Relayed(parameters, invokers.parameters_of(tool, context.tool_arguments))
    procedure = stray(effect, parameters, call_id, lambda wanted: dict.fromkeys(wanted, context))
    if procedure is None:
        return await invokers.invoke(inner, context, arguments)
    with setting(invokers.calling, call := Calling(tool, context)):
        return invokers.output_of(await adrive_stray(procedure), call)


def guard_the_declared(agent: Agent[Any]) -> None:
    """Guard the tools whose functions were declared with no word to this adapter, as by `effect(fn)`."""
    for tool in reachable([agent]):
        is_bare = isinstance(tool, FunctionTool) and not isinstance(tool.on_invoke_tool, Intercept)
        if is_bare and hasattr(tool, "__wrapped__") and declared.find(tool.__wrapped__):
            _put_guard(tool, tool.__wrapped__)


def tool_for(schema: tool_schemas.Tool, effect: Effect[..., Any] | None = None) -> FunctionTool:
    tool = FunctionTool(*schema, _unrouted, strict_json_schema=False)
    if effect:
        _note_rendering(contract_of(effect), tool)
        _put_guard(tool, effect)
    return tool


async def _unrouted(context: ToolContext[Any], arguments: str) -> None:
    outside(context.tool_name, "SagaRunner")


def route(setup: Setup, tool: FunctionTool) -> str | None:
    """The name of the effect or the control tool that serves a tool, under whatever name it has."""
    if tool._is_agent_tool and tool.name not in setup.contracts:
        return None
    fn, name, home = _function(tool, setup.contracts), _own_name(tool), _home(tool)
    if _long_name(tool) in setup.contracts:
        name = _long_name(tool)
    elif tool.name in setup.contracts:
        name = tool.name
    if name in setup.contracts and home and not declared.serving(setup.contracts, fn):
        its_home = _origins.get(setup.contracts[name], (None, "", None))[2]
        if isinstance(home, MCPServer) and its_home == home.name:
            raise NoSaga(
                f"the tool {tool.name!r} is from another MCP server than the effect {name!r}, and the two servers have"
                " one name. Give the agent the server that as_effects was given, or give each server its own name="
            )
        if its_home not in (None, home):
            name = _long_name(tool)  # a namesake
    effect = setup.route(name, fn)
    if contract := setup.contracts.get(effect or ""):
        if contract.do.function.rendering is None:  # it was declared with no word to this adapter
            _note_rendering(contract, tool)
        if tool.tool_output_guardrails:
            output_guardrails[contract] = tool.tool_output_guardrails
    return effect


def _function(tool: FunctionTool, contracts: Mapping[str, Contract]) -> Callable[..., Any]:
    source = mcp.source_of(tool)
    link = mcp.Link.of(source[0]) if source else None
    effect = (link.effects.get(source[1]) if link and source else None) or declared_as(tool)
    fn: Any = getattr(tool, "__wrapped__", None) or effect or _original_of(tool, contracts) or bare(tool)
    return fn.fn if isinstance(fn, Effect) else cast(Callable[..., Any], fn)


def _original_of(tool: FunctionTool, contracts: Mapping[str, Contract]) -> Any:
    """The function for a hand-made tool that was copied before it was declared. One invoker may serve many tools."""
    invoker = bare(tool)
    for contract in contracts.values():
        declared_with, description, _ = _origins.get(contract, (None, "", None))
        if declared_with == invoker and (description == tool.description or not senders.uses_context(invoker)):
            return contract.do.function.fn
    return None
