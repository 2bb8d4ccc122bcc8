"""What a tool, an undo or a probe is told about the operation it serves."""

from __future__ import annotations

import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .connections import CallConnection, CallSession
from .earlier import Earlier
from .outcomes import InvalidCall


@dataclass(slots=True)
class Call:
    key: str
    """At most 64 ASCII characters. The same on every attempt and in every process, and no other operation's."""
    args: Mapping[str, Any] = field(default_factory=dict)
    attempt: int = 1
    saga_id: str = ""
    handle: Any = None
    """What the tool gave to `Pending`."""
    result: Any = None
    """The reply under verification, the result being undone or confirmed, or the partial one being retried."""
    before: Any = None
    """What the snapshot read before the first attempt."""
    connection: CallConnection = field(default=None, repr=False)  # type: ignore[assignment]
    """For a `transactional` effect: a connection to the store's database, inside its transaction."""
    context: Mapping[str, Any] = field(default_factory=dict, repr=False)
    labels: frozenset[str] = frozenset()
    """Those of the results that this call comes after."""
    deps: Any = field(default=None, repr=False)
    last_read: Any = field(default=None, repr=False)
    """The result of the saga's latest read of a resource that this effect writes."""
    _injected: Mapping[str, Any] | None = field(default=None, repr=False)
    _stored: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)  # `args`, as journaled
    _serves: Any = field(default=None, repr=False, compare=False)  # the contract and the kind of leg
    _destination: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)  # as journaled
    _vouched: tuple[Any, ...] = field(default=(), repr=False, compare=False)  # replies already judged to be done
    _earlier: Earlier = field(default=Earlier(), repr=False, compare=False)
    _session: Callable[[], CallSession] | None = field(default=None, repr=False, compare=False)

    @property
    def session(self) -> CallSession:
        """For a `transactional` effect: an ORM session on `connection`, which is flushed when the function returns.

        It is a `Session`, or in an async function an `AsyncSession`.
        """
        if self._session is None:
            raise InvalidCall(
                "call.session is only for the functions of an effect that is declared with transactional=True, while"
                " a saga runs them. Declare it so, or open a session of your own"
            )
        return self._session()


def uid_of(key: str) -> str:
    """The part of a key that all calls of one saga share. Unlike the saga's id, no other saga ever has it."""
    return key.partition("-")[0]


def operation_of(key: str) -> str:
    """An operation's key, from that of its undo or its confirm."""
    return key.rstrip(string.ascii_lowercase).removesuffix("-")
