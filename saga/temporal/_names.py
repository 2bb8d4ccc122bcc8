"""The ids of sagas that were given none, by which a retry or a reset of their workflow finds them in the journal."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from ..effects.outcomes import printable
from ..effects.values import comparable

GUARD = "saga-guard/"  # then its block's nonce
BEGIN = "saga-begin/"  # an activity's id: then the origin, and its block's nonce
FAILURE = "saga-reports-failure/"  # a key in a failed run's memo: then the nonce of a block that handled its error
CALL = 16  # hex digits of a call's digest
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


class Start(NamedTuple):
    """One start of a child, in its pool."""

    slot: str  # tags its arguments, and how many starts had them before
    first: str  # tags its workflow id, unless the run has started that id before

    @classmethod
    def of(cls, fields: Mapping[str, str]) -> Start:
        return cls(fields["slot"], fields["first"])


class Name(NamedTuple):
    """What follows the prefix."""

    handler: str  # empty in the workflow's main code
    position: int  # how many blocks came before it there
    nonce: str
    is_handling: bool = False  # its block was made while an exception was being handled
    starts: tuple[Start, ...] = ()  # those that led to its workflow

    def __str__(self) -> str:
        position = f"{self.position}e" if self.is_handling else str(self.position)
        block = "-".join(filter(None, (self.handler, position, self.nonce)))
        return "/".join([*map(".".join, self.starts), block])

    @classmethod
    def parse(cls, text: str) -> Name | None:
        *starts, block = text.split("/")
        *handler, position, nonce = ["", *block.split("-")]
        if not position.removesuffix("e").isdecimal() or len(nonce) != NONCE:
            return None
        path = tuple(Start(*start.partition(".")[::2]) for start in starts)
        return cls("".join(handler), int(position.removesuffix("e")), nonce, position.endswith("e"), path)


def party(scope: str | None, actor: str | None, context: object) -> str:
    return tag(scope, actor, str(comparable(context or {})))
