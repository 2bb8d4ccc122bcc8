"""The `Operation` that a caller holds: a live view of one operation, and the errors made from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._errors import in_saga
from ..._receipt import reason_of
from ..._rules import fit, masking
from ..._rules.erasure import ERASED
from ..._rules.state import Op
from ...effects import envelopes
from ...effects.contract import Contract
from ...effects.operation import Operation, OperationState, Unresolved, current, view
from ...effects.outcomes import Denied, Failure, InvalidCall, NotSent, Rejected, SagaError, describe
from ...effects.refs import Placeholder, Ref
from ...effects.values import decode
from ..core.execution import Execution
from . import call_inputs

_FAILURES: dict[str, type[Failure]] = {"rejected": Rejected, "denied": Denied, "not_sent": NotSent}
_NEXT_STEP = {
    "staged": "It runs at commit. To give its result to a later call, pass the operation or its ref()",
    "partial": "The saga cannot commit; aborting undoes that part",
    "discarded": "It was never sent",
    "compensated": "It was undone",
}


def ref_to(saga_id: str, contract: Contract, key: str, path: tuple[str | int, ...]) -> Ref:
    steps = tuple(part for step in path for part in (step.split(".") if isinstance(step, str) else [step]))
    if steps and not fit.may_have(contract, steps[0]):
        fields = ", ".join(fit.result_fields(contract) or ())
        raise InvalidCall(f"saga {saga_id!r}: the result of {contract.name} has no {steps[0]!r}; it has {fields}")
    return Placeholder(key, steps)


def with_placeholders(args: dict[str, Any]) -> dict[str, Any]:
    """Arguments for a plan or a check to read, in which a ref that is not filled in yet cannot pass for a value."""
    return {
        name: call_inputs.replace_in(value, (Ref,), lambda ref: Placeholder(ref.key, ref.path))
        if call_inputs.find_in(value, (Ref,))
        else value
        for name, value in args.items()
    }


def error_of(saga_id: str, operation: Operation[Any], failure: str, reason: str | None, more: str = "") -> SagaError:
    """What to raise because an operation is not confirmed. `failure` and `reason` are its first leg's."""
    operation = view(operation, returned=False)
    state, known = operation.state, operation.reason
    subject = f"{operation.effect} ({operation.key})"
    if state == "failed":
        error = in_saga(_FAILURES[failure], saga_id, f"{subject} failed, and had no effect: {known}{more}")
        error.reason, error.operation = reason or "", operation
        return error
    step = _NEXT_STEP.get(state, "It may have happened, so do not do it another way; the same call joins it")
    return in_saga(
        Unresolved, saga_id, f"{subject} is {state}{f' ({known})' if known else ''}. {step}{more}", operation
    )


class Handle(Operation[Any]):
    __slots__ = ("_hash", "_returned", "execution", "op", "retraced", "whole")

    def __init__(self, execution: Execution, op: Op, *, returned: bool = False) -> None:
        self.execution, self.op = execution, op
        self._returned, self._hash = returned, []
        self.retraced = False  # replayed in a discarded branch, so it gives its original result
        self.whole: tuple[Any, ...] = ()  # a result too large for the execution to keep

    @property
    def effect(self) -> str:
        return self.op.effect

    @property
    def key(self) -> str:
        return self.op.key

    @property
    def args(self) -> dict[str, Any]:
        with self._loading("arguments"):
            args = call_inputs.arguments(self.execution.runtime.contracts[self.op.effect], self.op)
        return with_placeholders(args) if self.op.uses else args

    @property
    def state(self) -> OperationState:
        return self.op.state

    @property
    def reason(self) -> str | None:
        return reason_of(self.execution.saga, self.op)

    @property
    def value(self) -> Any:
        self._use()
        return self._peek()

    @property
    def for_model(self) -> Any:
        """The part of `value` that a model may see, with a placeholder for each image or file."""
        self._use()
        leg = self.op.do
        if leg.for_model and leg.cut != ERASED:
            return decode(leg.for_model[0])
        value = self._peek()  # a plain result, or one that was journaled without its model's part, or not at all
        contract = self.execution.runtime.contracts.get(self.op.effect)
        opened = contract.do.envelope(value) if contract and contract.do.envelope else value
        return envelopes.for_model(opened, contract.do.function.rendering if contract else None)

    def _use(self) -> None:
        op = self.op
        if (op.do if self.retraced else op).state != "confirmed":
            raise self.error()
        if op.branch and (op.labels or not op.read_only) and (scope := current.get()):
            scope._note_use(self)

    def _peek(self) -> Any:
        op = self.op
        if self.whole or op.do in self.execution.values:
            return self.whole[0] if self.whole else self.execution.values[op.do]
        try:
            return call_inputs.stored_result(self.execution, op)
        except ValueError as error:
            raise SagaError(
                f"saga {self.execution.saga.id!r}: {op.effect} ({op.key}) is confirmed, but its result is not at hand:"
                f" {error}. Read it from the service"
            ) from None

    @property
    def preview(self) -> Any:
        function = self.execution.runtime.contracts[self.op.effect].preview
        stored = self.op.preview
        with self._loading("preview"):
            return function.result.load(stored) if function and stored is not None else decode(stored)

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            saga, op = self.execution.saga, self.op
            raise SagaError(
                f"saga {saga.id!r}: this code cannot load the {what} of {op.effect} ({op.key}) unchanged:"
                f" {masking.text(saga, describe(str(error)))}. Use the code that made the call, or the saga's receipt"
            ) from None

    @property
    def _is_a_read(self) -> bool:
        return self.op.read_only

    @property
    def open_world(self) -> bool:
        return self.op.open_world

    @property
    def labels(self) -> frozenset[str]:
        return self.op.labels

    @property
    def approved_by(self) -> str | None:
        return self.op.approval.by

    def ref(self, *path: str | int) -> Any:
        return ref_to(self.execution.saga.id, self.execution.runtime.contracts[self.op.effect], self.op.key, path)

    def error(self, more: str = "") -> SagaError:
        """What to raise because the operation is not confirmed. `more` ends its message."""
        op, saga = self.op, self.execution.saga
        error = error_of(saga.id, self, op.do.failure, op.do.reason, more)
        cause = self.execution.causes.get(op.do)
        leaks = cause and saga.privacy.redactor and masking.text(saga, said := describe(cause)) != said
        error.__cause__ = None if op.marks or leaks else cause  # a traceback would print it as it is
        error.__context__ = cause
        return error
