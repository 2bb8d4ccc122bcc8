"""What an HTTP status or a failed connection proves. It knows httpx and requests by shape, and imports neither."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from .http_earlier import READS, has_custom_transport, is_turned_away, request_of, writes_before
from .http_earlier import never_connected as never_connected
from .outcomes import Denied, Failure, NotSent, Refusal, Rejected, Unknown, raw
from .retry_after import retry_after


def classify(reply: object) -> Exception | None:
    """For an effect that makes one write with httpx or requests, and raises for its status or returns the response."""
    response: Any = getattr(reply, "response", None) if isinstance(reply, BaseException) else reply
    request = request_of(reply) or request_of(response)
    code = getattr(response, "status_code", None)
    verdict: Exception
    if request and never_connected(reply):
        verdict = NotSent(f"{urlsplit(str(request.url)).hostname} could not be reached")
    elif isinstance(code, int) and code >= 400:
        verdict = of_status(response, first=True)
    else:
        return None
    if isinstance(verdict, Failure):
        verdict._of_a_read = getattr(request, "method", None) in READS
        if not verdict._of_a_read and (list(writes_before(reply)) or has_custom_transport(reply)):
            return after_a_write(verdict)
        if isinstance(verdict, Refusal) and code in (404, 410):
            verdict._found_nothing = getattr(request, "method", None) == "DELETE"
    return verdict


def after_a_write(failure: Failure) -> Unknown:
    """A failure speaks only for its own request."""
    reason = f"an earlier request of this attempt may have had its effect, and then {failure.reason}"
    return Unknown(reason, retry_after=getattr(failure, "retry_after", None))


def of_status(response: Any, *, first: bool) -> Exception:
    """For a response that is not a success."""
    code, wait, said = response.status_code, retry_after(response.headers), account(response)
    if not is_turned_away(code):
        return Unknown(said, retry_after=wait)
    if code in (425, 429):
        return NotSent(said, retry_after=wait)
    if code in (401, 403, 407):
        return Denied(said)
    if code in (307, 308):
        return Denied(f"{said}. Redirects are not followed: correct the base_url or the path")
    if response.headers.get("Idempotent-Replayed", "").lower() == "true":
        return raw(Rejected(said))
    # A request with this key is still running. It may be a proxy's copy of the first attempt.
    if code == 409 and (wait is not None or not first or "idempoten" in said.lower()):
        return Unknown(said, retry_after=wait)
    return raw(Refusal(said))  # it may come before the key is looked at, or because an earlier attempt worked


def account(response: Any) -> str:
    """The path and the query are left out, as is the body of a refused login: each may hold a credential."""
    code, request = response.status_code, request_of(response)
    url = urlsplit(str(request.url) if request else "")
    line = f"{request.method} to {url.hostname} got {code}" if request else f"it got {code}"
    content = vars(response).get("_content")
    if not content or code in (401, 403, 407) or 300 <= code < 400:
        return line
    text = response.text[:2000].replace(url.path, "/***") if len(url.path) > 1 else response.text
    return f"{line}: {' '.join(text[:300].split())}"
