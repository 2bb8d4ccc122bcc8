"""Checking a value against a tool's JSON Schema. Only the extras whose tools have schemas install `jsonschema`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonschema.exceptions import ValidationError


def errors_in(value: Any, schema: Mapping[str, Any]) -> list[ValidationError]:
    """A schema that is broken, or refers elsewhere, is the tool's to apply."""
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    try:
        return list(validator_for(schema, Draft202012Validator)(schema, registry=Registry()).iter_errors(value))
    except Exception:
        return []


def worded(errors: Iterable[ValidationError]) -> str | None:
    from jsonschema.exceptions import best_match

    error = best_match(errors)
    return error and f"{'.'.join(map(str, error.absolute_path)) or 'arguments'}: {error.message[-300:]}"


def misfit(value: Any, schema: Mapping[str, Any]) -> str | None:
    """How a value breaks a tool's schema."""
    return worded(errors_in(value, schema))
