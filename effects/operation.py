"""What a call gives back, and the seam between an effect and the saga that runs it."""

from __future__ import annotations

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import singledispatch
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Protocol, Self, TypeVar

from .outcomes import InvalidCall, SagaError
from .refs import StandIn, is_marker, operation_text

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

OperationState = Literal[
    "staged", "running", "pending", "unknown", "confirmed", "partial", "failed", "discarded", "compensated"
]


if TYPE_CHECKING:

    class UseItsValue:
        """The type of a name that an operation does not have. It may be one that its `value` has."""

        __bool__: None

    class _AnyArgument(Any):  # type: ignore[misc]
        """An operation may be passed for a parameter of any type, and only a subclass of `Any` can be.

        That would let every mistake with one pass, so the members say what cannot be done with it, as far as they can.
        """

        def __getattr__(self, name: str) -> UseItsValue: ...

        __lt__: None
        __le__: None
        __gt__: None
        __ge__: None
        __add__: None
        __sub__: None
        __mul__: None
        __truediv__: None
        __getitem__: None
        __contains__: None
        __iter__: None
else:
    _AnyArgument = object


class Operation(StandIn, ABC, Generic[T_co], _AnyArgument):
    """One use of an effect. Pass it, or `ref()` of it, as an argument to make a later call depend on it.

    It is not its result: that is `value`. Where it could be taken for its result, it acts like it or raises.
    """

    __slots__ = ()

    _returned = False  # a call gave it back, where the plain function gives its result
    _hash: list[int] | None = None  # filled on first use. The views of one operation share it, and are equal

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

    @property
    @abstractmethod
    def _is_a_read(self) -> bool: ...

    def _peek(self) -> T_co:
        """`value`, for a caller who is not going to see it."""
        return self.value

    def _misuse(self, what: str) -> InvalidCall:
        return InvalidCall(
            f"{self.effect} ({self.key}, {self.state}) is an operation and not its result, so it cannot be {what}. Use"
            " its .value, which it has once it is confirmed"
        )

    def __bool__(self) -> bool:
        """`if op:` may ask whether there is an operation, or whether its result is true. Answer only if both agree."""
        if not self._returned:
            return True
        with suppress(SagaError):
            if self.value:
                return True
        error = self._misuse("tested for truth")
        raise InvalidCall(f'{error}. To ask whether there is an operation, write "is not None"')

    def __eq__(self, other: object) -> bool:
        is_read = other is not self and self._returned and self._is_a_read and self.state == "confirmed"
        if is_read and (other is None or (isinstance(other, Operation) and other._is_a_read)):
            return bool(self.value == (None if other is None else other.value))  # as in `before == after`
        if is_marker(other):
            if isinstance(other, Operation) and (isinstance(self, Detached) or isinstance(other, Detached)):
                return self.key == other.key
            return other is self or (isinstance(other, Operation) and self._hash is other._hash is not None)
        try:
            return self.value == other
        except SagaError:
            raise self._misuse("compared") from None

    def __hash__(self) -> int:
        """That of its result if it has one by now, so that `op in {"paid", "sent"}` is right."""
        if self._hash is None:
            return id(self)
        if not self._hash:
            try:
                value = self._peek() if self.state == "confirmed" else None
                self._hash.append(hash(self.key if value is None else value))
            except (SagaError, TypeError):
                self._hash.append(hash(self.key))
        return self._hash[0]

    def __repr__(self) -> str:
        return operation_text(self.effect, self.state)

    def __copy__(self) -> Self:
        made = object.__new__(type(self))
        state: Any = object.__getstate__(self)
        for part in state if isinstance(state, tuple) else (state,):
            for name, value in (part or {}).items():
                setattr(made, name, value)
        return made

    def __deepcopy__(self, memo: object) -> Self:
        """In this process, a copy is another view of the same operation."""
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        made = detached(self)
        return Detached, tuple(getattr(made, it.name) for it in fields(made))


@dataclass(eq=False, repr=False)
class Detached(Operation[Any]):
    """An operation in another process, as it stood when it was sent there. Sensitive values appear as `***`."""

    effect: str = ""
    key: str = ""
    args: Any = None
    state: OperationState = "unknown"
    reason: str | None = None
    preview: Any = None
    open_world: bool = False
    labels: frozenset[str] = frozenset()
    approved_by: str | None = None
    _is_a_read: bool = False
    _result: tuple[Any, ...] = ()  # empty if it was left behind
    _returned: bool = False

    @classmethod
    def of(cls, it: Operation[Any], args: dict[str, Any], preview: Any, result: tuple[Any, ...]) -> Detached:
        try:
            pickle.dumps(result)
        except Exception:
            result = ()
        known = it.effect, it.key, args, it.state, it.reason, preview, it.open_world, it.labels, it.approved_by
        return cls(*known, it._is_a_read, result, it._returned)

    @property
    def value(self) -> Any:
        if self._result:
            return self._result[0]
        why = "its result was not sent to this process" if self.state == "confirmed" else "so it has no result"
        raise SagaError(f"{self.effect} ({self.key}) was {self.state}, {why}. See coordinator.receipt(id)")

    def ref(self, *path: str | int) -> NoReturn:
        raise InvalidCall(f"{self.effect} ({self.key}) is a copy from another process. Pass its value instead")

    def __hash__(self) -> int:
        with suppress(TypeError):
            if self._result and self._result[0] is not None:
                return hash(self._result[0])
        return hash(self.key)


@singledispatch
def detached(operation: Operation[Any]) -> Detached:
    """A copy for another process. A class that can tell which of its values are sensitive registers a fuller one."""
    if isinstance(operation, Detached):
        return operation
    return Detached.of(operation, dict.fromkeys(operation.args, "***"), None, ())


def view(operation: Operation[T], *, returned: bool) -> Operation[T]:
    """An operation as a call returns it, or as the attribute of an error, which is true whenever it is there."""
    if operation._returned != returned:
        operation = copy.copy(operation)
        operation._returned = returned  # each subclass has the slot
    return operation


class Unresolved(SagaError):
    """An operation has no final outcome yet. It may have happened: do not do it another way."""

    def __init__(self, message: str, operation: Operation[Any]) -> None:
        super().__init__(message)
        self.operation = operation


class Runner(Protocol):
    def call(self, effect: Any, /, *args: Any, **kwargs: Any) -> Operation[Any]: ...

    def acall(self, effect: Any, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Operation[Any]]: ...

    def _note_use(self, operation: Operation[Any]) -> None:
        """The code in this scope has read the result of an operation that is in a branch."""


current: ContextVar[Runner | None] = ContextVar("saga", default=None)
