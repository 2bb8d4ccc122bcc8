"""A contract: everything that was declared about an effect."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from . import refusals
from .durations import Duration, seconds
from .names import Name
from .parameters import Parameters
from .signatures import Function

DEFAULT_WAIT = 30.0
SAFE_SHARE = 0.9  # of a key's life: the rest allows for the request's travel and the provider's clock


@dataclass(frozen=True, init=False)
class Retry:
    """How often, and how far apart, an outside call is tried. Delays double, with jitter.

    Without `attempts`: 5 for a call run at once, and 25 for a release, an undo or a confirm.
    """

    attempts: int | None
    backoff: float
    max_backoff: float

    def __init__(self, attempts: int | None = None, backoff: Duration = 0.1, max_backoff: Duration = 300) -> None:
        if attempts is not None and (type(attempts) is not int or attempts < 1):
            raise ValueError(f"attempts must be a whole number, 1 or more, not {attempts!r}")
        object.__setattr__(self, "attempts", attempts)
        object.__setattr__(self, "backoff", seconds(backoff, "backoff"))
        object.__setattr__(self, "max_backoff", seconds(max_backoff, "max_backoff"))


def is_method(function: Function) -> bool:
    """Whether it was defined in a class, and still lacks its instance."""
    owner = getattr(function.fn, "__qualname__", "").rpartition(".")[0]
    in_a_class = bool(owner) and not owner.endswith("<locals>")
    return in_a_class and next(iter(function.signature.parameters), None) in ("self", "cls")


@dataclass(frozen=True)
class Probe:
    function: Function
    settles_within: float | None
    every: float | None
    give_up_after: float | None
    needs_handle: bool = False  # it can only poll what `Pending` named, and knows nothing of a lost request
    made_of: tuple[Function, ...] = ()  # the read and the condition that `probe_by` was given


class Action:
    """One kind of outside call: the effect itself, its undo, or its confirm."""

    sensitive = False  # its result is masked in views
    recorded = True  # its result is journaled
    envelope: Callable[[Any], Any] | None = None  # gives the model's part of its result, as in `envelopes.py`

    def __init__(
        self,
        function: Function,
        *,
        idempotent: bool | Duration = False,
        timeout: Duration | None = None,
        wait: Duration = DEFAULT_WAIT,
        retry: Retry | None = None,
        classify: Callable[[Any], Any] | None = None,
        refuses: refusals.Refuses = None,
    ) -> None:
        if not isinstance(retry, Retry | None):
            raise TypeError(f"retry must be a Retry, such as Retry(attempts=3), not {retry!r}")
        if classify is not None and Function(classify).is_async is not False:
            raise TypeError("classify only looks at a reply, so it must be a plain function, not an async one")
        self.function = function
        self.key_life = (
            (math.inf if idempotent else 0.0) if type(idempotent) is bool else seconds(idempotent, "idempotent")
        )
        self.timeout = None if timeout is None else seconds(timeout, "timeout", positive=True)
        self.wait = seconds(wait, "wait")
        self.retry = retry or Retry()
        self.classify = classify
        self.refuses = refusals.parse(refuses)
        self.probe: Probe | None = None

    @property
    def can_resend(self) -> bool:
        """Whether its key outlives an attempt that times out, and the next one."""
        return 2 * (self.timeout or 0.0) < self.key_life * SAFE_SHARE


@dataclass(eq=False)
class Contract:
    name: str
    do: Action
    read_only: bool
    open_world: bool
    stageable: bool | None
    verify: bool
    transactional: bool
    key: tuple[Name, ...]
    writes: tuple[Name, ...]
    reads: tuple[Name, ...]
    commutes: str | None
    approval: Function | bool = False
    labels: tuple[str, ...] = ()
    isolated: bool = False
    title: Name | None = None
    sensitive: tuple[str, ...] | bool = False  # the names of arguments, and `result`; or all
    undo: Action | None = None
    confirm: Action | None = None
    expires_in: float | None = None
    snapshot: Function | None = None
    preview: Function | None = None
    input_schema: dict[str, Any] | None = None  # for a tool whose arguments no signature describes
    description: str = ""  # for a model, in place of the docstring
    mutex: bool = False  # what it writes only keeps other calls from running beside it
    destination: dict[str, Any] | None = None  # which service it reaches. Each call keeps that of its first process
    is_a_frameworks: bool = False  # its function is that of a framework's tool
    registered: bool = field(default=False, repr=False)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.do.function)

    @cached_property
    def writes_known(self) -> list[Name]:
        """The resources that can be named before the call."""
        return [name for name in self.writes if name not in self.writes_new]

    @cached_property
    def writes_new(self) -> list[Name]:
        return [name for name in self.writes if name.needs_result(self.parameters.shapes)]

    @cached_property
    def subject(self) -> list[str]:
        """The arguments that say what a call is about: those that name its resources or its key, or else the first."""
        arguments = [*self.parameters.shapes, *(self.input_schema or {}).get("properties", ())]
        required = (self.input_schema or {}).get("required") or arguments
        named = [it for it in arguments if any(name.uses([it]) for name in (*self.writes, *self.key))]
        return named or [it for it in arguments if it in required][:1]

    @property
    def irreversible(self) -> bool:
        return not self.read_only and (self.undo is None or self.open_world)

    @property
    def waits_for_commit(self) -> bool:
        return self.irreversible if self.stageable is None else self.stageable

    @property
    def traits(self) -> str:
        """The facts that are journaled with each operation, so that a receipt needs no code."""
        return (
            "r" * self.read_only
            + "u" * (self.undo is not None)
            + "o" * self.open_world
            + "h" * (self.confirm is not None)
        )

    def is_sensitive(self, name: str) -> bool:
        return self.sensitive if isinstance(self.sensitive, bool) else name in self.sensitive

    def action(self, kind: str) -> Action | None:
        return self.do if kind == "do" else self.undo if kind == "undo" else self.confirm

    def check(self) -> None:
        if problems := self.problems():
            raise ValueError(f"effect {self.name!r}: {problems}")

    def problems(self) -> str:
        """How it contradicts itself, if it does. Raises if its annotations cannot be read."""
        if is_method(self.do.function):
            return "it is a method, so register it from its instance: effects=[instance.method]"
        actions = [action for action in (self.do, self.undo, self.confirm) if action]
        probes = [action.probe.function for action in actions if action.probe]
        for function in (*(a.function for a in actions), *probes, self.snapshot, self.preview):
            if function:
                _ = function.result
        changes = self.undo or self.confirm or self.snapshot or self.writes or self.key or self.commutes
        contradictions = {
            "verify needs a probe to check the reply against; attach one": self.verify and not self.do.probe,
            "a snapshot restores old state, which would erase the writers it commutes with; drop one of the two": (
                self.commutes and self.snapshot
            ),
            "read_only cannot go with an undo, confirm, snapshot, writes, key, commutes, open_world or staging": (
                self.read_only and (changes or self.open_world or self.stageable)
            ),
            "approval makes a call wait for the commit, so it cannot go with read_only or stageable=False": (
                self.approval and (self.read_only or self.stageable is False)
            ),
            "transactional SQL is settled by its transaction, so it takes no probe, verify, timeout or open_world": (
                self.transactional and (probes or self.open_world or any(action.timeout for action in actions))
            ),
            "record=False is for a read_only effect: the result of a write is the evidence that it happened": (
                not (self.do.recorded or self.read_only)
            ),
        }
        problems = [text for text, found in contradictions.items() if found]
        if self.parameters.extra is None:
            markable = [*self.parameters.shapes, "result"]
            for unknown in () if isinstance(self.sensitive, bool) else sorted({*self.sensitive} - {*markable}):
                problems.append(f"sensitive names {unknown!r}, which is not one of {', '.join(markable)}")
            titles = (self.title,) if self.title else ()
            for option, names in (("key", self.key), ("reads", self.reads), ("writes", self.writes), ("title", titles)):
                known = {*self.parameters.shapes, *(["result"] if option == "writes" else [])}
                for unknown in sorted({used for name in names for used in name.fields} - known):
                    problems.append(f"{option} uses {unknown!r}, which is not one of {', '.join(sorted(known))}")
        return "; ".join(problems)
