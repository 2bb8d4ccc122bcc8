"""An annotation's `Shape`: it validates a value, gives it its [stored form](values.py), and loads it unchanged."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from . import changes, defaults, exact, symbols, terms
from .changes import Misfit
from .classes import NotLoaded
from .outcomes import describe
from .outline import Outline, unchecked_items, unchecked_scalars
from .values import (
    MAX_DEPTH,
    Encoder,
    Unstorable,
    canonical,
    decode,
    is_plain,
    notes_of,
    refuse_expansion,
    with_notes,
    without_notes,
)

_MANY_PARTS = 2_000_000  # it bounds the walk over a value that holds itself
_FEW_PARTS = 10_000  # a value with no more, counting each repeat, is cheap to walk
_UNANNOTATED = 0  # the `version` of a value whose classes are in its notes
_USE_PLAIN_DATA = "use plain data in place of that part"
_OF_THE_CALL = frozenset(("defaults", "passed", "beside"))  # notes on how an argument came, and not on what it is
_UNKNOWN_FIELD = ("extra_forbidden", "unexpected_keyword_argument")
_PROBLEMS = {"missing": "is required here, and was not given"} | dict.fromkeys(_UNKNOWN_FIELD, "is unknown here")


def _order(value: Any) -> str:
    return canonical(Encoder().walk(value))


_COMPARISON = exact.Comparison(_order)
_OF_ARGUMENT = exact.Comparison(_order, every_model=True)
_OF_UNFILLED = exact.Comparison(_order, every_model=True, unannotated=True)
same = _COMPARISON.same


def _has_text_keys(value: dict[Any, Any]) -> bool:
    return {str}.issuperset(map(type, value))


def _is_json(value: Any, most: int) -> bool:
    """Whether it has at `most` so many parts, all of JSON's own types, which come back the same and need no check."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str or kind is int or kind is float or kind is bool or item is None:
                continue
            if kind is dict and _has_text_keys(item):
                below += item.values()
            elif kind is list and len(item) < 10_000:
                below += item
            else:
                return False
            if len(below) > most:
                return False
        if not below:
            return True
        level, most = below, most - len(below)
    return False


class Shape:
    """One annotation: it validates a value, stores it, and brings it back."""

    __slots__ = ("_adapter", "_is_shallow", "_items", "_outline", "_scalars", "_takes_any_json", "annotation")

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._is_shallow = annotation in (Any, dict, list, dict[str, Any], list[Any])  # validation looks at no part
        self._takes_any_json = self._is_shallow or annotation == list[dict]  # type: ignore[type-arg]
        # Inside a tuple, any annotation takes a config; a model on its own would refuse one.
        self._adapter = TypeAdapter(tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True))
        self._outline: Outline | None = None
        self._scalars: frozenset[type] = frozenset()
        self._items: dict[type, frozenset[type]] = {}
        if self._adapter.pydantic_complete and (schema := self._adapter.core_schema)["type"] == "tuple":
            (own,) = schema["items_schema"]
            self._scalars, self._items = unchecked_scalars(own), unchecked_items(own)

    def keeps(self, value: Any) -> bool:
        """Whether a value is a scalar that validating, storing and loading all leave as it is."""
        return type(value) in self._scalars and (is_plain(value) or (type(value) is float and math.isfinite(value)))

    def _is_flat(self, value: Any) -> bool:
        """Whether it is a short list, or dict with text keys, of the very scalars that the annotation asks for."""
        kinds = self._items.get(type(value))
        if not kinds or len(value) > _FEW_PARTS:
            return False
        if type(value) is list:
            return kinds.issuperset(map(type, value))
        return _has_text_keys(value) and "$" not in value and kinds.issuperset(map(type, value.values()))

    @property
    def outline(self) -> Outline:
        if self._outline is None:
            self._adapter.rebuild()  # a model in it may have named a class that came later
            self._outline = Outline(self._adapter.core_schema)
        return self._outline

    @property
    def _records(self) -> exact.Records:
        return exact.by_name(self.outline.classes)

    def validate(self, value: Any) -> Any:
        """Raises a `ValueError` that says what is wrong and does not repeat the value. It may be `TooLarge`."""
        if self.keeps(value):
            return value
        if not self._is_shallow:
            refuse_expansion(value)
        return self._validate(value)

    def _validate(self, value: Any, **options: Any) -> Any:
        try:
            return self._adapter.validator.validate_python((value,), **options)[0]
        except ValidationError as error:
            found = error.errors(include_input=False)[:5]
            message = "; ".join(": ".join([*map(str, e["loc"][1:]), e["msg"]]) for e in found)
            if not options:
                raise ValueError(message) from None
            kind, place = found[0]["type"], found[0]["loc"][1:]
            last = [it for it in place[-1:] if kind in _UNKNOWN_FIELD and str(it).isidentifier()]
            path = [*changes.named(place[:-1] if last else place, self.outline.fields), *last]
            raise Misfit(_PROBLEMS.get(kind, f"is not valid here ({kind})"), path, message) from None

    def load(self, stored: Any, *, exactly: bool = True) -> Any:
        """Raises `Misfit` if this process's code would refuse the value, or drop or change any part of it.

        Unless `exactly`, its notes on classes and time zones are not applied.
        """
        notes = notes_of(stored)
        plain = stored["v"] if notes else stored
        if self.keeps(plain) and notes.keys() <= _OF_THE_CALL:
            return plain
        if self._is_flat(plain) and notes.keys() <= _OF_THE_CALL:
            return plain.copy()
        if "built" in notes:
            self._check_terms(stored)
            exactly = True  # only its notes say what it is
        if self._is_ours(notes) or "unvalidated" in notes:
            return self._rebuild(plain, notes if exactly else {})
        try:
            value = self._unchanged(plain, plain, notes)
        except Misfit as misfit:
            kept = self._less_unknown_defaults(plain, notes)
            if kept is plain:
                raise misfit from None
            plain, value = kept, self._unchanged(kept, plain, notes)
        return value if exactly or not notes else self._rebuild(plain, {})

    def _check_terms(self, stored: Any) -> None:
        """Stands in for validation, which needs the input that the value was made from."""
        try:
            terms.check(notes_of(stored)["built"], self.terms_for(stored))
        except Misfit as misfit:
            problem = "has another name, type or validator here, and cannot be validated again"
            raise Misfit(problem, misfit.path) from None

    def _is_ours(self, notes: exact.Notes) -> bool:
        """Whether this same code stored it. A validator may read a setting, and is checked again if that can be done.

        It cannot beside a serializer, which need not give the same form twice.
        """
        if "version" not in notes or notes["version"] != self.outline.version:
            return False
        return self.outline.has_serializers or not self.outline.runs_code

    def _rebuild(self, plain: Any, notes: exact.Notes) -> Any:
        try:
            is_built = "built" in notes
            value = decode(plain) if is_built else self._validated(plain)
            value = exact.restore(value, notes, _order, self._records if is_built else {})
            if "symbols" in notes:
                symbols.check(value, notes["symbols"], _order, self.outline.fields)
            return value
        except Misfit:
            raise
        except Exception as error:  # only our own messages are sure not to repeat the value
            why = str(error) if isinstance(error, NotLoaded) else _unmade(error)
            raise Misfit(f"cannot be loaded: {why}", (), why) from None

    def _validated(self, plain: Any) -> Any:
        return self._validate(decode(plain), strict=False, by_name=True, by_alias=False)

    def _unchanged(self, loaded: Any, stored: Any, notes: exact.Notes) -> Any:
        """The value of one plain form, if that loses nothing of another."""
        value = self._rebuild(loaded, notes)
        is_itself = value is stored or (is_plain(value) and type(value) is type(stored) and value == stored)
        if is_itself or (self.annotation is Any and "classes" not in notes):
            return value
        if self._is_shallow and type(value) is type(stored) and "classes" not in notes:
            return value
        again = self._plain(value, unannotated=notes.get("version") == _UNANNOTATED)
        marker = defaults.Marker(self.outline, same, known_only=False)
        ours = marker.marks(value, again) if self.outline.classes or "classes" in notes else None
        if defaults.other_member(notes, marker.classes()):
            raise Misfit("would be taken for another member of its union here")
        if ours or canonical(again) != canonical(stored):
            check = changes.Check(self.outline.fields, decode, "classes" not in notes, self.outline.has_serializers)
            check.compare(stored, notes.get("defaults"), again, ours)
        return value

    def _plain(self, value: Any, *, unannotated: bool = False) -> Any:
        try:
            with suppress(Exception):  # a default that this code has added need not be storable
                return Encoder().walk(value if unannotated else self.dump(value))
            return Encoder().walk(self.dump(value, exclude_unset=True))
        except Exception as error:
            raise Misfit(f"would not come back the same here ({type(error).__name__})") from None

    def _less_unknown_defaults(self, plain: Any, notes: exact.Notes) -> Any:
        """Without the fields that were left at their defaults, and that this code does not have."""
        if not isinstance(notes.get("defaults"), dict):
            return plain
        tree = defaults.tree(plain, notes["defaults"])
        try:
            bare = self._rebuild(defaults.pruned(tree, lambda it: it.mark != defaults.LEFT), notes)
            return changes.within(tree, self._plain(bare, unannotated=notes.get("version") == _UNANNOTATED))
        except Misfit:
            return plain

    def store(self, value: Any, encoder: Encoder | None = None, *, argument: bool = False) -> Any:
        """The stored form of a validated value, checked to come back the same."""
        encoder, comparison = encoder or Encoder(), _OF_ARGUMENT if argument else _COMPARISON
        room = encoder.room
        if self._is_flat(value) or (self._takes_any_json and _is_json(value, _FEW_PARTS)):
            return encoder.walk(value)
        refuse_expansion(value)
        if self._takes_any_json and _is_json(value, _MANY_PARTS):
            return encoder.walk(value)
        try:
            return self._noted(value, encoder.walk(self.dump(value)), comparison)
        except Unstorable:
            raise
        except Exception as error:
            problem = _unstorable(value, error)
        if self.outline.classes or self.outline.runs_code:
            try:
                encoder.room = room
                return self._built(value, encoder.walk(self.dump(value)), comparison)
            except Exception as error:
                problem = _unstorable(value, error) if isinstance(error, exact.Different) else problem
        with suppress(Exception):  # a model's defaults may have no plain form
            encoder.room = room
            plain = encoder.walk(self.dump(value, exclude_unset=True))
            return self._noted(value, plain, replace(comparison, given_only=True))
        raise problem

    def _built(self, value: Any, plain: Any, comparison: exact.Comparison) -> Any:
        """The stored form of a value whose records would not be validated into themselves from their own fields.

        Validation must leave the value itself alone, since a framework may have validated it before we did.
        """
        is_steady = False
        with suppress(Exception):
            is_steady = same(value, self._validate(copy.deepcopy(value)))
        if not is_steady:
            raise exact.Different("let validators leave a valid value as it is, or put them on a model's fields")
        stored = self._noted(value, plain, replace(comparison, records=self._records))
        return with_notes(stored, {"built": self.terms_for(stored)})

    def _noted(self, value: Any, plain: Any, comparison: exact.Comparison, of: Shape | None = None) -> Any:
        """`of` is the annotation that will validate it later, if that is another."""
        back = self._validated(plain) if comparison.records is None else decode(plain)
        notes = comparison.notes(value, back)
        if notes and _COMPARISON.notes(value, exact.restore(back, notes, _order, comparison.records or {})):
            raise exact.Different(_USE_PLAIN_DATA)
        outline = (of or self).outline
        if notes or outline.classes:
            marker = defaults.Marker(outline, same, known_only=comparison.every_model)
            if marks := marker.marks(value, plain):
                notes["defaults"] = marks
            if marker.has_records or outline.members:
                notes |= marker.classes()
                if comparison.unannotated or not marker.has_other_classes:
                    notes["version"] = _UNANNOTATED if comparison.unannotated else outline.version
        if outline.has_serializers and "classes" not in notes and not comparison.unannotated:
            notes["version"] = outline.version
        if names := symbols.of(value, _order):
            notes["symbols"] = names
        return with_notes(plain, notes)

    def terms_for(self, stored: Any) -> terms.Terms:
        """Those on which it would take an argument that holds refs."""
        tree = defaults.tree(without_notes(stored), notes_of(stored).get("defaults"))
        return terms.of(self.outline, {"$": "tuple", "v": [defaults.pruned(tree, lambda it: it.mark != defaults.LEFT)]})

    def dump(self, value: Any, *, exclude_unset: bool = False) -> Any:
        return self._adapter.serializer.to_python(
            (value,), round_trip=True, by_alias=False, exclude_unset=exclude_unset, warnings=False
        )[0]


ANY = Shape(Any)


def store_with_classes(shape: Shape, value: Any) -> Any:
    """The stored form of a value whose annotation may not say its classes, so that its notes have to."""
    try:
        return shape._noted(value, Encoder().encode(value), replace(_COMPARISON, unannotated=True))
    except Unstorable:
        raise
    except Exception as error:
        raise _unstorable(value, error) from None


def store_unfilled(shape: Shape, value: Any, encoder: Encoder) -> Any:
    """The stored form of an argument that holds refs. It cannot be validated yet, so `ANY` loads it."""
    try:
        stored = ANY._noted(value, encoder.encode(value), _OF_UNFILLED, of=shape)
        return stored if shape is ANY else with_notes(stored, {"terms": shape.terms_for(stored)})
    except Unstorable:
        raise
    except Exception as error:
        raise _unstorable(value, error) from None


def _unstorable(value: Any, error: Exception) -> Unstorable:
    if isinstance(error, exact.Different):
        return Unstorable(f"this {type(value).__name__} would not come back equal; {error}")
    return Unstorable(f"{describe(str(error) if isinstance(error, Misfit) else error)}; {_USE_PLAIN_DATA}")


def _unmade(error: Exception) -> str:
    return f"its class or time zone cannot be made again here ({type(error).__name__})"


def json_schemas(shapes: Mapping[str, Shape]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The JSON Schema of each shape, and the `$defs` that they share."""
    found, shared = TypeAdapter.json_schemas([(name, "validation", shape._adapter) for name, shape in shapes.items()])
    return {name: found[name, "validation"]["prefixItems"][0] for name in shapes}, shared
