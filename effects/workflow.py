"""`@workflow`: a deterministic function of effects, which any worker can run again from its journaled arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

from .call import Call
from .parameters import Parameters
from .refs import Ref, StandIn, find_in
from .signatures import Function

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Workflow(Generic[P, T_co]):
    """Made by `@workflow`. Called directly, it is a plain function, whose calls belong to the saga around it."""

    def __init__(self, fn: Callable[P, T_co], name: str | None, namespace: Mapping[str, Any]) -> None:
        self._function = Function(fn, namespace)
        functools.update_wrapper(self, fn, updated=())
        self.name: str = self._function.name if name is None else name
        if not (isinstance(self.name, str) and self.name.isprintable() and 0 < len(self.name) <= 200):
            raise ValueError(f"a workflow's name must be 1 to 200 printable characters, not {self.name!r:.80}")

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co:
        result: T_co = self._function.fn(*args, **kwargs)
        return result

    @functools.cached_property
    def _parameters(self) -> Parameters:
        """Read when it is registered, by when the classes in its annotations exist."""
        parameters = Parameters(self._function)
        if parameters.takes_call or parameters.injected:
            raise TypeError(f"workflow {self.name!r} can take only arguments that are journaled, so not `call`")
        return parameters

    def _store(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The stored form of its arguments. Raises `ValueError`."""
        parameters = self._parameters
        given = parameters.bind(args, kwargs)
        for name, value in given.items():
            if find_in(value, (StandIn, Ref)):
                raise ValueError(f"{name} holds an operation of another saga; pass its value instead")
        return parameters.with_form(parameters.store(given), len(args), given)

    def _apply(self, stored: dict[str, Any], saga_id: str) -> Any:
        call = Call("", self._parameters.load(stored), 0, saga_id)
        call._stored = stored
        return self._parameters.apply(self._function.fn, call)


class _Decorator:
    def __init__(self, name: str | None, namespace: Mapping[str, Any]) -> None:
        self._name, self._namespace = name, namespace

    def __call__(self, fn: Callable[P, T], /) -> Workflow[P, T]:
        return Workflow(fn, self._name, self._namespace)


@overload
def workflow(fn: Callable[P, T], /, *, name: str | None = None) -> Workflow[P, T]: ...
@overload
def workflow(*, name: str | None = None) -> _Decorator: ...
def workflow(fn: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Workflow[..., Any] | _Decorator:
    """Declare a function whose calls depend only on its arguments and on its effects' results. It may be async.

    The journal knows it by `name`, which is the function's by default.
    """
    frame = sys._getframe(1)
    declare = _Decorator(name, {} if frame.f_locals is frame.f_globals else dict(frame.f_locals))
    return declare if fn is None else declare(fn)
