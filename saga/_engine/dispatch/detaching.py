"""What another process is given of a caller's operation: no more than its receipt shows."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ..._receipt import entry_of
from ..._rules import masking
from ...effects.operation import Detached, detached
from ...effects.outcomes import SagaError
from ...effects.values import decode
from .operation_handle import Handle


@detached.register
def _(handle: Handle) -> Detached:
    saga, op = handle.execution.saga, handle.op
    with handle.execution.lock:
        entry, preview = entry_of(saga, op), decode(masking.derived(saga, op, op.preview))
        is_masked = masking.result(saga, op, op.do.value) != op.do.value or (op.marks or {}).get("result")
    result: tuple[Any, ...] = ()
    if entry.state == "confirmed" and not is_masked:
        with suppress(SagaError):
            result = (handle._peek(),)
    return Detached.of(handle, entry.args, preview, result)
