"""`@effect` on a method: each instance has an effect of its own, whose functions are bound to it."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from .contract import Action, Contract, is_method
from .signatures import Function


def bound(contract: Contract, instance: object) -> Contract:
    def function(it: Any) -> Any:
        return Function(it.fn.__get__(instance), it._namespace) if it and is_method(it) else it

    def action(it: Action | None) -> Any:
        if it is None:
            return None
        made = copy.copy(it)
        made.function = function(it.function)
        made.probe = it.probe and dataclasses.replace(it.probe, function=function(it.probe.function))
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
