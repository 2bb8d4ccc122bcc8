"""How adapters get at what is behind the public classes. They use no private attribute themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from ._admin.approvals import Approval, approval_of
from ._agents.conversation import History
from ._agents.invoke import Result
from ._agents.nesting import SubTurn, under_way
from ._agents.turn import TurnState
from ._coordinator import Coordinator
from ._drivers import Drivers
from ._options import register
from ._receipt import Receipt, reason_of, receipt_of
from ._rules import status
from ._runtime import Runtime
from ._turn import in_block, placed
from .effects.call import Call
from .effects.contract import Action, Contract
from .effects.declare import Attached, Effect
from .effects.values import decode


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


def destination_of(call: Call) -> Mapping[str, Any] | None:
    """The `destination` that its contract had when the operation was recorded."""
    return call._destination


def add_effects(coordinator: Coordinator, effects: Iterable[Effect[..., Any]]) -> None:
    """Register effects whose service came up after the coordinator did. Sagas that were waiting for them go on."""
    runtime = coordinator._runtime
    runtime.contracts = {**runtime.contracts, **register(effects)}
    runtime.wake_worker(0.0)


def approvals_in(coordinator: Coordinator, id: str) -> list[Approval]:
    """What one saga waits for, unmasked."""
    runtime = coordinator._open
    saga = runtime.read_saga(id)
    return [approval_of(saga, op, reveal=True) for op in status.awaiting_approval(saga, runtime.store.now())]


def callers_receipt(coordinator: Coordinator, id: str) -> Receipt:
    """For the model that made the calls: with the real results, and without the advice that a flag has for others."""
    saga = coordinator._open.read_saga(id)
    receipt = receipt_of(saga)
    if saga.torn:
        return receipt
    entries = [
        replace(it, result=None if it.result is None else decode(op.do.value), reason=reason_of(saga, op, flags=False))
        for it, op in zip(receipt.operations, saga.ops, strict=True)
    ]
    return replace(receipt, operations=entries)


def turn_of_a_run(
    coordinator: Coordinator, conversation: str, id: str, history: History | None, **options: Any
) -> TurnState | SubTurn:
    """An agent's run joins whatever turn is under way, since its ids are its framework's, and not its user's choice."""
    state = coordinator._turn_state(conversation, id, **options)
    state.sagas.history = history
    return placed(state, has_id=True, any_chat=True)


def drivers_of(turn: TurnState) -> Drivers:
    return cast(Runtime, turn.runtime).drivers


def turn_under_way() -> tuple[TurnState, str | None] | None:
    """With the effect whose code is running, if there is one."""
    return under_way() or ((turn, None) if (turn := in_block()) else None)


def refusal_of(result: Result) -> str:
    """Why a call never became an operation, without the advice that `text` has for a model in a plan."""
    return result._refusal or result.text


def remarks_of(result: Result) -> str:
    """What a confirmed call's `text` says besides its value."""
    return " ".join(result._remarks)


def has_just_run(result: Result) -> bool:
    """Whether `value` is what the tool returned for this very call."""
    return result._ran
