"""Parameters that an agent framework fills in. They are not arguments: no model sees them, and no journal has them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from .call import Call
from .outcomes import Denied

# Known by name, so that a contract reads the same whether or not an adapter was imported first.
_KINDS = {
    "langgraph": ("ToolRuntime", "InjectedState", "InjectedStore"),
    "langchain_core": ("RunnableConfig", "InjectedToolCallId", "InjectedToolArg", "BaseRunManager"),
    "pydantic_ai": ("RunContext",),
    "agents": ("RunContextWrapper",),
}


class Injected(NamedTuple):
    kind: str
    """The name of the framework's class."""
    marker: Any
    """The part of the annotation that is that class, or an instance of it."""


Supplier = Callable[[str, Call, Mapping[str, Injected]], dict[str, Any] | None]
supplier: ContextVar[Supplier | None] = ContextVar("saga.supplier", default=None)


def recognise(hint: Any) -> Injected | None:
    origin = get_origin(hint)
    if origin in (Annotated, Union, UnionType):
        return next(filter(None, map(recognise, reversed(get_args(hint)))), None)
    marker = origin or hint
    for base in (marker if isinstance(marker, type) else type(marker)).__mro__:
        if base.__name__ in _KINDS.get(base.__module__.partition(".")[0], ()):
            return Injected(base.__name__, marker)
    return None


def supply(effect: str, call: Call, wanted: Mapping[str, Injected]) -> dict[str, Any]:
    """Their values, from the agent's run in which the call is being sent."""
    source = supplier.get()
    values = source(effect, call, wanted) if source else None
    if values is None:
        raise Denied(
            f"{effect} takes {', '.join(wanted)} from its agent's run, and is outside that run here, so it was not"
            " sent. For a worker to send it, have it read call.deps instead"
        )
    return values
