"""Business keys and resources: a template over the arguments, a list of them, or a function."""

from __future__ import annotations

import inspect
import re
import string
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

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


_FORMATTER = _Formatter()


class Name:
    """One template or function, and the arguments it reads."""

    def __init__(self, spec: str | Callable[..., Any]) -> None:
        self._spec = spec
        self._takes_all = False
        if isinstance(spec, str):
            self.fields = {_steps(field)[0] for _, field, _, _ in _FORMATTER.parse(spec) if field is not None}
        else:
            parameters = inspect.signature(spec).parameters.values()
            self.fields = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD}
            self._takes_all = len(self.fields) < len(parameters)

    def render(self, values: Mapping[str, Any]) -> list[str]:
        if isinstance(self._spec, str):
            return [_FORMATTER.vformat(self._spec, (), values)]
        names = self._spec(**(values if self._takes_all else {field: values[field] for field in self.fields}))
        return [] if names is None else [names] if isinstance(names, str) else [str(name) for name in names]

    def needs_result(self, parameters: Collection[str]) -> bool:
        return "result" in self.fields and "result" not in parameters


def parse(spec: NameSpec | None) -> tuple[Name, ...]:
    if spec is None:
        return ()
    return (Name(spec),) if isinstance(spec, str) or callable(spec) else tuple(Name(part) for part in spec)


def render(names: Iterable[Name], values: Mapping[str, Any]) -> list[str]:
    return sorted({text for name in names for text in name.render(values)})
