"""The hooks through which the engine emits traces and metrics. `saga.otel` has the one implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, TypeVar

from ..._rules.events import JournalEvent
from .steps import Procedure

if TYPE_CHECKING:
    from .base_runtime import BaseRuntime
    from .execution import Execution

T = TypeVar("T")


class Telemetry(ABC):
    _runtimes: set[BaseRuntime]  # of the open coordinators that use it

    @abstractmethod
    def _apply(self, execution: Execution, event: JournalEvent) -> None:
        """Fold an event that an owner is recording. A replay does not come here."""

    @abstractmethod
    def _traced(self, execution: Execution, procedure: Procedure[T]) -> Procedure[T]:
        """The procedure, with a span around each outside call that it makes."""

    @abstractmethod
    def _ended(self, execution: Execution) -> None:
        """An owner has released its lease, or lost it. This may be called twice."""

    @abstractmethod
    def _answered(self, interception: str | None, claims: list[tuple[str, str]]) -> None:
        """The answer gate has judged a model's answer. `claims` holds the source and the status of each."""
