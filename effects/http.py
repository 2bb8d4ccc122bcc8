"""Calls to an HTTP service, for use inside an effect, an undo or a probe: each reply becomes a true outcome."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from . import replies
from .call import Call
from .clients import Source, client_for, extra
from .http_earlier import READS
from .http_status import account, after_a_write, classify, of_status
from .outcomes import Absent, Denied, Failure, NotSent, Pending, Refusal, Rejected, Unknown, describe, raw
from .replies import FailedReply
from .reply_words import DONE, UNFINISHED
from .retry_after import retry_after

with extra("http", "httpx"):
    import httpx

    from . import http_lookup, http_request
    from .http_body import Bodies
    from .http_delivery import Answer, Delivery
    from .http_response import body_of, json_of, link_in

__all__ = ["Service", "classify"]

_Exchange = Generator[httpx.Request, Answer, Any]
_Where = Callable[[Any], object] | None

_WROTE = object()  # kept among a call's judged replies, once a write of that attempt may have had its effect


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
        with _within_attempt(call, method), Bodies(call) as bodies:
            return self._run(call, lambda client: self._send(client, call, method, path, request, bodies))

    async def asend(self, call: Call, method: str, path: str, **request: Any) -> Any:
        with _within_attempt(call, method), Bodies(call) as bodies:
            request = await bodies.without_async_content(request)
            return await self._arun(call, lambda client: self._send(client, call, method, path, request, bodies))

    def poll(self, call: Call) -> Any:
        """A probe that asks the status URL of a 202."""
        return self._run(call, lambda client: self._poll(client, call))

    async def apoll(self, call: Call) -> Any:
        return await self._arun(call, lambda client: self._poll(client, call))

    def find(self, call: Call, path: str, *, where: _Where = None, **request: Any) -> Any:
        """For a probe: GET what the operation made, as at `/orders/{call.key}`. A 404 or `[]` is `Absent()`.

        With `where`, the path is that of a list. The first item that it accepts, on any page, is returned.
        """
        with _within_attempt(call, "GET"), Bodies(call) as bodies:
            return self._run(call, lambda client: self._find(client, call, path, where, request, bodies))

    async def afind(self, call: Call, path: str, *, where: _Where = None, **request: Any) -> Any:
        with _within_attempt(call, "GET"), Bodies(call) as bodies:
            return await self._arun(call, lambda client: self._find(client, call, path, where, request, bodies))

    def _run(self, call: Call, begin: Callable[[Any], _Exchange]) -> Any:
        client = self._client_for(call, httpx.Client, "send, poll and find")
        exchange, answer = begin(client), None
        try:
            while True:
                delivery = Delivery(exchange.send(answer), is_async=False)  # type: ignore[arg-type]
                try:
                    answer = delivery.answered(client.send(delivery.request, follow_redirects=False))
                except httpx.HTTPError as error:
                    answer = delivery.failed(error)
        except StopIteration as end:
            return end.value

    async def _arun(self, call: Call, begin: Callable[[Any], _Exchange]) -> Any:
        client = self._client_for(call, httpx.AsyncClient, "asend, apoll and afind")
        exchange, answer = begin(client), None
        try:
            while True:
                delivery = Delivery(exchange.send(answer), is_async=True)  # type: ignore[arg-type]
                try:
                    answer = delivery.answered(await client.send(delivery.request, follow_redirects=False))
                except httpx.HTTPError as error:
                    answer = delivery.failed(error)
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
        self, client: httpx.Client, call: Call, method: str, path: str, options: dict[str, Any], bodies: Bodies
    ) -> _Exchange:
        request = _request(client, call, method, path, options, bodies)
        is_write = request.method not in READS
        if self._key and is_write:
            request.headers[self._key_header] = f'"{call.key}"' if self._key == "quoted" else call.key
        response, is_to_a_repeat = yield request
        if not is_write and _is_in_doubt(call):  # it may be asked in order to learn whether the write happened
            http_lookup.check_is_fresh(response, call.key)
        if verdict := self._verdict(response, call):
            return verdict[0]
        if request.method == "DELETE" and _has_removed_it(response, call, is_to_a_repeat):
            return None
        try:
            return _outcome(response, call, is_write=is_write)
        except Failure as failure:
            if is_write and is_to_a_repeat:
                raise after_a_write(failure) from None
            raise

    def _find(
        self, client: httpx.Client, call: Call, path: str, where: _Where, options: dict[str, Any], bodies: Bodies
    ) -> _Exchange:
        def fetch(link: str | None) -> Generator[httpx.Request, Answer, httpx.Response]:
            request = _request(client, call, "GET", path, options, bodies)
            request.headers.update(http_request.FROM_THE_ORIGIN)
            if link:
                request.url = http_request.page_at(client, request.url, link)
            response = (yield request).response
            # A cached page may hold the key and still lack the item that `where` looks for.
            http_lookup.check_is_fresh(response, None if where else call.key)
            return response

        response = yield from fetch(None)
        if verdict := self._verdict(response, call):
            return verdict[0]
        if where:
            return (yield from http_lookup.first_match(response, where, fetch))
        if http_lookup.is_absent(response, call.key, has_query="?" in path or bool(options.get("params"))):
            return Absent()
        return _outcome(response, call, is_write=False)

    def _poll(self, client: httpx.Client, call: Call) -> _Exchange:
        if not (isinstance(call.handle, Mapping) and call.handle.get("url")):
            raise Unknown("the service has given no status URL")
        if time.time() < call.handle.get("not_before", 0):
            return Pending()
        response, _ = yield http_request.get(client, call.handle["url"])
        http_lookup.check_is_fresh(response, call.key)
        if verdict := self._verdict(response, call):
            return verdict[0]
        if response.status_code == 303 and (location := link_in(response, "Location")):
            response, _ = yield http_request.get(client, location)  # the job is over, and this is what it made
            if verdict := self._verdict(response, call):
                return verdict[0]
            if response.status_code == 200:
                return body_of(response)
        status = _status(response) if response.status_code in (200, 201, 202) else None
        if status in ("rejected", "declined"):  # the job was turned down, whereas one that failed may be half done
            raise raw(Rejected(account(response)))
        if status and (sign := replies.sign_in(body_of(response), call)) and sign.says == "failed":
            raise _failed(response)
        if status in DONE and response.status_code != 202:
            return body_of(response)
        if response.status_code == 202 or status in UNFINISHED or retry_after(response.headers):
            return _pending(response, call.handle["url"])
        raise Unknown(f"its status URL does not say how it ended. {account(response)}")

    def _verdict(self, response: httpx.Response, call: Call) -> list[Any]:
        """What `classify` says to return, if anything."""
        verdict = replies.verdict_on(response, self._classify, call) if self._classify else None
        if isinstance(verdict, BaseException):
            raise verdict
        return [] if verdict is None else [replies.vouch(call, body_of(response) if verdict is response else verdict)]


@contextmanager
def _within_attempt(call: Call, method: str) -> Iterator[None]:
    """Once a function has made its write, the failure of another request does not make the attempt a failure."""
    follows_a_write = replies.is_vouched(call, _WROTE)
    may_write = str(method).upper() not in READS and not (call._serves and call._serves[0].read_only)
    try:
        yield
    except Failure as failure:
        may_write = False
        if follows_a_write:
            raise after_a_write(failure) from failure
        raise
    finally:
        if may_write:
            replies.vouch(call, _WROTE)


def _request(
    client: httpx.Client, call: Call, method: str, path: str, options: dict[str, Any], bodies: Bodies
) -> httpx.Request:
    try:
        return http_request.build(client, method, http_request.fill(path, call), options, bodies)
    except (ValueError, TypeError, OSError, httpx.InvalidURL) as error:
        raise Denied(f"its request cannot be made: {describe(str(error))}") from None


def _is_in_doubt(call: Call) -> bool:
    """Whether an earlier attempt may have had an effect, as in any probe. A call made by hand has only its number."""
    return call.attempt > 1 if call._stored is None else call._earlier.in_doubt


def _is_an_undo(call: Call) -> bool:
    return bool(call._serves and call._serves[1] == "undo")


def _has_removed_it(response: httpx.Response, call: Call, is_to_a_repeat: bool) -> bool:
    """For a DELETE. With no earlier attempt to explain it, a 404 may be for a wrong path or a lack of rights."""
    if response.status_code not in (404, 410):
        return False
    if response.status_code == 410 and _is_an_undo(call):
        return True
    return (is_to_a_repeat or _is_in_doubt(call)) and isinstance(of_status(response, first=False), Refusal)


def _outcome(response: httpx.Response, call: Call, *, is_write: bool) -> Any:
    code, status_url = response.status_code, link_in(response, "Operation-Location", "Location", "Content-Location")
    if code == 202:
        return _pending(response, status_url)
    if not response.is_success or code == 207:
        raise _refusal(response, call, is_write=is_write)
    body = body_of(response)
    sign = replies.sign_in(body, call) if is_write else None
    if sign and sign.says == "failed":
        raise _failed(response)
    return _pending(response, status_url) if sign else body


def _refusal(response: httpx.Response, call: Call, *, is_write: bool) -> Exception:
    refusal = of_status(response, first=not _is_in_doubt(call))
    if not isinstance(refusal, Rejected):
        return refusal
    # In a probe, the refusal of its own request would be taken for the last word on the write.
    if not is_write or (isinstance(refusal, Refusal) and _is_in_doubt(call)):
        return Denied(refusal.reason)
    if (response.request.method, response.status_code) == ("DELETE", 404) and _is_an_undo(call):
        why = "It may be gone already, or the path or the credentials may be wrong. If it is gone, resolve this as done"
        return raw(type(refusal)(f"{refusal.reason}. {why}"))
    return refusal


def _failed(response: httpx.Response) -> FailedReply:
    return FailedReply(f"its reply says it failed ({account(response)})", body_of(response))


def _status(response: httpx.Response) -> str:
    fields = data if isinstance(data := json_of(response), dict) else {}
    return re.sub(r"[ _-]", "", str(fields.get("status", fields.get("state")))).lower()


def _pending(response: httpx.Response, url: str | None) -> Pending:
    wait = retry_after(response.headers)
    return Pending({"url": url, "not_before": time.time() + wait if wait else 0.0} if url else None)
