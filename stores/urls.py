"""Database URLs as people have them. No message here repeats a URL, since any part of a bad one may be a password."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from sqlalchemy import URL, exc, make_url

_EXAMPLES = "such as sqlite:///saga.db or postgresql://host/database"
_ENCODE = "In a user name or password, write @ as %40, / as %2F, ? as %3F and % as %25"
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:\[\]\s]*))(?::(?P<port>\d{0,5}))?")
_ENCODED = re.compile(r"(?:[^%]|%[0-9a-fA-F]{2})*")

# Other drivers' options. The first only tune statement caches, which the store does without.
_NEEDLESS = {"prepared_statement_cache_size", "prepared_statement_name_func", "statement_cache_size", "pgbouncer"}
_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout", "database": "dbname", "username": "user"}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_WORDS = {"true": "require", "1": "require", "on": "require", "false": "disable", "0": "disable", "off": "disable"}


def parse(database: str | URL) -> URL:
    """The URL for our own driver: an absolute path for SQLite, and libpq's options for PostgreSQL."""
    url = _read(database) if isinstance(database, str) else database
    backend = url.get_backend_name()
    if backend in ("postgresql", "postgres"):
        options = libpq_options(url.query)
        password = options.pop("password", url.password)
        return url.set(drivername="postgresql+psycopg", password=password, query=options)
    if url.drivername not in ("sqlite", "sqlite+pysqlite", "sqlite+aiosqlite"):
        raise ValueError(f"the database must be SQLite or PostgreSQL, {_EXAMPLES}")
    if url.host or url.username or url.port:
        raise ValueError("a SQLite URL has three slashes before its path: sqlite:///saga.db, sqlite:////data/saga.db")
    if url.database in (None, "", ":memory:") or ":memory:" in url.database or url.query.get("mode") == "memory":
        raise ValueError("a journal in memory would not survive a crash; name a file, such as sqlite:///saga.db")
    if "uri" in url.query:
        raise ValueError("name the SQLite file by its path, without file: and uri=, such as sqlite:///saga.db")
    return url.set(drivername="sqlite", database=str(Path(url.database).expanduser().absolute()))


def libpq_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate another driver's options. One that has no translation is refused, since it may ask for TLS."""
    options: dict[str, Any] = {}
    known = _libpq_keywords()
    for name, value in given.items():
        ours = _RENAMED.get(name, name)
        if name in _NEEDLESS:
            continue
        if ours not in known:
            fix = "pass schema= to the coordinator" if "schema" in name.lower() else "remove it, or use libpq's name"
            raise ValueError(f"PostgreSQL's client has no option {name[:40]!r}: {fix}. For TLS, that is sslmode=")
        if ours == "sslmode":
            value = _SSL_WORDS.get(value.lower(), value.lower()) if isinstance(value, str) else None
            if value not in _SSL_MODES:
                raise ValueError(
                    f"{name}= cannot be understood. Give a URL with sslmode= as one of {', '.join(_SSL_MODES)}, and"
                    " sslrootcert= for a certificate authority of your own"
                )
        if options.setdefault(ours, value) != value:
            raise ValueError(f"the database's options give {ours} twice, under two names; keep one")
    return options


def _libpq_keywords() -> set[str]:
    from psycopg import pq

    return {option.keyword.decode() for option in pq.Conninfo.get_defaults()}


def _read(text: str) -> URL:
    text = text.strip().lstrip("\ufeff")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    scheme, mark, rest = text.partition("://")
    scheme = scheme.lower()
    if mark and scheme.partition("+")[0] in ("postgresql", "postgres"):
        return _read_postgres(rest)
    try:
        return make_url(scheme + mark + rest)
    except (exc.ArgumentError, ValueError):
        raise ValueError(f"the database must be a URL, {_EXAMPLES}") from None


def _read_postgres(text: str) -> URL:
    """SQLAlchemy ends a password at its first @, and would then show the rest as a host. It ends at the last."""
    names = "|".join({*_libpq_keywords(), *_RENAMED, *_NEEDLESS})
    options_start = re.search(rf"\?(?:{names})=|\Z", text)
    assert options_start
    at = text.rfind("@", 0, options_start.start())
    user, _, password = text[: max(at, 0)].partition(":")
    place, _, query = text[at + 1 :].partition("?")
    authority, _, database = place.partition("/")
    hosts = [found for part in authority.split(",") if (found := _HOST.fullmatch(part))]
    if len(hosts) <= authority.count(",") or "/" in user or re.search("@.*/", password):
        raise ValueError(f"the database's URL does not divide into user:password@host:port/database. {_ENCODE}")
    addresses = [unquote(host["v6"] or host["name"]) for host in hosts]
    ports = [host["port"] or "" for host in hosts]
    url = URL.create("postgresql", _decode(user), _decode(password), database=_decode(database))
    if len(hosts) == 1:
        url = url.set(host=addresses[0] or None, port=int(ports[0]) if ports[0] else None)
    else:
        url = url.set(query={"host": ",".join(addresses), "port": ",".join(port or "5432" for port in ports)})
    if any(part and "=" not in part for part in query.split("&")):
        raise ValueError("each option in the database's URL needs a value, as in ?sslmode=require")
    pairs = parse_qsl(query, keep_blank_values=True)
    return url.update_query_pairs(pairs, append=True)


def _decode(text: str) -> str | None:
    """Text that cannot be the result of percent-encoding is meant as it stands."""
    try:
        return (unquote(text, errors="strict") if _ENCODED.fullmatch(text) else text) or None
    except UnicodeDecodeError:
        return text
