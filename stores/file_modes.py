"""Files that hold a journal's data are made for their owner alone. SQLite gives `-wal` and `-shm` the file's mode."""

from __future__ import annotations

import os
import stat
import threading
from contextlib import suppress

from sqlalchemy import Connection

PRIVATE = 0o600

# Closing a descriptor drops all of this process's locks on its file, so no connection may open before that.
_creating = threading.Lock()


def create(path: str) -> None:
    """Create an empty file, unless there is one. If it cannot be made, SQLite says why when it connects."""
    with _creating, suppress(OSError):
        os.close(os.open(os.path.realpath(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE))


def restrict(file: str | int) -> None:
    """For a new file that someone else had to create. A mode that keeps others out already was chosen, and stays."""
    if os.name != "posix":  # a mode means nothing on Windows, where a file gets its folder's access list
        return
    with suppress(OSError):
        mode = os.stat(file).st_mode
        if stat.S_ISREG(mode) and mode & stat.S_IROTH:
            os.chmod(file, PRIVATE)


def restrict_new_database(connection: Connection) -> None:
    """The application's connection creates its SQLite file. That file is new for as long as it has no table."""
    if connection.dialect.name != "sqlite" or connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").scalar():
        return
    if path := connection.exec_driver_sql("SELECT file FROM pragma_database_list WHERE name = 'main'").scalar():
        for suffix in "", "-wal", "-shm", "-journal":
            restrict(path + suffix)


def _after_fork() -> None:
    global _creating
    _creating = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
