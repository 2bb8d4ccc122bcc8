"""Reading an httpx response: its body, its links, and whether a cache gave it."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import httpx

_CACHE_HEADERS = "Cache-Status", "X-Cache", "X-Cache-Status", "X-Proxy-Cache", "CF-Cache-Status", "X-Vercel-Cache"
# `RefreshHit` and `fwd=stale` say that the cache did ask the origin.
_FROM_A_CACHE = re.compile(r"(?<![a-z])(?<!refresh_)(?<!fwd=)(?:hit|stale|updating)", re.IGNORECASE)
_TEXT = re.compile(r"^text/|^message/|[/+](?:xml|yaml|x-yaml|javascript|jwt|csv)\b|urlencoded")


def body_of(response: httpx.Response) -> Any:
    """JSON if it says that it is, else text or bytes, or None if it is empty."""
    try:
        if not response.content:
            return None
    except httpx.ResponseNotRead:  # a hook raised before it was read
        return None
    kind = response.headers.get("Content-Type", "").lower()
    if "json" in kind:
        return response.json()
    is_text = _TEXT.search(kind) if kind else "\ufffd" not in response.text
    return response.text if is_text else response.content


def json_of(response: httpx.Response) -> Any:
    """Whatever it says that it is, since JSON is often sent as text."""
    with contextlib.suppress(ValueError, httpx.ResponseNotRead):
        return response.json()
    return None


def link_in(response: httpx.Response, *headers: str) -> str | None:
    """An absolute URL that has inherited none of the request's credentials, as it is journaled."""
    for value in filter(None, map(response.headers.get, headers)):
        with contextlib.suppress(httpx.InvalidURL, ValueError):
            return str(response.request.url.copy_with(query=None).join(value).copy_with(userinfo=b""))
    return None


def holds(data: Any, key: str) -> bool:
    """A link back to the search does not count."""
    if isinstance(data, dict | list):
        return any(holds(item, key) for item in (data.values() if isinstance(data, dict) else data))
    return isinstance(data, str) and key in data.partition("?")[0]


def is_cached(response: httpx.Response) -> bool:
    """Some caches put `Age: 0` on what they have just fetched. A client's own cache says so in the extensions."""
    headers = response.headers
    return bool(
        re.search(r"[1-9]", headers.get("Age", ""))
        or re.search(r"(?:^|, *)11[0-3] ", headers.get("Warning", ""))
        or any(_FROM_A_CACHE.search(headers.get(name, "")) for name in _CACHE_HEADERS)
        or any(name.endswith("from_cache") and value for name, value in response.extensions.items())
    )
