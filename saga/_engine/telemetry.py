"""What the engine tells of its work, if it is asked to. `saga.otel` has the one implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, TypeVar

from .._rules.state import Event
from .steps import Procedure

if TYPE_CHECKING:
    from .host import Host
    from .ownership import Run

T = TypeVar("T")


class Telemetry(ABC):
    hosts: set[Host]  # those of the open coordinators that were given it

    @abstractmethod
    def apply(self, run: Run, event: Event) -> None:
        """Fold an event that an owner is recording. A replay does not come here."""

    @abstractmethod
    def traced(self, run: Run, procedure: Procedure[T]) -> Procedure[T]:
        """The procedure, with a span around each outside call that it makes."""

    @abstractmethod
    def ended(self, run: Run) -> None:
        """An owner has let go of its saga, or lost it. It may be said twice."""

    @abstractmethod
    def answered(self, interception: str | None) -> None:
        """The gate has judged a model's answer."""
