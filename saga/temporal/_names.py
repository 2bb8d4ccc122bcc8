"""The ids of sagas that were given none, by which a retry or a reset of their workflow finds them in the journal."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from ..effects.outcomes import printable
from ..effects.values import comparable

GUARD = "saga-guard/"  # then its block's nonce
BEGIN = "saga-begin/"  # an activity's id: then the origin, and its block's nonce
NONCE = 16  # hex digits. The guard of a saga with an id of the user's, or of release 0.1.0, has 32


def tag(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def origin(first_attempt: str, path: str | None) -> str:
    """What a workflow's retries and resets share: the tag of its first attempt's run, or a child's path from that."""
    return tag(first_attempt, path) if path else first_attempt


def prefix(workflow_id: str, origin: str) -> str:
    return f"{printable(workflow_id)[:200]}/{origin}{'-' * bool(origin)}"


def released(workflow_id: str, nonce: str) -> str:
    """The id that release 0.1.0 gave."""
    return prefix(workflow_id, "") + nonce[:NONCE]


class Name(NamedTuple):
    """What follows the prefix."""

    handler: str  # empty in the workflow's main code
    position: int  # how many blocks came before it there
    nonce: str

    def __str__(self) -> str:
        return "-".join(filter(None, map(str, self)))

    @classmethod
    def parse(cls, text: str) -> Name | None:
        *handler, position, nonce = ["", *text.split("-")]
        return cls("".join(handler), int(position), nonce) if position.isdecimal() and len(nonce) == NONCE else None


def opening(scope: str | None, actor: str | None, context: object, call: str) -> str:
    """What tells one block from another: its party, and the digest of its first call."""
    return tag(scope, actor, str(comparable(context or {})), call[:32])
