"""A contract file's effects, for a coordinator in Python."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from ..effects.declare import Effect
from . import _catalog, _config


class Tools(Mapping[str, Effect[..., dict[str, Any]]]):
    """Effects by name, and the connections that they use. Close it after the coordinator."""

    def __init__(self, path: Path) -> None:
        config = _config.read(path)
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            catalog = stack.enter_context(portal.wrap_async_context_manager(_catalog.opened(config, path)))
            self._stack = stack.pop_all()
        self._effects = {name: entry.effect for name, entry in catalog.entries.items()}
        self._absences = catalog.absences
        atexit.register(self.close)

    def __getitem__(self, name: str) -> Effect[..., dict[str, Any]]:
        if name not in self._effects:
            raise KeyError(f"there is no tool named {name!r}{self._absences}")
        return self._effects[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._effects)

    def __len__(self) -> int:
        return len(self._effects)

    def close(self) -> None:
        """Disconnect, and stop the servers that were started."""
        atexit.unregister(self.close)
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(path: str | os.PathLike[str]) -> Tools:
    """Connect to the servers that a contract file names, and return their tools as async effects, by name.

    An effect takes the tool's arguments as keywords, and its result is the reply: `content`, and `structuredContent`
    if there is any. A mistake in the file raises a `ValueError` that names its place. A server that cannot be
    reached is logged and left out, unless none can.
    """
    return Tools(Path(path).expanduser())
