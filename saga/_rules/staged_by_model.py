"""The order of a model's staged calls. It passes no refs, so their edges come from what they are about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..effects.identity import Identity, Index

if TYPE_CHECKING:
    from ..effects.contract import Contract
    from .state import Op, SagaState


class Batch:
    """The calls of one effect that were staged."""

    def __init__(self) -> None:
        self.ops: dict[int, Op] = {}
        self.chained: list[Op] = []  # those that come after another of them
        self.by_subject: dict[tuple[str, ...], Index[Op]] = {}

    def add(self, op: Op) -> None:
        if not self.ops.keys().isdisjoint(op.after):
            self.chained.append(op)
        self.ops[op.n] = op
        for subject, index in self.by_subject.items():
            index.add(op, _only(op.args, subject))

    def has_one_about(self, subject: tuple[str, ...], args: Mapping[str, Any]) -> bool:
        if subject not in self.by_subject:
            self.by_subject[subject] = Index()
            for op in self.ops.values():
                self.by_subject[subject].add(op, _only(op.args, subject))
        return any(op.state == "staged" for op in self.by_subject[subject].matching(Identity(_only(args, subject))))

    @property
    def has_a_chain(self) -> bool:
        staged = (op for op in self.chained if op.state == "staged")
        return any(n in self.ops and self.ops[n].state == "staged" for op in staged for n in op.after)


def _batches(saga: SagaState) -> dict[str, Batch]:
    gate = saga.gate
    for op in saga.deferred[gate.batched :]:
        if op.effect not in gate.batches:
            gate.batches[op.effect] = Batch()
        gate.batches[op.effect].add(op)
    gate.batched = len(saga.deferred)
    return gate.batches


def overruled(saga: SagaState, effect: str, args: Mapping[str, Any], subject: Sequence[str]) -> set[int]:
    """A model's second call about one subject must land last, though no resource orders its effect's releases.

    So must any call after that one, which would otherwise overtake it.
    """
    batch = _batches(saga).get(effect)
    if batch and (batch.has_one_about(tuple(subject), args) or batch.has_a_chain):
        return {n for n, op in batch.ops.items() if op.state == "staged"}
    return set()


def earlier_steps(saga: SagaState, contract: Contract) -> set[int]:
    """What a model cannot take back may rest on any other effect that it staged before.

    Calls of one effect are a batch. What is open-world goes last in any case.
    """
    if contract.open_world or not contract.irreversible:
        return set()
    others = (batch for effect, batch in _batches(saga).items() if effect != contract.name)
    return {n for batch in others for n, op in batch.ops.items() if op.state == "staged" and not op.open_world}


def _only(args: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: args[name] for name in names if name in args}
