"""Whether what a saga has stored fits the code in this process."""

from __future__ import annotations

from ..effects.contract import Contract
from .state import Op, SagaState


def misfit(saga: SagaState, op: Op, contract: Contract) -> str | None:
    """Why this code cannot do an operation's remaining work exactly as it was asked for. It quotes no value."""
    if op.uses and op.filled is None:
        return None
    return contract.parameters.misfit(op.args if op.filled is None else op.filled)
