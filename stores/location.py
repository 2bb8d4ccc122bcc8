"""Which PostgreSQL server, database and schema a journal is in, to tell whether another connection reaches it.

A URL cannot tell, since poolers and proxies give one database many. Nor can anything that is stored, which a copy or
a standby has too. So a server is known by the microsecond at which it started, and is asked again after a mismatch.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import event

from .schema import sagas
from .store import Store
from .writer import retried

# Numbers, since how a driver returns text depends on the connection's encoding.
DATABASE = (
    "(date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8",
    "(SELECT oid::int8 FROM pg_database WHERE datname = current_database())",
)
# Where the tables are, or else where they will be made.
_LOCATION = f"""
SELECT {", ".join(DATABASE)}, coalesce(
    (SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE pg_class.oid = to_regclass('{sagas.name}')),
    current_schema())
"""


class Location(NamedTuple):
    database: tuple[int, ...]  # the values of `DATABASE`
    schema: str | None


_known: WeakKeyDictionary[Store, Location] = WeakKeyDictionary()


def follow(store: Store) -> None:
    """Ask each new connection. To ask while the application holds one could wait for a pooler that has no other."""
    event.listen(store.engines[0], "connect", lambda driver, _: _ask(store, driver))


def _ask(store: Store, driver: Any) -> Location:
    *database, schema = driver.execute(_LOCATION).fetchone()
    driver.rollback()
    _known[store] = found = Location(tuple(database), store.schema or schema)
    return found


def last_known(store: Store) -> Location:
    return _known.get(store) or current(store)


@retried
def current(store: Store) -> Location:
    with store.connection() as connection:
        try:
            return _ask(store, connection.connection.driver_connection)
        except BaseException:
            connection.invalidate()
            raise
