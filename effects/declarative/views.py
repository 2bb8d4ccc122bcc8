"""Python values as expressions see them, and the way back.

An expression sees JSON: a model or an object is a table, an enum its value, a decimal a number, and an id or a date its
text. Each of these remembers what it was made from, so that a tool is passed the original.
"""

from __future__ import annotations

import ast
import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from ..refs import Ref
from ..replies import body_of

_EAGER_DEPTH = 20  # an object may hold its client, and that may lead anywhere


class _View:
    original: Any


class _Record(dict[str, Any]):
    """An object's fields. Its other attributes, such as properties, are read only when an expression names one."""

    original: Any

    def __contains__(self, name: object) -> bool:
        if not super().__contains__(name) and isinstance(name, str) and not name.startswith("_"):
            found = getattr(self.original, name, _Record)
            if not (callable(found) or isinstance(self.original, Mapping)):
                self[name] = view(found)
        return super().__contains__(name)

    def __bool__(self) -> bool:
        return bool(len(self)) or not isinstance(self.original, Mapping)

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name) if name in self else default


# JMESPath knows a value's type by the name of its class.
_VIEWS: dict[type, type] = {base: type(base.__name__, (_View, base), {}) for base in (str, int, float, list)}
_VIEWS[dict] = type("dict", (_View, _Record), {})


def _made(base: type, content: Any, original: Any) -> Any:
    made = _VIEWS[base](content)
    made.original = original
    return made


def view(value: Any, seen: dict[int, Any] | None = None, depth: int = 0) -> Any:
    if value is None or type(value) in (str, int, float, bool) or isinstance(value, Ref | bytes | _View):
        return value
    if (leaf := _leaf(value)) is not None:
        return _made(type(leaf), leaf, value)
    seen = {} if seen is None else seen  # an object may lead back to itself
    if id(value) not in seen:
        if isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_fields"):
            items = seen[id(value)] = _made(list, (), value)
            items.extend(view(item, seen, depth + 1) for item in value)
        else:
            record = seen[id(value)] = _made(dict, (), value)
            fields = _fields(value) if depth < _EAGER_DEPTH or isinstance(value, Mapping) else []
            record.update((str(_leaf(name) or name), view(item, seen, depth + 1)) for name, item in fields)
    return seen[id(value)]


def _leaf(value: Any) -> str | int | float | None:
    if isinstance(value, Enum):
        return value.value if type(value.value) in (str, int, float) else value.name
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID | PurePath | AnyUrl):
        return str(value)
    return next((base(value) for base in (str, int, float) if isinstance(value, base)), None)


def _fields(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, BaseModel):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [(it.name, getattr(value, it.name, None)) for it in dataclasses.fields(value)]
    if isinstance(value, tuple):
        return list(zip(getattr(value, "_fields", ()), value, strict=False))
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("_")]
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def of_reply(reply: Any) -> Any:
    """A response is its body, and text that is a JSON object or list is that."""
    body = body_of(reply)
    if isinstance(body, str) and body.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(body)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return view(ast.literal_eval(body)) if body.startswith(("{'", "[{'")) else body  # a tool's `str(record)`
    return view(body)


def text_of(reply: Any) -> str:
    body = body_of(reply)
    if isinstance(body, str | None):
        return body or ""
    try:
        return json.dumps(view(body), default=str, ensure_ascii=False)
    except (ValueError, RecursionError):
        return str(body)


def original(value: Any, *, objects: bool = True) -> Any:
    """What an expression gave, in the application's own types. Without `objects`, an object is a dict of its fields."""
    if isinstance(value, _View) and (objects or not isinstance(value, dict | list)):
        return value.original
    if isinstance(value, dict):
        return {name: original(item, objects=objects) for name, item in value.items()}
    return [original(item, objects=objects) for item in value] if isinstance(value, list) else value
