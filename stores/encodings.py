"""The journal's text in a PostgreSQL database of any encoding, whatever `client_encoding` a connection is given.

Events are ASCII already. Names are not: the ids of sagas, effects, labels and commuting groups. The journal's
connections use the database's own encoding, so the server converts nothing and every process stores a name alike. A
character that the encoding lacks is stored as an escape, which starts with a control character that no id can have.
"""

from __future__ import annotations

import re
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg.adapt import Buffer, PyFormat
from psycopg.types.string import StrDumperUnknown, TextLoader

from .errors import StoreError

_ESCAPE = re.compile("\x1a(0[0-9a-f]{5})")
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_NO_CODEC = ("SQL_ASCII", "EUC_TW", "MULE_INTERNAL")  # psycopg cannot decode these. The first means "any bytes"
# From a client in one of these, a SQL_ASCII database takes only ASCII.
_CLIENT_ONLY = ("BIG5", "GB18030", "GBK", "JOHAB", "SHIFT_JIS_2004", "SJIS", "UHC")

# What a connection had before `adopt`: its client encoding, and its adapters for text.
_before: WeakKeyDictionary[psycopg.Connection[Any], tuple[str, Any, Any]] = WeakKeyDictionary()


def escape(text: str, codec: str) -> str:
    def character(found: re.Match[str]) -> str:
        is_held = found[0].encode(codec, "ignore").decode(codec, "ignore") == found[0]
        return found[0] if is_held else f"\x1a{ord(found[0]):06x}"

    return text if codec == "utf-8" or text.isascii() else _NOT_ASCII.sub(character, text)


class _Dumper(StrDumperUnknown):
    def dump(self, obj: str) -> Buffer | None:
        assert self.connection
        return super().dump(escape(obj, self.connection.info.encoding))


class _Loader(TextLoader):
    def load(self, data: Buffer) -> str:
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), str(super().load(data)))


def setting(connection: psycopg.Connection[Any], name: str) -> str:
    """As the server reported it. `connection.info` would need a codec to read it."""
    return (connection.pgconn.parameter_status(name.encode()) or b"UTF8").decode()


def require_text(connection: psycopg.Connection[Any]) -> None:
    """Have psycopg decode text on a new connection. SQLAlchemy's first query needs that."""
    client = setting(connection, "client_encoding")
    if client in ("EUC_TW", "MULE_INTERNAL"):
        raise StoreError(
            f"psycopg cannot use the encoding {client}. Add ?client_encoding=utf8 to the database's URL, or keep the"
            " journal in a database made with ENCODING 'UTF8'"
        )
    if client == "SQL_ASCII":  # psycopg would return bytes
        _set_client_encoding(connection, "UTF8")


def adopt(connection: psycopg.Connection[Any], schema: str | None) -> None:
    """Set up a new connection for the journal."""
    require_text(connection)
    server, client = setting(connection, "server_encoding"), setting(connection, "client_encoding")
    if server == "SQL_ASCII" and client in _CLIENT_ONLY:
        _set_client_encoding(connection, "UTF8")
    else:
        _set_client_encoding(connection, client if server in _NO_CODEC else server)
    codec, adapters = connection.info.encoding, connection.adapters
    if schema and escape(schema, codec) != schema:
        raise StoreError(f"the database's encoding, {server}, cannot hold the schema's name {schema!r}. Choose another")
    loader = adapters.get_loader(adapters.types["text"].oid, psycopg.pq.Format.TEXT)
    _before[connection] = client, adapters.get_dumper(str, PyFormat.AUTO), loader
    if codec != "utf-8":
        adapters.register_dumper(str, _Dumper)
        adapters.register_loader("text", _Loader)


def restore(connection: psycopg.Connection[Any]) -> None:
    """Undo `adopt`, for the application's SQL, whose text must be neither escaped nor converted differently."""
    client, dumper, loader = _before.pop(connection)
    if connection.info.encoding != "utf-8":
        connection.adapters.register_dumper(str, dumper)
        connection.adapters.register_loader("text", loader)
    _set_client_encoding(connection, client)


def _set_client_encoding(connection: psycopg.Connection[Any], name: str) -> None:
    """PgBouncer keeps this setting for each of its clients."""
    if setting(connection, "client_encoding") != name:
        connection.execute(psycopg.sql.SQL("SET client_encoding = {}").format(name))
        connection.commit()
