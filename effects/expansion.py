"""Values that are small in memory and huge when written out, because their parts are shared, as YAML's anchors are.

Validating, storing or printing one visits each part once for every path to it. So it is measured first, by a walk
that visits each part once.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import UserList, deque
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

MAX_BYTES = 16 * 1024 * 1024
LONG_TEXT = 256  # shorter text costs little more to read again than to look up

_DEEPEST = 300  # pydantic and the encoder both give up sooner
_SCALARS = frozenset((str, int, float, bool, type(None)))


class _Expands(Exception):
    pass


def parts(value: Any) -> Collection[Any]:
    """What a container or a record holds, without a mapping's keys."""
    if isinstance(value, (dict, Mapping)):
        return value.values()
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return value
    if isinstance(value, BaseModel):
        return [*vars(value).values(), *(value.model_extra or {}).values()]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def expands(value: Any) -> bool:
    """Whether the repeats of its shared parts alone are past the size limit.

    A value that is merely large does not expand: any walk over it is as cheap as making it was.
    """
    held = () if type(value) in _SCALARS else _written_parts(value)
    if _SCALARS.issuperset(map(type, held)) and sum(map(sys.getsizeof, held)) < MAX_BYTES // 4:
        return False  # each repeat is counted there, and nothing is written out at four times its size in memory
    sizes: dict[int, tuple[int, Any]] = {}  # it keeps each part alive, so that no id is used again
    repeated = 0

    def size_of(items: Collection[Any], depth: int) -> int:
        """No more than the encoder would count."""
        nonlocal repeated
        total = len(items) + 2
        for item in items:
            kind = type(item)
            if kind is str and len(item) < LONG_TEXT:
                total += len(item)
            elif kind is int and (bits := item.bit_length()) < LONG_TEXT:
                total += bits // 4 or 1
            elif kind is float or kind is bool or item is None:
                total += 3
            elif id(item) in sizes:
                size = sizes[id(item)][0]
                total, repeated = total + size, repeated + size
                if repeated > MAX_BYTES:
                    raise _Expands
            elif depth < _DEEPEST:
                sizes[id(item)] = 0, item  # for a part that holds itself
                inner = item if kind is list else _written_parts(item)
                size = size_of(inner, depth + 1) if inner else _size_alone(item)
                sizes[id(item)] = size, item
                total += size
        return total

    try:
        size_of([value], 0)
    except _Expands:
        return True
    return False


def _written_parts(value: Any) -> Collection[Any]:
    if type(value) is dict or isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, (SimpleNamespace, UserList)):
        return vars(value).values()
    return value.args if isinstance(value, BaseException) else parts(value)


def _size_alone(value: Any) -> int:
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    return value.bit_length() // 4 if isinstance(value, int) else 1


def shown(value: Any, form: Callable[[Any], str] = repr) -> str:
    """A value as text, for a message. One that expands is only named."""
    return f"<a {type(value).__name__} that is too large to show>" if expands(value) else form(value)
