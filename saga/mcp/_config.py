"""Reading a contract file. Every mistake names its place and its fix, and none shows a secret."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args
from urllib.parse import quote

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..effects.outcomes import SagaError
from ._format import Config, Contracts, Server

M = TypeVar("M", bound=BaseModel)

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "contracts").glob("*.toml"))}
_LARGEST = 8 << 20
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:env:)?(\w+)\}|\$\{")
_KINDS = {
    "bool_type": "true or false, with no quotes",
    "float_type": "a number of seconds, with no quotes or unit",
    "int_type": "a whole number, with no quotes",
    "string_type": "text in quotes",
    "list_type": 'a list, such as ["a", "b"]',
    "dict_type": 'a table, such as { name = "value" }',
    "model_type": 'a table, such as { name = "value" }',
}


class ConfigError(SagaError, ValueError):
    """A contract file cannot be used. Its message has one mistake on each line."""

    def __init__(self, source: object, *problems: str) -> None:
        super().__init__("\n".join(f"{source}: {problem}" for problem in problems))


def place(*keys: str | int) -> str:
    quoted = (key if isinstance(key, int) or re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in quoted).lstrip(".")


def instead(wrong: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(wrong.lower(), choices, 1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(choices) or '(there are none)'}"


def read(path: Path) -> Config:
    """The file, with each server's `contracts` merged in under its own tables."""
    config = validate(Config, _toml(path), path)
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
    return validate(Contracts, _toml(path), path)


def _toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ConfigError(path, f"it is over {_LARGEST >> 20} MiB, so it is not a contract file. Check the path")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(path, f"{error.strerror}. Check the path, or draft the file with `saga mcp init`") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, f"line {line} is not UTF-8. Save the file as UTF-8") from None
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(path, "its values are nested too deeply. Flatten them") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"line (\d+)", str(error))
        raise ConfigError(path, f"{error}. {_syntax_fix(text, int(at[1]) if at else 0)}") from None


def _syntax_fix(text: str, number: int) -> str:
    line = text.split("\n")[number - 1]
    if line.startswith("```"):
        return "Remove this Markdown fence"
    if text.lstrip().startswith("{"):
        return "This looks like JSON. Write TOML, as `saga mcp init` does"
    if odd := re.search(r"[\u2018\u2019\u201c\u201d\u00a0\u200b\u202f\ufeff]|\r(?!$)", line):
        return f"The line has U+{ord(odd[0]):04X}. Use plain quotes, spaces and line ends"
    if "\\" in line:
        return "Put a Windows path or a regular expression in 'single quotes'"
    return 'Write each key once, as name = "text", name = 5 or name = true, and keep a { table } on one line'


def validate(model: type[M], data: Any, source: object, *at: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for details in error.errors():
            keys, holder = _follow(model, data, details)
            problems.setdefault(place(*at, *keys) or "the file", _explain(details, holder))
        raise ConfigError(source, *[f"{where}: {what}" for where, what in problems.items()][:20]) from None


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)


def _follow(model: type[BaseModel], data: Any, error: ErrorDetails) -> tuple[list[str | int], type[BaseModel]]:
    """The keys that lead to a mistake in the file, less pydantic's names for branches, and the table that it is in."""
    keys: list[str | int] = []
    is_name = False  # of a server or a tool, which may be spelled like a field
    for key in error["loc"]:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and isinstance(key, int)):
            keys.append(key)
            data = data[key]  # type: ignore[index]
            field = None if is_name else model.model_fields.get(str(key))
            model = next(_models(field.annotation), model) if field else model
            is_name = field is not None and key in ("servers", "tools")
    return keys, model


def _explain(error: ErrorDetails, holder: type[BaseModel]) -> str:
    kind, last = error["type"], str(error["loc"][-1]) if error["loc"] else ""
    if kind == "extra_forbidden":
        if last in Config.model_fields and holder is not Config:
            return "this key belongs at the top of the file. Move it above the first [table]"
        if last == "key":
            return 'there is no such key. Write arguments = { NAME = "{{ key }}" }, or business_key'
        return f"there is no such key. {instead(last, holder.model_fields)}"
    if last == "servers" and kind in ("missing", "too_short"):
        return "it names no server. Add a [servers.NAME] table, or draft one with `saga mcp init`"
    if kind == "missing":
        return f"{last} is missing. Add it"
    if kind == "string_too_short":
        return "it is empty. Fill it in, or remove it"
    if kind in _KINDS:
        return f"write {_KINDS[kind]}" + (", or a number of seconds" if "idempotent" in error["loc"][-2:] else "")
    return error["msg"].removeprefix("Value error, ").replace("Input should", "it must")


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


def marks(server: Server, source: Path) -> list[str]:
    """Digests of the file's path and of how it reaches the server. Moving or editing the file keeps one of them."""
    launch = server.model_dump_json(include={"command", "args", "env", "cwd", "url", "headers"})
    return [hashlib.sha256(os.fsencode(text)).hexdigest()[:8] for text in (source.resolve(), launch)]


def database(config: Config, source: Path) -> str:
    """A client starts the gateway in any folder, so a relative path must not depend on that."""
    own = f"sqlite:///{quote(source.name.removesuffix('.toml'))}.db"
    url = own if config.database is None else expand(config.database, source, "database").strip()
    file = url.removeprefix("sqlite:///")
    folder = quote(str(source.absolute().parent))
    return url if file == url else f"sqlite:///{os.path.join(folder, os.path.expanduser(file))}"
