"""One call of an httpx client's `send`, inside which hooks, an auth flow or a transport may make many requests."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import httpx

from ..http_status import of_status
from ..outcomes import Denied, NotSent, Rejected, SagaError, Unknown, describe
from .attempt import after_a_write
from .earlier import (
    came_through,
    has_custom_transport,
    held_by,
    is_an_oauth_grant,
    is_turned_away,
    request_of,
    under_way,
    writes_before,
)

_NO_CONNECTION = httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout | httpx.ProxyError
_SIGN_IN = re.compile(r"(?:token|login|auth|authenticate)/?$", re.IGNORECASE)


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

    def failed(self, error: Exception) -> Answer:
        """The response that a hook raised for. Any other error is an outcome."""
        request = request_of(error) if isinstance(error, httpx.HTTPError) else None
        is_ours = self._is_ours(request)
        if is_ours and isinstance(error, httpx.HTTPStatusError) and not error.response.is_success:
            return Answer(error.response, self._may_have_acted(error, self._statuses[:-1], is_ours=True))
        is_in_doubt = self._may_have_acted(error, self._statuses, is_ours=is_ours)
        if isinstance(error, _NO_CONNECTION):
            failure = NotSent(f"{(request or self.request).url.host} could not be reached: {describe(error)}")
            raise (after_a_write(failure) if is_in_doubt else failure) from error
        reason = f"its client's hook or auth failed: {describe(error)}"
        if is_in_doubt or isinstance(error, SagaError) or not self._is_of_a_hook_or_auth(error, request):
            if isinstance(error, httpx.HTTPStatusError):
                raise Unknown(reason) from error
            raise error
        if isinstance(error, httpx.HTTPStatusError):
            theirs = of_status(error.response, first=True)
            if isinstance(theirs, Denied | Rejected):
                raise Denied(reason) from error
            raise NotSent(reason, retry_after=getattr(theirs, "retry_after", None)) from error
        ours = [it for it in held_by(error) if type(it) is httpx.Response and request_of(it) is self.request]
        if ours and request is None and is_turned_away(ours[-1].status_code):
            return Answer(ours[-1], is_to_a_repeat=False)
        raise NotSent(reason) from error

    def _is_of_a_hook_or_auth(self, error: Exception, request: Any) -> bool:
        """Only then does the traceback hold every response that the client has had, with no write of ours under way."""
        is_sending = not all(map(self._is_a_sign_in, under_way(error)))
        return came_through(error, "_send_handling_auth") and not is_sending and not self._is_ours(request)

    def _may_have_acted(self, error: Exception, statuses: list[int], *, is_ours: bool) -> bool:
        """The trace misses a transport that is not httpcore's, and a copy of the request that an auth flow has made."""
        if not all(map(is_turned_away, statuses)) or (not self._is_traced and has_custom_transport(error)):
            return True
        if any(map(self._is_ours, under_way(error)[:-1])):  # an application in this process was handling it
            return True
        # What went before our own request, to another address, only prepared it.
        others = (it for it in writes_before(error) if not self._is_a_sign_in(it))
        return any(it is None or self._is_ours(it) or not is_ours for it in others)

    def _is_a_sign_in(self, request: Any) -> bool:
        """Any other request of an auth flow may be ours, moved to another address."""
        if not isinstance(request, httpx.Request) or request.url.path.endswith(self.request.url.path):
            return False
        return any(test(request) and not test(self.request) for test in (is_an_oauth_grant, _has_a_sign_in_path))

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


def _has_a_sign_in_path(request: httpx.Request) -> bool:
    return bool(_SIGN_IN.search(request.url.path))


async def _nothing() -> None:
    pass
