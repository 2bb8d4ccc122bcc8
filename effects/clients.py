"""What the ready-made effects share: their optional packages, their clients, and when "not found" is proof."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

from .call import Call
from .outcomes import Absent, Failure, NotSent, Unknown, describe

C = TypeVar("C")

Source: TypeAlias = C | Callable[[Call], C]
"""A client, or a function that finds one, such as `lambda call: call.deps.stripe`. Neither is journaled."""

background_loops: WeakSet[AbstractEventLoop] = WeakSet()
"""The coordinators' own event loops, on which a client of the application's is only borrowed."""


@contextmanager
def extra(name: str, package: str) -> Iterator[None]:
    """Import an extra's package in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"saga.effects.{name} needs {package}. Install it with: pip install 'staged-saga[{name}]'"
        raise ModuleNotFoundError(message, name=error.name) from error


def client_for(call: Call, source: Any) -> Any:
    try:
        return source(call) if callable(source) else source
    except Failure:
        raise
    except Exception as error:
        raise NotSent(f"its client could not be had: {describe(error)}") from error


def not_found(call: Call) -> Absent:
    """For a probe of a service whose keys know more than its reads show, so that a re-send must be tried first."""
    if call._earlier.rests_on_timer:
        raise Unknown("it was not found, which proves nothing until a re-send with its key is answered")
    return Absent()
