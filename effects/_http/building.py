"""The requests that a `Service` makes. What cannot be sent as it was meant is refused here, before anything leaves."""

from __future__ import annotations

import re
from enum import Enum
from functools import partial
from typing import Any
from urllib.parse import quote

import httpx

from .. import names
from ..call import Call
from ..outcomes import Unknown
from .body import Bodies
from .earlier import READS

# Without them, a cache may answer a probe with what was so before the write.
FROM_THE_ORIGIN = {"Cache-Control": "no-cache", "Pragma": "no-cache"}
_OPTIONS = "json", "params", "headers", "data", "content", "files", "timeout", "cookies", "extensions"


def fill(template: str, call: Call) -> str:
    """Each value is one piece of text: it cannot add a segment, a query or a host."""

    def text(field: re.Match[str]) -> str:
        try:
            value = names.lookup(field[1], {"call": call, "result": call.result, **call.args})
        except (LookupError, AttributeError, TypeError):
            raise ValueError(f"its path uses {field[0]}, which is not an argument or a part of the result") from None
        value = value.value if isinstance(value, Enum) else value
        if value is None or ("?" not in template[: field.start()] and value in ("", ".", "..")):
            raise ValueError(f"{field[1]} is {value!r}, which in a path would name something else")
        return quote(value if isinstance(value, bytes) else str(value), safe="")

    if template.startswith("//") or re.match(r"[^/?]*:", template):
        raise ValueError("its path must be relative to the client's base_url, such as /orders/{id}")
    return "/" + re.sub(r"\{([^{}]*)\}", text, template).lstrip("/")


def build(client: httpx.Client, method: str, path: str, options: dict[str, Any], bodies: Bodies) -> httpx.Request:
    if not re.fullmatch(r"[A-Za-z-]+", method):
        raise ValueError(f"{method!r:.40} is not an HTTP method")
    for name in (it for it in options if it not in _OPTIONS):
        cure = "Redirects are never followed" if name == "follow_redirects" else "Set anything else on the httpx client"
        raise ValueError(f"it takes {', '.join(_OPTIONS)}, and not {name}. {cure}")
    # Given any params, httpx drops the query that a URL already has.
    path, _, query = path.partition("?")
    params = httpx.QueryParams(query).merge(options.get("params"))
    request = bodies.request(partial(client.build_request, method, path), options | {"params": params or None})
    if request.method in READS and "Cache-Control" not in httpx.Headers(options.get("headers")):
        request.headers.update(FROM_THE_ORIGIN)
    return _sendable(request)


def get(client: httpx.Client, address: str) -> httpx.Request:
    """For a status URL, which the service has given."""
    url, base = httpx.URL(address), client.base_url
    if not _share_an_origin(url, base):
        raise Unknown(
            f"its status URL is on another origin, {url.scheme}://{url.netloc.decode()}, and was not asked."
            " To trust it, probe with a Service for that origin"
        )
    request = client.build_request("GET", base, headers=FROM_THE_ORIGIN)
    request.url = _under(client, url)
    return _sendable(request)


def page_at(client: httpx.Client, first: httpx.URL, link: str) -> httpx.URL:
    """A service behind a proxy links to its pages by its own name. Then only the link's query is taken."""
    url = first.join(link)
    return _under(client, url if _share_an_origin(url, first) else first.copy_with(query=url.query))


def _under(client: httpx.Client, url: httpx.URL) -> httpx.URL:
    target = client.base_url.copy_with(raw_path=url.raw_path)
    return target.copy_merge_params(client.params) if client.params else target


def _share_an_origin(one: httpx.URL, other: httpx.URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def _sendable(request: httpx.Request) -> httpx.Request:
    """httpx refuses a bad header only as it sends, and quotes the value, which may be a credential."""
    for name, value in request.headers.raw:
        if not re.fullmatch(rb"[\w!#$%&'*+.^`|~-]+", name) or not re.fullmatch(rb"(?![ \t])[ -~\t]*(?<![ \t])", value):
            raise ValueError(
                f"the header {name.decode('latin-1')!r:.60} must be one line of ASCII, with no outer space"
            )
    return request
