"""Where a PostgreSQL journal is that was given no `schema`: wherever its connections' `search_path` finds one.

That path can change, or differ between processes. A second journal would then repeat the first one's work.
"""

from __future__ import annotations

from sqlalchemy import Connection, text

from .errors import StoreError
from .schema import MARKER, VERSION_TABLE

_NOTE = "found by search_path"  # the marker's comment, in a journal that was created or upgraded with no `schema`
_RELATIONS = "pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace"
_STAY = text(
    f"SELECT set_config('search_path', quote_ident(nspname), true) FROM {_RELATIONS}"
    f" WHERE c.oid = coalesce(to_regclass('{VERSION_TABLE}'), to_regclass('{MARKER}'))"
)
# A schema for each tenant or test is common, and none of those is `public`.
_OTHERS = text(
    f"SELECT nspname, current_schema() FROM {_RELATIONS} WHERE relname = '{MARKER}'"
    f" AND obj_description(c.oid, 'pg_class') = '{_NOTE}' AND 'public' IN (nspname, current_schema())"
)


def settle(connection: Connection) -> None:
    """Before a migration. Keep it to the schema of the journal that is found; if none is, refuse to make a second."""
    if connection.execute(_STAY).first() is None and (other := connection.execute(_OTHERS).first()):
        there, here = other
        raise StoreError(
            f"this database has a journal in the schema {there!r}, which this connection's search_path does not reach."
            f" A second would repeat finished work, so none was made. Pass schema={there!r} to use it, or"
            f" schema={here!r} if you mean to have two. Commands take --schema"
        )


def note(connection: Connection) -> None:
    connection.exec_driver_sql(f"COMMENT ON VIEW {MARKER} IS '{_NOTE}'")
