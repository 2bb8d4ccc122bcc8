"""Brings a database's schema up to this release. Alembic is imported only when there is something to do."""

import threading
from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table

from .errors import StoreError
from .schema import VERSION, VERSION_TABLE

_alembic = threading.Lock()  # its migration context is a module global


def stored_version(connection: Connection, schema: str | None) -> str | None:
    """The schema's version, or None if there is no schema. Refuses one from a later release."""
    if not inspect(connection).has_table(VERSION_TABLE, schema):
        return None
    version: str | None = connection.scalar(select(table(VERSION_TABLE, column("version_num"), schema=schema)))
    if version is not None and version > VERSION:
        raise StoreError(
            f"the journal's schema is version {version}, and this release of staged-saga knows up to {VERSION}."
            " Nothing was changed. Upgrade staged-saga here"
        )
    return version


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
