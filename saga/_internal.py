"""How adapters get at what is behind the public classes. They use no private attribute themselves."""

from __future__ import annotations

from typing import Any

from ._agents.invoke import Result
from ._agents.turn import TurnState
from ._coordinator import Coordinator
from ._runtime import Runtime
from ._turn import Turn
from .effects.contract import Action, Contract
from .effects.declare import Attached, Effect


def runtime_of(coordinator: Coordinator) -> Runtime:
    return coordinator._runtime


def open_runtime_of(coordinator: Coordinator) -> Runtime:
    """For code that is about to work on sagas: it raises if the coordinator is closed."""
    return coordinator._open


def contract_of(effect: Effect[..., Any]) -> Contract:
    return effect._contract


def action_of(function: Effect[..., Any] | Attached[..., Any]) -> Action:
    """The `Action` of an effect's own call, or of its undo or confirm."""
    return function._action


def state_of(turn: Turn) -> TurnState:
    return turn._state


def refusal_of(result: Result) -> str:
    """Why a call never became an operation, without the advice that `text` has for a model in a plan."""
    return result._refusal or result.text


def remarks_of(result: Result) -> str:
    """What a confirmed call's `text` says besides its value."""
    return " ".join(result._remarks)
