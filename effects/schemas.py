"""Checking a value against a tool's JSON Schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def misfit(value: Any, schema: Mapping[str, Any]) -> str | None:
    """How a value breaks a tool's schema. A schema that is broken, or refers elsewhere, is the tool's to apply."""
    # Only the extras whose tools have schemas install these.
    from jsonschema.exceptions import best_match
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    try:
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception:
        return None
    return error and f"{'.'.join(map(str, error.absolute_path)) or 'arguments'}: {error.message[-300:]}"
