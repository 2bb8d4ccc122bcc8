"""A caller's arguments, read as servers read them. Most take more than their schemas say."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import groupby
from typing import Any

from jsonschema.exceptions import ValidationError
from pydantic import FiniteFloat, TypeAdapter

from ..effects.schemas import errors_in, worded
from ._upstream import Json, ServerError

Path = tuple[str | int, ...]

_DEEPEST = 4  # text that holds an object, which holds text in turn
# Servers drop unknown names and repeated items. And a validator finds that 19.99 is no multiple of 0.01.
_OFTEN_IGNORED = ("additionalProperties", "unevaluatedProperties", "uniqueItems", "multipleOf")


def _parsed(kind: type, text: Any) -> Any:
    if not isinstance(value := json.loads(text), kind):
        raise ValueError("it is another kind of value")
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    "integer": TypeAdapter(int).validate_python,
    "number": TypeAdapter(FiniteFloat).validate_python,
    "boolean": TypeAdapter(bool).validate_python,
    "object": partial(_parsed, dict),
    "array": partial(_parsed, list),
    "null": partial(_parsed, type(None)),
}


def as_meant(arguments: Json, schema: Json) -> Json:
    """The arguments, with a value such as "5" or "true" converted where the schema does not take it as it is."""
    for _ in range(_DEEPEST):
        changes = [change for error in errors_in(arguments, schema) for change in _conversions(error)]
        if not changes:
            break
        arguments = deepcopy(arguments)
        for (*outer, last), value in changes:
            holder: Any = arguments
            for key in outer:
                holder = holder[key]
            holder[last] = value
    return arguments


def _branches(error: ValidationError) -> list[list[ValidationError]]:
    """For `anyOf` and `oneOf`: the errors of each alternative."""
    return [list(errors) for _, errors in groupby(error.context or (), lambda it: it.relative_schema_path[0])]


def _conversions(error: ValidationError) -> list[tuple[Path, Any]]:
    if error.validator == "type" and error.absolute_path:
        wanted: Any = error.validator_value
        for kind in _READERS if isinstance(wanted, list) else [wanted]:
            with suppress(KeyError, TypeError, ValueError, RecursionError):
                if kind in wanted:
                    return [(tuple(error.absolute_path), _READERS[kind](error.instance))]
    ways = [[_conversions(it) for it in errors] for errors in _branches(error)]
    closest = min(filter(any, ways), key=lambda way: way.count([]), default=[])
    return [change for changes in closest for change in changes]


def misfit(arguments: Json, schema: Json, exact: Collection[str] = ()) -> str | None:
    """How they break the schema in a way that servers refuse. The `exact` ones, which a contract gave, must fit."""

    def refused() -> Iterator[ValidationError]:
        for error in errors_in(arguments, schema):
            if (error.absolute_path and error.absolute_path[0] in exact) or not _may_pass(error, arguments, schema):
                yield error

    return worded(refused())


def _may_pass(error: ValidationError, arguments: Json, schema: Json) -> bool:
    if error.instance is None and error.absolute_path and isinstance(error.absolute_path[-1], str):
        return not _is_required(tuple(error.absolute_path), arguments, schema)
    if error.validator == "type" and type(error.instance) in (int, float):  # as a count of seconds
        return isinstance(error.schema, dict) and error.schema.get("format") in ("date-time", "duration")
    if error.validator == "oneOf" and not error.context:  # it fits more than one
        return True
    has_a_way = any(all(_may_pass(it, arguments, schema) for it in errors) for errors in _branches(error))
    return has_a_way or error.validator in _OFTEN_IGNORED


def _is_required(path: Path, arguments: Json, schema: Json) -> bool:
    """Null is how many clients leave a value out."""
    holder = without = deepcopy(arguments)
    for key in path[:-1]:
        holder = holder[key]  # type: ignore[index]
    del holder[str(path[-1])]
    errors = list(errors_in(without, schema))
    for error in errors:
        errors += error.context or ()
    missed = (it for it in errors if it.validator == "required" and tuple(it.absolute_path) == path[:-1])
    return any(path[-1] in it.validator_value for it in missed)  # type: ignore[operator]


def were_refused(tool: str, error: ServerError, arguments: Json, schema: Json) -> bool:
    """Whether an error came from checking the arguments, before the tool ran: by the words of the common SDKs."""
    name, text = re.escape(tool), str(error)
    its_own = "|".join(map(re.escape, schema.get("properties") or ()))
    naming_it = (
        rf"Error executing tool {name}: \d+ validation errors? for \w+Arguments\n({its_own})[.\n]",
        rf"Error executing tool {name}: Resolver for parameter \S+ could not resolve: elicitation was ",
        rf"\d+ validation errors? for call\[{name}\]",
        rf"(MCP error -32602: )*(Input validation error: )?Invalid arguments for tool {name}: ",
    )
    if any(re.match(pattern, text) for pattern in naming_it):
        return True
    # A tool may raise these itself, after it has acted.
    in_general = "Input validation error: ", "MCP error -32602: (?!.*[Oo]utput)"
    return any(re.match(pattern, text) for pattern in in_general) and bool(errors_in(arguments, schema))
