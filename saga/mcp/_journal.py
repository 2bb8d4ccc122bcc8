"""Where the gateway's journal is."""

from __future__ import annotations

import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from ..effects.declarative.reading import ConfigError
from ..stores.migrate import GUARD
from ..stores.schema import VERSION_TABLE
from ._config import expand
from ._format import Config

log = logging.getLogger("saga")


def url(config: Config, source: Path) -> str:
    """A client starts the gateway in any folder, so a relative path must not depend on that."""
    if config.database is None:
        return f"sqlite:///{quote(str(_default(source)))}"
    given = expand(config.database, source, "database").strip()
    file = given.removeprefix("sqlite:///")
    folder = quote(str(source.absolute().parent))
    return given if file == given else f"sqlite:///{os.path.join(folder, os.path.expanduser(file))}"


def _default(source: Path) -> Path:
    """NAME.db, unless that is somebody else's. A server's own database often has the name of its contract file."""
    name = source.name.removesuffix(".toml")
    usual, spare = source.absolute().with_name(f"{name}.db"), source.absolute().with_name(f"{name}.saga.db")
    if spare.exists():
        return spare
    if not (tables := _tables(usual, source)) or VERSION_TABLE in tables or GUARD.marker in tables:
        return usual
    log.warning("%s is not a journal, and is left alone. The journal is %s", usual, spare)
    return spare


def _tables(file: Path, source: Path) -> list[str]:
    if not file.exists():
        return []
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as connection:
            return [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
    except sqlite3.Error as error:
        problem = f"{file} would be its journal, but cannot be read as one ({error}), and was left alone"
        raise ConfigError(source, f'{problem}. If it is not, add database = "sqlite:///NAME.db" at the top') from None
