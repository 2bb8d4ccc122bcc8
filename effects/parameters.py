"""An effect's parameters: binding a call's arguments, storing them, and passing them to the function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic.fields import FieldInfo

from .call import Call
from .injection import Injected, recognise
from .signatures import Function, signature
from .values import Encoder, Shape, Unstorable, decode, is_plain

_EMPTY = inspect.Parameter.empty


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
