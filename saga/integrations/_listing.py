"""What an adapter's `as_effects` returns. Listing a server's tools is async, and its caller may or may not be."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn, cast

from ..effects.declare import Effect

Lister = Callable[[], Coroutine[Any, Any, list[Effect[..., Any]]]]


class Effects(list[Effect[..., Any]]):
    """A list of effects. Awaiting it gives the list, so `await as_effects(...)` is right for any tools."""

    def __await__(self) -> Generator[Any, None, list[Effect[..., Any]]]:
        yield from ()
        return list(self)


class _Unlisted:
    """Effects that only the caller's running loop can list. Any use but `await` is an error."""

    def __init__(self, lister: Lister) -> None:
        self._lister = lister

    def __await__(self) -> Generator[Any, None, list[Effect[..., Any]]]:
        return self._lister().__await__()

    def _forgotten(self, *_: object) -> NoReturn:
        raise TypeError("these tools are listed by a server, so in async code write `await as_effects(...)`")

    __iter__ = __len__ = __getitem__ = __add__ = __radd__ = _forgotten


def from_server(lister: Lister) -> Effects:
    """List now if no event loop is running in this thread, and otherwise when the result is awaited."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return cast(Effects, _Unlisted(lister))
    # With a loop factory, the thread's own loop is left in place for a later `run_sync`.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return Effects(runner.run(lister()))
