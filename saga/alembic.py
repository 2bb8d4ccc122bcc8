"""For the `env.py` of an application whose Alembic migrations share a database with the journal."""

from __future__ import annotations

from sqlalchemy import Table

from .stores import guards, once, schema

__all__ = ["include_object"]

_OURS = {table.name: table for table in (*schema.TABLES, *once.metadata.tables.values())}


def include_object(item: object, name: str | None, type_: str, reflected: bool, compare_to: object) -> bool:
    """Keep autogenerate from dropping our tables. Pass it as `context.configure(include_object=include_object)`.

    A table is known by its name and its columns, so this serves any schema, and leaves the application's own alone.
    """
    if not (isinstance(item, Table) and reflected and compare_to is None and item.name in _OURS):
        return True
    return not guards.is_ours(_OURS[item.name], (column.name for column in item.c))
