"""A model's arguments, as models really send them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .._engine.session import requests
from .._engine.session.state import Session
from ..effects.contract import Contract

Arguments = Mapping[str, Any] | str | None

_PAIR = re.compile(r"""\b(\w+)["']?\s*[:=]\s*(?:"([^"\\]*)"|'([^'\\]*)'|(-?(?:0|[1-9]\d{0,17})(?:\.\d+)?)(?=[\s,}]))""")


def parse(session: Session, name: str, arguments: Arguments) -> Mapping[str, Any]:
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise requests.invalid(session, name, f"its arguments are not valid JSON ({error})") from None
    if type(parsed) is dict:
        return parsed
    parsed = _unquoted(parsed)
    if not (parsed is None or isinstance(parsed, (dict, Mapping))):
        raise requests.invalid(session, name, "its arguments must be a JSON object")
    return parsed or {}


def arguments_of(session: Session, contract: Contract, arguments: Arguments) -> Mapping[str, Any]:
    """In strict mode a model must send every argument, so `null` is how it leaves out an optional one."""
    given = repaired(contract, parse(session, contract.name, arguments))
    for name in contract.parameters.defaults:
        if name in given and given[name] is None and not _fits(contract, name, None):
            del given[name]
    return given


def repaired(contract: Contract, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with each object or list that came as JSON text parsed, unless text is valid there."""
    return {
        name: parsed if (parsed := _unquoted(value)) is not value and not _fits(contract, name, value) else value
        for name, value in arguments.items()
    }


def salvaged(text: str) -> dict[str, Any]:
    """The names and simple values that can be made out in what is not JSON. They are compared, and never sent."""
    found: dict[str, Any] = {}
    for name, double, single, number in _PAIR.findall(text[:10_000]):
        found.setdefault(name, json.loads(number) if number else double or single)
    return found


def _unquoted(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _fits(contract: Contract, name: str, value: str | None) -> bool:
    if shape := contract.parameters.shapes.get(name):
        try:
            shape.validate(value)
        except ValueError:
            return False
    schema = contract.input_schema or {}
    return value is None or _allows_text(schema.get("properties", {}).get(name), schema)


def _allows_text(part: Any, schema: Mapping[str, Any], depth: int = 0) -> bool:
    if not isinstance(part, Mapping) or depth > 8:
        return True
    if "$ref" in part:
        defined = schema.get("$defs") or schema.get("definitions") or {}
        return _allows_text(defined.get(part["$ref"].rpartition("/")[2]), schema, depth + 1)
    if choices := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
        return any(_allows_text(it, schema, depth + 1) for it in choices)
    return "string" in part.get("type", "string")
