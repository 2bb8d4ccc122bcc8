"""Labels on results, such as `secret`. A call inherits the labels of its predecessors in the DAG."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .events import Admitted, Begun, Pruned

if TYPE_CHECKING:
    from .state import SagaState


class Labels:
    """One saga's labels."""

    in_use = False
    shown: frozenset[str] = frozenset()  # labels that its caller saw outside the DAG, as in a preview
    confined: frozenset[str] = frozenset()  # labels that its checks keep from open-world effects


def shown(saga: SagaState, event: Begun | Admitted | Pruned) -> None:
    if names := event.get("shown"):
        saga.labels.shown, saga.labels.in_use = saga.labels.shown.union(names), True


def inherited(saga: SagaState, after: Iterable[int]) -> frozenset[str]:
    return saga.labels.shown.union(*(saga.ops[n].labels for n in after))


def met(saga: SagaState) -> frozenset[str]:
    """The labels of every result that the saga's caller may have been given, or may be once a call is released."""
    if not saga.labels.in_use:
        return saga.labels.shown
    return inherited(saga, (op.n for op in saga.ops if op.do.attempts or op.joined or not op.void))
