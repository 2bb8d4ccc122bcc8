"""A function's annotations, read once: its parameters, and the shape of its result."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError
from pydantic.fields import FieldInfo

from .call import Call
from .injection import Injected, recognise
from .outcomes import Absent, Partial, Pending
from .values import ANY, Encoder, Shape, Unstorable, decode, is_plain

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


class Parameters:
    """An effect's arguments, without `call` and what a framework injects. Problems are raised as `ValueError`."""

    def __init__(self, function: Function) -> None:
        self.shapes: dict[str, Shape] = {}
        self.defaults: dict[str, Any] = {}
        self.extra: Shape | None = None
        self.injected: dict[str, Injected] = {}
        self._call: str | None = None
        self._positional: list[str] = []
        self._positional_only: list[str] = []
        # What a partial binds, such as a client or a tenant, is not journaled and not the caller's to replace.
        self._bound = function.fn.keywords if isinstance(function.fn, functools.partial) else {}
        for name, parameter in signature(function.fn).parameters.items():
            if name not in self._bound:
                self._add(function, name, parameter)

    def _add(self, function: Function, name: str, parameter: inspect.Parameter) -> None:
        hint, default = function.hint(parameter.annotation), parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise TypeError(f"{function.name}: *{name} has no names to journal; take a list instead")
        if parameter.kind is parameter.VAR_KEYWORD:
            self.extra = function.shape(hint)
            return
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self._positional_only.append(name)
        if hint in (Call, Call | None) or (name == "call" and parameter.annotation is _EMPTY):
            self._call = name
            return
        if injected := recognise(hint):
            self.injected[name] = injected
            return
        if isinstance(default, FieldInfo):
            hint = Annotated[hint, default]
        if default is not _EMPTY and not (isinstance(default, FieldInfo) and default.is_required()):
            self.defaults[name] = default
        self.shapes[name] = function.shape(hint)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            self._positional.append(name)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Name every argument that was given."""
        if len(args) > len(self._positional):
            raise ValueError(f"it takes {len(self._positional)} positional arguments, not {len(args)}")
        given = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise ValueError(f"{name} is given twice")
            reserved = name == self._call or name in self._bound or name in self.injected
            if name not in self.shapes and (self.extra is None or reserved or type(name) is not str):
                raise ValueError(f"it has no argument {name!r}; it takes {', '.join(self.shapes) or 'none'}")
            given[name] = value
        return given

    def store(self, given: Mapping[str, Any], unfilled: Collection[str] = ()) -> dict[str, Any]:
        """Validate arguments and return their stored form. Those in `unfilled` hold refs, and are validated later."""
        stored, encoder = {}, Encoder()
        for name, value in given.items():
            try:
                stored[name] = encoder.encode(value) if name in unfilled else self._store(name, value, encoder)
            except Unstorable as error:
                raise ValueError(f"{name} cannot be journaled: {error}") from None
            except (ValueError, TypeError) as error:
                raise ValueError(f"{name}: {error}") from None
        for name in self.shapes:
            if name in stored:
                continue
            if name not in self.defaults:
                raise ValueError(f"{name} is missing")
            try:
                stored[name] = self._store(name, self._default(name), encoder)
            except ValueError:
                continue  # a sentinel, or `x: str = None`: the function's own business
        return stored

    def _store(self, name: str, value: Any, encoder: Encoder) -> Any:
        shape = self._shape(name)
        valid = shape.validate(value)
        return valid if valid is value and is_plain(valid) else shape.store(valid, encoder)

    def load(self, stored: Mapping[str, Any], unfilled: Collection[str] = ()) -> dict[str, Any]:
        args = {name: decode(v) if name in unfilled else self._shape(name).load(v) for name, v in stored.items()}
        for name in self.shapes:
            if name not in args:
                if name not in self.defaults:
                    raise ValueError(f"{name} is missing")
                args[name] = self._default(name)
        return args

    def apply(self, fn: Callable[..., Any], call: Call) -> Any:
        if not (self._positional_only or self.injected):
            return fn(**call.args, **{self._call: call}) if self._call else fn(**call.args)
        kwargs = {**call.args, self._call: call} if self._call else dict(call.args)
        kwargs.update(call._injected or {})
        return fn(*[kwargs.pop(name) for name in self._positional_only], **kwargs)

    def _default(self, name: str) -> Any:
        default = self.defaults[name]
        return default.get_default(call_default_factory=True) if isinstance(default, FieldInfo) else default

    def _shape(self, name: str) -> Shape:
        shape = self.shapes.get(name, self.extra)
        if shape is None:
            raise ValueError(f"it has no argument {name!r}")
        return shape
