"""Reading a list that a server gives in pages."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types
from mcp.shared.exceptions import MCPError

from ..effects.declarative.tool import NoReply

Json = dict[str, Any]

_MAX_PAGES = 1000


async def all_pages(fetch: Callable[[str | None], Awaitable[Json]], field: str) -> list[Json]:
    """Only a missing cursor ends a list.

    Some servers send an empty one for that. Asked for it, they start again or refuse it, which ends the list too.
    """
    pages: dict[str | None, list[Json]] = {}
    items: list[Json] = []
    cursor: str | None = None
    for _ in range(_MAX_PAGES):
        try:
            page = await fetch(cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:
                return items
            raise
        if page[field] and page[field] in (pages.get(None), pages.get(cursor)):
            return items
        is_stuck = not page[field] and cursor in pages
        pages[cursor] = page[field]
        items += page[field]
        if (cursor := page.get("nextCursor")) is None or is_stuck:
            return items
    raise NoReply(f"its list of {field} has over {_MAX_PAGES} pages")
