"""Access checks that the console and the MCP gateway share: loopback names and bearer tokens."""

import hashlib
import hmac

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def is_token(given: bytes, token: bytes) -> bool:
    """Digests are compared, so that the time taken does not tell the token's length either."""
    return hmac.compare_digest(hashlib.sha256(given.strip()).digest(), hashlib.sha256(token).digest())


def has_bearer_token(authorization: bytes, token: bytes) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and is_token(given, token)
