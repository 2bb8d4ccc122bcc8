"""Values with `{{ expressions }}` in them. An expression is JMESPath, compiled once, from the contract alone.

What a caller or a tool sent is only ever data to an expression, and is never read as one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions, signature
from jmespath.parser import ParsedResult
from jmespath.visitor import TreeInterpreter

from .served import ITEMS, WRAPPED


class Unmapped(ValueError):
    """An expression has no value for these arguments or this reply."""


def _identity(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


class _Functions(Functions):
    """What a JMESPath filter cannot do, since it sees only its own item."""

    @signature({"types": ["array"]}, {"types": ["array"]})
    def _func_without(self, items: list[Any], others: list[Any]) -> list[Any]:
        unwanted = set(map(_identity, others))
        return [item for item in items if _identity(item) not in unwanted]

    @signature({"types": ["array"]}, {"types": ["array"]})
    def _func_common(self, items: list[Any], others: list[Any]) -> list[Any]:
        wanted = set(map(_identity, others))
        return [item for item in items if _identity(item) in wanted]

    @signature({"types": ["array"]}, {"types": ["array-string"]}, {"types": ["array"]})
    def _func_having(self, items: list[Any], fields: list[str], values: list[Any]) -> list[Any]:
        wanted = set(map(_identity, values))
        return [item for item in items if any(_identity(item.get(field)) in wanted for field in fields)]

    @signature({"types": ["array"]}, {"types": ["string"]}, {"types": ["string"]})
    def _func_pairs(self, items: list[Any], one: str, many: str) -> list[Any]:
        return [[item[one], each] for item in items for each in item[many]]

    @signature({"types": ["string"]}, {"types": ["string"]})
    def _func_find_all(self, text: str, pattern: str) -> list[Any]:
        return re.findall(pattern, text, re.MULTILINE)

    @signature({"types": []})
    def _func_optional(self, value: Any) -> Any:
        return value


_OPTIONS = jmespath.Options(custom_functions=_Functions())
_FUNCTIONS: Mapping[str, Any] = _Functions.FUNCTION_TABLE
_ONE_BRACE = re.compile(r"\$?\{ *([\w.]+) *\}")
# In these nodes only the first child starts from the top; the others see what it gave.
_CHAINS = {"subexpression", "index_expression", "projection", "value_projection", "filter_projection", "pipe"}


@cache
def _parts(text: str) -> tuple[str | ParsedResult, ...]:
    before, opened, rest = text.partition("{{")
    if slip := _ONE_BRACE.search(before):
        name = slip[1] if "." in slip[1] or slip[1] in ("key", "server") else f"args.{slip[1]}"
        raise ValueError(f"{slip[0]} would be taken as it is. An expression has two braces: {{{{ {name} }}}}")
    if not opened:
        return (before,) if before else ()
    problem = "it has no closing }}"
    for end in re.finditer("(?=}})", rest):
        try:
            expression = jmespath.compile(rest[: end.start()].strip())
        except JMESPathError as error:
            problem = str(error).splitlines()[0].removesuffix(", for expression:").rstrip(":")
        else:
            return (*_parts(before), expression, *_parts(rest[end.start() + 2 :]))
    raise ValueError(f"{text!r} is not a JMESPath expression: {problem}")


def _expressions(template: Any) -> Iterator[ParsedResult]:
    if isinstance(template, str):
        yield from (part for part in _parts(template) if not isinstance(part, str))
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _expressions(item)


def _roots(node: Any, from_top: bool = True) -> Iterator[tuple[str, ...]]:
    kind, children = node["type"], [child for child in node["children"] if isinstance(child, dict)]
    if kind == "function_expression":
        if node["value"] not in _FUNCTIONS:
            raise ValueError(f"there is no function {node['value']}(); there are {', '.join(sorted(_FUNCTIONS))}")
        takes = _FUNCTIONS[node["value"]]["signature"]
        if len(children) != len(takes) and not takes[-1].get("variadic"):
            raise ValueError(f"{node['value']}() takes {len(takes)} arguments, not {len(children)}")
    if from_top and kind == "field":
        yield (node["value"],)
    if from_top and kind == "subexpression" and children[0]["type"] == "field":
        second = children[1]
        while second["type"] in _CHAINS:
            second = second["children"][0]
        if second["type"] == "field":
            yield children[0]["value"], second["value"]
    for n, child in enumerate(children):
        yield from _roots(child, from_top and kind != "expref" and not (n and kind in _CHAINS))


def reads(template: Any) -> set[tuple[str, ...]]:
    """The names that it starts from, as `("args",)` and `("args", "path")`. Raises `ValueError` if it is malformed."""
    return {path for expression in _expressions(template) for path in _roots(expression.parsed)}


def is_expression(template: str) -> bool:
    parts = _parts(template.strip())
    return len(parts) == 1 and not isinstance(parts[0], str)


class _Tracer(TreeInterpreter):
    """JMESPath gives null both for a null and for a name that is not there. This notes which the last one was."""

    def __init__(self, declared: Mapping[int, Collection[str]]) -> None:
        super().__init__(_OPTIONS)
        self._declared = declared  # by the identity of an object
        self.missing: str | None = None

    def visit_field(self, node: Any, value: Any) -> Any:
        if value is not None:
            name = node["value"]
            is_there = isinstance(value, dict) and (name in value or name in self._declared.get(id(value), ()))
            self.missing = None if is_there else name
        return super().visit_field(node, value)

    def visit_index(self, node: Any, value: Any) -> Any:
        if value is not None and not (isinstance(value, list) and -len(value) <= node["value"] < len(value)):
            self.missing = self.missing or f"item {node['value']}"
        return super().visit_index(node, value)

    def visit_literal(self, node: Any, value: Any) -> Any:
        self.missing = None
        return super().visit_literal(node, value)

    def _is_true(self, value: Any) -> bool:
        self.missing = None  # a filter may ask for what only some items have
        return not self._is_false(value)  # type: ignore[attr-defined]


class Lookup(NamedTuple):
    value: Any
    missing: str | None = None  # the name or the item for lack of which the value is null or an empty list
    optional: bool = False


def lookup(template: Any, scope: Mapping[str, Any], fields: Mapping[str, Collection[str]]) -> Lookup:
    """As `render`, with why it has no value. A name in `fields[root]` counts as null if `scope[root]` lacks it."""
    parts = _parts(template) if isinstance(template, str) else ()
    if len(parts) != 1 or isinstance(expression := parts[0], str):
        return Lookup(render(template, scope))
    tracer = _Tracer({id(scope.get(root)): names for root, names in fields.items()})
    value, top = _search(expression, scope, tracer), expression.parsed
    is_optional = top["type"] == "function_expression" and top["value"] == "optional"
    return Lookup(value, tracer.missing if value in (None, []) else None, is_optional)


def _in_its_form(node: Any, scope: Mapping[str, Any]) -> Any:
    """The expression, with each name of an MCP reply changed for that of the form in which it is used."""
    if not isinstance(node, dict) or node["type"] == "expref" or not node["children"]:
        return node
    kind, (first, *rest) = node["type"], node["children"]
    if kind not in (*_CHAINS, "flatten"):
        return node | {"children": [_in_its_form(child, scope) for child in node["children"]]}
    if first["type"] == "field" and kind != "value_projection":
        form = ITEMS
        if kind in ("subexpression", "pipe"):
            form = WRAPPED if ("result",) in _roots(rest[0]) else ""
        if (name := first["value"] + form) in scope:
            first = first | {"value": name}
    return node | {"children": [_in_its_form(first, scope), *rest]}


def _search(expression: ParsedResult, scope: Mapping[str, Any], tracer: _Tracer | None = None) -> Any:
    try:
        return (tracer or TreeInterpreter(_OPTIONS)).visit(_in_its_form(expression.parsed, scope), scope)
    except (JMESPathError, LookupError, TypeError, AttributeError, re.error) as error:
        raise Unmapped(f"{{{{ {expression.expression} }}}} cannot be worked out: {str(error)[:200]}") from None


def holds(condition: str, scope: Mapping[str, Any]) -> bool:
    """Truth as JMESPath has it: all but false, null and what is empty."""
    value = _search(next(_expressions(condition)), scope)
    return bool(value) or (isinstance(value, int | float) and value is not False)


def render(template: Any, scope: Mapping[str, Any]) -> Any:
    """A string that is one expression gives its value, of any type. In a table, one that gives null is left out.

    That is not safe for a request: see `arguments.py`.
    """
    if isinstance(template, dict):
        return {key: value for key, item in template.items() if (value := render(item, scope)) is not None}
    if isinstance(template, list):
        return [render(item, scope) for item in template]
    if not isinstance(template, str):
        return template
    parts = _parts(template)
    if len(parts) == 1 and not isinstance(parts[0], str):
        return _search(parts[0], scope)
    return text(template, scope)


def text(template: str, scope: Mapping[str, Any]) -> str:
    parts = _parts(template)
    return "".join(part if isinstance(part, str) else _text(_search(part, scope), part.expression) for part in parts)


def _text(value: Any, source: str) -> str:
    if value is None:
        raise Unmapped(f"{source} has no value")
    return _identity(value) if isinstance(value, dict | list | bool) else str(value)


def names(template: str, scope: Mapping[str, Any]) -> list[str]:
    """Resources or a business key. An expression that gives a list makes one name for each item."""
    found = [""]
    for part in _parts(template):
        if isinstance(part, str):
            endings = [part]
        else:
            value = _search(part, scope)
            endings = [_text(item, part.expression) for item in (value if isinstance(value, list) else [value])]
        found = [start + ending for start in found for ending in endings]
    return found
