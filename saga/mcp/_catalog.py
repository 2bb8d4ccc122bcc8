"""Connecting to a file's servers, choosing each tool's contract, and checking it against what the server offers."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from .._internal import contract_of
from ..effects.declarative.mistakes import mistakes
from ..effects.declarative.reading import ConfigError, Mistake, instead, place, validate
from ..effects.declarative.tables import Contract
from ..effects.declare import Effect
from ..effects.outcomes import NotSent
from . import _config, _effects
from ._format import META_KEY, Config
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
        problems: list[str | Mistake] = []
        for upstream in upstreams:
            problems += _add(entries, upstream, config, source)
        if problems:
            raise ConfigError(source, *problems)
        yield Catalog(upstreams, entries)


def _add(entries: dict[str, Entry], upstream: Upstream, config: Config, source: Path) -> Iterator[str | Mistake]:
    server, at = upstream.server, ("servers", upstream.name, "tools")
    for name in sorted(server.tools.keys() - upstream.tools.keys() - server._borrowed):
        yield Mistake((*at, name), f"the server has no such tool. {instead(name, upstream.tools)}")
    for name, tool in upstream.tools.items():
        contract, origin = _contract(upstream, name, source)
        problems = list(mistakes(contract, tool, upstream.tools, "the server"))
        if contract.verify and not contract.probe:
            problems.insert(0, Mistake(("verify",), "it needs a probe to check the reply against. Add one"))
        offered = server.prefix + name
        if offered in entries or (config.plans and offered in PLAN_TOOLS):
            yield Mistake(at[:2], f'two tools are named {offered}. Give this server a prefix = "..."')
        if config.plans and HANDLE in tool["inputSchema"].get("properties", ()) and not contract.hidden:
            problems.append(Mistake((), f"it has an argument named {HANDLE}, which plans use. Set hidden = true"))
        try:
            effect = _effects.build(upstream, name, contract)
            if contradictions := contract_of(effect).problems():
                raise ValueError(contradictions)
        except ValueError as error:
            problems.append(Mistake((), str(error)))
        else:
            entries[offered] = Entry(upstream, tool, contract, effect)
        for keys, text in problems:
            yield f"{origin}: {place(name, *keys)}: {text}" if origin else Mistake((*at, name, *keys), text)


def _contract(upstream: Upstream, name: str, source: Path) -> tuple[Contract, str]:
    """The file's contract, whole. Or else, if the server is trusted, its hints, or its own and where that is from."""
    server, tool = upstream.server, upstream.tools[name]
    if name in server.tools:
        return server.tools[name], ""
    if not server.trusted:
        return Contract(open_world=True), ""
    if (offer := tool.get("_meta", {}).get(META_KEY)) is not None:
        origin = f"the server's own contract (to replace it, add [{place('servers', upstream.name, 'tools', name)}])"
        return validate(Contract, offer, f"{source}: {origin}", name), origin
    return from_hints(tool), ""


def from_hints(tool: Json) -> Contract:
    """`idempotentHint` is left out: it promises no second effect, but not the first reply, nor a key."""
    hints = tool.get("annotations", {})
    if hints.get("readOnlyHint"):
        return Contract(read_only=True)
    return Contract(open_world=hints.get("openWorldHint", True))
