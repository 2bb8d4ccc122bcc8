"""The `Operation` that workflow code holds: what the last activity said of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from temporalio import workflow

from .._engine.core.execution import Execution
from .._engine.dispatch.operation_handle import error_of, ref_to, with_placeholders
from .._receipt import Entry, entry_of
from .._rules.state import Op
from ..effects.contract import Contract
from ..effects.operation import Operation, OperationState
from ..effects.outcomes import SagaError
from ..effects.parameters import holding_refs
from . import _wire
from ._wire import Message

_ROOM = {"result": _wire.ROOM, "preview": _wire.SIDE_ROOM, "filled": _wire.SIDE_ROOM}


def describe(execution: Execution, op: Op) -> Message:
    """An entry's values may be masked, so those that workflow code works with go beside it, if they fit."""
    with execution.lock:
        entry = _wire.entry_out(entry_of(execution.saga, op), 0)
        fields = {"entry": entry, "open_world": op.open_world, "failure": op.do.failure, "reason": op.do.reason}
        values = {"preview": op.preview, "filled": op.filled}
        if op.state == "confirmed" and not op.do.cut:
            values["result"] = op.do.value
    return fields | {name: value for name, value in values.items() if _wire.size(value) <= _ROOM[name]}


@contextmanager
def with_zone_files() -> Iterator[None]:
    """For storing or loading a value in workflow code. dateutil and pytz read their zones from files."""
    with workflow.unsafe.sandbox_unrestricted(), workflow.unsafe.imports_passed_through():
        yield


@dataclass
class _Latest:
    """Shared by the views of one operation."""

    report: Message
    entry: Entry
    saga_id: str
    is_used: bool = False  # the workflow's code has something of it that another saga's operation would not share


class Reported(Operation[Any]):
    def __init__(self, saga_id: str, contract: Contract, args: Message, report: Message) -> None:
        self._hash = []
        self._contract, self._args = contract, args
        self.latest = _Latest(report, _wire.entry_in(report["entry"]), saga_id)

    def update(self, report: Message) -> None:
        self.latest.report, self.latest.entry = report, _wire.entry_in(report["entry"])

    @property
    def _saga_id(self) -> str:
        return self.latest.saga_id

    @property
    def entry(self) -> Entry:
        return self.latest.entry

    @property
    def _report(self) -> Message:
        return self.latest.report

    @property
    def effect(self) -> str:
        return self.entry.effect

    @property
    def key(self) -> str:
        self.latest.is_used = True
        return self.entry.key

    @property
    @with_zone_files()
    def args(self) -> dict[str, Any]:
        stored = self._report.get("filled") or self._args
        return with_placeholders(self._contract.parameters.load(stored, holding_refs(stored)))

    @property
    def state(self) -> OperationState:
        return self.entry.state

    @property
    def reason(self) -> str | None:
        return self.entry.reason

    @property
    @with_zone_files()
    def value(self) -> Any:
        self.latest.is_used = True
        if self.state != "confirmed":
            raise error_of(self._saga_id, self, self._report["failure"], self._report["reason"] or self.reason)
        if "result" not in self._report:
            raise self._not_at_hand("result")
        return self._contract.do.function.result.load(self._report["result"])

    @property
    @with_zone_files()
    def preview(self) -> Any:
        self.latest.is_used = True
        if "preview" not in self._report:
            raise self._not_at_hand("preview")
        stored, function = self._report["preview"], self._contract.preview
        return function.result.load(stored) if function and stored is not None else None

    @property
    def _is_a_read(self) -> bool:
        return self.entry.read_only

    @property
    def open_world(self) -> bool:
        return bool(self._report["open_world"])

    @property
    def labels(self) -> frozenset[str]:
        return self.entry.labels

    @property
    def approved_by(self) -> str | None:
        return self.entry.approved_by

    def ref(self, *path: str | int) -> Any:
        return ref_to(self._saga_id, self._contract, self.key, path)

    def _not_at_hand(self, what: str) -> SagaError:
        return SagaError(
            f"saga {self._saga_id!r}: {self.effect} ({self.key}) is {self.state}, but its {what} is too large for"
            " Temporal, or was not stored whole. Pass the operation or its ref() to the call that needs it"
        )
