"""What an HTTP status or a failed connection proves. It knows httpx and requests by shape, and needs neither."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from ._http.attempt import after_a_write
from ._http.earlier import (
    READS,
    has_custom_transport,
    is_an_oauth_grant,
    is_turned_away,
    never_connected,
    request_of,
    writes_before,
)
from .outcomes import Denied, Failure, NotSent, Refusal, Rejected, Unknown, raw
from .retry_after import retry_after

_PAGE = re.compile(
    rb"""[\s\xef\xbb\xbf]* (?: <[?!][^>]*> \s* )*?
    < (?: !doctype\ html | html | head | body | title | meta | script | form | div | h1 ) [\s>]""",
    re.IGNORECASE | re.VERBOSE,
)
_LOGIN = re.compile(r"/(?:log|sign)[-_]?in/?$", re.IGNORECASE)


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
        return _doubt_of_a_success(response) if request and isinstance(code, int) else None
    if isinstance(verdict, Failure):
        verdict._of_a_read = getattr(request, "method", None) in READS
        if not verdict._of_a_read and _follows_a_write(reply, request):
            return after_a_write(verdict)
        if isinstance(verdict, Refusal) and code in (404, 410):
            verdict._found_nothing = getattr(request, "method", None) == "DELETE"
    return verdict


def _follows_a_write(reply: object, request: Any) -> bool:
    """The request for an access token only prepares the write, unless that is another such request."""
    others = [it for it in writes_before(reply) if is_an_oauth_grant(request) or not is_an_oauth_grant(it)]
    return bool(others) or has_custom_transport(reply)


def _doubt_of_a_success(response: Any) -> Unknown | None:
    """After a 301 or a 302 a client may send a GET in place of the write, or drop its body. A 303 says it was done."""
    last = response.request
    writes = [it for it in (*getattr(response, "history", ()), response) if it.request.method not in READS]
    for hop in (it for it in writes if it.status_code in (301, 302)):
        if last.method in READS or (getattr(hop.request, "body", None) and not last.body):
            return Unknown(f"{account(hop)}, and was not sent on as it was. Correct its URL, or its credentials")
    return of_a_page(response) if writes else None


def of_a_page(response: Any) -> Unknown | None:
    """A gateway or a catch-all route answers 200 with a page of its own. Plain words are often labelled as HTML."""
    request, body = response.request, vars(response).get("_content") or b""
    is_a_page = _PAGE.match(body[:2000]) and "html" not in request.headers.get("Accept", "")
    is_a_login = request.method == "GET" and _LOGIN.search(urlsplit(str(request.url)).path)
    if response.status_code != 200 or not (is_a_page or is_a_login):
        return None
    return Unknown(
        f"{_summary(response)} with a web page, which may be one for signing in. Check the URL and the credentials."
        " If a page does mean that it is done, send Accept: text/html"
    )


def of_status(response: Any, *, first: bool) -> Exception:
    """For a response that is not a success."""
    code, wait, said = response.status_code, retry_after(response.headers), account(response)
    if not is_turned_away(code):
        return Unknown(said, retry_after=wait)
    is_rate_limited = code == 403 and (wait is not None or response.headers.get("X-RateLimit-Remaining") == "0")
    if code in (425, 429) or is_rate_limited:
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
    code, request, line = response.status_code, request_of(response), _summary(response)
    if not vars(response).get("_content") or code in (401, 403, 407) or 300 <= code < 400:
        return line
    path = urlsplit(str(request.url)).path if request else ""
    text = response.text[:2000].replace(path, "/***") if len(path) > 1 else response.text
    return f"{line}: {' '.join(text[:300].split())}"


def _summary(response: Any) -> str:
    request = request_of(response)
    subject = f"{request.method} to {urlsplit(str(request.url)).hostname}" if request else "it"
    return f"{subject} got {response.status_code}"
