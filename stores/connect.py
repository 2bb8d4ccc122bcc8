"""From a database URL to a store. Nothing connects until the store is first used."""

from __future__ import annotations

from pathlib import Path

from sqlalchemy import create_engine, exc, make_url

from .store import Store

_EXAMPLES = "such as sqlite:///saga.db or postgresql://user:password@host/database"


def open_store(database: str, *, schema: str | None = None, migrate: bool = True) -> Store:
    try:
        url = make_url(database.strip())
    except (exc.ArgumentError, ValueError):
        raise ValueError(f"the database must be a URL, {_EXAMPLES}") from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        from .sqlite import SqliteStore

        if url.database in (None, "", ":memory:"):
            raise ValueError("a journal in memory would not survive a crash; name a file, such as sqlite:///saga.db")
        url = url.set(drivername="sqlite", database=str(Path(url.database).expanduser().absolute()))
        return SqliteStore(create_engine(url, max_overflow=-1), migrate=migrate)
    if backend in ("postgresql", "postgres"):
        from .postgres import PostgresStore

        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "5", **url.query})
        return PostgresStore(
            create_engine(url, connect_args={"prepare_threshold": None}), schema=schema, migrate=migrate
        )
    raise ValueError(f"the database must be SQLite or PostgreSQL, {_EXAMPLES}")
