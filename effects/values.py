"""Values as the journal stores them: JSON, with a tag on whatever JSON would change. Never pickle.

A tagged value is `{"$": tag, "v": payload}`. A stored value can be read without the application's code; the
annotation is needed only to rebuild the application's own classes.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from .outcomes import describe

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100


class Unstorable(ValueError):
    """A value that would not come back equal from the journal."""


class TooLarge(Unstorable):
    def __init__(self) -> None:
        super().__init__(f"it is larger than {MAX_BYTES >> 20} MiB")


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for an operation's result, or a field of it, until that is known."""

    key: str
    path: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        return ".".join(map(str, (self.key, *self.path)))

    def follow(self, value: Any) -> Any:
        for step in self.path:
            value = value[step] if isinstance(step, int) or isinstance(value, Mapping) else getattr(value, step)
        return value


canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def comparable(stored: Any) -> str:
    """Text that is the same for stored values that are equal, such as the decimals 10 and 10.00."""
    text = canonical(stored)
    return canonical(json.loads(text, object_hook=_normalized)) if '"$":"d' in text else text


def _normalized(item: dict[str, Any]) -> Any:
    if item.get("$") == "decimal" and (number := Decimal(item["v"])).is_finite():
        return {"$": "decimal", "v": str(number.normalize(Context(len(item["v"]), Emin=MIN_EMIN, Emax=MAX_EMAX)))}
    return item


def is_plain(value: object) -> bool:
    """Whether a value is small, immutable and its own stored form."""
    kind = type(value)
    if kind is str:
        return len(value) < 4096  # type: ignore[arg-type]
    return value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63)  # type: ignore[operator]


class Encoder:
    """Turns values into their stored form, and refuses as soon as they pass a limit together."""

    __slots__ = ("room", "saw_nan")

    def __init__(self) -> None:
        self.room = MAX_BYTES
        self.saw_nan = False

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            self._spend(len(value) if value.isascii() else len(value.encode(errors="surrogatepass")))
            return value
        if is_plain(value) or (kind is float and math.isfinite(value)):
            self._spend(len(repr(value)))
            return value
        if isinstance(value, Enum):
            return self.encode(value.value, depth)
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            return self._collection(value, depth + 1)
        if isinstance(value, SecretStr | SecretBytes | Secret):
            raise Unstorable("it holds a secret, and secrets are never journaled; pass it through deps")
        for tag, (cls, write, _) in _SCALARS.items():
            if isinstance(value, cls):
                payload = write(value)
                self._spend(len(value if isinstance(value, bytes) else payload))
                self.saw_nan = self.saw_nan or payload in ("nan", "NaN")
                return {"$": tag, "v": payload}
        if isinstance(value, BaseModel) or is_dataclass(value):
            return self.encode(ANY.dump(value), depth)
        if isinstance(value, Iterator):
            raise Unstorable("it is an iterator, which can be read only once")
        return self.encode(to_jsonable_python(value), depth)

    def _collection(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Unstorable(f"it is nested more than {MAX_DEPTH} levels deep")
        self._spend(len(value) + 2)
        if isinstance(value, Mapping):
            pairs = [(self.encode(k, depth), self.encode(v, depth)) for k, v in value.items()]
            if all(type(k) is str and k != "$" for k, _ in pairs):
                return dict(pairs)
            return {"$": "dict", "v": [list(pair) for pair in pairs]}
        items = [self.encode(item, depth) for item in value]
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
    return value.astimezone(ZoneInfo(payload[1])) if payload[1:] else value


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
    """A fresh copy of a stored value, in Python's own types."""
    if type(stored) is list:
        return [decode(item) for item in stored]
    if type(stored) is not dict:
        return stored
    tag = stored.get("$")
    if tag is None:
        return {key: decode(item) for key, item in stored.items()}
    return _COLLECTIONS[tag](decode(stored["v"])) if tag in _COLLECTIONS else _SCALARS[tag][2](stored["v"])


class Shape:
    """One annotation: it validates a value, stores it, and brings it back."""

    __slots__ = ("_adapter", "annotation")

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        # Inside a tuple, any annotation takes a config; a model on its own would refuse one.
        self._adapter = TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))

    def validate(self, value: Any, **options: Any) -> Any:
        """Raises a `ValueError` that says what is wrong and does not repeat the value."""
        try:
            return self._adapter.validator.validate_python((value,), **options)[0]
        except ValidationError as error:
            problems = (": ".join([*map(str, e["loc"][1:]), e["msg"]]) for e in error.errors(include_input=False)[:5])
            raise ValueError("; ".join(problems)) from None

    def load(self, stored: Any) -> Any:
        return self.validate(decode(stored), strict=False, by_name=True, by_alias=False)

    def store(self, value: Any, encoder: Encoder | None = None) -> Any:
        """The stored form of a validated value, checked to come back equal."""
        encoder = encoder or Encoder()
        try:
            stored = encoder.encode(self.dump(value))
            back = self.load(stored)
            if back == value:
                return stored
            if encoder.saw_nan and type(back) is type(value) and Encoder().encode(self.dump(back)) == stored:
                return stored
        except Unstorable:
            raise
        except Exception as error:
            raise Unstorable(describe(error)) from None
        raise Unstorable(
            f"this {type(value).__name__} would not come back equal; annotate it with its own type, and let validators"
            " leave a valid value as it is"
        )

    def dump(self, value: Any) -> Any:
        return self._adapter.serializer.to_python((value,), round_trip=True, by_alias=False, warnings=False)[0]


ANY = Shape(Any)


def json_schemas(shapes: Mapping[str, Shape]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The JSON Schema of each shape, and the `$defs` that they share."""
    found, shared = TypeAdapter.json_schemas([(name, "validation", shape._adapter) for name, shape in shapes.items()])
    return {name: found[name, "validation"]["prefixItems"][0] for name in shapes}, shared
