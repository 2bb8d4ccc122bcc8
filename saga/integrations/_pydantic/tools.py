"""Declaring Pydantic AI's tools and toolsets as effects, and offering an effect as a tool."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Unpack, cast

from pydantic_ai import (
    CombinedToolset,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    PrefixedToolset,
    RenamedToolset,
    RunContext,
    Tool,
    ToolFailed,
    WrapperToolset,
)
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset

from ..._agents import tool_schemas
from ..._internal import contract_of
from ...effects.declare import Effect, EffectOptions
from ...effects.refusals import Refuses
from ...effects.signatures import Function, signature
from ...effects.toolsets import Contracts, Reads, Source, declare, declare_one
from .._listing import Effects, from_server
from .._run import outside, schema_of
from . import servers

Rename = Callable[[str], str]
Tools = Tool[Any] | AbstractToolset[Any] | Callable[..., Any]


def as_effects(
    tools: Tools | Iterable[Tools],
    /,
    *,
    reads: Reads = (),
    refuses: Refuses = None,
    contracts: Contracts = None,
    **options: Any,
) -> Effects:
    """Declare functions, `Tool`s and toolsets as `saga.as_effects` does, under the names that the model sees.

    Give the agent the same tools as before. In async code, await the result if a server has to list its tools.
    """
    found = list(_walk(tools, str))

    def declared(sources: Iterable[Source]) -> list[Effect[..., Any]]:
        made = declare(sources, reads=reads, refuses=refuses, contracts=contracts, **options)
        return [_with_refusals(it) for it in made]

    async def listed() -> list[Effect[..., Any]]:
        sources: list[Source] = []
        for it in found:
            sources += [it] if isinstance(it, Source) else await servers.sources(*it)
        return declared(sources)

    at_hand = [it for it in found if isinstance(it, Source)]
    return Effects(declared(at_hand)) if len(at_hand) == len(found) else from_server(listed)


def as_effect(tool: Tool[Any], /, **options: Unpack[EffectOptions]) -> Effect[..., Any]:
    """Declare a `Tool`'s function as an effect of the same name. A function under `@agent.tool` needs only `effect`."""
    if not isinstance(tool, Tool):
        raise TypeError(f"as_effect takes a Tool, not {tool!r:.80}. For a function, use effect(function, ...)")
    return _with_refusals(declare_one(_source(tool, tool.name), **options))


def _with_refusals(effect: Effect[..., Any]) -> Effect[..., Any]:
    """A read that tells the model of an error is not tried again. From a write, the same errors prove nothing."""
    contract = contract_of(effect)
    if contract.read_only and not contract.registered:
        contract.do.refuses = (*contract.do.refuses, ModelRetry, ToolFailed)
    return effect


def as_tool(effect: Effect[..., Any], /) -> Tool[Any]:
    """A tool for an effect that was declared with `@effect`."""
    return tool_for(schema_of(effect), effect)


@dataclass(eq=False)
class StandIn:
    """The function of a tool that only a turn can serve: an effect's, or with none a control tool's."""

    name: str
    effect: Effect[..., Any] | None

    def __call__(self, /, **_: Any) -> Any:
        outside(self.name, "SagaCapability")


def tool_for(schema: tool_schemas.Tool, effect: Effect[..., Any] | None = None) -> Tool[Any]:
    return Tool.from_schema(StandIn(schema.name, effect), *schema)


def _walk(tools: Any, rename: Rename) -> Iterator[Source | tuple[AbstractToolset[Any], Rename]]:
    """Each tool, or the toolset that must be asked. Filters are not applied: a later run may be offered any tool."""
    match tools:
        case Effect():
            yield Source(tools.name, cast(Any, tools))
        case Tool():
            yield _source(tools, rename(tools.name))
        case FunctionToolset():
            yield from _walk(tools.tools.values(), rename)
        case CombinedToolset():
            yield from _walk(tools.toolsets, rename)
        case PrefixedToolset():
            yield from _walk(tools.wrapped, lambda name: rename(f"{tools.prefix}_{name}"))
        case RenamedToolset():
            new_names = {old: new for new, old in tools.name_map.items()}
            yield from _walk(tools.wrapped, lambda name: rename(new_names.get(name, name)))
        case WrapperToolset():
            yield from _walk(tools.wrapped, rename)
        case ExternalToolset():
            pass  # the agent does not run these
        case DynamicToolset():
            raise TypeError("a dynamic toolset has no tools until a run. Give as_effects the toolsets that it returns")
        case AbstractToolset():
            yield tools, rename
        case Iterable() if not isinstance(tools, str | dict):
            for it in tools:
                yield from _walk(it, rename)
        case _ if callable(tools):
            yield from _walk(Tool(tools), rename)
        case _:
            raise TypeError(f"as_effects takes functions, Tools and toolsets, and {tools!r:.80} is none of them")


def _source(tool: Tool[Any], name: str) -> Source:
    fn: Any = tool.function
    if isinstance(fn, StandIn) and fn.effect:
        return Source(fn.effect.name, cast(Any, fn.effect))
    schema = tool.function_schema
    if tool.takes_ctx:
        _annotate_context(fn)
    only_a_schema = schema.validator.title == "any"  # as from Tool.from_schema
    return Source(name, fn, tool.description or "", schema.json_schema if only_a_schema else None)


def _annotate_context(fn: Callable[..., Any]) -> None:
    """`takes_ctx=True` needs no annotation, and an effect knows an injected parameter only by one."""
    first = next(iter(signature(fn).parameters.values()))
    if first.annotation in (first.empty, Any, "Any", object):
        inner = Function(fn).inner
        (inner if inspect.isroutine(inner) else type(inner).__call__).__annotations__[first.name] = RunContext
