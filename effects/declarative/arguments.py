"""The arguments of a call that a contract makes, when an expression comes out null.

Leaving one out changes what a call means: an undo would lose its filter, or restore nothing. So that is done only where
it is safe, and otherwise the call is not sent.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from . import templates
from .templates import Lookup, Unmapped

Json = dict[str, Any]

_FROM_A_REPLY = {("result",), ("before",)}
_LEFT_OUT = object()


def declared(tool: Json) -> Collection[str]:
    """The names that a tool's reply can have. One of them that a reply lacks is null, and not a mistake."""
    names: Collection[str] = (tool.get("outputSchema") or {}).get("properties") or ()
    return names


class Filler:
    """`fields` has the declared names of `result`, `before` or `reply`.

    `untouched` is for an undo: the arguments of its write that were not sent, and so need no restoring.
    """

    def __init__(
        self, scope: Json, fields: Mapping[str, Collection[str]], untouched: Collection[str] = frozenset()
    ) -> None:
        self._scope, self._fields, self._untouched = scope, fields, untouched

    def arguments(self, table: Json, *, sparse: bool = False) -> Json:
        """`sparse` leaves out the nulls that restore nothing, for a tool that takes none. Raises `Unmapped`."""
        own = (it for it in _leaves(table) if templates.reads(it) & {("result",), ("key",)})
        names_the_call = any(self._lookup(it).value not in (None, []) for it in own)

        def fill(template: Any, name: str) -> Any:
            if isinstance(template, dict):
                filled = {key: fill(item, key) for key, item in template.items()}
                return {key: value for key, value in filled.items() if value is not _LEFT_OUT}
            if isinstance(template, list):
                return [None if (value := fill(item, "")) is _LEFT_OUT else value for item in template]
            found, roots = self._lookup(template), templates.reads(template) & _FROM_A_REPLY
            if found.optional or not roots:
                return _LEFT_OUT if found.value is None else found.value
            is_untouched = name in self._untouched and roots == {("before",)}
            if found.missing is not None:
                if is_untouched and found.missing == name:
                    return _LEFT_OUT
                raise _no_value(template, name, f"there is no {found.missing}")
            if found.value is not None:
                return found.value
            if ("result",) not in roots:
                return _LEFT_OUT if sparse and is_untouched else None
            if names_the_call:
                return _LEFT_OUT
            raise _no_value(template, name, "it is null")  # many tools take a null filter for no filter

        filled: Json = fill(table, "")
        return filled

    def snapshot(self, keep: Any) -> Any:
        """A null in the reply is kept. What the reply lacks is not, so that an undo can tell the two apart."""
        if not isinstance(keep, dict) or self._scope["reply"] is None:
            return templates.render(keep, self._scope)
        kept = {}
        for name, template in keep.items():
            if isinstance(template, dict):
                kept[name] = self.snapshot(template)
            elif (found := self._lookup(template)).value is not None or not (found.missing or found.optional):
                kept[name] = found.value
        return kept

    def _lookup(self, template: Any) -> Lookup:
        return templates.lookup(template, self._scope, self._fields)


def _leaves(template: Any) -> Iterator[Any]:
    if isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _leaves(item)
    else:
        yield template


def _no_value(template: str, name: str, why: str) -> Unmapped:
    source = template.strip()[2:-2].strip()
    return Unmapped(
        f"{source} has no value{name and f' for {name}'}, as {why}. Correct the contract, or if the call is right"
        f" without it, write {{{{ optional({source}) }}}}"
    )
