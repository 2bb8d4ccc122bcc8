"""How our errors reach another process: by pickle, or as Celery sends them by default.

Celery stores an error's `args`, with the `repr` of any that it cannot encode, and later calls its class with them. So
an error that has attributes gives them as a second item, whose `repr` each of our classes can be made from.
"""

from __future__ import annotations

import dataclasses
import json
import pickle
from collections.abc import Callable
from functools import wraps
from typing import Any, Self, TypeVar

from . import classes

E = TypeVar("E", bound=BaseException)

_MARK = "saga.attributes="
_ARGS: Any = vars(BaseException)["args"]


class Portable(Exception):
    _reworded = False  # its message is not its first argument

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls) and _is_ours(cls):
            cls.__init__ = _restoring(cls.__init__)  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[Any, ...]:
        """What cannot be pickled, such as a client's error given as a reason, is left behind. The message is not."""
        args = _ARGS.__get__(self)
        state = {name: value if _can_be_pickled(value) else None for name, value in vars(self).items()}
        return _made, (type(self), args if _can_be_pickled(args) else (str(self),)), state

    def __copy__(self) -> Self:
        error = _made(type(self), _ARGS.__get__(self))
        vars(error).update(vars(self))
        return error

    @property
    def args(self) -> tuple[Any, ...]:
        args: tuple[Any, ...] = _ARGS.__get__(self)
        has_more = self._reworded or any(it is not None and it is not False for it in _attributes(self).values())
        return (*args[:1], _Attributes(self)) if has_more and _is_ours(type(self)) else args

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        _ARGS.__set__(self, tuple(it for it in args if not isinstance(it, _Attributes)))


class _Attributes:
    """Turned into text only when asked, since a receipt can be large."""

    def __init__(self, error: Portable) -> None:
        self.error = error

    def __repr__(self) -> str:
        return _MARK + json.dumps([str(self.error), {name: _packed(it) for name, it in _public(self.error).items()}])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes) and _public(self.error) == _public(other.error)

    def __hash__(self) -> int:
        return hash(_MARK)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("saga.")


def _public(error: Portable) -> dict[str, Any]:
    return {name: value for name, value in vars(error).items() if not name.startswith("_")}


def _attributes(error: Portable) -> dict[str, Any]:
    """Those that its message does not give again."""
    message = _ARGS.__get__(error)[:1]
    return {name: it for name, it in _public(error).items() if not (name == "reason" and message and it is message[0])}


def _made(kind: type[E], args: tuple[Any, ...]) -> E:
    error = kind.__new__(kind)
    _ARGS.__set__(error, args)
    return error


def _can_be_pickled(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _restoring(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def init_or_restore(error: Portable, /, *args: Any, **kwargs: Any) -> None:
        last = args[1] if len(args) == 2 else None
        if isinstance(last, _Attributes):
            _ARGS.__set__(error, args[:1])
            vars(error).update(vars(last.error))
        elif type(last) is str and last.startswith(_MARK):
            message, attributes = json.loads(last.removeprefix(_MARK))
            _ARGS.__set__(error, (message,))
            vars(error).update({name: _unpacked(it) for name, it in attributes.items()}, _reworded=True)
        else:
            init(error, *args, **kwargs)
            if any(given is not kept for given, kept in zip(args[:1], _ARGS.__get__(error), strict=False)):
                error._reworded = True

    return init_or_restore


def _packed(value: Any) -> Any:
    """Our own records keep their classes. The application's values are plain data, as on a receipt."""
    from .operation import Operation, detached
    from .values import Encoder, Ref, Unstorable

    value = detached(value) if isinstance(value, Operation) else value
    if type(value) is list:
        return [_packed(it) for it in value]
    if dataclasses.is_dataclass(value) and _is_ours(type(value)) and not isinstance(value, Ref | type):
        fields = {it.name: _packed(getattr(value, it.name)) for it in dataclasses.fields(value)}
        return {"class": classes.name_of(type(value)), "fields": fields}
    try:
        return {"value": Encoder().encode(value)}
    except Unstorable:
        return {"value": None}


def _unpacked(packed: Any) -> Any:
    from .values import decode

    if type(packed) is list:
        return [_unpacked(it) for it in packed]
    if "value" in packed:
        return decode(packed["value"])
    kind = classes.find(packed["class"])
    if not (_is_ours(kind) and dataclasses.is_dataclass(kind)):
        raise TypeError(f"{kind.__name__} is not one of this library's records")
    known = {it.name for it in dataclasses.fields(kind)}  # a later release may have sent more
    return kind(**{name: _unpacked(it) for name, it in packed["fields"].items() if name in known})
