"""What the engine tells of its work, if it is asked to. `saga.otel` has the one implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from .._rules import gate
from .._rules.state import Event, SagaState
from .steps import Procedure

if TYPE_CHECKING:
    from .host import Host
    from .ownership import Run

T = TypeVar("T")


class Telemetry(ABC):
    _hosts: set[Host]  # those of the open coordinators that were given it

    @abstractmethod
    def _apply(self, run: Run, event: Event) -> None:
        """Fold an event that an owner is recording. A replay does not come here."""

    @abstractmethod
    def _traced(self, run: Run, procedure: Procedure[T]) -> Procedure[T]:
        """The procedure, with a span around each outside call that it makes."""

    @abstractmethod
    def _ended(self, run: Run) -> None:
        """An owner has let go of its saga, or lost it. It may be said twice."""

    @abstractmethod
    def _answered(self, interception: str | None, claims: list[tuple[str, str]]) -> None:
        """The gate has judged a model's answer. `claims` is from `claims_in`."""


def claims_in(stated: list[str], ours: Sequence[SagaState], everything: Sequence[SagaState]) -> list[tuple[str, str]]:
    """The source and the status of each claim that an answer makes.

    No prose is read, so one that states no claim is taken to imply that its turn's writes are done.
    """
    if stated:
        false = gate.unsupported(stated, everything)
        unfinished = (saga for saga in everything if gate.is_unfinished(saga))
        waiting = {name for saga in unfinished for op in saga.ops if not op.void for name in (op.effect, op.key)}
        return [
            ("stated", "confirmed" if it not in false else "premature" if it in waiting else "unconfirmed")
            for it in stated
        ]
    why = gate.objection(ours)
    if why is None and not any(op for saga in ours for op in gate.writes(saga)):
        return []
    return [("implied", "premature" if why == "open" else "unconfirmed" if why == "failed" else "confirmed")]
