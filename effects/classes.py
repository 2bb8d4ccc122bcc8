"""Classes by name. A name is looked up among the classes that are loaded: a journal cannot import application code."""

from __future__ import annotations

import sys
from collections import namedtuple
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

_IMPORTABLE = ("fractions", "http", "ipaddress", "pathlib")
_MAIN = ("__main__", "__mp_main__")
_local: WeakValueDictionary[str, type] = WeakValueDictionary()


class NotLoaded(ValueError):
    """This process does not have a class that a stored value needs."""


def name_of(kind: type) -> str:
    """`module:name`. A class that no module has under its name also gets its id, and a named tuple's fields."""
    module = kind.__module__.removesuffix("._local")  # where Python 3.13 alone keeps pathlib's classes
    name = f"{module}:{kind.__qualname__}"
    if _attribute(module, kind.__qualname__) is not kind:
        name += f":{id(kind):x}:{','.join(_fields(kind))}"
        _local[name] = kind
    return name


def find(name: str) -> type:
    if kind := _local.get(name):
        return kind
    module, qualname, *local = name.split(":")
    fields = tuple(filter(None, local[-1].split(","))) if local else None
    if module in _IMPORTABLE:
        import_module(module)
    found = _attribute(module, qualname)
    if isinstance(found, type) and fields in (None, _fields(found)):
        return found
    # What one process runs as a script, another imports under the file's name.
    alike = [
        kind
        for kind in _loaded()
        if kind.__qualname__ == qualname
        and (kind.__module__ == module or kind.__module__ in _MAIN or module in _MAIN)
        and fields in (None, _fields(kind))
    ]
    if alike := [kind for kind in alike if kind.__module__ == module] or (alike if len(alike) == 1 else []):
        return alike[-1]
    if fields:  # as a database driver makes for each query
        return namedtuple(qualname.rpartition(".")[2], fields, rename=True, module=module)
    raise NotLoaded(f"it holds a {qualname}, and this process does not have that class; import {module} here")


def _fields(kind: type) -> tuple[str, ...]:
    return tuple(getattr(kind, "_fields", ())) if issubclass(kind, tuple) else ()


def _attribute(module: str, qualname: str) -> Any:
    return reduce(lambda holder, step: getattr(holder, step, None), qualname.split("."), sys.modules.get(module))


def _loaded() -> Iterator[type]:
    stack, seen = [object], set()
    while stack:
        for kind in type.__subclasses__(stack.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                stack.append(kind)
                yield kind
