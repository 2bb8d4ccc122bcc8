"""Business keys and resources: a template over the arguments, a list of them, or a function."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import itertools
import re
import string
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel

from .signatures import signature
from .values import Ref

NameSpec = str | Iterable[str] | Callable[..., str | Iterable[str] | None]


class _Formatter(string.Formatter):
    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[Any, str]:
        """`{a.b}` and `{a[b]}` read a key or an attribute alike, and a ref stands for what it will be."""
        value = kwargs
        for step in _steps(field_name):
            if isinstance(value, Ref):
                value = Ref(value.key, (*value.path, step))
            else:
                value = Ref("", (int(step) if step.isdecimal() else step,)).follow(value)
        return value, field_name


def _steps(field_name: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", field_name) or [""]


class _SteadyFormatter(_Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        return format(value, format_spec) if format_spec else format(_steady(value))


def _steady(value: Any) -> Any:
    """A value whose text is the same for equal values, and survives the changes of type that a stored call does."""
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value
    if isinstance(value, float | Decimal) and re.fullmatch(r"-?\d+\.\d*0", text := str(value)):
        return Decimal(text.rstrip("0").rstrip(".")) if value else Decimal(0)
    plain: tuple[object, ...] = (object.__str__, BaseModel.__str__)
    if type(value).__str__ not in plain:  # its own text says what names it
        return value
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        given = {name: getattr(value, name) for name in sorted(value.model_fields_set)}
        return {name: _steady(it) for name, it in given.items() if name not in fields or fields[name].default != it}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (it.name for it in dataclasses.fields(value) if it.repr and it.default != getattr(value, it.name))
        return {name: _steady(getattr(value, name)) for name in sorted(names)}
    return value


_FORMATTER, _STEADY = _Formatter(), _SteadyFormatter()


def lookup(field: str, values: Mapping[str, Any]) -> Any:
    """What `{field}` stands for in a template."""
    return _FORMATTER.get_field(field, (), values)[0]


def _returns_nothing(fn: Callable[..., Any]) -> bool:
    """Whether every return of a plain function gives the constant None, as when it forgets to return."""
    if not inspect.isfunction(fn) or inspect.isgeneratorfunction(fn):
        return False
    gives_none = []
    for before, step in itertools.pairwise(dis.get_instructions(fn)):
        if step.opname == "RETURN_CONST":
            gives_none.append(step.argval is None)
        elif step.opname == "RETURN_VALUE":
            gives_none.append(before.opname == "LOAD_CONST" and before.argval is None and not step.is_jump_target)
    return bool(gives_none) and all(gives_none)


class Name:
    """One template or function, and the arguments it reads."""

    def __init__(self, spec: str | Callable[..., Any]) -> None:
        self._spec = spec
        self._takes_all, self.is_template = False, isinstance(spec, str)
        self._is_flat = False  # a template whose fields are bare names, so that `str.format` reads it as we do
        if isinstance(spec, str):
            parts = [(field, form or "") for _, field, form, _ in _FORMATTER.parse(spec) if field is not None]
            self.fields = {_steps(field)[0] for field, _ in parts}
            self._is_flat = all(field.isidentifier() and "{" not in form for field, form in parts)
        elif inspect.iscoroutinefunction(spec):
            raise ValueError("it must be a plain function, not an async one")
        elif _returns_nothing(spec):
            raise ValueError("it never returns a name; add the `return`")
        else:
            parameters = signature(spec).parameters.values()
            self.fields = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD}
            self._takes_all = len(self.fields) < len(parameters)

    def render(self, values: Mapping[str, Any]) -> list[str]:
        if isinstance(self._spec, str):
            return [self._spec.format_map(values) if self._is_flat else _FORMATTER.vformat(self._spec, (), values)]
        names = self._spec(**(values if self._takes_all else {field: values[field] for field in self.fields}))
        if names is None:
            return []
        return [str(name) for name in names] if _is_several(names) else [str(names)]

    def steady(self, values: Mapping[str, Any]) -> list[str]:
        """As `render`, but a template gives one name for `5` and `5.0`, or for a text and the enum that has it."""
        return [_STEADY.vformat(self._spec, (), values)] if isinstance(self._spec, str) else self.render(values)

    def spellings(self, values: Mapping[str, Any]) -> list[str]:
        """A resource keeps its plain name too, which is the one that a function or `touches` would give it."""
        return self.render(values) if self._is_steady(values) else [*self.render(values), *self.steady(values)]

    def _is_steady(self, values: Mapping[str, Any]) -> bool:
        """Whether `render` gives what `steady` would."""
        return not self.is_template or {str, int}.issuperset(map(type, map(values.get, self.fields)))

    def is_unfilled(self, text: str) -> bool:
        """Whether a text is this template itself, and so no name that it gives."""
        return bool(self.fields) and text == self._spec

    def uses(self, arguments: Collection[str]) -> bool:
        return bool(arguments) and (self._takes_all or not self.fields.isdisjoint(arguments))

    def needs_result(self, parameters: Collection[str]) -> bool:
        return "result" in self.fields and "result" not in parameters


class Key(Name):
    """A business key. Keeping one of several parts would make unrelated operations share it."""

    def render(self, values: Mapping[str, Any]) -> list[str]:
        keys = super().render(values)
        if len(keys) > 1:
            raise ValueError(f"its key function must give one key, not {len(keys)}; join the parts into one string")
        return keys

    def spellings(self, values: Mapping[str, Any]) -> list[str]:
        return self.render(values) if self._is_flat and self._is_steady(values) else self.steady(values)


def _is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def parse(spec: Any, option: str) -> tuple[Name, ...]:
    """`option` is key, title, writes or reads."""
    if spec is None:
        return ()
    kind = Key if option in ("key", "title") else Name
    parts = list(spec) if kind is Name and _is_several(spec) else [spec]
    if not all(isinstance(part, str) or callable(part) for part in parts):
        several = "" if kind is Key else ", or a list of them"
        raise TypeError(f'{option} must be a template such as "order:{{id}}" or a function{several}, not {spec!r}')
    try:
        return tuple(map(kind, parts))
    except ValueError as error:
        raise ValueError(f"{option}={spec!r} cannot be read: {error}") from None


def literal(given: Any, option: str) -> tuple[str, ...]:
    """A name or several, taken as they are."""
    parts = list(given) if _is_several(given) else [] if given is None else [given]
    if not all(isinstance(part, str) and part for part in parts):
        raise TypeError(f"{option} must be a name or a list of names, not {given!r:.80}")
    return tuple(sorted(set(parts)))


def render(names: Iterable[Name], values: Mapping[str, Any]) -> list[str]:
    return sorted({text for name in names for text in name.spellings(values)}) if names else []
