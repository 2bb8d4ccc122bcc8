"""The environment variables that name the journal, for `Coordinator()` and for the commands."""

from __future__ import annotations

import os

DATABASE_VARIABLE = "SAGA_DATABASE_URL"
SCHEMA_VARIABLE = "SAGA_SCHEMA"


def database() -> str | None:
    return _read(DATABASE_VARIABLE)


def schema() -> str | None:
    return _read(SCHEMA_VARIABLE)


def _read(variable: str) -> str | None:
    """A blank value counts as unset."""
    return os.environ.get(variable, "").strip() or None
