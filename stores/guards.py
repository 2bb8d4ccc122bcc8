"""Views that guard our tables against an application's own migrations, which take them for leftovers.

A *blocker* depends on the tables, so PostgreSQL refuses to drop them, and its error shows the view's name. A *marker*
depends on nothing, so it outlives them on both databases, and tells a loss from a first use. Schema tools that compare
or reflect tables pass over views.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, Table, text

from .schema import RENAMED

PREVENTION = "To prevent this, pass saga.alembic.include_object to context.configure in Alembic's env.py"

_PRESENT = {
    "sqlite": text("SELECT name FROM sqlite_master"),
    "postgresql": text(
        "SELECT relname FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace"
        " WHERE relname = ANY(CAST(:names AS name[]))"
        " AND coalesce(nspname = CAST(:schema AS name), pg_catalog.pg_table_is_visible(c.oid))"
    ),
}


def present(connection: Connection, schema: str | None, names: Collection[str]) -> set[str]:
    """Which of these tables, views and indexes exist, all at one moment."""
    found = connection.scalars(_PRESENT[connection.dialect.name], {"names": list(names), "schema": schema})
    return set(found).intersection(names)


def is_ours(table: Table, columns: Iterable[str]) -> bool:
    """Whether a table that has this one's name, and these columns, is this one and not the application's."""
    return {column.name for column in table.c} - RENAMED <= set(columns)


def qualified(connection: Connection, schema: str | None, name: str) -> str:
    """One of our names, for `exec_driver_sql`."""
    return f"{connection.dialect.identifier_preparer.quote_identifier(schema)}.{name}" if schema else name


def drop_views(connection: Connection, schema: str | None, *names: str) -> None:
    for name in names:
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {qualified(connection, schema, name)}")


@dataclass(frozen=True)
class Guard:
    tables: Collection[Table]
    marker: str
    blocker: str
    note: str  # for whoever comes across either view. It is put between single quotes

    def views(self, connection: Connection, schema: str | None) -> dict[str, str]:
        """The query of each view that this database should have. Neither names a column, so columns can change."""
        views = {self.marker: f"SELECT CAST('{self.note}' AS text) AS note"}
        if connection.dialect.name == "postgresql":
            tables = ", ".join(qualified(connection, schema, table.name) for table in self.tables)
            views[self.blocker] = f"{views[self.marker]} WHERE 1 = 1 OR EXISTS (SELECT FROM {tables})"
        return views

    def install(self, connection: Connection, schema: str | None) -> list[str]:
        """Create the views that are missing, and return their names."""
        return create_views(connection, schema, self.views(connection, schema))

    def remove(self, connection: Connection, schema: str | None) -> None:
        drop_views(connection, schema, self.blocker, self.marker)


def create_views(connection: Connection, schema: str | None, queries: dict[str, str]) -> list[str]:
    missing = sorted(queries.keys() - present(connection, schema, queries))
    for name in missing:
        connection.exec_driver_sql(f"CREATE VIEW {qualified(connection, schema, name)} AS {queries[name]}")
    return missing
