"""An effect's parameters: binding a call's arguments, storing them, and passing them to the function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sized
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AnyUrl
from pydantic.fields import FieldInfo

from . import defaults, terms
from .call import Call
from .changes import RENAMED, Misfit
from .defaults import EQUAL, EXTRA, LEFT
from .expansion import LONG_TEXT, parts
from .identity import other_kind
from .injection import Injected, recognise
from .outcomes import printable
from .refs import Ref, StandIn, find_in, made_from
from .schemas import errors_in, misfit
from .shapes import ANY, Shape, same, store_unfilled
from .signatures import Function, signature
from .values import (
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

_EMPTY = inspect.Parameter.empty
_NUMBERS = (int, float, Decimal)
_TEXTLESS = frozenset((int, float, bool, type(None)))
_TEXTS = (str, bytes, bytearray, PurePath, AnyUrl)


class Parameters:
    """An effect's arguments, without `call` and what a framework injects. Problems are raised as `ValueError`."""

    def __init__(self, function: Function) -> None:
        self.shapes: dict[str, Shape] = {}
        self.defaults: dict[str, Any] = {}
        self.extra: Shape | None = None
        self.schema: Mapping[str, Any] | None = None  # what `**arguments` must fit
        self.injected: dict[str, Injected] = {}
        self._own: dict[str, Any] = {}  # the stored form of each default that the function gets as itself
        self._added: Callable[[Call], dict[str, Any]] | None = None
        self._not_the_callers: Collection[str] = ()
        self._call: str | None = None
        self._positional: list[str] = []
        self._positional_only: list[str] = []
        self._is_decorated = function.is_decorated
        self._order = list(function.signature.parameters)
        # What a partial binds, such as a client or a tenant, is not journaled and not the caller's to replace.
        self._bound = function.fn.keywords if isinstance(function.fn, functools.partial) else {}
        for name, parameter in signature(function.fn).parameters.items():
            if name not in self._bound:
                self._add(function, name, parameter)

    def _add(self, function: Function, name: str, parameter: inspect.Parameter) -> None:
        hint, default = function.hint(parameter.annotation), parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise TypeError(f"{function.name}: *{name} has no names to journal; take a list instead")
        if parameter.kind is parameter.VAR_KEYWORD:
            self.extra = function.shape(hint)
            return
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self._positional_only.append(name)
        if hint in (Call, Call | None) or (name == "call" and parameter.annotation is _EMPTY):
            self._call = name
            return
        if injected := recognise(hint):
            self.injected[name] = injected
            return
        if isinstance(default, FieldInfo):
            hint = Annotated[hint, default]
        if default is not _EMPTY and not (isinstance(default, FieldInfo) and default.is_required()):
            self.defaults[name] = default
        self.shapes[name] = function.shape(hint)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            self._positional.append(name)

    @property
    def takes_call(self) -> bool:
        return self._call is not None

    def add_at_sending(self, hidden: Collection[str], added: Callable[[Call], dict[str, Any]]) -> None:
        """Pass the function what a contract file adds. `hidden` stop being arguments, and a caller's are ignored."""
        self._added, self._not_the_callers = added, hidden
        self._positional = [name for name in self._positional if name not in hidden]
        for name in hidden:
            self.shapes.pop(name, None)
            self.defaults.pop(name, None)

    def validate(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments with their defaults, for a call that is not journaled."""
        self._check_schema(given)
        valid = {name: self._default(name) for name in self.defaults}
        for name, value in given.items():
            try:
                is_default = value is self.defaults.get(name, _EMPTY)
                valid[name] = value if is_default else self._shape(name).validate(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if missing := [name for name in self.shapes if name not in valid]:
            raise ValueError(f"{missing[0]} is missing")
        return valid

    def _check_schema(self, given: Mapping[str, Any]) -> None:
        if self.schema is not None and (problem := misfit(dict(given), self.schema)):
            raise ValueError(problem)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Name every argument that was given."""
        if len(args) > len(self._positional):
            raise ValueError(f"it takes {len(self._positional)} positional arguments, not {len(args)}")
        given = dict(zip(self._positional, args, strict=False))
        for name, value in kwargs.items():
            if name in self._not_the_callers:
                continue
            if name in given:
                raise ValueError(f"{name} is given twice")
            if name not in self.shapes and not self._may_be_extra(name):
                raise ValueError(f"it has no argument {name!r}; it takes {', '.join(self.shapes) or 'none'}")
            given[name] = value
        for name, value in given.items():
            try:
                if problem := _in_text(value) if type(value) is str else _misplaced(value):
                    raise ValueError(f"{name} holds {problem}")
            except Unstorable as error:
                raise _unstorable(name, error) from None
        return given

    def _may_be_extra(self, name: object) -> bool:
        reserved = name == self._call or name in self._bound or name in self.injected
        return self.extra is not None and not reserved and type(name) is str

    def store(self, given: Mapping[str, Any], unfilled: Collection[str] = ()) -> dict[str, Any]:
        """Validate arguments and return their stored form. Those in `unfilled` hold refs, and are validated later."""
        if self.schema is not None and not unfilled:
            self._check_schema(given)
        stored, encoder = {}, Encoder()
        for name, value in given.items():
            if name not in self.defaults and name in self.shapes and self.shapes[name].keeps(value):
                stored[name] = value
                continue
            if value is self.defaults.get(name, _EMPTY) and not is_plain(value):
                continue
            try:
                if name in unfilled:
                    form = store_unfilled(self._shape(name), value, encoder)
                else:
                    form = self._store(name, value, encoder)
                stored[name] = _marked(form, self._mark_of(name, value))
            except Unstorable as error:
                raise _unstorable(name, error) from None
            except (ValueError, TypeError) as error:
                if value is not self.defaults.get(name, _EMPTY):
                    raise ValueError(f"{name}: {error}") from None
        return stored if self.shapes.keys() <= stored.keys() else self._with_defaults(stored, given, encoder)

    def _with_defaults(self, stored: dict[str, Any], given: Collection[str], encoder: Encoder) -> dict[str, Any]:
        for name in self.shapes:
            if name in stored:
                continue
            if name not in self.defaults:
                raise ValueError(f"{name} is missing")
            try:
                stored[name] = _marked(self._store_default(name, encoder), EQUAL if name in given else LEFT)
            except Exception:
                continue  # a sentinel, or `x: str = None`: the function's own business
        if unstored := {name: True for name in self.shapes if name not in stored}:
            stored |= {name: with_notes(it, {"beside": unstored}) for name, it in stored.items() if _mark(it) == LEFT}
        return stored

    def _mark_of(self, name: str, value: Any) -> str | None:
        if name in self.defaults:
            return EQUAL if defaults.equals_default(value, self.defaults[name], _same_or_equal_number) else None
        return EXTRA if self.shapes and name not in self.shapes else None

    def filled(self, stored: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        """Stored arguments, with `values` for those that held refs. The others stay as they were stored."""
        loaded = self.load(stored, values)
        given = {name: loaded[name] for name in stored if name in loaded and _mark(stored[name]) != LEFT}
        return self.store(given | dict(values)) | {name: it for name, it in stored.items() if name not in values}

    def with_form(self, stored: dict[str, Any], positional: int, given: Collection[str]) -> dict[str, Any]:
        """Note which arguments came by position, and which were left out. Only a decorator can tell the difference."""
        if not self._is_decorated:
            return stored
        form = dict.fromkeys(self._positional[:positional], "by position")
        form |= {name: "no" for name in self._omissible if name not in given}
        return {name: with_notes(it, {"passed": form[name]} if name in form else {}) for name, it in stored.items()}

    def _store(self, name: str, value: Any, encoder: Encoder) -> Any:
        shape = self._shape(name)
        if shape.keeps(value):
            return value
        valid = shape.validate(value)
        return valid if valid is value and is_plain(valid) else shape.store(valid, encoder, argument=True)

    def _store_default(self, name: str, encoder: Encoder) -> Any:
        """A default that is a constant, or an empty container for the function to fill, is passed as itself.

        So `is` still tells that the argument was left out. What the function adds to it is not journaled, or a repeat
        of the call would not be taken for one.
        """
        if name in self._own:
            return self._own[name]
        default, shape = self._default(name), self.shapes[name]
        if is_plain(default) or type(default) is float:
            return self._store(name, default, encoder)
        valid = shape.validate(default)
        stored = Encoder().encode(shape.dump(valid))
        if shape.load(stored) != valid:
            raise ValueError("its plain form stands for another value")
        constant = type(default).__hash__ is not None or (isinstance(default, Sized) and not len(default))
        try:
            stored = shape.store(valid, encoder, argument=True)
        except Unstorable:
            constant = True  # no copy would do
        if constant and default is self.defaults[name] and same(default, valid):
            stored = self._own[name] = with_notes(stored, {"default": True})
        return stored

    def load(
        self, stored: Mapping[str, Any], unfilled: Collection[str] = (), *, exactly: bool = True
    ) -> dict[str, Any]:
        """Raises a `ValueError` rather than drop or change anything, apart from left-out defaults that it lacks."""
        args = {}
        for name, value in stored.items():
            try:
                if name in self.shapes and self.shapes[name].keeps(value):
                    args[name] = value
                elif name in self.shapes or self._takes_extra(name, stored):
                    args[name] = self._load(name, value, name in unfilled, exactly)
            except Misfit as misfit:
                raise _ArgumentMisfit(name, misfit) from None
        for name in self.shapes:
            if name not in args:
                if name not in self.defaults:
                    raise _ArgumentMisfit(name, Misfit("is required here, and was not given"))
                args[name] = self._default(name)
        return args

    def _takes_extra(self, name: str, stored: Mapping[str, Any]) -> bool:
        """Whether an argument that is no parameter goes to `**kwargs`. If it can neither go nor be left out, raises."""
        mark = _mark(stored[name])
        if mark == LEFT:
            known = {*stored, *notes_of(stored[name]).get("beside", ())}
            if not all(self._is_default(new, stored[name]) for new in self.defaults.keys() - known):
                raise Misfit(RENAMED)
            return False
        may_be_renamed = mark != EXTRA and any(it not in stored and self._is_stored(it) for it in self.defaults)
        if self.extra is None or may_be_renamed:
            raise Misfit("is unknown here")
        return True

    def _is_stored(self, name: str) -> bool:
        """Whether a call that this code stores has the argument, even if it was left out."""
        with suppress(Exception):
            self._store_default(name, Encoder())
            return True
        return False

    def misfit(self, stored: Mapping[str, Any]) -> str | None:
        """Why arguments that other code stored cannot be passed unchanged to this function. It quotes no value."""
        unfilled = holding_refs(stored)
        try:
            args = self.load(stored, unfilled)
        except _ArgumentMisfit as error:
            return error.why
        except Exception as error:
            return f"a default cannot be made here ({type(error).__name__})"
        for name in unfilled:
            try:
                if (shape := self._shape(name)) is not ANY:
                    terms.check(notes_of(stored[name]).get("terms"), shape.terms_for(stored[name]))
            except Misfit as misfit:
                return _ArgumentMisfit(name, misfit).why
        if self.schema is not None and not (unfilled or self.shapes):  # a signature may have converted what was checked
            for broken in errors_in(args, self.schema):
                return f"its arguments break the rule {broken.validator!r} of its schema here"
        return None

    def for_names(self, stored: Mapping[str, Any], unfilled: Collection[str] = ()) -> dict[str, Any]:
        """The arguments without their notes, so that equal ones give the same business key and resources."""
        return self.load(stored, unfilled, exactly=False)

    def _load(self, name: str, stored: Any, holds_refs: bool, exactly: bool) -> Any:
        if holds_refs:
            return ANY.load(stored) if exactly else decode(stored)
        if exactly and "default" in notes_of(stored) and self._is_default(name, stored) and name in self._own:
            return self.defaults[name]
        return self._shape(name).load(stored, exactly=exactly)

    def _is_default(self, name: str, stored: Any) -> bool:
        """Whether a stored default is still this function's."""
        with suppress(Exception):
            ours = None if self.defaults[name] is None else self._store_default(name, Encoder())
            is_equal = canonical(without_notes(ours)) == canonical(without_notes(stored))
            return is_equal and not other_kind(notes_of(ours), notes_of(stored))
        return False

    def apply(self, fn: Callable[..., Any], call: Call) -> Any:
        if not (self._positional_only or self.injected or self._is_decorated or self._added):
            return fn(**call.args, **{self._call: call}) if self._call else fn(**call.args)
        kwargs = {**call.args, self._call: call} if self._call else dict(call.args)
        added = self._added(call) if self._added else {}
        kwargs.update(call._injected or {}, **added)
        form = {name: notes_of(it).get("passed") for name, it in (call._stored or {}).items()}
        leading = [name for name in self._order if name in kwargs]
        while leading and not (leading[-1] in self._positional_only or form.get(leading[-1]) == "by position"):
            leading.pop()
        args = [kwargs.pop(name) for name in leading]
        if self._is_decorated and call._stored is not None:
            for name in self._omissible:
                is_left_out = name not in call._stored or (
                    form[name] == "no" and self._is_default(name, call._stored[name])
                )
                if is_left_out and name not in added:
                    kwargs.pop(name, None)
        return fn(*args, **kwargs)

    @functools.cached_property
    def _omissible(self) -> list[str]:
        """The arguments that the function can do without. A `Field(...)` default is ours to fill in."""
        return [name for name, default in self.defaults.items() if not isinstance(default, FieldInfo)]

    def _default(self, name: str) -> Any:
        default = self.defaults[name]
        return default.get_default(call_default_factory=True) if isinstance(default, FieldInfo) else default

    def _shape(self, name: str) -> Shape:
        shape = self.shapes.get(name, self.extra)
        if shape is None:
            raise ValueError(f"it has no argument {name!r}")
        return shape


class _ArgumentMisfit(ValueError):
    def __init__(self, name: str, misfit: Misfit) -> None:
        self.why = misfit.about(f"the argument {printable(name[:80])}")
        super().__init__(self.why if str(misfit) == misfit.about("it") else f"{name}: {misfit}")


def holding_refs(stored: Mapping[str, Any]) -> list[str]:
    """The names of the stored arguments that hold a ref."""
    return [name for name, value in stored.items() if not is_plain(value) and find_in(decode(value), (Ref,))]


def _mark(stored: Any) -> str | None:
    return defaults.own(notes_of(stored).get("defaults"))


def _marked(stored: Any, mark: str | None) -> Any:
    if mark is None:
        return stored
    return with_notes(stored, {"defaults": defaults.with_own(notes_of(stored).get("defaults"), mark)})


def _same_or_equal_number(value: Any, default: Any) -> bool:
    return bool(value == default) if type(value) in _NUMBERS and type(default) in _NUMBERS else same(value, default)


def _unstorable(name: str, error: Unstorable) -> ValueError:
    return ValueError(f"{name} cannot be journaled: {error}")


def _in_text(text: str | bytes | bytearray | PurePath | AnyUrl) -> str | None:
    if source := made_from(text if isinstance(text, (str, bytes, bytearray)) else str(text)):
        return (
            f"the text of {source}, in place of its value. Format the operation's .value, or pass the"
            " operation or its ref() itself as an argument"
        )
    return None


def _misplaced(value: Any) -> str | None:
    """Describes an operation or a ref that would be sent as itself or as its text, and the cure.

    One is filled in only where it is the argument, or an item of the lists, tuples and dicts that it is made of.
    This is the first walk over an argument, so it also raises `TooLarge` for one that expands.
    """
    if type(value) in _TEXTLESS:
        return None
    stack: list[tuple[Any, str | None]] = [(value, None)]
    seen: dict[tuple[int, bool], Any] = {}  # it keeps each part alive, so that no id is used again
    measured = False
    while stack:
        item, within = stack.pop()
        kind = type(item)
        if kind in _TEXTLESS:
            continue
        if kind is not str or len(item) >= LONG_TEXT:
            if (id(item), within is None) in seen:
                if not measured:
                    refuse_expansion(value)
                measured = True
                continue
            seen[id(item), within is None] = item
        if isinstance(item, _TEXTS):
            if problem := _in_text(item):
                return problem
        elif isinstance(item, (StandIn, Ref)):
            if within:
                return (
                    f"an operation or a ref in {within}, where it cannot be filled in. Use the operation's .value, or"
                    " pass the ref itself in a plain list, tuple or dict"
                )
        else:
            within = within or (None if kind in (list, tuple, dict) else f"a {kind.__name__}")
            stack += [(part, within) for part in parts(item) if type(part) not in _TEXTLESS]
            if kind is dict or isinstance(item, Mapping):
                stack += [(key, within or "a dict's key") for key in item]
    return None
