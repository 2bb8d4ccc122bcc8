"""The gateway's file: the contracts that it borrows, its variables and its journal."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..effects.declarative import reading
from ..effects.declarative.reading import ConfigError, instead, place, validate
from ..effects.declarative.tables import Contracts
from ._format import Config, Server

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "contracts").glob("*.toml"))}
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:env:)?(\w+)\}|\$\{")


def read(path: Path) -> Config:
    """The file, with each server's `contracts` merged in under its own tables."""
    config = validate(Config, reading.read(path), path)
    for name, server in config.servers.items():
        if server.contracts is None:
            continue
        if server.contracts not in SHIPPED and not server.contracts.endswith(".toml"):
            problem = f"{server.contracts!r} is not shipped, and is not a .toml file"
            raise ConfigError(
                path, f"{place('servers', name, 'contracts')}: {problem}. {instead(server.contracts, SHIPPED)}"
            )
        source = SHIPPED.get(server.contracts) or path.parent / Path(server.contracts).expanduser()
        base = contracts(source)
        server.no_effect, server.try_again = server.no_effect + base.no_effect, server.try_again + base.try_again
        server._borrowed = frozenset(base.tools.keys() - server.tools.keys() if source in SHIPPED.values() else ())
        for tool, contract in base.tools.items():
            own = server.tools.get(tool)
            changes = {field: getattr(own, field) for field in own.model_fields_set} if own else {}
            server.tools[tool] = contract.model_copy(update=changes)
    return config


def contracts(path: Path) -> Contracts:
    return validate(Contracts, reading.read(path), path)


def variables_in(text: str) -> set[str]:
    return set(filter(None, _VARIABLE.findall(text)))


def expand(text: str, source: object, where: str, seen: set[str] | None = None) -> str:
    """Put in environment variables, and add their values to `seen`."""

    def value(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not match[1]:
            raise ConfigError(source, f"{where}: write a variable as ${{NAME}}, and a literal ${{ as $${{")
        if not (found := os.environ.get(match[1], "").strip("\r\n")):
            raise ConfigError(source, f"{where}: the environment variable {match[1]} is not set, or is empty. Set it")
        if seen is not None:
            seen.add(found)
        return found

    return _VARIABLE.sub(value, text)


def launchable(name: str, server: Server, source: Path) -> tuple[Server, set[str]]:
    """The server with its variables put in and its folder made absolute, and the values that must not be shown."""
    secrets: set[str] = set()

    def one(text: str, *keys: str | int, secret: bool = True) -> str:
        return expand(text, source, place("servers", name, *keys), secrets if secret else None)

    def table(field: str, values: Mapping[str, str]) -> dict[str, str]:
        return {key: one(value, field, key) for key, value in values.items()}

    ready = server.model_copy(
        update={
            "command": server.command and os.path.expanduser(one(server.command, "command", secret=False)),
            "args": [one(arg, "args", n) for n, arg in enumerate(server.args)],
            "cwd": str(source.absolute().parent / os.path.expanduser(one(server.cwd, "cwd", secret=False))),
            "url": server.url and one(server.url, "url").strip(),
            "env": table("env", server.env),
            "headers": {key: value.strip() for key, value in table("headers", server.headers).items()},
        }
    )
    if ready.url and not ready.url.lower().startswith(("http://", "https://")):
        raise ConfigError(source, f"{place('servers', name, 'url')}: it must begin with https:// or http://")
    if not os.path.isdir(ready.cwd):
        raise ConfigError(source, f"{place('servers', name, 'cwd')}: there is no folder {ready.cwd}. Create it")
    for key, value in ready.headers.items():
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(source, f"{place('servers', name, 'headers', key)}: it must be one line of ASCII")
    return ready, {value for value in secrets | set(ready.headers.values()) if not os.path.exists(value)}
