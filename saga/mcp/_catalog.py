"""Connecting to a file's servers, choosing each tool's contract, and checking it against what the server offers."""

from __future__ import annotations

import asyncio
import logging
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
from ._destinations import Destination
from ._format import META_KEY, Config
from ._upstream import Json, Upstream

log = logging.getLogger("saga")

HANDLE = "saga_handle"
PLAN_TOOLS = ("saga_begin", "saga_commit", "saga_abort", "saga_status")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # between tries of a missing server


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


class Catalog:
    """The tools of the servers that are up."""

    def __init__(self, config: Config, source: Path, upstreams: list[Upstream], missing: dict[Upstream, str]) -> None:
        self.upstreams, self.missing = upstreams, missing
        self.entries: dict[str, Entry] = {}
        self._config, self._source = config, source
        self._add([upstream for upstream in upstreams if upstream not in missing])

    def _add(self, upstreams: list[Upstream]) -> list[Entry]:
        entries = dict(self.entries)
        problems = [it for upstream in upstreams for it in _enter(entries, upstream, self._config, self._source)]
        if problems:
            raise ConfigError(self._source, *problems)
        self.entries = entries
        return [entry for entry in entries.values() if entry.upstream in upstreams]

    @property
    def absences(self) -> str:
        """For the end of a message about a tool that is not here."""
        return "".join(f". It may be a tool of the server {it.name}, which is not available" for it in self.missing)

    async def await_server(self, upstream: Upstream) -> list[Entry]:
        """Keep trying a missing server, and add its tools once it is up. Raises `ConfigError` if they do not fit."""
        pause = _FIRST_PAUSE
        while await _trouble(upstream):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        added = self._add([upstream])
        del self.missing[upstream]
        return added


async def _trouble(upstream: Upstream) -> str | None:
    try:
        await upstream.connect()
    except NotSent as error:
        command = upstream.server.command
        fix = "Check its command, args and env" if command else "Check its url and headers"
        if command and " " in command and not shutil.which(command):
            fix = "The command is the program alone. Give each of its arguments apart, in args"
        return f"{place('servers', upstream.name)}: {error}. {fix}"
    return None


async def _connect(upstreams: list[Upstream], patience: float | None) -> dict[Upstream, str]:
    """Why each server that is not up is not. Once one is, the others have `patience` seconds more."""
    tasks = {upstream: asyncio.create_task(_trouble(upstream)) for upstream in upstreams}
    try:
        for next_done in asyncio.as_completed(tasks.values()):
            if await next_done is None:
                break
        await asyncio.wait(tasks.values(), timeout=patience)
        troubles = {
            upstream: task.result() if task.done() else f"{place('servers', upstream.name)}: it has not answered yet"
            for upstream, task in tasks.items()
        }
        return {upstream: trouble for upstream, trouble in troubles.items() if trouble}
    finally:
        for task in tasks.values():
            task.cancel()


@asynccontextmanager
async def connected(
    config: Config, source: Path, *, every: bool = True, patience: float | None = None
) -> AsyncIterator[tuple[list[Upstream], dict[Upstream, str]]]:
    """The servers, and why some are missing. One must be up, or with `every`, all of them."""
    upstreams = [
        Upstream(name, *_config.launchable(name, server, source), Destination(name, server, source))
        for name, server in config.servers.items()
    ]
    try:
        missing = await _connect(upstreams, patience)
        if missing and (every or len(missing) == len(upstreams)):
            raise ConfigError(source, *missing.values())
        for trouble in missing.values():
            log.warning("%s: %s. Its tools are left out", source, trouble)
        yield upstreams, missing
    finally:
        await asyncio.gather(*(upstream.close() for upstream in upstreams))


@asynccontextmanager
async def opened(
    config: Config, source: Path, *, every: bool = False, patience: float | None = None
) -> AsyncIterator[Catalog]:
    async with connected(config, source, every=every, patience=patience) as (upstreams, missing):
        yield Catalog(config, source, upstreams, missing)


def _enter(entries: dict[str, Entry], upstream: Upstream, config: Config, source: Path) -> Iterator[str | Mistake]:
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
