"""A function's annotations, read once, and the shape of its result."""

from __future__ import annotations

import asyncio
import functools
import inspect
import operator
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from concurrent.futures import Future
from types import SimpleNamespace, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError

from .call import Call
from .outcomes import Absent, Partial, Pending
from .shapes import ANY, Shape

if sys.version_info >= (3, 14):
    from annotationlib import Format

_EMPTY = inspect.Parameter.empty
# Names in the code of a plain wrapper that show what it does with the function that it wraps.
_OFFLOADS = frozenset(("to_thread", "run_in_executor"))
_NEEDS_A_LOOP = frozenset(("create_task", "ensure_future", "get_running_loop", "current_task"))
_BLOCKS = frozenset(("run", "run_until_complete", "result", "run_sync"))


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Use this for a user's function: `inspect.signature` raises on Python 3.14 if an annotation names a later class.

    A name that is not defined yet comes back as a `ForwardRef`, and as itself from a call made once it is defined.
    """
    if sys.version_info >= (3, 14):
        return inspect.signature(fn, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn)


def _layers(fn: Any) -> Iterator[Any]:
    """The functions that a call goes through, outermost first, past partials, callable objects and decorators."""
    seen: list[Any] = []
    while fn is not None and not any(fn is it for it in seen):
        seen.append(fn)
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif inspect.isroutine(fn) or inspect.iscoroutinefunction(fn):
            yield fn
            fn = getattr(fn, "__wrapped__", None)
        else:
            if inspect.isfunction(method := type(fn).__call__):
                yield from _layers(method)
            fn = getattr(fn, "__dict__", {}).get("__wrapped__")


def _is_async(layers: list[Any]) -> bool | None:
    if not layers:
        return False
    if inspect.iscoroutinefunction(layers[0]):
        return True
    wraps_async = any(map(inspect.iscoroutinefunction, layers[1:]))
    names = {*getattr(getattr(layers[0], "__code__", None), "co_names", ())} if layers[1:] else set()
    if not names & _BLOCKS and (names & _OFFLOADS or (wraps_async and names & _NEEDS_A_LOOP)):
        return True
    return None if wraps_async else False


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _finished(hint: Any) -> Iterator[Any]:
    """What each member of a return annotation gives once its work has been run to its end."""
    for member in _members(hint):
        origin, args = get_origin(member) or member, get_args(member) or (Any,)
        is_future = isinstance(origin, type) and issubclass(origin, (Future, asyncio.Future))
        if is_future or origin in (Awaitable, Coroutine):
            yield from _finished(args[-1])
        elif origin in (Iterator, AsyncIterator, AsyncIterable, AsyncGenerator):
            yield list[args[0]]  # type: ignore[valid-type]
        else:
            yield Any if origin is Generator else member


def _read_at_once(hint: Any) -> Any:
    """Pydantic makes a one-shot iterator of an `Iterable`, even of a list, so the second reader would get nothing."""
    if not any((get_origin(it) or it) is Iterable for it in _members(hint)):
        return hint
    members: list[Any] = []
    for it in _members(hint):
        item: Any = (*get_args(it), Any)[0]
        is_iterable = (get_origin(it) or it) is Iterable
        members += [list[item], tuple[item, ...], set[item], frozenset[item]] if is_iterable else [it]
    return functools.reduce(operator.or_, members)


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
        layers = list(_layers(fn))
        if any(inspect.isgeneratorfunction(it) or inspect.isasyncgenfunction(it) for it in layers):
            raise TypeError(
                f"{self.name} is a generator, so calling it would do nothing. Declare a function that runs it to its"
                " end, and returns its result"
            )
        self.rendering: Callable[[Any], str | None] | None = None  # of its results, as in `envelopes.py`
        self._takes: dict[int, bool] = {}  # by a count of positional arguments
        self.is_decorated = len(layers) > 1
        self.is_async = _is_async(layers)
        """None for a plain wrapper of an async function: only calling it shows whether it blocks or is awaited."""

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
            return ANY if hint is Any else Shape(_read_at_once(hint))
        except PydanticUserError as error:
            raise TypeError(f"{self.name}: pydantic cannot validate {hint!r}: {error.message}") from None

    @functools.cached_property
    def _returns(self) -> tuple[Any, ...]:
        return tuple(_finished(self.hint(signature(self.fn).return_annotation)))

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

    def mentions(self, name: str) -> bool:
        """Whether its own code has this global or attribute name in it."""
        return name in getattr(getattr(self.inner, "__code__", None), "co_names", ())

    def takes(self, count: int) -> bool:
        if count not in self._takes:
            try:
                self._takes[count] = self.signature.bind(*range(count)) is not None
            except TypeError:
                self._takes[count] = False
        return self._takes[count]
