"""Brings a database's schema up to this release. Alembic is imported only when there is something to do."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, select

from .errors import LaterSchema, StoreError
from .schema import VERSION, VERSION_TABLE, version

_alembic = threading.Lock()  # its migration context is a module global


def stored_version(connection: Connection, schema: str | None) -> str | None:
    """The schema's version, or None if there is no schema. Refuses one from a later release."""
    if not inspect(connection).has_table(VERSION_TABLE, schema):
        return None
    found: str | None = connection.scalar(select(version), execution_options={"schema_translate_map": {None: schema}})
    if found is not None and found > VERSION:
        require_current(found)
    return found


def require_current(found: str | None) -> None:
    """Raise unless `found`, the version that a statement saw, is the one that this release reads and writes."""
    if found == VERSION:
        return
    if found is not None and found > VERSION:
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
    with _alembic:
        command.upgrade(config, "head")
