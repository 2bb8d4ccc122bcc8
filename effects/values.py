"""Values as the journal stores them: JSON, with a tag on whatever JSON would change. Never pickle.

A tagged value is `{"$": tag, "v": payload}`. A stored value can be read without the application's code; the
[annotation](shapes.py) is needed only to rebuild the application's own classes. A value that needs [notes](exact.py) to
come back the same is `{"$": "noted", "v": plain form, "notes": notes}`, at its top only.
"""

from __future__ import annotations

import base64
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import to_jsonable_python

from . import exact, zones
from .expansion import MAX_BYTES as MAX_BYTES
from .expansion import expands
from .refs import Ref as Ref

MAX_DEPTH = 100
_UNTYPED = TypeAdapter[Any](Any)


class Unstorable(ValueError):
    """A value that would not come back the same from the journal."""


class TooLarge(Unstorable):
    def __init__(self) -> None:
        super().__init__(f"it is larger than {MAX_BYTES >> 20} MiB")


def refuse_expansion(value: Any) -> None:
    """Comes before any walk that would visit a shared part once for each path to it."""
    if not is_plain(value) and expands(value):
        raise TooLarge


canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def normalized(plain: Any) -> Any:
    """A plain form that is the same for equal values, such as the decimals 10 and 10.00."""
    text = canonical(plain)
    return json.loads(text, object_hook=_normalized) if '"$":"d' in text else plain


def comparable(stored: Any) -> str:
    """Text that is the same for equal stored values. Calls are compared by [identity](identity.py), and not by this."""
    return canonical(normalized(stored))


def notes_of(stored: Any) -> exact.Notes:
    return stored["notes"] if type(stored) is dict and stored.get("$") == "noted" else {}


def without_notes(stored: Any) -> Any:
    return stored["v"] if notes_of(stored) else stored


def with_notes(stored: Any, notes: exact.Notes) -> Any:
    return {"$": "noted", "v": without_notes(stored), "notes": notes_of(stored) | notes} if notes else stored


def _normalized(item: dict[str, Any]) -> Any:
    if item.get("$") == "decimal" and (number := Decimal(item["v"])).is_finite():
        return {"$": "decimal", "v": str(number.normalize(Context(len(item["v"]), Emin=MIN_EMIN, Emax=MAX_EMAX)))}
    return item


def is_plain(value: object) -> bool:
    """Whether a value is small, immutable and its own stored form."""
    kind = type(value)
    if kind is str:
        return len(value) < 4096  # type: ignore[arg-type]
    if kind is int:
        return -(2**63) <= value < 2**63  # type: ignore[operator]
    return value is None or kind is bool


class Encoder:
    """Turns values into their stored form, and refuses as soon as they pass a limit together."""

    __slots__ = ("room",)

    def __init__(self) -> None:
        self.room = MAX_BYTES

    def encode(self, value: Any) -> Any:
        refuse_expansion(value)
        return self.walk(value)

    def walk(self, value: Any, depth: int = 0) -> Any:
        """As `encode`, for a value that is known not to expand."""
        kind = type(value)
        if kind is str:
            self._spend(len(value) if value.isascii() else len(value.encode(errors="surrogatepass")))
            return value
        if kind is dict or kind is list:
            return self._collection(value, depth + 1)
        if is_plain(value) or (kind is float and math.isfinite(value)):
            self._spend(len(repr(value)))
            return value
        if isinstance(value, Enum):
            return self.walk(value.value, depth)
        if isinstance(value, (Mapping, list, tuple, set, frozenset)):
            return self._collection(value, depth + 1)
        if isinstance(value, (SecretStr, SecretBytes, Secret)):
            raise Unstorable(
                "it holds a secret, and secrets are never journaled; give a tool one through deps, and leave it out"
                " of a result, or declare a probe that reads the result again"
            )
        for tag, (cls, write, _) in _SCALARS.items():
            if isinstance(value, cls):
                payload = write(value)
                self._spend(len(value if isinstance(value, bytes) else payload))
                return {"$": tag, "v": payload}
        if isinstance(value, BaseModel) or is_dataclass(value):
            return self.walk(_UNTYPED.dump_python(value, round_trip=True, by_alias=False, warnings=False), depth)
        if isinstance(value, Iterator):
            raise Unstorable("it is an iterator, which can be read only once")
        return self.walk(to_jsonable_python(list(value) if isinstance(value, deque) else value), depth)

    def _collection(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Unstorable(f"it is nested more than {MAX_DEPTH} levels deep")
        self._spend(len(value) + 2)
        if type(value) is dict or isinstance(value, Mapping):
            pairs, is_an_object = [], True
            for key, item in value.items():
                pairs.append([key := self.walk(key, depth), self.walk(item, depth)])
                is_an_object = is_an_object and type(key) is str and key != "$"
            return dict(pairs) if is_an_object else {"$": "dict", "v": pairs}
        items = [self.walk(item, depth) for item in value]
        if isinstance(value, list):
            return items
        if isinstance(value, tuple):
            return {"$": "tuple", "v": items}
        return {"$": "set" if isinstance(value, set) else "frozenset", "v": sorted(items, key=canonical)}

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise TooLarge


def _write_datetime(value: datetime) -> list[str]:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return [value.isoformat(), zone] if zone else [value.isoformat()]


def _read_datetime(payload: list[str]) -> datetime:
    value = datetime.fromisoformat(payload[0])
    return zones.in_zone(value, ZoneInfo(payload[1])) if payload[1:] else value


_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, float.__repr__, float),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, lambda raw: base64.b64encode(raw).decode(), base64.b64decode),
    "datetime": (datetime, _write_datetime, _read_datetime),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda d: [d.days, d.seconds, d.microseconds], lambda parts: timedelta(*parts)),
    "uuid": (UUID, str, UUID),
    "ref": (Ref, lambda ref: [ref.key, *ref.path], lambda parts: Ref(parts[0], tuple(parts[1:]))),
}
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"dict": dict, "tuple": tuple, "set": set, "frozenset": frozenset}


def decode(stored: Any) -> Any:
    """A fresh copy of a stored value, as plain data in Python's own types. Its notes are not applied."""
    if type(stored) is list:
        return [decode(item) for item in stored]
    if type(stored) is not dict:
        return stored
    tag = stored.get("$")
    if tag is None:
        return {key: decode(item) for key, item in stored.items()}
    if tag == "noted":
        return decode(stored["v"])
    return _COLLECTIONS[tag](decode(stored["v"])) if tag in _COLLECTIONS else _SCALARS[tag][2](stored["v"])
