"""Calls to an HTTP service, for use inside an effect, an undo or a probe: each reply becomes a true outcome."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Generator, Mapping
from enum import Enum
from typing import Any, Literal
from urllib.parse import quote

from . import names, replies
from .call import Call
from .clients import Source, client_for, extra
from .http_status import account, classify, of_status
from .outcomes import Absent, Denied, NotSent, Pending, Refusal, Rejected, Unknown, describe, raw
from .replies import FailedReply
from .reply_words import DONE, UNFINISHED
from .retry_after import retry_after

with extra("http", "httpx"):
    import httpx

__all__ = ["Service", "classify"]

_Exchange = Generator[httpx.Request, httpx.Response, Any]

# Only with redirects off: with them, the connection that failed may be the second.
_NEVER_SENT = httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout


class Service:
    """One origin, reached through an httpx client that has its `base_url` and credentials.

    `classify` sees each `httpx.Response` first, and returns a result, an outcome, or None to leave it to the rules.
    """

    def __init__(
        self,
        client: Source[httpx.Client | httpx.AsyncClient],
        *,
        key: Literal["quoted", "bare"] | None = "quoted",
        key_header: str = "Idempotency-Key",
        classify: Callable[[httpx.Response], Any] | None = None,
    ) -> None:
        if key not in ("quoted", "bare", None):
            raise ValueError(f'key is the form of the {key_header} header: "quoted", "bare" or None, not {key!r}')
        if not (callable(client) or isinstance(client, httpx.Client | httpx.AsyncClient)):
            raise TypeError("client must be an httpx.Client, an httpx.AsyncClient, or a function from a call to one")
        self._client, self._key, self._key_header, self._classify = client, key, key_header, classify

    def send(self, call: Call, method: str, path: str, **request: Any) -> Any:
        """Make one request, and return its body or `Pending`, or raise what is known.

        `path` is a template over the call's arguments, `result` and `call`. `request` is for httpx: `json`, `params`,
        `headers`, `data`, `content`, `files` or `timeout`.
        """
        return self._run(call, lambda client: self._send(client, call, method, path, request))

    async def asend(self, call: Call, method: str, path: str, **request: Any) -> Any:
        return await self._arun(call, lambda client: self._send(client, call, method, path, request))

    def poll(self, call: Call) -> Any:
        """A probe that asks the status URL of a 202."""
        return self._run(call, lambda client: self._poll(client, call))

    async def apoll(self, call: Call) -> Any:
        return await self._arun(call, lambda client: self._poll(client, call))

    def find(self, call: Call, path: str, **request: Any) -> Any:
        """For a probe: GET what the operation made, as at `/orders/{call.key}`. A 404 or `[]` is `Absent()`."""
        return self._run(call, lambda client: self._send(client, call, "GET", path, request, finding=True))

    async def afind(self, call: Call, path: str, **request: Any) -> Any:
        return await self._arun(call, lambda client: self._send(client, call, "GET", path, request, finding=True))

    def _run(self, call: Call, begin: Callable[[Any], _Exchange]) -> Any:
        client = self._client_for(call, httpx.Client, "send, poll and find")
        exchange, response = begin(client), None
        try:
            while True:
                request = exchange.send(response)  # type: ignore[arg-type]
                try:
                    response = client.send(request, follow_redirects=False)
                except httpx.HTTPError as error:
                    response = _despite(error, request)
        except StopIteration as end:
            return end.value

    async def _arun(self, call: Call, begin: Callable[[Any], _Exchange]) -> Any:
        client = self._client_for(call, httpx.AsyncClient, "asend, apoll and afind")
        exchange, response = begin(client), None
        try:
            while True:
                request = exchange.send(response)  # type: ignore[arg-type]
                try:
                    response = await client.send(request, follow_redirects=False)
                except httpx.HTTPError as error:
                    response = _despite(error, request)
        except StopIteration as end:
            return end.value

    def _client_for(self, call: Call, kind: type[httpx.Client | httpx.AsyncClient], methods: str) -> Any:
        client = client_for(call, self._client)
        if not isinstance(client, kind):
            raise Denied(f"{methods} need an httpx.{kind.__name__}, not a {type(client).__name__}")
        if client.base_url.scheme not in ("http", "https") or not client.base_url.host:
            raise Denied("its httpx client needs a base_url that starts with http:// or https://")
        if client.is_closed:
            raise NotSent("its httpx client is closed")
        return client

    def _send(
        self,
        client: httpx.Client,
        call: Call,
        method: str,
        path: str,
        options: dict[str, Any],
        *,
        finding: bool = False,
    ) -> _Exchange:
        try:
            request = _build(client, method, _fill(path, call), options)
        except (ValueError, TypeError, httpx.InvalidURL) as error:
            raise Denied(f"its request cannot be made: {describe(str(error))}") from None
        is_write = request.method not in ("GET", "HEAD")
        if self._key and is_write:
            request.headers[self._key_header] = f'"{call.key}"' if self._key == "quoted" else call.key
        response = yield request
        if verdict := self._verdict(response, call):
            return verdict[0]
        if finding and _is_absent(response, call.key):
            return Absent()
        return _outcome(response, call, is_write=is_write)

    def _poll(self, client: httpx.Client, call: Call) -> _Exchange:
        if not (isinstance(call.handle, Mapping) and call.handle.get("url")):
            raise Unknown("the service has given no status URL")
        if time.time() < call.handle.get("not_before", 0):
            return Pending()
        response = yield _get(client, call.handle["url"])
        if verdict := self._verdict(response, call):
            return verdict[0]
        if response.status_code == 303 and (location := _link(response, "Location")):
            response = yield _get(client, location)  # the job is over, and this is what it made
            if verdict := self._verdict(response, call):
                return verdict[0]
            if response.status_code == 200:
                return _body(response)
        status = _status(response) if response.status_code in (200, 201, 202) else None
        if status in ("rejected", "declined"):  # the job was turned down, whereas one that failed may be half done
            raise raw(Rejected(account(response)))
        if status and (sign := replies.sign_in(_body(response), call)) and sign.says == "failed":
            raise _failed(response)
        if status in DONE and response.status_code != 202:
            return _body(response)
        if response.status_code == 202 or status in UNFINISHED or retry_after(response.headers):
            return _pending(response, call.handle["url"])
        raise Unknown(f"its status URL does not say how it ended. {account(response)}")

    def _verdict(self, response: httpx.Response, call: Call) -> list[Any]:
        """What `classify` says to return, if anything."""
        verdict = replies.verdict_on(response, self._classify, call) if self._classify else None
        if isinstance(verdict, BaseException):
            raise verdict
        return [] if verdict is None else [replies.vouch(call, _body(response) if verdict is response else verdict)]


def _fill(template: str, call: Call) -> str:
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


def _build(client: httpx.Client, method: str, path: str, options: Mapping[str, Any]) -> httpx.Request:
    if not re.fullmatch(r"[A-Za-z-]+", method):
        raise ValueError(f"{method!r:.40} is not an HTTP method")
    # Given any params, httpx drops the query that a URL already has.
    path, _, query = path.partition("?")
    params = httpx.QueryParams(query).merge(options.get("params"))
    return _sendable(client.build_request(method, path, **{**options, "params": params or None}))


def _sendable(request: httpx.Request) -> httpx.Request:
    """httpx refuses a bad header only as it sends, and quotes the value, which may be a credential."""
    for name, value in request.headers.raw:
        if not re.fullmatch(rb"[\w!#$%&'*+.^`|~-]+", name) or not re.fullmatch(rb"(?![ \t])[ -~\t]*(?<![ \t])", value):
            raise ValueError(
                f"the header {name.decode('latin-1')!r:.60} must be one line of ASCII, with no outer space"
            )
    return request


def _get(client: httpx.Client, address: str) -> httpx.Request:
    url, base = httpx.URL(address), client.base_url
    if (url.scheme, url.host, url.port) != (base.scheme, base.host, base.port):
        raise Unknown(
            f"its status URL is on another origin, {url.scheme}://{url.netloc.decode()}, and was not asked."
            " To trust it, probe with a Service for that origin"
        )
    request = client.build_request("GET", base)
    target = base.copy_with(raw_path=url.raw_path)
    request.url = target.copy_merge_params(client.params) if client.params else target
    return _sendable(request)


def _despite(error: httpx.HTTPError, request: httpx.Request) -> httpx.Response:
    """The response that a client's hook raised over. Any other error is an outcome."""
    if isinstance(error, httpx.HTTPStatusError) and error.request is request:
        return error.response
    if isinstance(error, _NEVER_SENT):
        raise NotSent(f"{request.url.host} could not be reached: {describe(error)}") from error
    raise error


def _outcome(response: httpx.Response, call: Call, *, is_write: bool) -> Any:
    code, status_url = response.status_code, _link(response, "Operation-Location", "Location", "Content-Location")
    if code == 202:
        return _pending(response, status_url)
    if not response.is_success or code == 207:
        refusal = of_status(response, first=call.attempt == 1)
        # In a probe, the refusal of a read would be taken for the last word on the write.
        is_final = is_write and (call.attempt == 1 or not isinstance(refusal, Refusal))
        raise Denied(refusal.reason) if isinstance(refusal, Rejected) and not is_final else refusal
    body = _body(response)
    sign = replies.sign_in(body, call) if is_write else None
    if sign and sign.says == "failed":
        raise _failed(response)
    return _pending(response, status_url) if sign else body


def _failed(response: httpx.Response) -> FailedReply:
    return FailedReply(f"its reply says it failed ({account(response)})", _body(response))


def _is_absent(response: httpx.Response, key: str) -> bool:
    """A search answers 200 when nothing matches, and when it has ignored the filter."""
    if response.status_code != 200:
        return response.status_code == 404
    if (data := _json(response)) == []:
        return True
    is_search = any(key in value for value in response.request.url.params.values())
    if response.text.strip() in ("{}", "null") or (is_search and not _holds(data, key)):
        raise Unknown(
            "the reply does not hold its key, so it may mean that nothing was found. In the probe, GET it with send,"
            f" and return what matches or Absent(). {account(response)}"
        )
    return False


def _holds(data: Any, key: str) -> bool:
    """A link back to the search does not count."""
    if isinstance(data, dict | list):
        return any(_holds(item, key) for item in (data.values() if isinstance(data, dict) else data))
    return isinstance(data, str) and key in data.partition("?")[0]


def _body(response: httpx.Response) -> Any:
    """JSON if it says that it is, else text, or None if it is empty."""
    try:
        if not response.content:
            return None
    except httpx.ResponseNotRead:  # a hook raised before it was read
        return None
    return response.json() if "json" in response.headers.get("Content-Type", "").lower() else response.text


def _json(response: httpx.Response) -> Any:
    """Whatever it says that it is, since JSON is often sent as text."""
    with contextlib.suppress(ValueError, httpx.ResponseNotRead):
        return response.json()
    return None


def _fields(response: httpx.Response) -> dict[str, Any]:
    return data if isinstance(data := _json(response), dict) else {}


def _status(response: httpx.Response) -> str:
    fields = _fields(response)
    return re.sub(r"[ _-]", "", str(fields.get("status", fields.get("state")))).lower()


def _pending(response: httpx.Response, url: str | None) -> Pending:
    wait = retry_after(response.headers)
    return Pending({"url": url, "not_before": time.time() + wait if wait else 0.0} if url else None)


def _link(response: httpx.Response, *headers: str) -> str | None:
    """An absolute URL that has inherited none of the request's credentials, as it is journaled."""
    for value in filter(None, map(response.headers.get, headers)):
        with contextlib.suppress(httpx.InvalidURL, ValueError):
            return str(response.request.url.copy_with(query=None).join(value).copy_with(userinfo=b""))
    return None
