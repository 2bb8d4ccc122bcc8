"""Calls to an HTTP service, for use inside an effect, an undo or a probe: each reply becomes a true outcome."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any, Literal

from . import replies
from ._http.attempt import after_a_write, is_an_undo, is_in_doubt, is_read_only, within_attempt
from ._http.earlier import READS
from .call import Call
from .clients import Source, client_for, extra
from .http_status import account, classify, of_a_page, of_status
from .outcomes import Absent, Denied, Failure, NotSent, Pending, Refusal, Rejected, Unknown, describe, raw
from .replies import FailedReply
from .retry_after import retry_after

with extra("http", "httpx"):
    import httpx

    from ._http import building, jobs, lookup
    from ._http.body import Bodies
    from ._http.delivery import Answer, Delivery
    from ._http.loops import for_this_loop
    from ._http.response import body_of, json_of, link_in

__all__ = ["Service", "classify"]

_Exchange = Generator[httpx.Request | float, Answer, Any]  # it yields a request to send, or seconds to wait
_Where = Callable[[Any], object] | None

_PAUSES = 0.2, 1.0  # before each repeat of a read
_LONGEST_PAUSE = 5.0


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
        with within_attempt(call, method), Bodies(call) as bodies:
            return self._run(call, lambda client: self._send(client, call, method, path, request, bodies))

    async def asend(self, call: Call, method: str, path: str, **request: Any) -> Any:
        with within_attempt(call, method), Bodies(call) as bodies:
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
        with within_attempt(call, "GET"), Bodies(call) as bodies:
            return self._run(call, lambda client: self._find(client, call, path, where, request, bodies))

    async def afind(self, call: Call, path: str, *, where: _Where = None, **request: Any) -> Any:
        with within_attempt(call, "GET"), Bodies(call) as bodies:
            return await self._arun(call, lambda client: self._find(client, call, path, where, request, bodies))

    def _run(self, call: Call, begin: Callable[[Any], _Exchange]) -> Any:
        client = self._client_for(call, httpx.Client, "send, poll and find")
        exchange = _delivering(begin(client), is_async=False)
        got: httpx.Response | Exception | None = None
        try:
            while True:
                if isinstance(step := exchange.send(got), float):
                    time.sleep(step)
                    continue
                try:
                    got = client.send(step, follow_redirects=False)
                except Exception as error:
                    got = error
        except StopIteration as end:
            return end.value

    async def _arun(self, call: Call, begin: Callable[[Any], _Exchange]) -> Any:
        client = for_this_loop(self._client_for(call, httpx.AsyncClient, "asend, apoll and afind"))
        exchange = _delivering(begin(client), is_async=True)
        got: httpx.Response | Exception | None = None
        try:
            while True:
                if isinstance(step := exchange.send(got), float):
                    await asyncio.sleep(step)
                    continue
                try:
                    got = await client.send(step, follow_redirects=False)
                except Exception as error:
                    got = error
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
        response, is_to_a_repeat = (yield request) if is_write else (yield from _read(request, call))
        if not is_write and is_in_doubt(call):  # it may be asked in order to learn whether the write happened
            lookup.check_is_fresh(response, call.key)
        if verdict := self._verdict(response, call):
            return verdict[0]
        if request.method == "DELETE" and _has_removed_it(response, call, is_to_a_repeat):
            return None
        if response.status_code == 201 and not response.content and _needs_a_result(call):
            response = yield from _with_what_it_made(client, response)
        try:
            return _outcome(response, call, is_write=is_write)
        except Failure as failure:
            if is_write and is_to_a_repeat:
                raise after_a_write(failure) from None
            raise

    def _find(
        self, client: httpx.Client, call: Call, path: str, where: _Where, options: dict[str, Any], bodies: Bodies
    ) -> _Exchange:
        def fetch(link: str | None) -> _Exchange:
            request = _request(client, call, "GET", path, options, bodies)
            request.headers.update(building.FROM_THE_ORIGIN)
            if link:
                request.url = building.page_at(client, request.url, link)
            response = (yield from _read(request, call)).response
            # A cached page may hold the key and still lack the item that `where` looks for.
            lookup.check_is_fresh(response, None if where else call.key)
            return response

        response = yield from fetch(None)
        if verdict := self._verdict(response, call):
            return verdict[0]
        if where:
            return (yield from lookup.first_match(response, where, fetch))
        if lookup.is_absent(response, call.key, has_query="?" in path or bool(options.get("params"))):
            return Absent()
        return _outcome(response, call, is_write=False)

    def _poll(self, client: httpx.Client, call: Call) -> _Exchange:
        if not (isinstance(call.handle, Mapping) and call.handle.get("url")):
            raise Unknown(
                "there is no status URL to ask: the write's reply was lost, or was a 202 with no Location, or was a"
                " success that does not fit the function's return type"
            )
        if time.time() < call.handle.get("not_before", 0):
            return Pending()
        response, _ = yield building.get(client, call.handle["url"])
        lookup.check_is_fresh(response, call.key)
        if verdict := self._verdict(response, call):
            return verdict[0]
        if response.status_code == 303 and (location := link_in(response, "Location")):
            response, _ = yield building.get(client, location)  # the job is over, and this is what it made
            if verdict := self._verdict(response, call):
                return verdict[0]
            if response.status_code == 200:
                if doubt := of_a_page(response):
                    raise doubt
                return body_of(response)
        status = jobs.status_of(response, call.handle) if response.status_code in (200, 201, 202) else None
        if status in ("rejected", "declined"):  # the job was turned down, whereas one that failed may be half done
            raise raw(Rejected(account(response)))
        if status is not None and (sign := replies.sign_in(body_of(response), call)) and sign.says == "failed":
            raise _failed(response)
        if status == "done" and response.status_code != 202:
            return body_of(response)
        if response.status_code == 202 or status in jobs.UNFINISHED or retry_after(response.headers):
            return jobs.pending(response, call.handle)
        raise Unknown(f"its status URL does not say how it ended. {account(response)}")

    def _verdict(self, response: httpx.Response, call: Call) -> list[Any]:
        """What `classify` says to return, if anything."""
        verdict = replies.verdict_on(response, self._classify, call) if self._classify else None
        if isinstance(verdict, BaseException):
            raise verdict
        return [] if verdict is None else [replies.vouch(call, body_of(response) if verdict is response else verdict)]


def _delivering(exchange: _Exchange, *, is_async: bool) -> Generator[httpx.Request | float, Any, Any]:
    """Takes what the client returned or raised for each request, and tells the exchange what that amounts to."""
    resume: Callable[[Any], Any] = exchange.send
    answer: Any = None
    while True:
        try:
            step = resume(answer)
        except StopIteration as end:
            return end.value
        delivery = None if isinstance(step, float) else Delivery(step, is_async=is_async)
        got = yield step
        try:
            resume = exchange.send
            answer = delivery and (delivery.failed(got) if isinstance(got, Exception) else delivery.answered(got))
        except Exception as error:
            resume, answer = exchange.throw, error


def _read(request: httpx.Request, call: Call) -> Generator[httpx.Request | float, Answer, Answer]:
    """The function may have written by other means, so it cannot be run again. Its read can, as a probe's will be."""
    is_of_a_write = call._serves and not is_read_only(call) and not is_in_doubt(call)
    for pause in _PAUSES if is_of_a_write else ():
        with suppress(httpx.TransportError):
            answer = yield request
            pause = retry_after(answer.response.headers) or pause
            if answer.response.status_code < 500 or pause > _LONGEST_PAUSE:
                return answer
        yield pause
    return (yield request)


def _needs_a_result(call: Call) -> bool:
    try:
        if call._serves:
            call._serves[0].action(call._serves[1]).function.result.validate(None)
    except ValueError:
        return True
    return False


def _with_what_it_made(client: httpx.Client, response: httpx.Response) -> _Exchange:
    """An empty 201, with the record at its `Location` for a body. The write is done, whether or not that is read."""
    with suppress(Exception):
        if location := link_in(response, "Location"):
            made, _ = yield building.get(client, location)
            if made.status_code == 200 and isinstance(record := json_of(made), dict):
                return httpx.Response(201, headers={"Location": location}, json=record, request=response.request)
    return response


def _request(
    client: httpx.Client, call: Call, method: str, path: str, options: dict[str, Any], bodies: Bodies
) -> httpx.Request:
    try:
        return building.build(client, method, building.fill(path, call), options, bodies)
    except (ValueError, TypeError, OSError, httpx.InvalidURL) as error:
        raise Denied(f"its request cannot be made: {describe(str(error))}") from None


def _has_removed_it(response: httpx.Response, call: Call, is_to_a_repeat: bool) -> bool:
    """For a DELETE. With no earlier attempt to explain it, a 404 may be for a wrong path or a lack of rights."""
    if response.status_code not in (404, 410):
        return False
    if response.status_code == 410 and is_an_undo(call):
        return True
    return (is_to_a_repeat or is_in_doubt(call)) and isinstance(of_status(response, first=False), Refusal)


def _outcome(response: httpx.Response, call: Call, *, is_write: bool) -> Any:
    if response.status_code == 202:
        return jobs.accepted(response, call)
    if not response.is_success or response.status_code == 207:
        raise _refusal(response, call, is_write=is_write)
    if is_write and not is_read_only(call) and (doubt := of_a_page(response)):
        raise doubt
    body = body_of(response)
    sign = replies.sign_in(body, call) if is_write else None
    if sign and sign.says == "failed":
        raise _failed(response)
    return jobs.accepted(response, call) if sign else body


def _refusal(response: httpx.Response, call: Call, *, is_write: bool) -> Exception:
    refusal = of_status(response, first=not is_in_doubt(call))
    if not isinstance(refusal, Rejected):
        return refusal
    # In a probe, the refusal of its own request would be taken for the last word on the write.
    if not is_write or (isinstance(refusal, Refusal) and is_in_doubt(call)):
        return Denied(refusal.reason)
    if (response.request.method, response.status_code) == ("DELETE", 404) and is_an_undo(call):
        why = "It may be gone already, or the path or the credentials may be wrong. If it is gone, resolve this as done"
        return raw(type(refusal)(f"{refusal.reason}. {why}"))
    return refusal


def _failed(response: httpx.Response) -> FailedReply:
    return FailedReply(f"its reply says it failed ({account(response)})", body_of(response))
