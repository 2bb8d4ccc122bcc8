"""Errors about a saga as a whole. Those about one call are in `effects`."""

from __future__ import annotations

from typing import TypeVar

from ._receipt import Receipt
from .effects.outcomes import SagaError

E = TypeVar("E", bound=SagaError)


class _NotCommitted(SagaError):
    def __init__(self, message: str, receipt: Receipt) -> None:
        super().__init__(message)
        self.receipt = receipt


class Aborted(_NotCommitted):
    """The saga was aborted. Nothing of it is left, apart from what `receipt.residue` names."""


class Unsettled(_NotCommitted):
    """The saga is neither committed nor aborted yet. Workers carry on; do not start it again under another id."""


class Busy(SagaError):
    """Someone else holds the saga, or something that it needs."""


class Conflict(SagaError):
    """A business key or a saga's id is in use for something else, or a branch's read is stale. Nothing was sent."""


class Diverged(SagaError):
    """Run from the top, the plan differs from the recorded one. Nothing was sent, and the saga is as it was."""


class NotFound(SagaError, LookupError):
    """The journal has no such saga or operation."""


class Pruned(NotFound):
    """The saga settled, and was pruned or erased. `state` is `committed` or `aborted`. Nothing was sent."""

    def __init__(self, id: str, state: str, how: str = "pruned") -> None:
        super().__init__(
            f"saga {id!r} was {state}, and its history has since been {how}. Nothing was sent or recorded now."
            " New work needs a new saga id"
        )
        self.id, self.state = id, state


def in_saga(kind: type[E], saga_id: str, detail: str, *more: object) -> E:
    """An error about a call. It keeps `detail` apart for a model, which has no use for the saga's id."""
    error = kind(f"saga {saga_id!r}: {detail}", *more)
    error._detail = detail
    return error


def not_sent(kind: type[E], saga_id: str, effect: str, why: str, advice: str = "") -> E:
    """`advice` goes on from `why`. It is for a developer or an operator, and a model is not shown it."""
    error = in_saga(kind, saga_id, f"{effect} was not sent. {why}{advice}")
    error._detail, error._why = f"{effect} was not sent. {why}", why + advice
    return error


def held_up(saga_id: str, effect: str, held: str) -> Busy:
    """For a call that would wait for a saga that is itself waiting for a person."""
    why = f"{held} and needs a person. Waiting will not help: try again once someone has settled it"
    return not_sent(Busy, saga_id, effect, why, ". `saga attention` shows how")


def not_committed(receipt: Receipt, why: str = "") -> Aborted | Unsettled:
    left = [f"{op.effect} ({op.key}) is {op.state}: {op.reason}" for op in receipt.operations if op.needs_attention]
    left = left or [f"{op.effect} ({op.key}) is {op.state}" for op in receipt.operations if op.is_open]
    left = left or [
        f"{op.effect} ({op.key}): {op.reason}" for op in receipt.operations if op.state == "staged" and op.reason
    ]
    if receipt.state == "aborted" and receipt.torn:
        step = "Check at its services what is left of it before you try again under a new id"
        return Aborted(f"saga {receipt.id!r} was aborted: {receipt.reason}. Nothing was undone. {step}", receipt)
    if receipt.state == "aborted":
        residue = ", ".join(op.effect for op in receipt.residue)
        rest = f"It could not take back: {residue}" if residue else "Nothing of it is left"
        return Aborted(
            f"saga {receipt.id!r} was aborted: {receipt.reason}. {rest}. To try again, use a new id", receipt
        )
    step = (
        "It needs a person: see coordinator.resolve, retry and waive"
        if receipt.needs_attention
        else "Workers carry on: follow it with coordinator.receipt(id), and do not start it again under another id"
    )
    if receipt.needs_attention and not any(op.needs_attention for op in receipt.operations):
        step = "It is parked, and goes on by itself in a process that has its code. Do not start it under another id"
    known = "; ".join(filter(None, (why, receipt.reason, *left[:5])))
    return Unsettled(f"saga {receipt.id!r} is {receipt.state}{f' ({known})' if known else ''}. {step}", receipt)
