"""Which parts of a stored value are at their defaults. Only the code that stores it knows, so it notes them.

The note `defaults` is a mark, or a dict from a step to the marks below it, with a part's own mark under "". A step is
a field's name, a position in a list, or `#` and the rank of a mapping's key. So the note holds no part of the data.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args, get_origin
from weakref import WeakKeyDictionary

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from .outline import Outline, short_hash

LEFT = "left"  # it was left out. A dataclass cannot tell, so its field counts if it equals the default
EQUAL = "equal"  # it equals the default, and its value was meant: an argument that was passed, or a union's tag
SET = "set"  # a model's field that was set to its default, which a partial update tells from one that was left out
MADE = "made"  # a dataclass's field with a factory of ids or times: it may have been given, or left out
EXTRA = "extra"  # it is no default, but was taken by `**kwargs` or as a model's extra field

Marks = str | dict[str, Any] | None
Pattern = tuple[str, ...]  # a path with `*` for each position and key
Same = Callable[[Any, Any], bool]

_MUTABLE = (Mapping, list, set, deque, bytearray)
_FIELDS: WeakKeyDictionary[type, dict[str, FieldInfo]] = WeakKeyDictionary()


class Default(NamedTuple):
    """In a marked tree, it takes the place of a part that is at its default."""

    mark: str
    value: Any
    pattern: Pattern


def own(marks: Marks) -> str | None:
    return marks.get("") if isinstance(marks, dict) else marks


def with_own(marks: Marks, mark: str | None) -> Marks:
    if mark is None:
        return marks
    return marks | {"": mark} if isinstance(marks, dict) else mark


def below(plain: Any, marks: Marks) -> dict[Any, tuple[str, Marks]]:
    """By key or index, each marked part's step in a pattern, and its marks."""
    if not isinstance(marks, dict):
        return {}
    if type(plain) is list:
        return {int(step): ("*", inner) for step, inner in marks.items() if step.isdecimal()}
    keys = sorted(plain) if any(step.startswith("#") for step in marks) else []
    steps = ((step, inner) for step, inner in marks.items() if step)
    return {
        keys[int(step[1:])] if step[0] == "#" else step: ("*" if step[0] == "#" else step, it) for step, it in steps
    }


def tree(plain: Any, marks: Marks, pattern: Pattern = ()) -> Any:
    """A plain form with a `Default` around each part that is at its default."""
    if inner := below(plain, marks):
        plain = plain.copy()
        for key, (step, its_marks) in inner.items():
            plain[key] = tree(plain[key], its_marks, (*pattern, step))
    mark = own(marks)
    return plain if mark is None or mark == EXTRA else Default(mark, plain, pattern)


def pruned(node: Any, keeps: Callable[[Default], bool]) -> Any:
    """The plain form of a marked tree, with only the defaults that `keeps` wants."""
    if type(node) is Default:
        node = node.value
    if type(node) is list:
        return [pruned(item, keeps) for item in node]
    if type(node) is not dict:
        return node
    return {key: pruned(item, keeps) for key, item in node.items() if type(item) is not Default or keeps(item)}


def is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def equals_default(value: Any, default: Any, same: Same) -> bool:
    """`default` may be a pydantic `Field`. A factory of ids or times is not called, since that may use one up."""
    with suppress(Exception):  # a default can be anything, and a factory may want the other fields
        if isinstance(default, FieldInfo):
            factory: Any = default.default_factory
            if factory is None:
                default = default.default
            elif _can_call(factory, value):
                default = factory()
            else:
                return False
        return default is not PydanticUndefined and same(value, default)
    return False


def _can_call(factory: Any, value: Any) -> bool:
    return isinstance(factory, type) or isinstance(value, (*_MUTABLE, tuple, frozenset)) or is_record(value)


class Marker:
    """Finds the marks of one value, and which classes it is made of."""

    def __init__(self, outline: Outline, same: Same, *, known_only: bool) -> None:
        self._outline, self._same = outline, same
        self._known_only = known_only  # two subclasses that the annotation does not name must not pass for each other
        self._used: list[str] = []  # the class of each record that is no default
        self._seen: set[type] = set()

    @property
    def has_records(self) -> bool:
        return bool(self._seen)

    @property
    def has_other_classes(self) -> bool:
        return not self._seen <= self._outline.classes

    def classes(self) -> dict[str, Any]:
        """The classes that are used, with the members of unions that are not. Compare two with `other_member`."""
        members = self._outline.members
        unused = members - {kind.__name__ for kind in self._seen}
        found: dict[str, Any] = {"classes": dict.fromkeys(sorted(unused), False) | dict.fromkeys(self._used, True)}
        return found | {"order": short_hash(" ".join(self._used))} if members else found

    def marks(self, value: Any, plain: Any) -> Marks:
        """A serializer can give a part any form, so only what lines up with the value is marked."""
        if isinstance(value, RootModel):
            self._note(value)
            return self.marks(value.root, plain)
        if type(plain) is dict and "$" in plain:
            if plain["$"] == "dict" and isinstance(value, Mapping):
                value = [[None, item] for item in value.values()]
            inner = self.marks(value, plain["v"]) if plain["$"] in ("dict", "tuple") else None
            return inner and {"v": inner}
        if is_record(value):
            self._note(value)
            is_unnamed = self._known_only and type(value) not in self._outline.classes
            return self._of_record(value, plain) if type(plain) is dict and not is_unnamed else None
        if type(plain) is list and isinstance(value, list | tuple | deque) and len(value) == len(plain):
            parts = [(str(at), item, form) for at, (item, form) in enumerate(zip(value, plain, strict=True))]
        elif type(plain) is dict and isinstance(value, Mapping) and len(value) == len(plain):
            items = value if plain.keys() == value.keys() else dict(zip(plain, value.values(), strict=True))
            parts = [(f"#{rank}", items[key], plain[key]) for rank, key in enumerate(sorted(plain))]
        else:
            return None
        nested = ((step, item, form) for step, item, form in parts if type(form) in (dict, list))
        return {step: inner for step, item, form in nested if (inner := self.marks(item, form))} or None

    def _note(self, record: Any) -> None:
        self._seen.add(type(record))
        self._used.append(type(record).__name__)

    def _of_record(self, record: Any, plain: dict[str, Any]) -> Marks:
        found: dict[str, Any] = {}
        is_model = isinstance(record, BaseModel)
        fields = type(record).__pydantic_fields__ if is_model else dataclass_fields(type(record))
        for name in sorted(fields.keys() & plain.keys()):
            value, used = getattr(record, name, None), len(self._used)
            inner = self.marks(value, plain[name]) if type(plain[name]) in (dict, list) else None
            if fields[name].is_required():
                mark = None
            elif is_model and name in record.model_fields_set:
                mark = SET if equals_default(value, fields[name], self._same) else None
            else:
                mark = self._if_left(value, fields[name], plain[name], inner, is_unset=is_model)
            if mark:
                del self._used[used:]
                mark = EQUAL if _is_tag(fields[name]) else mark
            if marks := with_own(inner, mark):
                found[name] = marks
        extra: Collection[str] = (record.__pydantic_extra__ or ()) if is_model else ()
        return found | {name: EXTRA for name in extra if name in plain and name.isidentifier()} or None

    def _if_left(self, value: Any, field: FieldInfo, plain: Any, inner: Marks, *, is_unset: bool) -> str | None:
        """The mark of a field that may have been left out. One that was may still have been changed in place."""
        if is_record(value) and field.default_factory is type(value) and type(plain) is dict:
            marks = {own(inner.get(name)) if isinstance(inner, dict) else None for name in plain} - {LEFT, EQUAL}
            return LEFT if not marks else MADE if marks == {MADE} else None
        is_made = field.default_factory is not None or field.validate_default
        if is_unset and is_made and not (isinstance(value, _MUTABLE) or is_record(value)):
            return LEFT
        if field.default_factory is not None and not _can_call(field.default_factory, value):
            return MADE
        return LEFT if equals_default(value, field, self._same) else None


def _is_tag(field: FieldInfo) -> bool:
    """Whether it can have only one value, which then says what its record is."""
    return get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1


def dataclass_fields(kind: type) -> dict[str, FieldInfo]:
    if (found := _FIELDS.get(kind)) is None:
        found = _FIELDS[kind] = {field.name: _as_field_info(field) for field in dataclasses.fields(kind)}
    return found


def _as_field_info(field: dataclasses.Field[Any]) -> FieldInfo:
    if isinstance(field.default, FieldInfo):
        return field.default
    given = {"default": field.default, "default_factory": field.default_factory}
    options: dict[str, Any] = {name: it for name, it in given.items() if it is not dataclasses.MISSING}
    annotation: Any = field.type
    return FieldInfo(annotation=annotation, **options)


def other_member(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether two values took different members of a union. A class that only one side knows may just be renamed."""
    one, other = ours.get("classes", {}), theirs.get("classes", {})
    if any(one[name] != other[name] for name in one.keys() & other.keys()):
        return True
    return one == other and ours.get("order") != theirs.get("order") and "order" in ours and "order" in theirs
