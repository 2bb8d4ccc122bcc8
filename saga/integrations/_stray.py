"""Calls of declared tools that no adapter has routed, as in a sub-agent that was built without one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from uuid import uuid4

from .._agents import nesting
from .._agents.arguments import Arguments
from .._agents.turn import Supply, TurnState
from .._engine.core.steps import Procedure
from .._internal import contract_of, drivers_of, turn_under_way
from ..effects import declared, injection
from ..effects.declare import Effect
from ..effects.declared import Guarded
from ..effects.outcomes import NoSaga
from ._run import STOPPED, Reply, call_in, check_same, setting, unregistered, waiting

T = TypeVar("T")
Tool = Effect[..., Any] | Callable[..., Any]


def stray(
    tool: Tool, arguments: Arguments, call_id: str | None, supply: Supply | None = None
) -> Procedure[Reply] | None:
    """The call, as one of the turn under way. None if the function may simply run.

    `call_id` is None if no model asked for the call, as when an undo uses the tool.
    """
    if (guarded := _guarded(tool)) is None:
        return None
    if (found := turn_under_way()) is None:
        is_lost = any(guarded.name in turn.runtime.contracts for turn in waiting.copy().values())
        if call_id is not None and (guarded.approval or is_lost):
            raise NoSaga(
                f"the tool {guarded.name!r} is declared as an effect, and was called outside any turn, so nothing was"
                " sent. Give its agent the adapter, and start a sub-agent's thread with contextvars.copy_context().run"
            )
        return None
    turn, running = found
    if running and call_id is None:
        return None
    name = _name_in(turn, tool, guarded)
    if running == name or Guarded.of(turn.runtime.contracts[name]) is None:
        return None
    return call_in(
        nesting.part_in(turn, in_effect=running is not None), name, arguments, call_id or uuid4().hex, supply
    )


def stray_refusal(tool: Tool | str, arguments: Arguments, others: Collection[str]) -> Procedure[None] | None:
    """A call that its framework stopped. Text is a name that the agent has no tool for; `others` are its tools."""
    if (found := turn_under_way()) is None:
        return None
    if not isinstance(tool, str):
        if (guarded := _guarded(tool)) is None:
            return None
        tool = _name_in(found[0], tool, guarded)
    return nesting.part_in(found[0], in_effect=found[1] is not None).refuse(tool, arguments, STOPPED, others)


def _guarded(tool: Tool) -> Guarded | None:
    return Guarded.of(contract_of(tool)) if isinstance(tool, Effect) else declared.find(tool)


def _name_in(turn: TurnState, tool: Tool, guarded: Guarded) -> str:
    known = declared.serving(turn.runtime.contracts, tool.fn if isinstance(tool, Effect) else tool)
    if len(known) == 1:
        return known[0]
    if guarded.name in (turn.runtime.contracts if isinstance(tool, Effect) else known):
        check_same(turn.runtime.contracts, guarded.name, tool.fn if isinstance(tool, Effect) else tool)
        return guarded.name
    raise unregistered(guarded.name, guarded.name)


def drive_stray(procedure: Procedure[T]) -> T:
    with _supplied() as turn:
        return drivers_of(turn).run(procedure)


async def adrive_stray(procedure: Procedure[T]) -> T:
    with _supplied() as turn:
        return await drivers_of(turn).arun(procedure)


@contextmanager
def _supplied() -> Iterator[TurnState]:
    found = turn_under_way()
    assert found
    with setting(injection.supplier, found[0].supply):
        yield found[0]
