"""Waiting for a saga that someone else is finishing. It only reads."""

from __future__ import annotations

from functools import partial

from ..._errors import not_committed
from ..._receipt import Receipt, receipt_of
from ..._rules.transitions import SETTLED
from ...stores import progress
from ..core.base_runtime import BaseRuntime
from ..core.loading import read_saga
from ..core.steps import Procedure, Query, sleep

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


def settled(runtime: BaseRuntime, id: str, timeout: float) -> Procedure[Receipt]:
    steady, pause = runtime.store.clock.machine.steady, _FIRST_PAUSE
    ends = steady() + timeout
    while (yield Query(partial(progress.is_unsettled, runtime.store, id))) and (left := ends - steady()) > 0:
        yield sleep(min(pause, left))
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    receipt = receipt_of((yield from read_saga(runtime, id)))
    if receipt.state not in SETTLED:
        raise not_committed(receipt, f"it did not settle within {timeout:g} s")
    return receipt
