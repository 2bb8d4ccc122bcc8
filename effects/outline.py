"""What an annotation is made of, read from pydantic's core schema, so that two versions of it can be compared."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

Schema = Mapping[str, Any]

RECORDS = ("model", "dataclass")
UNIONS = ("union", "tagged-union")
_SCALARS = {"str": str, "int": int, "float": float, "bool": bool, "none": type(None)}
_PLACE = re.compile(r'0x[0-9a-f]+|:\d{6,}|, file ".*?", line \d+')  # where an object is, in memory or on disk
_NOT_PARTS = frozenset(
    [
        "computed_fields",
        "config",
        "custom_error_context",
        "default",
        "expected",
        "function",
        "json_schema_input_schema",
        "members",
        "metadata",
        "serialization",
    ]
)


def short_hash(text: str) -> int:
    """A number, since text in a stored value may be taken for an id."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:6])


def fields_of(schema: Schema) -> dict[str, Schema]:
    fields = {} if schema.get("type") == "dataclass" else schema.get("fields", {})  # that one has only their names
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def validator_of(schema: Schema) -> Any:
    return schema["function"]["function"] if str(schema.get("type")).startswith("function-") else None


def parts_of(schema: Schema) -> Iterator[Schema]:
    """The schemas directly within one."""
    for key, part in schema.items():
        if key in _NOT_PARTS:
            continue
        if key in ("fields", "choices") and isinstance(part, dict):
            part = list(part.values())
        for it in part if isinstance(part, list) else [part]:
            inner = it[0] if isinstance(it, tuple) and it else it  # a union's member can have a label
            if isinstance(inner, dict):
                yield inner


def unchecked_scalars(schema: Schema) -> frozenset[type]:
    """The scalar types whose every value a schema takes as it is, with no constraint, conversion or serializer."""
    kind, options = schema["type"], schema.keys() - {"type", "metadata"}
    if not options and (kind == "any" or kind in _SCALARS):
        return frozenset(_SCALARS.values() if kind == "any" else [_SCALARS[kind]])
    if kind == "nullable" and options == {"schema"}:
        inner = unchecked_scalars(schema["schema"])
        return inner and inner | {type(None)}
    if kind == "default" and options <= {"schema", "default"}:
        return unchecked_scalars(schema["schema"])
    if kind == "union" and options == {"choices"}:
        members = [unchecked_scalars(it) for it in parts_of(schema)]
        if all(len(it) == 1 for it in members):  # any other member might claim the value first
            return frozenset().union(*members)
    return frozenset()


def unchecked_items(schema: Schema) -> dict[type, frozenset[type]]:
    """For a list, and for a dict with text keys: the `unchecked_scalars` of its items, if that is all that is asked."""
    kind, options = schema["type"], schema.keys() - {"type", "metadata"}
    if kind == "any" and not options:
        return dict.fromkeys((list, dict), unchecked_scalars(schema))
    if kind in ("nullable", "default") and options <= {"schema", "default"}:
        return unchecked_items(schema["schema"])
    if kind == "list" and options == {"items_schema"}:
        return {list: unchecked_scalars(schema["items_schema"])}
    if (
        kind == "dict"
        and options == {"keys_schema", "values_schema"}
        and str in unchecked_scalars(schema["keys_schema"])
    ):
        return {dict: unchecked_scalars(schema["values_schema"])}
    return {}


class Outline:
    def __init__(self, schema: Schema) -> None:
        self.schema, self._all = schema, [schema]
        for part in self._all:
            self._all.extend(parts_of(part))
        self.definitions = {part["ref"]: part for part in self._all if "ref" in part}
        self.classes: frozenset[type] = frozenset(part["cls"] for part in self._of(*RECORDS))
        self.fields = frozenset(name for part in self._all for name in fields_of(part))
        self._validators = list(filter(None, map(validator_of, self._all)))
        serializers = (part.get("serialization", {}).get("function") for part in self._all)
        self._serializers = [it for it in serializers if it and not _is_pydantics(it)]

    def _of(self, *types: str) -> Iterator[Schema]:
        return (part for part in self._all if part.get("type") in types)

    @property
    def has_serializers(self) -> bool:
        return bool(self._serializers)

    @cached_property
    def runs_code(self) -> bool:
        """Whether the application's code has a hand in loading a value."""
        return bool(self._validators) or any(it.get("post_init") or it.get("custom_init") for it in self._all)

    @cached_property
    def members(self) -> frozenset[str]:
        """The names of the models and dataclasses that a union chooses between."""
        found, seen, stack = set(), set(), list(self._of(*UNIONS))
        while stack:
            part = stack.pop()
            part = self.definitions.get(part.get("schema_ref"), part)
            if part.get("type") in RECORDS:
                found.add(part["cls"].__name__)
            elif id(part) not in seen:
                seen.add(id(part))
                stack += parts_of(part)
        return frozenset(found)

    @cached_property
    def version(self) -> int:
        """The same in any process that has the same annotation, validators and serializers."""
        bodies = (getattr(it, "__code__", None) for it in (*self._validators, *self._serializers))
        code = [(it.co_code, it.co_names, it.co_consts) for it in bodies if it]
        return short_hash(_PLACE.sub("", repr([self.schema, code])))


def _is_pydantics(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] == "pydantic"
