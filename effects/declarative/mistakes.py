"""Checking a table against the tools that it names, at the start and not when an undo is needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..names import literal
from . import templates
from .arguments import Json
from .reading import Keys, Mistake, instead
from .tables import Contract, Step

_PATTERNS: Any = {"no_effect": True, "try_again": True, "missing": True, "tool": True}
_FOLLOW_UP: Any = _PATTERNS | {"probe": _PATTERNS}
_NOT_TEMPLATES: Any = _FOLLOW_UP | {"snapshot": _PATTERNS, "undo": _FOLLOW_UP, "confirm": _FOLLOW_UP}
_NOT_TEMPLATES |= {"commutes": True, "sensitive": True}


def steps(contract: Contract) -> Iterator[tuple[Keys, Step]]:
    """Each call of another tool, and its place in the table."""
    for field in ("snapshot", "probe"):
        if step := getattr(contract, field):
            yield (field,), step
    for field in ("undo", "confirm"):
        if terms := getattr(contract, field):
            for n, step in enumerate(terms.calls):
                yield (field, "steps", n) if terms.steps else (field,), step
            if terms.probe:
                yield (field, "probe"), terms.probe


def _strays(given: Any, tool: Json) -> Iterator[tuple[str, str]]:
    """The names that a tool does not take, each with a fix."""
    schema = tool["inputSchema"]
    if "properties" in schema and not schema.get("additionalProperties"):
        for name in sorted(set(given) - schema["properties"].keys()):
            yield name, f"{tool['name']} has no argument {name}. {instead(name, schema['properties'])}"


def mistakes(contract: Contract, tool: Json, tools: Mapping[str, Json], owner: str) -> Iterator[Mistake]:
    """Their keys start from the table. `owner` is what has the tools, such as "the server"."""
    for name, problem in _strays(contract.arguments, tool):
        yield Mistake(("arguments", name), problem)
    marked = [] if isinstance(contract.sensitive, bool) else literal(contract.sensitive, "sensitive")
    for _, problem in _strays({*marked} - {"result"}, tool):
        yield Mistake(("sensitive",), problem)
    for at, step in steps(contract):
        if step.tool not in tools:
            yield Mistake((*at, "tool"), f"{owner} has no tool {step.tool}. {instead(step.tool, tools)}")
            continue
        for name, problem in _strays(step.arguments, tools[step.tool]):
            yield Mistake((*at, "arguments", name), problem)
        for name in tools[step.tool]["inputSchema"].get("required", ()):
            if name not in step.arguments:
                yield Mistake((*at, "arguments"), f"{step.tool} needs the argument {name}. Add it")
    for field, value in contract.model_dump(exclude=_NOT_TEMPLATES).items():
        paths = templates.reads(value)
        for _, problem in _strays([path[1] for path in paths if path[0] == "args" and path[1:]], tool):
            yield Mistake((field,), problem)
        if ("before",) in paths and not contract.snapshot:
            yield Mistake((field,), "it uses before, which only a snapshot gives. Add one")
