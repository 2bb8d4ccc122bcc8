"""Which functions were declared as effects, so that an agent's tool is known for one under any name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .contract import Contract


class Guarded(NamedTuple):
    """What is remembered of an effect that needs a guard. The effect itself may be gone."""

    name: str
    approval: bool

    @classmethod
    def of(cls, contract: Contract) -> Guarded | None:
        """A read needs no guard, unless it has labels."""
        return cls(contract.name, bool(contract.approval)) if contract.labels or not contract.read_only else None


_guarded: WeakKeyDictionary[Any, Guarded] = WeakKeyDictionary()


def note(contract: Contract) -> None:
    if guarded := Guarded.of(contract):
        with suppress(TypeError):  # it cannot be hashed, or weakly referred to
            _guarded[_plain(contract.do.function.fn)] = guarded


def find(fn: Any) -> Guarded | None:
    """How a function, or one that it wraps, was last declared."""
    for layer in layers(fn):
        with suppress(TypeError):
            if guarded := _guarded.get(_plain(layer)):
                return guarded
    return None


def name_of(fn: Any) -> str | None:
    return guarded.name if (guarded := find(fn)) else None


def serving(contracts: Mapping[str, Contract], fn: Any) -> list[str]:
    """The names of the effects whose function this is, or else those that have the same one under its decorators."""
    exactly = [name for name, it in contracts.items() if it.do.function.fn == fn]
    if exactly or isinstance(fn, functools.partial):  # what a partial binds may make it another tool
        return exactly
    ours = list(layers(fn))
    found = (it for it in contracts.values() if it.do.function.inner in ours or it.do.function.fn in ours)
    return [it.name for it in found if not is_another(it, fn)]


def is_another(contract: Contract, fn: Any) -> bool:
    """Whether a tool that has an effect's name would do something else than the effect's own function.

    One that is made by the same code does if it is bound to other things, such as another user. A function that was
    declared by hand may stand for any tool of its name.
    """
    ours, theirs = list(layers(contract.do.function.fn)), list(layers(fn))
    code = getattr(ours[-1], "__code__", None)
    if code is None or contract.input_schema is not None:
        return False
    if code is not getattr(theirs[-1], "__code__", None):
        return contract.is_a_frameworks
    return not is_alike(contract.do.function.fn, fn)


def is_alike(one: Any, other: Any) -> bool:
    """Whether two functions are the same code, bound to the same things."""
    ours, theirs = list(layers(one)), list(layers(other))
    code = getattr(ours[-1], "__code__", None)
    if code is None or code is not getattr(theirs[-1], "__code__", None):
        return bool(ours[-1] == theirs[-1])
    bound, also = _bindings(ours), _bindings(theirs)
    return len(bound) == len(also) and all(map(is_same, bound, also))


def _binds(found: list[Any]) -> list[Any]:
    partials = (it for it in found if isinstance(it, functools.partial))
    return [value for it in partials for value in (*it.args, *it.keywords.values())]


def _bindings(found: list[Any]) -> list[Any]:
    fn, cells = found[-1], list[Any]()
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # it is not set yet
            cells.append(cell.cell_contents)
    defaults = (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
    return [*_binds(found), getattr(fn, "__self__", None), *cells, *defaults]


def is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, str | int | float | bytes) and type(one) is type(other) and one == other)


def layers(fn: Any) -> Iterator[Any]:
    """A function, and those under its decorators and partials."""
    seen = set()
    while fn is not None and id(fn) not in seen:
        seen.add(id(fn))
        yield fn
        fn = fn.func if isinstance(fn, functools.partial) else inspect.getattr_static(fn, "__wrapped__", None)


def _plain(fn: Any) -> Any:
    """A bound method is made anew each time that it is named."""
    return getattr(fn, "__func__", fn)
