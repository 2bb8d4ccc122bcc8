"""A method is written once, as a procedure. These give it a blocking form and an awaited one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from ._engine.core.steps import Procedure
from ._runtime import Runtime


class _Open(Protocol):
    @property
    def _open(self) -> Runtime: ...


S = TypeVar("S", bound=_Open)
P = ParamSpec("P")
T = TypeVar("T")


def blocking(procedure: Callable[Concatenate[S, P], Procedure[T]]) -> Callable[Concatenate[S, P], T]:
    @functools.wraps(procedure)
    def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._open.drivers.run(procedure(self, *args, **kwargs))

    return method


def awaited(form: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """The awaited form of a method that `blocking` made."""
    procedure = inspect.unwrap(form)

    @functools.wraps(procedure)
    async def method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._open.drivers.arun(procedure(self, *args, **kwargs))
        return result

    method.__name__, method.__doc__ = f"a{procedure.__name__}", f"`{procedure.__name__}`, awaited."
    return method
