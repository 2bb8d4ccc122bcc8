"""`@effect` on a method: each instance has an effect of its own, whose functions are bound to it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from . import probe_by
from .contract import Action, Contract, Probe, is_method
from .signatures import Function

T = TypeVar("T")


def kept_on(instance: object, slot: str, make: Callable[[], T], function_of: Callable[[T], Any]) -> T:
    """What a declared method is for one instance, which keeps it. A copy of the instance gets its own."""
    made: T | None = vars(instance).get(slot)
    if made is None or function_of(made).__self__ is not instance:
        made = vars(instance)[slot] = make()
    return made


def bound(contract: Contract, instance: object) -> Contract:
    def function(it: Any) -> Any:
        if not (it and is_method(it)):
            return it
        override = inspect.getattr_static(instance, it.name, None)  # a subclass's, unless it is declared itself
        is_override = inspect.isfunction(override) and it is not contract.do.function
        return Function((override if is_override else it.fn).__get__(instance), it._namespace)

    def probe(it: Probe) -> Probe:
        if not it.made_of:
            return dataclasses.replace(it, function=function(it.function))
        read, done = map(function, it.made_of)
        return dataclasses.replace(it, function=Function(probe_by.probe(read, done, contract.do.function)))

    def action(it: Action | None) -> Any:
        if it is None:
            return None
        made = copy.copy(it)
        made.function = function(it.function)
        made.probe = it.probe and probe(it.probe)
        return made

    return dataclasses.replace(
        contract,
        do=action(contract.do),
        undo=action(contract.undo),
        confirm=action(contract.confirm),
        snapshot=function(contract.snapshot),
        preview=function(contract.preview),
        registered=False,
    )
