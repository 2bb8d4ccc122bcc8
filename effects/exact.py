"""Notes on what plain data cannot say of a value, so that it comes back the same and not merely equal.

Notes are found by comparing a value with what its plain form loads as. They are JSON, and hold no part of the data:

    given    the fields of a model that were set
    class    the class, where the annotation gives another: a subclass of dict, a string enum, an int for a float
    record   the name of a model or dataclass that is built from its fields as they are, with no validation
    zone     the time zone, and `fold` which of two equal readings of the clock is meant
    factory  that of a defaultdict, and `maxlen` that of a deque
    passed   of a decorated tool's argument: `by position`, or `no` if it was left out
    beside   of an argument that was left out: the other parameters, whose defaults have no stored form
    in       the notes of the parts, by field name or position, and `keys` those of a mapping's keys

A position in a mapping or a set is a rank in sorted order, so equal values have equal notes.

Other notes, at the top only, let another version of the code judge the value:

    defaults  which parts are [at their defaults](defaults.py)
    classes   its models and dataclasses, and `order` which member each of its unions took
    symbols   [the names](symbols.py) of its enums' members and its named tuples' fields
    built     of a value that validation would refuse or change: the terms that it met. It is loaded by its notes alone
    version   a hash of [its annotation](outline.py)
    terms     of an argument that holds refs: [what its annotation would take](terms.py)

A result that was reported without the effect's code is `unvalidated`, so validation may still convert it.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, RootModel, TypeAdapter
from pydantic.fields import FieldInfo

from . import classes, zones
from .changes import Misfit
from .defaults import dataclass_fields
from .refs import Ref

Notes = dict[str, Any]
Order = Callable[[Any], str]  # a sort key that is the same in every process
Records = Mapping[str, type]  # the models and dataclasses that an annotation names

_CONTAINERS = (Mapping, list, tuple, deque, set, frozenset)
_FAMILIES = (Mapping, list | deque, tuple, set | frozenset)
_SCALARS = (str, bytes, int, float, Decimal, Enum)
_ANNOTATE = "annotate it with its own type, and let validators and serializers leave a valid value as it is"
_STEADY = (None, list, dict, set)  # default factories that always give the same
_EXTRA = "*"  # the step to a model's extra fields
_RESTORED = ("given", "class", "record", "zone", "fold", "factory", "maxlen", "in", "keys")


class Different(ValueError):
    """No note can turn what was loaded into the value. The message is the cure."""


@dataclasses.dataclass(frozen=True, slots=True)
class Comparison:
    order: Order
    every_model: bool = False
    """Note `given` even if every field was, which tells the value from one that was stored before there were notes."""
    unannotated: bool = False
    """`back` was loaded with no annotation, so note a class even where the plain data does not equal the value."""
    given_only: bool = False
    """`back` was loaded from the fields that were set, so the others must have the same defaults at any time."""
    records: Records | None = None
    """`back` was not validated, and these are built from it."""

    def notes(self, value: Any, back: Any) -> Notes:
        """What `restore` needs to turn `back` into `value`. To be sure of it, compare again with what that gives."""
        if value is back or (isinstance(value, Ref) and value == back):
            return {}
        kind = type(value)
        found: Notes = {}
        if kind is type(back) and kind in (str, int) and value == back:
            return found
        if kind is type(back) and kind in (dict, list, tuple):
            return self._of_container(value, back)
        if kind is not type(back) and self.records is not None and _is_record(kind):
            name = next((name for name, it in self.records.items() if it is kind), None)
            if name is None:
                raise Different(f"annotate it with its own type: the annotation does not single out {kind.__name__}")
            found["record"], back = name, _build(kind, back)
        elif kind is not type(back):
            akin = any(isinstance(value, family) and isinstance(back, family) for family in _FAMILIES)
            if not (self.unannotated or self.records is not None or akin or value == back):
                raise Different(_ANNOTATE)
            found["class"] = classes.name_of(kind)
            if _is_record(kind) or not isinstance(value, _CONTAINERS):
                back = _convert(kind, back)
        elif kind.__module__ != "builtins" and isinstance(value, (*_CONTAINERS, *_SCALARS, date, time)):
            self._check_attributes(value, back)
        if _is_record(kind):
            return found | self._of_record(value, back)
        if isinstance(value, _CONTAINERS):
            return found | self._of_container(value, back)
        if isinstance(value, datetime | time):
            return found | self._of_moment(value, back)
        if not (str(value) == str(back) if isinstance(value, float | Decimal) else value == back):
            raise Different(_ANNOTATE)
        return found

    def same(self, value: Any, other: Any) -> bool:
        try:
            return value is other or not Comparison(self.order).notes(value, other)
        except Different:
            return False

    def _of_record(self, value: Any, back: Any) -> Notes:
        kind = type(value)
        found: Notes = {}
        parts: dict[str, Notes] = {}
        fields: Mapping[str, FieldInfo] = {}
        if isinstance(value, BaseModel):
            fields = kind.__pydantic_fields__
            names = [name for name in fields if name in vars(value) or name in vars(back)]
            given = fields.keys() & value.model_fields_set
            optional = self.every_model and not all(field.is_required() for field in fields.values())
            if optional or given != fields.keys() & back.model_fields_set:
                found["given"] = sorted(given)
            if self.given_only and any(fields[name].default_factory not in _STEADY for name in fields.keys() - given):
                raise Different("a default that is left out might be another one later")
            if not self.same(value.__pydantic_private__, back.__pydantic_private__):
                raise _left_out(kind, "a private attribute")
            if notes := self.notes(value.__pydantic_extra__, back.__pydantic_extra__):
                parts[_EXTRA] = notes
        else:
            names = [field.name for field in dataclasses.fields(value)]
        for name in names:
            ours, theirs = getattr(value, name, None), getattr(back, name, None)
            if ours is theirs:
                continue
            if fields and fields[name].exclude and ours != theirs:
                raise _left_out(kind, f"the excluded field {name}")
            if notes := self.notes(ours, theirs):
                parts[name] = notes
        if not isinstance(value, BaseModel) or not len(vars(value)) == len(vars(back)) == len(names):
            self._check_attributes(value, back, names)
        return found | {"in": parts} if parts else found

    def _of_container(self, value: Any, back: Any) -> Notes:
        if not isinstance(back, _CONTAINERS) or len(value) != len(back):
            raise Different(_ANNOTATE)
        found: Notes
        if isinstance(value, Mapping):
            if not isinstance(back, Mapping):
                raise Different(_ANNOTATE)
            found = {
                "keys": self._of_items(value, back, back),
                "in": self._of_items(value.values(), back.values(), back),
            }
        elif isinstance(value, set | frozenset):
            found = {"in": self._of_items(self._originals(value, back), back, back)}
        else:
            found = {"in": self._of_items(value, back, None)}
        found = {name: notes for name, notes in found.items() if notes}
        if isinstance(value, deque) and value.maxlen != getattr(back, "maxlen", None):
            found["maxlen"] = value.maxlen
        if isinstance(value, defaultdict) and (make := value.default_factory) != getattr(back, "default_factory", None):
            if not isinstance(make, type | None):
                raise Different("a defaultdict's function cannot be stored, so use dict() of it")
            found["factory"] = make and classes.name_of(make)
        return found

    def _originals(self, value: Any, back: Any) -> list[Any]:
        """A set's items in the order of `back`. One that does not equal its copy, such as NaN, has its plain form."""
        equal = {item: item for item in value}
        plain = {} if value == back else {self.order(item): item for item in value}
        return [equal[item] if item in equal else plain.get(self.order(item)) for item in back]

    def _of_items(self, values: Iterable[Any], backs: Iterable[Any], ranked_by: Iterable[Any] | None) -> Notes:
        pairs = enumerate(zip(values, backs, strict=True))
        found = {at: notes for at, (value, back) in pairs if value is not back and (notes := self.notes(value, back))}
        if found and ranked_by is not None:
            ranks = _ranks(ranked_by, self.order)
            found = {ranks[at]: notes for at, notes in found.items()}
        return {str(at): notes for at, notes in found.items()}

    def _of_moment(self, value: Any, back: Any) -> Notes:
        if value.replace(tzinfo=None) != back.replace(tzinfo=None):
            raise Different(_ANNOTATE)
        found: Notes = {} if value.fold == back.fold else {"fold": value.fold}
        if value.tzinfo is back.tzinfo:
            return found
        described = zones.describe(value.tzinfo)
        try:
            rebuilt = zones.build(described)
        except Exception:
            rebuilt = None
        if not (rebuilt == value.tzinfo or self._built_alike(value.tzinfo, rebuilt)):
            raise Different(f"its time zone, a {type(value.tzinfo).__name__}, has no name to store; use a ZoneInfo")
        return found if described == zones.describe(back.tzinfo) else {"zone": described, "fold": value.fold}

    def _check_attributes(self, value: Any, back: Any, fields: Iterable[str] = ()) -> None:
        """Attributes that are not fields are not stored, so they must come from the class's own constructor."""
        ours, theirs = _attributes(value), _attributes(back)
        for name in (ours.keys() | theirs.keys()).difference(fields):
            if not (name in ours and name in theirs and self._alike(ours[name], theirs[name])):
                raise _left_out(type(value), f"the attribute {name}")

    def _alike(self, value: Any, other: Any) -> bool:
        return self.same(value, other) or self._built_alike(value, other)

    def _built_alike(self, value: Any, other: Any) -> bool:
        """For objects that define no equality, such as a lock."""
        if type(value) is not type(other) or isinstance(value, Enum) or callable(value):
            return False
        ours, theirs = _attributes(value), _attributes(other)
        opaque = not any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
        return opaque and ours.keys() == theirs.keys() and all(self._alike(ours[it], theirs[it]) for it in ours)


def _left_out(kind: type, what: str) -> Different:
    return Different(
        f"{what} of a {kind.__name__} is never journaled. Use plain data or a model's ordinary fields, and keep"
        " secrets and clients in deps"
    )


def _is_record(kind: type) -> bool:
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)


def _attributes(value: Any) -> dict[str, Any]:
    """What is in an object's `__dict__` and slots, apart from caches."""
    state: Any = vars(value) if isinstance(value, BaseModel) else object.__getstate__(value)
    state = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    kind = type(value)
    return {
        name: item
        for name, item in state.items()
        if not (name == "__orig_class__" or isinstance(getattr(kind, name, None), cached_property))
    }


def _ranks(items: Iterable[Any], order: Order) -> dict[int, int]:
    """From each item's position to its rank."""
    keys = list(map(order, items))
    return {at: rank for rank, at in enumerate(sorted(range(len(keys)), key=keys.__getitem__))}


def restore(back: Any, notes: Notes | None, order: Order, records: Records) -> Any:
    """A copy of what was loaded, with its notes applied."""
    if not notes or notes.keys().isdisjoint(_RESTORED):
        return back
    if "record" in notes:
        if notes["record"] not in records:
            raise Misfit(f"holds a {notes['record']}, which its annotation does not name here")
        back = _build(records[notes["record"]], back)
    kind: Any = classes.find(notes["class"]) if "class" in notes else type(back)
    if isinstance(back, _CONTAINERS) and issubclass(kind, _CONTAINERS) and not _is_record(kind):
        return _restore_container(kind, back, notes, order, records)
    value: Any = back if kind is type(back) else _convert(kind, back)
    if _is_record(kind):
        return _restore_record(copy.copy(value), notes, order, records)
    if "zone" in notes:
        value = zones.in_zone(value, zones.build(notes["zone"]))
    return value.replace(fold=notes["fold"]) if "fold" in notes else value


def _restore_record(value: Any, notes: Notes, order: Order, records: Records) -> Any:
    for step, inner in notes.get("in", {}).items():
        name = "__pydantic_extra__" if step == _EXTRA else step
        if hasattr(value, name):
            object.__setattr__(value, name, restore(getattr(value, name), inner, order, records))
    if "given" in notes and isinstance(value, BaseModel):
        fields, given = type(value).__pydantic_fields__.keys(), value.model_fields_set
        given.difference_update(fields)
        given.update(fields & notes["given"])
    return value


def _restore_container(kind: Any, back: Any, notes: Notes, order: Order, records: Records) -> Any:
    ranks = _ranks(back, order) if isinstance(back, Mapping | set | frozenset) else range(len(back))

    def restored(items: Iterable[Any], part: str) -> list[Any]:
        inner = notes.get(part, {})
        return [restore(item, inner.get(str(ranks[at])), order, records) for at, item in enumerate(items)]

    if isinstance(back, Mapping):
        plain = dict(zip(restored(back, "keys"), restored(back.values(), "in"), strict=True))
        if not issubclass(kind, defaultdict):
            return kind(plain)
        make = getattr(back, "default_factory", None)
        return kind(notes["factory"] and classes.find(notes["factory"]) if "factory" in notes else make, plain)
    items = restored(back, "in")
    if issubclass(kind, deque):
        return kind(items, notes.get("maxlen", getattr(back, "maxlen", None)))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def by_name(kinds: Collection[type]) -> Records:
    """A name has its module only where two classes share it, so that a class can move. No name stands for two."""
    short = Counter(kind.__name__ for kind in kinds)
    names = {it: it.__name__ if short[it.__name__] == 1 else f"{it.__module__}.{it.__qualname__}" for it in kinds}
    counts = Counter(names.values())
    return {name: kind for kind, name in names.items() if counts[name] == 1}


def _build(kind: Any, back: Any) -> Any:
    """A record with these fields. Its validators have had their turn, and need not take what they gave."""
    if type(back) is kind:
        return back
    if issubclass(kind, RootModel):
        return kind.model_construct(back)
    if type(back) is not dict:
        raise Different(_ANNOTATE)
    fields = kind.__pydantic_fields__ if issubclass(kind, BaseModel) else dataclass_fields(kind)
    for name, field in fields.items():
        if name not in back and field.is_required():
            if field.exclude:
                raise _left_out(kind, f"the excluded field {name}")
            raise Misfit("is required here, and was not given", [name])
    if issubclass(kind, BaseModel):
        return kind.model_construct(**back)
    made = object.__new__(kind)
    for name, field in fields.items():
        object.__setattr__(made, name, back[name] if name in back else field.get_default(call_default_factory=True))
    return made


def _convert(kind: Any, back: Any) -> Any:
    """Only a kind of plain data, or what pydantic can validate, is ever made."""
    back = back.value if isinstance(back, Enum) else back
    if issubclass(kind, datetime):
        return kind(*back.timetuple()[:6], back.microsecond, tzinfo=back.tzinfo, fold=back.fold)
    if issubclass(kind, date):
        return kind(back.year, back.month, back.day)
    if issubclass(kind, time):
        return kind(back.hour, back.minute, back.second, back.microsecond, tzinfo=back.tzinfo, fold=back.fold)
    if issubclass(kind, timedelta):
        return kind(days=back.days, seconds=back.seconds, microseconds=back.microseconds)
    if issubclass(kind, UUID):
        return kind(str(back))
    if issubclass(kind, _SCALARS):
        return kind(back)
    if dataclasses.is_dataclass(back) and isinstance(back, kind):  # a validator narrowed it, and would keep it so
        back = {field.name: getattr(back, field.name) for field in dataclasses.fields(kind) if field.init}
    adapter = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
    return adapter.validate_python((back,), strict=False, by_name=True, by_alias=False)[0]
