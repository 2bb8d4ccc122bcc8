"""What a call gives back, and the seam between an effect and the saga that runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any, Generic, Literal, Protocol, TypeVar

from .outcomes import SagaError

T_co = TypeVar("T_co", covariant=True)

OperationState = Literal[
    "staged", "running", "pending", "unknown", "confirmed", "partial", "failed", "discarded", "compensated"
]


class Operation(ABC, Generic[T_co]):
    """One use of an effect. Pass it, or `ref()` of it, as an argument to make a later call depend on it."""

    __slots__ = ()

    @property
    @abstractmethod
    def effect(self) -> str: ...

    @property
    @abstractmethod
    def key(self) -> str: ...

    @property
    @abstractmethod
    def args(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def state(self) -> OperationState: ...

    @property
    @abstractmethod
    def reason(self) -> str | None:
        """Why it is not simply done, if it is not."""

    @property
    @abstractmethod
    def value(self) -> T_co:
        """The result. Raises unless the operation is confirmed."""

    @property
    @abstractmethod
    def preview(self) -> Any:
        """What the effect's preview returned at staging, or None."""

    @property
    @abstractmethod
    def open_world(self) -> bool: ...

    @property
    @abstractmethod
    def labels(self) -> frozenset[str]:
        """Its effect's own, and those of all that it comes after."""

    @property
    @abstractmethod
    def approved_by(self) -> str | None: ...

    @abstractmethod
    def ref(self, *path: str | int) -> Any:
        """Stands for the result, or a field of it (`"id"`, `"card.last4"`), and is filled in at release."""


class Unresolved(SagaError):
    """An operation has no final outcome yet. It may have happened: do not do it another way."""

    def __init__(self, message: str, operation: Operation[Any]) -> None:
        super().__init__(message)
        self.operation = operation

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], None)  # the operation is a live view, and stays in its process


class Runner(Protocol):
    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Operation[Any]: ...

    def acall(self, effect: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Operation[Any]]: ...

    def _note_use(self, operation: Operation[Any]) -> None:
        """The code in this scope has read the result of an operation that is in a branch."""


current: ContextVar[Runner | None] = ContextVar("saga", default=None)
