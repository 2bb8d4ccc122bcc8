"""The client library of the shop's services: all that a contestant's code is given.

A contestant runs an order: tool calls in the order in which an agent asked for them, of which all or none should
stand. An order with an `item` shares that item's stock with other orders. It answers "committed" or "aborted". Any
exception leaves the order for a person.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from benchmarks.service import Answer, Client, NoAnswer, Unavailable

__all__ = ["Declined", "NeedsPerson", "NoAnswer", "Unavailable", "find", "send"]

UNDO = {"charge": "refund", "book": "cancel", "reserve": "release", "allocate": "deallocate", "post": "retract"}
IRREVERSIBLE = ("wire", "email")
PUBLIC = ("post", "email")
STOCK = ("reserve", "allocate")
READ = "check_stock"
TOOLS = (READ, *UNDO, *IRREVERSIBLE)

SETTLES = 1.2
"""The services' promise: a request that can ever be found is found within this many seconds."""
ATTEMPTS, PAUSE = 25, 0.2
"""For contestants that know when a retry is safe. It outlasts every outage."""

DECLINED = "declined"

# Set in a worker before its contestant is imported.
KEYS = PROBE = False
TIMEOUT = 30.0
"""How long a process may be silent before it counts as dead: our lease, and the limit on a Temporal activity."""
service = Client(0)
around: Callable[[str, str], AbstractContextManager[None]] = lambda tool, order: nullcontext()  # noqa: E731


class Declined(Exception):
    """A 4xx: the service's final word, and nothing happened."""


class NeedsPerson(Exception):
    """The order can be neither finished nor taken back."""


def send(tool: str, order: str, *, key: str | None = None, tag: str | None = None) -> str:
    """The body of a 2xx: "done", "queued", "partial" or "error". Raises `Declined`, `Unavailable` or `NoAnswer`."""
    with around(tool, order):
        answer = service.write(f"{order}/{tool}", tool, {}, key=key, tag=tag)
    if answer.reply == DECLINED:
        raise Declined(f"{tool} was declined")
    return _word(answer)


def find(tag: str) -> str:
    """What a replica knows of the request with this tag: "done", "queued", "partial", "failed" or "absent"."""
    if not PROBE:
        raise NotImplementedError("these services have no look-up")
    return _word(service.find(tag))


def _word(answer: Answer) -> str:
    return answer.reply if answer.status == "done" else answer.status
