"""Checks a database's schema, and brings it up to this release. Alembic is imported only when there is work for it."""

import logging
import threading
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Connection, Table, inspect, select
from sqlalchemy.schema import CreateIndex

from . import guards, search_path
from .errors import LaterSchema, LostTables, StoreError
from .schema import ADDED, MARKER, STATUS, STATUS_VIEW, TABLES, VERSION, VERSION_TABLE, sagas, version

log = logging.getLogger("saga")

GUARD = guards.Guard(
    TABLES,
    marker=MARKER,
    blocker="saga_keep_these_tables_see_saga_alembic_include_object",
    note="staged-saga keeps its journal here, and would repeat finished work without it. Do not drop its tables."
    " In env.py, give Alembic saga.alembic.include_object",
)
_INDEXES = {str(index.name): index for table in TABLES for index in table.indexes}
_NAMES = [GUARD.marker, *(table.name for table in TABLES)]

_alembic = threading.Lock()  # its migration context is a module global


def stored_version(connection: Connection, schema: str | None, *, seen_before: bool = False) -> str | None:
    """The schema's version, or None if there never was one. Refuses one from a later release, or with tables lost."""
    names, found = guards.present(connection, schema, _NAMES), None
    if VERSION_TABLE in names:
        found = connection.scalar(select(version), execution_options=within(schema))
    if found is None:
        if seen_before or GUARD.marker in names or _remains(connection, schema, names):
            raise _lost(_missing(names, VERSION))
    elif found > VERSION:
        require_current(found)
    # Look twice, since another process may have added tables and raised the version after the first look.
    elif _missing(names, found) and (missing := _missing(guards.present(connection, schema, _NAMES), found)):
        raise _lost(missing)
    return found


def within(schema: str | None) -> dict[str, object]:
    """A map from None to None would name the first schema of the search path, where the tables may not be."""
    return {"schema_translate_map": {None: schema} if schema else None}


def _missing(names: Collection[str], found: str) -> list[str]:
    return [it.name for it in TABLES if it.name not in names and (found == VERSION or it.name not in ADDED)]


def _remains(connection: Connection, schema: str | None, names: Collection[str]) -> list[Table]:
    """Those of the named tables that are the journal's."""
    columns = inspect(connection).get_columns
    named = (table for table in TABLES if table.name in names)
    return [table for table in named if guards.is_ours(table, (it["name"] for it in columns(table.name, schema)))]


def _lost(tables: Collection[str]) -> LostTables:
    if not tables:
        what = f"the row in {VERSION_TABLE}, so its tables were emptied, or dropped and made again"
    elif len(tables) == len(TABLES):
        what = "all its tables"
    else:
        what = ", ".join(tables)
    return LostTables(
        f"the journal has lost {what}. The likely cause is a migration of the application's. A new journal would repeat"
        " finished work, so none was made. Restore it from a backup, or start an empty one with"
        f" `saga migrate --start-over`. {guards.PREVENTION}"
    )


def require_current(found: str | None) -> None:
    """Raise unless `found`, the version that a statement saw, is the one that this release reads and writes."""
    if found == VERSION:
        return
    if found is None:
        raise _lost(())
    if found > VERSION:
        raise LaterSchema(
            f"the journal's schema is version {found}, and this release of staged-saga knows up to {VERSION}."
            " Nothing was changed. Upgrade staged-saga here"
        )
    raise StoreError(
        f"the journal's schema has gone back from version {VERSION} to {found}, as after a restore. Nothing was"
        " changed. Run `saga migrate`"
    )


def upgrade(connection: Connection, schema: str | None) -> None:
    """Run the migrations in the caller's transaction, which must hold the migration lock."""
    from alembic import command
    from alembic.config import Config

    config = Config(
        attributes={"connection": connection, "version_table": VERSION_TABLE, "version_table_schema": schema}
    )
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    guards.drop_views(connection, schema, GUARD.blocker)  # a migration may add or drop a table
    with _alembic:
        command.upgrade(config, "head")
    repair(connection, schema)
    if schema is None and connection.dialect.name == "postgresql":
        search_path.note(connection)


def repair(connection: Connection, schema: str | None) -> list[str]:
    """Create the views and indexes that are missing, and return their names. It needs the migration lock too."""
    made = GUARD.install(connection, schema)
    if connection.dialect.name == "postgresql":
        status = STATUS.format(sagas=guards.qualified(connection, schema, sagas.name))
        made += guards.create_views(connection, schema, {STATUS_VIEW: status})
    for name in (indexes := _missing_indexes(connection, schema)):
        connection.execute(CreateIndex(_INDEXES[name]), execution_options=within(schema))
    return made + indexes


def warn_of_missing_indexes(connection: Connection, schema: str | None) -> None:
    """Autogenerate drops a table's indexes first. Outside a transaction they stay dropped, though the table is kept."""
    if missing := _missing_indexes(connection, schema):
        log.warning("the journal is slow without its indexes %s. Run `saga migrate`", ", ".join(missing))


def _missing_indexes(connection: Connection, schema: str | None) -> list[str]:
    return sorted(_INDEXES.keys() - guards.present(connection, schema, _INDEXES))


def start_over(connection: Connection, schema: str | None) -> None:
    """Replace what is left of a journal that has lost tables with an empty one. It needs the migration lock too."""
    try:
        stored_version(connection, schema)  # it may have been restored or replaced meanwhile
    except LostTables:
        GUARD.remove(connection, schema)
        guards.drop_views(connection, schema, STATUS_VIEW)
        for table in _remains(connection, schema, guards.present(connection, schema, _NAMES)):
            connection.exec_driver_sql(f"DROP TABLE {guards.qualified(connection, schema, table.name)}")
        upgrade(connection, schema)
