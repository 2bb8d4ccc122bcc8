"""The rows of a chat's sagas. Every turn reads them, so this goes straight to the driver, for many chats at once."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import select

from . import migrate
from .schema import AT_REST, sagas, version

if TYPE_CHECKING:
    from .store import Store


class Head(NamedTuple):
    """A saga's row. Any change to its history or its inbox changes `epoch`, `write_no` or `mail`."""

    id: str
    uid: str
    state: str
    epoch: int
    write_no: int
    mail: int
    optional: bool  # it is at rest, and not of the turn that asks


class Ask(NamedTuple):
    """For the `most` sagas that changed last, the optional ones behind all others. The ids' starts are ASCII."""

    chat: str
    turn: str
    most: int


_COLUMNS = ", ".join(Head._fields[:-1])
_ROWS = f"""SELECT {_COLUMNS}, ({{at_rest}}) AND (id < {{2}} OR id >= {{3}}) AS optional FROM ({{sagas}}) s
    WHERE id >= {{0}} AND id < {{1}} ORDER BY optional, updated DESC LIMIT {{4}}"""
_ON_SQLITE = "SELECT h.*, ({version}) FROM ({rows}) h"
_ON_POSTGRES = f"""SELECT ({{version}}), to_json(ARRAY(SELECT json_build_array({_COLUMNS}, optional) FROM ({{rows}}) h))
    FROM jsonb_array_elements($1::jsonb) WITH ORDINALITY AS asks(ask, n) ORDER BY n"""
# The planner cannot see the ranges, and takes each for a share of the table.
_SETTINGS = "SELECT set_config('jit', 'off', true), set_config('enable_seqscan', 'off', true)"


def _values(ask: Ask) -> tuple[Any, ...]:
    chat, turn, most = ask
    return chat, chat[:-1] + chr(ord(chat[-1]) + 1), turn, turn[:-1] + chr(ord(turn[-1]) + 1), most


class Heads:
    def __init__(self, store: Store) -> None:
        self._store, dialect = store, store.engine.dialect
        self._is_postgres = dialect.name == "postgresql"
        at_rest = AT_REST.compile(dialect=dialect, compile_kwargs={"literal_binds": True, "include_table": False})
        table, stored_version = (store.compile(select(it))[0].replace("%%", "%") for it in (sagas, version))
        if self._is_postgres:
            whole, values = _ON_POSTGRES, [*(f"(ask->>{n})" for n in range(4)), "(ask->>4)::int"]
        else:
            whole, values = _ON_SQLITE, [f"?{n + 1}" for n in range(5)]
        self._text = whole.format(version=stored_version, rows=_ROWS.format(*values, at_rest=at_rest, sagas=table))

    def read(self, asks: Sequence[Ask]) -> list[list[Head]]:
        """In one round trip."""
        values = [_values(ask) for ask in asks]
        with self._connection() as connection:
            found = (
                self._from_postgres(connection, values) if self._is_postgres else self._from_sqlite(connection, values)
            )
        for stored_version, rows in found:
            if rows:
                migrate.require_current(stored_version)
        return [list(map(Head._make, rows)) for _, rows in found]

    def _from_postgres(self, connection: Any, values: list[tuple[Any, ...]]) -> list[tuple[str | None, Any]]:
        from .pipeline import Pipeline

        line = Pipeline(connection, {"settings": _SETTINGS, "read": self._text}.__getitem__)
        answers = line.run(("settings",), ("read", json.dumps(values).encode()), rows_of=1)
        return [(found and found.decode(), json.loads(rows.decode(errors="replace"))) for found, rows in answers]

    def _from_sqlite(self, connection: Any, values: list[tuple[Any, ...]]) -> list[tuple[str | None, Any]]:
        answers = (connection.execute(self._text, it).fetchall() for it in values)
        return [(rows[0][-1] if rows else None, [row[:-1] for row in rows]) for rows in answers]

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        self._store.prepare()
        with self._store._translated():
            pooled = self._store.engine.raw_connection()
            try:
                yield pooled.driver_connection
            except BaseException:
                pooled.invalidate()
                raise
            pooled.close()
