"""What the reply to a probe's GET shows. A wrong "absent" repeats a write, and a wrong "found" commits without it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

import httpx

from ..http_status import account, of_a_page
from ..outcomes import Absent, Unknown
from .response import holds, is_cached, json_of

_MOST_PAGES = 200
_BY_HAND = "In the probe, GET it with send, and return what matches or Absent()"


def check_is_fresh(response: httpx.Response, key: str | None) -> None:
    """A cached reply may be older than the write, unless it holds the write's key."""
    if is_cached(response) and not (key and response.is_success and holds(json_of(response), key)):
        raise Unknown(
            "a cache answered in place of the service, so the reply may be out of date. Make the cache honour"
            f" Cache-Control: no-cache, or use a base_url that goes past it. {account(response)}"
        )


def is_absent(response: httpx.Response, key: str, *, has_query: bool) -> bool:
    """A search answers 200 when nothing matches, and when it has ignored the filter. Raises if it cannot be told."""
    if not response.is_success:
        return response.status_code == 404
    code, data, url = response.status_code, json_of(response), response.request.url
    is_search = any(key in value for value in url.params.values())
    if (code == 200 and data == [] and "next" not in response.links) or (code == 204 and is_search):
        return True
    if code == 202 and not is_search:
        return False
    # An empty reply is how some services say "it exists", and how others say "no match".
    is_empty = response.text.strip() in ("{}", "null") or data == []
    is_empty |= not response.content.strip() and (has_query or key in url.path)
    is_a_web_page = data is None and ("html" in response.headers.get("Content-Type", "").lower() or of_a_page(response))
    if is_empty or is_a_web_page or (is_search and not holds(data, key)):
        raise Unknown(
            f"the reply does not hold its key, so it may mean that nothing was found. {_BY_HAND}. {account(response)}"
        )
    return False


def first_match(
    response: httpx.Response,
    where: Callable[[Any], object],
    fetch: Callable[[str | None], Generator[httpx.Request | float, Any, httpx.Response]],
) -> Generator[httpx.Request | float, Any, Any]:
    """Look through a list, from its first page. `fetch` gets the page at a link, or with None the first."""
    pages: list[tuple[str | None, list[Any]]] = []
    link = None
    while True:
        pages.append((link, items := _items(response)))
        for item in filter(where, items):
            return item
        if not (link := response.links.get("next", {}).get("url")):
            break
        if len(pages) == _MOST_PAGES:
            raise Unknown(f"the list has more than {_MOST_PAGES} pages. Narrow it with params, or ask for larger pages")
        response = yield from fetch(link)
    # Removing an item moves another back a page, perhaps to one that had been read.
    for link, items in pages[:-1]:
        if (now := _items((yield from fetch(link)))) != items:
            for item in filter(where, now):
                return item
            raise Unknown("the list changed while its pages were being read. If it often does, narrow it with params")
    total, count = response.headers.get("X-Total-Count", ""), sum(len(items) for _, items in pages)
    if total.isdecimal() and int(total) > count:
        raise Unknown(f"the list gave {count} of its {total} items, and no Link to the rest. {_BY_HAND}")
    return Absent()


def _items(response: httpx.Response) -> list[Any]:
    """A list that is not found is not an empty one: it may have been moved, or hidden from these credentials."""
    data = [] if response.status_code == 204 else json_of(response) if response.status_code == 200 else None
    if not isinstance(data, list):
        cure = f" {_BY_HAND}." if response.is_success else ""
        raise Unknown(f"the reply is not a JSON list.{cure} {account(response)}")
    return data
