"""From a URL or an engine to a store, with pools of its own. Nothing connects until the store is first used."""

from __future__ import annotations

from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import URL, Engine, create_engine, event

from . import file_modes, forks, location, patches, sqlalchemy_patches, urls
from .store import Store

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Database: TypeAlias = "str | URL | Engine | AsyncEngine"

# A peer that is gone without a word is noticed in about 25 seconds.
_LIBPQ_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_MAX_NAME = 63  # bytes. PostgreSQL cuts a longer name


def open_store(database: Database, *, schema: str | None = None, migrate: bool = True) -> Store:
    theirs = getattr(database, "sync_engine", database)
    if not isinstance(theirs, str | URL | Engine):
        raise TypeError(
            "the database must be a URL, such as sqlite:///saga.db, or a SQLAlchemy engine,"
            f" not {type(database).__name__}"
        )
    if not isinstance(migrate, bool):
        raise TypeError(f"migrate must be True or False, not {type(migrate).__name__}")
    store = _open(theirs, schema, migrate)
    sqlalchemy_patches.mute_class_listeners(store.engines[0])
    store.app_engine = theirs if isinstance(theirs, Engine) else None
    return store


def _open(theirs: str | URL | Engine, schema: str | None, migrate: bool) -> Store:
    options: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    if not isinstance(theirs, Engine):
        url = urls.parse(theirs)
    elif theirs.driver in ("psycopg", "pysqlite") and not theirs.dialect.is_async:
        url, options["creator"] = urls.parse(theirs.url), partial(_connect_as, theirs)
    else:
        url, arguments = urls.parse(theirs.url), _connect_args(theirs)

    if url.get_backend_name() == "sqlite":
        from .sqlite import SqliteStore

        if schema is not None:
            raise ValueError("SQLite has no schemas: leave out schema=, and give the journal a file of its own")
        if isinstance(theirs, Engine):  # the application may connect before the journal does
            file_modes.create(str(url.database))
        options |= {"connect_args": {**arguments, "check_same_thread": False}, "max_overflow": -1}
        return SqliteStore(create_engine(url, poolclass=forks.pool_on(url.database), **options), migrate=migrate)

    from .postgres import PostgresStore

    _check_schema(schema)
    # Options can hold secrets, and an engine shows its URL's.
    hidden = {name: value for name, value in url.query.items() if name not in ("host", "port")}
    options["connect_args"] = {**_LIBPQ_DEFAULTS, **hidden, **urls.libpq_options(arguments)}
    engine = create_engine(
        url.difference_update_query(hidden), poolclass=forks.pool_on(None), pool_timeout=10, **options
    )
    location.follow(store := PostgresStore(engine, schema=schema, migrate=migrate))
    return store


def _check_schema(schema: object) -> None:
    if schema is not None and not (
        isinstance(schema, str)
        and schema.isprintable()
        and schema == schema.strip()
        and 0 < len(schema.encode()) <= _MAX_NAME
        and not schema.startswith("pg_")
        and set(schema).isdisjoint("[]")  # SQLAlchemy cannot substitute those
    ):
        raise ValueError(
            f"schema must be a printable name of 1 to {_MAX_NAME} bytes that does not start with pg_, and has no"
            f" square bracket or space at either end, not {schema!r:.80}"
        )


def _connect_as(theirs: Engine) -> Any:
    """A new connection, made as the engine makes its own, with its arguments, creator and events, outside its pool."""
    pool = theirs.pool.recreate()
    if theirs.driver == "psycopg":
        from . import encodings

        event.listen(pool, "connect", lambda connection, _: encodings.require_text(connection), insert=True)
    pooled = Context().run(pool.connect)  # it outlives the request that happens to need it, and its tenant
    connection: Any = pooled.dbapi_connection
    if theirs.driver == "psycopg":
        connection.saga_info = dict(pooled.info)  # what one listener has left for another
    pooled.detach()
    connection.commit()  # what a listener has set
    return connection


def _connect_args(theirs: Engine) -> dict[str, Any]:
    """What an engine of another driver adds to its URL. Connecting without that could drop TLS."""
    given = patches.connect_arguments(theirs)
    if given is None:
        raise ValueError(
            f"this {theirs.driver} engine connects through a creator or listeners of its own, which the journal cannot"
            " run: it uses sync psycopg, or sqlite3. Pass a URL, or a sync engine of that driver that is set up alike"
        )
    from_url = theirs.dialect.create_connect_args(theirs.url)[1]
    arguments = {name: value for name, value in given.items() if from_url.get(name) != value}
    for name in ("context", "prepare_threshold"):  # psycopg's own, which say nothing of where or how to connect
        arguments.pop(name, None)
    if settings := arguments.pop("server_settings", None):  # asyncpg's
        pairs = (f"{name}={value}".replace("\\", "\\\\").replace(" ", "\\ ") for name, value in settings.items())
        arguments["options"] = " ".join(f"-c {pair}" for pair in pairs)
    return arguments
