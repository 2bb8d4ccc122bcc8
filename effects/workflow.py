"""`@workflow`: a deterministic function of effects, which any worker can run again from its journaled arguments."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from . import methods, names
from .call import Call
from .contract import Contract
from .operation import current
from .parameters import Parameters
from .refs import Ref, StandIn, find_in
from .signatures import Function

P = ParamSpec("P")
Q = ParamSpec("Q")
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
Names = str | Iterable[str]


class Workflow(Generic[P, T_co]):
    """Made by `@workflow`. Called directly, it is a plain function, whose calls belong to the saga around it."""

    def __init__(self, fn: Callable[P, T_co], declared: _Decorator) -> None:
        self._function, self._declared = Function(fn, declared.namespace), declared
        functools.update_wrapper(self, fn, updated=())
        self.name: str = self._function.name if declared.name is None else declared.name
        for name in sorted(set(declared.sensitive) - self._function.signature.parameters.keys()):
            raise ValueError(f"workflow {self.name!r} has no argument {name!r} to be sensitive")
        if not (isinstance(self.name, str) and self.name.isprintable() and 0 < len(self.name) <= 200):
            raise ValueError(f"a workflow's name must be 1 to 200 printable characters, not {self.name!r:.80}")

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co:
        result: T_co = self._function.fn(*args, **kwargs)
        if inspect.iscoroutine(result) and (expect := getattr(current.get(), "_expect_awaited", None)):
            expect(result, self.name)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Workflow[Concatenate[Any, Q], T], instance: object, owner: type | None = None
    ) -> Workflow[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Workflow[..., Any]:
        """On a method, each instance has a workflow of its own."""
        if instance is None:
            return self
        method = MethodType(self._function.fn, instance)
        return methods.kept_on(
            instance, f"_workflow {self.name}", lambda: Workflow(method, self._declared), lambda it: it._function.fn
        )

    def _is_sensitive(self, name: str, contracts: Iterable[Contract]) -> bool:
        """As declared, or if an effect has a sensitive argument of that name."""
        alike = (it for it in contracts if it.sensitive and name in it.parameters.shapes)
        return name in self._declared.sensitive or any(it.is_sensitive(name) for it in alike)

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


@dataclass(frozen=True)
class _Decorator:
    name: str | None
    sensitive: tuple[str, ...]
    namespace: Mapping[str, Any]

    def __call__(self, fn: Callable[P, T], /) -> Workflow[P, T]:
        return Workflow(fn, self)


@overload
def workflow(fn: Callable[P, T], /, *, name: str | None = None, sensitive: Names = ()) -> Workflow[P, T]: ...
@overload
def workflow(*, name: str | None = None, sensitive: Names = ()) -> _Decorator: ...
def workflow(
    fn: Callable[..., Any] | None = None, /, *, name: str | None = None, sensitive: Names = ()
) -> Workflow[..., Any] | _Decorator:
    """Declare a function whose calls depend only on its arguments and on its effects' results. It may be async.

    The journal knows it by `name`, which is the function's by default. `sensitive` names arguments to mask.
    """
    frame = sys._getframe(1)
    namespace = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    declare = _Decorator(name, names.literal(sensitive, "sensitive"), namespace)
    return declare if fn is None else declare(fn)
