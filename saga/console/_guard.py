"""Who may ask: the host must be one of ours, the request must come from our own pages, and it must have the token."""

from __future__ import annotations

import hashlib
import hmac
import re
import time
from collections.abc import Iterable

from starlette.requests import Request

from .. import _access

SESSION = 12 * 3600  # seconds for which a browser stays signed in
SHORTEST_TOKEN = 16

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none';"
        " frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+?)\.?(?::[0-9]{1,5})?", re.ASCII)


def _name(host: str) -> str | None:
    found = _HOST.fullmatch(host.lower())
    return found[1] if found else None


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class Guard:
    def __init__(self, token: str, hosts: str | Iterable[str]) -> None:
        token = token.strip() if isinstance(token, str) else ""
        if not (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()):
            raise ValueError(
                f"the console's token must be at least {SHORTEST_TOKEN} ASCII characters. Try `openssl rand -hex 32`"
            )
        self._token = token.encode()
        self._hosts: set[str] = set()
        for host in [hosts] if isinstance(hosts, str) else hosts:
            if not (name := _name(re.sub(r"^https?://|/$", "", host.strip()))):
                raise ValueError(f"hosts takes whole names, such as ops.example.com, not {host!r:.80}")
            self._hosts.add(name)
        # A browser sends a host's cookies to all of its ports, so each console has its own.
        self.cookie = f"saga_{self.sign('cookie')[:12]}"

    def sign(self, text: str) -> str:
        return hmac.new(self._token, _bytes(text), hashlib.sha256).hexdigest()

    def seal(self, purpose: str, text: str) -> str:
        return f"{text}.{self.sign(f'{purpose}:{text}')}"

    def unseal(self, purpose: str, sealed: str) -> str | None:
        text = sealed.rpartition(".")[0]
        return text if hmac.compare_digest(_bytes(sealed), _bytes(self.seal(purpose, text))) else None

    def is_token(self, text: str) -> bool:
        return _access.is_token(_bytes(text.strip()), self._token)

    def new_session(self) -> str:
        return self.seal("session", str(int(time.time()) + SESSION))

    def knows_host(self, request: Request) -> bool:
        """A page on another name that was made to resolve to this machine would count as same-origin."""
        return _name(request.headers.get("host", "")) in self._hosts

    def has_bearer(self, request: Request) -> bool:
        return _access.has_bearer_token(_bytes(request.headers.get("authorization", "")), self._token)

    def is_signed_in(self, request: Request) -> bool:
        until = self.unseal("session", request.cookies.get(self.cookie, ""))
        return (until is not None and time.time() < int(until)) or self.has_bearer(request)

    def is_cross_site(self, request: Request) -> bool:
        """Another port or a sibling domain is another site here. A form must prove where it is from."""
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        if site is not None:
            return site not in ("same-origin", "none")
        if origin is not None:
            return origin.lower().partition("://")[2] != request.headers["host"].lower()
        return request.method not in ("GET", "HEAD") and not self.has_bearer(request)
