"""One call of an httpx client's `send`, inside which hooks, an auth flow or a transport may make many requests."""

from __future__ import annotations

from typing import Any, NamedTuple

import httpx

from .http_earlier import has_custom_transport, is_turned_away, request_of, writes_before
from .http_status import after_a_write
from .outcomes import NotSent, Unknown, describe


class Answer(NamedTuple):
    response: httpx.Response
    is_to_a_repeat: bool  # the client had sent the request before, and that may have had an effect


class Delivery:
    """Follows a request onto the wire, through httpcore's `trace` extension."""

    def __init__(self, request: httpx.Request, *, is_async: bool) -> None:
        self.request, self._is_async = request, is_async
        self._statuses: list[int] = []  # one for each time that it was sent: 0 until it is answered
        self._is_traced = self._is_tunnelling = False
        self._their_trace = request.extensions.get("trace")
        request.extensions = {**request.extensions, "trace": self._trace}

    def answered(self, last: httpx.Response) -> Answer:
        """An auth flow may end with another request than ours, such as one for a token."""
        *earlier, response = [it for it in (*last.history, last) if self._is_ours(it.request)] or [*last.history, last]
        statuses = [*self._statuses[:-1], *(it.status_code for it in earlier)]
        return Answer(response, not all(map(is_turned_away, statuses)))

    def failed(self, error: httpx.HTTPError) -> Answer:
        """The response that a hook raised for. Any other error is an outcome."""
        is_ours = self._is_ours(request_of(error))
        if isinstance(error, httpx.HTTPStatusError):
            if is_ours and not error.response.is_success:  # the body of a success has not been read
                return Answer(error.response, self._may_have_acted(error, self._statuses[:-1], is_ours=True))
            raise Unknown(f"its client's hook or auth failed: {describe(error)}") from error
        if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout):
            raise error
        host = (request_of(error) or self.request).url.host
        failure = NotSent(f"{host} could not be reached: {describe(error)}")
        is_in_doubt = self._may_have_acted(error, self._statuses, is_ours=is_ours)
        raise (after_a_write(failure) if is_in_doubt else failure) from error

    def _may_have_acted(self, error: httpx.HTTPError, statuses: list[int], *, is_ours: bool) -> bool:
        """The trace misses a transport that is not httpcore's, and a copy of the request that an auth flow has made."""
        if not all(map(is_turned_away, statuses)) or (not self._is_traced and has_custom_transport(error)):
            return True
        # What went before our own request, to another address, only prepared it.
        return any(it is None or self._is_ours(it) or not is_ours for it in writes_before(error))

    def _is_ours(self, request: Any) -> bool:
        ours = self.request
        return isinstance(request, httpx.Request) and (request.method, request.url.path) == (ours.method, ours.url.path)

    def _trace(self, event: str, info: dict[str, Any]) -> Any:
        self._is_traced = True
        if event.endswith(".send_request_headers.started"):
            self._is_tunnelling = info["request"].method == b"CONNECT"
            if not self._is_tunnelling:
                self._statuses.append(0)
        elif event.endswith(".receive_response_headers.complete") and not self._is_tunnelling:
            self._statuses[-1] = next(part for part in info["return_value"] if isinstance(part, int))
        if self._their_trace:
            return self._their_trace(event, info)
        return _nothing() if self._is_async else None


async def _nothing() -> None:
    pass
