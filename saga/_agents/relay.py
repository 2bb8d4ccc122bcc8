"""What an application puts between its model and its tools, and so what the model may be told of a call.

It may add arguments that the model must not learn, and filter results. A call's record says both, so that they hold in
any process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from .._receipt import entry_of
from .._rules.state import Op, SagaState
from .arguments import Arguments

Filters = Mapping[str, Callable[[str], str | None]]
"""By name. Each gives what a model may read of a tool's words, or None if it cannot say."""

filters: ContextVar[Filters | None] = ContextVar("saga.filters", default=None)
"""Those of the agent that is calling, or is being told."""


class Relayed(dict[str, Any]):
    """The arguments that reached a tool. `asked` are those that the call has in the model's history."""

    def __init__(self, arguments: Mapping[str, Any], asked: Arguments, filters: Iterable[str] = ()) -> None:
        super().__init__(arguments)
        self.asked, self.filters = asked, sorted(filters)


def arguments_for_model(saga: SagaState, op: Op) -> dict[str, Any]:
    return {name: value for name, value in entry_of(saga, op).args.items() if name not in op.added}


def filtered(words: str, *ops: Op) -> str | None:
    """What the model may read of these calls' words. None if a filter on them cannot be applied."""
    ours = filters.get() or {}
    for op in ops:
        if op.filters and not ours.keys() >= set(op.filters):
            return None
    for apply in ours.values():
        if (passed := apply(words)) is None:
            return None
        words = passed
    return words
