"""The contracts that `as_effects` is given: a file or a mapping, checked against the tools."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..declare import Effect
from . import reading, templates
from .functions import Callee, FunctionTool
from .mistakes import mistakes, steps
from .reading import ConfigError, Keys, Mistake, instead
from .tables import Contract, Contracts, Look

_OF_A_WRITE = (
    "undo",
    "confirm",
    "snapshot",
    "probe",
    "writes",
    "business_key",
    "commutes",
    "approval",
    "open_world",
    "stageable",
)
# How the gateway starts or reaches a server. The tools that `as_effects` is given need none of it.
_OF_A_CONNECTION = ("command", "args", "env", "cwd", "url", "headers", "protocol", "trusted", "prefix", "timeout")


class Tables:
    def __init__(self, given: object, names: Collection[str]) -> None:
        self._source, data = _read(given)
        self._at: tuple[str, ...] = ()
        if "servers" in data:
            self._at, data = self._only_server(data)
        self._contracts = reading.validate(Contracts, data, self._source, *self._at)
        self._callees: dict[str, Callee] = {}
        server = self._at[-1] if self._at else "tools"
        self._tools = {
            name: FunctionTool(name, self.table(name), self._callees, self._contracts, server) for name in names
        }
        self._refuse(
            Mistake((name,), f"the toolset has no such tool. {instead(name, names)}")
            for name in self._contracts.tools
            if name not in names
        )

    def _only_server(self, data: dict[str, Any]) -> tuple[tuple[str, ...], Any]:
        """A gateway's file gives the tables of its one server. Nothing is started."""
        servers = data["servers"]
        if not (isinstance(servers, dict) and len(servers) == 1) or data.keys() & Contracts.model_fields.keys():
            problem = (
                "as_effects reads the tables of one toolset. Put them in a file of their own, as [tools.NAME], which a"
                ' server can share with contracts = "FILE.toml". To connect to the servers, use saga.mcp.load'
            )
            raise ConfigError(self._source, Mistake(("servers",), problem))
        ((name, server),) = servers.items()
        if not isinstance(server, dict):
            return ("servers", name), server
        if "contracts" in server:
            problem = "as_effects does not follow this. Give it the file that has the tables, or use saga.mcp.load"
            raise ConfigError(self._source, Mistake(("servers", name, "contracts"), problem))
        return ("servers", name), {key: value for key, value in server.items() if key not in _OF_A_CONNECTION}

    def _refuse(self, problems: Iterator[Mistake]) -> None:
        if found := [Mistake((*self._at, "tools", *keys), text) for keys, text in problems]:
            raise ConfigError(self._source, *found)

    def table(self, name: str) -> Contract:
        return self._contracts.tools.get(name) or Contract()

    def says_read_only(self, name: str) -> bool | None:
        """None if its table does not tell."""
        table = self.table(name)
        if "read_only" in table.model_fields_set:
            return table.read_only
        return False if any(getattr(table, key) for key in _OF_A_WRITE) else None

    def options(self, name: str) -> dict[str, Any]:
        return self._tools[name].options()

    def attach(self, effects: Mapping[str, Effect[..., Any]], declared: Collection[str], *, can_hide: bool) -> None:
        """Give the effects their undos and the like. Those in `declared` came with contracts of their own."""
        for name, effect in effects.items():
            self._callees[name] = Callee(name, effect._action, effect._contract.input_schema)
        self._refuse(
            Mistake((name, *keys), text)
            for name in self._contracts.tools
            for keys, text in self._mistakes(name, name in declared, can_hide)
        )
        for name in (name for name in effects if name not in declared):
            self._tools[name].attach(effects[name])
        # The probe that `verify` needs may be attached afterwards.
        problems = {name: replace(effects[name]._contract, verify=False).problems() for name in self._contracts.tools}
        self._refuse(Mistake((name,), problem) for name, problem in problems.items() if problem)

    def _mistakes(self, name: str, is_declared: bool, can_hide: bool) -> Iterator[tuple[Keys, str]]:
        tool, table = self._tools[name], self.table(name)
        if is_declared:
            yield (), f"{name} is an effect already. Remove this table, or give as_effects its function, {name}.fn"
            return
        yield from mistakes(table, tool.tools[name], tool.tools, "the toolset")
        if table.hidden and not can_hide:
            yield ("hidden",), "a file cannot take a tool from an agent. Remove this, and leave it off the agent's list"
        if "result" in tool.own.parameters.shapes and ("result",) in templates.reads(table.writes):
            yield ("writes",), f"{name} has an argument named result, so a resource cannot be named by its reply"
        if table.meta:
            yield ("meta",), "only the gateway sends a _meta. Use arguments"
        for at, step in steps(table):
            if step.meta:
                yield (*at, "meta"), "only the gateway sends a _meta. Use arguments"
            if step.tool in self._callees and (needed := self._callees[step.tool].needs_its_run):
                cure = "Give it a default, or attach a function that reads call.deps"
                yield (*at, "tool"), f"{step.tool} takes {needed[0]} from its agent's run, which may be over. {cure}"
            if isinstance(step, Look) and step.tool == name:
                yield (*at, "tool"), f"that would call {name} again. Name a tool that only reads"


def _read(given: object) -> tuple[object, dict[str, Any]]:
    """What to call it in an error, and its content."""
    if isinstance(given, Mapping):
        return "contracts", _plain(given)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"contracts takes the path of a TOML file, or its content as a dict, not {given!r:.80}")
    if "\n" in os.fspath(given):
        raise ValueError("contracts takes a path, and this has several lines. For TOML text, pass tomllib.loads(text)")
    path = Path(given).expanduser()
    if not (data := reading.read(path)):  # it may have been cut short, and lost an approval
        raise ConfigError(path, "it is empty. Add a [tools.NAME] table, or leave out contracts=")
    return path, data


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
