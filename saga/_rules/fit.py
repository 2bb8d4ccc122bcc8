"""Whether what a saga has stored fits the code in this process."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from pydantic import BaseModel

from ..effects.changes import Misfit
from ..effects.contract import Contract
from ..effects.parameters import holding_refs
from ..effects.refs import Ref, find_in
from ..effects.shapes import ANY, Shape
from ..effects.values import decode, notes_of, with_notes
from .approvals import has_refs
from .state import Op, SagaState
from .transitions import LANDED


def misfit(saga: SagaState, op: Op, contract: Contract, contracts: Mapping[str, Contract] | None = None) -> str | None:
    """Why this code cannot do an operation's remaining work exactly as it was asked for. It quotes no value.

    `contracts` has the effects whose results it needs.
    """
    if saga.privacy.erased:  # nothing can be sent for it, by any code
        return None
    if op.joined:  # nothing is sent for it either, but a check may read it
        return contract.parameters.misfit(op.filled or op.args) if saga.checks and saga.state == "open" else None
    return next(filter(None, _problems(saga, op, contract, {**(contracts or {}), op.effect: contract})), None)


def _problems(saga: SagaState, op: Op, contract: Contract, contracts: Mapping[str, Contract]) -> Iterator[str | None]:
    yield contract.parameters.misfit(op.args if op.filled is None else op.filled)
    has_landed = op.do.state in LANDED
    if op.has_before:
        yield _of_value(contract.snapshot.result if contract.snapshot else ANY, op.before, "its snapshot")
    if saga.backs_out(op):
        if op.undoable and contract.undo is None:
            yield "it has no undo here"
        if op.undoable and contract.snapshot and op.do.attempts and has_landed and not op.has_before:
            yield "its undo restores a snapshot here, and none was taken"
    else:
        if op.is_hold != (contract.confirm is not None) and (op.is_hold or not has_landed):
            yield "it has no confirm here" if op.is_hold else "it is a hold here, and would never be confirmed"
        if contract.preview and op.preview is not None and (saga.state == "open" or op.preview_assumed):
            yield _of_value(contract.preview.result, op.preview, "its preview")
    if has_landed or op.do.keeps_part:
        yield _of_result(op, contract, "its result")
    if not has_landed:
        if op.read_only and not contract.read_only:
            yield "it was a read, and is a write here"
        yield from _of_inputs(saga, op, contract, contracts)


def _of_inputs(saga: SagaState, op: Op, contract: Contract, contracts: Mapping[str, Contract]) -> Iterator[str | None]:
    """The results of other operations that it will be given."""
    for ref in find_in([decode(op.args[name]) for name in holding_refs(op.args)] if has_refs(op) else [], (Ref,)):
        if (leg := saga.find(ref.key)) and (used := contracts.get(leg.op.effect)):
            subject = f"the result of {used.name}, which it refers to,"
            if ref.path and not may_have(used, ref.path[0]):
                yield f"{subject} has no field {str(ref.path[0])[:80]!r} here"
            if leg.op.state == "confirmed":
                yield _of_result(leg.op, used, subject)
    read = last_read(saga, op) if contract.do.function.mentions("last_read") else None
    if read and read.effect in contracts:
        yield _of_result(read, contracts[read.effect], f"the result of {read.effect}, which is its last_read,")


def _of_result(op: Op, contract: Contract, subject: str) -> str | None:
    """One that is cut is at hand for no code, and one that no code has validated may fit none."""
    shape, stored = result_of(op, contract)
    return None if op.do.cut or "unvalidated" in notes_of(stored) else _of_value(shape, stored, subject)


def _of_value(shape: Shape, stored: Any, subject: str) -> str | None:
    try:
        shape.load(stored)
    except Misfit as error:
        return error.about(subject)
    return None


def result_of(op: Op, contract: Contract) -> tuple[Shape, Any]:
    """The annotation of an operation's result, and its stored form."""
    function, leg = contract.do.function, op.do
    is_partial = leg.state == "partial" or (leg.keeps_part and leg.state in ("running", "unknown"))
    shape = function.partial if is_partial else function.result
    # Release 0.1.0 did not note which reports and verdicts it took without the effect's code.
    is_no_reply = leg.changed != leg.replied and not op.joined
    if is_no_reply and type(leg.value) is dict and shape.outline.classes and not notes_of(leg.value):
        return shape, with_notes(leg.value, {"unvalidated": True})
    return shape, leg.value


def result_fields(contract: Contract) -> list[str] | None:
    """Those of its result, if that is a model or a dataclass which takes no others."""
    kind = contract.do.function.result.annotation
    if not (isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))):
        return None
    if getattr(kind, "model_config", {}).get("extra") == "allow":
        return None
    return list(getattr(kind, "model_fields", None) or getattr(kind, "__dataclass_fields__", {}))


def may_have(contract: Contract, step: str | int) -> bool:
    """Whether a ref can take this first step into the effect's result."""
    fields = result_fields(contract)
    return fields is None or step in fields or hasattr(contract.do.function.result.annotation, str(step))


def last_read(saga: SagaState, op: Op) -> Op | None:
    """The latest read, before the operation, of a resource that it writes."""
    found: list[Op] = []
    for name in op.writes:
        readers = reversed(saga.resources[name].readers)
        earlier = (it for it in readers if it.n < op.n and it.state == "confirmed" and not it.in_discarded_branch)
        found += islice(earlier, 1)
    return max(found, key=lambda it: it.n, default=None)
