"""The client on whose behalf a server is called."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any, Protocol

Json = dict[str, Any]

PLANS = "mcp-plan/"  # the start of a plan's saga id


class Caller(Protocol):
    client: object
    is_settling: bool
    """It waits for a plan's commit or abort, and not for a call that it could send again."""

    async def ask(self, request: Json) -> Json | None:
        """Its answer to a server's request for input, or None if it cannot give one."""

    def note_visits(self, asked: list[Json]) -> None:
        """A server wants the user to open these URLs, and nobody has told them."""

    async def progress(self, progress: float, total: float | None, message: str | None) -> None: ...


class Hurried:
    """A caller whose questions lapse before the attempt does, which would leave its outcome unknown."""

    def __init__(self, caller: Caller, seconds: float) -> None:
        self._caller, self._until = caller, asyncio.get_running_loop().time() + seconds
        self.client, self.is_settling = caller.client, caller.is_settling

    async def ask(self, request: Json) -> Json | None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._until):
                return await self._caller.ask(request)
        return None

    def note_visits(self, asked: list[Json]) -> None:
        self._caller.note_visits(asked)

    async def progress(self, progress: float, total: float | None, message: str | None) -> None:
        await self._caller.progress(progress, total, message)
