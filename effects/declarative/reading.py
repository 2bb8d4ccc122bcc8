"""Reading a contract file. Every mistake names its place and its fix, and none shows a secret."""

from __future__ import annotations

import bisect
import difflib
import json
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..outcomes import SagaError
from .tables import Contracts

M = TypeVar("M", bound=BaseModel)
Keys = tuple[str | int, ...]

_LARGEST = 8 << 20
_LARGEST_TO_SEARCH = 200_000
_MOST_MISTAKES = 20
_IN_PYTHON = {
    "key": 'arguments = { NAME = "{{ key }}" }, or business_key',
    "refuses": "no_effect = ['^Error: no seats']",
    "classify": 'error_if = "{{ reply.error }}"',
    "compensate": 'undo = { tool = "NAME", arguments.id = "{{ result.id }}" }',
}
_KINDS = {
    "bool_type": "true or false, with no quotes",
    "float_type": "a number of seconds, with no quotes or unit",
    "int_type": "a whole number, with no quotes",
    "string_type": "text in quotes",
    "list_type": 'a list, such as ["a", "b"]',
    "dict_type": 'a table, such as { name = "value" }',
    "model_type": 'a table, such as { name = "value" }',
}


class Mistake(NamedTuple):
    keys: Keys
    text: str


class ConfigError(SagaError, ValueError):
    """A contract file cannot be used. Its message has one mistake on each line."""

    def __init__(self, source: object, *problems: str | Mistake) -> None:
        lines = _Lines(source)

        def worded(problem: str | Mistake) -> str:
            if isinstance(problem, str):
                return f"{source}: {problem}"
            line = f", line {number}" if (number := lines.of(problem.keys)) else ""
            return f"{source}{line}: {place(*problem.keys) or 'the file'}: {problem.text}"

        super().__init__("\n".join(map(worded, problems[:_MOST_MISTAKES])))


class _Lines:
    """Finds a key's line. `tomllib` keeps no positions, so this finds the shortest start of the file that has it."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._lines: list[str] | None = None
        self._through = cache(self._parse)

    def of(self, keys: Keys) -> int | None:
        if self._lines is None:
            text = _text(self._source) if isinstance(self._source, Path) and self._source.is_file() else ""
            self._lines = text.split("\n") if len(text) <= _LARGEST_TO_SEARCH else []
        depth = _depth(self._through(len(self._lines)), keys)
        numbers = range(len(self._lines))
        return bisect.bisect_left(numbers, depth, key=lambda n: _depth(self._through(n), keys)) if depth else None

    def _parse(self, number: int) -> dict[str, Any]:
        """The file up to the end of the value that this line is in."""
        lines = self._lines or []
        for end in range(number, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                return tomllib.loads("\n".join([*lines[:end], ""]))
        return {}


def _depth(data: Any, keys: Keys) -> int:
    """How many of the keys it has, one within the other."""
    for depth, key in enumerate(keys):
        try:
            data = data[key]
        except (LookupError, TypeError):
            return depth
    return len(keys)


def place(*keys: str | int) -> str:
    quoted = (key if isinstance(key, int) or re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in keys)
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in quoted).lstrip(".")


def _closest(wrong: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(wrong.lower(), sorted(known), 1)


def instead(wrong: str, known: Collection[str]) -> str:
    close = _closest(wrong, known)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(sorted(known)) or '(there are none)'}"


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ConfigError(path, f"it is over {_LARGEST >> 20} MiB, so it is not a contract file. Check the path")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(path, f"{error.strerror}. Check the path: it is read as {path.absolute()}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, f"line {line} is not UTF-8. Save the file as UTF-8") from None


def read(path: Path) -> dict[str, Any]:
    text = _text(path)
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
        return "This looks like JSON. Write TOML"
    if odd := re.search(r"[\u2018\u2019\u201c\u201d\u00a0\u200b\u202f\ufeff]|\r(?!$)", line):
        return f"The line has U+{ord(odd[0]):04X}. Use plain quotes, spaces and line ends"
    if "\\" in line:
        return "Put a Windows path or a regular expression in 'single quotes'"
    return 'Write each key once, as name = "text", name = 5 or name = true, and keep a { table } on one line'


def validate(model: type[M], data: Any, source: object, *at: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems: dict[Keys, str] = {}
        for details in error.errors():
            keys, holder = _follow(model, data, details)
            problems.setdefault((*at, *keys), _explain(details, holder, model))
        raise ConfigError(source, *(Mistake(*it) for it in problems.items())) from None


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


def _explain(error: ErrorDetails, holder: type[BaseModel], top: type[BaseModel]) -> str:
    kind, last = error["type"], str(error["loc"][-1]) if error["loc"] else ""
    if kind == "extra_forbidden":
        if "servers" in top.model_fields and last in top.model_fields and holder is not top:
            return "this key belongs at the top of the file. Move it above the first [table]"
        if holder is Contracts and isinstance(error["input"], dict) and not _closest(last, holder.model_fields):
            return f"there is no such key. A tool's table is [{place('tools', last)}]"
        if last in _IN_PYTHON:
            return f"there is no such key. Write {_IN_PYTHON[last]}"
        return f"there is no such key. {instead(last, holder.model_fields)}"
    if last == "servers" and kind in ("missing", "too_short"):
        return "it names no server. Add a [servers.NAME] table, or draft one with `saga mcp init`"
    if kind == "missing":
        return f"{last} is missing. Add it"
    if kind == "string_too_short":
        return "it is empty. Fill it in, or remove it"
    if "approval" in error["loc"][-2:]:
        return 'write true or false, with no quotes, or "client"'
    if kind in _KINDS:
        return f"write {_KINDS[kind]}" + (", or a number of seconds" if "idempotent" in error["loc"][-2:] else "")
    return error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
