"""A function's annotations, read once, and the shape of its result."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError

from .call import Call
from .outcomes import Absent, Partial, Pending
from .values import ANY, Shape

if sys.version_info >= (3, 14):
    from annotationlib import Format

_EMPTY = inspect.Parameter.empty


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Use this for a user's function: `inspect.signature` raises on Python 3.14 if an annotation names a later class.

    A name that is not defined yet comes back as a `ForwardRef`, and as itself from a call made once it is defined.
    """
    if sys.version_info >= (3, 14):
        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


class Function:
    """A user's function, and the names that were visible where it was declared."""

    def __init__(self, fn: Callable[..., Any], namespace: Mapping[str, Any] | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"expected a function, not {fn!r}; a decorator's options are keywords")
        self.fn = fn
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        self.signature = signature(fn)  # for binding only: its annotations may name classes that come later
        self.inner = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
        self._namespace = {"Call": Call, **(namespace or {})}
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(f"{self.name} is a generator, so calling it would do nothing; return its result instead")
        self.is_async = any(map(inspect.iscoroutinefunction, (fn, self.inner, type(fn).__call__)))

    def hint(self, annotation: Any) -> Any:
        if annotation is _EMPTY:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            return get_type_hints(holder, getattr(self.inner, "__globals__", {}), self._namespace, True)["it"]
        except NameError as error:
            raise TypeError(f"{self.name}: {error}. Define or import it before the effect is registered") from None

    def shape(self, hint: Any) -> Shape:
        try:
            return ANY if hint is Any else Shape(hint)
        except PydanticUserError as error:
            raise TypeError(f"{self.name}: pydantic cannot validate {hint!r}: {error.message}") from None

    @functools.cached_property
    def _returns(self) -> tuple[Any, ...]:
        hint = self.hint(signature(self.fn).return_annotation)
        return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)

    @functools.cached_property
    def result(self) -> Shape:
        """The return annotation, less the outcomes that are not results."""
        kept = [h for h in self._returns if (get_origin(h) or h) not in (Pending, Absent, Partial)]
        return self.shape(functools.reduce(operator.or_, kept) if kept else Any)

    @functools.cached_property
    def partial(self) -> Shape:
        """`X` of a declared `Partial[X]`, or else the result's shape."""
        declared = [get_args(h)[0] for h in self._returns if get_origin(h) is Partial]
        return self.shape(declared[0]) if declared else self.result

    @functools.cached_property
    def may_pend(self) -> bool:
        return Pending in self._returns or Any in self._returns

    def takes(self, count: int) -> bool:
        try:
            self.signature.bind(*range(count))
        except TypeError:
            return False
        return True
