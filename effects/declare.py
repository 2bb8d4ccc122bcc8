"""The `@effect` decorator, and the functions that can be attached to an effect."""

# An async function also fits the sync overloads; their order decides.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from . import declared, methods, names, probe_by
from .call import Call
from .contract import Action, Contract, Probe, Retry, is_method
from .durations import Duration, seconds
from .operation import Operation, Runner, current
from .outcomes import NoSaga, Partial, Pending, no_saga
from .refusals import Refuses
from .signatures import Function

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class ActionOptions(TypedDict, total=False):
    idempotent: bool | Duration
    timeout: Duration | None
    wait: Duration
    retry: Retry | None
    classify: Callable[[Any], Any] | None
    refuses: Refuses


class EffectOptions(ActionOptions, total=False):
    name: str
    title: str | Callable[..., str] | None
    read_only: bool
    open_world: bool
    stageable: bool | None
    key: str | Callable[..., str | None] | None
    writes: names.NameSpec | None
    reads: names.NameSpec | None
    commutes: str | None
    isolated: bool
    verify: bool
    transactional: bool
    approval: bool | Callable[[Call], Any]
    labels: str | Iterable[str]
    sensitive: bool | str | Iterable[str]
    record: bool


def _function(fn: Callable[..., Any]) -> Function:
    """Wrap `fn` with the local names of the code that declares it, which string annotations may use."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return Function(fn, dict(frame.f_locals) if frame and frame.f_locals is not frame.f_globals else None)


def _optional(value: Duration | None, name: str) -> float | None:
    return None if value is None else seconds(value, name)


def _approval(rule: bool | Callable[..., Any] | None) -> Function | bool:
    if isinstance(rule, bool | None):
        return bool(rule)
    if not (callable(rule) and (predicate := Function(rule)).takes(1)):
        raise TypeError(
            'approval must be True or a function of the call, such as lambda call: call.args["cents"] > 100'
        )
    return predicate


class _Probed:
    """An outside call that can be given a probe."""

    def __init__(self, contract: Contract, action: Action) -> None:
        self._contract = contract
        self._action = action
        functools.update_wrapper(self, action.function.fn, updated=())  # type: ignore[arg-type]

    def _attach(self, owner: object, slot: str, fn: Callable[..., Any], *arities: int) -> Function:
        where = f"effect {self._contract.name!r}"
        if self._contract.registered:
            raise ValueError(f"{where} is already registered; attach its {slot} before making the Coordinator")
        if getattr(owner, slot) is not None:
            raise ValueError(f"{where} already has its {slot}")
        function = _function(fn)
        if not any(function.takes(count + is_method(function)) for count in arities):
            raise TypeError(f"{where}: its {slot} must take {'(call, result)' if 2 in arities else '(call)'}")
        return function

    @overload
    def probe(self, fn: F, /) -> F: ...
    @overload
    def probe(
        self,
        /,
        *,
        settles_within: Duration | None = None,
        every: Duration | None = None,
        give_up_after: Duration | None = None,
    ) -> Callable[[F], F]: ...
    def probe(
        self,
        fn: Any = None,
        /,
        *,
        settles_within: Duration | None = None,
        every: Duration | None = None,
        give_up_after: Duration | None = None,
    ) -> Any:
        """Attach `(call)`, which asks the system of record what happened.

        `settles_within` is how long after an attempt ends its effect can still appear. Without it, `Absent()`
        never counts.
        """

        def attach(fn: F) -> F:
            self._action.probe = Probe(
                self._attach(self._action, "probe", fn, 1),
                _optional(settles_within, "settles_within"),
                _optional(every, "every"),
                _optional(give_up_after, "give_up_after"),
            )
            return fn

        return attach if fn is None else attach(fn)

    def probe_by(
        self,
        read: Callable[..., Any],
        /,
        *,
        done: Callable[[Any, Call], Any],
        settles_within: Duration | None = None,
        every: Duration | None = None,
        give_up_after: Duration | None = None,
    ) -> None:
        """Probe with a read, whose arguments are the effect's, by name. `done(value, call)` says if it has happened."""
        if isinstance(read, Effect) and not read._contract.read_only:
            raise TypeError(
                f"effect {self._contract.name!r}: a probe changes nothing, so declare {read.name} read_only"
            )
        parts = _function(read.fn if isinstance(read, Effect) else read), _function(done)
        try:
            envelope = read._contract.do.envelope if isinstance(read, Effect) else None
            fn = probe_by.probe(*parts, self._contract.do.function, envelope)
        except TypeError as error:
            raise TypeError(f"effect {self._contract.name!r}: {error}") from None
        self.probe(settles_within=settles_within, every=every, give_up_after=give_up_after)(fn)
        assert self._action.probe
        self._action.probe = dataclasses.replace(self._action.probe, made_of=parts)


class Attached(_Probed, Generic[P, T]):
    """An undo or a confirm. Calling it calls the plain function."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._action.function.fn(*args, **kwargs)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._action.function
        return MethodType(function.fn, instance) if instance is not None and is_method(function) else self


class _Attach(Protocol):
    def __call__(self, fn: Callable[P, T], /) -> Attached[P, T]: ...


class Effect(_Probed, Generic[P, T]):
    """A tool with a contract. Made by `@effect`."""

    def __init__(self, contract: Contract) -> None:
        super().__init__(contract, contract.do)
        self.name = contract.name
        self.fn = contract.do.function.fn

    def __repr__(self) -> str:
        return f"<effect {self.name}>"

    def __eq__(self, other: object) -> bool:
        """An operation's `effect` is a name, and a check that says `op.effect == pay` must not pass everything."""
        return other is self or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def _of(self, instance: object) -> Any:
        """A method's effect for one instance."""
        if instance is None or not is_method(self._action.function):
            return self
        if not hasattr(instance, "__dict__") or isinstance(instance, type):
            raise TypeError(
                f"{self.name} is a class method, or its class has __slots__. Declare effect(instance.method) instead"
            )
        return methods.kept_on(
            instance,
            f"_effect {self.name}",
            lambda: type(self)(methods.bound(self._contract, instance)),
            lambda it: it.fn,
        )

    def _runner(self) -> Runner:
        runner = current.get()
        if runner is None:
            raise NoSaga(no_saga(self.name))
        return runner

    def _follow_up(self, slot: str, fn: Any, options: ActionOptions, expires_in: float | None = None) -> Any:
        def attach(fn: Callable[..., Any]) -> Attached[..., Any]:
            action = Action(self._attach(self._contract, slot, fn, 2, 1), **options)
            setattr(self._contract, slot, action)
            if expires_in is not None:
                self._contract.expires_in = expires_in
            return Attached(self._contract, action)

        return attach if fn is None else attach(fn)

    def _reader(self, slot: str, fn: Any) -> Any:
        def attach(fn: F) -> F:
            setattr(self._contract, slot, self._attach(self._contract, slot, fn, 1))
            return fn

        return attach if fn is None else attach(fn)

    @overload
    def compensate(self, fn: Callable[..., Any], /) -> Attached[..., Any]: ...
    @overload
    def compensate(self, /, **options: Unpack[ActionOptions]) -> _Attach: ...
    def compensate(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Attach the undo, `(call, result)`."""
        return self._follow_up("undo", fn, options)

    @overload
    def confirm(self, fn: Callable[..., Any], /) -> Attached[..., Any]: ...
    @overload
    def confirm(self, /, *, expires_in: Duration | None = None, **options: Unpack[ActionOptions]) -> _Attach: ...
    def confirm(
        self, fn: Any = None, /, *, expires_in: Duration | None = None, **options: Unpack[ActionOptions]
    ) -> Any:
        """Make this effect a hold: it reserves, and `(call, result)` makes it final at commit."""
        return self._follow_up("confirm", fn, options, _optional(expires_in, "expires_in"))

    @overload
    def snapshot(self, fn: F, /) -> F: ...
    @overload
    def snapshot(self, /) -> Callable[[F], F]: ...
    def snapshot(self, fn: Any = None, /) -> Any:
        """Attach `(call)`, which reads the old state. The undo gets it as `call.before`."""
        return self._reader("snapshot", fn)

    @overload
    def preview(self, fn: F, /) -> F: ...
    @overload
    def preview(self, /) -> Callable[[F], F]: ...
    def preview(self, fn: Any = None, /) -> Any:
        """Attach `(call)`, a quote or dry run made at staging. Raising `Rejected` fails the call."""
        return self._reader("preview", fn)


class SyncEffect(Effect[P, T]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        return self._runner().call(self, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> SyncEffect[..., T]:
        return self._of(instance)  # type: ignore[no-any-return]


class AsyncEffect(Effect[P, T]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, Operation[T]]:
        return self._runner().acall(self, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> AsyncEffect[..., T]:
        return self._of(instance)  # type: ignore[no-any-return]


class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Call, P], Coroutine[Any, Any, T | Pending | Partial[T]]], /
    ) -> AsyncEffect[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, T | Pending | Partial[T]]], /) -> AsyncEffect[P, T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Call, P], T | Pending | Partial[T]], /) -> SyncEffect[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, T | Pending | Partial[T]], /) -> SyncEffect[P, T]: ...


@overload
def effect(
    fn: Callable[Concatenate[Call, P], Coroutine[Any, Any, T | Pending | Partial[T]]],
    /,
    **options: Unpack[EffectOptions],
) -> AsyncEffect[P, T]: ...
@overload
def effect(
    fn: Callable[P, Coroutine[Any, Any, T | Pending | Partial[T]]], /, **options: Unpack[EffectOptions]
) -> AsyncEffect[P, T]: ...
@overload
def effect(
    fn: Callable[Concatenate[Call, P], T | Pending | Partial[T]], /, **options: Unpack[EffectOptions]
) -> SyncEffect[P, T]: ...
@overload
def effect(fn: Callable[P, T | Pending | Partial[T]], /, **options: Unpack[EffectOptions]) -> SyncEffect[P, T]: ...
@overload
def effect(**options: Unpack[EffectOptions]) -> _Decorator: ...
def effect(fn: Any = None, /, **options: Unpack[EffectOptions]) -> Any:
    """Declare a tool as an effect. Works bare, with options, or as `effect(existing_tool, ...)`."""
    if unknown := sorted(options.keys() - EffectOptions.__annotations__.keys()):
        raise TypeError(f"@effect has no option {unknown[0]!r}; it has {', '.join(EffectOptions.__annotations__)}")
    for flag in ("read_only", "open_world", "stageable", "isolated", "verify", "transactional", "record"):
        if not isinstance(options.get(flag), bool | None):
            raise TypeError(f"{flag} must be True or False, not {options.get(flag)!r}")
    if not isinstance(options.get("commutes"), str | None):
        raise TypeError('commutes names a group, such as commutes="increments"')

    def declare(fn: Callable[..., Any]) -> Effect[..., Any]:
        function = _function(fn)
        name = options.get("name", function.name)
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 200):
            raise ValueError(f"an effect's name must be 1 to 200 printable characters, not {name!r}")
        terms: dict[str, Any] = {k: v for k, v in options.items() if k in ActionOptions.__annotations__}
        sensitive = options.get("sensitive", False)
        contract = Contract(
            name,
            Action(function, **terms),
            read_only=bool(options.get("read_only")),
            open_world=bool(options.get("open_world")),
            stageable=options.get("stageable"),
            verify=bool(options.get("verify")),
            transactional=bool(options.get("transactional")),
            key=names.parse(options.get("key"), "key"),
            writes=names.parse(options.get("writes"), "writes"),
            reads=names.parse(options.get("reads"), "reads"),
            commutes=options.get("commutes"),
            title=next(iter(names.parse(options.get("title"), "title")), None),
            isolated=bool(options.get("isolated")),
            approval=_approval(options.get("approval")),
            labels=names.literal(options.get("labels"), "labels"),
            sensitive=sensitive if isinstance(sensitive, bool) else names.literal(sensitive, "sensitive"),
        )
        contract.do.recorded = options.get("record") is not False
        contract.do.sensitive = contract.is_sensitive("result") or not contract.do.recorded
        declared.note(contract)
        return SyncEffect(contract) if function.is_async is False else AsyncEffect(contract)

    return declare if fn is None else declare(fn)
