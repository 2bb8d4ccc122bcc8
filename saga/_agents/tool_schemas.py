"""The tools that a model is offered, as JSON Schema, in each provider's format."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import PydanticUserError

from ..effects.contract import Contract
from ..effects.outcomes import InvalidCall
from ..effects.shapes import json_schemas
from .controls import ARGUMENT, GIVE_UP, WITHDRAW

Format = Literal["openai", "openai-responses", "anthropic"]


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


_FORMATS: dict[str, Callable[[Tool], dict[str, Any]]] = {
    "openai": lambda tool: {"type": "function", "function": tool._asdict()},
    # Strict mode is that API's default, and it refuses a schema with an optional argument.
    "openai-responses": lambda tool: {"type": "function", **tool._asdict(), "strict": False},
    "anthropic": lambda tool: {"name": tool.name, "description": tool.description, "input_schema": tool.parameters},
}


def tools(contracts: Mapping[str, Contract], format: str, useful: Container[str] = ARGUMENT) -> list[dict[str, Any]]:
    """The effects, and those of the control tools that are `useful`."""
    if not (isinstance(format, str) and format in _FORMATS):
        raise InvalidCall(f"format must be one of {', '.join(_FORMATS)}, not {format!r:.80}")
    offered = (tool for tool in controls(contracts) if tool.name in useful)
    return [_FORMATS[format](tool) for tool in (*map(tool_of, contracts.values()), *offered)]


def tool_of(contract: Contract) -> Tool:
    """An effect as a model sees it: its docstring, and its arguments without `call`."""
    name, parameters = contract.name, contract.parameters
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InvalidCall(f"a model's tool is named by 1 to 64 of A-Z, a-z, 0-9, _ and -, so give {name!r} a name=")
    description = contract.description or inspect.getdoc(contract.do.function.inner) or ""
    if contract.input_schema is not None:
        return Tool(name, description, contract.input_schema)
    extra = {"**": parameters.extra} if parameters.extra else {}
    try:
        properties, definitions = json_schemas({**parameters.shapes, **extra})
    except PydanticUserError as error:
        raise InvalidCall(f"{name} cannot be offered to a model, which writes only JSON: {error.message}") from None
    others = properties.pop("**", False)
    for argument, default in parameters.defaults.items():
        if type(default) in (str, int, bool):
            properties[argument]["default"] = default
    schema = {
        "type": "object",
        "properties": properties,
        "required": [argument for argument in properties if argument not in parameters.defaults],
        "additionalProperties": True if others == {} else others,
    }
    return Tool(name, description, schema | definitions)


def controls(contracts: Mapping[str, Contract]) -> list[Tool]:
    """The tools that are not effects, and that `Turn.invoke` handles, if these effects can give them a use."""
    writes = [contract for contract in contracts.values() if not contract.read_only]
    offered = []
    if any(contract.waits_for_commit or contract.approval for contract in writes):
        description = (
            "Take back a call that is staged or waits for approval, so that it never runs. Only for a call that the"
            " user no longer wants, or that was a mistake."
        )
        offered.append(_control(WITHDRAW, description, "The staged call, as its result named it."))
    if writes:
        description = (
            "Give up a tool whose call failed in this turn, and let your other changes go through without it. Use it"
            " only if the user wants them even so. Otherwise just answer, and they are dropped or undone."
        )
        offered.append(_control(GIVE_UP, description, "The name of the tool that failed."))
    return [tool for tool in offered if tool.name not in contracts]


def _control(name: str, description: str, meaning: str) -> Tool:
    argument = ARGUMENT[name]
    properties = {argument: {"type": "string", "description": meaning}}
    schema = {"type": "object", "properties": properties, "required": [argument], "additionalProperties": False}
    return Tool(name, description, schema)
