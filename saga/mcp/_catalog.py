"""Connecting to a file's servers, choosing each tool's contract, and checking it against what the server offers."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._internal import contract_of
from ..effects.declare import Effect
from ..effects.names import literal
from ..effects.outcomes import NotSent
from . import _config, _effects, _templates
from ._config import ConfigError, instead, place
from ._format import META_KEY, Config, Contract, Step
from ._upstream import MARKS, Json, Upstream

HANDLE = "saga_handle"
PLAN_TOOLS = ("saga_begin", "saga_commit", "saga_abort", "saga_status")


@dataclass(frozen=True)
class Entry:
    upstream: Upstream
    tool: Json
    contract: Contract
    effect: Effect[..., Json]

    @property
    def summary(self) -> str:
        contract, declared = self.contract, contract_of(self.effect)
        when = "read-only" if contract.read_only else "waits for the commit" if declared.waits_for_commit else "at once"
        terms = ("open_world", "idempotent", "undo", "confirm", "probe", "verify", "approval", "hidden")
        return ", ".join([when, *(term for term in terms if getattr(contract, term))])


@dataclass(frozen=True)
class Catalog:
    upstreams: list[Upstream]
    entries: dict[str, Entry]

    @property
    def context(self) -> Json:
        """For each saga that writes: which servers it is for."""
        return {MARKS: sorted({mark for upstream in self.upstreams for mark in upstream.marks})}


@asynccontextmanager
async def connected(config: Config, source: Path) -> AsyncIterator[list[Upstream]]:
    upstreams = [
        Upstream(name, *_config.launchable(name, server, source), _config.marks(server, source))
        for name, server in config.servers.items()
    ]
    try:
        outcomes = await asyncio.gather(*(upstream.connect() for upstream in upstreams), return_exceptions=True)
        for upstream, outcome in zip(upstreams, outcomes, strict=True):
            if isinstance(outcome, NotSent):
                command = upstream.server.command
                fix = "Check its command, args and env" if command else "Check its url and headers"
                if command and " " in command and not shutil.which(command):
                    fix = "The command is the program alone. Give each of its arguments apart, in args"
                raise ConfigError(source, f"{place('servers', upstream.name)}: {outcome}. {fix}")
        yield upstreams
    finally:
        await asyncio.gather(*(upstream.close() for upstream in upstreams))


@asynccontextmanager
async def opened(config: Config, source: Path) -> AsyncIterator[Catalog]:
    async with connected(config, source) as upstreams:
        entries: dict[str, Entry] = {}
        problems: list[str] = []
        for upstream in upstreams:
            problems += _add(entries, upstream, config, source)
        if problems:
            raise ConfigError(source, *problems[:20])
        yield Catalog(upstreams, entries)


def _add(entries: dict[str, Entry], upstream: Upstream, config: Config, source: Path) -> Iterator[str]:
    server, at = upstream.server, ("servers", upstream.name, "tools")
    for name in sorted(server.tools.keys() - upstream.tools.keys() - server._borrowed):
        yield f"{place(*at, name)}: the server has no such tool. {instead(name, upstream.tools)}"
    for name, tool in upstream.tools.items():
        contract, where = _contract(upstream, name, source)
        problems = [f"{where}{problem}" for problem in _mistakes(contract, tool, upstream.tools)]
        offered = server.prefix + name
        if offered in entries or (config.plans and offered in PLAN_TOOLS):
            problems.append(f'{place(*at[:2])}: two tools are named {offered}. Give this server a prefix = "..."')
        if config.plans and HANDLE in tool["inputSchema"].get("properties", ()) and not contract.hidden:
            problems.append(f"{where}: it has an argument named {HANDLE}, which plans use. Set hidden = true")
        try:
            effect = _effects.build(upstream, name, contract)
            if contradictions := contract_of(effect).problems():
                raise ValueError(contradictions)
        except ValueError as error:
            problems.append(f"{where}: {error}")
        else:
            entries[offered] = Entry(upstream, tool, contract, effect)
        yield from problems


def _contract(upstream: Upstream, name: str, source: Path) -> tuple[Contract, str]:
    """The file's contract, whole. Or else, if the server is trusted, its own or its hints. And where it is from."""
    server, tool, where = upstream.server, upstream.tools[name], place("servers", upstream.name, "tools", name)
    if name in server.tools:
        return server.tools[name], where
    if not server.trusted:
        return Contract(open_world=True), where
    if (offer := tool.get("_meta", {}).get(META_KEY)) is not None:
        origin = f"the server's own contract (to replace it, add [{where}]): "
        return _config.validate(Contract, offer, f"{source}: {origin.rstrip(': ')}", name), origin + place(name)
    return from_hints(tool), where


def from_hints(tool: Json) -> Contract:
    """`idempotentHint` is left out: it promises no second effect, but not the first reply, nor a key."""
    hints = tool.get("annotations", {})
    if hints.get("readOnlyHint"):
        return Contract(read_only=True)
    return Contract(open_world=hints.get("openWorldHint", True))


def _steps(contract: Contract) -> Iterator[tuple[str, Step]]:
    for field in ("snapshot", "probe"):
        if step := getattr(contract, field):
            yield f".{field}", step
    for field in ("undo", "confirm"):
        if terms := getattr(contract, field):
            for n, step in enumerate(terms.calls):
                yield f".{field}.steps[{n}]" if terms.steps else f".{field}", step
            if terms.probe:
                yield f".{field}.probe", terms.probe


def _strays(given: Any, tool: Json) -> Iterator[tuple[str, str]]:
    """The names that a tool does not take, each with a fix."""
    schema = tool["inputSchema"]
    if "properties" in schema and not schema.get("additionalProperties"):
        for name in sorted(set(given) - schema["properties"].keys()):
            yield name, f"{tool['name']} has no argument {name}. {instead(name, schema['properties'])}"


def _mistakes(contract: Contract, tool: Json, tools: dict[str, Json]) -> Iterator[str]:
    """Found at the start, and not when an undo is needed. Each begins with its place within the contract."""
    if contract.verify and not contract.probe:
        yield ".verify: it needs a probe to check the reply against. Add one"
    for name, problem in _strays(contract.arguments, tool):
        yield f".arguments.{place(name)}: {problem}"
    marked = [] if isinstance(contract.sensitive, bool) else literal(contract.sensitive, "sensitive")
    for _, problem in _strays({*marked} - {"result"}, tool):
        yield f".sensitive: {problem}"
    for at, step in _steps(contract):
        if step.tool not in tools:
            yield f"{at}.tool: the server has no tool {step.tool}. {instead(step.tool, tools)}"
            continue
        for name, problem in _strays(step.arguments, tools[step.tool]):
            yield f"{at}.arguments.{place(name)}: {problem}"
        for name in tools[step.tool]["inputSchema"].get("required", ()):
            if name not in step.arguments:
                yield f"{at}.arguments: {step.tool} needs the argument {name}. Add it"
    for field, value in contract.model_dump(exclude=_NOT_TEMPLATES).items():
        paths = _templates.reads(value)
        for _, problem in _strays([path[1] for path in paths if path[0] == "args" and path[1:]], tool):
            yield f".{field}: {problem}"
        if ("before",) in paths and not contract.snapshot:
            yield f".{field}: it uses before, which only a snapshot gives. Add one"


_PATTERNS: Any = {"no_effect": True, "try_again": True, "missing": True, "tool": True}
_FOLLOW_UP: Any = _PATTERNS | {"probe": _PATTERNS}
_NOT_TEMPLATES: Any = _FOLLOW_UP | {"snapshot": _PATTERNS, "undo": _FOLLOW_UP, "confirm": _FOLLOW_UP}
_NOT_TEMPLATES |= {"commutes": True, "sensitive": True}
