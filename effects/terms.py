"""The terms on which an annotation takes an argument that holds refs, and so cannot be validated yet.

They are noted with the argument. Other code fits it if it accepts all that the writer did, and demands no more.
Each is a path of field names, a space, and a word. They are keys, since text in a value may be taken for an id.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .changes import Misfit
from .outline import UNIONS, Outline, Schema, fields_of, parts_of, short_hash, validator_of

Terms = dict[str, dict[str, bool]]

_ANYTHING: Any = {"$": "ref"}
_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "max_digits", "decimal_places")
_OPTIONS = ("strict", "strip_whitespace", "to_lower", "to_upper", "tz_constraint")
_CONTAINERS = ("list", "tuple", "set", "frozenset", "deque", "dict")
_MISSING, _UNKNOWN = "missing", "unknown"


def of(outline: Outline, plain: Any) -> Terms:
    reader = _Reader(outline)
    reader.read(outline.schema, [plain], "")
    return {
        "accepts": dict.fromkeys(sorted(reader.accepts), True),
        "demands": dict.fromkeys(sorted(reader.demands), True),
    }


def check(theirs: Mapping[str, Any] | None, ours: Terms) -> None:
    """Raises `Misfit`. Release 0.1.0 noted no terms, so of its arguments only the names of fields can be checked."""
    takes_any = [path for path, word in map(_split, ours["accepts"]) if word == "any"]
    for term in sorted(ours["demands"].keys() - (theirs["demands"] if theirs else ())):
        path, word = _split(term)
        if word in (_MISSING, _UNKNOWN):
            raise Misfit("is unknown here" if word == _UNKNOWN else "is required here, and was not given", _names(path))
        if theirs:
            raise Misfit("waits for a ref, and is validated more narrowly here", _names(path))
    for path, _ in map(_split, sorted(theirs["accepts"].keys() - ours["accepts"]) if theirs else ()):
        if not any(f"{path}/".startswith(f"{it}/") for it in takes_any):
            raise Misfit("waits for a ref, and has another name or type here", _names(path))


def _split(term: str) -> tuple[str, str]:
    path, _, word = term.partition(" ")
    return path, word


def _names(path: str) -> list[str]:
    return [step for step in path.split("/") if step.isidentifier()]


def _is_ref(plain: Any) -> bool:
    return type(plain) is dict and plain.get("$") == "ref"


def _items(plain: Any) -> list[Any]:
    if _is_ref(plain):
        return [_ANYTHING]
    if type(plain) is dict and "$" in plain:
        return [item for _, item in plain["v"]] if plain["$"] == "dict" else _items(plain["v"])
    return list(plain.values()) if type(plain) is dict else plain if type(plain) is list else []


class _Reader:
    """Walks a schema beside the parts of a value that it would be given. A ref may turn out to be anything."""

    def __init__(self, outline: Outline) -> None:
        self.accepts: set[str] = set()
        self.demands: set[str] = set()
        self._outline = outline
        self._expanded: set[str] = set()  # the definitions that a ref has led to. Each is read once, as they can nest

    def read(self, schema: Schema, values: list[Any], path: str, *, is_choice: bool = False) -> None:
        kind, has_ref = schema.get("type", ""), any(map(_is_ref, values))
        if not values:
            return
        if kind == "definition-ref":
            return self._follow(schema["schema_ref"], values, path, is_choice)
        self.demands |= {
            f"{path} {it}={short_hash(repr(schema[it]))}" for it in _LIMITS + _OPTIONS if schema.get(it) is not None
        }
        if validator := validator_of(schema):
            self.demands.add(f"{path} {getattr(validator, '__name__', 'validator')}()")
        if kind in ("model-fields", "dataclass-args", "typed-dict"):
            self._read_fields(schema, values, path, is_choice)
        elif kind in ("literal", "enum"):
            choices = schema["expected"] if kind == "literal" else schema["members"]
            plain = (getattr(it, "value", it) for it in choices)
            self.accepts |= {f"{path} ={short_hash(repr(it))}" for it in plain if has_ref or it in values}
        elif kind in _CONTAINERS:
            self.accepts.add(f"{path} {kind}")
            self._read_items(schema, [item for it in values for item in _items(it)], path)
        elif kind == "definitions":
            self.read(schema["schema"], values, path)
        elif parts := list(parts_of(schema)):
            if kind == "nullable" and (has_ref or None in values):
                self.accepts.add(f"{path} none")
            for part in parts:
                self.read(part, values, path, is_choice=is_choice or kind in UNIONS)
        else:
            self.accepts.add(f"{path} {kind}")

    def _follow(self, name: str, values: list[Any], path: str, is_choice: bool) -> None:
        if all(map(_is_ref, values)) and name in self._expanded:
            return
        if any(map(_is_ref, values)):
            self._expanded.add(name)
        self.read(self._outline.definitions[name], values, path, is_choice=is_choice)

    def _read_items(self, schema: Schema, items: list[Any], path: str) -> None:
        inner = schema.get("items_schema") or schema.get("values_schema") or {"type": "any"}
        for at, part in enumerate(inner if isinstance(inner, list) else [inner]):
            self.read(part, items, f"{path}/{at}")

    def _read_fields(self, schema: Schema, values: list[Any], path: str, is_choice: bool) -> None:
        """A member of a union need not fit, so it demands no field."""
        records = [it for it in values if type(it) is dict and "$" not in it]
        refs, known = [it for it in values if _is_ref(it)], set[str]()
        for name, field in fields_of(schema).items():
            keys = {name, *_aliases(field.get("validation_alias"))}
            known |= keys
            given = [it[key] for it in records for key in keys & it.keys()]
            self.read(field["schema"], given + refs, f"{path}/{name}")
            if len(keys) > 1 and any(name in it for it in records):  # its name alone may no longer be taken
                self.demands.add(f"{path}/{name} alias")
            if field["schema"]["type"] != "default" and field.get("required", True) and not is_choice:
                if any(keys.isdisjoint(it) for it in records):
                    self.demands.add(f"{path}/{name} {_MISSING}")
                elif refs:
                    self.demands.add(f"{path}/{name} required")
        if not is_choice and schema.get("extra_behavior") != "allow":
            unknown = {key for it in records for key in it} - known
            self.demands |= {f"{path}/{key} {_UNKNOWN}" for key in unknown if key.isidentifier()}


def _aliases(alias: Any) -> list[str]:
    """The keys in an alias, a path or a choice of paths."""
    if isinstance(alias, list):
        return [key for it in alias for key in _aliases(it)]
    return [alias] if isinstance(alias, str) else []
